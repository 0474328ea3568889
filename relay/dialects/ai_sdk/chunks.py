"""A turn as the chunks of one assistant message.

An AI SDK route's own chunks go out as they came. For any other agent, this uses only chunks that both
versions of the SDK accept.
"""

import re
from collections.abc import Collection

from relay.dialects.ai_sdk.assistant import NEW_RESPONSE, PAGE_RESULT, WHOLE_MESSAGE, is_silent
from relay.dialects.ai_sdk.recording import chunk_in
from relay.dialects.ai_sdk.route_chunks import RouteChunks
from relay.dialects.chat import page_tools
from relay.dialects.chat.content import File, is_allowed
from relay.dialects.chat.encoder import Events, TurnEncoder, output_of
from relay.protocol import turns
from relay.protocol.conversation import placeholders
from relay.protocol.conversation.ai_sdk_frames import AI_SDK_META, MESSAGE_METHOD, RESPONSE_METHOD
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
from relay.protocol.frames import REVISION_METHOD
from relay.protocol.jsontext import as_text, member
from relay.protocol.permissions import PERMISSION_METHOD
from relay.protocol.reads.entries import Entry

STEP_PLACEHOLDER = re.compile(rf'data: {{"type":"{placeholders.TOKEN} step (\d+)"}}\n\n'.encode())
"""Stands for the chunks that make the current step anew after the revision at an offset."""

_FINISH_REASONS = {"end_turn": "stop", "max_tokens": "length", "refusal": "content-filter"}


def assistant_id(turn: int) -> str:
    return f"turn-{turn}"


def approval_chunk(request: Object, offset: int | str, call_id: str) -> Object:
    """The chunk that shows a permission request: the route's own, or else one that is named by the offset."""
    own = member(request, "params", "_meta", AI_SDK_META)
    named = {"approvalId": str(offset), "toolCallId": call_id}
    return named | (own if isinstance(own, dict) else {}) | {"type": "tool-approval-request"}


class _ToolCall:
    """What the client has been sent of one tool call."""

    def __init__(self, call_id: str, agents_id: str, name: str | None, *, is_for_page: bool) -> None:
        self.agents_id = agents_id
        self.id, self.name, self.is_for_page = call_id, name, is_for_page
        self.input_hash: int | None = None
        self.is_over = self.was_asked = False


class ChunkEncoder(TurnEncoder):
    name = "ai-sdk"
    answerable_methods = (PERMISSION_METHOD,)
    trailer = b"data: [DONE]\n\n"

    def __init__(
        self,
        turn: int,
        session: str,
        continued_id: str | None = None,
        preface: Events | None = None,
        *,
        stored: bool = False,
    ) -> None:
        """A turn that brings only the page's results goes on with the message `continued_id`.

        The chunks in `preface` give that message to a client which starts it afresh. A `stored` message shows
        every approval. A stream leaves out those that already have an answer.
        """
        super().__init__(turn)
        self.is_complete = False
        """Whether the last chunk of a response has been encoded."""
        self._session, self._stored, self._preface = session, stored, preface or []
        self._message_id = continued_id or assistant_id(turn)
        self._has_started = self._is_in_response = False
        self.can_reset = False
        """Whether the client has said that it knows `reset-step`, which version 6 refuses."""
        self._route: RouteChunks | None = None
        self._page_tools: set[str] = set()
        self._calls: dict[str, _ToolCall] = {}
        self._call_ids: set[str] = set()
        self._own_texts: set[str] = set()

    @property
    def is_from_route(self) -> bool:
        return self._route is not None

    def opening(self) -> Events:
        return [*self._preface, *([self._start()] if self._has_started and not self._route else [])]

    def encode(self, entry: Entry, *, is_pending: bool = False) -> Events:
        """The message starts with the agent's first output. Until then, it may still be a route's."""
        events = super().encode(entry, is_pending=is_pending)
        if self._route or self._has_started or all(map(is_silent, events)):
            return events
        self._has_started = True
        return [self._start(), {"type": "start-step"}, *events]

    def _start(self) -> Object:
        metadata = {"sessionId": self._session, "turn": self.turn}
        return {"type": "start", "messageId": self._message_id, "messageMetadata": metadata}

    def embedded_events(self, entry: Entry, frame: Object) -> Events | None:
        method = frame.get("method")
        if entry.mark == turns.PROMPT:
            self._page_tools = page_tools.tool_names(member(frame, "params", "_meta"))
        elif method == RESPONSE_METHOD:
            self._route = self._route or RouteChunks(self._message_id)
            self._route.start_response(is_retry=self._is_in_response)
            self._is_in_response = True
            return [{"type": NEW_RESPONSE}] if self._stored else []
        elif self._route and method == MESSAGE_METHOD and self._stored:
            return [{"type": WHOLE_MESSAGE, "message": member(frame, "params", "message")}]
        elif method == REVISION_METHOD and member(frame, "params", "_meta", AI_SDK_META) is not None:
            return []  # The route's `reset-step` follows.
        elif self._route and (chunk := chunk_in(frame)):
            return self._route.add(chunk, int(entry.position), member(frame, "params", "messageId"))
        return None

    def encode_revision(self, entry: Entry, revision: Revision, item: Item | None) -> Events:
        """Version 7 drops the current step, and is sent what is left of it. Version 6 keeps what it has."""
        resets = self.can_reset and revision.turn in (None, self.turn) and not revision.is_of_prompt
        errors = self._route.withdraw(revision) if self._route else []
        for key, call in list(self._calls.items()):
            if revision.covers(key) or (revision.members is None and revision.tool_call_id == call.agents_id):
                errors += self._finish(call, _error(revision.summary))
                del self._calls[key]
                self._call_ids -= {call.id} if resets else set()
        if not resets:
            return errors + super().encode_revision(entry, revision, item)
        return [
            {"type": f"{placeholders.TOKEN} step {entry.position}"},
            *super().encode_revision(entry, revision, None),
        ]

    def start_text(self, message: MessageItem) -> tuple[Events, Object]:
        if self._route and (template := self._route.template_of(message.message_id)):
            return [], template
        kind = "reasoning" if message.type == "thought" else "text"
        start = {"type": f"{kind}-start", "id": message.key, **self._author()}
        self._own_texts.add(message.key)
        return [start], {"type": f"{kind}-delta", "id": message.key}

    def end_text(self, template: Object) -> Events:
        if template["id"] not in self._own_texts:
            return []
        self._own_texts.remove(template["id"])
        return [template | {"type": template["type"].replace("delta", "end")}]

    def _author(self) -> Object:
        return {} if self.child is None else {"providerMetadata": {"relay": {"subagent": self.child}}}

    def encode_file(self, message: MessageItem, block: Object) -> Events:
        if (file := File.of(block)) is None:
            return [{"type": "data-content", "data": block}]
        if block.get("type") == "resource_link":
            title = string_or(block.get("title"), string_or(block.get("name"), file.url))
            return [
                {
                    "type": "source-url",
                    "sourceId": file.url,
                    "url": file.url,
                    "title": title,
                    **self._author(),
                }
            ]
        return [{"type": "file", "mediaType": file.media_type, "url": file.as_url, **self._author()}]

    def encode_tool(self, tool: ToolItem, update: Object) -> Events:
        if self._route:
            return []
        call = self._calls.get(tool.key) or self._new_call(tool, string_or(update.get("name"), None))
        # A page can draw a tool with a name as `tool-NAME`. If the agent runs it, the page must not.
        naming: Object = {"toolName": call.name} if call.name else {"toolName": tool.kind, "dynamic": True}
        naming |= {} if call.is_for_page else {"providerExecuted": True}
        input_chunk = {"title": tool.title, "input": {} if tool.raw_input is None else tool.raw_input}
        input_chunk |= {"type": "tool-input-available", "toolCallId": call.id, **naming, **self._author()}
        events: Events = []
        # After an approval request or an output, this chunk would set the client's state back. For a tool of
        # the page, it would run the tool again.
        is_final = call.is_over or call.was_asked or (call.is_for_page and call.input_hash is not None)
        if not is_final and (input_hash := hash(as_text(input_chunk))) != call.input_hash:
            call.input_hash = input_hash
            events.append(input_chunk)
        if tool.status == "completed":
            events += self._finish(call, {"type": "tool-output-available", "output": output_of(tool)})
        elif tool.status in ("failed", "cancelled"):
            events += self._finish(call, _error(as_text(output_of(tool)) or f"The tool call {tool.status}."))
        return events

    def _new_call(self, tool: ToolItem, name: str | None) -> _ToolCall:
        """`addToolOutput` finds the chat's first call with an id, so a page's call gets a new id."""
        is_for_page = name in self._page_tools and not tool.is_over
        is_taken = is_for_page or tool.tool_call_id in self._call_ids
        self._call_ids.add(tool.tool_call_id)
        call_id = f"{tool.tool_call_id}~{tool.key}" if is_taken else tool.tool_call_id
        call = self._calls[tool.key] = _ToolCall(call_id, tool.tool_call_id, name, is_for_page=is_for_page)
        return call

    def encode_plan(self, steps: list[Object]) -> Events:
        return [{"type": "data-plan", "id": "plan", "data": steps}]

    def encode_update(self, update: Object) -> Events:
        return [{"type": "data-update", "data": update, "transient": True}]

    def encode_gap(self, after: int, through: int) -> Events:
        return [{"type": "data-gap", "data": {"after": after, "through": through}}]

    def encode_request(self, request: RequestItem, is_pending: bool) -> Events:
        if request.key not in self.tool_of_request:
            return [{"type": "data-request", "id": request.key, "data": request.request}]
        if call := self._calls.get(self.tool_of_request[request.key].key):
            call.was_asked, call.is_over = True, False
        return [self._approval(request)] if is_pending or self._stored else []

    def encode_answer(self, request: RequestItem) -> Events:
        self._is_in_response = False
        if request.key not in self.tool_of_request:
            return []
        call, allowed = self._calls.get(self.tool_of_request[request.key].key), is_allowed(request)
        denial = [] if allowed or not call else self._finish(call, {"type": "tool-output-denied"})
        if not self._stored:
            return denial
        # The page has made these changes itself, so no response has them.
        response = {"type": "tool-approval-response", "approvalId": self._approval(request)["approvalId"]}
        response |= {
            "approved": allowed,
            "reason": string_or(member(request.result, "_meta", "reason"), None),
        }
        results = [
            {"type": PAGE_RESULT, "result": each} for each in page_tools.results_in_answer(request.result)
        ]
        return [response, *denial, *results]

    def _approval(self, request: RequestItem) -> Object:
        tool = self.tool_of_request[request.key]
        call_id = call.id if (call := self._calls.get(tool.key)) else tool.tool_call_id
        return approval_chunk(request.request, request.key, call_id)

    def encode_completion(self, params: Object) -> Events:
        return [{"type": "data-elicitationComplete", "data": params}]

    def encode_pause(self, pending: Collection[int]) -> Events:
        self.is_complete = True
        return [] if self._route else [{"type": "finish", "finishReason": "tool-calls"}]

    def encode_ending(self, ending: EndingItem) -> Events:
        self.is_complete = True
        if self._route:
            return self._route.end(ending)
        events: Events = []
        for call in self._calls.values():
            if ending.error or ending.stop_reason == "cancelled":
                events += self._finish(call, _error(f"The turn ended first: {ending.stop_reason}."))
            elif call.was_asked and not call.is_for_page:
                # Without an output, a client that sends approvals automatically would send them for ever.
                events += self._finish(call, {"type": "tool-output-available", "output": None})
        known = {"stopReason": ending.stop_reason, "usage": self.usage, "error": ending.error}
        metadata = {name: value for name, value in known.items() if value is not None}
        if ending.error:
            failure = self.encode_failure(ending.stop_reason, ending.error["message"])
            return [*events, {"type": "message-metadata", "messageMetadata": metadata}, *failure]
        is_for_page = any(call.is_for_page and not call.is_over for call in self._calls.values())
        reason = "tool-calls" if is_for_page else _FINISH_REASONS.get(ending.stop_reason, "other")
        return [
            *events,
            {"type": "finish-step"},
            {"type": "finish", "finishReason": reason, "messageMetadata": metadata},
        ]

    def encode_failure(self, code: str, message: str) -> Events:
        return [{"type": "error", "errorText": message}]

    def _finish(self, call: _ToolCall, chunk: Object) -> Events:
        """The chunk that gives a call its outcome, unless the call has one already."""
        was_over, call.is_over = call.is_over, True
        return [] if was_over else [chunk | {"toolCallId": call.id}]


def _error(text: str) -> Object:
    return {"type": "tool-output-error", "errorText": text}
