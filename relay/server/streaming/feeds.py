"""One feed for each watched session. It receives new entries once, and offers them to all its subscribers.

The log is the truth, and a live message is only a shortcut. A feed checks the log's tail when Redis
acknowledges its channel, and when a message has no entries. It reads the log if that check shows news, if a
message does not follow on from its position, and if the slow sweep finds it behind. So a lost message only
delays a frame.
"""

import asyncio
import contextlib
import math
import random
import time
from collections import OrderedDict
from itertools import compress, islice

from relay.protocol.errors import RelayError, is_retryable
from relay.protocol.offsets import Position
from relay.protocol.reads import cursors
from relay.protocol.reads.entries import Batch, Session
from relay.server.metrics import Metrics
from relay.server.streaming.bare import Poller
from relay.server.streaming.broadcast import BroadcastGroup, Subscriber, WireFormat, Write
from relay.server.streaming.timers import DeadlineTimer
from relay.store import LiveMessage, Pager, Store

_SWEEP_SECONDS = 5.0
_FEEDS_PER_SWEEP = 200
"""This caps the cost of a sweep, so with many feeds each one is checked less often."""
_OVERDUE_RECHECK_SECONDS = 0.5
_COALESCE_FROM_SUBSCRIBERS = 16
"""With this many subscribers, it pays to join the messages that arrive together into one batch."""


class Feed:
    __slots__ = ("_coalescing", "_feeds", "_groups", "_must_read", "_pager", "_read_at", "_read_task",
                 "_timer", "_turn_due_at", "_ungrouped", "position", "session",
                 "subscriber_count")  # fmt: skip

    def __init__(self, feeds: "Feeds", session: str) -> None:
        self.session = session
        self.subscriber_count = 0
        self.position: Position | None = None
        self._ungrouped: dict[Subscriber, None] = {}
        self._groups: dict[WireFormat, BroadcastGroup] = {}
        self._feeds = feeds
        self._pager: Pager | None = None
        self._read_task: asyncio.Task[None] | None = None
        self._must_read = False
        self._timer = DeadlineTimer()
        self._read_at = math.inf
        self._turn_due_at = math.inf
        """When the running turn is overdue. The feed ends it then, without waiting for the scheduler."""
        self._coalescing: list[Batch] | None = None

    @property
    def is_reading(self) -> bool:
        return self._read_task is not None

    def on_message(self, message: LiveMessage | None) -> None:
        if self in self._feeds.poller.feeds:
            return self.refresh()
        if message is None:
            return self.refresh() if self.is_reading else self._feeds.check_tail(self)
        batch = message.batch
        # A feed that has no position yet can start anywhere, since each subscriber checks what it is offered.
        if batch.prev != self.position and self.position is not None:
            return self.refresh()
        self.position = batch.last
        if self._coalescing:
            self._coalescing.append(batch)
        elif self.subscriber_count < _COALESCE_FROM_SUBSCRIBERS:
            self._offer(batch)
        else:  # A replica that falls behind then writes to each socket less often, and so catches up.
            self._coalescing = [batch]
            asyncio.get_running_loop().call_soon(self._offer_coalesced)
        self._expect_turn_end_in(message.due_in)

    def on_tail(self, asked_at: Position | None, session: Session | None) -> None:
        """Take what `Feeds.check_tail` has found. `asked_at` was the feed's position before that read."""
        if session is None or session.is_overdue or asked_at not in (None, session.tail):
            return self.refresh()
        self._take(asked_at, session, Batch(session.tail, []))
        if self._must_read:
            self.refresh()

    def add(self, subscriber: Subscriber) -> None:
        self.subscriber_count += 1
        self._ungrouped[subscriber] = None

    def remove(self, subscriber: Subscriber) -> None:
        """The subscriber must have left its group."""
        self.subscriber_count -= 1
        del self._ungrouped[subscriber]

    def add_to_group(
        self, subscriber: Subscriber, format: WireFormat, write: Write, position: Position, now: float
    ) -> BroadcastGroup:
        """Only for a subscriber that has just sent the batch on offer. Every group is at that position."""
        del self._ungrouped[subscriber]
        group = self._groups.setdefault(format, BroadcastGroup(format, position, now))
        group.members[subscriber] = write
        return group

    def remove_from_group(self, subscriber: Subscriber, group: BroadcastGroup) -> None:
        del group.members[subscriber]
        self._ungrouped[subscriber] = None
        if not group.members:
            del self._groups[group.format]

    def refresh(self) -> None:
        """Read the log soon, and offer what is new."""
        self._must_read = True
        if self._read_task is None and self.subscriber_count:
            self._read_task = asyncio.create_task(self._read())

    def close(self) -> None:
        self._timer.cancel()
        if self._read_task:
            self._read_task.cancel()
            self._read_task = None  # A task that never started would not clear this itself.

    def _offer_coalesced(self) -> None:
        if batches := self._coalescing:
            self._coalescing = None
            self._offer(Batch(batches[0].prev, [entry for batch in batches for entry in batch.entries]))

    def _offer(self, batch: Batch) -> None:
        now, served, size = time.monotonic(), 0, 0
        ungrouped: list[Subscriber] = [*self._ungrouped]
        for group in [*self._groups.values()]:
            count = len(group.members)
            if written := group.send(batch, now):
                served += count
                size += count * written
            else:
                ungrouped += group.dissolve()
        for subscriber in ungrouped:
            if written := subscriber.offer(batch, now):
                served += 1
                size += written
        if batch.entries:
            metrics = self._feeds.metrics
            metrics.frames_out += served * len(batch.entries)
            metrics.bytes_out += size
            metrics.delay.observe(max(0.0, time.time() - int(batch.entries[0].position) / 1e6))

    async def _read(self) -> None:
        try:
            while self._must_read:
                self._must_read = False
                await self._read_page()
        except RelayError as error:
            if is_retryable(error):
                # Usually the channel is subscribed again before this, and that causes a read too.
                self._refresh_in(random.uniform(1, 3))
            else:
                self.position = 0
                self._feeds.poller.update(self, None)
                self._recheck_subscribers()
        finally:
            self._read_task = None
        if self._must_read:
            self._refresh_in(0.1)

    async def _read_page(self) -> None:
        after = self.position
        self._pager = self._pager or self._feeds.store.log.pager(self.session, recent=True)
        page = await self._pager.read(after)
        session = page.session
        self._feeds.poller.update(self, session)
        if after is not None and page.entries and cursors.check(after, page.extent) == "ok":
            self._take(after, session, page.shared or Batch(after, page.entries))
        else:
            self._take(after, session, Batch(session.tail, []))
        if session.closed and not self._must_read:
            self._recheck_subscribers()
        if session.is_overdue:
            with contextlib.suppress(RelayError):  # The feed looks again in a moment.
                await self._feeds.store.log.settle(self.session)

    def _take(self, after: Position | None, session: Session, batch: Batch) -> None:
        """Offer what a read from `after` has found.

        An empty batch only names the tail. A subscriber that is elsewhere then reads the log itself.
        """
        # If a live message has moved the feed on during the read, the batch is out of date.
        if self.position == after:
            self.position = batch.last
            self._offer_coalesced()
            self._offer(batch)
            self._expect_turn_end_in(_OVERDUE_RECHECK_SECONDS if session.is_overdue else session.due_in)
        self._must_read |= self.position is not None and self.position < session.tail
        if session.expires_in is not None and session.expires_in < 3600:
            self._refresh_in(session.expires_in)

    def _recheck_subscribers(self) -> None:
        for group in [*self._groups.values()]:
            group.dissolve()
        for subscriber in self._ungrouped:
            subscriber.recheck()

    def _expect_turn_end_in(self, seconds: float | None) -> None:
        self._turn_due_at = math.inf if seconds is None else time.monotonic() + seconds
        self._timer.set(self._turn_due_at, self._check_deadlines)

    def _refresh_in(self, seconds: float) -> None:
        self._read_at = min(self._read_at, time.monotonic() + seconds)
        self._timer.set(self._read_at, self._check_deadlines)

    def _check_deadlines(self) -> None:
        if (at := min(self._read_at, self._turn_due_at)) > time.monotonic():
            return self._timer.set(at, self._check_deadlines)
        self._read_at = self._turn_due_at = math.inf
        self.refresh()


class Feeds:
    """A replica's feeds. A feed exists for as long as its session has a subscriber."""

    def __init__(self, store: Store, metrics: Metrics) -> None:
        self.store = store
        self.metrics = metrics
        self.poller = Poller(self._refresh_those_behind)
        self._feeds: OrderedDict[str, Feed] = OrderedDict()
        self._to_check: dict[object, dict[Feed, None]] = {}
        """For each shard, the feeds whose tails its next read is for."""
        self._checking: set[asyncio.Task[None]] = set()
        metrics.feeds.set_function(lambda: len(self._feeds))

    def subscribe(self, session: str, subscriber: Subscriber) -> Feed:
        if (feed := self._feeds.get(session)) is None:
            feed = self._feeds[session] = Feed(self, session)
            self.store.log.subscribe(session, feed.on_message)
        feed.add(subscriber)
        return feed

    def unsubscribe(self, session: str, subscriber: Subscriber) -> None:
        feed = self._feeds[session]
        feed.remove(subscriber)
        if not feed.subscriber_count:
            del self._feeds[session]
            self.poller.feeds.discard(feed)
            self.store.log.unsubscribe(session)
            feed.close()

    def check_tail(self, feed: Feed) -> None:
        """Have the feed's `on_tail` called soon. Feeds that ask together share a read for each shard."""
        shard = self.store.log.shard_of(feed.session)
        if shard not in self._to_check:
            self._to_check[shard] = {}
            self._checking.add(task := asyncio.create_task(self._check_tails(shard)))
            task.add_done_callback(self._checking.discard)
        self._to_check[shard][feed] = None

    async def _check_tails(self, shard: object) -> None:
        asked = [(feed, feed.position) for feed in self._to_check.pop(shard)]
        found = await self.store.log.tails([feed.session for feed, _ in asked])
        for (feed, position), session in zip(asked, found, strict=True):
            if feed.subscriber_count:
                feed.on_tail(position, session)

    async def run_sweeper(self) -> None:
        """Finds the changes that no message announces, such as a stray XADD or a key that was removed."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            feeds = list(islice(self._feeds.values(), _FEEDS_PER_SWEEP))
            for feed in feeds:
                self._feeds.move_to_end(feed.session)
            await self._refresh_those_behind(feeds)
            found = await self.store.log.has_logs([feed.session for feed in feeds])
            for feed, has_log in zip(feeds, found, strict=True):
                if not has_log:
                    feed.refresh()

    async def _refresh_those_behind(self, feeds: list[Feed]) -> None:
        # A feed that is reading is left out, because the check fetches its next entry, which may be large.
        feeds = [feed for feed in feeds if not feed.is_reading]
        found = await self.store.log.has_entries_after([(feed.session, feed.position or 0) for feed in feeds])
        for feed in compress(feeds, found):
            feed.refresh()
