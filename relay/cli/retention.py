"""relay retention show and relay retention apply"""

import asyncio

import click

from relay.cli.options import with_settings
from relay.cli.terminal import printable
from relay.protocol.offsets import timestamp
from relay.settings import Settings
from relay.store import PolicyRevision, RetentionPreview, Store

_SHOWN = 20


@click.group()
def retention() -> None:
    """Show the retention, or apply a shorter one to idle sessions. `relay serve --retention` sets it."""


@retention.command()
@with_settings("redis")
def show(settings: Settings) -> None:
    """Show how long this install keeps sessions, and how many frames of each."""

    async def run() -> PolicyRevision:
        async with Store(settings) as store:
            return await store.admin.policy()

    if not (policy := asyncio.run(run())).version:
        raise ValueError("no replica of this release has stored a policy in this Redis yet")
    click.echo(f"retention   {_duration(policy)}\nmax-frames  {policy.max_frames or 'unlimited'}")


@retention.command()
@click.option("--yes", is_flag=True, help="Do not ask before sessions are removed.")
@with_settings("redis")
def apply(settings: Settings, yes: bool) -> None:
    """Give idle sessions the present retention. It first shows which of them would go, and asks."""

    async def look() -> RetentionPreview:
        async with Store(settings) as store:
            return await store.admin.preview_retention(_SHOWN)

    async def shorten() -> None:
        async with Store(settings) as store:
            await store.admin.apply_retention(found.policy)

    found = asyncio.run(look())
    click.echo(f"The retention is {_duration(found.policy)}.")
    if not found.shortened:
        return click.echo("No session would be kept for longer than that.")
    click.echo(f"{found.shortened} sessions would expire sooner, and {found.expired} of those now.")
    for updated_ms, session in found.newest_expired:
        click.echo(printable(f"  {timestamp(updated_ms)}  {session}"))
    if (more := found.expired - len(found.newest_expired)) > 0:
        click.echo(f"  and {more} older ones")
    if not yes:
        click.confirm("This cannot be undone. Go on?", abort=True)
    asyncio.run(shorten())
    click.echo("Every session now has that retention.")


def _duration(policy: PolicyRevision) -> str:
    if policy.retention_ms is None:
        return "forever"
    return f"{policy.retention_ms / 1000:.12g} seconds ({policy.retention_ms / 86_400_000:.3g} days)"
