"""Reads the documents of changed sessions for the list's streams."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Sequence
from itertools import filterfalse
from typing import NamedTuple

import msgspec

from relay.protocol.errors import RelayError, status
from relay.protocol.reads.entries import Session
from relay.server.streaming.list_backlog import ListChange
from relay.services.documents import session_document
from relay.store import Store

READS_AT_ONCE = 100
_READ_TIMEOUT_SECONDS = 0.5
"""How long the sessions on one Redis primary may hold up those on the others."""
_GATHER_SECONDS = 0.02
"""Readers that resume within this time share a round trip to Redis."""
_MOST_GATHERED = 500
_KEEP_SECONDS = 5
_MAX_KEPT_BYTES = 16 * 2**20
_OVERHEAD_BYTES = 400
"""About what Python needs to keep one update, beside its document."""


class ListUpdate(NamedTuple):
    """A change, with the state of its session at some time after it."""

    offset: int
    session: str
    """It is empty for a reset, which means that any session may have changed."""
    document: bytes | None = None
    """The session's document as JSON, or None if the session is gone."""
    is_unread: bool = False
    """Whether Redis failed to give the state. The subscriber then has to ask for it later."""


_Read = asyncio.Task[dict[ListChange, ListUpdate]]


class ListStates:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._shared: dict[ListChange, _Read] = {}
        """For each change, the read that has its state or is getting it."""
        self._gathering: tuple[list[ListChange], _Read] | None = None
        """The changes of the read that has yet to start, and that read."""
        self._kept_bytes = 0
        self._waking = asyncio.Lock()

    async def read(
        self, changes: Sequence[ListChange | ListUpdate], timeout: float | None = _READ_TIMEOUT_SECONDS
    ) -> list[ListUpdate]:
        """One update for each session's last change, in the order of the log."""
        last_offsets = {change.session: change.offset for change in changes}
        updates = {name: ListUpdate(at, name, is_unread=bool(name)) for name, at in last_offsets.items()}
        by_primary: defaultdict[object, list[str]] = defaultdict(list)
        for session in filter(None, updates):
            by_primary[self._store.log.shard_of(session)].append(session)

        async def read_primary(sessions: list[str]) -> None:
            with contextlib.suppress(TimeoutError):
                for start in range(0, len(sessions), READS_AT_ONCE):
                    some = sessions[start : start + READS_AT_ONCE]
                    async with asyncio.timeout(timeout):
                        states = await self._store.log.states(some)
                    for session, state in states.items():
                        updates[session] = _update(last_offsets[session], session, state)
                    if all(updates[session].is_unread for session in some):  # The primary is down.
                        return

        await asyncio.gather(*map(read_primary, by_primary.values()))
        return sorted(updates.values(), key=lambda update: update.offset)

    async def read_shared(self, changes: Sequence[ListChange]) -> list[ListUpdate]:
        """One update for each change. Callers that ask for a change within a few seconds share one read.

        Each change must be its session's latest. A state that was read after such a change is still current.
        """
        if missing := list(filterfalse(self._shared.__contains__, changes)):
            self._shared |= dict.fromkeys(missing, self._join_next_read(missing))
        reads = list(map(self._shared.__getitem__, changes))
        if unfinished := [read for read in set(reads) if not read.done()]:
            await asyncio.wait(unfinished)
            # One read can wake a thousand callers, which would all encode and write in one step of the loop.
            async with self._waking:
                await asyncio.sleep(0)
        return [read.result()[change] for change, read in zip(changes, reads, strict=True)]

    def _join_next_read(self, changes: list[ListChange]) -> _Read:
        if self._gathering is None or len(self._gathering[0]) >= _MOST_GATHERED:
            gathered: list[ListChange] = []
            self._gathering = gathered, asyncio.create_task(self._read_and_keep(gathered))
        self._gathering[0].extend(changes)
        return self._gathering[1]

    async def _read_and_keep(self, changes: list[ListChange]) -> dict[ListChange, ListUpdate]:
        kept: list[ListChange] = []
        try:
            if len(changes) < READS_AT_ONCE:
                await asyncio.sleep(_GATHER_SECONDS)
            if self._gathering and self._gathering[0] is changes:
                self._gathering = None
            read = {update.session: update for update in await self.read(changes)}
            # A session can change while the read gathers. Each reader then gets its own change's offset.
            updates = {each: ListUpdate(*each, *read[each.session][2:]) for each in changes}
            size = sum(len(update.document or b"") + _OVERHEAD_BYTES for update in updates.values())
            if self._kept_bytes + size <= _MAX_KEPT_BYTES:
                kept = [change for change, update in updates.items() if not update.is_unread]
                self._kept_bytes += size
                asyncio.get_running_loop().call_later(_KEEP_SECONDS, self._forget, kept, size)
            return updates
        finally:
            self._forget(list({*changes} - {*kept}), 0)

    def _forget(self, changes: list[ListChange], size: int) -> None:
        self._kept_bytes -= size
        for change in changes:
            del self._shared[change]


def _update(offset: int, session: str, state: Session | RelayError) -> ListUpdate:
    if isinstance(state, Session):
        return ListUpdate(offset, session, msgspec.json.encode(session_document(session, state)))
    # The list has no session that the store refuses, such as a deleted one.
    return ListUpdate(offset, session, is_unread=status(state) >= 500)
