"""Exporting sessions, as lines of protocol/exports.py.

Several sessions are read at a time, since the bucket is slow. Each waits with a page or two until its turn
comes, so only the list of ids grows with the export.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from itertools import islice

import msgspec

from relay.pacing import paced
from relay.protocol import exports, jsontext, names, turns
from relay.protocol.conversation.tree import parse_forks
from relay.protocol.errors import RelayError
from relay.protocol.exports import Line
from relay.protocol.notes import decode_usage
from relay.protocol.offsets import Position, moment_of, timestamp
from relay.protocol.pausable import Pausable
from relay.protocol.reads import cursors
from relay.protocol.reads.entries import Entry, Session
from relay.protocol.writes.copied_entries import WholeOffsets
from relay.store import Store

_SESSIONS_AT_ONCE = 8
_PIECE_BYTES = 64 * 1024
_GONE = ("deleted", "not_found")


async def find_sessions(store: Store, prefix: str, patterns: Sequence[str]) -> list[str]:
    """The sessions under the prefix that match the patterns, in order."""
    await store.loader.read_install()
    if store.loader.has_archive:
        for pattern in names.narrow(patterns, prefix):
            await store.archive.unrestored.require_none(pattern, "export")
    found: set[str] = set()
    async for sessions in store.prefixes.sessions(prefix):
        found.update(session for session in sessions if names.matches(patterns, session))
    return sorted(found)


async def export(store: Store, prefix: str, sessions: Sequence[str]) -> AsyncGenerator[bytes]:
    now = timestamp(time.time_ns() // 1_000_000)
    yield exports.encode(exports.Start(exports.VERSION, prefix, now, len(sessions)))
    waiting, reading = iter(sessions), deque[_SessionExport]()
    count = damaged = 0
    try:
        while True:
            reading += (
                _SessionExport(store, name) for name in islice(waiting, _SESSIONS_AT_ONCE - len(reading))
            )
            if not reading:
                break
            while piece := await reading[0].next_piece():
                yield piece
            done = reading.popleft()
            count, damaged = count + done.has_started, damaged + done.is_damaged
    finally:
        for each in reading:
            each.task.cancel()
        await asyncio.gather(*(each.task for each in reading), return_exceptions=True)
    yield exports.encode(exports.End(count, damaged))


class _SessionExport:
    """One session, as it was when this was made."""

    def __init__(self, store: Store, session: str) -> None:
        self._store, self._session = store, session
        self.has_started = self.is_damaged = False
        self._lines, self._text = 0, bytearray()
        self._pieces: asyncio.Queue[bytes | Exception] = asyncio.Queue(2)
        self.task = asyncio.create_task(self._run())

    async def next_piece(self) -> bytes:
        """It is empty at the end."""
        if isinstance(piece := await self._pieces.get(), Exception):
            raise piece
        return piece

    async def _run(self) -> None:
        try:
            await self._add_session()
            await self._hand_over(at_least=1)
        except Exception as error:
            await self._pieces.put(error)
        else:
            await self._pieces.put(b"")

    async def _add_session(self) -> None:
        is_deleted = False
        try:
            state = await self._store.log.summary(self._session)
            stored = await self._store.archive.catalog.get(self._session)
            self._text += exports.encode(_first_line(self._session, state, stored.forks))
            self.has_started = True
            if self._store.archive.url and not state.bare:
                await self._add_files()
            await self._add_entries(state.tail, {segment.last: segment.after for segment in stored.segments})
            for feedback in stored.feedback:
                if feedback.turn <= state.tail:
                    self._add(exports.TurnFeedback(*msgspec.structs.astuple(feedback)))
        except RelayError as error:
            if error.code not in _GONE or await self._exists():
                raise
            is_deleted = True
        if self.has_started:
            self._add(exports.SessionEnd(self._lines, is_deleted))

    async def _exists(self) -> bool:
        """A missing file is `not_found` too."""
        if self.has_started:
            with contextlib.suppress(RelayError):
                return bool(await self._store.log.summary(self._session))
        return False

    async def _add_files(self) -> None:
        files = self._store.files
        for file_id in await files.ids(self._session):
            try:
                if file := await files.find(self._session, file_id):
                    self._add(exports.File(file.id, file.name, file.media_type, file.size))
                    for number, checksum in enumerate(file.crc32):
                        self._add(exports.FilePart(checksum, await files.read_part(file, number)))
                        await self._hand_over()
            except RelayError as error:
                if error.code != "archive_damaged":
                    raise
                self._add_damage(f"the file {file_id} is missing a part, or is damaged")

    async def _add_entries(self, tail: Position, segment_starts: dict[int, int]) -> None:
        pager, offsets = self._store.log.pager(self._session), WholeOffsets()
        cursor: Position = 0
        while cursor < tail:
            page = await pager.read(cursor)
            if (verdict := cursors.check(cursor, page.extent)) == "reset" or page.session.tail < tail:
                raise RelayError(
                    "unavailable", f"a failover changed session {self._session!r} as it was read"
                )
            if verdict == "gap":
                self._add(exports.Gap(offsets.last, through := int(page.extent.removed)))
                if cursor >= segment_starts.get(through, through):
                    self._add_damage(f"the segment that ends at offset {through} is missing or damaged")
                cursor, offsets.last = page.extent.removed, max(offsets.last, through)
            await paced(self._add_page([entry for entry in page.entries if entry.position <= tail], offsets))
            cursor = page.entries[-1].position if page.entries else cursor
            del page  # A large frame counts against the readers' memory for as long as its page lives.
            await self._hand_over()

    def _add_page(self, entries: Sequence[Entry], offsets: WholeOffsets) -> Pausable[None]:
        for entry in entries:
            is_frame = entry.mark not in (turns.HOLE, turns.INVALID)
            frame = entry.frame if is_frame else jsontext.dumps(entry.frame.decode() or None)
            mark: exports.MarkLetter = entry.mark.decode()  # type: ignore[assignment]
            self._add(exports.LogEntry(*offsets.renumber(entry), mark, msgspec.Raw(frame)))
            yield

    def _add_damage(self, detail: str) -> None:
        self.is_damaged = True
        self._add(exports.Damage(detail))

    def _add(self, line: Line) -> None:
        self._text += exports.encode(line)
        self._lines += 1

    async def _hand_over(self, at_least: int = _PIECE_BYTES) -> None:
        if len(self._text) >= at_least:
            piece, self._text = bytes(self._text), bytearray()
            await self._pieces.put(piece)


def _first_line(session: str, state: Session, forks: str) -> exports.SessionStart:
    details = state.details
    return exports.SessionStart(
        session,
        int(state.tail),
        moment_of(details.shown_created or state.updated_ms),
        moment_of(state.updated_ms),
        state.agent or None,
        state.closed,
        details.title,
        details.agent_title,
        details.prompt_title,
        msgspec.json.decode(details.metadata),
        msgspec.json.decode(details.config),
        decode_usage(details.usage),
        [fork for fork in parse_forks(forks) if fork.turn <= state.tail],
    )
