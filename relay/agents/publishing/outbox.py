"""Sends one session's frames to the log from a background task, each once and in order.

The task batches frames, retries through outages and renews the turn's lease. Each ack also brings the
cancels and answers that clients have sent. The state and its rules are in `outbox_state.py`.
"""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec

from relay.agents.publishing.joining import HeldText
from relay.agents.publishing.outbox_state import (
    BATCH_BYTES,
    WIND_DOWN_FRAMES,
    BufferUsage,
    DeferredErrors,
    Lease,
    QueuedFrame,
    SendWindow,
    TurnClock,
)
from relay.agents.publishing.targets import Target
from relay.protocol import frames, jsontext, turns
from relay.protocol.errors import RelayError, is_about_frame, is_retryable
from relay.protocol.turns import MarkedFrame
from relay.protocol.writes.appends import Ack, Retries, Writer
from relay.retries import Backoff, Halving
from relay.settings import Settings

logger = logging.getLogger("relay.publisher")

_LEAVE_SECONDS = 1.0
_POLL_SECONDS, _POLL_SECONDS_FOR_REPLY = 1.0, 0.25
_ENDING_NOT_STORED = frames.failure("agent_error", "The turn's ending could not be stored.")


class Outbox:
    def __init__(
        self, session: str, target: Target, settings: Settings, name: str, buffer: BufferUsage
    ) -> None:
        self.session = session
        self.lease, self.errors = Lease(settings.lease, time.monotonic()), DeferredErrors()
        self.clock = TurnClock()
        self.ack = Ack()
        """The log's last acknowledgement."""
        self.cancelled = asyncio.Event()
        """Set when the present turn is cancelled, or can take no more frames."""
        self.replies: dict[str, asyncio.Future[dict[str, Any]]] = {}
        self.on_frame: Callable[[MarkedFrame], None] | None = None
        self.in_use = False
        """Whether a `TurnWriter` is using this outbox."""
        self.held: HeldText | None = None
        """Text that follows the queued frames, and may yet be joined with more."""
        self._target, self._name, self._id = target, name, secrets.token_hex(6)
        self._retries = Retries(settings.retries, settings.permission_timeout) if settings.retries else None
        self._timeout, self._give_up_at = settings.publish_timeout or math.inf, math.inf
        self._window, self._halving = SendWindow(buffer), Halving(WIND_DOWN_FRAMES)
        self._backoff = Backoff(0.1, min(0.5, settings.lease / 6))
        self._listening = self._wants_round_trip = False
        self._last_reply_offset = 0
        self._may_be_sending = False
        """Whether a batch that got no answer could still reach the log."""
        self._failure_code = ""
        """The code of the error that is holding frames up, if there is one."""
        self._has_work = asyncio.Event()
        self._waiters: list[tuple[int, asyncio.Future[None]]] = []
        self.task = asyncio.create_task(self._run())

    @property
    def writer_id(self) -> str:
        return self._id

    def add(self, frame: MarkedFrame) -> None:
        """Queue a frame without waiting. The caller has made sure that the buffer has room for it."""
        if self.held:
            self.release_held()
        if frame.mark in turns.STARTS and not self.lease.running:
            self.cancelled = asyncio.Event()
        if self.on_frame:
            self.on_frame(frame)
        self._window.add(self.lease.on_frame(frame, time.monotonic()))
        self._has_work.set()

    def release_held(self) -> None:
        if held := self.held:
            self.held = None
            self.add(held.as_frame(self.session))

    def end(self, outcome: Mapping[str, Any]) -> None:
        """End the running turn, if there is one, with a response that has this `result` or `error`."""
        if self.lease.running and not self.errors.fatal:
            starting = any(item.frame.mark in turns.STARTS for item in self._window.waiting)
            id_unknown = starting or not self.ack.turn or self.lease.claimed not in (None, self.ack.turn)
            self.add(self._ending(outcome, self.lease.claimed))
            self._window.waiting[-1].outcome = outcome if id_unknown else None

    async def claim(self, turn: int, resume_token: int = 0) -> None:
        """Take the lease of a turn that a prompt has started, or that was suspended."""
        await self.flush()
        self.lease.claim(turn, resume_token)
        self.cancelled = asyncio.Event()
        self.poll_soon()
        await self._wait(0)
        self.lease.prompt = self.ack.prompt_id

    async def confirm_claim(self, *, asks_anyway: bool = False) -> None:
        """If the lease may have run out, as in a process that was frozen, ask the log. Raises if it has."""
        if asks_anyway:
            self.lease.held_until = 0
        while self.lease.claimed is not None and time.monotonic() > self.lease.held_until:
            self.poll_soon()
            await self._wait(0)

    async def add_gap(self, mark: turns.Mark) -> None:
        """Give readers a gap in place of a frame with that mark. A turn still starts or ends there."""
        if mark in turns.STARTS:
            self.add(self._placeholder(mark))
        await self.flush()
        self._window.skip()
        self.poll_soon()
        await self._wait(self._window.first)
        if mark == turns.END:
            self.end(_ENDING_NOT_STORED)

    async def flush(self, *, bad_frames: bool = False) -> None:
        """Wait until every queued frame is acknowledged. With `bad_frames`, also raise for a refused one."""
        self.release_held()
        if self._window.waiting:
            await self._wait(self._window.next)
        self.errors.raise_pending(bad_frames=bad_frames)

    async def leave(self) -> None:
        """Tell the log that this writer will send nothing more, so that the log can forget its numbers."""
        if self._window.first > 1 and not (self._may_be_sending or self._window.waiting or self.errors.fatal):
            self._may_be_sending = True
            with contextlib.suppress(RelayError, TimeoutError):
                async with asyncio.timeout(_LEAVE_SECONDS):
                    await self._target.append(self.session, [], writer=Writer(self._id, "", 1, leaving=True))

    def give_up_after(self, seconds: float) -> None:
        """Give up the frames that still cannot be stored after that many seconds."""
        self._give_up_at = time.monotonic() + seconds

    def poll_soon(self) -> None:
        """Make a round trip to the log soon, even with nothing to send."""
        self._wants_round_trip = True
        self._has_work.set()

    def tick(self, now: float) -> None:
        """Renew the lease when that is due, and poll a target that cannot push cancels and answers."""
        polls = self.lease.running and not self._target.can_notify
        every = _POLL_SECONDS_FOR_REPLY if self.replies else _POLL_SECONDS
        if self.lease.is_due(now) or (polls and now >= self.lease.sent_at + every):
            self.poll_soon()

    def _ending(self, outcome: Mapping[str, Any], turn: int | None = None) -> MarkedFrame:
        request_id = msgspec.Raw(self.ack.prompt_id) if self.ack.prompt_id else self.ack.turn or turn or 0
        ending = frames.from_dict({"jsonrpc": "2.0", "id": request_id, **outcome})
        ending.id = ""
        return ending

    def _placeholder(self, mark: turns.Mark) -> MarkedFrame:
        """A small frame that starts or ends the turn, in place of one that cannot be stored."""
        return (
            self._ending(_ENDING_NOT_STORED)
            if mark == turns.END
            else frames.from_dict(frames.running(self.session))
        )

    async def _wait(self, number: int) -> None:
        """Wait until all frames before that number are acknowledged. For 0, wait until the claim is."""
        if not self.errors.fatal:
            future = asyncio.get_running_loop().create_future()
            self._waiters.append((number, future))
            await future
        self.errors.raise_pending()

    def _wake_waiters(self, *, everyone: bool = False, claimed: bool = False) -> None:
        waiting = []
        for number, future in self._waiters:
            if not (everyone or (number <= self._window.first if number else claimed)):
                waiting.append((number, future))
            elif not future.done():
                future.set_result(None)
        self._waiters = waiting

    async def _run(self) -> None:
        try:
            while self.in_use or self._window.waiting or not self.lease.is_over:
                await self._has_work.wait()
                self._has_work.clear()
                while self._window.waiting or self._wants_round_trip:
                    await self._send()
            await self.leave()
        except RelayError as error:
            self.errors.note_fatal(error)
        except Exception as error:  # The caller's token function may raise anything.
            logger.exception("Publishing to session %r failed", self.session)
            self.errors.note_fatal(RelayError("not_stored", f"publishing failed with {type(error).__name__}"))
        finally:
            self._shut_down()

    async def _send(self) -> None:
        lease, claimed = self.lease, self.lease.claimed is not None
        batch = self._window.batch(self._halving.frames, is_full=self._failure_code == "redis_full")
        running, turn = (batch[-1].running, batch[0].turn) if batch else (lease.running, lease.claimed)
        self._wants_round_trip, lease.sent_at = False, time.monotonic()
        try:
            ack = await self._append(batch, turn, running)
        except RelayError as error:
            self._may_be_sending |= bool(batch) and error.code == "unavailable"
            if batch and is_about_frame(error):
                return self._isolate_bad_frame(len(batch), error)
            if not is_retryable(error):
                raise
            if error.code == "redis_full":  # A full Redis still takes answers, cancels and endings.
                self.clock.resume()
            else:
                self.clock.pause(since=lease.sent_at)
            return await self._back_off(error, renew=error.code == "redis_full" and bool(batch))
        self.clock.resume()
        if self._failure_code:
            logger.info("Session %r is being stored again", self.session)
        self._failure_code = ""
        self._backoff.succeed()
        if ack.expected:  # A failover has rolled the log back, or frames were given up.
            if lost := self._window.go_back_to(ack.expected):
                logger.warning("Session %r has lost %d frames; readers get a gap", self.session, lost)
            self._wants_round_trip, lease.active_at = True, time.monotonic()
        else:
            self._acknowledge(batch, ack, running)
            if self._waiters:
                self._wake_waiters(claimed=claimed)

    def _append(self, batch: list[QueuedFrame], turn: int | None, running: bool) -> Awaitable[Ack]:
        seconds = self.lease.seconds if running else 0.0
        writer = Writer(
            self._id, self._name, self._window.first, seconds, self._window.hole, self._last_reply_offset
        )
        writer.resume_token, writer.retries = self.lease.resume_token, self._retries if turn else None
        appending = self._target.append(
            self.session, [item.frame for item in batch], turn=turn, writer=writer
        )
        is_large = bool(batch) and len(batch[0].frame.data) > BATCH_BYTES
        return self._renewing_during(appending) if is_large and self.ack.turn else appending

    async def _renewing_during(self, appending: Awaitable[Ack]) -> Ack:
        renewing = asyncio.create_task(self._keep_renewing())
        try:
            return await appending
        finally:
            renewing.cancel()

    def _isolate_bad_frame(self, count: int, error: RelayError) -> None:
        """Halve the batch until the refused frame is alone, and then leave a hole in that frame's place."""
        if (cause := self._halving.refuse(count, error)) is None:
            return
        item = self._window.waiting[0]
        error = RelayError(error.code, f"a frame of session {self.session!r} is marked as a gap: {cause}")
        logger.warning("%s", error)
        if item.frame.mark == turns.ASK and (reply := self.replies.get(item.frame.key)):
            reply.set_exception(error)
        else:
            self.errors.note_bad_frame(error)
        self._window.drop(1)
        self._wants_round_trip = True
        if item.frame.mark in (turns.END, *turns.STARTS):
            if len((placeholder := self._placeholder(item.frame.mark)).data) >= len(item.frame.data):
                raise error
            self._window.add(msgspec.structs.replace(item, frame=placeholder), in_front=True)
            self._waiters = [(number and number + 1, future) for number, future in self._waiters]

    def _acknowledge(self, batch: list[QueuedFrame], ack: Ack, running: bool) -> None:
        self.ack = ack
        self.lease.on_ack(ack, batch[-1] if batch else None)
        self._window.acknowledge(len(batch))
        if self._window.waiting and (outcome := (item := self._window.waiting[0]).outcome):
            self._window.rewrite(item, self._ending(outcome, item.turn))
        self._window.forget(self.lease.sent_at - self.lease.retain_seconds)
        self._deliver_cancel_and_replies(ack, batch[-1].running if batch else running)
        self._listen(self.lease.running)

    def _deliver_cancel_and_replies(self, ack: Ack, running: bool) -> None:
        # The ack is about the present turn only if no later turn has been queued since.
        if ack.cancelled and running and all(item.running for item in self._window.waiting):
            self.cancelled.set()
        self._last_reply_offset = max(self._last_reply_offset, ack.received)
        for reply in ack.replies:
            if (future := self.replies.get(frames.request_key(reply.encode()))) and not future.done():
                future.set_result(jsontext.loads(reply))
        if ack.replies and not all(future.done() for future in self.replies.values()):
            self.poll_soon()  # An ack has room for only so many replies, so more may be waiting.

    async def _back_off(self, error: RelayError, *, renew: bool) -> None:
        now, waiting = time.monotonic(), self._window.waiting
        pause = self._backoff.fail(now)
        if waiting and self._failure_code != error.code:
            logger.warning("Cannot store frames of session %r yet: %s", self.session, error)
        self._failure_code = error.code if waiting else ""
        since = max(self._backoff.failing_since, waiting[0].added_at if waiting else 0)
        if now > min(since + self._timeout, self._give_up_at) and (waiting or self._waiters):
            self._give_up(error.detail)
        elif renew and waiting and (self.lease.running or self.ack.turn):
            await self._renew()
        self._wants_round_trip = True
        await asyncio.sleep(pause)

    def _give_up(self, why: str) -> None:
        waiting, first = self._window.waiting, self._window.first
        # An ending at the back of the queue gets a try of its own, because a full Redis still takes it.
        spared = len(waiting) > 1 and waiting[-1].frame.mark == turns.END and not self.errors.fatal
        self._window.drop(count := len(waiting) - spared)
        what = f"{count} frames of session {self.session!r} (numbers {first} to {first + count - 1})"
        what = what if count else "a claim on a turn"
        self.errors.note_lost(RelayError("not_stored", f"{what} may not be stored: {why}"))
        self._wake_waiters(everyone=True)

    async def _renew(self) -> None:
        """Renew the lease by an empty append. A full Redis takes that, so a live writer keeps its turn."""
        writer = Writer(
            self._id, self._name, self._window.first, self.lease.seconds, False, self._last_reply_offset
        )
        try:
            ack = await self._target.append(
                self.session, [], turn=self._window.waiting[0].turn, writer=writer
            )
        except RelayError as error:
            if not is_retryable(error):
                raise
        else:
            self._deliver_cancel_and_replies(ack, self.lease.running)

    async def _keep_renewing(self) -> None:
        """Sending a large frame over a slow link may take longer than the lease lasts."""
        with contextlib.suppress(RelayError):
            while await asyncio.sleep(self.lease.seconds / 3, self._window.waiting):
                await self._renew()

    def _listen(self, wanted: bool) -> None:
        if wanted != self._listening:
            self._listening = wanted
            self._target.listen(self.session, self.poll_soon if wanted else None)

    def _shut_down(self) -> None:
        self.release_held()
        refusal = self.errors.fatal or RelayError("not_stored", "the publisher is closed")
        if count := len(self._window.waiting):
            self.errors.note_fatal(RelayError(refusal.code, f"{refusal.detail} (frames not stored: {count})"))
            self._give_up(refusal.detail)
            # A rollback can take a turn that has finished, and then no call may come to raise the error.
            if not self.in_use:
                facts = {"session": self.session, "code": refusal.code}
                logger.warning("%s", self.errors.fatal, extra={"facts": facts})
        elif self.lease.running:
            self.errors.note_fatal(refusal)
            self.errors.note_lost(refusal)
        self._window.forget()
        self.clock.resume()
        self._wake_waiters(everyone=True)
        self._listen(False)
        if self.lease.running:
            self.cancelled.set()
