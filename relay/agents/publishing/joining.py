"""Joins the chunks of a message while a writer is busy, since an append costs far more than its text.

A busy writer holds each session's further chunks until its next tick, and then adds them as one frame. All
sessions share the tick, so their frames reach Redis in one write and the replicas in one read. Any other
frame of a session first releases its held text, so the order never changes.
"""

import asyncio
from collections.abc import Callable

from relay.protocol import frames
from relay.protocol.turns import MarkedFrame

TICK_SECONDS = 0.05
# A writer is busy after a tick with this many chunks from this many sessions. That is 300 chunks a second.
# One fast session is never enough, because its frames share appends without being joined.
BUSY_CHUNKS, BUSY_SESSIONS = 15, 4
MOST_CHARS = 1000
MOST_FRAME_BYTES = 16 * 1024
"""No joined frame is larger, even if each of its characters needs an escape."""

Message = tuple[str, str]
"""The kind of a message's chunks, and its id."""


def chunk_of(session: str, message: Message, text: str) -> dict[str, object]:
    content = {"type": "text", "text": text}
    return frames.update(session, {"sessionUpdate": message[0], "content": content, "messageId": message[1]})


class HeldText:
    """Chunks of one message that wait for the tick."""

    __slots__ = ("message", "text")

    def __init__(self, message: Message, text: str) -> None:
        self.message, self.text = message, text

    def as_frame(self, session: str) -> MarkedFrame:
        return frames.from_dict(chunk_of(session, self.message, self.text))


class Ticker:
    """Measures a writer's load, and calls its sessions back at the end of each tick."""

    def __init__(self) -> None:
        self.is_busy = False
        self._chunks, self._sessions = 0, set[str]()
        self._callbacks: list[Callable[[], None]] = []
        self._timer: asyncio.TimerHandle | None = None

    def count_chunk(self, session: str) -> None:
        self._chunks += 1
        self._sessions.add(session)
        if self._timer is None:
            self._start_tick()

    def call_at_tick(self, callback: Callable[[], None]) -> None:
        """Only after `count_chunk`, which makes sure that a tick is running."""
        self._callbacks.append(callback)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _start_tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(TICK_SECONDS, self._end_tick)

    def _end_tick(self) -> None:
        self.is_busy = self._chunks >= BUSY_CHUNKS and len(self._sessions) >= BUSY_SESSIONS
        callbacks, self._callbacks, self._timer = self._callbacks, [], None
        self._chunks, self._sessions = 0, set()
        if self.is_busy:
            self._start_tick()
        for callback in callbacks:
            callback()
