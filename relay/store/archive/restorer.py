"""Bringing Redis up to the bucket's manifests. Doing it twice, or after it was cut off, does no harm."""

import contextlib
import functools
import math
from collections.abc import AsyncIterator
from typing import NamedTuple

from relay.protocol.errors import RelayError
from relay.protocol.names import check_name
from relay.protocol.offsets import epoch_ms
from relay.store.archive import claims
from relay.store.archive.catalog import ArchiveState, Catalog, Locked
from relay.store.archive.claims import Standing
from relay.store.archive.mover import Mover
from relay.store.archive.ownership import Ownership
from relay.store.archive.sweeper import Sweeper
from relay.store.archive.tombstones import Deletes, Tombstones, covers
from relay.store.archive.unrestored import Unrestored
from relay.store.bucket import layout
from relay.store.bucket.client import Bucket
from relay.store.bucket.contents import (
    ReportProgress,
    folders_in,
    map_in_batches,
    read_manifest,
)
from relay.store.bucket.layout import Manifest
from relay.store.bucket.marker import Marker
from relay.store.install.install import Install
from relay.store.install.policy import Policy
from relay.store.jobs import GRACE_SECONDS, Job, JobTopic
from relay.store.lifecycle.outbox import EventOutbox
from relay.store.log.session_log import SessionLog


class RestoreOutcome(NamedTuple):
    kind: str
    """restored, present, expired, deleted or, with a `detail`, skipped"""
    folder: str
    detail: str = ""


class Restorer:
    def __init__(
        self,
        bucket: Bucket,
        marker: Marker,
        catalog: Catalog,
        jobs: JobTopic,
        ownership: Ownership,
        tombstones: Tombstones,
        mover: Mover,
        sweeper: Sweeper,
        log: SessionLog,
        outbox: EventOutbox,
        install: Install,
        unrestored: Unrestored,
    ) -> None:
        self._bucket = bucket
        self._marker = marker
        self._catalog = catalog
        self._jobs = jobs
        self._ownership = ownership
        self._tombstones = tombstones
        self._mover = mover
        self._sweeper = sweeper
        self._log = log
        self._outbox = outbox
        self._install = install
        self._unrestored = unrestored

    async def whole_until(self) -> int | None:
        """The time, in ms, before which a restore loses nothing, or None if that is unknown.

        Call this before restoring.
        """
        ownership = self._ownership
        owner, (claim, _) = await ownership.in_bucket(), await ownership.in_redis()
        # This Redis has been restored already.
        if claim.whole_until and await ownership.standing() is Standing.OWNER:
            return claim.whole_until
        # A backup has all that came before its own last renewal.
        return max(owner.whole_until if owner else 0, claim.renewed_at) or None

    @contextlib.asynccontextmanager
    async def _taking_over(self, progress: ReportProgress, *, force: bool) -> AsyncIterator[Deletes]:
        """Make this Redis the bucket's owner, with its policy and without the sessions deleted there.

        Its replicas move and erase nothing until the block has ended well.
        """
        marker, ownership = self._marker, self._ownership
        install, is_confirmed = await marker.in_bucket(), (await marker.in_redis())[1]
        if install is None or is_confirmed:
            await marker.require()
        assert install is not None
        await marker.record()  # If this is cut off, Redis must still be known to have been empty.
        progress("Looking for another owner", 0, None)
        is_whole_until, owner = await self.whole_until(), await ownership.in_bucket()
        is_new_owner = await ownership.evict(force=force) or not is_confirmed
        claim, now = await ownership.in_redis()
        if owner and is_new_owner and claims.is_behind(claim, owner):
            # The backup, if Redis is one, was taken while that owner still ran.
            await self._install.note_restore(min(now, owner.renewed_at + owner.patience_ms))
        elif not (owner or claim.generation):
            await self._install.note_restore(now)
        await self._install.allow_migration()
        await self._install.stored_policy.update(
            lambda ours, _: ours.after(owner.policy if owner else Policy())
        )
        await self._install.read()
        progress("Reading the deletes", 0, None)
        yield await self._tombstones.read()
        if is_new_owner:
            await ownership.take(is_whole_until or 0)
        await marker.confirm(install)

    async def adopt(self, progress: ReportProgress, *, force: bool = False) -> None:
        async with self._taking_over(progress, force=force) as deletes:
            await self._tombstones.apply(deletes)
            await self._unrestored.note(progress)

    async def restore(
        self, progress: ReportProgress, *, force: bool = False
    ) -> AsyncIterator[RestoreOutcome]:
        async with self._taking_over(progress, force=force) as deletes:
            reused: dict[str, str] = {}
            for session in await self._tombstones.apply(deletes, reused):
                yield RestoreOutcome("deleted", layout.home_of(session))
            folders, of_files, _ = await folders_in(self._bucket, progress)
            last_of = {folder.rpartition("/")[0]: folder for folder in folders}

            async def one(folder: str) -> RestoreOutcome:
                session = reused.get(layout.parse_folder(folder)[0])
                living = await self._catalog.get(session) if session else None
                if await covers(deletes, folder, self._bucket, living):  # Its erasure was cut off.
                    await self._sweeper.erase_folder(folder)
                    return RestoreOutcome("deleted", folder)
                return await self._restore(folder, is_last=last_of[folder.rpartition("/")[0]] == folder)

            async for outcome in map_in_batches(one, folders, progress, "Restoring"):
                yield outcome
            look_after = functools.partial(self._sweeper.of_files.after_restore, deletes=deletes)
            if of_files:
                async for _ in map_in_batches(look_after, of_files, progress, "Looking at files"):
                    pass
            await self._outbox.flush(with_activity=True)

    async def _restore(self, folder: str, *, is_last: bool) -> RestoreOutcome:
        try:
            if (manifest := await read_manifest(self._bucket, folder)) is None:
                return RestoreOutcome("skipped", folder, "it has no manifest")
            if (
                layout.folder_of(check_name(manifest.session_id), manifest.first) != folder
                or not manifest.segments
            ):
                return RestoreOutcome("skipped", folder, "its manifest is not its own")
            return await self._from_manifest(folder, manifest, is_last)
        except Locked:
            return RestoreOutcome("skipped", folder, "a replica is moving it; try again")
        except RelayError as error:
            if error.code not in ("archive_damaged", "bad_request"):
                raise
            return RestoreOutcome("skipped", folder, error.detail)

    async def _from_manifest(self, folder: str, manifest: Manifest, is_last: bool) -> RestoreOutcome:
        session = manifest.session_id
        state = await self._catalog.get(session)
        policy = self._install.policy
        created_ms = epoch_ms(manifest.created_at) if manifest.created_at else 0
        is_deleted = state.kind == "deleted" and created_ms <= state.deleted
        left = 0 if is_deleted else ((manifest.expiry(policy).at_ms or math.inf) - state.now) / 1000
        if left < math.inf:
            await self._jobs.schedule({Job("expire", session, manifest.first): max(0, left) + GRACE_SECONDS})
        if left <= 0 and not state.is_of(manifest.first):
            return RestoreOutcome("deleted" if is_deleted else "expired", folder)
        if not is_last:
            return RestoreOutcome("skipped", folder, f"a later session is called {session!r} too")
        outcome = "restored"
        if (
            left <= 0
            or not (
                state := await self._catalog.restore(
                    manifest, policy, await self._expendable_tail(state, manifest)
                )
            ).done
        ):
            if not state.is_of(manifest.first):
                return RestoreOutcome("skipped", folder, f"Redis has another session called {session!r}")
            outcome = "present"
            if state.archived < manifest.last:
                async with self._catalog.lock(session) as locked:
                    await self._mover.unmerge(locked, manifest)
                    if (await self._mover.take_over_segments(locked, manifest)).archived < manifest.last:
                        return RestoreOutcome(
                            "skipped", folder, f"session {session!r} has gone on from an earlier state"
                        )
        if outcome == "restored":  # The jobs for its replaced segments may have been lost with Redis.
            listed = {f"{folder}/{segment.name}" for segment in manifest.segments}
            uploads = {
                layout.upload_of(path) for path in await self._bucket.sizes(folder) if path not in listed
            }
            await self._jobs.schedule(
                {Job("stray", session, manifest.first, n): GRACE_SECONDS for n in uploads if n}
            )
        await self._unrestored.forget(session)
        self._outbox.add_activity(session, state.updated, state.retention)
        return RestoreOutcome(outcome, folder)

    async def _expendable_tail(self, state: ArchiveState, manifest: Manifest) -> int:
        """Redis's tail, if it is an ending and the only entry past the manifest, as in a backup."""
        is_ending = (
            state.is_of(manifest.first) and state.archived < manifest.last < state.tail == state.ending
        )
        if is_ending and (await self._log.pager(state.session).before(state.tail))[0] < manifest.last:
            return state.tail
        return 0
