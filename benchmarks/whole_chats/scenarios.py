"""What a whole chat costs: CPU for a turn, the first token, Redis's memory and its scripts."""

import asyncio
import statistics
import time
from collections import Counter

from benchmarks.chats import http_client
from benchmarks.targets import CHATS, FEW_CHATS, LONE, ONE_TOKEN, SHARDS, SHORT_SHARDS, TURN_CPU, after
from benchmarks.whole_chats.backends import PlainRoute, Relay, RelayOnCluster, RelayOverHttp, RelayUnjoined
from benchmarks.whole_chats.model import POOL
from benchmarks.whole_chats.pages import TOKENS_A_TURN, Chat, cost_of_a_turn, settle, warm_chats
from benchmarks.whole_chats.peers import Aegra, AegraWithoutRedis, ResumableStream

_TURNS_COUNTED, _PAUSE_SECONDS = 20, 0.2
_SHARED, _QUEUE = "*", f"*agent:{POOL}"
"""The hash tags of the keys that every turn uses."""


async def chats(results, rounds):
    """50 new chats at once, each with a turn of 300 tokens at 50 a second."""
    kinds = PlainRoute, ResumableStream, Relay, RelayOverHttp, RelayUnjoined
    await _compare(results, CHATS, kinds * rounds, 50, 0)


async def older_chats(results, rounds):
    """The same after 50 turns, and after 500."""
    for turns in (50, 500):
        await _compare(results, after(turns), (PlainRoute, Relay) * rounds, 50, turns)


async def few_chats(results, rounds):
    """10 new chats at once, which is a load that Aegra keeps up with."""
    kinds = PlainRoute, Relay, RelayUnjoined, Aegra, AegraWithoutRedis
    await _compare(results, FEW_CHATS, kinds * rounds, 10, 0)


async def _compare(results, work, kinds, count, turns):
    for kind in kinds:
        async with http_client() as http:
            with kind() as backend:
                pages = await warm_chats(backend, http, count, turns)
                await settle(backend)
                memory = _redis_memory(backend)
                measures = await cost_of_a_turn(backend, http, pages)
                if memory:
                    measures["Redis bytes/token"] = (_redis_memory(backend) - memory) / count / TOKENS_A_TURN
        results.add(work, kind.name, measures)


def _redis_memory(backend):
    if not isinstance(backend, Relay):
        return 0
    memory = backend.store.client.info("memory")
    return memory["used_memory"] - memory["mem_clients_normal"]


async def lone_chat(results, rounds):
    """The first token of a new chat on an idle backend, as the median of 30."""
    for kind in (PlainRoute, ResumableStream, Relay, RelayOverHttp) * rounds:
        async with http_client() as http:
            with kind() as backend:
                pages = await warm_chats(backend, http, 30, 0)
                for page in pages:
                    await page.send(http, tokens=2, delay=0.05)
        results.add(LONE, kind.name, {"ms": statistics.median(page.first_token_ms for page in pages)})


async def shards(results, rounds):
    """50 chats on a Cluster of 1, 2 and 3 shards, with turns of 300 tokens and then of one."""
    for count in (1, 2, 3) * rounds:
        async with http_client() as http:
            with RelayOnCluster(count) as relay:
                pages = await warm_chats(relay, http, 50, 0)
                for work, tokens, turns in (SHARDS, TOKENS_A_TURN, 1), (SHORT_SHARDS, 1, 6):
                    cost = await cost_of_a_turn(relay, http, pages, tokens, turns)
                    results.add(work, relay.name, _by_shard(relay, cost) | _slot_costs(relay, pages, cost))


def _by_shard(relay, cost):
    redis = sum(cost[name] for name in relay.redis_parts())
    return {
        **{name: cost[name] for name in (TURN_CPU, "server", "worker")},
        "Redis": redis,
        "shard with the shared keys": relay.shard_with(_SHARED),
        "with the pool's queue": relay.shard_with(_QUEUE),
        **{f"{name}, % of Redis": 100 * cost[name] / redis for name in relay.redis_parts()},
    }


def _slot_costs(relay, pages, cost):
    """What a shard uses beyond its chats' part. That takes a third shard, which has nothing but chats."""
    shared, queue = relay.shard_with(_SHARED), relay.shard_with(_QUEUE)
    others = set(range(1, len(relay.store.nodes) + 1)) - {shared, queue}
    if shared == queue or not others:
        return {}
    counts, plain = Counter(relay.shard_with(page.id) for page in pages), min(others)
    each = cost[f"shard {plain}"] / counts[plain]
    slots = {"shared keys, ms/turn": shared, "queue, ms/turn": queue}
    return {name: cost[f"shard {number}"] - each * counts[number] for name, number in slots.items()}


async def round_trips(results, rounds):
    """Redis's scripts and commands for a turn of one token, less those of the same time with no turn."""
    for _ in range(rounds):
        async with http_client() as http:
            with Relay() as relay:
                await (page := Chat(relay)).send(http, tokens=1)
                await settle(relay)
                first, started = _calls(relay), time.monotonic()
                for _ in range(_TURNS_COUNTED):
                    await page.send(http, tokens=1)
                    await asyncio.sleep(_PAUSE_SECONDS)
                second = _calls(relay)
                await asyncio.sleep(time.monotonic() - started)
                third = _calls(relay)
        counts = {name: (2 * second[name] - first[name] - third[name]) / _TURNS_COUNTED for name in first}
        results.add(ONE_TOKEN, "relay", counts)


def _calls(relay):
    """The commands include those that the scripts run."""
    calls = {name: each["calls"] for name, each in relay.store.client.info("commandstats").items()}
    return {"scripts": calls["cmdstat_evalsha"], "commands": sum(calls.values())}
