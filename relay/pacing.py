"""Runs a long computation in short slices, so that the event loop serves others in between."""

import asyncio
import time
from typing import TypeVar

from relay.protocol.pausable import Pausable

_SLICE_SECONDS = 0.003

_Result = TypeVar("_Result")


class Pacer:
    """For a loop that may find its next piece of work ready for a long time."""

    def __init__(self) -> None:
        self._pause_at = time.monotonic() + _SLICE_SECONDS

    @property
    def is_due(self) -> bool:
        return time.monotonic() > self._pause_at

    async def pause(self) -> None:
        await asyncio.sleep(0)
        self._pause_at = time.monotonic() + _SLICE_SECONDS


async def paced(work: Pausable[_Result]) -> _Result:
    pacer = Pacer()
    while True:
        try:
            next(work)
        except StopIteration as done:
            result: _Result = done.value
            return result
        if pacer.is_due:
            await pacer.pause()
