"""Feeds check many tails with plain commands, which must find what the snapshot script does."""

import asyncio
import json

import pytest

from relay.protocol import frames
from relay.settings import Settings
from relay.store import Store
from relay.store.install.policy import Policy, PolicyRevision
from tests.harness.streams import chunk, ending, prompt

CANCEL = {"jsonrpc": "2.0", "method": "session/cancel", "params": {"sessionId": "s"}}
OPEN = {
    "empty": [],
    "running": [prompt("hi"), chunk("a")],
    "cancelled": [prompt("hi"), CANCEL],
    "ended": [prompt("hi"), ending()],
}


def parsed(batch):
    return [frames.parse(json.dumps(each).encode(), frames.NO_LIMITS) for each in batch]


@pytest.mark.parametrize("retention_ms", [None, 600_000])
async def test_tails_are_the_snapshots_or_are_left_to_them(redis, session, retention_ms):
    store = Store(Settings(redis=redis.url, prefix=f"tails{retention_ms}"))
    log, keys = store.log, store._keys.session
    await store._install.stored_policy.update(lambda *_: Policy((PolicyRevision(5, retention_ms),)))
    others = [session + each for each in ("closed", "deleted", "newer", "loading", "bare", "missing")]
    for name in [*(session + each for each in OPEN), *others[:4]]:
        await log.create(name, None)
    for name, batch in OPEN.items():
        await log.append(session + name, parsed(batch))
    await log.close(others[0])
    await log.delete(others[1])
    redis.client.hset(keys(others[2]).state, "format", 99)
    redis.client.hset(keys(others[3]).state, "loader", "x")
    redis.client.xadd(keys(others[4]).log, {"frame": "{}"})

    assert await log.tails(others) == [None] * len(others)
    names = [session + each for each in OPEN]
    tails, *pages = await asyncio.gather(log.tails(names), *(log.pager(name).read(None) for name in names))
    await store.close()
    for found, page in zip(tails, pages, strict=True):
        expected = page.session
        assert found.tail == expected.tail
        assert (found.due_in, found.expires_in) == pytest.approx(
            (expected.due_in, expected.expires_in), abs=3
        )


async def test_calls_that_find_a_script_missing_load_it_once(stack, session):
    redis = stack.redis()
    store = Store(Settings(redis=redis.url))
    await store.log.append(session, parsed([chunk("a")]))
    redis.client.config_resetstat()
    await asyncio.gather(*(store.log.state(session) for _ in range(50)))
    assert redis.client.info("commandstats")["cmdstat_script|load"]["calls"] < 5
    await store.close()
