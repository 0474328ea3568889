"""The rule by which a changed retention reaches a session, which Python and Lua must follow alike."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relay.settings import Settings
from relay.store import Store
from relay.store.install.policy import Expiry, Policy, PolicyRevision

DAY = 86_400_000
retentions = st.sampled_from([None, 10 * DAY, 30 * DAY, 365 * DAY])
histories = st.lists(st.tuples(retentions, st.booleans()), min_size=1, max_size=4)


def policy_of(history, since):
    return Policy(tuple(PolicyRevision(since + n, ms, None, idle) for n, (ms, idle) in enumerate(history, 1)))


def expiry_of(retention_ms, updated):
    return Expiry(retention_ms, retention_ms and updated + retention_ms)


@given(retentions, histories)
def test_only_a_change_that_reaches_idle_sessions_shortens_a_life(first, history):
    noted = expiry_of(first, 0)
    found = policy_of([(ms, False) for ms, _ in history], DAY).expiry(0, 0, noted)
    longest = max([first, *(ms for ms, _ in history)], key=lambda ms: ms or float("inf"))
    assert found == expiry_of(longest, 0)


def test_what_had_expired_before_a_change_stays_so():
    noted = expiry_of(DAY, 0)
    assert policy_of([(None, False)], 2 * DAY).expiry(0, 0, noted) == noted


@settings(max_examples=40)
@given(retentions, histories, st.integers(0, 3))
def test_redis_and_a_manifest_come_to_the_same_expiry(redis, first, history, seen):
    async def update(policy):
        store = Store(Settings(redis=redis.url, prefix="policy"))
        await store._migration.upgrade(["s"], policy)
        await store.close()

    key, now = "policy:{s}:state", redis.client.time()[0] * 1000
    noted, policy = expiry_of(first, updated := now - 5 * DAY), policy_of(history, now)
    redis.client.delete(key)
    redis.client.hset(key, mapping={"format": 2, "updated": updated, "policy": now + seen})
    if first:
        redis.client.hset(key, "retention", first)
        redis.client.pexpireat(key, noted.at_ms)
    asyncio.run(update(policy))
    wanted = policy.expiry(now + seen, updated, noted)
    assert redis.client.pexpiretime(key) == pytest.approx(wanted.at_ms or -1, abs=1000 if wanted.at_ms else 0)
    assert int(redis.client.hget(key, "retention") or 0) == (wanted.retention_ms or 0)
