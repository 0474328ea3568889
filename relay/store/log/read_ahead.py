"""Reads that start early, so that Redis works on the next page while a fast reader takes the current one."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

_READS_AHEAD = 4
_READ_AHEAD_SECONDS = 0.1  # This is short, so that a slow reader holds no page and gets no stale one.

_Found = TypeVar("_Found")


class ReadAhead(Generic[_Found]):
    def __init__(self) -> None:
        self._reads: dict[Hashable, tuple[asyncio.Task[_Found], asyncio.TimerHandle]] = {}
        self._taken: set[asyncio.Task[_Found]] = set()
        """Taken reads that have not finished. They count, or a slow Redis would have one for every reader."""

    async def start(self, key: Hashable, read: Callable[[], Coroutine[Any, Any, _Found]]) -> None:
        if len(self._reads) + len(self._taken) < _READS_AHEAD and key not in self._reads:
            task = asyncio.create_task(read())
            task.add_done_callback(lambda _: task.cancelled() or task.exception())
            self._reads[key] = (
                task,
                asyncio.get_running_loop().call_later(_READ_AHEAD_SECONDS, self._drop, key),
            )
            await asyncio.sleep(0)  # The read goes out before the caller takes up the CPU.

    def take(self, key: Hashable) -> asyncio.Task[_Found] | None:
        if key not in self._reads:
            return None
        task, timer = self._reads.pop(key)
        timer.cancel()
        if not task.done():
            self._taken.add(task)
            task.add_done_callback(self._taken.discard)
        return task

    def _drop(self, key: Hashable) -> None:
        self._reads.pop(key)[0].cancel()
