"""Finds an assistant's `UIMessage` in the log. It spans several turns if the page runs tools for it."""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator
from typing import NamedTuple

from relay.dialects.ai_sdk import messages as stored
from relay.dialects.ai_sdk.assistant import chunks_of_last_step
from relay.dialects.ai_sdk.chunks import STEP_PLACEHOLDER
from relay.dialects.chat.encoder import unnamed_events
from relay.pacing import paced
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.items import Object
from relay.store import Paths, SessionLog

_RELAYS_ID = re.compile(r"turn-([0-9]{1,16})")


class Answer(NamedTuple):
    """An assistant's message as it is after one of its turns. It may have placeholders."""

    message: Object
    """It is empty if the agent has shown nothing."""
    turns: list[FoldedTurn]
    """From the turn of the user's message to that one."""


def turn_in_id(message_id: object) -> int:
    """The first turn of a message that the relay has named, or 0 for any other id."""
    return int(match[1]) if (match := _RELAYS_ID.fullmatch(str(message_id))) else 0


async def from_message_start(paths: Paths, path: list[FoldedTurn]) -> list[FoldedTurn]:
    """The path with as many earlier turns as it takes not to begin in the middle of a message."""
    earlier, first = list[FoldedTurn](), path[0] if path else None
    while (
        first and stored.continues_message(first) and (parent := paths.tree.parent(first.id, first.previous))
    ):
        if (first := await paths.turn(parent)).entries:
            earlier.append(first)
    return [*reversed(earlier), *path]


async def answer_of(paths: Paths, turn: FoldedTurn) -> Answer:
    path = await from_message_start(paths, [turn]) if turn.entries else []
    last = (await paced(stored.messages(paths.session, path, with_running=True)) or [{}])[-1]
    return Answer(last if last.get("role") == "assistant" else {}, path or [turn])


async def find_answer(paths: Paths, message_id: object) -> Answer | None:
    """The message with that id, after the latest of its turns on any branch."""
    turn, first = paths.tree.latest, max(1, turn_in_id(message_id))
    others: set[int] = set()
    while turn >= first and isinstance(message_id, str):
        folded = await paths.turn(turn)
        if turn not in others:
            if (answer := await answer_of(paths, folded)).message.get("id") == message_id:
                return answer
            others |= {each.id for each in answer.turns}
        turn = await asyncio.sleep(0, folded.previous)
    return None


async def with_revised_steps(log: SessionLog, session: str, turn: int, data: bytes) -> AsyncGenerator[bytes]:
    """A response's chunks with their placeholders filled."""
    text, *rest = STEP_PLACEHOLDER.split(data)
    for offset, following in zip(map(int, rest[::2]), rest[1::2], strict=True):
        folded = await (paths := await log.paths(session)).turn(turn)
        async with log.conversations.room_for([folded]):
            before, after = [
                (await answer_of(paths, folded.until(at))).message for at in (offset - 1, offset)
            ]
            text += unnamed_events(chunks_of_last_step(before, after)) + following
    async with contextlib.aclosing(log.conversations.fill(session, text)) as slices:
        async for each in slices:
            yield each
