"""What a worker pays for using a relay's URL in place of a Redis URL.

`python -m benchmarks.workers URL` is the worker.
"""

import asyncio
import math
import re
import secrets
import sys
import time

import psutil

from benchmarks.results import percentile
from benchmarks.systems import cpu_seconds, request
from relay import Worker
from relay.protocol.work import MAX_POLL_SECONDS
from tests.harness.credentials import bearer
from tests.harness.processes import Stack
from tests.harness.tools import ROOT
from tests.harness.waiting import eventually

TOKENS, IDLE = "A worker's tokens, 50 chats", "1,000 idle workers"
POOL, CHATS, TOKENS_A_SECOND, TOKENS_A_TURN = "bench", 50, 50, 300
START_SECONDS = 1
"""The chats start one after another within this time."""
IDLE_WORKERS, IDLE_SECONDS = 1000, 30

_STAMP = re.compile(rb'"text":"@([0-9.]+) "')


async def answer(turn):
    """Each token is the time at which it was written. The chats' clocks are spread over a token's period."""
    phase, tokens = turn.prompt_text.split()
    due = (math.ceil(time.monotonic() * TOKENS_A_SECOND) + float(phase)) / TOKENS_A_SECOND
    for _ in range(int(tokens)):
        await asyncio.sleep((due := due + 1 / TOKENS_A_SECOND) - time.monotonic())
        await turn.text(f"@{time.monotonic():.6f} ")


def _start(stack):
    (keys := stack.folder()).joinpath(POOL).write_text(key := secrets.token_hex(32))
    redis, secret = stack.redis(), secrets.token_hex(32)
    return redis, stack.relay(redis, worker_keys=keys, jwt_secret=secret, no_audit=True), key, secret


async def _chat(relay, headers, session, phase, delays, tokens=TOKENS_A_TURN):
    await asyncio.sleep(phase * START_SECONDS)
    reader, writer = await asyncio.open_connection("127.0.0.1", relay.port)
    body = b'{"prompt": "%f %d"}' % (phase, tokens)
    head = headers | {"Accept": "text/event-stream", "Content-Length": str(len(body))}
    writer.write(request("POST", f"/v1/sessions/{session}/prompt", relay.port, head) + b"\r\n" + body)
    count = 0
    while count < tokens:
        stamps, now = _STAMP.findall(await reader.readuntil(b"\n\n")), time.monotonic()
        delays += [(now - float(stamp)) * 1000 for stamp in stamps]
        count += len(stamps)
    writer.close()


async def _tokens(kind):
    with Stack() as stack:
        redis, relay, key, secret = _start(stack)
        command = [sys.executable, "-m", "benchmarks.workers", relay.url if kind == "HTTP" else redis.url]
        worker = stack.process(command, cwd=ROOT, env={"RELAY_TOKEN": key})
        await eventually(lambda: redis.client.zcard(f"relay:{{*agent:{POOL}}}:workers"))
        headers = bearer(key=secret)
        sessions = [
            relay.http.post("/v1/sessions", json={"agent": POOL}, headers=headers).json()["sessionId"]
            for _ in range(CHATS + 1)
        ]
        await _chat(relay, headers, sessions.pop(), 0, [], tokens=5)  # Both processes have code to load.
        processes, delays = [psutil.Process(each.pid) for each in (worker, relay, redis)], []
        before = list(map(cpu_seconds, processes))
        async with asyncio.timeout(60):
            await asyncio.gather(
                *(_chat(relay, headers, name, n / CHATS, delays) for n, name in enumerate(sessions))
            )
        used = [
            (cpu_seconds(each) - then) * 1e6 / len(delays)
            for each, then in zip(processes, before, strict=True)
        ]
    return {
        "CPU µs/token": sum(used),
        **dict(zip(("worker", "replica", "Redis"), used, strict=True)),
        "p50 ms": percentile(delays, 0.5),
        "p99 ms": percentile(delays, 0.99),
    }


async def _poll_for_ever(relay, key, number):
    """What an idle `Worker` sends. A thousand real ones would not fit beside the replica."""
    await asyncio.sleep(number / IDLE_WORKERS * 5)
    reader, writer = await asyncio.open_connection("127.0.0.1", relay.port)
    headers = {"Authorization": f"Bearer {key}", "Relay-Worker": secrets.token_hex(16)}
    wait = number / IDLE_WORKERS * MAX_POLL_SECONDS  # This spreads the polls, as time does for real workers.
    try:
        while True:
            body = b'{"room":8,"wait":%f,"cursor":0,"skip":[],"claimed":[],"draining":false}' % wait
            head = headers | {"Content-Length": str(len(body))}
            writer.write(request("POST", f"/v1/work/{POOL}/poll", relay.port, head) + b"\r\n" + body)
            await reader.readuntil(b'"cursor":0}')
            wait = MAX_POLL_SECONDS
    finally:
        writer.close()


async def _idle():
    with Stack() as stack:
        redis, relay, key, secret = _start(stack)
        polls = [asyncio.create_task(_poll_for_ever(relay, key, number)) for number in range(IDLE_WORKERS)]
        await asyncio.sleep(6)
        processes = [psutil.Process(each.pid) for each in (relay, redis)]
        before = list(map(cpu_seconds, processes))
        await asyncio.sleep(IDLE_SECONDS)
        used = [
            (cpu_seconds(each) - then) * 100 / IDLE_SECONDS
            for each, then in zip(processes, before, strict=True)
        ]
        alive = relay.http.get(f"/v1/agents/{POOL}", headers=bearer(key=secret)).json()["workers"]
        for poll in polls:
            poll.cancel()
        await asyncio.wait(polls)
    return {"% of a core": used[0], "Redis, % of a core": used[1], "counted as alive": alive}


async def workers(results, rounds):
    """A worker's tokens over HTTP and over Redis, and what idle workers cost a replica."""
    for _ in range(rounds):
        for kind in ("Redis", "HTTP"):
            results.add(TOKENS, kind, await _tokens(kind))
    results.add(IDLE, "relay", await _idle())


if __name__ == "__main__":
    Worker(POOL, sys.argv[1], max_turns=CHATS, join_text=False).run(answer)
