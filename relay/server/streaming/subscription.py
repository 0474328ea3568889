"""A subscription is one reader's source of events. It knows nothing of SSE, ASGI or sockets.

subscription.open(sink)
async for events in subscription:
    ...  # write all of them before asking for more
subscription.close()
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, Protocol, Self, TypeVar

from relay.protocol.reads.entries import Batch
from relay.protocol.reads.stream_events import End, Retry
from relay.server.streaming.broadcast import WireFormat, Write

_Event = TypeVar("_Event")


class DirectSink(Protocol):
    """The fast path: while the consumer waits for events, a live batch may go past it to the client."""

    def try_send(self, batch: Batch) -> int:
        """Send the whole batch without waiting. Returns the bytes written, or 0 if it sent nothing."""

    def broadcast_target(self, on_full: Callable[[], None]) -> tuple[WireFormat, Write] | None:
        """How a broadcast group can write to this client, if it can. The group must stop at `on_full`."""

    def leave_broadcast(self, format: WireFormat) -> None:
        """The group that has this format writes to this client no more."""


class Subscription(ABC, Generic[_Event]):
    """Yields lists of events, and reads no further until the consumer asks again.

    The first list comes without waiting for anything to happen, so that the response can start. A list may be
    empty. The last one ends with an `End` or a `Retry`.
    """

    __slots__ = ("_stop_event", "_waiter")

    session: str
    """The session that it follows, or `*` for the list."""

    def __init__(self) -> None:
        self._stop_event: End | Retry | None = None
        self._waiter: asyncio.Future[None] | None = None
        """It is set exactly while the consumer waits for events, and so is not writing."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[_Event]:
        if self.has_ended:
            raise StopAsyncIteration
        if not (self._stop_event or self._is_ready()):
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return self._end(self._stop_event) if self._stop_event else await self._read()

    def stop(self, event: End | Retry) -> None:
        """End early with this event. If it is called twice, the first event counts."""
        self._stop_event = self._stop_event or event
        self.wake()

    def wake(self) -> None:
        """If the consumer is waiting, give it a list of events now, even an empty one."""
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)

    def tick(self) -> None:
        """The consumer calls this once in each heartbeat period."""

    @property
    @abstractmethod
    def offset(self) -> int:
        """How far the subscription has got."""

    @property
    @abstractmethod
    def has_ended(self) -> bool:
        """Whether the last event has been yielded."""

    @abstractmethod
    def open(self, sink: DirectSink) -> None:
        """Start listening for changes. A subscription that is stopped at once need not be opened."""

    @abstractmethod
    def close(self) -> None:
        """Undo `open`."""

    @abstractmethod
    def _is_ready(self) -> bool:
        """Whether `_read` has work to do. Whatever makes this true must also call `wake`."""

    @abstractmethod
    async def _read(self) -> list[_Event]:
        """The next events, or none if nothing is ready."""

    @abstractmethod
    def _end(self, event: End | Retry) -> list[_Event]:
        """The last events of a subscription that was stopped."""
