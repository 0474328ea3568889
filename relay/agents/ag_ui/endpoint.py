"""Answers each prompt by posting the thread to an AG-UI endpoint."""

import asyncio

from relay.agents.ag_ui.run_input import RunInput
from relay.agents.ag_ui.state_recorder import StateRecorder
from relay.agents.ag_ui.translator import EventTranslator
from relay.agents.ag_ui.uploads import inline_uploads
from relay.agents.cancelling import until
from relay.agents.endpoint import Endpoint
from relay.agents.workers.runner import TurnRunner
from relay.dialects.ag_ui.differences import MessagesRecorder
from relay.pacing import paced
from relay.protocol import frames
from relay.protocol.conversation.items import Object, objects_in, string_or
from relay.protocol.errors import TurnError
from relay.protocol.jsontext import member
from relay.settings import Settings

_NEXT_RUN_SECONDS = 1.0
"""How long a response may stay open after its run has ended, before the turn ends without it."""


class AgUiEndpoint(Endpoint):
    protocol, setting = "AG-UI", "ag_ui"

    def __init__(self, agent: str, settings: Settings) -> None:
        super().__init__(agent, settings)
        self._limits = frames.Limits(settings.max_frame_bytes, settings.max_depth)

    async def answer(self, runner: TurnRunner) -> None:
        turn = runner.turn
        async with until(turn.cancelled):
            thread = await runner.read_earlier(
                runner.work.ag_ui_thread, turn.session, turn.id, self.max_turns
            )
            messages = MessagesRecorder(turn.session, turn.id, self._limits)
            messages.with_uploads = await inline_uploads(runner, thread.messages)
            if thread.has_earlier or thread.is_cut:
                await runner.notice_partial_history()
            run_input = RunInput(turn.session, turn.id, thread)
            await paced(messages.start_from(thread))
            state = StateRecorder(turn.session, thread, self.max_frame_bytes)
            final_event = await self._run(runner, run_input.body(runner.params), messages, state)
        if not turn.cancelled.is_set():
            await _apply_outcome(runner, run_input, final_event)

    async def _run(
        self, runner: TurnRunner, body: Object, messages: MessagesRecorder, state: StateRecorder
    ) -> Object:
        """Returns the event that has ended the response's last run."""

        def on_run(is_open: bool) -> None:
            waiting.reschedule(None if is_open else asyncio.get_running_loop().time() + _NEXT_RUN_SECONDS)

        translator = EventTranslator(runner.session, messages, state, self._limits, on_run)
        try:
            async with asyncio.timeout(None) as waiting:
                await self.post(runner, body, translator)
        except (TimeoutError, TurnError):
            if translator.final_event is None:  # Once the run has ended, its connection no longer matters.
                raise
        runner.turn.usage.update(translator.usage)
        for frame in translator.closing_frames:
            await runner.turn.send(frame)
        return translator.final_event or {}


async def _apply_outcome(runner: TurnRunner, run_input: RunInput, final_event: Object) -> None:
    if final_event["type"] == "RUN_ERROR":
        raise TurnError(final_event["message"], string_or(final_event.get("code"), None))
    if member(final_event, "outcome", "type") == "cancelled":
        runner.turn.stop_reason = "cancelled"
    elif interrupts := objects_in(member(final_event, "outcome", "interrupts")):
        await runner.suspend([run_input.request_for(each) for each in interrupts])
