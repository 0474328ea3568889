"""Follows a session that the editor has open, and passes its events to the editor, dialogs and prompts."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Callable
from typing import Any

from relay.client.connect.config_options import ConfigOptions
from relay.client.connect.context import SessionContext, retry_through_outage
from relay.client.connect.dialogs import Dialogs
from relay.client.connect.prompts import Prompt
from relay.client.events import End, Event, Frame, Gap, Invalid, Live, Reset
from relay.protocol import elicitations
from relay.protocol.conversation.items import (
    EndingItem,
    GapItem,
    MessageItem,
    Object,
    RequestItem,
    object_or_empty,
    objects_in,
)
from relay.protocol.errors import RelayError
from relay.protocol.jsontext import member

logger = logging.getLogger("relay.connect")

Follow = Callable[..., AsyncGenerator[Event]]
"""`relay.follow`, with the URL, the session and the token already filled in."""


class OpenSession:
    def __init__(
        self,
        context: SessionContext,
        follow: Follow,
        config: ConfigOptions,
        offset: int,
        *,
        answers_all: bool,
    ) -> None:
        self.context, self.config = context, config
        self.commands: list[Object] = []
        self._follow, self._answers_all = follow, answers_all
        self._offset = self._shown = offset
        """The stream's offset, and the highest that the editor has seen. They differ after a reset."""
        self._dialogs, self._prompts = Dialogs(context), dict[Prompt, asyncio.Task[None]]()
        self._turn, self._turn_is_mine = 0, False
        """The turn that started last, and whether this editor's prompt started it."""
        self._history: dict[int, tuple[int, list[Object]]] = {}
        """While history is being read, this holds each turn's parent and updates."""
        self._sending = asyncio.Lock()
        """Holds the stream back while a prompt is sent, since only the response shows which frame is ours."""
        self._following: asyncio.Task[None] | None = None

    async def replay(self) -> list[Object]:
        """Show the conversation's present path. Returns the pending requests."""
        async with self._sending:
            self._stop_following()
            context, self._offset, self._shown, self._turn = self.context, 0, 0, 0
            context.reset()
            context.replay_buffer = before_first_turn = list[Object]()
            try:
                pending = await self._read_history()
            finally:
                history, self._history, context.replay_buffer = self._history, {}, None
        path, turn = [], self._turn
        while turn in history:
            turn, updates = history.pop(turn)
            path.append(updates)
        context.show(*before_first_turn, *(update for updates in reversed(path) for update in updates))
        return pending

    async def _read_history(self) -> list[Object]:
        pending = []
        async with contextlib.aclosing(self._follow(compact=True, until="now")) as events:
            async for event in events:
                if isinstance(event, Live):
                    pending = event.pending
                if not isinstance(event, End):
                    await self._on_event(event)
                elif event.reason not in ("now", "closed"):
                    raise RelayError("not_found", f"the session's stream has ended: {event.reason}")
        return pending

    def go_live(self, pending: list[Object], warning: str = "") -> None:
        """Call this last in a handler: an editor takes no update before the response that opens a session."""

        async def start() -> None:
            if self.commands:
                self.context.show(
                    {"sessionUpdate": "available_commands_update", "availableCommands": self.commands}
                )
            if warning:
                self.context.notice(warning, "no_worker")
            for request in pending:
                self._dialogs.ask(request, is_mine=self._turn_is_mine)
            await self._read()

        self._stop_following()  # The editor may have loaded the session twice at once.
        self._following = asyncio.create_task(start())

    async def prompt(self, blocks: Any) -> Object:
        # A stream that has failed is tried again, because there may be a new token by now.
        if self._following and self._following.done() and self.context.replay_buffer is None:
            self._following = asyncio.create_task(self._read())
        prompt = Prompt(self.context)
        self._prompts[prompt] = asyncio.create_task(prompt.run(blocks, self._sending, lambda: self._offset))
        self._prompts[prompt].add_done_callback(lambda _: self._prompts.pop(prompt))
        if isinstance(outcome := await prompt.outcome, Exception):
            raise outcome
        return outcome

    async def cancel(self) -> None:
        await asyncio.gather(*(prompt.cancel() for prompt in reversed(self._prompts)))

    def detach(self) -> None:
        """Stop following the session. Its turns keep running."""
        self._stop_following()
        for prompt in self._prompts:
            prompt.release()

    def _stop_following(self) -> None:
        if self._following:
            self._following.cancel()
        self._dialogs.keep_only([])

    async def _read(self) -> None:
        try:
            async with contextlib.aclosing(self._follow(after=self._offset)) as events:
                async for event in events:
                    async with self._sending:
                        if isinstance(event, End):
                            raise RelayError(event.reason, event.reason.replace("_", " "))
                        await self._on_event(event)
        except RelayError as error:
            self._on_stream_lost(f"The session can no longer be followed: {error}.", error.code)
        except Exception:
            logger.exception("Cannot follow a session")
            self._on_stream_lost("relay connect failed; see its log.", "internal")

    def _on_stream_lost(self, title: str, reason: str) -> None:
        self.context.notice(title, reason, "error")
        self._dialogs.keep_only([])
        for prompt in self._prompts:
            prompt.fail(title, reason)

    async def _on_event(self, event: Event) -> None:
        match event:
            case Frame(offset) if offset > self._shown:
                self._on_frame(event)
            case Gap(after, through) if through > self._shown:
                self.context.updates.conversation.interrupt(GapItem("gap", str(through), after, through))
                self.context.notice("A part of the conversation is missing here.", "gap")
                await self._after_gap(through)
            case Reset():
                self.context.notice(
                    "The log has lost some of what is shown above. Open the session again.", "reset"
                )
                self._offset = 0
            case Live(_, _, pending):
                self._dialogs.keep_only(pending)
                for request in pending:
                    self._on_request(request)
        if isinstance(event, Frame | Invalid | Live | Gap):
            self._offset = event.through if isinstance(event, Gap) else event.offset
            self._shown = max(self._shown, self._offset)

    async def _after_gap(self, through: int) -> None:
        """Another client's turn may have begun in the gap, so ask the relay whose turn is running."""
        self._turn_is_mine, context = False, self.context
        for prompt in self._prompts:
            prompt.may_be_in_gap = True
        if self._prompts:
            turn = (await retry_through_outage(lambda: context.client.get(context.session)))["turn"]
            if turn and turn <= through and any(each.turn == turn for each in self._prompts):
                self._turn, self._turn_is_mine = turn, True

    def _on_frame(self, frame: Frame) -> None:
        context, update = self.context, frame.update
        was_running = context.updates.conversation.running
        change = context.updates.conversation.add(frame.offset, frame.data.encode())
        item = change.item
        is_prompt = isinstance(item, MessageItem) and update is None
        is_announced = member(update, "state") == "running" and not was_running and change.child is None
        if (is_prompt or is_announced) and self._on_start(frame):
            return
        if update and not item:
            self._on_info(update)
        if context.replay_buffer is None or member(update, "sessionUpdate") != "available_commands_update":
            context.show(*context.updates.translate(change, update))
        if isinstance(item, RequestItem) and item.open:
            self._on_request(item.request)
        elif isinstance(item, EndingItem):
            self._on_ending(item, frame)
        elif "method" not in frame.message:
            self._dialogs.close(frame.message)
        elif frame.message["method"] == elicitations.COMPLETION:
            self._dialogs.complete(object_or_empty(frame.message.get("params")))

    def _on_info(self, update: Object) -> None:
        """Options in history may be out of date, so they are skipped. The session's `config` is current."""
        if self.context.replay_buffer is None:
            self.context.show(*self.config.on_update(update))
        elif "availableCommands" in update:
            self.commands = objects_in(update["availableCommands"])

    def _on_start(self, frame: Frame) -> bool:
        """Note that a turn has started. Returns whether the editor sent its prompt, and so shows it."""
        name = frame.message.get("id")
        mine = [each for each in self._prompts if each.turn == frame.offset or (each.id and each.id == name)]
        for prompt in mine:
            prompt.turn, prompt.id = frame.offset, name or ""
        parent = member(frame.message, "params", "_meta", "relay", "parent")
        parent = parent if isinstance(parent, int) else self._turn
        if self.context.replay_buffer is not None:
            self.context.replay_buffer = []
            self._history[frame.offset] = parent, self.context.replay_buffer
        elif self._turn and parent != self._turn:
            self.context.notice("The conversation goes on from an earlier message.", "branch", "info")
        self._turn, self._turn_is_mine = frame.offset, bool(mine)
        return bool(mine) and self.context.replay_buffer is None

    def _on_request(self, request: Object) -> None:
        if self.context.replay_buffer is None and (self._turn_is_mine or self._answers_all):
            self._dialogs.ask(request, is_mine=self._turn_is_mine)

    def _on_ending(self, ending: EndingItem, frame: Frame) -> None:
        self.context.updates.end_turn()
        self._dialogs.keep_only([])
        name, turn = frame.message.get("id"), self._turn if self._turn_is_mine else 0
        mine = [each for each in self._prompts if each.turn == turn or (each.id and each.id == name)]
        for prompt in mine:
            prompt.end(ending, frame.message)
        if ending.error and not mine:
            self.context.notice(ending.error["message"], ending.stop_reason, "error")
