"""What a read of the log gives."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from relay.protocol import turns
from relay.protocol.offsets import Position


class Entry(msgspec.Struct, gc=False):
    position: Position
    frame: bytes
    """For an INVALID entry, the reason."""
    turn: int
    """The turn after this entry, in the form that `turns` describes."""
    mark: turns.Mark
    prev: Position = 0
    """The position before a PROMPT entry. Nothing needs it of other entries, so it may be left out."""


class Session(msgspec.Struct):
    """A session at one moment."""

    tail: Position
    turn: int
    bare: bool = False
    closed: bool = False
    updated_ms: int = 0
    expires_ms: int | None = None
    expires_in: float | None = None
    due_in: float | None = None
    """Seconds until the running turn may be ended for its writer."""
    agent: str = ""
    prompt_id: str = ""
    """The JSON id of the running turn's prompt."""
    waiting: bool = False
    """Whether that prompt has yet to be taken."""
    pending: list[bytes] = []
    ending: bytes = b""
    """The frame that ended the last finished turn."""


class Extent(msgspec.Struct, frozen=True, gc=False):
    """What the cursor check needs to know of a log, all from one atomic read."""

    first: Position
    """The first offset that the session ever had."""
    removed: Position
    """The offset before the first surviving entry; 0 if nothing was removed."""
    has_cursor: bool
    """Whether the cursor is an entry."""


class Page(msgspec.Struct):
    after: Position
    session: Session
    extent: Extent
    entries: list[Entry]


class Batch:
    """Entries that directly follow `prev`, shared by a feed's readers and encoded once for each dialect."""

    __slots__ = ("_encoded", "entries", "last", "plain", "prev", "size")

    def __init__(self, prev: Position, entries: Sequence[Entry]) -> None:
        self.prev = prev
        self.entries = entries
        self.last = entries[-1].position if entries else prev
        self.size = 0
        self.plain = bool(entries)
        """Whether it holds only frames, none of which could stop a stream."""
        for entry in entries:
            self.size += len(entry.frame)
            if entry.mark in (turns.END, turns.HOLE, turns.INVALID):
                self.plain = False
        self._encoded: dict[Any, bytes] = {}

    def encoded(self, encode: Callable[[Sequence[Entry]], bytes]) -> bytes:
        if (data := self._encoded.get(encode)) is None:
            data = self._encoded[encode] = encode(self.entries)
        return data
