"""A conversation as `UIMessage`s: what a client makes of each turn's chunks."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from relay.dialects.ai_sdk.assistant import WHOLE_MESSAGE, AssistantMessages
from relay.dialects.ai_sdk.chunks import ChunkEncoder, assistant_id
from relay.dialects.ai_sdk.user import user_message
from relay.dialects.chat import page_tools
from relay.dialects.chat.encoder import Events
from relay.dialects.chat.gate import encode_stored_turn
from relay.dialects.chat.page_tools import ToolResult
from relay.protocol.conversation.ai_sdk_frames import AI_SDK_META
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.items import (
    RESULT_META,
    Object,
    blocks_in,
    is_tool_result,
    object_or_empty,
    objects_in,
)
from relay.protocol.conversation.revisions import as_if_revised, prompt_params_in, without_own_revisions
from relay.protocol.pausable import Pausable

_FINAL_STATES = ("output-available", "output-error", "output-denied")


class StoredTurn(NamedTuple):
    """What one turn adds to a chat. It may have placeholders."""

    results: list[ToolResult]
    """The results of the page's tools, for the message before this turn."""
    user: Object | None
    answer: list[Object]
    """The assistant's messages, unless the turn goes on with an earlier one."""
    chunks: Events | None
    """If the turn goes on with the message before it, the chunks that it adds to that."""
    is_paused: bool
    is_from_route: bool
    is_imported: bool
    """Whether it has a message that is stored whole. Every imported message with an approval is."""


def stored_turn(session: str, turn: FoldedTurn) -> Pausable[StoredTurn]:
    return (yield from turn.view("ai-sdk", partial(_stored_turn, session, turn)))


def continues_message(turn: FoldedTurn) -> bool:
    """Whether the turn has no user's message, and goes on with the assistant's message before it."""
    if not turn.entries or RESULT_META.encode() not in turn.entries[0].frame:
        return False
    blocks = blocks_in(turn.prompt_params().get("prompt"))
    return bool(blocks) and all(map(is_tool_result, blocks))


def messages(
    session: str, path: Sequence[FoldedTurn], *, with_running: bool = False, for_endpoint: bool = False
) -> Pausable[list[Object]]:
    """A running turn's answer is left out, because the client's resume request streams it from its start.

    The exception is a turn that waits for an approval, which the page has to show. An endpoint gets no
    approval that was imported.
    """
    found: list[Object] = []
    growing: AssistantMessages | None = None  # It spans a run of turns, so that none has to copy the message.
    for turn in path:
        stored = yield from stored_turn(session, turn)
        if not growing and (stored.results or stored.chunks is not None):
            has_answer = bool(found) and found[-1].get("role") == "assistant"
            growing = AssistantMessages(found.pop() if has_answer else None)
        if growing:
            growing.add_results(stored.results)
        is_shown = not turn.is_running or stored.is_paused or with_running
        if growing and stored.chunks is not None:
            yield from _apply(stored.chunks if is_shown else [], turn.id, growing)
            continue
        found += growing.messages if growing else []
        growing = None
        found += [stored.user] if stored.user else []
        if is_shown:
            found += (
                map(_without_approvals, stored.answer)
                if for_endpoint and stored.is_imported
                else stored.answer
            )
    return [*found, *growing.messages] if growing else found


def _stored_turn(session: str, turn: FoldedTurn) -> Pausable[StoredTurn]:
    entries = yield from as_if_revised(turn.id, without_own_revisions(turn.entries, AI_SDK_META))
    prompt, encoder = prompt_params_in(entries), ChunkEncoder(turn.id, session, stored=True)
    chunks, paused_at = yield from encode_stored_turn(encoder, entries)
    chunks += encoder.close_text()
    yield from _apply([] if continues_message(turn) else chunks, turn.id, answer := AssistantMessages())
    return StoredTurn(
        page_tools.results_in_prompt(prompt),
        user_message(turn.id, prompt),
        answer.messages,
        chunks if continues_message(turn) else None,
        bool(paused_at),
        encoder.is_from_route,
        any(chunk["type"] == WHOLE_MESSAGE for chunk in chunks),
    )


def _apply(chunks: Events, turn: int, answer: AssistantMessages) -> Pausable[None]:
    # The chunks were made without the earlier turns, which have the id of their message.
    fallback_id = assistant_id(turn) if answer.has_id else None
    for chunk in chunks:
        answer.apply(
            chunk | {"messageId": None} if fallback_id and chunk.get("messageId") == fallback_id else chunk
        )
        yield


def _without_approvals(message: Object) -> Object:
    """A route runs a tool that it finds approved. An imported approval may be old, or made up."""
    parts = objects_in(message.get("parts"))
    for place, part in enumerate(parts):
        if "approval" in part and part.get("state") not in _FINAL_STATES:  # The SDK goes by `approval` alone.
            approval = {"approved": False, "reason": "The chat was imported before this call had run."}
            parts[place] = part | {
                "state": "output-denied",
                "approval": object_or_empty(part.get("approval")) | approval,
            }
    return message | {"parts": parts}
