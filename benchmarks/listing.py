"""A page of the list of sessions."""

import asyncio
import time

from benchmarks.frames import frame
from benchmarks.systems import Relay
from relay.protocol import frames
from relay.settings import Settings
from relay.store import Store

PAGE = 50
# Oldest first. The hardest prefixes have many sessions, all older than everybody else's.
GROUPS = {"dormant-": 9000, "middling-": 8000, "small-": 100, "busy-": 182_900}


async def listing(results, rounds):
    """One prefix among 200,000 sessions."""
    with Relay() as relay:
        empty = relay.store.client.info("memory")["used_memory"]
        await make_sessions(relay.store.url, GROUPS, idle_frames())
        used = relay.store.client.info("memory")["used_memory"] - empty
        results.add("Storage", "relay", {"Redis bytes/session of one frame": used / sum(GROUPS.values())})
        headers = relay.authorization("read", "*")
        for _ in range(rounds):
            for prefix, count in GROUPS.items():
                started = time.perf_counter()
                page = relay.replica.http.get("/v1/sessions", params={"prefix": prefix}, headers=headers)
                took = time.perf_counter() - started
                assert [s["sessionId"].startswith(prefix) for s in page.json()["sessions"]] == [True] * PAGE
                results.add("List among 200,000 sessions", f"{prefix}* ({count:,})", {"ms": took * 1000})


def idle_frames():
    """Outside a turn, or 200,000 of those would be running."""
    return [frames.parse(frame(0).replace(b"agent_message_chunk", b"an_update_of_no_use"), frames.NO_LIMITS)]


async def make_sessions(url, groups, first):
    store = Store(Settings(redis=url))
    for prefix, count in groups.items():
        for start in range(0, count, 500):
            names = [f"{prefix}{number}" for number in range(start, min(count, start + 500))]
            await asyncio.gather(*(store.log.append(name, first) for name in names))
    await store.close()
