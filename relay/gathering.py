"""Under load, small pieces of work wait a moment, and are then done together.

One write for twenty commands saves system calls. Twenty requests in a row also find their code in the CPU's
caches, which a process that wakes for each of them does not.
"""

import asyncio
import math
import time
from collections.abc import Callable

# Items are gathered from about 500 a second. Below that, each costs little and waits for nothing.
_LOAD_SECONDS, _BUSY_LOAD = 0.04, 20
# They wait for that long or for that many, since more would save little and hold their callers back.
_GATHER_SECONDS, _GATHER_ITEMS = 0.008, 20
_LULL_SECONDS = 0.002  # They go sooner if no more come, since all callers may be waiting for them.
_TIMER_SECONDS = 0.001  # uvloop's timers are no finer than this.


class Gathering:
    """Decides when its owner's items are due. The owner keeps the items."""

    def __init__(self, flush: Callable[[], None]) -> None:
        """`flush` does the work for all items, and calls `note_flushed`. The owner may call it sooner."""
        self._flush = flush
        self._count, self._load, self._flushed_at, self._added_at = 0, 0.0, 0.0, 0.0
        self._due: asyncio.Handle | None = None

    @property
    def is_waiting(self) -> bool:
        return self._due is not None

    def add(self) -> bool:
        """Count one more item. Returns whether it should wait. If not, the owner flushes it."""
        self._count += 1
        self._added_at = time.monotonic()
        if self._due is None:
            if self._load <= _BUSY_LOAD:
                return False
            self._due = self._wait() or asyncio.get_running_loop().call_soon(self._flush)
        elif self._count == _GATHER_ITEMS:
            self._due.cancel()
            self._due = asyncio.get_running_loop().call_soon(self._flush)
        return True

    def note_flushed(self) -> None:
        if self._due:
            self._due.cancel()
        now = time.monotonic()
        self._load = self._load * math.exp((self._flushed_at - now) / _LOAD_SECONDS) + self._count
        self._count, self._flushed_at, self._due = 0, now, None

    def _wait(self) -> asyncio.Handle | None:
        seconds = min(self._flushed_at + _GATHER_SECONDS, self._added_at + _LULL_SECONDS) - time.monotonic()
        if seconds <= _TIMER_SECONDS / 2:
            return None
        return asyncio.get_running_loop().call_later(seconds, self._flush_if_due)

    def _flush_if_due(self) -> None:
        self._due = self._wait()
        if self._due is None:
            self._flush()
