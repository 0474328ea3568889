"""relay copy"""

import asyncio

import click

from relay.cli.options import TURN_ID, with_settings
from relay.cli.sources import connect_to_act
from relay.cli.terminal import printable
from relay.client.http import Api, session_path
from relay.protocol import jsontext
from relay.protocol.names import check_name
from relay.settings import Settings


@click.command()
@click.argument("session")
@click.argument("new_id", required=False)
@click.option("--leaf", type=TURN_ID, metavar="TURN", help="The copy's last turn. By default, the latest.")
@click.option("--closed", is_flag=True, help="Make a share, which takes no prompts, and not a fork.")
@with_settings("redis", "client", "archive")
def copy(settings: Settings, session: str, new_id: str | None, leaf: int | None, closed: bool) -> None:
    """Copy one path of a session, as it is shown now, and print the copy's id."""

    async def run() -> str:
        async with connect_to_act(settings, "relay copy") as source:
            if not isinstance(source, Api):
                return await source.copy(check_name(session), new_id, leaf, closed=closed)
            body = {"sessionId": new_id, "leaf": leaf, "closed": closed}
            answer = await source.call("POST", session_path(session, "/copy"), json=body)
            return str(jsontext.loads(answer)["sessionId"])

    click.echo(printable(asyncio.run(run())))
