"""Moves files through a replica in bounded memory, however many clients there are and however slow."""

import asyncio
import contextlib
import logging
import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from starlette.types import Receive, Scope, Send

from relay.protocol.errors import RelayError
from relay.server.connection import EXTENSION
from relay.server.responses import encode_headers, wait_for_disconnect
from relay.settings import KIB, Settings
from relay.store import PART_BYTES, FileStore, StoredFile

logger = logging.getLogger("relay.request")

_SOCKET_BYTES = 512 * KIB  # A body waits in pieces of up to half this, in the server and in the handler.
_REQUEST_BYTES = 32 * KIB
_SLICE_BYTES = 32 * KIB
_PATIENCE_SECONDS = 0.1
_RANGE = re.compile(rb"bytes=([0-9]{0,18})-([0-9]{0,18})")


class _Room:
    """Memory for one kind of transfer. One holder may have half of it, and so cannot keep the others out."""

    def __init__(self, what: str, limit: int) -> None:
        self._what, self._limit, self._used, self._held = what, limit, 0, Counter[str | None]()

    @contextlib.contextmanager
    def take(self, holder: str | None, size: int) -> Iterator[None]:
        held = 0 if holder is None else self._held[holder]
        if (self._used and self._used + size > self._limit) or (held and held + size > self._limit // 2):
            raise RelayError("overloaded", f"too many {self._what} are on their way (--max-buffered-bytes)")
        self._used += size
        self._held[holder] += size
        try:
            yield
        finally:
            self._used -= size
            self._held[holder] -= size
            if not self._held[holder]:
                del self._held[holder]


class Transfers:
    """Uploads may take half of --max-buffered-bytes, and downloads as much."""

    def __init__(self, files: FileStore, settings: Settings) -> None:
        self.files, self.stall_timeout = files, settings.stall_timeout
        quarter = settings.max_buffered_bytes // 4
        self._uploads, self._downloads = _Room("uploads", 2 * quarter), _Room("downloads", quarter)
        self.parts = asyncio.Semaphore(max(1, quarter // (2 * PART_BYTES)))
        """A download has one of these while it holds a part, which is copied once as it is fetched."""

    def upload(self, subject: str | None, size: int | None) -> contextlib.AbstractContextManager[None]:
        """Raises `overloaded` if there is no room. A waiting upload would hold the start of its body."""
        size = PART_BYTES if size is None else size
        return self._uploads.take(subject, _REQUEST_BYTES + min(size, PART_BYTES) + min(size, _SOCKET_BYTES))

    def download(self, holder: str | None) -> contextlib.AbstractContextManager[None]:
        return self._downloads.take(holder, 2 * _SLICE_BYTES)


class FileResponse:
    """A file, or the range of it that the request asks for. It raises RelayError only before it has begun.

    A client that is slow to read gives its part up when other downloads wait, and has it fetched again.
    """

    def __init__(
        self, transfers: Transfers, file: StoredFile, headers: Mapping[str, str], holder: str | None
    ) -> None:
        self._transfers, self._file, self._headers, self._holder = transfers, file, dict(headers), holder
        self._status, self._position, self._end = 200, 0, file.size
        self._has_begun = False
        self._sending: asyncio.Future[None] | None = None
        self._sent_at = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        self._choose_range(dict(scope["headers"]).get(b"range", b""))
        if scope["method"] == "HEAD" or self._position == self._end:
            await self._begin()
            return await send({"type": "http.response.body"})
        with self._transfers.download(self._holder):
            copying, leaving = (
                asyncio.create_task(self._copy()),
                asyncio.create_task(wait_for_disconnect(receive)),
            )
            try:
                await asyncio.wait([copying, leaving], return_when=asyncio.FIRST_COMPLETED)
                if copying.done():
                    copying.result()
            except (RelayError, TimeoutError) as error:
                if not self._has_begun:
                    raise
                facts = {"session": self._file.session_id, "file": self._file.id}
                logger.info("Cut a download: %s", error, extra={"facts": facts})
                # The client sees less than the Content-Length. Any other server closes when this returns.
                if connection := scope.get("extensions", {}).get(EXTENSION):
                    connection.transport.abort()
                    await asyncio.sleep(0)  # uvicorn then knows of it, and logs no error.
            finally:
                tasks: list[asyncio.Future[Any] | None] = [copying, leaving, self._sending]
                for task in filter(None, tasks):
                    task.cancel()

    def _choose_range(self, header: bytes) -> None:
        """A header with several ranges, or with one that the file lacks, is ignored, as HTTP allows."""
        if not (match := _RANGE.fullmatch(header)) or not (match[1] or match[2]):
            return
        size = self._file.size
        start = int(match[1]) if match[1] else max(0, size - int(match[2]))
        end = min(size, int(match[2]) + 1) if match[1] and match[2] else size
        if start < end:
            self._status, self._position, self._end = 206, start, end
            self._headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"

    async def _begin(self) -> None:
        headers = self._headers | {
            "Accept-Ranges": "bytes",
            "Content-Length": str(self._end - self._position),
        }
        self._has_begun = True
        await self._send(
            {"type": "http.response.start", "status": self._status, "headers": encode_headers(headers)}
        )

    async def _copy(self) -> None:
        while self._position < self._end:
            async with self._transfers.parts:
                await self._copy_part()
            await self._wait_for_client(holds_part=False)

    async def _copy_part(self) -> None:
        """Send the part at the position, or as much of it as the client takes while nobody else waits."""
        number, start = divmod(self._position, self._file.part_bytes)
        part = await self._transfers.files.read_part(self._file, number)
        if not self._has_begun:
            await self._begin()
        end = min(len(part), start + self._end - self._position)
        for at in range(start, end, _SLICE_BYTES):
            piece = part[at : min(end, at + _SLICE_BYTES)]
            self._position += len(piece)
            message = {"type": "http.response.body", "body": piece, "more_body": self._position < self._end}
            self._sending, self._sent_at = asyncio.ensure_future(self._send(message)), time.monotonic()
            if not await self._wait_for_client(holds_part=True):
                return

    async def _wait_for_client(self, *, holds_part: bool) -> bool:
        """Wait until the last slice is sent. Returns False if the part is to be given up first."""
        assert self._sending
        seconds = self._transfers.stall_timeout
        while not self._sending.done():
            if (left := self._sent_at + seconds - time.monotonic()) <= 0:
                raise TimeoutError(f"the client took nothing for {seconds:g} s (--stall-timeout)")
            await asyncio.wait([self._sending], timeout=min(left, _PATIENCE_SECONDS) if holds_part else left)
            if holds_part and not self._sending.done() and self._transfers.parts.locked():
                return False
        self._sending.result()
        return True
