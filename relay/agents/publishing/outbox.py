"""One session's frames on their way to the log: numbered, sent in order, and kept to be sent again.

Every append carries the number of its first frame, and an empty one that of the next. The log skips what
it has and says if it lacks something earlier. That one rule gives retries, and repairs a failover.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import deque
from collections.abc import Mapping
from itertools import islice
from typing import Any

import msgspec

from relay.agents.publishing.targets import Target
from relay.protocol import frames, jsontext, turns
from relay.protocol.appends import Ack, Writer
from relay.protocol.errors import RelayError, is_about_frame, is_passing
from relay.protocol.turns import MarkedFrame
from relay.settings import Settings

logger = logging.getLogger("relay.publisher")

KEEP_SECONDS = 30.0
"""How long acknowledged frames are kept, and the log is checked for them."""
_BATCH_FRAMES, _BATCH_BYTES = 500, 512 * 1024
_LEAVE_SECONDS = 1.0
_ASK_SECONDS, _ASK_SECONDS_FOR_REPLY = 1.0, 0.25


class Buffer:
    """What all of a publisher's outboxes hold."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.unacknowledged = self.kept = 0
        self.freed = asyncio.Event()

    def has_room(self, size: int) -> bool:
        return self.unacknowledged + size <= self.limit or not self.unacknowledged


class _Item(msgspec.Struct, gc=False):
    frame: MarkedFrame
    turn: int | None
    """The only turn that the frame may join."""
    running: bool
    """Whether the writer is in a turn after it."""
    added_at: float
    outcome: Mapping[str, Any] | None = None
    """Of an ending that is held back until the log has told which id it needs."""


class Outbox:
    def __init__(self, session: str, target: Target, settings: Settings, name: str, buffer: Buffer) -> None:
        self.session = session
        self.ack = Ack()
        """The last one."""
        self.running = False
        self.cancelled = asyncio.Event()
        """Of the present turn. Also set once that can take no more frames."""
        self.refused: RelayError | None = None
        """Why this outbox can store nothing more."""
        self.lost: RelayError | None = None
        """Frames that were given up, or a turn that was taken away, until the caller has been told."""
        self.omitted: RelayError | None = None
        """Why a relay with lower limits than ours refused a frame, until `confirm` has told of it."""
        self.replies: dict[str, asyncio.Future[dict[str, Any]]] = {}
        self.open_turn: object = None
        self._target, self._settings, self._name, self._buffer = target, settings, name, buffer
        self._id = secrets.token_hex(6)
        self._kept: deque[_Item] = deque()
        self._unacknowledged: deque[_Item] = deque()
        self._first = 1  # the number of the first unacknowledged frame
        self._hole = self._listening = self._check = False
        self._turn: int | None = None
        self._heard = 0
        self._prompt = ""
        self._may_be_sending = False
        """Whether a batch that got no answer could still reach the log."""
        self._batch_frames = _BATCH_FRAMES
        self._keep = KEEP_SECONDS
        self._sent_at = self._active_at = time.monotonic()
        self._failing_since: float | None = None
        self._trouble = ""
        self._due = asyncio.Event()
        self._waiters: list[tuple[int, asyncio.Future[None]]] = []
        self.task = asyncio.create_task(self._run())

    @property
    def next_number(self) -> int:
        return self._first + len(self._unacknowledged)

    @property
    def has_news(self) -> bool:
        return self.lost is not None

    def is_in_doubt(self, frame: MarkedFrame) -> bool:
        """An error may answer a client's call and not the prompt. Only the log can tell."""
        return self.running and frame.mark == turns.END and frame.id not in ("", self._prompt)

    def add(self, frame: MarkedFrame) -> None:
        """Never waits. The caller has seen to room in the buffer."""
        if frame.mark == turns.END and not self.is_in_doubt(frame):
            self.running = False
        elif frame.mark in turns.STARTS and not self.running:
            self.running, self.cancelled, self._prompt = True, asyncio.Event(), frame.key
        self._active_at = time.monotonic()
        self._unacknowledged.append(_Item(frame, self._turn, self.running, self._active_at))
        self._buffer.unacknowledged += len(frame.data)
        if not self.running:
            self._turn = None
        self._due.set()

    def end(self, outcome: Mapping[str, Any]) -> None:
        """End the running turn, if there is one, with a response that has this `result` or `error`."""
        if self.running and not self.refused:
            starting = any(item.frame.mark in turns.STARTS for item in self._unacknowledged)
            unsure = starting or not self.ack.turn or self._turn not in (None, self.ack.turn)
            self.add(self._ending(outcome, self._turn))
            self._unacknowledged[-1].outcome = outcome if unsure else None

    async def claim(self, turn: int) -> None:
        """Take the lease of a turn that a prompt has started. Until it ends, frames can join no other."""
        await self.flush()
        self.running, self.cancelled, self._turn = True, asyncio.Event(), turn
        self.check()
        await self._wait(0)
        self._prompt = self.ack.prompt_id

    async def mark_hole(self) -> None:
        """Tell readers that frames are missing here. A number that is never sent does that."""
        await self.flush()
        self._forget(float("inf"))
        self._first += 1
        self._hole = True
        self.check()
        await self._wait(self._first)

    async def flush(self) -> None:
        if self._unacknowledged:
            await self._wait(self.next_number)
        self.raise_trouble()

    async def confirm(self) -> None:
        """`flush`, for a caller who wants to know of every frame that is missing."""
        await self.flush()
        error, self.omitted = self.omitted, None
        if error:
            raise error

    async def leave(self) -> None:
        """Let the log forget this writer, which will send nothing more."""
        if self._first > 1 and not (self._may_be_sending or self._unacknowledged or self.refused):
            self._may_be_sending = True
            with contextlib.suppress(RelayError, TimeoutError):
                async with asyncio.timeout(_LEAVE_SECONDS):
                    await self._target.append(self.session, [], writer=Writer(self._id, "", 1, leaving=True))

    def raise_trouble(self) -> None:
        error, self.lost = self.refused or self.lost, None
        if error:
            raise RelayError(error.code, error.detail)

    def check(self) -> None:
        """Make a round trip soon, even with nothing to send."""
        self._check = True
        self._due.set()

    def tick(self, now: float) -> None:
        interval = self._settings.lease / 3
        if self.running and not self._target.rings:
            interval = min(interval, _ASK_SECONDS_FOR_REPLY if self.replies else _ASK_SECONDS)
        if now >= self._sent_at + min(interval, self._keep / 2):
            self.check()

    def give_up(self, why: str) -> None:
        """Drop all that is unacknowledged. The next append marks the hole."""
        # A last ending gets a try of its own, since a full Redis takes that.
        ends = len(self._unacknowledged) > 1 and self._unacknowledged[-1].frame.mark == turns.END
        spared = [self._unacknowledged.pop()] if ends and not self.refused else []
        count, first = len(self._unacknowledged), self._first
        if count:
            self._buffer.unacknowledged -= sum(len(item.frame.data) for item in self._unacknowledged)
            self._buffer.freed.set()
            self._unacknowledged.clear()
            self._first += count
            self._forget(float("inf"))  # what is kept must join on to what is sent
        self._unacknowledged += spared
        what = f"{count} frames of session {self.session!r} (numbers {first} to {first + count - 1})"
        self.lost = RelayError(
            "not_stored", f"{what if count else 'a claim on a turn'} may not be stored: {why}"
        )
        self._release(everyone=True)

    def _ending(self, outcome: Mapping[str, Any], turn: int | None = None) -> MarkedFrame:
        request_id = msgspec.Raw(self.ack.prompt_id) if self.ack.prompt_id else self.ack.turn or turn or 0
        ending = frames.parse(
            jsontext.dumps({"jsonrpc": "2.0", "id": request_id, **outcome}), frames.NO_LIMITS
        )
        ending.id = ""
        return ending

    async def _wait(self, number: int) -> None:
        """Until all frames before that number are acknowledged; for 0, until the next round trip."""
        if not self.refused:
            future = asyncio.get_running_loop().create_future()
            self._waiters.append((number, future))
            await future
        self.raise_trouble()

    def _release(self, *, everyone: bool = False, claimed: bool = False) -> None:
        waiting = []
        for number, future in self._waiters:
            if not (everyone or (number <= self._first if number else claimed)):
                waiting.append((number, future))
            elif not future.done():
                future.set_result(None)
        self._waiters = waiting

    async def _run(self) -> None:
        try:
            while not self._finished():
                await self._due.wait()
                self._due.clear()
                while self._unacknowledged or self._check:
                    await self._send()
            await self.leave()
        except RelayError as error:
            self.refused = error
        except Exception as error:  # from a token function, say
            logger.exception("Publishing to session %r failed", self.session)
            self.refused = RelayError("not_stored", f"publishing failed with {type(error).__name__}")
        finally:
            self._shut()

    def _finished(self) -> bool:
        """Whether the log was seen to hold everything long enough after the last frame."""
        settled = not (self.running or self.open_turn or self._unacknowledged or self._failing_since)
        return settled and self._sent_at > self._active_at + self._keep

    async def _send(self) -> None:
        batch, first, claimed = self._next_batch(), self._first, self._turn is not None
        running, turn = (batch[-1].running, batch[0].turn) if batch else (self.running, self._turn)
        lease = self._settings.lease if running else 0.0
        writer = Writer(self._id, self._name, first, lease, self._hole, self._heard)
        self._check, self._sent_at = False, time.monotonic()
        is_large = bool(batch) and len(batch[0].frame.data) > _BATCH_BYTES
        renewing = asyncio.create_task(self._keep_renewing()) if is_large and self.ack.turn else None
        try:
            try:
                ack = await self._target.append(
                    self.session, [item.frame for item in batch], turn=turn, writer=writer
                )
            finally:
                if renewing:
                    renewing.cancel()
        except RelayError as error:
            self._may_be_sending |= bool(batch) and error.code == "unavailable"
            if batch and is_about_frame(error):
                return self._narrow_down(batch, error) if first == self._first else None
            if not is_passing(error):
                raise
            return await self._failed(error, renew=error.code == "redis_full" and bool(batch))
        if self._trouble:
            logger.info("Session %r is being stored again", self.session)
        self._failing_since, self._trouble = None, ""
        if first != self._first:  # given up meanwhile
            self._check = True
        elif ack.expected:
            self._go_back_to(ack.expected)
        else:
            self._acknowledge(len(batch), ack, running)
            self._release(claimed=claimed)

    def _next_batch(self) -> list[_Item]:
        batch: list[_Item] = []
        size = 0
        for item in islice(self._unacknowledged, self._batch_frames):
            size += len(item.frame.data)
            if item.outcome or (batch and (size > _BATCH_BYTES or item.turn != batch[0].turn)):
                break
            batch.append(item)
            if item.frame.mark == turns.END and (item.running or self._trouble == "redis_full"):
                break
        return batch

    def _narrow_down(self, batch: list[_Item], error: RelayError) -> None:
        """Halve a refused batch until it passes, or is the one frame at fault, which becomes a hole."""
        self._batch_frames = len(batch) // 2 or _BATCH_FRAMES
        if len(batch) > 1:
            return
        item, cause = self._unacknowledged.popleft(), error.detail.removeprefix("line 1: ")
        error = RelayError(error.code, f"a frame of session {self.session!r} is marked as a gap: {cause}")
        logger.warning("%s", error)
        if item.frame.mark == turns.ASK and (reply := self.replies.get(item.frame.key)):
            reply.set_exception(error)
        else:
            self.omitted = error
        self._buffer.unacknowledged -= len(item.frame.data)
        self._buffer.freed.set()
        self._forget(float("inf"))
        self._first, self._check = self._first + 1, True
        if item.frame.mark == turns.END:
            stand_in = self._ending(frames.failure("agent_error", "The turn's ending could not be stored."))
        elif item.frame.mark in turns.STARTS:
            stand_in = frames.parse(jsontext.dumps(frames.running(self.session)), frames.NO_LIMITS)
        else:
            return
        if len(stand_in.data) >= len(item.frame.data):
            raise error
        self._unacknowledged.appendleft(msgspec.structs.replace(item, frame=stand_in))
        self._buffer.unacknowledged += len(stand_in.data)
        self._waiters = [(number and number + 1, future) for number, future in self._waiters]

    def _acknowledge(self, count: int, ack: Ack, running: bool) -> None:
        size = 0
        for _ in range(count):
            item = self._unacknowledged.popleft()
            self._kept.append(item)
            size += len(item.frame.data)
        if count and item.frame.mark == turns.END and item.running and not ack.turn:
            item.running = running = self.running = False
            self._turn = None
        self._first += count
        self._buffer.unacknowledged -= size
        self._buffer.kept += size
        self._buffer.freed.set()
        self._hole, self.ack = False, ack
        if self._unacknowledged and (outcome := (item := self._unacknowledged[0]).outcome):
            ending = self._ending(outcome, item.turn)
            self._buffer.unacknowledged += len(ending.data) - len(item.frame.data)
            item.frame, item.outcome = ending, None
        # A check after the session has expired would bring it back.
        self._keep = min(KEEP_SECONDS, ack.retention / 3)
        self._forget(self._sent_at - self._keep)
        self._hear(ack, running)
        self._listen(self.running)

    def _hear(self, ack: Ack, running: bool) -> None:
        # The answer is about the present turn only if no later one has begun.
        if ack.cancelled and running and all(item.running for item in self._unacknowledged):
            self.cancelled.set()
        self._heard = max(self._heard, ack.heard)
        for reply in ack.replies:
            if (future := self.replies.get(frames.request_key(reply.encode()))) and not future.done():
                future.set_result(jsontext.loads(reply))
        if ack.replies and not all(future.done() for future in self.replies.values()):
            self.check()  # one answer holds a limited number of bytes

    def _go_back_to(self, number: int) -> None:
        """A failover has rolled the log back, or frames were given up."""
        while self._kept and self._first > number:
            item = self._kept.pop()
            self._unacknowledged.appendleft(item)
            self._first -= 1
            self._buffer.kept -= len(item.frame.data)
            self._buffer.unacknowledged += len(item.frame.data)
        self._hole, self._check, self._active_at = self._first > number, True, time.monotonic()
        if self._hole:
            logger.warning(
                "Session %r has lost %d frames; readers get a gap", self.session, self._first - number
            )

    def _forget(self, before: float) -> None:
        buffer = self._buffer
        while self._kept and (self._kept[0].added_at < before or buffer.kept > buffer.limit):
            buffer.kept -= len(self._kept.popleft().frame.data)

    async def _failed(self, error: RelayError, *, renew: bool) -> None:
        now = time.monotonic()
        if self._failing_since is None:
            self._failing_since = now
        if self._unacknowledged and self._trouble != error.code:
            logger.warning("Cannot store frames of session %r yet: %s", self.session, error)
        self._trouble = error.code if self._unacknowledged else ""
        since = max(self._failing_since, self._unacknowledged[0].added_at if self._unacknowledged else 0)
        if now > since + self._settings.publish_timeout and (self._unacknowledged or self._waiters):
            self.give_up(error.detail)
        elif renew and self._unacknowledged and (self.running or self.ack.turn):
            await self._renew()
        self._check = True
        await asyncio.sleep(min(0.05 + (now - self._failing_since) / 4, 0.5, self._settings.lease / 6))

    async def _renew(self) -> None:
        """A full Redis refuses frames but takes this, so a live writer is not declared lost."""
        writer = Writer(self._id, self._name, self._first, self._settings.lease, False, self._heard)
        try:
            ack = await self._target.append(
                self.session, [], turn=self._unacknowledged[0].turn, writer=writer
            )
        except RelayError as error:
            if not is_passing(error):
                raise
        else:
            self._hear(ack, self.running)

    async def _keep_renewing(self) -> None:
        """A large frame on a slow link may take longer than the lease."""
        with contextlib.suppress(RelayError):
            while await asyncio.sleep(self._settings.lease / 3, self._unacknowledged):
                await self._renew()

    def _listen(self, wanted: bool) -> None:
        if wanted != self._listening:
            self._listening = wanted
            self._target.listen(self.session, self.check if wanted else None)

    def _shut(self) -> None:
        refused = self.refused or RelayError("not_stored", "the publisher is closed")
        if self._unacknowledged:
            count = len(self._unacknowledged)
            self.refused = RelayError(refused.code, f"{refused.detail} (frames not stored: {count})")
            self.give_up(refused.detail)
        elif self.running:
            self.refused = self.lost = refused
        self._forget(float("inf"))
        self._release(everyone=True)
        self._listen(False)
        if self.running:
            self.cancelled.set()
