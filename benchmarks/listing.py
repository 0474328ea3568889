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
        await _make_sessions(relay.store.url)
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


async def _make_sessions(url):
    store, first = Store(Settings(redis=url)), [frames.parse(frame(0), frames.NO_LIMITS)]
    for prefix, count in GROUPS.items():
        for start in range(0, count, 500):
            names = [f"{prefix}{number}" for number in range(start, min(count, start + 500))]
            await asyncio.gather(*(store.writes.append(name, first) for name in names))
    await store.close()
