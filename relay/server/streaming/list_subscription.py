"""The subscription to the list of sessions. It yields states, so only a session's latest change is kept.

A session is overdue if its state cannot be read, as when its Cluster shard is down. The subscription goes on
with the other sessions, and keeps asking for that one. Meanwhile every event has the cursor from before the
first overdue change, so a client that resumes on another replica still gets that session.
"""

import asyncio
from collections.abc import Collection, Iterable
from typing import Literal

from relay.protocol.errors import RelayError
from relay.protocol.offsets import Position
from relay.protocol.reads.stream_events import (
    End,
    ListEvent,
    ListMarker,
    Retry,
    SessionChange,
    SessionsChanged,
)
from relay.server.streaming.list_feed import POLL_SECONDS, ListFeed
from relay.server.streaming.list_states import ListUpdate
from relay.server.streaming.subscription import DirectSink, Subscription

_MAX_QUEUED = 2000
_RETRY_SECONDS = 0.5
_CURSOR_EVERY_CHANGES = 1000
"""After this many changes to other sessions, a reader gets a newer cursor, before its own is trimmed."""


class ListSubscription(Subscription[ListEvent]):
    session = "*"

    def __init__(self, feed: ListFeed, patterns: Collection[str], cursor: Position | None) -> None:
        """Without a cursor, it starts at the latest change."""
        super().__init__()
        self.patterns = patterns
        self._feed, self._cursor = feed, None if cursor is None else int(cursor)
        self._phase: Literal["new", "catching up", "live", "ended"] = "new"
        self._queued: dict[str, ListUpdate] = {}
        """What the feed has offered and the consumer has not taken, by session."""
        self._overdue: dict[str, ListUpdate] = {}
        self._cursor_before_overdue = 0
        self._retry_task: asyncio.Task[None] | None = None
        self._changes_read_at_last_event = feed.changes_read

    @property
    def offset(self) -> int:
        return self._cursor or 0

    @property
    def has_ended(self) -> bool:
        return self._phase == "ended"

    def open(self, sink: DirectSink) -> None:
        self._feed.subscribe(self)

    def close(self) -> None:
        if self._retry_task:
            self._retry_task.cancel()
        self._feed.unsubscribe(self)

    def offer(self, update: ListUpdate) -> None:
        if not update.session or max(len(self._queued), len(self._overdue)) >= _MAX_QUEUED:
            self._queued = {"": ListUpdate(update.offset, "")}
        else:
            self._queued.pop(update.session, None)  # This keeps the queue in the order of the log.
            self._queued[update.session] = update
        self.wake()

    def tick(self) -> None:
        if self._needs_newer_cursor:
            self.wake()

    @property
    def _resume_cursor(self) -> int:
        """Where a client can resume and miss nothing."""
        return self._cursor_before_overdue if self._overdue else self.offset

    @property
    def _needs_newer_cursor(self) -> bool:
        is_old = self._feed.changes_read > self._changes_read_at_last_event + _CURSOR_EVERY_CHANGES
        return is_old and (self._feed.position or 0) > self.offset

    def _is_ready(self) -> bool:
        return self._phase != "live" or bool(self._queued)

    async def _read(self) -> list[ListEvent]:
        if self._phase == "new":  # The response starts at once, even if Redis is down.
            self._phase = "catching up"
        elif self._phase == "catching up":
            try:
                return await self._catch_up()
            except RelayError:
                await asyncio.sleep(POLL_SECONDS)
        elif self._queued:
            return self._take_queued()
        elif self._needs_newer_cursor:
            return [self._move_to("cursor", self._feed.position or 0)]
        return []

    def _end(self, event: End | Retry) -> list[ListEvent]:
        self._phase = "ended"
        return [event]

    async def _catch_up(self) -> list[ListEvent]:
        """Take the next step through the backlog. The feed offers what follows it, and may repeat some."""
        feed = self._feed
        await feed.start()
        if self._cursor is None:
            return [self._go_live(await feed.latest_offset())]
        if (step := await feed.backlog.step(self._cursor, self.patterns)) is None:
            latest = await feed.latest_offset()
            return [self._move_to("reset", latest), self._go_live(latest)]
        events = self._advance(await feed.states.read_shared(step.changes))
        self._cursor = step.cursor
        return [*events, self._go_live(step.cursor)] if step.is_last else events

    def _go_live(self, offset: int) -> ListMarker:
        self._phase = "live"
        return self._move_to("live", offset)

    def _take_queued(self) -> list[ListEvent]:
        queued, self._queued = self._queued, {}
        # A reset always counts, because after a failover it may have a lower offset than the lost changes.
        new = [
            update
            for update in queued.values()
            if not update.session or update.offset > self.offset or self._is_overdue(update)
        ]
        if new:
            self._changes_read_at_last_event = self._feed.changes_read
        return self._advance(new)

    def _advance(self, updates: Iterable[ListUpdate]) -> list[ListEvent]:
        """Move the cursor past these updates, and return the events of those whose state was read."""
        events: list[ListEvent] = []
        changes: list[SessionChange] = []
        for update in updates:
            offset, session, document, is_unread = update
            if not session:
                events += [SessionsChanged(changes), self._move_to("reset", offset)]
                changes = []
            elif is_unread:
                self._cursor_before_overdue, self._overdue[session] = self._resume_cursor, update
                self._cursor = max(self.offset, offset)
            else:
                self._overdue.pop(session, None)
                self._cursor = cursor = max(self._cursor or 0, offset)
                cursor = self._cursor_before_overdue if self._overdue else cursor
                changes.append(SessionChange(cursor, session, document))
        if changes:
            events.append(SessionsChanged(changes))
        if self._overdue and (self._retry_task is None or self._retry_task.done()):
            self._retry_task = asyncio.create_task(self._retry_overdue())
        return events

    def _move_to(self, kind: Literal["live", "reset", "cursor"], offset: int) -> ListMarker:
        self._cursor, self._changes_read_at_last_event = offset, self._feed.changes_read
        if kind == "reset":  # The client will list every session again.
            self._overdue.clear()
        return ListMarker(kind, self._resume_cursor)

    def _is_overdue(self, update: ListUpdate) -> bool:
        return update.session in self._overdue and self._overdue[update.session].offset == update.offset

    async def _retry_overdue(self) -> None:
        while self._overdue:
            for update in await self._feed.states.read([*self._overdue.values()], timeout=None):
                # If a later change or a reset has come during the read, that one counts.
                if not update.is_unread and self._is_overdue(update) and "" not in self._queued:
                    self._queued.setdefault(update.session, update)
                    self.wake()
            await asyncio.sleep(_RETRY_SECONDS)
