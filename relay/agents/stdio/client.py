"""The worker's side of ACP with one session's stdio agent. The worker is the ACP client.

The log gets the frames that a tap would record. They carry the relay's session id and not the agent's,
because the agent's id changes when the session moves.
"""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from relay.agents import wire
from relay.agents.stdio import messages
from relay.agents.stdio.agent_log import AgentLog, RunningPrompt
from relay.agents.stdio.agent_options import AgentOptions
from relay.agents.stdio.agent_requests import AgentRequests
from relay.agents.stdio.process import AgentProcess, OverlongLine
from relay.agents.stdio.replay import Replay
from relay.agents.workers.files import has_files
from relay.agents.workers.runner import TurnRunner
from relay.protocol import elicitations, frames, jsontext, options, turns
from relay.protocol.conversation.history import text_of
from relay.protocol.conversation.items import Object, blocks_in, objects_in
from relay.protocol.errors import RelayError, TurnError
from relay.protocol.jsontext import member
from relay.protocol.turns import MarkedFrame

logger = logging.getLogger("relay.worker")

_RELEASE = version("acp-relay")
_AUTH_REQUIRED = -32000
_AUTH_SECONDS = 30.0
_OPTION_UPDATES = ("config_option_update", "current_mode_update", "available_commands_update")


class AgentFailure(Exception):
    """The agent has exited, or has refused to start a session."""


class CallRefused(AgentFailure):
    """The agent has answered a call with an error."""


class PromptRejected(TurnError):
    """The prompt cannot run. It has not reached the agent, so the process can still be used."""


class HostedAgent:
    def __init__(
        self, process: AgentProcess, log: AgentLog, requests: AgentRequests, auth_method: str
    ) -> None:
        self.id = ""
        """The agent's own id for the session."""
        self.log, self.requests, self.reported = log, requests, AgentOptions()
        self._process, self._session = process, log.session
        self._v2 = self._loads = False
        self.on_options_changed: Callable[[], None] = lambda: None
        self._recorded_options: list[Object] = []
        self._numbers = itertools.count()
        self._calls: dict[str, asyncio.Future[dict[str, Any]]] = {}
        self._auth_method, self._auth_methods = auth_method, list[str]()
        self._is_signed_in = False
        self._initialized: object = None
        self._replay: Replay | None = None
        self.reading = asyncio.create_task(self._read())
        """Done once the agent's output has ended."""

    async def initialize(self, acp_version: int) -> None:
        result = await self._call("initialize", messages.initialize_params(acp_version, _RELEASE))
        self._initialized, self._v2 = result, messages.speaks_v2(result)
        self._loads = self._v2 or member(result, "agentCapabilities", "loadSession") is True
        offered = objects_in(member(result, "authMethods"))
        self._auth_methods = [str(each.get("methodId", each.get("id"))) for each in offered]

    @property
    def prompt_capabilities(self) -> dict[str, bool]:
        return messages.prompt_capabilities(self._initialized)

    def check_supported(self, prompt: Sequence[object], servers: list[dict[str, Any]]) -> None:
        """Raises PromptRejected if the agent cannot take the prompt's blocks or the MCP servers."""
        if unsupported := messages.unsupported(self._initialized, prompt, servers):
            raise PromptRejected(f"This agent takes no {unsupported}.", "unsupported")

    async def new(self, folder: Path, servers: list[dict[str, Any]]) -> None:
        self.id = ""
        session = member(await self._call("session/new", self._session_params(folder, servers)), "sessionId")
        if not isinstance(session, str):
            raise AgentFailure("its answer to session/new has no sessionId")
        self.id = session

    async def load(
        self, agent_session: str, folder: Path, servers: list[dict[str, Any]], prompts: Sequence[object]
    ) -> bool:
        """Load the agent's earlier session. Returns whether that worked and the session holds `prompts`."""
        if not self._loads:
            return False
        method, more = (
            ("session/resume", {"replayFrom": {"type": "start"}}) if self._v2 else ("session/load", {})
        )
        self.id, self._replay = agent_session, Replay(prompts)
        try:
            await self._call(
                method, {"sessionId": agent_session, **self._session_params(folder, servers), **more}
            )
            return await self._replay.has_prompts()
        except AgentFailure as error:
            logger.info("Cannot load a session: %s", error, extra={"facts": {"session": self._session}})
            return False
        finally:
            self._replay = None

    async def prompt(
        self, runner: TurnRunner, preface: list[dict[str, str]], on_error: Callable[[], Awaitable[None]]
    ) -> None:
        """Send the prompt, and return when the agent has ended the turn.

        If the agent answers with an error, `on_error` is awaited before that error is put in the log.
        """
        key, loop = runner.turn.outbox.ack.prompt_id, asyncio.get_running_loop()
        drops_echo = bool(preface) or has_files(runner.session, runner.params["prompt"])
        running_prompt = self.log.running_prompt = RunningPrompt(
            runner.turn, key, drops_echo, loop.create_future()
        )
        params = {**runner.params, "sessionId": self.id, "prompt": [*preface, *runner.prompt]}
        request = {"id": jsontext.loads(key), "method": "session/prompt", "params": params}
        self._process.write(request)
        running_prompt.start_task(self._pass_on_cancel(runner, running_prompt))
        try:
            error = await self._wait_for(running_prompt.done)
            if (
                error
                and await self._signs_in_for(jsontext.loads(error))
                and not runner.turn.cancelled.is_set()
            ):
                running_prompt.done, running_prompt.accepted = loop.create_future(), False
                self._process.write(request)
                error = await self._wait_for(running_prompt.done)
            if error:
                if not runner.turn.cancelled.is_set():  # Some agents end a cancelled turn with an error.
                    await on_error()
                await self.log.add(error)
        finally:
            self.log.running_prompt = None
            for task in running_prompt.tasks:
                task.cancel()

    async def set_option(self, name: str, value: options.Value) -> None:
        method, params = self.reported.request_to_set(name, value, self._v2)
        if member(await self._call(method, {"sessionId": self.id, **params}), "configOptions") is None:
            self.reported.set_value(name, value)

    async def record_options(self, *, again: bool = False) -> None:
        """Put the agent's options in the log if they have changed, or with `again` even if they have not."""
        if (now := self.reported.options) != self._recorded_options or (now and again):
            self._recorded_options = now
            await self.log.update({"sessionUpdate": "config_option_update", "configOptions": now})

    async def delete(self) -> None:
        if messages.can_delete(self._initialized):
            await self._call("session/delete", {"sessionId": self.id})

    def _session_params(self, folder: Path, servers: list[dict[str, Any]]) -> dict[str, Any]:
        return {"cwd": str(folder), "mcpServers": messages.mcp_servers(servers, self._v2)}

    async def _call(self, method: str, params: dict[str, Any]) -> Any:
        response = await self._request(method, params)
        if await self._signs_in_for(response):
            response = await self._request(method, params)
        if response.get("error") is not None:
            raise CallRefused(f"it refused {method}: {jsontext.dumps(response['error']).decode()[:1000]}")
        return response.get("result")

    async def _request(self, method: str, params: dict[str, Any]) -> Any:
        number = next(self._numbers)
        future = self._calls[str(number)] = asyncio.get_running_loop().create_future()
        self._process.write({"id": number, "method": method, "params": params})
        return await self._wait_for(future)

    async def _signs_in_for(self, response: object) -> bool:
        """Sign in if the response asks for that, and return whether the call should be repeated.

        A process signs in only once, because agents use the same error code for other errors too.
        """
        methods = self._auth_methods
        if member(response, "error", "code") != _AUTH_REQUIRED or self._is_signed_in or not methods:
            return False
        chosen = self._auth_method or (methods[0] if len(methods) == 1 else "")
        if chosen not in methods:
            if self.log.running_prompt:
                return False  # The agent's own error is more useful than ours would be.
            advice = f"Start its worker with --auth-method and one of: {', '.join(methods)}"
            raise TurnError(f"The agent wants to sign in. {advice}.", "agent_error")
        self._is_signed_in = True
        try:
            async with asyncio.timeout(_AUTH_SECONDS):  # The agent may be waiting for a browser.
                await self._call("auth/login" if self._v2 else "authenticate", {"methodId": chosen})
        except (AgentFailure, TimeoutError) as error:
            logger.error("The agent cannot sign in: %s", str(error) or f"it took over {_AUTH_SECONDS:g} s")
            raise TurnError(f"The agent could not sign in with {chosen}.", "agent_error") from None
        return True

    async def _wait_for(self, future: asyncio.Future[Any]) -> Any:
        """Wait for the future. Raises AgentFailure if the agent's output ends first."""
        await asyncio.wait([future, self.reading], return_when=asyncio.FIRST_COMPLETED)
        if not future.done():
            self.reading.result()
            await self._process.stop()
            raise AgentFailure(f"it exited with code {self._process.exit_code}")
        return future.result()

    async def _read(self) -> None:
        async for line in self._process.lines():
            if isinstance(line, OverlongLine):
                await self._on_overlong(line)
                continue
            try:
                found = wire.frames_in(line)
            except RelayError:
                self._process.log(line)
                continue
            for frame in found:
                await self._on_frame(frame)

    async def _on_frame(self, frame: MarkedFrame) -> None:
        message = frames.split(frame.data)
        method = jsontext.string(message.method)
        session = jsontext.string(jsontext.members(message.params).get("sessionId"))
        ours = self._session if session in (self.id, None) or not self.id else None
        if method is None:
            await self._on_response(frame)
        elif message.id:
            await self.requests.on_request(frame, method, ours)
        elif method == "session/update":
            self.requests.approver.on_update(frame.data)
            has_changed = ours is not None and frame.mark == turns.OTHER and self._track_options(frame)
            await self._on_update(frame, ours)
            if has_changed and self._recorded_options:
                await self.record_options()
                self.on_options_changed()
        elif method == elicitations.COMPLETION:
            await self.log.add(frame.data)
        elif method == wire.WITHDRAWAL:
            await self.requests.on_withdrawal(wire.withdrawn_key(frame))

    async def _on_overlong(self, ends: bytes) -> None:
        await self.log.note_omission()
        # If a request or a response is dropped, one side would wait for the other for ever.
        if b'"id"' in ends and b'"session/update"' not in ends:
            self._fail("a request or response is over --max-frame-bytes")

    def _fail(self, cause: str) -> None:
        """Fail the running prompt and every call that waits for the agent's response."""
        waiting: list[asyncio.Future[Any]] = [self.log.running_prompt.done] if self.log.running_prompt else []
        for future in [*waiting, *self._calls.values()]:
            if not future.done():
                future.set_exception(AgentFailure(cause))
        self._calls.clear()

    async def _on_response(self, frame: MarkedFrame) -> None:
        key, running_prompt = frames.request_key(frame.data), self.log.running_prompt
        if future := self._calls.pop(key, None):
            self.reported.update_from((response := jsontext.loads(frame.data)).get("result"))
            future.set_result(response)
        elif running_prompt and key == running_prompt.key:
            running_prompt.accepted = True
            if frame.mark == turns.END and frames.is_error(frames.split(frame.data)):
                if not running_prompt.done.done():
                    running_prompt.done.set_result(frame.data)
            elif frame.mark == turns.END:
                await self._end(running_prompt, frame.data)
            elif self._v2:
                await self.log.add(frame.data)
            else:
                await self._end(running_prompt, None)
        elif frames.is_stray_error(frame) and not (running_prompt and running_prompt.cancel_sent.is_set()):
            # After a cancel, such an error is ignored: some agents send one and still end the turn.
            self._fail(f"it sent an error with no id: {frame.data[:1000].decode(errors='replace')}")

    def _track_options(self, frame: MarkedFrame) -> bool:
        """Track the options or commands in an update. Returns whether the update had any."""
        update = member(jsontext.loads(frame.data), "params", "update")
        if (kind := member(update, "sessionUpdate")) not in _OPTION_UPDATES:
            return False
        self.reported.update_from(update)
        if kind == "config_option_update" and not self._replay:
            self._recorded_options = options.listed(member(update, "configOptions"))
        return True

    async def _on_update(self, frame: MarkedFrame, ours: str | None) -> None:
        running_prompt = self.log.running_prompt
        # Replayed updates are already in the log. But after the response to the load, an update that is no
        # content, such as the list of commands, is new.
        if self._replay and not (self._replay.is_late and frame.mark == turns.OTHER):
            self._replay.add(_user_text(frame))
        elif not ours:
            await self.log.add(messages.with_flag(frame.data, "child"))
        elif frame.mark in (turns.RUNNING, turns.END):
            # Only a prompt starts a turn here. An `idle` from before the prompt was accepted is stale.
            if running_prompt and frame.mark == turns.RUNNING:
                running_prompt.accepted = True
                await self.log.add(messages.readdress(frame.data, ours))
            elif running_prompt and running_prompt.accepted:
                await self._end(running_prompt, messages.readdress(frame.data, ours))
        elif not (running_prompt and running_prompt.drops_echo and _user_text(frame) is not None):
            await self.log.add(messages.readdress(frame.data, ours))

    async def _pass_on_cancel(self, runner: TurnRunner, running_prompt: RunningPrompt) -> None:
        turn, params = running_prompt.turn, None
        await turn.cancelled.wait()
        with contextlib.suppress(RelayError):
            params = await runner.work.cancel_of(turn.session, turn.id)
        self._process.write({"method": "session/cancel", "params": {**(params or {}), "sessionId": self.id}})
        running_prompt.cancel_sent.set()

    async def _end(self, running_prompt: RunningPrompt, ending: bytes | None) -> None:
        """Finish the running prompt. If the agent sent no `ending`, the turn's writer adds the usual one."""
        if ending:
            await self.log.add(ending)
        self.log.running_prompt = None
        if not running_prompt.done.done():
            running_prompt.done.set_result(None)


def _user_text(frame: MarkedFrame) -> str | None:
    if b"user_message" not in frame.data:
        return None
    update = member(jsontext.loads(frame.data), "params", "update")
    is_users = member(update, "sessionUpdate") in ("user_message", "user_message_chunk")
    return text_of(blocks_in(member(update, "content"))) if is_users else None
