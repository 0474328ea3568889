"""Stops the agents of sessions that were deleted or have expired, and removes their workspaces.

The worker that hosts a session is told of its deletion. A slow sweep finds the rest: expiries, lost notices,
and the folders of sessions that have moved to another worker.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Mapping, Sequence

import msgspec

from relay.agents.stdio.folders import FolderRecord, Folders
from relay.agents.stdio.process_pool import ProcessPool
from relay.protocol.errors import RelayError
from relay.protocol.work import MAX_LOOKUPS, SessionStatus, Work

logger = logging.getLogger("relay.worker")

_BETWEEN_BATCHES, _BETWEEN_SWEEPS, _LEAST_BETWEEN_SWEEPS = 10.0, 60.0, 5.0


class FolderSweeper:
    def __init__(
        self,
        folders: Folders,
        processes: ProcessPool,
        turns: Mapping[str, asyncio.Event],
        *,
        removes_folders: bool,
    ) -> None:
        """`turns` has an event for each session whose turn runs here. It is set when the turn is over."""
        self._folders, self._processes, self._turns = folders, processes, turns
        self._removes_folders = removes_folders
        self._deleted: asyncio.Queue[str] = asyncio.Queue()

    def on_deleted(self, session: str) -> None:
        self._deleted.put_nowait(session)

    async def follow_deletions(self, work: Work) -> None:
        """Runs until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                tasks.create_task(self._clear_deleted(work, await self._deleted.get()))

    async def sweep(self, work: Work) -> None:
        """Runs until it is cancelled."""
        folders = self._folders
        while True:
            folders.next_expiry_ms = math.inf
            await folders.trash.empty()
            records = await asyncio.to_thread(folders.records)
            if not self._removes_folders:
                records = [record for record in records if self._processes.get(record.session)]
            for start in range(0, len(records), MAX_LOOKUPS):
                await asyncio.sleep(_BETWEEN_BATCHES if start else 0)
                await self._check(work, records[start : start + MAX_LOOKUPS])
            due = time.monotonic() + _BETWEEN_SWEEPS
            await asyncio.sleep(_LEAST_BETWEEN_SWEEPS)
            while time.monotonic() < due and time.time() * 1000 <= folders.next_expiry_ms:
                await asyncio.sleep(_LEAST_BETWEEN_SWEEPS)

    async def _clear_deleted(self, work: Work, session: str) -> None:
        # The relay refuses a running turn's next append, and that stops its agent or its setup.
        if turn := self._turns.get(session):
            await turn.wait()
        await self._processes.stop(session)
        with contextlib.suppress(OSError):  # The sweep meets the same error, and logs it.
            if record := self._folders.record(session):
                await self._check(work, [record])

    async def _check(self, work: Work, records: Sequence[FolderRecord]) -> None:
        try:
            statuses = await work.look_up([record.session for record in records])
        except RelayError as error:
            logger.debug("Cannot look up the sessions of folders: %s", error)
            return
        for record, status in zip(records, statuses, strict=True):
            try:
                if _is_over(record, status):
                    await self._clear(record, is_deleted=_is_deleted(record, status))
                elif status.status == "exists" and status.created_ms == record.created:
                    self._note_expiry(record, status.expires_ms)
            except OSError as error:
                logger.warning("Cannot remove a folder: %s", error)
        await self._folders.trash.empty()

    async def _clear(self, record: FolderRecord, *, is_deleted: bool) -> None:
        if self._is_unchanged(record):
            await self._processes.stop(record.session)
        if self._removes_folders and self._is_unchanged(record):
            self._folders.remove(record.session, with_earlier=is_deleted)
            logger.info("Removed a folder", extra={"facts": {"session": record.session}})

    def _note_expiry(self, record: FolderRecord, expires_ms: int | None) -> None:
        self._folders.next_expiry_ms = min(self._folders.next_expiry_ms, expires_ms or math.inf)
        # A record that is not ready may be about to be changed by another worker on this disk.
        if (
            expires_ms != record.expires_ms
            and record.is_ready
            and self._folders.record(record.session) == record
        ):
            self._folders.write(msgspec.structs.replace(record, expires_ms=expires_ms))

    def _is_unchanged(self, record: FolderRecord) -> bool:
        """The id may have been used again since the record was read."""
        return record.session not in self._turns and self._folders.record(record.session) == record


def _is_over(record: FolderRecord, status: SessionStatus) -> bool:
    """Whether the folder's session was deleted or has expired.

    A session that Redis does not know is not enough. A Redis that has lost its data knows no session, and the
    folders are then all that is left.
    """
    if status.status == "exists" and status.created_ms == record.created:
        return False
    return _is_deleted(record, status) or record.has_expired


def _is_deleted(record: FolderRecord, status: SessionStatus) -> bool:
    """An old delete says nothing of a session that was made after it."""
    return status.status == "deleted" or (status.deleted_ms or 0) >= (record.created or math.inf)
