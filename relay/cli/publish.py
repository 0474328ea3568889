"""relay publish"""

import asyncio
import os
from typing import BinaryIO

import click
from rich.console import Console
from rich.progress import Progress

from relay.agents.publishing.piping import Pipe
from relay.agents.publishing.targets import open_target
from relay.cli.options import with_settings
from relay.protocol.errors import RelayError
from relay.protocol.names import check_name
from relay.settings import Settings

_LONG_FILE_BYTES = 1024 * 1024


@click.command()
@click.argument("session")
@click.argument("file", type=click.File("rb"), default="-")
@with_settings("redis", "client", "policy", "log", "publish_timeout")
def publish(settings: Settings, session: str, file: BinaryIO) -> None:
    """Append frames from FILE or standard input, as they come.

    The input is JSON Lines or a JSON array. At a bad line it stops; the frames before it are stored.
    Unless the token has the admin scope, each _meta.relay.sub that is not its own is left out.
    """
    check_name(session)
    # The descriptor is duplicated, because at exit Python would wait for a thread that still reads sys.stdin.
    pipe = Pipe(os.fdopen(os.dup(file.fileno()), "rb"), settings)
    try:
        asyncio.run(_publish(settings, session, pipe, os.fstat(file.fileno()).st_size))
    except (RelayError, OSError, KeyboardInterrupt) as error:
        in_doubt = f", and the next {pipe.in_doubt} may be" if pipe.in_doubt else ""
        raise ValueError(f"{str(error) or 'interrupted'}\n{_stored(pipe.stored)}{in_doubt}.") from None
    finally:
        if count := pipe.without_subject:
            click.echo(
                f"_meta.relay.sub was left out of {count} frame{'s' * (count > 1)}: "
                "only a token with the admin scope may name another subject.",
                err=True,
            )
    click.echo(
        f"{_stored(pipe.stored)}, up to offset {pipe.offset}." if pipe.stored else "No frames.", err=True
    )


def _stored(count: int) -> str:
    return "1 frame was stored" if count == 1 else f"{count} frames were stored"


async def _publish(settings: Settings, session: str, pipe: Pipe, size: int) -> None:
    target, console = open_target(settings), Console(stderr=True)
    try:
        with Progress(
            console=console, transient=True, disable=size < _LONG_FILE_BYTES or not console.is_terminal
        ) as bar:
            task = bar.add_task("Publishing", total=size)
            await pipe.run(target, session, lambda done: bar.advance(task, done))
    finally:
        await target.close()
