"""A JSON document in a field of a hash, which several processes may change at once."""

from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from relay.store.redis import scripts
from relay.store.redis.connections import Connections
from relay.store.redis.keys import slot_of
from relay.store.redis.link import parse_time_ms

SWAP = scripts.load("redis.swap", "allow-oom")

T = TypeVar("T")


class Document(Generic[T]):
    def __init__(self, connections: Connections, key: bytes, field: str, kind: type[T]) -> None:
        """`kind` has a default for every field, and those make the document that is not there yet."""
        self._connections, self._key, self._field, self._kind = connections, key, field, kind

    def decode(self, text: bytes | None) -> T:
        return msgspec.json.decode(text or b"{}", type=self._kind)

    async def read(self) -> tuple[T, int]:
        """The document, and Redis's time in ms."""
        text, now_ms = await self._get()
        return self.decode(text), now_ms

    async def update(self, change: Callable[[T, int], T]) -> T:
        """Store `change(document, time)`, and return it once no failover can lose it.

        If another process wrote first, `change` is called again.
        """
        while True:
            text, now_ms = await self._get()
            new = change(old := self.decode(text), now_ms)
            if new == old and not text:
                return old
            # Even an unchanged document is written. It may be another process's write that Redis's replicas
            # do not have yet, and only a write can wait for them.
            new_text = text if new == old else msgspec.json.encode(new)
            command = ("EVALSHA", SWAP, 1, self._key, self._field, text, new_text)
            if await self._connections.call("write", slot_of(self._key), command, durable=True) == [1]:
                return new

    async def _get(self) -> tuple[bytes, int]:
        reads = ("HGET", self._key, self._field), ("TIME",)
        text, clock = await self._connections.call("read", slot_of(self._key), *reads)
        return text or b"", parse_time_ms(clock)
