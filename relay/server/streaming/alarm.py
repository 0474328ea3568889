"""One timer for whoever has several deadlines that keep moving."""

import asyncio
import math
import time
from collections.abc import Callable

_SLACK_SECONDS = 0.05


class Alarm:
    """Putting a deadline off costs nothing: it rings early, and its owner sets it again."""

    __slots__ = ("_at", "_timer")

    def __init__(self) -> None:
        self._at = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def set(self, at: float, ring: Callable[[], None]) -> None:
        if at < self._at - _SLACK_SECONDS:
            self.cancel()
            self._at = at
            self._timer = asyncio.get_running_loop().call_later(
                at - time.monotonic() + 0.002, self._ring, ring
            )

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._at, self._timer = math.inf, None

    def _ring(self, ring: Callable[[], None]) -> None:
        self._at, self._timer = math.inf, None
        ring()
