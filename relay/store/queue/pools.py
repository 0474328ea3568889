"""Which worker pools there are. Two sorted sets hold their names, each until the time that is its score."""

import math
import time

import msgspec

from relay.settings import Settings
from relay.store import Store
from relay.store.redis.keys import slot_of

_SERVED_SECONDS = 86400
_MOST = 200


class Pool(msgspec.Struct):
    waiting: int
    """Prompts that no worker has taken yet."""
    oldest: float
    """Seconds that the first of them has waited."""
    workers: int


async def note_worker(store: Store, agent: str) -> None:
    await _note(store, "served", agent, _SERVED_SECONDS)


async def note_prompt(store: Store, settings: Settings, agent: str) -> None:
    await _note(store, "prompted", agent, math.ceil(settings.queue_timeout + settings.lease) + 300)


async def names(store: Store) -> tuple[set[str], set[str]]:
    """The pools that have had a worker lately, and those that have had a prompt."""
    keys, now = [store.keys.shared(name) for name in ("served", "prompted")], int(time.time())
    reads = [("ZRANGE", key, "+inf", now, "BYSCORE", "REV", "LIMIT", 0, _MOST) for key in keys]
    served, prompted = await store.connections.call("read", slot_of(keys[0]), *reads)
    return {name.decode() for name in served}, {name.decode() for name in prompted}


async def _note(store: Store, kind: str, agent: str, seconds: int) -> None:
    key, now = store.keys.shared(kind), int(time.time())
    commands = (
        ("ZADD", key, "GT", now + seconds, agent),
        ("ZREMRANGEBYSCORE", key, "-inf", now),
        ("EXPIRE", key, max(seconds, _SERVED_SECONDS)),
    )
    await store.connections.call("read", slot_of(key), ("MULTI",), *commands, ("EXEC",))
