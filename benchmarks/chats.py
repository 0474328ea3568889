"""A chat product as its users meet it: a replica, a worker and the clients. Only public APIs are used."""

import asyncio
import contextlib
import io
import json
import re
import secrets
import sys
import time

import aiohttp
import psutil

from benchmarks.agents import MAX_TURNS, POOL, question, tokens_for
from benchmarks.stalls import stalls
from benchmarks.systems import Relay, cpu_seconds
from tests.harness.processes import RELAY, Stack, accepts, flags, free_port
from tests.harness.tools import ROOT

_PATIENCE = aiohttp.ClientTimeout(sock_read=600)
_TURN_END = re.compile(rb'"type":"turn_end","turn":(\d+)')
_SSE = {"Accept": "text/event-stream"}


def http_client():
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=_PATIENCE)


def events_in(body):
    return [json.loads(line[6:]) for line in body.split(b"\n") if line.startswith(b"data: {")]


class Site(contextlib.AsyncExitStack):
    """`agent` is "worker" for a `Worker`, "endpoint" for `relay worker --ag-ui`, or None for no worker."""

    def __init__(self, agent="worker"):
        super().__init__()
        self._agent, self._worker = agent, None

    async def __aenter__(self):
        await super().__aenter__()
        try:
            self.stack = self.enter_context(Stack())
            self._processes = self.enter_context(Stack())
            self.redis, self._worker_port = self.stack.redis(), free_port()
            self._http = await self.enter_async_context(http_client())
            self._worker_command = self._start_agent()
            await self.restart()
        except BaseException:
            await self.aclose()
            raise
        return self

    def _start_agent(self):
        agents = [sys.executable, "-m", "benchmarks.agents"]
        if self._agent != "endpoint":
            return self._agent and [*agents, "worker", self.redis.url, self._worker_port]
        port = free_port()
        self.stack.process([*agents, "endpoint", port], cwd=ROOT).wait_for(lambda: accepts(port))
        options = {"ag_ui": f"http://127.0.0.1:{port}/", "metrics_port": self._worker_port}
        return [*RELAY, "worker", *flags(agent=POOL, redis=self.redis.url, max_turns=MAX_TURNS, **options)]

    async def restart(self, *, worker=True, replica=Relay):
        """New processes, which have loaded their code on a short chat and have seen no other."""
        if self._worker:
            self._worker.stop()
        self._processes.close()
        self._worker = None
        if worker and self._agent:
            self._worker = self._processes.process(self._worker_command, cwd=ROOT)
        self.relay = self._processes.enter_context(replica(self.redis))
        # A token with no subject has no quota of prompts or streams.
        self.headers = self.relay.authorization("read prompt publish", "*", subject=None)
        if self._worker:
            self._worker.wait_for(lambda: accepts(self._worker_port))
            chat = await self.new_chat()
            await AiSdkChat(self, chat).send(question(tokens=3, history=True))
            await AgUiChat(self, chat).send(question(tokens=3, history=True))
            await self.call("GET", f"/v1/sessions/{chat}/turns")

    def request(self, method, path, headers=None, **options):
        url = self.relay.replica.url + path
        return self._http.request(method, url, headers=self.headers | (headers or {}), **options)

    async def call(self, method, path, headers=None, **options):
        async with self.request(method, path, headers, **options) as response:
            body = await response.read()
        assert response.ok, (path, response.status, body[:500])
        return body

    async def new_chat(self):
        return json.loads(await self.call("POST", "/v1/sessions", json={"agent": POOL}))["sessionId"]

    async def turn(self, chat, prompt, **more):
        """One whole turn on the native API. Returns its id."""
        body = await self.call("POST", f"/v1/sessions/{chat}/prompt", _SSE, json={"prompt": prompt, **more})
        assert b'"stopReason":"end_turn"' in body[-2000:], body[-2000:]
        return int(_TURN_END.search(body)[1])

    async def long_chat(self, turns, **orders):
        """Returns the chat and the bytes of its text. To save time, a `Worker` reads history only once."""
        chat, size = await self.new_chat(), 0
        for left in reversed(range(turns)):
            await self.turn(chat, prompt := question(**orders, history=not left))
            size += len(prompt) + sum(map(len, tokens_for(prompt)))
        return chat, size

    async def settle(self):
        """Wait until the replica, the worker and Redis have done what follows from the last request."""
        pids = [each.pid for each in (self.relay.replica, self._worker, self.redis) if each]
        processes = list(map(psutil.Process, pids))
        for _ in range(200):
            before = sum(map(cpu_seconds, processes))
            await asyncio.sleep(0.3)
            if sum(map(cpu_seconds, processes)) - before < 0.03:
                return
        raise TimeoutError("the processes are still busy after a minute")

    @contextlib.asynccontextmanager
    async def costs(self):
        """Gives a dict. After the block, it has what Redis did for the block and for what followed."""
        await self.settle()
        costs, sent, cpu = {}, self._sent_by_redis(), self.relay.cpu()[1]
        yield costs
        await self.settle()
        costs["Redis CPU ms"] = (self.relay.cpu()[1] - cpu) * 1000
        costs["kB from Redis"] = (self._sent_by_redis() - sent) / 1000

    def stalls(self):
        return stalls(replica=self.relay.port, **({"worker": self._worker_port} if self._worker else {}))

    def _sent_by_redis(self):
        return self.redis.client.info("stats")["total_net_output_bytes"]


class _Chat:
    """What a page holds and posts. `answer` is the text of the last response."""

    def __init__(self, site, chat):
        self.site, self.chat, self.messages = site, chat, []
        self.answer, self.first_token_ms = "", None

    async def _post(self, path, body):
        data, parts, self.first_token_ms = json.dumps(body).encode(), [], None
        started = time.perf_counter()
        async with self.site.request("POST", path, data=_as_body(data)) as response:
            assert response.ok, (response.status, await response.read())
            async for part in response.content.iter_any():
                parts.append(part)
                if self.first_token_ms is None and b'"delta":"[' in b"".join(parts[-2:]):
                    self.first_token_ms = (time.perf_counter() - started) * 1000
        events = events_in(b"".join(parts))
        assert not any(each["type"] in ("error", "RUN_ERROR") for each in events), events[-3:]
        texts = (each for each in events if each["type"] in ("text-delta", "TEXT_MESSAGE_CONTENT"))
        self.answer = "".join(each["delta"] for each in texts)
        return events


def _as_body(data):
    """aiohttp warns about a large body that is not a stream."""
    return io.BytesIO(data) if len(data) > 2**20 else data


class AiSdkChat(_Chat):
    """`useChat`. It posts its whole history, as the default transport does."""

    path = f"/v1/ai-sdk/{POOL}"

    def body(self):
        return {"id": self.chat, "messages": self.messages}

    def add(self, prompt, pdf=None):
        file = {"type": "file", "mediaType": "application/pdf", "url": f"data:application/pdf;base64,{pdf}"}
        parts = [{"type": "text", "text": prompt}, *([file] if pdf else [])]
        self.messages.append({"id": secrets.token_hex(8), "role": "user", "parts": parts})

    async def send(self, prompt, pdf=None):
        """Returns the approvals that the agent asks for."""
        self.add(prompt, pdf)
        events = await self._post(self.path, self.body())
        name = next(each["messageId"] for each in events if each["type"] == "start")
        parts = [{"type": "text", "text": self.answer}]
        self.messages.append({"id": name, "role": "assistant", "parts": parts})
        return self._asked(events)

    async def approve(self, asked):
        parts = [
            {"type": "dynamic-tool", "toolCallId": each["toolCallId"], "state": "approval-responded"}
            | {"approval": {"id": each["approvalId"], "approved": True}}
            for each in asked
        ]
        self.messages[-1]["parts"] += parts
        events = await self._post(self.path, self.body())
        for part in parts:
            part["state"] = "output-available"
        return self._asked(events)

    @staticmethod
    def _asked(events):
        return [each for each in events if each["type"] == "tool-approval-request"]


class AgUiChat(_Chat):
    """An AG-UI client. It posts its whole history, and the last snapshot of the state that it has."""

    path = f"/v1/ag-ui/{POOL}"

    def __init__(self, site, chat):
        super().__init__(site, chat)
        self.state = {}

    def body(self):
        ids = {"threadId": self.chat, "runId": secrets.token_hex(8)}
        return ids | {"messages": self.messages, "state": self.state}

    def add(self, prompt, pdf=None):
        file = {"type": "document", "source": {"type": "data", "value": pdf, "mimeType": "application/pdf"}}
        content = [{"type": "text", "text": prompt}, file] if pdf else prompt
        self.messages.append({"id": secrets.token_hex(8), "role": "user", "content": content})

    async def open(self):
        self.messages, self.state = [], {}
        await self._run()

    async def send(self, prompt, pdf=None):
        """Returns the interrupts that the run ends with."""
        self.add(prompt, pdf)
        return await self._run()

    async def approve(self, asked):
        answer = {"status": "resolved", "payload": {"approved": True}}
        return await self._run(resume=[{"interruptId": each["id"], **answer} for each in asked])

    async def _run(self, **more):
        events = await self._post(self.path, self.body() | more)
        for event in events:
            if event["type"] == "TEXT_MESSAGE_START":
                self.messages.append({"id": event["messageId"], "role": "assistant", "content": self.answer})
            elif event["type"] == "MESSAGES_SNAPSHOT":
                self.messages = event["messages"]
            elif event["type"] == "STATE_SNAPSHOT":
                self.state = event["snapshot"]
        assert events[-1]["type"] == "RUN_FINISHED", events[-1]
        return events[-1].get("outcome", {}).get("interrupts", [])


class NativeChat:
    """A client of the native API. It keeps one stream, and answers each approval in a request of its own."""

    def __init__(self, site, chat):
        self._site, self._path, self._rest, self.answer = site, f"/v1/sessions/{chat}", b"", ""

    async def send(self, prompt):
        """Returns the first permission requests that come."""
        await self._site.call("POST", f"{self._path}/prompt", json={"prompt": prompt})
        self._stream = await self._site.request("GET", f"{self._path}/events", _SSE)
        return await self._read_on()

    async def approve(self, asked):
        for each in asked:
            result = {"outcome": {"outcome": "selected", "optionId": "allow"}}
            await self._site.call("POST", f"{self._path}/reply", json={"id": each["id"], "result": result})
        return await self._read_on()

    async def _read_on(self):
        async for part in self._stream.content.iter_any():
            whole, _, self._rest = (self._rest + part).rpartition(b"\n\n")
            events = events_in(whole)
            updates = [each["params"]["update"] for each in events if "update" in each.get("params", {})]
            self.answer += "".join(each["content"]["text"] for each in updates if "content" in each)
            if asked := [each for each in events if each.get("method") == "session/request_permission"]:
                return asked
            if _TURN_END.search(whole):
                self._stream.close()
                return []
        raise AssertionError("the stream ended before the turn")
