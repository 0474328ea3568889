"""Noticing that Redis has been restored from a backup, so that no prompt runs a second time.

A backup can hold a prompt that was waiting, or an approval that no worker had yet. Both may have been acted
on since. So the install notes the time of a restore, and work that has waited since before then ends unrun.

Each replica and worker writes a heartbeat to Redis every second.

- A process that finds its last heartbeat missing knows that Redis has lost writes.
- A new process may find Redis restarted, with heartbeats of processes that never stopped in good order. That
  is what a backup looks like. Old work is then held back for a lease, so that a process which was there
  before can confirm or deny it. If none does, it counts as a restore.
- A new process may find Redis restarted after a clean stop. With an archive, old work is then held back until
  a replica has compared Redis with the bucket.

On a Cluster, each other primary gets a plain heartbeat too, since one shard can lose writes alone.
"""

import asyncio
import contextlib
import itertools
import logging
import secrets
import time
from typing import Any

import msgspec

from relay.protocol.errors import RelayError
from relay.protocol.offsets import LAST_MS
from relay.settings import Settings, milliseconds
from relay.store.install.install import Install
from relay.store.redis import scripts
from relay.store.redis.address import Node
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys, slot_of

logger = logging.getLogger("relay")

_BEAT = scripts.load("install.rollbacks", "allow-oom")
_BEAT_SECONDS, _RETRY_SECONDS, _LEAVE_SECONDS = 1.0, 0.1, 0.5
_SHARD_SECONDS, _KEPT_MS, _MOST_KEYS_TRIED = 2.5, 86_400_000, 10_000


class RollbackDetector:
    def __init__(self, connections: Connections, keys: Keys, install: Install, settings: Settings) -> None:
        self._connections, self._keys, self._install = connections, keys, install
        self._patience_ms = milliseconds(settings.lease)
        self._process = secrets.token_hex(8)
        self._confirmed: int | None = None
        self._doubted_ms = LAST_MS
        self._checked: set[Node | None] = set()
        """The primaries that have been checked for a rollback since the last trouble."""
        self._shards: dict[bytes, int] = {}
        """Keys on the other primaries, each with the last heartbeat that was confirmed there."""
        self._troubled = asyncio.Event()
        connections.on_possible_loss.append(self._doubt)
        install.doubted_ms = self._doubted_in

    async def run(self) -> None:
        while True:
            self._troubled.clear()
            beats = [self._beat(), *map(self._beat_on_shard, self._shard_keys())]
            errors = [each for each in await asyncio.gather(*beats, return_exceptions=True) if each]
            for error in errors:
                if not isinstance(error, RelayError | TimeoutError):
                    # Other tasks of the process report those two errors.
                    raise error
            await asyncio.sleep(_RETRY_SECONDS if errors else 0)
            is_unsure = len(self._checked) < len(self._connections.primaries)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(
                    _RETRY_SECONDS if is_unsure or self._doubted_ms else _BEAT_SECONDS
                ):
                    await self._troubled.wait()

    async def leave(self) -> None:
        """Say that this process stops in good order. Never raises."""
        if self._confirmed and not self._doubted_in(slot_of(self._install.key)):
            with contextlib.suppress(RelayError, TimeoutError):
                async with asyncio.timeout(_LEAVE_SECONDS):
                    await self._call(leaves=True)

    def _doubted_in(self, slot: int) -> int:
        return self._doubted_ms if self._connections.node(slot) in self._checked else LAST_MS

    def _doubt(self) -> None:
        """Check every primary again, because the Redis on the next connection may be a backup."""
        self._checked = set()  # A heartbeat that is on its way adds to the old set.
        self._troubled.set()

    async def _beat(self) -> None:
        install, checked = self._install, self._checked
        confirmed = {"confirmed": self._confirmed} if self._confirmed else {}
        beat, restored, doubted = await self._call(patience_ms=self._patience_ms, **confirmed)
        if restored > install.restored_ms and self._doubted_ms < LAST_MS:
            logger.warning(
                "Redis may have lost writes, so prompts and approvals that were waiting will not run"
            )
        self._confirmed, install.restored_ms = beat or None, max(restored, install.restored_ms)
        self._doubted_ms = doubted
        checked.add(self._connections.node(slot_of(install.key)))

    def _shard_keys(self) -> list[bytes]:
        """A key stays in use when its slot moves, and a primary that has none is given one."""
        connections = self._connections
        covered = {connections.node(slot_of(key)) for key in (self._install.key, *self._shards)}
        keys = (self._keys.shared("heartbeats", str(number)) for number in range(_MOST_KEYS_TRIED))
        for key in itertools.takewhile(lambda _: not covered.issuperset(connections.primaries), keys):
            if (node := connections.node(slot_of(key))) not in covered:
                covered.add(node)
                self._shards[key] = 0
        return list(self._shards)

    async def _beat_on_shard(self, key: bytes) -> None:
        connections, slot, checked = self._connections, slot_of(key), self._checked
        now = max(int(time.time() * 1000), self._shards[key] + 1)
        async with asyncio.timeout(_SHARD_SECONDS):
            [last] = await connections.call("read", slot, ("ZSCORE", key, self._process))
            if max(float(last or 0), now - _KEPT_MS) < self._shards[key]:
                await self._install.note_restore(now)
                self._shards[key] = 0
            checked.add(connections.node(slot))
            beat = ("ZADD", key, now, self._process), ("ZREMRANGEBYSCORE", key, "-inf", now - _KEPT_MS)
            await connections.call("write", slot, *beat, durable=True)
            self._shards[key] = now

    async def _call(self, **request: object) -> Any:
        keys = self._install.key, self._keys.shared("heartbeats"), self._keys.shared("archive")
        command = ("EVALSHA", _BEAT, 3, *keys, msgspec.msgpack.encode(request | {"process": self._process}))
        return (await self._connections.call("write", slot_of(keys[0]), command, durable=True))[0]
