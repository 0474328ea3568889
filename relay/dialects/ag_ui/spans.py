"""The texts, tool calls and steps that an AG-UI run has open. A client rejects a run that ends with any."""

from relay.protocol.conversation.items import Object

# For each event that opens a span: the event that closes it, and the member that identifies the span.
_ENDS = {
    "TEXT_MESSAGE_START": ("TEXT_MESSAGE_END", "messageId"),
    "REASONING_START": ("REASONING_END", "messageId"),
    "REASONING_MESSAGE_START": ("REASONING_MESSAGE_END", "messageId"),
    "TOOL_CALL_START": ("TOOL_CALL_END", "toolCallId"),
    "STEP_STARTED": ("STEP_FINISHED", "stepName"),
    "SUBAGENT_STARTED": ("SUBAGENT_FINISHED", "subagentRunId"),
}
_STARTS = {end: (start, name) for start, (end, name) in _ENDS.items()}
_STARTS |= {
    "TEXT_MESSAGE_CONTENT": ("TEXT_MESSAGE_START", "messageId"),
    "REASONING_MESSAGE_CONTENT": ("REASONING_MESSAGE_START", "messageId"),
    "TOOL_CALL_ARGS": ("TOOL_CALL_START", "toolCallId"),
    "SUBAGENT_ERROR": ("SUBAGENT_STARTED", "subagentRunId"),
}


class Spans:
    def __init__(self) -> None:
        self._open: dict[tuple[str, object, object], Object] = {}
        self._arguments: dict[object, list[str]] = {}

    def start_of(self, kind: str, name: object) -> Object | None:
        return self._open.get((kind, name, None))

    def arguments(self, call_id: object) -> str:
        return "".join(self._arguments.get(call_id, ()))

    def track(self, event: Object) -> None:
        """Raises ValueError for an event that a client would refuse here."""
        kind = event["type"]
        start, member = _STARTS.get(kind) or (kind, _ENDS.get(kind, ("", ""))[1])
        if not member:
            return
        if not isinstance(name := event.get(member), str):
            raise ValueError(f"{kind} has no {member}")
        key = (
            start,
            name,
            str(event["subagentRunId"]) if member == "stepName" and "subagentRunId" in event else None,
        )
        if (key in self._open) == (kind == start):
            raise ValueError(
                f"{kind} for {name[:80]!r}, which has {'' if kind == start else 'not '}been started"
            )
        if kind == start:
            self._open[key] = event
        elif not kind.endswith(("_CONTENT", "_ARGS")):
            del self._open[key]
            self._arguments.pop(name if kind == "TOOL_CALL_END" else None, None)
        elif not isinstance(event.get("delta"), str):
            raise ValueError(f"{kind} has no delta")
        elif kind == "TOOL_CALL_ARGS":
            self._arguments.setdefault(name, []).append(event["delta"])

    def start_events(self) -> list[Object]:
        """Reopens each span for a client that joins here. A start clears arguments, so those are repeated."""
        events: list[Object] = []
        for start in self._open.values():
            events.append(start)
            if start["type"] == "TOOL_CALL_START" and (given := self.arguments(start["toolCallId"])):
                events.append({"type": "TOOL_CALL_ARGS", "toolCallId": start["toolCallId"], "delta": given})
        return events

    def end_events(self, sub_agent_end: Object | None) -> list[Object]:
        """The events that would close every open span, innermost first.

        `sub_agent_end` has the members of the event that ends a sub-agent. Without it, those stay open.
        """
        events: list[Object] = []
        for (kind, name, _), start in reversed(self._open.items()):
            end, member = _ENDS[kind]
            if kind != "SUBAGENT_STARTED":
                events.append({"type": end, member: name, **tag_of(start.get("subagentRunId"))})
            elif sub_agent_end is not None:
                events.append({"type": end, member: name, **sub_agent_end})
        return events


def tag_of(sub_agent: object) -> Object:
    """The member that attributes an event to a sub-agent, if there is one."""
    return {} if sub_agent is None else {"subagentRunId": sub_agent}
