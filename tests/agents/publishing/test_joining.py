"""A busy writer joins a message's tokens. The text and its order stay exact, and whole frames stay whole."""

import asyncio
import contextlib
import itertools
import random

import pytest

from relay import Publisher
from relay.agents.publishing import joining
from relay.agents.publishing.turn_writer import _plain_chunk
from tests.harness.streams import chunk, frames_of, read
from tests.harness.waiting import eventually


def updates_in(relay, session):
    frames = frames_of(read(relay, session))
    updates = [each["params"]["update"] for each in frames if "update" in each.get("params", {})]
    return [each for each in updates if each["sessionUpdate"] != "state_update"]


def texts_in(relay, session):
    return [each["content"]["text"] for each in updates_in(relay, session)]


def joined(parts):
    runs = itertools.groupby(parts, key=lambda part: part[0])
    return [(kind, "".join(text for _, text in run)) for kind, run in runs]


@pytest.fixture
def busy(monkeypatch):
    """Gives a publisher that is busy from the start and stays so, with ticks of that many seconds."""
    monkeypatch.setattr(joining, "BUSY_CHUNKS", 0)
    monkeypatch.setattr(joining, "BUSY_SESSIONS", 0)

    def make(redis, tick_seconds=3600, **options):
        monkeypatch.setattr(joining, "TICK_SECONDS", tick_seconds)
        publisher = Publisher(redis.url, **options)
        publisher._sender._ticker.is_busy = True
        return publisher

    return make


async def test_many_sessions_that_stream_at_once_make_a_writer_busy(redis, relay, session):
    names = [f"{session}-{number}" for number in range(joining.BUSY_SESSIONS)]
    async with Publisher(redis.url) as publisher, contextlib.AsyncExitStack() as stack:
        turns, count = [await stack.enter_async_context(publisher.turn(name)) for name in names], 0

        async def is_joined():
            nonlocal count
            for _ in range(20):
                for turn in turns:
                    await turn.text("x")
                count += await asyncio.sleep(joining.TICK_SECONDS / 10, 1)
            return max(map(len, await asyncio.to_thread(texts_in, relay, names[0])), default=0) > 1

        await eventually(is_joined)
    assert {"".join(texts_in(relay, name)) for name in names} == {"x" * count}


async def test_a_busy_writer_sends_the_first_token_by_itself_and_joins_the_rest(busy, redis, relay, session):
    async with busy(redis) as publisher, publisher.turn(session) as turn:
        for word in ("One", " two", " three", " four"):
            await turn.text(word)
        for word in ("Hm", ",", " so"):
            await turn.thought(word)
        for word in ("a", "b"):
            await turn.send(chunk(word))
    assert texts_in(relay, session) == ["One", " two three four", "Hm", ", so", "a", "b"]


async def test_a_subclass_of_str_is_text_whether_it_is_held_or_not(busy, redis, relay, session):
    class Text(str):
        pass

    async with busy(redis) as publisher, publisher.turn(session) as turn:
        for word in "ab":
            await turn.text(Text(word))
    assert texts_in(relay, session) == ["a", "b"]


async def test_held_text_goes_at_the_tick_when_nothing_follows_it(busy, redis, relay, session):
    async with busy(redis, 0.01) as publisher, publisher.turn(session) as turn:
        await turn.text("a")
        await turn.text("b")
        await eventually(lambda: texts_in(relay, session) == ["a", "b"])


@pytest.mark.parametrize(
    "options", [{"join_text": False}, {"filter": lambda frame: frame}], ids=["off", "filter"]
)
async def test_tokens_stay_apart_with_the_setting_off_and_for_a_filter(busy, redis, relay, session, options):
    async with busy(redis, **options) as publisher, publisher.turn(session) as turn:
        for word in "abc":
            await turn.text(word)
    assert texts_in(relay, session) == ["a", "b", "c"]


async def test_one_session_is_never_joined_however_fast_it_writes(redis, relay, session):
    async with Publisher(redis.url) as publisher, publisher.turn(session) as turn:
        for number in range(600):
            await turn.text("a")
            await asyncio.sleep(0 if number % 100 else joining.TICK_SECONDS)
    assert texts_in(relay, session) == ["a"] * 600


@pytest.mark.parametrize("seed", range(3))
async def test_any_mix_keeps_its_text_and_its_order_even_if_the_turn_fails(busy, redis, relay, session, seed):
    rng, written = random.Random(seed), []
    async with busy(redis, 0.01) as publisher:
        with pytest.raises(ZeroDivisionError):
            async with publisher.turn(session) as turn:
                for number in range(400):
                    [kind] = rng.choices(["agent_message_chunk", "agent_thought_chunk", "plan"], [20, 2, 1])
                    text = rng.choice(["a", "", '"\n', "é\u2028", "\x00" * 900, "b" * 1500, str(number)])
                    if kind == "plan":
                        await turn.update({"sessionUpdate": kind, "content": {"text": text}})
                    else:
                        await (turn.text if kind == "agent_message_chunk" else turn.thought)(text)
                    written.append((kind, text))
                    if rng.random() < 0.02:
                        await rng.choice([turn.flush, lambda: asyncio.sleep(0.02)])()
                raise ZeroDivisionError
    stored = [(each["sessionUpdate"], each["content"]["text"]) for each in updates_in(relay, session)]
    assert joined(stored) == joined(written)
    assert len(stored) < len(written)


def test_only_an_endpoints_plain_token_may_be_joined():
    plain = joining.chunk_of("s", ("agent_message_chunk", "m"), "Hi")
    assert _plain_chunk("s", plain) == ("agent_message_chunk", "Hi", "m")
    params = plain["params"]
    for other in (
        params | {"sessionId": "a sub-agent's"},
        params | {"_meta": {}},
        params | {"update": params["update"] | {"_meta": {"aiSdk": {}}}},
        params | {"update": params["update"] | {"sessionUpdate": "user_message_chunk"}},
    ):
        assert _plain_chunk("s", plain | {"params": other}) is None
