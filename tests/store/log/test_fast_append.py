"""The fast path for plain content must change nothing but the cost."""

import asyncio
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
from relay.store.log.fast_append import FastAppender
from tests.harness.streams import ask, chunk, ending, prompt

_CANCEL = {"jsonrpc": "2.0", "method": "session/cancel", "params": {"sessionId": "s"}}
_ANSWER = {"jsonrpc": "2.0", "id": 7, "result": {}}
_RARE = [prompt("hi"), prompt("hi"), ending(), ending(), ask(), _ANSWER, _CANCEL, chunk("x" * 9000)]


async def play(redis, session, seed):
    """Random appends, and all that can be seen of them, with offsets numbered in order."""
    rng, store, seen = random.Random(seed), Store(Settings(redis=redis.url, prefix=f"fast{seed}")), []
    policy = Policy((PolicyRevision(5, 86_400_000 if seed % 4 < 2 else None, 150),))
    if seed % 8 < 7:  # An install has no policy until a replica has run.
        await store._install.stored_policy.update(lambda *_: policy)
    keys, leased, number, turn = store._keys.session(session), seed % 2, 1, None
    with redis.client.pubsub() as channel:
        channel.ssubscribe(keys.live)
        for _ in range(120):
            rare = rng.random() < 0.2
            batch = [rng.choice(_RARE)] if rare else [chunk(rng.random()) for _ in range(rng.randint(1, 3))]
            parsed = [frames.parse(json.dumps(each).encode(), frames.NO_LIMITS) for each in batch]
            first = max(1, number + rng.choice([0] * 12 + [-1, 1]))
            writer = Writer("ab", "one", first, rng.choice([15.0] * 9 + [0]), hole=rng.random() < 0.05)
            if rng.random() < (0.15 if leased else 0.98) or batch in ([_ANSWER], [_CANCEL]):
                writer = None
            only = rng.choice([None] * 8 + [turn, 5])
            try:
                ack = await store.log.append(session, parsed, turn=only, writer=writer)
                turn, number = ack.turn, ack.expected or (first + len(batch) if writer else number)
                seen.append(msgspec.structs.asdict(ack))
            except RelayError as error:
                seen.append(error.code)
            # The outbox, whose fields begin with `e:`, is emptied in the background.
            state = {
                name: value for name, value in redis.client.hgetall(keys.state).items() if name[:2] != b"e:"
            }
            times = {
                name: int(state.pop(name, 0)) for name in (b"created", b"updated", b"deadline", b"cancel")
            }
            state[b"timing"] = sorted(msgspec.msgpack.decode(state.get(b"timing", b"\x80")))
            state[b"writers"] = state.get(b"writers", b"").split()[1::2]
            lasts = times[b"deadline"] and round((times[b"deadline"] - times[b"updated"]) / 15_000)
            seen.append((sorted(state.items()), lasts))
        redis.client.spublish(keys.live, "over")
        while (message := channel.get_message(timeout=30)["data"]) != b"over":
            seen.append(re.sub(rb"^(\d+) -?\d+", rb"\1 due", message) if message != 1 else "")
    await store.close()
    seen.append([fields for _, fields in redis.client.xrange(keys.log)])
    offsets = {}
    return re.sub(r"(?<![.\d])\d{16}\b", lambda at: str(offsets.setdefault(at[0], len(offsets))), repr(seen))


@pytest.mark.parametrize("seed", range(8))
async def test_fast_path_stores_and_answers_as_the_full_script_does(redis, session, seed, monkeypatch):
    append, taken = FastAppender.append, []

    async def counting(*arguments):
        taken.append(result := await append(*arguments))
        return result

    monkeypatch.setattr(FastAppender, "append", counting)
    with_fast_path = await play(redis, session, seed)
    assert any(taken)
    monkeypatch.setattr(FastAppender, "append", lambda *_: asyncio.sleep(0))
    assert with_fast_path.split(", ") == (await play(redis, session + "-full", seed)).split(", ")
