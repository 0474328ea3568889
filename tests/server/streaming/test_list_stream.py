"""The list of sessions as a stream."""

import asyncio
import contextlib
import sys

import httpx
import pytest

from relay.protocol import frames
from relay.settings import Settings
from relay.store import Store
from tests.harness.credentials import SECRET, bearer
from tests.harness.streams import (
    Stream,
    append,
    ask,
    chunk,
    ending,
    lines,
    names_of,
    open_stream,
    prompt,
    result,
)
from tests.harness.topologies import Cluster, Sentinel
from tests.harness.waiting import PATIENCE

DIES = """
import asyncio, os, sys
from relay.protocol import frames
from relay.settings import Settings
from relay.store import Store
store = Store(Settings(redis=sys.argv[1], redis_timeout=1))
store._outbox.add_change = lambda *arguments: os._exit(0)
asyncio.run(store.log.append("s", [frames.parse(sys.argv[2].encode(), frames.NO_LIMITS)]))
"""


@contextlib.asynccontextmanager
async def open_list(relay, headers=None, **query):
    headers = {"Accept": "text/event-stream", **(headers or {})}
    async with (
        httpx.AsyncClient(timeout=PATIENCE, trust_env=False, verify=False) as client,
        client.stream("GET", f"{relay.url}/v1/sessions", params=query, headers=headers) as response,
    ):
        assert response.status_code == 200
        yield Stream(response)


@pytest.mark.parametrize("kind", ["single", "cluster"])
async def test_each_kind_of_change_comes_on_any_replica_and_only_within_the_token(stack, kind):
    redis = stack.redis() if kind == "single" else Cluster(stack, shards=2, replicas=0)
    one, two = (stack.relay(redis, jwt_secret=SECRET) for _ in range(2))
    one.http.headers.update(bearer())
    path = "/v1/sessions/ann:1"
    steps = [
        (lambda: one.http.post("/v1/sessions", json={"sessionId": "ann:1"}), "running", False),
        (lambda: append(one, "ann:1", chunk("a")), "running", True),
        (lambda: append(one, "ann:1", ask()), "pending", [ask()]),
        (lambda: append(one, "ann:1", result(7, outcome={})), "pending", []),
        (lambda: one.http.patch(path, json={"title": "Mine"}), "title", "Mine"),
        (lambda: append(one, "ann:1", ending()), "running", False),
        (lambda: one.http.post(f"{path}/close"), "closed", True),
    ]
    async with open_list(two, bearer("read", ["ann:*", "exact"])) as stream:
        await stream.until("live")
        for step, name, value in steps:
            for other in ("bob:1", "ann", "exactly"):
                append(one, other, prompt("private"), ending())
            step()
            document = (await stream.until("session")).json
            assert (document["sessionId"], document[name]) == ("ann:1", value)
        assert document | {"expiresAt": 0} == one.http.get(path).json() | {"expiresAt": 0}
        append(one, "exact", prompt("Hi"))
        await stream.until("session")
        append(one, "exact", chunk("no change"))
        one.http.delete(path)
        assert (await stream.until("removed")).json == {"type": "removed", "sessionId": "ann:1"}
    assert names_of(stream.events) == ["live", *["session"] * 8, "removed"]


async def test_it_resumes_with_states_and_resets_where_it_cannot_tell(relay, other_relay, session):
    async with open_list(relay, prefix=session) as stream:
        cursor = (await stream.until("live")).id
        for _ in range(3):
            append(relay, f"{session}-a", prompt("Hi"), ending())
        append(relay, f"{session}-b", prompt("Hi"))
        while (await stream.until("session")).json["sessionId"] != f"{session}-b":
            pass
    async with open_list(other_relay, {"Last-Event-ID": cursor}, prefix=session) as stream:
        await stream.until("live")
    assert [each.json["running"] for each in stream.events if each.name == "session"] == [False, True]
    no_change = str(int(cursor) + 1)  # the offset before it is one, if the two were told together
    async with open_list(other_relay, {"Last-Event-ID": no_change}, prefix=session) as stream:
        await stream.until("live")
    assert names_of(stream.events) == ["reset", "live"]


@pytest.mark.slow
async def test_readers_that_resume_together_share_their_reads_and_each_gets_its_own(stack):
    redis = stack.redis()
    one, two = (stack.relay(redis, jwt_secret=SECRET, no_audit=True) for _ in range(2))
    writer = Store(Settings(redis=redis.url))
    cursors, written = [], []
    for batch in range(10):  # Together they are more than a page of changes, and more than a step.
        cursors.append(await writer.lifecycle.last())
        written.append([f"user-{number % 30}:{batch * 20 + number}" for number in range(150)])
        turn = [frames.from_dict(prompt("Hi")), frames.from_dict(ending())]
        await asyncio.gather(*(writer.log.append(name, turn) for name in written[-1]))
        await writer._outbox.flush(with_activity=True)
    await writer.close()

    async def resume(relay, prefix, batch):
        missed = {name for names in written[batch:] for name in names if name.startswith(prefix)}
        headers = bearer("read", [prefix + "*"]) | {"Last-Event-ID": str(cursors[batch])}
        async with open_list(relay, headers) as stream:
            seen = [(await stream.until("session")).json["sessionId"] for _ in missed]
            if "live" not in names_of(stream.events):
                await stream.until("live")
        assert set(seen) == missed
        assert sorted(names_of(stream.events)) == ["live", *["session"] * len(missed)]

    async def bytes_from_redis(*readers):
        before = redis.client.info("stats")["total_net_output_bytes"]
        await asyncio.gather(*readers)
        return redis.client.info("stats")["total_net_output_bytes"] - before

    alone = await bytes_from_redis(resume(one, "", 0))
    together = await bytes_from_redis(
        *(resume(two, f"user-{number}:", 9 - number % 10) for number in range(30)),
        *(resume(two, "", number % 3) for number in range(10)),
    )
    assert together < 5 * alone


async def test_a_second_reader_that_resumes_gets_the_state_after_a_newer_change(relay, session):
    async with open_list(relay, prefix=session) as watching:
        cursor = (await watching.until("live")).id
        for frame, running in ((prompt("Hi"), True), (ending(), False)):
            append(relay, session, frame)
            await watching.until("session")
            async with open_list(relay, {"Last-Event-ID": cursor}, prefix=session) as resumed:
                assert (await resumed.until("session")).json["running"] == running


@pytest.mark.slow
async def test_a_writer_that_dies_after_its_append_hides_nothing(stack):
    relay = stack.relay(redis := stack.redis())
    async with open_list(relay) as stream:
        await stream.until("live")
        for frame, running in ((chunk("starts a turn"), True), (ending(), False)):
            writer = await asyncio.create_subprocess_exec(
                sys.executable, "-c", DIES, redis.url, lines([frame])
            )
            assert await writer.wait() == 0
            assert (await stream.until("session")).json["running"] == running


async def test_a_lost_workers_turn_ends_in_the_list_with_no_reader(stack):
    relay = stack.relay(stack.redis(), lease=0.5, turn_timeout=1)
    append(relay, "s", prompt("Hi"))
    async with open_list(relay) as stream:
        while (await stream.until("session")).json["running"]:
            pass


@pytest.mark.parametrize("kind", ["sentinel", "cluster"])
async def test_a_failover_that_undoes_a_change_is_a_reset(stack, kind):
    redis = Sentinel(stack) if kind == "sentinel" else Cluster(stack)
    relay = stack.relay(redis, min_replicas=0)
    # In a Cluster, the changes themselves are on a shard that stays up.
    session = next(
        name for name in "abcdefgh" if kind == "sentinel" or redis.primary(name) is not redis.primary("*")
    )
    append(relay, session, prompt("Hi"))
    async with open_list(relay) as stream:
        await stream.until("live")
        await asyncio.to_thread(redis.replicate, session)
        await asyncio.to_thread(redis.cut_replication, session)
        append(relay, session, ending())
        while (seen := await stream.until("session")).json["running"]:
            pass
        await asyncio.to_thread(redis.fail_over, session, kill=True)
        await stream.until("reset")
    async with open_list(relay, {"Last-Event-ID": seen.id}) as stream:
        await stream.until("reset")


@pytest.mark.parametrize("fault", ["pause", "kill"])
async def test_a_dead_shard_holds_up_only_its_own_sessions_and_hides_none(stack, fault):
    redis = Cluster(stack, shards=2, replicas=0, aof=True, cluster_require_full_coverage="no", down_after=60)
    relay = stack.relay(redis, redis_timeout=60)
    live, dead = (
        next(name for name in "abcdefgh" if (redis.primary(name) is redis.primary("*")) == is_live)
        for is_live in (True, False)
    )
    append(relay, dead, prompt("Hi"))

    async def hear(stream, session, running):
        async with asyncio.timeout(10):
            while True:
                event = await stream.until("session")
                if (event.json["sessionId"], event.json["running"]) == (session, running):
                    return event

    async with open_list(relay) as stream:
        before = (await stream.until("live")).id
        # The shard goes between a change and the list's look at it.
        writer = Store(Settings(redis=redis.url))
        add_change, held = writer._outbox.add_change, []
        writer._outbox.add_change = lambda *change: held.append(change)
        await writer.log.append(dead, [frames.from_dict(ending())])
        getattr(redis.primary(dead), fault)()
        add_change(*held[0])
        await writer._outbox.flush()
        await writer.disconnect()

        append(relay, live, prompt("Hi"))
        await hear(stream, live, running=True)
        append(relay, live, ending())
        during = (await hear(stream, live, running=False)).id
        async with open_list(relay, {"Last-Event-ID": before}) as resumed:
            await hear(resumed, live, running=False)
            await resumed.until("live")
            await asyncio.to_thread(redis.heal)
            if fault == "kill":  # a primary that has restarted may have lost changes
                await asyncio.gather(stream.until("reset"), resumed.until("reset"))
            else:
                after = (await hear(stream, dead, running=False)).id
                await hear(resumed, dead, running=False)
    await writer.close()
    if fault == "pause":
        # A reader that left during the fault is told too, and one that has been told has moved on.
        async with open_list(relay, {"Last-Event-ID": during}) as stream:
            await hear(stream, dead, running=False)
        assert int(after) > int(during)


@pytest.mark.slow
async def test_it_ends_with_its_token_and_with_a_drain_and_counts_as_a_stream(stack):
    relay = stack.relay(
        stack.redis(), jwt_secret=SECRET, max_streams=1, drain_delay=0, drain_seconds=0, heartbeat=0.2
    )
    async with open_list(relay, bearer(ttl=2)) as stream:
        await stream.until("comment")
        async with open_list(relay, bearer()) as refused:
            assert b"--max-streams" in b"".join(each.data for each in await refused.rest())
        assert (await stream.until("end")).json["reason"] == "token_expired"
    async with open_list(relay, bearer()) as stream:
        await stream.until("live")
        assert await asyncio.to_thread(relay.stop) == 0
        assert (await stream.rest())[-1].name == "comment" and "end" not in names_of(stream.events)


def test_a_client_that_accepts_both_gets_the_list(relay):
    answer = relay.http.get("/v1/sessions", headers={"Accept": "application/json, text/event-stream"})
    assert "sessions" in answer.json()


async def test_a_session_that_is_refused_ends_its_stream_and_leaves_the_list(relay, redis, session):
    append(relay, session, chunk("a"))
    async with open_list(relay, prefix=session) as listed, open_stream(relay, session) as stream:
        await stream.until("live")
        cursor = (await listed.until("live")).id
        append(relay, session, ending())
        await listed.until("session")
        redis.client.hset(f"relay:{{{session}}}:state", "format", 99)
        redis.client.execute_command("SPUBLISH", f"relay:{{{session}}}:live:0", "")
        assert (await stream.until("end")).json["reason"] == "newer_format"
    async with open_list(relay, {"Last-Event-ID": cursor}, prefix=session) as listed:
        assert (await listed.until("removed")).json["sessionId"] == session
    redis.client.delete(f"relay:{{{session}}}:state", f"relay:{{{session}}}:log")
