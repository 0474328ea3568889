"""`Client`, with which a backend creates sessions, sends prompts and answers the agent's requests."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, Self, cast
from urllib.parse import quote

from relay.client.documents import Agent, Agents, Prompted, Session, Sessions, SignedUrl, Turns, UploadedFile
from relay.client.http import Api, Token, path_step, session_path, token_of
from relay.protocol import files, jsontext
from relay.protocol.errors import RelayError, is_retryable
from relay.protocol.files import FileContent
from relay.protocol.names import check_name
from relay.protocol.permissions import selected
from relay.protocol.writes.client_frames import IfRunning
from relay.retries import Backoff
from relay.settings import Settings

_ATTEMPTS = 5


class Client:
    """Calls a relay's routes, and returns their JSON. It raises RelayError for a refusal.

    Without `url` and `token`, it goes by the RELAY_* variables. What is safe to repeat is tried five times.
    """

    def __init__(self, url: str | None = None, *, token: Token = None) -> None:
        settings = Settings.from_env()
        self._api = Api(url or settings.url, token or token_of(settings))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._api.close()

    async def create(
        self,
        session_id: str | None = None,
        *,
        agent: str | None = None,
        title: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        config: Mapping[str, str | bool] | None = None,
    ) -> Session:
        """Without `session_id`, the relay makes one up under the token's prefix."""
        body = {
            "sessionId": session_id,
            "agent": agent,
            "title": title,
            "metadata": metadata,
            "config": config,
        }
        made = await self._call("POST", "v1/sessions", body, done_if_repeated="exists")
        return cast(Session, made) if made else await self.get(session_id or "")

    async def get(self, session_id: str) -> Session:
        return cast(Session, await self._call("GET", session_path(session_id)))

    async def update(self, session_id: str, **patch: str | Mapping[str, Any] | None) -> Session | None:
        """Takes `title`, `metadata` and `config` as a merge patch. Only the `read` scope gets the session."""
        return cast(Session | None, await self._call("PATCH", session_path(session_id), patch))

    async def prompt(
        self,
        session_id: str,
        prompt: str | Sequence[Any],
        *,
        parent: int | None = None,
        if_running: IfRunning = "reject",
        meta: Mapping[str, Any] | None = None,
        idempotency_key: str | None = None,
    ) -> Prompted:
        """Starts one turn, however often it has to be sent. Give a key to send it again yourself."""
        body = {"prompt": prompt, "parent": parent, "ifRunning": if_running, "_meta": meta}
        key = quote(idempotency_key or secrets.token_hex(16))
        return cast(Prompted, await self._call("POST", session_path(session_id, "/prompt"), body, key=key))

    async def unqueue(self, session_id: str, queued: str) -> None:
        path = session_path(session_id, "/queue/" + path_step(queued))
        await self._call("DELETE", path, attempts=1)

    async def cancel(self, session_id: str, turn: int | None = None) -> None:
        """It is retried only if `turn` is given, since a retry could otherwise cancel the next turn."""
        path, attempts = session_path(session_id, "/cancel"), _ATTEMPTS if turn else 1
        await self._call("POST", path, {"turn": turn}, attempts=attempts, done_if_repeated="turn_ended")

    async def reply(self, session_id: str, request_id: str | int, result: str | Mapping[str, Any]) -> None:
        """`result` is ACP's, or for a request for permission just the `optionId`."""
        if isinstance(result, str):
            result = selected(result)
        await self._call("POST", session_path(session_id, "/reply"), {"id": request_id, "result": result})

    async def upload_file(
        self, session_id: str, content: bytes, *, name: str | None = None, media_type: str = files.BINARY
    ) -> UploadedFile:
        """Store a file in the session. A prompt names it by its `url`, in a `resource_link` block."""
        path, query = session_path(session_id, "/files"), {"name": name}
        return cast(
            UploadedFile, await self._call("POST", path, FileContent(media_type, content), query=query)
        )

    async def signed_url(self, file_url: str) -> SignedUrl:
        """An absolute URL by which a browser can load the file for some minutes, with no token."""
        if (link := files.parse_url(file_url)) is None:
            raise RelayError("bad_request", "that is not the URL of a session's file")
        signed = await self._call("GET", session_path(link.session, f"/files/{link.file_id}/signed-url"))
        return SignedUrl(
            url=str(self._api.client.base_url).rstrip("/") + signed["url"], expiresAt=signed["expiresAt"]
        )

    async def turns(
        self, session_id: str, *, last: int | None = None, before: int | None = None, leaf: int | None = None
    ) -> Turns:
        query = {"last": last, "before": before, "leaf": leaf}
        return cast(Turns, await self._call("GET", session_path(session_id, "/turns"), query=query))

    async def give_feedback(
        self, session_id: str, turn: int, rating: Literal[1, -1], comment: str | None = None
    ) -> None:
        """Rate a turn. This replaces any earlier feedback of the token's subject."""
        await self._call("PUT", _feedback_path(session_id, turn), {"rating": rating, "comment": comment})

    async def remove_feedback(self, session_id: str, turn: int) -> None:
        await self._call("DELETE", _feedback_path(session_id, turn))

    async def copy(
        self, session_id: str, new_id: str | None = None, *, leaf: int | None = None, closed: bool = False
    ) -> Session:
        """A fork, or if it is `closed` a share. It is retried only with `new_id`, or it could make two."""
        body, attempts = {"sessionId": new_id, "leaf": leaf, "closed": closed}, _ATTEMPTS if new_id else 1
        return cast(
            Session, await self._call("POST", session_path(session_id, "/copy"), body, attempts=attempts)
        )

    async def delete(self, session_id: str) -> None:
        await self._call("DELETE", session_path(session_id))

    async def delete_prefix(self, prefix: str) -> int:
        """Erase every session whose id starts with the prefix. Returns how many, once nothing is left."""
        deleted, step = 0, dict[str, Any](next=None, complete=False)
        while not step["complete"]:
            step = await self._call("DELETE", "v1/sessions", query={"prefix": prefix, "cursor": step["next"]})
            deleted += step["deleted"]
        return deleted

    def export(self, prefix: str) -> AsyncIterator[bytes]:
        """The bytes of an export of the sessions under the prefix, as they come. A cut one raises."""
        return self._api.stream_bytes("v1/export", {"prefix": prefix})

    async def agents(self) -> Agents:
        return cast(Agents, await self._call("GET", "v1/agents"))

    async def agent(self, name: str) -> Agent:
        return cast(
            Agent, await self._call("GET", "v1/agents/" + path_step(check_name(name, "an agent's name")))
        )

    async def list(
        self,
        *,
        q: str | None = None,
        prefix: str | None = None,
        updated_after: datetime | None = None,
        limit: int | None = None,
        cursor: str | None = None,
    ) -> Sessions:
        """Last updated first. `cursor` is the `next` of the page before."""
        since = updated_after and updated_after.astimezone().isoformat()
        query = {"q": q, "prefix": prefix, "updatedAfter": since, "limit": limit, "cursor": cursor}
        return cast(Sessions, await self._call("GET", "v1/sessions", query=query))

    async def search(self, words: str, *, prefix: str | None = None) -> AsyncIterator[Session]:
        """Each session that has all the words, with its `match`, over as many pages as it takes."""
        cursor: str | None = ""
        while cursor is not None:
            page = await self.list(q=words, prefix=prefix, cursor=cursor)
            for session in page["sessions"]:
                yield session
            cursor = page["next"]

    async def _call(
        self,
        method: str,
        path: str,
        body: Mapping[str, Any] | FileContent | None = None,
        *,
        query: Mapping[str, Any] | None = None,
        key: str | None = None,
        attempts: int = _ATTEMPTS,
        done_if_repeated: str = "",
    ) -> Any:
        """On a retry, the error code `done_if_repeated` means that an earlier attempt has worked."""
        media_type, content = (
            body
            if isinstance(body, FileContent)
            else ("application/json", None if body is None else jsontext.dumps(body))
        )
        options: dict[str, Any] = {
            "content": content,
            "params": {name: value for name, value in (query or {}).items() if value is not None},
            "headers": {"Content-Type": media_type, **({"Idempotency-Key": key} if key else {})},
        }
        backoff, attempt = Backoff(0.5, 5), 1
        while True:
            try:
                return jsontext.loads(await self._api.call(method, path, **options) or "null")
            except RelayError as error:
                if attempt > 1 and error.code == done_if_repeated:
                    return None
                # A rate limit lasts up to a minute, which is too long to hide from the caller.
                if not is_retryable(error) or error.code == "rate_limited" or attempt == attempts:
                    raise
            attempt += 1
            await asyncio.sleep(backoff.fail(time.monotonic()))


def _feedback_path(session: str, turn: int) -> str:
    return session_path(session, f"/turns/{turn:d}/feedback")
