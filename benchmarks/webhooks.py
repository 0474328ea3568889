"""From a turn's end to its webhook, while turns end at a steady rate."""

import asyncio
import time

import psutil

from benchmarks.results import percentile
from benchmarks.systems import cpu_seconds
from benchmarks.targets import WEBHOOKS
from relay import Publisher
from tests.harness.processes import Stack
from tests.harness.waiting import eventually
from tests.harness.webhooks import Receiver

RATE, SECONDS, SESSIONS, REPLICAS = 100, 15, 200, 2


async def webhooks(results, rounds):
    """A Publisher ends 100 turns a second, and two replicas post them to a receiver that verifies."""
    for _ in range(rounds):
        with Stack() as stack:
            async with Receiver() as receiver:
                redis = stack.redis()
                replicas = [stack.relay(redis, env=receiver.env) for _ in range(REPLICAS)]
                processes = [psutil.Process(each.pid) for each in replicas]
                cpu, started = sum(map(cpu_seconds, processes)), time.monotonic()
                ended_at = await _end_turns(redis)
                took = time.monotonic() - started
                # Each session's creation is a webhook too.
                await eventually(lambda r=receiver: len(r.deliveries) >= RATE * SECONDS + SESSIONS)
                cpu = sum(map(cpu_seconds, processes)) - cpu
        arrived_at = {}
        for each in receiver.deliveries:
            if each.is_signed and (event := each.event)["type"] == "turn.ended":
                arrived_at.setdefault((event["data"]["sessionId"], event["data"]["turn"]), each.at)
        delays = [(arrived_at[turn] - at) * 1000 for turn, at in ended_at.items() if turn in arrived_at]
        measures = {
            "turns/s": len(ended_at) / took,
            "p50 ms": percentile(delays, 0.5),
            "p99 ms": percentile(delays, 0.99),
            "missing": len(ended_at) - len(delays),
            "replicas' CPU ms/turn": cpu / len(ended_at) * 1000,
        }
        results.add(WEBHOOKS, "relay", measures)


async def _end_turns(redis):
    """Returns, for each turn, the time just before its ending was sent."""
    ended_at, started = {}, time.monotonic()

    async def talk(publisher, place):
        for number in range(place, RATE * SECONDS, SESSIONS):
            await asyncio.sleep(started + number / RATE - time.monotonic())
            async with publisher.turn(f"s{place}") as turn:
                await turn.text("Done.")
                ended_at[turn.session_id, turn.id] = time.monotonic()

    async with Publisher(redis.url) as publisher:
        await asyncio.gather(*(talk(publisher, place) for place in range(SESSIONS)))
    return ended_at
