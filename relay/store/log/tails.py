"""Where many sessions' logs end, from one pipeline of plain commands.

A feed needs no more than that when it starts, or when Redis acknowledges its channel again. So readers who
return together share one read for their feeds, and run no script for them.
"""

from collections.abc import Sequence
from typing import Any

from relay.protocol.errors import RelayError
from relay.protocol.reads.entries import Session
from relay.store.log.many_states import seconds_until_due
from relay.store.redis.connections import Connections
from relay.store.redis.keys import FORMAT, Keys
from relay.store.redis.link import Command, parse_time_ms

_FIELDS = (b"format", b"tail", b"phase", b"deadline", b"cancel", b"closed", b"deleted", b"loader")
_FORMAT = b"%d" % FORMAT


async def read_tails(connections: Connections, keys: Keys, sessions: Sequence[str]) -> list[Session | None]:
    """For sessions on one primary, only their `tail`, `due_in` and `expires_in`. This never raises.

    None stands for a session that needs a snapshot: one that is not open and of this format, or any if Redis
    gives an error. A tail is that of the state, which does not know of a stray entry from another program.
    """
    commands: list[Command] = [("TIME",)]
    for each in map(keys.session, sessions):
        commands += (("HMGET", each.state, *_FIELDS), ("PTTL", each.state))
    node = connections.node(keys.session(sessions[0]).slot)
    try:
        clock, *replies = await connections.link("read", node).send(commands) if node else [None]
    except RelayError:
        clock = None
    if not isinstance(clock, list):
        return [None] * len(sessions)
    now_ms = parse_time_ms(clock)
    return [_tail(now_ms, *row) for row in zip(replies[::2], replies[1::2], strict=True)]


def _tail(now_ms: int, values: Any, ttl_ms: Any) -> Session | None:
    if type(values) is not list or type(ttl_ms) is not int:
        return None
    format, tail, phase, deadline, cancel, closed, deleted, loader = values
    if format != _FORMAT or not (closed is deleted is loader is None):
        return None
    return Session(
        int(tail or 0),
        0,
        expires_in=ttl_ms / 1000 if ttl_ms >= 0 else None,
        due_in=seconds_until_due(now_ms, deadline, cancel) if phase else None,
    )
