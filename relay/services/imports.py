"""Importing an export. Each session is stored whole or not at all, so a second run goes on after a first.

The lines are read in order. A session's last write goes on in the background, while the next is being read.
"""

import asyncio
import contextlib
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

import msgspec

from relay.protocol import exports, feedback, files, frames, jsontext, turns
from relay.protocol.conversation.tree import encode_forks
from relay.protocol.errors import RelayError, is_retryable
from relay.protocol.exports import Line
from relay.protocol.names import check_name
from relay.protocol.notes import encode_usage
from relay.protocol.offsets import epoch_ms
from relay.protocol.reads.entries import Details
from relay.protocol.turns import MarkedFrame
from relay.protocol.writes import patches
from relay.protocol.writes.copied_entries import cancelled_ending, marked_as
from relay.store import Store
from relay.store.events import Action

_FINISHING_AT_ONCE = 32
_FULL_SECONDS = 120.0
"""How long to wait for a full Redis, while replicas move sessions to the archive."""
_NOT_AN_EXPORT = (
    "this is no export of the relay's, which has one JSON object a line and begins with its version"
)


class ImportOutcome(NamedTuple):
    kind: Literal["imported", "present", "skipped"]
    session: str
    detail: str = ""


@dataclass(frozen=True)
class ImportOptions:
    undeletes: bool = False
    without_files: bool = False


class _Lines:
    """An export's lines, with one to look ahead. A bad line raises `bad_request` when it is taken."""

    def __init__(self, texts: AsyncIterator[bytes]) -> None:
        self.number = self.taken = 0
        """`number` is of the last line that was read. `taken` leaves out empty lines."""
        self._texts, self._next = texts, list[Line | RelayError | None]()

    async def peek(self) -> Line | RelayError | None:
        while not self._next:
            text = await anext(self._texts, None)
            self.number += text is not None
            try:
                self._next += [None] if text is None else [exports.decode(text)] if text.strip() else []
            except (ValueError, RecursionError) as error:
                self._next.append(self.fault(str(error).replace("JSON is malformed", "not JSON")))
        return self._next[0]

    async def take(self) -> Line | None:
        line = await self.peek()
        self._next, self.taken = [], self.taken + 1
        if isinstance(line, RelayError):
            raise line
        return line

    def fault(self, detail: str) -> RelayError:
        return RelayError("bad_request", f"line {self.number}: {detail}")

    async def is_in_session(self) -> bool:
        return not isinstance(await self.peek(), exports.Start | exports.SessionStart | exports.End | None)

    async def skip_session(self) -> None:
        while await self.is_in_session():
            self._next = []


class Importer:
    def __init__(
        self,
        store: Store,
        options: ImportOptions,
        actions: Sequence[Action],
        report: Callable[[ImportOutcome], None],
    ) -> None:
        self._store, self._options, self._actions, self._report = store, options, actions, report
        self.total = 0
        """The sessions that the export has announced so far."""
        self._finishing: set[asyncio.Task[None]] = set()

    async def run(self, texts: AsyncIterator[bytes]) -> None:
        """Raises for a file that is not whole, once all of its whole sessions are stored."""
        await self._store.loader.read_install()
        lines = _Lines(texts)
        try:
            await self._read_export(lines)
            while await lines.peek() is not None:  # Several exports may have been joined.
                await self._read_export(lines)
        finally:
            await self._wait_for_finishing(0)

    async def _read_export(self, lines: _Lines) -> None:
        if not isinstance(start := await lines.peek(), exports.Start):
            raise lines.fault(_NOT_AN_EXPORT) if start else RelayError("bad_request", "the file is empty")
        if start.version != exports.VERSION:
            raise lines.fault(
                f"the export has version {start.version}, and this release reads {exports.VERSION}"
            )
        await lines.take()
        self.total, count = self.total + start.sessions, 0
        while not isinstance(line := await lines.peek(), exports.End):
            if line is None or isinstance(line, exports.Start):
                raise lines.fault(f"the export is cut short here, after {count} of {start.sessions} sessions")
            count += 1
            if isinstance(line, exports.SessionStart):
                await lines.take()
                await self._read_session(line, lines)
            else:
                fault = (
                    line if isinstance(line, RelayError) else lines.fault("a session's first line is missing")
                )
                self._report(ImportOutcome("skipped", "", fault.detail))
                await lines.skip_session()
        await lines.take()
        if count != line.sessions:
            raise lines.fault(f"the export had {line.sessions} sessions, and this file has {count}")

    async def _read_session(self, start: exports.SessionStart, lines: _Lines) -> None:
        session = _SessionImport(self._store, start, self._options)
        try:
            is_whole = await session.read(lines)
        except BaseException as error:
            await session.load.aclose()
            if not isinstance(error, RelayError):
                raise
            await self._report_refusal(start, error)
            return await lines.skip_session()
        if not is_whole:
            return await session.load.aclose()
        await self._wait_for_finishing(_FINISHING_AT_ONCE - 1)
        self._finishing.add(asyncio.create_task(self._finish(start, session)))
        return None

    async def _finish(self, start: exports.SessionStart, session: "_SessionImport") -> None:
        try:
            async with contextlib.aclosing(session.load):
                await session.finish(self._actions)
        except RelayError as error:
            await self._report_refusal(start, error)
        else:
            self._report(ImportOutcome("imported", start.session_id, "; ".join(session.remarks)))

    async def _wait_for_finishing(self, most_left: int) -> None:
        failures = []
        while len(self._finishing) > most_left:
            done, self._finishing = await asyncio.wait(self._finishing, return_when="FIRST_COMPLETED")
            failures += [failure for task in done if (failure := task.exception())]
        if failures:
            raise failures[0]

    async def _report_refusal(self, start: exports.SessionStart, error: RelayError) -> None:
        """An outage ends the import. Any other refusal is about this session alone."""
        if is_retryable(error) or error.code == "redis_denied":
            raise error
        detail = error.detail
        if error.code == "exists" and await self._is_present(start):
            return self._report(ImportOutcome("present", start.session_id))
        if error.code == "deleted":
            detail += (
                ", and is still being erased" if self._options.undeletes else ". --undelete imports it again"
            )
        elif error.code == "exists" and detail.endswith("exists"):
            detail += ", and is another session or has less than the export. An import replaces nothing"
        return self._report(ImportOutcome("skipped", start.session_id, detail))

    async def _is_present(self, start: exports.SessionStart) -> bool:
        """Whether the install has this very session, with at least what the export has."""
        try:
            state = await self._store.log.summary(start.session_id)
        except RelayError as error:
            if is_retryable(error):
                raise
            return False
        return state.details.shown_created == epoch_ms(start.created_at) and state.tail >= start.offset


class _SessionImport:
    def __init__(self, store: Store, start: exports.SessionStart, options: ImportOptions) -> None:
        self._store, self._start, self._options = store, start, options
        patience = _FULL_SECONDS if store.loader.has_archive else 0
        self.load = store.loader.open(start.session_id, undeletes=options.undeletes, full_seconds=patience)
        self.remarks: list[str] = []
        self._fields: dict[str, object] = {}
        self._feedback: list[feedback.Feedback] = []
        self._offset = self._turn = 0
        self._prompt_id = ""

    async def read(self, lines: _Lines) -> bool:
        """Read up to the session's last line. Returns False for one that was deleted during its export."""
        first = lines.taken
        try:
            self._fields = _fields_of(self._start)
        except RelayError as error:
            raise lines.fault(error.detail) from None
        while await lines.is_in_session():
            match line := await lines.take():
                case exports.LogEntry():
                    await self._add_entry(line, lines)
                case exports.Gap():
                    await self._add_gap(line, lines)
                case exports.File():
                    await self._add_file(line, lines)
                case exports.TurnFeedback():
                    self._add_feedback(line, lines)
                case exports.Damage():
                    self.remarks.append(f"when it was exported, {line.detail}")
                case exports.SessionEnd():
                    if line.lines != (found := lines.taken - first - 1):
                        raise lines.fault(f"the session had {line.lines} lines, and this file has {found}")
                    return not line.deleted
                case _:
                    raise lines.fault("this part belongs to no file")
        raise lines.fault("the session's last line is missing")

    async def finish(self, actions: Sequence[Action]) -> None:
        if self._turn > 0:
            await self.load.add(self._offset + 1, -self._turn, cancelled_ending(self._turn, self._prompt_id))
            self.remarks.append("its last turn was still open, and is now cancelled")
        if self._start.forks and self._start.forks[-1].turn > abs(self._turn):
            raise RelayError("bad_request", '"forks" has a turn that the session lacks')
        await self.load.finish(self._fields | feedback.as_fields(self._feedback), actions)

    async def _add_entry(self, line: exports.LogEntry, lines: _Lines) -> None:
        if line.offset <= self._offset or abs(line.turn) > line.offset:
            raise lines.fault("an entry's offset must be past the one before it, and not before its turn's")
        mark, data = line.mark.encode(), bytes(line.frame)
        if mark in (turns.HOLE, turns.INVALID):
            data = (jsontext.string(data) or "").replace("\n", " ").encode()
        try:
            frame = marked_as(mark, data, frames.NO_LIMITS)
        except RelayError as error:
            raise lines.fault(error.detail) from None
        self._offset, self._turn = line.offset, line.turn
        self._prompt_id = frame.key if line.turn == line.offset and mark == turns.PROMPT else self._prompt_id
        self._prompt_id = self._prompt_id if line.turn > 0 else ""
        if mark == turns.PROMPT and frame.note and frame.note.title:
            self._fields.setdefault("title_turn", line.turn)
        await self.load.add(line.offset, line.turn, frame)

    async def _add_gap(self, line: exports.Gap, lines: _Lines) -> None:
        """Redis's log can only lack its start. A later gap becomes a hole, which readers get as a gap too."""
        if line.through <= self._offset:
            raise lines.fault("a gap must end past the offset before it")
        if self.load.has_entries:
            await self.load.add(line.through, self._turn, MarkedFrame(b"", turns.HOLE))
        else:
            self.load.start_after(line.through)
        self._offset = line.through

    async def _add_file(self, file: exports.File, lines: _Lines) -> None:
        async def parts() -> AsyncGenerator[bytes]:
            size = 0
            while isinstance(part := await lines.peek(), exports.FilePart | RelayError):
                await lines.take()
                if isinstance(part, RelayError) or zlib.crc32(part.data) != part.crc32:
                    raise lines.fault("this part of a file does not match its checksum")
                size += len(part.data)
                yield part.data
            if size != file.size and (isinstance(part, exports.Damage) or getattr(part, "deleted", False)):
                raise RelayError("archive_damaged", "the export has only the file's start")
            if size != file.size:
                raise lines.fault(f"the file had {file.size} bytes, and its parts have {size}")

        if not (self._options.without_files or self._store.archive.url):
            detail = "it has files, which need an archive. Give the relay one, or use --without-files"
            raise RelayError("no_archive", detail)
        try:
            if self._options.without_files:
                async for _ in parts():
                    pass
            else:
                name, media_type = files.clean_name(file.name), files.parse_media_type(file.media_type)
                await self.load.add_file(file.id, name, media_type, file.size, parts())
        except RelayError as error:
            if error.code != "archive_damaged":
                raise

    def _add_feedback(self, line: exports.TurnFeedback, lines: _Lines) -> None:
        if len(self._feedback) == feedback.MAX_RATINGS:
            raise lines.fault(f"a session may have {feedback.MAX_RATINGS} ratings")
        self._feedback.append(feedback.Feedback(*msgspec.structs.astuple(line)))


def _fields_of(start: exports.SessionStart) -> dict[str, object]:
    check_name(start.session_id)
    forks = start.forks
    if any(not 0 <= fork.parent < fork.previous < fork.turn for fork in forks) or any(
        later.previous < earlier.turn for earlier, later in pairwise(forks)
    ):
        raise RelayError(
            "bad_request", '"forks" must be in order, each as a turn, its parent and the turn before'
        )
    if min(epoch_ms(start.created_at), epoch_ms(start.updated_at)) < 0:
        raise RelayError("bad_request", "a time must be after 1970")
    document = {"metadata": jsontext.raw(start.metadata), "config": jsontext.raw(start.config)}
    return {
        **patches.patched(Details(), document),
        "agent": start.agent and check_name(start.agent, "an agent's name"),
        "closed": int(start.closed),
        "origin": epoch_ms(start.created_at),
        "updated": epoch_ms(start.updated_at),
        "title": start.title,
        "agent_title": start.agent_title,
        "prompt_title": start.prompt_title,
        "usage": encode_usage(start.usage),
        "forks": encode_forks(forks),
    }
