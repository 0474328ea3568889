"""Streams a session through whatever stands in front of a relay, to see what that does to a stream."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator

import httpx2

from relay.client.http import Api, session_path
from relay.findings import Finding
from relay.protocol import frames, jsontext
from relay.protocol.errors import RelayError

_ARRIVAL_SECONDS = 3.0
_FRAMES = 5
_SEE = "See docs/how-to/proxy.md"


class _Stream:
    """Reads a session's stream, and keeps the text that has arrived so far."""

    def __init__(self, api: Api, session: str) -> None:
        self.opened_at = self.received_at = time.monotonic()
        self.text = self.encoding = ""
        self._api, self._session = api, session

    async def read(self, after: int) -> None:
        headers = await self._api.credentials() | {"Accept": "text/event-stream", "Last-Event-ID": str(after)}
        path, timeout = session_path(self._session, "/events"), httpx2.Timeout(None, connect=5)
        with contextlib.suppress(httpx2.RequestError):
            async with self._api.client.stream("GET", path, headers=headers, timeout=timeout) as response:
                if response.status_code != 200:
                    await response.aread()
                    raise self._api.refusal(response)
                self.encoding = response.headers.get("content-encoding", "")
                async for text in response.aiter_text():
                    self.text, self.received_at = self.text + text, time.monotonic()


class ProxyCheck:
    def __init__(self, api: Api, session: str) -> None:
        self._api, self._session = api, session
        self._stream = _Stream(api, session)

    async def run(self, idle_seconds: float) -> AsyncIterator[Finding]:
        try:
            marker, offset = await self._append()
        except RelayError as error:
            yield _refused(error, "take a frame")
            return
        self._reading = asyncio.create_task(self._stream.read(offset))
        try:
            async for finding in self._watch(marker, idle_seconds):
                yield finding
        except RelayError as error:
            yield _refused(error, "stream")
        finally:
            self._reading.cancel()
            await asyncio.wait([self._reading])
        with contextlib.suppress(RelayError):
            if b"relay_build_info" in await self._api.call("GET", "metrics"):
                yield Finding(
                    "warn", "/metrics is served here, with no credential", "Refuse it, or set --metrics-port"
                )
        try:
            await self._api.call("DELETE", session_path(self._session))
        except RelayError:
            yield Finding(
                "note",
                f"The session {self._session} was not deleted",
                "With the admin scope it is deleted",
            )

    async def _watch(self, before_cursor: str, idle_seconds: float) -> AsyncIterator[Finding]:
        stream, delays = self._stream, [await self._delay()]
        while delays[-1] is not None and len(delays) < _FRAMES:
            delays.append(await self._delay())
        if None in delays:
            yield self._cut() if self._reading.done() else _buffers(stream.encoding)
            return
        yield Finding(
            "ok",
            f"Each frame came before the next was sent, in {max(filter(None, delays)) * 1000:.0f} ms at most",
        )
        if before_cursor in stream.text:
            yield Finding(
                "fail",
                "Last-Event-ID does not reach the relay, so a resume repeats frames",
                "Pass that header on",
            )
        if idle_seconds:
            await asyncio.wait([self._reading], timeout=idle_seconds)
            if self._reading.done() or await self._delay() is None:
                yield self._cut()
            else:
                yield Finding("ok", f"An idle stream stayed open for {idle_seconds:g} s")

    def _cut(self) -> Finding:
        if self._reading.done():
            self._reading.result()
        stream, now = self._stream, time.monotonic()
        if '"token_expired"' in stream.text:
            return Finding("warn", "The token expired during the check", "Give one that outlasts --idle")
        if "event: live" not in stream.text:
            return Finding("fail", "The stream ended before it was live", "Look at the log of the relay")
        if ": heartbeat" in stream.text:
            text = f"The stream was cut after {now - stream.opened_at:.0f} s, although heartbeats came"
            return Finding("fail", text, f"Turn off the balancer's timeout for a whole response. {_SEE}")
        text = f"An idle stream was cut after {now - stream.received_at:.0f} s of silence"
        return Finding(
            "fail", text, f"Raise the balancer's idle timeout, or set --heartbeat to a third of it. {_SEE}"
        )

    async def _delay(self) -> float | None:
        """Append a frame, and return the seconds until the stream shows it, or None if it never does."""
        started, (marker, _) = time.monotonic(), await self._append()
        deadline = time.monotonic() + _ARRIVAL_SECONDS
        while marker not in self._stream.text:
            if self._reading.done() or time.monotonic() > deadline:
                return None
            await asyncio.sleep(0.005)
        return self._stream.received_at - started

    async def _append(self) -> tuple[str, int]:
        """Append a frame with a random marker. It starts no turn, so it changes no metric of turns."""
        marker = secrets.token_hex(8)
        frame = jsontext.dumps(frames.notification("_relay/doctor", {"marker": marker}))
        body = await self._api.call("POST", session_path(self._session, "/frames"), content=frame)
        try:
            return marker, int(jsontext.loads(body)["offset"])
        except (ValueError, KeyError, TypeError):
            raise RelayError("bad_request", f"{self._api.name} does not answer like a relay") from None


def _buffers(encoding: str) -> Finding:
    if encoding:
        return Finding(
            "fail",
            f"Something buffers streams, to compress them with {encoding}",
            f"Turn that off for text/event-stream. {_SEE}",
        )
    text = f"Something buffers streams: a frame did not come within {_ARRIVAL_SECONDS:g} s"
    return Finding(
        "fail",
        text,
        f"Turn off buffering and compression of responses; in nginx, proxy_buffering off. {_SEE}",
    )


def _refused(error: RelayError, action: str) -> Finding:
    advice = "Check --url, and that the balancer has a ready replica"
    if error.code in ("unauthorized", "forbidden"):
        advice = "Give --token with the scopes read and publish, and a --session-prefix that it covers"
    return Finding("fail", f"The relay does not {action}: {error}", advice)
