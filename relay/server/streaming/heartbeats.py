"""The clock for heartbeats. A timer for each stream would cost more than the write that it leads to."""

import asyncio
import time
from collections import deque
from typing import Protocol

_GROUPS = 16


class Beating(Protocol):
    def beat(self) -> None: ...


class Heartbeats:
    """Calls each stream once a period, a group at a time. It runs only while there are streams."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._groups: deque[set[Beating]] = deque(set() for _ in range(_GROUPS))
        self._due_at: float | None = None

    def join(self, stream: Beating) -> set[Beating]:
        """Returns the group, from which the stream removes itself when it ends."""
        self._groups[-1].add(stream)
        if self._due_at is None:
            self._wait(time.monotonic())
        return self._groups[-1]

    def _wait(self, since: float) -> None:
        now = time.monotonic()
        self._due_at = max(since, now - self._period) + self._period / _GROUPS
        asyncio.get_running_loop().call_later(self._due_at - now, self._ring, self._due_at)

    def _ring(self, due_at: float) -> None:
        self._due_at = None
        if any(self._groups):
            self._wait(due_at)
        self._groups.rotate(-1)
        for stream in self._groups[-1]:
            stream.beat()
