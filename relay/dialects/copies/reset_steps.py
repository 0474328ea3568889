"""Takes out of a turn each step that an AI SDK route has undone with `reset-step`.

The log has revisions for such a step, but they name only its ACP frames. So this goes by the chunks, as
`useChat` does.
"""

from collections.abc import Sequence

from relay.dialects.ai_sdk.recording import chunk_in
from relay.protocol import jsontext, turns
from relay.protocol.conversation.ai_sdk_frames import AI_SDK_META, RESPONSE_METHOD
from relay.protocol.conversation.items import Object
from relay.protocol.frames import REVISION_METHOD
from relay.protocol.jsontext import member
from relay.protocol.pausable import Pausable
from relay.protocol.reads.entries import Entry

_OF_THE_WHOLE_MESSAGE = ("start", "finish", "message-metadata", "abort")


def without_reset_steps(entries: Sequence[Entry]) -> Pausable[Sequence[Entry]]:
    if not any(b'"reset-step"' in entry.frame for entry in entries):
        return entries
    undone, in_step = set[int](), set[int]()
    earlier_parts, new_parts = set[str](), set[str]()
    for place, entry in enumerate(entries):
        yield
        frame = jsontext.loads(entry.frame) if entry.mark in (turns.CONTENT, turns.OTHER) else {}
        kind = (chunk := chunk_in(frame) or {}).get("type", "")
        if kind in ("start-step", "reset-step") or frame.get("method") == RESPONSE_METHOD:
            undone |= in_step if kind == "reset-step" else set()
            earlier_parts |= set() if kind == "reset-step" else new_parts
            in_step, new_parts = set(), set()
        elif frame.get("method") == REVISION_METHOD:
            in_step |= set() if member(frame, "params", "_meta", AI_SDK_META) is None else {place}
        elif (part := _part_of(chunk)) is not None:
            # A reset leaves in place what its step has done to the part of an earlier one.
            is_new = part in new_parts or (
                kind.startswith("tool-input-") or (kind.startswith("data-") and part not in earlier_parts)
            )
            if is_new:
                new_parts |= {part, f"approval {chunk.get('approvalId')}"}
                in_step.add(place)
        elif (chunk and kind not in _OF_THE_WHOLE_MESSAGE) or entry.mark == turns.CONTENT:
            in_step.add(place)
    return [entry for place, entry in enumerate(entries) if place not in undone]


def _part_of(chunk: Object) -> str | None:
    """The name of the part that a chunk is about, if later chunks can change that part."""
    if "toolCallId" in chunk:
        return f"call {chunk['toolCallId']}"
    if "approvalId" in chunk:
        return f"approval {chunk['approvalId']}"
    return f"{chunk['type']} {chunk['id']}" if "data" in chunk and "id" in chunk else None
