"""Reading a session: its state, the facts for the cursor check, and where its turns start."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any, Literal

import msgspec

from relay.protocol import frames, turns
from relay.protocol.entries import Extent, Session
from relay.protocol.errors import RelayError, is_passing
from relay.protocol.offsets import Position, from_entry_id, to_entry_id, unspell
from relay.settings import Settings
from relay.store import scripts
from relay.store.address import Node
from relay.store.connections import Connections
from relay.store.keys import Keys
from relay.store.link import Command
from relay.store.writes import Writes, refusal

_LOOK = scripts.load("common", "look", flags="no-writes")

PAGE_BYTES = 256 * 1024
PAGE_ENTRIES = 1000
_PAGES_AT_ONCE = 16  # bounds what Redis and this process hold for pages on their way

RawEntry = tuple[bytes, list[bytes]]


class Look(msgspec.Struct):
    """What look.lua found."""

    kind: Literal["scripted", "bare", "missing", "deleted", "newer", "evicted"]
    format: str = ""
    now: int = 0
    tail: str = "0-0"
    first: int = 0
    turn: int = 0
    updated: int = 0
    closed: bool = False
    waiting: bool = False
    agent: str = ""
    prompt: str = ""
    ttl: int = -1
    due: int | None = None
    ending: str = ""
    pending: list[str] = []
    large: str = ""
    unsized: int = 0
    trimmed: bool = False
    has_cursor: bool = False
    head: str = ""
    head_prev: str = ""

    def session(self) -> Session:
        tail = from_entry_id(self.tail.encode())
        return Session(
            tail=tail,
            turn=self.turn,
            bare=self.kind == "bare",
            closed=self.closed,
            updated_ms=self.updated or int(tail) // 1000,
            expires_ms=self.now + self.ttl if self.ttl >= 0 else None,
            expires_in=self.ttl / 1000 if self.ttl >= 0 else None,
            due_in=None if self.due is None else (self.due - self.now) / 1000,
            agent=self.agent,
            prompt_id=self.prompt,
            waiting=self.waiting,
            pending=[frame.encode() for frame in self.pending],
            ending=self.ending.encode(),
        )

    def extent(self, tail: Position) -> Extent:
        removed = tail
        if self.head_prev:
            removed = unspell(self.head_prev.encode())
        elif self.head:
            # A bare entry does not say what came before it, so the place just before it stands in.
            head = from_entry_id(self.head.encode())
            lost = self.trimmed or 0 < self.first < head
            removed = (head - 1 if isinstance(head, int) else int(head)) if lost else 0
        return Extent(self.first, removed, self.has_cursor)


_unpack = msgspec.msgpack.Decoder(Look).decode


class Log:
    """Reads raise `not_found`, `deleted` or `newer_format` for a session that cannot be read."""

    def __init__(self, connections: Connections, keys: Keys, writes: Writes, settings: Settings) -> None:
        self._connections = connections
        self._keys = keys
        self._writes = writes
        self._limits = frames.Limits(settings.max_frame_bytes, settings.max_depth)
        self._slots = asyncio.Semaphore(_PAGES_AT_ONCE)

    async def state(self, session: str) -> Session:
        look, _ = await self.look(session, None, whole=True)
        return await self.describe(session, look, whole=True)

    async def describe(self, session: str, look: Look, *, whole: bool) -> Session:
        state = look.session()
        if state.bare and whole:
            await self._read_turn_off_frames(session, state)
        return state

    async def look(
        self, session: str, after: Position | None, *, whole: bool, through: bytes = b"+", count: int = 0
    ) -> tuple[Look, list[RawEntry]]:
        """One atomic read. A turn that it finds overdue is ended first."""
        keys = self._keys.session(session)
        cursor = b"" if after is None else to_entry_id(after)
        script: Command = ("EVALSHA", _LOOK, 2, keys.log, keys.state, cursor, int(whole))
        page: Command = ("XRANGE", keys.log, b"(" + cursor, through, "COUNT", count)
        for settled in (False, True):
            if count and cursor:
                async with self._slots:
                    packed, entries = await self._with_page(keys.slot, script, page)
            else:
                [packed], entries = await self._connections.call("read", keys.slot, script), []
            look = _unpack(packed)
            if settled or not (look.kind == "evicted" or (look.due is not None and look.due <= look.now)):
                break
            try:
                await self._writes.settle(session)
            except RelayError as error:
                if not is_passing(error):  # a Redis that refuses writes can still be read
                    raise
        if look.kind in ("scripted", "bare"):
            return look, entries
        if look.kind == "evicted":
            raise RelayError("unavailable", "Redis is evicting keys; it must run with noeviction")
        code = {"missing": "not_found", "deleted": "deleted", "newer": "newer_format"}[look.kind]
        raise refusal(code, session, look.format)

    async def _with_page(self, slot: int, script: Command, page: Command) -> tuple[bytes, list[RawEntry]]:
        try:
            reply = (await self._connections.call("read", slot, ("MULTI",), script, page, ("EXEC",)))[-1]
        except RelayError as error:
            if error.code != "redis_full":
                raise
            # A full Redis queues nothing in a transaction, not even a read. Through Lua a page is slower.
            [reply] = await self._connections.call("read", slot, (*script, page[3], page[5]))
        return (reply, []) if isinstance(reply, bytes) else (reply[0], reply[1])

    async def have_entries(self, cursors: Sequence[tuple[str, Position]]) -> list[bool]:
        """For each session and cursor, whether an entry follows. So does an error: a full read will tell."""
        asks = [(name, ("XRANGE", b"(" + to_entry_id(at), "+", "COUNT", 1)) for name, at in cursors]
        return [bool(reply) for reply in await self._ask_logs(asks)]

    async def have_logs(self, sessions: Sequence[str]) -> list[bool]:
        return [reply == 1 for reply in await self._ask_logs([(name, ("EXISTS",)) for name in sessions])]

    async def _ask_logs(self, asks: Sequence[tuple[str, Command]]) -> list[Any]:
        """Commands on sessions' logs, in one pipeline for each node. None where a node does not answer."""
        by_node: dict[Node | None, dict[int, Command]] = {}
        for number, (session, (verb, *arguments)) in enumerate(asks):
            keys = self._keys.session(session)
            by_node.setdefault(self._connections.node(keys.slot), {})[number] = (verb, keys.log, *arguments)
        replies: dict[int, Any] = {}

        async def ask(node: Node, commands: dict[int, Command]) -> None:
            found = await self._connections.link("read", node).send(list(commands.values()))
            replies.update(zip(commands, found, strict=True))

        await asyncio.gather(
            *(ask(node, each) for node, each in by_node.items() if node), return_exceptions=True
        )
        return [replies.get(number) for number in range(len(asks))]

    async def last_turns(
        self, session: str, count: int | None, before: Position | None
    ) -> tuple[Position, Position]:
        """The cursor before the last `count` turns, and the last position before `before`.

        Every entry names the last turn to start, so this takes one read for each turn.
        """
        end: Position = 0
        cursor: Position = 0
        for step in range((count or 0) + 1):
            raw = await self._back(session, b"+" if before is None else b"(" + to_entry_id(before), 1)
            if not raw:
                return (await self._just_before(session, before) if before and 0 < step == count else 0), end
            cursor = from_entry_id(raw[0][0])
            end = cursor if step == 0 else end
            if count is None or not (turn := await self.turn_at(session, cursor, raw[0])):
                return 0, end
            before = abs(turn)
        return cursor, end

    async def _just_before(self, session: str, position: Position) -> Position:
        """The cursor from which that entry comes with no gap, or 0 if it has been trimmed too."""
        raw = await self._back(session, to_entry_id(position), 1)
        return unspell(raw[0][1][3]) if raw and _is_scripted(raw[0][1]) else 0

    async def turn_at(self, session: str, position: Position, raw: RawEntry | None = None) -> int:
        """The turn after the entry at `position`."""
        if raw and _is_scripted(raw[1]):
            return int(raw[1][5])
        state = Session(position, 0)
        await self._read_turn_off_frames(session, state)
        return state.turn

    async def _read_turn_off_frames(self, session: str, state: Session) -> None:
        """Go back through bare entries to the ending before the last turn, and fold from there."""
        trail: list[tuple[int, frames.Frame]] = []
        started, turn = False, 0
        async for entry_id, fields in self._backwards(session, state.tail):
            if _is_scripted(fields):
                turn = int(fields[5])
                break
            frame = self.check_bare(fields)
            if frame.mark == turns.END and started:
                state.ending = frame.data
                break
            offset = int(from_entry_id(entry_id))
            if frame.mark in (turns.PROMPT, turns.RUNNING, turns.CONTENT):
                if started and trail[-1][1].mark == turns.RUNNING:
                    trail.pop()
                started = True
                trail.append((offset, frames.Frame(b"", turns.RUNNING)))
            elif frame.mark in (turns.END, turns.ASK, turns.ANSWER):
                trail.append((offset, frame))
        pending: dict[str, bytes] = {}
        for offset, frame in reversed(trail):
            turn, mark = turns.fold(turn, frame.mark, offset)
            if frame.mark == turns.END:
                state.ending, pending = frame.data if mark == turns.END else state.ending, {}
            elif mark == turns.ASK:
                pending[frame.key] = frame.data
            elif mark == turns.ANSWER:
                pending.pop(frame.key, None)
        state.turn, state.pending = turn, list(pending.values())

    async def _backwards(self, session: str, position: Position) -> AsyncIterator[RawEntry]:
        start, count = to_entry_id(position), 1
        while raw := await self._back(session, start, count):
            for entry in raw:
                yield entry
            start, count = b"(" + raw[-1][0], next_count(raw)

    async def _back(self, session: str, start: bytes, count: int) -> list[RawEntry]:
        if start == b"(0-0":
            return []
        keys = self._keys.session(session)
        [raw] = await self._connections.call(
            "read", keys.slot, ("XREVRANGE", keys.log, start, "-", "COUNT", count)
        )
        return list(raw)

    def check_bare(self, fields: list[bytes]) -> frames.Frame:
        text = dict(zip(fields[::2], fields[1::2], strict=True)).get(b"frame")
        try:
            if text is None:
                raise RelayError("invalid_frame", 'the entry has no "frame" field')
            return frames.parse(text, self._limits)
        except RelayError as error:
            return frames.Frame(error.detail.encode(), turns.INVALID)


def _is_scripted(fields: list[bytes]) -> bool:
    return len(fields) > 7 and fields[6] == b"mark" and fields[2] == b"prev"


def next_count(raw: list[RawEntry]) -> int:
    """As many entries as should fill a page, to judge by a sample of these."""
    sample = raw[:: max(1, len(raw) // 16)]
    size = sum(len(value) for _, fields in sample for value in fields) // len(sample)
    return max(1, min(PAGE_BYTES // max(size, 1), PAGE_ENTRIES, len(raw) * 32))
