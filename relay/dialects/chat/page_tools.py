"""Tools that run in the page. Their results reach the agent in a prompt, or beside the answer to a request.

Both chat protocols store a result in the same form, so a page of one can run a tool for an endpoint of the
other.
"""

from typing import NamedTuple

from relay.protocol import jsontext
from relay.protocol.conversation.items import (
    RESULT_META,
    Object,
    blocks_in,
    is_tool_result,
    object_or_empty,
    objects_in,
    string_or,
)
from relay.protocol.jsontext import member

RESULTS_META = "toolResults"
"""The key in an answer's `_meta` for the results that came with it. Each also has its `output`."""
INPUT_META = "agUiInput"
"""The key in an answer's `_meta` for what the client sent with it, in the form of a prompt's `_meta`."""
NO_RESULT: Object = {"type": "text", "text": "", "_meta": {RESULT_META: {}}}
"""The block of a prompt that brings nothing, and only asks the agent to go on."""


class ToolResult(NamedTuple):
    id: str
    """The id of AG-UI's tool message."""
    call_id: str
    output: object
    error: str | None = None

    def as_block(self) -> Object:
        """A prompt's content block. Its text is the output, as JSON unless that is a string."""
        is_json = {} if isinstance(self.output, str) else {"isJson": True}
        meta = {RESULT_META: self._names() | is_json}
        return {"type": "text", "text": jsontext.as_text(self.output), "_meta": meta}

    def as_member(self) -> Object:
        """An item of an answer's `_meta.toolResults`."""
        return self._names() | {"output": self.output}

    def _names(self) -> Object:
        error = {} if self.error is None else {"error": self.error}
        return {"id": self.id, "toolCallId": self.call_id, **error}


def user_blocks(params: Object) -> list[Object]:
    """The blocks of a prompt that are the user's message, and not the results of tools."""
    return [block for block in blocks_in(params.get("prompt")) if not is_tool_result(block)]


def results_in_prompt(params: Object) -> list[ToolResult]:
    found = []
    for block in filter(is_tool_result, blocks_in(params.get("prompt"))):
        names, output = block["_meta"][RESULT_META], string_or(block.get("text"), "")
        try:
            found += _result(names, jsontext.loads(output) if names.get("isJson") else output)
        except (ValueError, RecursionError):  # Any client can write such a block.
            found += _result(names, output)
    return found


def results_in_answer(result: object) -> list[ToolResult]:
    given = objects_in(member(result, "_meta", RESULTS_META))
    return [found for each in given for found in _result(each, each.get("output"))]


def tool_names(meta: object) -> set[str]:
    """The tools that a page offers in a prompt's `_meta`. AG-UI has a list, and assistant-ui an object."""
    tools = member(meta, "tools")
    names = [each.get("name") for each in objects_in(tools)] or list(object_or_empty(tools))
    return {name for name in names if isinstance(name, str)}


def _result(names: Object, output: object) -> list[ToolResult]:
    if not (isinstance(names.get("id"), str) and isinstance(names.get("toolCallId"), str)):
        return []
    return [ToolResult(names["id"], names["toolCallId"], output, string_or(names.get("error"), None))]
