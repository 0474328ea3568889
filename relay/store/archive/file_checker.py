"""The part of `relay archive check` that examines files. It changes nothing."""

from collections.abc import AsyncIterator

from relay.protocol.errors import RelayError
from relay.store.archive import file_sweeper
from relay.store.archive.catalog import Catalog
from relay.store.archive.tombstones import Deletes
from relay.store.bucket import file_layout
from relay.store.bucket.client import Bucket
from relay.store.bucket.contents import ReportProgress, map_in_batches
from relay.store.install.install import Install
from relay.store.jobs import Job, JobTopic

Finding = tuple[str, str, str | None, str]
"""The fields of a `Mismatch`."""


class FileChecker:
    def __init__(self, bucket: Bucket, catalog: Catalog, jobs: JobTopic, install: Install) -> None:
        self._bucket, self._catalog, self._jobs, self._install = bucket, catalog, jobs, install

    async def check(
        self, folders: list[str], deletes: Deletes, progress: ReportProgress, *, deep: bool
    ) -> AsyncIterator[Finding]:
        async def examine(folder: str) -> list[Finding]:
            # Replicas keep working during the check, so a fault counts only if a second look finds it too.
            found = await self._examine(folder, deletes, deep)
            again = await self._examine(folder, deletes, deep) if found else []
            return [finding for finding in again if finding in found]

        async for findings in map_in_batches(examine, folders, progress, "Checking files"):
            for finding in findings:
                yield finding

    async def _examine(self, folder: str, deletes: Deletes, deep: bool) -> list[Finding]:
        sizes = await self._bucket.sizes(folder)
        objects = file_sweeper.objects_among(sizes)
        session = await file_sweeper.session_of(self._bucket, objects)
        if objects and file_sweeper.is_deleted(deletes, folder):
            return [
                ("unerased", f"{folder}/", session, "the session is deleted, and its files are still there")
            ]
        found = list[Finding]()
        if session and (fault := await self._examine_session(session, folder)):
            found.append((fault[0], f"{folder}/", session, fault[1]))
        unfinished = sorted(file_sweeper.unfinished(objects))
        uploads = (
            {job.number async for job in self._jobs.each() if job.kind == "upload"} if unfinished else ()
        )
        for file_id in unfinished:
            if int(file_id, 16) not in uploads:
                found.append(
                    ("unknown", f"{folder}/{file_id}.*", session, "parts of a file with no description")
                )
        for path in sorted(path for path, each in objects.items() if each.is_description):
            async for kind, faulty, detail in self._examine_file(path, sizes, deep):
                found.append((kind, faulty, session, detail))
        return found

    async def _examine_session(self, session: str, folder: str) -> tuple[str, str] | None:
        """Files whose session Redis does not have are a fault, unless a job will look at them."""
        state = await self._catalog.get(session)
        if file_sweeper.is_living(state, folder) or await self._jobs.has(Job("files", session)):
            return None
        if (await file_sweeper.archived_until(self._bucket, self._install, folder) or 0) > state.now:
            return "unrestored", "Redis lacks the session of these files; run `relay archive restore`"
        return "unerased", "the session of these files is gone, unknown to Redis; run `relay archive restore`"

    async def _examine_file(
        self, path: str, sizes: dict[str, int], deep: bool
    ) -> AsyncIterator[tuple[str, str, str]]:
        if (data := await self._bucket.get(path)) is None:
            return
        try:
            file = file_layout.parse_description(data, path)
        except RelayError as error:
            yield "damaged", path, error.detail
            return
        for number, (part, size) in enumerate(file.parts()):
            detail = f"a part of a file of {file.size} bytes"
            if part not in sizes:
                yield "missing", part, detail
            elif sizes[part] != size or (
                deep and not file.is_part(number, await self._bucket.get(part) or b"")
            ):
                yield "damaged", part, detail
