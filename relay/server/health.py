"""A replica's regular check of Redis, which decides whether it is ready and feeds Redis's metrics."""

import asyncio
import contextlib
import logging
import secrets
import time

from relay.protocol.errors import RelayError
from relay.server.metrics import Metrics
from relay.store import Cause, RedisUnavailable, Store

logger = logging.getLogger("relay")

_CHECK_SECONDS, _STARTING_SECONDS = 2.0, 0.2


class HealthCheck:
    def __init__(self, store: Store, metrics: Metrics) -> None:
        self.waits_for = "waiting for Redis"
        """Why the replica is not ready yet. It is empty from the moment that it is."""
        self.refusal = ""
        """Why the replica must not start at all."""
        self.redis_max_bytes = 0
        """The `maxmemory` of the fullest primary, or 0 if that is unknown or there is none."""
        self._store, self._metrics = store, metrics
        self._last_error, self._evicts = "", False
        self._lost_connections = self._lost_at_last_check = 0
        self._first_offset, self._has_first_offset = 0, asyncio.Event()
        store.log.on_possible_loss(self._count_lost_connection)
        store.admin.observe_calls(self._observe_call)

    async def run(self) -> None:
        """This also keeps a link to every primary open, which is what lets the replica judge deadlines."""
        while True:
            await self._check()
            pause, started = _STARTING_SECONDS if self.waits_for else _CHECK_SECONDS, time.monotonic()
            await asyncio.sleep(pause)
            self._metrics.loop_lag.observe(max(0.0, time.monotonic() - started - pause))

    async def first_lifecycle_offset(self) -> int:
        """Where the lifecycle stream was when the replica became ready."""
        await self._has_first_offset.wait()
        return self._first_offset

    async def _check(self) -> None:
        store, metrics = self._store, self._metrics
        try:
            found = await store.admin.health()
            metrics.in_sync = await store.admin.in_sync_sets()
        except RelayError as error:
            return self._note_failure(error)
        with contextlib.suppress(RelayError):  # A Redis that takes no writes can still be read.
            await store.set_up()
        await self._check_failover(found.lineage)
        if self._last_error:
            logger.info("Redis answers")
        if found.evicts and not self._evicts:
            logger.warning("Redis may evict sessions when it is full. Set its maxmemory-policy to noeviction")
        self.waits_for, self._last_error, self._evicts = "", "", found.evicts
        metrics.redis_up.set(1)
        metrics.restore_needed.set(store.admin.needs_restore)
        metrics.redis_used.set(found.used_bytes)
        metrics.redis_max.set(found.max_bytes)
        self.redis_max_bytes = found.max_bytes
        metrics.redis_evicts.set(found.evicts)
        metrics.redis_persists.set(found.persists)

    def _note_failure(self, error: RelayError) -> None:
        self._metrics.redis_up.set(0)
        if self._last_error != error.detail:
            logger.warning("%s", error)
        self._last_error = error.detail
        if self.waits_for and error.code == "redis_denied":
            self.refusal, self.waits_for = error.detail, "Redis does not let writes wait for its replicas"
        elif self.waits_for and isinstance(error, RedisUnavailable) and error.cause is Cause.TOO_OLD:
            self.waits_for = f"waiting for Redis: {error.reason}"  # /readyz shows no other reason.
        elif self._store.admin.has_reached_redis:  # One shard is enough to serve its sessions.
            self.waits_for = ""

    async def _check_failover(self, lineage: str) -> None:
        """A new primary may lack changes that the list's readers were sent, so that is a lifecycle event."""
        lost = self._lost_connections
        # Without INFO, any lost connection may mean one.
        if not lineage and lost != self._lost_at_last_check:
            lineage = secrets.token_hex(8)
        with contextlib.suppress(RelayError):
            offset = await self._store.lifecycle.last(lineage)
            self._lost_at_last_check, self._first_offset = lost, self._first_offset or offset
            self._has_first_offset.set()

    def _count_lost_connection(self) -> None:
        self._lost_connections += 1

    def _observe_call(self, seconds: float | None) -> None:
        if seconds is None:
            self._metrics.redis_errors.inc()
        else:
            self._metrics.redis_latency.observe(seconds)
