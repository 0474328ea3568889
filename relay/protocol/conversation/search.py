"""The rules of search: which text of a turn counts, when it has a word, and the snippet that shows that.

A word matches anywhere in the text, even inside a longer word. Chinese and Japanese put no spaces between
words, so nothing else would find theirs.
"""

import unicodedata
from bisect import bisect_right
from collections.abc import Sequence

from relay.protocol import turns
from relay.protocol.conversation.fold import Conversation
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.items import MessageItem
from relay.protocol.conversation.simple_turns import simple_turn
from relay.protocol.errors import RelayError
from relay.protocol.jsontext import well_formed
from relay.protocol.pausable import Pausable

MAX_QUERY_CHARS, MAX_WORDS = 200, 10
_CHARS_BEFORE, _CHARS_AFTER = 40, 120
_WINDOW_CHARS = 4096
_OVERLAP_CHARS = 4 * MAX_QUERY_CHARS


def normalized(text: str) -> bytes:
    """The text in one letter case and one Unicode form, as UTF-8. That is what is compared."""
    if text.isascii():
        return text.encode().lower()
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    # Turkish has an i with a dot and one without, and pairs them with capitals in another way.
    return (
        folded.replace("i\N{COMBINING DOT ABOVE}", "i")
        .replace("\N{LATIN SMALL LETTER DOTLESS I}", "i")
        .encode()
    )


def words_of(query: str) -> list[bytes]:
    """The query's words, normalized. The longest is first, since a scan for it is fastest."""
    if len(query) > MAX_QUERY_CHARS:
        raise RelayError("bad_request", f'"q" may have {MAX_QUERY_CHARS} characters')
    words = dict.fromkeys(normalized(" ".join(well_formed(query).split())).split())
    if len(words) > MAX_WORDS:
        raise RelayError("bad_request", f'"q" may have {MAX_WORDS} words')
    return sorted(words, key=len, reverse=True)


def text_of(turn: FoldedTurn) -> Pausable[str]:
    """What the user and the agent have written. It may have placeholders.

    Thoughts, tool calls, attachments and sub-agents are left out.
    """
    if simple := simple_turn(turn):
        return f"{simple.prompt}\n\n{simple.answer}"
    conversation = Conversation()
    for entry in turn.entries:
        if entry.mark not in (turns.HOLE, turns.INVALID):
            conversation.add_entry(entry)
        yield
    messages = (item for item in conversation.items if isinstance(item, MessageItem))
    return well_formed("\n\n".join(item.text for item in messages if item.type != "thought" and item.text))


def snippet(text: str, words: Sequence[bytes]) -> Pausable[str]:
    """One line of the text, around the first of the words that it has, or else its start."""
    place = 0
    for word in words:
        if (found := (yield from _place_of(word, text))) is not None:
            place = found
            break
    start, end = max(0, place - _CHARS_BEFORE), place + _CHARS_AFTER
    return "…" * (start > 0) + " ".join(text[start:end].split()) + "…" * (end < len(text))


def _place_of(word: bytes, text: str) -> Pausable[int | None]:
    for start in range(0, len(text), _WINDOW_CHARS):
        window = text[start : start + _WINDOW_CHARS + _OVERLAP_CHARS]
        if (at := normalized(window).find(word)) >= 0:
            return start + _place_before_normalizing(at, window)
        yield
    return None


def _place_before_normalizing(at: int, text: str) -> int:
    """Normalizing changes lengths, as from ß to ss."""
    if text.isascii():
        return at
    return bisect_right(range(len(text) + 1), at, key=lambda end: len(normalized(text[:end]))) - 1
