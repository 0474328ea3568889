"""When to try again. Everything that retries takes its pauses from here."""

import math
import random


class Backoff:
    """Pauses double from `first` up to `most`. Each is cut by up to half, so that a crowd spreads out."""

    __slots__ = ("_first", "_most", "_next", "failing_since")

    def __init__(self, first: float, most: float) -> None:
        self._first, self._most = min(first, most), most
        self.succeed()

    def succeed(self) -> None:
        self._next, self.failing_since = self._first, math.inf

    def fail(self, now: float) -> float:
        """Returns the pause before the next try."""
        pause, self._next = self._next, min(2 * self._next, self._most)
        self.failing_since = min(self.failing_since, now)
        return pause * random.uniform(0.5, 1)
