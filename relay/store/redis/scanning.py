"""Going through all sessions by their keys. The index could miss some, and never has the bare ones."""

import re
from collections.abc import AsyncIterator
from typing import Literal

from relay.protocol.names import is_name
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys
from relay.store.redis.topology import SLOTS

_TYPES = {"log": "stream", "state": "hash"}


async def scan_sessions(
    connections: Connections, keys: Keys, having: Literal["log", "state"], prefix: str = ""
) -> AsyncIterator[list[str]]:
    """The sessions that have that key, some at a time. A session may come twice."""
    head, _, tail = keys.of("*", having).partition(b"*")
    pattern = escape_glob(head + prefix.encode()) + b"*" + tail
    await connections.ask_all(("PING",))  # Any call will do: the first one finds the primaries.
    for slot in {connections.node(slot): slot for slot in range(SLOTS)}.values():
        cursor = None
        while cursor != b"0":
            command = ("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 200, "TYPE", _TYPES[having])
            [(cursor, found)] = await connections.call("read", slot, command)
            names = [key[len(head) : -len(tail)] for key in found]
            yield [name for raw in names if is_name(name := raw.decode(errors="surrogateescape"))]


def escape_glob(text: bytes) -> bytes:
    """The text as a pattern for SCAN that matches only itself."""
    return re.sub(rb"[][*?\\]", rb"\\\g<0>", text)
