"""A client's connection under `relay serve`: limits on its headers, and a direct way to its socket."""

import asyncio
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from relay.protocol.errors import RelayError, status
from relay.server.metrics import Metrics
from relay.server.problems import problem_body
from relay.settings import Settings

EXTENSION = "relay.connection"


class Connection(HttpToolsProtocol):
    """uvicorn has no limit on the size of headers or on the time to send them."""

    settings: Settings
    metrics: Metrics

    on_lost: Callable[[], None] | None = None
    _unparsed = 0
    _head_timer: asyncio.TimerHandle | None = None

    def try_write(self, data: bytes) -> bool:
        """Add to the running response without waking its task, if the socket's buffer is low.

        This passes by all middleware, so it adds the chunked framing itself.
        """
        transport = self.transport
        if self.flow.write_paused or transport.is_closing():
            return False
        transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_timer()
        if self.on_lost:
            self.on_lost()

    def data_received(self, data: bytes) -> None:
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > self.settings.max_header_bytes:
            self._refuse_large_head()
        elif self.cycle is None or self.cycle.response_complete:
            self._expect_head()

    def on_headers_complete(self) -> None:
        limit = self.settings.max_header_bytes
        if (
            self._unparsed > limit
            and len(self.url) + sum(len(n) + len(v) + 4 for n, v in self.headers) > limit
        ):
            self._refuse_large_head()
        self._unparsed = 0
        if self.transport.is_closing():
            raise ConnectionAbortedError  # stops the parser
        self._stop_timer()
        self.scope["extensions"] = {EXTENSION: self}  # type: ignore[dict-item]
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        self._refuse(RelayError("bad_request", "the request is not valid HTTP"))

    def _expect_head(self) -> None:
        """Also bounds how long the rest of a body that was refused may take."""
        if self._head_timer is None and not self.transport.is_closing():
            self._head_timer = self.loop.call_later(self.settings.header_timeout, self._too_slow)

    def _stop_timer(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None

    def _too_slow(self) -> None:
        if not self._unparsed:
            return self.transport.close()  # idle: an answer could be taken for that of the next request
        seconds = self.settings.header_timeout
        self._refuse(RelayError("too_slow", f"the headers took over {seconds:g} s (--header-timeout)"))

    def _refuse_large_head(self) -> None:
        limit = self.settings.max_header_bytes
        self._refuse(
            RelayError("headers_too_large", f"the headers are over {limit} bytes (--max-header-bytes)")
        )

    def _refuse(self, error: RelayError) -> None:
        if self.transport.is_closing():
            return
        self.metrics.refusals.labels(error.code).inc()
        if self.cycle is None or self.cycle.response_complete or not self.cycle.response_started:
            body = problem_body(error)
            head = (
                b"content-type: application/problem+json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
            )
            self.transport.write(STATUS_LINE[status(error)] + head % len(body) + body)
        self.transport.close()
