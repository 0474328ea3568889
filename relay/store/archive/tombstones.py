"""The bucket's record of deletes, which keeps a backup from bringing a session back."""

import asyncio
import contextlib
import logging

import msgspec

from relay.protocol.errors import RelayError, is_retryable
from relay.protocol.offsets import epoch_ms
from relay.store.archive.catalog import ArchiveState
from relay.store.bucket import layout
from relay.store.bucket.client import Bucket
from relay.store.bucket.contents import read_manifest
from relay.store.bucket.marker import Marker
from relay.store.install.install import Install
from relay.store.log.session_log import SessionLog
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys, slot_of
from relay.store.redis.scanning import scan_sessions

logger = logging.getLogger("relay")

_POLL_SECONDS = 1.0

Deletes = dict[str, int]
"""The time, in ms, of the last delete of each id's hash."""


async def covers(deletes: Deletes, folder: str, bucket: Bucket, living: ArchiveState | None = None) -> bool:
    """Whether that folder's session was made before a delete of its id.

    A copy or an import has offsets from before it was made. So an old first offset only counts if neither
    the `living` session of that id nor the manifest has a later time.
    """
    hashed, first = layout.parse_folder(folder)
    if first // 1000 > (deleted_ms := deletes.get(hashed, -1)):
        return False
    if living and living.is_of(first) and living.created > deleted_ms:
        return False
    try:
        manifest = await read_manifest(bucket, folder)
    except RelayError as error:
        if error.code != "archive_damaged":
            raise
        return True
    return not (manifest and manifest.created_at and epoch_ms(manifest.created_at) > deleted_ms)


class Tombstones:
    def __init__(
        self,
        connections: Connections,
        keys: Keys,
        bucket: Bucket,
        marker: Marker,
        log: SessionLog,
        install: Install,
    ) -> None:
        self._connections = connections
        self._keys = keys
        self._bucket = bucket
        self._marker = marker
        self._log = log
        self._install = install

    async def read(self) -> Deletes:
        deletes: Deletes = {}
        async for path, _ in self._bucket.walk(layout.TOMBSTONES):
            if found := layout.parse_tombstone(path):
                deletes[found[0]] = max(found[1], deletes.get(found[0], 0))
        return deletes

    async def last_delete(self, session: str) -> layout.LastDelete | None:
        """None too if the bucket cannot say, since nothing may be removed on a guess."""
        with contextlib.suppress(RelayError, ValueError):
            if self._bucket.url and (data := await self._bucket.get(layout.last_delete_of(session))):
                await self._marker.require()  # Another install's bucket may have the same id.
                return msgspec.json.decode(data, type=layout.LastDelete)
        return None

    async def apply(self, deletes: Deletes, reused: dict[str, str] | None = None) -> set[str]:
        """Delete the sessions that a backup has brought back. Returns their ids.

        `reused` gets the other ids that Redis has and that were deleted once, by their hashes.
        """
        deleted = set[str]()
        for having in ("state", "log") if deletes else ():  # A bare session has only a log.
            async for sessions in scan_sessions(self._connections, self._keys, having):
                for session in sessions:
                    if (at := deletes.get(hashed := layout.hash_of(session))) is None:
                        continue
                    if await self._delete_again(session, at):
                        deleted.add(session)
                    elif reused is not None:
                        reused[hashed] = session
        return deleted

    async def apply_after_each_restore(self) -> None:
        """A replica runs this. It changes only Redis, so Redis does not have to own the bucket."""
        applied_ms = 0
        while True:
            with contextlib.suppress(RelayError):  # The archivist reports the trouble.
                if (restored_ms := self._install.restored_ms) > applied_ms:
                    await self._apply_once(restored_ms)
                    applied_ms = restored_ms
            await asyncio.sleep(_POLL_SECONDS)

    async def _apply_once(self, restored_ms: int) -> None:
        """Apply the deletes, unless another replica has done so for this restore."""
        key, call = self._keys.shared("archive"), self._connections.call
        if restored_ms > int((await call("read", slot_of(key), ("HGET", key, "deleted_again")))[0] or 0):
            await self._marker.require()
            if deleted := await self.apply(await self.read()):
                logger.warning("Deleted %d sessions again that a backup had brought back", len(deleted))
            await call("read", slot_of(key), ("HSET", key, "deleted_again", restored_ms))

    async def _delete_again(self, session: str, deleted_ms: int) -> bool:
        try:
            if (await self._log.summary(session)).details.created > deleted_ms:
                return False
            await self._log.delete(session, deleted_ms=deleted_ms)
        except RelayError as error:
            if is_retryable(error) and error.code != "restore_needed":
                raise
            return False
        return True
