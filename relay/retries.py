"""When to try again, and with how much."""

import asyncio
import contextlib
import math
import random
import re
import time
from collections.abc import Awaitable, Callable
from email.utils import parsedate_to_datetime
from typing import TypeVar

from relay.protocol.errors import RelayError, is_retryable

T = TypeVar("T")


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


async def retry(
    call: Callable[[], Awaitable[T]],
    seconds: float | None,
    should_retry: Callable[[RelayError], bool] = is_retryable,
) -> T:
    """Call again until it works, for up to `seconds`. With None, there is no limit."""
    backoff, give_up_at = Backoff(0.1, 0.5), time.monotonic() + (math.inf if seconds is None else seconds)
    while True:
        try:
            return await call()
        except RelayError as error:
            if not should_retry(error) or time.monotonic() > give_up_at:
                raise
        await asyncio.sleep(backoff.fail(time.monotonic()))


class Halving:
    """A relay may have lower limits than its writer. So a refused batch is halved until it passes."""

    def __init__(self, most: int) -> None:
        self.frames = self._most = most
        """The most to send at once."""

    def refuse(self, count: int, error: RelayError) -> str | None:
        """Note that `count` frames were refused. If that was one, returns what is wrong with it."""
        self.frames = count // 2 or self._most
        return None if count > 1 else error.detail.removeprefix("line 1: ")


def parse_retry_after(header: str) -> float | None:
    """The seconds that a Retry-After header asks for. The header has a number of seconds, or a date."""
    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", text := header.strip()):
        return float(text)
    with contextlib.suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(text).timestamp() - time.time())
    return None
