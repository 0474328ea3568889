"""relay delete"""

import asyncio
import dataclasses
import sys
import time

import click

from relay.cli.options import with_settings
from relay.cli.progress import progress_on_stderr, sessions_in_words
from relay.cli.sources import connect_to_act
from relay.cli.terminal import printable
from relay.client.http import Api, session_path
from relay.protocol import jsontext
from relay.protocol.names import check_name
from relay.services.sessions import SessionService
from relay.settings import Settings
from relay.store import ErasureStep

_STEP_SECONDS, _STALL_SECONDS = 1.0, 90.0


@click.command()
@click.argument("session", required=False)
@click.option(
    "--prefix",
    "starting_with",
    metavar="PREFIX",
    help="Erase every session whose id starts with this. Beside a SESSION, it stands for --key-prefix.",
)
@click.option(
    "--yes", is_flag=True, help="Do not ask. A script needs this for a prefix that ends in no separator."
)
@click.option("--key-prefix", metavar="TEXT", help="First part of every Redis key.  [RELAY_PREFIX]")
@with_settings("redis", "client", "retention", without=["prefix"])
def delete(
    settings: Settings, session: str | None, starting_with: str | None, yes: bool, key_prefix: str | None
) -> None:
    """Erase a session, or all under a --prefix. A deleted id is refused for 7 days.

    With --prefix it exits with 0 only once Redis and the archive have nothing left of those sessions.
    """
    if session is not None and key_prefix and starting_with is not None:
        raise click.UsageError("give a SESSION or --prefix, not both")
    if session is not None:
        key_prefix, starting_with = key_prefix or starting_with, None
    elif starting_with is None:
        raise click.UsageError("give a SESSION or --prefix")
    settings = dataclasses.replace(settings, prefix=key_prefix or settings.prefix)
    if starting_with is None:
        asyncio.run(_delete(settings, name := check_name(session)))
        return click.echo(printable(f"Deleted {name}."), err=True)
    prefix = check_name(starting_with.removesuffix("*"), "a prefix")  # A token's pattern has that star.
    if sys.stdin.isatty() and not yes:
        question = f"Erase every session whose id starts with {prefix!r}? This cannot be undone"
        click.confirm(printable(question), abort=True, err=True)
    elif not yes and (prefix[-1].isalnum() or prefix == settings.prefix):
        # This may be a script's `--prefix KEYS $SESSION` with an empty variable. And `ann` covers `anna`.
        raise click.UsageError(
            printable(
                f"no SESSION is given, so this would erase every session whose id starts with {prefix!r}. "
                "If that is meant, add --yes. The prefix of Redis's keys is --key-prefix"
            )
        )
    deleted = sessions_in_words(asyncio.run(_erase(settings, prefix)))
    return click.echo(printable(f"Deleted {deleted}. None that starts with {prefix!r} is left."), err=True)


async def _delete(settings: Settings, session: str) -> None:
    async with connect_to_act(settings, "relay delete") as source:
        await (
            source.call("DELETE", session_path(session))
            if isinstance(source, Api)
            else source.delete(session)
        )


async def _erase(settings: Settings, prefix: str) -> int:
    deleted, last, changed_at = 0, ErasureStep(0, 0, ""), time.monotonic()
    async with connect_to_act(settings, "relay delete", shows_audit=False) as source:
        with progress_on_stderr() as progress:
            while last.next is not None:
                step = await _erase_some(source, prefix, last.next)
                deleted += step.deleted
                if step.deleted or step.archived != last.archived or not step.archived:
                    changed_at = time.monotonic()
                elif time.monotonic() > changed_at + _STALL_SECONDS:
                    raise ValueError(
                        f"the archive still has objects of {sessions_in_words(step.archived)}. A replica "
                        "erases those, once one runs and can change the bucket. Run this again to see it done"
                    )
                if (last := step).archived:
                    total = max(deleted, step.archived)
                    progress("Erasing from the archive", total - step.archived, total)
                else:
                    progress("Deleting", deleted, None)
    return deleted


async def _erase_some(source: SessionService | Api, prefix: str, cursor: str) -> ErasureStep:
    if not isinstance(source, Api):
        return await source.erase(prefix, cursor, _STEP_SECONDS)
    answer = jsontext.loads(
        await source.call("DELETE", "v1/sessions", params={"prefix": prefix, "cursor": cursor})
    )
    return ErasureStep(answer["deleted"], answer["archived"], answer["next"])
