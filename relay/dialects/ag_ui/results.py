"""A tool's result. AG-UI has a string or a list of parts, where ACP and the AI SDK have any JSON value."""

from collections.abc import Iterable

from relay.dialects.chat import page_tools
from relay.dialects.chat.page_tools import RESULTS_META, ToolResult
from relay.protocol import jsontext
from relay.protocol.conversation.ag_ui_frames import AG_UI_META
from relay.protocol.conversation.items import (
    RESULT_META,
    Object,
    blocks_in,
    is_text,
    is_tool_result,
    object_or_empty,
    objects_in,
    string_or,
)
from relay.protocol.jsontext import as_text, member

_FRAME_LEVELS = 8
"""How deep a frame may have a value."""


def parsed(text: object, max_depth: int) -> object:
    """The value of a string that is JSON, if a frame can hold that value. Anything else stays as it is."""
    if not isinstance(text, str):
        return text
    try:
        is_deep = jsontext.deeper_than(text.encode(errors="replace"), max_depth - _FRAME_LEVELS)
        return text if is_deep else jsontext.loads(text)
    except (ValueError, RecursionError):
        return text


def output_of(content: object, max_depth: int) -> object:
    """A result as its `rawOutput`. Only an object or an array is parsed, since `42` may well be a text."""
    is_json = isinstance(content, str) and content[:100].lstrip()[:1] in ("{", "[")
    return parsed(content, max_depth) if is_json else content


def as_block(message: Object, max_depth: int) -> Object:
    """A page's tool message as a block of a prompt."""
    result, rest = _split(message, max_depth)
    block = result.as_block()
    return block | {"_meta": block["_meta"] | rest}


def as_member(message: Object, max_depth: int) -> Object:
    """A page's tool message as one of the results that come with an answer."""
    result, rest = _split(message, max_depth)
    return result.as_member() | rest


def messages_in_prompt(params: Object) -> list[Object]:
    metas = (block["_meta"] for block in blocks_in(params.get("prompt")) if is_tool_result(block))
    rests = {str(meta[RESULT_META].get("id")): meta.get(AG_UI_META) for meta in metas}
    return _messages(page_tools.results_in_prompt(params), rests)


def messages_in_answer(result: object) -> list[Object]:
    rests = {
        str(each.get("id")): each.get(AG_UI_META)
        for each in objects_in(member(result, "_meta", RESULTS_META))
    }
    return _messages(page_tools.results_in_answer(result), rests)


def _split(message: Object, max_depth: int) -> tuple[ToolResult, Object]:
    """The result as other protocols see it, and the members of the message that this does not give back."""
    content = message.get("content", "")
    if isinstance(content, list):
        texts = (each["text"] if is_text(each) else f"[{each.get('type')}]" for each in objects_in(content))
        output: object = "\n".join(texts)
    else:
        output = output_of(content, max_depth)
    result = ToolResult(message["id"], message["toolCallId"], output, string_or(message.get("error"), None))
    usual = _message(result)
    rest = {name: value for name, value in message.items() if value is not None and value != usual.get(name)}
    return result, {AG_UI_META: rest} if rest else {}


def _messages(results: Iterable[ToolResult], rests: Object) -> list[Object]:
    """Any client can write the rest, so it cannot make the message anything but that call's result."""
    return [_message(each) | object_or_empty(rests.get(each.id)) | _identity(each) for each in results]


def _message(result: ToolResult) -> Object:
    error = {} if result.error is None else {"error": result.error}
    return _identity(result) | {"content": as_text(result.output), **error}


def _identity(result: ToolResult) -> Object:
    return {"id": result.id, "role": "tool", "toolCallId": result.call_id}
