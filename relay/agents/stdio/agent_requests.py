"""A stdio agent's permission requests and input requests, in a turn or between turns."""

import asyncio
import contextlib
import secrets
from typing import Any, NamedTuple

from relay.agents import wire
from relay.agents.publishing.turn_writer import TurnTimeout
from relay.agents.stdio import messages
from relay.agents.stdio.agent_log import AgentLog, RunningPrompt
from relay.agents.stdio.auto_approval import AutoApprover
from relay.agents.stdio.process import AgentProcess
from relay.protocol import frames, jsontext
from relay.protocol.errors import RelayError, is_retryable, public_message
from relay.protocol.permissions import selected
from relay.protocol.sub_agents import child_of
from relay.protocol.turns import MarkedFrame
from relay.protocol.work import Work
from relay.services.audit import AuditRecord, facts_of_answer

_NO_SUCH_METHOD, _INVALID_REQUEST, _WITHDRAWN = -32601, -32600, -32800
_POLL_SECONDS = 0.25


class _OpenRequest(NamedTuple):
    request: bytes
    """The request as it is stored in the log, with the id that the worker gave it."""
    waiting: asyncio.Task[None]
    in_turn: bool


class AgentRequests:
    """Puts one process's requests in the log, and passes each answer back to the process."""

    def __init__(self, process: AgentProcess, log: AgentLog, work: Work, approver: AutoApprover) -> None:
        self.approver = approver
        self._process, self._log, self._work = process, log, work
        self._open: dict[str, _OpenRequest] = {}
        """The requests that wait for an answer, by the agent's own JSON id."""

    def __len__(self) -> int:
        return len(self._open)

    async def on_request(self, frame: MarkedFrame, method: str, ours: str | None) -> None:
        key, running_prompt = _canonical_id(frame.key or "null"), self._log.running_prompt
        if method not in wire.CANCELLED_RESULTS:
            return self._refuse(key, _NO_SUCH_METHOD, f"this client does not offer {method}")
        if not running_prompt and (self._log.muted or self._log.sender.closed):
            return self._respond(key, result=wire.CANCELLED_RESULTS[method])
        # Each process numbers its requests from 0. With those ids in the log, a late click could answer the
        # wrong request.
        name = f"ask-{secrets.token_hex(6)}"
        request = messages.readdress(frame.data, ours, name)
        request = request if ours else messages.with_flag(request, "child")
        option = self.approver.option_for(jsontext.loads(frame.data).get("params"))
        try:
            if option and not (running_prompt and running_prompt.turn.cancelled.is_set()):
                await self._approve(key, request, name, option)
            elif running_prompt:
                self._open[key] = _OpenRequest(
                    request, running_prompt.start_task(self._ask(running_prompt, key, request)), True
                )
                await asyncio.sleep(0)  # The request must be queued before the agent's next frame.
            else:
                waiting = self._wait_between_turns(key, request, await self._log.store(request))
                self._open[key] = _OpenRequest(request, asyncio.create_task(waiting), False)
        except RelayError as error:
            self._refuse(key, _INVALID_REQUEST, public_message(error))

    async def on_withdrawal(self, key: str) -> None:
        if pending := self._open.pop(key, None):
            pending.waiting.cancel()
            self._refuse(key, _WITHDRAWN, "Request cancelled")
            await asyncio.wait([pending.waiting])  # The task must end before the agent reuses the id.
            await self._log.add(wire.cancelled_reply(pending.request).data)

    def give_up(self) -> None:
        """Cancel the requests that were made between turns, because the process is about to stop.

        A turn's ending closes that turn's requests, but nothing else would close these.
        """
        for key, pending in list(self._open.items()):
            if not pending.in_turn:
                pending.waiting.cancel()
                self._close(key, pending.request)

    async def _approve(self, key: str, request: bytes, name: str, option: str) -> None:
        """Store the request and its approval first, so that a tool runs only once the log shows why."""
        result = selected(option)
        answer = {"jsonrpc": "2.0", "id": name, "result": result | {"_meta": {"relay": {"approved": True}}}}
        frame, settings = jsontext.dumps(answer), self._log.sender.settings
        flags = ["approved"] if child_of(jsontext.loads(request)) is None else ["approved", "child"]
        await self._log.store(messages.with_flag(request, *flags), frame)
        facts = facts_of_answer(request, frame, titles=settings.audit_titles)
        AuditRecord(settings).write("reply", None, self._log.session, {"by": "--approve", **facts})
        self._respond(key, result=result)

    async def _ask(self, running_prompt: RunningPrompt, key: str, request: bytes) -> None:
        answer: dict[str, Any] = {"result": wire.CANCELLED_RESULTS[jsontext.loads(request)["method"]]}
        try:
            if reply := await running_prompt.turn.ask(request):
                answer = {"result": reply.get("result")}
            else:
                await running_prompt.cancel_sent.wait()
        except RelayError as error:
            answer = {"error": {"code": _INVALID_REQUEST, "message": public_message(error)}}
        except TurnTimeout as error:
            if not running_prompt.done.done():
                running_prompt.done.set_exception(error)
        finally:
            if self._open.pop(key, None):
                self._respond(key, **answer)

    async def _wait_between_turns(self, key: str, request: bytes, after: int) -> None:
        try:
            async with asyncio.timeout(self._log.sender.settings.permission_timeout):
                reply = await self._reply_to(frames.request_key(request), after)
        except TimeoutError:
            return self._close(key, request)
        self._open.pop(key, None)
        self._respond(key, result=jsontext.loads(reply or wire.cancelled_reply(request).data).get("result"))

    async def _reply_to(self, key: str, after: int) -> bytes | None:
        """Poll the log for the reply, since only the holder of a turn is notified of replies.

        Returns None if the request can no longer get a reply.
        """
        while True:
            try:
                found = await self._work.answer_after(self._log.session, key, after)
            except RelayError as error:
                if not is_retryable(error):
                    return None
            else:
                if found is None or isinstance(found, bytes):
                    return found
                after = found
            await asyncio.sleep(_POLL_SECONDS)

    def _close(self, key: str, request: bytes) -> None:
        self._open.pop(key, None)
        answer = wire.cancelled_reply(request)
        self._respond(key, result=jsontext.loads(answer.data)["result"])
        with contextlib.suppress(RuntimeError):  # The sender may be closed already.
            self._log.sender.outbox(self._log.session).add(answer)

    def _refuse(self, key: str, code: int, message: str) -> None:
        self._respond(key, error={"code": code, "message": message})

    def _respond(self, key: str, **answer: object) -> None:
        self._process.write({"id": jsontext.loads(key), **answer})


def _canonical_id(key: str) -> str:
    """The JSON id encoded again, so that equal ids have equal text."""
    return jsontext.dumps(jsontext.loads(key)).decode()
