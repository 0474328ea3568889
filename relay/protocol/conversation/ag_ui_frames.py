"""The frames in which the log keeps what an AG-UI endpoint sent, where ACP has no form for it.

docs/reference/ag-ui.md describes them. `dialects/ag_ui/` gives them their meaning. The fold only has to
know which of them it may join or drop.
"""

from typing import Literal

from relay.protocol import jsontext, turns
from relay.protocol.jsontext import member
from relay.protocol.reads.compaction import around_string
from relay.protocol.reads.entries import Entry

EVENT_METHOD = "_ag_ui/event"
"""Holds one `event` as it came."""
STATE_METHOD = "_ag_ui/state"
"""Holds a STATE_SNAPSHOT as its `patch` to the state before it, or the current `value` of the state."""
MESSAGES_METHOD = "_ag_ui/messages"
"""Holds a MESSAGES_SNAPSHOT as its difference from the messages before it."""

AG_UI_META = "agUi"
"""The key in a frame's `_meta` for the original AG-UI event. The value is empty if other frames hold it.

In a content block's `_meta` and in a prompt's `_meta.relay`, it has what ACP's form lacks of the request.
"""
RUN_META = "agUiRun"
"""The key in an answer's `_meta` for the `runId` and `parentRunId` of the run that brought the answer."""

_DELTA_EVENTS = ("TOOL_CALL_ARGS", "TEXT_MESSAGE_CONTENT", "REASONING_MESSAGE_CONTENT")


def around_delta(entry: Entry) -> tuple[bytes, bytes] | None:
    """For an event that continues a text or a call's arguments: its frame's bytes around the `delta`."""
    if entry.mark != turns.OTHER or b'"delta":"' not in entry.frame:
        return None
    frame = jsontext.members(entry.frame)
    event = jsontext.members(jsontext.at(frame, "params", "event") or b"")
    if jsontext.string(frame.get("method")) != EVENT_METHOD:
        return None
    is_delta = jsontext.string(event.get("type")) in _DELTA_EVENTS
    return around_string(entry.frame, b"delta", bytes(event.get("delta", b""))) if is_delta else None


def effect_on_state(entry: Entry) -> Literal["sets", "patches"] | None:
    if entry.mark != turns.OTHER or not (b"STATE_" in entry.frame or b'/state"' in entry.frame):
        return None
    frame = jsontext.loads(entry.frame)
    if frame.get("method") == STATE_METHOD and isinstance(params := frame.get("params"), dict):
        return "sets" if "value" in params else "patches"
    event = member(frame, "params", "event") if frame.get("method") == EVENT_METHOD else None
    if member(event, "type") == "STATE_SNAPSHOT" and "snapshot" in (event or ()):
        return "sets"
    return "patches" if member(event, "type") == "STATE_DELTA" else None
