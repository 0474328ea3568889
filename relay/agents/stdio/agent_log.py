"""Writes a stdio agent's frames to its running turn, or straight to the log between turns."""

import asyncio
import contextlib
import logging
from collections.abc import Coroutine, Mapping
from typing import Any

import msgspec

from relay.agents.publishing.sender import Sender
from relay.agents.publishing.turn_writer import TurnWriter
from relay.protocol import frames, jsontext
from relay.protocol.errors import RelayError, is_about_frame

logger = logging.getLogger("relay.worker")


class RunningPrompt(msgspec.Struct):
    """A prompt that the agent has been sent, and whose turn has not ended."""

    turn: TurnWriter
    key: str
    """The JSON id of the prompt."""
    drops_echo: bool
    """Whether the agent was sent more than the log has, such as a preface or the content of a file."""
    done: asyncio.Future[bytes | None]
    """Resolves when the turn ends: to the agent's response if that is an error, and otherwise to None."""
    tasks: list[asyncio.Task[None]] = []
    accepted: bool = False
    cancel_sent: asyncio.Event = msgspec.field(default_factory=asyncio.Event)

    def start_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task that is cancelled when the turn ends."""
        self.tasks.append(task := asyncio.create_task(work))
        return task


class AgentLog:
    def __init__(self, sender: Sender, session: str) -> None:
        """If `session` is empty, as it is for the probe, nothing is written."""
        self.sender, self.session = sender, session
        self.running_prompt: RunningPrompt | None = None
        self.muted = not session
        """Set while the process stops. Its last frames belong to no turn, and must not join the next one."""

    async def add(self, frame: bytes) -> None:
        try:
            if self.running_prompt:
                await self.running_prompt.turn.send(frame)
            elif not (self.muted or self.sender.closed):
                await self.store(frame)
        except RelayError as error:
            if is_about_frame(error):
                await self.note_omission()
            else:  # The worker finds out about a lost turn by itself.
                logger.debug("Left out a frame: %s", error, extra={"facts": {"session": self.session}})

    async def update(self, fields: Mapping[str, Any]) -> None:
        await self.add(jsontext.dumps(frames.update(self.session, dict(fields))))

    async def store(self, *together: bytes) -> int:
        """Append the frames, and return the log's tail once they are stored. Raises RelayError."""
        outbox = self.running_prompt.turn.outbox if self.running_prompt else self.sender.outbox(self.session)
        try:
            for frame in [self.sender.parse(self.session, each) for each in together]:
                outbox.add(frame)
            await outbox.flush()
        finally:  # A refusal of these frames must not fail the next turn.
            if not self.running_prompt:
                self.sender.forget_if_refused(outbox)
        return outbox.ack.offset

    async def note_omission(self) -> None:
        """Warn the operator, and the readers of a running turn, that a frame was over a limit."""
        title = "A message from the agent was too large or too deep to keep."
        logger.warning(
            "%s See --max-frame-bytes and --max-depth", title, extra={"facts": {"session": self.session}}
        )
        if self.running_prompt:
            with contextlib.suppress(RelayError):
                await self.running_prompt.turn.update(frames.notice(title, "frame_omitted"))
