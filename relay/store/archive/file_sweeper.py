"""Erasing the files of sessions that are gone, and what cut uploads have left.

The rules of sweeper.py hold here too: Redis must have a job, and a manifest, if there is one, must agree.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterable

from relay.protocol.errors import RelayError
from relay.protocol.offsets import epoch_ms
from relay.store.archive.catalog import ArchiveState, Catalog
from relay.store.archive.tombstones import Deletes
from relay.store.bucket import file_layout, layout
from relay.store.bucket.client import Bucket
from relay.store.bucket.contents import read_manifest
from relay.store.bucket.file_layout import FileObject
from relay.store.bucket.stats import ArchiveStats
from relay.store.install.install import Install
from relay.store.jobs import GRACE_SECONDS, Job, JobTopic

_DELETES_AT_ONCE = 4
_LOST_SECONDS = 7 * 86400.0
"""How long a restore leaves the files of a session that it cannot bring back. A better backup may turn up."""

Objects = dict[str, FileObject]
"""By their paths."""


def upload_job(session: str, file_id: str) -> Job:
    return Job("upload", session, int(file_id, 16))


def objects_among(paths: Iterable[str]) -> Objects:
    return {path: found for path in paths if (found := file_layout.parse_path(path))}


def unfinished(objects: Objects) -> set[str]:
    """The ids of the uploads that have no description."""
    finished = {each.file_id for each in objects.values() if each.is_description}
    return {each.file_id for each in objects.values()} - finished


def is_deleted(deletes: Deletes, folder: str) -> bool:
    hashed, created = file_layout.parse_folder(folder)
    return created <= deletes.get(hashed, -1)


def is_living(state: ArchiveState, folder: str) -> bool:
    """Whether Redis has the session that this folder of files belongs to."""
    return state.kind == "scripted" and state.created == file_layout.parse_folder(folder)[1]


async def session_of(bucket: Bucket, objects: Objects) -> str | None:
    """The session that a description among these objects names. A path has only the hash of its id."""
    for path in (path for path, each in objects.items() if each.is_description):
        try:
            if data := await bucket.get(path):
                return file_layout.parse_description(data, path).session_id
        except RelayError as error:
            if error.code != "archive_damaged":
                raise
    return None


async def archived_until(bucket: Bucket, install: Install, folder: str) -> float | None:
    """The time, in ms, until which a manifest keeps the session of these files, if it has a manifest."""
    hashed, created = file_layout.parse_folder(folder)
    folders = {layout.folder_in(path) async for path, _ in bucket.walk(f"{layout.SESSIONS}/{hashed}")}
    for each in filter(None, folders):
        manifest = await read_manifest(bucket, each)
        if manifest and (epoch_ms(manifest.created_at) if manifest.created_at else 0) == created:
            await install.read()
            return manifest.expiry(install.policy).at_ms or math.inf
    return None


class FileSweeper:
    def __init__(
        self, bucket: Bucket, catalog: Catalog, jobs: JobTopic, install: Install, stats: ArchiveStats
    ) -> None:
        self._bucket = bucket
        self._catalog = catalog
        self._jobs = jobs
        self._install = install
        self._stats = stats

    async def files(self, job: Job) -> float | None:
        """Erase the files of each session with this id that is gone. It runs again at the next expiry."""
        # The listing comes first, so that it has no session that is newer than the state.
        folders = defaultdict[str, Objects](dict)
        for path, each in (await self._objects(file_layout.home_of(job.session))).items():
            folders[each.folder][path] = each
        if not folders:
            return None
        async with self._catalog.lock(job.session) as state:  # This waits until Redis's replicas agree.
            if state.kind == "newer":
                return GRACE_SECONDS
        soonest = math.inf
        for folder, objects in folders.items():
            if (until_ms := await self._kept_until(state, folder)) > state.now or is_living(state, folder):
                soonest = min(soonest, until_ms)
            else:
                await self._erase(objects)
        return None if soonest == math.inf else (soonest - state.now) / 1000 + GRACE_SECONDS

    async def upload(self, job: Job) -> float | None:
        """Erase what an upload has written, unless it has finished."""
        file_id, objects = f"{job.number:032x}", await self._objects(file_layout.home_of(job.session))
        if file_id in unfinished(objects):
            await self._erase({path: each for path, each in objects.items() if each.file_id == file_id})
        else:  # Its replica died before it could see whether the session had been deleted meanwhile.
            await self._jobs.schedule({Job("files", job.session): 0})
        return None

    async def erase_deleted(self, paths: Iterable[str], deleted_ms: int) -> None:
        """Erase the files among these paths, if their session was made before the delete."""
        objects = objects_among(paths)
        await self._erase(
            {path: each for path, each in objects.items() if each.session_created <= deleted_ms}
        )

    async def after_restore(self, folder: str, deletes: Deletes) -> None:
        """Schedule a folder's jobs again, since they may have been lost with Redis."""
        objects = await self._objects(folder)
        if is_deleted(deletes, folder):  # Its erasure was cut off.
            return await self._erase(objects)
        if (session := await session_of(self._bucket, objects)) is None:
            # No job can be scheduled without the session's id. An upload that is still running is refused.
            cut = unfinished(objects)
            return await self._erase({path: each for path, each in objects.items() if each.file_id in cut})
        state = await self._catalog.get(session)
        is_lost = not is_living(state, folder) and not await archived_until(
            self._bucket, self._install, folder
        )
        jobs = {upload_job(session, file_id): GRACE_SECONDS for file_id in unfinished(objects)}
        await self._jobs.schedule(jobs | {Job("files", session): _LOST_SECONDS if is_lost else GRACE_SECONDS})

    async def _kept_until(self, state: ArchiveState, folder: str) -> float:
        if is_living(state, folder):
            return state.expires or math.inf
        if state.kind == "deleted" and file_layout.parse_folder(folder)[1] <= state.deleted:
            return 0
        return await archived_until(self._bucket, self._install, folder) or 0

    async def _objects(self, folder: str) -> Objects:
        return objects_among(await self._bucket.sizes(folder))

    async def _erase(self, objects: Objects) -> None:
        """Erase the descriptions last, since after a restore only they say whose the other objects are."""
        for are_descriptions in (False, True):
            paths = [path for path, each in objects.items() if each.is_description == are_descriptions]
            shares = (paths[start::_DELETES_AT_ONCE] for start in range(_DELETES_AT_ONCE))
            await asyncio.gather(*map(self._bucket.delete, shares))
        self._stats.erased += len(objects)
