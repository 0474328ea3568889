"""Counts that hold across replicas: signatures seen, and prompts in a minute."""

import hashlib

from relay.store import Store
from relay.store.keys import slot_of


async def count(store: Store, kind: str, subject: bytes, window: int) -> tuple[int, int]:
    """Count one use. Returns the uses since the window opened, and the seconds until it closes."""
    key = store.keys.shared(kind, hashlib.sha256(subject).hexdigest()[:32])
    commands = (("INCR", key), ("EXPIRE", key, window, "NX"), ("TTL", key))
    replies = await store.connections.call("write", slot_of(key), ("MULTI",), *commands, ("EXEC",))
    uses, _, seconds = replies[-1]
    return uses, max(seconds, 1)
