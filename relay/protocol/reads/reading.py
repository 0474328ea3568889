"""One reader's way through a log: pages and batches go in, and events come out.

The rules:
- History is what the log held when the first page was read. Its end is the horizon, and `Live` marks it.
- Only a page, which is one atomic read, can show that the cursor needs a `Gap` or a `Reset`.
- A batch from a feed counts only if it follows on from the position. Otherwise the reader needs a page.
- The position moves with the events that are returned, so the caller must write all of those. A caller that
  sends a batch by a faster way sets `position` itself.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import attrgetter
from typing import Literal

import msgspec

from relay.protocol import turns
from relay.protocol.offsets import Position
from relay.protocol.reads import cursors
from relay.protocol.reads.columns import marks_of
from relay.protocol.reads.compaction import MAX_TEXT_BYTES, Compactor
from relay.protocol.reads.entries import Batch, Entry, Extent, Page, Session
from relay.protocol.reads.stream_events import End, Event, Frames, Gap, Invalid, Live, Reset, Retry

Until = Literal["now", "idle", "turn", "closed"]

_position = attrgetter("position")
_NOT_FRAMES = re.compile(b"[%b]" % re.escape(turns.HOLE + turns.INVALID))
_NOT_FRAMES_OR_ENDINGS = re.compile(b"[%b]" % re.escape(turns.HOLE + turns.INVALID + turns.END))


class OneTurn(msgspec.Struct, frozen=True):
    """Limits a stream to one turn, which starts after the position `after`."""

    id: int
    after: Position


class Reading:
    __slots__ = (
        "_compactor",
        "_had_gap",
        "_only_turn",
        "_trusted_from",
        "before",
        "ended",
        "horizon",
        "live",
        "needs_page",
        "position",
        "until",
    )  # fmt: skip

    def __init__(
        self,
        after: Position | None,
        until: Until,
        *,
        before: Position | None = None,
        only: OneTurn | None = None,
        compact: bool = False,
        trusted_from: int = 0,
    ) -> None:
        """If `after` is None, the reader starts at the tail.

        A cursor below `trusted_from` that is not in the log means "from the start", and gives no `Reset`.
        """
        self.position = max(after or 0, only.after) if only else after
        self.until = until
        self.before = before
        self.horizon: Session | None = None
        """The session as it was at the first page."""
        self.live = False
        self.ended = False
        self.needs_page = True
        """Whether the log may hold more than the feed will offer."""
        self._only_turn = only
        self._compactor = Compactor() if compact else None
        self._trusted_from = trusted_from
        self._had_gap = False

    def page(self, page: Page) -> list[Event]:
        """Take a page read at `position`."""
        session, events = page.session, list[Event]()
        self.position = page.after
        self.needs_page = True
        verdict = cursors.check(page.after, page.extent)
        trusted, self._trusted_from = page.after >= self._trusted_from, 0
        if verdict == "reset" or (verdict == "gap" and page.after and not trusted):
            return self._start_again(announce=trusted)
        if self.horizon is None:
            self.horizon = session
        elif not self.live and session.tail < self.horizon.tail:
            self.horizon = None  # A failover has lost the end of history, so the next page sets it again.
            return []
        if verdict == "gap":
            events += self._gap(page.after, page.extent)
        events += self._advance(page.entries, page.shared)
        if self.position >= session.tail and not self.ended:
            self.needs_page = False
            # Usually a turn's ending stops the stream. If a gap took that entry, the state has to decide.
            idle = self.until == "idle" or (self.until == "turn" and self._had_gap)
            if self._is_past(session) or (idle and not session.open_turn and not session.bare):
                events.append(self._end(self.until))
            elif session.closed:
                events.append(self._end("closed"))
        return events

    def batch(self, batch: Batch) -> list[Event]:
        """Take a batch that a feed offers. An empty batch only says where the feed found the tail."""
        position = self.position
        if position is None or not self.live:
            self.needs_page = True
            return []
        known = bisect_right(batch.entries, position, key=_position)
        if position == (batch.entries[known - 1].position if known else batch.prev):
            self.needs_page = self.needs_page and not batch.entries
            return self._events_of(batch.entries[known:], batch)
        if not batch.entries or batch.last > position:
            self.needs_page = True
        return []

    def stop(self, event: End | Retry) -> list[Event]:
        """Stop for a reason outside the log."""
        self.ended = True
        return [*self._flush(), msgspec.structs.replace(event, position=self.position or 0)]

    def _start_again(self, *, announce: bool) -> list[Event]:
        self._flush()
        start = self._only_turn.after if self._only_turn else 0
        is_lost = self._only_turn is not None and self.position == start
        reset = Reset(self.position or 0)
        self.position, self.horizon, self.live = start, None, False
        return [*([reset] if announce else []), *([self._end(self.until)] if is_lost else [])]

    def _gap(self, after: Position, extent: Extent) -> list[Event]:
        self.position, self._had_gap = extent.removed, True
        through = extent.removed if self.before is None else min(extent.removed, self.before - 1)
        # A range that ends before the session began has lost nothing.
        has_lost = after < through and (through == extent.removed or through >= extent.first)
        return [*self._flush(), *([Gap(after, through)] if has_lost else [])]

    def _is_past(self, session: Session) -> bool:
        """Whether the stream is limited to a turn that is no longer running."""
        return self._only_turn is not None and session.open_turn != self._only_turn.id

    def _advance(self, entries: Sequence[Entry], batch: Batch | None) -> list[Event]:
        """The events of a page's entries, with `Live` at the place where history ends."""
        if self.live:
            return self._events_of(entries, batch)
        horizon = self.horizon
        assert horizon is not None
        count = bisect_right(entries, horizon.tail, key=_position)
        if self.before is not None:
            count = min(count, bisect_left(entries, self.before, key=_position))
        events = self._events_of(entries[:count], batch)
        assert self.position is not None
        edge = horizon.tail if self.before is None else min(self.before - 1, horizon.tail)
        if self.ended or (self.position < edge and count == len(entries)):
            return events
        events += self._flush()
        if self.before is not None:
            return [*events, self._end("now")]
        if self._only_turn and horizon.last_turn != self._only_turn.id:  # `Live` would reveal another turn.
            return [*events, self._end(self.until)]
        self.live = True
        # The session's pending requests may be large, so the reader does not keep them.
        self.horizon = Session(horizon.tail, horizon.last_turn, horizon.phase, horizon.bare)
        events.append(Live(self.position, horizon))
        if self.until == "now" or (self.until == "idle" and not horizon.open_turn):
            return [*events, self._end(self.until)]
        return events + self._events_of(entries[count:], batch)

    def _events_of(self, entries: Sequence[Entry], batch: Batch | None) -> list[Event]:
        """Runs of frames, split at each entry that is no frame, up to an ending that stops the stream."""
        if (only := self._only_turn) and entries and not _belongs_to(only.id, entries[0]):
            return [self._end(self.until)]
        events: list[Event] = []
        stops = only or self.until == "turn" or (self.until == "idle" and self.live)
        start = 0
        for found in (_NOT_FRAMES_OR_ENDINGS if stops else _NOT_FRAMES).finditer(marks_of(entries)):
            entry = entries[index := found.start()]
            if entry.mark == turns.END:
                return [*events, *self._frames(entries[start : index + 1], batch), self._end(self.until)]
            events += [*self._frames(entries[start:index], batch), *self._flush()]
            if entry.mark == turns.HOLE:
                events.append(Gap(self.position or 0, entry.position))
            else:
                events.append(Invalid(entry.position, entry.frame.decode()))
            self.position, start = entry.position, index + 1
        return events + self._frames(entries[start:], batch)

    def _frames(self, entries: Sequence[Entry], batch: Batch | None) -> list[Event]:
        if not entries:
            return []
        after, self.position = self.position or 0, entries[-1].position
        if self._compactor is None or self.live or (batch and batch.size > MAX_TEXT_BYTES):
            return [*self._flush(), Frames(entries, batch, after)]
        return [Frames(joined)] if (joined := self._compactor.add(entries)) else []

    def _flush(self) -> list[Event]:
        """The text that the compactor still holds back."""
        held = self._compactor.flush() if self._compactor else []
        return [Frames(held)] if held else []

    def _end(self, reason: str) -> End:
        self.ended = True
        return End(reason, self.position or 0)


def _belongs_to(turn: int, entry: Entry) -> bool:
    return entry.turn == (-turn if entry.mark == turns.END else turn)
