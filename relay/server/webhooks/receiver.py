"""One signed request to the receiver.

The URL may hold a password or a token, so nothing here quotes it or an exception's text. That is also why
this uses aiohttp: httpx logs each request's URL, and an app that mounts the relay may keep those lines.
"""

import asyncio
import contextlib
import os
import ssl
import urllib.request
from importlib.metadata import version
from typing import Literal, NamedTuple

import aiohttp
import httpx2
import yarl

from relay.retries import parse_retry_after
from relay.server.webhooks.signing import Signer
from relay.settings import Settings

_KEEP_ALIVE_SECONDS = 4  # A server must not close an idle connection just as it is used again.
_MOST_BODY_BYTES, _BODY_SECONDS = 65536, 0.5
_MOST_RETRY_AFTER_SECONDS = 300
_OVERLOADED = (429, 502, 503, 504)


class Attempt(NamedTuple):
    outcome: Literal["delivered", "refused", "unavailable"]
    """A refusal may be about this one webhook. An `unavailable` receiver would take no other either."""
    cause: str = ""
    retry_after: float = 0


class Receiver:
    def __init__(self, settings: Settings) -> None:
        """Raises ValueError for a URL or a secret that cannot work."""
        self._url, self._signer = _parse(settings.webhook), Signer(settings)
        self._timeout = settings.webhook_timeout
        self._session: aiohttp.ClientSession | None = None

    async def post(self, body: bytes) -> Attempt:
        try:
            self._session = self._session or self._open()
            async with asyncio.timeout(self._timeout):
                response = await self._session.post(
                    self._url, data=body, headers=self._signer.headers(body), allow_redirects=False
                )
        except Exception as error:  # Whatever a receiver sends, the webhook is only tried again.
            return Attempt("unavailable", _cause_of(error))
        async with response:
            await _skip_body(response)
        if 200 <= response.status < 300:
            return Attempt("delivered")
        cause = f"it answered {response.status}"
        if response.status in _OVERLOADED:
            seconds = parse_retry_after(response.headers.get("Retry-After", "")) or 0
            return Attempt("unavailable", cause, min(seconds, _MOST_RETRY_AFTER_SECONDS))
        return Attempt("refused", cause + ", and redirects are not followed" * (300 <= response.status < 400))

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    def _open(self) -> aiohttp.ClientSession:
        proxies, scheme = urllib.request.getproxies(), self._url.scheme
        is_direct = urllib.request.proxy_bypass(f"{self._url.host}:{self._url.port}")
        proxy = None if is_direct else proxies.get(scheme) or proxies.get("all")
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0,  # The sender has the limit.
                keepalive_timeout=_KEEP_ALIVE_SECONDS,
                ssl=httpx2.create_ssl_context() if scheme == "https" else True,
            ),
            proxy=proxy if not proxy or "://" in proxy else f"http://{proxy}",
            headers={"Content-Type": "application/json", "User-Agent": f"acp-relay/{version('acp-relay')}"},
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
        )


def _parse(text: str) -> yarl.URL:
    with contextlib.suppress(ValueError):
        url = yarl.URL(text.strip())
        if url.scheme in ("http", "https") and url.host and url.port and len(text.split()) == 1:
            return url
    raise ValueError("--webhook must be an http:// or https:// URL")


async def _skip_body(response: aiohttp.ClientResponse) -> None:
    """The status is all that counts. A short body is read only so that its connection can be used again."""
    with contextlib.suppress(Exception):
        async with asyncio.timeout(_BODY_SECONDS):
            left = _MOST_BODY_BYTES
            while left > 0 and (part := await response.content.readany()):
                left -= len(part)


def _cause_of(error: Exception) -> str:
    match error:
        case TimeoutError():
            return "it did not answer within --webhook-timeout"
        case aiohttp.ClientConnectorDNSError():
            return "its host name was not found"
        case ssl.SSLCertVerificationError():
            return "its certificate is not trusted, has expired or is another host's"
        case aiohttp.ClientSSLError():
            return "the TLS handshake failed"
        case OSError(errno=int(number)) if number > 0:
            return os.strerror(number)
    return type(error).__name__
