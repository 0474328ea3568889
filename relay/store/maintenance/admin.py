"""`Admin`: what an operator's commands and a replica's metrics ask of Redis itself."""

import asyncio
import contextlib
import heapq
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from relay.protocol.errors import RelayError
from relay.store.bucket.layout import Segment, parse_segments
from relay.store.install.install import Install
from relay.store.install.policy import Policy, PolicyRevision
from relay.store.log.migration import Migration
from relay.store.redis.connections import Connections
from relay.store.redis.health import Health, health
from relay.store.redis.in_sync import InSyncSet
from relay.store.redis.keys import Keys
from relay.store.redis.scanning import scan_sessions


class Footprint(NamedTuple):
    """What a session takes up."""

    entries: int
    bytes: int | None
    """The bytes in Redis, or None on a Redis without the MEMORY command."""
    segments: list[Segment]
    holder: str
    """The name of the writer that holds the lease, if one does."""


class RetentionPreview(NamedTuple):
    """What giving idle sessions the present retention would do."""

    policy: PolicyRevision
    shortened: int
    expired: int
    newest_expired: list[tuple[int, str]]
    """The time of each one's last append, in ms, and its id."""


class Admin:
    def __init__(self, connections: Connections, keys: Keys, install: Install, migration: Migration) -> None:
        self._connections, self._keys, self._install, self._migration = connections, keys, install, migration

    @property
    def has_reached_redis(self) -> bool:
        """Whether any primary has ever answered."""
        return self._connections.has_answered

    @property
    def needs_restore(self) -> bool:
        return self._install.needs_restore

    def observe_calls(self, observer: Callable[[float | None], None]) -> None:
        """Call the observer with the seconds that each call to Redis took, or None if the call failed."""
        self._connections.observe = observer

    async def health(self) -> Health:
        return await health(self._connections)

    async def in_sync_sets(self) -> dict[str, InSyncSet]:
        """One set for each primary. Raises `redis_denied` if Redis does not let writes wait for replicas."""
        return {each.name: each.in_sync for each in await self._connections.replications()}

    async def footprint(self, session: str) -> Footprint:
        keys, call, size = self._keys.session(session), self._connections.call, None
        entries, (holder, name, segments) = await call(
            "read", keys.slot, ("XLEN", keys.log), ("HMGET", keys.state, "holder", "name", "segments")
        )
        with contextlib.suppress(RelayError):
            sizes = ("MEMORY", "USAGE", keys.log, "SAMPLES", 0), ("MEMORY", "USAGE", keys.state)
            size = sum(each or 0 for each in await call("read", keys.slot, *sizes))
        return Footprint(entries, size, parse_segments(segments), (name or holder).decode() if holder else "")

    async def largest(self, prefix: str, count: int) -> list[str]:
        """This measures every session in Redis, a few at a time, bare ones included."""
        top: dict[str, int] = {}
        async for names in scan_sessions(self._connections, self._keys, "log", prefix):
            sizes = await asyncio.gather(*map(self.footprint, names))
            top |= {name: size.bytes or size.entries for name, size in zip(names, sizes, strict=True)}
            top = dict(Counter(top).most_common(count))
        return list(top)

    async def mark_restored(self) -> None:
        """Record a restore, so that work that is waiting now will not run."""
        await self._install.note_restore((await self._install.stored_policy.read())[1])

    async def policy(self) -> PolicyRevision:
        """The stored policy. Its version is 0 if no replica has stored one."""
        return (await self._install.stored_policy.read())[0].current

    async def preview_retention(self, most_named: int) -> RetentionPreview:
        await self._install.read()
        policy, now_ms = await self._install.stored_policy.read()
        shortened, expired, newest = 0, 0, list[tuple[int, str]]()
        async for sessions in scan_sessions(self._connections, self._keys, "state"):
            upgrades = await self._migration.preview(sessions, policy.applied_to_idle(now_ms))
            sooner = {session: each for session, each in upgrades.items() if each.is_shortened}
            gone = [
                (each.updated_ms, name)
                for name, each in sooner.items()
                if (each.expires_ms or 0) <= each.now_ms
            ]
            shortened, expired = shortened + len(sooner), expired + len(gone)
            newest = heapq.nlargest(most_named, newest + gone)
        return RetentionPreview(policy.current, shortened, expired, newest)

    async def apply_retention(self, previewed: PolicyRevision) -> None:
        """Raises ValueError if the policy has changed since its preview.

        If this is interrupted, a replica finishes the work.
        """

        def revise(policy: Policy, now_ms: int) -> Policy:
            if policy.current != previewed:
                raise ValueError("the retention has just been changed; nothing was removed")
            return policy.applied_to_idle(now_ms)

        await self._install.read()
        policy = await self._install.stored_policy.update(revise)
        async for sessions in scan_sessions(self._connections, self._keys, "state"):
            await self._migration.upgrade(sessions, policy)
