"""One prompted turn on a worker: what led to it, and the limits on whatever answers it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from relay.agents.publishing.sender import Sender
from relay.agents.publishing.turn_writer import Overdue, TurnWriter
from relay.agents.publishing.waiting import retry
from relay.protocol.conversation.history import History
from relay.store import Store

HISTORY_TURNS, HISTORY_CHARS = 50, 100_000
UNWIND_SECONDS = 3.0

Answer = Callable[["Job"], Awaitable[None]]
T = TypeVar("T")


class Job:
    def __init__(self, sender: Sender, store: Store, session: str, params: dict[str, Any]) -> None:
        self.turn = TurnWriter(sender, session)
        self.params = params
        self.prompt: list[dict[str, Any]] = params["prompt"]
        self.store, self.pager = store, store.pager(session)
        self._settings = sender.settings

    async def retry(self, call: Callable[..., Awaitable[T]], *arguments: object) -> T:
        """A turn's writes outlast a failover, so its reads must too."""
        return await retry(lambda: call(*arguments), self._settings.publish_timeout)

    async def history(self, max_turns: int, max_chars: int, *, tools: bool = False) -> list[dict[str, str]]:
        async def read() -> list[dict[str, str]]:
            history = History(max_chars, tools=tools)
            async for entries in self.store.pager(self.turn.session).turns_before(self.turn.id, max_turns):
                history.add(entries)
            return history.messages()

        return await self.retry(read)

    async def supervise(
        self, answer: Answer, stop: asyncio.Event, on_start: Callable[[], Awaitable[None]]
    ) -> None:
        """Run `answer` until it is done, or until something says that it must not go on."""
        seconds = self._settings.max_turn_seconds
        answering = asyncio.ensure_future(answer(self))
        ignored = asyncio.create_task(self._cancel_is_ignored())
        stopped = asyncio.create_task(stop.wait())
        taken_away = self.turn.outbox.task
        try:
            await on_start()
            ends: list[asyncio.Future[Any]] = [answering, ignored, stopped, taken_away]
            done, _ = await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (answering, ignored, stopped):
                task.cancel()
            await asyncio.wait([answering], timeout=UNWIND_SECONDS)
        if answering in done:
            try:
                answering.result()
            except asyncio.CancelledError as error:
                if not self.turn.cancelled.is_set():  # readers would take it for the user's Stop
                    raise RuntimeError("the function was cancelled, but not its turn") from error
        elif stopped in done:
            raise Overdue("worker_lost", "The worker stopped before the turn ended.")
        elif not done:
            raise Overdue("turn_timeout", f"The turn took more than {seconds:g} seconds.")

    async def _cancel_is_ignored(self) -> None:
        await self.turn.cancelled.wait()
        await asyncio.sleep(self._settings.cancel_timeout)
