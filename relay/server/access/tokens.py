"""JSON Web Tokens: minting them, and turning them into grants."""

import hashlib
import math
import time
from collections.abc import Sequence
from typing import Any

import jwt
import msgspec
from jwt.utils import base64url_encode

from relay.findings import Finding
from relay.protocol.errors import RelayError
from relay.server.access import jwks
from relay.server.access.claims import Claims
from relay.services.grants import Grant
from relay.settings import Settings, read_file

MIN_SECRET_BYTES = 32
_REMEMBERED_TOKENS = 20_000
_CLOCK_SKEW_SECONDS = 10
_OWN = Claims(Settings())


def secrets(settings: Settings) -> list[str]:
    lines = read_file(settings, "jwt_secret_file").splitlines() if settings.jwt_secret_file else []
    found = [*settings.jwt_secret, *filter(None, map(str.strip, lines))]
    if settings.jwt_secret_file and not lines:
        raise ValueError(f"--jwt-secret-file: {settings.jwt_secret_file} is empty")
    if any(len(secret.encode()) < MIN_SECRET_BYTES for secret in found):
        raise ValueError(
            f"--jwt-secret must have {MIN_SECRET_BYTES} bytes or more; try `openssl rand -hex 32`. "
            "In RELAY_JWT_SECRET, a space separates two secrets"
        )
    try:
        for secret in found:
            jwt.get_algorithm_by_name("HS256").prepare_key(secret)
    except jwt.InvalidKeyError:
        raise ValueError("--jwt-secret must be random text; a public key belongs behind --jwks-url") from None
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
        raise ValueError("a token needs the relay's secret, in RELAY_JWT_SECRET or --jwt-secret-file")
    claims = {"exp": math.ceil(time.time() + ttl), "scope": " ".join(scopes), "sessions": list(sessions)}
    optional = {"sub": subject, "iss": settings.jwt_issuer, "aud": settings.jwt_audience}
    claims |= {name: value for name, value in optional.items() if value}
    return jwt.encode(claims if agents is None else claims | {"agents": list(agents)}, keys[0], "HS256")


def missing_for_jwks(settings: Settings) -> Finding | None:
    """A provider signs the tokens of other apps, and often of other tenants, with the same keys."""
    needed = {
        "--jwt-issuer with the tokens' iss claim": settings.jwt_issuer,
        "--jwt-audience with their aud claim or, if they have none, client_id or azp": settings.jwt_audience,
    }
    if not settings.jwks_url or all(needed.values()):
        return None
    return Finding(
        "fail",
        "--jwks-url needs an issuer and an audience, or it would admit tokens that were made for other apps",
        f"Add {' and '.join(flag for flag, value in needed.items() if not value)}. See docs/how-to/access.md",
    )


class Tokens:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._secrets, self._claims = [*map(_prepared, secrets(settings))], Claims(settings)
        self.configured = bool(self._secrets or settings.jwks_url)
        if not self.configured and any(
            (settings.jwt_issuer, settings.jwt_audience, settings.jwt_sessions, settings.jwt_default_scope)
        ):
            raise ValueError(
                "--jwt-issuer, --jwt-audience, --jwt-sessions and --jwt-default-scope need --jwt-secret or "
                "--jwks-url"
            )
        if settings.jwt_pass_claim and not self.configured:
            raise ValueError("--jwt-pass-claim needs --jwt-secret or --jwks-url")
        if missing := missing_for_jwks(settings):
            raise ValueError(str(missing))
        # Checking a signature costs as much as the rest of an append. A withdrawn key empties this.
        self._verified: dict[bytes, Grant] = {}
        self._public = jwks.PublicKeys(settings.jwks_url, self._verified.clear) if settings.jwks_url else None

    async def verify(self, token: bytes) -> Grant:
        """The caller checks `expires_at`, since a grant is remembered past it."""
        if self._public:
            self._public.keep_fresh()
        digest = hashlib.blake2s(token).digest()
        if (grant := self._verified.get(digest)) is None:
            grant = await self._decode(token)
            if len(self._verified) >= _REMEMBERED_TOKENS:
                self._verified.clear()
            self._verified[digest] = grant
        return grant

    async def _decode(self, token: bytes) -> Grant:
        try:
            for key in await self._keys(token):
                try:
                    claims = self._check(token, key)
                except (jwt.InvalidSignatureError, jwt.InvalidAlgorithmError):
                    continue
                # What `relay token` and a backend mint keeps its meaning beside an identity provider.
                is_own = key in self._secrets and claims.keys() >= {"scope", "sessions"}
                return (_OWN if is_own else self._claims).grant(claims, self._settings.jwt_pass_claim)
        except jwt.InvalidIssuerError:
            raise _refused("its iss claim is not --jwt-issuer") from None
        except jwt.MissingRequiredClaimError as error:
            raise _refused(f"it has no {error.claim} claim") from None
        except jwt.exceptions.InvalidSubjectError:
            raise _refused("its sub claim is not a string") from None
        except jwt.ImmatureSignatureError:
            raise _refused("it is not valid yet") from None
        except msgspec.ValidationError as error:
            raise _refused(f"its claims are wrong: {error}") from None
        except (jwt.PyJWTError, ValueError, TypeError, RecursionError, OverflowError):
            raise _refused("it is malformed") from None
        raise _refused("no configured key has signed it")

    def _check(self, token: bytes, key: jwt.PyJWK) -> dict[str, Any]:
        claims = jwt.decode(
            token,
            key,
            [key.algorithm_name],
            issuer=self._settings.jwt_issuer or None,
            # An issuer's clock may be ahead of ours. The leeway is for `nbf` alone, and `iat` only informs.
            leeway=_CLOCK_SKEW_SECONDS,
            options={"require": ["exp"], "verify_exp": False, "verify_iat": False, "verify_aud": False},
        )
        self._check_audience(claims)
        return claims

    def _check_audience(self, claims: dict[str, Any]) -> None:
        """A token that names an audience is for that one, whichever client has asked for it."""
        audience = self._settings.jwt_audience
        if named := claims.get("aud"):
            if not audience or audience not in (named if isinstance(named, list) else [named]):
                raise _refused("its aud claim does not name --jwt-audience")
        elif audience and audience not in (claims.get("client_id"), claims.get("azp")):
            raise _refused("it has no aud claim, and neither its client_id nor its azp is --jwt-audience")

    async def _keys(self, token: bytes) -> Sequence[jwt.PyJWK]:
        """Each key has one algorithm, so that a token cannot choose how it is checked."""
        if self._public is None:
            return self._secrets
        header = jwt.get_unverified_header(token)
        if (algorithm := header.get("alg")) == "HS256":
            return self._secrets
        if algorithm not in jwks.ALGORITHMS:
            return []
        return [key for key in await self._public.named(header.get("kid")) if key.algorithm_name == algorithm]


def _prepared(secret: str) -> jwt.PyJWK:
    """Given text, PyJWT would examine it anew for each token."""
    return jwt.PyJWK({"kty": "oct", "k": base64url_encode(secret.encode()).decode()}, "HS256")


def _refused(why: str) -> RelayError:
    """Never quotes the token."""
    return RelayError("unauthorized", f"the token is refused: {why}")
