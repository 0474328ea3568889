"""Keeping a claim to the bucket, and taking one. `claims.py` has the rules."""

import asyncio
import contextlib
import secrets
import socket

import msgspec

from relay.protocol.errors import RelayError
from relay.settings import Settings, milliseconds
from relay.store.archive import claims
from relay.store.archive.backlog import Backlog
from relay.store.archive.claims import Claim, Owner, Place, Standing
from relay.store.bucket.client import Bucket
from relay.store.bucket.contents import (
    has_sessions,
)
from relay.store.bucket.layout import OWNER
from relay.store.install.install import Install
from relay.store.redis.connections import Connections
from relay.store.redis.documents import Document
from relay.store.redis.health import run_id
from relay.store.redis.keys import Keys, slot_of

ADVICE = "If it is to take over, run `relay archive restore` or `relay archive adopt`"

_LEAST_PERIOD_SECONDS = 0.5
_LONG_SILENT = 3  # An owner is not watched if it has missed this many renewals.


class Ownership:
    def __init__(
        self,
        connections: Connections,
        keys: Keys,
        bucket: Bucket,
        install: Install,
        backlog: Backlog,
        settings: Settings,
    ) -> None:
        self.period = max(_LEAST_PERIOD_SECONDS, settings.lease / 3)
        self._connections, self._bucket, self._install, self._backlog = connections, bucket, install, backlog
        self._slot = slot_of(keys.shared("archive"))
        self._claim = Document(connections, keys.shared("archive"), "claim", Claim)
        self._addresses: tuple[str, ...] = ()

    async def renew(self) -> Standing:
        """A replica calls this once in a period, and changes the bucket only while it is the owner."""
        owner, place = await self.in_bucket(), await self._place()
        before, now = await self._claim.read()
        is_free = not before.generation and (owner is None or await self._is_abandoned(owner, now))
        if owner and claims.is_behind(before, owner) and not before.is_lost:
            await self._install.note_restore(owner.renewed_at)

        def change(claim: Claim, now: int) -> Claim:
            if is_free and not claim.generation:
                return claims.take_over(claim, owner, place, now, secrets.token_hex(8))
            return claims.review(claim, owner, place, now, milliseconds(self.period))

        claim = await self._claim.update(change)
        await self._install.note_compared()
        standing = claims.standing(claim, place)
        is_published = owner and (owner.generation, owner.renewed_at) == (claim.generation, claim.renewed_at)
        if standing is Standing.OWNER and not is_published:
            await self._publish(claim)
        return standing

    async def standing(self) -> Standing:
        """What `renew` would find. This changes nothing."""
        owner, place = await self.in_bucket(), await self._place()
        claim, now = await self._claim.read()
        if owner is None and not claim.generation:
            return Standing.OWNER
        return claims.standing(claims.review(claim, owner, place, now, milliseconds(self.period)), place)

    async def evict(self, *, force: bool) -> bool:
        """Leave the bucket with no owner and return True. If this Redis is the owner, only return False.

        Without `force`, this raises ValueError if another owner is alive.
        """
        if (owner := await self.in_bucket()) is None:
            return await self.standing() is not Standing.OWNER
        if await self.standing() is Standing.OWNER:
            return False
        is_alive = await self._is_alive(owner)
        if await self.standing() is Standing.OWNER:  # This Redis's own replicas have completed its trial.
            return False
        if is_alive and not force:
            raise ValueError(
                f"another Redis owns {self._bucket.url}, and its replicas are running. Stop them first, "
                "or give this Redis a copy of the bucket. --force takes the bucket from them"
            )
        # A living owner may overwrite the first write, and needs time to notice it.
        for _ in range(1 + is_alive):
            nobody = msgspec.structs.replace(owner, generation=secrets.token_hex(8))
            await self._bucket.put(OWNER, msgspec.json.encode(nobody))
            await asyncio.sleep(is_alive * owner.patience_ms / 1000)
        return True

    async def take(self, whole_until: int) -> None:
        owner, place, generation = await self.in_bucket(), await self._place(), secrets.token_hex(8)
        claim = await self._claim.update(
            lambda old, now: claims.take_over(old, owner, place, now, generation, whole_until)
        )
        await self._publish(claim)

    async def in_redis(self) -> tuple[Claim, int]:
        """Redis's claim, and Redis's time in ms."""
        return await self._claim.read()

    async def in_bucket(self) -> Owner | None:
        data = await self._bucket.get(OWNER)
        try:
            return None if data is None else msgspec.json.decode(data.decode("utf-8-sig"), type=Owner)
        except ValueError as error:
            raise RelayError(
                "archive_unavailable", f"{self._bucket.url}/{OWNER} is damaged: {error}"
            ) from None

    async def _publish(self, claim: Claim) -> None:
        await self._install.read()
        period_ms, whole_until = milliseconds(self.period), await self._backlog.whole_until()
        owner = Owner(claim.generation, claim.renewed_at, period_ms, whole_until, self._install.policy)
        await self._bucket.put(OWNER, msgspec.json.encode(owner))

    async def _is_alive(self, owner: Owner) -> bool:
        if _is_long_silent(owner, (await self._claim.read())[1]):
            return False
        await asyncio.sleep(owner.patience_ms / 1000)
        return await self.in_bucket() != owner

    async def _is_abandoned(self, owner: Owner, now: int) -> bool:
        """Whether the owner is long silent and the bucket has no sessions, so a takeover loses nothing."""
        return _is_long_silent(owner, now) and not await has_sessions(self._bucket)

    async def _place(self) -> Place:
        server = await run_id(self._connections, self._slot)
        self._addresses = self._addresses or await self._find_addresses()
        return Place(self._addresses, server)

    async def _find_addresses(self) -> tuple[str, ...]:
        if self._bucket.is_beside_redis:  # Redis and the bucket move together, with their data folder.
            return ("embedded",)
        address = self._connections.address
        is_socket = "path" in address.options
        names = [
            address.name((host if is_socket else await _qualified(host), port))
            for host, port in address.seeds
        ]
        return tuple(f"{name}/{address.service}/{address.database}" for name in names)


async def _qualified(host: str) -> str:
    """The host with the domain that the resolver adds.

    The domain distinguishes `redis` in one Kubernetes namespace from `redis` in another. An alias is not
    followed, since a hosted service points its name elsewhere at each failover.
    """
    with contextlib.suppress(OSError, UnicodeError):
        found = await asyncio.get_running_loop().getaddrinfo(host, None, flags=socket.AI_CANONNAME)
        if (name := found[0][3].rstrip(".")).startswith(host + "."):
            return name
    return host


def _is_long_silent(owner: Owner, now: int) -> bool:
    return now > owner.renewed_at + _LONG_SILENT * owner.patience_ms
