"""Translates an endpoint's events to ACP frames. No I/O.

Text, reasoning, tool calls and sub-agents become updates, which any client can show. Every other event is
kept whole in a notification, and so are the starts and ends around texts and calls. That is what lets the
AG-UI dialect give the run back as it came. Snapshots are kept as what they change.
"""

from collections import Counter
from collections.abc import Callable
from types import UnionType

from relay.agents.ag_ui.shorthand import Shorthand
from relay.agents.ag_ui.state_recorder import StateRecorder
from relay.agents.endpoint import EndpointError
from relay.dialects.ag_ui import results, sub_agents, usage
from relay.dialects.ag_ui.differences import MessagesRecorder
from relay.dialects.ag_ui.spans import Spans
from relay.protocol import frames, jsontext
from relay.protocol.conversation.ag_ui_frames import AG_UI_META, EVENT_METHOD
from relay.protocol.conversation.items import Object
from relay.protocol.jsontext import member

_PLAIN_OUTCOMES = (None, {"type": "success"}, {"type": "interrupt"})
_MAY_BE_NULL = ("snapshot", "value", "event")
_SUB_AGENT_EVENTS = ("SUBAGENT_STARTED", "SUBAGENT_FINISHED", "SUBAGENT_ERROR")
_TEXT_UPDATES = {
    "TEXT_MESSAGE_CONTENT": "agent_message_chunk",
    "REASONING_MESSAGE_CONTENT": "agent_thought_chunk",
}
_REQUIRED_FIELDS: dict[str, dict[str, type | UnionType]] = {
    "TOOL_CALL_START": {"toolCallName": str},
    "TOOL_CALL_RESULT": {"messageId": str, "toolCallId": str, "content": str | list},
    "STATE_SNAPSHOT": {"snapshot": object},
    "STATE_DELTA": {"delta": list},
    "MESSAGES_SNAPSHOT": {"messages": list},
    "ACTIVITY_SNAPSHOT": {"messageId": str, "activityType": str, "content": dict},
    "ACTIVITY_DELTA": {"messageId": str, "activityType": str, "patch": list},
    "CUSTOM": {"name": str},
    "SUBAGENT_STARTED": {"name": str},
    "SUBAGENT_ERROR": {"message": str},
    "RUN_ERROR": {"message": str},
}


class EventTranslator:
    """Raises ValueError for an event that AG-UI's own client would refuse.

    A response may go on after RUN_FINISHED, with another run or an error. So the frames of a run's last event
    wait in `closing_frames` until it is known what follows.
    """

    def __init__(
        self,
        session: str,
        messages: MessagesRecorder,
        state: StateRecorder,
        limits: frames.Limits,
        on_run: Callable[[bool], None],
    ) -> None:
        """`on_run` is told whether a run is open, each time that one starts or ends."""
        self.final_event: Object | None = None
        """The RUN_FINISHED or RUN_ERROR of the last run, unless that run is still open."""
        self.closing_frames: list[Object] = []
        self.usage: Counter[str] = Counter()
        self.is_done = False
        self._session, self._messages, self._state = session, messages, state
        self._limits, self._on_run = limits, on_run
        self._spans, self._shorthand = Spans(), Shorthand()
        self._authors: dict[tuple[str, object], object] = {}
        """The sub-agent of each message and call of this response, and the parent of each sub-agent."""

    def end_of_stream(self) -> list[Object]:
        if self.final_event is None:
            raise EndpointError("broke off before RUN_FINISHED")
        return []

    def add(self, data: str) -> list[Object]:
        if self.final_event and not ('"RUN_STARTED"' in data or '"RUN_ERROR"' in data):
            self.is_done = True
            return []
        event = jsontext.loads(data)
        if not isinstance(event, dict) or not isinstance(event.get("type"), str):
            raise ValueError("an event has no type")
        if event["type"].endswith("_CHUNK") and event.get("rawEvent") is not None:
            event["delta"] = event.get("delta") or ""  # A client makes a delta to carry the `rawEvent`.
        # `rawEvent` is the framework's own form of the event, and many times its size.
        event = {
            name: value
            for name, value in event.items()
            if name != "rawEvent" and (value is not None or name in _MAY_BE_NULL)
        }
        made, self.closing_frames, self.final_event = self.closing_frames, [], None
        made += [frame for each in self._shorthand.expand(event) for frame in self._translate(each)]
        if event["type"] in ("RUN_STARTED", "RUN_FINISHED", "RUN_ERROR"):
            self._on_run(self.final_event is None)
        if self.final_event:
            self.closing_frames, made = made, []
        return made

    def _translate(self, event: Object) -> list[Object]:
        kind, spans = event["type"], self._spans
        for name, wanted in _REQUIRED_FIELDS.get(kind, {}).items():
            if name not in event or not isinstance(event[name], wanted):
                raise ValueError(f"{kind} has no {name}")
        call = spans.start_of("TOOL_CALL_START", str(event.get("toolCallId")))
        arguments = spans.arguments(str(event.get("toolCallId"))) if kind == "TOOL_CALL_END" else ""
        spans.track(event)
        if kind == "MESSAGES_SNAPSHOT":
            return self._messages.record(event)
        if kind in ("STATE_SNAPSHOT", "STATE_DELTA"):
            return self._state.record(event)
        if kind == "RUN_STARTED":
            return self._messages.record_input(member(event, "input", "messages"))
        if kind in ("RUN_FINISHED", "RUN_ERROR"):
            return self._end_run(event)
        self._messages.thread.apply(event)
        self._note_author(event)
        if kind in _TEXT_UPDATES and self._is_agent_text(event):
            return [self._chunk(event)]
        if kind == "TOOL_CALL_END" and call:
            name, given = call["toolCallName"], results.parsed(arguments or "{}", self._limits.depth)
            return [self._tool("tool_call", event, title=name, name=name, status="pending", rawInput=given)]
        if kind == "TOOL_CALL_RESULT":
            return [self._result(event)]
        if kind in _SUB_AGENT_EVENTS:
            update = sub_agents.update_for(event) | {"_meta": {AG_UI_META: event}}
            return [self._update(("sub-agent", event["subagentRunId"]), update)]
        return [self._kept(event)]

    def _end_run(self, event: Object) -> list[Object]:
        self.final_event, self._spans = event, Spans()
        self.usage.update(usage.to_acp(event.get("usage")))
        kept = {
            name: value for name, value in event.items() if name not in ("threadId", "runId", "timestamp")
        }
        if member(event, "outcome", "type") == "interrupt":  # Each interrupt is stored as a request.
            kept["outcome"] = {"type": "interrupt"}
        is_plain = kept.keys() <= {"type", "outcome"} and kept.get("outcome") in _PLAIN_OUTCOMES
        return [] if is_plain else [self._kept(kept)]

    def _note_author(self, event: Object) -> None:
        """Only a start has to name the sub-agent, and a call may leave that to its message."""
        kind, author = event["type"], event.get("subagentRunId")
        if kind in ("TEXT_MESSAGE_START", "REASONING_MESSAGE_START"):
            name = "message", event["messageId"]
            self._authors[name] = author or self._authors.get(name)
        elif kind == "TOOL_CALL_START":
            inherited = self._authors.get(("message", str(event.get("parentMessageId"))))
            self._authors["call", event["toolCallId"]] = author or inherited
        elif kind == "TOOL_CALL_RESULT":
            self._authors.setdefault(("call", event["toolCallId"]), author)
        elif kind == "SUBAGENT_STARTED":
            self._authors["sub-agent", author] = event.get("parentSubagentRunId")

    def _is_agent_text(self, content: Object) -> bool:
        start = self._spans.start_of(content["type"].replace("CONTENT", "START"), content["messageId"])
        return member(start, "role") in (None, "assistant", "reasoning") and bool(content["delta"])

    def _chunk(self, event: Object) -> Object:
        update = {"sessionUpdate": _TEXT_UPDATES[event["type"]], "messageId": event["messageId"]}
        update["content"] = {"type": "text", "text": event["delta"]}
        if "metadata" in event:  # Chunks that differ in their time could not be joined.
            rest = {name: value for name, value in event.items() if name not in ("delta", "timestamp")}
            update["_meta"] = {AG_UI_META: rest}
        return self._update(("message", event["messageId"]), update)

    def _result(self, event: Object) -> Object:
        """The event keeps its `content` only where the output would not give the same text back."""
        content = event.pop("content")
        output = results.output_of(content, self._limits.depth)
        if output is not content and (isinstance(output, list) or jsontext.as_text(output) != content):
            if 3 * len(jsontext.dumps(content)) > self._limits.frame_bytes:  # Both would not fit.
                output = content
            else:
                event["content"] = content
        return self._tool("tool_call_update", event, status="completed", rawOutput=output)

    def _tool(self, kind: str, event: Object, **fields: object) -> Object:
        update = {"sessionUpdate": kind, "toolCallId": event["toolCallId"], **fields}
        return self._update(("call", event["toolCallId"]), update | {"_meta": {AG_UI_META: event}})

    def _update(self, subject: tuple[str, object], update: Object) -> Object:
        return sub_agents.update_frame(self._session, self._authors.get(subject), update)

    def _kept(self, event: Object) -> Object:
        return frames.notification(EVENT_METHOD, {"sessionId": self._session, "event": event})
