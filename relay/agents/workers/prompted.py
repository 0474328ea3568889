"""`PromptedTurn`: what a Python agent is told of the turn that it answers."""

from typing import Any

from relay.agents.publishing.turn import Turn, subject_of
from relay.agents.workers.job import HISTORY_CHARS, HISTORY_TURNS, Job
from relay.protocol.conversation.history import text_of


class PromptedTurn(Turn):
    """What a `Worker` gives its function: a `Turn`, and what led to it."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.turn)
        self.prompt: list[dict[str, Any]] = job.prompt
        """The prompt's ACP content blocks."""
        self.prompt_text = text_of(self.prompt)
        """Their text. A block with none, such as an image, is named in brackets."""
        self.subject = subject_of(job.params)
        """The `sub` of the token that sent the prompt, if it had one."""
        self._job = job

    async def history(
        self, *, max_turns: int = HISTORY_TURNS, max_chars: int = HISTORY_CHARS
    ) -> list[dict[str, str]]:
        """The conversation before this prompt, oldest first, as `{"role", "content"}` messages of text.

        The roles are `user` and `assistant`. Past either limit, the oldest turns are left out whole.
        """
        if max_turns < 1 or max_chars < 1:
            raise ValueError("max_turns and max_chars must be 1 or more")
        return await self._job.history(max_turns, max_chars)

    async def cancelled_by(self) -> str | None:
        """The `sub` of the token that cancelled this turn, if one did."""
        return subject_of(await self._job.retry(self._job.pager.cancel_of, self.id))
