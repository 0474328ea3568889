"""Checks regularly whether this Redis may change the bucket, and whether the bucket works."""

import logging
import math
import time

from relay.protocol.errors import RelayError
from relay.store.archive.claims import Standing
from relay.store.archive.ownership import ADVICE, Ownership
from relay.store.bucket import layout
from relay.store.bucket.client import Bucket, BucketError
from relay.store.bucket.marker import Marker
from relay.store.bucket.stats import ArchiveStats
from relay.store.install.install import Install
from relay.store.redis.failures import RedisUnavailable

logger = logging.getLogger("relay")

_RETRY_SECONDS = 2.0


class OwnerCheck:
    def __init__(
        self,
        bucket: Bucket,
        marker: Marker,
        ownership: Ownership,
        install: Install,
        stats: ArchiveStats,
    ) -> None:
        self._bucket = bucket
        self._marker = marker
        self._ownership = ownership
        self._install = install
        self._stats = stats
        self.install_name = ""
        """Empty unless this Redis is known to own the bucket and the bucket is known to work."""
        self._checked_at, self._doubts = -math.inf, 0
        self._last_trouble: object = None

    async def check_if_due(self) -> None:
        period = self._ownership.period
        if time.monotonic() < self._checked_at + (
            period if self.install_name else min(period, _RETRY_SECONDS)
        ):
            return
        was_working, doubts = bool(self.install_name), self._doubts
        self.install_name, self._checked_at = "", time.monotonic()
        try:
            if self._install.set_up:
                # This comes first, because the policy is about to be written to the bucket.
                await self._install.set_up()
            name, standing = await self._marker.agree(), await self._ownership.renew()
            self._stats.is_owner = standing in (Standing.OWNER, Standing.ON_TRIAL)
            self._install.is_only_archived = None if self._stats.is_owner else self._has_objects
            if standing is Standing.ON_TRIAL:
                return
            if standing is not Standing.OWNER:
                return self.report(f"{standing.value}. {ADVICE}", is_up=True)
            if not was_working:  # A missing permission is reported now, and not at the first delete.
                await self._bucket.put(layout.PROBE, b"")
                await self._bucket.sizes(layout.home_of(""))
                await self._bucket.delete([layout.PROBE])
        except RelayError as error:
            return self.report(error)
        self.install_name = name if doubts == self._doubts else ""
        self.report("")

    def doubt(self, *, check_now: bool = False) -> None:
        """Suspend archiving until the next check: after trouble, the Redis that answers may be a backup."""
        self.install_name, self._doubts = "", self._doubts + 1
        self._checked_at = -math.inf if check_now else self._checked_at

    def report(self, trouble: RelayError | str, *, is_up: bool = False) -> None:
        # An outage is logged once, though its text may change with every try.
        kind = type(trouble) if isinstance(trouble, BucketError | RedisUnavailable) else str(trouble)
        if kind != self._last_trouble and trouble:
            logger.error("Nothing is archived or erased: %s", trouble)
        elif kind != self._last_trouble:
            logger.info("Archiving to %s", self._bucket.url)
        self._last_trouble, self._stats.up = kind, is_up or not trouble

    async def _has_objects(self, session: str) -> bool:
        return bool(await self._bucket.sizes(layout.home_of(session)))
