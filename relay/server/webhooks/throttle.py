"""How many requests may be open at once, given how the last ones went. No I/O."""

import math

from relay.retries import Backoff

_FIRST_WINDOW = 4


class Throttle:
    """As in TCP, the window grows by one with each success, and is halved by each failure.

    When a request fails that was the only one allowed, the next waits. That pause doubles up to `most_pause`.
    """

    def __init__(self, most: int, most_pause: float) -> None:
        self.window, self.paused_until = min(_FIRST_WINDOW, most), -math.inf
        self._most, self._open, self._backoff = most, 0, Backoff(0.25, most_pause)

    def room(self, now: float) -> int:
        return 0 if now < self.paused_until else max(0, self.window - self._open)

    def begin(self) -> bool:
        """Returns whether this request is a probe, which `end` wants to know."""
        self._open += 1
        return self.window == 1

    def forget_open(self) -> None:
        """The open requests were cut off, which says nothing of the other side."""
        self._open = 0

    def end(self, now: float, *, has_failed: bool, is_probe: bool = False, pause: float = 0) -> None:
        """`pause` is how long the other side has asked to be left alone."""
        self._open -= 1
        if has_failed:
            self.window = max(1, self.window // 2)
            pause = max(pause, self._backoff.fail(now) if is_probe else 0)
            self.paused_until = max(self.paused_until, now + pause)
        else:
            self.window = min(self._most, self.window + 1)
            self._backoff.succeed()
