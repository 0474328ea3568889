"""`TurnWriter` starts a turn and makes sure that it ends, whatever happens to the code that writes it."""

import asyncio
import contextlib
import logging
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any, Self

from relay.agents.publishing.joining import Message, chunk_of
from relay.agents.publishing.sender import FrameLike, Sender
from relay.agents.publishing.v2_fields import V2Fields
from relay.protocol import frames, jsontext, notes
from relay.protocol.errors import RelayError, TurnError
from relay.protocol.frames import INTERNAL_ERROR, failure
from relay.protocol.permissions import none_selected
from relay.protocol.turns import MarkedFrame
from relay.settings import milliseconds

logger = logging.getLogger("relay.publisher")

_ENDING_SECONDS = 5.0
"""How long a turn that has failed waits for its ending to be stored."""
_JOINED = ("agent_message_chunk", "agent_thought_chunk")


class TurnTimeout(TimeoutError):
    """One of a turn's time limits has passed. If nothing catches this, the turn ends with its `reason`."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class TurnWriter:
    def __init__(self, sender: Sender, session: str) -> None:
        self.outbox = sender.outbox(session)
        self.session = self.outbox.session
        self.id = 0
        self.stop_reason: str | None = None
        self.cancelled = asyncio.Event()
        self.usage: Counter[str] = Counter()
        self.has_released_lease = False
        """Whether the turn goes on without this writer, after a suspension, a hand-over or for a retry."""
        self.on_waiting: Callable[[int], None] = lambda change: None
        """Called with 1 when the turn begins to wait for a person, and with -1 when it stops waiting."""
        self._asking = 0
        self._unanswered: set[str] = set()
        self._sender = sender
        self.v2_fields = V2Fields()
        self._has_ended = False
        self._begun: Message | None = None
        """The last message whose first text has been sent."""

    @property
    def message_id(self) -> str | None:
        """The id that was generated for the message which chunks without an id now add to."""
        return self.v2_fields.message_id

    @contextlib.asynccontextmanager
    async def open(self, prompted: int | None = None, resume_token: int = 0) -> AsyncIterator[Self]:
        """Start a turn, and end it after the block. With `prompted`, claim that turn, which adds no frame."""
        outbox = self.outbox
        if outbox.errors.fatal:
            outbox.errors.raise_pending()
        if outbox.lease.running or outbox.in_use:
            detail = f"the running turn of session {self.session!r} is held by {self._sender.name}"
            raise RelayError("lease_held", detail)
        outbox.in_use = True
        try:
            await self._begin(prompted, resume_token)
            yield self
            reason = self.stop_reason or ("cancelled" if self.cancelled.is_set() else "end_turn")
            await self.finish({"result": {"stopReason": reason, **self._usage_field()}})
        except BaseException as error:
            await self._fail(error)
            raise
        finally:
            outbox.in_use = False
            self._sender.forget_if_refused(outbox)

    async def update(self, fields: dict[str, Any]) -> None:
        if message := self.v2_fields.message_of(fields):
            fields["messageId"] = message[1]
        await self._add(self._prepare(frames.update(self.session, fields)), message)

    def hold_text(self, kind: str, text: str, message_id: str | None = None) -> bool:
        """Whether a busy writer has taken the text, to join it with more. If not, call `add_text`."""
        self._require_running()
        message = self.v2_fields.message if message_id is None else (kind, message_id)
        is_later_chunk = message is not None and message == self._begun and message[0] == kind
        return self._sender.hold(self.outbox, message if text and is_later_chunk else None, text)

    async def add_text(self, kind: str, text: str, message_id: str | None = None) -> None:
        fields = {"sessionUpdate": kind, "content": {"type": "text", "text": text}}
        await self.update(fields if message_id is None else fields | {"messageId": message_id})
        if text:
            self._begun = self.v2_fields.message if message_id is None else (kind, message_id)

    async def send(self, frame: FrameLike) -> None:
        await self._add(self._prepare(frame))

    async def send_translated(self, frame: Mapping[str, Any]) -> None:
        """Send a frame that was made of an endpoint's event. If it is a plain token, it may be joined."""
        if (chunk := _plain_chunk(self.session, frame)) is None:
            await self.send(frame)
        elif not self.hold_text(*chunk):
            await self.add_text(*chunk)

    async def send_unfiltered(self, frame: FrameLike) -> None:
        """For a frame of the relay's own that has nothing of the agent's, and that a retry depends on."""
        self._require_running()
        await self._add(self._sender.parse(self.session, frame))

    async def ask(self, request: FrameLike, *, titled: bool = False) -> dict[str, Any] | None:
        """Send a request and wait for its response; None if the turn is cancelled first."""
        key = self._sender.parse(self.session, request).key
        reply = self.outbox.replies[key] = asyncio.get_running_loop().create_future()
        cancelled = asyncio.ensure_future(self.cancelled.wait())
        seconds = self._sender.settings.permission_timeout
        self._count_asking(1)
        try:
            if frame := self._prepare_request(request) if titled else self._prepare(request):
                await self._add(frame)
                self._unanswered.add(key)
            done = await self.outbox.clock.first_of([reply, cancelled], seconds)
        finally:
            self._count_asking(-1)
            cancelled.cancel()
            self.outbox.replies.pop(key, None)
        if not done:
            raise TurnTimeout("permission_timeout", f"Nobody answered within {seconds:g} seconds.")
        if reply.done():
            self._unanswered.discard(key)
        return reply.result() if reply.done() else None

    async def suspend(self, requests: Sequence[FrameLike]) -> None:
        """Send the requests and give up the lease.

        The suspension is a note on the last request, so it is retried and repaired like any other frame.
        """
        if not (asks := [frame for request in requests if (frame := self._prepare_request(request))]):
            raise RelayError("invalid_frame", "the filter has left no request to suspend the turn for")
        for ask in asks[:-1]:  # A reader can then show them all together, with no wait for a further one.
            ask.data = frames.with_relay_flag(ask.data, "more")
        lasts_ms = milliseconds(self._sender.settings.permission_timeout)
        asks[-1].note = notes.of_suspension(asks[-1].data, lasts_ms)
        self._has_ended = True
        # A request that the agent no longer waits for is withdrawn, or it would keep the turn suspended.
        withdrawn = {"jsonrpc": "2.0", "result": none_selected()}
        for key in list(self._unanswered):
            await self._add(self._sender.parse(self.session, withdrawn | {"id": jsontext.loads(key)}))
        for frame in asks:
            await self._add(frame)
        self.has_released_lease = True

    async def release_lease(self) -> None:
        """Store what is queued and stop renewing the lease. The caller then releases the turn."""
        self._has_ended = True
        await self.outbox.flush()
        self.has_released_lease = True
        self.outbox.lease.running, self.outbox.lease.claimed = False, None

    async def finish(self, outcome: Mapping[str, Any]) -> None:
        """End the turn, unless a raw frame has. The filter does not see this frame: a turn always ends."""
        self._has_ended = True
        self.outbox.end(outcome)
        await self.outbox.flush(bad_frames=True)

    def _usage_field(self) -> dict[str, Any]:
        return {"usage": dict(self.usage)} if self.usage else {}

    def _count_asking(self, change: int) -> None:
        was_waiting, self._asking = self._asking > 0, self._asking + change
        if was_waiting != (self._asking > 0):
            self.on_waiting(change)

    def _prepare_request(self, request: FrameLike) -> MarkedFrame | None:
        """The title is added after the filter has run, so that it repeats nothing that the filter removed."""
        frame = self._prepare(request)
        return frame and self._sender.parse(self.session, self.v2_fields.with_title(frame.data))

    def _prepare(self, frame: FrameLike) -> MarkedFrame | None:
        self._require_running()
        return self._sender.prepare(self.session, frame)

    def _require_running(self) -> None:
        if self._has_ended or not self.outbox.lease.running:
            self.outbox.errors.raise_pending()
            raise RelayError("turn_ended", "this turn has ended")

    async def _add(self, frame: MarkedFrame | None, message: tuple[str, str] | None = None) -> None:
        if frame:
            self.v2_fields.on_frame(frame, message)
            await self._sender.add(self.outbox, frame)

    async def _begin(self, prompted: int | None, resume_token: int) -> None:
        outbox = self.outbox
        if prompted:
            await outbox.claim(prompted, resume_token)
        else:
            running = frames.running(self.session)
            await self._sender.add(outbox, self._sender.parse(self.session, running))
            await outbox.flush()
        self.id, self.cancelled = outbox.ack.turn or 0, outbox.cancelled

    async def _fail(self, error: BaseException) -> None:
        if isinstance(error, RelayError | ExceptionGroup):  # A turn that was taken away has not failed.
            with contextlib.suppress(RelayError, TimeoutError):
                async with asyncio.timeout(_ENDING_SECONDS):
                    await self.outbox.confirm_claim()
        if self.outbox.errors.fatal or not self.outbox.lease.running:
            self._has_ended = True
            return
        outcome: dict[str, Any] = {"result": {"stopReason": "cancelled", **self._usage_field()}}
        if isinstance(error, Exception):
            outcome = self._failure(error)
            if self.usage:
                outcome["error"]["data"] = outcome["error"].get("data", {}) | self._usage_field()
        # The caller already has an exception to handle. The outbox keeps trying in the background.
        with contextlib.suppress(RelayError, TimeoutError):
            async with asyncio.timeout(_ENDING_SECONDS):
                await self.finish(outcome)

    def _failure(self, error: Exception) -> dict[str, Any]:
        """An unexpected exception's text may hold secrets, so readers get a general message and an id."""
        if isinstance(error, TurnTimeout):
            return failure(error.reason, str(error))
        if isinstance(error, TurnError):
            try:
                frame = self._sender.parse(
                    self.session, {"jsonrpc": "2.0", "id": 0, "error": _as_json_rpc_error(error)}
                )
                return {"error": jsontext.loads(frame.data)["error"]}
            except RelayError as refusal:
                error.add_note(f"It cannot be shown: {refusal}")
        error_id = secrets.token_hex(6)
        logger.error("A turn in session %r failed; error id %s", self.session, error_id, exc_info=error)
        return failure("agent_error", "The agent failed.", errorId=error_id)


def _plain_chunk(session: str, frame: Mapping[str, Any]) -> tuple[str, str, str] | None:
    """The kind, the text and the message's id of a chunk that has nothing else."""
    match frame:
        case {
            "params": {
                "update": {"sessionUpdate": kind, "content": {"text": str(text)}, "messageId": str(name)}
            }
        }:
            return (
                (kind, text, name)
                if kind in _JOINED and frame == chunk_of(session, (kind, name), text)
                else None
            )
    return None


def _as_json_rpc_error(error: TurnError) -> dict[str, Any]:
    code, data = error.code, error.data
    if data is not None and not isinstance(data, Mapping):
        data = {"value": data}
    if isinstance(code, str):
        data = {"reason": code, **(data or {})}
    shown = {"code": code if isinstance(code, int) else INTERNAL_ERROR, "message": error.message}
    return shown if data is None else shown | {"data": data}
