"""A turn as the events of its responses.

A replay must repeat every number and id, at any later time. So nothing here depends on when it runs: a
response ends at a permission request whether or not that has its answer by now, and the next begins there.

| The agent's | Becomes |
|---|---|
| Message, thought | `message`, `reasoning` |
| Own tool call | `mcp_call`, once it runs |
| Permission request | `mcp_approval_request` |
| Call of one of the caller's tools | `function_call`, if it is still open when the turn ends |
| Notice | One of the response's `notices`, a member of our own, which the SDKs keep |
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from relay.dialects import sse_event
from relay.dialects.ag_ui import usage as token_counts
from relay.dialects.chat import page_tools
from relay.dialects.chat.content import File, is_allowed
from relay.dialects.chat.encoder import Events, GroupSerializer, TurnEncoder, output_of
from relay.dialects.openai.deltas import DeltaSerializer, delta_event
from relay.dialects.openai.ids import ResponseId
from relay.dialects.openai.output import KEPT_BYTES, Output, Text, placeholder
from relay.protocol import frames, jsontext, turns
from relay.protocol.conversation.items import (
    EndingItem,
    Item,
    MessageItem,
    Object,
    RequestItem,
    ToolItem,
    string_or,
)
from relay.protocol.conversation.revisions import Revision
from relay.protocol.jsontext import as_text, member
from relay.protocol.offsets import Position
from relay.protocol.reads.entries import Entry

_INCOMPLETE = {"max_tokens": "max_output_tokens", "refusal": "content_filter"}
_OPEN: Object = {
    "status": "in_progress",
    "error": None,
    "incomplete_details": None,
    "usage": None,
    "notices": [],
}
_MOST_NOTICES = 100
_MORE_NOTICES = frames.notice("Further notices are only in the session's log.", "more_notices")


@dataclass
class Response:
    """What the turn's entries have said of one response so far."""

    id: ResponseId
    output: Output
    outcome: Object = field(default_factory=_OPEN.copy)
    """Its `status`, `error`, `incomplete_details`, `usage` and `notices`."""
    approvals: dict[str, int] = field(default_factory=dict)
    """The offset of each request that it ends with, by the id of that one's item."""
    function_calls: dict[str, str] = field(default_factory=dict)
    """The agent's own id of each call that the caller must run, by the `call_id` that the caller is given."""
    answers: list[tuple[RequestItem, Object]] = field(default_factory=list)
    """The answered requests that it goes on from, each with its `mcp_approval_response`."""

    @property
    def is_over(self) -> bool:
        return bool(self.outcome["status"] != "in_progress")


@dataclass
class _Call:
    tool: ToolItem
    name: str | None = None
    approval: str | None = None
    index: int | None = None
    """The index of the call's item, while that item is open in the current response."""
    is_over: bool = False


class ResponseEncoder(TurnEncoder):
    name = "openai"
    answerable_methods = ()
    shares_deltas = False

    def __init__(
        self, session: str, turn: int, pool: str, head: Object | None = None, starting_after: int = -1
    ) -> None:
        """`head` has the members of the streamed response that its request has settled.

        Without it, the encoder keeps every response of the turn whole, and streams none.
        """
        super().__init__(turn)
        self._pool, self._head, self._starting_after = pool, head or {}, starting_after
        self._room = KEPT_BYTES if head else math.inf
        self.responses = [Response(ResponseId(session, turn), Output(self._room))]
        self.texts: dict[str, str] = {}
        """Without a `head`, each finished text by its item's id."""
        self.last_event: Object = {}
        self._number, self._offset, self._paused_at = -1, turn, 0
        self._text_status, self._usage_before = "completed", Counter[str]()
        self._has_gap = False
        self._open: dict[str, Text] = {}
        self._delta_head: tuple[Object | None, bytes] = None, b""
        self._messages: dict[str, MessageItem] = {}
        self._starts = Counter[str]()
        self._calls: dict[str, _Call] = {}
        self._approval_ids: dict[str, str] = {}
        self._callers_tools: set[str] = set()

    @property
    def _response(self) -> Response:
        return self.responses[-1]

    # The stream

    def opening(self) -> Events:
        response: Object = self._head | _OPEN | {"output": []}
        return [{"type": f"response.{kind}", "response": response} for kind in ("created", "in_progress")]

    def encode(self, entry: Entry, *, is_pending: bool = False) -> Events:
        self._offset = int(entry.position)
        is_cut = entry.mark == turns.END and frames.parse_stored(entry.frame).key != "end_turn"
        self._text_status = "incomplete" if is_cut or Revision.in_entry(entry) else "completed"
        return super().encode(entry)

    def embedded_events(self, entry: Entry, frame: Object) -> None:
        if entry.mark == turns.PROMPT:
            self._callers_tools = page_tools.tool_names(member(frame, "params", "_meta"))

    def ends_response(self, entry: Entry) -> bool:
        return entry.mark == turns.END or entry.position == self._paused_at

    def serialize(self, events: Events, position: Position | None) -> bytes:
        parts = []
        for event in events:
            self.last_event, is_error = event, event["type"] == "error"
            self._number += not is_error  # An error is about this connection, and no replay has it.
            if is_error or self._number > self._starting_after:
                data = jsontext.dumps(event | {"sequence_number": max(0, self._number)})
                parts.append(sse_event(data, name=event["type"]))
        return b"".join(parts)

    def serialize_deltas(self, deltas: Sequence[bytes]) -> bytes:
        (text, head), parts = self._growing_text(), []
        for delta in deltas:
            text.grow(delta[1:-1])
            self._number += 1
            if self._number > self._starting_after:
                parts.append(delta_event(head, delta, self._number))
        return b"".join(parts)

    def group_serializer(self) -> DeltaSerializer | None:
        is_sent = self._number >= self._starting_after
        return DeltaSerializer(self._growing_text()[1], self._number) if is_sent else None

    def take_over(self, serializer: GroupSerializer) -> None:
        assert isinstance(serializer, DeltaSerializer)
        self._growing_text()[0].grow(bytes(serializer.escaped))
        self._number += serializer.count

    def _growing_text(self) -> tuple[Text, bytes]:
        """The text of `delta_template`, and the bytes that begin each of its events."""
        template = self.delta_template
        assert template is not None
        if self._delta_head[0] is not template:
            start = sse_event(jsontext.dumps(template), name=template["type"])
            self._delta_head = template, start.removesuffix(b"}\n\n")
        return self._open[template["item_id"]], self._delta_head[1]

    def encode_failure(self, code: str, message: str) -> Events:
        """The SDKs take a stream that just ends for a whole one. They raise at an event that has `error`."""
        if code == "stopped":
            message += f" The agent goes on: retrieve {self._head.get('id')} to get the rest."
        error = {"code": code, "message": message, "param": None}
        return [{"type": "error", **error, "error": error | {"type": "server_error"}}]

    # Text

    def encode_content(self, message: MessageItem, blocks: Sequence[Object], *, is_chunk: bool) -> Events:
        """A sub-agent's words are no part of the answer, and the API has no other place for them."""
        return super().encode_content(message, blocks, is_chunk=is_chunk) if self.child is None else []

    def start_text(self, message: MessageItem) -> tuple[Events, Object]:
        is_thought, response = message.type == "thought", self._response
        item_id = response.id.item("rs" if is_thought else "msg", message.key, self._starts[message.key])
        self._starts[message.key] += 1
        self._messages[message.key] = message
        text = Text(response.output, message.key, item_id, is_thought=is_thought, room=self._room)
        self._open[item_id] = text
        return text.starting, text.delta_template

    def encode_delta(self, template: Object, delta: str) -> Object:
        self._open[template["item_id"]].grow(jsontext.dumps(delta)[1:-1])
        return super().encode_delta(template, delta)

    def end_text(self, template: Object) -> Events:
        whole = (text := self._open.pop(template["item_id"])).whole(self._offset)
        if not self._head:
            self.texts[template["item_id"]] = whole
        return text.end(whole, self._text_status)

    def encode_file(self, message: MessageItem, block: Object) -> Events:
        """An assistant's message has only text in this API, so a file becomes a link in Markdown."""
        if (file := File.of(block)) is None:
            return []
        name = file.name or file.media_type
        link = f"{'!' * file.media_type.startswith('image/')}[{name}]({file.as_url})"
        return self.encode_content(message, [{"type": "text", "text": link}], is_chunk=False)

    def encode_revision(self, entry: Entry, revision: Revision, item: Item | None) -> Events:
        if revision.turn not in (None, self.turn) or revision.child is not None:
            return []
        keys = {key for key in (*self._messages, *self._calls) if revision.covers(key)}
        if revision.message_id is not None:
            keys |= {key for key, each in self._messages.items() if each.message_id == revision.message_id}
        elif revision.members is None:
            keys |= {
                key for key, each in self._calls.items() if each.tool.tool_call_id == revision.tool_call_id
            }
        events = [
            event for key in sorted(keys & self._calls.keys()) for event in self._close(self._calls.pop(key))
        ]
        for response in self.responses:
            response.output.withdraw(keys)
        if isinstance(item, MessageItem):
            events += self.encode_content(item, item.content, is_chunk=False)
        return events

    # Tools

    def encode_tool(self, tool: ToolItem, update: Object) -> Events:
        call = self._calls.setdefault(tool.key, _Call(tool))
        call.name = string_or(update.get("name"), call.name)
        if call.is_over or not (
            tool.is_over or (tool.status == "in_progress" and not self._is_callers(call))
        ):
            return []
        call.is_over = tool.is_over
        return self._show(call) + (self._close(call) if tool.is_over else [])

    def _is_callers(self, call: _Call) -> bool:
        return call.name in self._callers_tools and call.tool.child is None

    def _described(self, call: _Call) -> Object:
        tool = call.tool
        arguments = as_text({} if tool.raw_input is None else tool.raw_input)
        return {"name": call.name or tool.title or tool.kind, "arguments": arguments}

    def _mcp_call(self, call: _Call, status: str) -> Object:
        known = {"id": self._response.id.item("mcp", call.tool.key), "type": "mcp_call", "status": status}
        return (
            known | self._described(call) | {"server_label": self._pool, "approval_request_id": call.approval}
        )

    def _show(self, call: _Call) -> Events:
        if call.index is not None:
            return []
        item = self._mcp_call(call, "in_progress")
        call.index, added = self._response.output.add(call.tool.key, item)
        return [
            added,
            {"type": "response.mcp_call.in_progress", "item_id": item["id"], "output_index": call.index},
        ]

    def _close(self, call: _Call) -> Events:
        """Finish the call's item, if it has an open one. The call itself may go on in the next response."""
        if (index := call.index) is None:
            return []
        tool, call.index = call.tool, None
        status = "incomplete" if not tool.is_over else "completed" if tool.status == "completed" else "failed"
        item = self._mcp_call(call, status)
        place = {"item_id": item["id"], "output_index": index}
        events = [{"type": "response.mcp_call_arguments.done", **place, "arguments": item["arguments"]}]
        if status == "completed":
            item["output"] = as_text(output_of(tool))
        elif status == "failed":
            item["error"] = {"type": "mcp_tool_execution_error", "content": output_of(tool) or tool.status}
        events += [{"type": f"response.mcp_call.{status}", **place}] if tool.is_over else []
        return [*events, self._response.output.finish(index, item)]

    def _function_call(self, call: _Call) -> Events:
        response, described = self._response, self._described(call)
        ids = {
            "id": response.id.item("fc", call.tool.key),
            "call_id": response.id.item("call", call.tool.key),
        }
        response.function_calls[ids["call_id"]] = call.tool.tool_call_id
        item = {**ids, "type": "function_call", **described, "status": "completed"}
        index, added = response.output.add(call.tool.key, item | {"arguments": "", "status": "in_progress"})
        place = {"item_id": ids["id"], "output_index": index}
        return [
            added,
            {"type": "response.function_call_arguments.delta", **place, "delta": item["arguments"]},
            {"type": "response.function_call_arguments.done", **place, **described},
            response.output.finish(index, item),
        ]

    # Requests, and the end of a response

    def encode_request(self, request: RequestItem, is_pending: bool) -> Events:
        """The API has no form for an input request, so the response waits until another client answers."""
        flags, response = member(request.request, "params", "_meta", "relay"), self._response
        if request.key not in self.tool_of_request or member(flags, "approved") is True:
            return []
        call = self._calls[self.tool_of_request[request.key].key]
        call.approval = self._approval_ids[request.key] = response.id.item("mcpr", request.key)
        call.is_over = False
        response.approvals[call.approval] = int(request.key)
        item = {"id": call.approval, "type": "mcp_approval_request", "server_label": self._pool}
        index, added = response.output.add(request.key, item := item | self._described(call))
        events = [added, response.output.finish(index, item)]
        if member(flags, "more") is True:
            return events
        events += self._end({"status": "completed"})
        self._paused_at = self._offset
        self.responses.append(Response(response.id._replace(after=self._offset), Output(self._room)))
        return events

    def encode_answer(self, request: RequestItem) -> Events:
        if (approval := self._approval_ids.get(request.key)) is not None:
            item: Object = {"id": self._response.id.item("in", request.key), "type": "mcp_approval_response"}
            item |= {"approval_request_id": approval, "approve": is_allowed(request)}
            self._response.answers.append((request, item))
            given = member(request.result, "_meta", page_tools.INPUT_META)
            self._callers_tools |= page_tools.tool_names(given)
            if (call := self._calls.get(self.tool_of_request[request.key].key)) and not item["approve"]:
                call.is_over = call.index is None
        return []

    def encode_ending(self, ending: EndingItem) -> Events:
        outcome, events = _outcome(ending), Events()
        for call in self._calls.values():
            if not call.is_over:
                is_due = self._is_callers(call) and outcome["status"] == "completed"
                events += self._function_call(call) if is_due else self._show(call)
        return events + self._end(outcome)

    def close_running(self) -> None:
        """For a response that is shown while it runs: have its output say what has come so far."""
        self._text_status = "in_progress"
        self.close_text()
        for call in self._calls.values():
            if call.index is not None:
                self._response.output.finish(call.index, self._mcp_call(call, "in_progress"))

    def _end(self, outcome: Object) -> Events:
        response = self._response
        events = [event for call in self._calls.values() for event in self._close(call)]
        if self._has_gap:
            outcome, self._has_gap = _failure("gap", "Some of the answer is gone."), False
        response.outcome |= outcome | {"usage": self._usage_since_last_response()}
        output = response.output
        shown = placeholder(self._offset, response.id) if output.items is None else output.shown
        # The API has no event for a response that is cancelled.
        kind = outcome["status"].replace("cancelled", "incomplete")
        return [
            *events,
            {"type": f"response.{kind}", "response": self._head | response.outcome | {"output": shown}},
        ]

    def _usage_since_last_response(self) -> Object | None:
        """A turn's usage is a running total."""
        if not (totals := token_counts.from_acp(self.usage)):
            return None
        own, self._usage_before = Counter(totals[0]) - self._usage_before, Counter(totals[0])
        cached = {
            "cached_tokens": own["cachedInputTokens"],
            "cache_write_tokens": own["cacheWriteInputTokens"],
        }
        return {
            "input_tokens": own["inputTokens"],
            "input_tokens_details": cached,
            "output_tokens": own["outputTokens"],
            "output_tokens_details": {"reasoning_tokens": own["reasoningTokens"]},
            "total_tokens": own["totalTokens"],
        }

    def encode_gap(self, after: int, through: int) -> Events:
        """A stream fails at a gap. A stored response must not pass for whole either."""
        self._has_gap = True
        return []

    def encode_plan(self, steps: list[Object]) -> Events:
        return []

    def encode_update(self, update: Object) -> Events:
        """The API has no event for a notice, so the response's last event has them all."""
        outcome = self._response.outcome
        if update.get("sessionUpdate") == "notice" and (count := len(outcome["notices"])) <= _MOST_NOTICES:
            shown = _notice(update if count < _MOST_NOTICES else _MORE_NOTICES)
            outcome["notices"] = [*outcome["notices"], shown]
        return []

    def encode_pause(self, pending: Collection[int]) -> Events:
        return []


def _notice(update: Object) -> Object:
    said = {name: string_or(update.get(name), None) for name in ("severity", "title", "description")}
    return {"reason": string_or(member(update, "_meta", "relay", "reason"), None), **said}


def _failure(reason: str, message: str) -> Object:
    return {"status": "failed", "error": {"code": "server_error", "message": message, "reason": reason}}


def _outcome(ending: EndingItem) -> Object:
    reason = ending.stop_reason
    if ending.error:
        return _failure(reason, ending.error["message"])
    if reason in ("end_turn", "cancelled"):
        return {"status": "completed" if reason == "end_turn" else reason}
    return {"status": "incomplete", "incomplete_details": {"reason": _INCOMPLETE.get(reason, reason)}}
