"""GET /v1/sessions"""

import random

import pytest

from relay.settings import Settings
from relay.store import Store
from tests.harness.streams import append, chunk
from tests.harness.waiting import wait_until


def listed(relay, **query):
    return relay.http.get("/v1/sessions", params=query).json()


def ids(page):
    return [item["sessionId"] for item in page["sessions"]]


def test_sessions_come_last_updated_first_in_pages(relay, other_relay, session):
    names = [f"{session}-{letter}" for letter in "abcde"]
    for name in names:
        append(relay, name, chunk("x"))
    first = listed(other_relay, prefix=session, limit=3)
    second = listed(relay, prefix=session, limit=3, cursor=first["next"])
    assert (ids(first) + ids(second), second["next"]) == (names[::-1], None)
    assert first["sessions"][0].keys() == relay.http.get(f"/v1/sessions/{names[0]}").json().keys()

    since = first["sessions"][0]["updatedAt"]
    wait_until(
        lambda: append(relay, names[0], chunk("y")) and ids(listed(relay, prefix=session))[0] == names[0]
    )
    assert ids(listed(relay, prefix=session, updatedAfter=since)) == [names[0]]


def test_an_expired_session_is_left_out(relay, redis, session):
    append(relay, session, chunk("x"))
    redis.client.delete(f"relay:{{{session}}}:log", f"relay:{{{session}}}:state")
    assert listed(relay, prefix=session) == {"sessions": [], "next": None}


@pytest.mark.parametrize("query", ["limit=0", "limit=201", "limit=x", "cursor=!", "updatedAfter=yesterday"])
def test_a_bad_value_gets_400(relay, query):
    response = relay.http.get(f"/v1/sessions?{query}")
    assert (response.status_code, query.partition("=")[0] in response.json()["detail"]) == (400, True)


async def test_both_ways_of_searching_the_index_agree_with_a_plain_sort(redis, session):
    rng, now = random.Random(1), redis.client.time()[0] * 1000
    heads = ["big:"] * 40 + ["Big:", "é:", "small:"]
    times = {f"{rng.choice(heads)}{number}": now - rng.randrange(300) for number in range(20_000)}
    store = Store(Settings(redis=redis.url, prefix=session, retention=600))
    for name, time in times.items():
        store.index.touch(name, time, [])
    await store.index.flush()
    everything = sorted(times, key=lambda name: (times[name], name.encode()), reverse=True)
    for patterns in (["*"], ["big:*", "é:*"], ["small:*", "small:1*"], [everything[5], "é:*", "none"], []):
        found, place = [], None
        for _ in range(4):
            page, place = await store.index.page(patterns, 150, updated_after=now - 250, after=place)
            found += page
            if place is None:
                break
        wanted = [
            n
            for n in everything
            if n in patterns or n.startswith(tuple(p[:-1] for p in patterns if "*" in p))
        ]
        assert found == [name for name in wanted if times[name] > now - 250][:600]
    await store.close()
