"""The frames in which the log keeps what an AI SDK route sent, where ACP has no form for it.

docs/reference/ai-sdk.md describes them. `dialects/ai_sdk/` gives them their meaning.
"""

from relay.protocol import jsontext, turns
from relay.protocol.reads.compaction import around_string
from relay.protocol.reads.entries import Entry

RESPONSE_METHOD = "_ai_sdk/response"
"""Comes before the chunks of each of the route's responses."""
CHUNK_METHOD = "_ai_sdk/chunk"
"""Holds one `chunk` as it came. At a text's start and end, it also has that text's ACP `messageId`."""
MESSAGE_METHOD = "_ai_sdk/message"
"""Holds a whole `message` that was imported."""

AI_SDK_META = "aiSdk"
"""The key in a frame's `_meta` for what ACP has no place for. In `_meta.relay`, it describes the request."""


def around_delta(entry: Entry) -> tuple[bytes, bytes] | None:
    """For a chunk that continues a call's input: its frame's bytes around the `inputTextDelta`."""
    if entry.mark != turns.OTHER or b'"inputTextDelta":"' not in entry.frame:
        return None
    frame = jsontext.members(entry.frame)
    chunk = jsontext.members(jsontext.at(frame, "params", "chunk") or b"")
    if (jsontext.string(frame.get("method")), jsontext.string(chunk.get("type"))) != (
        CHUNK_METHOD,
        "tool-input-delta",
    ):
        return None
    return around_string(entry.frame, b"inputTextDelta", bytes(chunk.get("inputTextDelta", b"")))
