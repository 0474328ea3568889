"""A user's `UIMessage` as a prompt, and that prompt as the same message again."""

from typing import NamedTuple

from relay.dialects.chat import page_tools
from relay.dialects.chat.content import File, message_id
from relay.protocol.conversation.ai_sdk_frames import AI_SDK_META
from relay.protocol.conversation.items import Object, is_text, object_or_empty, objects_in
from relay.protocol.jsontext import member

_STORED_ELSEWHERE = ("id", "role", "parts", "metadata")


class UserPrompt(NamedTuple):
    blocks: list[Object]
    rest: Object
    """What the blocks lack, for `_meta.relay.aiSdk`. It is empty for a message of plain texts and files.

    `parts` has an item for each part: the `whole` of one that has no block, or else `more` members for it.
    """


def as_prompt(message: Object) -> UserPrompt:
    blocks, layout = list[Object](), list[Object]()
    for part in objects_in(message.get("parts")):
        if (block := _block_of(part)) is None:
            layout.append({"whole": part})
        else:
            blocks.append(block)
            again = _part_of(block) or {}
            more = {name: value for name, value in part.items() if again.get(name) != value}
            layout.append({"more": more} if more else {})
    members = {name: value for name, value in message.items() if name not in _STORED_ELSEWHERE}
    rest = ({"parts": layout} if any(layout) else {}) | ({"members": members} if members else {})
    # A prompt cannot be empty, and a message may have only data.
    return UserPrompt(blocks or [{"type": "text", "text": ""}] * bool(layout), rest)


def user_message(turn: int, prompt: Object) -> Object | None:
    """None for a prompt that brings only the results of the page's tools."""
    if not (blocks := page_tools.user_blocks(prompt)):
        return None
    parts = list(filter(None, map(_part_of, blocks)))
    rest = object_or_empty(member(prompt, "_meta", "relay", AI_SDK_META))
    if layout := objects_in(rest.get("parts")):
        plain = iter(parts)
        parts = [
            object_or_empty(each.get("whole")) or next(plain, {}) | object_or_empty(each.get("more"))
            for each in layout
        ]
    message = object_or_empty(rest.get("members")) | {"id": message_id(turn, prompt), "role": "user"}
    metadata = member(prompt, "_meta", "relay", "metadata")
    return message | {"parts": parts} | ({} if metadata is None else {"metadata": metadata})


def _block_of(part: Object) -> Object | None:
    if is_text(part):
        return {"type": "text", "text": part["text"]}
    if part.get("type") == "file" and isinstance(part.get("url"), str):
        return File.at(part["url"], part.get("mediaType"), part.get("filename")).block()
    return None


def _part_of(block: Object) -> Object | None:
    if is_text(block):
        return {"type": "text", "text": block["text"]}
    if (file := File.of(block)) is None:
        return None
    named = {"filename": file.name} if file.name else {}
    return {"type": "file", "mediaType": file.media_type, "url": file.as_url, **named}
