"""The one check in front of every route: where a request comes from, and what its credential allows."""

import inspect
import ipaddress
import re
import time
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import msgspec
from starlette.requests import Request

from relay.dialects.dataworks import signatures
from relay.protocol.errors import RelayError
from relay.server.access import grants
from relay.server.access.grants import Grant
from relay.server.access.tokens import Tokens
from relay.settings import Settings, read_file
from relay.store import quotas

if TYPE_CHECKING:
    from relay.server.routes.calls import Call

Authorize = Callable[[Request], Awaitable[Grant | None] | Grant | None]

# As a browser spells it; any other spelling would never match.
_ORIGIN = re.compile(r"(?!https://.*:443$|http://.*:80$)[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")


class _AccessKey(msgspec.Struct, forbid_unknown_fields=True):
    id: Annotated[str, msgspec.Meta(pattern=r"^[!-+\--~]+$")]
    secret: Annotated[str, msgspec.Meta(min_length=1)]
    scope: str
    sessions: list[str]
    agents: list[str] | None = None


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or host.endswith(".localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Access:
    def __init__(self, settings: Settings, authorize: Authorize | None) -> None:
        self._settings = settings
        self._authorize = authorize
        self._tokens = Tokens(settings)
        self._keys = _access_keys(settings)
        self.anonymous = not (authorize or self._tokens.configured or settings.access_keys)
        for origin in settings.cors_origin:
            if origin != "*" and not _ORIGIN.fullmatch(origin):
                raise ValueError(
                    "--cors-origin must be * or like https://app.example.com, in lower case and with no "
                    f"path, wildcard or default port, not {origin!r}"
                )

    def check_origin(self, call: "Call", scope: str) -> None:
        """Keep other sites' pages away from what needs no credential, or one that the browser adds itself."""
        host = call.headers.get(b"host", b"")
        if self.anonymous and not self._settings.allow_anonymous and not is_loopback(_host_name(host)):
            # A page can point its own name at 127.0.0.1, and is then of the same origin.
            detail = "this relay has no credentials, so it answers only as localhost (--allow-anonymous)"
            raise RelayError("foreign_origin", detail)
        origin = call.headers.get(b"origin")
        ambient = self.anonymous or (self._authorize is not None and scope not in ("public", "read"))
        if origin is not None and ambient and origin.partition(b"://")[2] != host:
            allowed = self._settings.cors_origin
            if origin.decode("latin-1") not in allowed and not (self.anonymous and "*" in allowed):
                raise RelayError("foreign_origin", "this Origin may not call the relay (--cors-origin)")

    async def grant(self, call: "Call", scope: str) -> Grant:
        if self.anonymous:
            return grants.EVERYTHING
        grant = self._authorize(call.request) if self._authorize else None
        if inspect.isawaitable(grant):
            grant = await grant
        if grant is None:
            grant = await self._credential(call, scope)
        elif not isinstance(grant, Grant):
            raise TypeError(f"authorize must return a Grant or None, not {type(grant).__name__}")
        if grant.expires_at is not None and time.time() >= grant.expires_at:
            raise RelayError("unauthorized", "the credential has expired")
        grants.require_scope(grant, scope)
        return grant

    async def _credential(self, call: "Call", scope: str) -> Grant:
        scheme, _, value = call.headers.get(b"authorization", b"").partition(b" ")
        if scheme == signatures.SCHEME and call.dataworks:
            return await self._signed(call, scope)
        token = value.strip() if scheme.lower() == b"bearer" else call.headers.get(b"x-acs-bearer-token")
        if token:
            return await self._tokens.verify(token)
        # URLs get logged and cookies get sent by other sites' pages, so these two can only read.
        if ambient := call.query("access_token") or call.request.cookies.get("relay_token"):
            if scope == "read":
                return await self._tokens.verify(ambient.encode())
            raise RelayError(
                "unauthorized", "a token in a cookie or the query can only read; use Authorization"
            )
        raise RelayError("unauthorized", "this needs a credential")

    async def _signed(self, call: "Call", scope: str) -> Grant:
        signature = signatures.parse(call.headers, time.time())
        key = self._keys.get(signature.key_id)
        signatures.check(signature, key.secret if key else None, call.scope["query_string"], call.headers)
        assert key is not None
        # The path is not signed, so a request that was made for one action must not pass for another.
        if call.scope["path"].rpartition("/")[2] not in ("", call.headers[b"x-acs-action"].decode("latin-1")):
            raise RelayError("unauthorized", "the signature is refused: it is for another action")
        signatures.check_body(call.headers, await call.body())
        if scope != "read":
            uses, _ = await quotas.count(
                call.replica.store, "signed", signature.digest, 2 * signatures.WINDOW_SECONDS
            )
            if uses > 1:
                raise RelayError("unauthorized", "the signature is refused: it has been used before")
        return Grant(scopes=key.scope.split(), sessions=key.sessions, subject=key.id, agents=key.agents)


@lru_cache(maxsize=64)
def _host_name(header: bytes) -> str:
    try:
        return urlsplit("//" + header.decode("latin-1")).hostname or ""
    except ValueError:
        return ""


def _access_keys(settings: Settings) -> dict[str, _AccessKey]:
    if not settings.access_keys:
        return {}
    try:
        keys = msgspec.json.decode(read_file(settings, "access_keys"), type=list[_AccessKey])
        for key in keys:
            for pattern in key.sessions:
                grants.check_pattern(pattern)
    except (msgspec.DecodeError, RelayError) as error:
        raise ValueError(f"--access-keys: {settings.access_keys}: {error}") from None
    by_id = {key.id: key for key in keys}
    if len(by_id) < len(keys):
        raise ValueError(f"--access-keys: {settings.access_keys}: two keys have the same id")
    if unknown := {scope for key in keys for scope in key.scope.split()} - set(grants.SCOPES):
        raise ValueError(f"--access-keys: {settings.access_keys}: there is no scope {min(unknown)!r}")
    return by_id
