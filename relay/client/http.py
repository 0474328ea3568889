"""Sends HTTP requests to a relay with a token, and raises the relay's error responses as RelayError."""

import contextlib
import inspect
import ssl
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import httpx2

from relay.protocol.errors import RelayError
from relay.protocol.names import check_name
from relay.settings import LOCAL_URL, Settings, read_file

if TYPE_CHECKING:
    from relay.client.lean_http import LeanClient

Token = str | Callable[[], str | Awaitable[str]] | None
"""A token, or a function that gives a fresh one. The function may be async."""

Send = Callable[[dict[str, str]], Awaitable[tuple[int, bytes]]]
"""Sends a request with these credentials, and returns the response's status and body."""

_TIMEOUT = 15.0
_MOST_LEAN_BYTES = 512 * 1024  # aiohttp warns of a body that is much larger.


def token_of(settings: Settings) -> Token:
    if settings.token_file and not settings.token:
        return lambda: read_file(settings, "token_file").partition("\n")[0].strip()
    return settings.token or None


def http_url(text: str, error_message: str) -> httpx2.URL:
    """Raises `error_message` in place of httpx's own error, which may quote a secret from the URL."""
    with contextlib.suppress(httpx2.InvalidURL):
        if (url := httpx2.URL(text)).scheme in ("http", "https") and url.host:
            return url
    raise ValueError(error_message)


def path_step(name: str) -> str:
    """Percent-encode one segment of a path. Dots are encoded too, or the name `..` would mean the parent."""
    return quote(name, safe="").replace(".", "%2E")


def session_path(session: str, rest: str = "") -> str:
    return f"v1/sessions/{path_step(check_name(session))}{rest}"


class Api:
    def __init__(self, url: str, token: Token = None, *, timeout: float = _TIMEOUT) -> None:
        base = http_url(url or LOCAL_URL, f"a relay's URL is like {LOCAL_URL}")
        self.name = f"{base.scheme}://{base.netloc.decode()}"
        self.can_refresh = callable(token)
        self.client = httpx2.AsyncClient(
            base_url=base,
            timeout=httpx2.Timeout(timeout, connect=5, pool=None),
            limits=httpx2.Limits(max_connections=32, max_keepalive_connections=32),
            # Loading the trusted certificates holds the event loop for 30 ms, and plain HTTP needs none.
            verify=base.scheme == "https" or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        )
        self._lean: LeanClient | None = None
        self._source = token
        self._token = token if isinstance(token, str) else None

    async def credentials(self) -> dict[str, str]:
        if self._token is None and callable(self._source):
            token = self._source()
            self._token = await token if inspect.isawaitable(token) else token
        if self._token and not (self._token.isascii() and self._token.strip().isprintable()):
            raise RelayError("unauthorized", "the token has characters that no token has")
        return {"Authorization": f"Bearer {self._token.strip()}"} if self._token else {}

    def forget_token(self) -> None:
        if self.can_refresh:
            self._token = None

    async def call(
        self, method: str, path: str, *, headers: dict[str, str] | None = None, **options: Any
    ) -> bytes:
        """Returns the response's body. `options` are httpx's."""

        async def send(credentials: dict[str, str]) -> tuple[int, bytes]:
            response = await self.client.request(
                method, path, headers=credentials | (headers or {}), **options
            )
            return response.status_code, response.content

        return await self._authorized(send)

    async def stream_bytes(self, path: str, query: dict[str, str]) -> AsyncGenerator[bytes]:
        """A body of any size, as it comes. Raises `unavailable` if it is cut short."""
        try:
            request = self.client.stream("GET", path, params=query, headers=await self.credentials())
            async with request as response:
                if not response.is_success:
                    self.forget_token()
                    await response.aread()
                    raise self.refusal(response)
                async for piece in response.aiter_bytes():
                    yield piece
        except httpx2.RemoteProtocolError:
            detail = "the download was cut short; the relay's log may have the cause. Run it again"
            raise RelayError("unavailable", detail) from None
        except httpx2.RequestError as error:
            raise self.unreachable(error) from None

    def prepare_to_call_often(self) -> None:
        from relay.client.lean_http import LeanClient  # It is slow to import, and only writers need it.

        if LeanClient.can_reach(self.client.base_url):
            self._lean = LeanClient(self.client.base_url)

    async def call_often(
        self, method: str, path: str, content: bytes, headers: dict[str, str], timeout: float
    ) -> bytes:
        """Like `call`, for less CPU. The path must be percent-encoded already."""
        if (lean := self._lean) is None or len(content) > _MOST_LEAN_BYTES:
            return await self.call(method, path, content=content or None, headers=headers, timeout=timeout)
        return await self._authorized(
            lambda credentials: lean.request(method, path, content, credentials | headers, timeout)
        )

    async def _authorized(self, send: Send) -> bytes:
        """If a token from a function is refused, this tries a new one, once."""
        for last_try in (not self.can_refresh, True):
            try:
                status, body = await send(await self.credentials())
            except httpx2.RequestError as error:
                raise self.unreachable(error) from None
            if 200 <= status < 300:
                return body
            if status != 401 or last_try:
                break
            self.forget_token()
        raise self.refusal(httpx2.Response(status, content=body))

    def unreachable(self, error: Exception) -> RelayError:
        return RelayError(
            "unavailable", f"cannot reach the relay at {self.name}: {str(error) or type(error).__name__}"
        )

    def not_a_relay(self, what: str = "does not answer like a relay") -> RelayError:
        return RelayError("bad_request", f"{self.name} {what}")

    def refusal(self, response: httpx2.Response) -> RelayError:
        try:
            problem = response.json()
            return RelayError(str(problem["code"]), str(problem["detail"]))
        except (ValueError, KeyError, TypeError):  # The response is a proxy's, and not the relay's.
            what = f"answered {response.status_code} {response.reason_phrase}"
            if response.is_server_error or response.status_code in (408, 429):
                return RelayError("unavailable", f"{self.name} {what}")
            if response.status_code == 413:
                return RelayError("too_large", f"{self.name} {what}")
            return self.not_a_relay(what)

    async def close(self) -> None:
        await self.client.aclose()
        if self._lean:
            await self._lean.close()
