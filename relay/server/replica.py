"""What one running relay holds: its store, its streams, and its background tasks."""

import asyncio
import contextlib
import math
import time

from relay import tracing
from relay.protocol.errors import RelayError
from relay.protocol.frames import Limits
from relay.server.access.check import Access, Authorize
from relay.server.health import HealthCheck
from relay.server.metrics import Metrics
from relay.server.streaming.list_feed import ListFeed
from relay.server.streaming.streams import Streams
from relay.server.transfers import Transfers
from relay.server.webhooks.tasks import Webhooks
from relay.services.audit import AuditRecord
from relay.services.polls import Polls
from relay.settings import Settings
from relay.store import Store
from relay.supervisor import Supervisor

_POLL_SECONDS, _DECLARE_SECONDS = 2.0, 60.0


class PerSecondLimit:
    """A limit on the number of uses in each second."""

    def __init__(self, uses: int) -> None:
        self._uses, self._second, self._used = uses, 0, 0

    def take(self) -> bool:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._used = second, 0
        self._used += 1
        return self._used <= self._uses


class Replica:
    def __init__(self, settings: Settings, authorize: Authorize | None = None) -> None:
        self.settings = settings
        self.limits = Limits(settings.max_frame_bytes, settings.max_depth)
        self.access = Access(settings, authorize)
        self.metrics, self.audit_record = Metrics(), AuditRecord(settings)
        tracing.tracer()
        self.body_bytes = 0
        """The total size of the bodies of the requests being served."""
        self.anonymous_audit_lines = PerSecondLimit(10)
        """Anyone can be refused, and must not be able to crowd the audit record that way."""
        self._counted_up_to = 0
        """The offset of the last lifecycle entry that the metrics have."""
        self._open()

    def _open(self) -> None:
        """Make all that belongs to one event loop."""
        self.store = Store(self.settings, "relay", self.audit_record.log_own_change)
        self.store.archive.validate()
        if self.store.archive.url:
            self.metrics.archive = self.store.archive.stats
        self.streams = Streams(self.store, self.settings, self.metrics)
        self.list_feed, self.polls = ListFeed(self.store), Polls(self.store, self.settings)
        self.transfers = Transfers(self.store.files, self.settings)
        self.health = HealthCheck(self.store, self.metrics)
        self.webhooks = Webhooks(self.store.webhooks, self.settings, self.metrics, self.health)
        self.supervisor = Supervisor(self.metrics.task_failures)
        self.draining = False

    def start(self) -> None:
        """The first request calls this too, since a mounted app gets no lifespan events."""
        if (tasks := self.supervisor.tasks) and (tasks[0].done() or tasks[0].get_loop().is_closed()):
            self._open()  # The app is being served again, perhaps by another event loop.
        if not self.supervisor.tasks:
            self.supervisor.start(
                poller=self.streams.feeds.poller.run,
                sweeper=self.streams.feeds.run_sweeper,
                lists=self.list_feed.run,
                health=self.health.run,
                survey=self._survey_pools,
                turn_metrics=self._count_turns,
                audit=self._audit_lifecycle,
                **self.webhooks.background_tasks(),
                **self.store.background_tasks(),
            )

    async def drain(self, delay: float, seconds: float) -> None:
        self.draining = True
        self.metrics.draining.set(1)
        self.store.log.stop_ending_overdue_turns()
        self.webhooks.drain()
        await asyncio.sleep(delay)
        await self.polls.close()
        await self.streams.drain(seconds)

    async def close(self) -> None:
        self.supervisor.cancel()
        await self.supervisor.wait()
        await self.polls.close()
        await self.store.close()

    # These tasks wait out any trouble with Redis in silence, because the health check reports it.

    async def _survey_pools(self) -> None:
        pools, declared_at = self.store.queue.pools, -math.inf
        while True:
            if (
                time.monotonic() > declared_at + _DECLARE_SECONDS
                or pools.declared.keys() - self.metrics.pools
            ):
                # A full Redis refuses this write, but can still be surveyed.
                with contextlib.suppress(RelayError):
                    for name in pools.declared:
                        await pools.note_worker(name, None)
                    declared_at = time.monotonic()
            with contextlib.suppress(RelayError):
                self.metrics.pools = await self.store.queue.survey()
            await asyncio.sleep(_POLL_SECONDS)

    async def _count_turns(self) -> None:
        """A consumer of the lifecycle stream whose position is this process's own, as its metrics are."""
        self._counted_up_to = self._counted_up_to or await self.health.first_lifecycle_offset()
        while True:
            with contextlib.suppress(RelayError):
                entries = await self.store.lifecycle.starting_at(self._counted_up_to + 1)
                self.metrics.turns.set_pools((await self.store.queue.pools.recent())[0])
                for entry in entries:
                    self._counted_up_to = entry.offset
                    self.metrics.turns.count(entry.change)
                if len(entries) == self.store.lifecycle.PAGE_ENTRIES:
                    continue
            await asyncio.sleep(_POLL_SECONDS / 2)

    async def _audit_lifecycle(self) -> None:
        """A consumer of the lifecycle stream that all replicas share, so that one of them logs each entry."""
        while True:
            if self.audit_record.is_on:
                with contextlib.suppress(RelayError):
                    await self.store.lifecycle.consume("audit", self.audit_record.log_entries)
            await asyncio.sleep(_POLL_SECONDS / 2)
