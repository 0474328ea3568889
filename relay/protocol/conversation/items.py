"""What a conversation is made of. `msgspec.to_builtins` of an item is the JavaScript client's item.

The relay checks only that a frame is JSON-RPC, so any member may hold anything.
"""

from itertools import groupby
from typing import Any

import msgspec

Object = dict[str, Any]

FINAL_STATUSES = ("completed", "failed", "cancelled")
RESULT_META = "toolResult"
"""The key in a prompt block's `_meta` for the result of a page's tool that the block carries."""


def object_or_empty(value: object) -> Object:
    return value if isinstance(value, dict) else {}


def objects_in(value: object) -> list[Object]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def blocks_in(content: object) -> list[Object]:
    """Agents send one block where ACP has a list, and the other way round."""
    return objects_in(content if isinstance(content, list) else [content])


def string_or(value: object, fallback: Any) -> Any:
    return value if isinstance(value, str) else fallback


def is_text(block: Object) -> bool:
    return block.get("type") == "text" and isinstance(block.get("text"), str)


def is_tool_result(block: Object) -> bool:
    return isinstance(object_or_empty(block.get("_meta")).get(RESULT_META), dict)


class Item(msgspec.Struct, rename="camel", omit_defaults=True, eq=False):
    type: str
    key: str
    """The offset of its first frame."""


class MessageItem(Item, dict=True):
    """An item of the type `user`, `agent` or `thought`. `content` and `text` are whole only after `join`."""

    message_id: str | None
    content: list[Object]
    text: str
    prompt: bool = False
    revised: bool = False
    """Whether it is a prompt that the agent has changed or removed with a revision."""

    def __post_init__(self) -> None:
        self.replace(self.content)

    @property
    def name(self) -> tuple[str, str | None]:
        return self.type, self.message_id

    def replace(self, content: list[Object]) -> None:
        self._chunks: list[Object] = []
        self.content, self.text = content, ""
        for block in filter(is_text, content):
            self.text = f"{self.text}\n\n{block['text']}" if self.text else block["text"]

    def grow(self, block: Object) -> None:
        self._chunks.append(block)  # Joining here would copy a long text once for each chunk.

    def join(self) -> None:
        if self._chunks:
            content = self.content[:-1]
            for are_texts, blocks in groupby(self.content[-1:] + self._chunks, is_text):
                run = list(blocks)
                content += [{**run[0], "text": "".join(each["text"] for each in run)}] if are_texts else run
            self.replace(content)

    def is_echoed_by(self, block: Object) -> bool:
        """Whether this message is a prompt and the block repeats it, as some agents do."""
        if is_text(block):
            return self.prompt and block["text"] in self.text
        return self.prompt and any(each.get("type") == block.get("type") for each in self.content)


class ToolItem(Item):
    tool_call_id: str
    title: str
    kind: str
    status: str
    content: list[Object]
    locations: list[Object]
    raw_input: Any = None
    raw_output: Any = None
    child: str | None = None
    """The session of the sub-agent that has made the call. Each agent has call ids of its own."""

    @property
    def is_over(self) -> bool:
        return self.status in FINAL_STATUSES

    def update(self, update: Object) -> None:
        if update["sessionUpdate"] == "tool_call_content_chunk":
            self.content += objects_in([update.get("content")])
            return
        self.title = string_or(update.get("title"), self.title) or string_or(update.get("name"), "")
        self.kind = string_or(update.get("kind"), self.kind)
        self.status = string_or(update.get("status"), self.status)
        for name in ("content", "locations"):
            if isinstance(update.get(name), list):
                setattr(self, name, objects_in(update[name]))
        for name, member in (("raw_input", "rawInput"), ("raw_output", "rawOutput")):
            if update.get(member) is not None:
                setattr(self, name, update[member])


class RequestItem(Item):
    """A permission request or an input request from the agent, with its result once it has one."""

    request: Object
    open: bool
    result: Any


class EndingItem(Item):
    turn: int | None
    """The turn's id, if it had a prompt or was announced."""
    stop_reason: str
    error: Object | None


class UpdateItem(Item, dict=True):
    """An update of a kind that has no item of its own, or an update from a sub-agent."""

    update: Object
    child: str | None = None
    """The sub-agent's session."""

    def __post_init__(self) -> None:
        self._texts: list[str] = []

    @property
    def name(self) -> tuple[str, str | None]:
        return self.update["sessionUpdate"], string_or(self.update.get("messageId"), None)

    def absorbs(self, other: "UpdateItem") -> bool:
        """Take the next chunk of this text, and return whether it is one. The text is whole after `join`."""
        ours, theirs = (object_or_empty(each.update.get("content")) for each in (self, other))
        is_same = self.name == other.name and self.name[0].endswith("_chunk")
        if joins := is_same and is_text(ours) and is_text(theirs):
            self._texts.append(theirs["text"])
        return joins

    def join(self) -> None:
        if self._texts:
            content = self.update["content"]
            self.replace(content | {"text": content["text"] + "".join(self._texts)})

    def replace(self, content: object) -> None:
        self.update, self._texts = self.update | {"content": content}, []


def child_of_item(item: Item) -> str | None:
    return item.child if isinstance(item, ToolItem | UpdateItem) else None


class GapItem(Item):
    """An item of the type `gap`, which stands for frames that are gone."""

    after: int
    through: int


class InvalidItem(Item):
    """An item of the type `invalid`, which stands for an entry that is no frame."""

    reason: str
