"""A running turn, from its writer's side."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from relay.agents.publishing.narration import Narration
from relay.agents.publishing.outbox import Outbox
from relay.agents.publishing.waiting import until
from relay.protocol import frames, jsontext
from relay.protocol.errors import RelayError
from relay.protocol.frames import failure
from relay.protocol.jsontext import member
from relay.protocol.turns import MarkedFrame

if TYPE_CHECKING:
    from relay.agents.publishing.publisher import Message, Model, Publisher

logger = logging.getLogger("relay.publisher")

ALLOW_OR_REJECT = (
    {"optionId": "allow", "name": "Allow", "kind": "allow_once"},
    {"optionId": "reject", "name": "Reject", "kind": "reject_once"},
)
_LAST_WORD_SECONDS = 5.0


class Turn:
    """What `Publisher.turn` gives. Its methods wait only if the buffer is full, unless they say otherwise.

    They raise RelayError once the turn can take no more frames.
    """

    def __init__(self, publisher: "Publisher", outbox: Outbox) -> None:
        self.session_id = outbox.session
        self.id = 0
        """The offset of the turn's first entry."""
        self.stop_reason: str | None = None
        """What the turn will end with. By default `cancelled` after a cancel, otherwise `end_turn`."""
        self.cancelled = asyncio.Event()
        """Set when a client has cancelled the turn, or it was ended for this writer."""
        self.answered_by: str | None = None
        """The `sub` of the token that answered the last request for permission, if it had one."""
        self._publisher = publisher
        self._outbox = outbox
        self._narration = Narration()
        self._over = False

    async def text(self, text: str) -> None:
        """Add to the agent's message."""
        await self.update({"sessionUpdate": "agent_message_chunk", "content": _text(text)})

    async def thought(self, text: str) -> None:
        """Add to the agent's reasoning."""
        await self.update({"sessionUpdate": "agent_thought_chunk", "content": _text(text)})

    async def update(self, update: "Mapping[str, Any] | Model") -> None:
        """Send any ACP session update, such as a tool call or a plan. A chunk gets a `messageId`."""
        fields = _fields(update)
        if message := self._narration.message_of(fields):
            fields["messageId"] = message[1]
        await self._add(self._check(frames.update(self.session_id, fields)), message)

    async def send(self, frame: "Message") -> None:
        """Send a whole JSON-RPC message."""
        await self._add(self._check(frame))

    async def flush(self) -> None:
        """Wait until all that was sent is acknowledged."""
        await self._outbox.confirm()

    def until_cancelled(self) -> contextlib.AbstractAsyncContextManager[None]:
        """For `async with`. At a cancel, what the block awaits is cancelled, and the code after it runs."""
        return until(self.cancelled)

    async def request_permission(
        self,
        tool_call: "Mapping[str, Any] | Model",
        options: "Sequence[Mapping[str, Any] | Model]" = ALLOW_OR_REJECT,
    ) -> str | None:
        """Ask the user, and wait. Returns the chosen `optionId`, or None if the turn was cancelled.

        The default options are `allow` and `reject`. Raises TimeoutError after `permission_timeout`.
        """
        params = {"sessionId": self.session_id, "toolCall": tool_call, "options": list(options)}
        request = {
            "id": f"ask-{secrets.token_hex(6)}",
            "method": "session/request_permission",
            "params": params,
        }
        reply = await self._ask({"jsonrpc": "2.0", **request}, titled=True)
        self.answered_by = subject_of(member(reply, "result"))
        outcome = member(reply, "result", "outcome")
        return member(outcome, "optionId") if member(outcome, "outcome") == "selected" else None

    def _check(self, frame: "Message") -> MarkedFrame | None:
        if self._over or not self._outbox.running:
            self._outbox.raise_trouble()
            raise RelayError("turn_ended", "this turn has ended")
        return self._publisher._check(self.session_id, frame)

    async def _add(self, frame: MarkedFrame | None, message: tuple[str, str] | None = None) -> None:
        if frame:
            self._narration.note(frame, message)
            await self._publisher._add(self._outbox, frame)

    async def _ask(self, request: "Message", *, titled: bool = False) -> dict[str, Any] | None:
        """Send a request and wait for its response; None if the turn is cancelled first."""
        key = self._publisher._parse(self.session_id, request).key
        reply = self._outbox.replies[key] = asyncio.get_running_loop().create_future()
        cancelled = asyncio.ensure_future(self.cancelled.wait())
        seconds = self._publisher._settings.permission_timeout
        try:
            frame = self._check(request)
            if frame and titled:  # after the filter, so that the copy holds nothing that it took out
                frame = self._publisher._parse(self.session_id, self._narration.titled(frame.data))
            await self._add(frame)
            either: list[asyncio.Future[Any]] = [reply, cancelled]
            done, _ = await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            cancelled.cancel()
            self._outbox.replies.pop(key, None)
        if not done:
            raise Overdue("permission_timeout", f"Nobody answered within {seconds:g} seconds.")
        return reply.result() if reply.done() else None

    async def _begin(self, prompted: int | None) -> None:
        outbox = self._outbox
        if prompted:
            await outbox.claim(prompted)
        else:
            running = frames.running(self.session_id)
            await self._publisher._add(outbox, self._publisher._parse(self.session_id, running))
            await outbox.flush()
        self.id, self.cancelled = outbox.ack.turn or 0, outbox.cancelled

    async def _end(self) -> None:
        reason = self.stop_reason or ("cancelled" if self.cancelled.is_set() else "end_turn")
        await self._finish({"result": {"stopReason": reason}})

    async def _fail(self, error: BaseException) -> None:
        """Readers get a general message and an id. The exception's text may hold secrets."""
        if self._outbox.refused or not self._outbox.running:
            self._over = True
            return
        outcome: dict[str, Any] = {"result": {"stopReason": "cancelled"}}
        if isinstance(error, Overdue):
            outcome = failure(error.reason, str(error))
        elif isinstance(error, Exception):
            error_id = secrets.token_hex(6)
            logger.error(
                "A turn in session %r failed; error id %s", self.session_id, error_id, exc_info=error
            )
            outcome = failure("agent_error", "The agent failed.", errorId=error_id)
        # The caller has its own exception to deal with. The outbox goes on trying behind it.
        with contextlib.suppress(RelayError, TimeoutError):
            async with asyncio.timeout(_LAST_WORD_SECONDS):
                await self._finish(outcome)

    async def _finish(self, outcome: Mapping[str, Any]) -> None:
        """End the turn, unless a raw frame has. The filter does not see this frame: a turn always ends."""
        self._over = True
        self._outbox.end(outcome)
        await self._outbox.confirm()


class Overdue(TimeoutError):
    """A limit on time has passed. Left uncaught, it ends the turn with its reason."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def subject_of(fields: object) -> str | None:
    """Who the relay says has sent a prompt's or a cancel's `params`, or a reply's `result`."""
    subject = member(fields, "_meta", "relay", "sub")
    return subject if isinstance(subject, str) else None


def _fields(update: object) -> dict[str, Any]:
    if not (isinstance(update, Mapping) or hasattr(update, "model_dump")):
        raise RelayError("invalid_frame", f"an update is a dict or a model, not {type(update).__name__}")
    try:
        return jsontext.plain(update)
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise RelayError("invalid_frame", f"not JSON: {error}") from None


def _text(text: str) -> dict[str, str]:
    if not isinstance(text, str):
        raise RelayError("invalid_frame", f"text must be a str, not {type(text).__name__}")
    return {"type": "text", "text": text}
