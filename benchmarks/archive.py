"""The archive, in MinIO on loopback. Sizes are of frames that each hold a random word."""

import asyncio
import functools
import json
import random
import time
from collections import Counter
from itertools import pairwise

from benchmarks import frames, history
from benchmarks.agents import WORDS
from benchmarks.live import deliver
from benchmarks.systems import Relay
from benchmarks.writers import ByPublisher
from relay import Publisher
from relay.store.lifecycle.stream import Publication
from tests.harness.archiving import JOBS, Site, hasten
from tests.harness.buckets import S3, Minio
from tests.harness.processes import Stack
from tests.harness.streams import chunk, ending, frames_of, prompt, read
from tests.harness.waiting import eventually

SESSIONS, FRAMES, TURNS = 1000, 5000, 10


class Archiving(Relay):
    def __init__(self, store, place, after=0.1):
        super().__init__(store)
        self.options = {"env": place.env, "archive": place.url, "archive_after": after}


def _with_minio(scenario):
    @functools.wraps(scenario)
    async def run(results, rounds):
        with Stack() as stack:
            await scenario(results, rounds, stack.add(Minio(stack.folder())))

    return run


async def _fill(url, session, count=FRAMES):
    """As tokens come, each in an append of its own."""
    rng = random.Random(1)
    async with Publisher(url) as publisher:
        for _ in range(TURNS):
            async with publisher.turn(session) as turn:
                for _ in range(count // TURNS):
                    token = chunk(" " + rng.choice(WORDS))
                    token["params"]["sessionId"] = "sess_0123456789abcdef0123456789abcdef"
                    await turn.send(token)
                    await publisher.flush()


async def copy_model(redis, names):
    """Sessions like `model`, last appended to two hours ago."""
    site = Site(redis, None)
    for name in names:
        for key in ("log", "state"):
            redis.client.copy(f"relay:{{model}}:{key}", f"relay:{{{name}}}:{key}")
        site.store._outbox.add_activity(name, int(time.time() * 1000) - 7_200_000, None)  # noqa: SLF001
    await site.store.close()


async def _forget(redis, names):
    site = Site(redis, None)
    redis.client.delete(*(f"relay:{{{name}}}:{key}" for name in names for key in ("log", "state")))
    redis.client.zrem("relay:{*}:unmoved", *names)
    await site.store.lifecycle.publish(Publication(removed=names))
    await site.store.close()


def _used(redis):
    memory = redis.client.info("memory")
    return memory["used_memory"] - memory["mem_clients_normal"]


async def moved(redis, names):
    await eventually(
        lambda: not redis.client.exists(*(f"relay:{{{each}}}:log" for each in names)), seconds=600
    )


async def _swept(redis):
    hasten(redis, "stray")
    await eventually(lambda: not redis.client.zcount(JOBS, 0, time.time() * 1000 + 120_000), seconds=600)


@_with_minio
async def moving(results, rounds, minio):
    """1,000 idle sessions move beside live streams: what that costs, and what they take afterwards."""
    names = [f"ann:{random.Random(number).randbytes(16).hex()}" for number in range(SESSIONS)]
    for _ in range(rounds):
        with Stack() as stack:
            redis, place = stack.redis(slowlog_max_len=1), S3(minio)
            await _fill(redis.url, "model")
            empty = _used(redis)
            await copy_model(redis, names)
            full, started = _used(redis), time.monotonic()
            redis.client.config_set("slowlog-max-len", 100_000, "slowlog-log-slower-than", 2000)
            redis.client.slowlog_reset()
            with Archiving(redis, place, after=3600) as relay:
                live = await deliver(relay, ByPublisher, 100, 1, 2000)
                assert redis.client.exists(*(f"relay:{{{each}}}:log" for each in names)), (
                    "they moved too soon"
                )
                await moved(redis, names)
                seconds, slow = time.monotonic() - started, redis.client.slowlog_get(100_000)
                await _swept(redis)
            state = redis.client.memory_usage(f"relay:{{{names[0]}}}:state", samples=0)
            await _forget(redis, ["model", *frames.sessions(100)])
            rest = _used(redis)
            redis.client.config_set("hash-max-listpack-value", 512)
            for key in (f"relay:{{{name}}}:state" for name in names):  # as a restart would pack them
                redis.client.restore(key, 0, redis.client.dump(key), replace=True)
            packed = _used(redis)
            redis.client.flushall()
            stored = sum(each["size"] for page in place.store.list() for each in page)
            scripts = [entry["duration"] for entry in slow if entry["command"].startswith(b"EVALSHA")]
            measures = {
                "Redis bytes/session before": (full - empty) / SESSIONS,
                "after": (rest - _used(redis)) / SESSIONS,
                "of them its state": state,
                "after, as the chart's Redis is set": (packed - _used(redis)) / SESSIONS,
                "bucket bytes/frame": stored / SESSIONS / FRAMES,
                "frames/s": SESSIONS * FRAMES / seconds,
                "live p99 ms": live["p99 ms"],
                "longest script ms": max(scripts, default=2000) / 1000,
            }
            results.add("Archiving 1,000 sessions", "relay", measures)


@_with_minio
async def archived(results, rounds, minio):
    """A million frames and their last turn, from the archive and from Redis."""
    count, work = 10 * history.FRAMES, "Archived replay, 1,000,000 frames"
    with Stack() as stack:
        plain, emptied, place = stack.redis(), stack.redis(), S3(minio)
        for redis in (plain, emptied):
            await history.write_long(redis)
        with Archiving(emptied, place):
            await moved(emptied, ["long"])
        for _ in range(rounds):
            results.add(work, "bare XRANGE", history.bare_xrange(plain))
            for name, system in (("Redis", Relay(plain)), ("archive", Archiving(emptied, place))):
                with system as relay:
                    request = relay.reading("long", last=1)
                    last = await history.read(relay, request, count, first=count - history.TURN_FRAMES)
                    measures = {"last turn, first frame ms": last["first frame ms"]}
                    if name == "archive":
                        measures["its requests"] = relay.replica.metric("relay_archive_segment_reads_total")
                    results.add(
                        work, name, await history.read(relay, relay.reading("long"), count) | measures
                    )


@_with_minio
async def scaling(results, rounds, minio):
    """The same 200 moves, reads and sweeps, beside few archived sessions and ten times as many."""
    body = "\n".join(map(json.dumps, [prompt("Hi"), *map(chunk, WORDS[:50]), ending()]))
    with Stack() as stack:
        relays = {}
        for others in (1000, 10_000):
            redis = stack.redis()
            relay = relays[others] = stack.enter_context(Archiving(redis, S3(minio), after=3600))
            headers = relay.authorization("publish read admin", "*")
            relay.replica.http.post("/v1/sessions/model/frames", content=body, headers=headers)
            await copy_model(redis, names := [f"other-{number}" for number in range(others)])
            await moved(redis, names)
            await _swept(redis)
        for number in range(rounds):
            names = [f"s{number}-{each}" for each in range(200)]
            for others, relay in relays.items():  # in turn, since the machine's speed drifts
                costs = await _costs(relay, names, headers)
                results.add("Archive, CPU ms for each", f"{others:,} sessions", costs)


@_with_minio
async def overflow(results, rounds, minio):
    """Ten times a small Redis's size, at 2 MB a second and with no retry. It takes one round."""
    limit, text, pause = 16 * 2**20, " ".join(WORDS[:300]), 0.05
    turn = [prompt("Hi"), *[chunk(text)] * 50, ending()]
    body = "\n".join(map(json.dumps, turn))
    with Stack() as stack, Archiving(stack.redis(maxmemory=limit), S3(minio), after=3600) as relay:
        http, headers = relay.replica.http, relay.authorization("publish read", "*")
        stored, refused, started, peak = Counter(), 0, time.monotonic(), 0
        for number in range(10 * limit // len(body) + 1):
            await asyncio.sleep(started + number * pause - time.monotonic())
            answer = http.post(f"/v1/sessions/s{number % 500}/frames", content=body, headers=headers)
            stored[f"s{number % 500}"] += answer.is_success
            refused += not answer.is_success
            peak = max(peak, relay.store.client.info("memory")["used_memory"])
        whole = [
            frames_of(read(relay.replica, name, headers)) == turn * count for name, count in stored.items()
        ]
        measures = {"refused appends": refused, "sessions not whole": whole.count(False)}
        results.add("Ten times maxmemory", "relay", measures | {"peak, % of it": 100 * peak / limit})


async def _costs(relay, names, headers):
    redis, http, marks = relay.store, relay.replica.http, [sum(relay.cpu())]
    await copy_model(redis, names)
    await moved(redis, names)
    marks.append(sum(relay.cpu()))
    for name in names:
        assert b"stopReason" in http.get(f"/v1/sessions/{name}/events?until=now", headers=headers).content
    marks.append(sum(relay.cpu()))
    erased = relay.replica.metric("relay_archive_erased_objects_total")
    for name in names:
        http.delete(f"/v1/sessions/{name}", headers=headers).raise_for_status()
    while relay.replica.metric("relay_archive_erased_objects_total") < erased + 2 * len(names):
        await asyncio.sleep(0.25)
    marks.append(sum(relay.cpu()))
    await _swept(redis)
    costs = [(later - earlier) / len(names) * 1000 for earlier, later in pairwise(marks)]
    return dict(zip(("move", "read", "sweep"), costs, strict=True))
