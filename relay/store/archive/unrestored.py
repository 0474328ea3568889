"""The sessions that only the bucket has, as after `relay archive adopt`.

The bucket files a session under the hash of its id, so it cannot be searched by prefix. A takeover therefore
notes those ids in Redis, and an export or an erasure looks there before it calls itself complete.
"""

from relay.protocol.errors import RelayError
from relay.store.archive.claims import Standing
from relay.store.archive.file_sweeper import objects_among, session_of
from relay.store.archive.ownership import ADVICE, Ownership
from relay.store.bucket import layout
from relay.store.bucket.client import Bucket
from relay.store.bucket.contents import ReportProgress, folders_in, map_in_batches, read_manifest
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys, slot_of
from relay.store.redis.scanning import scan_sessions

_AT_ONCE = 500


class Unrestored:
    def __init__(self, connections: Connections, keys: Keys, bucket: Bucket, ownership: Ownership) -> None:
        self._connections, self._keys, self._bucket, self._ownership = connections, keys, bucket, ownership
        self._key = keys.shared("unrestored")

    async def note(self, progress: ReportProgress) -> None:
        """Compare the bucket with Redis, and note the ids that Redis lacks."""
        folders, of_files, _ = await folders_in(self._bucket, progress)
        lacking = {folder.split("/")[1] for folder in (*folders, *of_files)}
        async for sessions in scan_sessions(self._connections, self._keys, "state"):
            lacking.difference_update(map(layout.hash_of, sessions))
        unknown = [folder for folder in (*folders, *of_files) if folder.split("/")[1] in lacking]
        reads = map_in_batches(self._session_in, unknown, progress, "Reading what only the bucket has")
        found = [session async for session in reads if session]
        for start in range(0, len(found), _AT_ONCE):
            members = [part for session in found[start : start + _AT_ONCE] for part in (0, session)]
            await self._connections.call(
                "write", slot_of(self._key), ("ZADD", self._key, *members), durable=True
            )

    async def forget(self, session: str) -> None:
        await self._connections.call("read", slot_of(self._key), ("ZREM", self._key, session))

    async def require_none(self, pattern: str, work: str) -> None:
        """Raises if the bucket has a session of the pattern that Redis lacks, or may have one."""
        if await self._is_not_owner():
            raise RelayError("restore_needed", f"{Standing.NOT_OWNER.value}. {ADVICE}")
        # No id has the byte 0xff, so in place of the star it sorts after every id with that prefix.
        bounds = b"[" + pattern.removesuffix("*").encode(), b"[" + pattern.encode().replace(b"*", b"\xff")
        command = ("ZRANGE", self._key, *bounds, "BYLEX", "LIMIT", 0, 1)
        while found := (await self._connections.call("read", slot_of(self._key), command))[0]:
            session = found[0].decode()
            if not self._bucket.url or await self._bucket.sizes(layout.home_of(session)):
                detail = (
                    f"the {work} is not complete, since the archive has sessions that Redis lacks, such as "
                    f"{session!r}. The operator must run `relay archive restore`. Then try again"
                )
                raise RelayError("restore_needed", detail)
            await self.forget(session)

    async def _is_not_owner(self) -> bool:
        if self._bucket.url:
            return await self._ownership.standing() is Standing.NOT_OWNER
        return (await self._ownership.in_redis())[0].is_lost

    async def _session_in(self, folder: str) -> str | None:
        try:
            if not layout.folder_in(f"{folder}/"):
                return await session_of(self._bucket, objects_among(await self._bucket.sizes(folder)))
            manifest = await read_manifest(self._bucket, folder)
        except RelayError as error:
            if error.code != "archive_damaged":
                raise
            return None  # `relay archive check` reports it.
        return manifest.session_id if manifest else None
