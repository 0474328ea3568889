"""Metrics of turns, counted from the lifecycle stream.

A writer may be any program, which no Prometheus scrapes. So every replica counts the turns of all writers.
"""

from collections.abc import Iterable
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram

from relay.protocol.frames import OUTCOMES
from relay.store.events import Change, FirstContent, FramesStored, RetryCause, TurnEnded, TurnRetried

_TOKEN_KINDS = ("total", "input", "output", "thought", "cached_read", "cached_write")
"""In the order of `notes.TOKENS`."""
_NO_POOL, _OTHER_POOLS = "", "*"


class TurnMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"relay_{name}", about, labels, registry=registry)

        def histogram(name: str, about: str, *buckets: float) -> Histogram:
            return Histogram(
                f"relay_pool_{name}_seconds", about, ["agent"], buckets=buckets, registry=registry
            )

        self._all_turns = counter(
            "turns", "Turns that ended, whoever wrote them. Every replica counts them all.", "reason"
        )
        self._turns = counter("pool_turns", "Turns that ended.", "agent", "outcome")
        self._tokens = counter("pool_tokens", "Model tokens of those.", "agent", "kind")
        self._retries = counter("pool_retries", "Turns that went on to another worker.", "agent", "cause")
        self._frames = counter("pool_frames", "Frames stored, by any writer.", "agent")
        self._first_token = histogram(
            "first_token",
            "From a turn's start to the agent's first content, without waits for a person.",
            *(0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300),
        )
        self._duration = histogram(
            "turn",
            "From a turn's start to its ending.",
            1,
            2.5,
            5,
            10,
            30,
            60,
            120,
            300,
            600,
            1800,
            3600,
            7200,
        )
        self._person_wait = histogram(
            "person_wait",
            "How long a turn that asked has waited for people.",
            *(1, 5, 15, 30, 60, 300, 900, 1800, 3600, 21600, 86400),
        )
        self._pools: set[str] = set()
        for outcome in OUTCOMES:  # A series that starts at 0 shows its first increase.
            self._all_turns.labels(_reason(outcome))
        self.set_pools(())

    def set_pools(self, served: Iterable[str]) -> None:
        """Only these pools have series of their own, since any client can make up a pool's name."""
        pools = {*served, _NO_POOL, _OTHER_POOLS}
        for pool in pools ^ self._pools:
            for metric, labels in self._series_of(pool):
                (metric.labels if pool in pools else metric.remove)(*labels)
        self._pools = pools

    def count(self, change: Change) -> None:
        pool = change.pool if change.pool in self._pools else _OTHER_POOLS
        for event in change.events:
            match event:
                case FramesStored():
                    self._frames.labels(pool).inc(event.count)
                case FirstContent():
                    self._first_token.labels(pool).observe(event.after_us / 1e6)
                case TurnRetried():
                    self._retries.labels(pool, event.cause).inc()
                case TurnEnded():
                    self._count_turn(pool, event)

    def _count_turn(self, pool: str, event: TurnEnded) -> None:
        self._all_turns.labels(_reason(event.outcome)).inc()
        self._turns.labels(pool, event.outcome).inc()
        self._duration.labels(pool).observe(event.duration_us / 1e6)
        if event.person_wait_us >= 1000:
            self._person_wait.labels(pool).observe(event.person_wait_us / 1e6)
        for kind, tokens in zip(_TOKEN_KINDS, event.usage, strict=False):
            self._tokens.labels(pool, kind).inc(tokens)

    def _series_of(self, pool: str) -> list[tuple[Counter | Histogram, tuple[str, ...]]]:
        plain: list[Counter | Histogram] = [
            self._frames,
            self._first_token,
            self._duration,
            self._person_wait,
        ]
        return [
            *((metric, (pool,)) for metric in plain),
            *((self._turns, (pool, outcome)) for outcome in OUTCOMES),
            *((self._retries, (pool, cause)) for cause in get_args(RetryCause)),
            *((self._tokens, (pool, kind)) for kind in _TOKEN_KINDS),
        ]


def _reason(outcome: str) -> str:
    """`relay_turns_total` has one reason for a crash and for an error that the agent has reported."""
    return "error" if outcome == "agent_error" else outcome
