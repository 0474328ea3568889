"""A server of the Chat Completions API on loopback, as strict about roles as the strictest chat template."""

import asyncio
import contextlib
import itertools
import json
import re
from types import SimpleNamespace
from typing import NamedTuple

from relay.agents.openai.endpoint import OpenAiEndpoint
from relay.settings import Settings
from tests.harness.canned import HEAD
from tests.harness.talking import new_pool
from tests.harness.waiting import PATIENCE, eventually

KEY = "sk-fake-0123456789abcdefXYZ"
DONE = b"data: [DONE]\n\n"


class Answer(NamedTuple):
    """A response that is no stream."""

    status: int
    body: object = ""
    headers: tuple[str, ...] = ()


def delta(finish=None, **members):
    return {"choices": [{"index": 0, "delta": members, "finish_reason": finish}]}


def saying(text, finish="stop"):
    return [delta(role="assistant", content=""), delta(content=text), delta(finish), DONE]


def call(name=None, arguments="", index=0, **more):
    return delta(tool_calls=[{"index": index, "function": {"name": name, "arguments": arguments}, **more}])


def error(status, message, *headers, **more):
    return Answer(status, {"error": {"message": message, **more}}, headers)


def check_roles(messages):
    roles = "".join(each["role"][0] for each in messages)
    assert re.fullmatch("s?u(a(t+a)*u)*(at+)*", roles), roles
    owed, seen = [], set()
    for message in messages:
        if message["role"] == "tool":
            assert message["tool_call_id"] == owed.pop(0)
            continue
        assert not owed
        assert message["content"] or message.get("tool_calls")
        for each in message.get("tool_calls", ()):
            assert re.fullmatch(r"[\w-]{1,40}", each["id"])
            assert each["id"] not in seen
            assert isinstance(json.loads(each["function"]["arguments"]), dict)
            seen.add(each["id"])
            owed.append(each["id"])
    assert not owed


class ModelServer:
    """Each completion takes the next of `script`, or else what `respond` gives for its body.

    That is an `Answer`, or a list of chunks and bytes, in which `...` waits until the client hangs up.
    """

    def __init__(self):
        self.script, self.requests, self.respond = [], [], lambda body: saying("Hello")
        self.routes = {"/v1/models": Answer(200, {"data": [{"id": "small"}, {"id": "large"}]})}
        self.hung_up = asyncio.Event()
        self._writers = set()

    @contextlib.asynccontextmanager
    async def listening(self, port=0):
        async with await asyncio.start_server(self._serve, "127.0.0.1", port) as server:
            self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
            try:
                yield self
            finally:
                for writer in self._writers:
                    writer.close()
        for request in self.requests:
            check_roles(request.body["messages"])

    @property
    def body(self):
        return self.requests[-1].body

    @property
    def heard(self):
        """The role and the content of each message of the last request."""
        return [(each["role"], each["content"]) for each in self.body["messages"]]

    async def _serve(self, reader, writer):
        self._writers.add(writer)
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().splitlines()[:-1]
            headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
            body = json.loads(await reader.readexactly(int(headers.get("content-length", 0))) or "null")
            path, _, query = first.split()[1].partition("?")
            if path == "/v1/chat/completions":
                at = asyncio.get_running_loop().time()
                self.requests.append(SimpleNamespace(headers=headers, body=body, query=query, at=at))
                answer = self.script.pop(0) if self.script else self.respond(body)
            else:
                answer = self.routes.get(path, Answer(404))
            await self._send(answer, reader, writer)

    async def _send(self, answer, reader, writer):
        if isinstance(answer, Answer):
            data = answer.body if isinstance(answer.body, str) else json.dumps(answer.body)
            lines = [f"HTTP/1.1 {answer.status} X", "Connection: close", *answer.headers, "", data]
            return writer.write("\r\n".join(lines).encode())
        writer.write(HEAD)
        for chunk in answer:
            if chunk is ...:  # The server goes silent.
                await reader.read()
                self.hung_up.set()
            else:
                writer.write(
                    chunk if isinstance(chunk, bytes) else b"data: %b\n\n" % json.dumps(chunk).encode()
                )


@contextlib.asynccontextmanager
async def serving(redis, url, pool=None, **settings):
    """`relay worker --openai` in the test's own event loop. Gives its pool."""
    usual = {"metrics_port": 0, "worker_drain_seconds": 0, "openai_api_key": KEY}
    endpoint = OpenAiEndpoint(
        pool := pool or new_pool(), Settings(redis=redis.url, openai=url, **usual | settings)
    )
    running = asyncio.create_task(endpoint.run(until_signal=False))
    try:
        await eventually(lambda: running.done() or not endpoint._dispatcher._why_unready())
        yield pool
    finally:
        endpoint.stop()
        await asyncio.wait_for(running, PATIENCE)


def numbered(length):
    return (f"Message {number}: {'word ' * (length // 5)}" for number in itertools.count())
