"""`Worker`: runs a Python function for each of a pool's prompts."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from relay.agents.publishing.sender import Filter
from relay.agents.workers.dispatcher import Dispatcher
from relay.agents.workers.prompted import PromptedTurn
from relay.settings import Settings

Answer = Callable[[PromptedTurn], Awaitable[None]]


class Worker:
    """Serves the sessions that were made for `agent`, together with any other workers of that name.

    `url` is a Redis URL; without it, RELAY_REDIS or the embedded Redis. `filter` and `settings` are as
    for `Publisher`. A worker serves once.
    """

    def __init__(
        self, agent: str, url: str | None = None, *, filter: Filter | None = None, **settings: Any
    ) -> None:
        chosen = Settings.from_env(**settings | ({} if url is None else {"redis": url}))
        self._dispatcher = Dispatcher(agent, chosen, filter)

    def run(self, answer: Answer) -> None:
        """`serve` in an event loop of its own, with SIGTERM, SIGHUP and Ctrl-C calling `stop`."""
        asyncio.run(self._dispatcher.serve_until_signal(lambda job: answer(PromptedTurn(job))))

    async def serve(self, answer: Answer) -> None:
        """Call `await answer(turn)` for each prompt, up to `max_turns` at once, until `stop`.

        The turn ends when `answer` returns or raises. It is cancelled if it runs past a limit.
        """
        await self._dispatcher.serve(lambda job: answer(PromptedTurn(job)))

    def stop(self) -> None:
        """Take no more prompts, and give running turns `worker_drain_seconds`. A second call ends them."""
        self._dispatcher.stop()
