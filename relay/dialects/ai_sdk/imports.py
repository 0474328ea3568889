"""Makes the turns of a chat out of `UIMessage`s that were stored elsewhere."""

from collections.abc import Iterator, Sequence

from relay.dialects.ai_sdk.assistant import AssistantMessages, chunks_of
from relay.dialects.ai_sdk.recording import ChunkRecorder
from relay.dialects.ai_sdk.user import as_prompt
from relay.dialects.chat.imports import ending_frame, prompt_frame
from relay.protocol import frames
from relay.protocol.conversation.ai_sdk_frames import AI_SDK_META, MESSAGE_METHOD
from relay.protocol.conversation.items import Object
from relay.protocol.errors import RelayError

_ROLES = ("user", "assistant", "system")


def frames_of(session: str, messages: Sequence[object]) -> list[Object]:
    """A turn is a user's message and the answer to it. Any other message gets a turn with no prompt."""
    found: list[Object] = []
    checked = list(_checked(messages))
    for number, (before, message, after) in enumerate(
        zip([{}, *checked], checked, [*checked[1:], {}], strict=False)
    ):
        is_prompt = message["role"] == "user" and bool(message["parts"])
        if is_prompt:
            found.append(_prompt(session, message, number))
        elif not (before.get("role") == "user" and before["parts"] and message["role"] == "assistant"):
            found.append(frames.running(session))
        if is_prompt and after.get("role") == "assistant":
            continue
        found.append((recorder := ChunkRecorder(session)).start())
        found += [] if is_prompt else _answer(session, message, recorder, number)
        prompt_id = number - (message["role"] == "assistant" and before.get("role") == "user")
        found.append(ending_frame(prompt_id))
    return found


def _checked(messages: Sequence[object]) -> Iterator[Object]:
    seen: set[str] = set()
    for number, message in enumerate(messages, 1):
        if not (
            isinstance(message, dict) and isinstance(message.get("id"), str) and message.get("role") in _ROLES
        ):
            raise RelayError(
                "bad_request", f'message {number} needs an "id", and a "role" of {", ".join(_ROLES)}'
            )
        parts = message.get("parts")
        if not isinstance(parts, list) or not all(
            isinstance(each, dict) and "type" in each for each in parts
        ):
            raise RelayError("bad_request", f'message {number} needs "parts", each with a "type"')
        if message["id"] in seen:
            raise RelayError("bad_request", f"message {number} has the id of an earlier one")
        seen.add(message["id"])
        yield message


def _prompt(session: str, message: Object, number: int) -> Object:
    blocks, rest = as_prompt(message)
    kept = {"messageId": message["id"], "metadata": message.get("metadata"), AI_SDK_META: rest or None}
    return prompt_frame(session, number, blocks, kept)


def _answer(session: str, message: Object, recorder: ChunkRecorder, number: int) -> list[Object]:
    """The message as a route would have sent it. It is stored whole too, if that leaves anything out."""
    found, again = list[Object](), AssistantMessages()
    try:
        for chunk in chunks_of(message, runs_tools=True) if message["role"] == "assistant" else ():
            found += recorder.add(chunk)
            again.apply(chunk)
    except ValueError as error:
        raise RelayError("bad_request", f"message {number + 1} has a bad part: {error}") from None
    if again.messages != [message]:
        found.append(frames.notification(MESSAGE_METHOD, {"sessionId": session, "message": message}))
    return found
