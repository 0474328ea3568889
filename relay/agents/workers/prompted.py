"""A turn that a client's prompt has started, from its worker's side."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from relay.agents.publishing.publisher import Publisher
from relay.agents.publishing.turn import Turn, subject_of
from relay.protocol.conversation.history import History, text_of
from relay.protocol.errors import RelayError, is_passing
from relay.store import Store
from relay.store.log import conversations

HISTORY_TURNS, HISTORY_CHARS = 50, 100_000

T = TypeVar("T")


class PromptedTurn(Turn):
    """What a `Worker` gives its function: a `Turn`, and what led to it."""

    def __init__(self, publisher: Publisher, store: Store, session: str, params: dict[str, Any]) -> None:
        super().__init__(publisher, publisher._outbox(session))
        self.prompt: list[dict[str, Any]] = params["prompt"]
        """The prompt's ACP content blocks."""
        self.prompt_text = text_of(self.prompt)
        """Their text. A block with none, such as an image, is named in brackets."""
        self.subject = subject_of(params)
        """The `sub` of the token that sent the prompt, if it had one."""
        self._store, self._params = store, params

    async def history(
        self, *, max_turns: int = HISTORY_TURNS, max_chars: int = HISTORY_CHARS
    ) -> list[dict[str, str]]:
        """The conversation before this prompt, oldest first, as `{"role", "content"}` messages of text.

        The roles are `user` and `assistant`. Past either limit, the oldest turns are left out whole.
        """
        if max_turns < 1 or max_chars < 1:
            raise ValueError("max_turns and max_chars must be 1 or more")
        return await self._recall(max_turns, max_chars)

    async def cancelled_by(self) -> str | None:
        """The `sub` of the token that cancelled this turn, if one did."""
        return subject_of(await self._patiently(conversations.cancel_of, self.id))

    async def _recall(self, max_turns: int, max_chars: int, *, tools: bool = False) -> list[dict[str, str]]:
        async def read(store: Store, session: str) -> list[dict[str, str]]:
            history = History(max_chars, tools=tools)
            async for entries in conversations.entries_before(store, session, self.id, max_turns):
                history.add(entries)
            return history.messages()

        return await self._patiently(read)

    async def _patiently(self, call: Callable[..., Awaitable[T]], *arguments: object) -> T:
        """Call with the store and the session. A turn's writes outlast a failover, so its reads must too."""
        give_up_at = time.monotonic() + self._publisher._settings.publish_timeout
        while True:
            try:
                return await call(self._store, self.session_id, *arguments)
            except RelayError as error:
                if not is_passing(error) or time.monotonic() > give_up_at:
                    raise
            await asyncio.sleep(0.25)
