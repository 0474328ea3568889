"""Which sessions have something that the bucket lacks.

The outbox adds a session here as it publishes its changes. When the session has been idle for long enough, it
becomes a `move` job. Only replicas know how long that is, and it is shorter while Redis is nearly full.
"""

from typing import Any

import msgspec

from relay.settings import milliseconds
from relay.store.redis import scripts
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys, slot_of

_BACKLOG = scripts.load("archive.backlog", "allow-oom")
_PUBLISHING_MS = 3000  # A writer publishes an append within a second, and gathers for as long before that.


class Backlog:
    def __init__(self, connections: Connections, keys: Keys) -> None:
        self._connections = connections
        self._keys = [
            keys.shared(name) for name in ("archive", "jobs:archive", "unmoved", "unarchived", "updated")
        ]

    async def promote(
        self, install: str, most: int, idle_seconds: float, *, is_low_on_memory: bool
    ) -> tuple[int, float]:
        """Make jobs of idle sessions, until up to `most` jobs are due.

        If Redis `is_low_on_memory`, the idlest sessions count whatever their age. A Redis that belongs
        to another `install` makes no jobs. Returns how much work is due, and for how many seconds the oldest
        has been.
        """
        count, late_ms = await self._call(
            op="promote",
            install=install,
            most=most,
            idle_ms=milliseconds(idle_seconds),
            is_low_on_memory=is_low_on_memory,
        )
        return count, late_ms / 1000

    async def add(self, session: str) -> None:
        """Check the session again after another idle period, counted from now."""
        await self._call(op="add", session=session)

    async def note_moved(self, session: str, at_ms: int, left_ms: int | None) -> None:
        """The bucket has all that the session had `at_ms`, except for frames from `left_ms` on."""
        await self._call(op="moved", session=session, at_ms=at_ms, left_ms=left_ms)

    async def whole_until(self) -> int:
        """The time, in ms, before which the bucket has every frame. It is 0 if there is no such time yet."""
        return max(0, int(await self._call(op="oldest")) - _PUBLISHING_MS)

    async def _call(self, **request: Any) -> Any:
        command = ("EVALSHA", _BACKLOG, len(self._keys), *self._keys, msgspec.msgpack.encode(request))
        return (await self._connections.call("read", slot_of(self._keys[0]), command))[0]
