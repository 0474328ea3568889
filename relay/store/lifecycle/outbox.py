"""Getting each change to the lifecycle stream at least once, even if its writer dies.

On a Cluster, a session's script cannot reach the stream. So this is a transactional outbox:

1. Before a process writes to a session, it schedules a `recover` job for it. That job is the write's guard.
   The process keeps putting it off while it goes on writing, and cancels it when all is published.
2. The script stores the change's record in the session's state, in the same step as the change.
3. The process publishes the record a moment later, together with others, and removes it from the state.
4. If the process dies, its guard falls due, and another process publishes what is left.

On a Cluster, the shard with the shared keys may be down while the session's is up. The write then goes ahead
without a guard, and the process schedules one as soon as it can.
"""

import asyncio
import contextlib
import math
import secrets
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from relay.protocol.errors import RelayError
from relay.settings import Settings, milliseconds
from relay.store.events import Change, FramesStored, decode_change
from relay.store.jobs import DelayedJobs, Job, Topic
from relay.store.lifecycle.stream import LifecycleStream, Publication
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys

_GATHER_SECONDS, _FLUSH_SECONDS, _RETRY_SECONDS = 0.02, 1.0, 0.5
_GUARD_WAIT_SECONDS = 1.0
_AT_ONCE = 500
_MOST_UNPUBLISHED = 10_000
"""Further changes are kept only in their sessions' states, from where the guards recover them."""
_ABANDONED_US = 60_000_000  # A record this old is recovered, whichever guard it had.

ChangeObserver = Callable[[str, Change], bool]
"""Called with a session and a change. Returns whether the change's actions are now in the audit record."""


@dataclass(slots=True)
class Guard:
    job: Job
    until_ms: int | None = None
    """When the job is due, by Redis's clock. A change that reaches Redis later is refused."""
    renew_at: float = -math.inf
    expires_at: float = -math.inf
    used_at: float = field(default_factory=time.monotonic)
    arming: asyncio.Task[None] | None = None
    unfinished: int = 0
    """The number of writes that are on their way, plus the records that are still in the state."""
    must_run: bool = False
    """Whether the state may have a record that this process does not know. The job is then not cancelled."""
    is_streaming: bool = False
    """Whether this process's last write to the session added content to a running turn."""


class _Record(NamedTuple):
    guard: Guard
    field: str
    data: bytes
    change: Change


class _Activity(NamedTuple):
    updated_ms: int
    retention_ms: int | None
    is_crowded: bool


class EventOutbox:
    def __init__(
        self,
        connections: Connections,
        keys: Keys,
        stream: LifecycleStream,
        jobs: DelayedJobs,
        settings: Settings,
        audit: ChangeObserver | None,
    ) -> None:
        self._audit, self._is_cluster = audit, connections.address.kind == "cluster"
        self._connections, self._keys, self._stream, self._jobs = connections, keys, stream, jobs
        self._guard_seconds, self._idle_seconds = settings.redis_timeout, settings.lease / 2
        self._guards: dict[str, Guard] = {}
        self._unguarded_until = 0.0
        self._records: deque[tuple[_Record, bool]] = deque()
        self._activity: dict[str, _Activity] = {}
        self._frames: Counter[str] = Counter()
        self._hints: dict[Job, Topic] = {}
        self._unconfirmed: tuple[Publication, list[_Record], list[Guard]] | None = None
        """A publication that Redis may or may not have received. It is sent again unchanged."""
        self._periodic_at = -math.inf
        """When activity was last published, and the guards last renewed or cancelled."""
        self._is_urgent, self._publishing = asyncio.Event(), asyncio.Lock()
        self._flushing: asyncio.Task[None] | None = None
        self._removing: set[asyncio.Task[None]] = set()

    def guard_of(self, session: str) -> Guard:
        """Begin a write. The caller awaits `arm` if the guard has expired, and `finish`es it in the end."""
        if (guard := self._guards.get(session)) is None:
            guard = self._guards[session] = Guard(Job("recover", session, 1 + secrets.randbits(40)))
            self._flush_soon()
        guard.unfinished += 1
        guard.used_at = time.monotonic()
        return guard

    async def arm(self, guard: Guard) -> None:
        """Schedule the guard's job, once for all the writes that wait. On a Cluster it never raises."""
        if guard.arming is None or guard.arming.done():
            guard.arming = asyncio.create_task(
                self._arm_if_possible(guard) if self._is_cluster else self._arm(guard)
            )
            guard.arming.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(guard.arming)

    async def _arm(self, guard: Guard) -> None:
        started = time.monotonic()
        # With one primary, a Redis replica that has the write has the guard before it too.
        now_ms = await self._jobs.sessions.schedule(
            {guard.job: self._guard_seconds}, durable=self._is_cluster
        )
        self._note_armed(guard, now_ms, started)

    async def _arm_if_possible(self, guard: Guard) -> None:
        guard.until_ms = None
        if time.monotonic() < self._unguarded_until:
            return
        try:
            async with asyncio.timeout(_GUARD_WAIT_SECONDS):
                await self._arm(guard)
        except TimeoutError:  # A shard that hangs must not slow down each write to the other shards.
            self._unguarded_until = time.monotonic() + self._guard_seconds
        except RelayError:
            pass

    def finish(self, guard: Guard) -> None:
        """End a write that `guard_of` began. If its result was lost, the caller has set `must_run`."""
        guard.unfinished -= 1
        has_no_use = not (guard.unfinished or guard.must_run or guard.until_ms)
        if has_no_use and self._guards.get(guard.job.session) is guard:  # These would pile up in an outage.
            del self._guards[guard.job.session]

    def add_change(self, guard: Guard, state_field: bytes, data: bytes) -> None:
        change = decode_change(data)
        is_audited = bool(self._audit and self._audit(guard.job.session, change))
        if len(self._records) < _MOST_UNPUBLISHED:
            guard.unfinished += 1
            self._records.append((_Record(guard, state_field.decode(), data, change), is_audited))
            self._is_urgent.set()
            self._flush_soon()
        else:
            guard.must_run = True

    def add_activity(
        self, session: str, updated_ms: int, retention_ms: int | None, *, is_crowded: bool = False
    ) -> None:
        """Note that a session was written to, for the list of sessions and the archive's backlog.

        This is not a lifecycle event. Only a session's latest activity is published, about once a second.
        """
        self._activity[session] = _Activity(updated_ms, retention_ms, is_crowded)
        self._flush_soon()

    def count_frames(self, pool: str, count: int) -> None:
        self._frames[pool] += count

    def run_soon(self, topic: Topic, job: Job) -> None:
        """Have a job run now, without waiting for Redis."""
        self._hints[job] = topic
        self._is_urgent.set()
        self._flush_soon()

    async def flush(self, *, with_activity: bool = False) -> None:
        """Publish the changes now, and wait a moment for them to leave the states. Never raises."""
        with contextlib.suppress(RelayError, TimeoutError):
            async with asyncio.timeout(None if with_activity else _GUARD_WAIT_SECONDS):
                await self._publish_all(is_periodic=with_activity)
        if self._removing:
            await asyncio.wait(self._removing, timeout=_GUARD_WAIT_SECONDS)

    async def recover(self, job: Job) -> None:
        """Publish what that guard's process has left in the session's state, and its last activity."""
        keys, call = self._keys.session(job.session), self._connections.call
        names, (updated, retention), (seconds, _) = await call(
            "read", keys.slot, ("HKEYS", keys.state), ("HMGET", keys.state, "updated", "retention"), ("TIME",)
        )
        fields = [name.decode() for name in names if _is_left(name, job.number, int(seconds) * 1_000_000)]
        found = (await call("read", keys.slot, ("HMGET", keys.state, *fields)))[0] if fields else []
        publication = Publication()
        if updated:
            publication.add_activity(
                job.session, int(updated), retention and int(retention), is_crowded=False
            )
        for name, data in sorted(zip(fields, found, strict=True), key=lambda pair: pair[0].split(":")[2]):
            if data:
                publication.add_change(name, job.session, data, decode_change(data), is_audited=False)
        await self._stream.publish(publication)
        if fields:
            await call("read", keys.slot, ("HDEL", keys.state, *fields))

    async def close(self) -> None:
        """What cannot be published now is left to the guards."""
        if self._flushing:
            self._flushing.cancel()
            await asyncio.wait([self._flushing])
        with contextlib.suppress(RelayError):
            await self._publish_all()
            await asyncio.gather(*self._removing)
            self._idle_seconds = -math.inf
            await self._publish_all()
        for task in self._removing:
            task.cancel()
        await asyncio.gather(*self._removing, return_exceptions=True)

    def _note_armed(self, guard: Guard, now_ms: int, started: float) -> None:
        guard.until_ms = now_ms + milliseconds(self._guard_seconds)
        guard.renew_at, guard.expires_at = (started + self._guard_seconds * part for part in (0.4, 0.8))

    def _flush_soon(self) -> None:
        if self._flushing is None or self._flushing.done():
            self._flushing = asyncio.create_task(self._keep_flushing())

    async def _keep_flushing(self) -> None:
        period, self._periodic_at = min(_FLUSH_SECONDS, self._guard_seconds / 4), time.monotonic()
        while self._guards or self._records or self._activity or self._hints or self._unconfirmed:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._periodic_at + period - time.monotonic()):
                    await self._is_urgent.wait()
                is_waking = any(_wakes_now(record.change) for record, _ in islice(self._records, _AT_ONCE))
                await asyncio.sleep(0 if is_waking else _GATHER_SECONDS)
            self._is_urgent.clear()
            if is_periodic := time.monotonic() > self._periodic_at + 0.9 * period:
                self._periodic_at = time.monotonic()
            try:
                await self._publish_all(is_periodic=is_periodic)
            except RelayError:
                await asyncio.sleep(_RETRY_SECONDS)

    async def _publish_all(self, *, is_periodic: bool = True) -> None:
        """Publish what is waiting. Unless `is_periodic`, only changes and their sessions' activity."""
        async with self._publishing:
            is_more = True
            while is_more:
                is_retry = self._unconfirmed is not None
                self._unconfirmed = publication, records, renewed = (
                    self._unconfirmed or self._next_publication(is_periodic)
                )
                if publication != Publication(guard_ms=publication.guard_ms):
                    started = time.monotonic()
                    now_ms = await self._stream.publish(publication)
                    for guard in renewed:
                        self._note_armed(guard, now_ms, started)
                    if any(topic == "sessions" and by_ms <= now_ms for topic, _, by_ms in publication.jobs):
                        self._jobs.sessions.notify()
                    self._remove_from_states(records)
                self._unconfirmed = None
                counts = (records, publication.updated, publication.guards, publication.cancelled_jobs)
                is_more = is_retry or max(map(len, counts)) >= _AT_ONCE

    def _next_publication(self, is_periodic: bool) -> tuple[Publication, list[_Record], list[Guard]]:
        """The next publication, the records in it, and the guards that it renews."""
        publication, records = Publication(guard_ms=milliseconds(self._guard_seconds)), list[_Record]()
        changed = [record.guard.job.session for record, _ in islice(self._records, _AT_ONCE)]
        for session in [*changed, *islice(self._activity, _AT_ONCE * is_periodic)]:
            if last := self._activity.pop(session, None):
                publication.add_activity(
                    session, last.updated_ms, last.retention_ms, is_crowded=last.is_crowded
                )
        while self._records and len(records) < _AT_ONCE:
            record, is_audited = self._records.popleft()
            session = record.guard.job.session
            publication.add_change(record.field, session, record.data, record.change, is_audited=is_audited)
            records.append(record)
        while self._frames and (is_periodic or records):
            pool, count = self._frames.popitem()
            publication.add_event("", FramesStored(count), pool)
        while self._hints:
            job, topic = self._hints.popitem()
            publication.schedule(topic, job, 1)
        return publication, records, self._renew_or_cancel_guards(publication) if is_periodic else []

    def _renew_or_cancel_guards(self, publication: Publication) -> list[Guard]:
        """Cancel the guards that have done their work, and renew the others when that is due."""
        now, renewed = time.monotonic(), []
        for session, guard in list(self._guards.items()):
            if len(publication.guards) + len(publication.cancelled_jobs) >= 2 * _AT_ONCE:
                break
            is_idle = (
                not guard.unfinished
                and session not in self._activity
                and now > guard.used_at + self._idle_seconds
            )
            if guard.must_run or is_idle:
                # The next write gets a new guard, and so does not postpone this guard's job.
                del self._guards[session]
            if is_idle and not guard.must_run:
                publication.cancelled_jobs.append(("sessions", str(guard.job)))
            elif guard.must_run or guard.renew_at < now:
                publication.guards.append(str(guard.job))
                renewed.append(guard)
        return renewed

    def _remove_from_states(self, records: list[_Record]) -> None:
        async def remove(guard: Guard, fields: list[str]) -> None:
            keys = self._keys.session(guard.job.session)
            try:
                await self._connections.call("read", keys.slot, ("HDEL", keys.state, *fields))
            except RelayError:
                guard.must_run = True
            guard.unfinished -= len(fields)

        by_guard: dict[Job, list[_Record]] = {}
        for record in records:
            by_guard.setdefault(record.guard.job, []).append(record)
        # The removals run in the background, since a session's shard may hang.
        for same in by_guard.values():
            self._removing.add(
                task := asyncio.create_task(remove(same[0].guard, [each.field for each in same]))
            )
            task.add_done_callback(self._removing.discard)


def _wakes_now(change: Change) -> bool:
    return change.wake_at_ms is not None and change.wake_at_ms <= change.time_ms


def _is_left(name: bytes, guard: int, now_us: int) -> bool:
    """Whether a field of the state is a record, `e:GUARD:TIME`, that is to be recovered."""
    if not name.startswith(b"e:"):
        return False
    _, its_guard, time_us = name.split(b":")
    return int(its_guard) == guard or int(time_us) < now_us - _ABANDONED_US
