"""A replica's share of the archive's jobs. It runs them only while its Redis owns the bucket."""

import asyncio
import logging
import math
import time

from relay.protocol.errors import RelayError, is_retryable
from relay.settings import Settings
from relay.store.archive.backlog import Backlog
from relay.store.archive.catalog import Catalog, Locked
from relay.store.archive.mover import Mover, RedisBehind
from relay.store.archive.owner_check import OwnerCheck
from relay.store.archive.sweeper import Sweeper
from relay.store.bucket.stats import ArchiveStats
from relay.store.install.install import Install
from relay.store.jobs import GRACE_SECONDS, Job, JobTopic
from relay.store.log.migration import Migration
from relay.store.redis.connections import Connections
from relay.store.redis.health import health

logger = logging.getLogger("relay")

_AT_ONCE = 4
_POLL_SECONDS, _RETRY_SECONDS = 0.5, 2.0
_LOW_ON_MEMORY_AT = 0.8  # Of Redis's maxmemory.


class Archivist:
    def __init__(
        self,
        connections: Connections,
        owner_check: OwnerCheck,
        catalog: Catalog,
        backlog: Backlog,
        jobs: JobTopic,
        mover: Mover,
        sweeper: Sweeper,
        migration: Migration,
        install: Install,
        stats: ArchiveStats,
        settings: Settings,
    ) -> None:
        self._connections = connections
        self._owner_check = owner_check
        self._catalog = catalog
        self._backlog = backlog
        self._jobs = jobs
        self._mover = mover
        self._sweeper = sweeper
        self._migration = migration
        self._install = install
        self._stats = stats
        self._settings = settings
        self._handlers = {
            "move": self._move,
            "fold": mover.fold_segments,
            "erase": sweeper.erase,
            "expire": sweeper.expire,
            "stray": sweeper.stray,
            "files": sweeper.of_files.files,
            "upload": sweeper.of_files.upload,
        }
        self._measured_at, self._is_low_on_memory = -math.inf, False
        self._pauses: dict[Job, float] = {}
        self._working: set[asyncio.Task[None]] = set()
        connections.on_possible_loss.append(owner_check.doubt)

    async def run(self) -> None:
        try:
            while True:
                try:
                    await self.start_due_jobs()
                except RelayError as error:
                    self._owner_check.doubt()
                    self._owner_check.report(error)
                if self._working:
                    await asyncio.wait(self._working, timeout=_POLL_SECONDS, return_when="FIRST_COMPLETED")
                else:
                    await asyncio.sleep(_POLL_SECONDS)
        finally:
            for task in self._working:
                task.cancel()
            await asyncio.gather(*self._working, return_exceptions=True)

    async def start_due_jobs(self) -> list[asyncio.Task[None]]:
        """Start as many due jobs as there is room for."""
        await self._owner_check.check_if_due()
        if (now := time.monotonic()) > self._measured_at + _POLL_SECONDS / 2:
            memory, self._measured_at = await health(self._connections), now
            self._is_low_on_memory = 0 < memory.max_bytes * _LOW_ON_MEMORY_AT < memory.used_bytes
        # A session moves before it expires, so that its manifest knows of its last append and its expiry.
        idle_seconds = min(
            self._settings.archive_after, (self._install.policy.current.retention_ms or math.inf) / 2000
        )
        room = _AT_ONCE - len(self._working)
        self._stats.backlog, self._stats.backlog_seconds = await self._backlog.promote(
            self._owner_check.install_name, room, idle_seconds, is_low_on_memory=self._is_low_on_memory
        )
        if not (room and self._owner_check.install_name):
            return []
        lease_end_ms, due = await self._jobs.take(room)
        started = [asyncio.create_task(self._run_job(job, lease_end_ms)) for job in due]
        for task in started:
            self._working.add(task)
            task.add_done_callback(self._working.discard)
        return started

    async def _move(self, job: Job) -> float | None:
        return 0 if await self._mover.move(job.session) else None

    async def _run_job(self, job: Job, lease_end_ms: int) -> None:
        again_in: float | None = GRACE_SECONDS
        pause = self._pauses.pop(job, _RETRY_SECONDS / 2)
        facts = {"facts": {"session": job.session, "job": job.kind}}
        try:
            if (await self._catalog.get(job.session)).is_older:
                await self._migration.migrate(job.session)
            again_in = await self._handlers[job.kind](job)
        except Locked:
            again_in = _POLL_SECONDS
        except RedisBehind:
            self._count_failure(job)
            logger.error(
                "The archive has more of a session than Redis. Run `relay archive restore`", extra=facts
            )
        except RelayError as error:
            if error.code in ("not_found", "deleted"):
                again_in = 0
            else:
                self._count_failure(job)
                logger.warning("A job of the archive failed: %s", error, extra=facts)
            if error.code == "archive_unavailable":
                # The bucket is tried at once. One object that stays refused must not hold up the others.
                self._owner_check.doubt(check_now=True)
                self._pauses[job] = again_in = min(2 * pause, GRACE_SECONDS)
            elif is_retryable(error):
                again_in = _RETRY_SECONDS
        except Exception:
            self._count_failure(job)
            logger.exception("A job of the archive failed", extra=facts)
        await self._jobs.finish(job, lease_end_ms, again_in)

    def _count_failure(self, job: Job) -> None:
        self._stats.failures["move" if job.kind == "move" else "sweep"] += 1
