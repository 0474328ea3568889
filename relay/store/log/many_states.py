"""Reads sessions' states with plain commands, and many of them at once.

The script that reads one session costs about five times as much as reading the state's fields. So this reads
the fields, in one pipeline for each Redis primary. They are all there is to know of a session with no
pending request, no queued prompt and no entry from another program. Any other session goes to the script.
"""

import asyncio
from collections import defaultdict
from collections.abc import Coroutine, Sequence
from typing import Any

from relay.protocol.errors import RelayError
from relay.protocol.offsets import to_entry_id
from relay.protocol.reads.entries import Details, Session
from relay.protocol.turns import Phase
from relay.store.log.snapshots import LogReader, Snapshot
from relay.store.redis.address import Node
from relay.store.redis.connections import Connections
from relay.store.redis.keys import FORMAT, Keys
from relay.store.redis.link import Command, parse_time_ms

_NEED_THE_SCRIPT = (b"deleted", b"loader", b"queue", b"suspension", b"pending")
_FIELDS = (
    *(b"format", b"length", b"tail", b"turn", b"phase", b"closed", b"updated", b"deadline", b"cancel"),
    *(b"agent", b"prompt", b"created", b"origin", b"title", b"agent_title", b"prompt_title"),
    *(b"metadata", b"config", b"usage", b"name", *_NEED_THE_SCRIPT),
)
_SUMMARY_FIELDS = _FIELDS[:-1]
"""A summary leaves out `pending`, which is the last field and can be large."""
_TURN_FIELDS = (
    b"format",
    b"length",
    b"tail",
    b"turn",
    b"phase",
    b"began",
    b"trims",
    b"archived",
    b"deleted",
    b"loader",
)
_FORMAT = b"%d" % FORMAT


class ManyStates:
    def __init__(self, connections: Connections, keys: Keys, reader: LogReader) -> None:
        self._connections, self._keys, self._reader = connections, keys, reader

    async def read(self, sessions: Sequence[str], *, pending: bool = True) -> dict[str, Session | RelayError]:
        """For each session, in the given order, what `LogReader.state` would return or raise."""
        found: dict[str, Session | RelayError] = {}

        async def read_by_script(session: str) -> None:
            try:
                found[session] = await self._reader.state(session, None if pending else "")
            except RelayError as error:
                found[session] = error

        async def read_node(node: Node | None, names: list[str]) -> None:
            try:
                fields = _FIELDS if pending else _SUMMARY_FIELDS
                found.update(await self._plain_states(node, names, fields) if node else {})
            except RelayError as error:
                found.update(dict.fromkeys(names, error))
            await _run_all([read_by_script(name) for name in names if name not in found])

        await _run_all([read_node(node, names) for node, names in self._by_node(sessions).items()])
        return {session: found[session] for session in sessions}

    async def turns(self, session: str, known: int, forks_bytes: int) -> tuple[Snapshot, Session]:
        """What `LogReader.turns` gives, and also where the last turn began.

        No script is needed if the caller knows the log up to its tail, or up to the start of its last turn.
        """
        keys = self._keys.session(session)
        if node := self._connections.node(keys.slot):
            commands = ("HMGET", keys.state, *_TURN_FIELDS), ("XLEN", keys.log)
            values, length = await self._connections.link("read", node).send(commands)
            if isinstance(values, list) and (found := _plain_turns(known, length, *values)):
                return found, found.session()
        return await self._reader.turns(session, known, forks_bytes)

    async def fields(self, sessions: Sequence[str], names: Sequence[str]) -> list[list[bytes | None]]:
        """These fields of each session's state. A session that does not exist has None for each."""
        found: dict[str, Any] = {}
        words = [name.encode() for name in names]

        async def read_node(node: Node | None, some: list[str]) -> None:
            commands = [("HMGET", self._keys.session(session).state, *words) for session in some]
            replies = await self._connections.link("read", node).send(commands) if node else commands
            for session, command, reply in zip(some, commands, replies, strict=True):
                if not isinstance(reply, list):  # `call` finds the primary, and raises any other error.
                    [reply] = await self._connections.call("read", self._keys.session(session).slot, command)
                found[session] = reply

        await asyncio.gather(*(read_node(node, some) for node, some in self._by_node(sessions).items()))
        return [found[session] for session in sessions]

    def _by_node(self, sessions: Sequence[str]) -> dict[Node | None, list[str]]:
        by_node: defaultdict[Node | None, list[str]] = defaultdict(list)
        for session in sessions:
            by_node[self._connections.node(self._keys.session(session).slot)].append(session)
        return by_node

    async def _plain_states(
        self, node: Node, sessions: list[str], fields: Sequence[bytes]
    ) -> dict[str, Session]:
        commands: list[Command] = [("TIME",)]
        for keys in map(self._keys.session, sessions):
            commands += (("HMGET", keys.state, *fields), ("XLEN", keys.log), ("PTTL", keys.state))
        clock, *replies = await self._connections.link("read", node).send(commands)
        if not isinstance(clock, list):
            return {}
        now_ms = parse_time_ms(clock)
        rows = zip(sessions, replies[::3], replies[1::3], replies[2::3], strict=True)
        return {name: state for name, *row in rows if (state := _plain_state(now_ms, *row))}


def seconds_until_due(now_ms: int, deadline: bytes | None, cancel: bytes | None) -> float:
    """How long until an open turn must be ended: at its deadline, or sooner if a cancel times out."""
    due_ms = int(deadline or now_ms)
    return (min(due_ms, int(cancel or due_ms)) - now_ms) / 1000


def _plain_state(now_ms: int, values: Any, length: Any, ttl_ms: Any) -> Session | None:
    """None if the script must read the session. That is also so if a reply is an error, such as MOVED."""
    if not (isinstance(values, list) and isinstance(ttl_ms, int)):
        return None
    field = dict(zip(_FIELDS, values, strict=False))
    is_plain = field[b"format"] == _FORMAT and int(field[b"length"] or 0) == length
    if not is_plain or any(values[len(_FIELDS) - len(_NEED_THE_SCRIPT) :]):
        return None
    tail, phase = int(field[b"tail"] or 0), field[b"phase"]
    return Session(
        tail=tail,
        last_turn=int(field[b"turn"] or 0),
        phase=Phase(phase.decode()) if phase else Phase.IDLE,
        closed=field[b"closed"] is not None,
        updated_ms=int(field[b"updated"] or 0) or tail // 1000,
        expires_ms=now_ms + ttl_ms if ttl_ms >= 0 else None,
        expires_in=ttl_ms / 1000 if ttl_ms >= 0 else None,
        due_in=seconds_until_due(now_ms, field[b"deadline"], field[b"cancel"]) if phase else None,
        agent=_text(field[b"agent"]) or "",
        prompt_id=_text(field[b"prompt"]) or "",
        details=Details(
            created=int(field[b"created"] or 0),
            origin=None if field[b"origin"] is None else int(field[b"origin"]),
            title=_text(field[b"title"]),
            agent_title=_text(field[b"agent_title"]),
            prompt_title=_text(field[b"prompt_title"]),
            metadata=_text(field[b"metadata"]) or "{}",
            config=_text(field[b"config"]) or "{}",
            usage=_text(field[b"usage"]) or "",
            last_holder=_text(field[b"name"]) or "",
        ),
    )


def _plain_turns(known: int, length: Any, *values: bytes | None) -> Snapshot | None:
    """None if only the script can say whether the log has `known`, and which forks have come since."""
    format, stored_length, tail, turn, phase, began, trims, archived, deleted, loader = values
    if format != _FORMAT or int(stored_length or 0) != length or deleted or loader:
        return None
    found = Snapshot(
        "scripted", tail=to_entry_id(int(tail or 0)).decode(), turn=int(turn or 0), has_known=True
    )
    found.phase, found.began = Phase(phase.decode()) if phase else Phase.IDLE, (began or b"").decode()
    found.trims, found.archived = int(trims or 0), int(archived or 0)
    start = found.last_start()
    is_known = known == int(tail or 0) or (known and known == found.turn) or (start and known == start.after)
    return found if is_known else None


async def _run_all(work: Sequence[Coroutine[None, None, None]]) -> None:
    """A lone piece of work needs no task of its own."""
    if len(work) == 1:
        await work[0]
    elif work:
        await asyncio.gather(*work)


def _text(value: bytes | None) -> str | None:
    return None if value is None else value.decode()
