"""A response of any size, which is read from the log only as fast as its client takes it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from relay.protocol.errors import RelayError
from relay.server.connection import EXTENSION, Connection
from relay.server.responses import PRIVATE_HEADERS, encode_headers, wait_for_disconnect
from relay.server.streaming.streams import Streams

_AT_ONCE_BYTES = 64 * 1024
"""A stalled reader holds about three times this, outside any budget."""


class LongResponse:
    """A short body is an ordinary response. If a long one fails midway, its connection is cut."""

    def __init__(
        self, streams: Streams, slices: AsyncGenerator[bytes], media_type: str = "application/json"
    ) -> None:
        self.progress_at = time.monotonic()
        self._streams, self._slices, self._media_type = streams, slices, media_type
        self._connection: Connection | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._connection = scope.get("extensions", {}).get(EXTENSION)
        async with contextlib.aclosing(self._slices):
            body = await self._next_body()
            if len(body) < _AT_ONCE_BYTES:
                return await Response(body, 200, PRIVATE_HEADERS, self._media_type)(scope, receive, send)
            leaving = asyncio.create_task(wait_for_disconnect(receive))
            try:
                await self._send_all(body, send, leaving)
            except (RelayError, TimeoutError):
                self.abort("error")
            finally:
                leaving.cancel()
                self._streams.mark_unblocked(self)

    def abort(self, reason: str) -> None:
        if self._connection:
            self._connection.transport.abort()

    async def _send_all(self, body: bytes, send: Send, leaving: asyncio.Task[None]) -> None:
        headers = {"Content-Type": self._media_type, **PRIVATE_HEADERS}
        await send({"type": "http.response.start", "status": 200, "headers": encode_headers(headers)})
        while body:
            self.progress_at = time.monotonic()
            self._streams.mark_blocked(self)
            async with asyncio.timeout(self._streams.settings.stall_timeout):
                await send({"type": "http.response.body", "body": body, "more_body": True})
            self._streams.mark_unblocked(self)
            await asyncio.sleep(0)  # A client that keeps up never makes `send` wait.
            if leaving.done():
                return
            body = await self._next_body()
        await send({"type": "http.response.body"})

    async def _next_body(self) -> bytes:
        """It is shorter than `_AT_ONCE_BYTES` only at the end."""
        parts, size = [], 0
        while size < _AT_ONCE_BYTES and (part := await anext(self._slices, None)) is not None:
            parts.append(part)
            size += len(part)
        return b"".join(parts)
