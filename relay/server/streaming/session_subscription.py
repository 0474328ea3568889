"""The subscription to one session, for every dialect.

It pages through the log at its reader's pace until it reaches its feed's position. From then on, each new
batch takes the first of these ways that is open:

1. The subscription's broadcast group writes it, without calling the subscription at all.
2. The sink sends it directly, and the subscription joins a group if it can.
3. It goes into the inbox, and the subscription yields it when the consumer asks.

If the inbox overflows, the subscription goes back to pages. So its memory is bounded and no frame is lost.
"""

import math
import time
from collections.abc import Callable, Coroutine

from relay.protocol.reads.entries import Batch
from relay.protocol.reads.reading import Reading
from relay.protocol.reads.stream_events import End, Event, Frames, Retry
from relay.server.streaming import bare
from relay.server.streaming.broadcast import MAX_WRITE_BYTES, BroadcastGroup, can_send_directly
from relay.server.streaming.catch_up import CatchUp
from relay.server.streaming.streams import Streams
from relay.server.streaming.subscription import DirectSink, Subscription
from relay.server.streaming.timers import DeadlineTimer

_MAX_INBOX_BYTES = 512 * 1024
_BATCH_OVERHEAD_BYTES = 100
_MORE_REQUESTS_SECONDS = 0.15
"""How long a chat response waits, after the agent's first request, for others that belong with it."""


class _Inbox:
    """The batches that the feed has offered while the consumer was busy."""

    __slots__ = ("_size", "batches")

    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self._size = 0

    def put(self, batch: Batch, streams: Streams) -> bool:
        """If there is no room, drop every batch and return False. The log still has their entries."""
        size = self._size + batch.size
        needs_memory = batch.reservation is None and size > MAX_WRITE_BYTES
        if (needs_memory and not streams.has_memory(batch.weight)) or (
            self._size and size > _MAX_INBOX_BYTES
        ):
            # The empty batch forces another read, even if a page that is on its way ends at the old tail.
            self.batches, self._size = [Batch(batch.last, [])], 0
            return False
        if batch.reservation is None:
            batch.count_in(streams.count_memory(0))
        self.batches.append(batch)
        self._size = size + _BATCH_OVERHEAD_BYTES
        return True

    def take(self) -> list[Batch]:
        batches, self.batches, self._size = self.batches, [], 0
        return batches


class SessionSubscription(Subscription[Event]):
    __slots__ = ("_catch_up", "_feed", "_group", "_inbox", "_last_frame_at", "_must_recheck", "_reading",
                 "_sink", "_streams", "_timer", "session")  # fmt: skip

    def __init__(
        self,
        streams: Streams,
        session: str,
        reading: Reading,
        *,
        wait: float | None = None,
        last_turns: int | None = None,
    ) -> None:
        """`wait` is the seconds to wait for a missing session. Without it, asking for events raises."""
        super().__init__()
        self.session, self._streams, self._reading = session, streams, reading
        self._catch_up = CatchUp(streams, session, wait, last_turns)
        self._inbox, self._timer = _Inbox(), DeadlineTimer()
        self._group: BroadcastGroup | None = None
        self._must_recheck = False
        self._last_frame_at = time.monotonic()

    @property
    def offset(self) -> int:
        return int((self._group.position if self._group else self._reading.position) or 0)

    @property
    def has_ended(self) -> bool:
        return self._reading.ended

    def open(self, sink: DirectSink) -> None:
        self._sink = sink
        self._feed = self._streams.feeds.subscribe(self.session, self)
        if self._reading.position:
            self._streams.metrics.resumes.inc()

    def close(self) -> None:
        self.leave_group()
        self._timer.cancel()
        self._streams.feeds.unsubscribe(self.session, self)

    def wake(self) -> None:
        self.leave_group()  # The consumer is about to write, so the group must not.
        super().wake()

    # The feed calls these three methods. `Subscriber` describes them.

    def offer(self, batch: Batch, now: float) -> int:
        reading = self._reading
        if self._waiter is not None and batch.prev == reading.position:
            if reading.live and can_send_directly(batch) and (written := self._sink.try_send(batch)):
                reading.position, self._last_frame_at = batch.last, now
                if target := self._sink.broadcast_target(self.leave_group):
                    self._group = self._feed.add_to_group(self, *target, batch.last, now)
                return written
            if not batch.entries and self._catch_up.retry_at == math.inf:
                return 0  # The feed has only confirmed our position.
        if not self._inbox.put(batch, self._streams):
            if reading.live and not reading.needs_page:
                self._streams.metrics.slow_readers.inc()
            reading.needs_page = True
        self.wake()
        return 0

    def recheck(self) -> None:
        self._must_recheck = True
        self.wake()

    def leave_group(self) -> None:
        if group := self._group:
            self._reading.position, self._last_frame_at = group.position, group.last_frame_at
            self._group = None
            self._sink.leave_broadcast(group.format)
            self._feed.remove_from_group(self, group)

    def _is_ready(self) -> bool:
        return bool(self._inbox.batches) or self._reading.needs_page or self._must_recheck

    async def _read(self) -> list[Event]:
        reading, events = self._reading, list[Event]()
        if self._inbox.batches and (reading.live or not reading.needs_page):
            for batch in self._inbox.take():
                if not reading.ended:
                    events += reading.batch(batch)
            # A batch shows that Redis is back, so a read that has failed need not wait for its retry.
            self._must_recheck |= self._catch_up.retry_at < math.inf
            self._note_frames(events)
        elif reading.needs_page or self._must_recheck:
            self._must_recheck = False
            events = await self._catch_up.read(reading)
            self._note_frames(events)
            self._check_deadlines()
        return events

    def _end(self, event: End | Retry) -> list[Event]:
        return self._reading.stop(event)

    def _note_frames(self, events: list[Event]) -> None:
        if any(isinstance(event, Frames) for event in events):
            self._last_frame_at = time.monotonic()

    def _check_deadlines(self) -> None:
        """Give up on a silent writer or retry a failed read if it is time, and set the timer again."""
        self.leave_group()  # This brings `_last_frame_at` up to date.
        now, retry_at = time.monotonic(), self._catch_up.retry_at
        give_up_at = self._last_frame_at + bare.silence_limit(
            self._reading, self._streams.settings.turn_timeout
        )
        if now >= give_up_at:
            if self._waiter:  # A consumer that is busy may have frames still to read.
                self.stop(End("timeout"))
            give_up_at = now + 1
        if now >= retry_at:
            self.recheck()
            retry_at = math.inf
        self._timer.set(min(give_up_at, retry_at), self._check_deadlines)


class ChatSubscription(SessionSubscription):
    """Ends with `End("asked")` when the agent waits for an answer, as a chat client's response must."""

    __slots__ = ("_has_pending_requests", "_pause_timer")

    def __init__(
        self, streams: Streams, session: str, reading: Reading, has_pending_requests: Callable[[], bool]
    ) -> None:
        """`has_pending_requests` says whether the client has a request to answer in the events so far."""
        super().__init__(streams, session, reading)
        self._has_pending_requests, self._pause_timer = has_pending_requests, DeadlineTimer()

    def __anext__(self) -> Coroutine[None, None, list[Event]]:
        if not self._has_pending_requests():
            self._pause_timer.cancel()
        elif self._reading.live:  # In history, the answer may be on the next page.
            self._pause_timer.set(time.monotonic() + _MORE_REQUESTS_SECONDS, self._pause)
        return super().__anext__()

    def close(self) -> None:
        self._pause_timer.cancel()
        super().close()

    def _pause(self) -> None:
        if self._has_pending_requests():
            self.stop(End("asked"))
