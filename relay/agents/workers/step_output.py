"""Which step a function's output belongs to, and which of it the turn has already.

A function that resumes runs again from its top. What it says on the way to a finished step is in the log, and
must not be said twice. But a deploy may have removed that step. So such output is held, and dropped only when
the function reaches the step.
"""

import asyncio
import contextlib
import inspect
import secrets
import zlib
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field

from relay.agents.publishing.turn_writer import TurnWriter
from relay.protocol import frames
from relay.protocol.conversation.unfinished import SEGMENT_METHOD
from relay.protocol.work import Reached, StepRecord

Write = Callable[[], Awaitable[None]]
Path = tuple[str, ...]

_MOST_CHECKSUMS = 10_000
_IS_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(eq=False)
class Scope:
    """A step that is running, or the function outside all steps."""

    path: Path
    parent: "Scope | None"
    ahead: set[str]
    """The names of the steps in it that an earlier run has reached, and this run has not."""
    said_before: deque[int]
    """The checksums of what an earlier run said here after its last step, before it suspended the turn."""
    ids_before: deque[str | None]
    """What an earlier run was told here each time it asked for its message's id."""
    unrecorded: Reached = field(default_factory=Reached)
    """How far it has come since the last record."""
    said: list[int] = field(default_factory=list)
    """The checksums of what this run has said here since its last step."""
    held: list[Write] = field(default_factory=list)
    segment: str | None = None
    """The segment of the log that it now writes."""
    segments: list[str] = field(default_factory=list)
    """Its segments that no record names yet."""
    message: tuple[str, str] | None = None
    asked: Counter[bytes] = field(default_factory=Counter)

    def reach(self, name: str) -> bool:
        """The function has come to a step. Returns whether an earlier run has come there too."""
        is_known = name in self.ahead
        if is_known:
            self.ahead.remove(name)
            self.held.clear()
        else:
            self.said_before.clear()
            self.unrecorded.steps.append(name)
        self.message, self.said = None, []
        return is_known

    def message_id(self) -> str | None:
        """Output that is not said again has the id that it got the first time."""
        if self.ids_before:
            return self.ids_before.popleft()
        message_id = self.message[1] if self.message else None
        if len(self.unrecorded.message_ids) < _MOST_CHECKSUMS:
            self.unrecorded.message_ids.append(message_id)
        return message_id

    @contextlib.contextmanager
    def recording(self, record: StepRecord) -> Iterator[None]:
        """Add how far this has come to a record that the block stores. If that fails, the next gets it."""
        segments, reached = self.segments, self.unrecorded
        self.segments, self.unrecorded, self.segment = [], Reached(), None
        if record.result is not None:  # What follows a finished step is another message.
            self.message, self.said = None, []
        record.segments += segments
        if record.result is None or record.path != list(self.path):
            record.reached.append(Reached(list(self.path), reached.steps, reached.message_ids, self.said))
        try:
            yield
        except BaseException:
            self.segments[:0], self.unrecorded.steps[:0] = segments, reached.steps
            self.unrecorded.message_ids[:0] = reached.message_ids
            raise


class StepOutput:
    def __init__(self, turn: TurnWriter, *, marks_segments: bool) -> None:
        """Segments are marked only if the turn can be retried, since only a retry withdraws anything."""
        self.has_steps = False
        self._turn, self._marks_segments = turn, marks_segments
        self._segment: str | None = None
        self._writing = asyncio.Lock()

    @property
    def is_tracked(self) -> bool:
        """Whether it matters which step says what. If not, output is only passed on."""
        return self.has_steps or self._marks_segments

    async def write(self, scope: Scope, write: Write, content: object) -> None:
        if scope.ahead:
            return scope.held.append(write)
        if self.has_steps and len(scope.said) < _MOST_CHECKSUMS:
            scope.said.append(checksum := _checksum(content))
            if scope.said_before and scope.said_before.popleft() == checksum:
                return None
            scope.said_before.clear()
        return await self._write(scope, [write])

    async def release(self, scope: Scope) -> None:
        """Write what is held. The function has gone on without reaching the steps that it was held for."""
        held, scope.held = scope.held, []
        await self._write(scope, held)

    async def _write(self, scope: Scope, writes: Sequence[Write]) -> None:
        turn = self._turn
        for write in writes:
            if not self.is_tracked:
                await write()
                scope.message = turn.v2_fields.message
                continue
            async with self._writing:  # Steps that run side by side take turns, each with its own message.
                if self._marks_segments and (scope.segment is None or scope.segment != self._segment):
                    await self._mark(scope)
                turn.v2_fields.message = scope.message
                await write()
                scope.message = turn.v2_fields.message

    async def _mark(self, scope: Scope) -> None:
        if scope.segment is None:
            scope.segment = secrets.token_urlsafe(6)
            scope.segments.append(scope.segment)
        self._segment = scope.segment
        params = {"sessionId": self._turn.session, "id": scope.segment}
        await self._turn.send_unfiltered(frames.notification(SEGMENT_METHOD, params))


def _checksum(content: object) -> int:
    """It also covers the lines of code that wrote this, since two answers may begin with one token."""
    lines = []
    frame = (own := inspect.currentframe()) and own.f_back
    while frame and frame.f_code.co_flags & _IS_ASYNC:
        if not frame.f_globals.get("__name__", "").startswith("relay."):
            lines.append((frame.f_code.co_name, frame.f_lineno - frame.f_code.co_firstlineno))
        frame = frame.f_back
    return zlib.crc32(ascii((content, lines)).encode())
