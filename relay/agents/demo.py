"""An agent that needs no model: it plays fixed turns, a word at a time, and touches no file."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import Any

from relay.agents.publishing.turn import Turn
from relay.agents.workers.prompted_turn import PromptedTurn
from relay.protocol import frames

POOL = "demo"

_WORD_SECONDS = 0.04
_TOOL_SECONDS = 0.4

_THOUGHT = "The user wants to see a stream survive a broken connection. A long answer will show that best."
_ANSWER = (
    "Every word of this answer is one frame in a Redis Stream, and every frame has an offset. "
    "When a connection breaks, the reader sends the last offset that it saw, and any replica "
    "carries on from the next word. Nothing is lost, nothing comes twice, and the agent never notices."
)

_STEPS = ("Read the client", "Explain what a reload does", "Make the client resume")
_CLIENT = """const events = new EventSource(`${session}/events?after=now`);
events.onmessage = ({ data }) => show(JSON.parse(data));
"""
_EXPLANATION = f"""## Try to break this answer

{_ANSWER}

| Do this now | And you will see |
|---|---|
| Reload the page | the same words, then the rest of them |
| Open it in a second tab | both tabs in step |
| Press **Stop** in either | the turn end in both |

The file `chat.js` reads with `after=now`, so after a reload it would miss all that came before:

```js
{_CLIENT}```

I would like to change that. My question outlasts a reload, and the *first* tab to answer wins.
"""
_FINDING = "Only this one reader skips the history, so one line has to change."
_VERDICTS = {
    True: "Done. In a real project, `chat.js` would now replay the conversation and then follow it live.",
    False: "Understood. I have left `chat.js` as it was.",
}


async def introduce(turn: Turn) -> None:
    async with turn.until_cancelled():
        await _stream_words(turn.thought, _THOUGHT)
        await _read(turn, "README.md")
        await _stream_words(turn.text, _ANSWER)


async def answer(turn: PromptedTurn) -> None:
    asked = " ".join(turn.prompt_text.split())[:60]
    number = 1 + sum(message["role"] == "user" for message in await turn.history())
    if number == 1:
        await turn.update({"sessionUpdate": "session_info_update", "title": asked})
    async with turn.until_cancelled():
        thought = f"This is prompt {number}: “{asked}”. I have no model, so I will show what a turn can hold."
        await _stream_words(turn.thought, thought)
        await _plan(turn, done=0)
        await _read(turn, "chat.js")
        await _plan(turn, done=1)
        await _stream_words(turn.text, _EXPLANATION)
        await _plan(turn, done=2)
        await _delegate(turn)
        allowed = await _edit(turn)
        await _plan(turn, done=3 if allowed else 2, next_status="pending")
        await _stream_words(turn.text, _VERDICTS[allowed])


async def _plan(turn: Turn, done: int, next_status: str = "in_progress") -> None:
    statuses = ["completed"] * done + [next_status] + ["pending"] * len(_STEPS)
    entries = [
        {"content": step, "priority": "medium", "status": status}
        for step, status in zip(_STEPS, statuses, strict=False)
    ]
    await turn.update({"sessionUpdate": "plan", "entries": entries})


async def _read(turn: Turn, file: str) -> None:
    call = {"toolCallId": f"read-{turn.id}", "title": f"Read {file}", "kind": "read"}
    await turn.update({"sessionUpdate": "tool_call", **call, "status": "in_progress"})
    try:
        await asyncio.sleep(_TOOL_SECONDS)
    finally:  # A stopped turn must not leave its tool running.
        await _set_tool_status(turn, call["toolCallId"], "completed")


async def _delegate(turn: Turn) -> None:
    """Play a sub-agent, which has a session of its own inside this one."""
    child = f"reviewer-{turn.id}"

    async def announce(**state: str) -> None:
        described = {"sessionId": child, "title": "Review the other readers", "state": state}
        await turn.update({"sessionUpdate": "subagent_update", **described})

    async def update(kind: str, /, **fields: Any) -> None:
        await turn.send(frames.update(child, {"sessionUpdate": kind, **fields}))

    async def say(text: str) -> None:
        await update("agent_message_chunk", messageId="finding", content={"type": "text", "text": text})

    await announce(state="running")
    call = {"toolCallId": "search", "title": "Search for after=now", "kind": "search"}
    await update("tool_call", **call, status="in_progress")
    await asyncio.sleep(_TOOL_SECONDS)
    await update("tool_call_update", toolCallId="search", status="completed")
    await _stream_words(say, _FINDING)
    await announce(state="idle", stopReason="end_turn")


async def _edit(turn: Turn) -> bool:
    fixed = _CLIENT.replace("?after=now", "")
    diff = {"type": "diff", "path": "/demo/chat.js", "oldText": _CLIENT, "newText": fixed}
    call_id = f"edit-{turn.id}"
    call = {"toolCallId": call_id, "title": "Edit chat.js", "kind": "edit", "content": [diff]}
    await turn.update({"sessionUpdate": "tool_call", **call, "status": "pending"})
    allowed = False
    try:
        allowed = await turn.request_permission(call) == "allow"
    finally:
        await _set_tool_status(turn, call_id, "completed" if allowed else "failed")
    return allowed


async def _set_tool_status(turn: Turn, call_id: str, status: str) -> None:
    await turn.update({"sessionUpdate": "tool_call_update", "toolCallId": call_id, "status": status})


async def _stream_words(send: Callable[[str], Awaitable[None]], text: str) -> None:
    for word in re.findall(r"\S+\s*", text):
        await send(word)
        await asyncio.sleep(_WORD_SECONDS)
