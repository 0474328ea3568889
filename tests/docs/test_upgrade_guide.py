"""The steps of the changelog and the upgrade guide, in order, from a real 0.2.0 that has an archive."""

import asyncio
import re
import subprocess
import sys
from asyncio import to_thread
from functools import partial

from tests.harness.archiving import wait_until_moved
from tests.harness.buckets import Folder
from tests.harness.processes import run_relay
from tests.harness.streams import chunk, frames_of
from tests.harness.talking import Chat, choose
from tests.harness.tools import ROOT
from tests.harness.waiting import eventually
from tests.harness.watching import Watcher

GUIDE = (ROOT / "docs/how-to/upgrade.md").read_text()
CHANGELOG = (ROOT / "CHANGELOG.md").read_text()
AGENT = """
import logging, relay

async def answer(turn):
    if turn.prompt_text == "refund" and not turn.answers:
        await turn.suspend({"toolCallId": "pay"})
    await turn.text(" ".join(each["content"] for each in await turn.history() if each["role"] == "user"))

logging.basicConfig(level="INFO")
relay.Worker("pool").run(answer)
"""


def redis_with_the_users_of_release_2(stack):
    page = subprocess.check_output(["git", "show", "6f4004d:docs/how-to/redis.md"], cwd=ROOT, text=True)
    users = [" ".join(rules.split()) for rules in re.findall(r"ACL SETUSER (.+(?:\n  .+)*)", page)]
    assert len(users) == 2
    users[0] += " " + re.findall(r"The archive, for replicas .* \| `(.*)`", page)[0]
    (file := stack.folder() / "users.acl").write_text("".join(f"user {each}\n" for each in users))
    return stack.redis(aclfile=file)


def url_of(redis, user):
    return redis.url.replace("://", f"://{user}:PASSWORD@")


def doctors(redis, bucket):
    commands = re.findall(r"^ +relay (doctor.*)", GUIDE, re.MULTILINE)
    return [
        run_relay(*command.split(), env=settings_of(redis, bucket, user), text=True)
        for command, user in zip(commands, ["relay", "worker"], strict=True)
    ]


def settings_of(redis, bucket, user):
    return {"RELAY_REDIS": url_of(redis, user), "RELAY_ARCHIVE": bucket.url}


def test_the_guide_gives_the_rights_that_the_changelog_names():
    named = re.findall(r"^\| (?:Replicas|Workers) and .* \| `(\+.*)` \|$", CHANGELOG, re.MULTILINE)
    given = re.findall(r"^ +ACL SETUSER \w+ (.*)", GUIDE, re.MULTILINE)
    assert len(given) == 2 and [each.replace("\\|", "|") for each in named] == given


async def record_of(chat):
    """All that a client can see of a chat, but for what this release adds to that."""
    turns = [
        {name: value for name, value in turn.items() if name != "feedback"} for turn in await chat.turns()
    ]
    frames = [(each.id, each.data) for each in await chat.events() if each.id and b"jsonrpc" in each.data]
    return await chat.state() | {"expiresAt": None}, turns, frames


async def test_an_install_is_upgraded_with_nothing_lost_and_its_readers_resume(stack, release_2):
    redis, bucket = redis_with_the_users_of_release_2(stack), Folder(stack)
    start = partial(stack.relay, url_of(redis, "relay"), env=release_2, archive=bucket.url)
    replica, forgotten = start(archive_after=0.1, drain_delay=0, drain_seconds=0), start()
    worker = stack.process(
        [sys.executable, "-c", AGENT], env=settings_of(redis, bucket, "worker") | release_2
    )
    idle = await Chat.create(replica, "pool", sessionId="idle", title="A trip", metadata={"pinned": True})
    chat, deleted = [await Chat.create(replica, "pool", sessionId=name) for name in ("chat", "deleted")]
    await asyncio.gather(idle.say("To Porto"), chat.say("Hello"), deleted.say("Secret"))
    await idle.say("To Lisbon", parent=0)
    await to_thread(wait_until_moved, redis, "idle", "chat", "deleted")
    assert (await deleted.request("DELETE", "")).is_success
    await chat.prompt("refund")
    request = await chat.question()
    await chat.prompt("Queued", ifRunning="queue")
    before, state = await record_of(idle), "relay:{chat}:state"

    async with Watcher(replica, chat.session) as reader:
        for done in await to_thread(doctors, redis, bucket):
            assert (done.returncode, "PERSIST" in done.stdout) == (1, True)
        for line in re.findall(r"^ +(ACL SETUSER .*)", GUIDE, re.MULTILINE):
            redis.client.execute_command(*line.split())
        assert [done.returncode for done in await to_thread(doctors, redis, bucket)] == [0, 0]
        await to_thread(run_relay, "sessions", "--redis", redis.url)
        assert (redis.client.hget(state, "format"), redis.client.ttl(state) > 0) == (b"1", True)

        assert [await to_thread(each.stop) for each in (worker, replica)] == [0, 0]
        replica.env, worker.env = {}, {"RELAY_URL": replica.url}
        await asyncio.gather(to_thread(replica.start), to_thread(worker.start))
        await eventually(lambda: redis.client.ttl(state) < 0)
        await chat.must("reply", id=request["id"], result=choose("allow"))
        assert (await chat.exchanges(3))[-1] == ("Queued", "Hello\n\nrefund", "end_turn")
        await reader.until(lambda: len(reader.endings) == 3)

    assert (frames_of(reader.events), reader.notices) == (await chat.frames(), [])
    assert await record_of(idle) == before and len(before[2]) >= 4
    assert await idle.say("And then?") == ("To Lisbon", "end_turn")
    assert (await deleted.request("GET", "")).json()["code"] == "deleted"
    await to_thread(wait_until_moved, redis, "idle", "chat")
    [check] = re.findall(r"^ +relay (archive check.*)", GUIDE, re.MULTILINE)
    done = await to_thread(run_relay, *check.split(), env=settings_of(redis, bucket, "relay"), text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [redis.client.ttl(key) for key in (state, "relay:{idle}:state")] == [-1, -1]

    assert forgotten.http.post("/v1/sessions/chat/frames", json=chunk("x")).json()["code"] == "newer_format"
    forgotten.http.post("/v1/sessions/late/frames", json=chunk("x")).raise_for_status()
    await eventually(
        lambda: [redis.client.ttl(key) for key in ("relay:{late}:state", "relay:{*}:updated")] == [-1] * 2
    )
