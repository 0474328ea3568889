"""Redis is away for longer than every timeout, and each kind of writer loses nothing by it."""

import asyncio
import contextlib
import json
import signal
import sys
import time

import pytest

from tests.agents.tap.test_tap import editor, say, scripted, tap
from tests.harness.streams import chunk, ending, prompt
from tests.harness.talking import Chat, choose, start_worker
from tests.harness.topologies import Single
from tests.harness.waiting import PATIENCE, eventually
from tests.harness.watching import Watcher

SHORT = {
    "RELAY_LEASE": "1.5",
    "RELAY_REDIS_TIMEOUT": "0.5",
    "RELAY_TURN_TIMEOUT": "1.5",
    "RELAY_CANCEL_TIMEOUT": "1.5",
    "RELAY_QUEUE_TIMEOUT": "3",
    "RELAY_PERMISSION_TIMEOUT": "4",
    "RELAY_HEARTBEAT": "0.5",
}
each_fault = pytest.mark.parametrize("fault", ["kill", "pause"])

# It says one word, and the rest once the test has made the file `away`. The prompt says how it goes on.
AGENT = """
import asyncio, pathlib, sys, relay
kind, url, away = sys.argv[1], sys.argv[2], pathlib.Path(sys.argv[3])

async def answer(turn, how=None):
    how = how or turn.prompt_text
    await turn.text("0")
    while not away.exists():
        await asyncio.sleep(0.02)
    for number in range(1, 10):
        await turn.text(str(number))
    if how == "fail":
        raise relay.TurnError("No", code="declined")
    if how == "ask":
        await turn.request_permission({"toolCallId": "t"})
    if how == "recall":
        await turn.history()

async def publish():
    async with relay.Publisher(url) as publisher, publisher.turn(kind) as turn:
        await answer(turn, "finish")

if kind == "worker":
    relay.Worker("pool", url, max_turns=4).run(answer)
else:
    asyncio.run(publish())
"""
STDIO_AGENT = """
import json, os, sys, time

def write(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)

for request in map(json.loads, sys.stdin):
    for number in range(10) if request["method"] == "session/prompt" else ():
        while number and not os.path.exists(sys.argv[1]):
            time.sleep(0.02)
        update = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": str(number)}}
        write(method="session/update", params={"sessionId": "s", "update": update})
    if "id" in request:
        result = {"stopReason": "end_turn"} if request["method"] == "session/prompt" else {}
        write(id=request["id"], result=result or {"protocolVersion": 1, "sessionId": "s"})
"""


class Site:
    def __init__(self, stack, fault):
        self.stack, self.fault, self.away = stack, fault, stack.folder() / "away"
        self.redis = Single(stack, aof=True)
        self.relay = stack.relay(self.redis, env=SHORT)

    def agent(self, kind, url=None, **env):
        command = [sys.executable, "-c", AGENT, kind, url or self.redis.url, self.away]
        return self.stack.process(command, env=SHORT | env)

    async def worker(self, **env):
        worker = self.agent("worker", **env)
        await eventually(lambda: self.relay.http.get("/v1/agents/pool").json().get("workers"))
        return worker

    @contextlib.asynccontextmanager
    async def outage(self, seconds=6):
        getattr(self.redis.primary(), self.fault)()
        ends_at = time.monotonic() + seconds
        self.away.touch()
        yield
        await asyncio.sleep(ends_at - time.monotonic())
        await asyncio.to_thread(self.redis.heal)


async def ends_whole(reader, reason="end_turn"):
    await reader.until(lambda: reader.endings)
    assert (reader.texts, reader.endings, reader.notices) == ([*"0123456789"], [reason], [])


@each_fault
@pytest.mark.slow
async def test_a_workers_turns_end_as_they_would_have(stack, fault):
    """They finish, fail, ask and read during the outage, and one more waits for room on the worker."""
    site, chats, readers = Site(stack, fault), {}, {}
    await site.worker(RELAY_MAX_TURN_SECONDS="5.5", RELAY_JOIN_TEXT="false")  # The readers count frames.
    async with contextlib.AsyncExitStack() as reading:
        for how in ("finish", "fail", "ask", "recall", "wait"):
            chats[how] = await Chat.create(site.relay, "pool")
            readers[how] = await reading.enter_async_context(Watcher(site.relay, chats[how].session))
            await chats[how].prompt(how)
            await readers[how].sees(*([] if how == "wait" else [0]))
        async with site.outage():
            pass
        await readers["ask"].sees(*range(10))

        async def is_answered():
            pending = (await chats["ask"].state()).get("pending")
            reply = pending and await chats["ask"].post("reply", id=pending[0]["id"], result=choose("allow"))
            return readers["ask"].endings or (reply and reply.is_success)

        await eventually(is_answered)
        for how, reader in readers.items():
            await ends_whole(reader, "declined" if how == "fail" else "end_turn")


@pytest.mark.slow
async def test_a_worker_that_is_told_to_stop_in_the_outage_stores_its_turn_first(stack):
    site = Site(stack, "kill")
    worker, chat = await site.worker(), await Chat.create(site.relay, "pool")
    async with Watcher(site.relay, chat.session) as reader:
        await chat.prompt("fail")
        await reader.sees(0)
        async with site.outage(8):  # a turn that has failed waits 5 s for its ending to be stored
            worker.send_signal(signal.SIGTERM)
        await ends_whole(reader, "declined")
    assert worker.popen.wait(PATIENCE) == 0


@each_fault
@pytest.mark.slow
async def test_publishers_a_tap_and_a_stdio_agent_lose_nothing(stack, tmp_path, monkeypatch, fault):
    site = Site(stack, fault)
    for name, value in SHORT.items():
        monkeypatch.setenv(name, value)
    publishers = [site.agent("direct"), site.agent("over-http", site.relay.url)]
    start_worker(stack, site.redis, "pool", [sys.executable, "-c", STDIO_AGENT, site.away], env=SHORT)
    await (await Chat.create(site.relay, "pool", sessionId="stdio")).prompt("Go")
    later = [*map(chunk, range(1, 10)), ending()]
    steps = [{"read": True}, {"say": chunk(0)}, {"read": True}, *({"say": frame} for frame in later)]
    with editor([*tap(site.redis, "tap-"), *scripted(tmp_path, steps)]) as tapped:
        say(tapped, prompt("Go"))
        async with contextlib.AsyncExitStack() as reading:
            sessions = ("direct", "over-http", "stdio", "tap-s")
            readers = [await reading.enter_async_context(Watcher(site.relay, each)) for each in sessions]
            for reader in readers:
                await reader.sees(0)
            async with site.outage():
                say(tapped, {"go": "on"})
                assert [json.loads(tapped.stdout.readline()) for _ in range(11)] == [chunk(0), *later]
            for reader in readers:
                await ends_whole(reader)
    assert [publisher.popen.wait(PATIENCE) for publisher in publishers] == [0, 0]
