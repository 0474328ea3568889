"""Reads one session forwards, in pages of bounded size."""

from bisect import bisect_right
from typing import Any

from relay.protocol import turns
from relay.protocol.entries import Entry, Extent, Page
from relay.protocol.offsets import Position, from_entry_ids, to_entry_id
from relay.store.log import PAGE_BYTES, Log, next_count


class Pager:
    """XRANGE counts entries, not bytes. So each read learns where the large frames are, up to the tail,
    and the next page stops at the frame that fills it.
    """

    __slots__ = ("_count", "_large", "_log", "_session", "_sized", "_turn")

    def __init__(self, log: Log, session: str) -> None:
        self._log = log
        self._session = session
        self._count = 32
        self._sized: tuple[Position, Position] = (0, 0)
        self._large: tuple[str, list[tuple[int, ...]]] = ("", [])
        self._turn: tuple[Position, int] = (0, 0)

    async def read(self, after: Position | None, *, whole: bool = False) -> Page:
        """The page after `after`, or an empty one at the tail. `whole` adds what `Live` needs."""
        through, count = self._bounds(after)
        look, raw = await self._log.look(self._session, after, whole=whole, through=through, count=count)
        session = await self._log.describe(self._session, look, whole=whole)
        if after is None:
            return Page(session.tail, session, Extent(0, session.tail, True), [])
        self._sized = (max(after, look.unsized), session.tail)
        if look.large != self._large[0]:
            self._large = (look.large, [tuple(map(int, line.split())) for line in look.large.splitlines()])
        if len(raw) >= self._count or len(raw) > 8:
            self._count = next_count(raw)
        extent = look.extent(session.tail)
        return Page(
            after, session, extent, await self._entries(raw, after if extent.has_cursor else extent.removed)
        )

    def _bounds(self, after: Position | None) -> tuple[bytes, int]:
        start, end = self._sized
        if after is None or after >= end:
            return b"+", 1
        if after < start:
            return b"+", 8 if after else 1
        size, large = 0, self._large[1]
        for index in range(bisect_right(large, (after + 1,)), len(large)):
            size += large[index][1]
            if size >= PAGE_BYTES:
                return to_entry_id(large[index][0]), self._count
        return to_entry_id(end), self._count

    async def _entries(self, raw: list[Any], prev: Position) -> list[Entry]:
        entries: list[Entry] = []
        turn_text, scripted_turn = b"0", 0
        for position, (_, fields) in zip(from_entry_ids([each[0] for each in raw]), raw, strict=True):
            if len(fields) > 7 and fields[6] == b"mark" and fields[2] == b"prev":
                if fields[5] != turn_text:
                    turn_text, scripted_turn = fields[5], int(fields[5])
                entry = Entry(position, fields[1], scripted_turn, fields[7])
            else:
                turn = entries[-1].turn if entries else await self._turn_at(prev)
                frame = self._log.check_bare(fields)
                entry = Entry(position, frame.data, *turns.fold(turn, frame.mark, int(position)))
            if entry.mark == turns.PROMPT:
                entry.prev = entries[-1].position if entries else prev
            entries.append(entry)
        if entries:
            self._turn = (entries[-1].position, entries[-1].turn)
        return entries

    async def _turn_at(self, position: Position) -> int:
        known, turn = self._turn
        return turn if known == position else await self._log.turn_at(self._session, position)
