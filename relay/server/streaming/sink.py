"""A sink encodes a stream's events in a dialect, and writes them to the client as an SSE response."""

import asyncio
import contextlib
import math
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

from starlette.types import Receive, Scope, Send

from relay.dialects import HEARTBEAT, Dialect
from relay.pacing import Pacer
from relay.protocol.errors import RelayError
from relay.protocol.reads.entries import Batch, Borrowed, Deferred, Encoder, Piece
from relay.protocol.reads.stream_events import Retry
from relay.server.connection import EXTENSION, Connection
from relay.server.responses import wait_for_disconnect
from relay.server.streaming.broadcast import MAX_WRITE_BYTES, WireFormat, Write
from relay.server.streaming.streams import Streams

_HEADERS = (
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
)
_GZIP_HEADERS = ((b"content-encoding", b"gzip"), (b"vary", b"Accept-Encoding"))

_Event = TypeVar("_Event")


class Numbering(Protocol):
    """The fast path of a dialect that numbers its events, and so must hear of each that is sent."""

    def encode_live(self, batch: Batch) -> bytes:
        """If it returns any bytes, the dialect has moved past the batch, and they are written."""

    def group_encoder(self) -> Encoder | None:
        """Encodes the next batches for a broadcast group. Readers at the same event get equal ones."""

    def take_over(self, group_encoder: Encoder) -> None:
        """Move past all that the group's encoder has been given."""


@dataclass(frozen=True, slots=True)
class StreamOptions:
    """What a route may choose about the HTTP side of its stream."""

    headers: Sequence[tuple[bytes, bytes]] = ()
    media_type: bytes = b"text/event-stream; charset=utf-8"
    heartbeat: bytes = HEARTBEAT
    numbering: Numbering | None = None
    """Stands in for the dialect's `shared_encoder`."""
    max_silence: float = math.inf
    """The most seconds that the client can wait for a heartbeat."""
    gzip: bool = False
    rewrite: Callable[[bytes], bytes] | None = None
    """Fills this reader's own values into bytes that readers share. It is given slices that end anywhere."""
    no_content_if_over: bool = False
    """Whether to answer 204 if the stream is over and has nothing to send. That stops an EventSource."""


class Sink(Generic[_Event]):
    """Use it with `async with`. If the client leaves or `abort` is called, the block ends with no error."""

    __slots__ = ("_connection", "_cutoff", "_dialect", "_gzip", "_is_head", "_listener", "_options",
                 "_receive", "_request_id", "_send", "_streams", "abort_reason", "has_started", "is_writing",
                 "progress_at")  # fmt: skip

    def __init__(
        self,
        streams: Streams,
        dialect: Dialect[_Event],
        options: StreamOptions,
        request_id: str,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        self.has_started = self.is_writing = False
        self.progress_at = math.inf
        """Since when a write waits for the client. A wait for the log or for memory is no stall of theirs."""
        self.abort_reason = ""
        self._connection: Connection | None = scope.get("extensions", {}).get(EXTENSION)
        """The way to the socket under `relay serve`. Under another ASGI server, every write needs `send`."""
        self._streams, self._dialect, self._options, self._request_id = streams, dialect, options, request_id
        self._receive, self._send, self._is_head = receive, send, scope["method"] == "HEAD"
        # Frames repeat their neighbours, so a window of 8 KiB is enough. It saves four fifths of the memory.
        self._gzip = zlib.compressobj(1, wbits=16 + 13, memLevel=5) if options.gzip else None
        self._cutoff: asyncio.Timeout | None = None
        self._listener: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        self._cutoff = await asyncio.timeout(None).__aenter__()
        if self._connection is None:
            self._listener = asyncio.create_task(self._abort_on_disconnect())
        else:  # The connection reports its own loss, which saves a task for each reader.
            self._connection.on_lost = self.abort
            if self._connection.transport.is_closing():
                self.abort()
        return self

    async def __aexit__(self, *error: object) -> bool:
        cutoff, self._cutoff = self._cutoff, None
        if self._listener:
            self._listener.cancel()
        if self._connection:
            self._connection.on_lost = self._connection.on_full = None
        self._streams.mark_unblocked(self)
        try:
            await cutoff.__aexit__(*error)  # type: ignore[union-attr, arg-type]
        except TimeoutError:
            return True
        return False

    # The stream's task calls these methods, which may wait for the client.

    async def send(self, events: list[_Event]) -> None:
        """Encode and write the events, after the headers if these are the first.

        This empties the list, so that a slow client does not keep a page of entries in memory.
        """
        pieces, pacer = list[Piece](), Pacer()
        for piece in self._dialect.encode(events):
            if piece:
                pieces.append(piece)
            if pacer.is_due:
                await pacer.pause()
        is_refused = any(isinstance(event, Retry) and event.reason == "stream_limit" for event in events)
        events.clear()
        if not self.has_started:
            # A refused reader's connection must not sit idle in the place of one that could be served.
            await self._start(close_connection=is_refused)
            pieces.insert(0, self._dialect.opening())
        if pieces:
            await self._write(pieces)

    async def send_heartbeat(self) -> None:
        await self._write([self._options.heartbeat])

    async def finish(self) -> None:
        """End the response. One that has not started becomes a 204."""
        self.is_writing = True
        if self._listener:  # A server may report a finished response as a disconnect.
            self._listener.cancel()
        if not self.has_started:
            await self._send({"type": "http.response.start", "status": 204})
        body = self._gzip.flush() if self._gzip and self.has_started else b""
        if self._connection:
            self._connection.set_remaining_bytes(len(body))
        await self._send({"type": "http.response.body", "body": body})

    # Feeds and timers call these methods, which never wait. Only `abort` may interrupt a write.

    def try_send(self, batch: Batch) -> int:
        if numbering := self._options.numbering:
            is_writable = self._connection is not None and not self._is_head and self._connection.can_write
            data = numbering.encode_live(batch) if is_writable else b""
            return len(data) if data and self._try_write(data) else 0
        if self._gzip or not (encode := self._dialect.shared_encoder()):
            return 0
        data = batch.encoded(encode)
        if self._options.rewrite:
            data = self._options.rewrite(data)
        return len(data) if data and self._try_write(data) else 0

    def try_send_heartbeat(self) -> bool:
        return not self._gzip and self._try_write(self._options.heartbeat)

    def broadcast_target(self, on_full: Callable[[], None]) -> tuple[WireFormat, Write] | None:
        connection, numbering = self._connection, self._options.numbering
        encode = numbering.group_encoder() if numbering else self._dialect.shared_encoder()
        if not (connection and encode) or connection.flow.write_paused or self._options.rewrite:
            return None
        connection.on_full = on_full
        return WireFormat(encode, connection.wrap_body, numbering is not None), connection.transport.write

    def leave_broadcast(self, format: WireFormat) -> None:
        if self._options.numbering:
            self._options.numbering.take_over(format.encode)

    def abort(self, reason: str = "disconnected") -> None:
        """Cut the connection. Returning from the handler would leave it open until its buffer was sent."""
        if self._cutoff and not self.abort_reason:
            self.abort_reason = reason
            self._cutoff.reschedule(0)
            if self._connection and not self._connection.transport.is_closing():
                self._connection.transport.abort()

    async def _start(self, *, close_connection: bool) -> None:
        self.has_started = True
        headers = [
            (b"content-type", self._options.media_type),
            *_HEADERS,
            (b"x-request-id", self._request_id.encode()),
        ]
        headers += [*(_GZIP_HEADERS if self._gzip else ()), *self._options.headers]
        start = {"type": "http.response.start", "status": 200, "headers": headers}
        if self._connection is None:
            return await self._send(start)
        if close_connection:
            headers.append((b"connection", b"close"))
        await self._connection.start_stream(self._send, start)

    def _flush_head(self) -> None:
        if self._connection:
            self._connection.flush_head()

    def _try_write(self, data: bytes) -> bool:
        return self._connection is not None and not self._is_head and self._connection.try_write(data)

    async def _write(self, pieces: Sequence[Piece]) -> None:
        """Write in slices, so that a slow client's bytes wait here, where the memory budget counts them."""
        memory = self._streams.count_memory(sum(len(each) for each in pieces if isinstance(each, bytes)))
        self.is_writing, ready = True, list[bytes | Borrowed]()
        for piece in pieces:
            if isinstance(piece, Deferred):
                await self._write_slices(ready)
                await self._write_deferred(piece)
                ready = []
            else:
                ready.append(piece)
        await self._write_slices(ready)
        memory.resize(0)
        self.is_writing = False

    async def _write_slices(self, pieces: Sequence[bytes | Borrowed]) -> None:
        streams, rewrite, written = self._streams, self._options.rewrite, 0
        for body in map(rewrite, _slices(pieces)) if rewrite else _slices(pieces):
            written += len(body)
            if self._gzip:
                body = self._gzip.compress(body) + self._gzip.flush(zlib.Z_SYNC_FLUSH)
            if not self._try_write(body):
                self._flush_head()
                self.progress_at = time.monotonic()
                streams.mark_blocked(self)
                await self._send({"type": "http.response.body", "body": body, "more_body": True})
        self._flush_head()
        self.progress_at = math.inf
        streams.mark_unblocked(self)
        streams.metrics.bytes_out += written

    async def _write_deferred(self, piece: Deferred) -> None:
        """If the log cannot be read, an event is half written. Only a cut connection can then say so."""
        try:
            async with contextlib.aclosing(piece.read()) as slices:
                async for data in slices:
                    await self._write_slices([data])
                    await asyncio.sleep(0)
        except RelayError:
            self.abort("error")
            await asyncio.Event().wait()  # The abort cancels this wait.

    async def _abort_on_disconnect(self) -> None:
        await wait_for_disconnect(self._receive)
        self.abort()


def _slices(pieces: Sequence[bytes | Borrowed]) -> Iterator[bytes]:
    """The pieces' bytes, cut and joined into slices of MAX_WRITE_BYTES."""
    gathered, room = list[bytes](), MAX_WRITE_BYTES
    for each in pieces:
        data, start = each.data if isinstance(each, Borrowed) else each, 0
        while len(data) - start >= room:
            yield b"".join([*gathered, data[start : start + room]])
            gathered, start, room = [], start + room, MAX_WRITE_BYTES
        gathered.append(data[start:])
        room -= len(data) - start
    if room < MAX_WRITE_BYTES:
        yield b"".join(gathered)
