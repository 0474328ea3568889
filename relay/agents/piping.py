"""Appends the frames of a file or a pipe as they come. It adds no frame and holds no lease."""

import asyncio
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO

from relay.agents.targets import Target
from relay.protocol import batches
from relay.protocol.appends import Ack
from relay.protocol.errors import RelayError
from relay.protocol.frames import Frame, Limits
from relay.settings import Settings

_BATCH_FRAMES, _BATCH_BYTES = 1000, 1024 * 1024
_FIRST_CONTACT_SECONDS = 2.0


class Pipe:
    def __init__(self, source: BinaryIO, settings: Settings) -> None:
        self.stored = 0
        self.offset = 0
        self.unsure = 0
        """Frames whose append failed in a way that may have stored them."""
        self._source = source
        self._settings = settings
        self._read: queue.SimpleQueue[Frame | Exception | None] = queue.SimpleQueue()
        self._room = threading.Condition()
        self._held = 0

    async def run(self, target: Target, session: str, progress: Callable[[int], None]) -> None:
        """Raises at a bad line, once all before it are stored. `progress` is told the bytes of each batch."""
        threading.Thread(target=self._fill, daemon=True).start()
        try:
            while True:
                batch, end = await asyncio.to_thread(self._take)
                if batch:
                    self.offset = (await self._append(target, session, batch)).offset
                    self.stored += len(batch)
                    progress(sum(len(frame.data) + 1 for frame in batch))
                if isinstance(end, Exception):
                    raise end
                if end:
                    return
        finally:
            self._read.put(None)  # frees a waiting thread

    async def _append(self, target: Target, session: str, batch: list[Frame]) -> Ack:
        # A wrong address should show at once, but an outage half-way is worth waiting out.
        patience = self._settings.publish_timeout if self.stored else _FIRST_CONTACT_SECONDS
        key, deadline = secrets.token_hex(16), time.monotonic() + patience
        while True:
            try:
                return await target.append(session, batch, key=key)
            except RelayError as error:
                if error.code not in ("unavailable", "overloaded"):
                    raise
                if time.monotonic() > deadline:
                    self.unsure = len(batch) if self.stored else 0
                    raise
            await asyncio.sleep(0.25)

    def _fill(self) -> None:
        limits = Limits(self._settings.max_frame_bytes, self._settings.max_depth)
        try:
            for frame in batches.parse_lines(self._lines(), limits):
                with self._room:
                    self._room.wait_for(lambda: self._held < 2 * _BATCH_BYTES)
                    self._held += len(frame.data)
                self._read.put(frame)
        except (RelayError, OSError) as error:
            self._read.put(error)
        self._read.put(None)

    def _lines(self) -> Iterator[bytes]:
        """A line too long for a frame is cut, and so refused, unless it is an array's."""
        limit = self._settings.max_frame_bytes + 1024
        while line := self._source.readline(limit):
            yield line + self._source.read() if line.lstrip(b"\xef\xbb\xbf \t").startswith(b"[") else line

    def _take(self) -> tuple[list[Frame], Exception | bool]:
        """The frames that are ready, and whether or why the source has ended."""
        batch: list[Frame] = []
        size = 0
        while not batch or (len(batch) < _BATCH_FRAMES and size < _BATCH_BYTES and not self._read.empty()):
            if not isinstance(item := self._read.get(), Frame):
                return batch, item or True
            batch.append(item)
            size += len(item.data)
        with self._room:
            self._held -= size
            self._room.notify()
        return batch, False
