"""A token's claims as a grant, whichever way its issuer names them."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any
from urllib.parse import quote

import msgspec

from relay.protocol import names
from relay.services.grants import SCOPES, Grant
from relay.settings import Settings

_CLAIM = re.compile(r"\{([^{}]+)\}")
# What could end a claim's part of an id, start an escape, or be no part of an id at all.
_UNSAFE = re.compile(r"[:%/{}*\s\x00-\x1f\x7f-\x9f\ud800-\udfff]")


_MISSING = object()
_SCOPES = frozenset(SCOPES)
_NonEmpty = Annotated[str, msgspec.Meta(min_length=1)]
_Strings = list[str]
_Words = str | _Strings


class _StandardClaims(msgspec.Struct):
    exp: float
    sub: str | None = None
    agents: list[str] | None = None


class Claims:
    def __init__(self, settings: Settings) -> None:
        """Raises ValueError for an unknown scope, or a template that could cover another user's sessions."""
        self._scope_claims, self._prefix = settings.jwt_scope_claim or ("scope",), settings.jwt_scope_prefix
        self._sessions_claim, self._template = settings.jwt_sessions_claim, settings.jwt_sessions
        self._default_scopes = tuple(" ".join(settings.jwt_default_scope).replace(",", " ").split())
        if unknown := set(self._default_scopes) - set(SCOPES):
            raise ValueError(f"--jwt-default-scope: there is no scope {min(unknown)!r}")
        pattern = _CLAIM.sub("\0", self._template)
        if pattern not in ("", "*") and "\0" not in pattern:  # A shell may have expanded ${sub}.
            raise ValueError("--jwt-sessions must be like {sub}:*, with a claim, or * to share all sessions")
        if pattern and (re.search("\0[^:]", pattern) or not names.can_match(pattern.replace("\0", "x"))):
            raise ValueError(
                "--jwt-sessions must be like {sub}:*, with a colon after each claim: "
                "without it, ann would get the sessions of anna"
            )

    def grant(self, claims: Mapping[str, Any], passed: Sequence[str] = ()) -> Grant:
        """`passed` names the claims for the agent. Raises msgspec.ValidationError."""
        standard = msgspec.convert(claims, _StandardClaims)
        if not math.isfinite(standard.exp):
            raise msgspec.ValidationError("its exp claim is not a time")
        scopes = self._scopes(claims)
        return Grant(
            scopes=scopes,
            # A worker's rights come from its pools and its claims on turns, so it needs no sessions.
            sessions=() if _SCOPES.intersection(scopes) == {"work"} else self._sessions(claims),
            subject=standard.sub,
            agents=standard.agents,
            expires_at=standard.exp,
            claims={name: _find(claims, name) for name in passed if _has(claims, name)} or None,
        )

    def _scopes(self, claims: Mapping[str, Any]) -> tuple[str, ...]:
        given = [_typed(claims, name, _Words) for name in self._scope_claims if _has(claims, name)]
        if not (given or self._default_scopes):
            raise msgspec.ValidationError(f"it has no `{'` or `'.join(self._scope_claims)}` claim")
        words = [word for each in given for word in (each.split() if isinstance(each, str) else each)]
        scopes = tuple(word.removeprefix(self._prefix) for word in words if word.startswith(self._prefix))
        # Providers add scopes of their own, such as `openid`, which say nothing about the relay.
        return self._default_scopes if _SCOPES.isdisjoint(scopes) else scopes

    def _sessions(self, claims: Mapping[str, Any]) -> tuple[str, ...]:
        if _has(claims, self._sessions_claim) or not self._template:
            return tuple(_typed(claims, self._sessions_claim, _Strings))
        return (_CLAIM.sub(lambda match: _escaped(_typed(claims, match[1], _NonEmpty)), self._template),)


def _find(claims: Mapping[str, Any], name: str) -> object:
    """A claim, or what lies at a dotted path. A name may hold dots, as a URL does. The longest wins."""
    if name in claims:
        return claims[name]
    head = name
    while head := head.rpartition(".")[0]:
        inner = claims.get(head)
        if isinstance(inner, dict) and (found := _find(inner, name[len(head) + 1 :])) is not _MISSING:
            return found
    return _MISSING


def _has(claims: Mapping[str, Any], name: str) -> bool:
    return _find(claims, name) is not _MISSING


def _typed(claims: Mapping[str, Any], name: str, kind: Any) -> Any:
    if (value := _find(claims, name)) is _MISSING:
        raise msgspec.ValidationError(f"it has no `{name}` claim")
    if kind is _Words and type(value) is str:  # msgspec would take long to examine a union anew.
        return value
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise msgspec.ValidationError(f"{error} - at `$.{name}`") from None


def _escaped(value: str) -> str:
    """No two values give the same text."""
    return _UNSAFE.sub(lambda match: quote(match[0], safe="", errors="surrogatepass"), value)
