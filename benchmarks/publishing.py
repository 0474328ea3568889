"""The writing side: one Publisher at full speed, and what the tap adds to a message."""

import asyncio
import contextlib
import json
import statistics
import subprocess
import sys
import time

from benchmarks import frames
from relay import Publisher
from tests.harness.processes import RELAY, Stack
from tests.harness.waiting import wait_until

SESSIONS, FRAMES_EACH = 100, 1000
MESSAGES = 1000

# Answers each prompt with one update and its ending.
_AGENT = f"""
import json, sys
for line in sys.stdin.buffer:
    ending = {{"jsonrpc": "2.0", "id": json.loads(line)["id"], "result": {{"stopReason": "end_turn"}}}}
    sys.stdout.buffer.write({frames.frame(0)!r} + b"\\n" + json.dumps(ending).encode() + b"\\n")
    sys.stdout.buffer.flush()
"""
_SESSION = json.loads(frames.frame(0))["params"]["sessionId"]


async def publisher(results, rounds):
    """One process, 100 sessions, `turn.text` as fast as it goes, with no text joined."""

    async def talk(publisher, session):
        async with publisher.turn(session) as turn:
            for _ in range(FRAMES_EACH):
                await turn.text("a token or two ")
                await asyncio.sleep(0)  # as an agent waits for its model, so that the sessions interleave

    names = frames.sessions(SESSIONS)
    for _ in range(rounds):
        with Stack() as stack:
            redis = stack.redis()
            started, cpu = time.perf_counter(), time.process_time()
            async with Publisher(redis.url, join_text=False) as writer:
                await asyncio.gather(*(talk(writer, name) for name in names))
            took, cpu = time.perf_counter() - started, time.process_time() - cpu
            assert {redis.client.xlen(f"relay:{{{name}}}:log") for name in names} == {FRAMES_EACH + 2}
        count = SESSIONS * FRAMES_EACH
        results.add(
            "One Publisher", "relay", {"frames/s": count / took, "writer µs/frame": cpu / count * 1e6}
        )


async def tap(results, rounds):
    """A prompt to an agent and its first update back: two messages, with the tap between and without."""
    agent = [sys.executable, "-c", _AGENT]
    for _ in range(rounds):
        with Stack() as stack:
            redis = stack.redis()
            with _running(agent) as process:
                direct = _round_trip(process)
            with _running([*RELAY, "tap", "--redis", redis.url, "--", *agent]) as process:
                tapped = _round_trip(process)
                wait_until(lambda r=redis: r.client.xlen(f"relay:{{{_SESSION}}}:log") == 3 * MESSAGES)
        measures = {"direct ms": direct, "tapped ms": tapped, "added to a message, ms": (tapped - direct) / 2}
        results.add("Tap, median round trip", "relay", measures)


@contextlib.contextmanager
def _running(command):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process


def _round_trip(process):
    took = []
    for number in range(MESSAGES):
        params = {"sessionId": _SESSION, "prompt": [{"type": "text", "text": "Go on."}]}
        prompt = json.dumps({"jsonrpc": "2.0", "id": number, "method": "session/prompt", "params": params})
        started = time.perf_counter()
        process.stdin.write(prompt.encode() + b"\n")
        process.stdin.flush()
        assert frames.STAMP.search(process.stdout.readline())
        took.append(time.perf_counter() - started)
        process.stdout.readline()
        time.sleep(0.001)
    return statistics.median(took) * 1000
