"""relay feedback"""

import asyncio

import click

from relay.cli.options import TURN_ID, with_settings
from relay.cli.sources import connect_to_act
from relay.client.http import Api, session_path
from relay.protocol.feedback import Rating
from relay.settings import Settings

_RATINGS: dict[str, Rating | None] = {"up": 1, "down": -1, "none": None}


@click.command()
@click.argument("session")
@click.argument("turn", type=TURN_ID)
@click.argument("rating", type=click.Choice(list(_RATINGS)))
@click.option("--comment", help="A few words to go with the rating.")
@with_settings("redis", "client", "archive")
def feedback(settings: Settings, session: str, turn: int, rating: str, comment: str | None) -> None:
    """Rate a turn as the token's subject, or with `none` take that back."""
    value, path = _RATINGS[rating], session_path(session, f"/turns/{turn}/feedback")

    async def run() -> None:
        async with connect_to_act(settings, "relay feedback") as source:
            if not isinstance(source, Api):
                await source.rate(session, turn, value, comment)
            elif value:
                await source.call("PUT", path, json={"rating": value, "comment": comment})
            else:
                await source.call("DELETE", path)

    asyncio.run(run())
