"""The pages of a session that have moved to the archive."""

import asyncio
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from operator import attrgetter

from relay.pacing import paced
from relay.protocol import turns
from relay.protocol.conversation.folded import FoldedTurn, PackedTurn
from relay.protocol.offsets import Position, decode_position
from relay.protocol.pausable import Pausable
from relay.protocol.reads.entries import Batch, Entry, Extent, Page, Session
from relay.store.bucket import layout
from relay.store.bucket.cache import SegmentCache
from relay.store.bucket.layout import Segment
from relay.store.bucket.segments import Block
from relay.store.log.memory import SharedFetches

_last, _position = attrgetter("last"), attrgetter("position")
_FOLDED_AHEAD = 4

# Finding a turn's start and reading the turn use the same block.
_entries_of = lru_cache(maxsize=2)(Block.entries)


class ArchivedPages:
    """A session's segments, as Redis listed them at one moment."""

    def __init__(
        self, cache: SegmentCache, shared_fetches: SharedFetches, session: str, first: int, listed: str | None
    ) -> None:
        self._cache, self._shared_fetches, self._session, self._first = cache, shared_fetches, session, first
        self._folder, self.segments = layout.folder_of(session, first), layout.parse_segments(listed)
        self.unfolded: set[Segment] = set()
        """The segments that were found to lack their folded turns."""

    async def page(self, after: Position, session: Session, room: int) -> Page | None:
        """For a cursor before the last archived offset. None if its segment is missing or damaged."""
        segment = self._following(after)
        if after < segment.after:  # The cursor check gives a gap or a reset, and another read follows.
            return Page(after, session, Extent(self._first, segment.after, False), [])
        if (blocks := await self._cache.blocks(self._folder, segment)) is None:
            return None
        block = blocks[bisect_right(blocks, after, key=_last)]
        entries, shared = await self._unpack(block)
        start = bisect_right(entries, after, key=_position)
        if after != (entries[start - 1].position if start else block.after):
            return Page(after, session, Extent(self._first, segment.after, False), [])
        entries = entries[start:]
        if block.unpacked > room:
            entries = entries[
                : bisect_right(list(accumulate(len(each.frame) for each in entries)), room) or 1
            ]
        return Page(after, session, Extent(self._first, 0, True), entries, shared)

    def fetch_ahead(self, after: Position) -> None:
        """A reader that has come through one segment to the next will want the one after that."""
        number = bisect_right(self.segments, after, key=_last)
        if after == self.segments[number].after and number + 1 < len(self.segments):
            self._cache.fetch(self._folder, self.segments[number + 1])

    def gap(self, after: Position, session: Session) -> Page:
        """A page that reports a gap, in place of a page that cannot be read."""
        segment = self._following(after)
        self._cache.report(self._session, self._folder, segment)
        return Page(after, session, Extent(self._first, segment.last, False), [])

    async def entry(self, position: Position) -> Entry | None:
        for segment in self.segments:
            holds_it = segment.after < position <= segment.last
            if holds_it and (blocks := await self._cache.blocks(self._folder, segment)):
                entries, _ = await self._unpack(blocks[bisect_left(blocks, position, key=_last)])
                return next((entry for entry in entries if entry.position == position), None)
        return None

    async def last_before(self, position: Position | None) -> Entry | None:
        """The last entry before `position`, perhaps without its frame. A damaged segment is skipped."""
        for segment in reversed(self.segments):
            if position is None or segment.last < position:
                return Entry(segment.last, b"", segment.turn, turns.OTHER, segment.after)
            blocks = await self._cache.blocks(self._folder, segment) if segment.after < position else None
            for block in reversed([each for each in blocks or () if each.after < position]):
                entries, _ = await self._unpack(block)
                if count := bisect_left(entries, position, key=_position):
                    return entries[count - 1]
        return None

    async def folded_start(self, turn: int, wanted: int) -> FoldedTurn | None:
        """As much of a turn as its first segment has. The caller will ask for `wanted` turns in all."""
        number = bisect_left(self.segments, turn, key=_last)
        found = await self._folded_turns(number) or []
        place = bisect_left(found, turn, key=attrgetter("id"))
        if place == len(found) or found[place].id != turn or self.segments[number].after >= turn:
            return None
        if wanted > place + 1:
            count = min(_FOLDED_AHEAD, (wanted - place) // len(found) + 1)
            for segment in set(self.segments[max(0, number - count) : number]) - self.unfolded:
                self._cache.fetch_folded_turns(self._folder, segment)
        folded = await paced(found[place].unpack())
        if place == 0:  # The first segment follows an offset only if a trim has taken the entries before it.
            folded.previous = abs(self.segments[number - 1].turn) if number else self.segments[0].after
        return folded

    async def all_folded(self, tail: int) -> list[FoldedTurn] | None:
        """Every turn of a log that ends at `tail`, if the segments have each of them whole and folded."""
        ends = [0, *(segment.last for segment in self.segments)]
        if ends[-1] != tail or ends[:-1] != [segment.after for segment in self.segments]:
            return None
        folded: list[FoldedTurn] = []
        for number in range(len(self.segments)):
            if not (found := await self._folded_turns(number)) or (folded and folded[-1].id == found[0].id):
                return None
            folded += await paced(_unpack_all(found))
        return [turn for turn in folded if turn.id]

    async def folded_after(self, cursor: Position) -> PackedTurn | None:
        """The folded stretch of a turn that begins exactly after the cursor, if there is one."""
        found = await self._folded_turns(bisect_right(self.segments, cursor, key=_last)) or []
        place = bisect_left(found, cursor, key=lambda each: decode_position(each.after))
        return found[place] if place < len(found) and decode_position(found[place].after) == cursor else None

    async def _folded_turns(self, number: int) -> list[PackedTurn] | None:
        if number == len(self.segments) or (segment := self.segments[number]) in self.unfolded:
            return None
        if (found := await self._cache.folded_turns(self._folder, segment)) is None:
            self.unfolded.add(segment)
        return found

    def _following(self, position: Position) -> Segment:
        return self.segments[bisect_right(self.segments, position, key=_last)]

    async def _unpack(self, block: Block) -> tuple[Sequence[Entry], Batch | None]:
        if not block.is_large:
            return _entries_of(block), None

        async def fetch() -> Batch:
            return Batch(block.after, await asyncio.to_thread(block.entries))

        batch = await self._shared_fetches.get((self._session, block.last), block.unpacked, fetch)
        return batch.entries, batch


def _unpack_all(found: list[PackedTurn]) -> Pausable[list[FoldedTurn]]:
    folded = []
    for packed in found:
        folded.append((yield from packed.unpack()))
        yield
    return folded
