"""The one streaming loop, for every dialect.

A reader pages through the log at its own pace until it joins on to its feed. From then on the feed writes
straight to its socket, or, if that declines, into a small queue for this loop. A reader that lets the queue
overflow goes back to pages, so its memory is bounded and nothing is dropped.
"""

import asyncio
import logging
import math
import random
import time
from typing import TYPE_CHECKING

from starlette.types import Receive, Scope, Send

from relay.dialects import HEARTBEAT, Dialect
from relay.protocol.entries import Batch
from relay.protocol.errors import RelayError, is_passing
from relay.protocol.reading import End, Event, Frames, Gap, Live, Reading, Reset, Retry
from relay.server.streaming.outlet import SLICE_BYTES, Outlet
from relay.store.log.pages.budget import Share

if TYPE_CHECKING:
    from relay.server.routes.calls import Call

logger = logging.getLogger("relay.stream")

_QUEUE_BYTES = 512 * 1024


class Reader:
    """An ASGI response. Until it has started, it raises for a session that cannot be read."""

    # fmt: off
    __slots__ = (
        "_backoff",
        "_dialect",
        "_expires_at",
        "_gzip",
        "_heard_at",
        "_heartbeat",
        "_idle",
        "_last",
        "_opened_at",
        "_outlet",
        "_owes_beat",
        "_pager",
        "_queue",
        "_queued_bytes",
        "_read_at",
        "_reading",
        "_recheck",
        "_replica",
        "_request_id",
        "_resumed",
        "_seen",
        "_session",
        "_stop",
        "_timer",
        "_try_write",
        "_wait_until",
        "_why",
        "subject",
    )
    # fmt: on

    def __init__(
        self,
        call: "Call",
        reading: Reading,
        dialect: Dialect,
        *,
        heartbeat: float,
        wait: float | None = None,
        last: int | None = None,
        resumed: bool = False,
        gzip: bool = False,
    ) -> None:
        """Without `wait`, a missing session is an error. `resumed` allows a 204."""
        now = time.monotonic()
        self.subject = call.grant.subject
        self._replica = call.replica
        self._session = call.session
        self._request_id = call.request_id
        self._reading = reading
        self._dialect = dialect
        self._heartbeat = min(heartbeat, call.replica.settings.stall_timeout)  # a beat also finds a stall
        self._resumed = resumed
        self._last = last
        self._gzip = gzip
        self._pager = call.replica.store.pager(call.session)
        self._queue: list[Batch] = []
        self._queued_bytes = 0
        self._stop: End | Retry | None = None
        self._why = "error"
        self._recheck = self._seen = self._owes_beat = False
        self._idle: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._opened_at = self._heard_at = now
        self._wait_until = None if wait is None else now + wait
        self._read_at = math.inf
        self._backoff = 0.1
        expires_at = call.grant.expires_at
        self._expires_at = math.inf if expires_at is None else now + expires_at - time.time()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        replica = self._replica
        self._outlet = Outlet(scope, receive, send, replica.readers, gzip=self._gzip)
        self._try_write = self._outlet.try_write
        refused = replica.readers.admit(self)
        if refused or scope["method"] == "HEAD":
            self._stop = refused or End("now")
            if refused and refused.reason == "stream_limit":
                replica.metrics.refusals.labels("stream_limit").inc()
        if not refused:
            replica.feeds.join(self._session, self)
            if self._reading.position:
                replica.metrics.resumes.inc()
        beating = replica.readers.heartbeats(self._heartbeat).join(self)
        try:
            async with self._outlet:
                await self._run()
        finally:
            beating.remove(self)
            if self._timer:
                self._timer.cancel()
            if not refused:
                replica.feeds.leave(self._session, self)
                replica.readers.release(self)
            if self._outlet.started:
                self._log()

    # What others tell a reader. None of these blocks.

    def offer(self, batch: Batch, now: float) -> int:
        reading = self._reading
        if (
            self._idle is not None
            and batch.plain
            and batch.prev == reading.position
            and reading.live
            and batch.size <= SLICE_BYTES
            and (data := self._dialect.shortcut(batch))
            and self._try_write(data)
        ):
            reading.position = batch.last
            self._heard_at = now
            return len(data)
        if not batch.entries and batch.prev == reading.position and self._idle and self._read_at == math.inf:
            return 0
        if self._may_queue(batch):
            self._queue.append(batch)
            self._queued_bytes += batch.size + 100
        else:
            if reading.live and not reading.stale:
                self._replica.metrics.slow_readers.inc()
            # The empty batch sends it to the log even if the page that it is reading ends at the tail.
            self._queue, self._queued_bytes, reading.stale = [Batch(batch.last, [])], 0, True
        self._wake()
        return 0

    def _may_queue(self, batch: Batch) -> bool:
        if self._queued_bytes and self._queued_bytes + batch.size > _QUEUE_BYTES:
            return False
        if batch.share is None:
            budget = self._replica.store.log.budget
            if self._queued_bytes + batch.size > SLICE_BYTES and not budget.has_room(batch.weight):
                return False
            batch.count_in(Share(budget, 0))
        return True

    def beat(self) -> None:
        outlet = self._outlet
        if outlet.sending:
            self._tick()
        elif outlet.started and not self._try_write(HEARTBEAT):
            self._owes_beat = True
            self._wake()

    def recheck(self) -> None:
        self._recheck = True
        self._wake()

    def stop(self, event: End | Retry) -> None:
        self._stop = self._stop or event
        self._wake()

    # The loop.

    async def _run(self) -> None:
        reading = self._reading
        self._tick()
        while not (reading.ended or self._dialect.finished):
            if self._stop:
                await self._emit(reading.stop(self._stop))
            elif self._queue and (reading.live or not reading.stale):
                await self._emit(self._take())
            elif reading.stale or self._recheck:
                self._recheck, self._read_at = False, math.inf
                await self._emit(await self._read())
            elif self._owes_beat:
                self._owes_beat = False
                await self._outlet.write([HEARTBEAT], self._dialect.address)
            else:
                self._idle = asyncio.get_running_loop().create_future()
                await self._idle
        await self._outlet.finish()

    def _take(self) -> list[Event]:
        batches, self._queue, self._queued_bytes = self._queue, [], 0
        events: list[Event] = []
        for batch in batches:
            if not self._reading.ended:
                events += self._reading.batch(batch)
        self._recheck |= self._read_at < math.inf  # Redis is back
        return events

    async def _read(self) -> list[Event]:
        reading = self._reading
        try:
            if self._last:
                await self._find_start(self._last)
            page = await self._pager.read(reading.position, whole=reading.horizon is None)
        except RelayError as error:
            reading.stale = False
            if (events := self._cannot_read(error)) is None:
                raise
            return events
        self._seen, self._backoff = True, 0.1
        events = reading.page(page)
        if page.session.bare:
            self._tick()
        return events

    async def _find_start(self, last: int) -> None:
        self._reading.position = await self._pager.last_turns(last, self._reading.before)
        self._last = None

    def _cannot_read(self, error: RelayError) -> list[Event] | None:
        """None if the error is the request's answer."""
        reading, now = self._reading, time.monotonic()
        # A failover may drop a young session whole, and its Publisher is about to bring it back.
        shaken = self._replica.store.connections.troubled_within(self._replica.settings.lease)
        if is_passing(error) or (error.code == "not_found" and shaken and (self._seen or reading.position)):
            self._read_at = now + self._backoff * random.uniform(1, 2)
            self._backoff = min(self._backoff * 2, 1.5)
        elif error.code == "not_found" and not self._seen and now < (self._wait_until or 0):
            self._read_at = self._wait_until or 0
            reading.position = reading.position or 0  # all that comes is after "now"
        elif not self._outlet.started and self._wait_until is None:
            return None
        elif error.code == "newer_format":
            return reading.stop(Retry("error", "the session has a newer storage format than this replica"))
        else:
            return reading.stop(End("expired" if error.code == "not_found" and self._seen else error.code))
        self._tick()
        return []

    async def _emit(self, events: list[Event]) -> None:
        outlet = self._outlet
        self._count(events)
        is_over = self._why in ("now", "idle", "closed")
        if self._resumed and is_over and not outlet.started and _only_marks(events):
            return  # a 204, which is what stops an EventSource
        pieces = self._dialect.encode(events)
        events.clear()  # let go of the page before waiting on the socket
        if not outlet.started:
            # A refused reader's connection must not idle in the place of one that could be served.
            await outlet.start(self._request_id, closes=self._why == "stream_limit")
            pieces.insert(0, self._dialect.opening())
        if pieces:
            written = await outlet.write(pieces, self._dialect.address)
            self._replica.metrics.bytes_out += written

    def _count(self, events: list[Event]) -> None:
        metrics = self._replica.metrics
        for event in events:
            if isinstance(event, Frames):
                metrics.frames_out += len(event.entries)
                self._heard_at = time.monotonic()
            elif isinstance(event, Gap):
                metrics.gaps.inc()
            elif isinstance(event, Reset):
                metrics.resets.inc()
            elif isinstance(event, End | Retry):
                self._why = event.reason

    # Time.

    def _tick(self) -> None:
        """Do what is due, and set the reader's one timer for what comes next."""
        now, settings = time.monotonic(), self._replica.settings
        reading, outlet = self._reading, self._outlet
        if self._timer:
            self._timer.cancel()
        stalls_at = outlet.wrote_at + settings.stall_timeout if outlet.sending else math.inf
        waits_on_bare = reading.horizon and reading.horizon.bare and reading.until in ("idle", "turn")
        gives_up_at = self._heard_at + settings.turn_timeout if waits_on_bare else math.inf
        if now >= stalls_at:
            return outlet.drop("stalled")
        if now >= self._expires_at:
            self.stop(End("token_expired"))
        if now >= gives_up_at:
            if self._idle:
                self.stop(End("timeout"))
            gives_up_at = now + 1
        if now >= self._read_at:
            self.recheck()
        if times := [
            at for at in (stalls_at, self._expires_at, gives_up_at, self._read_at) if now < at < math.inf
        ]:
            self._timer = asyncio.get_running_loop().call_later(min(times) - now + 0.001, self._tick)

    def _wake(self) -> None:
        idle, self._idle = self._idle, None
        if idle and not idle.done():
            idle.set_result(None)

    def _log(self) -> None:
        why = self._outlet.dropped or self._why
        self._replica.metrics.stream_ends.labels(why).inc()
        facts = {
            "request_id": self._request_id,
            "session": self._session,
            "dialect": self._dialect.name,
            "reason": why,
            "offset": int(self._reading.position or 0),
            "seconds": round(time.monotonic() - self._opened_at, 3),
        }
        logger.info("Stream ended", extra={"facts": facts})


def _only_marks(events: list[Event]) -> bool:
    return all(isinstance(event, Live | End) for event in events)
