"""The memory for what has been read from the log and not yet written to a socket.

Whatever is large has a `Reservation`, which counts until it is garbage. So bytes that many readers hold count
once, and for exactly as long as any of them does.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from weakref import WeakValueDictionary

from relay.protocol.reads.entries import Batch

_POLL_SECONDS = 0.05
_STUCK_AFTER_POLLS = 20

Fetch = Callable[[], Awaitable[Batch]]


class Reservation:
    __slots__ = ("_budget", "size")

    def __init__(self, budget: "Budget", size: int) -> None:
        self._budget, self.size = budget, 0
        self.resize(size)

    def resize(self, size: int) -> None:
        self._budget.used += size - self.size
        self.size = size

    def __del__(self) -> None:
        self.resize(0)


class Budget:
    def __init__(self, limit: int) -> None:
        self.used = 0
        self.on_short: Callable[[], bool] = lambda: False
        """Called to disconnect stalled readers. It returns whether any other reader is being written to."""
        self._limit = limit
        self._waiting: dict[asyncio.Future[Reservation], int] = {}
        self._fetches = 0
        self._serving: asyncio.Task[None] | None = None

    def has_room(self, size: int) -> bool:
        """Whether there is room for bytes that a reader could do without.

        Such bytes may fill half of the budget at most, and must leave room for the first waiting reservation.
        """
        if (
            self.used + size + max(self._limit // 2, self._need(next(iter(self._waiting.values()), 0)))
            <= self._limit
        ):
            return True
        self.on_short()
        return False

    @contextlib.asynccontextmanager
    async def reserve(self, size: int) -> AsyncIterator[Reservation]:
        """Wait in turn for room. The block fetches what the reservation is for."""
        reservation = (
            await self._wait(size) if self._waiting or not self._fits(size) else Reservation(self, size)
        )
        self._fetches += 1
        try:
            yield reservation
        finally:
            self._fetches -= 1

    def _need(self, size: int) -> int:
        """A frame that is larger than the budget must get its turn too."""
        return min(size, self._limit * 3 // 4)

    def _fits(self, size: int) -> bool:
        return self.used + self._need(size) <= self._limit

    async def _wait(self, size: int) -> Reservation:
        waiter: asyncio.Future[Reservation] = asyncio.get_running_loop().create_future()
        self._waiting[waiter] = size
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        try:
            return await waiter
        finally:
            self._waiting.pop(waiter, None)

    async def _serve(self) -> None:
        stuck = 0
        while self._waiting:
            # If nothing is being fetched or written, the waiting readers hold all the memory, so one of them
            # must be let through.
            stuck = 0 if self.on_short() or self._fetches else stuck + 1
            stuck *= not self._grant(first_anyway=stuck > _STUCK_AFTER_POLLS)
            await asyncio.sleep(_POLL_SECONDS)

    def _grant(self, *, first_anyway: bool) -> bool:
        """Grant reservations in order, and return whether any was granted.

        A small reservation may overtake one that does not fit.
        """
        granted = passed = False
        for waiter, size in list(self._waiting.items()):
            if waiter.done():
                continue
            if (first_anyway and not granted) or (
                self._fits(size) and (not passed or size * 16 < self._limit)
            ):
                del self._waiting[waiter]
                waiter.set_result(Reservation(self, size))
                granted = True
            else:
                passed = True
        return granted


class SharedFetches:
    """Large frames are fetched once, and shared for as long as any reader holds them."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._held: WeakValueDictionary[Hashable, Batch] = WeakValueDictionary()
        self._fetching: dict[Hashable, asyncio.Task[Batch]] = {}
        self._waiters: Counter[Hashable] = Counter()

    async def get(self, key: Hashable, size: int, fetch: Fetch) -> Batch:
        """What `fetch` gives, which is about `size` bytes. It is called when there is room for that."""
        if (batch := self._held.get(key)) is not None:
            return batch
        if key not in self._fetching:
            self._fetching[key] = asyncio.create_task(self._fetch(key, size, fetch))
        self._waiters[key] += 1
        try:
            return await asyncio.shield(self._fetching[key])
        finally:
            self._waiters[key] -= 1
            if not self._waiters[key]:
                del self._waiters[key]
                self._fetching.pop(key).cancel()

    async def _fetch(self, key: Hashable, size: int, fetch: Fetch) -> Batch:
        # Half is for the frames, and half for their encoding.
        async with self._budget.reserve(2 * size) as reservation:
            batch = self._held[key] = await fetch()
            batch.count_in(reservation)
            return batch
