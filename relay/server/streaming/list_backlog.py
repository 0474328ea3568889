"""The recent changes to the list of sessions, shared by the list streams that are resuming.

When a replica stops, all of its readers resume at once. The backlog reads the lifecycle stream once for them
all, from its end back to the oldest of their cursors. It keeps only each session's latest change, and files
that by name, so a reader pays for its own sessions and not for other users'.
"""

import asyncio
import time
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from relay.protocol.errors import RelayError
from relay.protocol.names import LAST_NAME
from relay.store import Store
from relay.store.events import Failover, LifecycleEntry

_KEEP_SECONDS = 10
_REACH_ENTRIES = 110_000
"""How far back a cursor may be. The docs promise 100,000 changes, and the stream is trimmed to about that."""
_MAX_ENTRIES = 150_000
"""New changes can grow a window to this size. Then it is replaced."""
_PAGE_ENTRIES = 1000
_STEP_CHANGES = 250
"""A reader gets this many changes at a time, which bounds what waits in memory for a slow one."""
_STEP_WORK = 2000
"""A step goes on to another page until it has looked at this many names and patterns."""


class ListChange(NamedTuple):
    offset: int
    session: str


class BacklogStep(NamedTuple):
    changes: list[ListChange]
    """In the order of the log. A change is left out if its session has a later one."""
    cursor: int
    is_last: bool


class _Page:
    def __init__(self) -> None:
        self.offsets = array("q")
        """Of all its entries, since any of them can be a reader's cursor."""
        self.sessions: list[str] = []
        """Sorted. Each had its latest change in this page when it was added."""
        self.changes: list[ListChange] = []
        """In the order of the log. Each was its session's latest when it was added."""

    def matching(self, patterns: Collection[str]) -> set[str]:
        found: set[str] = set()
        for pattern in patterns:
            prefix = pattern.removesuffix("*")
            start = bisect_left(self.sessions, prefix)
            end = bisect_right(self.sessions, prefix if prefix == pattern else prefix + LAST_NAME, start)
            found.update(self.sessions[start:end])
        return found


class Window:
    """The entries of the lifecycle stream after `start` and through `end`, with no failover. No I/O."""

    def __init__(self, offset: int) -> None:
        self.start = self.end = offset
        self.entry_count = 0
        self._pages: list[_Page] = []
        self._latest: dict[str, ListChange] = {}
        self._is_at_first = False

    @property
    def can_prepend(self) -> bool:
        return not self._is_at_first and self.entry_count < _REACH_ENTRIES

    def append(self, entries: Sequence[LifecycleEntry]) -> None:
        """Add the entries that follow `end`."""
        if entries:
            if not self._pages or len(self._pages[-1].offsets) >= _PAGE_ENTRIES:
                self._pages.append(_Page())
            self._fill(self._pages[-1], entries)
            self.end = entries[-1].offset

    def prepend(self, entries: Sequence[LifecycleEntry]) -> None:
        """Add the entries that lead to `start`, including that one. The first becomes the new `start`."""
        first = max((index for index, each in enumerate(entries) if each.change.has(Failover)), default=0)
        if len(entries) > first + 1:
            self._pages.insert(0, _Page())
            self._fill(self._pages[0], entries[first + 1 :])
            self.start = entries[first].offset
        else:  # Nothing leads to `start`, or `start` is a failover.
            self._is_at_first = True

    def step(self, cursor: int, patterns: Collection[str]) -> BacklogStep | None:
        """The next changes that match, or None if the cursor is no place in this window."""
        if cursor != self.start and not self._has(cursor):
            return None
        changes: list[ListChange] = []
        work = 0
        for page in self._pages[bisect_right(self._pages, cursor, key=_last_offset) :]:
            sessions, last = page.matching(patterns), _last_offset(page)
            changes += islice(self._changes_of(sessions, page, cursor), _STEP_CHANGES + 1)
            if len(changes) > _STEP_CHANGES:
                return BacklogStep(changes[:_STEP_CHANGES], changes[_STEP_CHANGES - 1].offset, is_last=False)
            cursor, work = last, work + len(sessions) + len(patterns)
            if work >= _STEP_WORK:
                break
        return BacklogStep(changes, cursor, is_last=cursor == self.end)

    def _changes_of(self, sessions: set[str], page: _Page, cursor: int) -> Iterable[ListChange]:
        """Those latest changes of the sessions that are in this page and after the cursor, in order."""
        latest = self._latest
        if len(sessions) > _STEP_CHANGES:  # Several steps will take from this page, so none sorts it all.
            later = page.changes[bisect_right(page.changes, cursor, key=_offset) :]
            return (each for each in later if each.session in sessions and latest[each.session] is each)
        last = _last_offset(page)
        return sorted([each for each in map(latest.__getitem__, sessions) if cursor < each.offset <= last])

    def _has(self, offset: int) -> bool:
        index = bisect_left(self._pages, offset, key=_last_offset)
        if index == len(self._pages):
            return False
        offsets = self._pages[index].offsets
        return offsets[bisect_left(offsets, offset)] == offset

    def _fill(self, page: _Page, entries: Sequence[LifecycleEntry]) -> None:
        page.offsets.extend(entry.offset for entry in entries)
        self.entry_count += len(entries)
        added = []
        for offset, session, change, _ in reversed(entries):
            known = self._latest.get(session)
            if (known is None or known.offset < offset) and change.is_listed:
                added.append(latest := ListChange(offset, session))
                self._latest[session] = latest
                if known is None or known.offset < page.offsets[0]:
                    page.sessions.append(session)
        page.sessions.sort()
        page.changes += reversed(added)


_offset = attrgetter("offset")


def _last_offset(page: _Page) -> int:
    return page.offsets[-1]


class ListBacklog:
    def __init__(self, store: Store) -> None:
        self._lifecycle = store.lifecycle
        self._window: Window | None = None
        self._current_at = 0.0
        """The window has every change from before this time."""
        self._expiry: asyncio.TimerHandle | None = None
        self._lock = asyncio.Lock()
        """Readers take turns. So no page is read twice, and a step of the event loop serves only one."""
        self._failures = 0

    async def step(self, cursor: int, patterns: Collection[str]) -> BacklogStep | None:
        """The next changes that match. The last step covers every change from before the call.

        None means that changes may be missed: the cursor is too old, or a failover has come after it.
        """
        asked_at, failures, is_checked = time.monotonic(), self._failures, False
        while True:
            async with self._lock:  # It is released after each page, for the readers that are less behind.
                if self._failures != failures:  # Each reader in the queue would wait for its own timeout.
                    raise RelayError("unavailable", "Redis did not give the changes to the list")
                try:
                    window = await self._window_as_of(asked_at)
                    if cursor >= window.start or not window.can_prepend:
                        return window.step(cursor, patterns)
                    if not (is_checked := is_checked or await self._lifecycle.has(cursor)):
                        return None
                    window.prepend(await self._lifecycle.ending_at(window.start))
                    self._keep(window)
                except RelayError:
                    self._failures += 1
                    raise

    async def _window_as_of(self, moment: float) -> Window:
        window, now = self._window, time.monotonic()
        if window and self._current_at > moment:
            return window
        if not (window and await self._read_to_end(window)):
            self._keep(window := Window(await self._lifecycle.last()))
        self._current_at = now
        return window

    async def _read_to_end(self, window: Window) -> bool:
        """Returns whether the window is still of use."""
        while window.entry_count < _MAX_ENTRIES:
            entries = await self._lifecycle.after(window.end)
            if entries is None or any(entry.change.has(Failover) for entry in entries):
                return False
            window.append(entries)
            if len(entries) + 1 < self._lifecycle.PAGE_ENTRIES:
                return True
        return False

    def _keep(self, window: Window) -> None:
        """Only reading further back renews the time, so a steady trickle of readers keeps no old changes."""
        if self._expiry:
            self._expiry.cancel()
        self._window = window
        self._expiry = asyncio.get_running_loop().call_later(_KEEP_SECONDS, self._forget)

    def _forget(self) -> None:
        self._window = None
