"""Moving entries to the bucket, and keeping a session's manifest true.

A move first schedules a sweep of its segment, and uploads that with its folded turns. It then lists the
segment and trims the log in one script, and writes the manifest. If a replica dies during a move, it can
leave an unused object or an outdated manifest. Another replica repeats the move later.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Iterable

import msgspec

from relay.pacing import paced
from relay.protocol.errors import RelayError
from relay.protocol.offsets import Position
from relay.protocol.reads import cursors
from relay.protocol.reads.entries import Entry
from relay.store.archive.backlog import Backlog
from relay.store.archive.catalog import ArchiveState, Catalog
from relay.store.bucket import folded_segments, layout, segments
from relay.store.bucket.cache import SegmentCache
from relay.store.bucket.client import Bucket
from relay.store.bucket.contents import (
    read_manifest,
)
from relay.store.bucket.layout import MANIFEST, Manifest, Segment
from relay.store.bucket.stats import ArchiveStats
from relay.store.install.install import Install
from relay.store.install.policy import Policy
from relay.store.jobs import GRACE_SECONDS, Job, JobTopic
from relay.store.log.session_log import SessionLog

logger = logging.getLogger("relay")

_UNDONE_UPLOADS = 100
_EXPIRY_SLACK_MS = 1000  # Redis counts an expiry from its own reading of the clock.


class RedisBehind(Exception):
    """The bucket has frames of a session that Redis lacks, as an old backup does. Nothing may be touched."""


class Mover:
    def __init__(
        self,
        bucket: Bucket,
        cache: SegmentCache,
        catalog: Catalog,
        backlog: Backlog,
        jobs: JobTopic,
        log: SessionLog,
        install: Install,
        stats: ArchiveStats,
    ) -> None:
        self._bucket = bucket
        self._cache = cache
        self._catalog = catalog
        self._backlog = backlog
        self._jobs = jobs
        self._log = log
        self._install = install
        self._stats = stats
        self._packing = asyncio.Lock()

    async def move(self, session: str) -> bool:
        """Move one segment's worth. Returns whether more may be ready."""
        async with self._catalog.lock(session) as state:
            # If Redis has only the session's running turn, nothing can move, so the bucket is not read.
            is_ready = not state.has_open_turn or (state.ending or 0) > state.archived
            more = state.kind == "scripted" and is_ready and await self._move(state)
        if state.kind == "deleted":  # Another mover may have died just after an upload.
            await self._jobs.schedule({Job("erase", session): 0})
        if not more and state.kind != "newer":
            left_ms = state.limit // 1000 if 0 < state.limit <= state.tail else None
            await self._backlog.note_moved(session, state.now, left_ms)
        if state.has_open_turn and not more:
            # If Redis has lost the scheduler's job, a turn that nobody ends would keep its session in Redis.
            with contextlib.suppress(RelayError):
                await self._log.settle(session)
            await self._backlog.add(session)
        return more

    async def _move(self, state: ArchiveState) -> bool:
        state, manifest = await self._check_manifest(state)
        # One at a time, so that only the waits for the bucket overlap and live streams keep most of the loop.
        async with self._packing:
            after, entries, more = await self._read(state)
            packed = await _pack(layout.next_name(state.segments), after, entries) if entries else None
            folded = await paced(folded_segments.fold(after, entries))
        if packed is None:
            await self._refresh_manifest(state, manifest)
            return False
        segment, data = packed
        wanted = [*(each for each in state.segments if each.last <= after), segment]
        await self._schedule_sweep(state, wanted)
        await self._bucket.put(f"{state.folder}/{segment.name}", data)
        await self._bucket.put(f"{state.folder}/{layout.folded_name(segment.name)}", folded)
        if (listed := await self._catalog.commit(state, wanted)).done:
            self._stats.moved += _count(wanted) - _count(state.segments)
            await self._put_manifest(listed.manifest(), listed.folder)
        else:  # A failover may have lost the sweep's job too, and left nothing to move.
            await self._schedule_sweep(state, wanted)
            await self._erase_if_deleted(state.session)
        return more or not listed.done

    async def fold_segments(self, job: Job) -> None:
        """Give each segment its folded turns, if it has none or they are damaged or of another version."""
        async with self._catalog.lock(job.session) as state:
            for segment in state.segments:
                if await self._cache.folded_turns(state.folder, segment) is None and (
                    blocks := await self._cache.blocks(state.folder, segment)
                ):
                    async with self._packing:
                        entries = [
                            each for block in blocks for each in await asyncio.to_thread(block.entries)
                        ]
                        folded = await paced(folded_segments.fold(segment.after, entries))
                    await self._schedule_sweep_of(state, [layout.upload_of(segment.name)])
                    await self._bucket.put(f"{state.folder}/{layout.folded_name(segment.name)}", folded)
        await self._erase_if_deleted(job.session)

    async def reconcile(self, state: ArchiveState) -> ArchiveState:
        """Make the manifest say what Redis says."""
        state, manifest = await self._check_manifest(state)
        await self._refresh_manifest(state, manifest)
        return state

    async def _check_manifest(self, state: ArchiveState) -> tuple[ArchiveState, Manifest | None]:
        """Read the manifest, and make sure that overwriting it loses nothing."""
        try:
            manifest = await read_manifest(self._bucket, state.folder)
        except RelayError as error:
            if error.code != "archive_damaged" or not state.listed:
                raise
            logger.warning("Writing a manifest again: %s", error)
            manifest = None
        if manifest and manifest.last > state.archived:  # A failover or a backup has undone a move.
            await self.unmerge(state, manifest)
            if manifest.last > state.tail:
                raise RedisBehind
            # The sweep jobs were undone too: those of the uploads that led to this manifest, and of the next
            # upload.
            since, through = (
                layout.upload_of(each[-1].name) if each else 0 for each in (state.segments, manifest.segments)
            )
            await self._schedule_sweep_of(state, range(since + 1, through + 2)[-_UNDONE_UPLOADS:])
            state = await self.take_over_segments(state, manifest)
            if manifest.last > state.archived:
                logger.warning(
                    "A session has gone on from an earlier state than the archive has. That one is set aside",
                    extra={"facts": {"session": state.session}},
                )
                await self._put_manifest(manifest, state.folder, f"manifest-{manifest.last}.json")
                if not state.listed:
                    await self._bucket.delete([f"{state.folder}/{MANIFEST}"])
        return state, manifest

    async def _refresh_manifest(self, state: ArchiveState, manifest: Manifest | None) -> None:
        if state.listed and not (
            manifest and _is_up_to_date(manifest, state.manifest(), self._install.policy)
        ):
            await self._schedule_sweep_of(state, ())
            await self._put_manifest(state.manifest(), state.folder)

    async def unmerge(self, state: ArchiveState, manifest: Manifest) -> None:
        """An old backup's last segment may have been merged and swept. Cut it out of its successor again."""
        for lost in state.segments[-1:]:
            merged = [
                each for each in manifest.segments if each.after == lost.after and each.last > lost.last
            ]
            if merged and await self._cache.blocks(state.folder, lost) is None:
                blocks = await self._cache.blocks(state.folder, merged[0]) or []
                entries = [each for block in blocks for each in block.entries() if each.position <= lost.last]
                if entries and segments.is_whole(
                    lost, data := (await _pack(lost.name, lost.after, entries))[1]
                ):
                    await self._bucket.put(f"{state.folder}/{lost.name}", data)

    async def take_over_segments(self, state: ArchiveState, manifest: Manifest) -> ArchiveState:
        """List the manifest's segments, if they are whole and end at an entry that Redis still has."""
        for segment in set(manifest.segments) - set(state.segments):
            if await self._cache.blocks(state.folder, segment) is None:
                return state
        await self._schedule_sweep(state, manifest.segments)
        listed = await self._catalog.commit(state, manifest.segments)
        return listed if listed.done else state

    async def _schedule_sweep(self, state: ArchiveState, wanted: list[Segment]) -> None:
        """Schedule a sweep of each segment that ends up unlisted, whether or not the commit succeeds."""
        await self._schedule_sweep_of(
            state, {layout.upload_of(each.name) for each in {*wanted} ^ {*state.segments}}
        )

    async def _schedule_sweep_of(self, state: ArchiveState, uploads: Iterable[int]) -> None:
        jobs = {Job("stray", state.session, state.first, upload): GRACE_SECONDS for upload in uploads}
        if state.expires_in is not None:
            jobs[Job("expire", state.session, state.first)] = state.expires_in + GRACE_SECONDS
        await self._jobs.schedule(jobs)

    async def _put_manifest(self, manifest: Manifest, folder: str, name: str = MANIFEST) -> None:
        await self._bucket.put(f"{folder}/{name}", msgspec.json.encode(manifest))
        await self._erase_if_deleted(manifest.session_id)

    async def _erase_if_deleted(self, session: str) -> None:
        """Call this after an upload, because the session's erasure may have missed the new object."""
        if (await self._catalog.get(session)).kind == "deleted":
            await self._jobs.schedule({Job("erase", session): 0})

    async def _read(self, state: ArchiveState) -> tuple[int, list[Entry], bool]:
        """The next segment's `after` and entries, and whether more may follow.

        If the session's last segment is small, the new segment includes its entries.
        """
        archived, last, pager = state.archived, state.segments[-1:], self._log.pager(state.session)
        page = await self._log.pager(state.session).read(archived)
        if not page.entries or page.entries[0].position >= state.limit:
            return archived, [], False
        after: Position = last[0].after if last and last[0].bytes < segments.SEGMENT_BYTES // 2 else archived
        entries, room, more = list[Entry](), segments.SEGMENT_BYTES, True
        while more and room > 0:
            del page  # A large frame counts against the readers' memory for as long as its page lives.
            page = await pager.read(cursor := entries[-1].position if entries else after)
            if (verdict := cursors.check(cursor, page.extent)) != "ok":
                if verdict == "reset" or cursor > archived:
                    break
                # What follows a gap starts a segment of its own.
                after, entries, room = page.extent.removed, [], segments.SEGMENT_BYTES
            for entry in page.entries:
                if room > 0 and (more := entry.position < state.limit):
                    entries.append(entry)
                    room -= len(entry.frame) + segments.LINE_BYTES
            more = more and (entries[-1].position if entries else after) < page.session.tail
        entries = _ending_at_offset(entries, archived)
        return int(after), entries, more and bool(entries)


def _is_up_to_date(stored: Manifest, wanted: Manifest, policy: Policy) -> bool:
    """A change of the policy outdates no manifest, since whoever reads one applies that change too."""
    expiry = {name: getattr(wanted, name) for name in ("expires_at", "retention_seconds", "policy")}
    ends, should_end = (each.expiry(policy).at_ms or math.inf for each in (stored, wanted))
    return msgspec.structs.replace(stored, **expiry) == wanted and ends >= should_end - _EXPIRY_SLACK_MS


async def _pack(name: str, after: int, entries: list[Entry]) -> tuple[Segment, bytes]:
    data, unpacked = b"", 0
    # This stays out of the thread, where it would compete with the event loop for the GIL.
    for page in segments.pages(entries):
        data += await asyncio.to_thread(segments.pack, page)
        unpacked += len(page)
    return segments.describe(name, after, entries, unpacked, data), data


def _ending_at_offset(entries: list[Entry], archived: int) -> list[Entry]:
    """Drop the last entries until one has a whole offset, which a stray bare entry may lack.

    A segment must end at a whole offset. The result is empty if nothing is new.
    """
    while entries and type(entries[-1].position) is not int:
        entries.pop()
    return entries if entries and entries[-1].position > archived else []


def _count(listed: list[Segment]) -> int:
    return sum(segment.entries for segment in listed)
