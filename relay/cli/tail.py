"""relay tail"""

import asyncio
import contextlib
from typing import Any

import click
from rich.console import Console

from relay.cli.options import with_settings
from relay.cli.terminal import printable
from relay.cli.transcript import Transcript, notice
from relay.client.events import End, Frame
from relay.client.following import follow
from relay.client.http import token_of
from relay.settings import Settings


@click.command()
@click.argument("session")
@click.option("--after", metavar="OFFSET", help="Start after this offset, or at `now`.")
@click.option(
    "--until",
    type=click.Choice(["now", "idle", "turn", "closed"]),
    default="closed",
    show_default=True,
    help="Where to stop.",
)
@click.option("--wait", type=click.FloatRange(0), metavar="SECONDS", help="Wait for the session to exist.")
@click.option("--last", type=click.IntRange(1), metavar="N", help="Only the last N turns.")
@click.option("--before", metavar="OFFSET", help="Only what came before this offset.")
@click.option("--compact", is_flag=True, help="Join the text chunks of history.")
@click.option("--json", "as_json", is_flag=True, help="Print one frame a line; notices go to standard error.")
@with_settings("client")
def tail(settings: Settings, session: str, as_json: bool, **query: Any) -> None:
    """Show a session's conversation, reconnecting as needed.

    Exits with 1 if the stream ends for another reason than --until.
    """
    with contextlib.suppress(KeyboardInterrupt):
        if not asyncio.run(_show(follow(settings.url, session, token=token_of(settings), **query), as_json)):
            raise SystemExit(1)


async def _show(events: follow, as_json: bool) -> bool:
    transcript = Transcript(Console())
    complete = False
    try:
        async for event in events:
            complete = isinstance(event, End) and notice(event) is None
            if not as_json:
                transcript.show(event)
            elif isinstance(event, Frame):
                click.echo(printable(event.data).encode())
            elif text := notice(event):
                click.echo(printable(text), err=True)
    finally:
        transcript.finish()
    return complete
