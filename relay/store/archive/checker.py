"""Comparing Redis with the bucket. It changes neither."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from relay.protocol.errors import RelayError
from relay.store.archive.catalog import ArchiveState, Catalog
from relay.store.archive.claims import Standing
from relay.store.archive.file_checker import FileChecker
from relay.store.archive.ownership import ADVICE, Ownership
from relay.store.archive.tombstones import Tombstones, covers
from relay.store.bucket import layout, segments
from relay.store.bucket.client import Bucket
from relay.store.bucket.contents import (
    ReportProgress,
    folders_in,
    map_in_batches,
    named_segments,
    read_manifest,
)
from relay.store.bucket.layout import Manifest
from relay.store.bucket.marker import Marker
from relay.store.install.install import Install
from relay.store.jobs import Job, JobTopic
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys
from relay.store.redis.scanning import scan_sessions

_UNERASED = "the session is deleted, and its objects are still there"


class Mismatch(NamedTuple):
    kind: str
    """One of: missing, damaged, outdated, unrestored, unerased, undeleted, unowned, unknown, aside.

    `aside` is not a fault.
    """
    path: str
    session: str | None
    detail: str


class Checker:
    def __init__(
        self,
        connections: Connections,
        keys: Keys,
        bucket: Bucket,
        marker: Marker,
        catalog: Catalog,
        jobs: JobTopic,
        ownership: Ownership,
        tombstones: Tombstones,
        install: Install,
    ) -> None:
        self._connections = connections
        self._keys = keys
        self._bucket = bucket
        self._marker = marker
        self._catalog = catalog
        self._jobs = jobs
        self._ownership = ownership
        self._tombstones = tombstones
        self._install = install

    async def check(self, progress: ReportProgress, *, deep: bool) -> AsyncIterator[Mismatch]:
        """With `deep`, read every segment. Otherwise compare only sizes."""
        await self._marker.require()
        if (standing := await self._ownership.standing()) in (Standing.COPY, Standing.NOT_OWNER):
            yield Mismatch("unowned", layout.OWNER, None, f"{standing.value}. {ADVICE}")
        await self._install.read()
        deletes = await self._tombstones.read()
        folders, of_files, others = await folders_in(self._bucket, progress)
        for path in others:
            yield Mismatch("unknown", path, None, "no part of the archive")
        owners: dict[str, str | None] = dict.fromkeys(folders)
        # The sessions come from Redis, because a session whose objects are all gone has no folder.
        async for sessions in scan_sessions(self._connections, self._keys, "state"):
            for state in await asyncio.gather(*map(self._catalog.get, sessions)):
                if state.first and state.created <= deletes.get(layout.hash_of(state.session), -1):
                    yield Mismatch("undeleted", state.folder, state.session, "a backup has brought it back")
                elif state.listed:
                    owners[state.folder] = state.session
        async for job in self._jobs.each():
            if job.kind == "expire":
                owners[layout.folder_of(job.session, job.number)] = job.session

        async def examine(folder: str) -> list[Mismatch]:
            session = owners[folder] if layout.parse_folder(folder)[0] in deletes else None
            if await covers(
                deletes, folder, self._bucket, await self._catalog.get(session) if session else None
            ):
                is_left = await self._bucket.sizes(folder)
                return [Mismatch("unerased", f"{folder}/", owners[folder], _UNERASED)] if is_left else []
            # Replicas keep working during the check, so a mismatch counts only if a second look finds it too.
            found = await self._examine(folder, owners[folder], deep)
            again = await self._examine(folder, owners[folder], deep) if found else []
            return [mismatch for mismatch in again if mismatch in found]

        async for mismatches in map_in_batches(examine, list(owners), progress, "Checking sessions"):
            for mismatch in mismatches:
                yield mismatch
        file_checker = FileChecker(self._bucket, self._catalog, self._jobs, self._install)
        async for finding in file_checker.check(of_files, deletes, progress, deep=deep):
            yield Mismatch(*finding)

    async def _examine(self, folder: str, session: str | None, deep: bool) -> list[Mismatch]:
        found = list[Mismatch]()

        def report(kind: str, name: str, detail: str) -> None:
            found.append(Mismatch(kind, f"{folder}/{name}", session, detail))

        sizes = {path[len(folder) + 1 :]: size for path, size in (await self._bucket.sizes(folder)).items()}
        try:
            manifest = await read_manifest(self._bucket, folder)
            known = await named_segments(self._bucket, folder, [f"{folder}/{name}" for name in sizes])
        except RelayError as error:
            if error.code != "archive_damaged":
                raise
            return [Mismatch("damaged", folder, session, error.detail)]
        session, first = manifest.session_id if manifest else session, int(folder.rpartition("/")[2])
        listed = manifest.segments if manifest else []
        if session:
            state = await self._catalog.get(session)
            if not state.is_of(first):
                if sizes:
                    await self._examine_gone(state, first, manifest, report)
                if state.kind == "deleted" or not manifest:
                    return found
            elif manifest and (manifest.last, manifest.revised) > (state.tail, state.revised):
                report(
                    "unrestored",
                    layout.MANIFEST,
                    "it has changes that Redis lacks; run `relay archive restore`",
                )
            else:
                listed = state.segments
                if listed != (manifest.segments if manifest else []) and not await self._is_due(state, sizes):
                    report("outdated", layout.MANIFEST, "it does not list the segments that Redis does")
        for segment in listed:
            if segment.name not in sizes:
                report("missing", segment.name, f"{segment.entries} entries through offset {segment.last}")
            elif sizes[segment.name] != segment.size or (
                deep
                and not segments.is_whole(segment, await self._bucket.get(f"{folder}/{segment.name}") or b"")
            ):
                report("damaged", segment.name, f"{segment.entries} entries through offset {segment.last}")
        for name in sorted(sizes.keys() - known - layout.with_folded(segment.name for segment in listed)):
            is_stray = session and await self._jobs.has(Job("stray", session, first, layout.upload_of(name)))
            if layout.is_manifest(name) and name != layout.MANIFEST:
                report("aside", name, "another history of the session, which a failover or a backup undid")
            elif not (is_stray or name.startswith(layout.MANIFEST)):
                report("unknown", name, "neither Redis nor a manifest names it")
        return found

    async def _examine_gone(
        self,
        state: ArchiveState,
        first: int,
        manifest: Manifest | None,
        report: Callable[[str, str, str], None],
    ) -> None:
        """Examine a folder whose session Redis does not have."""
        if state.kind == "deleted":
            report("unerased", "", _UNERASED)
        elif manifest and (manifest.expiry(self._install.policy).at_ms or math.inf) > state.now:
            report("unrestored", layout.MANIFEST, "Redis lacks the session; run `relay archive restore`")
        elif not await self._jobs.has(Job("expire", state.session, first)):
            report("unerased", "", "the session has expired, unknown to Redis; run `relay archive restore`")

    async def _is_due(self, state: ArchiveState, names: dict[str, int]) -> bool:
        """Whether a scheduled job will write the manifest."""
        strays = [Job("stray", state.session, state.first, layout.upload_of(name)) for name in names]
        return any([await self._jobs.has(each) for each in (Job("move", state.session), *strays)])
