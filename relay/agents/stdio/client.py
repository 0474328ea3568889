"""One session's stdio agent, to which the worker is the ACP client.

The log gets what a tap would record. Its frames have the relay's session id and not the agent's, which
changes when the session moves.
"""

import asyncio
import codecs
import contextlib
import itertools
import logging
import secrets
from collections.abc import Coroutine
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from relay.agents.publishing.sender import Sender
from relay.agents.publishing.turn_writer import Overdue, TurnWriter
from relay.agents.stdio import messages
from relay.agents.stdio.process import AgentProcess, Overlong
from relay.agents.workers.job import Job
from relay.protocol import frames, jsontext, turns
from relay.protocol.conversation.history import text_of
from relay.protocol.conversation.items import blocks_in
from relay.protocol.errors import RelayError, is_about_frame
from relay.protocol.jsontext import member
from relay.protocol.turns import MarkedFrame

logger = logging.getLogger("relay.worker")

_RELEASE = version("acp-relay")
_NO_SUCH_METHOD, _INVALID_REQUEST = -32601, -32600


class AgentFailure(Exception):
    """The agent has exited, or has refused to start a session."""


class _Prompting(msgspec.Struct):
    turn: TurnWriter
    key: str
    """The JSON id of the prompt."""
    prefaced: bool
    done: asyncio.Future[None]
    tasks: list[asyncio.Task[None]] = []
    accepted: bool = False
    told_of_cancel: asyncio.Event = msgspec.field(default_factory=asyncio.Event)


class HostedAgent:
    def __init__(self, process: AgentProcess, sender: Sender, session: str) -> None:
        self.id = ""
        """The agent's own id for the session."""
        self._process, self._sender, self._session = process, sender, session
        self._v2 = self._loads = self._muted = False
        self._numbers = itertools.count()
        self._calls: dict[str, asyncio.Future[dict[str, Any]]] = {}
        self._replayed: list[str] | None = None
        self._prompting: _Prompting | None = None
        self.reading = asyncio.create_task(self._read())
        """Done once the agent's output has ended."""

    async def initialize(self, acp_version: int) -> None:
        result = await self._call("initialize", messages.greeting(acp_version, _RELEASE))
        self._v2 = messages.speaks_v2(result)
        self._loads = self._v2 or member(result, "agentCapabilities", "loadSession") is True

    async def new(self, folder: Path, servers: list[dict[str, Any]]) -> None:
        self.id = ""
        session = member(await self._call("session/new", self._place(folder, servers)), "sessionId")
        if not isinstance(session, str):
            raise AgentFailure("its answer to session/new has no sessionId")
        self.id = session

    async def load(self, agent_session: str, folder: Path, servers: list[dict[str, Any]]) -> str:
        """Returns what the agent's replay has the user say; nothing if it cannot load the session."""
        if not self._loads:
            return ""
        method, more = (
            ("session/resume", {"replayFrom": {"type": "start"}}) if self._v2 else ("session/load", {})
        )
        self.id, self._replayed = agent_session, []
        try:
            await self._call(method, {"sessionId": agent_session, **self._place(folder, servers), **more})
            return "".join(self._replayed)
        except AgentFailure as error:
            logger.info("Cannot load a session: %s", error, extra={"facts": {"session": self._session}})
            return ""
        finally:
            self._replayed = None

    async def prompt(self, job: Job, preface: list[dict[str, str]]) -> None:
        """Returns when the agent has ended the turn."""
        key, loop = job.turn.outbox.ack.prompt_id, asyncio.get_running_loop()
        prompting = self._prompting = _Prompting(job.turn, key, bool(preface), loop.create_future())
        params = {**job.params, "sessionId": self.id, "prompt": [*preface, *job.prompt]}
        self._process.write({"id": jsontext.loads(key), "method": "session/prompt", "params": params})
        self._beside(prompting, self._pass_on_cancel(job, prompting))
        try:
            await self._answer(prompting.done)
        finally:
            self._prompting = None
            for task in prompting.tasks:
                task.cancel()

    def mute(self) -> None:
        """Its last words belong to no turn, and must not land in the next one."""
        self._muted = True

    def _place(self, folder: Path, servers: list[dict[str, Any]]) -> dict[str, Any]:
        return {"cwd": str(folder), "mcpServers": messages.mcp_servers(servers, self._v2)}

    async def _call(self, method: str, params: dict[str, Any]) -> Any:
        number = next(self._numbers)
        future = self._calls[str(number)] = asyncio.get_running_loop().create_future()
        self._process.write({"id": number, "method": method, "params": params})
        response = await self._answer(future)
        if response.get("error") is not None:
            raise AgentFailure(f"it refused {method}: {jsontext.dumps(response['error']).decode()[:1000]}")
        return response.get("result")

    async def _answer(self, future: asyncio.Future[Any]) -> Any:
        await asyncio.wait([future, self.reading], return_when=asyncio.FIRST_COMPLETED)
        if not future.done():
            self.reading.result()
            await self._process.stop()
            raise AgentFailure(f"it exited with code {self._process.exit_code}")
        return future.result()

    async def _read(self) -> None:
        async for line in self._process.lines():
            if isinstance(line, Overlong):
                await self._on_overlong(line)
                continue
            try:
                frame = frames.parse(line.removeprefix(codecs.BOM_UTF8), frames.NO_LIMITS)
            except RelayError:
                self._process.log(line)  # agents log to stdout too
                continue
            message = frames.split(jsontext.mask(frame.data))
            method = jsontext.string(message.method)
            session = jsontext.string(jsontext.members(message.params).get("sessionId"))
            ours = self._session if session == self.id or not self.id else None
            if method is None:
                await self._on_response(frame)
            elif message.id:
                await self._on_request(frame, method, ours)
            elif method == "session/update":
                await self._on_update(frame, ours)

    async def _on_overlong(self, ends: bytes) -> None:
        await self._note_omission()
        if b'"id"' in ends and b'"session/update"' not in ends:  # one side would wait for the other
            self._fail("a request or response is over --max-frame-bytes")

    def _fail(self, cause: str) -> None:
        """Give up on every answer that the agent owes."""
        waiting: list[asyncio.Future[Any]] = [self._prompting.done] if self._prompting else []
        for future in [*waiting, *self._calls.values()]:
            if not future.done():
                future.set_exception(AgentFailure(cause))
        self._calls.clear()

    async def _on_response(self, frame: MarkedFrame) -> None:
        key, prompting = frames.request_key(frame.data), self._prompting
        if future := self._calls.pop(key, None):
            future.set_result(jsontext.loads(frame.data))
        elif prompting and key == prompting.key:
            prompting.accepted = True
            if frame.mark == turns.END:
                await self._end(prompting, frame.data)
            elif self._v2:
                await self._record(frame.data)
            else:
                await self._end(prompting, None)
        elif frames.is_stray_error(frame) and not (prompting and prompting.told_of_cancel.is_set()):
            # Some agents answer a cancel that way, and still end the turn.
            self._fail(f"it sent an error with no id: {frame.data[:1000].decode(errors='replace')}")

    async def _on_update(self, frame: MarkedFrame, ours: str | None) -> None:
        prompting = self._prompting
        if self._replayed is not None:
            if (said := _user_text(frame)) is not None:
                self._replayed.append(said)
        elif frame.mark in (turns.RUNNING, turns.END):
            # Only a prompt starts a turn here, and an `idle` from before its acceptance is old news.
            if prompting and ours and frame.mark == turns.RUNNING:
                prompting.accepted = True
                await self._record(messages.readdress(frame.data, ours))
            elif prompting and ours and prompting.accepted:
                await self._end(prompting, messages.readdress(frame.data, ours))
        elif not (prompting and prompting.prefaced and _user_text(frame) is not None):
            await self._record(messages.readdress(frame.data, ours))

    async def _on_request(self, frame: MarkedFrame, method: str, ours: str | None) -> None:
        request_id = jsontext.loads(frame.key or "null")
        if method not in messages.CANCELLED_RESULTS:
            error = {"code": _NO_SUCH_METHOD, "message": f"this client does not offer {method}"}
            self._process.write({"id": request_id, "error": error})
        elif prompting := self._prompting:
            # Each process counts from 0, so with its ids a late click could answer the wrong question.
            request = messages.readdress(frame.data, ours, f"ask-{secrets.token_hex(6)}")
            self._beside(prompting, self._ask(prompting, request, method, request_id))
            await asyncio.sleep(0)  # it takes its place in the log before the next frame
        else:
            self._process.write({"id": request_id, "result": messages.CANCELLED_RESULTS[method]})

    async def _ask(self, prompting: _Prompting, request: bytes, method: str, request_id: object) -> None:
        answer: dict[str, Any] = {"result": messages.CANCELLED_RESULTS[method]}
        try:
            if reply := await prompting.turn.ask(request):
                answer = {"result": reply.get("result")}
            else:
                await prompting.told_of_cancel.wait()
        except RelayError as error:
            answer = {"error": {"code": _INVALID_REQUEST, "message": error.detail}}
        except Overdue as error:
            if not prompting.done.done():
                prompting.done.set_exception(error)
        finally:
            self._process.write({"id": request_id, **answer})

    async def _pass_on_cancel(self, job: Job, prompting: _Prompting) -> None:
        turn, params = prompting.turn, None
        await turn.cancelled.wait()
        with contextlib.suppress(RelayError):
            params = await job.pager.cancel_of(turn.id)
        self._process.write({"method": "session/cancel", "params": {**(params or {}), "sessionId": self.id}})
        prompting.told_of_cancel.set()

    def _beside(self, prompting: _Prompting, work: Coroutine[Any, Any, None]) -> None:
        prompting.tasks.append(asyncio.create_task(work))

    async def _end(self, prompting: _Prompting, ending: bytes | None) -> None:
        """Without an ending of the agent's, the turn gets the usual one."""
        if ending:
            await self._record(ending)
        self._prompting = None
        if not prompting.done.done():
            prompting.done.set_result(None)

    async def _record(self, frame: bytes) -> None:
        try:
            if self._prompting:
                await self._prompting.turn.send(frame)
            else:
                await self._record_between_turns(frame)
        except RelayError as error:
            if is_about_frame(error):
                await self._note_omission()
            else:  # the worker learns of a lost turn by itself
                logger.debug("Left out a frame: %s", error, extra={"facts": {"session": self._session}})

    async def _record_between_turns(self, frame: bytes) -> None:
        if self._muted or self._sender.closed:
            return
        outbox = self._sender.outbox(self._session)
        try:
            await self._sender.send(self._session, frame)
            await outbox.flush()
        finally:  # a refusal of this frame must not fall on the next turn
            self._sender.forget_if_refused(outbox)

    async def _note_omission(self) -> None:
        title = "A message from the agent was too large or too deep to keep."
        logger.warning(
            "%s See --max-frame-bytes and --max-depth", title, extra={"facts": {"session": self._session}}
        )
        if self._prompting:
            with contextlib.suppress(RelayError):
                await self._prompting.turn.update(messages.notice(title, "frame_omitted"))


def _user_text(frame: MarkedFrame) -> str | None:
    if b"user_message" not in frame.data:
        return None
    update = member(jsontext.loads(frame.data), "params", "update")
    is_users = member(update, "sessionUpdate") in ("user_message", "user_message_chunk")
    return text_of(blocks_in(member(update, "content"))) if is_users else None
