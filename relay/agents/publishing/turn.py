"""`Turn`: what an agent can say in a running turn."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from relay.agents.cancelling import until
from relay.agents.publishing.sender import FrameLike, Model
from relay.agents.publishing.turn_writer import TurnWriter
from relay.protocol import jsontext
from relay.protocol.conversation.revisions import Revision, revision_frame
from relay.protocol.errors import RelayError
from relay.protocol.jsontext import member
from relay.protocol.notes import TOKENS
from relay.protocol.permissions import ALLOW_OR_REJECT, chosen_in, permission_request
from relay.protocol.subjects import subject_of


class Turn:
    """What `Publisher.turn` gives. Its methods wait only if the buffer is full, unless they say otherwise.

    The methods raise RelayError once the turn can take no more frames.
    """

    def __init__(self, writer: TurnWriter) -> None:
        self.session_id = writer.session
        self.id = writer.id
        """The offset of the turn's first entry."""
        self.cancelled = writer.cancelled
        """Set when a client has cancelled the turn, or it was ended for this writer."""
        self.answered_by: str | None = None
        """The `sub` of the token that answered the last request for permission, if it had one."""
        self._writer = writer

    @property
    def stop_reason(self) -> str | None:
        """What the turn will end with. By default `cancelled` after a cancel, otherwise `end_turn`."""
        return self._writer.stop_reason

    @stop_reason.setter
    def stop_reason(self, reason: str | None) -> None:
        self._writer.stop_reason = reason

    async def text(self, text: str) -> None:
        """Add to the agent's message. A busy writer joins the texts of up to 50 ms into one frame."""
        await self._say("agent_message_chunk", _checked(text))

    async def thought(self, text: str) -> None:
        """Add to the agent's reasoning."""
        await self._say("agent_thought_chunk", _checked(text))

    async def _say(self, kind: str, text: str) -> None:
        if not self._writer.hold_text(kind, text):
            await self._writer.add_text(kind, text)

    async def update(self, update: Mapping[str, Any] | Model) -> None:
        """Send any ACP session update, such as a tool call or a plan. A chunk gets a `messageId`."""
        await self._writer.update(_fields(update))

    @property
    def message_id(self) -> str | None:
        """The id of the message that the last `text` or `thought` added to, until something else is sent."""
        return self._writer.message_id

    async def revise(self, message_id: str, text: str, *, turn: int | None = None) -> None:
        """Replace a message of this turn, or of the earlier `turn`, with this text."""
        await self._revise(turn, messageId=message_id, content=[{"type": "text", "text": _checked(text)}])

    async def withdraw(
        self, message_id: str | None = None, *, tool_call_id: str | None = None, turn: int | None = None
    ) -> None:
        """Take back a message or a tool call of this turn, or of the earlier `turn`."""
        if message_id is not None and tool_call_id is not None:
            raise ValueError("withdraw takes a message_id or a tool_call_id, and not both")
        await self._revise(turn, messageId=message_id, toolCallId=tool_call_id, withdrawn=True)

    async def _revise(self, turn: int | None, **params: object) -> None:
        given = {name: value for name, value in params.items() if value is not None}
        if Revision.of(frame := revision_frame(self.session_id, turn, **given)) is None:
            raise ValueError("a revision needs an id that is a str, and a `turn` that is a turn's id or None")
        await self.send(frame)

    async def send(self, frame: FrameLike) -> None:
        """Send a whole JSON-RPC message."""
        await self._writer.send(frame)

    async def usage(
        self,
        *,
        input_tokens: int = 0,
        output_tokens: int = 0,
        thought_tokens: int = 0,
        cached_read_tokens: int = 0,
        cached_write_tokens: int = 0,
        total_tokens: int | None = None,
    ) -> None:
        """Count a model call's tokens, which the turn's ending sums up. The total defaults to in plus out."""
        counts = [
            total_tokens or 0,
            input_tokens,
            output_tokens,
            thought_tokens,
            cached_read_tokens,
            cached_write_tokens,
        ]
        if not all(type(count) is int and count >= 0 for count in counts):
            raise ValueError("a count of tokens is a whole number, from 0")
        counts[0] = input_tokens + output_tokens if total_tokens is None else total_tokens
        # ACP requires the first three counts, so they are sent even when they are 0.
        self._writer.usage.update({n: c for n, c in zip(TOKENS, counts, strict=True) if c or n in TOKENS[:3]})
        await self._on_usage()

    async def _on_usage(self) -> None:
        """The turn's ending is enough for a writer whose turns are never retried."""

    async def flush(self) -> None:
        """Wait until all that was sent is acknowledged."""
        await self._writer.outbox.flush(bad_frames=True)

    def until_cancelled(self) -> contextlib.AbstractAsyncContextManager[None]:
        """For `async with`. At a cancel, what the block awaits is cancelled, and the code after it runs."""
        return until(self.cancelled)

    async def request_permission(
        self,
        tool_call: Mapping[str, Any] | Model,
        options: Sequence[Mapping[str, Any] | Model] = ALLOW_OR_REJECT,
    ) -> str | None:
        """Ask the user, and wait. Returns the chosen `optionId`, or None if the turn was cancelled.

        The default options are `allow` and `reject`. Raises TimeoutError after `permission_timeout`.
        """
        return await self._ask(permission_request(self.session_id, tool_call, options))

    async def _ask(self, request: dict[str, Any]) -> str | None:
        reply = await self._writer.ask(request, titled=True)
        self.answered_by = subject_of(member(reply, "result"))
        return chosen_in(member(reply, "result"))


def _fields(update: object) -> dict[str, Any]:
    if not (isinstance(update, Mapping) or hasattr(update, "model_dump")):
        raise RelayError("invalid_frame", f"an update is a dict or a model, not {type(update).__name__}")
    try:
        return jsontext.plain(update)
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise RelayError("invalid_frame", f"not JSON: {error}") from None


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise RelayError("invalid_frame", f"text must be a str, not {type(text).__name__}")
    return str.__str__(text)  # This makes a plain str of a subclass, which the JSON encoder would refuse.
