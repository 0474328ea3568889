"""A turn that a client's prompt has started, from its worker's side."""

from typing import Any

from relay.agents.publisher import Publisher
from relay.agents.turn import Turn, subject_of
from relay.protocol.history import History, text_of
from relay.store import Store, conversations

HISTORY_TURNS, HISTORY_CHARS = 50, 100_000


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
        self._store = store

    async def history(
        self, *, max_turns: int = HISTORY_TURNS, max_chars: int = HISTORY_CHARS
    ) -> list[dict[str, str]]:
        """The conversation before this prompt, oldest first, as `{"role", "content"}` messages of text.

        The roles are `user` and `assistant`. Past either limit, the oldest part is left out.
        """
        if max_turns < 1 or max_chars < 1:
            raise ValueError("max_turns and max_chars must be 1 or more")
        return await self._recall(History(max_chars), max_turns)

    async def cancelled_by(self) -> str | None:
        """The `sub` of the token that cancelled this turn, if one did."""
        return subject_of(await conversations.cancel_of(self._store, self.session_id, self.id))

    async def _recall(self, history: History, max_turns: int) -> list[dict[str, str]]:
        async for entries in conversations.entries_before(self._store, self.session_id, self.id, max_turns):
            history.add(entries)
        return history.messages()
