"""One turn from its start to its ending, whatever happens to the code that writes it."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Mapping
from typing import Any, Self

from relay.agents.publishing.narration import Narration
from relay.agents.publishing.sender import Message, Sender
from relay.protocol import frames
from relay.protocol.errors import RelayError
from relay.protocol.frames import failure
from relay.protocol.turns import MarkedFrame

logger = logging.getLogger("relay.publisher")

_LAST_WORD_SECONDS = 5.0


class Overdue(TimeoutError):
    """A limit on time has passed. Left uncaught, it ends the turn with its reason."""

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
        self._sender = sender
        self._narration = Narration()
        self._over = False

    @contextlib.asynccontextmanager
    async def open(self, prompted: int | None = None) -> AsyncIterator[Self]:
        """With `prompted`, it takes that turn and no other, and adds no frame to do so."""
        outbox = self.outbox
        if outbox.losses.refusal:
            outbox.losses.tell()
        if outbox.lease.running or outbox.in_use:
            detail = f"the running turn of session {self.session!r} is held by {self._sender.name}"
            raise RelayError("lease_held", detail)
        outbox.in_use = True
        try:
            await self._begin(prompted)
            yield self
            reason = self.stop_reason or ("cancelled" if self.cancelled.is_set() else "end_turn")
            await self.finish({"result": {"stopReason": reason}})
        except BaseException as error:
            await self._fail(error)
            raise
        finally:
            outbox.in_use = False
            self._sender.forget_if_refused(outbox)

    async def update(self, fields: dict[str, Any]) -> None:
        if message := self._narration.message_of(fields):
            fields["messageId"] = message[1]
        await self._add(self._check(frames.update(self.session, fields)), message)

    async def send(self, frame: Message) -> None:
        await self._add(self._check(frame))

    async def ask(self, request: Message, *, titled: bool = False) -> dict[str, Any] | None:
        """Send a request and wait for its response; None if the turn is cancelled first."""
        key = self._sender.parse(self.session, request).key
        reply = self.outbox.replies[key] = asyncio.get_running_loop().create_future()
        cancelled = asyncio.ensure_future(self.cancelled.wait())
        seconds = self._sender.settings.permission_timeout
        try:
            frame = self._check(request)
            if frame and titled:  # after the filter, so that the copy holds nothing that it took out
                frame = self._sender.parse(self.session, self._narration.titled(frame.data))
            await self._add(frame)
            either: list[asyncio.Future[Any]] = [reply, cancelled]
            done, _ = await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            cancelled.cancel()
            self.outbox.replies.pop(key, None)
        if not done:
            raise Overdue("permission_timeout", f"Nobody answered within {seconds:g} seconds.")
        return reply.result() if reply.done() else None

    async def finish(self, outcome: Mapping[str, Any]) -> None:
        """End the turn, unless a raw frame has. The filter does not see this frame: a turn always ends."""
        self._over = True
        self.outbox.end(outcome)
        await self.outbox.flush(omissions=True)

    def _check(self, frame: Message) -> MarkedFrame | None:
        if self._over or not self.outbox.lease.running:
            self.outbox.losses.tell()
            raise RelayError("turn_ended", "this turn has ended")
        return self._sender.check(self.session, frame)

    async def _add(self, frame: MarkedFrame | None, message: tuple[str, str] | None = None) -> None:
        if frame:
            self._narration.note(frame, message)
            await self._sender.add(self.outbox, frame)

    async def _begin(self, prompted: int | None) -> None:
        outbox = self.outbox
        if prompted:
            await outbox.claim(prompted)
        else:
            running = frames.running(self.session)
            await self._sender.add(outbox, self._sender.parse(self.session, running))
            await outbox.flush()
        self.id, self.cancelled = outbox.ack.turn or 0, outbox.cancelled

    async def _fail(self, error: BaseException) -> None:
        """Readers get a general message and an id. The exception's text may hold secrets."""
        if self.outbox.losses.refusal or not self.outbox.lease.running:
            self._over = True
            return
        outcome: dict[str, Any] = {"result": {"stopReason": "cancelled"}}
        if isinstance(error, Overdue):
            outcome = failure(error.reason, str(error))
        elif isinstance(error, Exception):
            error_id = secrets.token_hex(6)
            logger.error("A turn in session %r failed; error id %s", self.session, error_id, exc_info=error)
            outcome = failure("agent_error", "The agent failed.", errorId=error_id)
        # The caller has its own exception to deal with. The outbox goes on trying behind it.
        with contextlib.suppress(RelayError, TimeoutError):
            async with asyncio.timeout(_LAST_WORD_SECONDS):
                await self.finish(outcome)
