"""The `relay` command: argument parsing and terminal output only."""

import click

from relay.cli import demo, publish, serve, sessions, tail, tap, token, worker


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="acp-relay")
def main() -> None:
    """Resumable streams of agent output: ACP frames in Redis, out over SSE.

    Every setting is a flag and a RELAY_* environment variable.
    """


for command in (
    serve.serve,
    demo.demo,
    publish.publish,
    tail.tail,
    tap.tap,
    worker.worker,
    sessions.sessions,
    sessions.inspect,
    sessions.delete,
    token.token,
):
    main.add_command(command)
