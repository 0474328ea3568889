"""What one stream adds to the metrics and to the log."""

import logging
import time
from collections.abc import Sequence

from relay.protocol.reading import End, Event, Frames, Gap, Reset, Retry
from relay.server.metrics import Metrics

logger = logging.getLogger("relay.stream")


class Tally:
    __slots__ = ("_metrics", "_opened_at", "reason", "request_id")

    def __init__(self, metrics: Metrics, request_id: str) -> None:
        self.request_id = request_id
        self.reason = "error"
        """Why the stream has ended."""
        self._metrics, self._opened_at = metrics, time.monotonic()

    def count(self, events: Sequence[Event]) -> int:
        """Returns how many frames they hold."""
        frames = 0
        for event in events:
            if isinstance(event, Frames):
                frames += len(event.entries)
            elif isinstance(event, Gap):
                self._metrics.gaps.inc()
            elif isinstance(event, Reset):
                self._metrics.resets.inc()
            elif isinstance(event, End | Retry):
                self.reason = event.reason
        self._metrics.frames_out += frames
        return frames

    def close(self, session: str, dialect: str, offset: int, dropped: str) -> None:
        self._metrics.stream_ends.labels(dropped or self.reason).inc()
        facts = {
            "request_id": self.request_id,
            "session": session,
            "dialect": dialect,
            "reason": dropped or self.reason,
            "offset": offset,
            "seconds": round(time.monotonic() - self._opened_at, 3),
        }
        logger.info("Stream ended", extra={"facts": facts})
