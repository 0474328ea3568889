"""A folded turn: the few entries that say all that a turn's many entries say.

A turn of 300 tokens has 302 entries, and its folded form has three: the prompt, the text and the ending.
`TurnFolder` makes them by these rules:

- Adjacent chunks of one text, or of one tool call's arguments, are joined.
- A tool call's update is dropped if the next entry overrides it.
- Changes to an AG-UI endpoint's state are dropped once the whole state follows.
- A long string that is not a message's text stays in the log, and gets a placeholder.

Every view of a conversation is made from folded turns: its items, a worker's history, and each chat
protocol's messages. The result is entries and not items, because a chat protocol's messages depend on the
order of the frames, and must be the same after a reload as they were live.
"""

import zlib
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from relay.protocol import jsontext, turns
from relay.protocol.conversation import ag_ui_frames, ai_sdk_frames, placeholders
from relay.protocol.conversation.items import Object, object_or_empty
from relay.protocol.conversation.revisions import Revision, prompt_params_in
from relay.protocol.jsontext import member
from relay.protocol.offsets import Position, decode_position, encode_position
from relay.protocol.pausable import Pausable
from relay.protocol.reads.compaction import Compactor, around_text
from relay.protocol.reads.entries import Entry
from relay.protocol.sub_agents import child_of

VERSION = 1
"""Raise this when the rules change. A stored folded turn of another version is made again from the log."""

_OVERRIDABLE = {"sessionUpdate", "toolCallId", "status", "content", "rawOutput", "rawInput", "locations"}
_ENTRY_OBJECT_BYTES = 400
_BYTES_AT_ONCE, _ROWS_AT_ONCE = 64 * 1024, 500

_View = TypeVar("_View")


class FoldedTurn:
    """The entries after the position `after`, through `last`. Those between two turns belong to the earlier.

    The entries never change. A gap is a HOLE entry whose `prev` is where the gap starts.
    """

    __slots__ = (
        "_views",
        "after",
        "entries",
        "following",
        "has_gap",
        "id",
        "last",
        "previous",
        "revisions",
        "size",
    )

    def __init__(
        self,
        turn: int,
        previous: int,
        after: Position,
        last: Position,
        entries: Sequence[Entry] = (),
        following: int = 0,
    ) -> None:
        self.id, self.after, self.last = turn, after, last
        # The garbage collector soon stops looking at a tuple of entries, as it never would at a list.
        self.entries: Sequence[Entry] = tuple(entries)
        self.previous = previous
        """The turn before this one in the log, or 0."""
        self.following = following
        """The turn after this one in the log, once that is known. Until then, this one may grow."""
        self.size, self.has_gap = 0, False
        self._views: dict[Hashable, Any] = {}
        revisions: list[tuple[int, Entry]] = []
        for entry in entries:
            self.size += len(entry.frame)
            if entry.mark == turns.HOLE:
                self.has_gap = True
            elif entry.mark == turns.OTHER and (revision := Revision.in_entry(entry)):
                revisions += [(revision.turn, entry)] if revision.turn and revision.turn < turn else []
        self.revisions = tuple(revisions)
        """This turn's revisions of earlier turns, each with the turn that it revises."""

    @property
    def is_running(self) -> bool:
        return bool(self.entries) and self.entries[-1].turn > 0

    @property
    def has_start(self) -> bool:
        """Trimming may have taken the first entries. A gap has no turn, and may end at the turn's id."""
        return bool(self.entries) and self.entries[0].position == self.id and self.entries[0].turn != 0

    @property
    def has_damage(self) -> bool:
        """Whether it lacks entries that the log once had. Unlike a writer's hole, that gap has no turn."""
        return self.has_gap and any(each.mark == turns.HOLE and not each.turn for each in self.entries)

    @property
    def weight(self) -> int:
        """About the memory that the turn takes, with one view of it."""
        return 2 * self.size + _ENTRY_OBJECT_BYTES * (len(self.entries) + 1)

    def prompt_params(self) -> Object:
        """The `params` of the turn's prompt as it was sent, or an empty object if there is none."""
        return prompt_params_in(self.entries)

    def kept_view(self, name: Hashable) -> Any:
        """What `view` has kept under that name, or None."""
        return self._views.get(name)

    def view(self, name: Hashable, make: Callable[[], Pausable[_View]]) -> Pausable[_View]:
        """The result of `make`. A finished turn caches it under `name`, so no caller may change it."""
        if name in self._views:
            kept: _View = self._views[name]
            return kept
        made = yield from make()
        if not self.is_running:
            self._views[name] = made
        return made

    def until(self, position: Position) -> "FoldedTurn":
        """The turn as it was at a position. That is exact at `last`, and at any entry that is no chunk."""
        if position >= self.last:
            return self
        entries = [entry for entry in self.entries if entry.position <= position]
        return FoldedTurn(self.id, self.previous, self.after, position, entries)

    def without(self, positions: Collection[Position]) -> "FoldedTurn":
        """The turn without its own entries at those positions."""
        if not positions:
            return self
        kept = [each for each in self.entries if each.position > self.last or each.position not in positions]
        return FoldedTurn(self.id, self.previous, self.after, self.last, kept, self.following)

    def with_revisions(self, later: Sequence[Entry]) -> "FoldedTurn":
        """The turn, followed by the revisions of it that later turns have made."""
        name = tuple(entry.position for entry in later)
        if name not in self._views:
            entries = [*self.entries, *(replace(entry, turn=self.entries[-1].turn) for entry in later)]
            self._views = {key: view for key, view in self._views.items() if not isinstance(view, FoldedTurn)}
            self._views[name] = FoldedTurn(
                self.id, self.previous, self.after, self.last, entries, self.following
            )
        revised: FoldedTurn = self._views[name]
        return revised

    def pack(self) -> Pausable["PackedTurn"]:
        rows = []
        for each in self.entries:
            at, prev = encode_position(each.position), encode_position(each.prev)
            rows.append((at, each.frame, each.turn, each.mark, prev))
            if len(rows) % _ROWS_AT_ONCE == 0:
                yield
        text, packer = (
            memoryview(msgspec.msgpack.encode((placeholders.TOKEN.encode(), rows))),
            zlib.compressobj(1),
        )
        parts = []
        for start in range(0, len(text), _BYTES_AT_ONCE):
            parts.append(packer.compress(text[start : start + _BYTES_AT_ONCE]))
            yield
        body = b"".join([*parts, packer.flush()])
        after, last = encode_position(self.after), encode_position(self.last)
        return PackedTurn(VERSION, self.id, self.previous, after, last, self.following, body)


_Rows = tuple[bytes, list[tuple[bytes, bytes, int, bytes, bytes]]]
_decode_rows = msgspec.msgpack.Decoder(_Rows).decode


class PackedTurn(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A folded turn as Redis and the bucket keep it, in msgpack."""

    version: int
    id: int
    previous: int
    after: bytes
    last: bytes
    following: int
    body: bytes

    def unpack(self) -> Pausable[FoldedTurn]:
        their_token, rows = _decode_rows(zlib.decompress(self.body))
        our_token = placeholders.TOKEN.encode()
        entries: list[Entry] = []
        for at, frame, turn, mark, prev in rows:
            ours = frame.replace(their_token, our_token)
            entries.append(Entry(decode_position(at), ours, turn, mark, decode_position(prev)))
            if len(entries) % _ROWS_AT_ONCE == 0:
                yield
        after, last = decode_position(self.after), decode_position(self.last)
        return FoldedTurn(self.id, self.previous, after, last, entries, self.following)


class TurnFolder:
    """Goes on from a folded turn, which may be empty, with the entries that follow it in the log."""

    def __init__(self, start: FoldedTurn, *, is_fork: bool = False) -> None:
        self._is_fork = is_fork
        self.last, self.following = start.last, start.following
        self._start, self._after, self._entries = start, start.after, list(start.entries)
        self._compactor, self._replacer = (
            Compactor(first_offsets=True, around=_around),
            placeholders.StringReplacer(),
        )
        self._is_open = False

    def add(self, entries: Iterable[Entry]) -> Pausable[None]:
        """Fold the entries, up to the first that belongs to the next turn."""
        yield from self._open()
        for entry in entries:
            if abs(entry.turn) > self._start.id:
                self.following = abs(entry.turn)
                return
            self.last = entry.position
            if abs(entry.turn) == self._start.id:
                for done in self._compactor.add([entry]):
                    yield from self._keep(done)
            yield

    def add_folded(self, rest: FoldedTurn) -> Pausable[None]:
        """Add a later stretch of the turn that was folded by itself."""
        yield from self.add(rest.entries)
        self.last, self.following = rest.last, rest.following

    def add_gap(self, after: Position, through: Position) -> None:
        """A gap between two turns belongs to the earlier one.

        A fork keeps a gap that has taken its start, because the earlier turn is not on its path.
        """
        self._flush()
        is_own = self._is_fork and through >= self._start.id
        if self._start.previous and not (self._entries or is_own):
            self._after = self.last = through
            return
        self._entries.append(Entry(through, b"", 0, turns.HOLE, after))
        self.last = through

    def result(self) -> FoldedTurn:
        self._flush()
        start = self._start
        return FoldedTurn(start.id, start.previous, self._after, self.last, self._entries, self.following)

    def _open(self) -> Pausable[None]:
        if not self._is_open:
            self._is_open = True
            for entry in self._entries:
                self._replacer.remember(entry.frame)
                yield
            if self._entries:  # The next entry may continue its text.
                self._entries += self._compactor.add([self._entries.pop()])

    def _flush(self) -> None:
        self._entries += self._compactor.flush()

    def _keep(self, entry: Entry) -> Pausable[None]:
        if entry.mark in (turns.HOLE, turns.INVALID):
            return self._entries.append(entry)
        if len(entry.frame) >= placeholders.LONG_CHARS and _around(entry):
            return self._entries.append(entry)
        entry = Entry(
            entry.position, self._replacer.replace(entry.frame, entry.position), entry.turn, entry.mark
        )
        if self._entries and _overrides(entry, self._entries[-1]):
            entry.position = self._entries.pop().position  # An item's key is the offset of its first frame.
        elif ag_ui_frames.effect_on_state(entry) == "sets":
            yield from self._drop_state_changes()
        self._entries.append(entry)

    def _drop_state_changes(self) -> Pausable[None]:
        """Drop the state changes since the last request or answer. A response may resume from there."""
        others = []
        while self._entries and self._entries[-1].mark not in (turns.ASK, turns.ANSWER):
            effect = ag_ui_frames.effect_on_state(entry := self._entries.pop())
            if effect is None:
                others.append(entry)
            elif effect == "sets":
                break
            yield
        self._entries += reversed(others)


def fold_entries(after: Position, entries: Sequence[Entry]) -> Pausable[list[FoldedTurn]]:
    """Fold a stretch of a log. Its first turn may have begun earlier, and its last may go on."""
    folded: list[FoldedTurn] = []
    start = 0
    for end in range(1, len(entries) + 1):
        turn = abs(entries[start].turn)
        if end == len(entries) or abs(entries[end].turn) != turn:
            folder = TurnFolder(FoldedTurn(turn, folded[-1].id if folded else 0, after, after))
            yield from folder.add(entries[start : end + 1])
            folded.append(folder.result())
            start, after = end, folder.last
    return folded


def _around(entry: Entry) -> tuple[bytes, bytes] | None:
    if entry.mark == turns.CONTENT:
        return around_text(entry.frame) if b'_chunk"' in entry.frame[:1000] else None
    return ag_ui_frames.around_delta(entry) or ai_sdk_frames.around_delta(entry)


def _overrides(later: Entry, earlier: Entry) -> bool:
    """Whether both update one unfinished tool call, and the later sets all that the earlier does."""
    if not all(
        each.mark == turns.CONTENT and b'"tool_call_update"' in each.frame for each in (later, earlier)
    ):
        return False
    parsed = [jsontext.loads(each.frame) for each in (later, earlier)]
    new, old = (object_or_empty(member(each, "params", "update")) for each in parsed)
    senders = [(member(each, "params", "sessionId"), child_of(each)) for each in parsed]
    return (
        senders[0] == senders[1]
        and new.get("sessionUpdate") == old.get("sessionUpdate") == "tool_call_update"
        and new.get("toolCallId") == old.get("toolCallId")
        and old.get("status", "in_progress") == new.get("status", "in_progress") == "in_progress"
        and old.keys() <= new.keys() <= _OVERRIDABLE
        and all(type(new[name]) is type(value) for name, value in old.items())
    )
