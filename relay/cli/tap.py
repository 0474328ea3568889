"""relay tap"""

import asyncio
import contextlib
import dataclasses
import os
import signal
from typing import Any

import click

from relay.agents.publishing.sender import Sender
from relay.agents.publishing.targets import open_target
from relay.agents.tap.omissions import OMISSIONS
from relay.agents.tap.passthrough import Tap
from relay.cli.options import with_settings
from relay.cli.terminal import printable
from relay.protocol.names import check_name
from relay.settings import Settings


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="-- AGENT…")
@click.option("--session-prefix", default="", metavar="TEXT", help="Put before the agent's session ids.")
@click.option("--omit", default="", metavar="LIST", help=f"What not to record, of {','.join(OMISSIONS)}.")
@with_settings("redis", "client", "policy", "log", "publish_buffer_bytes", "logging")
def tap(settings: Settings, command: tuple[str, ...], session_prefix: str, omit: str) -> None:
    """Run a stdio ACP agent for an editor, and record its sessions.

    Bytes, standard error, signals and the exit code pass through unchanged.
    """
    omitted = omit.replace(",", " ").split()
    if unknown := set(omitted) - OMISSIONS.keys():
        raise click.BadParameter(
            f"{min(unknown)!r} is not one of {', '.join(OMISSIONS)}", param_hint="--omit"
        )
    check_name(session_prefix or "-", "--session-prefix")

    def leave_out(frame: dict[str, Any] | None) -> dict[str, Any] | None:
        for name in omitted:
            frame = frame and OMISSIONS[name](frame)
        return frame

    async def run() -> None:
        # The tap gives frames up only when its buffer is full, and never after a timeout.
        no_timeout = dataclasses.replace(settings, publish_timeout=None)
        sender = Sender(no_timeout, open_target(no_timeout), leave_out if omitted else None)
        try:
            _exit_as(await Tap(sender, session_prefix).run(command))
        except OSError as error:
            click.echo(printable(f"Error: cannot run {command[0]}: {error.strerror}"), err=True)
            _exit_as(127 if isinstance(error, FileNotFoundError) else 126)

    asyncio.run(run())


def _exit_as(code: int) -> None:
    """Exit as the agent did. This skips clean-up, in which a publisher would wait for a log that is down."""
    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code if code >= 0 else 128 - code)
