"""Erasing objects.

Each public method does one job, and returns the seconds after which to do it again, if any.

An object is never erased merely because Redis does not know it. Redis must have a job to erase it. Since that
Redis may be an old backup, the manifest must agree too.
"""

import msgspec

from relay.store.archive.backlog import Backlog
from relay.store.archive.catalog import Catalog
from relay.store.archive.file_sweeper import FileSweeper
from relay.store.archive.mover import Mover
from relay.store.archive.tombstones import covers
from relay.store.bucket import layout
from relay.store.bucket.client import Bucket
from relay.store.bucket.contents import named_segments, read_manifest
from relay.store.bucket.stats import ArchiveStats
from relay.store.install.install import Install
from relay.store.jobs import GRACE_SECONDS, Job, JobTopic

_MOVER_SECONDS = 1.0


class Sweeper:
    def __init__(
        self,
        bucket: Bucket,
        catalog: Catalog,
        backlog: Backlog,
        jobs: JobTopic,
        mover: Mover,
        install: Install,
        stats: ArchiveStats,
    ) -> None:
        self._bucket = bucket
        self._catalog = catalog
        self._backlog = backlog
        self._jobs = jobs
        self._mover = mover
        self._install = install
        self._stats = stats
        self.of_files = FileSweeper(bucket, catalog, jobs, install, stats)

    async def erase(self, job: Job) -> float | None:
        session = job.session
        # Taking the lock waits until Redis's replicas have the delete.
        async with self._catalog.lock(session) as state:
            if state.kind != "deleted":
                return None
        await self._bucket.put(layout.tombstone_of(session, state.deleted), b"")
        if state.agent:
            last = layout.LastDelete(state.agent, state.deleted)
            await self._bucket.put(layout.last_delete_of(session), msgspec.json.encode(last))
        paths = await self._bucket.sizes(layout.home_of(session))
        folders = {layout.folder_in(path) for path in paths}
        for folder in filter(None, folders):
            if await covers({layout.hash_of(session): state.deleted}, folder, self._bucket):
                await self._jobs.cancel([Job("expire", session, layout.parse_folder(folder)[1])])
                await self.erase_folder(folder)
        await self.of_files.erase_deleted(paths, state.deleted)
        await self._jobs.cancel([Job("files", session)])
        if state.is_being_moved:  # The tombstone's expiry says that the bucket has nothing more.
            return _MOVER_SECONDS
        await self._catalog.release_tombstone(session)
        return None

    async def expire(self, job: Job) -> float | None:
        folder = layout.folder_of(job.session, job.number)
        async with self._catalog.lock(job.session) as state:
            if state.is_of(job.number):
                left = (await self._mover.reconcile(state)).expires_in
                return None if left is None else left + GRACE_SECONDS
        if state.kind == "newer":
            return GRACE_SECONDS
        if state.kind != "deleted" and (manifest := await read_manifest(self._bucket, folder)):
            await self._install.read()
            if (expires := manifest.expiry(self._install.policy).at_ms) is None:
                return None
            if expires > state.now:
                return (expires - state.now) / 1000 + GRACE_SECONDS
        await self.erase_folder(folder)
        return None

    async def stray(self, job: Job) -> float | None:
        folder = layout.folder_of(job.session, job.number)
        async with self._catalog.lock(job.session) as state:
            if state.is_of(job.number):
                state = await self._mover.reconcile(state)
                if state.archived < state.tail:  # In a Cluster, a failover can undo a move and keep its job.
                    await self._backlog.add(job.session)
            elif state.kind == "deleted":  # The upload may have come after the erasure.
                await self._jobs.cancel([Job("expire", job.session, job.number)])
                await self.erase_folder(folder)
                return None
            elif state.kind == "newer" or await read_manifest(self._bucket, folder):
                return GRACE_SECONDS
            paths = list(await self._bucket.sizes(folder))
            kept = layout.with_folded(f"{folder}/{segment.name}" for segment in state.segments)
            if strays := {path for path in paths if layout.upload_of(path) == job.upload} - kept:
                strays -= {f"{folder}/{name}" for name in await named_segments(self._bucket, folder, paths)}
                await self._bucket.delete(list(strays))
                self._stats.erased += len(strays)
        return None

    async def erase_folder(self, folder: str) -> None:
        """Erase the manifests first, so that a restore never finds half of a session."""
        paths = sorted(await self._bucket.sizes(folder), key=layout.is_manifest, reverse=True)
        await self._bucket.delete(paths)
        self._stats.erased += len(paths)
