"""Gets one folded turn from the cheapest place that has it.

Those are, in this order: this process's cache, the copy in Redis, the copy beside a segment in the bucket,
and the log itself. A copy may end early, and the rest is then folded from the next place.
"""

import asyncio
from bisect import bisect_right
from operator import attrgetter

from relay.pacing import paced
from relay.protocol.conversation.folded import FoldedTurn, PackedTurn, TurnFolder
from relay.protocol.errors import RelayError
from relay.protocol.offsets import Position
from relay.protocol.pausable import Pausable
from relay.protocol.reads import cursors
from relay.store.log.archived import ArchivedPages
from relay.store.log.pager import Pager
from relay.store.log.snapshots import LogReader, Snapshot
from relay.store.log.stored_turns import StoredTurns
from relay.store.log.turn_cache import CachedTurns

_position = attrgetter("position")


class TurnReader:
    """Reads a session as it was at the snapshot `found`, whose tail is `tail`."""

    def __init__(
        self,
        reader: LogReader,
        stored: StoredTurns,
        cached: CachedTurns,
        session: str,
        found: Snapshot,
        tail: Position,
        unsaved: int,
    ) -> None:
        """`unsaved` is a turn of which Redis cannot have a folded copy yet, or 0."""
        self._reader, self._stored, self._cached, self._session = reader, stored, cached, session
        self._tail, self._archived_through, self._is_bare = tail, found.archived, found.kind == "bare"
        self._tree, self.is_trimmed = cached.tree, bool(found.trims or found.trimmed)
        self.trims, self._unsaved = found.trims, unsaved
        # After a trim, the turn that the state names as the previous one may be gone.
        self._last_start = None if self.is_trimmed else found.last_start()
        self._archived: ArchivedPages | None = None

    @property
    def lacks_folded_segments(self) -> bool:
        return bool(self._archived and self._archived.unfolded)

    def is_archived(self, position: Position) -> bool:
        return 0 < position <= self._archived_through

    def cached(self, turn: int, child: FoldedTurn | None = None) -> FoldedTurn | None:
        """The turn, if this process has all of it. A turn that directly follows it shows where it ends."""
        if (known := self._cached.turns.get(turn)) is None:
            return None
        if (
            child
            and child.previous == turn
            and child.after == known.last
            and child.id <= self._cached.through
        ):
            known.following = child.id
        return known if known.following or known.last >= self._tail else None

    def note_wanted(self, oldest: int) -> None:
        """Record that a path was read back only as far as the turn `oldest`. 0 means the whole path."""
        self._cached.wanted_from = oldest

    def start_if_cached(self, turn: int) -> FoldedTurn | None:
        """The turn, or as much of its beginning as this process has."""
        return self._cached.turns.get(turn) if turn <= self._tree.latest else None

    def start_if_known(self, turn: int) -> FoldedTurn | None:
        """What `start_if_cached` gives, or else the turn with no entries if the state says where it began."""
        return self.start_if_cached(turn) or (self._last_start if turn == self._tree.latest else None)

    async def read(self, turn: int, child: FoldedTurn | None = None, wanted: int = 1) -> FoldedTurn:
        """`wanted` is how many turns of its path the caller will ask for, this one included."""
        async with self._cached.loading.setdefault(turn, asyncio.Lock()):
            if (
                not (folded := self.cached(turn, child))
                and self._may_be_stored(turn)
                and turn != self._unsaved
            ):
                await self._load_stored(turn, wanted)
                folded = self.cached(turn, child)
            return folded or await self._fold(turn, child, wanted)

    def _may_be_stored(self, turn: int) -> bool:
        return turn > self._archived_through and not self._is_bare

    async def _load_stored(self, turn: int, wanted: int) -> None:
        known = max((each for each in self._cached.turns if each < turn), default=0) if wanted > 1 else 0
        await paced(self._keep_all(await self._stored.load(self._session, turn, wanted, known)))

    def _keep_all(self, found: list[PackedTurn]) -> Pausable[None]:
        for packed in found:
            folded = yield from packed.unpack()
            folded.following = folded.following if folded.following <= self._tail else 0
            self._cached.keep(folded)
            yield

    async def _fold(self, turn: int, child: FoldedTurn | None, wanted: int) -> FoldedTurn:
        start = self._cached.turns.get(turn) or await self._start_of(turn, wanted)
        is_next = child is not None and child.previous == turn
        end = child.after if child and is_next else self._tail
        folded = start if start.following or start.last >= end else await self._extend(start, end)
        folded.following = child.id if child and is_next and folded.last == end else folded.following
        # A gap may be a segment that is damaged today and repaired tomorrow, so such a turn is not kept.
        if (folded.has_start or not turn) and not folded.has_damage:
            self._cached.keep(folded)
            if self._may_be_stored(turn) and not folded.is_running:
                self._stored.save_soon(self._session, self._tree.parent(turn, folded.previous), folded)
        return folded

    async def find_start(self, turn: int) -> FoldedTurn:
        """The turn with no entries, which says where it begins in the log and which turn is before it."""
        after, previous = await Pager(self._reader, self._session).before(turn) if turn else (0, 0)
        return self._with_trimmed_fork(FoldedTurn(turn, previous, after, after))

    async def _start_of(self, turn: int, wanted: int) -> FoldedTurn:
        """The turn's beginning from the bucket, or else the turn with no entries."""
        if self.is_archived(turn) and (
            start := await (await self._archived_pages()).folded_start(turn, wanted)
        ):
            return self._with_trimmed_fork(start)
        return self.start_if_known(turn) or await self.find_start(turn)

    def _with_trimmed_fork(self, start: FoldedTurn) -> FoldedTurn:
        """The turns just before this one may be gone. A fork among them still says where the path goes on."""
        start.previous = self._tree.last_fork_between(start.previous, start.id) or start.previous
        return start

    async def _extend(self, start: FoldedTurn, end: Position) -> FoldedTurn:
        is_fork = self._tree.parent(start.id, start.previous) != start.previous
        folder, pager = TurnFolder(start, is_fork=is_fork), Pager(self._reader, self._session, stop=int(end))
        while folder.last < end and not folder.following:
            cursor = folder.last
            if cursor < self._archived_through and (
                rest := await (await self._archived_pages()).folded_after(cursor)
            ):
                if rest.id > start.id:
                    folder.following = rest.id
                else:
                    await paced(folder.add_folded(await paced(rest.unpack())))
                continue
            page = await pager.read(cursor)
            if (verdict := cursors.check(cursor, page.extent)) == "reset" or page.session.tail < self._tail:
                raise RelayError("unavailable", "a failover changed the session while it was being read")
            if verdict == "gap":
                folder.add_gap(cursor, page.extent.removed)
            await paced(folder.add(page.entries[: bisect_right(page.entries, end, key=_position)]))
            if page.entries and page.entries[-1].position > end:
                break
        return folder.result()

    async def _archived_pages(self) -> ArchivedPages:
        self._archived = self._archived or await self._reader.archived(self._session)
        return self._archived
