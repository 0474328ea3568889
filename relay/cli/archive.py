"""relay archive check, restore and adopt, and relay mark-restored"""

import asyncio
import contextlib
import sys
from collections import Counter
from collections.abc import AsyncIterator

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn
from rich.progress import Progress as Bar

from relay.cli.options import with_settings
from relay.cli.terminal import printable
from relay.protocol.offsets import timestamp
from relay.settings import Settings
from relay.store import ReportProgress, Store

force_option = click.option(
    "--force", is_flag=True, help="Take the bucket even from an owner that is running."
)


@click.group()
def archive() -> None:
    """Check the archive, rebuild Redis from it, or take it over."""


@archive.command()
@click.option(
    "--deep", is_flag=True, help="Read every segment and file. Without it, only their sizes are compared."
)
@with_settings("redis", "archive")
def check(settings: Settings, deep: bool) -> None:
    """Compare Redis with the bucket, and change neither. Exits with 1 if anything is wrong or unknown."""

    async def run() -> Counter[str]:
        counts = Counter[str]()
        async with _store_with_progress(settings) as (store, progress):
            async for found in store.archive.check(progress, deep=deep):
                of = f" of session {found.session}" if found.session else ""
                _print_line(f"{found.kind}: {found.path}{of}: {found.detail}")
                counts[found.kind] += 1
        return counts

    _print_summary(
        counts := asyncio.run(run()), "Redis and the archive agree.", failed=bool(counts.keys() - {"aside"})
    )


@archive.command()
@force_option
@with_settings("redis", "archive")
def restore(settings: Settings, force: bool) -> None:
    """Give Redis the bucket's sessions, as they were last archived, and make it the bucket's owner.

    Sessions that were deleted stay so. Exits with 1 if it had to skip any.
    """

    async def run() -> tuple[Counter[str], int | None]:
        counts = Counter[str]()
        async with _store_with_progress(settings) as (store, progress):
            whole_until = await store.archive.whole_until()
            async for outcome in store.archive.restore(progress, force=force):
                if outcome.detail:
                    _print_line(f"{outcome.kind}: {outcome.folder}: {outcome.detail}")
                counts[outcome.kind] += 1
        return counts, whole_until

    counts, whole_until = asyncio.run(run())
    if whole_until:
        click.echo(
            f"The record is whole up to {timestamp(whole_until)}. Later frames may be missing.", err=True
        )
    else:
        click.echo("The archive does not say up to what time it is whole.", err=True)
    _print_summary(counts, "The archive has no sessions.", failed="skipped" in counts)


@archive.command()
@force_option
@with_settings("redis", "archive")
def adopt(settings: Settings, force: bool) -> None:
    """Make this Redis the bucket's owner as it is, such as after a move to another address.

    It brings back no session. Those that only the bucket has stay there, for a later restore.
    """

    async def run() -> None:
        async with _store_with_progress(settings) as (store, progress):
            await store.archive.adopt(progress, force=force)

    asyncio.run(run())
    click.echo("This Redis owns the archive.", err=True)


@click.command()
@with_settings("redis")
def mark_restored(settings: Settings) -> None:
    """Say that Redis has just been restored from a backup, so that no waiting work runs again.

    Run it before the workers start. Replicas and workers notice most restores by themselves.
    """

    async def run() -> None:
        async with Store(settings) as store:
            await store.admin.mark_restored()

    asyncio.run(run())
    click.echo("Prompts and approvals that are waiting now will not run.", err=True)


@contextlib.asynccontextmanager
async def _store_with_progress(settings: Settings) -> AsyncIterator[tuple[Store, ReportProgress]]:
    store = Store(settings)
    try:
        if not store.archive.url:
            raise ValueError("say where the archive is, with --archive or RELAY_ARCHIVE")
        columns = (*Bar.get_default_columns()[:2], MofNCompleteColumn())
        with Bar(*columns, console=Console(stderr=True), redirect_stdout=sys.stdout.isatty()) as bar:
            task = bar.add_task("Starting", total=None)
            yield (
                store,
                lambda doing, done, total: bar.update(task, description=doing, completed=done, total=total),
            )
    finally:
        await store.close()


def _print_line(line: str) -> None:
    print(printable(line.replace("\n", " ")), flush=True)


def _print_summary(counts: Counter[str], if_none: str, *, failed: bool) -> None:
    click.echo(", ".join(f"{count} {kind}" for kind, count in counts.items()) or if_none, err=True)
    if failed:
        sys.exit(1)
