"""A client's connection under `relay serve`: limits on its headers, and a direct way to its socket."""

import asyncio
import sys
import time
from collections.abc import Callable
from typing import Any

import httptools
from starlette.types import Message, Send
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from relay.protocol.errors import RelayError, status
from relay.server.metrics import Metrics
from relay.server.responses import problem_body
from relay.settings import Settings

EXTENSION = "relay.connection"
"""The key of a request's `Connection` in the `extensions` of its ASGI scope."""

# A header or a queued request takes far more memory than its bytes, so their numbers are limited too.
_MAX_HEADERS = 200
_MAX_PIPELINED = 32
_WRITE_BUFFER_BYTES = 8 * 1024

UNUSED_EVENT = asyncio.Event()
"""Stands in for a request's own event, which uvicorn sets, where nothing waits for it."""


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


class _HeldHead:
    """Stands in for the transport while uvicorn writes a response's head."""

    data = b""

    def write(self, data: bytes) -> None:
        self.data = data


class _Pipeline(list[Any]):
    """Stands in for uvicorn's deque of pipelined requests, which takes 600 bytes even while it is empty."""

    __slots__ = ()

    def appendleft(self, request: Any) -> None:
        self.insert(0, request)


class Connection(HttpToolsProtocol):
    """Adds the limits that uvicorn lacks: on the size of headers, their time, and pipelined requests."""

    # These are uvicorn's attributes. With ours there are over 30, and without slots Python would then give
    # each connection a dictionary of 1.5 kB.
    __slots__ = ("access_log", "access_logger", "app", "app_state", "asgi_version", "client", "config",
                 "connections", "cycle", "deadline", "flow", "headers", "limit_concurrency", "logger", "loop",
                 "parser", "pipeline", "root_path", "scheme", "scope", "server", "server_state", "tasks",
                 "timeout_keep_alive", "transport", "url", "ws_protocol_class")  # fmt: skip

    settings: Settings
    metrics: Metrics
    max_connections: int
    """The rest of the limit on open files is kept for Redis."""

    on_lost: Callable[[], None] | None = None
    on_full: Callable[[], None] | None = None
    """Called when the socket's write buffer fills up."""
    wrap_body: Callable[[bytes], bytes] = staticmethod(_chunk)
    """Adds the HTTP framing to a part of the running response."""
    _running: RequestResponseCycle | None = None
    _head = b""
    """The head of a stream's response, which waits to share a write with the first events."""
    unparsed_bytes = 0
    _without_upgrade = b""
    _timer: asyncio.TimerHandle | None = None
    idle_until = 0.0
    """While the connection waits for its next request, the time at which it is closed. Otherwise 0."""
    _idle_timer: asyncio.TimerHandle | None = None

    @property
    def can_write(self) -> bool:
        return not (self.flow.write_paused or self.transport.is_closing())

    def try_write(self, data: bytes) -> bool:
        """Add to the running response without waking its task, if the socket's buffer is low.

        This bypasses all middleware, so it adds the chunked framing itself.
        """
        if can_write := self.can_write:
            head, self._head = self._head, b""
            self.transport.write(head + self.wrap_body(data))
        return can_write

    def flush_head(self) -> None:
        head, self._head = self._head, b""
        if head and not self.transport.is_closing():
            self.transport.write(head)

    def set_remaining_bytes(self, size: int) -> None:
        """Set the most that the stream has left to send. This stops uvicorn from chunking for HTTP/1.0."""
        if self._running and self._running.scope["http_version"] == "1.0":
            self.wrap_body, self._running.chunked_encoding = bytes, False
            self._running.expected_content_length = size

    async def start_stream(self, send: Send, start: Message) -> None:
        """Start a stream's response. Its head goes out with the next `try_write` or `flush_head`."""
        cycle, held = self._running, _HeldHead()
        if cycle is None:
            return
        # A stream reads no more of its request, so it can give up its event, which takes 800 bytes.
        cycle.message_event = UNUSED_EVENT
        self.set_remaining_bytes(sys.maxsize)
        cycle.transport = held  # type: ignore[assignment]
        try:
            await send(start)
        finally:
            cycle.transport, self._head = self.transport, held.data

    def pause_writing(self) -> None:
        super().pause_writing()
        if self.on_full:
            self.on_full()

    def connection_made(self, transport: Any) -> None:
        """This stands in for uvicorn's, which keeps a socket object only to ask for its addresses."""
        self.connections.add(self)
        if self.server_state.lame_duck:
            self.deadline = time.monotonic()
        self.transport, self.flow, self.scheme = transport, FlowControl(transport), "http"
        self.pipeline = _Pipeline()  # type: ignore[assignment]
        local, remote = transport.get_extra_info("sockname"), transport.get_extra_info("peername")
        self.server, self.client = local and local[:2], remote and remote[:2]
        transport.set_write_buffer_limits(_WRITE_BUFFER_BYTES)
        if len(self.connections) > self.max_connections:
            most = self.max_connections
            detail = f"this replica has {most} connections, all that its limit on open files allows"
            return self._refuse(RelayError("overloaded", detail))
        self.start_read_timeout()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.stop_timer()
        if self._running:  # Of pipelined requests, uvicorn would mark only the last.
            self._running.disconnected = True
        if self.on_lost:
            self.on_lost()
        # Each request's scope points back here. That cycle would keep it all until a full garbage collection.
        self.scope = self.cycle = self._running = None  # type: ignore[assignment]
        self.pipeline.clear()
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None

    def data_received(self, data: bytes) -> None:
        self.idle_until = 0.0
        self.unparsed_bytes += len(data)
        self._parse(data)
        if self.unparsed_bytes > self.settings.max_header_bytes or len(self.headers or ()) > _MAX_HEADERS:
            self._refuse_large_head()
        elif not self.idle_until and (self.cycle is None or self.cycle.response_complete):
            self.start_read_timeout()

    def _parse(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserError:
                self._refuse(RelayError("bad_request", "the request is not valid HTTP"))
            except httptools.HttpParserUpgrade as upgrade:
                # Java's client and `curl --http2` offer h2c, and the parser would skip their bodies.
                self.parser = httptools.HttpRequestParser(self)
                data = self._without_upgrade + data[upgrade.args[0] :]
                self.unparsed_bytes = len(data)

    def on_message_begin(self) -> None:
        self.idle_until = 0.0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        limit = self.settings.max_header_bytes
        if len(self.headers) > _MAX_HEADERS or (
            self.unparsed_bytes > limit
            and len(self.url) + sum(len(n) + len(v) + 4 for n, v in self.headers) > limit
        ):
            self._refuse_large_head()
        elif len(self.pipeline) >= _MAX_PIPELINED:
            self._refuse(RelayError("overloaded", f"more than {_MAX_PIPELINED} pipelined requests"))
        self.unparsed_bytes = 0
        if self.transport.is_closing() or self.parser.get_method() == b"CONNECT":
            raise ConnectionAbortedError  # This stops the parser.
        if self.parser.should_upgrade():
            line = b"%b %b HTTP/1.1" % (self.parser.get_method(), self.url)
            fields = (b"%b: %b" % field for field in self.headers if field[0] != b"upgrade")
            self._without_upgrade = b"\r\n".join([line, *fields, b"", b""])
            return
        self.stop_timer()
        self.begin_request()
        # Without a new list, trailers, which a proxy does not check, would join the request's headers.
        self.headers = []

    def begin_request(self) -> None:
        self.scope["extensions"] = {EXTENSION: self}  # type: ignore[dict-item]
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self.unparsed_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self.unparsed_bytes = 0
        super().on_message_complete()
        if self.cycle.response_complete:  # The rest of a refused body has come, so the connection is idle.
            self.stop_timer()
            self._begin_idling()

    def on_response_complete(self) -> None:
        # uvicorn would keep the start of a refused body for as long as the connection stays open.
        if self._running and self._running.response_complete:
            self._running.body = bytearray()
        if self.pipeline or self.transport.is_closing():
            return super().on_response_complete()
        self.flow.resume_reading()
        self._begin_idling()

    def _begin_idling(self) -> None:
        """uvicorn would set a timer and cancel it for each request. This one runs on, and then checks."""
        self.idle_until = time.monotonic() + self.timeout_keep_alive
        if self._idle_timer is None:
            self._idle_timer = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def _close_if_idle(self) -> None:
        self._idle_timer = None
        if (seconds := self.idle_until - time.monotonic()) > 0:
            self._idle_timer = self.loop.call_later(seconds, self._close_if_idle)
        elif self.idle_until:
            self.transport.close()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def start_read_timeout(self) -> None:
        """Limit how long the next request's headers may take, or the rest of a body that was refused."""
        self.start_timer(self.settings.header_timeout, self._on_read_timeout)

    def start_timer(self, seconds: float, callback: Callable[[], None]) -> None:
        if self._timer is None and not self.transport.is_closing():
            self._timer = self.loop.call_later(seconds, callback)

    def stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _on_read_timeout(self) -> None:
        if not self.unparsed_bytes:
            # The connection is idle. The client could mistake an error for the answer to its next request.
            return self.transport.close()
        seconds = self.settings.header_timeout
        self._refuse(RelayError("too_slow", f"the headers took over {seconds:g} s (--header-timeout)"))

    def _refuse_large_head(self) -> None:
        detail = f"the headers are over {self.settings.max_header_bytes} bytes (--max-header-bytes)"
        if len(self.headers) > _MAX_HEADERS:
            detail = f"there are over {_MAX_HEADERS} headers"
        self._refuse(RelayError("headers_too_large", detail))

    def _refuse(self, error: RelayError) -> None:
        if self.transport.is_closing():
            return
        self.metrics.refusals.labels(error.code).inc()
        cycle = self.cycle
        # Send the error only if the client cannot mistake it for the answer to an earlier request.
        if (
            cycle is None
            or cycle.response_complete
            or (cycle.more_body and not (cycle.response_started or self.pipeline))
        ):
            body = problem_body(error)
            head = (
                b"content-type: application/problem+json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
            )
            self.transport.write(STATUS_LINE[status(error)] + head % len(body) + body)
        self.transport.close()
