"""Cancels a block of async code when an event is set."""

import asyncio
import contextlib
from collections.abc import AsyncIterator


@contextlib.asynccontextmanager
async def until(event: asyncio.Event) -> AsyncIterator[None]:
    """Once `event` is set, cancel what the block awaits, and go on after the block."""
    limit = asyncio.timeout(None)

    async def watch() -> None:
        await event.wait()
        limit.reschedule(asyncio.get_running_loop().time())

    try:
        async with limit:
            watching = asyncio.create_task(watch())
            try:
                yield
            finally:
                watching.cancel()
    except TimeoutError:
        if not limit.expired():
            raise
