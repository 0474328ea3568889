"""An assistant's `UIMessage`: what a client makes of a response's chunks, and chunks that make it again.

The rules are those of the SDK's own client. tests/dialects/chat/test_ai_sdk_parity.py holds the two equal.
"""

import contextlib
import re
from collections.abc import Iterable

import partial_json_parser  # type: ignore[import-untyped]

from relay.dialects.chat.encoder import Events
from relay.dialects.chat.page_tools import ToolResult
from relay.protocol import jsontext
from relay.protocol.conversation.items import Object, object_or_empty, objects_in
from relay.protocol.jsontext import member, non_null, picked

NEW_RESPONSE, WHOLE_MESSAGE, PAGE_RESULT = "_new-response", "_whole-message", "_page-result"
"""The types of chunks that never leave the relay. They say what happened between two responses."""

_OWN_PARTS = {
    "file": ("mediaType", "url", "providerMetadata"),
    "reasoning-file": ("mediaType", "url", "providerMetadata"),
    "source-url": ("sourceId", "url", "title", "providerMetadata"),
    "source-document": ("sourceId", "mediaType", "title", "filename", "providerMetadata"),
    "custom": ("kind", "providerMetadata"),
    "steering-message": ("id", "parts"),
}
"""The chunks that each become a part of the same type, with these members."""
_OF_ONE_STATE = ("input", "output", "errorText", "rawInput", "inputEncoding", "preliminary")
_APPROVAL_MEMBERS = {"approvalDescriptor": "descriptor", "reason": "requestReason", "signature": "signature"}
_UNSAFE_KEYS = ("__proto__", "constructor", "prototype")
_SUFFIX = re.compile(r"~[0-9]{16}$")
# A frame may hold any chunk at all. A client would refuse a bad one, and the message stays as it was.
_BAD_CHUNK = (KeyError, TypeError, AttributeError)


def is_tool(part: Object) -> bool:
    return str(part.get("type")).startswith("tool-") or part.get("type") == "dynamic-tool"


def is_silent(chunk: Object) -> bool:
    """Whether a client shows nothing for this chunk, and so does not yet add the message to its chat."""
    if chunk["type"] in ("start", "finish", "message-metadata"):
        return chunk.get("messageMetadata") is None and chunk.get("messageId") is None
    is_transient = chunk["type"].startswith("data-") and bool(chunk.get("transient"))
    return is_transient or chunk["type"] in ("start-step", "finish-step", "reset-step", "abort", "error")


def agents_call_id(part: Object) -> str:
    """A call's id without the suffix by which the relay has made it unique."""
    return _SUFFIX.sub("", str(part.get("toolCallId")))


def is_awaited(part: Object) -> bool:
    """Whether this is a call that the agent has left to the page."""
    is_approved = part.get("state") == "approval-responded" and member(part, "approval", "approved") is True
    is_open = part.get("state") == "input-available" or is_approved
    return is_tool(part) and is_open and not part.get("providerExecuted")


def with_results(message: Object, results: Iterable[ToolResult]) -> Object:
    """The message after the page's `addToolOutput` for each."""
    (answer := AssistantMessages(message)).add_results(results)
    return answer.messages[-1] if answer.has_id else message


class AssistantMessages:
    """The messages that the responses of one turn add. That is one, unless a route gives it a new id."""

    def __init__(self, continued: Object | None = None) -> None:
        """The responses go on with the `continued` message, which is not changed itself."""
        self._earlier: list[Object] = []
        self._texts: dict[tuple[str, str], Object] = {}
        self._shown_parts = 0
        """A client does not show a step's start until something follows it."""
        self._take(continued or {"role": "assistant", "parts": []})

    @property
    def messages(self) -> list[Object]:
        return [*self._earlier, self._shown()] if self.has_id else self._earlier

    @property
    def has_id(self) -> bool:
        return "id" in self._message

    def add_results(self, results: Iterable[ToolResult]) -> None:
        for result in results:
            if is_awaited(part := self._by_agents_id.get(result.call_id, {})):
                failure = {"state": "output-error", "errorText": result.error}
                part |= (
                    {"state": "output-available", "output": result.output}
                    if result.error is None
                    else failure
                )

    def apply(self, chunk: Object) -> None:
        with contextlib.suppress(*_BAD_CHUNK):
            if chunk["type"] == NEW_RESPONSE:
                self._begin_response()
            elif chunk["type"] == PAGE_RESULT:
                self.add_results([chunk["result"]])
            elif chunk["type"] == WHOLE_MESSAGE:
                self._take(chunk["message"])
            else:
                self._apply(chunk)
                self._shown_parts = min(self._shown_parts, len(self._parts))
                if not is_silent(chunk):
                    self._shown_parts = len(self._parts)

    def _begin_response(self) -> None:
        """A client goes on from what it has shown."""
        self._texts = {}
        if len(self._parts) > self._shown_parts:
            del self._parts[self._shown_parts :]
            self._index()

    def _take(self, message: Object) -> None:
        self._message, self._parts = dict(message), [dict(part) for part in objects_in(message.get("parts"))]
        self._shown_parts = len(self._parts)
        self._index()

    def _index(self) -> None:
        """These spare a search for each chunk, which would make a long message cost its square."""
        self._texts = {}
        self._step_start = 0
        self._calls: dict[object, tuple[int, Object]] = {}
        self._by_agents_id: dict[str, Object] = {}
        self._data: dict[tuple[object, object], Object] = {}
        self._approvals: dict[object, Object] = {}
        parts, self._parts = self._parts, []
        for part in parts:
            self._add(part)

    def _add(self, part: Object) -> Object:
        if part.get("type") == "step-start":
            self._step_start = len(self._parts) + 1
        elif is_tool(part):
            self._calls[str(part.get("toolCallId"))] = len(self._parts), part
            self._by_agents_id[agents_call_id(part)] = part
            self._approvals[str(member(part, "approval", "id"))] = part
        elif isinstance(part.get("id"), str):
            self._data.setdefault((str(part.get("type")), part["id"]), part)
        self._parts.append(part)
        return part

    def _shown(self) -> Object:
        return self._message | {"parts": [_finished(part) for part in self._parts[: self._shown_parts]]}

    def _apply(self, chunk: Object) -> None:
        kind, _, step = chunk["type"].partition("-")
        if kind in ("text", "reasoning") and step in ("start", "delta", "end"):
            self._apply_to_text(kind, step, chunk)
        elif kind == "tool":
            self._apply_to_tool(step, chunk)
        elif kind == "data" and not chunk.get("transient"):
            known = self._data.get((chunk["type"], chunk.get("id"))) or self._add(dict(chunk))
            known["data"] = chunk.get("data")
        elif chunk["type"] in _OWN_PARTS:
            self._add(non_null(chunk, "type", *_OWN_PARTS[chunk["type"]]))
        elif chunk["type"] == "start-step":
            self._add({"type": "step-start"})
        elif chunk["type"] == "reset-step":
            self._reset_step()
        elif chunk["type"] in ("start", "finish", "message-metadata"):
            self._apply_to_message(chunk)

    def _reset_step(self) -> None:
        if len(self._parts) > self._step_start:
            del self._parts[self._step_start :]
            self._shown_parts = len(self._parts)
        self._index()

    def _apply_to_message(self, chunk: Object) -> None:
        if chunk["type"] == "start" and (message_id := chunk.get("messageId")) is not None:
            if self._message.get("id", message_id) != message_id:  # A client then shows both messages.
                self._earlier.append(self._shown())
            self._message["id"] = message_id
        if (metadata := chunk.get("messageMetadata")) is not None:
            self._message["metadata"] = _merged(self._message.get("metadata"), metadata)

    def _apply_to_text(self, kind: str, step: str, chunk: Object) -> None:
        if step == "start":
            named = {"id": chunk["id"]} if kind == "reasoning" else {}
            part = {"type": kind, **named, "text": _Deltas(), "state": "streaming"}
            self._texts[kind, chunk["id"]] = self._add(part)
        part = self._texts[kind, chunk["id"]]
        part |= non_null(chunk, "providerMetadata")
        if step == "delta":
            part["text"].append(str(chunk["delta"]))
        elif step == "end":
            part |= {"state": "done"} | (non_null(chunk, "citations") if kind == "text" else {})
            del self._texts[kind, chunk["id"]]

    def _apply_to_tool(self, step: str, chunk: Object) -> None:
        if step == "approval-response":
            part = self._approvals[chunk["approvalId"]]
            part["approval"] = part["approval"] | non_null(chunk, "approved", "reason")
            return _update(part, "approval-responded", chunk)
        if step in ("input-start", "input-available", "input-error"):
            return self._apply_input(step, chunk)
        _, part = self._calls[chunk["toolCallId"]]
        if step == "input-delta":
            part.setdefault("rawInput", _Deltas()).append(str(chunk["inputTextDelta"]))
        elif step == "approval-request":
            self._approvals[chunk["approvalId"]] = part
            # An ACP agent may ask about a call that is over. The SDK refuses such a part if it has an output.
            _replace(part, picked(part, "input", "rawInput") | {"approval": _approval(chunk)})
            part["state"] = "approval-requested"
        elif step == "output-denied":
            part["state"] = "output-denied"
        elif step in ("output-available", "output-error"):
            is_error, given = step == "output-error", _finished(part)
            kept = ["input", *["rawInput"] * (is_error and part["type"] != "dynamic-tool")]
            outcome = picked(chunk, "errorText") if is_error else picked(chunk, "output", "preliminary")
            _replace(part, picked(given, *kept) | outcome | non_null(chunk, "toolMetadata"))
            _update(part, step, chunk)
            if "approved" not in part.get("approval", {"approved": True}):  # The request got no answer.
                del part["approval"]

    def _apply_input(self, step: str, chunk: Object) -> None:
        """A call is known only within its step, since some models number their calls from 0 in each."""
        place, part = self._calls.get(chunk["toolCallId"], (-1, {}))
        is_known, is_dynamic = place >= self._step_start, bool(chunk.get("dynamic"))
        if is_known and step == "input-error":
            is_dynamic = part["type"] == "dynamic-tool"
        name = chunk["toolName"]
        naming = {"type": "dynamic-tool", "toolName": name} if is_dynamic else {"type": f"tool-{name}"}
        if not (is_known and is_dynamic == (part["type"] == "dynamic-tool")):
            part = self._add(naming | {"toolCallId": chunk["toolCallId"]})
        state, names = {
            "input-start": ("input-streaming", ("inputEncoding", "title")),
            "input-available": ("input-available", ("input", "title")),
            "input-error": ("output-error", ("input", "errorText")),
        }[step]
        _replace(part, naming | picked(chunk, *names, "toolMetadata"))
        _update(part, state, chunk)


class _Deltas(list[str]):
    """A text that is still growing. Adding each delta to a string would take quadratic time."""


def _finished(part: Object) -> Object:
    if isinstance(part.get("text"), _Deltas):
        return part | {"text": "".join(part["text"])}
    if not isinstance(part.get("rawInput"), _Deltas):
        return dict(part)
    part = part | {"rawInput": (text := "".join(part["rawInput"]))}
    with contextlib.suppress(ValueError, IndexError, AssertionError, RecursionError):
        is_text = part.get("inputEncoding") == "text"
        part["input"] = text if is_text else jsontext.loads(partial_json_parser.ensure_json(text))
    return part


def _replace(part: Object, members: Object) -> None:
    for name in _OF_ONE_STATE:
        part.pop(name, None)
    part |= members


def _update(part: Object, state: str, chunk: Object) -> None:
    part |= {"state": state} | non_null(chunk, "providerExecuted")
    if (metadata := chunk.get("providerMetadata")) is not None:
        part["resultProviderMetadata" if state.startswith("output") else "callProviderMetadata"] = metadata


def _approval(chunk: Object) -> Object:
    named = {ours: chunk[name] for name, ours in _APPROVAL_MEMBERS.items() if chunk.get(name) is not None}
    automatic = {"isAutomatic": True} if chunk.get("isAutomatic") is True else {}
    return {"id": chunk["approvalId"], **named, **automatic, **picked(chunk, "inputSchemaInput")}


def _merged(old: object, new: object) -> object:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items() if key not in _UNSAFE_KEYS}


def chunks_of(message: Object, *, runs_tools: bool) -> Events:
    """Chunks of which a client of either version makes this message again, except for its approvals.

    Unless it `runs_tools`, a call that has an outcome gets its input by chunks that do not fire `onToolCall`.
    """
    metadata = {} if message.get("metadata") is None else {"messageMetadata": message["metadata"]}
    chunks: Events = [{"type": "start", "messageId": message["id"], **metadata}]
    for place, part in enumerate(objects_in(message.get("parts"))):
        if (kind := str(part.get("type"))) in ("text", "reasoning"):
            named = {"id": str(part.get("id", f"part-{place}"))}
            chunks += [
                {"type": f"{kind}-start", **named, **non_null(part, "providerMetadata")},
                {"type": f"{kind}-delta", **named, "delta": str(part.get("text", ""))},
                {"type": f"{kind}-end", **named, **non_null(part, "citations")},
            ]
        elif is_tool(part):
            chunks += _chunks_of_tool(part, runs_tools)
        elif kind == "step-start":
            chunks.append({"type": "start-step"})
        elif kind in _OWN_PARTS or kind.startswith("data-"):
            chunks.append(part)
    return chunks


def chunks_of_last_step(before: Object, after: Object) -> Events:
    """Chunks of version 7 that turn the last step of the message `before` into what it is `after`."""
    old, new = objects_in(before.get("parts")), objects_in(after.get("parts"))
    steps = sum(part.get("type") == "step-start" for part in old)
    starts = [-1, *(place for place, part in enumerate(new) if part.get("type") == "step-start")]
    chunks: Events = [{"type": "reset-step"}]
    for part in new[starts[steps] + 1 :] if steps < len(starts) else ():
        made = chunks_of({"id": "", "parts": [part]}, runs_tools=False)[1:]
        if "approved" in (approval := object_or_empty(part.get("approval"))):
            named = {"approvalId": approval.get("id"), "toolCallId": part.get("toolCallId")}
            answer = {"type": "tool-approval-response", **named, **non_null(approval, "approved", "reason")}
            at = len(made) - str(part.get("state")).startswith("output")
            made[at:at] = [{"type": "tool-approval-request", **named}, answer]
        chunks += made
    return chunks


def _chunks_of_tool(part: Object, runs_tools: bool) -> Events:
    call = {"toolCallId": str(part.get("toolCallId"))}
    is_dynamic = part["type"] == "dynamic-tool"
    name = str(part.get("toolName")) if is_dynamic else part["type"].removeprefix("tool-")
    start = call | {"toolName": name} | non_null(part, "providerExecuted", "title", "toolMetadata")
    start |= ({"dynamic": True} if is_dynamic else {}) | _metadata(part, "callProviderMetadata")
    outcome = {
        "output-available": {"output": part.get("output"), **non_null(part, "preliminary")},
        "output-error": {"errorText": str(part.get("errorText", ""))},
        "output-denied": {},
    }.get(state := str(part.get("state")))
    chunks: Events = [{"type": "tool-input-available", **start, "input": part.get("input")}]
    if state == "input-streaming" or (outcome is not None and not runs_tools):
        delta = {
            "type": "tool-input-delta",
            **call,
            "inputTextDelta": jsontext.dumps(part.get("input")).decode(),
        }
        chunks = [{"type": "tool-input-start", **start}, delta]
    if outcome is not None:
        chunks.append(
            {"type": f"tool-{state}", **call, **outcome, **_metadata(part, "resultProviderMetadata")}
        )
    return chunks


def _metadata(part: Object, name: str) -> Object:
    return {"providerMetadata": part[name]} if object_or_empty(part.get(name)) else {}
