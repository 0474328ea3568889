"""The memory for what has been read from the log and not yet written to a socket.

Whatever is large has a `Share`, which counts until it is garbage. So bytes that many readers hold count once,
and for exactly as long as any of them does.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

_LOOK_EVERY = 0.05
_STUCK_AFTER = 20  # looks


class Share:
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
        """Asked to cut off the readers that are still. It returns whether any other is being written to."""
        self._limit = limit
        self._waiting: dict[asyncio.Future[Share], int] = {}
        self._fetches = 0
        self._serving: asyncio.Task[None] | None = None

    def has_room(self, size: int) -> bool:
        """For what can be done without. That gets half at most, and leaves room for the first who waits."""
        if (
            self.used + size + max(self._limit // 2, self._need(next(iter(self._waiting.values()), 0)))
            <= self._limit
        ):
            return True
        self.on_short()
        return False

    @contextlib.asynccontextmanager
    async def reserve(self, size: int) -> AsyncIterator[Share]:
        """Wait in turn for room. The block fetches what the share is for."""
        share = await self._wait(size) if self._waiting or not self._fits(size) else Share(self, size)
        self._fetches += 1
        try:
            yield share
        finally:
            self._fetches -= 1

    def _need(self, size: int) -> int:
        """A frame that is larger than the budget must get its turn too."""
        return min(size, self._limit * 3 // 4)

    def _fits(self, size: int) -> bool:
        return self.used + self._need(size) <= self._limit

    async def _wait(self, size: int) -> Share:
        turn: asyncio.Future[Share] = asyncio.get_running_loop().create_future()
        self._waiting[turn] = size
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        try:
            return await turn
        finally:
            self._waiting.pop(turn, None)

    async def _serve(self) -> None:
        stuck = 0
        while self._waiting:
            # If nothing is on its way in or out, those who wait hold it all, and one of them has to go on.
            stuck = 0 if self.on_short() or self._fetches else stuck + 1
            stuck *= not self._grant(first_anyway=stuck > _STUCK_AFTER)
            await asyncio.sleep(_LOOK_EVERY)

    def _grant(self, *, first_anyway: bool) -> bool:
        """In order, but what is small may pass one that does not fit. Returns whether any had its turn."""
        granted = passed = False
        for turn, size in list(self._waiting.items()):
            if turn.done():
                continue
            if (first_anyway and not granted) or (
                self._fits(size) and (not passed or size * 16 < self._limit)
            ):
                del self._waiting[turn]
                turn.set_result(Share(self, size))
                granted = True
            else:
                passed = True
        return granted
