"""The one stream of every session's changes, and the two ways to read it.

- A list stream and a replica's metrics each keep their own position, and read pages from there.
- Work that one replica should do for all, as for the audit record, is a named consumer. Redis keeps its
  position.

The list of sessions, the archive's work and the scheduler's jobs must follow a change even while no replica
runs. So they are updated in the step that adds the change to the stream.
"""

import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec

from relay.protocol.offsets import from_entry_id, to_entry_id
from relay.settings import Settings, milliseconds
from relay.store.events import (
    Change,
    Event,
    FeedbackGiven,
    LifecycleEntry,
    SessionDeleted,
    decode_change,
    encode_change,
)
from relay.store.jobs import Job, Topic
from relay.store.redis import scripts
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys, slot_of

logger = logging.getLogger("relay")

_STREAM = scripts.load("lifecycle.stream", "allow-oom")
_KEYS = (
    *("lifecycle", "published", "consumers", "lineage"),
    *("updated", "names", "archive", "unmoved", "unarchived"),
    *("jobs:sessions", "jobs:index", "jobs:archive"),
)
_LATE_UPDATE_MS = 60_000  # Another writer may still put a deleted session back on the list.


class Publication(msgspec.Struct, tag_field="op", tag="publish"):
    """Changes for the stream, and all that follows from them. Publishing it twice does no harm."""

    entries: list[tuple[str, str, bool]] = []
    """For each entry: a key that no other change has, its session, and whether it is audited."""
    records: list[bytes] = []
    """The record of each entry."""
    updated: dict[str, int] = {}
    removed: list[str] = []
    """`updated` and `removed` are for the list of sessions."""
    unarchived: dict[str, int] = {}
    """The sessions that have something new for the archive, and since when."""
    jobs: list[tuple[Topic, str, int]] = []
    """Each job's topic, the job, and the time in ms by which it is to run."""
    cancelled_jobs: list[tuple[Topic, str]] = []
    guards: list[str] = []
    """These jobs are put off until `guard_ms` from now."""
    guard_ms: int = 0

    def add_change(self, key: str, session: str, record: bytes, change: Change, *, is_audited: bool) -> None:
        if change.events:
            self.entries.append((key, session, is_audited))
            self.records.append(record)
        if change.wake_at_ms is not None:
            self.schedule("sessions", Job("wake", session), change.wake_at_ms)
        if change.has(SessionDeleted):
            self.removed.append(session)
            self.cancelled_jobs.append(("sessions", str(Job("wake", session))))
            self.schedule("index", Job("prune", session), change.time_ms + _LATE_UPDATE_MS)
            self.schedule("archive", Job("erase", session), 0)  # A delete goes before all other jobs.
        elif session and (change.is_listed or change.has(FeedbackGiven)):
            self.unarchived[session] = change.time_ms

    def add_event(self, session: str, event: Event, pool: str = "") -> None:
        """Add an event that no write to a session has made. An event about no session has an empty one."""
        change = Change(int(time.time() * 1000), [event], pool)
        self.add_change(secrets.token_hex(8), session, encode_change(change), change, is_audited=False)

    def add_activity(
        self, session: str, updated_ms: int, retention_ms: int | None, *, is_crowded: bool
    ) -> None:
        """A session that `is_crowded` has finished turns that must be archived before they are trimmed."""
        self.updated[session] = updated_ms
        self.unarchived[session] = max(updated_ms, self.unarchived.get(session, 0))
        if retention_ms:
            self.schedule("index", Job("prune", session), updated_ms + retention_ms)
        if is_crowded:
            self.schedule("archive", Job("move", session), updated_ms)

    def schedule(self, topic: Topic, job: Job, by_ms: int) -> None:
        self.jobs.append((topic, str(job), by_ms))


class LifecycleStream:
    PAGE_ENTRIES = 1000

    def __init__(self, connections: Connections, keys: Keys, settings: Settings) -> None:
        self._connections = connections
        self._keys = [keys.shared(name) for name in _KEYS]
        self._slot = slot_of(self._keys[0])
        self._lease_ms = milliseconds(settings.redis_timeout)

    async def publish(self, publication: Publication) -> int:
        """Returns Redis's time in ms. A write's change comes here only through the outbox."""
        # Lua's msgpack has no type for bytes, so the records are arguments of their own.
        request = msgspec.structs.replace(publication, records=[])
        return int(await self._call(request, *publication.records, durable=True))

    async def last(self, lineage: str | None = None) -> int:
        """The last entry's offset. If the primaries' `lineage` has changed, this first adds a `Failover`."""
        return int(from_entry_id(await self._call({"op": "last", "lineage": lineage or None})))

    async def starting_at(self, offset: int) -> list[LifecycleEntry]:
        """The next page of entries, including the one at `offset`."""
        command = ("XRANGE", self._keys[0], to_entry_id(offset), "+", "COUNT", self.PAGE_ENTRIES)
        return [_entry(*raw) for raw in (await self._connections.call("read", self._slot, command))[0]]

    async def after(self, offset: int) -> list[LifecycleEntry] | None:
        """The next entries, or None if no entry has that offset: it was trimmed, or lost in a failover."""
        found = await self.starting_at(offset)
        return found[1:] if found and found[0].offset == offset else None

    async def ending_at(self, offset: int) -> list[LifecycleEntry]:
        """The page that ends with the entry at `offset`, oldest first. It is empty if that entry is gone."""
        command = ("XREVRANGE", self._keys[0], to_entry_id(offset), "-", "COUNT", self.PAGE_ENTRIES)
        found = [_entry(*raw) for raw in (await self._connections.call("read", self._slot, command))[0]]
        return found[::-1] if found and found[0].offset == offset else []

    async def has(self, offset: int) -> bool:
        command = ("XRANGE", self._keys[0], to_entry_id(offset), to_entry_id(offset))
        return bool((await self._connections.call("read", self._slot, command))[0])

    async def consume(
        self, consumer: str, handle: Callable[[Sequence[LifecycleEntry]], Awaitable[None]]
    ) -> None:
        """Handle the entries that are new to the consumer, a page at a time, and return when none are left.

        A page is leased for --redis-timeout. If `handle` raises or takes longer, or this process dies, the
        page is handled again. So for slow work, such as a call to another service, `handle` schedules a job.
        """
        while True:
            request = {
                "op": "take",
                "consumer": consumer,
                "most": self.PAGE_ENTRIES,
                "lease_ms": self._lease_ms,
            }
            position, is_whole, found = await self._call(request)
            if not found:
                return
            if not is_whole and position != b"0-0":
                logger.warning(
                    "The consumer %r was away for so long that it may have missed changes", consumer
                )
            await handle([_entry(*raw) for raw in found])
            await self._call({"op": "commit", "consumer": consumer, "position": found[-1][0].decode()})

    async def _call(self, request: object, *records: bytes, durable: bool = False) -> Any:
        command = (
            "EVALSHA",
            _STREAM,
            len(self._keys),
            *self._keys,
            msgspec.msgpack.encode(request),
            *records,
        )
        return (await self._connections.call("read", self._slot, command, durable=durable))[0]


def _entry(entry_id: bytes, fields: list[bytes]) -> LifecycleEntry:
    _, session, _, record, _, audited = fields
    return LifecycleEntry(
        int(from_entry_id(entry_id)), session.decode(), decode_change(record), audited == b"1"
    )
