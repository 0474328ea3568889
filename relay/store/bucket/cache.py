"""The segments, and their folded turns, that a process has fetched lately. They stay packed."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

from relay.protocol.conversation.folded import PackedTurn
from relay.protocol.errors import RelayError
from relay.store.bucket import folded_segments, layout, segments
from relay.store.bucket.client import Bucket
from relay.store.bucket.layout import Segment
from relay.store.bucket.marker import Marker
from relay.store.bucket.segments import Block
from relay.store.bucket.stats import ArchiveStats

logger = logging.getLogger("relay")

_SEGMENTS_AT_ONCE = 8
_FOLDED_AT_ONCE = 24  # These are small, and a search reads one for each of a user's chats.
_OVERHEAD_BYTES = 1024  # The memory that a cached segment takes, however small it is.

_Parser = Callable[[bytes], object]
"""Returns None for an object that is damaged."""


class SegmentCache:
    def __init__(self, bucket: Bucket, marker: Marker, limit: int) -> None:
        self.bucket, self.marker, self.stats, self._room = bucket, marker, ArchiveStats(), limit
        self._kept: OrderedDict[str, tuple[Any, int]] = OrderedDict()
        """By path, what an object was parsed to, and the memory that this takes."""
        self._fetching: dict[str, asyncio.Task[Any]] = {}
        self._segment_slots = asyncio.Semaphore(_SEGMENTS_AT_ONCE)
        self._folded_slots = asyncio.Semaphore(_FOLDED_AT_ONCE)
        self._is_failing = False

    async def blocks(self, folder: str, segment: Segment) -> list[Block] | None:
        """None if the segment is missing or damaged. Raises if the bucket gives no answer."""
        found: list[Block] | None = await self._read(f"{folder}/{segment.name}", partial(_split, segment))
        return found

    async def folded_turns(self, folder: str, segment: Segment) -> list[PackedTurn] | None:
        """None if they have to be made from the segment. Raises if the bucket gives no answer."""
        path = f"{folder}/{layout.folded_name(segment.name)}"
        found: list[PackedTurn] | None = await self._read(path, folded_segments.parse)
        return found

    def fetch(self, folder: str, segment: Segment) -> None:
        """Start to download the segment, if need be."""
        self._start(f"{folder}/{segment.name}", partial(_split, segment))

    def fetch_folded_turns(self, folder: str, segment: Segment) -> None:
        self._start(f"{folder}/{layout.folded_name(segment.name)}", folded_segments.parse)

    def report(self, session: str, folder: str, segment: Segment) -> None:
        self.stats.damaged += 1
        facts = {"session": session, "object": f"{folder}/{segment.name}"}
        logger.error("A segment is missing or damaged, so its readers get a gap", extra={"facts": facts})

    async def close(self) -> None:
        for task in self._fetching.values():
            task.cancel()
        await asyncio.gather(*self._fetching.values(), return_exceptions=True)

    async def _read(self, path: str, parse: _Parser) -> Any:
        if path in self._kept:
            self._kept.move_to_end(path)
            return self._kept[path][0]
        self._start(path, parse)
        return await asyncio.shield(self._fetching[path])

    def _start(self, path: str, parse: _Parser) -> None:
        if path not in self._kept and path not in self._fetching:
            task = self._fetching[path] = asyncio.create_task(self._fetch(path, parse))
            task.add_done_callback(lambda _: (self._fetching.pop(path), task.cancelled() or task.exception()))

    async def _fetch(self, path: str, parse: _Parser) -> object:
        async with self._folded_slots if parse is folded_segments.parse else self._segment_slots:
            data = await self._get(path)
            if data is None or (parsed := parse(data)) is None:
                return None
        self._kept[path] = parsed, _OVERHEAD_BYTES + len(data)
        self._room -= _OVERHEAD_BYTES + len(data)
        while self._room < 0:
            self._room += self._kept.popitem(last=False)[1][1]
        return parsed

    async def _get(self, path: str) -> bytes | None:
        try:
            if (data := await self.bucket.get(path)) is None:
                await self.marker.require()  # In the wrong bucket every segment is missing.
        except RelayError as error:
            self.stats.failures["read"] += 1
            if not self._is_failing:
                logger.error("Cannot read old history: %s", error)
            self._is_failing = True
            raise
        self.stats.reads += 1
        self._is_failing = False
        return data


def _split(segment: Segment, data: bytes) -> list[Block] | None:
    return segments.split(segment, data) if segments.is_whole(segment, data) else None
