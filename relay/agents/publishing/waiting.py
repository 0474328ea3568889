"""Work that an event cuts short, and work that is tried again."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from relay.protocol.errors import RelayError, is_passing
from relay.protocol.retries import Backoff

T = TypeVar("T")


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


async def retry(
    call: Callable[[], Awaitable[T]], seconds: float, may_pass: Callable[[RelayError], bool] = is_passing
) -> T:
    backoff, give_up_at = Backoff(0.1, 0.5), time.monotonic() + seconds
    while True:
        try:
            return await call()
        except RelayError as error:
            if not may_pass(error) or time.monotonic() > give_up_at:
                raise
        await asyncio.sleep(backoff.fail(time.monotonic()))
