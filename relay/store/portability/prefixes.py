"""Every key under a prefix of session ids, found by SCAN.

The list of sessions would be quicker, but it lags behind the writes and lacks bare sessions. SCAN gives
every key that is there from its start to its end, as long as the same servers have the same slots.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from itertools import groupby
from typing import NamedTuple

from relay.protocol.errors import RelayError
from relay.protocol.names import is_name
from relay.store.events import Action
from relay.store.lifecycle.stream import LifecycleStream, Publication
from relay.store.redis.connections import Connections
from relay.store.redis.health import run_id
from relay.store.redis.keys import Keys
from relay.store.redis.scanning import escape_glob
from relay.store.redis.topology import SLOTS

_KEYS_AT_ONCE = 1000
_EXPORTS_AT_ONCE = 2  # Each holds a few pages of several sessions.


class FoundKey(NamedTuple):
    key: bytes
    session: str
    """It may be no valid id, if another program has made the key."""
    kind: str
    """Such as `log`, `state` or `once`."""


class Shards(NamedTuple):
    slots: list[int]
    """One slot of each primary."""
    digest: str
    """A SCAN's cursor is good only while this stays the same."""


class Prefixes:
    def __init__(self, connections: Connections, keys: Keys, lifecycle: LifecycleStream) -> None:
        self._connections, self._lifecycle = connections, lifecycle
        self.export_slots = asyncio.Semaphore(_EXPORTS_AT_ONCE)
        self._head = keys.of("*", "").partition(b"*")[0]

    async def shards(self) -> Shards:
        connections = self._connections
        await connections.ask_all(("PING",))  # Any call will do: the first one finds the primaries.
        runs = [(node, next(slots)) for node, slots in groupby(range(SLOTS), connections.node)]
        slots = list(dict(runs).values())
        run_ids = [await run_id(connections, slot) for slot in slots]
        # Replicas may reach one Redis under different names, so the digest has no address.
        facts = repr([run_ids, [first for _, first in runs]])
        return Shards(slots, hashlib.sha256(facts.encode()).hexdigest()[:12])

    async def scan(self, prefix: str, slot: int, cursor: int) -> tuple[list[FoundKey], int]:
        """The next keys on that slot's primary, and the cursor to go on from, which is 0 at the end."""
        pattern = escape_glob(self._head + prefix.encode()) + b"*"
        command = ("SCAN", cursor, "MATCH", pattern, "COUNT", _KEYS_AT_ONCE)
        [(following, keys)] = await self._connections.call("read", slot, command)
        found = []
        for key in keys:
            session, _, rest = key[len(self._head) :].decode(errors="surrogateescape").rpartition("}:")
            found.append(FoundKey(key, session, rest.partition(":")[0]))
        return found, int(following)

    async def sessions(self, prefix: str) -> AsyncIterator[list[str]]:
        """The ids that have a log or a state, some at a time. They may repeat, and some may be deleted."""
        shards = await self.shards()
        for slot in shards.slots:
            cursor = None
            while cursor != 0:
                keys, cursor = await self.scan(prefix, slot, cursor or 0)
                yield [key.session for key in keys if key.kind in ("log", "state") and is_name(key.session)]
        if (await self.shards()).digest != shards.digest:
            raise RelayError("unavailable", "Redis failed over or moved slots while it was being searched")

    async def report(self, action: Action) -> None:
        """Have a replica audit an action that changes no session."""
        publication = Publication()
        publication.add_event("", action)
        await self._lifecycle.publish(publication)
