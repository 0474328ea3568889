"""Takes webhooks from the queue and posts them, no faster than the receiver can take them.

A replica holds only the webhooks that it is posting. The backlog stays in Redis.

There are two throttles. One is for all requests, and closes while the receiver is unavailable. The other is
for retries, and closes while those fail in any way. So a receiver that refuses one kind of webhook still gets
the other kinds at once. One that refuses all gets each new webhook once, one at a time, and a few retries.
"""

import asyncio
import contextlib
import logging
import math
import random
import time

from relay.protocol.errors import RelayError
from relay.server.metrics import Metrics
from relay.server.webhooks.payloads import facts_of
from relay.server.webhooks.receiver import Attempt, Receiver
from relay.server.webhooks.throttle import Throttle
from relay.settings import Settings
from relay.store import Webhook, WebhookQueue

logger = logging.getLogger("relay")

_POLL_SECONDS, _GIVE_BACK_SECONDS = 0.5, 0.5
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 300.0
_LOG_EVERY_SECONDS = 60.0
_REFUSALS_IN_A_ROW = 20  # So many are about the receiver, and no longer about single webhooks.


class WebhookSender:
    def __init__(self, queue: WebhookQueue, settings: Settings, metrics: Metrics) -> None:
        """Raises ValueError for a URL or a secret that cannot work."""
        self.is_draining = False
        """A replica that drains finishes its requests, and leaves the other webhooks to other replicas."""
        self._queue, self._receiver, self._metrics = queue, Receiver(settings), metrics
        self._lease_seconds = settings.webhook_timeout + settings.redis_timeout
        self._all = Throttle(settings.max_webhook_requests, most_pause=5)
        self._retries = Throttle(settings.max_webhook_requests, most_pause=1)
        self._posting: dict[asyncio.Task[None], Webhook] = {}
        self._results: list[tuple[Webhook, float | None]] = []
        """Those that Redis has yet to get."""
        self._has_news = asyncio.Event()
        self._refusals, self._logged_at = 0, -math.inf

    def notify(self) -> None:
        """There are new webhooks, so `run` need not wait for its next poll."""
        self._has_news.set()

    async def run(self) -> None:
        exchanging = asyncio.create_task(self._exchange())
        try:
            while True:
                await asyncio.shield(exchanging)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await self._has_news.wait()
                self._has_news.clear()
                exchanging = asyncio.create_task(self._exchange())
        finally:
            await self._give_back(exchanging)

    async def _exchange(self) -> None:
        now, results = time.monotonic(), list(self._results)
        most = 0 if self.is_draining else self._all.room(now)
        if not (most or results):
            return
        try:
            taken = await self._queue.exchange(
                results, most=most, most_retries=self._retries.room(now), lease_seconds=self._lease_seconds
            )
        except RelayError:  # The health check reports trouble with Redis.
            return await asyncio.sleep(_POLL_SECONDS)
        del self._results[: len(results)]
        for webhook in taken:
            posting = self._post(webhook, self._all.begin(), webhook.is_retry and self._retries.begin())
            self._posting[task := asyncio.create_task(posting)] = webhook
            task.add_done_callback(self._posting.pop)

    async def _post(self, webhook: Webhook, is_probe: bool, is_probe_of_retries: bool) -> None:
        attempt = await self._receiver.post(webhook.body)
        now, is_delivered = time.monotonic(), attempt.outcome == "delivered"
        self._refusals = 0 if is_delivered else self._refusals + (attempt.outcome == "refused")
        if attempt.outcome == "unavailable":
            self._all.end(now, has_failed=True, is_probe=is_probe, pause=attempt.retry_after)
        else:
            self._all.end(now, has_failed=self._refusals >= _REFUSALS_IN_A_ROW)
        if webhook.is_retry:
            self._retries.end(now, has_failed=not is_delivered, is_probe=is_probe_of_retries)
        self._results.append((webhook, None if is_delivered else retry_seconds(webhook.age_seconds)))
        self._has_news.set()
        self._metrics.webhook_attempts.labels(attempt.outcome).inc()
        if not is_delivered:
            self._log_failure(webhook, attempt, now)

    def _log_failure(self, webhook: Webhook, attempt: Attempt, now: float) -> None:
        """An outage gives one warning a minute. The other failures are at the level `debug`."""
        if is_due := now > self._logged_at + _LOG_EVERY_SECONDS:
            self._logged_at = now
        logger.log(
            logging.WARNING if is_due else logging.DEBUG,
            "The receiver did not take a webhook, which is tried again: %s",
            attempt.cause,
            extra={"facts": facts_of(webhook.body)},
        )

    async def _give_back(self, exchanging: asyncio.Task[None]) -> None:
        """Without this, what a stopping replica has taken would wait until its leases ended."""
        await asyncio.wait([exchanging], timeout=_GIVE_BACK_SECONDS)
        exchanging.cancel()
        cut_off = [(webhook, 0.0) for task, webhook in self._posting.items() if task.cancel()]
        await asyncio.gather(exchanging, *self._posting, return_exceptions=True)
        results, self._results = [*self._results, *cut_off], []
        self._all.forget_open()
        self._retries.forget_open()
        with contextlib.suppress(RelayError, TimeoutError):
            async with asyncio.timeout(_GIVE_BACK_SECONDS):
                if results:
                    await self._queue.exchange(results)
        await self._receiver.close()


def retry_seconds(age_seconds: float) -> float:
    """The pause grows with the webhook's age. That is exponential backoff, with no count to store."""
    return min(max(age_seconds / 2, _FIRST_RETRY_SECONDS), _LONGEST_RETRY_SECONDS) * random.uniform(0.5, 1)
