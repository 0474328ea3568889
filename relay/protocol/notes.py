"""The few members that the relay reads out of a frame's content: titles, parents and usage.

Arguments are JSON text, and may hold anything.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import Raw

from relay.protocol import jsontext
from relay.protocol.offsets import MAX_OFFSET
from relay.protocol.turns import Note

TITLE_CHARS, OPENING_CHARS = 500, 80
TOKENS = (
    "totalTokens",
    "inputTokens",
    "outputTokens",
    "thoughtTokens",
    "cachedReadTokens",
    "cachedWriteTokens",
)

_MOST_TOKENS = 10**12
_SUBJECT_CHARS = 1000


def of_prompt(params: Raw) -> Note:
    """A prompt's first words, parent turn and sender, for the Lua scripts, which never parse JSON."""
    members = jsontext.members(params)
    title = _opening(jsontext.items(members.get("prompt", b"")))
    parent = _number(jsontext.at(members, "_meta", "relay", "parent"), MAX_OFFSET)
    subject = jsontext.string(jsontext.at(members, "_meta", "relay", "sub"))
    return Note(title=title, parent=parent, subject=subject and subject[:_SUBJECT_CHARS])


def of_revision(params: Raw) -> Note | None:
    """A session's title may be the start of a prompt, and must then follow that prompt's revisions."""
    members = {name: value for name, value in jsontext.members(params).items() if bytes(value) != b"null"}
    is_withdrawn = bytes(members.get("withdrawn", b"")) == b"true"
    if bytes(members.get("prompt", b"")) != b"true" or not (is_withdrawn or "content" in members):
        return None
    if not (turn := _number(members.get("turn"), MAX_OFFSET)) and "turn" in members:
        return None
    title = None if is_withdrawn else _opening(jsontext.items(members["content"]) or [members["content"]])
    return Note(title=title, revises_prompt=turn or 0)


def of_info(params: Raw) -> Note:
    title = jsontext.at(jsontext.members(params), "update", "title")
    return Note(is_info=True, title=None if title is None else _text(title, TITLE_CHARS))


def of_ending(ending: Raw, *path: str) -> Note:
    return Note(usage=_tokens(ending, *path))


def of_suspension(request: bytes, lasts_ms: int) -> Note:
    return Note(usage=_tokens(request, "params", "_meta", "relay"), suspend_ms=lasts_ms)


def usage_in(frame: Any) -> dict[str, Any] | None:
    """Of a parsed ending, or of the request with which a turn was suspended."""
    homes = (("result",), ("error", "data"), ("params", "update"), ("params", "_meta", "relay"))
    found = (jsontext.member(frame, *home, "usage") for home in homes)
    return next((each for each in found if isinstance(each, dict)), None)


def named_counts(counts: Iterable[int]) -> dict[str, int]:
    """Counts of tokens that are in the order of `TOKENS`, by their names."""
    return dict(zip(TOKENS, counts, strict=False))


def decode_usage(text: str) -> dict[str, int]:
    """A session's state has its sums of tokens in the order of `TOKENS`, with spaces between them."""
    return named_counts(map(int, text.split()))


def encode_usage(usage: Mapping[str, int]) -> str:
    return " ".join(str(usage.get(name, 0)) for name in TOKENS) if usage else ""


def _opening(blocks: Sequence[Raw]) -> str | None:
    opening = ""
    for block in blocks[:OPENING_CHARS]:
        fields = jsontext.members(block)
        if jsontext.string(fields.get("type")) == "text" and len(opening) < OPENING_CHARS:
            opening = f"{opening} {_text(fields.get('text'), OPENING_CHARS)}".strip()
    return opening[:OPENING_CHARS] or None


def _tokens(text: bytes | Raw, *path: str) -> list[int] | None:
    """`path` leads to the object that has the `usage`."""
    usage = jsontext.members(jsontext.at(jsontext.members(text), *path, "usage") or b"")
    return [_number(usage.get(name), _MOST_TOKENS) or 0 for name in TOKENS] if usage else None


def _number(value: Raw | None, most: int) -> int | None:
    digits = bytes(value) if value and len(value) < 17 else b""
    return int(digits) if digits.isdigit() and int(digits) <= most else None


def _text(value: Raw | None, chars: int) -> str:
    if not value or memoryview(value)[0] != ord('"'):
        return ""
    text: str = jsontext.loads(bytes(value))
    return jsontext.well_formed(text.lstrip()[: chars + 1])[:chars]
