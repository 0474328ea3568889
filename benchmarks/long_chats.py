"""What a long chat costs. Each scenario takes a `scale`, which is 1 or 10.

A cache could flatter a figure. So "fresh" is from processes that have just started, and "seen" is from
processes that have served the chat before.
"""

import asyncio
import contextlib
import functools
import itertools
import json
import statistics
import time

from benchmarks import archive
from benchmarks.agents import given, question
from benchmarks.chats import AgUiChat, AiSdkChat, NativeChat, Site
from benchmarks.systems import Relay
from benchmarks.targets import APPROVALS, DELTAS, FIRST_TOKEN, MESSAGE, OPENING, SNAPSHOTS, TURNS, sized
from tests.harness.buckets import S3, Minio

CHATS = 50
MAX_PENDING = 1000
"""A session's limit on pending requests."""

_SNAPSHOTS = {"no snapshots": 0, "snapshots of messages": 1, "snapshots of messages and state": 2}


async def message(results, rounds, scale):
    """The bytes that Redis sends for one more message, after 200 turns of 300 tokens."""
    cases = [("history()", "worker", 0), *((name, "endpoint", kind) for name, kind in _SNAPSHOTS.items())]
    for name, agent, kind in cases:
        async with Site(agent) as site:
            chat, size = await site.long_chat(round(200 * scale), tokens=300, snapshots=kind)
            for client, page in [("AI SDK", AiSdkChat(site, chat)), ("AG-UI", AgUiChat(site, chat))] * rounds:
                if isinstance(page, AgUiChat):
                    await page.open()
                await site.restart()
                for process in ("fresh", "seen"):
                    async with site.costs() as costs:
                        await page.send(question(tokens=300, snapshots=kind, history=True))
                    costs["times the text"] = costs["kB from Redis"] * 1000 / size
                    costs["messages given"] = given(page.answer)[0]
                    results.add(sized(MESSAGE, scale), f"{name}, {client}, {process}", costs)


async def first_token(results, rounds, scale):
    """The first token after 50 turns, with history(): of one chat, and of 50 at once."""
    # A longer chat has more words in each frame, so that Redis holds 750,000 frames at either size.
    words, work = max(1, round(scale)), sized(FIRST_TOKEN, scale)
    async with Site() as site:
        seeding = (site.long_chat(round(50 * scale), tokens=300 // words, words=words) for _ in range(CHATS))
        long = [chat for chat, _ in await asyncio.gather(*seeding)]
        await site.settle()  # Such fast turns leave the worker behind with saving their folded copies.
        loads = {"one chat": None, "50 within a second": 1 / CHATS, "50 at one moment": 0}
        reads = {"history()": "recent", "whole history": "history"}
        for (name, gap), (read, order) in [*itertools.product(loads.items(), reads.items())] * rounds:
            await site.restart()
            chats = long[:9] if gap is None else long
            new, _ = await _first_tokens(site, [await site.new_chat() for _ in chats], gap, order)
            for process in ("fresh", "seen"):
                took, messages = await _first_tokens(site, chats, gap, order)
                measures = {"ms": took, "a new chat, ms": new, "times a new chat's": took / new}
                results.add(work, f"{read}, {name}, {process}", measures | {"messages given": messages})


async def _first_tokens(site, chats, gap, order):
    """Each chat starts `gap` seconds after the one before. With no gap, it starts when that one has ended."""
    pages = [AiSdkChat(site, chat) for chat in chats]

    async def send(page, delay):
        await asyncio.sleep(delay)
        await page.send(question(tokens=5 if gap is None else 50, paced=True, **{order: True}))

    await site.settle()
    if gap is None:
        for page in pages:
            await send(page, 0.05)
    else:
        await asyncio.gather(*(send(page, number * gap) for number, page in enumerate(pages)))
    messages = min(given(page.answer)[0] for page in pages)
    return statistics.median(page.first_token_ms for page in pages), messages


async def deltas(results, rounds, scale):
    """How long an event loop is held by an AG-UI request after 2,000 STATE_DELTAs."""
    count, work = round(2000 * scale), sized(DELTAS, scale)

    async def measure(name, action):
        await site.settle()
        async with site.stalls() as worst:
            started = time.perf_counter()
            await action
            took = time.perf_counter() - started
            await asyncio.sleep(0.5)  # What follows a turn's end counts too.
        results.add(work, name, worst | {"ms": took * 1000})

    async def send():
        # This page has not loaded the state, so the endpoint can have it only from the log.
        await (page := AgUiChat(site, chat)).send(question(tokens=20))
        assert given(page.answer)[1] == count

    async def load():
        await (page := AgUiChat(site, chat)).open()
        assert len(page.state["notes"]) == count

    for _ in range(rounds):
        async with Site("endpoint") as site:
            chat = await site.new_chat()
            await measure("the run that sends them", AgUiChat(site, chat).send(question(deltas=count)))
            await measure("a message, seen", send())
            await measure("opening, seen", load())
            for name, action in (("a message, fresh", send), ("opening, fresh", load)):
                await site.restart()
                await measure(name, action())


async def opening(results, rounds, scale):
    """Redis's CPU for opening a chat of 1,100 turns by AG-UI."""
    count, work = round(1100 * scale), sized(OPENING, scale)

    async def measure(name):
        async with site.costs() as costs, site.stalls() as worst:
            started = time.perf_counter()
            await (page := AgUiChat(site, chat)).open()
            took = time.perf_counter() - started
        missing = {"messages missing": 2 * count - len(page.messages)}
        results.add(work, name, costs | worst | missing | {"ms": took * 1000})

    async with Site() as site:
        # With no archive a session holds 1,000,000 frames, which 11,000 turns of 80 tokens stay under.
        chat, _ = await site.long_chat(count, tokens=80)
        await measure("the replica that carried its turns")
        for _ in range(rounds):
            await site.restart()
            await measure("fresh")
            await measure("seen")


async def snapshots(results, rounds, scale):
    """How the log grows over 100 turns of an endpoint that sends snapshots. One round."""
    half = round(50 * scale)
    for name, kind in _SNAPSHOTS.items():
        async with Site("endpoint") as site:
            page = AgUiChat(site, await site.new_chat())
            sizes = [(0, await _redis_memory(site))]
            for _ in range(2):
                for _ in range(half):
                    await page.send(question(tokens=30, words=5, snapshots=kind))
                log = await site.call("GET", f"/v1/sessions/{page.chat}/events", params={"until": "now"})
                sizes.append((len(log), await _redis_memory(site)))
        for what, (empty, middle, end) in zip(("log", "Redis memory"), zip(*sizes, strict=True), strict=True):
            growth = {"kB": (end - empty) / 1000, "second half over first": (end - middle) / (middle - empty)}
            results.add(sized(SNAPSHOTS, scale), f"{name}, {what}", growth)


async def _redis_memory(site):
    await site.settle()
    memory = site.redis.client.info("memory")
    return memory["used_memory"] - memory["mem_clients_normal"]


async def approvals(results, rounds, scale):
    """The bytes that Redis sends while 300 approvals of one turn are answered. One round."""
    count = round(300 * scale)

    async def kilobytes(site, client, count, at_once):
        page, answered = client(site, await site.new_chat()), 0
        async with site.costs() as costs:
            asked = await page.send(question(approvals=count, at_once=at_once))
            while asked:
                answered, asked = answered + len(asked), await page.approve(asked)
        assert (answered, page.answer) == (count, "[0 0]")
        return costs["kB from Redis"]

    async def measure(site, name, client):
        for shape, at_once in (("asked together", MAX_PENDING), ("asked one by one", 1)):
            few, all_ = [await kilobytes(site, client, each, at_once) for each in (count // 10, count)]
            measures = {"kB from Redis": all_, "an approval, times that in a tenth as many": all_ / few / 10}
            results.add(sized(APPROVALS, scale), f"{name}, {shape}", measures)

    # A chat response waits 150 ms for further requests, so the clients run side by side, each with a Redis.
    clients = {"AI SDK": AiSdkChat, "AG-UI": AgUiChat, "/reply": NativeChat}
    async with contextlib.AsyncExitStack() as stack:
        sites = [await stack.enter_async_context(Site()) for _ in clients]
        await asyncio.gather(*map(measure, sites, clients, clients.values()))


async def turns(results, rounds, scale):
    """/turns for the last 20 of 1,000 turns, in a row and with 49 abandoned branches beside each."""
    # At ten times the size there are 9,800 branches, and a session's limit is 10,000.
    count = 50 * round(20 * scale)

    async def write(tries):
        chat, parent = await site.new_chat(), 0
        for left in reversed(range(count)):
            is_in_page = left % tries == 0 and left < 20 * tries
            turn = await site.turn(chat, question(tokens=500 if is_in_page else 60), parent=parent)
            parent = parent if left % tries else turn
        return chat

    async def read(chat, siblings):
        started = time.perf_counter()
        body = await site.call("GET", f"/v1/sessions/{chat}/turns?last=20")
        took = time.perf_counter() - started
        assert {len(turn["siblings"]) for turn in json.loads(body)["turns"]} == {siblings}
        return took * 1000

    async def measure(where, replica):
        for _ in range(rounds):
            await site.restart(worker=False, replica=replica)
            await read(short, 1)
            await site.settle()
            for process, repeats in (("fresh", 1), ("seen", 9)):
                pairs = [(await read(straight, 1), await read(branched, 50)) for _ in range(repeats)]
                plain, took = map(statistics.median, zip(*pairs, strict=True))
                measures = {"in a row, ms": plain, "branched, ms": took, "times as long": took / plain}
                results.add(sized(TURNS, scale), f"{where}, {process}", measures)

    async with Site() as site:
        straight, branched = await asyncio.gather(write(1), write(50))
        short, _ = await site.long_chat(2, tokens=3)
        await site.settle()
        await measure("Redis", Relay)
        bucket = S3(site.stack.add(Minio(site.stack.folder())))
        archiving = functools.partial(archive.Archiving, place=bucket)
        await site.restart(worker=False, replica=archiving)
        await archive.moved(site.redis, [straight, branched, short])
        await measure("archive", archiving)
