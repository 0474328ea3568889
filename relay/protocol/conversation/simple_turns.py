"""Reads the text of the commonest kind of turn in a tenth of the time that the fold takes.

Such a turn is a prompt of text, one message of text and an ending. A notice may come before the message,
as when the agent was given only the last turns. Tests hold the result equal to the fold's.
"""

from typing import Literal, NamedTuple

import msgspec

from relay.protocol import turns
from relay.protocol.conversation import placeholders
from relay.protocol.conversation.folded import FoldedTurn


class SimpleTurn(NamedTuple):
    prompt: str
    """Its blocks have a blank line between them."""
    answer: str
    message_id: str | None


class _Text(msgspec.Struct, gc=False):
    type: Literal["text"]
    text: str


class _PromptParams(msgspec.Struct, gc=False):
    prompt: list[_Text]


class _Prompt(msgspec.Struct, gc=False):
    params: _PromptParams


class _Update(msgspec.Struct, gc=False, rename="camel"):
    session_update: Literal["agent_message_chunk"]
    content: _Text
    message_id: str | None = None


class _AnswerParams(msgspec.Struct, gc=False, rename="camel", forbid_unknown_fields=True):
    """A sub-agent's frame has a `_meta` too, and so does not pass for one of these."""

    session_id: str
    update: _Update


class _Answer(msgspec.Struct, gc=False):
    params: _AnswerParams


class _NoticeUpdate(msgspec.Struct, gc=False, rename="camel"):
    session_update: Literal["notice"]


class _NoticeParams(msgspec.Struct, gc=False):
    update: _NoticeUpdate


class _Notice(msgspec.Struct, gc=False):
    params: _NoticeParams


_decode_notice = msgspec.json.Decoder(_Notice).decode
_MARKS = (turns.PROMPT, turns.CONTENT, turns.END)
_decode_prompt, _decode_answer = msgspec.json.Decoder(_Prompt).decode, msgspec.json.Decoder(_Answer).decode


def simple_turn(turn: FoldedTurn) -> SimpleTurn | None:
    """None for any other turn."""
    if len(turn.entries) not in (3, 4):
        return None
    start, *notices, said, ending = turn.entries
    if (start.mark, said.mark, ending.mark) != _MARKS:
        return None
    try:
        for notice in notices:
            _decode_notice(notice.frame)
        blocks, update = _decode_prompt(start.frame).params.prompt, _decode_answer(said.frame).params.update
    except (msgspec.DecodeError, UnicodeError):
        return None
    prompt, answer = "\n\n".join([block.text for block in blocks]), update.content.text
    if not (prompt and answer) or placeholders.is_in(answer):
        return None
    return SimpleTurn(prompt, answer, update.message_id)
