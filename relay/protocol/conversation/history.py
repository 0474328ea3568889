"""Folded turns as the messages of a conversation, in the text form that a model can be given."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple
from urllib.parse import quote, unquote

import msgspec

from relay.protocol import files, turns
from relay.protocol.conversation import placeholders
from relay.protocol.conversation.fold import Conversation
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.items import EndingItem, Item, MessageItem, ToolItem, child_of_item
from relay.protocol.conversation.simple_turns import simple_turn
from relay.protocol.jsontext import member, well_formed
from relay.protocol.pausable import Pausable

ATTACHMENT_SCHEME = "attachment:"
"""Begins the `uri` of a file that a chat client has attached. The file's name follows."""

_ROLES = {"user": "user", "agent": "assistant"}
_GENERATED_ID = re.compile(r"~[\w-]{8}")
_BREAK = "\n\n"
_NEVER_TEXT = re.compile(r"image/(?!svg)|audio/|application/pdf")

UPLOAD = re.compile(rf"{placeholders.TOKEN} upload (\S+) ([0-9a-f]+) (\S*);")
"""Stands for an uploaded file that may be text. It has the file's session, its id and its quoted name."""


def is_generated_id(message_id: object) -> bool:
    """Whether a `Turn` generated this message id. Such an id adds nothing to the order of the frames."""
    return isinstance(message_id, str) and _GENERATED_ID.fullmatch(message_id) is not None


class Exchange(msgspec.Struct, frozen=True, gc=False):
    """What the user said and what the agent then said. Either may be empty. History is cut between these."""

    prompt: str
    answer: str
    chars: int
    """Their length once their placeholders are filled, not counting the text of uploaded files."""
    is_plain: bool = True
    """Whether they have no placeholders and no uploads."""


class Selection(NamedTuple):
    exchanges: list[Exchange]
    is_whole: bool


def select(path: Sequence[FoldedTurn], max_chars: int, *, tools: bool) -> Pausable[Selection]:
    """The newest exchanges that fit in `max_chars`, and at least one. They may have placeholders.

    With `tools`, each tool call's title is a line of the agent's answer.
    """
    newest_first: list[Exchange] = []
    chars, name = 0, ("history", tools)
    for turn in reversed(path):
        exchanges = turn.kept_view(name) or (yield from turn.view(name, partial(_exchanges, turn, tools)))
        for exchange in reversed(exchanges):
            if newest_first and chars + exchange.chars > max_chars:
                return Selection(newest_first[::-1], False)
            newest_first.append(exchange)
            chars += exchange.chars
    return Selection(newest_first[::-1], chars <= max_chars)


def as_messages(exchanges: Sequence[Exchange], max_chars: int) -> list[dict[str, str]]:
    """Roles alternate, since several model APIs insist on that.

    Of a single exchange that is too long, the end of its prompt and the end of its answer are kept.
    """
    if len(exchanges) == 1:
        prompt, answer = exchanges[0].prompt, exchanges[0].answer
        prompt = _end_of(prompt, max_chars - min(len(answer), max_chars // 2))
        exchanges = [Exchange(prompt, _end_of(answer, max_chars - len(prompt)), max_chars)]
    runs: list[tuple[str, list[str]]] = []
    for exchange in exchanges:
        for role, text in (("user", exchange.prompt), ("assistant", exchange.answer)):
            if text and (not runs or runs[-1][0] != role):
                runs.append((role, [text]))
            elif text:
                runs[-1][1].append(text)
    return [{"role": role, "content": "".join(texts).lstrip("\n")} for role, texts in runs]


def text_of(blocks: Iterable[object], separator: str = _BREAK) -> str:
    """The text of ACP content blocks. A block with none is named in brackets."""
    texts = []
    for block in blocks:
        text = member(block, "text") if member(block, "type") == "text" else member(block, "resource", "text")
        texts.append(text if isinstance(text, str) else f"[{_name_of(block)}]")
    return separator.join(texts)


def _prompt_text(blocks: Iterable[object]) -> str:
    return _BREAK.join(_upload(block) or text_of([block]) for block in blocks)


def _upload(block: object) -> str | None:
    link = files.parse_url(member(block, "uri")) if member(block, "type") == "resource_link" else None
    if link is None or _NEVER_TEXT.match(str(member(block, "mimeType"))):
        return None
    names = (quote(well_formed(str(each)), safe="") for each in (link.session, link.file_id, _name_of(block)))
    return f"{placeholders.TOKEN} upload {' '.join(names)};"


def _length_of(texts: Iterable[str]) -> int:
    return sum(placeholders.full_length(UPLOAD.sub("", text)) for text in texts)


def _name_of(block: object) -> object:
    if files.parse_url(member(block, "uri")) and member(block, "name"):
        return member(block, "name")
    uri = member(block, "resource", "uri")
    name = unquote(uri.removeprefix(ATTACHMENT_SCHEME)) if isinstance(uri, str) else None
    return member(block, "_meta", "filename") or member(block, "uri") or name or member(block, "type")


def _exchanges(turn: FoldedTurn, tools: bool) -> Pausable[tuple[Exchange, ...]]:
    """A turn whose start is trimmed has no exchanges."""
    if not turn.has_start:
        return ()
    if (simple := simple_turn(turn)) is None:
        return tuple((yield from _exchanges_by_fold(turn, tools)))
    has_own_id = simple.message_id is not None and not is_generated_id(simple.message_id)
    prompt, answer = _BREAK + simple.prompt, _BREAK + simple.answer if has_own_id else simple.answer
    return (Exchange(prompt, answer, len(prompt) + len(answer)),)


def _exchanges_by_fold(turn: FoldedTurn, tools: bool) -> Pausable[list[Exchange]]:
    conversation, prompts = Conversation(), dict[str, str]()
    for entry in turn.entries:
        if entry.mark not in (turns.HOLE, turns.INVALID):
            item, blocks, *_ = conversation.add_entry(entry)
            if item and entry.mark == turns.PROMPT:  # The agent may reword the item later.
                prompts[item.key] = _prompt_text(blocks)
        yield
    for item in conversation.items:
        if isinstance(item, MessageItem) and item.revised:
            prompts[item.key] = _prompt_text(item.content)
    pairs: list[tuple[list[str], list[str]]] = []
    for role, text in _paragraphs(conversation.items, prompts, tools):
        if not pairs or (role == "user" and pairs[-1][1]):
            pairs.append(([], []))
        pairs[-1][role == "assistant"].append(text)
    texts = [(well_formed("".join(prompt)), well_formed("".join(answer))) for prompt, answer in pairs]
    return [Exchange(*pair, _length_of(pair), not any(map(placeholders.is_in, pair))) for pair in texts]


def _paragraphs(items: Sequence[Item], prompts: dict[str, str], tools: bool) -> Iterable[tuple[str, str]]:
    """Each role and text. A text begins with a break unless it only continues the one before it."""
    last_id: object = None
    needs_break = True
    for item in items:
        role, text, message_id = "assistant", "", None
        if item.key in prompts:
            role, text, needs_break = "user", prompts[item.key], True
        elif child_of_item(item) is not None:
            continue
        elif isinstance(item, ToolItem | EndingItem):
            is_named = tools and isinstance(item, ToolItem) and item.title
            text, needs_break = f"[Tool call: {getattr(item, 'title', '')}]" if is_named else "", True
        elif isinstance(item, MessageItem) and item.type in _ROLES and not (item.type == "user" and prompts):
            # A user's message in a prompted turn is only the agent's rewording of the prompt.
            role, text = _ROLES[item.type], text_of(item.content, "")
            message_id = None if is_generated_id(item.message_id) else item.message_id
        if text:
            yield role, _BREAK + text if needs_break or message_id != last_id else text
            last_id, needs_break = message_id, isinstance(item, ToolItem)


def _end_of(text: str, chars: int) -> str:
    return text[-chars:] if chars > 0 else ""
