"""`Publisher`: frames from Python into sessions."""

import asyncio
import contextlib
import logging
import os
import socket
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, Protocol, Self

import msgspec

from relay.agents.publishing.outbox import Buffer, Outbox
from relay.agents.publishing.targets import Target, open_target
from relay.agents.publishing.turn import Turn
from relay.client.http import Token
from relay.protocol import frames, jsontext
from relay.protocol.errors import RelayError
from relay.protocol.frames import failure
from relay.protocol.names import check_name
from relay.protocol.turns import MarkedFrame
from relay.settings import Settings

logger = logging.getLogger("relay.publisher")

Filter = Callable[[dict[str, Any]], dict[str, Any] | None]

_YIELD_EVERY = 100


class Model(Protocol):
    """A Pydantic model, as in the official `agent-client-protocol` package."""

    def model_dump(self, *args: Any, **kwargs: Any) -> dict[str, Any]: ...


Message = Mapping[str, Any] | bytes | str | Model


class Publisher:
    """Appends frames to sessions, each once and in order, and holds the lease of their turns.

    `url` is a Redis URL, or a relay's http(s) URL. `settings` are those of `Settings`, over the RELAY_*
    variables. `filter` gets each frame as a dict, and returns the frame to store or None to drop it.
    `name` is what other writers are told while this one holds a turn.

    Use it as `async with Publisher(...) as publisher`, in one event loop.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: Token = None,
        filter: Filter | None = None,
        name: str | None = None,
        **settings: Any,
    ) -> None:
        if url is not None:
            through_relay = url.startswith(("http://", "https://"))
            settings |= {"url": url} if through_relay else {"redis": url, "url": ""}
        self._settings = Settings.from_env(**settings)
        self._limits = frames.Limits(self._settings.max_frame_bytes, self._settings.max_depth)
        self._filter = filter
        self._given_name = name
        self._target: Target = open_target(self._settings, token)
        self._target.on_trouble(self._check_all)
        self._buffer = Buffer(self._settings.publish_buffer_bytes)
        self._outboxes: dict[str, Outbox] = {}
        self._ticking: asyncio.Task[None] | None = None
        self._sent = 0
        self._closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            await self.close()
        except RelayError as error:
            if kind is None:
                raise
            logger.warning("%s", error)

    @contextlib.asynccontextmanager
    async def turn(self, session_id: str) -> AsyncIterator[Turn]:
        """Open a turn, or take the one that a prompt has started. Leaving the block ends it.

        Raises `lease_held` if another writer has the session's turn.
        """
        async with self._open(Turn(self, self._outbox(session_id)), None) as turn:
            yield turn

    async def send(self, session_id: str, frame: Message) -> None:
        """Append one JSON-RPC message. This waits only if the buffer is full."""
        outbox = self._outbox(session_id)
        if checked := self._check(outbox.session, frame):
            await self._add(outbox, checked)

    async def flush(self) -> None:
        """Wait until all that was sent is acknowledged. Raises for frames that were not stored."""
        results = await asyncio.gather(
            *map(self._flush, list(self._outboxes.values())), return_exceptions=True
        )
        if errors := [result for result in results if isinstance(result, BaseException)]:
            if len(errors) > 1 and isinstance(errors[0], RelayError):
                raise RelayError(errors[0].code, "; ".join(map(str, errors)))
            raise errors[0]

    async def close(self) -> None:
        """Flush and disconnect. A turn that is still running is ended as `worker_lost`."""
        if self._closed:
            return
        self._closed = True
        try:
            for outbox in self._outboxes.values():
                outbox.end(failure("worker_lost", "The worker stopped before the turn ended."))
            await self.flush()
        finally:
            tasks = [outbox.task for outbox in self._outboxes.values()] + (
                [self._ticking] if self._ticking else []
            )
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await asyncio.gather(
                *(outbox.leave() for outbox in self._outboxes.values()), return_exceptions=True
            )
            await self._target.close()

    # The rest is for `Turn`, the tap and the worker.

    @property
    def _name(self) -> str:
        """Not fixed at the start, since a publisher may be made before `fork()` and used after it."""
        return self._given_name or f"{socket.gethostname()}:{os.getpid()}"

    @contextlib.asynccontextmanager
    async def _open(self, turn: Turn, prompted: int | None) -> AsyncIterator[Any]:
        """Run `turn`. With `prompted`, it takes that turn and no other, and adds no frame to do so."""
        outbox = turn._outbox
        if outbox.refused:
            outbox.raise_trouble()
        if outbox.running or outbox.open_turn:
            raise RelayError(
                "lease_held", f"the running turn of session {outbox.session!r} is held by {self._name}"
            )
        outbox.open_turn = turn
        try:
            try:
                await turn._begin(prompted)
                yield turn
                await turn._end()
            except BaseException as error:
                await turn._fail(error)
                raise
        finally:
            outbox.open_turn = None
            self._forget_if_refused(outbox)

    def _outbox(self, session: str) -> Outbox:
        if self._closed:
            raise RuntimeError("the publisher is closed")
        outbox = self._outboxes.get(session)
        if outbox is None or (outbox.task.done() and not outbox.has_news):
            outbox = Outbox(check_name(session), self._target, self._settings, self._name, self._buffer)
            self._outboxes[session] = outbox
            self._ticking = self._ticking or asyncio.create_task(self._tick())
        return outbox

    def _check(self, session: str, message: Message) -> MarkedFrame | None:
        """The frame to store, or None if the filter drops it."""
        if self._filter is None:
            return self._parse(session, message)
        # The limits are for what is stored, and the filter may be there to meet them.
        data = self._parse(session, message, frames.NO_LIMITS).data
        kept = self._filter(jsontext.loads(data))
        return None if kept is None else self._parse(session, data if kept == jsontext.loads(data) else kept)

    def _parse(self, session: str, message: Message, limits: frames.Limits | None = None) -> MarkedFrame:
        try:
            if isinstance(message, str):
                text = message.encode(errors="backslashreplace")
            elif isinstance(message, bytes):
                text = message
            else:
                text = jsontext.dumps(
                    message if isinstance(message, Mapping) else _from_model(session, message)
                )
        except (TypeError, ValueError, AttributeError, RecursionError, msgspec.EncodeError) as error:
            raise RelayError("invalid_frame", f"not JSON: {error}") from None
        return frames.parse(text, limits or self._limits)

    async def _add(self, outbox: Outbox, frame: MarkedFrame) -> None:
        while not self._buffer.has_room(len(frame.data)):
            self._buffer.freed.clear()
            await self._buffer.freed.wait()
        outbox.raise_trouble()
        if outbox.task.done():  # it fell idle while we waited
            outbox = self._outbox(outbox.session)
        in_doubt = outbox.is_in_doubt(frame)
        outbox.add(frame)
        if in_doubt:
            await outbox.flush()
        self._sent += 1
        if self._sent % _YIELD_EVERY == 0:  # a tight loop must not starve the sending, or the lease
            await asyncio.sleep(0)

    async def _flush(self, outbox: Outbox) -> None:
        if outbox.has_news or not outbox.task.done():
            await outbox.confirm()

    def _forget_if_refused(self, outbox: Outbox) -> None:
        if outbox.refused and self._outboxes.get(outbox.session) is outbox:
            del self._outboxes[outbox.session]

    def _check_all(self) -> None:
        for outbox in self._outboxes.values():
            outbox.check()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(min(self._settings.lease / 12, 0.25))
            now = time.monotonic()
            for session, outbox in list(self._outboxes.items()):
                if not outbox.task.done():
                    outbox.tick(now)
                elif not outbox.has_news:
                    del self._outboxes[session]


def _from_model(session: str, model: Model) -> dict[str, Any]:
    """The official models are parts of messages. Those that say what they belong in are put there."""
    fields = jsontext.plain(model)
    if "sessionUpdate" in fields:
        return frames.update(session, fields)
    if "update" in fields and "jsonrpc" not in fields:
        return frames.notification("session/update", fields)
    return {"jsonrpc": "2.0", **fields}
