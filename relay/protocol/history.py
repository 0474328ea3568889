"""A log as the messages of a conversation, which is what a model can be given."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import msgspec

from relay.protocol import jsontext, turns
from relay.protocol.compaction import Compactor
from relay.protocol.entries import Entry

_ROLES = {"user_message": "user", "agent_message": "assistant"}


class _Part(msgspec.Struct):
    role: str
    message_id: object
    text: str


class History:
    """Takes entries in order, and keeps the newest `max_chars` of their text."""

    def __init__(self, max_chars: int, *, tools: bool = False) -> None:
        """With `tools`, each tool call's title is a line of the agent's message."""
        self._max_chars, self._tools = max_chars, tools
        self._compactor = Compactor()
        self._parts: deque[_Part] = deque()
        self._chars = self._prompted = 0
        self._apart = False

    def add(self, entries: Iterable[Entry]) -> None:
        for entry in self._compactor.add(entries):
            self._read(entry)

    def messages(self) -> list[dict[str, str]]:
        """Roles alternate, since several model APIs insist on that."""
        for entry in self._compactor.flush():
            self._read(entry)
        runs: list[tuple[str, list[str]]] = []
        for part in self._parts:
            if not runs or runs[-1][0] != part.role:
                runs.append((part.role, []))
            runs[-1][1].append(part.text)
        return [{"role": role, "content": _whole("".join(texts)).lstrip("\n")} for role, texts in runs]

    def _read(self, entry: Entry) -> None:
        if entry.mark not in (turns.PROMPT, turns.CONTENT):
            self._apart |= entry.mark == turns.END
            return
        params = member(jsontext.loads(entry.frame), "params")
        update = member(params, "update")
        kind = str(member(update, "sessionUpdate"))
        role = _ROLES.get(kind.removesuffix("_chunk"))
        if entry.mark == turns.PROMPT:
            self._prompted, self._apart = entry.turn, True
            self._say("user", None, text_of(member(params, "prompt")))
        elif role == "user" and entry.turn == self._prompted != 0:
            pass  # an agent's echo of the prompt
        elif role and (content := member(update, "content")) is not None:
            if kind in _ROLES:  # a whole message replaces what there was of it
                self._forget(member(update, "messageId"))
            self._say(role, member(update, "messageId"), text_of(content, ""))
        elif kind.startswith("tool_call"):
            self._apart = True
            if self._tools and (title := member(update, "title")):
                self._say("assistant", None, f"[Tool call: {title}]")
                self._apart = True

    def _say(self, role: str, message_id: object, text: str) -> None:
        if not text:
            return
        if self._parts and (self._apart or self._parts[-1].message_id != message_id):
            text = "\n\n" + text
        self._parts.append(_Part(role, message_id, text))
        self._chars, self._apart = self._chars + len(text), False
        while (excess := self._chars - self._max_chars) > 0:
            first = self._parts[0]
            self._chars -= min(excess, len(first.text))
            first.text = first.text[excess:]
            if not first.text:
                self._parts.popleft()

    def _forget(self, message_id: object) -> None:
        if message_id is not None:
            self._parts = deque(part for part in self._parts if part.message_id != message_id)
            self._chars = sum(len(part.text) for part in self._parts)


def member(value: object, *path: str) -> Any:
    """A member of nested objects, or None. Frames are never validated, so anything may be missing."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def text_of(content: object, separator: str = "\n\n") -> str:
    """The text of ACP content blocks. A block with none is named in brackets."""
    texts = []
    for block in content if isinstance(content, list) else [content]:
        text = member(block, "text") if member(block, "type") == "text" else member(block, "resource", "text")
        texts.append(text if isinstance(text, str) else f"[{member(block, 'uri') or member(block, 'type')}]")
    return separator.join(texts)


def _whole(text: str) -> str:
    """Chunks may split an emoji. This joins the halves, and replaces one that has no other."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
