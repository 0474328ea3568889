"""The public keys that an issuer publishes at --jwks-url."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import Any

import httpx2
import jwt
import msgspec

from relay.client.http import http_url
from relay.protocol.errors import RelayError

logger = logging.getLogger("relay.access")

ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")

_FRESH_SECONDS = 300.0
_FETCH_AT_MOST_EVERY = 2.0
_FETCH_SECONDS = 3.0


class _Published(msgspec.Struct):
    keys: list[dict[str, Any]]


class PublicKeys:
    def __init__(self, url: str, on_change: Callable[[], None]) -> None:
        self._url = http_url(url, "--jwks-url must be like https://issuer.example.com/.well-known/jwks.json")
        self._on_change = on_change
        self._published = _Published([])
        self._keys: list[jwt.PyJWK] = []
        self._tried_at = self._fetched_at = -math.inf
        """When the last fetch that is over began, and the last that succeeded."""
        self._fetching: asyncio.Task[None] | None = None

    def keep_fresh(self) -> None:
        """Old keys serve on meanwhile, so that a slow or absent issuer holds up nobody."""
        if self._keys and time.monotonic() > self._fetched_at + _FRESH_SECONDS:
            self._fetch_soon()

    async def named(self, key_id: str | None) -> list[jwt.PyJWK]:
        """The keys with that id; without one, all.

        For an unknown id, this waits for the next fetch. Refusing the id because the last fetch was recent
        would let anyone's made-up id lock out a key that has just been published.
        """
        asked_at = time.monotonic()
        while not (found := [key for key in self._keys if key_id in (None, key.key_id)]):
            if self._fetched_at >= asked_at:
                break
            if self._tried_at >= asked_at:
                raise RelayError("unavailable", "the token's key is not known, and --jwks-url gives no keys")
            await asyncio.shield(self._fetch_soon())
        return found

    async def fetch(self) -> list[jwt.PyJWK]:
        """Raises ValueError."""
        try:
            async with asyncio.timeout(2 * _FETCH_SECONDS):
                # In a thread, since even making a TLS context would hold up the streams.
                response = await asyncio.to_thread(httpx2.get, self._url, timeout=_FETCH_SECONDS)
            if response.status_code != 200:
                raise ValueError(f"it answers {response.status_code}")
            self._adopt(msgspec.json.decode(response.content.decode("utf-8-sig"), type=_Published))
        except (httpx2.HTTPError, OSError, msgspec.DecodeError) as error:
            raise ValueError(str(error) or type(error).__name__) from None
        return self._keys

    def _fetch_soon(self) -> asyncio.Task[None]:
        if self._fetching is None or self._fetching.done():
            self._fetching = asyncio.create_task(self._fetch())
        return self._fetching

    async def _fetch(self) -> None:
        await asyncio.sleep(max(0.0, self._tried_at + _FETCH_AT_MOST_EVERY - time.monotonic()))
        started = time.monotonic()
        try:
            await self.fetch()
            self._fetched_at = started
        except ValueError as error:
            logger.warning("Cannot fetch --jwks-url: %s", error)
        finally:
            self._tried_at = started

    def _adopt(self, published: _Published) -> None:
        """An empty set counts too: that is how an issuer withdraws its last key."""
        if published == self._published:
            return
        self._published, self._keys = published, []
        for fields in published.keys:
            with contextlib.suppress(jwt.PyJWTError, ValueError, TypeError, KeyError):  # Unusable keys.
                key = jwt.PyJWK(fields)
                if key.algorithm_name in ALGORITHMS and key.public_key_use in (None, "sig"):
                    self._keys.append(key)
        self._on_change()
