"""An agent that needs no model: it plays a fixed turn, a word at a time."""

import asyncio
import re
from collections.abc import Awaitable, Callable

from relay.agents.turn import Turn

_WORD_SECONDS = 0.04

_THOUGHT = "The user wants to see a stream survive a broken connection. A long answer will show that best."
_ANSWER = (
    "Every word of this answer is one frame in a Redis Stream, and every frame has an offset. "
    "When a connection breaks, the reader sends the last offset that it saw, and any replica "
    "carries on from the next word. Nothing is lost, nothing comes twice, and the agent never notices."
)


async def introduce(turn: Turn) -> None:
    await _say(turn.thought, _THOUGHT)
    call = {"toolCallId": "read-1", "title": "Read README.md", "kind": "read"}
    await turn.update({"sessionUpdate": "tool_call", **call, "status": "in_progress"})
    await asyncio.sleep(0.4)
    await turn.update({"sessionUpdate": "tool_call_update", "toolCallId": "read-1", "status": "completed"})
    await _say(turn.text, _ANSWER)


async def _say(send: Callable[[str], Awaitable[None]], text: str) -> None:
    for word in re.findall(r"\S+\s*", text):
        await send(word)
        await asyncio.sleep(_WORD_SECONDS)
