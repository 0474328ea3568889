"""A large write is planned by the script and stored by a transaction. Only its cost may differ."""

import asyncio
import contextlib
import hashlib
import json
import random
import re

import msgspec
import pytest

from relay.protocol import frames
from relay.protocol.errors import RelayError
from relay.protocol.writes.appends import Writer
from relay.settings import Settings
from relay.store import Store
from relay.store.install.policy import Policy, PolicyRevision
from relay.store.log import writing
from relay.store.log.writing import IdempotencyKey
from relay.store.redis import scripts
from tests.harness.proxy import Proxy
from tests.harness.streams import ask, call, chunk, ending, error, prompt, result
from tests.harness.topologies import Cluster, Single
from tests.harness.waiting import eventually

TEXT = "x" * 2**20
CANCEL = {"jsonrpc": "2.0", "method": "session/cancel", "params": {"sessionId": "s"}}
FORK = prompt("again")
FORK["params"]["_meta"] = {"relay": {"parent": 0}}
KINDS = [prompt("hi"), FORK, ending(), ending(), ask(7), ask(8), result(7), result(8), call(9), error(9)]
KINDS += [CANCEL, chunk("x" * 9000), *map(chunk, range(6))]


def marked(*batch):
    return [frames.parse(json.dumps(each).encode(), frames.NO_LIMITS) for each in batch]


def large(name):
    return marked(*(chunk(f"{name}{number} {TEXT}") for number in range(3)))


def stored(client, session):
    """The first word of each frame's text, after a check that each entry names the one before it."""
    entries = client.xrange(f"relay:{{{session}}}:log")
    offsets = [int(ms) * 1000 + int(seq) for ms, seq in (at.split(b"-") for at, _ in entries)]
    assert [int(fields[b"prev"]) for _, fields in entries] == [0, *offsets][: len(entries)]
    return [re.search(rb'"text": ?"(\w+)', fields[b"frame"])[1].decode() for _, fields in entries]


@contextlib.asynccontextmanager
async def opened(url, **settings):
    store = Store(Settings(redis=url, **settings))
    try:
        yield store
    finally:
        await store.close()


@pytest.fixture(scope="module")
def server(module_stack):
    return module_stack.redis()


@pytest.fixture
def largest_script(monkeypatch):
    """Gives the most bytes that were passed to one call of the write script."""
    sizes, script_call = [], writing._script_call

    def measured(*arguments):
        command = script_call(*arguments)
        sizes.append(sum(len(word) for word in command if isinstance(word, bytes)))
        return command

    monkeypatch.setattr(writing, "_script_call", measured)
    return lambda: max(sizes)


async def play(redis, session, seed):
    """Random writes, and all that can be seen of them, with offsets numbered in order."""
    rng, seen, number = random.Random(seed), [], 1
    async with opened(redis.url, prefix="staged") as store:
        await store._install.stored_policy.update(lambda *_: Policy((PolicyRevision(5, 86_400_000, 150),)))
        store._outbox.add_change = lambda _, __, data: seen.append(
            [sorted(each.items()) for each in msgspec.msgpack.decode(data)["events"]]
        )
        keys = store._keys.session(session)
        if seed % 2:
            await store.log.import_turns(session, "pool", marked(*[prompt("a"), ending()] * 4), {}, "digest")
        for _ in range(40):
            batch = marked(*rng.choices(KINDS, k=rng.randint(1, 11)))
            first = max(1, number + rng.choice([0] * 6 + [-12, -4, 1]))
            writer = Writer("ab", "one", first, rng.choice([15.0, 0]), hole=rng.random() < 0.2)
            writer = writer if rng.random() < 0.6 else None
            try:
                ack = await store.log.append(session, batch, writer=writer, records_only=rng.random() < 0.2)
                number = ack.expected or (max(number, first + len(batch)) if writer else number)
                seen.append(msgspec.structs.asdict(ack))
            except RelayError as refused:
                seen.append(refused.code)
            state = redis.client.hgetall(keys.state)
            state[b"timing"] = sorted(msgspec.msgpack.decode(state.get(b"timing", b"\x80")))
            seen.append(sorted(each for each in state.items() if each[0][:2] not in (b"e:", b"f:")))
            entries = redis.client.xrevrange(keys.log, count=14)
            seen.append([fields | {b"frame": fields[b"frame"][:300]} for _, fields in entries])
    offsets = {}
    text = re.sub(r"(?<!\d)\d{16}(?!\d)", lambda at: str(offsets.setdefault(at[0], len(offsets))), repr(seen))
    return re.sub(r"\b\d{13}\b|(?<=_us', )\d+", "time", text).split(", ")


@pytest.mark.parametrize("seed", range(4))
async def test_a_write_that_is_planned_in_parts_has_the_scripts_own_result(
    server, session, seed, monkeypatch
):
    direct = await play(server, session, seed)
    source = scripts.SOURCES[writing._WRITE]
    for use in ("part.first + ", "#marks > "):
        assert f"{use}{writing.STAGED_FRAMES}" in source
        source = source.replace(f"{use}{writing.STAGED_FRAMES}", f"{use}3")
    monkeypatch.setitem(scripts.SOURCES, sha := hashlib.sha1(source.encode()).hexdigest(), source)
    monkeypatch.setattr(writing, "_WRITE", sha)
    monkeypatch.setattr(writing, "STAGED_FRAMES", 0)
    stage, replies = writing.Stager.write, []

    async def noted(*arguments):
        replies.append(await stage(*arguments))
        return replies[-1]

    monkeypatch.setattr(writing.Stager, "write", noted)
    assert await play(server, session + "-staged", seed) == direct
    assert len(replies) >= 40
    assert all(replies)


async def test_a_repeat_of_a_large_append_stores_nothing(server, session, largest_script):
    async with opened(server.url) as store:
        key = IdempotencyKey.of(b"key", b"body")
        acks = [await store.log.append(session, large("a"), idempotency=key) for _ in range(2)]
    assert [(ack.offset, ack.replayed) for ack in acks] == [(acks[0].offset, False), (acks[0].offset, True)]
    assert stored(server.client, session) == ["a0", "a1", "a2"]
    assert largest_script() < 2000


async def test_a_large_append_gets_in_between_a_stream_of_small_ones(server, session, largest_script):
    async with opened(server.url) as store, opened(server.url) as other:
        await other.log.append(session, marked(chunk("small")))
        appending, count = asyncio.create_task(store.log.append(session, large("a"))), 1
        while not appending.done():
            await other.log.append(session, marked(chunk("small")))
            count += 1
        await appending
    texts = stored(server.client, session)
    assert (texts[texts.index("a0") :][:3], len(texts)) == (["a0", "a1", "a2"], count + 3)
    assert largest_script() < 2000
    assert not server.client.hexists(f"relay:{{{session}}}:state", "pause")


async def test_large_appends_from_many_processes_are_each_stored_whole(server, session):
    async with contextlib.AsyncExitStack() as stack:
        stores = [await stack.enter_async_context(opened(server.url)) for _ in range(3)]
        appends = zip("abcdef", stores * 2, strict=True)
        await asyncio.gather(*(store.log.append(session, large(name)) for name, store in appends))
    texts = stored(server.client, session)
    batches = sorted(texts[start : start + 3] for start in range(0, len(texts), 3))
    assert batches == [[f"{name}{number}" for number in range(3)] for name in "abcdef"]


async def test_the_pause_of_a_writer_that_has_died_only_delays_others(server, session):
    async with opened(server.url, lease=0.6) as store:
        await store.log.append(session, marked(chunk("a")))
        server.client.hset(f"relay:{{{session}}}:state", "pause", f"{10**13} gone")
        await store.log.append(session, marked(chunk("b")))
    assert stored(server.client, session) == ["a", "b"]
    assert not server.client.hexists(f"relay:{{{session}}}:state", "pause")


@pytest.mark.parametrize("meanwhile", ["cut", "cancel", "delete", "stall"])
async def test_an_append_that_is_half_sent_shows_and_leaves_nothing(server, session, meanwhile):
    halfway, released = asyncio.Event(), asyncio.Event()

    def hold(data):
        if (b"WATCH" if meanwhile == "stall" else b"a1 x") in data and not halfway.is_set():
            halfway.set()
            return released

    lease = 1.5 if meanwhile == "stall" else 15
    async with (
        Proxy(server.port) as proxy,
        opened(f"redis://127.0.0.1:{proxy.port}", lease=lease) as store,
        opened(server.url) as other,
    ):
        await other.log.append(session, marked(chunk("first")))
        proxy.hold_request = hold
        appending = asyncio.create_task(store.log.append(session, large("a")))
        await halfway.wait()
        assert stored(server.client, session) == ["first"]
        match meanwhile:
            case "cut":
                proxy.cut()
            case "cancel":
                appending.cancel()
            case "delete":
                await other.log.delete(session)
            case "stall":  # The plan is given up, and the script gets the frames on another connection.
                await appending
        released.set()
        [outcome] = await asyncio.gather(appending, return_exceptions=True)
        # Redis gives the flag x to a connection that is in a transaction.
        await eventually(lambda: all("x" not in client["flags"] for client in server.client.client_list()))
    code, texts = {
        "cut": ("unavailable", ["first"]),
        "cancel": (None, ["first"]),
        "delete": ("deleted", []),
        "stall": (None, ["first", "a0", "a1", "a2"]),
    }[meanwhile]
    assert (getattr(outcome, "code", None), stored(server.client, session)) == (code, texts)


async def test_a_full_redis_and_a_missing_right_are_named_and_transactions_are_optional(server, session):
    def allow(*rules):
        server.client.execute_command("ACL", "SETUSER", "few", "on", ">secret", "~*", "&*", "+@all", *rules)

    allow()
    async with opened(server.url.replace("://", "://few:secret@")) as store:
        await store.log.append(session, marked(chunk("first")))
        server.client.config_set("maxmemory", server.client.info("memory")["used_memory"] + 2**20)
        try:
            with pytest.raises(RelayError, match="Redis is full"):
                await store.log.append(session, large("a"))
        finally:
            server.client.config_set("maxmemory", 0)
        allow("-hset")
        with pytest.raises(RelayError, match="may not run HSET"):
            await store.log.append(session, large("b"))
        allow("-watch")
        await store.log.append(session, large("c"))
    allow("-multi")
    async with opened(server.url.replace("://", "://few:secret@")) as store:
        await store.log.append(session, large("d"))
    assert stored(server.client, session) == ["first", "c0", "c1", "c2", "d0", "d1", "d2"]


async def test_a_large_answer_and_a_large_queued_prompt_arrive_whole(server, session, largest_script):
    answer, queued, cancel = marked(result(7, text=TEXT * 3), prompt(TEXT * 3, id="q"), CANCEL)
    async with opened(server.url) as store:
        await store.log.append(session, marked(prompt("go"), ask(7)), writer=Writer("ab", "one", 1, 15.0))
        await store.log.reply(session, answer, None)
        ack = await store.log.append(session, [], writer=Writer("ab", "one", 3, 15.0))
        assert (ack.replies, ack.received) == ([answer.data.decode()], ack.offset)
        await store.log.enqueue(session, queued, cancel, 60)
        await store.log.append(session, marked(ending()), writer=Writer("ab", "one", 3, 15.0))
        ack = await store.log.start_queued(session, "q")
        assert (await store.log.state(session)).open_turn == ack.offset
    last = [fields[b"frame"] for _, fields in server.client.xrevrange(f"relay:{{{session}}}:log", count=3)]
    assert (last[0], last[2]) == (queued.data, cancel.data)
    assert largest_script() < 2000


async def test_a_large_append_waits_for_the_replicas(stack, session, largest_script):
    redis = Single(stack, replicas=1)
    [replica] = [node for node in redis.nodes if node is not redis.primary()]
    async with opened(redis.url, min_replicas=1) as store:
        await store.log.append(session, marked(chunk("first")))
        replica.client.client_pause(30_000, all=False)
        appending = asyncio.create_task(store.log.append(session, large("a")))
        await eventually(lambda: redis.primary().client.xlen(f"relay:{{{session}}}:log") == 4)
        assert stored(replica.client, session) == ["first"]
        assert not (await asyncio.wait([appending], timeout=0.2))[0]
        replica.client.client_unpause()
        await appending
        assert stored(replica.client, session) == ["first", "a0", "a1", "a2"]
    assert largest_script() < 2000


async def test_large_appends_follow_a_slot_as_it_moves(stack, session, largest_script):
    cluster = Cluster(stack, shards=2, replicas=0)
    async with opened(cluster.url) as store:
        await store.log.append(session, large("a"))
        with cluster.moving_slot(session) as (target, migrate):
            await store.log.append(session, large("b"))
            assert largest_script() < 2000
            migrate(*(f"relay:{{{session}}}:{name}" for name in ("log", "state")))
            await store.log.append(session, large("c"))
        await store.log.append(session, large("d"))
    assert stored(target.client, session) == [f"{name}{number}" for name in "abcd" for number in range(3)]
