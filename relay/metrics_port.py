"""--metrics-port, for a relay and for a worker."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import prometheus_client as prometheus

from relay.settings import Settings


@contextlib.asynccontextmanager
async def serve_metrics(settings: Settings, registry: prometheus.CollectorRegistry) -> AsyncIterator[None]:
    """In the process's own event loop and not on a thread, so that a stuck loop fails /healthz."""

    def page(path: bytes) -> tuple[str, bytes]:
        if path in (b"/metrics", b"/"):
            return "200 OK", prometheus.generate_latest(registry)
        if path == b"/healthz":
            return "200 OK", b"ok\n"
        return "404 Not Found", b"see /metrics or /healthz\n"

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError):
            async with asyncio.timeout(10):
                method, _, rest = (await reader.readuntil(b"\r\n\r\n")).partition(b" ")
                status, body = page(rest.partition(b" ")[0].partition(b"?")[0])
                head = (
                    f"HTTP/1.1 {status}\r\nContent-Type: {prometheus.CONTENT_TYPE_PLAIN_0_0_4}\r\n"
                    f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
                )
                writer.write(head.encode() + (b"" if method == b"HEAD" else body))
                await writer.drain()

    if not settings.metrics_port:
        yield
        return
    try:
        server = await asyncio.start_server(answer, settings.host, settings.metrics_port)
    except OSError as error:
        raise ValueError(f"--metrics-port {settings.metrics_port}: {error.strerror}") from None
    with contextlib.closing(server):
        yield
