"""A relay with its default limits and a cap on its memory, among clients that take and give nothing."""

import asyncio
import contextlib
import http.client
import json
import re
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.harness.credentials import SECRET, bearer
from tests.harness.sockets import answer, connect, head
from tests.harness.streams import append, ask, chunk, ending, open_stream, prompt, result, texts_of
from tests.harness.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit and /proc")]

MIB = 1024 * 1024
BOUND = 400 * MIB
"""Of resident memory. docs/reference/limits.md states it."""
CAP = 640 * MIB
"""Of the data segment, which also counts pages that were never touched. Past it, allocations fail."""
READERS, SLOW_SENDERS, OVERSIZED = 1000, 200, 10


def peak(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024


@pytest.fixture
def capped(stack, request):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    redis = stack.redis()
    relay = stack.relay(redis, jwt_secret=SECRET, **getattr(request, "param", {}))
    relay.redis = redis
    resource.prlimit(relay.pid, resource.RLIMIT_DATA, (CAP, CAP))
    yield relay
    print(f"Peak resident memory: {peak(relay) / MIB:.0f} MiB")
    assert relay.probe("/readyz") == 200
    assert peak(relay) < BOUND


async def test_stalled_readers_slow_senders_and_oversized_bodies_harm_nobody_else(capped, stack):
    credential, sent = bearer(), []

    def publish(count, size):
        sent.extend(f"{len(sent)}-{number}".ljust(size, "x") for number in range(count))
        append(capped, "busy", *map(chunk, sent[-count:]), headers=credential)

    def open_socket(line, headers=None):
        return stack.enter_context(connect(capped, line, credential | (headers or {}), narrow=True))

    def misbehave():
        for number in range(READERS):  # half stall in history, and half when they are live
            open_socket(f"GET /v1/sessions/busy/events?after={'now' if number % 2 else 0}")
        wait_until(lambda: opened() > READERS, "the readers to connect")
        for _ in range(SLOW_SENDERS):
            open_socket(None).sendall(b"GET /healthz HTTP/1.1\r\nunfinished: " + b"x" * 30_000)
            open_socket("POST /v1/sessions/slow/frames", {"content-length": 32 * MIB}).sendall(b" " * MIB)
        for _ in range(OVERSIZED):
            declared = open_socket("POST /v1/sessions/large/frames", {"content-length": 2**40})
            endless = open_socket("POST /v1/sessions/large/frames", {"transfer-encoding": "chunked"})
            for sock in (declared, endless):
                with contextlib.suppress(ConnectionError):
                    sock.sendall(b"%x\r\n" % 2**40 + b" " * 33 * MIB)
                assert answer(sock).status in (413, 503)
            for _ in range(10):
                publish(10, 4000)
        capped.http.post("/v1/sessions/busy/close", headers=credential).raise_for_status()

    def opened():
        return capped.metric("relay_open_streams") + capped.metric("relay_stream_ends_total")

    publish(1000, 4000)
    async with open_stream(capped, "busy", credential) as healthy:
        await healthy.until("live")
        misbehaving = asyncio.create_task(asyncio.to_thread(misbehave))
        while not misbehaving.done() and await healthy.next():
            pass
        await misbehaving
        events = await healthy.rest()
    assert texts_of(events) == sent
    assert events[-1].json == {"type": "end", "reason": "closed"}
    assert capped.metric("relay_refusals_total", cause="overloaded")


def test_no_shape_of_body_takes_much_more_than_its_size(capped):
    def frame(params):
        return b'{"jsonrpc":"2.0","method":"m","params":%b}' % params

    def post(path, body, **headers):
        return capped.http.post(path, content=body, headers=bearer() | headers)

    size, before = 8 * MIB, peak(capped)
    post("/v1/sessions/s/frames", frame(b'"\\ud800%b"' % (b"\\\\" * (size // 2)))).raise_for_status()
    post(
        "/v1/sessions/s/frames", frame(b"[%b%b1]" % (b"[]," * 200, b'"",1,' * (size // 5)))
    ).raise_for_status()
    members = json.dumps(dict.fromkeys(range(size // 12), 1))
    assert post("/v1/sessions/s/prompt", members).status_code == 413
    form = b"Params=" + b"%41" * (size // 3)
    assert "not a JSON object" in post("/", form, **{"x-acs-action": "PromptAgentSession"}).text
    assert "body of a read" in post("/LoadAgentSession", form).text
    assert peak(capped) - before < 16 * size


def stall(stack, relay, count, dialect, **query):
    """Readers of the session `busy` that take nothing."""
    headers = bearer()
    for _ in range(count):
        if dialect == "native":
            line = "GET /v1/sessions/busy/events?" + "&".join(f"{n}={v}" for n, v in query.items())
            stack.enter_context(connect(relay, line, headers, narrow=True))
        else:
            body = b'{"Params": {"SessionId": "busy"}}'
            sock = stack.enter_context(connect(relay, narrow=True))
            sock.sendall(head("POST /LoadAgentSession", headers | {"content-length": len(body)}) + body)
    wait_until(lambda: relay.metric("relay_open_streams") + relay.metric("relay_stream_ends_total") >= count)


@pytest.mark.parametrize(
    ("dialect", "frames"),
    [
        ("native", [chunk("x" * MIB)]),
        ("native", [chunk("x" * 4000)] * 400),
        ("dataworks", [chunk("x" * MIB)]),
        ("dataworks", [result(1, stopReason="end_turn", _meta={"log": "x" * MIB})]),
    ],
    ids=["one frame", "many frames", "dataworks", "an ending that closes the streams"],
)
async def test_stalled_live_readers_share_one_large_append(capped, stack, dialect, frames):
    append(capped, "busy", prompt("go"), headers=bearer())
    stall(stack, capped, READERS, dialect)
    async with open_stream(capped, "busy", bearer(), after="now") as healthy:
        await healthy.until("live")
        wait_until(lambda: capped.metric("relay_frames_out_total") == READERS)
        append(capped, "busy", *frames, headers=bearer())
        assert [(await healthy.until("frame")).json for _ in frames] == frames
    wait_until(lambda: capped.metric("relay_frames_out_total") >= 2 * READERS + len(frames))
    assert peak(capped) < 300 * MIB


def test_stalled_readers_share_a_large_pending_request(capped, stack):
    request = ask() | {"_meta": "x" * MIB}
    append(capped, "busy", prompt("go"), request, headers=bearer())
    stall(stack, capped, READERS, "native", after="now")
    wait_until(lambda: capped.metric("relay_redis_call_seconds_count") > READERS)
    events = capped.http.get("/v1/sessions/busy/events?after=now&until=now", headers=bearer()).text
    assert json.loads(events.split("data: ")[1].split("\n")[0])["pending"] == [request]
    assert peak(capped) < 300 * MIB


def take_slowly(relay, session, rate):
    """The session's history, at that many bytes a second. Returns how many of its bytes were an x."""
    connection = http.client.HTTPConnection("127.0.0.1", relay.port, timeout=120)
    with contextlib.closing(connection):
        connection.request("GET", f"/v1/sessions/{session}/events?until=now", headers=bearer())
        response, count = connection.getresponse(), 0
        while data := response.read(128 * 1024):
            count += data.count(b"x")
            time.sleep(len(data) / rate)
    return count


def test_slow_readers_of_the_largest_frame_all_finish_on_one_fetch(capped):
    size, client = 16 * MIB - 200, capped.redis.client
    append(capped, "big", chunk("x" * size), chunk("after"), headers=bearer())
    sent, used = client.info("stats")["total_net_output_bytes"], client.info("memory")["used_memory"]
    client.config_set("maxmemory", used + 40 * MIB)
    with ThreadPoolExecutor(20) as threads:
        readers = [threads.submit(take_slowly, capped, "big", 2.5 * MIB) for _ in range(20)]
        while not all(reader.done() for reader in readers):
            append(capped, "other", chunk("a"), headers=bearer())
            time.sleep(0.01)
    assert all(reader.result() >= size for reader in readers)
    assert client.info("stats")["total_net_output_bytes"] - sent < 2 * size


@pytest.mark.parametrize("capped", [{"max_buffered_bytes": 10 * MIB}], indirect=True)
def test_readers_wait_their_turn_for_memory_and_only_still_ones_are_cut(capped, stack):
    size, names = 4 * MIB, [f"big-{number}" for number in range(12)]
    for name in ["busy", *names]:
        append(capped, name, chunk("x" * size), headers=bearer())
    append(capped, "small", *[chunk("x")] * 5000, headers=bearer())
    stall(stack, capped, 3, "native")
    before = peak(capped)
    with ThreadPoolExecutor(len(names)) as threads:
        readers = [threads.submit(take_slowly, capped, name, 16 * MIB) for name in names]
        assert take_slowly(capped, "small", 100 * MIB) >= 5000
        assert not all(reader.done() for reader in readers)  # so small frames wait for nobody
    assert all(reader.result() >= size for reader in readers)
    assert capped.metric("relay_stream_ends_total", reason="stalled") == 3
    assert peak(capped) - before < 8 * size


@pytest.mark.slow
def test_a_reader_that_waits_for_the_relay_inside_an_event_is_not_taken_for_stalled(stack):
    redis = stack.redis()
    relay = stack.relay(redis, stall_timeout=2, redis_timeout=30, pool="pool=60")
    relay.http.post("/v1/sessions", json={"sessionId": "long"}).raise_for_status()
    asking = prompt("Look")
    asking["params"]["prompt"].append({"type": "image", "mimeType": "image/png", "data": "A" * MIB})
    for _ in range(30):  # The relay reads each image from Redis when it gets to it.
        append(relay, "long", asking, ending())
    append(relay, "long", prompt("This turn runs, so the answer is a stream"))
    with relay.http.stream("POST", "/v1/ag-ui/pool", json={"threadId": "long", "messages": []}) as response:
        parts, size = response.iter_bytes(), 0
        while size < 100_000:
            size += len(next(parts))
        redis.client.client_pause(4500)
        while size < 30 * MIB:
            size += len(next(parts))
    assert not relay.metric("relay_stream_ends_total", reason="stalled")
