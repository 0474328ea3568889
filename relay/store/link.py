"""One pipelined connection to one Redis node.

redis-py's pools and pipelines cost two to four times the CPU for a call, and cannot keep WAIT on the
connection that wrote. A link never reconnects: once it fails, `Connections` makes another.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import hiredis
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import RedisError, ResponseError

from relay.protocol.errors import RelayError

Command = tuple[Any, ...]
"""Its words are bytes, str or int."""

_TICK = 0.5
_PING_AFTER = 2  # ticks of silence
_STALLED_AFTER = 4


class Link:
    def __init__(
        self,
        connection: AbstractConnection,
        name: str,
        timeout: float,
        *,
        gather: float = 0.0,
        on_push: Callable[[Any], None] | None = None,
        on_failure: Callable[[], None] | None = None,
    ) -> None:
        """With `on_push` this is a subscriber: every reply goes there, and only `post` may be used."""
        self.failure: str | None = None
        self.failed_at = 0.0
        self.steady_since: float | None = None
        """Since when the node has answered without a pause."""
        self._connection = connection
        self._name = name
        self._timeout = timeout
        self._gather = gather
        self._on_push = on_push
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        self._unsent: list[bytes] = []
        self._waiting: deque[tuple[asyncio.Future[list[Any]], int]] = deque()
        self._due = asyncio.Event()
        self._quiet_ticks = 0
        self._timer = self._loop.call_later(_TICK, self._tick)
        self._tasks = [self._loop.create_task(self._write())]

    def send(self, commands: Sequence[Command]) -> asyncio.Future[list[Any]]:
        """One reply for each command. An error reply is a value; a lost connection raises `unavailable`."""
        if self.failure:
            raise RelayError("unavailable", self.failure)
        future: asyncio.Future[list[Any]] = self._loop.create_future()
        self._unsent += map(hiredis.pack_command, commands)
        self._waiting.append((future, len(commands)))
        self._due.set()
        return future

    def post(self, command: Command) -> None:
        if not self.failure:
            self._unsent.append(hiredis.pack_command(command))
            self._due.set()

    def fail(self, cause: object) -> None:
        if self.failure:
            return
        self.failure = f"Redis at {self._name} is unavailable: {cause}"
        self.failed_at, self.steady_since = time.monotonic(), None
        self._timer.cancel()
        self._unsent.clear()
        self._due.set()
        for task in self._tasks:
            task.cancel()
        self._tasks.append(self._loop.create_task(self._connection.disconnect(nowait=True)))
        while self._waiting:
            future, _ = self._waiting.popleft()
            if not future.done():
                future.set_exception(RelayError("unavailable", self.failure))
                future.exception()  # nobody awaits a ping
        if self._on_failure:
            self._on_failure()

    async def close(self) -> None:
        self._on_failure = None
        self.fail("closed")
        await asyncio.wait(self._tasks, timeout=1)

    async def _write(self) -> None:
        written = 0.0
        try:
            await self._connection.connect()  # type: ignore[no-untyped-call]
            self.steady_since = time.monotonic()
            self._tasks.append(self._loop.create_task(self._read()))
            # On Python 3.11 redis-py can swallow a cancellation, so both loops check the flag.
            while not self.failure:
                await self._due.wait()
                if self._gather and (wait := written + self._gather - time.monotonic()) > 0:
                    await asyncio.sleep(wait)
                self._due.clear()
                data, self._unsent, written = b"".join(self._unsent), [], time.monotonic()
                if data and not self.failure:
                    await self._connection.send_packed_command(data, check_health=False)
        except (RedisError, OSError) as error:
            self.fail(error)

    async def _read(self) -> None:
        replies: list[Any] = []
        while not self.failure:
            try:
                reply = await self._connection.read_response(disconnect_on_error=False)
            except ResponseError as error:
                reply = error.with_traceback(None)
            except (RedisError, OSError) as error:
                return self.fail(error)
            self._quiet_ticks = 0
            if self._on_push:
                self._on_push(reply)
            elif self._waiting:
                replies.append(reply)
                future, count = self._waiting[0]
                if len(replies) == count:
                    self._waiting.popleft()
                    if not future.done():
                        future.set_result(replies)
                    replies = []
            del reply  # it may be a large frame

    def _tick(self) -> None:
        """Find a half-open connection. Ticks are counted, not timed, so a pause of ours blames nobody."""
        self._quiet_ticks += 1
        if (self._quiet_ticks - _PING_AFTER) * _TICK >= self._timeout:
            return self.fail(f"no answer for {self._timeout:g} s")
        if self._quiet_ticks >= _STALLED_AFTER and self.steady_since:
            self.steady_since = time.monotonic()
        if self._quiet_ticks == _PING_AFTER:
            (self.post if self._on_push else lambda ping: self.send([ping]))(("PING",))
        self._timer = self._loop.call_later(_TICK, self._tick)
