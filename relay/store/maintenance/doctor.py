"""`Doctor`: whether Redis and the bucket are in order for a replica or a worker."""

import secrets
import time
from collections.abc import AsyncIterator

from relay.findings import Finding
from relay.protocol.errors import RelayError
from relay.settings import Settings
from relay.store.archive.archive import Archive
from relay.store.archive.claims import Standing
from relay.store.archive.ownership import ADVICE
from relay.store.index.session_index import SessionIndex
from relay.store.install.install import Install
from relay.store.maintenance.rollout import Rollout
from relay.store.redis import health
from relay.store.redis.connections import Connections
from relay.store.redis.failures import Cause, RedisUnavailable
from relay.store.redis.keys import FORMAT, Keys, slot_of
from relay.store.redis.probe import Role, probe

_ADVICE = {
    Cause.TOO_OLD: "Upgrade it, or use Valkey",
    Cause.CERTIFICATE: "Give its authority as ?ssl_ca_certs=FILE in --redis. See docs/how-to/redis.md",
    Cause.CREDENTIALS: "Give its password with --redis-password-file, and check the user in --redis",
    Cause.URL_SCHEME: "Check the scheme of --redis",
    None: "Check --redis, and that this host can reach it",
}


class Doctor:
    def __init__(
        self,
        connections: Connections,
        keys: Keys,
        install: Install,
        index: SessionIndex,
        archive: Archive,
        rollout: Rollout,
        settings: Settings,
    ) -> None:
        self._connections = connections
        self._keys = keys
        self._install = install
        self._index = index
        self._archive = archive
        self._rollout = rollout
        self._settings = settings

    async def check_redis(self, role: Role) -> AsyncIterator[Finding]:
        try:
            found = await health.health(self._connections)
            nodes = await health.info(self._connections)
            archives = bool(self._archive.bucket.url)
            lacks = [
                each
                async for each in probe(
                    self._connections, self._keys, self._settings, role, archives=archives
                )
            ]
        except RelayError as error:
            cause = error.cause if isinstance(error, RedisUnavailable) else None
            yield Finding("fail", error.detail.rstrip("."), _ADVICE[cause])
            return
        versions = {node.get("valkey_version") or node.get("redis_version") or "unknown" for node in nodes}
        yield Finding("ok", f"It answers, with version {', '.join(sorted(versions))}")
        for each in lacks:
            yield each
        if all(each.level != "fail" for each in lacks):
            yield Finding("ok", f"The user has the rights of a {role}")
        if found.evicts:
            yield Finding("fail", "It drops sessions when it is full", "Set maxmemory-policy to noeviction")
        elif all("maxmemory_policy" in node for node in nodes):
            yield Finding("ok", "It never evicts")
        else:
            yield Finding("warn", "It does not tell its eviction policy", "See that this is noeviction")
        yield _persistence(found, nodes)
        if all(each.level != "fail" for each in lacks):
            yield await self._replication(nodes)
            if role == "relay":
                async for each in self._room(found, nodes):
                    yield each

    async def _replication(self, nodes: list[dict[str, str]]) -> Finding:
        if self._settings.min_replicas == 0:
            if any(int(node.get("connected_slaves", 0)) for node in nodes):
                return Finding(
                    "warn", "A failover can lose acknowledged writes", "Leave out --min-replicas 0"
                )
            return Finding("note", "Writes wait for no replica, because of --min-replicas 0")
        in_sync = [each.in_sync for each in await self._connections.replications()]
        fewest, key = min(each.size for each in in_sync), self._keys.shared("probe")
        if fewest < (self._settings.min_replicas or 0):
            text = f"A primary has {fewest} replicas in sync, so every append will fail"
            return Finding("fail", text, "Add replicas, or lower --min-replicas")
        if not any(each.known for each in in_sync):
            return Finding("note", "It has no replicas, so writes wait for none")
        try:  # A hosted Redis may show replicas that WAIT does not count.
            write = ("HSET", key, "probe", 1), ("PEXPIRE", key, 1)
            await self._connections.call("write", slot_of(key), *write, durable=True)
        except RelayError as error:
            return Finding("fail", f"A write fails: {error.detail}", "Look at Redis's replicas")
        if not fewest:
            return Finding(
                "warn", "A primary has no replica in sync, so a write has one copy", "Look at its replicas"
            )
        return Finding("ok", f"Each write waits for {fewest} replicas")

    async def _room(self, found: health.Health, nodes: list[dict[str, str]]) -> AsyncIterator[Finding]:
        await self._install.read()
        oldest_ms = await self._index.oldest_update()
        if oldest_ms and not await self._rollout.is_migrated():
            yield Finding(
                "note", f"Sessions have yet to be migrated to storage format {FORMAT}, which a replica does"
            )
        policy = self._install.policy.with_settings(self._settings, 0).current
        if self._install.archives or policy.retention_ms:
            return
        text, limit = "Nothing expires and there is no archive", found.max_bytes
        limit = limit or min(int(node.get("total_system_memory", 0)) for node in nodes)
        data = sum(int(node.get("used_memory_dataset", 0)) for node in nodes) / len(nodes)
        days = (time.time() - oldest_ms / 1000) / 86400 if oldest_ms else 0
        if limit and data > 0 and days > 0:
            left = max(0, limit - found.used_bytes) / data * days
            text += f". At its growth over the last {days:.2g} days, Redis will be full in {left:,.0f} days"
        else:
            text += ", so Redis will fill up"
        yield Finding("warn", text, "Give the relay --archive or --retention")

    async def check_bucket(self, role: Role) -> AsyncIterator[Finding]:
        bucket, marker, folder = self._archive.bucket, self._archive.marker, f"doctor-{secrets.token_hex(8)}"
        try:
            await marker.in_bucket()
            if role == "relay":
                await bucket.put(f"{folder}/test", b"")
                try:
                    await bucket.sizes(folder)
                finally:
                    await bucket.delete([f"{folder}/test"])
        except (RelayError, ValueError) as error:
            yield Finding("fail", str(error), "Check --archive and its credentials: docs/how-to/archive.md")
            return
        yield Finding(
            "ok", f"{bucket.url} can be read" + ", written, listed and deleted from" * (role == "relay")
        )
        try:
            if (await marker.in_redis())[1] or await marker.in_bucket():
                await marker.require()
                if (standing := await self._archive.ownership.standing()) in (
                    Standing.COPY,
                    Standing.NOT_OWNER,
                ):
                    yield Finding("fail", f"Nothing is archived or erased: {standing.value}", ADVICE)
                else:
                    yield Finding("ok", "It belongs to this Redis")
        except RelayError as error:
            if error.code == "archive_unavailable":  # Trouble with Redis itself has been reported already.
                yield Finding("fail", error.detail)


def _persistence(found: health.Health, nodes: list[dict[str, str]]) -> Finding:
    if not found.persists:
        return Finding(
            "fail", "Its last write to disk failed", "Look at its log, and at the space on its disk"
        )
    if all(node.get("aof_enabled") == "1" for node in nodes):
        return Finding("ok", "It keeps an append-only file")
    advice = "Set appendonly to yes, or your provider's option for that"
    return Finding("warn", "It shows no append-only file, so a restart may lose acknowledged frames", advice)
