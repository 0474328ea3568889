"""A session's text in the form that is searched, and the cache of those. No I/O."""

import time
from array import array
from bisect import bisect_right
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from relay.protocol.conversation.replacements import MessageTurns
from relay.protocol.reads.entries import Entry

KEEP_SECONDS = 600
"""A text that no search has used for so long is dropped. So a deleted session's text leaves memory too."""
_IN_USE_SECONDS = 10
_OBJECT_BYTES = 1000


class Version(NamedTuple):
    """These fields of a session's state change whenever its text does."""

    created: bytes | None
    tail: bytes | None
    title: bytes | None
    agent_title: bytes | None
    prompt_title: bytes | None

    @property
    def shown_title(self) -> str:
        return (self.title or self.agent_title or self.prompt_title or b"").decode()


class SessionText:
    """The normalized text of every turn, in the order of the log, and then that of the title."""

    __slots__ = ("_ends", "is_whole", "messages", "revisions", "text", "trims", "turns", "used_at", "version")

    def __init__(
        self, version: Version, turns: dict[int, bytes], title: bytes, revisions: dict[int, list[Entry]]
    ) -> None:
        self.version, self.used_at = version, time.monotonic()
        self.trims, self.is_whole = 0, True
        self.revisions = revisions
        """For each turn, the revisions and the whole messages by which later turns have changed it."""
        self.messages = MessageTurns()
        self.turns, self._ends, end = array("q", turns), array("q"), 0
        for text in turns.values():
            self._ends.append(end := end + len(text) + 1)
        self.text = b"\n".join([*turns.values(), title])

    @property
    def weight(self) -> int:
        revised = sum(len(entry.frame) for entries in self.revisions.values() for entry in entries)
        return _OBJECT_BYTES + len(self.text) + 16 * len(self.turns) + revised + self.messages.weight

    def by_turn(self) -> dict[int, bytes]:
        starts = [0, *self._ends]
        places = zip(self.turns, starts, self._ends, strict=False)
        return {turn: self.text[start : end - 1] for turn, start, end in places}

    def has_all(self, words: Sequence[bytes]) -> bool:
        return all(map(self.text.__contains__, words))

    def best_turn(self, words: Sequence[bytes]) -> int | None:
        """The newest of the turns that have the most of the words. None if only the title has any."""
        counts = Counter[int]()
        for word in words:
            start = 0
            while (at := self.text.find(word, start)) >= 0 and (place := bisect_right(self._ends, at)) < len(
                self.turns
            ):
                counts[self.turns[place]] += 1
                start = self._ends[place]
        return max(counts, key=lambda turn: (counts[turn], turn), default=None)


class TextCache:
    def __init__(self, limit: int) -> None:
        self._room = self._limit = limit
        self._texts: OrderedDict[str, SessionText] = OrderedDict()
        """The one that was used longest ago is first."""

    def get(self, session: str) -> SessionText | None:
        if found := self._texts.get(session):
            found.used_at = time.monotonic()
            self._texts.move_to_end(session)
        return found

    def put(self, session: str, text: SessionText) -> None:
        """A text that has just been used does not make way.

        Otherwise a search through more text than fits would drop each session just before it came to that
        session again.
        """
        self.drop(session)
        if (weight := text.weight) <= self._limit:
            while self._room < weight and self._drop_oldest(_IN_USE_SECONDS):
                pass
        if weight <= self._room:
            self._texts[session], self._room = text, self._room - weight

    def drop(self, session: str) -> None:
        if dropped := self._texts.pop(session, None):
            self._room += dropped.weight

    def drop_unused(self) -> None:
        while self._drop_oldest(KEEP_SECONDS):
            pass

    def _drop_oldest(self, unused_seconds: float) -> bool:
        session, oldest = next(iter(self._texts.items()), ("", None))
        if is_old := oldest is not None and time.monotonic() >= oldest.used_at + unused_seconds:
            self.drop(session)
        return is_old
