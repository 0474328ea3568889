"""Publisher and BlockingPublisher, directly and through a relay."""

import asyncio
import contextlib
import random
import signal
import sys
import time

import acp
import pytest

from relay import BlockingPublisher, Publisher, RelayError
from tests.harness.proxy import Proxy
from tests.harness.streams import (
    append,
    chunk,
    ending,
    frames_of,
    names_of,
    open_stream,
    prompt,
    read,
    texts_of,
)
from tests.harness.waiting import PATIENCE, eventually

LEASE = 2.0


@pytest.fixture(params=["redis", "relay"])
def url(request, redis, relay):
    return {"redis": redis.url, "relay": relay.url}[request.param]


@pytest.fixture(scope="module")
def judges(module_stack, redis):
    return [module_stack.relay(redis, lease=LEASE, cancel_timeout=0.5) for _ in range(2)]


def kinds(frames):
    return [frame["params"]["update"]["sessionUpdate"] for frame in frames if "method" in frame]


async def test_a_turn_opens_streams_and_ends(url, relay, session):
    async with Publisher(url) as publisher, publisher.turn(session) as turn:
        await turn.thought("hm")
        await turn.update({"sessionUpdate": "tool_call", "toolCallId": "t", "title": "Read"})
        await turn.text("世界 \ud83d")
        turn.stop_reason = "max_tokens"
    events = read(relay, session)
    frames = frames_of(events)
    assert kinds(frames) == ["state_update", "agent_thought_chunk", "tool_call", "agent_message_chunk"]
    assert (texts_of(events), frames[0]["params"]["sessionId"]) == (["世界 \ud83d"], session)
    assert frames[-1] == ending("max_tokens", id=int(events[1].id)) == ending("max_tokens", id=turn.id)


async def test_it_takes_a_prompted_turn_and_answers_with_the_prompts_id(url, relay, session):
    started = append(relay, session, prompt("go", id="p"))["turn"]
    async with Publisher(url) as publisher, publisher.turn(session) as turn:
        assert turn.id == started
    assert frames_of(read(relay, session))[-1] == ending(id="p")


async def test_an_exception_ends_the_turn_and_its_text_goes_only_to_the_log(url, relay, session, caplog):
    async with Publisher(url) as publisher:
        with pytest.raises(KeyError):
            async with publisher.turn(session):
                raise KeyError("password")
    events = read(relay, session)
    error = frames_of(events)[-1]["error"]
    assert (error["message"], error["data"]["reason"]) == ("The agent failed.", "agent_error")
    assert not any(b"password" in event.data for event in events)
    assert "password" in caplog.text and error["data"]["errorId"] in caplog.text


async def test_a_cancelled_task_ends_its_turn_as_cancelled(url, relay, session):
    async def work(publisher, opened):
        async with publisher.turn(session):
            opened.set()
            await asyncio.Future()

    async with Publisher(url) as publisher:
        task = asyncio.create_task(work(publisher, opened := asyncio.Event()))
        await opened.wait()
        task.cancel()
        await asyncio.wait([task])
    assert frames_of(read(relay, session))[-1]["result"] == {"stopReason": "cancelled"}


@pytest.mark.parametrize("prompted", [False, True])
async def test_a_turn_that_is_cancelled_while_it_opens_ends_with_its_id(url, relay, session, prompted):
    async def work(publisher):
        async with publisher.turn(session):
            raise AssertionError("it was to be cancelled before this")

    if prompted:
        append(relay, session, prompt("go", id="p"))
    async with Publisher(url) as publisher:
        task = asyncio.create_task(work(publisher))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
    events = read(relay, session)
    assert frames_of(events)[-1] == ending("cancelled", id="p" if prompted else int(events[1].id))


async def test_closing_ends_a_turn_that_was_only_just_sent_with_its_own_id(url, relay, session):
    async with Publisher(url) as publisher:
        await publisher.send(session, prompt("one", id="first"))
        await publisher.flush()
        await publisher.send(session, ending(id="first"))
        await publisher.send(session, prompt("two", id="second"))
    last = frames_of(read(relay, session))[-1]
    assert (last["id"], last["error"]["data"]["reason"]) == ("second", "worker_lost")


async def test_closing_while_a_prompt_is_being_claimed_ends_it_with_its_id(redis, relay, session):
    turn = append(relay, session, prompt("go", id="p"))["turn"]
    async with Publisher(redis.url) as publisher:
        claiming = asyncio.create_task(publisher._sender.outbox(session).claim(turn))
        await asyncio.sleep(0)
    claiming.cancel()
    await asyncio.gather(claiming, return_exceptions=True)
    assert frames_of(read(relay, session))[-1]["id"] == "p"


async def test_until_cancelled_leaves_its_block_at_a_cancel_and_hides_nothing_else(url, relay, session):
    async with Publisher(url) as publisher, publisher.turn(session) as turn:
        with pytest.raises(TimeoutError):
            async with turn.until_cancelled():
                raise TimeoutError
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0), turn.until_cancelled():
                await asyncio.Future()
        async with turn.until_cancelled():
            await turn.text("whole")
        append(relay, session, {"jsonrpc": "2.0", "method": "session/cancel", "params": {}})
        for _ in range(2):
            async with asyncio.timeout(PATIENCE), turn.until_cancelled():
                await asyncio.Future()
        await turn.text("after")
        await turn.flush()
    events = read(relay, session)
    assert (texts_of(events), frames_of(events)[-1]) == (["whole", "after"], ending("cancelled", id=turn.id))


async def test_raw_frames_as_dicts_bytes_and_official_models(url, relay, session):
    model = acp.schema.AgentMessageChunk(
        session_update="agent_message_chunk", content=acp.schema.TextContentBlock(type="text", text="model")
    )
    async with Publisher(url) as publisher:
        await publisher.send(session, chunk("dict"))
        await publisher.send(session, b'{"jsonrpc": "2.0", "method": "x", "params": {"n": 1.10}}\n')
        await publisher.send(session, acp.SessionNotification(session_id="s", update=model))
        await publisher.send(session, model)
        async with publisher.turn(session) as turn:
            await turn.update(model)
            await turn.send({"jsonrpc": "2.0", "id": 1, "result": acp.PromptResponse(stop_reason="refusal")})
    events = read(relay, session)
    assert texts_of(events) == ["dict", "model", "model", "model"]
    assert (events[2].data, events[3].json) == (
        b'{"jsonrpc":"2.0","method":"x","params":{"n":1.10}}',
        chunk("model"),
    )
    assert frames_of(events)[-1] == ending("refusal"), "and no second ending"


async def test_a_filter_changes_and_drops_frames(url, relay, session):
    def hide(frame):
        content = frame["params"]["update"]["content"]
        content["text"] = content["text"].replace("secret", "***")
        return None if content["text"] == "drop" else frame

    async with Publisher(url, filter=hide) as publisher, publisher.turn(session) as turn:
        for text in ("a secret", "drop", "kept"):
            await turn.text(text)
    assert texts_of(read(relay, session)) == ["a ***", "kept"]


async def test_a_frame_that_cannot_be_stored_raises_at_its_call(url, relay, session):
    async with Publisher(url, max_frame_bytes=500) as publisher, publisher.turn(session) as turn:
        for send, code in [
            (turn.text("x" * 500), "too_large"),
            (turn.text(None), "invalid_frame"),
            (turn.send({"method": "x"}), "invalid_frame"),
            (turn.update({"sessionUpdate": object()}), "invalid_frame"),
            (publisher.send("a b", chunk("a")), "bad_request"),
        ]:
            with pytest.raises(RelayError) as raised:
                await send
            assert raised.value.code == code
        await turn.text("still fine")
    assert texts_of(read(relay, session)) == ["still fine"]
    with pytest.raises(RelayError, match="has ended"):
        await turn.text("late")


async def test_a_frame_that_only_the_relay_refuses_is_a_gap_and_the_turn_goes_on(stack, redis, session):
    relay, large = stack.relay(redis, max_frame_bytes=2000, max_batch_frames=3), "x" * 3000
    async with Publisher(relay.url) as publisher:
        async with publisher.turn(session) as turn:
            for text in ["a", "b", "c", "d", large, "e"]:
                await turn.text(text)
            with pytest.raises(RelayError, match="--max-frame-bytes"):
                await turn.flush()
            with pytest.raises(RelayError, match="--max-frame-bytes"):
                await turn.request_permission({"toolCallId": "t", "title": large})
        events = read(relay, session)
        assert names_of(events) == [*["frame"] * 5, "gap", "frame", "gap", "frame", "live", "end"]
        assert (texts_of(events), frames_of(events)[-1]) == (list("abcde"), ending(id=turn.id))

        for frame in (prompt(large), chunk("f"), ending() | {"_meta": large}):
            await publisher.send(session, frame)
        with pytest.raises(RelayError, match="--max-frame-bytes"):
            await publisher.flush()
    events = read(relay, session, after=events[-2].id)
    assert names_of(events) == ["gap", "frame", "frame", "gap", "frame", "live", "end"]
    assert frames_of(events)[-1]["error"]["data"]["reason"] == "agent_error"


async def test_a_stop_reason_that_is_no_json_still_ends_the_turn(url, relay, session):
    async with Publisher(url) as publisher:
        with pytest.raises(TypeError):
            async with publisher.turn(session) as turn:
                with pytest.raises(RelayError, match="an update is a dict"):
                    await turn.update("hello")
                turn.stop_reason = object()
        assert frames_of(read(relay, session))[-1]["error"]["data"]["reason"] == "agent_error"


async def test_a_second_writer_is_told_who_holds_the_lease(url, relay, session):
    async with Publisher(url, name="première") as first, Publisher(url) as second:
        async with first.turn(session) as turn:
            for other in (first, second):
                with pytest.raises(RelayError, match="held by première") as raised:
                    async with other.turn(session):
                        pass
                assert raised.value.code == "lease_held"
            refused = relay.http.post(f"/v1/sessions/{session}/frames", json=chunk("intruder"))
            assert (refused.status_code, "première" in refused.json()["detail"]) == (409, True)
            append(relay, session, {"jsonrpc": "2.0", "method": "session/cancel", "params": {}})
            await asyncio.wait_for(turn.cancelled.wait(), PATIENCE)
        async with second.turn(session) as turn:
            assert not turn.cancelled.is_set()
    results = [
        frame["result"]["stopReason"] for frame in frames_of(read(relay, session)) if "result" in frame
    ]
    assert results == ["cancelled", "end_turn"]


async def test_a_deleted_session_is_not_brought_back(url, relay, session):
    async with Publisher(url) as publisher:
        with pytest.raises(RelayError, match="was deleted"):
            async with publisher.turn(session) as turn:
                relay.http.delete(f"/v1/sessions/{session}")
                await turn.text("a")
    assert relay.http.get(f"/v1/sessions/{session}").status_code == 410


WORKER = """
import asyncio, sys, relay
async def main():
    async with relay.Publisher(sys.argv[1], lease=float(sys.argv[3])) as publisher:
        try:
            async with publisher.turn(sys.argv[2]) as turn:
                for _ in range(3000):
                    await turn.text("alive")
                    await asyncio.sleep(0.02)
        except relay.RelayError as error:
            print(error.code, error)
asyncio.run(main())
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "paused"])
async def test_a_lost_worker_gets_one_ending_and_is_fenced(stack, redis, judges, session, number):
    worker = stack.process([sys.executable, "-c", WORKER, redis.url, session, LEASE])
    async with contextlib.AsyncExitStack() as opened:
        streams = [
            await opened.enter_async_context(open_stream(judge, session, wait=30, until="turn"))
            for judge in judges
        ]
        for _ in range(3):
            await streams[0].until("frame")
        worker.send_signal(number)
        seen = [frames_of(await stream.rest()) for stream in streams]
    if number == signal.SIGSTOP:
        assert worker.stop(signal.SIGCONT) == 0
        assert worker.output().startswith("turn_ended") and "worker_lost" in worker.output()
    assert seen[0] == seen[1] == frames_of(read(judges[0], session))
    assert [frame["error"]["data"] for frame in seen[0] if "id" in frame] == [{"reason": "worker_lost"}]


async def test_the_next_writer_ends_a_lost_workers_turn_with_no_reader_there(stack, redis, relay, session):
    worker = stack.process([sys.executable, "-c", WORKER, redis.url, session, LEASE])
    await eventually(lambda: redis.client.xlen(f"relay:{{{session}}}:log") > 1)
    worker.kill()

    async def take_over():
        with contextlib.suppress(RelayError):
            async with Publisher(redis.url) as publisher, publisher.turn(session):
                return True

    await eventually(take_over)
    outcomes = [
        frame.get("result") or frame["error"]["data"]
        for frame in frames_of(read(relay, session))
        if "id" in frame
    ]
    assert outcomes == [{"reason": "worker_lost"}, {"stopReason": "end_turn"}]


@pytest.mark.slow
async def test_silent_and_even_blocked_workers_keep_their_leases(redis, judges, session):
    async def silent(url, name):
        async with Publisher(url, lease=LEASE) as publisher, publisher.turn(name):
            await asyncio.sleep(LEASE * 2.5)

    def blocked(name):
        with BlockingPublisher(redis.url, lease=LEASE) as publisher, publisher.turn(name) as turn:
            turn.text("a")
            time.sleep(LEASE * 2.5)
            turn.stop_reason = "refusal"

    async def outcome(name):
        async with open_stream(judges[0], name, wait=30, until="turn") as stream:
            return frames_of(await stream.rest())[-1].get("result")

    one, two, three = (f"{session}-{number}" for number in range(3))
    work = [silent(redis.url, one), silent(judges[1].url, two), asyncio.to_thread(blocked, three)]
    results = await asyncio.gather(*map(outcome, (one, two, three)), *work)
    assert [result["stopReason"] for result in results[:3]] == ["end_turn", "end_turn", "refusal"]


def test_the_blocking_publisher_raises_the_same_errors(redis, relay, session):
    with BlockingPublisher(redis.url) as publisher:
        with pytest.raises(ZeroDivisionError), publisher.turn(session) as turn:
            turn.text(str(1 / 0))
        with pytest.raises(RelayError, match="not JSON"):
            publisher.send(session, b"{")
    assert frames_of(read(relay, session))[-1]["error"]["data"]["reason"] == "agent_error"


def test_a_blocking_turn_revises_and_withdraws(redis, relay, session):
    with BlockingPublisher(redis.url) as publisher, publisher.turn(session) as turn:
        turn.thought("unsure")
        turn.withdraw(turn.message_id)
        turn.text("wrong")
        turn.revise(turn.message_id, "right")
    [stored] = relay.http.get(f"/v1/sessions/{session}/turns").json()["turns"]
    assert [item["text"] for item in stored["items"] if "text" in item] == ["right"]


@pytest.mark.parametrize("through", ["redis", "relay"])
@pytest.mark.slow
async def test_10000_frames_are_each_stored_once_though_replies_are_lost(redis, relay, session, through):
    rng, sent = random.Random(1), [str(number) for number in range(10_000)]
    port, scheme = (redis.port, "redis") if through == "redis" else (relay.port, "http")
    async with Proxy(port, lose_reply=lambda data: b"offset" in data and rng.random() < 0.25) as proxy:
        async with (
            Publisher(f"{scheme}://127.0.0.1:{proxy.port}") as publisher,
            publisher.turn(session) as turn,
        ):
            for text in sent:
                await turn.text(text)
                if rng.random() < 0.005:
                    await turn.flush()
    events = read(relay, session)
    assert (texts_of(events), len(frames_of(events))) == (sent, len(sent) + 2)
    assert proxy.lost >= 5


async def test_through_an_outage_it_buffers_and_a_full_buffer_makes_the_caller_wait(redis, relay, session):
    async with Proxy(redis.port) as proxy:
        url = f"redis://127.0.0.1:{proxy.port}"
        async with Publisher(url, publish_buffer_bytes=2000) as publisher, publisher.turn(session) as turn:
            proxy.refusing = True
            proxy.cut()
            sent = []

            async def send_all():
                for number in range(100):
                    await turn.text(str(number))
                    sent.append(str(number))

            sending, tried = asyncio.create_task(send_all()), proxy.connections
            await eventually(lambda: proxy.connections > tried + 3)
            assert 5 < len(sent) < 15
            proxy.refusing = False
            await sending
    assert texts_of(read(relay, session)) == sent


async def test_past_its_timeout_it_says_what_was_not_stored_and_readers_get_a_gap(redis, relay, session):
    async with Proxy(redis.port) as proxy:
        url = f"redis://127.0.0.1:{proxy.port}"
        async with Publisher(url, publish_timeout=2) as publisher, publisher.turn(session) as turn:
            await turn.text("stored")
            await turn.flush()
            proxy.refusing = True
            proxy.cut()
            await turn.text("lost")
            await turn.text("lost")
            with pytest.raises(
                RelayError, match=rf"2 frames of session '{session}' \(numbers 3 to 4\)"
            ) as raised:
                await turn.flush()
            assert raised.value.code == "not_stored"
            proxy.refusing = False
            await turn.text("after")
    events = read(relay, session)
    assert names_of(events) == ["frame", "frame", "gap", "frame", "frame", "live", "end"]
    assert texts_of(events) == ["stored", "after"]


async def test_many_sessions_share_one_publisher(url, relay, session):
    async def write(publisher, name):
        for _ in range(2):
            async with publisher.turn(name) as turn:
                for number in range(20):
                    await turn.text(str(number))

    names = [f"{session}-{number}" for number in range(40)]
    async with Publisher(url) as publisher:
        await asyncio.gather(*(write(publisher, name) for name in names))
    assert {"".join(texts_of(read(relay, name))) for name in names} == {"".join(map(str, range(20))) * 2}


async def test_a_refused_send_is_reported_once_and_the_next_turn_works(url, relay, session):
    async with Publisher(url) as first, Publisher(url) as second:
        async with first.turn(session):
            await second.send(session, prompt("mine"))
            with pytest.raises(RelayError, match=r"held by .*frames not stored: 1"):
                await second.flush()
        async with second.turn(session) as turn:
            await turn.text("now")
    assert texts_of(read(relay, session)) == ["now"]
