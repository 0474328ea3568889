"""A replica's share of the work on webhooks.

Every replica surveys the queue, so a backlog is measured and given up even when none has `--webhook` any
more. A replica that has it also fills the queue and sends, for the changes of all writers.
"""

import asyncio
import contextlib
import logging
import math
import time
from typing import TYPE_CHECKING

from relay.protocol.errors import RelayError
from relay.server.health import HealthCheck
from relay.server.metrics import Metrics
from relay.server.webhooks.payloads import bodies_of, facts_of
from relay.settings import Settings
from relay.store import WebhookQueue
from relay.supervisor import Task

if TYPE_CHECKING:
    from relay.server.webhooks.sender import WebhookSender

logger = logging.getLogger("relay")

_FILL_SECONDS, _SURVEY_SECONDS, _IDLE_SURVEY_SECONDS = 0.2, 1.0, 5.0
_FRESH_SECONDS = 60.0
_MOST_BACKLOG, _BYTES_EACH, _SHARE_OF_REDIS = 1_000_000, 400, 0.1


class Webhooks:
    def __init__(
        self, queue: WebhookQueue, settings: Settings, metrics: Metrics, health: HealthCheck
    ) -> None:
        """Raises ValueError for a URL or a secret that cannot work."""
        self._queue, self._settings, self._metrics, self._health = queue, settings, metrics, health
        self._started_at, self._surveyed_at = time.monotonic(), -math.inf
        self._sender: WebhookSender | None = None
        if settings.webhook:
            from relay.server.webhooks import sender  # Its HTTP client is slow to import.

            self._sender = sender.WebhookSender(queue, settings, metrics)

    def background_tasks(self) -> dict[str, Task]:
        tasks: dict[str, Task] = {"webhook_survey": self._keep_surveying}
        if self._sender:
            tasks |= {"webhook_queue": self._keep_filling, "webhook_sender": self._sender.run}
        return tasks

    def drain(self) -> None:
        if self._sender:
            self._sender.is_draining = True

    async def _keep_filling(self) -> None:
        assert self._sender
        while True:
            # Only a survey turns webhooks on. Without it, this would begin at the stream's oldest entry.
            if time.monotonic() < self._surveyed_at + _FRESH_SECONDS:
                with contextlib.suppress(RelayError):
                    await self._queue.fill(bodies_of, self._sender.notify)
            await asyncio.sleep(_FILL_SECONDS)

    async def _keep_surveying(self) -> None:
        while True:
            with contextlib.suppress(RelayError):
                while await self.survey():
                    pass
            await asyncio.sleep(_SURVEY_SECONDS if self._sender else _IDLE_SURVEY_SECONDS)

    async def survey(self) -> bool:
        """Measure the backlog, and give up some of what must go. Returns whether there was any such."""
        now = time.monotonic()
        found = await self._queue.survey(
            is_sender=bool(self._sender),
            # The call itself may be slow, and no change since this replica's start is to be left out.
            started_ago=min(now - self._started_at, _FRESH_SECONDS) + self._settings.redis_timeout,
            most=self._most_backlog() if self._sender else None,
        )
        self._surveyed_at = now
        self._metrics.webhook_backlog.set(found.backlog)
        self._metrics.webhook_backlog_seconds.set(found.oldest_seconds)
        if found.has_turned_off:
            logger.warning("No replica has had --webhook for an hour, so webhooks are off")
        if not found.to_give_up:
            return False
        # The lines come first, so a crash can repeat one, and cannot lose one.
        for body in found.to_give_up.values():
            logger.error("Gave up a webhook", extra={"facts": {"cause": found.cause, **facts_of(body)}})
        removed = await self._queue.remove(list(found.to_give_up))
        self._metrics.webhooks_given_up.labels(found.cause).inc(removed)
        return True

    def _most_backlog(self) -> int:
        """A receiver that is down must not fill Redis, which would refuse every session's frames."""
        fitting = int(self._health.redis_max_bytes * _SHARE_OF_REDIS / _BYTES_EACH)
        return self._settings.max_webhook_backlog or min(fitting or _MOST_BACKLOG, _MOST_BACKLOG)
