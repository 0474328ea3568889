"""Reads the body of `POST /responses`.

A caller may name the response to go on from, or send the whole conversation again, as the Agents SDK does.
The ids of our own items in that input show where it stands, so only what follows them is new.
"""

import secrets
from typing import Annotated, Any, NamedTuple

from msgspec import Struct

from relay.dialects.chat.content import File
from relay.dialects.openai.ids import ResponseId
from relay.protocol import schema
from relay.protocol.conversation.items import Object, is_text, objects_in, string_or
from relay.protocol.errors import RelayError
from relay.protocol.jsontext import member
from relay.protocol.schema import JsonObject, Name, described_as, doc

OPENAI_META = "openai"
"""The key, in a prompt's `_meta.relay` or an answer's `_meta`, for what only the response repeats."""

SYSTEM_TEXTS = "system"
"""The key under `OPENAI_META` for the system and developer messages of the chat so far."""

FOR_THE_AGENT = (
    *("instructions", "tools", "tool_choice", "parallel_tool_calls"),
    *("temperature", "top_p", "max_output_tokens", "text", "reasoning"),
)
"""These go to the agent in `_meta`, as they were sent."""
_OF_NO_EFFECT = (
    *("user", "safety_identifier", "service_tier", "stream_options"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
_MAX_METADATA_PAIRS, _MAX_METADATA_CHARS = 16, 512


class BadParameter(RelayError):
    def __init__(self, name: str, detail: str, code: str = "bad_request") -> None:
        super().__init__(code, detail)
        self.parameter = name


class ResponseBody(Struct):
    """What an OpenAI SDK posts. A parameter that cannot be honoured is refused by name."""

    input: Annotated[str | list[JsonObject], doc("A user's message, or items.")]
    model: Annotated[Name | None, doc("The pool of workers. A conversation keeps its first.")] = None
    stream: bool = False
    background: bool = False
    previous_response_id: str | None = None
    conversation: Annotated[Any, described_as(str | JsonObject), doc("A session's id, or `{id}`.")] = None
    metadata: dict[str, str] = {}
    instructions: str | None = None
    tools: list[JsonObject] = []
    tool_choice: str | JsonObject | None = None
    parallel_tool_calls: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    max_output_tokens: int | None = None
    text: JsonObject | None = None
    reasoning: JsonObject | None = None
    store: Annotated[bool, doc("It cannot be false.")] = True
    include: Annotated[list[str], doc("There is nothing more to include.")] = []
    truncation: Annotated[str, doc("It can only be `auto`.")] = "auto"


class Approval(NamedTuple):
    request_id: str
    approves: bool
    reason: str | None


class ResponseRequest:
    def __init__(self, body: Object) -> None:
        body = {name: value for name, value in body.items() if value is not None}
        self.sent = sent = _checked(body)
        self.conversation = member(sent.conversation, "id") or sent.conversation
        self.meta = {name: body[name] for name in FOR_THE_AGENT if name in body}
        """The parameters that go to the agent in the prompt's `_meta`."""
        if "tools" in self.meta:  # Any other tool may have the credentials of an MCP server.
            self.meta["tools"] = [tool for tool in sent.tools if tool["type"] == "function"]
        items = [{"role": "user", "content": sent.input}] if isinstance(sent.input, str) else sent.input
        self._system_texts = [_text_of(item) for item in items if _kind(item) == "instructions"]
        self.inherit([])
        # The log has our own reasoning, and only the model that has thought it could use another's.
        items = [item for item in items if _kind(item) != "instructions" and item.get("type") != "reasoning"]
        start = max((place + 1 for place, item in enumerate(items) if _kind(item) == "output"), default=0)
        earlier, new = items[:start], items[start:]
        self.previous_id = sent.previous_response_id or _last_response_in(earlier[-1:] + new)
        if self.previous_id and earlier:
            new = _between_items_of(self.previous_id, earlier) + new
        self.has_whole_chat = any(_kind(item) == "user" for item in earlier)
        self.history = [] if self.previous_id else earlier
        """Items that no response of this relay has made, up to the last of an assistant."""
        self.blocks = [block for item in new if _kind(item) == "user" for block in _blocks_of(item)]
        self.outputs = dict(_call_output(item) for item in new if _kind(item) == "function_call_output")
        self.approvals = [_approval(item) for item in new if _kind(item) == "mcp_approval_response"]
        if not (self.blocks or self.outputs or self.approvals):
            raise BadParameter(
                "input", "the input must end with a user's message, a call's output or an approval"
            )
        if self.approvals and (self.blocks or self.outputs):
            raise BadParameter("input", "an input that answers approvals cannot bring anything else")
        sent.input = ""  # It may be large, and the rest of the request is kept for long.

    @property
    def kept(self) -> Object:
        sent = self.sent
        known = {
            "previous_response_id": sent.previous_response_id,
            "metadata": sent.metadata,
            "background": sent.background,
            SYSTEM_TEXTS: self._system_texts,
        }
        return {name: value for name, value in known.items() if value}

    def require_own_label(self, pool: str) -> None:
        """Refuse any MCP tool but the pool's own, which the Agents SDK must declare to approve calls."""
        for tool in self.sent.tools:
            if tool["type"] == "mcp" and tool.get("server_label") != pool:
                why = f"the relay calls no MCP server. The agent's own tools have the server_label {pool!r}"
                raise BadParameter("tools", why)

    def inherit(self, earlier_texts: list[str]) -> None:
        """Unlike `instructions`, a system or developer message is a part of the chat, and so it lasts."""
        self._system_texts = texts = list(dict.fromkeys(filter(None, [*earlier_texts, *self._system_texts])))
        if texts:
            self.meta["instructions"] = "\n\n".join(filter(None, [self.sent.instructions, *texts]))


def system_texts_in(prompt: Object) -> list[str] | None:
    """The system texts that a prompt's `params` pass to the next response. None if it is another API's."""
    if not isinstance(kept := member(prompt, "_meta", "relay", OPENAI_META), dict):
        return None
    texts = kept.get(SYSTEM_TEXTS)
    return [text for text in texts if isinstance(text, str)] if isinstance(texts, list) else []


def check_metadata(metadata: dict[str, str]) -> None:
    if len(metadata) > _MAX_METADATA_PAIRS or any(
        len(text) > _MAX_METADATA_CHARS for pair in metadata.items() for text in pair
    ):
        limit = f"{_MAX_METADATA_PAIRS} pairs, of up to {_MAX_METADATA_CHARS} characters each"
        raise BadParameter("metadata", f"metadata may have {limit}")


def as_ag_ui_messages(items: list[Object]) -> list[Object]:
    """A history from elsewhere, in the form in which the relay imports one."""
    messages: list[Object] = []
    for item in items:
        kind, message = _kind(item), {"id": secrets.token_hex(8)}
        if kind == "user":
            messages.append(message | {"role": "user", "content": list(map(_ag_ui_part, _blocks_of(item)))})
        elif kind == "function_call_output":
            call_id, output = _call_output(item)
            messages.append(message | {"role": "tool", "toolCallId": call_id, "content": output})
        elif item.get("type") == "function_call":
            function = {name: item.get(name) for name in ("name", "arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            if messages[-1:] and messages[-1]["role"] == "assistant":
                messages[-1].setdefault("toolCalls", []).append(call)
            else:
                messages.append(message | {"role": "assistant", "toolCalls": [call]})
        elif item.get("role") == "assistant":
            messages.append(message | {"role": "assistant", "content": _text_of(item)})
        else:
            raise BadParameter(
                "input", f"an item of the type {str(item.get('type'))[:40]!r} cannot be imported"
            )
    return messages


def _checked(body: Object) -> ResponseBody:
    if unknown := body.keys() - {*schema.fields_of(ResponseBody), *_OF_NO_EFFECT}:
        raise BadParameter(name := min(unknown)[:40], f"the relay cannot honour {name!r}")
    sent = schema.convert(ResponseBody, body)
    check_metadata(sent.metadata)
    if not sent.store:
        raise BadParameter("store", "the relay stores every response, so `store` cannot be false")
    if set(sent.include) - {"reasoning.encrypted_content"}:  # The log keeps what that would carry.
        raise BadParameter("include", "the relay has nothing more to `include`")
    if sent.truncation != "auto":
        raise BadParameter("truncation", "the agent decides what fits, so `truncation` can only be auto")
    if sent.previous_response_id and sent.conversation is not None:
        raise BadParameter("conversation", "give `previous_response_id` or `conversation`, and not both")
    for tool in sent.tools:
        if tool.get("type") not in ("function", "mcp"):
            raise BadParameter("tools", f"the relay has no tool of the type {str(tool.get('type'))[:40]!r}")
        if tool["type"] == "function" and not isinstance(tool.get("name"), str):
            raise BadParameter("tools", "a function needs a `name`")
    return sent


def _kind(item: Object) -> str:
    """user, instructions, function_call_output, mcp_approval_response, or output for an assistant's item."""
    kind, role = item.get("type", "message"), item.get("role")
    if kind in ("function_call_output", "mcp_approval_response"):
        return str(kind)
    if kind != "message" or role == "assistant":
        return "output"
    if role not in ("user", "system", "developer"):
        raise BadParameter("input", "a message's `role` is user, assistant, system or developer")
    return "user" if role == "user" else "instructions"


def _between_items_of(response: str, items: list[Object]) -> list[Object]:
    """What a caller has put among a response's items, such as each output after its own call, is new too."""
    if (last := _last_response_in(items[-1:])) is None:
        why = "the input has an assistant's item that is not in the log"
        raise BadParameter("input", why, "unknown_history")
    if last != response:
        raise BadParameter("input", "the input has items of another response than `previous_response_id`")
    first = next(place for place, item in enumerate(items) if _last_response_in([item]) == response)
    return [item for item in items[first:] if _kind(item) != "output"]


def _last_response_in(items: list[Object]) -> str | None:
    for item in reversed(items):
        names = ("call_id", "approval_request_id") if _kind(item) != "output" else ("id", "call_id")
        for name in names:
            if response := ResponseId.of_item(item.get(name)):
                return str(response)
    return None


def _text_of(message: Object, name: str = "content") -> str:
    if isinstance(content := message.get(name), str):
        return content
    texts = [member(part, "text") for part in content] if isinstance(content, list) else [None]
    if not all(isinstance(text, str) for text in texts):
        raise BadParameter("input", f"only a user's message may have more than text as its `{name}`")
    return "\n".join(map(str, texts))


def _blocks_of(message: Object) -> list[Object]:
    content = message.get("content")
    parts = [{"type": "input_text", "text": content}] if isinstance(content, str) else objects_in(content)
    return list(map(_block_of, parts))


def _block_of(part: Object) -> Object:
    kind = part.get("type")
    if kind == "input_text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    url = next((part[name] for name in ("image_url", "file_url", "file_data") if part.get(name)), None)
    if kind not in ("input_image", "input_file") or not isinstance(url, str):
        why = (
            "a part is input_text, or input_image or input_file with a URL or data. The relay has no file_id"
        )
        raise BadParameter("input", why)
    if url == part.get("file_data") and not url.startswith("data:"):
        url = f"data:;base64,{url}"
    declared = url[5:200].partition(",")[0].partition(";")[0] if url.startswith("data:") else ""
    media_type = declared or ("image/*" if kind == "input_image" else None)
    return File.at(url, media_type, part.get("filename")).block()


def _ag_ui_part(block: Object) -> Object:
    if is_text(block) or (file := File.of(block)) is None:
        return block
    source = {"url": file.url} if file.url else {"data": file.data}
    return {"type": "binary", "mimeType": file.media_type, **source, "filename": file.name}


def _call_output(item: Object) -> tuple[str, str]:
    if not isinstance(item.get("call_id"), str):
        raise BadParameter("input", "a function_call_output needs a `call_id`")
    return item["call_id"], _text_of(item, "output")


def _approval(item: Object) -> Approval:
    if not (isinstance(item.get("approval_request_id"), str) and isinstance(item.get("approve"), bool)):
        raise BadParameter(
            "input", "an mcp_approval_response needs `approval_request_id`, and `approve`, a boolean"
        )
    return Approval(item["approval_request_id"], item["approve"], string_or(item.get("reason"), None))
