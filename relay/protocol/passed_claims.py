"""How a turn's claims reach its worker: as `_meta.relay.claims` in the `params` of the prompt that it reads.

The log's own copy of the prompt never has them.
"""

from typing import Any

from relay.protocol.jsontext import loads, member


def with_claims(params: object, claims: bytes | str | None) -> dict[str, Any]:
    """A prompt's `params`, with the claims that the session's state has for its turn, and no others."""
    take_from(found := _object(params))  # A publisher may have recorded a prompt with claims of its own.
    if claims:
        meta = found["_meta"] = _object(found.get("_meta"))
        meta["relay"] = _object(meta.get("relay")) | {"claims": loads(claims)}
    return found


def take_from(params: dict[str, Any]) -> dict[str, Any]:
    """Remove the claims, so that nothing passes them on or stores them along with the prompt."""
    ours = _object(member(params, "_meta", "relay"))
    if "claims" not in ours:
        return {}
    claims = ours.pop("claims")
    if not ours:
        del params["_meta"]["relay"]
    if not params["_meta"]:
        del params["_meta"]
    return _object(claims)


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
