"""What a worker tells Prometheus and a liveness probe."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import prometheus_client as prometheus

from relay.settings import Settings

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class WorkerMetrics:
    def __init__(self, agent: str, max_turns: int) -> None:
        self._agent = agent
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        self.running = self.gauge("running_turns", "Turns that this worker is running.")
        self.gauge("max_turns", "Turns that it may run at once.").set(max_turns)
        self.draining = self.gauge("draining", "1 once it has been told to stop.")
        self.redis_up = self.gauge("redis_up", "1 if its last look at the queue worked.")
        self.waited = prometheus.Histogram(
            "relay_worker_prompt_wait_seconds",
            "How long the prompts that it took had waited.",
            ["agent"],
            buckets=_SECONDS,
            registry=self._registry,
        ).labels(agent)

    def gauge(self, name: str, about: str) -> prometheus.Gauge:
        gauge = prometheus.Gauge(f"relay_worker_{name}", about, ["agent"], registry=self._registry)
        return gauge.labels(self._agent)

    def counter(self, name: str, about: str) -> prometheus.Counter:
        counter = prometheus.Counter(f"relay_worker_{name}", about, ["agent"], registry=self._registry)
        return counter.labels(self._agent)

    @contextlib.asynccontextmanager
    async def served(self, settings: Settings) -> AsyncIterator[None]:
        """In the worker's own event loop and not on a thread, so that a stuck loop fails the probe."""
        if not settings.metrics_port:
            yield
            return
        try:
            server = await asyncio.start_server(self._answer, settings.host, settings.metrics_port)
        except OSError as error:
            raise ValueError(f"--metrics-port {settings.metrics_port}: {error.strerror}") from None
        with contextlib.closing(server):
            yield

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        troubles = (OSError, EOFError, asyncio.LimitOverrunError)
        with contextlib.closing(writer), contextlib.suppress(*troubles):
            async with asyncio.timeout(10):
                method, _, rest = (await reader.readuntil(b"\r\n\r\n")).partition(b" ")
                status, body = self._page(rest.partition(b" ")[0].partition(b"?")[0])
                head = (
                    f"HTTP/1.1 {status}\r\nContent-Type: {prometheus.CONTENT_TYPE_PLAIN_0_0_4}\r\n"
                    f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
                )
                writer.write(head.encode() + (b"" if method == b"HEAD" else body))
                await writer.drain()

    def _page(self, path: bytes) -> tuple[str, bytes]:
        if path == b"/metrics":
            return "200 OK", prometheus.generate_latest(self._registry)
        return (
            ("200 OK", b"ok\n") if path == b"/healthz" else ("404 Not Found", b"see /metrics or /healthz\n")
        )
