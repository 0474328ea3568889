"""An AG-UI thread as the messages of a completion's request. No I/O.

Many chat templates raise an error unless the roles come in one order, whatever the log has:

- There is at most one system message, and it is first. Then comes a user's message.
- No two messages of the user follow each other, nor two of the assistant, and none is empty.
- Each call is followed by exactly one result, and results are followed by the assistant.
- The last message is the user's or a result.
"""

import hashlib
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from relay.agents.openai.attachments import Attachment
from relay.protocol import jsontext
from relay.protocol.conversation.items import Object, is_text, objects_in, string_or
from relay.protocol.jsontext import member
from relay.protocol.pausable import Pausable
from relay.protocol.work import AgUiThread

BREAK = "\n\n"
_BEGIN, _GO_ON = "(The conversation begins.)", "Continue."
_NO_ANSWER, _NO_RESULT = "(No answer.)", "The call has no result."
_CALL_ID = re.compile(r"[\w-]{1,40}", re.ASCII)


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str
    result: str = _NO_RESULT


@dataclass
class Reply:
    """What the assistant has said up to the next results of its calls."""

    texts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)


@dataclass
class Exchange:
    """A user's message and all that follows it. History is cut between these, so no result loses its call."""

    turn: int
    user: Object | None
    """The thread's message. It is None where an agent has spoken first."""
    replies: list[Reply] = field(default_factory=list)
    parts: list[str | Attachment] = field(default_factory=list)
    tokens: float | None = None
    """An estimate. It and `parts` are set once the exchange's files have been read."""

    def texts(self) -> Iterator[str]:
        yield from (part for part in self.parts if isinstance(part, str))
        for reply in self.replies:
            yield from reply.texts
            yield from (f"{call.name} {call.arguments} {call.result}" for call in reply.calls)


@dataclass
class Outline:
    instructions: list[str] = field(default_factory=list)
    """The system messages of an imported chat."""
    exchanges: list[Exchange] = field(default_factory=list)
    call_ids: set[str] = field(default_factory=set)


def outline_of(thread: AgUiThread) -> Pausable[Outline]:
    found, unanswered, thoughts = Outline(), dict[str, ToolCall](), list[str]()
    reply: Reply | None = None
    for message in thread.messages:
        yield
        role, turn = message["role"], thread.turn_of.get(message["id"], 0)
        if message.get("subagentRunId") is not None:
            continue
        if role == "user":
            found.exchanges.append(Exchange(turn, message))
            reply, thoughts = None, []
            continue
        text = _text_of(message.get("content"))
        if role in ("system", "developer"):
            found.instructions.append(text)
        elif role == "reasoning":
            thoughts.append(text)
        elif role == "tool" and (call := unanswered.pop(str(message.get("toolCallId")), None)):
            error = string_or(message.get("error"), "")
            call.result, reply = f"Error: {error}{BREAK}{text}".strip() if error else text, None
        elif role == "assistant" and ((calls := _calls_in(message)) or text.strip()):
            if reply is None:
                found.exchanges = found.exchanges or [Exchange(turn, None)]
                found.exchanges[-1].replies.append(reply := Reply())
            reply.texts += [text] if text.strip() else []
            reply.calls += calls
            reply.thoughts, thoughts = reply.thoughts + thoughts, []
            unanswered |= {call.id: call for call in calls}
            found.call_ids |= {call.id for call in calls}
    return found


def as_messages(
    system: str, exchanges: Sequence[Exchange], tools: Collection[str], reasoning_member: str | None
) -> Pausable[list[Object]]:
    """Reasoning goes back only with the calls of the newest exchange, where some models insist on it."""
    messages: list[Object] = [{"role": "system", "content": system}] if system else []
    waiting, used_ids = list[str | Attachment](), set[str]()

    def add_user(parts: list[str | Attachment]) -> None:
        if messages and messages[-1]["role"] == "tool":
            messages.append({"role": "assistant", "content": _NO_ANSWER})
        messages.append({"role": "user", "content": _content(parts)})

    for exchange in exchanges:
        waiting += exchange.parts
        if exchange.replies:
            add_user(waiting or [_GO_ON if exchange.user else _BEGIN])
            waiting = []
        for reply in exchange.replies:
            said: Object = {"role": "assistant", "content": BREAK.join(reply.texts)}
            if messages[-1]["role"] == "assistant":  # A late result has come between the two.
                said["content"] = BREAK.join([messages.pop()["content"], *reply.texts])
            ids = [_new_id(call.id, used_ids) for call in reply.calls]
            pairs = list(zip(ids, reply.calls, strict=True))
            if pairs:
                said["tool_calls"] = [_call(call_id, call, tools) for call_id, call in pairs]
            if pairs and reasoning_member and reply.thoughts and exchange is exchanges[-1]:
                said[reasoning_member] = BREAK.join(reply.thoughts)
            messages.append(said)
            messages += [
                {"role": "tool", "tool_call_id": name, "content": call.result} for name, call in pairs
            ]
            yield
    if waiting or not messages or messages[-1]["role"] != "tool":
        add_user(waiting or [_GO_ON])
    return messages


def _content(parts: Sequence[str | Attachment]) -> str | list[Object]:
    """Some servers take only a string, so a message is a list only if it has to be."""
    if all(isinstance(part, str) for part in parts):
        return BREAK.join(map(str, parts))
    return [{"type": "text", "text": part} if isinstance(part, str) else part.part or {} for part in parts]


def _text_of(content: object) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(
        part["text"] if is_text(part) else f"[{part.get('type')}]" for part in objects_in(content)
    )


def _calls_in(message: Object) -> list[ToolCall]:
    return [
        ToolCall(
            str(call.get("id")),
            string_or(member(call, "function", "name"), ""),
            string_or(member(call, "function", "arguments"), ""),
        )
        for call in objects_in(message.get("toolCalls"))
    ]


def _new_id(given: str, used: set[str]) -> str:
    """Another agent's id may be too long for a hosted model, or repeat an earlier one."""
    while given in used or not _CALL_ID.fullmatch(given):
        given = hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]
    used.add(given)
    return given


def _call(call_id: str, call: ToolCall, tools: Collection[str]) -> Object:
    """Templates parse the arguments, and expect an object."""
    name = call.name if call.name in tools else re.sub(r"[^A-Za-z0-9_-]", "_", call.name[:64]) or "tool"
    arguments = call.arguments.strip() or "{}"
    try:
        value = jsontext.loads(arguments)
    except (ValueError, RecursionError):
        value = arguments
    if not isinstance(value, dict):
        arguments = jsontext.as_text({"input": value})
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
