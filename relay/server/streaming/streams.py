"""The open streams of a replica, and the limits that they share."""

import asyncio
import random
import time
from collections import Counter, OrderedDict
from functools import cache
from typing import Protocol

from relay.protocol.errors import RelayError
from relay.protocol.reading import End, Retry
from relay.server.metrics import Metrics
from relay.server.streaming.feeds import Feeds
from relay.server.streaming.heartbeats import Heartbeats
from relay.settings import Settings
from relay.store import Store

DRAINING = Retry("draining", "this replica is shutting down")
_STILL_SECONDS = 2.0


class OpenStream(Protocol):
    subject: str | None

    def stop(self, event: End | Retry) -> None: ...


class Writing(Protocol):
    wrote_at: float

    def drop(self, why: str) -> None: ...


class Streams:
    def __init__(self, store: Store, settings: Settings, metrics: Metrics) -> None:
        self.store, self.settings, self.metrics = store, settings, metrics
        self.feeds = Feeds(store, metrics)
        self.heartbeats = cache(Heartbeats)
        """The clock for a period."""
        self._open: set[OpenStream] = set()
        self._by_subject: Counter[str] = Counter()
        self._writing: OrderedDict[Writing, None] = OrderedDict()
        """Those that wait for their sockets, the stillest first."""
        self.budget = store.log.budget
        self.budget.on_short = self._cut_the_still
        self.max_streams, self.limit_name = settings.max_streams, "--max-streams"
        self._closing = False
        metrics.streams.set_function(lambda: len(self._open))

    def refusal(self, subject: str | None) -> Retry | None:
        """Why one more reader would have to come back later."""
        most, most_each = self.max_streams, self.settings.max_streams_per_subject
        if self._closing:
            return DRAINING
        if len(self._open) >= most:
            return Retry("stream_limit", f"this replica has {most} open streams ({self.limit_name})")
        if subject is not None and self._by_subject[subject] >= most_each:
            detail = f"this subject has {most_each} open streams (--max-streams-per-subject)"
            return Retry("stream_limit", detail)
        return None

    def require_room(self, subject: str | None) -> None:
        """Comes before a prompt, since a caller whose stream is refused would not know that it runs."""
        if refused := self.refusal(subject):
            raise RelayError("overloaded", refused.detail)

    def admit(self, reader: OpenStream) -> Retry | None:
        """Count the reader in, or give its refusal."""
        if not (refused := self.refusal(reader.subject)):
            self._open.add(reader)
            if reader.subject is not None:
                self._by_subject[reader.subject] += 1
        elif refused.reason == "stream_limit":
            self.metrics.refusals.labels("stream_limit").inc()
        return refused

    def release(self, reader: OpenStream) -> None:
        self._open.remove(reader)
        if reader.subject is not None:
            self._by_subject[reader.subject] -= 1
            if not self._by_subject[reader.subject]:
                del self._by_subject[reader.subject]

    def writing(self, outlet: Writing) -> None:
        """Note that a reader has made progress, and may now have to wait for its socket."""
        self._writing[outlet] = None
        self._writing.move_to_end(outlet)

    def done_writing(self, outlet: Writing) -> None:
        self._writing.pop(outlet, None)

    def _cut_the_still(self) -> bool:
        """They resume exactly. Returns whether others are being written to."""
        still_since = time.monotonic() - _STILL_SECONDS
        while self._writing and next(iter(self._writing)).wrote_at < still_since:
            self._writing.popitem(last=False)[0].drop("stalled")
        return bool(self._writing)

    async def drain(self, seconds: float) -> None:
        """Close every stream, evenly over that time, so that the other replicas meet no stampede."""
        self._closing = True
        readers = random.sample(list(self._open), len(self._open))
        loop = asyncio.get_running_loop()
        start = loop.time()
        for number, reader in enumerate(readers):
            if reader in self._open:
                await asyncio.sleep(max(0, start + seconds * number / len(readers) - loop.time()))
                reader.stop(DRAINING)
