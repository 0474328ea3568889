"""The reader of bare entries: those that somebody added with a plain XADD.

A bare entry has only its frame. So this reader checks and marks each frame as it reads it, and works out from
the frames what write.lua would have kept in the session's state. No other code in the store knows how.
"""

import contextlib

from relay.protocol import frames, sub_agents, turns
from relay.protocol.errors import RelayError
from relay.protocol.offsets import Position, from_entry_id, to_entry_id
from relay.protocol.reads.entries import Entry, Session
from relay.protocol.turns import MarkedFrame, Phase, TurnTracker
from relay.settings import Settings
from relay.store.bucket.layout import parse_segments
from relay.store.log.backwards import BackwardReader, RawEntry, is_scripted
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys

_STARTING = (turns.PROMPT, turns.RUNNING, turns.CONTENT)
_REMEMBERED_IDS = 10_000

TrackedPosition = tuple[Position, TurnTracker]
"""The last bare entry that a caller has read, and the turn's state after it."""


class BareReader:
    def __init__(
        self, connections: Connections, keys: Keys, backwards: BackwardReader, settings: Settings
    ) -> None:
        self._connections, self._keys, self._backwards = connections, keys, backwards
        self._limits = frames.Limits(settings.max_frame_bytes, settings.max_depth)
        self._are_children: dict[tuple[str, int], bool] = {}
        """For a session and the hash of a `sessionId` in its frames, whether that is a sub-agent's."""

    async def entry(
        self,
        session: str,
        position: Position,
        fields: list[bytes],
        prev: Position,
        tracked: TrackedPosition | None,
    ) -> tuple[Entry, TrackedPosition]:
        """The entry after `prev`. Handing the `tracked` back with the next one saves a scan."""
        tracker = tracked[1] if tracked and tracked[0] == prev else (await self._tracker_at(session, prev))[0]
        frame = await self._attributed(session, self._parse(fields), position)
        mark = tracker.fold(frame, position)
        return Entry(position, frame.data, tracker.turn, mark, prev), (position, tracker)

    async def turn_at(self, session: str, position: Position) -> int:
        """The turn at that position, in the form that an entry stores."""
        return (await self._tracker_at(session, position))[0].turn

    async def add_turn(self, session: str, state: Session) -> None:
        """Fill in a bare session's turn, its pending requests and its last ending."""
        tracker, kept = await self._tracker_at(session, state.tail)
        state.last_turn, state.phase = abs(tracker.turn), Phase.RUNNING if tracker.turn > 0 else Phase.IDLE
        state.ending = kept.get(tracker.ending or 0, b"")
        state.pending = [kept[position] for position in tracker.pending.values()]

    async def add_details(self, session: str, state: Session, *, is_trimmed: bool) -> None:
        """Fill in a bare session's time, and the title of its first prompt."""
        opening = await self._opening(session)
        state.details.created = int(from_entry_id(opening[0][0])) // 1000 if opening else state.updated_ms
        marked = (self._parse(fields) for _, fields in opening if not is_trimmed)
        notes = (frame.note for frame in marked if frame.mark == turns.PROMPT and frame.note)
        state.details.prompt_title = next((note.title for note in notes), None)

    async def _tracker_at(
        self, session: str, position: Position
    ) -> tuple[TurnTracker, dict[Position, bytes]]:
        """The turn's state after that entry, and the frames that it may point to.

        This goes back to a sure ending before the last turn, and folds from there.
        """
        trail: list[tuple[Position, MarkedFrame]] = []
        has_started, tracker = False, TurnTracker()
        async for entry_id, fields in self._backwards.walk(session, to_entry_id(position)):
            if is_scripted(fields):
                tracker = TurnTracker(int(fields[5]))
                break
            at = from_entry_id(entry_id)
            frame = await self._attributed(session, self._parse(fields), at)
            if frame.mark == turns.CONTENT and sub_agents.is_from_sub_agent(frame):
                continue
            if frame.mark not in (turns.ASK, turns.END):
                frame.data = b""
            if frame.mark == turns.CONTENT and trail and trail[-1][1].mark == turns.CONTENT:
                trail.pop()
            if frame.key or frame.mark in _STARTING:
                trail.append((at, frame))
            if frame.mark == turns.END and not frame.id and has_started:
                tracker.ending = at
                break
            has_started |= frame.mark in _STARTING
        else:  # A stray bare entry may follow what has moved to the archive.
            keys = self._keys.session(session)
            [listed] = await self._connections.call("read", keys.slot, ("HGET", keys.state, "segments"))
            tracker = TurnTracker(parse_segments(listed)[-1].turn if listed else 0)
        for at, frame in reversed(trail):
            tracker.fold(frame, at)
        return tracker, {at: frame.data for at, frame in trail}

    async def _attributed(self, session: str, frame: MarkedFrame, position: Position) -> MarkedFrame:
        """The frame, with the flag if it is an announced sub-agent's."""
        if child := sub_agents.announced_by(frame):
            self._remember(session, child, is_child=True)
        if (name := sub_agents.unflagged_session(frame)) in (None, session):
            return frame
        assert name is not None
        if (is_child := self._are_children.get((session, hash(name)))) is None:
            self._remember(
                session, name, is_child=(is_child := await self._is_announced(session, name, position))
            )
        return sub_agents.flagged(frame) if is_child else frame

    def _remember(self, session: str, name: str, *, is_child: bool) -> None:
        if len(self._are_children) >= _REMEMBERED_IDS:
            del self._are_children[next(iter(self._are_children))]
        self._are_children[session, hash(name)] = is_child

    async def _is_announced(self, session: str, name: str, before: Position) -> bool:
        """The id with which the log opens is the agent's own. Only another one is looked for."""
        opening = (
            sub_agents.unflagged_session(self._parse(fields)) for _, fields in await self._opening(session)
        )
        if next(filter(None, opening), None) == name:
            return False
        async with contextlib.aclosing(self._backwards.walk(session, to_entry_id(before))) as entries:
            async for _, fields in entries:
                if any(b"subagent_update" in each for each in fields) and self._announces(fields, name):
                    return True
        return False

    def _announces(self, fields: list[bytes], name: str) -> bool:
        return sub_agents.announced_by(self._parse(fields)) == name

    async def _opening(self, session: str) -> list[RawEntry]:
        keys = self._keys.session(session)
        [opening] = await self._connections.call(
            "read", keys.slot, ("XRANGE", keys.log, "-", "+", "COUNT", 8)
        )
        return list(opening)

    def _parse(self, fields: list[bytes]) -> MarkedFrame:
        text = dict(zip(fields[::2], fields[1::2], strict=True)).get(b"frame")
        try:
            if text is None:
                raise RelayError("invalid_frame", 'the entry has no "frame" field')
            return frames.parse(text, self._limits)
        except RelayError as error:
            return MarkedFrame(error.detail.encode(), turns.INVALID)
