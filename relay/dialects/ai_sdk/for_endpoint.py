"""What a worker needs of the log in order to call an AI SDK route."""

from collections.abc import Sequence

from relay.dialects.ai_sdk.chunks import assistant_id
from relay.dialects.ai_sdk.messages import continues_message, messages
from relay.dialects.chat.page_tools import INPUT_META
from relay.protocol import jsontext, turns
from relay.protocol.conversation.ai_sdk_frames import AI_SDK_META
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.items import Object, objects_in
from relay.protocol.jsontext import member
from relay.protocol.pausable import Pausable
from relay.protocol.work import AiSdkChat


def chat_for_endpoint(
    session: str, path: Sequence[FoldedTurn], *, has_earlier: bool, is_cut: bool
) -> Pausable[AiSdkChat]:
    """`path` ends with the turn that the worker runs."""
    found = yield from messages(session, path, with_running=True, for_endpoint=True)
    has_own_message = not continues_message(path[-1])
    unanswered = {assistant_id(turn.id) for turn in path}
    found = [each for each in found if not (each.get("id") in unanswered and _is_empty(each))]
    if found and found[-1].get("role") == "assistant" and has_own_message and not _has_output(found[-1]):
        found.pop()  # All that a lost worker had of it is withdrawn.
    # A prompt from another front end has no chat id, and the route must not see the chat's id change.
    chat_ids = (
        member(turn.prompt_params(), "_meta", "relay", AI_SDK_META, "chatId") for turn in reversed(path)
    )
    answers = [jsontext.loads(each.frame) for each in path[-1].entries if each.mark == turns.ANSWER]
    inputs = (member(answer, "result", "_meta", INPUT_META) for answer in reversed(answers))
    return AiSdkChat(
        next((each for each in chat_ids if isinstance(each, str)), session),
        found,
        has_earlier,
        is_cut,
        next((each for each in inputs if isinstance(each, dict)), None),
    )


def _is_empty(message: Object) -> bool:
    """The relay makes such a message for a turn that ended before it reached the route."""
    return member(message, "metadata", "stopReason") is not None and not _has_output(message)


def _has_output(message: Object) -> bool:
    return any(part.get("type") != "step-start" for part in objects_in(message.get("parts")))
