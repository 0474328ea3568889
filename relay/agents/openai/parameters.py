"""What a client has asked of the model in a prompt's `_meta`, as members of a completion's request. No I/O.

The names and shapes are those of the Responses API. Any client can write `_meta`, and a page may use one of
these names for something of its own, so a value of another type is passed over.
"""

from relay.protocol.conversation.items import Object, object_or_empty, objects_in, string_or
from relay.protocol.jsontext import as_text, member, non_null

_NUMBERS = {"temperature": "temperature", "top_p": "top_p", "max_output_tokens": "max_tokens"}


def instructions_in(meta: Object) -> list[str]:
    """assistant-ui sends its instructions as `system`, and an AG-UI page says what it shows in `context`."""
    context = [
        f"{as_text(each.get('description', ''))}:\n{as_text(each['value'])}"
        for each in objects_in(meta.get("context"))
        if "value" in each
    ]
    return [string_or(meta.get("instructions"), ""), string_or(meta.get("system"), ""), *context]


def parameters_in(meta: Object) -> Object:
    found: Object = {
        theirs: meta[ours] for ours, theirs in _NUMBERS.items() if type(meta.get(ours)) in (int, float)
    }
    if tools := _tools(meta.get("tools")):  # OpenAI refuses the other two without tools.
        found |= {"tools": tools} | _tool_choice(meta.get("tool_choice"), tools)
        if isinstance(meta.get("parallel_tool_calls"), bool):
            found["parallel_tool_calls"] = meta["parallel_tool_calls"]
    form = object_or_empty(member(meta, "text", "format"))
    if form.get("type") == "json_schema":
        schema = non_null(form, "name", "description", "schema", "strict")
        found["response_format"] = {"type": "json_schema", "json_schema": schema}
    elif form.get("type") not in (None, "text"):
        found["response_format"] = form
    words = {
        "verbosity": member(meta, "text", "verbosity"),
        "reasoning_effort": member(meta, "reasoning", "effort"),
    }
    return found | {name: word for name, word in words.items() if isinstance(word, str)}


def _tools(given: object) -> list[Object]:
    """AG-UI and the Responses API have a list, and assistant-ui an object by name."""
    by_name = [object_or_empty(each) | {"name": name} for name, each in object_or_empty(given).items()]
    functions = [
        {"parameters": {"type": "object", "properties": {}}}
        | non_null(each, "name", "description", "parameters", "strict")
        for each in objects_in(given) or by_name
        if isinstance(each.get("name"), str)
    ]
    return [{"type": "function", "function": function} for function in functions]


def _tool_choice(given: object, tools: list[Object]) -> Object:
    """Few servers know `allowed_tools`, so the other tools are left out instead."""
    if member(given, "type") == "allowed_tools":
        names = [each.get("name") for each in objects_in(member(given, "tools"))]
        allowed = [tool for tool in tools if tool["function"]["name"] in names]
        mode = string_or(member(given, "mode"), "auto")
        return {"tools": allowed, "tool_choice": mode} if allowed else {"tool_choice": "none"}
    if member(given, "type") == "function":
        return {"tool_choice": {"type": "function", "function": {"name": member(given, "name")}}}
    return {"tool_choice": given} if isinstance(given, str | dict) else {}
