"""JSON Web Tokens: minting them, and turning them into grants."""

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from typing import Any

import httpx2
import jwt
import msgspec

from relay.protocol.errors import RelayError
from relay.server.grants import Grant
from relay.settings import Settings, read_file

logger = logging.getLogger("relay.access")

MIN_SECRET_BYTES = 32
# Fixed, and apart for secrets and public keys, so that a token cannot choose how it is checked.
_PUBLIC_ALGORITHMS = (
    "RS256",
    "RS384",
    "RS512",
    "PS256",
    "PS384",
    "PS512",
    "ES256",
    "ES384",
    "ES512",
    "EdDSA",
)
_KEYS_FRESH_SECONDS = 300.0
_FETCH_AT_MOST_EVERY = 5.0
_REMEMBERED_TOKENS = 20_000


class _Claims(msgspec.Struct):
    exp: float
    scope: str
    sessions: list[str]
    sub: str | None = None
    agents: list[str] | None = None


def secrets(settings: Settings) -> list[str]:
    lines = read_file(settings, "jwt_secret_file").splitlines() if settings.jwt_secret_file else []
    found = [*settings.jwt_secret, *filter(None, map(str.strip, lines))]
    if settings.jwt_secret_file and not lines:
        raise ValueError(f"--jwt-secret-file: {settings.jwt_secret_file} is empty")
    if any(len(secret.encode()) < MIN_SECRET_BYTES for secret in found):
        raise ValueError(
            f"--jwt-secret must have {MIN_SECRET_BYTES} bytes or more; try `openssl rand -hex 32`"
        )
    return found


def mint(
    settings: Settings,
    scopes: Sequence[str],
    sessions: Sequence[str],
    ttl: float,
    subject: str | None = None,
    agents: Sequence[str] | None = None,
) -> str:
    if not (keys := secrets(settings)):
        raise ValueError("a token needs --jwt-secret or --jwt-secret-file")
    claims = {"exp": math.ceil(time.time() + ttl), "scope": " ".join(scopes), "sessions": list(sessions)}
    optional = {"sub": subject, "agents": agents, "iss": settings.jwt_issuer, "aud": settings.jwt_audience}
    return jwt.encode(claims | {name: value for name, value in optional.items() if value}, keys[0], "HS256")


class Tokens:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._secrets = secrets(settings)
        self.configured = bool(self._secrets or settings.jwks_url)
        if settings.jwks_url and not settings.jwks_url.startswith(("https://", "http://")):
            raise ValueError("--jwks-url must start with https:// or http://")
        # Checking a signature costs as much as the rest of an append.
        self._verified: dict[bytes, Grant] = {}
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._published: object = None
        self._fetched_at = self._tried_at = -math.inf
        self._fetching: asyncio.Task[None] | None = None

    async def verify(self, token: bytes) -> Grant:
        if self._keys and time.monotonic() > self._fetched_at + _KEYS_FRESH_SECONDS:
            self._fetch_soon()
        if (grant := self._verified.get(token)) is None:
            grant = await self._decode(token)
            if len(self._verified) >= _REMEMBERED_TOKENS:
                self._verified.clear()
            self._verified[token] = grant
        if time.time() >= (grant.expires_at or 0):
            raise _refused("it has expired")
        return grant

    async def _decode(self, token: bytes) -> Grant:
        try:
            header = jwt.get_unverified_header(token)
            keys: Sequence[Any] = (
                self._secrets if header.get("alg") == "HS256" else await self._public_key(header)
            )
            for key in keys:
                try:
                    claims = msgspec.convert(self._check(token, key), _Claims)
                except jwt.InvalidSignatureError:
                    continue
                return Grant(
                    scopes=tuple(claims.scope.split()),
                    sessions=tuple(claims.sessions),
                    subject=claims.sub,
                    agents=claims.agents,
                    expires_at=claims.exp,
                )
        except jwt.ExpiredSignatureError:
            raise _refused("it has expired") from None
        except (jwt.InvalidIssuerError, jwt.InvalidAudienceError, jwt.MissingRequiredClaimError) as error:
            raise _refused(str(error)) from None
        except jwt.ImmatureSignatureError:
            raise _refused("it is not valid yet") from None
        except msgspec.ValidationError as error:
            raise _refused(f"its claims are wrong: {error}") from None
        except (jwt.PyJWTError, ValueError, RecursionError, OverflowError):
            raise _refused("it is malformed") from None
        raise _refused("no configured key has signed it")

    def _check(self, token: bytes, key: str | jwt.PyJWK) -> dict[str, Any]:
        return jwt.decode(
            token,
            key,
            ["HS256" if isinstance(key, str) else key.algorithm_name],
            issuer=self._settings.jwt_issuer or None,
            audience=self._settings.jwt_audience or None,
            # `iat` only informs, and an issuer's clock may be ahead of ours.
            options={"require": ["exp"], "verify_iat": False},
        )

    async def _public_key(self, header: dict[str, Any]) -> list[jwt.PyJWK]:
        algorithm, key_id = header.get("alg"), header.get("kid")
        if not self._settings.jwks_url or algorithm not in _PUBLIC_ALGORITHMS:
            return []
        if key_id not in self._keys:
            if fetching := self._fetch_soon():
                await asyncio.shield(fetching)
            if key_id not in self._keys and self._fetched_at < self._tried_at:
                raise RelayError(
                    "unavailable", "the token's key is not known, and --jwks-url does not answer"
                )
        key = self._keys.get(key_id)
        return [key] if key and key.algorithm_name == algorithm else []

    def _fetch_soon(self) -> asyncio.Task[None] | None:
        if self._fetching is None and time.monotonic() > self._tried_at + _FETCH_AT_MOST_EVERY:
            self._tried_at = time.monotonic()
            self._fetching = asyncio.create_task(self._fetch())
        return self._fetching

    async def _fetch(self) -> None:
        try:
            # In a thread, since even making a TLS context would hold up the streams.
            response = await asyncio.to_thread(httpx2.get, self._settings.jwks_url, timeout=3)
            published = response.raise_for_status().json()
            if published != self._published:
                keys = jwt.PyJWKSet.from_dict(published).keys
                self._keys = {key.key_id: key for key in keys if key.algorithm_name in _PUBLIC_ALGORITHMS}
                self._published = published
                self._verified.clear()  # a key may have been withdrawn
            self._fetched_at = time.monotonic()
        except (httpx2.HTTPError, jwt.PyJWTError, ValueError, AttributeError, TypeError) as error:
            logger.warning("Cannot fetch --jwks-url: %s", type(error).__name__)
        finally:
            self._fetching = None


def _refused(why: str) -> RelayError:
    """Never quotes the token."""
    return RelayError("unauthorized", f"the token is refused: {why}")
