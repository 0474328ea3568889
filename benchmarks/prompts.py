"""python -m benchmarks.prompts

How long a prompt or a cancel takes from a client's request to an idle worker's function. The client, one
replica, Redis and two workers are processes on this machine, so they share one monotonic clock.
"""

import argparse
import json
import math
import sys
import time

import httpx

from relay import Worker
from tests.harness.processes import Stack
from tests.harness.tools import ROOT

POOL, WORKERS, SESSIONS = "bench", 2, 10
WARM_UP, SAMPLES, MOST_SECONDS, PAUSE_SECONDS = 10, 500, 18, 0.008
TARGET_MS = 50


async def tell_the_time(turn):
    await turn.text(str(time.monotonic()))
    await turn.cancelled.wait()
    await turn.text(str(time.monotonic()))


def measure(http, session):
    """One turn. Returns the milliseconds that its prompt took, and its cancel."""
    time.sleep(PAUSE_SECONDS)
    prompted = time.monotonic()
    headers = {"Accept": "text/event-stream"}
    with http.stream("POST", f"/{session}/prompt", json={"prompt": "go"}, headers=headers) as response:
        times = (
            float(json.loads(line.removeprefix("data: "))["params"]["update"]["content"]["text"])
            for line in response.raise_for_status().iter_lines()
            if "agent_message_chunk" in line
        )
        taken = next(times)
        time.sleep(PAUSE_SECONDS)
        cancelled = time.monotonic()
        http.post(f"/{session}/cancel").raise_for_status()
        [heard] = times
    return (taken - prompted) * 1000, (heard - cancelled) * 1000


def run():
    with Stack() as stack:
        redis = stack.redis()
        command = [sys.executable, "-m", "benchmarks.prompts", "--worker", redis.url]
        for _ in range(WORKERS):
            stack.process(command, cwd=ROOT)
        relay = stack.relay(redis)
        relay.wait_for(lambda: redis.client.zcard(f"relay:{{*agent:{POOL}}}:workers") == WORKERS)
        http = stack.enter_context(httpx.Client(base_url=f"{relay.url}/v1/sessions", trust_env=False))
        sessions = [
            relay.http.post("/v1/sessions", json={"agent": POOL}).json()["sessionId"] for _ in range(SESSIONS)
        ]
        samples, deadline = [], time.monotonic() + MOST_SECONDS
        while len(samples) <= WARM_UP or (len(samples) < WARM_UP + SAMPLES and time.monotonic() < deadline):
            samples.append(measure(http, sessions[len(samples) % SESSIONS]))
        return samples[WARM_UP:]


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    if url := parser.parse_args().worker:
        return Worker(POOL, url).run(tell_the_time)
    for name, times in zip(("prompt", "cancel"), map(sorted, zip(*run(), strict=True)), strict=True):
        p50, p99 = (times[math.ceil(len(times) * share) - 1] for share in (0.5, 0.99))
        verdict = "met" if p99 <= TARGET_MS else "MISSED"
        print(
            f"{name}: p50 {p50:.1f} ms, p99 {p99:.1f} ms, of {len(times)}; {TARGET_MS} ms target: {verdict}"
        )


if __name__ == "__main__":
    main()
