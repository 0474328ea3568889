"""The `relay` command: argument parsing and terminal output only."""

import gc
import keyword
import os
import sys
from importlib import import_module

import click

# Each command's module, and its line in --help. Only the command that runs is imported.
_COMMANDS = {
    "archive": ("archive", "Check the archive, rebuild Redis from it, or take it over."),
    "connect": ("connect", "Be an editor's ACP agent for a pool behind a relay."),
    "copy": ("copies", "Fork a session, or make a share of it."),
    "delete": ("delete", "Erase a session, or all under a prefix."),
    "demo": ("demo", "Run a relay on this machine with a demo agent to talk to."),
    "doctor": ("doctor", "Check Redis, the bucket, the JWKS URL and the load balancer."),
    "export": ("exports", "Write every session under a prefix to a file."),
    "feedback": ("feedback", "Rate a turn."),
    "import": ("exports", "Store the sessions of an export."),
    "inspect": ("sessions", "Show a session's turn, lease and size."),
    "mark-restored": ("archive", "Say that Redis has just been restored from a backup."),
    "publish": ("publish", "Append frames from FILE or standard input, as they come."),
    "retention": ("retention", "Show the retention, or apply a shorter one to idle sessions."),
    "serve": ("serve", "Run one replica."),
    "sessions": ("sessions", "List sessions, last updated first."),
    "tail": ("tail", "Show a session's conversation, reconnecting as needed."),
    "tap": ("tap", "Run a stdio ACP agent for an editor, and record its sessions."),
    "token": ("token", "Mint a token with the relay's secret."),
    "worker": ("worker", "Serve a pool's prompts with a stdio ACP agent or an endpoint."),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        if not any(name.startswith("OTEL_") for name in os.environ):
            # redis-py imports OpenTelemetry wherever it is installed, which takes a tenth of our start-up.
            sys.modules.setdefault("opentelemetry", None)  # type: ignore[arg-type]
        gc.disable()  # Collections during imports take another tenth, and find no garbage.
        function = cmd_name.replace("-", "_") + "_" * keyword.iskeyword(cmd_name)
        command: click.Command = getattr(import_module(f"relay.cli.{_COMMANDS[cmd_name][0]}"), function)
        gc.freeze()
        # By default each page of frames sets off collections, which find nothing. The second number spares a
        # crowd of new readers a second look, and the third keeps full collections at one in a hundred.
        gc.set_threshold(20_000, 50, 2)
        gc.enable()
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="acp-relay")
def main() -> None:
    """Resumable streams of agent output: ACP frames in Redis, out over SSE.

    Every setting is a flag and a RELAY_* environment variable.
    """
