"""One reader's way through a log: pages and batches in, events out.

The rules:
- History is what the log held at the first page. Its end is the horizon, and `Live` marks it.
- Only a page, which is one atomic read, can bring a `Gap` or a `Reset` for the cursor.
- A batch from a feed counts only if it joins on to the position. Otherwise the reader needs a page.
"""

from bisect import bisect_right
from collections.abc import Sequence
from operator import attrgetter
from typing import Literal

import msgspec

from relay.protocol import cursors, turns
from relay.protocol.compaction import Compactor
from relay.protocol.entries import Batch, Entry, Page, Session
from relay.protocol.offsets import Position

Until = Literal["now", "idle", "turn", "closed"]

_position = attrgetter("position")


class Frames(msgspec.Struct):
    entries: Sequence[Entry]


class Live(msgspec.Struct):
    position: Position
    session: Session


class Gap(msgspec.Struct):
    after: Position
    through: Position


class Reset(msgspec.Struct):
    pass


class Invalid(msgspec.Struct):
    position: Position
    reason: str


class End(msgspec.Struct):
    reason: str


class Retry(msgspec.Struct):
    """The stream stops early, and the client should come back."""

    reason: str
    detail: str


Event = Frames | Live | Gap | Reset | Invalid | End | Retry


class Reading:
    __slots__ = ("_compactor", "_skipped", "_trusted_from", "before", "ended", "horizon", "live", "position",
                 "stale", "until")  # fmt: skip

    def __init__(
        self, after: Position | None, until: Until, *, compact: bool = False, trusted_from: int = 0
    ) -> None:
        """`after` None is the tail. A cursor below `trusted_from` that is no entry means the start."""
        self.position = after
        self.until = until
        self.before: Position | None = None
        """If set, the last position to send."""
        self.horizon: Session | None = None
        self.live = False
        self.ended = False
        self.stale = True
        """Whether the log may hold more than the feed will offer."""
        self._compactor = Compactor() if compact else None
        self._trusted_from = trusted_from
        self._skipped = False

    def page(self, page: Page) -> list[Event]:
        """Take a page read at `position`."""
        session, events = page.session, list[Event]()
        self.position = page.after
        self.stale = True
        verdict = cursors.check(page.after, page.extent)
        trusted, self._trusted_from = page.after >= self._trusted_from, 0
        if verdict == "reset" or (verdict == "gap" and page.after and not trusted):
            self._flush()
            self.position, self.horizon, self.live = 0, None, False
            return [Reset()] if trusted else []
        if self.horizon is None:
            self.horizon = session
        elif not self.live and session.tail < self.horizon.tail:
            self.horizon = None  # a failover took the end of history
            return []
        if verdict == "gap":
            events += [*self._flush(), Gap(page.after, page.extent.removed)]
            self.position, self._skipped = page.extent.removed, True
        events += self._advance(page.entries)
        if self.position >= session.tail and not self.ended:
            self.stale = False
            # Entries decide when a stream stops, unless the one that would have is gone.
            idle = self.until == "idle" or (self.until == "turn" and self._skipped)
            if idle and session.turn <= 0 and not session.bare:
                events.append(self._end(self.until))
            elif session.closed:
                events.append(self._end("closed"))
        return events

    def batch(self, batch: Batch) -> list[Event]:
        """Take what a feed offers. An empty batch says where the feed found the tail."""
        position = self.position
        if position is None or not self.live:
            self.stale = True
            return []
        known = bisect_right(batch.entries, position, key=_position)
        if position == (batch.entries[known - 1].position if known else batch.prev):
            self.stale = self.stale and not batch.entries
            return self._send(batch.entries[known:])
        if not batch.entries or batch.last > position:
            self.stale = True
        return []

    def stop(self, event: End | Retry) -> list[Event]:
        """Stop for a reason outside the log."""
        self.ended = True
        return [*self._flush(), event]

    def _advance(self, entries: Sequence[Entry]) -> list[Event]:
        if self.live:
            return self._send(entries)
        assert self.horizon is not None
        edge = self.horizon.tail if self.before is None else min(self.before, self.horizon.tail)
        count = bisect_right(entries, edge, key=_position)
        events = self._send(entries[:count])
        assert self.position is not None
        if self.ended or (self.position < edge and count == len(entries)):
            return events
        events += self._flush()
        if self.before is not None:
            return [*events, self._end("now")]
        self.live = True
        events.append(Live(self.position, self.horizon))
        if self.until == "now" or (self.until == "idle" and self.horizon.turn <= 0):
            return [*events, self._end(self.until)]
        return events + self._send(entries[count:])

    def _send(self, entries: Sequence[Entry]) -> list[Event]:
        events: list[Event] = []
        stops = self.until == "turn" or (self.until == "idle" and self.live)
        notable = (turns.HOLE, turns.INVALID, turns.END) if stops else (turns.HOLE, turns.INVALID)
        start = 0
        for index in [index for index, entry in enumerate(entries) if entry.mark in notable]:
            entry = entries[index]
            if entry.mark == turns.END:
                return [*events, *self._frames(entries[start : index + 1]), self._end(self.until)]
            events += [*self._frames(entries[start:index]), *self._flush()]
            if entry.mark == turns.HOLE:
                events.append(Gap(self.position or 0, entry.position))
            else:
                events.append(Invalid(entry.position, entry.frame.decode()))
            self.position, start = entry.position, index + 1
        return events + self._frames(entries[start:])

    def _frames(self, entries: Sequence[Entry]) -> list[Event]:
        if entries:
            self.position = entries[-1].position
        if self._compactor and not self.live:
            entries = self._compactor.add(entries)
        return [Frames(entries)] if entries else []

    def _flush(self) -> list[Event]:
        held = self._compactor.flush() if self._compactor else []
        return [Frames(held)] if held else []

    def _end(self, reason: str) -> End:
        self.ended = True
        return End(reason)
