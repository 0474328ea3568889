"""How long a session is kept, and what it remembers of its writers."""

import asyncio
import json
import time

import pytest

from relay import Publisher
from tests.harness.processes import run_relay
from tests.harness.streams import append, chunk, lines, read, texts_of

DAY = 86400


def days_left(redis, session):
    [days] = {round(redis.client.ttl(f"relay:{{{session}}}:{name}") / DAY) for name in ("log", "state")}
    return days


async def publish(redis, session, **settings):
    async with Publisher(redis.url, **settings) as publisher, publisher.turn(session) as turn:
        await turn.text("a")
        await turn.flush()
        return days_left(redis, session)


async def test_a_writer_that_was_given_no_retention_uses_the_relays(stack):
    redis = stack.redis()
    relay = stack.relay(redis, retention=365 * DAY)
    assert await publish(redis, "new") == 365
    assert run_relay("publish", "--redis", redis.url, "piped", input=lines([chunk("a")])).returncode == 0
    assert days_left(redis, "piped") == 365
    assert round(redis.client.ttl("relay:{*}:updated") / DAY) == 365
    assert await publish(redis, "given", retention=7 * DAY) == 7
    relay.kill()
    assert await publish(redis, "with-no-relay-up") == 365


async def test_it_never_shortens_a_sessions_retention_nor_goes_below_the_default(stack):
    redis = stack.redis()
    relay = stack.relay(redis, retention=DAY)
    assert await publish(redis, "long", retention=30 * DAY) == 30
    assert (await publish(redis, "long"), days_left(redis, "long")) == (30, 30)
    assert await publish(redis, "new") == 7
    append(relay, "long", chunk("a"))
    assert days_left(redis, "long") == 1


def writers(redis, session):
    return [name for name in redis.client.hkeys(f"relay:{{{session}}}:state") if name.startswith(b"w:")]


@pytest.mark.parametrize("through", ["redis", "relay"])
async def test_writers_that_have_finished_leave_no_trace(redis, relay, session, through):
    async def write(number):
        async with Publisher(redis.url if through == "redis" else relay.url) as publisher:
            await publisher.send(session, chunk(number))

    await asyncio.gather(*map(write, range(40)))
    assert sorted(map(int, texts_of(read(relay, session)))) == list(range(40))
    assert writers(redis, session) == []
    assert not redis.client.hexists(f"relay:{{{session}}}:state", "writers")


def test_writers_that_vanished_are_forgotten_once_they_are_old_and_many(redis, relay, session):
    def write(number):
        append(relay, session, chunk(number), headers={"Relay-Writer": f"{number:x} 1"})

    state = f"relay:{{{session}}}:state"
    for number in [*range(80), 0]:
        write(number)
    assert texts_of(read(relay, session)) == [str(number) for number in range(80)]
    hour_ago = int(time.time() - 3600) * 1000
    ids = redis.client.hget(state, "writers").split()[1::2]
    redis.client.hset(state, "writers", b"".join(b"%d %b\n" % (hour_ago, each) for each in ids))
    write(80)
    assert sorted(writers(redis, session)) == sorted(b"w:%x" % number for number in range(49, 81))


def test_the_commands_do_not_show_an_overdue_turn_as_running(stack, session):
    redis = stack.redis()
    writer = {"Relay-Writer": "a 1", "Relay-Lease": "1"}
    relay = stack.relay(redis)
    append(relay, session, {"jsonrpc": "2.0", "id": 1, "method": "session/prompt"}, headers=writer)
    relay.kill()
    redis.client.hset(f"relay:{{{session}}}:state", "lease", 15_000)
    assert b"overdue" in run_relay("sessions", "--redis", redis.url).stdout
    for words in (["sessions"], ["inspect", session]):
        shown = json.loads(run_relay(*words, "--json", "--redis", redis.url).stdout)
        assert (shown["running"], shown["overdue"]) == (False, True)
