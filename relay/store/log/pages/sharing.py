"""Large frames are fetched once, and shared for as long as any reader holds them."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from weakref import WeakValueDictionary

from relay.protocol.entries import Batch
from relay.store.log.pages.budget import Budget

Fetch = Callable[[], Awaitable[Batch]]


class Sharing:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._held: WeakValueDictionary[Hashable, Batch] = WeakValueDictionary()
        self._fetching: dict[Hashable, asyncio.Task[Batch]] = {}
        self._askers: Counter[Hashable] = Counter()

    async def get(self, key: Hashable, size: int, fetch: Fetch) -> Batch:
        """What `fetch` gives, which is about `size` bytes. It is called when there is room for that."""
        if (batch := self._held.get(key)) is not None:
            return batch
        if key not in self._fetching:
            self._fetching[key] = asyncio.create_task(self._fetch(key, size, fetch))
        self._askers[key] += 1
        try:
            return await asyncio.shield(self._fetching[key])
        finally:
            self._askers[key] -= 1
            if not self._askers[key]:
                del self._askers[key]
                self._fetching.pop(key).cancel()

    async def _fetch(self, key: Hashable, size: int, fetch: Fetch) -> Batch:
        async with self._budget.reserve(2 * size) as share:  # the frames, and their encoding
            batch = self._held[key] = await fetch()
            batch.count_in(share)
            return batch
