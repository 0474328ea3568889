"""The one check in front of every route: where a request comes from, and what its credential allows."""

import inspect
import ipaddress
import re
import time
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Protocol
from urllib.parse import urlsplit

from starlette.requests import Request

from relay.protocol.errors import RelayError
from relay.server.access.access_keys import AccessKeys
from relay.server.access.tokens import Tokens
from relay.server.access.worker_keys import WorkerKeys
from relay.services import grants
from relay.services.grants import Grant
from relay.settings import Settings

Authorize = Callable[[Request], Awaitable[Grant | None] | Grant | None]

# An origin as a browser writes it. Any other form would never match.
_ORIGIN = re.compile(r"(?!https://.*:443$|http://.*:80$)[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")


class Caller(Protocol):
    headers: dict[bytes, bytes]
    subject: str | None

    @property
    def request(self) -> Request: ...

    def query(self, name: str) -> str | None: ...

    async def own_credential(self, scope: str) -> Grant | None: ...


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
        self.keys, self._worker_keys = AccessKeys(settings), WorkerKeys(settings)
        self.anonymous = not (
            authorize or self._tokens.configured or settings.access_keys or settings.worker_keys
        )
        for origin in settings.cors_origin:
            if origin != "*" and not _ORIGIN.fullmatch(origin):
                raise ValueError(
                    "--cors-origin must be * or like https://app.example.com, in lower case and with no "
                    f"path, wildcard or default port, not {origin!r}"
                )

    def check_origin(self, call: Caller, scope: str) -> None:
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

    async def grant(self, call: Caller, scope: str) -> Grant:
        if self.anonymous:
            return grants.EVERYTHING
        grant = None
        if self._authorize:
            given = self._authorize(call.request)
            grant = await given if inspect.isawaitable(given) else given
        if grant is None:
            grant = await call.own_credential(scope) or await self._token(call, scope)
        elif not isinstance(grant, Grant):
            raise TypeError(f"authorize must return a Grant or None, not {type(grant).__name__}")
        call.subject = grant.subject  # The record of a refusal names the subject too.
        if grant.expires_at is not None and time.time() >= grant.expires_at:
            raise RelayError("unauthorized", "the credential has expired")
        grants.require_scope(grant, scope)
        return grant

    async def _token(self, call: Caller, scope: str) -> Grant:
        scheme, _, value = call.headers.get(b"authorization", b"").partition(b" ")
        token = value.strip() if scheme.lower() == b"bearer" else call.headers.get(b"x-acs-bearer-token")
        if token:
            if grant := self._worker_keys.grant(token):
                return grant
            if self._settings.worker_keys and scope == "work" and token.count(b".") != 2:
                raise RelayError("unauthorized", "the token is refused: it is none of the --worker-keys")
            return await self._tokens.verify(token)
        # URLs get logged and cookies get sent by other sites' pages, so these two can only read.
        if ambient := call.query("access_token") or call.request.cookies.get("relay_token"):
            if scope == "read":
                return await self._tokens.verify(ambient.encode())
            raise RelayError(
                "unauthorized", "a token in a cookie or the query can only read; use Authorization"
            )
        raise RelayError("unauthorized", "this needs a credential")


@lru_cache(maxsize=64)
def _host_name(header: bytes) -> str:
    try:
        return urlsplit("//" + header.decode("latin-1")).hostname or ""
    except ValueError:
        return ""
