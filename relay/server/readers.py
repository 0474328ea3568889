"""The open streams of a replica, and the limits that they share."""

import asyncio
import random
from collections import Counter
from functools import cache
from typing import Protocol

from relay.protocol.reading import End, Retry
from relay.server.heartbeats import Heartbeats
from relay.server.metrics import Metrics
from relay.settings import Settings

DRAINING = Retry("draining", "this replica is shutting down")


class OpenStream(Protocol):
    subject: str | None

    def stop(self, event: End | Retry) -> None: ...


class Holder(Protocol):
    def drop(self, why: str) -> None: ...


class Readers:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.heartbeats = cache(Heartbeats)
        """The clock for a period."""
        self._settings = settings
        self._open: set[OpenStream] = set()
        self._by_subject: Counter[str] = Counter()
        self._unsent: dict[Holder, int] = {}
        self._unsent_bytes = 0
        self._closing = False
        metrics.streams.set_function(lambda: len(self._open))

    def refusal(self, subject: str | None) -> Retry | None:
        """Why one more reader would have to come back later."""
        most, most_each = self._settings.max_streams, self._settings.max_streams_per_subject
        if self._closing:
            return DRAINING
        if len(self._open) >= most:
            return Retry("stream_limit", f"this replica has {most} open streams (--max-streams)")
        if subject is not None and self._by_subject[subject] >= most_each:
            detail = f"this subject has {most_each} open streams (--max-streams-per-subject)"
            return Retry("stream_limit", detail)
        return None

    def admit(self, reader: OpenStream) -> Retry | None:
        """Count the reader in, or give its refusal."""
        if not (refused := self.refusal(reader.subject)):
            self._open.add(reader)
            if reader.subject is not None:
                self._by_subject[reader.subject] += 1
        return refused

    def release(self, reader: OpenStream) -> None:
        self._open.remove(reader)
        if reader.subject is not None:
            self._by_subject[reader.subject] -= 1
            if not self._by_subject[reader.subject]:
                del self._by_subject[reader.subject]

    def holding(self, reader: Holder, size: int) -> None:
        """Note that a reader has just made progress and holds this much unsent output.

        Past the shared budget, those that have been still the longest are dropped. They resume exactly.
        """
        self._unsent_bytes += size - self._unsent.pop(reader, 0)
        while size and self._unsent and self._unsent_bytes > self._settings.max_buffered_bytes:
            stillest = next(iter(self._unsent))
            self._unsent_bytes -= self._unsent.pop(stillest)
            stillest.drop("stalled")
        if size:
            self._unsent[reader] = size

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
