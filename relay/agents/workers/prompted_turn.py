"""`PromptedTurn`: the turn that a worker's function is given, with its prompt and its history."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from relay.agents.publishing.sender import FrameLike, Model
from relay.agents.publishing.turn import Turn
from relay.agents.workers.runner import HISTORY_CHARS, HISTORY_TURNS, TurnRunner
from relay.agents.workers.steps import TurnSteps
from relay.protocol import jsontext
from relay.protocol.conversation.history import text_of
from relay.protocol.conversation.items import object_or_empty
from relay.protocol.permissions import ALLOW_OR_REJECT, permission_request
from relay.protocol.subjects import subject_of


class PromptedTurn(Turn):
    """What a `Worker` gives its function: a `Turn`, and what led to it."""

    def __init__(self, runner: TurnRunner, steps: TurnSteps, config: dict[str, str | bool]) -> None:
        super().__init__(runner.turn)
        self.prompt: list[dict[str, Any]] = runner.prompt
        """The prompt's ACP content blocks."""
        self.prompt_text = text_of(self.prompt)
        """The text of those blocks. A block with no text, such as an image, is named in brackets."""
        self.subject = subject_of(runner.params)
        """The `sub` of the token that sent the prompt, if it had one."""
        self.claims: dict[str, Any] = runner.claims
        """That token's claims which `--jwt-pass-claim` names, or the `claims` of a host app's `Grant`."""
        self.meta: dict[str, Any] = {
            name: value
            for name, value in object_or_empty(runner.params.get("_meta")).items()
            if name != "relay"
        }
        """The prompt's `_meta`, as the client sent it."""
        self.config = config
        """The value of each of the worker's `options`: the session's choice, or else its `currentValue`."""
        self.answers = runner.progress.answers
        """After `suspend`: the chosen `optionId`, or None, for each `toolCallId` asked about in this turn."""
        self.answered_by = runner.progress.answered_by
        self.attempt = runner.progress.attempt
        """Counts from 1, and rises each time that a worker is lost with this turn."""
        self._runner, self._steps = runner, steps

    async def step(self, name: str, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Call the function, unless this turn has finished a step of that name. Returns the step's result.

        The result is stored as JSON, and comes back as JSON would give it. If a worker is lost during the
        step, what the step has said is withdrawn, and it runs again.
        """
        return await self._steps.run(name, function, *arguments, **keywords)

    @property
    def step_key(self) -> str:
        """Inside a step, a key that is the same each time the step runs. Use it as an idempotency key."""
        return self._steps.key_for()

    async def _say(self, kind: str, text: str) -> None:
        if self._steps.tracks_output:
            await self._steps.write(partial(super()._say, kind, text), (kind, text))
        elif not self._writer.hold_text(kind, text):
            await self._steps.write(partial(self._writer.add_text, kind, text), (kind, text))

    async def update(self, update: Mapping[str, Any] | Model) -> None:
        await self._steps.write(partial(super().update, update), update)

    async def send(self, frame: FrameLike) -> None:
        await self._steps.write(partial(super().send, frame), frame)

    @property
    def message_id(self) -> str | None:
        return self._steps.scope.message_id()

    async def _on_usage(self) -> None:
        if self._runner.may_retry:  # Otherwise a lost worker would take the count with it.
            await self._runner.checkpoint()

    async def _ask(self, request: dict[str, Any]) -> str | None:
        """An answer holds for the same request at the same place in a later attempt, and for no other."""
        scope = self._steps.scope
        if self._runner.may_retry:
            scope.asked[asked := jsontext.dumps(request["params"])] += 1
            key = self._steps.key_for(asked.decode(), scope.asked[asked])
            if decision := self._runner.progress.decisions.get(key):
                chosen, self.answered_by = decision
                return chosen
            request["params"]["_meta"] = {"relay": {"key": key}}
        await self._steps.release_output()
        scope.message = None
        return await super()._ask(request)

    async def history(
        self, *, max_turns: int = HISTORY_TURNS, max_chars: int = HISTORY_CHARS
    ) -> list[dict[str, str]]:
        """The conversation before this prompt, oldest first, as `{"role", "content"}` messages of text.

        The roles are `user` and `assistant`. Past either limit, the oldest turns are left out whole, and the
        turn gets a `notice` that says so.
        """
        if max_turns < 1 or max_chars < 1:
            raise ValueError("max_turns and max_chars must be 1 or more")
        history = await self._runner.history(max_turns, max_chars)
        if history.has_earlier or history.is_cut:
            await self._runner.notice_partial_history()
        return history.messages

    async def conversation(self, *, max_turns: int = HISTORY_TURNS) -> list[dict[str, Any]]:
        """The turns that lead to this one, oldest first and itself last, as `/turns` gives them."""
        if max_turns < 1:
            raise ValueError("max_turns must be 1 or more")
        found = await self._runner.conversation(max_turns)
        if max_turns > 1 and (found.has_earlier or found.is_cut):  # One turn is this one, and no history.
            await self._runner.notice_partial_history()
        return found.turns

    async def suspend(
        self,
        *tool_calls: Mapping[str, Any] | Model,
        options: Sequence[Mapping[str, Any] | Model] = ALLOW_OR_REJECT,
    ) -> NoReturn:
        """Ask permission for each, and leave the function. The turn runs on with no worker.

        Once all are answered, a worker of the pool calls the function again, with `answers`.
        """
        calls = [jsontext.plain(call) for call in tool_calls]
        ids = [call.get("toolCallId") for call in calls]
        if not calls or not all(isinstance(each, str) for each in ids) or len(set(ids)) < len(ids):
            raise ValueError("suspend takes one or more tool calls, each with a toolCallId of its own")
        await self._steps.suspend([permission_request(self.session_id, call, options) for call in calls])

    async def cancelled_by(self) -> str | None:
        """The `sub` of the token that cancelled this turn, if one did."""
        return subject_of(await self._runner.retry(self._runner.work.cancel_of, self.session_id, self.id))
