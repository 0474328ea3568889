"""Each agent pool's queue of prompts.

A queue lies outside the session's Cluster slot, so a prompt is queued before it is appended. An entry is
therefore only a hint: a worker checks it against the log.
"""

import math

from relay.settings import Settings
from relay.store import Store
from relay.store.keys import slot_of


async def enqueue(store: Store, settings: Settings, agent: str, session: str, prompt_id: str) -> None:
    key = store.keys.shared("queue", f"agent:{agent}")
    commands = (
        ("XADD", key, "*", "session", session, "prompt", prompt_id),
        ("PEXPIRE", key, math.ceil(settings.retention * 1000)),
    )
    await store.connections.call(
        "write", slot_of(key), ("MULTI",), *commands, ("EXEC",), replicas=settings.min_replicas
    )
