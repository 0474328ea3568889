"""The one reader of entries. It hides from streams, history and workers where an entry is kept."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

from relay.protocol import jsontext, turns
from relay.protocol.offsets import Position, decode_position, from_entry_id, offsets_of, to_entry_id
from relay.protocol.reads.columns import Columns
from relay.protocol.reads.entries import Batch, Entry, Extent, Page, Session
from relay.store.log.backwards import RawEntry, is_scripted
from relay.store.log.bare import TrackedPosition
from relay.store.log.refusals import refusal
from relay.store.log.snapshots import LogReader, Snapshot
from relay.store.sizes import PAGE_BYTES, SMALL_PAGE_BYTES

_FEW = 8


class Pager:
    """Reads one session, in pages of bounded size.

    Each read learns where the next page ends, which a plain XRANGE can then fetch. Where that is not
    known, a script walks the entries and counts their bytes.
    """

    __slots__ = ("_bare", "_next", "_reader", "_recent", "_session", "_stop")

    def __init__(
        self, reader: LogReader, session: str, *, recent: bool = False, stop: int | None = None
    ) -> None:
        """With `recent`, the pager never waits for the bucket, and reports archived entries as a gap.

        With `stop`, the pager avoids fetching most of the entries beyond that offset.
        """
        self._reader = reader
        self._session = session
        self._recent, self._stop = recent, stop
        self._next: tuple[Position, int | None] | None = None
        """Where the last page ended, and where the one after it does."""
        self._bare: TrackedPosition | None = None

    async def read(self, after: Position | None, *, whole: bool = False, ahead: bool = False) -> Page:
        """The page after `after`, or an empty one at the tail. `whole` adds what `Live` needs.

        With `ahead`, the caller is likely to ask for the next page at once.
        """
        if after is None:
            found, _ = await self._reader.snapshot(self._session, None, whole=whole)
            session = await self._describe(found, whole)
            self._next = (session.tail, None)
            return Page(session.tail, session, Extent(0, session.tail, True), [])
        early = None if whole else self._reader.ahead.take((self, after))
        for is_second_try in (False, True):
            found, raw = await (
                early if early and not is_second_try else self._snapshot(after, whole, is_second_try)
            )
            if ahead and raw and found.next_through:
                await self._read_ahead(from_entry_id(raw[-1][0]), found.next_through, found)
            session = await self._describe(found, whole)
            if page := await (
                self._archived_page(after, session, found, again=is_second_try, ahead=ahead)
                if found.segments
                else self._page(after, session, found, raw)
            ):
                break
        else:  # The frame was removed between the two reads. The next read will show that.
            page = Page(after, session, Extent(found.first, 0, True), [])
        reached = page.entries[-1].position if page.entries else after
        if early and reached >= session.tail:
            # A page that was read ahead may be stale, and must not be taken for the end of the log.
            del page
            return await self.read(after)
        self._next = None if found.segments else (reached, found.next_through)
        if ahead and found.segments and reached < found.archived:
            await self._read_ahead(reached, None, found)
        return page

    async def last_turns(self, count: int, before: Position | None) -> Position:
        """The cursor before the last `count` turns that start before `before`.

        Every entry names the last turn to start, so this takes one read for each turn.
        """
        # This raises if there is no such session.
        await self._reader.snapshot(self._session, None, whole=False)
        for _ in range(count):
            if not ((last := await self._last_before(before)) and last.turn):
                return 0
            before = abs(last.turn)
        return (await self.before(before or 0))[0]

    async def before(self, turn: Position) -> tuple[Position, int]:
        """The cursor before a turn, and the id of the previous turn in the log, or 0 for the first turn.

        If a trim has taken all the earlier turns, the last lost offset stands in for their ids. Reading a
        turn with that id gives only a gap.
        """
        if last := await self._last_before(turn):
            return last.position, abs(last.turn)
        first = await self._last_before(turn + 1)  # The turn's first entry may have been trimmed too.
        return (first.prev, int(first.prev)) if first else (0, 0)

    async def has_turn(self, turn: int) -> bool:
        """Whether a turn starts at that offset."""
        return (
            turn > 0
            and (first := await self._last_before(turn + 1)) is not None
            and first.turn == turn == first.position
        )

    async def entry(self, position: Position) -> Entry | None:
        """The entry at exactly that position, with its frame."""
        return (await self.entry_with_batch(position))[0]

    async def entry_with_batch(self, position: Position) -> tuple[Entry | None, Batch | None]:
        """A large entry also has a batch, which all who read it at the time share."""
        self._next = None  # The read is then a small one.
        page = await self.read((await self.before(position))[0])
        is_found = bool(page.entries) and page.entries[0].position == position
        return (page.entries[0], page.shared) if is_found else (None, None)

    async def prompt_of(self, turn: int) -> dict[str, Any]:
        """The `params` of the prompt that started a turn."""
        if (params := await self._last_of(turns.PROMPT, turn, to_entry_id(turn))) is not None:
            return params
        entry = await (await self._reader.archived(self._session)).entry(turn)
        if entry is None or entry.mark != turns.PROMPT:
            raise refusal("turn_ended", self._session)
        return _params(entry.frame)

    async def cancel_of(self, turn: int) -> dict[str, Any] | None:
        """The `params` of the running turn's last cancel."""
        return await self._last_of(turns.CANCEL, turn, b"+")

    async def _last_of(self, mark: turns.Mark, turn: int, start: bytes) -> dict[str, Any] | None:
        async for entry_id, fields in self._reader.backwards.walk(self._session, start, to_entry_id(turn)):
            if is_scripted(fields) and fields[7] == mark:
                for _, whole in await self._reader.fetch(
                    self._session, [from_entry_id(entry_id)], int(fields[1])
                ):
                    return _params(whole[1])
        return None

    async def _last_before(self, position: Position | None) -> Entry | None:
        """The last entry before `position`, without its frame."""
        start = b"+" if position is None else b"(" + to_entry_id(position)
        if (raw := await self._reader.backwards.last(self._session, start)) is None:
            # The archive is read after Redis, because entries only ever move from Redis to the archive.
            return await (await self._reader.archived(self._session)).last_before(position)
        at, fields = from_entry_id(raw[0]), raw[1]
        if is_scripted(fields):
            return Entry(at, b"", int(fields[5]), fields[7], decode_position(fields[3]))
        return Entry(at, b"", await self._reader.bare.turn_at(self._session, at), turns.OTHER)

    async def _describe(self, found: Snapshot, whole: bool) -> Session:
        session = await self._reader.describe(self._session, found, whole=whole)
        has_moved = found.ending and found.ending.frame is None and not session.ending
        if found.ending and has_moved and not session.open_turn:
            entry = await (await self._reader.archived(self._session)).entry(found.ending.offset)
            session.ending = entry.frame if entry else b""
        return session

    async def _archived_page(
        self, after: Position, session: Session, found: Snapshot, *, again: bool, ahead: bool
    ) -> Page | None:
        """A page from the archive, or None if its segment cannot be read and the caller should try `again`.

        A delete or a merge may have removed the segment, so it is a gap only if it is still listed then.
        """
        if self._recent:
            return Page(after, session, Extent(found.first, found.archived, False), [])
        archived = await self._reader.archived(self._session, found)
        room = PAGE_BYTES if self._reader.budget.has_room(PAGE_BYTES) else SMALL_PAGE_BYTES
        page = await archived.page(after, session, room)
        if page and ahead:
            archived.fetch_ahead(after)
        return page or (archived.gap(after, session) if again else None)

    async def _snapshot(
        self, after: Position, whole: bool, distrusts_sizes: bool
    ) -> tuple[Snapshot, list[RawEntry]]:
        reader, session = self._reader, self._session
        if self._next is None:
            return await reader.snapshot(
                session, after, whole=whole, room=SMALL_PAGE_BYTES, distrusts_sizes=distrusts_sizes
            )
        async with reader.page_slots:
            if not reader.budget.has_room(PAGE_BYTES):
                return await reader.snapshot(
                    session, after, whole=whole, room=SMALL_PAGE_BYTES, distrusts_sizes=distrusts_sizes
                )
            through = self._next[1] if self._next[0] == after else None
            through = min(through, self._stop) if through and self._stop and self._stop > after else through
            return await reader.snapshot(
                session, after, whole=whole, room=PAGE_BYTES, distrusts_sizes=distrusts_sizes, through=through
            )

    async def _read_ahead(self, after: Position, through: int | None, found: Snapshot) -> None:
        reader, room = self._reader, PAGE_BYTES if through else SMALL_PAGE_BYTES
        if (through or after) < from_entry_id(found.tail.encode()) and reader.budget.has_room(PAGE_BYTES):
            snapshot = partial(reader.snapshot, self._session, after, whole=False, room=room, through=through)
            await reader.ahead.start((self, after), snapshot)

    async def _page(
        self, after: Position, session: Session, found: Snapshot, raw: list[RawEntry]
    ) -> Page | None:
        extent = found.extent(session.tail) if found.checked else Extent(found.first, 0, True)
        prev = after if extent.has_cursor else extent.removed
        if (large := found.large) is None:
            return Page(after, session, extent, await self._entries(raw, prev))
        position = from_entry_id(large.id.encode())

        async def fetch() -> Batch:
            raw = await self._reader.fetch(self._session, [position], large.bytes)
            before = decode_position(raw[0][1][3]) if raw and is_scripted(raw[0][1]) else prev
            return Batch(before, await self._entries(raw, before))

        batch = await self._reader.shared.get((self._session, position), large.bytes, fetch)
        if not batch.entries or not (found.checked or batch.prev == after):
            return None
        return Page(after, session, extent, batch.entries, batch)

    async def _entries(self, raw: list[RawEntry], prev: Position) -> Sequence[Entry]:
        if columns := len(raw) > _FEW and _columns(raw, prev):
            return columns
        entries: list[Entry] = []
        for entry_id, fields in raw:
            position = from_entry_id(entry_id)
            if is_scripted(fields):
                entries.append(Entry(position, fields[1], int(fields[5]), fields[7], prev))
            else:
                entry, self._bare = await self._reader.bare.entry(
                    self._session, position, fields, prev, self._bare
                )
                entries.append(entry)
            prev = position
        return entries


def _columns(raw: list[RawEntry], prev: Position) -> Columns | None:
    """The entries as columns, or None unless the append script wrote them all."""
    ids, fields = zip(*raw, strict=True)
    columns = list(islice(zip(*fields, strict=False), 8))
    all_scripted = len(columns) == 8 and columns[2].count(b"prev") == columns[6].count(b"mark") == len(raw)
    offsets = offsets_of(ids) if all_scripted else None
    return Columns(prev, offsets, columns[1], columns[5], columns[7]) if offsets else None


def _params(frame: bytes) -> dict[str, Any]:
    params = jsontext.loads(frame).get("params")
    return params if isinstance(params, dict) else {}
