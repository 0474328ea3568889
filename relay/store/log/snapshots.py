"""Atomic reads of a session: its state, the facts for the cursor check, and a page of its entries."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal

import msgspec

from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.errors import RelayError
from relay.protocol.offsets import Position, decode_position, from_entry_id, to_entry_id
from relay.protocol.reads.entries import Batch, Details, Entry, Extent, Session
from relay.protocol.turns import Phase
from relay.settings import Settings
from relay.store.bucket.cache import SegmentCache
from relay.store.install.install import Install
from relay.store.log.archived import ArchivedPages
from relay.store.log.backwards import BackwardReader, RawEntry
from relay.store.log.bare import BareReader
from relay.store.log.memory import Budget, SharedFetches
from relay.store.log.read_ahead import ReadAhead
from relay.store.log.refusals import refusal
from relay.store.redis import scripts
from relay.store.redis.address import Node
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys
from relay.store.redis.link import Command
from relay.store.sizes import LARGE_BYTES

_SNAPSHOT = scripts.load("log.snapshot", "no-writes")

_PAGES_AT_ONCE = 16  # This bounds what Redis and this process hold for pages on their way.


class _Pointer(msgspec.Struct):
    offset: int
    bytes: int = LARGE_BYTES
    frame: str | None = None


class _Large(msgspec.Struct):
    id: str
    bytes: int


class Snapshot(msgspec.Struct):
    """What snapshot.lua found."""

    kind: Literal["scripted", "bare", "missing", "deleted", "newer", "older", "evicted"]
    format: int = 0
    now: int = 0
    tail: str = "0-0"
    first: int = 0
    turn: int = 0
    updated: int = 0
    closed: bool = False
    phase: Phase = Phase.IDLE
    agent: str = ""
    prompt: str = ""
    ttl: int = -1
    due: int | None = None
    ending: _Pointer | None = None
    pending: list[_Pointer] = []
    large: _Large | None = None
    """The entry after the cursor, if that is too large for the page."""
    next_through: int | None = None
    checked: bool = False
    trimmed: bool = False
    has_cursor: bool = False
    head: str = ""
    head_prev: str = ""
    details: Details = msgspec.field(default_factory=Details)
    has_known: bool = False
    """Whether the log still has the offset that the caller knew."""
    forks: str = ""
    """If `has_known`, only the forks that the caller lacks."""
    began: str = ""
    trims: int = 0
    archived: int = 0
    segments: str = ""
    """The list of segments, if the cursor is before the `archived` offset."""

    def session(self) -> Session:
        tail = from_entry_id(self.tail.encode())
        return Session(
            tail=tail,
            last_turn=self.turn,
            phase=self.phase,
            bare=self.kind == "bare",
            closed=self.closed,
            updated_ms=self.updated or int(tail) // 1000,
            expires_ms=self.now + self.ttl if self.ttl >= 0 else None,
            expires_in=self.ttl / 1000 if self.ttl >= 0 else None,
            due_in=None if self.due is None else (self.due - self.now) / 1000,
            agent=self.agent,
            prompt_id=self.prompt,
            details=self.details,
        )

    def last_start(self) -> FoldedTurn | None:
        """The last turn without its entries, if the state says where it began. It does not for a fork."""
        turn, after, previous = self.began.split(" ") if self.began else ("", "", "")
        if turn != str(self.turn):
            return None
        position = decode_position(after.encode())
        return FoldedTurn(self.turn, int(previous), position, position)

    def extent(self, tail: Position) -> Extent:
        removed = tail
        if self.head_prev:
            removed = decode_position(self.head_prev.encode())
        elif self.head:
            # A bare entry does not say what came before it, so the place just before it stands in.
            head = from_entry_id(self.head.encode())
            lost = self.trimmed or 0 < self.first < head
            removed = (head - 1 if isinstance(head, int) else int(head)) if lost else 0
        return Extent(self.first, removed, self.has_cursor)


_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(Snapshot).decode


class LogReader:
    """Reads raise `not_found`, `deleted` or `newer_format` for a session that cannot be read."""

    def __init__(
        self,
        connections: Connections,
        keys: Keys,
        install: Install,
        cache: SegmentCache,
        repair: Callable[[str], Awaitable[object]],
        settings: Settings,
    ) -> None:
        """A read never writes. It calls `repair` only for a session that cannot be read as it is stored."""
        self._connections, self._keys, self._install = connections, keys, install
        self._cache, self._repair = cache, repair
        self.backwards = BackwardReader(connections, keys)
        self.bare = BareReader(connections, keys, self.backwards, settings)
        self.page_slots = asyncio.Semaphore(_PAGES_AT_ONCE)
        self.ahead = ReadAhead[tuple[Snapshot, list[RawEntry]]]()
        self.budget = Budget(settings.max_buffered_bytes)
        self.shared = SharedFetches(self.budget)

    async def state(self, session: str, request_key: str | None = None) -> Session:
        """The session without its last ending. This never waits for readers' memory.

        With `request_key`, only the request with that key counts as pending.
        """
        more: dict[str, object] = {"details": True} | (
            {} if request_key is None else {"request_key": request_key}
        )
        found, _ = await self.snapshot(session, None, whole=request_key != "", more=more)
        found.ending = None
        state = await self.describe(session, found, whole=True, shared=False)
        if state.bare:
            await self.bare.add_details(session, state, is_trimmed=found.trimmed)
        return state

    async def turns(self, session: str, known: int, forks_bytes: int) -> tuple[Snapshot, Session]:
        """The session's forks and its last turn, for a caller who has seen the log through `known`."""
        more: dict[str, object] = {"turns": {"known": known, "forks_bytes": forks_bytes}}
        found, _ = await self.snapshot(session, None, whole=False, more=more)
        return found, await self.describe(session, found, whole=found.kind == "bare")

    async def archived(self, session: str, found: Snapshot | None = None) -> ArchivedPages:
        """The segments that the snapshot `found` lists, or else the current ones."""
        if found:
            return ArchivedPages(self._cache, self.shared, session, found.first, found.segments)
        keys = self._keys.session(session)
        command = ("HMGET", keys.state, "first", "segments")
        [(first, listed)] = await self._connections.call("read", keys.slot, command)
        return ArchivedPages(self._cache, self.shared, session, int(first or 0), listed)

    async def describe(self, session: str, found: Snapshot, *, whole: bool, shared: bool = True) -> Session:
        state = found.session()
        if state.bare and whole:
            await self.bare.add_turn(session, state)
        elif whole:
            await self._add_frames(session, state, found, shared)
        return state

    async def _add_frames(self, session: str, state: Session, found: Snapshot, shared: bool) -> None:
        pointers = [*found.pending, *([found.ending] if found.ending else [])]
        texts: dict[Position, bytes] = {each.offset: each.frame.encode() for each in pointers if each.frame}
        if elsewhere := [each for each in pointers if each.frame is None]:
            offsets, size = tuple(each.offset for each in elsewhere), sum(each.bytes for each in elsewhere)

            async def fetch() -> Batch:
                raw = await self.fetch(session, offsets, size)
                return Batch(0, [Entry(from_entry_id(at), fields[1], 0, fields[7]) for at, fields in raw])

            state.shared = await (self.shared.get((session, offsets), size, fetch) if shared else fetch())
            texts |= {entry.position: entry.frame for entry in state.shared.entries}
        state.pending = [texts[each.offset] for each in found.pending if each.offset in texts]
        state.ending = texts.get(found.ending.offset, b"") if found.ending else b""

    async def snapshot(
        self,
        session: str,
        after: Position | None,
        *,
        whole: bool,
        room: int = 0,
        distrusts_sizes: bool = False,
        through: int | None = None,
        more: dict[str, object] | None = None,
    ) -> tuple[Snapshot, list[RawEntry]]:
        """One atomic read, with the entries `through` an offset or else `room` bytes of them.

        If it `distrusts_sizes`, the sizes that the state has noted are not believed.
        """
        cursor = None if after is None else to_entry_id(after).decode()
        request: dict[str, Any] = {"whole": whole, "room": room, "distrusts_sizes": distrusts_sizes} | (
            {"cursor": cursor} if cursor else {}
        )
        request |= more or {}
        packed, entries = await self._call(session, request, through)
        if (found := _unpack(packed)).kind in ("older", "evicted"):
            await self._repair(session)
            packed, entries = await self._call(session, request, through)
            found = _unpack(packed)
        if found.kind in ("scripted", "bare"):
            return found, entries
        if found.kind in ("older", "evicted"):
            raise RelayError("unavailable", "Redis is evicting keys; it must run with noeviction")
        if found.kind == "missing" and self._install.archives:
            await self._install.require_whole(session)
        code = {"missing": "not_found", "deleted": "deleted", "newer": "newer_format"}[found.kind]
        raise refusal(code, session, str(found.format))

    async def _call(self, session: str, request: dict[str, Any], through: int | None) -> Sequence[Any]:
        keys, call = self._keys.session(session), self._connections.call
        script: Command = ("EVALSHA", _SNAPSHOT, 2, keys.log, keys.state)
        if through:
            snapshot = (*script, _pack(request | {"through": through}))
            page = ("XRANGE", keys.log, "(" + request["cursor"], to_entry_id(through))
            try:
                (packed, _), entries = (await call("read", keys.slot, ("MULTI",), snapshot, page, ("EXEC",)))[
                    -1
                ]
                return packed, entries
            except RelayError as error:
                # A full Redis queues nothing in a transaction, not even a read.
                if error.code != "redis_full":
                    raise
        reply: Sequence[Any] = (await call("read", keys.slot, (*script, _pack(request))))[0]
        return reply

    async def fetch(self, session: str, positions: Sequence[Position], size: int) -> list[RawEntry]:
        """The entries at these positions that the log still has. `size` is roughly their bytes."""
        keys = self._keys.session(session)
        commands = [("XRANGE", keys.log, at, at) for at in map(to_entry_id, positions)]
        found = await self._connections.call("read", keys.slot, *commands, size=size)
        return [entry for entries in found for entry in entries]

    async def has_entries_after(self, cursors: Sequence[tuple[str, Position]]) -> list[bool]:
        """For each session and cursor, whether an entry follows.

        An error reply counts as True, so that the caller makes a full read and finds the error.
        """
        asks = [(name, ("XRANGE", b"(" + to_entry_id(at), "+", "COUNT", 1)) for name, at in cursors]
        return [bool(reply) for reply in await self._ask_logs(asks)]

    async def has_logs(self, sessions: Sequence[str]) -> list[bool]:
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
