"""A page of `/turns`: folded turns as the items of a conversation."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import msgspec

from relay.protocol import notes, turns
from relay.protocol.conversation.fold import Conversation
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.items import EndingItem, GapItem, InvalidItem, Item, RequestItem
from relay.protocol.jsontext import loads
from relay.protocol.offsets import timestamp
from relay.protocol.pausable import Pausable
from relay.protocol.reads.entries import Entry


class TurnDocument(msgspec.Struct, rename="camel"):
    turn: int
    parent: int
    siblings: list[int]
    started_at: str
    ended_at: str | None = None
    stop_reason: str | None = None
    usage: dict[str, Any] | None = None
    items: list[Item] = []
    feedback: list[dict[str, Any]] | msgspec.UnsetType = msgspec.UNSET
    """A worker is not given any."""


def turn_documents(path: Sequence[FoldedTurn], conversation: Conversation) -> Pausable[list[TurnDocument]]:
    """Add the turns to `conversation`. The caller fills in each document's `parent` and `siblings`."""
    documents = [TurnDocument(turn.id, 0, [], timestamp(turn.id // 1000)) for turn in path]
    for turn, document in zip(path, documents, strict=True):
        for entry in turn.entries:
            _read(conversation, document, entry)
            yield
    ends = [turn.last for turn in path]
    for item in conversation.items:
        documents[bisect_left(ends, int(item.key))].items.append(item)
    return documents


def _read(conversation: Conversation, document: TurnDocument, entry: Entry) -> None:
    offset = int(entry.position)
    if entry.mark == turns.HOLE:
        return conversation.interrupt(GapItem("gap", str(offset), int(entry.prev), offset))
    if entry.mark == turns.INVALID:
        return conversation.interrupt(InvalidItem("invalid", str(offset), entry.frame.decode()))
    item = conversation.add_entry(entry).item
    if entry.mark == turns.END and isinstance(item, EndingItem):
        document.ended_at, document.stop_reason = timestamp(offset // 1000), item.stop_reason
        document.usage = notes.usage_in(loads(entry.frame)) or document.usage
    elif isinstance(item, RequestItem):
        document.usage = notes.usage_in(item.request) or document.usage
