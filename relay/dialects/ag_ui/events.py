"""A turn as the events of an AG-UI run. Events that came from an AG-UI endpoint go out unchanged."""

import contextlib
import re
from collections.abc import Collection, Container
from typing import NamedTuple

from relay.dialects.ag_ui import sub_agents, usage
from relay.dialects.ag_ui.ordering import CLIENT_ROLES
from relay.dialects.ag_ui.spans import Spans, tag_of
from relay.dialects.ag_ui.state import State
from relay.dialects.chat.encoder import Events, TurnEncoder, output_of
from relay.dialects.chat.page_tools import INPUT_META
from relay.protocol import elicitations, turns
from relay.protocol.conversation import placeholders
from relay.protocol.conversation.ag_ui_frames import AG_UI_META, EVENT_METHOD, MESSAGES_METHOD, STATE_METHOD
from relay.protocol.conversation.items import (
    EndingItem,
    Item,
    MessageItem,
    Object,
    RequestItem,
    ToolItem,
    blocks_in,
    is_text,
    object_or_empty,
    string_or,
)
from relay.protocol.conversation.revisions import Revision
from relay.protocol.elicitations import ELICITATION_METHOD
from relay.protocol.frames import REVISION_METHOD
from relay.protocol.jsontext import as_text, member
from relay.protocol.offsets import Position, encode_position
from relay.protocol.permissions import PERMISSION_METHOD, command_in, tool_call_in
from relay.protocol.reads.entries import Entry

PROTOCOL_VERSION = "1.0"

FAILURES = "failure"
"""Stands among roles for the activities by which history shows that a turn has failed."""
_APPROVAL = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "optionId": {"type": "string"}},
    "required": ["approved"],
}

MESSAGES_PLACEHOLDER = re.compile(rf'"{placeholders.TOKEN} messages ([\d-]+) ([a-z,]*)"'.encode())
"""Stands for the thread's messages at an offset, without those of some roles. The route fills it in."""


def messages_snapshot(position: Position, without_roles: Collection[str] = ()) -> Object:
    """A snapshot has every message of the thread. No reader holds those, so the event has a placeholder."""
    messages = f"{placeholders.TOKEN} messages {encode_position(position).decode()} {','.join(without_roles)}"
    return {"type": "MESSAGES_SNAPSHOT", "messages": messages}


def interrupt_of(request: Object, offset: int, call_id: str | None = None) -> Object:
    params = object_or_empty(request.get("params"))
    if isinstance(own := member(params, "_meta", AG_UI_META), dict):
        return own
    if request.get("method") == ELICITATION_METHOD:
        url = elicitations.url_in(params)
        interrupt: Object = {"id": str(offset), "reason": "input_required"}
        interrupt["message"] = _message(params.get("message"), url)
        if url:
            interrupt["metadata"] = {"mode": "url", "url": url, "elicitationId": elicitations.id_in(params)}
        elif isinstance(form := params.get("requestedSchema"), dict):
            interrupt["responseSchema"] = form
        return interrupt
    title = string_or(params.get("title"), tool_call_in(params).get("title"))
    message = _message(title, params.get("description"), command_in(params))
    interrupt = {"id": str(offset), "reason": "tool_call", "message": message, "toolCallId": call_id}
    return interrupt | {"responseSchema": _APPROVAL, "metadata": {"options": params.get("options")}}


def _message(*paragraphs: object) -> str:
    """Many pages show nothing of an interrupt but its message, so that has the command or the URL too."""
    return "\n\n".join(dict.fromkeys(each for each in paragraphs if each and isinstance(each, str)))


class Run(NamedTuple):
    """The client's run, for which events are encoded."""

    ids: Object
    """`threadId` and `runId`."""
    has_version: bool = True
    """Whether the client has declared its protocol's version. Older ones refuse members that 1.0 added."""

    @property
    def started(self) -> Object:
        version = {"protocolVersion": PROTOCOL_VERSION} if self.has_version else {}
        return {"type": "RUN_STARTED", **self.ids, **version}


class RunEncoder(TurnEncoder):
    name = "ag-ui"
    answerable_methods = (PERMISSION_METHOD, ELICITATION_METHOD)

    def __init__(
        self,
        turn: int,
        earlier_call_ids: Container[str],
        state: object = None,
        run: Run | None = None,
        preface: Events | None = None,
    ) -> None:
        """Agents reuse tool call ids and clients need unique ones, so this avoids `earlier_call_ids`.

        `state` is the thread's before the turn. The events in `preface` follow RUN_STARTED.
        """
        super().__init__(turn)
        self._earlier_call_ids, self._run, self._preface = earlier_call_ids, run or Run({}), preface or []
        self._spans, self._state = Spans(), State(state)
        self.final_event: Object | None = None
        """The RUN_FINISHED or RUN_ERROR with which an endpoint has ended the turn's last run."""
        self._has_own_usage = False
        self._invocations = sub_agents.Invocations()
        self._filter: sub_agents.RunFilter | None = None
        self._calls: dict[str, Object] = {}
        """For each tool item's key: the call's id and name, and hashes of what was last sent."""
        self._own_texts: set[str] = set()
        """The messages that this encoder started and has to end. An endpoint's own events end the rest."""
        self._call_ids: set[str] = set()
        self._files = 0

    def encode(self, entry: Entry, *, is_pending: bool = False) -> Events:
        events = []
        for event in super().encode(entry, is_pending=is_pending):
            # Drop what a client would reject, such as a second end, or content whose start was trimmed.
            with contextlib.suppress(ValueError):
                self._spans.track(event)
                events.append(event)
        return self._for_this_run(events)

    def _for_this_run(self, events: Events) -> Events:
        return self._filter.apply(events) if self._filter else events

    def embedded_events(self, entry: Entry, frame: Object) -> Events | None:
        method, params = frame.get("method"), object_or_empty(frame.get("params"))
        if entry.mark == turns.PROMPT:
            self.take_state_from(object_or_empty(params.get("_meta")))
        if method == STATE_METHOD:
            return self.encode_state(params)
        if method == MESSAGES_METHOD:
            return self.encode_messages(entry, params)
        if method == REVISION_METHOD:
            return None if member(params, "_meta", AG_UI_META) is None else []
        is_event, update = method == EVENT_METHOD, object_or_empty(params.get("update"))
        event = params.get("event") if is_event else member(update, "_meta", AG_UI_META)
        if not isinstance(event, dict):
            is_sub_agent = update.get("sessionUpdate") == sub_agents.UPDATE
            return self._encode_sub_agent(update) if is_sub_agent else None
        if event.get("type") == "STATE_SNAPSHOT" and "snapshot" in event:
            self.set_state(event["snapshot"])
        elif event.get("type") == "STATE_DELTA":
            self.patch_state(event.get("delta"))
        kind = string_or(event.get("type"), "")
        if kind in ("RUN_FINISHED", "RUN_ERROR"):
            self.final_event, self._has_own_usage = event, self._has_own_usage or "usage" in event
        elif not is_event and kind == "TOOL_CALL_RESULT" and "content" not in event:
            output = update.get("rawOutput")
            event = event | {"content": output if isinstance(output, list) else as_text(output)}
        elif not is_event and kind.endswith("_CONTENT"):
            event = event | {
                "delta": "".join(each["text"] for each in blocks_in(update.get("content")) if is_text(each))
            }
        return [event] if kind and not kind.startswith("RUN_") else []

    def _encode_sub_agent(self, update: Object) -> Events | None:
        if not isinstance(child := update.get("sessionId"), str):
            return None
        is_idle = member(update, "state", "state") == "idle"
        ended = self._ended(self._texts.close_of(child)) if is_idle else []
        return ended + self._invocations.encode(update, self.child)

    def take_state_from(self, meta: Object) -> Events:
        """A client may have sent a state with its prompt or answer. Returns the event that shows it."""
        has_state = self._state.take_from(meta)
        return [{"type": "STATE_SNAPSHOT", "snapshot": self._state.value}] if has_state else []

    def set_state(self, value: object) -> None:
        self._state.set(value)

    def patch_state(self, patch: object) -> None:
        self._state.patch(patch)

    def encode_state(self, params: Object) -> Events:
        """The client gets the snapshot that the endpoint sent, and not the patch that the log has."""
        if "value" in params:
            self.set_state(params["value"])
            return []
        self.patch_state(params.get("patch"))
        return [
            object_or_empty(params.get("event")) | {"type": "STATE_SNAPSHOT", "snapshot": self._state.value}
        ]

    def encode_messages(self, entry: Entry, params: Object) -> Events:
        if params.get("more"):
            return []
        without = [role for role in CLIENT_ROLES if member(params, "keeps", role)]
        return [
            object_or_empty(params.get("event")) | messages_snapshot(entry.position, [*without, FAILURES])
        ]

    def encode_revision(self, entry: Entry, revision: Revision, item: Item | None) -> Events:
        snapshot = messages_snapshot(entry.position, ["activity"])
        if not revision.ranges:
            return [snapshot]
        # The lost run will not end what it has started, and the next may use the same ids.
        for key in [key for key in self._calls if revision.covers(key)]:
            self._call_ids.discard(self._calls.pop(key)["id"])
        self.final_event = None
        return [*self._spans.end_events({}), snapshot]

    def opening(self) -> Events:
        self._filter = sub_agents.RunFilter()
        return [self._run.started, *self._preface, *self._for_this_run(self._spans.start_events())]

    def start_text(self, message: MessageItem) -> tuple[Events, Object]:
        kind = "REASONING_MESSAGE" if message.type == "thought" else "TEXT_MESSAGE"
        if start := self._spans.start_of(f"{kind}_START", message.message_id):
            named = {"messageId": message.message_id, **tag_of(start.get("subagentRunId"))}
            return [], {"type": f"{kind}_CONTENT", **named}
        events = self._invocations.announce(self.child)
        named = {"messageId": f"message-{message.key}", **self._tag()}
        self._own_texts.add(named["messageId"])
        role = "reasoning" if message.type == "thought" else "assistant"
        events += [{"type": "REASONING_START", **named}] if message.type == "thought" else []
        events.append({"type": f"{kind}_START", **named, "role": role})
        return events, {"type": f"{kind}_CONTENT", **named}

    def _tag(self) -> Object:
        return tag_of(self._invocations.id_of(self.child))

    def end_text(self, template: Object) -> Events:
        if template["messageId"] not in self._own_texts:
            return []
        kinds = (
            ["TEXT_MESSAGE_END"]
            if template["type"].startswith("TEXT")
            else ["REASONING_MESSAGE_END", "REASONING_END"]
        )
        return [template | {"type": kind} for kind in kinds]

    def encode_file(self, message: MessageItem, block: Object) -> Events:
        self._files += 1
        events = self._invocations.announce(self.child)
        return [*events, _activity(f"content-{self.turn}-{self._files}", "content", block) | self._tag()]

    def encode_tool(self, tool: ToolItem, update: Object) -> Events:
        if member(update, "_meta", AG_UI_META) is not None:  # The endpoint's own events show this call.
            return []
        is_new, call_id = tool.key not in self._calls, tool.tool_call_id
        events = self._invocations.announce(self.child)
        if is_new:
            is_taken = call_id in self._earlier_call_ids or call_id in self._call_ids
            self._call_ids.add(call_id)
            name = string_or(update.get("name"), tool.kind)
            self._calls[tool.key] = {
                "id": f"{call_id}~{tool.key}" if is_taken else call_id,
                "name": name,
                "tag": self._tag(),
            }
        call = self._calls[tool.key]
        named, is_over = {"toolCallId": call["id"], **call["tag"]}, tool.is_over
        # Agents announce calls before they know the input. A client takes a second start as a correction.
        # Once a call was over, the encoder may have forgotten its input, and has its output no more.
        was_over = "result" in call
        arguments = as_text(tool.raw_input or {}) if tool.raw_input or (is_over and not was_over) else None
        sent = hash(arguments) if arguments or is_new else call["sent"][0], tool.title
        if sent != call.get("sent"):
            call["sent"] = sent
            events.append(
                {
                    "type": "TOOL_CALL_START",
                    **named,
                    "toolCallName": call["name"],
                    "metadata": {"title": tool.title},
                }
            )
            events += [{"type": "TOOL_CALL_ARGS", **named, "delta": arguments}] if arguments else []
            events.append({"type": "TOOL_CALL_END", **named})
        if not is_over or (was_over and tool.raw_output is None and not tool.content):
            return events
        result = {"content": as_text(output_of(tool)), "metadata": {"status": tool.status}}
        if (result_hash := hash((result["content"], tool.status))) != call.get("result"):
            call["result"] = result_hash
            events.append(
                {
                    "type": "TOOL_CALL_RESULT",
                    **named,
                    "messageId": f"result-{tool.key}",
                    "role": "tool",
                    **result,
                }
            )
        return events

    def encode_plan(self, steps: list[Object]) -> Events:
        return [_activity(f"plan-{self.turn}", "plan", {"entries": steps})]

    def encode_update(self, update: Object) -> Events:
        return [{"type": "CUSTOM", "name": "acp.update", "value": update, **self._tag()}]

    def encode_gap(self, after: int, through: int) -> Events:
        return [_activity(f"gap-{through}", "gap", {"after": after, "through": through})]

    def encode_request(self, request: RequestItem, is_pending: bool) -> Events:
        """The run may end at this request, so every span but a sub-agent's is closed first."""
        return (
            self._spans.end_events(None) if request.request.get("method") in self.answerable_methods else []
        )

    def encode_answer(self, request: RequestItem) -> Events:
        self.final_event = None
        return self.take_state_from(object_or_empty(member(request.result, "_meta", INPUT_META)))

    def encode_completion(self, params: Object) -> Events:
        return [{"type": "CUSTOM", "name": "acp.elicitation_complete", "value": params}]

    def encode_pause(self, pending: Collection[int]) -> Events:
        interrupts = []
        for request in self.open_requests.values():
            if int(request.key) in pending:
                call = (
                    self._calls.get(tool.key, {}) if (tool := self.tool_of_request.get(request.key)) else {}
                )
                interrupts.append(interrupt_of(request.request, int(request.key), call.get("id")))
        finished = {"type": "RUN_FINISHED", **self._run.ids, **self._of_final("result", "usage", "metadata")}
        return [
            *self._for_this_run(self._spans.end_events({"outcome": {"type": "suspended"}})),
            finished | {"outcome": {"type": "interrupt", "interrupts": interrupts}},
        ]

    def encode_ending(self, ending: EndingItem) -> Events:
        """An endpoint's own usage is for its last run, and has the models' names."""
        counts = [] if self._has_own_usage else usage.from_acp(self.usage)
        known = ({"usage": counts} if counts else {}) | self._of_final("usage", "metadata")
        if ending.error:
            [failure] = self.encode_failure(ending.stop_reason, message := ending.error["message"])
            ends = self._spans.end_events({"type": "SUBAGENT_ERROR", "message": message})
            return [*ends, failure | known]
        outcome: Object = {"type": "cancelled" if ending.stop_reason == "cancelled" else "success"}
        if outcome["type"] == "success" and self._run.has_version and (pending := self.pending_call_ids):
            outcome["pendingToolCallIds"] = pending
        known["metadata"] = {"stopReason": ending.stop_reason} | object_or_empty(known.get("metadata"))
        finished = {"type": "RUN_FINISHED", **self._run.ids, "outcome": outcome, **self._of_final("result")}
        return [*self._spans.end_events({}), finished | known]

    @property
    def pending_call_ids(self) -> list[str]:
        """The calls that an endpoint has left to the client by name."""
        named = member(self.final_event, "outcome", "pendingToolCallIds")
        return [each for each in named if isinstance(each, str)] if isinstance(named, list) else []

    def _of_final(self, *names: str) -> Object:
        final = self.final_event or {}
        return {name: final[name] for name in names if final.get(name) is not None}

    def encode_failure(self, code: str, message: str) -> Events:
        return [{"type": "RUN_ERROR", "message": message, "code": code}]


def _activity(message_id: str, kind: str, content: Object) -> Object:
    return {"type": "ACTIVITY_SNAPSHOT", "messageId": message_id, "activityType": kind, "content": content}
