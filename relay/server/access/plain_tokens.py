"""The fast path for the usual token: signed with one of the secrets, with the usual header, and valid.

PyJWT takes a sixth of the CPU that a returning reader costs. This accepts only what PyJWT would, and refuses
nothing: any other token goes to PyJWT, which has the last word. A test holds the two to the same result.
"""

import base64
import hmac
import time
from collections.abc import Sequence
from typing import Any

import msgspec


def _encode(data: bytes) -> bytes:
    return base64.urlsafe_b64encode(data).rstrip(b"=")


_HEADERS = frozenset(
    map(_encode, (b'{"alg":"HS256","typ":"JWT"}', b'{"typ":"JWT","alg":"HS256"}', b'{"alg":"HS256"}'))
)


def plain_claims(token: bytes, signers: Sequence[hmac.HMAC], issuer: str | None) -> dict[str, Any] | None:
    """The claims, or None if PyJWT must decide. The caller checks `aud`, and the time of `exp`."""
    signed, _, signature = token.rpartition(b".")
    header, _, payload = signed.partition(b".")
    if header not in _HEADERS or not _is_signed(signed, signature, signers):
        return None
    try:
        text = base64.urlsafe_b64decode(payload + b"==")
        claims = msgspec.json.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    is_plain = (
        _encode(text) == payload
        and type(claims) is dict
        and claims.get("exp") is not None
        and type(not_before := claims.get("nbf", 0)) is int
        and not_before <= time.time()
        and type(claims.get("sub", "")) is type(claims.get("jti", "")) is str
        and (not issuer or claims.get("iss") == issuer)
    )
    return claims if is_plain else None


def _is_signed(signed: bytes, signature: bytes, signers: Sequence[hmac.HMAC]) -> bool:
    for signer in signers:
        (copy := signer.copy()).update(signed)  # A copy costs less than setting a key up.
        if hmac.compare_digest(_encode(copy.digest()), signature):
            return True
    return False
