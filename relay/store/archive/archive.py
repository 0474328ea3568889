"""`Archive`: what replicas and operators do with the bucket.

Readers reach the bucket through the log, and see no difference between archived entries and others.
"""

import asyncio
import logging
from collections.abc import AsyncIterator

from relay.protocol.errors import RelayError
from relay.settings import Settings
from relay.store.archive.archivist import Archivist
from relay.store.archive.backlog import Backlog
from relay.store.archive.catalog import Catalog
from relay.store.archive.checker import Checker, Mismatch
from relay.store.archive.mover import Mover
from relay.store.archive.owner_check import OwnerCheck
from relay.store.archive.ownership import Ownership
from relay.store.archive.restorer import RestoreOutcome, Restorer
from relay.store.archive.sweeper import Sweeper
from relay.store.archive.tombstones import Tombstones
from relay.store.archive.unrestored import Unrestored
from relay.store.bucket.cache import SegmentCache
from relay.store.bucket.contents import (
    ReportProgress,
)
from relay.store.install.install import Install
from relay.store.jobs import JobTopic
from relay.store.lifecycle.outbox import EventOutbox
from relay.store.log.migration import Migration
from relay.store.log.session_log import SessionLog
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys
from relay.supervisor import Task

logger = logging.getLogger("relay")


class Archive:
    def __init__(
        self,
        connections: Connections,
        keys: Keys,
        cache: SegmentCache,
        install: Install,
        jobs: JobTopic,
        outbox: EventOutbox,
        migration: Migration,
        log: SessionLog,
        settings: Settings,
    ) -> None:
        bucket, marker, stats = cache.bucket, cache.marker, cache.stats
        self.url, self.stats = bucket.url, stats
        """The URL is empty if this process knows of no archive."""
        self.bucket, self.marker = bucket, marker
        self.catalog = catalog = Catalog(connections, keys, jobs.lease_ms)
        backlog = Backlog(connections, keys)
        self.ownership = ownership = Ownership(connections, keys, bucket, install, backlog, settings)
        self.mover = mover = Mover(bucket, cache, catalog, backlog, jobs, log, install, stats)
        sweeper = Sweeper(bucket, catalog, backlog, jobs, mover, install, stats)
        self._tombstones = tombstones = Tombstones(connections, keys, bucket, marker, log, install)
        owner_check = OwnerCheck(bucket, marker, ownership, install, stats)
        self.archivist = Archivist(
            connections,
            owner_check,
            catalog,
            backlog,
            jobs,
            mover,
            sweeper,
            migration,
            install,
            stats,
            settings,
        )
        self._checker = Checker(
            connections, keys, bucket, marker, catalog, jobs, ownership, tombstones, install
        )
        self.unrestored = Unrestored(connections, keys, bucket, ownership)
        self._restorer = Restorer(
            bucket,
            marker,
            catalog,
            jobs,
            ownership,
            tombstones,
            mover,
            sweeper,
            log,
            outbox,
            install,
            self.unrestored,
        )

    def validate(self) -> None:
        """Raises ValueError for a URL or a variable that cannot work. It sends no request."""
        if self.url:
            self.bucket.open()

    def replica_tasks(self) -> dict[str, Task]:
        if not self.url:
            return {"archive": self.report_if_unreadable}
        return {"archive": self.archivist.run, "tombstones": self._tombstones.apply_after_each_restore}

    async def report_if_unreadable(self) -> None:
        """For a process that only reads the archive: log at startup if it cannot."""
        while True:
            try:
                if (await self.marker.in_redis())[1]:
                    await self.marker.require()
                elif self.url:
                    await self.marker.in_bucket()
                return
            except RelayError as error:
                if error.code != "unavailable":
                    return logger.error("Cannot read old history: %s", error)
            await asyncio.sleep(1)

    async def deleted_ms(self, session: str, pool: str) -> int | None:
        """When that pool's session was last deleted, if the bucket knows of that."""
        last = await self._tombstones.last_delete(session)
        return last.deleted_ms if last and last.agent == pool else None

    def check(self, progress: ReportProgress, *, deep: bool) -> AsyncIterator[Mismatch]:
        """Compare Redis with the bucket. With `deep`, read every segment. Otherwise compare only sizes."""
        return self._checker.check(progress, deep=deep)

    async def whole_until(self) -> int | None:
        """The time, in ms, before which a restore loses nothing, or None if that is unknown.

        Call this before restoring.
        """
        return await self._restorer.whole_until()

    def restore(self, progress: ReportProgress, *, force: bool = False) -> AsyncIterator[RestoreOutcome]:
        """Give Redis the bucket's sessions, and make it the bucket's owner."""
        return self._restorer.restore(progress, force=force)

    async def adopt(self, progress: ReportProgress, *, force: bool = False) -> None:
        """Make Redis the bucket's owner, without restoring any session."""
        await self._restorer.adopt(progress, force=force)
