"""What hosted Redis services do: they rotate passwords, leave commands out, and limit arguments."""

import asyncio
import json
import re

import pytest

from relay import Publisher
from relay.settings import Settings
from relay.store import Store
from tests.harness.processes import run_relay
from tests.harness.streams import append, chunk, read, texts_of
from tests.harness.topologies import Sentinel
from tests.harness.waiting import eventually, wait_until
from tests.harness.watching import Watcher


async def test_a_password_is_rotated_under_load_and_no_frame_is_lost(stack, session):
    redis, file, sent = stack.redis(), stack.folder() / "password", []
    redis.client.execute_command("ACL", "SETUSER", "app", "on", ">0", "~*", "&*", "+@all")
    file.write_text("0\n")
    relay = stack.relay(url := redis.url.replace("://", "://app@"), redis_password_file=file)

    async def rotate():
        for number in (1, 2, 3):
            file.unlink()  # as a careless writer of tokens does
            await asyncio.sleep(0.1)
            redis.client.execute_command("ACL", "SETUSER", "app", "resetpass", f">{number}")
            file.write_text(f"{number}\r\n")
            assert redis.client.client_kill_filter(user="app")
            goal = len(sent) + 50
            await eventually(lambda goal=goal: len(watcher.texts) > goal)

    async with Watcher(relay, session) as watcher, Publisher(url, redis_password_file=str(file)) as publisher:
        async with publisher.turn(session) as turn:
            rotating = asyncio.create_task(rotate())
            while not rotating.done():
                sent.append(f"{len(sent)} ")
                await turn.text(sent[-1])
                await asyncio.sleep(0.002)
        await rotating
        await watcher.sees(*sent)
        await watcher.until(lambda: watcher.endings == ["end_turn"])


def test_an_open_connection_shows_a_new_token_before_the_old_one_expires(stack):
    redis, file = stack.redis(), stack.folder() / "token"
    redis.client.execute_command("ACL", "SETUSER", "app", "on", ">old", ">new", "~*", "&*", "+@all")
    file.write_text("old")
    relay = stack.relay(redis.url.replace("://", "://app@"), redis_password_file=file)

    def counts():
        stats = redis.client.info("all")
        return stats["cmdstat_auth"]["calls"], stats["total_connections_received"]

    logins, connections = counts()
    file.write_text("new")
    wait_until(lambda: counts()[0] - logins > counts()[1] - connections)
    assert (relay.metric("relay_redis_errors_total"), redis.client.acl_log()) == (0, [])
    append(relay, "s", chunk("a"))
    file.write_text("too early")
    wait_until(lambda: sum(entry["count"] for entry in redis.client.acl_log()) > 2)
    append(relay, "s", chunk("b"))


async def test_sentinels_have_a_user_of_their_own(stack, session):
    redis = Sentinel(stack, sentinels=1)
    [sentinel] = redis.sentinels
    sentinel.call(
        "ACL",
        "SETUSER",
        "finder",
        "on",
        ">secret",
        "+ping",
        "+sentinel|master",
        "+sentinel|replicas",
        "+sentinel|get-master-addr-by-name",
    )
    sentinel.call("ACL", "SETUSER", "default", "resetpass", ">another")
    async with Publisher(redis.url, sentinel_username="finder", sentinel_password="secret") as publisher:
        await publisher.send(session, chunk("a"))
    assert redis.nodes[0].client.xlen(f"relay:{{{session}}}:log") == 1


def without(stack, *commands):
    (config := stack.folder() / "redis.conf").write_text(
        "".join(f'rename-command {each} ""\n' for each in commands)
    )
    return stack.redis(include=config)


@pytest.mark.slow
def test_what_redis_lacks_is_named_at_the_start_and_the_rest_works(stack, session):
    redis = without(stack, "WAIT", "MEMORY")
    relay = stack.relay(redis)
    wait_until(lambda: re.search(r"INFO .*MEMORY", relay.output()))
    waiting = run_relay("serve", "--redis", redis.url, "--port", 0, "--min-replicas", 1)
    assert waiting.returncode == 1 and re.search(rb"WAIT.*--min-replicas", waiting.stderr)
    append(relay, session, chunk("a"))
    append(relay, "larger", chunk("a"), chunk("b"))
    shown = json.loads(run_relay("inspect", session, "--json", "--redis", redis.url).stdout)
    assert (shown["entries"], shown["bytes"]) == (1, None)
    assert (
        run_relay("sessions", "--largest", "--redis", redis.url).stdout.split(b"\n")[1].startswith(b"larger")
    )


@pytest.mark.slow
async def test_no_command_has_more_than_3999_arguments(stack, session):
    redis = stack.redis(slowlog_log_slower_than=0, slowlog_max_len=1_000_000)
    relay, texts = stack.relay(redis), [f"{number}\n" for number in range(10_000)]
    append(relay, session, *map(chunk, texts))
    redis.client.execute_command("ACL", "SETUSER", "default", "-watch")  # The script then gets the frames.
    append(relay, session, *map(chunk, texts))
    assert texts_of(read(relay, session)) == texts * 2
    append(relay, session, *map(chunk, texts[:3800]))  # So many frames still go as an argument each.
    store = Store(Settings(redis=redis.url))
    for number in range(5000):
        store._outbox.add_activity(f"s{number}", 2**42, None)
    await store.close()
    lines = [entry["command"] for entry in redis.client.slowlog_get(1_000_000)]
    beyond_31 = [int(match[1]) for line in lines if (match := re.search(rb"\((\d+) more arguments\)", line))]
    assert 3000 < max(beyond_31) + 31 <= 3999
