"""The one queue for timed work: ending overdue turns, recovering a dead writer's events, and archiving.

A job lies outside its session's Cluster slot, so it is only a hint. Whoever runs it checks the session first,
and running a job twice does no harm.

The queue has three topics, because different processes may run them, and a backlog in one must not delay
another.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

import msgspec

from relay.protocol.errors import RelayError
from relay.settings import Settings, milliseconds
from relay.store.redis import scripts
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys, slot_of

_JOBS = scripts.load("jobs", "allow-oom", entry="main")

GRACE_SECONDS = 900.0
"""How long an object in the bucket outlasts its use. A reader may be about to fetch it."""

_POLL_SECONDS, _RETRY_SECONDS, _GIVE_BACK_SECONDS = 0.5, 1.0, 0.5
_UNKNOWN_SECONDS = 30.0
_AT_ONCE, _MOST_RUNNING = 50, 250

Topic = Literal["sessions", "index", "archive"]


class Job(NamedTuple):
    """In Redis it is its parts, with spaces between them.

    The topic `sessions`:
    - `wake SESSION` ends an overdue turn, starts a queued prompt or resumes a turn.
    - `recover SESSION GUARD` publishes the events that a writer has left in the outbox.

    The topic `index`:
    - `prune SESSION` is due at the session's expiry. It does what `unlist` does, and reports the expiry.
    - `unlist SESSION` takes the session off the list, if it is gone.

    The topic `archive`:
    - `move SESSION` moves what can be moved to the bucket.
    - `fold SESSION` gives each of the session's segments its folded turns, if it lacks them.
    - `erase SESSION` erases the objects of a deleted session.
    - `expire SESSION FIRST` erases those of the session with that first offset, if it has expired.
    - `stray SESSION FIRST UPLOAD` erases the segment of that number, if nothing lists it.
    - `files SESSION` erases the files of each session with that id that is gone.
    - `upload SESSION FILE` erases the parts of the file whose id is that number, if it has no description.
    """

    kind: str
    session: str
    number: int = 0
    upload: int = 0

    def __str__(self) -> str:
        return " ".join(map(str, filter(None, self)))  # Each guard's renewal calls this.

    @classmethod
    def parse(cls, text: bytes) -> "Job":
        """A newer release's job may have another form. Its whole text is then its kind, which is unknown."""
        kind, _, rest = text.decode().partition(" ")
        session, *numbers = rest.split(" ")
        if len(numbers) > 2 or not all(map(str.isdecimal, numbers)):
            return cls(text.decode(), "")
        return cls(kind, session, *map(int, numbers))


Handler = Callable[[Job], Awaitable[float | None]]
"""Runs a job. Returns the seconds after which to run it again, if any."""

_Leased = tuple[Job, int]
"""A job that this process has taken, and the end of its lease in ms."""


async def _leave_to_newer_release(job: Job) -> float:
    """During an upgrade, a process may take a kind of job that only newer ones know."""
    return _UNKNOWN_SECONDS


class JobTopic:
    def __init__(self, connections: Connections, key: bytes, lease_ms: int) -> None:
        self.key, self.lease_ms = key, lease_ms
        self._connections, self._slot = connections, slot_of(key)
        self._due = asyncio.Event()

    async def schedule(self, due_in: Mapping[Job, float], *, durable: bool = True) -> int:
        """Set when each job is due, in seconds from now. Returns Redis's time in ms."""
        jobs = {str(job): milliseconds(seconds) for job, seconds in due_in.items()}
        return int(await self._call(durable, op="schedule", jobs=jobs))

    async def cancel(self, jobs: Collection[Job]) -> None:
        if jobs:
            await self._connections.call("read", self._slot, ("ZREM", self.key, *map(str, jobs)))

    async def take(self, most: int) -> tuple[int, list[Job]]:
        """Lease the jobs that are due. Returns the end of the lease, in ms, and the jobs."""
        lease_end_ms, taken = await self._call(op="take", most=most, lease_ms=self.lease_ms)
        return lease_end_ms, [Job.parse(each) for each in taken]

    async def finish(self, job: Job, lease_end_ms: int, again_in: float | None) -> None:
        """Never raises, since a job that is not finished falls due again by itself."""
        again_ms = None if again_in is None else milliseconds(again_in)
        with contextlib.suppress(RelayError):
            await self._call(op="finish", job=str(job), lease_end_ms=lease_end_ms, again_ms=again_ms)

    async def has(self, job: Job) -> bool:
        return await self._connections.call("read", self._slot, ("ZSCORE", self.key, str(job))) != [None]

    async def each(self) -> AsyncIterator[Job]:
        cursor = None
        while cursor != b"0":
            command = ("ZSCAN", self.key, cursor or 0, "COUNT", 1000)
            [(cursor, found)] = await self._connections.call("read", self._slot, command)
            for text in found[::2]:
                yield Job.parse(text)

    def notify(self) -> None:
        """This process has made a job due now, so `run` need not wait for its next poll."""
        self._due.set()

    async def run(self, handlers: Mapping[str, Handler]) -> None:
        """Run the jobs as they fall due, until this is cancelled. Any number of processes may do so."""
        unfinished: set[_Leased] = set()

        async def take_some() -> list[_Leased]:
            with contextlib.suppress(RelayError):
                lease_end_ms, jobs = await self.take(_AT_ONCE)
                taken = [(job, lease_end_ms) for job in jobs]
                unfinished.update(taken)
                return taken
            return []

        async def run_one(job: Job, lease_end_ms: int) -> None:
            try:
                again_in = await handlers.get(job.kind, _leave_to_newer_release)(job)
            except RelayError as error:
                again_in = None if error.code in ("not_found", "deleted") else _RETRY_SECONDS
            except Exception:  # This job keeps its lease, so that the others can run after the restart.
                unfinished.discard((job, lease_end_ms))
                raise
            await self.finish(job, lease_end_ms, again_in)
            unfinished.discard((job, lease_end_ms))
            if len(unfinished) == _MOST_RUNNING - _AT_ONCE:
                self._due.set()

        taking = asyncio.create_task(take_some())
        try:
            # The jobs run side by side, so that a shard which hangs does not delay those of the other shards.
            async with asyncio.TaskGroup() as running:
                while True:
                    due = await asyncio.shield(taking)
                    for leased in due:
                        running.create_task(run_one(*leased))
                    await self._wait_for_more(len(due) == _AT_ONCE, unfinished)
                    taking = asyncio.create_task(take_some())
        finally:
            # A process that stops gives its jobs back, or they would wait until their leases ended.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GIVE_BACK_SECONDS):
                    await taking
                    await asyncio.gather(*(self.finish(*leased, again_in=0) for leased in unfinished))

    async def _wait_for_more(self, has_backlog: bool, unfinished: Collection[_Leased]) -> None:
        """Wait until a job may be due, and there is room for a batch of them."""
        while not has_backlog or len(unfinished) > _MOST_RUNNING - _AT_ONCE:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._due.wait()
            self._due.clear()
            has_backlog = True

    async def _call(self, durable: bool = False, /, **request: object) -> Any:
        command = ("EVALSHA", _JOBS, 1, self.key, msgspec.msgpack.encode(request))
        return (await self._connections.call("read", self._slot, command, durable=durable))[0]


class DelayedJobs:
    def __init__(self, connections: Connections, keys: Keys, settings: Settings) -> None:
        def topic(name: Topic, lease_seconds: float) -> JobTopic:
            return JobTopic(connections, keys.shared(f"jobs:{name}"), milliseconds(lease_seconds))

        self.sessions = topic("sessions", 2 * settings.redis_timeout)
        self.index = topic("index", 2 * settings.redis_timeout)
        self.archive = topic("archive", 4 * max(1, settings.lease))
