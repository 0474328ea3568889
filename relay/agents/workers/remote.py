"""`RemoteWork`: a worker's `Work` through a relay's URL. Any replica serves any of these requests."""

import math
import time
from collections.abc import Awaitable, Sequence
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec

from relay.agents.publishing.batcher import AppendBatcher, request_timeout
from relay.client.http import Api, Send, Token, path_step, token_of
from relay.protocol import jsontext
from relay.protocol.errors import RelayError
from relay.protocol.files import BINARY, FileContent
from relay.protocol.options import Config, Offer, Value
from relay.protocol.turns import MarkedFrame
from relay.protocol.work import (
    MAX_HISTORY_TURNS,
    POLL_HEARTBEAT_SECONDS,
    WORKER_HEADER,
    AgentContext,
    AgUiThread,
    AiSdkChat,
    Checkpoint,
    ConversationTurns,
    History,
    Poll,
    PollResult,
    Progress,
    SessionStatus,
)
from relay.protocol.writes.appends import Ack, Writer
from relay.settings import Settings, read_file

_T = TypeVar("_T")

_READ_SECONDS = 60.0  # A long history may have to come from the archive.
_MOST_CHARS = 10**15


class _WorkerApi(Api):
    """A worker's turns must outlast a short fault on the way to the relay.

    While a pool's key is being added or rotated, one replica may refuse what another accepts, and the token's
    file may be missing. So a refusal of the credential counts as temporary, until all requests have met it
    for a whole lease.

    A response that is not the relay's, as from an ingress that has no route yet, always counts as temporary.
    """

    def __init__(self, settings: Settings, token: Token) -> None:
        if token is None and settings.token_file and not settings.token:
            read_file(settings, "token_file")  # A wrong path is reported at the start.
        super().__init__(settings.url, token or token_of(settings))
        self._patience, self._refused_since = settings.lease, math.inf

    async def credentials(self) -> dict[str, str]:
        try:
            return await super().credentials()
        except RelayError:
            self.forget_token()
            raise
        except Exception as error:  # The caller's token function may raise anything.
            cause = str(error) if isinstance(error, ValueError) else type(error).__name__
            raise RelayError("unauthorized", f"there is no token: {cause}") from None

    async def download(self, path: str, headers: dict[str, str]) -> FileContent:
        media_type = BINARY

        async def send(credentials: dict[str, str]) -> tuple[int, bytes]:
            nonlocal media_type
            # A response that keeps its content would hold it until a full garbage collection.
            options: dict[str, Any] = {"headers": credentials | headers, "timeout": _READ_SECONDS}
            async with self.client.stream("GET", path, **options) as response:
                media_type = response.headers.get("content-type", BINARY)
                return response.status_code, b"".join([piece async for piece in response.aiter_bytes()])

        data = await self._authorized(send)
        return FileContent(media_type, data)

    def not_a_relay(self, what: str = "does not answer like a relay") -> RelayError:
        return RelayError("unavailable", f"{self.name} {what}")

    async def _authorized(self, send: Send) -> bytes:
        try:
            body = await super()._authorized(send)
        except RelayError as error:
            if error.code == "unauthorized":
                self._refused_since = min(self._refused_since, time.monotonic())
                if time.monotonic() < self._refused_since + self._patience:
                    raise RelayError("unavailable", error.detail) from None
            raise
        self._refused_since = math.inf
        return body


class RemoteWork:
    def __init__(self, settings: Settings, token: Token, pool: str, *, hosts: bool) -> None:
        """Raises ValueError for a URL that cannot work."""
        self.worker_id = ""
        self._api, self._base = _WorkerApi(settings, token), f"v1/work/{path_step(pool)}"
        self._timeout = request_timeout(settings)
        self._batcher = AppendBatcher(self._api, f"{self._base}/frames", settings, self._headers, hosts=hosts)

    async def close(self) -> None:
        await self._batcher.close()
        await self._api.close()

    async def poll(self, request: Poll) -> PollResult:
        silence = min(request.wait, POLL_HEARTBEAT_SECONDS) + self._timeout
        body = await self._call("POST", "/poll", request, timeout=silence)
        return self._parse(body, PollResult)

    async def announce(self, offer: Offer) -> None:
        await self._call("PUT", "/offer", offer, timeout=self._timeout)

    def append(
        self, session: str, frames: Sequence[MarkedFrame], *, turn: int | None, writer: Writer
    ) -> Awaitable[Ack]:
        return self._batcher.append(session, frames, turn, writer)

    async def look_up(self, sessions: Sequence[str]) -> list[SessionStatus]:
        body = await self._call("POST", "/lookup", {"sessionIds": list(sessions)})
        return self._parse(body, list[SessionStatus], "sessions")

    async def document(self, session: str) -> dict[str, Any]:
        return self._parse(await self._get(session, ""), dict[str, Any])

    async def amend_config(self, session: str, as_read: Config, changes: dict[str, Value | None]) -> None:
        await self._call("POST", _path(session, "/config"), {"expected": as_read, "changes": changes})

    async def agent_context(self, session: str) -> AgentContext | None:
        body = await self._get(session, "/context")
        return self._parse(body, dict[str, AgentContext | None]).get("context")

    async def set_agent_context(self, session: str, context: AgentContext) -> None:
        await self._call("PUT", _path(session, "/context"), context)

    async def file(self, session: str, file_id: str) -> FileContent:
        return await self._api.download(self._base + _path(session, f"/files/{file_id}"), self._headers())

    async def answer_after(self, session: str, key: str, after: int) -> bytes | int | None:
        found = self._parse(await self._get(session, "/answer", id=key, after=after), dict[str, Any])
        return jsontext.dumps(found["answer"]) if found.get("answer") else found.get("after")

    async def prompt_of(self, session: str, turn: int) -> dict[str, Any]:
        return self._parse(await self._get(session, f"/turns/{turn}/prompt"), dict[str, Any])

    async def cancel_of(self, session: str, turn: int) -> dict[str, Any] | None:
        return self._parse(await self._get(session, f"/turns/{turn}/cancel"), dict[str, Any]).get("params")

    async def progress(self, session: str, turn: int) -> Progress:
        return self._parse(await self._get(session, f"/turns/{turn}/progress"), Progress)

    async def checkpoint(self, session: str, turn: int, checkpoint: Checkpoint) -> None:
        path, body = self._base + _path(session, f"/turns/{turn}/checkpoint"), jsontext.dumps(checkpoint)
        headers = {"Content-Type": "application/json", **self._headers()}
        await self._api.call_often("POST", path, body, headers, self._timeout)

    async def history(
        self, session: str, turn: int, max_turns: int, max_chars: int, *, tools: bool
    ) -> History:
        most_chars = int(min(max_chars, _MOST_CHARS))
        body = await self._get_path(
            session, turn, "history", max_turns, maxChars=most_chars, tools=str(tools).lower()
        )
        return self._parse(body, History)

    async def conversation(self, session: str, turn: int, max_turns: int) -> ConversationTurns:
        return self._parse(await self._get_path(session, turn, "conversation", max_turns), ConversationTurns)

    async def ag_ui_thread(self, session: str, turn: int, max_turns: int) -> AgUiThread:
        return self._parse(await self._get_path(session, turn, "ag-ui", max_turns), AgUiThread)

    async def ai_sdk_chat(self, session: str, turn: int, max_turns: int) -> AiSdkChat:
        return self._parse(await self._get_path(session, turn, "ai-sdk", max_turns), AiSdkChat)

    async def turns_between(self, session: str, earlier: int, turn: int, max_turns: int) -> int | None:
        body = await self._get_path(session, turn, "distance", max_turns, since=earlier)
        return self._parse(body, dict[str, int | None]).get("between")

    def _headers(self) -> dict[str, str]:
        return {WORKER_HEADER: self.worker_id}

    async def _call(self, method: str, path: str, body: object, timeout: float = _READ_SECONDS) -> bytes:
        headers = {"Content-Type": "application/json", **self._headers()}
        content = jsontext.dumps(body)
        return await self._api.call(
            method, self._base + path, content=content, headers=headers, timeout=timeout
        )

    async def _get(self, session: str, rest: str, **query: object) -> bytes:
        path = self._base + _path(session, rest) + (f"?{urlencode(query)}" if query else "")
        return await self._api.call_often("GET", path, b"", self._headers(), _READ_SECONDS)

    async def _get_path(self, session: str, turn: int, view: str, max_turns: int, **query: object) -> bytes:
        most = int(min(max_turns, MAX_HISTORY_TURNS))
        return await self._get(session, f"/turns/{turn}/{view}", maxTurns=most, **query)

    def _parse(self, body: bytes, kind: type[_T], *path: str) -> _T:
        """The standard parser reads the body, since what users wrote may hold half of a surrogate pair."""
        try:
            return msgspec.convert(jsontext.member(jsontext.loads(body), *path), kind, str_keys=True)
        except ValueError:
            raise self._api.not_a_relay() from None


def _path(session: str, rest: str) -> str:
    return f"/sessions/{path_step(session)}{rest}"
