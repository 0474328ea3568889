"""`FileStore`: listing, reading and writing a session's files.

Only the bucket knows a session's files, so they take no room in Redis and need no restoring. An upload first
schedules the jobs that erase it, then writes its parts, and then the description that makes it a file.
"""

import asyncio
import contextlib
import math
import time
import zlib
from collections.abc import AsyncIterable, AsyncIterator, Mapping

import msgspec

from relay.protocol import files
from relay.protocol.errors import RelayError
from relay.settings import Settings
from relay.store.archive.claims import Standing
from relay.store.archive.file_sweeper import upload_job
from relay.store.archive.ownership import ADVICE, Ownership
from relay.store.bucket import file_layout
from relay.store.bucket.client import Bucket
from relay.store.bucket.file_layout import PART_BYTES, StoredFile
from relay.store.bucket.marker import Marker
from relay.store.jobs import GRACE_SECONDS, DelayedJobs, Job
from relay.store.log.refusals import refusal
from relay.store.log.session_log import SessionLog
from relay.store.redis import scripts
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys

_DRAFT = scripts.load("archive.draft", "allow-oom")

_DRAFT_MS = 24 * 3600 * 1000
_CALLS_AT_ONCE = 16  # The bucket's other threads stay free for history and for the owner's claim.


class FileStore:
    """A method that names a session raises as `SessionLog.state` does if the session is gone."""

    def __init__(
        self,
        connections: Connections,
        keys: Keys,
        bucket: Bucket,
        marker: Marker,
        ownership: Ownership,
        jobs: DelayedJobs,
        log: SessionLog,
        settings: Settings,
    ) -> None:
        self._connections, self._keys, self._bucket, self._marker = connections, keys, bucket, marker
        self._ownership, self._jobs, self._log, self._settings = ownership, jobs, log, settings
        self._calls = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._owner_until, self._doubts = -math.inf, 0
        connections.on_possible_loss.append(self._doubt_ownership)

    def require_archive(self) -> None:
        if not self._bucket.url:
            detail = (
                "files are kept in the archive, and --archive is not set here. Set it to a bucket or a folder"
            )
            raise RelayError("no_archive", detail)

    def check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_file_bytes):
            raise RelayError("too_large", f"the file is over the limit of {limit} bytes (--max-file-bytes)")

    # Reading

    async def ids(self, session: str) -> list[str]:
        found = map(file_layout.parse_path, await self._sizes(await self._folder(session)))
        return sorted(each.file_id for each in found if each and each.is_description)

    async def find(self, session: str, file_id: str) -> StoredFile | None:
        folder = await self._folder(session)
        return await self._description(folder, file_id) if files.is_id(file_id) else None

    async def read(self, file: StoredFile) -> AsyncIterator[bytes]:
        """The file's content, a part at a time."""
        for number in range(len(file.crc32)):
            yield await self.read_part(file, number)

    async def read_part(self, file: StoredFile, number: int) -> bytes:
        data = await self._get(path := file_layout.part_path(file.folder, file.id, number))
        if data is None or not file.is_part(number, data):
            if await self.find(file.session_id, file.id) is None:  # It has gone with its session just now.
                raise no_such_file(file.session_id)
            raise RelayError("archive_damaged", f"{path} is missing or damaged")
        return data

    # Writing

    async def write(
        self,
        session: str,
        content: AsyncIterable[bytes],
        name: str,
        media_type: str,
        *,
        size: int = 0,
        file_id: str | None = None,
        created: int = 0,
    ) -> StoredFile:
        """Store a file, or else raise and keep nothing of it.

        With the content's `size`, a file that is over a limit is refused before any of it is read. A copy
        from another session may keep its `file_id`, and repeating that copy changes nothing. `created`
        is the time of a session that is still being loaded.
        """
        self.check_size(size)
        if file_id and not files.is_id(file_id):
            raise RelayError("bad_request", "a file's id is 32 hex digits in lower case")
        self.require_archive()
        if file_id and not created and (copied := await self.find(session, file_id)):
            return copied
        created = created or await self._created(session)
        file = StoredFile(session, created, file_id or files.new_id(), name, media_type, size, PART_BYTES, [])
        await self._require_owner()
        self._check_quota(file, await self._sizes(file.folder))
        written: list[str] = []
        try:
            file = await self._write_parts(file, content, written)
            await self._commit(file, written)
        except RelayError as error:
            if error.code != "archive_unavailable":
                with contextlib.suppress(RelayError):  # The upload's job erases what is left.
                    await self._erase(written)
            raise
        with contextlib.suppress(RelayError):
            await self._jobs.archive.cancel([upload_job(session, file.id)])
            await self._keep_draft(session)
        return file

    async def expire_unless_used(self, session: str) -> None:
        """For a session that was made only to take a file: it goes unless it gets an entry within a day."""
        await self._keep_draft(session, _DRAFT_MS)

    async def _write_parts(
        self, file: StoredFile, content: AsyncIterable[bytes], written: list[str]
    ) -> StoredFile:
        buffer, size, checksums = bytearray(), 0, list[int]()

        async def write_part() -> None:
            part = bytes(memoryview(buffer)[:PART_BYTES])
            del buffer[:PART_BYTES]
            await self._put(file, file_layout.part_path(file.folder, file.id, len(checksums)), part, written)
            checksums.append(zlib.crc32(part))

        async for chunk in content:
            self.check_size(size := size + len(chunk))
            buffer += chunk
            while len(buffer) >= PART_BYTES:
                await write_part()
        if buffer:
            await write_part()
        return msgspec.structs.replace(file, size=size, crc32=checksums)

    async def _commit(self, file: StoredFile, written: list[str]) -> None:
        # Each upload counts after it has written its parts. So of those that race, the last sees them all.
        self._check_quota(file, sizes := await self._sizes(file.folder))
        if any(sizes.get(path) != size for path, size in file.parts()):
            await self._require_same_session(file)
            raise RelayError("too_slow", "the upload paused for so long that its start has been erased")
        description = file_layout.description_path(file.folder, file.id)
        await self._put(file, description, msgspec.json.encode(file), written)
        await self._require_same_session(file)  # The session's erasure may have missed the last objects.

    async def _put(self, file: StoredFile, path: str, data: bytes, written: list[str]) -> None:
        await self._require_same_session(file)
        await self._require_owner()
        jobs = upload_job(file.session_id, file.id), Job("files", file.session_id)
        await self._jobs.archive.schedule(dict.fromkeys(jobs, GRACE_SECONDS))
        written.append(path)
        async with self._calls:
            await self._bucket.put(path, data)

    async def _erase(self, written: list[str]) -> None:
        if written:
            await self._require_owner()
            async with self._calls:
                await self._bucket.delete(written[::-1])

    def _check_quota(self, file: StoredFile, sizes: Mapping[str, int]) -> None:
        """Uploads that are on their way count too, with the parts that they have written."""
        others, total = set[str](), file.size
        for path, size in sizes.items():
            if (found := file_layout.parse_path(path)) and found.file_id != file.id:
                others.add(found.file_id)
                total += 0 if found.is_description else size
        session, limit = file.session_id, self._settings.max_session_file_bytes
        if len(others) >= files.MAX_FILES:
            raise RelayError("files_full", f"session {session!r} has {files.MAX_FILES} files")
        if total > limit:
            detail = (
                f"the files of session {session!r} would be over {limit} bytes (--max-session-file-bytes)"
            )
            raise RelayError("files_full", detail)

    async def _keep_draft(self, session: str, *most_ms: int) -> None:
        keys = self._keys.session(session)
        command = ("EVALSHA", _DRAFT, 1, keys.state, *most_ms)
        [kept_ms] = await self._connections.call("write", keys.slot, command)
        if kept_ms:
            await self._jobs.index.schedule({Job("prune", session): kept_ms / 1000})

    async def _require_owner(self) -> None:
        """What this finds holds for one period of the claim, as it does for the archivist."""
        if time.monotonic() < self._owner_until:
            return
        async with self._calls:
            if (started := time.monotonic()) < self._owner_until:
                return
            doubts = self._doubts
            await self._marker.require()
            standing = await self._ownership.standing()
        if standing is not Standing.OWNER:
            detail = f"no file can be stored: {standing.value}"
            detail += "" if standing is Standing.ON_TRIAL else f". {ADVICE}"
            raise RelayError("archive_unavailable", detail, retry_after=5, public=detail)
        if doubts == self._doubts:
            self._owner_until = started + self._ownership.period

    def _doubt_ownership(self) -> None:
        """After trouble, the Redis that answers may be a backup."""
        self._owner_until, self._doubts = -math.inf, self._doubts + 1

    async def _require_same_session(self, file: StoredFile) -> None:
        if await self._log.created_of(file.session_id) == file.session_created:
            return
        if await self._created(file.session_id) != file.session_created:
            raise refusal("not_found", file.session_id)

    async def _created(self, session: str) -> int:
        self.require_archive()
        return (await self._log.summary(session)).details.created

    async def _folder(self, session: str) -> str:
        return file_layout.folder_of(session, await self._created(session))

    async def _description(self, folder: str, file_id: str) -> StoredFile | None:
        data = await self._get(path := file_layout.description_path(folder, file_id))
        return None if data is None else file_layout.parse_description(data, path)

    async def _get(self, path: str) -> bytes | None:
        async with self._calls:
            if (data := await self._bucket.get(path)) is None:
                await self._marker.require()  # In the wrong bucket every file is missing.
        return data

    async def _sizes(self, folder: str) -> dict[str, int]:
        async with self._calls:
            return {path: size async for path, size in self._bucket.walk(folder)}


def no_such_file(session: str) -> RelayError:
    return RelayError("not_found", f"session {session!r} has no such file")
