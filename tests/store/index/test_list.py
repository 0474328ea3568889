"""GET /v1/sessions"""

import json
import random
from datetime import datetime, timedelta

import pytest

from relay.settings import Settings
from relay.store import Store
from relay.store.lifecycle.stream import Publication
from tests.harness.streams import append, ask, chunk, ending, prompt, update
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


@pytest.mark.parametrize("spread_ms", [300, 60_000, 36_000_000, 3_600_000_000])
async def test_pages_of_the_index_agree_with_a_plain_sort(redis, session, spread_ms):
    """The spread decides which periods are searched by name, and which by time."""
    rng, now = random.Random(spread_ms), redis.client.time()[0] * 1000
    store, times = Store(Settings(redis=redis.url, prefix=session)), {}
    heads = ["big:"] * 40 + ["Big:", "é:", "small:"]
    names = [f"{rng.choice(heads)}{number}" for number in range(15_000)]
    dormant = [f"old:{number}" for number in range(1500)]
    for touched, latest in (
        (dormant, now - spread_ms // 2),
        (names, now),
        (rng.sample(names, 5000) + dormant[:20], now),
    ):
        for name in touched:
            store._outbox.add_activity(name, time := latest - rng.randrange(spread_ms), None)
            times[name] = max(time, times.get(name, 0))
        await store._outbox.flush(with_activity=True)
    await store.lifecycle.publish(Publication(removed=(removed := rng.sample(names, 500))))
    since = now - spread_ms * 5 // 4
    everything = sorted(times.keys() - removed, key=lambda name: (times[name], name.encode()), reverse=True)
    for patterns in (
        ["*"],
        ["big:*", "é:*"],
        ["small:*", "small:1*"],
        [everything[5], "é:*", "none"],
        [everything[5], "old:*", "old:1*", "big:"],
        [],
    ):
        found, place = [], None
        for _ in range(12):
            page, place = await store.index.places(patterns, 150, updated_after=since, after=place)
            found += [name for _, name in page]
            assert page == [(times[name], name) for _, name in page]
            if place is None:
                break
        prefixes = tuple(pattern[:-1] for pattern in patterns if "*" in pattern)
        wanted = [name for name in everything if name in patterns or name.startswith(prefixes)]
        assert found == [name for name in wanted if times[name] > since][:1800]
    assert redis.client.zcard(f"{session}:{{*}}:names") == 4 * len(everything)
    await store.close()


def test_the_index_keeps_nothing_of_an_expired_session(stack):
    redis = stack.redis()
    relay = stack.relay(redis, retention=1)
    for name in ("expired", "kept"):
        append(relay, name, chunk("a"))
    redis.client.persist("relay:{kept}:state")
    wait_until(lambda: not redis.client.exists("relay:{*}:jobs:index"))
    assert [each.split()[-1] for each in redis.client.zrange("relay:{*}:names", 0, -1)] == [b"kept"] * 4


def test_the_list_shows_each_session_as_its_own_route_does(stack):
    """The list reads most sessions without the script that the route uses."""
    relay = stack.relay(redis := stack.redis(), retention=3600)
    details = {"agent": "pool", "title": "Größe", "metadata": {"a": [1]}, "config": {"model": "m"}}
    for name in ("empty", "waiting", "queued"):
        relay.http.post("/v1/sessions", json={"sessionId": name, **details}).raise_for_status()
    for name in ("waiting", "queued", "queued"):
        body = {"prompt": "Hello", "ifRunning": "queue"}
        relay.http.post(f"/v1/sessions/{name}/prompt", json=body).raise_for_status()
    for name in ("idle", "closed", "stray"):
        append(relay, name, prompt("Hi"), update("session_info_update", title="Own"), chunk("x"), ending())
    append(relay, "running", prompt("Hi"), chunk("x"))
    append(relay, "asking", prompt("Hi"), ask(7))
    relay.http.post("/v1/sessions/closed/close").raise_for_status()
    redis.client.xadd("relay:{stray}:log", {"frame": json.dumps(chunk("y"))})

    wait_until(lambda: len(ids(listed(relay))) == 8)
    for document in listed(relay)["sessions"]:
        own = relay.http.get(f"/v1/sessions/{document['sessionId']}").json()
        expiries = [datetime.fromisoformat(each.pop("expiresAt")) for each in (document, own)]
        assert document == own
        assert abs(expiries[0] - expiries[1]) < timedelta(seconds=1)
