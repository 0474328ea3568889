"""A reader that follows a session in the background, as a browser would."""

import asyncio
import contextlib
import itertools
import time

import httpx

from tests.harness.streams import frames_of, names_of, open_stream, texts_of
from tests.harness.waiting import eventually


class Watcher:
    """When a stream is closed or refused, it resumes on the next relay. `events` has all it was sent."""

    def __init__(self, relays, session, **query):
        self.events, self.closed_at = [], []
        self._relays = relays if isinstance(relays, list) else [relays]
        self._session, self._query = session, {"wait": 120, **query}

    async def __aenter__(self):
        self._task = asyncio.create_task(self._follow())
        await self.until(lambda: self.events)
        return self

    async def __aexit__(self, *exception):
        self._task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._task

    @property
    def notices(self):
        return [name for name in names_of(self.events) if name not in ("frame", "live")]

    @property
    def shown(self):
        """The events since the last reset."""
        resets = [number for number, event in enumerate(self.events) if event.name == "reset"]
        return self.events[resets[-1] + 1 :] if resets else self.events

    @property
    def texts(self):
        return texts_of(self.shown)

    @property
    def endings(self):
        """Each turn's stopReason, or the reason of its error."""
        frames = frames_of(self.shown)
        outcomes = [frame.get("result") or frame.get("error", {}).get("data", {}) for frame in frames]
        return [reason for each in outcomes if (reason := each.get("stopReason") or each.get("reason"))]

    @property
    def heartbeats(self):
        return sum(event.data == b"heartbeat" for event in self.events)

    async def until(self, condition):
        def met():
            if self._task.done():
                self._task.result()
            return condition()

        try:
            await eventually(met)
        except AssertionError as error:
            raise AssertionError(
                f"{error}; it has {self.texts[-20:]}, {self.notices}, {self.endings}"
            ) from None

    async def sees(self, *texts):
        """Wait until exactly these texts are shown."""
        await self.until(lambda: self.texts == [str(text) for text in texts])

    async def beats(self, count):
        """Wait for that many more heartbeats."""
        wanted = self.heartbeats + count
        await self.until(lambda: self.heartbeats >= wanted)

    async def _follow(self):
        headers = {}
        for relay in itertools.cycle(self._relays):
            with contextlib.suppress(httpx.TransportError):
                async with open_stream(relay, self._session, headers, **self._query) as stream:
                    while event := await stream.next():
                        self.events.append(event)
                        headers = {"Last-Event-ID": event.id} if event.id else headers
                        if event.name == "end":
                            return
                self.closed_at.append(time.monotonic())
            await asyncio.sleep(0.05)
