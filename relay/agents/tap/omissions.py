"""What `relay tap --omit` leaves out. Each function returns the frame to record, or None to drop it."""

from typing import Any

from relay.protocol import jsontext

_THOUGHTS = ("agent_thought", "agent_thought_chunk")
_TOOL_OUTPUT = ("tool_call_content_chunk", "terminal_update", "terminal_output_chunk")
_TOOL_IO = ("rawInput", "rawOutput", "content", "_meta")


def omit_thoughts(frame: dict[str, Any]) -> dict[str, Any] | None:
    return None if jsontext.member(frame, "params", "update", "sessionUpdate") in _THOUGHTS else frame


def omit_tool_io(frame: dict[str, Any]) -> dict[str, Any] | None:
    """Tool calls keep their title, kind, status and locations."""
    if jsontext.member(frame, "params", "update", "sessionUpdate") in _TOOL_OUTPUT:
        return None
    inside = [frame.get("params")]
    while inside:
        if isinstance(value := inside.pop(), dict):
            if "toolCallId" in value:
                for name in _TOOL_IO:
                    value.pop(name, None)
            inside += value.values()
    return frame


OMISSIONS = {"thoughts": omit_thoughts, "tool-io": omit_tool_io}
