"""`Worker`: runs a Python function for each of a pool's prompts."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from relay.agents.publishing.sender import Filter, Model
from relay.agents.publishing.targets import target_settings
from relay.agents.workers.dispatcher import Dispatcher
from relay.agents.workers.prompted_turn import PromptedTurn
from relay.agents.workers.runner import TurnRunner
from relay.agents.workers.steps import TurnSteps
from relay.client.http import Token
from relay.protocol import jsontext
from relay.protocol.options import Offer, listed
from relay.settings import Settings

TurnFunction = Callable[[PromptedTurn], Awaitable[None]]


class Worker:
    """Serves the sessions that were made for `agent`, together with any other workers of that name.

    `url` is a relay's http(s) URL, or a Redis URL. Without it, that is RELAY_URL, RELAY_REDIS or the embedded
    Redis. `token` is a worker key, or a token with the `work` scope. `filter` and `settings` are as for
    `Publisher`. `options` are ACP config options, which clients may set for a session. A worker that
    has stopped cannot serve again.
    """

    def __init__(
        self,
        agent: str,
        url: str | None = None,
        *,
        token: Token = None,
        options: Sequence[Mapping[str, Any] | Model] = (),
        filter: Filter | None = None,
        **settings: Any,
    ) -> None:
        chosen = Settings.from_env(**settings | target_settings(url))
        self._offer = Offer(listed([jsontext.plain(each) for each in options]))
        if len(self._offer.options) < len(options):
            raise ValueError('an option needs an "id", and a string or a boolean as its "currentValue"')
        self._dispatcher = Dispatcher(agent, chosen, self._offer, filter, token=token)

    def run(self, answer: TurnFunction) -> None:
        """`serve` in an event loop of its own, with SIGTERM, SIGHUP and Ctrl-C calling `stop`."""
        asyncio.run(self._dispatcher.serve_until_signal(functools.partial(self._answer, answer)))

    async def serve(self, answer: TurnFunction) -> None:
        """Call `await answer(turn)` for each prompt, up to `max_turns` at once, until `stop`.

        The turn ends when `answer` returns or raises. It is cancelled if it runs past a limit.
        """
        await self._dispatcher.serve(functools.partial(self._answer, answer))

    def stop(self) -> None:
        """Take no more prompts, and let running turns finish. A second call ends them."""
        self._dispatcher.stop()

    async def _answer(self, answer: TurnFunction, runner: TurnRunner) -> None:
        chosen = await runner.config() if self._offer.options else {}
        steps = TurnSteps(runner)
        try:
            await answer(PromptedTurn(runner, steps, self._offer.resolve(chosen)))
        except Exception:
            await steps.release_output()
            raise
        finally:
            steps.close()
        await steps.release_output()
