"""Stores the install's policy, and brings every session up to that policy and to the storage format.

One replica at a time goes through all sessions. If it is cut off, another starts again from the beginning,
and passes quickly over those that are done.
"""

import asyncio
import contextlib
import logging
import math
import secrets
import time

import msgspec

from relay.protocol.errors import RelayError
from relay.settings import Settings, milliseconds
from relay.store.bucket.marker import Marker
from relay.store.install.install import Install
from relay.store.install.policy import Policy
from relay.store.log.migration import Migration
from relay.store.redis.connections import Connections
from relay.store.redis.documents import Document
from relay.store.redis.keys import FORMAT, Keys
from relay.store.redis.probe import probe
from relay.store.redis.scanning import scan_sessions

logger = logging.getLogger("relay")

_POLL_SECONDS, _RETRY_SECONDS, _REPORT_SECONDS = 1.0, 2.0, 5.0


class _Progress(msgspec.Struct, frozen=True):
    format: int = 0
    version: int = 0
    """Every session has that format, and has seen this version of the policy."""
    replica: str = ""
    until: int = 0
    """A replica is going through the sessions. Another takes over if that one is silent until this time."""


class Rollout:
    def __init__(
        self,
        connections: Connections,
        keys: Keys,
        install: Install,
        marker: Marker | None,
        migration: Migration,
        settings: Settings,
    ) -> None:
        """`marker` is the archive's, if there is one."""
        self._connections, self._keys, self._install = connections, keys, install
        self._marker, self._migration, self._settings = marker, migration, settings
        self._progress, self._name = (
            Document(connections, install.key, "rollout", _Progress),
            secrets.token_hex(8),
        )
        self._version = math.inf
        """The newest version of the policy that this replica has seen since it stored its own values."""
        self._setting_up = asyncio.Lock()
        self._tried_at, self._is_waiting = -math.inf, False
        self._trouble = ""

    async def is_migrated(self) -> bool:
        return (await self._progress.read())[0].format >= FORMAT

    async def set_up(self) -> None:
        """Record the archive and the policy, if this replica has not yet, or Redis has lost them."""
        install = self._install
        async with self._setting_up:
            await install.read()
            is_behind = install.policy.current.version < self._version
            if self._marker and is_behind:  # This comes first, or writers would see no archive.
                await self._marker.record(was_emptied=install.needs_restore)
                await install.read()
            is_due = (
                is_behind and not self._is_waiting
            ) or time.monotonic() > self._tried_at + _RETRY_SECONDS
            if is_due and install.needs_restore and self._marker:
                with contextlib.suppress(RelayError):  # The archivist reports what is wrong with the bucket.
                    await self._marker.agree()
                await install.read()
            if is_due and not install.may_migrate:
                with contextlib.suppress(RelayError):  # While a shard is down, its rights cannot be checked.
                    if await self._has_rights():
                        await install.allow_migration()
            self._tried_at = time.monotonic() if is_due else self._tried_at
            self._is_waiting = install.needs_restore
            # The bucket's policy must come first, and this replica's values on top of it.
            if install.needs_restore:
                self._version = math.inf
                return
            if is_behind:
                await install.stored_policy.update(lambda old, now: old.with_settings(self._settings, now))
                await install.read()
            self._version = install.policy.current.version

    async def run(self) -> None:
        while True:
            with contextlib.suppress(RelayError):  # The replica reports Redis's trouble by itself.
                await self.set_up()
                await self.roll_out()
            await asyncio.sleep(_POLL_SECONDS)

    async def roll_out(self) -> None:
        """Update every session, unless that is done or another replica is at it."""
        policy, (progress, _) = self._install.policy, await self._progress.read()
        done = _Progress(FORMAT, policy.current.version)
        if progress == done and await self._migration.has_older_writer():
            logger.warning("A process of an earlier release has written to Redis. Stop it. Migrating again")
            progress = _Progress()
        if (
            progress.format > FORMAT
            or progress == done
            or not policy.revisions
            or not await self._has_rights()
        ):
            return
        if not await self._take_lease():
            return
        if progress.format < FORMAT:
            await self._migration.migrate_shared_keys()
        what = f"storage format {FORMAT}" if progress.format < FORMAT else "the new retention"
        # A scan can miss a session that a failover or a resharding moves. So the work is done only when a
        # scan finds no session to upgrade.
        total = 0
        while updated := await self._update_all(policy, what):
            total += updated
            await asyncio.sleep(_POLL_SECONDS)
        await self._progress.update(lambda old, _: done if old.replica == self._name else old)
        if total:
            logger.info("All sessions have %s; %d were updated", what, total)

    async def _has_rights(self) -> bool:
        """Nothing is migrated while a right is missing, so that the last release can be started again."""
        found = probe(self._connections, self._keys, self._settings, "relay", archives=bool(self._marker))
        trouble = "; ".join([each.text async for each in found if each.level == "fail"])
        if trouble and trouble != self._trouble:
            logger.error("Sessions are not migrated, nor given a new retention: %s", trouble)
        self._trouble = trouble
        return not trouble

    async def _take_lease(self) -> bool:
        def claim(old: _Progress, now: int) -> _Progress:
            is_taken = old.replica != self._name and old.until > now
            until = now + milliseconds(max(self._settings.lease, 2 * _REPORT_SECONDS))
            return old if is_taken else msgspec.structs.replace(old, replica=self._name, until=until)

        return (await self._progress.update(claim)).replica == self._name

    async def _update_all(self, policy: Policy, what: str) -> int:
        seen, updated, reported_at = 0, 0, time.monotonic()
        async for sessions in scan_sessions(self._connections, self._keys, "state"):
            updated += await self._migration.upgrade(sessions, policy)
            seen += len(sessions)
            if time.monotonic() > reported_at + _REPORT_SECONDS:
                reported_at = time.monotonic()
                logger.info("Giving sessions %s: %d seen, %d updated", what, seen, updated)
                if not await self._take_lease():
                    raise RelayError("unavailable", "another replica has taken over")
        return updated
