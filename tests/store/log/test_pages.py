"""Pages are bounded by bytes, and a large frame holds up no other session."""

import asyncio
import random

import pytest

from relay import Publisher, Settings
from relay.store import Store
from relay.store.log.read_ahead import ReadAhead
from relay.store.sizes import PAGE_BYTES, SHARED_BYTES
from tests.harness.proxy import Proxy
from tests.harness.streams import append, chunk, lines, names_of, read, texts_of

MIB = 1024 * 1024


@pytest.mark.parametrize("writer", ["ours", "keeps no cuts", "keeps no sizes", "bare"])
@pytest.mark.parametrize("seed", range(3))
async def test_a_page_is_bounded_whatever_the_frames_before_it(redis, relay, session, writer, seed):
    rng, sent, state = random.Random(seed), [], f"relay:{{{session}}}:state"
    for size, count in rng.sample(
        [(1, 3000), (7900, 200), (30_000, 40), (1, 9), (300_000, 3), (500, 700)], 6
    ):
        frames = [lines([chunk(f"{len(sent) + number}".ljust(size, "x"))]) for number in range(count)]
        if writer == "bare":
            for frame in frames:
                redis.client.xadd(f"relay:{{{session}}}:log", {"frame": frame})
        else:
            tail = append(relay, session, *frames)["offset"]
        if writer == "keeps no cuts" and rng.random() < 0.5:
            redis.client.hdel(state, "cuts", "measured", "uncut")
        elif writer == "keeps no sizes":
            redis.client.hset(state, mapping={"large": "", "unsized": tail})
        sent += [frame.replace(b": ", b":").replace(b", ", b",") for frame in frames]
    store = Store(Settings(redis=redis.url))
    pager, cursor, got, pages = store.log.pager(session), 0, [], 0
    while len(got) < len(sent):
        entries, pages = (await pager.read(cursor)).entries, pages + 1
        sizes = [len(entry.frame) for entry in entries]
        assert len(sizes) == 1 or (sum(sizes) < 2.1 * PAGE_BYTES and max(sizes, default=0) <= SHARED_BYTES)
        cursor, got = entries[-1].position if entries else cursor, got + [entry.frame for entry in entries]
        assert pages < 60
    await store.close()
    assert got == sent


async def test_reads_ahead_are_few_even_once_they_have_been_taken():
    ahead, answered = ReadAhead(), asyncio.Event()
    taken = [await ahead.start(reader, answered.wait) or ahead.take(reader) for reader in range(50)]
    assert sum(map(bool, taken)) == 4
    answered.set()
    await asyncio.gather(*filter(None, taken))
    await ahead.start("next", answered.wait)
    assert await ahead.take("next")


def test_a_large_frame_that_was_trimmed_is_a_gap(stack, session):
    redis = stack.redis()
    relay = stack.relay(redis, max_frames=2)
    first = append(relay, session, chunk("a"))["offset"]
    append(relay, session, chunk("x" * MIB), chunk("y" * MIB), chunk("b"))
    for after in (0, first):
        events = read(relay, session, after=after)
        assert (names_of(events)[0], texts_of(events)) == ("gap", ["y" * MIB, "b"])
    assert names_of(read(relay, session, after=first - 1))[:2] == ["reset", "gap"]


def test_a_gap_stops_short_of_before(stack, session):
    redis = stack.redis()
    relay = stack.relay(redis, max_frames=2)
    offsets = [append(relay, session, chunk(number))["offset"] for number in range(6)]
    events = read(relay, session, before=offsets[2])
    assert names_of(events) == ["gap", "end"]
    assert events[1].json == {"type": "gap", "after": 0, "through": offsets[2] - 1}
    resumed = {"Last-Event-ID": events[1].id}
    path = f"/v1/sessions/{session}/events"
    assert relay.http.get(path, params={"before": offsets[2]}, headers=resumed).status_code == 204
    assert names_of(read(relay, session, before=offsets[0])) == ["end"]


@pytest.mark.parametrize("through", ["redis", "relay"])
@pytest.mark.slow
async def test_a_large_frame_on_a_slow_link_holds_up_no_other_session(stack, redis, session, through):
    """The frame takes longer than --redis-timeout, and longer than its writer's lease."""
    text, times = "x" * 15 * MIB, {"redis_timeout": 1, "lease": 2}
    async with Proxy(redis.port, rate=5 * MIB) as link:
        url = f"redis://127.0.0.1:{link.port}"
        relay = await asyncio.to_thread(stack.relay, url, **times)
        async with Publisher(url if through == "redis" else relay.url, **times) as publisher:

            async def send_and_read():
                async with publisher.turn(session) as turn:
                    await turn.text(text)
                return texts_of(await asyncio.to_thread(read, relay, session))

            large, others = asyncio.create_task(send_and_read()), 0
            while not large.done():
                await asyncio.to_thread(append, relay, f"{session}-http", chunk(others))
                await asyncio.to_thread(read, relay, f"{session}-http", after="now")
                await asyncio.to_thread(
                    relay.http.get, f"/v1/sessions/{session}"
                )  # which ends an overdue turn
                await publisher.send(f"{session}-other", chunk(others))
                others += 1
            assert large.result() == [text]
        assert await asyncio.to_thread(relay.metric, "relay_redis_errors_total") == 0
        assert others > 10
