"""The appends of many sessions in one request."""

import asyncio
import json

import httpx
import pytest

from relay import Publisher, Settings, create_app
from relay.protocol.writes.batched_appends import Append
from tests.harness.credentials import SECRET, bearer
from tests.harness.proxy import Proxy
from tests.harness.streams import append_numbered, chunk, read, texts_of
from tests.harness.topologies import Cluster
from tests.harness.waiting import eventually


def one(session, *frames, **fields):
    return {"sessionId": session, "writer": "w", "frames": frames, **fields}


def test_each_append_is_checked_and_refused_by_itself(stack, redis, session):
    relay = stack.relay(redis, jwt_secret=SECRET)
    appends = [
        one(f"{session}:a", chunk("\ud83d")),
        one("another", chunk("x")),
        one(f"{session}:b", {"no": "frame"}),
        one(f"{session}:c", chunk("x"), number=3),
        one(f"{session}:d/", chunk("x")),
        one(f"{session}:e", chunk("x"), resumeToken=1),
    ]
    body, headers = json.dumps({"appends": appends}), bearer("publish", [f"{session}:*"])
    for _ in range(2):
        results = relay.http.post("/v1/frames", content=body, headers=headers).json()["results"]
        codes = [each.get("error", {}).get("code") or each.get("expected") for each in results]
        assert codes == [None, "forbidden", "invalid_frame", 1, "bad_request", "bad_request"]
    assert redis.client.keys(f"*{session}*:log") == [f"relay:{{{session}:a}}:log".encode()]
    assert redis.client.xlen(f"relay:{{{session}:a}}:log") == 1
    assert relay.http.post("/v1/frames", content=body).status_code == 401
    assert relay.http.post("/v1/frames", content=body, headers=bearer("read prompt admin")).status_code == 403


@pytest.mark.parametrize("step", ["parse_frames", "as_writer"])
async def test_a_bug_that_one_append_meets_fails_no_other(redis, session, step, monkeypatch, caplog):
    real = getattr(Append, step)

    def with_bug(append, *arguments):
        if append.session_id.endswith(":b"):
            raise KeyError("a secret")
        return real(append, *arguments)

    monkeypatch.setattr(Append, step, with_bug)
    app = create_app(Settings(redis=redis.url))
    body = {"appends": [one(f"{session}:{name}", chunk(name)) for name in "abc"]}
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http,
    ):
        response = await http.post("http://localhost/v1/frames", json=body)
    codes = [each.get("error", {}).get("code") for each in response.json()["results"]]
    assert codes == [None, "internal", None]
    assert [redis.client.xlen(f"relay:{{{session}:{name}}}:log") for name in "abc"] == [1, 0, 1]
    assert "a secret" in caplog.text and "a secret" not in response.text


@pytest.mark.parametrize("count", [3, 2000])
def test_a_repeat_that_overlaps_stores_only_what_is_new(relay, session, count):
    texts = [f"{number} " for number in range(count)]
    append_numbered(relay, session, *map(chunk, texts[:2]), writer="w")
    append_numbered(relay, session, *map(chunk, texts[1:]), writer="w", number=2)
    assert texts_of(read(relay, session)) == texts


async def test_a_publisher_sends_many_sessions_in_few_requests_and_each_frame_once(relay, session):
    names, requests = [f"{session}:{number}" for number in range(40)], []

    def is_lost(response):
        if response.startswith(b"HTTP/"):
            requests.append(response)
            return len(requests) == 2

    async with Proxy(relay.port, is_lost) as proxy, Publisher(proxy.url) as publisher:
        for text in "ab":
            for name in names:
                await publisher.send(name, chunk(text))
            await publisher.flush()
            assert text == "b" or len(requests) == 1
    assert [texts_of(read(relay, name)) for name in names] == [["a", "b"]] * 40


async def test_a_shard_that_hangs_does_not_hold_up_the_other_sessions_of_a_request(stack):
    cluster = Cluster(stack, shards=2, replicas=0, cluster_require_full_coverage="no", down_after=600)
    relay = stack.relay(cluster, redis_timeout=1)
    stuck = next(name for name in "abcdefgh" if cluster.primary(name) is not cluster.primary("*"))
    free = next(name for name in "abcdefgh" if cluster.primary(name) is cluster.primary("*"))
    async with Publisher(relay.url) as publisher:
        cluster.primary(stuck).pause()
        await publisher.send(stuck, chunk("late"))
        async with asyncio.timeout(20), publisher.turn(free) as turn:  # A second for each would be 50.
            for _ in range(50):
                await turn.text("x")
                await turn.flush()
        cluster.primary(stuck).resume()
    await eventually(lambda: texts_of(read(relay, stuck)) == ["late"])
