"""Reading a path through a session's turns. Its cost follows the turns on it, and not the rest of the log."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.tree import Tree
from relay.protocol.offsets import Position
from relay.protocol.reads.entries import Entry
from relay.store.log.pager import Pager
from relay.store.log.refusals import refusal
from relay.store.log.turn_reader import TurnReader

ALL_TURNS = 2**53


class Paths:
    """A session as it was when `SessionLog.paths` was called. A list of turns is always oldest first."""

    def __init__(
        self,
        turns: TurnReader,
        pager: Pager,
        session: str,
        tree: Tree,
        tail: Position,
        on_read: Callable[[], None],
    ) -> None:
        self.session, self.tree, self.tail = session, tree, tail
        self._turns, self._pager, self._on_read = turns, pager, on_read

    @property
    def is_trimmed(self) -> bool:
        """Whether `--max-frames` has removed any entries."""
        return self._turns.is_trimmed

    @property
    def trims(self) -> int:
        """How many entries have been trimmed."""
        return self._turns.trims

    async def page(
        self, count: int, *, leaf: int | None = None, before: int | None = None
    ) -> list[FoldedTurn]:
        """The turns that a query of `/turns` asks for."""
        if leaf is not None and not await self.has_turn(leaf):
            raise refusal("unknown_turn", self.session, str(leaf))
        if before is not None and not (await self.has_turn(before) or await self._has_turns_before(before)):
            raise refusal("unknown_turn", self.session, str(before))
        last = self.tree.latest_descendant(leaf) if leaf else self.tree.latest
        if not before:
            return await self.through(last, count)
        last = last if self.tree.descends(last, before) else self.tree.latest_descendant(before)
        later = await self._walk(last, ALL_TURNS, stop=before)  # These may have revised the page's turns.
        parent = self.tree.parent(before, later[0].previous)
        return _revised(await self._walk(parent, count, later[0]), later)

    async def through(self, last: int, count: int = ALL_TURNS) -> list[FoldedTurn]:
        """Up to `count` turns that lead to `last`, including `last`, with their revisions of each other."""
        return _revised(await self._walk(last, count))

    async def leading_to(self, last: FoldedTurn) -> list[FoldedTurn]:
        """The whole path, where the caller has its last turn as it was at some earlier moment."""
        return _revised([*await self._walk(self.tree.parent(last.id, last.previous), ALL_TURNS, last), last])

    async def before(self, turn: int, count: int = ALL_TURNS) -> list[FoldedTurn]:
        """Up to `count` turns that lead to `turn`, not including it."""
        start = await self._start_of(turn)
        follows_trimmed_fork = start.previous and not start.after
        may_follow_gap = self._turns.is_archived(start.after) or follows_trimmed_fork
        if may_follow_gap and start is not self._turns.start_if_known(turn):
            # The previous turn is archived or trimmed. Only reading this turn shows where a gap ends.
            start = await self._turns.read(turn)
        return _revised(await self._walk(self.tree.parent(turn, start.previous), count, start))

    async def every_turn(self, since: int) -> list[FoldedTurn]:
        """The turns of all branches from that one on, without their revisions of each other."""
        found: list[FoldedTurn] = []
        last, child = self.tree.latest, None
        while last >= since:
            child = self._turns.cached(last, child) or await self._turns.read(last, child, ALL_TURNS)
            if child.entries:
                found.append(child)
            last = child.previous
        if found:
            self._note_read(found[0])
        return found[::-1]

    async def turn(self, turn: int) -> FoldedTurn:
        """One turn by itself. It may have no entries, if all of those are trimmed."""
        folded = self._turns.cached(turn) or await self._turns.read(turn)
        self._note_read(folded)
        return folded

    async def revised(self, turn: int) -> FoldedTurn:
        """One turn, with the revisions of it that the turns to its latest descendant have made."""
        path = await self._walk(self.tree.latest_descendant(turn), ALL_TURNS, stop=turn)
        return _revised(path[:1], path[1:])[0]

    async def has_turn(self, turn: int) -> bool:
        if known := self._turns.start_if_cached(turn):
            return known.has_start
        return turn <= self.tree.latest and await self._pager.has_turn(turn)

    async def parent_of(self, turn: int) -> int:
        """0 for a first turn. After a trim, the parent may be a turn that the log no longer has."""
        return self.tree.parent(turn, (await self._start_of(turn)).previous)

    async def siblings_of(self, turn: FoldedTurn) -> list[int]:
        """The turns that have this one's parent, itself included."""
        parent = self.tree.parent(turn.id, turn.previous)
        if not self.tree.has_forks_at(parent):
            return [turn.id]
        following = (await self.turn(parent)).following if parent else await self._first_turn()
        return sorted({turn.id, *self.tree.children(parent, following or None)})

    async def _walk(
        self, last: int, count: int, child: FoldedTurn | None = None, *, stop: int = 1
    ) -> list[FoldedTurn]:
        path: list[FoldedTurn] = []
        while last >= stop and len(path) < count:
            child = self._turns.cached(last, child) or await self._turns.read(last, child, count - len(path))
            # A turn that a trim has taken whole has no entries, and the turn before it then has the gap.
            if child.entries:
                path.append(child)
            last = self.tree.parent(last, child.previous)
        if path:
            if count > 1 and stop == 1:
                self._turns.note_wanted(path[-1].id if last else 0)
            self._note_read(path[0])
        return path[::-1]

    async def _start_of(self, turn: int) -> FoldedTurn:
        """The turn, perhaps without its entries."""
        return self._turns.start_if_known(turn) or await self._turns.find_start(turn)

    async def _has_turns_before(self, turn: int) -> bool:
        """For a turn whose start is gone. It can still be the oldest turn of a page, and so be its `next`."""
        if not 0 < turn <= self.tree.latest:
            return False
        folded = await self.turn(turn)
        return bool(folded.entries and self.tree.parent(turn, folded.previous))

    async def _first_turn(self) -> int:
        return (await self._turns.read(0)).following

    def _note_read(self, newest: FoldedTurn) -> None:
        # Another reader may have read further in the running turn, and this one then has those entries too.
        self.tail = max(self.tail, newest.last)
        self._on_read()


def _revised(path: list[FoldedTurn], later: Sequence[FoldedTurn] = ()) -> list[FoldedTurn]:
    """Give each turn the revisions of it that later turns of the path have made."""
    revisions: defaultdict[int, list[Entry]] = defaultdict(list)
    for turn in (*path, *later):
        for target, entry in turn.revisions:
            revisions[target].append(entry)
    return [turn.with_revisions(revisions[turn.id]) if turn.id in revisions else turn for turn in path]
