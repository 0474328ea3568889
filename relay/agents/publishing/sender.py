"""`Sender` turns what a publisher, a tap or a worker writes into frames, and keeps each session's outbox."""

import asyncio
import os
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import msgspec

from relay.agents.publishing import joining
from relay.agents.publishing.outbox import Outbox
from relay.agents.publishing.outbox_state import BufferUsage
from relay.agents.publishing.targets import Target
from relay.protocol import frames, jsontext
from relay.protocol.errors import RelayError
from relay.protocol.names import check_name
from relay.protocol.sub_agents import SubAgentCache
from relay.protocol.turns import MarkedFrame
from relay.settings import Settings

Filter = Callable[[dict[str, Any]], dict[str, Any] | None]

_YIELD_EVERY = 100
_CLOSE_SECONDS = 60.0
"""How long `close` waits out an outage, so that a program can exit."""


class Model(Protocol):
    """A Pydantic model, as in the official `agent-client-protocol` package."""

    def model_dump(self, *args: Any, **kwargs: Any) -> dict[str, Any]: ...


FrameLike = Mapping[str, Any] | bytes | str | Model


class Sender:
    def __init__(
        self, settings: Settings, target: Target, filter: Filter | None = None, name: str | None = None
    ) -> None:
        self.settings, self.target, self.given_name = settings, target, name
        self.closed = False
        self._limits = frames.Limits(settings.max_frame_bytes, settings.max_depth)
        self._filter = filter
        self._freed = asyncio.Event()
        self._buffer = BufferUsage(settings.publish_buffer_bytes, self._freed.set)
        self._sub_agents = SubAgentCache()
        self._outboxes: dict[str, Outbox] = {}
        self._ticking: asyncio.Task[None] | None = None
        self._sent = 0
        self._ticker = joining.Ticker()
        # A filter must see each chunk as it was written, and raise in the call that wrote it.
        self._joins = (
            settings.join_text and not filter and self._limits.frame_bytes >= joining.MOST_FRAME_BYTES
        )
        target.on_possible_loss(self._poll_all)

    @property
    def name(self) -> str:
        """The default is worked out each time, since a sender may be made before `fork()` and used after."""
        return self.given_name or f"{socket.gethostname()}:{os.getpid()}"

    async def send(self, session: str, message: FrameLike) -> None:
        outbox = self.outbox(session)
        if frame := self.prepare(outbox.session, message):
            await self.add(outbox, frame)

    async def flush(self) -> None:
        busy = [
            box for box in self._outboxes.values() if box.errors.has_unreported_loss or not box.task.done()
        ]
        results = await asyncio.gather(*(box.flush(bad_frames=True) for box in busy), return_exceptions=True)
        if errors := [result for result in results if isinstance(result, BaseException)]:
            if len(errors) > 1 and isinstance(errors[0], RelayError):
                raise RelayError(errors[0].code, "; ".join(map(str, errors)))
            raise errors[0]

    async def drain(self) -> None:
        """Wait until no frame waits any more. Unlike `flush`, it leaves any loss to be raised later."""
        while self._buffer.waiting:
            self._freed.clear()
            await self._freed.wait()

    async def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._ticker.stop()
        try:
            for outbox in self._outboxes.values():
                outbox.give_up_after(self.settings.publish_timeout or _CLOSE_SECONDS)
                outbox.end(frames.failure("worker_lost", "The worker stopped before the turn ended."))
            await self.flush()
        finally:
            outboxes = list(self._outboxes.values())
            tasks = [outbox.task for outbox in outboxes] + ([self._ticking] if self._ticking else [])
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await asyncio.gather(*(outbox.leave() for outbox in outboxes), return_exceptions=True)
            await self.target.close()

    def outbox(self, session: str) -> Outbox:
        if self.closed:
            raise RuntimeError("the publisher is closed")
        outbox = self._outboxes.get(session)
        if outbox is None or (outbox.task.done() and not outbox.errors.has_unreported_loss):
            outbox = Outbox(check_name(session), self.target, self.settings, self.name, self._buffer)
            self._outboxes[session] = outbox
            self._ticking = self._ticking or asyncio.create_task(self._tick())
        return outbox

    def prepare(self, session: str, message: FrameLike) -> MarkedFrame | None:
        """Parse and filter a message. Returns the frame to store, or None if the filter drops it."""
        frame = self._filtered(session, message)
        # The log would attribute it too. But this writer must not take a sub-agent's `idle` for the ending.
        return frame and self._sub_agents.attribute(session, frame)

    def _filtered(self, session: str, message: FrameLike) -> MarkedFrame | None:
        if self._filter is None:
            return self.parse(session, message)
        # The limits apply only after the filter, whose job may be to make a large frame small enough.
        data = self.parse(session, message, frames.NO_LIMITS).data
        kept = self._filter(jsontext.loads(data))
        return None if kept is None else self.parse(session, data if kept == jsontext.loads(data) else kept)

    def parse(self, session: str, message: FrameLike, limits: frames.Limits | None = None) -> MarkedFrame:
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

    async def add(self, outbox: Outbox, frame: MarkedFrame) -> None:
        while not self._buffer.has_room(len(frame.data)):
            self._freed.clear()
            await self._freed.wait()
        outbox.errors.raise_pending()
        if outbox.task.done():  # The outbox became idle and stopped while we waited.
            outbox = self.outbox(outbox.session)
        in_doubt = outbox.lease.is_in_doubt(frame)
        outbox.add(frame)
        if in_doubt:
            await outbox.flush()
        self._sent += 1
        if self._sent % _YIELD_EVERY == 0:  # A caller's tight loop must not starve the outbox's task.
            await asyncio.sleep(0)

    def hold(self, outbox: Outbox, message: joining.Message | None, text: str) -> bool:
        """Take a further chunk of the message, to be joined with others. After False, the caller adds it."""
        if not self._joins:
            return False
        self._ticker.count_chunk(outbox.session)
        if not (message and self._ticker.is_busy):
            return False
        if held := outbox.held:
            # Text that does not fit takes the usual way, where a caller's tight loop has to pause.
            if fits := held.message == message and len(held.text) + len(text) <= joining.MOST_CHARS:
                held.text += text
            return fits
        if len(text) > joining.MOST_CHARS or not self._buffer.has_room(joining.MOST_FRAME_BYTES):
            return False
        outbox.errors.raise_pending()
        outbox.held = joining.HeldText(message, text)
        self._ticker.call_at_tick(outbox.release_held)
        return True

    def forget_if_refused(self, outbox: Outbox) -> None:
        if outbox.errors.fatal and self._outboxes.get(outbox.session) is outbox:
            del self._outboxes[outbox.session]

    def _poll_all(self) -> None:
        for outbox in self._outboxes.values():
            outbox.poll_soon()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(min(self.settings.lease / 12, 0.25))
            now = time.monotonic()
            for session, outbox in list(self._outboxes.items()):
                if not outbox.task.done():
                    outbox.tick(now)
                elif not outbox.errors.has_unreported_loss:
                    del self._outboxes[session]


def _from_model(session: str, model: Model) -> dict[str, Any]:
    """The official models are only parts of messages, so an update is wrapped in its notification."""
    fields = jsontext.plain(model)
    if "sessionUpdate" in fields:
        return frames.update(session, fields)
    if "update" in fields and "jsonrpc" not in fields:
        return frames.notification("session/update", fields)
    return {"jsonrpc": "2.0", **fields}
