"""What one process knows of its install. It reads that from Redis every few seconds while it writes."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable

from relay.protocol.errors import RelayError
from relay.settings import Settings, flag
from relay.store.install.policy import Policy
from relay.store.redis.connections import Connections
from relay.store.redis.documents import SWAP, Document
from relay.store.redis.keys import FORMAT, Keys, slot_of

logger = logging.getLogger("relay")

_FRESH_SECONDS, _STALE_SECONDS = 2.0, 10.0
_WAIT_SECONDS = 1.0  # In a Cluster, the shard of these keys may be down while the session's is not.


class Install:
    def __init__(self, connections: Connections, keys: Keys, settings: Settings, *, has_url: bool) -> None:
        """`has_url` says that this process knows where the archive is."""
        self.key = keys.shared("install")
        self.stored_policy = Document(connections, self.key, "policy", Policy)
        self.policy = Policy()
        self.archives = self._has_url = has_url
        self.needs_restore = False
        """Whether this Redis came up empty, and the bucket may have sessions that it lacks."""
        self.restored_ms = 0
        """Work that has waited since before this time may have been done already. See `rollbacks.py`."""
        self.doubted_ms: Callable[[int], int] = lambda slot: 0
        """Work in a slot that has waited since before this time is held back while a restore is suspected."""
        self.may_migrate = False
        """Whether a replica of this release has found that Redis gives it the rights that it needs."""
        self.is_only_archived: Callable[[str], Awaitable[bool]] | None = None
        """Asks whether the bucket has a session. A replica has it while Redis does not own the bucket."""
        self.set_up: Callable[[], Awaitable[None]] | None = None
        """Records the archive and the policy in a new Redis. Only a replica has this."""
        self._connections, self._marker = connections, keys.shared("archive")
        self._ignored = [flag(name) for name in ("retention", "max_frames") if getattr(settings, name)]
        self._had_archive = False
        self._policy_text: bytes | None = None
        self._asked_at = -math.inf
        self._asking: asyncio.Task[None] | None = None
        self._wait_until = 0.0

    async def refresh(self) -> None:
        """Never raises, and waits only if what is known is old."""
        now = time.monotonic()
        if now > self._asked_at + _FRESH_SECONDS and not self._asking:
            self._wait_until = now + _WAIT_SECONDS if now > self._asked_at + _STALE_SECONDS else 0.0
            self._asked_at, self._asking = now, asyncio.create_task(self._ask())
        if self._asking and now < self._wait_until:
            await asyncio.wait([self._asking], timeout=self._wait_until - now)

    async def read(self) -> None:
        reads = (
            ("HMGET", self.key, "policy", "restored", "format"),
            ("HMGET", self._marker, "install", "empty"),
        )
        (policy, restored, format), (name, is_empty) = await self._connections.call(
            "read", slot_of(self.key), *reads
        )
        if policy != self._policy_text:
            self._policy_text, self.policy = policy, self.stored_policy.decode(policy)
        # A Redis that has lost even the policy has been emptied, and no replica has noticed that yet.
        was_emptied = self._had_archive and policy is None and name is None
        self._had_archive = was_emptied or name is not None
        self.archives = self._has_url or self._had_archive
        self.needs_restore = was_emptied or is_empty is not None
        self.restored_ms = max(self.restored_ms, int(restored or 0))
        self.may_migrate = int(format or 0) >= FORMAT

    async def require_whole(self, session: str | None = None) -> None:
        """Raises `restore_needed` if that session, or any, may be in the archive though Redis lacks it."""
        await self.read()
        if self.set_up and (self.needs_restore or not self.policy.revisions):
            await self.set_up()
        if self.needs_restore:
            raise RelayError(
                "restore_needed",
                "Redis is empty, and the archive may have sessions that it lacks. The operator must run "
                "`relay archive restore` or `relay archive adopt`, or make the archive reachable",
                retry_after=5,
            )
        if session and self.is_only_archived and await self.is_only_archived(session):
            detail = (
                "this Redis is a backup that lacks the session. The operator must run `relay archive restore`"
            )
            raise RelayError("restore_needed", detail, retry_after=5)

    async def allow_migration(self) -> None:
        # A script with allow-oom works even if Redis is full.
        command = ("EVALSHA", SWAP, 1, self.key, "format", "", FORMAT)
        await self._connections.call("write", slot_of(self.key), command, durable=True)
        self.may_migrate = True

    async def require_migration(self) -> None:
        """Raises until a replica of this release has run, since older replicas still need the old format."""
        await self.read()
        if self.set_up and not self.may_migrate:
            await self.set_up()
        if not self.may_migrate:
            detail = (
                "sessions have yet to be migrated. A replica of this release does that, if it has the rights"
            )
            raise RelayError("unavailable", detail)

    async def note_compared(self) -> None:
        """Redis has been compared with the bucket, which would have shown a restore."""
        await self._connections.call("read", slot_of(self.key), ("HDEL", self.key, "uncompared"))

    async def note_restore(self, at_ms: int) -> None:
        """Record that Redis has been set back to some time before `at_ms`."""
        await self.read()
        if at_ms > self.restored_ms:
            command = ("HSET", self.key, "restored", at_ms)
            await self._connections.call("write", slot_of(self.key), command, durable=True)
            self.restored_ms = at_ms

    async def close(self) -> None:
        if asking := self._asking:
            asking.cancel()
            await asyncio.wait([asking])

    async def _ask(self) -> None:
        if self._ignored and not self.set_up:
            names, self._ignored = " and ".join(self._ignored), []
            logger.warning("Ignoring %s: only `relay serve` sets what the install keeps", names)
        try:
            with contextlib.suppress(RelayError):
                await self.read()
        finally:
            self._asking = None
