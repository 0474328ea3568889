"""A thread from elsewhere as the frames of whole turns. Each user's message starts one."""

from relay.dialects.ag_ui.differences import MessagesRecorder, is_message
from relay.dialects.ag_ui.requests import UserMessage
from relay.dialects.chat.imports import ending_frame, prompt_frame
from relay.protocol import frames
from relay.protocol.conversation.ag_ui_frames import AG_UI_META
from relay.protocol.conversation.items import Object, objects_in
from relay.protocol.errors import RelayError
from relay.protocol.jsontext import member

_TEXT, _TEXT_OR_PARTS = (str,), (str, list)
_CONTENTS: dict[str, tuple[type, ...]] = {
    "user": _TEXT_OR_PARTS,
    "assistant": (str, type(None)),
    "tool": _TEXT_OR_PARTS,
    "system": _TEXT,
    "developer": _TEXT,
    "reasoning": _TEXT,
    "activity": (dict,),
}


def frames_of(
    session: str, messages: list[Object], limits: frames.Limits, tools: list[Object] | None = None
) -> list[Object]:
    """No frame is a request, so nothing that is imported can be approved or run.

    The page may still give the results of the last turn's calls of its `tools`.
    """
    turns: list[list[Object]] = []
    for number, message in enumerate(messages, 1):
        if fault := _fault_of(message):
            raise RelayError("bad_request", f"message {number} {fault}")
        if not turns or _is_prompt(message):
            turns.append([])
        turns[-1].append(message)
    made: list[Object] = []
    for number, turn in enumerate(turns, 1):
        if has_prompt := _is_prompt(turn[0]):
            offered = {"tools": tools} if tools and number == len(turns) else {}
            made.append(_prompt(session, number, UserMessage(turn[0]), offered))
        else:
            made.append(frames.running(session))
        if answer := turn[has_prompt:]:
            made += MessagesRecorder(session, 0, limits).record_added(answer)
        made.append(ending_frame(number))
    return made


def _is_prompt(message: Object) -> bool:
    return message["role"] == "user" and bool(message["content"] != [])


def _prompt(session: str, number: int, message: UserMessage, meta: Object) -> Object:
    known = {
        "messageId": message.id,
        "metadata": message.as_sent.get("metadata"),
        AG_UI_META: message.kept or None,
    }
    return prompt_frame(session, number, message.blocks, known, meta)


def _fault_of(message: Object) -> str | None:
    """A client refuses a whole snapshot for one such message, so the chat could never be loaded."""
    if not is_message(message) or message["role"] not in _CONTENTS:
        return f'needs an "id", and one of the roles {", ".join(_CONTENTS)}'
    if not isinstance(message.get("content"), _CONTENTS[message["role"]]):
        return f'has no "content" that fits the role {message["role"]}'
    needed = {"tool": "toolCallId", "activity": "activityType"}.get(message["role"])
    if needed and not isinstance(message.get(needed), str):
        return f'needs "{needed}", a string'
    calls = message.get("toolCalls") or []
    paths = (("id",), ("function", "name"), ("function", "arguments"))
    if calls != objects_in(calls) or not all(
        isinstance(member(each, *path), str) for each in calls for path in paths
    ):
        return 'has a tool call that lacks its "id", "function.name" or "function.arguments"'
    return None
