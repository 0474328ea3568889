"""Which pools of workers there are, and what each offers.

Sorted sets hold their names, each until its score.
"""

import asyncio
import math
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import msgspec

from relay.protocol import jsontext
from relay.protocol.names import can_match
from relay.protocol.options import Offer
from relay.settings import Settings
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys, slot_of

_SERVED_SECONDS = 86400
_OFFERED_SECONDS = 90 * 86400  # A pool may be scaled to zero, and prompts are what brings it back.
_NOTE_AGAIN_SECONDS = 1.0
_AT_ONCE = 100

T = TypeVar("T")


class PoolRegistry:
    def __init__(self, connections: Connections, keys: Keys, settings: Settings) -> None:
        """Raises ValueError for a --pool that is malformed."""
        self._connections, self._keys, self._settings = connections, keys, settings
        self.declared = dict(_parse_pool(text, settings.queue_timeout) for text in settings.pool)
        """Each --pool, with its queue timeout."""
        self._last_prompted = "", 0.0
        """The pool that was noted last, and the latest end of a prompt's wait that this note covers."""

    def queue_seconds(self, pool: str) -> float:
        """How long the pool's prompts wait for a worker. Only a replica's settings have this value."""
        return self.declared.get(pool, self._settings.queue_timeout)

    async def note_worker(self, pool: str, offer: Offer | None) -> None:
        await self._note("served", pool, _SERVED_SECONDS)
        if offer:
            key, text = (
                self._keys.shared("offer", f"agent:{pool}"),
                jsontext.dumps(msgspec.to_builtins(offer)),
            )
            commands = ("HSET", key, "offer", text), ("EXPIRE", key, _OFFERED_SECONDS)
            await self._connections.call("read", slot_of(key), ("MULTI",), *commands, ("EXEC",))
            await self._note("offered", pool, _OFFERED_SECONDS)

    async def note_prompt(self, pool: str, seconds: float) -> None:
        """Count the pool for as long as a prompt that waits this many `seconds` may be in its queue."""
        now, (noted_pool, noted_until) = time.monotonic(), self._last_prompted
        if pool != noted_pool or now + seconds > noted_until:
            await self._note("prompted", pool, math.ceil(seconds + self._settings.lease) + 300)
            self._last_prompted = pool, now + seconds + _NOTE_AGAIN_SECONDS

    async def offer(self, pool: str) -> Offer | None:
        """The offer of the last worker to announce itself."""
        key = self._keys.shared("offer", f"agent:{pool}")
        [text] = await self._connections.call("read", slot_of(key), ("HGET", key, "offer"))
        return text and msgspec.convert(jsontext.loads(text), Offer)

    async def known(self) -> set[str]:
        """The pools that have had a worker, or that a replica has declared."""
        served, offered = await self._names("served", "offered")
        return served | offered

    async def is_known(self, pool: str) -> bool:
        keys = [self._keys.shared(name) for name in ("served", "offered")]
        scores = await self._connections.call(
            "read", slot_of(keys[0]), *[("ZSCORE", key, pool) for key in keys]
        )
        return any(float(score or 0) > time.time() for score in scores)

    async def recent(self) -> list[set[str]]:
        """The pools that have had a worker lately, and those that have had a prompt."""
        return await self._names("served", "prompted")

    async def _names(self, *kinds: str) -> list[set[str]]:
        keys, now = [self._keys.shared(kind) for kind in kinds], int(time.time())
        reads = [("ZRANGE", key, now, "+inf", "BYSCORE") for key in keys]
        found = await self._connections.call("read", slot_of(keys[0]), *reads)
        return [{name.decode() for name in each} for each in found]

    async def _note(self, kind: str, pool: str, seconds: int) -> None:
        key, now = self._keys.shared(kind), int(time.time())
        commands = (
            ("ZADD", key, "GT", now + seconds, pool),
            ("ZREMRANGEBYSCORE", key, "-inf", now),
            ("EXPIRE", key, max(seconds, _SERVED_SECONDS)),
        )
        await self._connections.call("read", slot_of(key), ("MULTI",), *commands, ("EXEC",))


async def for_each_pool(pools: Sequence[str], read: Callable[[str], Awaitable[T]]) -> list[T]:
    """Read some pools at a time, so that thousands of them do not hold up other calls to Redis."""
    found: list[T] = []
    for start in range(0, len(pools), _AT_ONCE):
        found += await asyncio.gather(*map(read, pools[start : start + _AT_ONCE]))
    return found


def _parse_pool(text: str, default_seconds: float) -> tuple[str, float]:
    name, equals, seconds = text.partition("=")
    if (
        not can_match(name)
        or "*" in name
        or (equals and not re.fullmatch(r"[1-9][0-9]{0,8}(\.[0-9]+)?", seconds))
    ):
        raise ValueError("--pool takes NAME or NAME=SECONDS, such as coder=600")
    return name, float(seconds or default_seconds)
