"""The folded turns that this process has used lately, so that a chat's next message reads only what is new.

The cache is never trusted by itself. `Conversations.open` first asks Redis whether the log still has the last
offset that the cache has seen. If it does, every entry before that is unchanged, and so is every cached turn.
"""

import asyncio
from collections import OrderedDict
from weakref import WeakValueDictionary

from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.tree import ForkIndex, Tree
from relay.store.log.snapshots import Snapshot

_SESSION_BYTES = 1500
_BYTES_A_FORK_CHAR = 6
"""The forks' text, and the index that may be made of it."""


class CachedTurns:
    """One history of one session. After a rollback or a trim, the session gets a new one of these."""

    def __init__(self) -> None:
        self.through = 0
        """No cached turn rests on an entry after this offset."""
        self.trims = 0
        self.tree = Tree()
        self.turns: dict[int, FoldedTurn] = {}
        self.loading: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()
        """A lock for each turn that is being read, so that readers who need it together read it once."""
        self.weight = _SESSION_BYTES
        self.has_asked_for_folding = False
        self.wanted_from = 0
        """The oldest turn that the last read of a path needed, if that read stopped before the first turn."""

    @property
    def forks_bytes(self) -> int:
        return len(self.tree.forks.text)

    def advance(self, found: Snapshot, tail: int, latest: int) -> None:
        self.through, self.trims = tail, found.trims
        forks = ForkIndex(self.tree.forks.text + found.forks) if found.forks else self.tree.forks
        self.tree = Tree(forks, latest)
        self.weight += _BYTES_A_FORK_CHAR * len(found.forks)

    def without_turns(self) -> "CachedTurns":
        fresh = CachedTurns()
        fresh.tree = self.tree
        fresh.weight += _BYTES_A_FORK_CHAR * self.forks_bytes
        return fresh

    def drop_unwanted(self) -> None:
        for turn in [turn for turn in self.turns if turn < self.wanted_from]:
            self.weight -= self.turns.pop(turn).weight
        self.wanted_from = 0

    def keep(self, turn: FoldedTurn) -> None:
        known = self.turns.get(turn.id)
        if max(turn.last, turn.following) <= self.through and not (known and known.last > turn.last):
            self.weight += turn.weight - (known.weight if known else 0)
            self.turns[turn.id] = turn


class CachedSession:
    def __init__(self) -> None:
        self.checking = asyncio.Lock()
        """Held while the cache is checked against the log. Each check starts where the last one ended."""
        self.turns = CachedTurns()
        self.counted = 0


class TurnCache:
    def __init__(self, limit: int) -> None:
        self._room = self._limit = limit
        self._recent: OrderedDict[str, CachedSession] = OrderedDict()
        self._with_unwanted: OrderedDict[str, CachedSession] = OrderedDict()
        self._in_use: WeakValueDictionary[str, CachedSession] = WeakValueDictionary()
        """Readers share a session's turns even if those are too many to keep."""

    def get(self, session: str) -> CachedSession:
        return self._in_use.get(session) or self._in_use.setdefault(session, CachedSession())

    def count(self, session: str, cached: CachedSession) -> None:
        """Make the session the most recently used, and make room for it.

        An agent that reads only a chat's last turns has no use for its earlier ones. Those go first, and then
        the sessions that were used least recently.
        """
        self.drop(session)
        if cached.turns.weight > self._limit:
            cached.turns.drop_unwanted()
        if cached.turns.weight > self._limit:
            return
        self._recent[session], cached.counted = cached, cached.turns.weight
        self._room -= cached.counted
        if cached.turns.wanted_from:
            self._with_unwanted[session] = cached
        while self._room < 0 and self._with_unwanted:
            _, other = self._with_unwanted.popitem(last=False)
            other.turns.drop_unwanted()
            self._room, other.counted = self._room + other.counted - other.turns.weight, other.turns.weight
        while self._room < 0:
            self.drop(next(iter(self._recent)))

    def drop(self, session: str) -> None:
        self._with_unwanted.pop(session, None)
        if cached := self._recent.pop(session, None):
            self._room += cached.counted
