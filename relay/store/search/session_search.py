"""`SessionSearch`: goes through a caller's sessions in the order of the list, and scans each one's text.

The cached text is never trusted by itself. Each search first reads every session's version from Redis, so it
sees what has changed on any replica, and never finds a deleted session.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple

from relay.pacing import Pacer, paced
from relay.protocol.conversation import search
from relay.protocol.errors import RelayError
from relay.protocol.reads.entries import Session
from relay.settings import Settings
from relay.store.index.session_index import Place, SessionIndex, decode_cursor, encode_cursor, is_unlisted
from relay.store.log.session_log import SessionLog
from relay.store.search import loading
from relay.store.search.texts import SessionText, TextCache, Version

PAGE_SECONDS = 3.0
_NAMES_AT_ONCE, _CHECKS_AT_ONCE, _LOADS_AT_ONCE = 1000, 250, 20
_LOADS_AHEAD = 32
_SWEEP_SECONDS = 30


class Match(NamedTuple):
    state: Session
    turn: int | None
    """None if only the title has any of the words."""
    snippet: str


_Coming = SessionText | asyncio.Task[SessionText | None]


class SessionSearch:
    def __init__(self, index: SessionIndex, log: SessionLog, settings: Settings) -> None:
        self._index, self._log = index, log
        self._cache = TextCache(settings.max_buffered_bytes // 2)
        self._loading: dict[tuple[str, Version], asyncio.Task[SessionText | None]] = {}
        """A search starts at each key that a user presses, and those share their loads."""
        self._slots = asyncio.Semaphore(_LOADS_AT_ONCE)

    async def page(
        self, patterns: Sequence[str], words: Sequence[bytes], limit: int, *, updated_after: int, cursor: str
    ) -> tuple[dict[str, Match], str | None]:
        """The sessions that have all the words, and the cursor of the next page.

        A page that runs out of time has a cursor too, even if it has no session.
        """
        after, found = decode_cursor(cursor), dict[str, SessionText]()
        deadline, pacer = time.monotonic() + PAGE_SECONDS, Pacer()
        reached: Place | None = None
        async with contextlib.aclosing(self._texts(patterns, updated_after, after)) as texts:
            async for place, coming in texts:
                if reached and (len(found) == limit or not await _is_in_time(coming, deadline)):
                    break
                text = await asyncio.shield(coming) if isinstance(coming, asyncio.Task) else coming
                if text and text.has_all(words):
                    found[place[1]] = text
                reached = place
                if pacer.is_due:
                    await pacer.pause()
            else:
                reached = None
        return await self._matches(found, words), encode_cursor(reached)

    async def drop_unused_texts(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self._cache.drop_unused()

    async def close(self) -> None:
        for task in (tasks := list(self._loading.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _texts(
        self, patterns: Sequence[str], updated_after: int, after: Place | None
    ) -> AsyncGenerator[tuple[Place, _Coming]]:
        """Each session's current text, or the task that loads it. Those run a little ahead of the caller."""
        while True:
            places, after = await self._index.places(
                patterns, _NAMES_AT_ONCE, updated_after=updated_after, after=after
            )
            for start in range(0, len(places), _CHECKS_AT_ONCE):
                some = places[start : start + _CHECKS_AT_ONCE]
                rows = await self._log.fields_of([session for _, session in some], Version._fields)
                waiting: deque[tuple[Place, _Coming]] = deque()
                for place, row in zip(some, rows, strict=True):
                    waiting.append((place, self._text(place[1], Version(*row))))
                    if len(waiting) > _LOADS_AHEAD:
                        yield waiting.popleft()
                while waiting:
                    yield waiting.popleft()
            if after is None:
                return

    def _text(self, session: str, version: Version) -> _Coming:
        known = self._cache.get(session)
        if known and known.version == version:
            return known
        if (task := self._loading.get(key := (session, version))) is None:
            task = self._loading[key] = asyncio.create_task(self._load(session, version, known))
            task.add_done_callback(
                lambda done: (self._loading.pop(key), done.cancelled() or done.exception())
            )
        return task

    async def _load(self, session: str, version: Version, known: SessionText | None) -> SessionText | None:
        """None for a session that the list would leave out."""
        is_same_session = known is not None and known.version.created == version.created
        try:
            async with self._slots:
                text = await loading.load(self._log, session, version, known if is_same_session else None)
        except RelayError as error:
            if not is_unlisted(error):
                raise
            self._cache.drop(session)
            return None
        if text.is_whole and version.created:  # A state that has to be repaired first has no version.
            self._cache.put(session, text)
        return text

    async def _matches(self, found: dict[str, SessionText], words: Sequence[bytes]) -> dict[str, Match]:
        shown = await asyncio.gather(*(self._show(session, text, words) for session, text in found.items()))
        matches = {}
        for (session, state), where in zip((await self._log.states(list(found))).items(), shown, strict=True):
            if isinstance(state, RelayError):
                if not is_unlisted(state):
                    raise state
            elif where:
                matches[session] = Match(state, *where)
        return matches

    async def _show(
        self, session: str, text: SessionText, words: Sequence[bytes]
    ) -> tuple[int | None, str] | None:
        """The turn and the snippet. The cache has no text as it was written, so the turn is read again."""
        if (turn := text.best_turn(words)) is None:
            return None, await paced(search.snippet(text.version.shown_title, words))
        try:
            folded = await (await self._log.paths(session)).turn(turn)
            later, moved = text.revisions.get(turn, ()), loading.positions_of(text.revisions)
            written = await loading.text_of(self._log, session, folded, later, moved)
        except RelayError as error:
            if not is_unlisted(error):
                raise
            return None
        return turn, await paced(search.snippet(written, words))


async def _is_in_time(coming: _Coming, deadline: float) -> bool:
    """Wait for the text, but not past the deadline. A load goes on after that, for the next page."""
    if isinstance(coming, asyncio.Task) and not coming.done():
        return bool((await asyncio.wait([coming], timeout=max(0, deadline - time.monotonic())))[0])
    return time.monotonic() < deadline
