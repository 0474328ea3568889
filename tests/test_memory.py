"""A relay with its default limits and a cap on its memory, among clients that take and give nothing."""

import asyncio
import contextlib
import json
import re
import resource
import sys
from pathlib import Path

import pytest

from tests.harness.credentials import SECRET, bearer
from tests.harness.sockets import answer, connect
from tests.harness.streams import append, chunk, open_stream, texts_of
from tests.harness.waiting import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit and /proc")

MIB = 1024 * 1024
BOUND = 896 * MIB
"""Of resident memory. docs/security.md states it."""
CAP = 1024 * MIB
"""Of the data segment, which also counts pages that were never touched. Past it, allocations fail."""
READERS, SLOW_SENDERS, OVERSIZED = 1000, 200, 10


def peak(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024


@pytest.fixture
def capped(stack):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    relay = stack.relay(stack.redis(), jwt_secret=SECRET)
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
