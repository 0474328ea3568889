"""Waiting until a primary's replicas have a write. `in_sync.py` has the rules for how many must."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

from redis import exceptions as redis

from relay.protocol.errors import RelayError
from relay.settings import Settings, milliseconds
from relay.store.redis.failures import RedisRefused
from relay.store.redis.in_sync import InSyncSet, Monitors, Primary
from relay.store.redis.link import Link, parse_info
from relay.supervisor import keep_running

logger = logging.getLogger("relay.redis")

_POLL_SECONDS, _HURRIED_POLL_SECONDS = 1.0, 0.1
_ASK_MONITORS_SECONDS = 0.25
# This is short because a WAIT holds up its whole connection, and goes on after a replica has left the set.
_WAIT_SECONDS = 0.5
_PATIENCE_SECONDS = 2.0


class Unconfirmed(RelayError):
    """The primary has the write, and too few of its replicas do."""


class Replication:
    """Watches one primary for as long as it is one."""

    def __init__(
        self,
        name: str,
        settings: Settings,
        link: Callable[[], Link],
        monitors: Callable[[], Awaitable[Monitors]],
        known: int,
    ) -> None:
        """`link` gives a connection on which no WAIT blocks. The last primary had `known` replicas."""
        self.name, self.in_sync = name, InSyncSet(known)
        self.required = self._floor = settings.min_replicas or 0
        """How many replicas must have a write."""
        self._link, self._monitors = link, monitors
        # A writer's next renewal is sent only after this one has been answered.
        self._patience = min(_PATIENCE_SECONDS, settings.lease / 2, settings.redis_timeout / 2)
        self._can_wait = False
        self._asked_at = 0.0
        self._looking: asyncio.Task[None] | None = None
        self._polling = asyncio.create_task(keep_running("replication", self._poll))

    @property
    def is_stale(self) -> bool:
        return self.in_sync.is_stale(time.monotonic())

    async def refresh(self) -> None:
        """Raises `redis_denied` if this Redis does not let us keep writes safe."""
        if self._polling.cancelling():
            raise RelayError("unavailable", "the Redis primary has been replaced")
        if self._looking is None or self._looking.done():
            self._looking = asyncio.create_task(self._look())
            self._looking.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.wait([looking := self._looking])
        if looking.cancelled():
            raise RelayError("unavailable", "the Redis primary has been replaced")
        looking.result()

    async def confirm(self, link: Link, transit: float) -> Exception | None:
        """Wait until the replicas have all that has been answered on the link. Returns Redis's error, if any.

        WAIT counts only for the connection that wrote, and reports a shortfall as a number.
        """
        deadline, reached = time.monotonic() + self._patience + transit, 0
        wait_ms = milliseconds(min(_WAIT_SECONDS, self._patience / 2))
        while reached < self.required:
            if time.monotonic() > deadline:
                flag = " (--min-replicas)" if reached < self._floor else ""
                raise Unconfirmed(
                    "unavailable",
                    f"{reached} of {self.required} Redis replicas have the write{flag}; it may be stored",
                )
            reply = await link.replicated(("WAIT", self.required, wait_ms))
            if isinstance(reply, Exception):
                return reply
            reached = reply
        self.in_sync.note_confirmed(time.monotonic(), reached)
        return None

    def stop(self) -> list[asyncio.Task[None]]:
        """Returns the tasks that are winding down."""
        tasks = [self._polling, *([self._looking] if self._looking else [])]
        for task in tasks:
            task.cancel()
        return tasks

    async def _poll(self) -> None:
        while True:
            with contextlib.suppress(RelayError):  # A write that needs the news reports the error.
                await self.refresh()
            await asyncio.sleep(_HURRIED_POLL_SECONDS if self.in_sync.is_changing else _POLL_SECONDS)

    async def _look(self) -> None:
        in_sync, before = self.in_sync, self.in_sync.size
        # The monitors are asked first, so that the primary's report is the fresher of the two.
        monitors = await self._monitors() if self.is_stale else None
        primary = Primary.parse(parse_info(await self._ask("INFO", "replication")))
        if (primary.replicas or self._floor or (monitors and monitors.listed)) and not self._can_wait:
            await self._ask("WAIT", 0, 1)
            self._can_wait = True
        if monitors or self.is_stale:
            in_sync.start(time.monotonic(), primary, monitors or await self._monitors())
        else:
            in_sync.observe(time.monotonic(), primary)
        self.required = max(self._floor, in_sync.size)
        if in_sync.is_in_doubt and time.monotonic() > self._asked_at + _ASK_MONITORS_SECONDS:
            self._asked_at = time.monotonic()
            in_sync.judge(await self._monitors())
            self.required = max(self._floor, in_sync.size)
        if in_sync.size < before:
            logger.warning(
                "Writes to %s now wait for %d Redis replicas, not %d", self.name, in_sync.size, before
            )

    async def _ask(self, *command: str | int) -> bytes:
        [reply] = await self._link().send([command])
        if isinstance(reply, Exception):
            raise refusal_of(str(command[0]), reply)
        return reply if isinstance(reply, bytes) else b""


def refusal_of(command: str, error: Exception) -> RelayError:
    """The error to raise when Redis refuses a command that keeps acknowledged writes safe in a failover."""
    is_missing = any(
        words in str(error).lower() for words in ("unknown", "not supported", "not allowed", "disabled")
    )
    if not (is_missing or isinstance(error, redis.NoPermissionError)):
        return RedisRefused(error)
    return RelayError(
        "redis_denied",
        f"Redis does not offer {command} to this user, so no write can wait for Redis's replicas, and none "
        f"is stored. Allow +{command.lower().replace(' ', '|')}, or pass --min-replicas 0 to accept that a "
        "failover can lose acknowledged writes",
    )
