"""Search through one user's archived chats, beside many other sessions. The bucket is MinIO on loopback."""

import asyncio
import random
import statistics
import time

from benchmarks.agents import prose
from benchmarks.archive import Archiving, copy_model, moved
from benchmarks.listing import idle_frames, make_sessions
from benchmarks.targets import SEARCH
from relay import Publisher
from tests.harness.buckets import S3, Minio
from tests.harness.processes import Stack
from tests.harness.streams import chunk, ending, prompt
from tests.harness.waiting import eventually

CHATS, TOKENS, TURNS = 1000, 5000, 10
OTHERS = (20_000, 200_000)
_TOKENS_IN_A_FRAME = 50
"""A search reads folded turns, in which the frames are joined. Fewer frames only make the set-up faster."""
_QUERIES = {"a word that no chat has": "quokka", "two words of every chat": "License Contributor"}


async def _write_chats(redis, names):
    rng = random.Random(1)
    async with Publisher(redis.url) as publisher:
        for _ in range(TURNS):
            said = [
                chunk(prose(rng, _TOKENS_IN_A_FRAME)) for _ in range(TOKENS // TURNS // _TOKENS_IN_A_FRAME)
            ]
            for frame in (prompt(prose(rng, 12)), *said, ending()):
                await publisher.send("model", frame)
    await copy_model(redis, names)


def _search(relay, headers, words):
    """Returns the ms for the whole search, or for its first full page, and the sessions found."""
    started, found, cursor = time.perf_counter(), [], ""
    while cursor is not None and len(found) < 50:
        page = relay.replica.http.get("/v1/sessions", params={"q": words, "cursor": cursor}, headers=headers)
        found, cursor = found + page.raise_for_status().json()["sessions"], page.json()["next"]
    return (time.perf_counter() - started) * 1000, found


async def _seconds_to_find(redis, relays, headers, session):
    word = f"word{random.randrange(10**9)}"
    async with Publisher(redis.url) as publisher:
        async with publisher.turn(session) as turn:
            await turn.text(word[:3])
            await turn.text(word[3:])
        ended = time.monotonic()
        for relay in relays:
            await eventually(lambda relay=relay: _search(relay, headers, word)[1])
    return time.monotonic() - ended


async def search(results, rounds):
    """One user's 1,000 archived chats of 5,000 tokens, among 20,000 and 200,000 other sessions."""
    names = [f"ann:{random.Random(number).randbytes(16).hex()}" for number in range(CHATS)]
    with Stack() as stack:
        redis, place, made = stack.redis(), S3(stack.add(Minio(stack.folder()))), 0
        await _write_chats(redis, names)
        with Archiving(redis, place, after=3600):
            await moved(redis, names)
        for others in OTHERS:
            await make_sessions(redis.url, {f"other-{others}-": others - made}, idle_frames())
            made, system = others, f"among {others:,}"
            for _ in range(rounds):
                with Archiving(redis, place, after=3600) as relay:
                    headers = relay.authorization("read", "ann:*")
                    await asyncio.sleep(1)
                    before = relay.memory()
                    measures = {"cold ms": _search(relay, headers, "quokka")[0]}
                    measures["memory growth MiB"] = (relay.memory() - before) / 2**20
                    for name, words in _QUERIES.items():
                        took, found = zip(*(_search(relay, headers, words) for _ in range(9)), strict=True)
                        assert {len(each) for each in found} == {0 if words == "quokka" else 50}
                        measures[f"then ms, {name}"] = statistics.median(took)
                    results.add(SEARCH, system, measures)
        with Archiving(redis, place, after=3600) as one, Archiving(redis, place, after=3600) as other:
            for relay in (one, other):
                _search(relay, headers, "quokka")
            for number in range(rounds):
                for system, session in (
                    ("in an old chat", names[number]),
                    ("in a new chat", f"ann:{number}"),
                ):
                    seconds = await _seconds_to_find(redis, (one, other), headers, session)
                    results.add(
                        SEARCH, f"a new message {system}", {"found on two replicas after, s": seconds}
                    )
