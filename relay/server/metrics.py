"""A replica's Prometheus metrics. No label holds a session id or other text from a user."""

from collections.abc import Iterator
from importlib.metadata import version
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Info, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from relay.protocol.errors import STATUS
from relay.server.histogram import LoopHistogram
from relay.server.turn_metrics import TurnMetrics
from relay.store import ArchiveStats, GiveUpCause, InSyncSet, PoolLoad

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_STREAM_ENDS = (
    *(
        "now",
        "idle",
        "turn",
        "closed",
        "deleted",
        "expired",
        "not_found",
        "timeout",
        "token_expired",
        "asked",
    ),
    *("disconnected", "draining", "stalled", "stream_limit", "error"),
)


class _Registry(CollectorRegistry):
    def collect(self) -> Iterator[Metric]:
        """The metrics, without each counter's `_created` twin. The library's own switch is process-wide."""
        for family in super().collect():
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            yield family


class Metrics(Collector):
    def __init__(self) -> None:
        self.registry = _Registry()
        ProcessCollector(registry=self.registry)
        Info("relay_build", "The release that is running.", registry=self.registry).info(
            {"version": version("acp-relay")}
        )
        self.streams = self._gauge("open_streams", "Streams that are open.")
        self.feeds = self._gauge("watched_sessions", "Sessions that have a reader.")
        self.draining = self._gauge("draining", "1 once the replica has been told to stop.")
        self.resumes = self._counter("resumes", "Streams opened with a cursor.")
        self.gaps = self._counter("gaps", "Gaps that readers were told of.")
        self.resets = self._counter("resets", "Resets that readers were told of.")
        self.slow_readers = self._counter("slow_readers", "Times that a live reader fell behind its feed.")
        self.stream_ends = self._counter("stream_ends", "Streams that ended.", reason=_STREAM_ENDS)
        self.refusals = self._counter(
            "refusals", "Requests that were refused.", cause=(*STATUS, "stream_limit")
        )
        self.append_failures = self._counter("append_failures", "HTTP appends that Redis could not store.")
        self.delay = self._histogram("delivery_delay", "From an append, by Redis's clock, to the sockets.")
        self.loop_lag = self._histogram("event_loop_lag", "How late a timer fires.")
        self.redis_latency = self._histogram("redis_call", "Time that a call to Redis takes.")
        self.redis_errors = self._counter("redis_errors", "Calls to Redis that failed.")
        self.redis_up = self._gauge("redis_up", "1 if every Redis primary answers.")
        self.redis_used = self._gauge("redis_memory_used_bytes", "Memory in use on the fullest primary.")
        self.redis_max = self._gauge("redis_memory_max_bytes", "That primary's maxmemory; 0 for none.")
        self.redis_evicts = self._gauge(
            "redis_eviction_enabled", "1 if a primary's policy is not noeviction."
        )
        self.redis_persists = self._gauge(
            "redis_persistence_ok", "0 if a primary's last write to disk failed."
        )
        self.redis_persists.set(1)
        self.restore_needed = self._gauge("restore_needed", "1 while Redis is empty beside an archive.")
        self.task_failures = self._counter("task_failures", "Crashes of a background task.", task=())
        self.webhook_backlog = self._gauge("webhook_backlog", "Webhooks that the receiver has yet to take.")
        self.webhook_backlog_seconds = self._gauge("webhook_backlog_seconds", "The age of the oldest.")
        self.webhook_attempts = self._counter(
            "webhook_attempts", "Requests to the receiver.", outcome=("delivered", "refused", "unavailable")
        )
        self.webhooks_given_up = self._counter(
            "webhooks_given_up", "Webhooks that are tried no more.", cause=get_args(GiveUpCause)
        )
        self.in_sync: dict[str, InSyncSet] = {}
        # Plain numbers, because these move with every frame.
        self.frames_in = self.bytes_in = self.appends = self.frames_out = self.bytes_out = 0
        self.pools: dict[str, PoolLoad] = {}
        self.turns = TurnMetrics(self.registry)
        self.archive: ArchiveStats | None = None
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily("relay_appends", "HTTP appends that were stored.", self.appends)
        yield CounterMetricFamily("relay_frames_in", "Frames appended over HTTP.", self.frames_in)
        yield CounterMetricFamily("relay_in_bytes", "Bytes appended over HTTP.", self.bytes_in)
        yield CounterMetricFamily("relay_frames_out", "Frames sent to readers.", self.frames_out)
        yield CounterMetricFamily("relay_out_bytes", "Bytes of events sent to readers.", self.bytes_out)
        for name, about, field in (
            ("relay_workers", "Workers that take a pool's prompts.", "workers"),
            ("relay_waiting_prompts", "Prompts that no worker has taken yet.", "waiting"),
            ("relay_oldest_prompt_seconds", "How long the oldest waiting prompt has waited.", "oldest"),
        ):
            family = GaugeMetricFamily(name, about, labels=["agent"])
            for agent, pool in self.pools.items():
                family.add_metric([agent], getattr(pool, field))
            yield family
        for name, about, field in (
            ("relay_redis_replicas", "Replicas that a Redis primary has had in the last hour.", "known"),
            ("relay_redis_in_sync_replicas", "Replicas that are in sync, and waited for.", "caught_up"),
        ):
            family = GaugeMetricFamily(name, about, labels=["primary"])
            for number, primary in enumerate(sorted(self.in_sync)):  # An address would be public here.
                family.add_metric([str(number)], getattr(self.in_sync[primary], field))
            yield family
        if self.archive:
            yield from _of_archive(self.archive)

    def _gauge(self, name: str, about: str) -> Gauge:
        return Gauge(f"relay_{name}", about, registry=self.registry)

    def _histogram(self, name: str, about: str) -> LoopHistogram:
        self.registry.register(histogram := LoopHistogram(f"relay_{name}_seconds", about, _SECONDS))
        return histogram

    def _counter(self, name: str, about: str, **labels: tuple[str, ...]) -> Counter:
        counter = Counter(f"relay_{name}", about, list(labels), registry=self.registry)
        for values in labels.values():
            for value in values:
                counter.labels(value)  # A series that starts at 0 shows its first increase.
        return counter


def _of_archive(stats: ArchiveStats) -> Iterator[Metric]:
    for kind, name, about, value in (
        (GaugeMetricFamily, "up", "1 if the bucket works, and is this Redis's.", stats.up),
        (
            GaugeMetricFamily,
            "owner",
            "0 if this Redis is a copy, which only reads the bucket.",
            stats.is_owner,
        ),
        (GaugeMetricFamily, "backlog", "Moves and erasures that are due.", stats.backlog),
        (GaugeMetricFamily, "backlog_seconds", "How long the oldest has been due.", stats.backlog_seconds),
        (CounterMetricFamily, "moved_frames", "Frames moved to the bucket.", stats.moved),
        (CounterMetricFamily, "erased_objects", "Objects erased from the bucket.", stats.erased),
        (CounterMetricFamily, "segment_reads", "Segments asked of the bucket.", stats.reads),
        (CounterMetricFamily, "damaged_segments", "Reads of a missing or damaged segment.", stats.damaged),
    ):
        yield kind(f"relay_archive_{name}", about, value)
    failures = CounterMetricFamily("relay_archive_failures", "Work that failed.", labels=["work"])
    for work, count in stats.failures.items():
        failures.add_metric([work], count)
    yield failures
