"""Making a new session of one path through another: a fork or, if it is closed, a share.

The path is read twice, a page of turns at a time. The first pass goes back from the end, and finds the turns
and the revisions of each. The second writes them, oldest first.
"""

import contextlib
import hashlib
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from msgspec.structs import replace

from relay.dialects.copies.turns import COPY_METHOD, TurnCopier, last_state_change
from relay.dialects.copies.user_messages import UserRewrites
from relay.pacing import Pacer, paced
from relay.protocol import frames, turns
from relay.protocol.conversation import placeholders
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.replacements import Mention, MessageTurns, Name, mentions_in
from relay.protocol.conversation.revisions import Revision
from relay.protocol.conversation.tree import Tree
from relay.protocol.errors import RelayError
from relay.protocol.offsets import Position
from relay.protocol.pausable import Pausable
from relay.protocol.reads.entries import Entry, Session
from relay.protocol.turns import MarkedFrame
from relay.protocol.writes.copied_entries import WholeOffsets, cancelled_ending, marked_as
from relay.store import SessionLoad, Store, refusal
from relay.store.events import Action

_TURNS_AT_ONCE = 100
_CHANGED = "the session was trimmed or rolled back during the copy"


@dataclass
class _Path:
    turn_ids: list[int] = field(default_factory=list)
    """Oldest first."""
    through: Position = 0
    """Its last entry. A running turn may go on while it is being copied."""
    revisions: defaultdict[int, list[Entry]] = field(default_factory=lambda: defaultdict(list))
    """By the turn that they revise, newest first. Turns after the path's end count too."""
    replacements: dict[int, dict[Name, tuple[int, Position]]] = field(default_factory=dict)
    """By turn and message, the turn and the position of the last whole message that has replaced it."""
    replacing: set[Position] = field(default_factory=set)
    """Of all such whole messages. The copy has the last one's content in the earlier turn."""
    user_rewrites: UserRewrites = field(default_factory=UserRewrites)
    is_revised: bool = False
    last_state_change: int = 0


class Copy:
    """The caller has checked the rights to both sessions."""

    def __init__(self, store: Store, source: str, state: Session, target: str, *, closed: bool) -> None:
        self._store, self._source, self._state = store, source, state
        self._target, self._closed = target, closed
        self._offsets, self._file_ids = WholeOffsets(), set[str]()
        self._turn, self._prompt_id = 0, ""
        self._titles: dict[str, str | int | None] = {}
        self._usage: list[int] = []

    async def make(self, leaf: int | None, actions: Sequence[Action]) -> None:
        """The copy ends with the turn `leaf`. Making the same copy again changes nothing."""
        async with self._store.loader.copy_slots:
            path = await self._find_path(leaf)
            facts = (self._source, self._state.details.created, path.through, self._closed)
            later = [each.position for found in path.revisions.values() for each in found]
            later += [*path.replacing, *path.user_rewrites.offsets]
            digest = hashlib.sha256(repr([facts, sorted(later)]).encode()).hexdigest()[:32]
            try:
                async with contextlib.aclosing(self._store.loader.open(self._target)) as load:
                    await self._write_turns(load, path)
                    await load.finish(self._fields() | {"imported": digest}, actions)
            except RelayError as error:
                if error.code != "exists" or await self._store.log.copy_digest(self._target) != digest:
                    raise

    async def _find_path(self, leaf: int | None) -> _Path:
        paths, path = await self._store.log.paths(self._source), _Path()
        if leaf and not await paths.has_turn(leaf):
            raise refusal("unknown_turn", self._source, str(leaf))
        last, pacer = paths.tree.latest_descendant(leaf) if leaf else paths.tree.latest, Pacer()
        mentions: dict[int, list[Mention]] = {}
        while last and (page := await paths.through(last, _TURNS_AT_ONCE)):
            for turn in map(_without_later_revisions, reversed(page)):
                for target, entry in reversed(turn.revisions):
                    path.revisions[target].append(entry)
                mentions[turn.id] = await paced(mentions_in(turn.entries))
                await paced(path.user_rewrites.read(turn))
                if not leaf or turn.id <= leaf:
                    path.turn_ids.append(turn.id)
                    path.through = path.through or turn.last
                    path.is_revised |= turn.id in path.revisions or any(map(Revision.in_entry, turn.entries))
                    path.last_state_change = path.last_state_change or last_state_change(turn)
                if pacer.is_due:
                    await pacer.pause()
            last = paths.tree.parent(page[0].id, page[0].previous)
            del paths  # That holds every turn that it has read, even if the cache has no room for them.
            paths = await self._store.log.paths(self._source)
        path.turn_ids.reverse()
        await paced(_find_replacements(path, mentions))
        await paced(path.user_rewrites.resolve())
        path.is_revised |= bool(path.user_rewrites.offsets)
        path.revisions = defaultdict(list, {k: v for k, v in path.revisions.items() if not leaf or k <= leaf})
        return path

    async def _write_turns(self, load: SessionLoad, path: _Path) -> None:
        only_state_at = path.last_state_change if path.is_revised else 0
        copier = TurnCopier(
            self._source, self._target, path.user_rewrites, is_share=self._closed, only_state_at=only_state_at
        )
        pacer = Pacer()
        for start in range(0, len(path.turn_ids), _TURNS_AT_ONCE):
            wanted = path.turn_ids[start : start + _TURNS_AT_ONCE]
            page = await (await self._store.log.paths(self._source)).through(wanted[-1], len(wanted))
            if [turn.id for turn in page] != wanted:
                raise RelayError("unavailable", _CHANGED)
            for turn in page:
                own = _without_later_revisions(turn).until(path.through).without(path.replacing)
                wholes = [await self._entry_at(*at) for at in path.replacements.get(turn.id, {}).values()]
                later = [replace(each, turn=-turn.id) for each in reversed(path.revisions.pop(turn.id, []))]
                for entry in await paced(copier.entries(own, later, wholes)):
                    await self._write_entry(load, copier, entry)
                    if pacer.is_due:
                        await pacer.pause()
                if self._turn > 0:
                    self._offsets.last, self._turn = self._offsets.last + 1, -self._turn
                    await load.add(
                        self._offsets.last, self._turn, cancelled_ending(-self._turn, self._prompt_id)
                    )
        if self._turn:
            closing = frames.from_dict(frames.notification(COPY_METHOD, {"sessionId": self._target}))
            await load.add(max(time.time_ns() // 1000, self._offsets.last + 1), self._turn, closing)

    async def _entry_at(self, turn: int, position: Position) -> Entry:
        for entry in (await (await self._store.log.paths(self._source)).turn(turn)).entries:
            if entry.position == position and entry.mark != turns.HOLE:
                return entry
        raise RelayError("unavailable", _CHANGED)

    async def _write_entry(self, load: SessionLoad, copier: TurnCopier, entry: Entry) -> None:
        data = entry.frame
        if placeholders.is_in(data):
            data = b"".join([part async for part in self._store.log.conversations.fill(self._source, data)])
        data, file_ids = copier.with_own_links(data)
        for file_id in sorted(file_ids - self._file_ids) if self._store.loader.has_archive else ():
            self._file_ids.add(file_id)
            if file := await self._store.files.find(self._source, file_id):
                await load.add_file(
                    file.id, file.name, file.media_type, file.size, self._store.files.read(file)
                )
        frame = marked_as(entry.mark, data)
        offset, self._turn = self._offsets.renumber(entry)
        self._prompt_id = frame.key if offset == self._turn else self._prompt_id
        self._take_note(frame)
        await load.add(offset, self._turn, frame)

    def _take_note(self, frame: MarkedFrame) -> None:
        """The source's own titles may come from another branch, so the copy's are those of its frames."""
        if (note := frame.note) is None:
            return
        if frame.mark == turns.PROMPT and not self._titles.get("prompt_title"):
            self._titles |= {"prompt_title": note.title, "title_turn": note.title and self._turn}
        elif note.is_info and note.title is not None:
            self._titles["agent_title"] = note.title
        elif frame.mark == turns.END and note.usage:
            self._usage = [sum(pair) for pair in zip_longest(self._usage, note.usage, fillvalue=0)]

    def _fields(self) -> dict[str, object]:
        details = self._state.details
        fields = {"agent": self._state.agent, "usage": " ".join(map(str, self._usage)), **self._titles}
        if self._closed:
            return {**fields, "closed": 1}
        own = {"title": details.title, "metadata": details.metadata, "config": details.config}
        return {**fields, **{name: text for name, text in own.items() if text != "{}"}}


def _find_replacements(path: _Path, mentions: dict[int, list[Mention]]) -> Pausable[None]:
    messages, one_branch = MessageTurns(), Tree()
    for turn in sorted(mentions):
        for target, mention in (yield from messages.add(turn, mentions[turn], one_branch)):
            if target <= path.through:
                path.replacements.setdefault(target, {})[mention.name] = turn, mention.position
                path.replacing.add(mention.position)


def _without_later_revisions(turn: FoldedTurn) -> FoldedTurn:
    """A page of turns has only those revisions that lie in the page."""
    if not turn.entries or turn.entries[-1].position <= turn.last:
        return turn
    own = [entry for entry in turn.entries if entry.position <= turn.last]
    return FoldedTurn(turn.id, turn.previous, turn.after, turn.last, own, turn.following)
