"""Placeholders, which stand in a folded turn for the long strings that stay in the log.

A prompt with a PDF has 13 MB of base64 in one string. The folded turn has a short placeholder there, which
names the frame's offset and the string's hash. Code that makes messages of a turn passes it along like any
other string. When the result is written out as JSON, `split` finds each placeholder, and the caller puts
the string in its place. So only a reader who is sent the PDF pays for it, one frame at a time.

A placeholder begins with a random token that no user ever sees, so no user's text can pass for one.
"""

import base64
import hashlib
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from relay.protocol import jsontext
from relay.protocol.offsets import Position, decode_position, encode_position
from relay.protocol.reads.entries import Entry

LONG_CHARS = 8 * 1024
"""A string of this length or more is left in the log."""
TOKEN = secrets.token_hex(12)
_LOST = b"[This content is no longer in the log.]"
_DIGEST_CHARS = 24

# A tool's input is JSON inside a JSON string. The backslashes before the quote show how deep that goes.
_FIELDS = r'"([\d-]+)\.([0-9a-f]{24})\.(\d+)\.([\w-]*);'
_IN_TEXT, _IN_JSON = re.compile(TOKEN + _FIELDS), re.compile(rf"{TOKEN}(\\+){_FIELDS}".encode())
_LONG_RUN = re.compile(rb'"[^"]{%d}' % LONG_CHARS)


class Placeholder(NamedTuple):
    position: Position
    digest: bytes
    charset: str
    """If this is set, the placeholder stands for the base64 of the string's bytes in that charset."""
    depth: int
    """How many times the string is escaped at this place."""

    def fill(self, strings: Mapping[bytes, memoryview]) -> memoryview:
        """The JSON text to write here, given the `index` of the frame's long strings."""
        escaped = strings.get(self.digest, memoryview(_LOST))
        if self.charset:
            text = jsontext.well_formed(jsontext.loads(b"".join([b'"', escaped, b'"'])))
            return memoryview(base64.b64encode(text.encode(self.charset, "replace")))
        for _ in range(self.depth - 1):
            escaped = memoryview(bytes(escaped).replace(b"\\", b"\\\\").replace(b'"', b'\\"'))
        return escaped


class StringReplacer:
    """Replaces the long strings of one turn. Equal strings get equal placeholders, and so compare equal."""

    def __init__(self) -> None:
        self._first_seen: dict[str, Position] = {}

    def remember(self, frame: bytes) -> None:
        """Take note of the placeholders that a frame was given earlier."""
        if is_in(frame):
            for found in _IN_JSON.finditer(frame):
                self._first_seen.setdefault(found[3].decode(), decode_position(found[2]))

    def replace(self, frame: bytes, position: Position) -> bytes:
        if len(frame) < LONG_CHARS or not _may_have_long_string(frame):
            return frame
        message = jsontext.loads(frame)
        # The fold compares an agent's echo with the prompt's text, so that text has to stay.
        prompt = jsontext.member(message, "params", "prompt")
        kept = {id(block) for block in prompt if _is_text(block)} if isinstance(prompt, list) else set()
        places = [(holder, key) for holder, key in _places(message) if id(holder) not in kept]
        for holder, key in places:
            digest = _digest(holder[key])
            at = encode_position(self._first_seen.setdefault(digest, position)).decode()
            holder[key] = f'{TOKEN}"{at}.{digest}.{len(holder[key])}.;'
        return jsontext.dumps(message) if places else frame


def is_in(data: bytes | str) -> bool:
    return TOKEN in data if isinstance(data, str) else TOKEN.encode() in data


def split(data: bytes) -> Iterator[memoryview | Placeholder]:
    """JSON text as its placeholders and the text between them."""
    view, start = memoryview(data), 0
    for found in _IN_JSON.finditer(data):
        yield view[start : found.start()]
        depth = len(found[1]).bit_length()
        yield Placeholder(decode_position(found[2]), found[3], found[5].decode(), depth)
        start = found.end()
    yield view[start:]


def long_strings(entries: Sequence[Entry], /) -> bytes:
    """A line for each long string of these frames: its hash, and the string as JSON.

    This is an `Encoder`, so that the readers of one large frame share the result.
    """
    strings = [holder[key] for entry in entries for holder, key in _places(jsontext.loads(entry.frame))]
    return b"".join(
        part for each in strings for part in (_digest(each).encode(), jsontext.dumps(each), b"\n")
    )


def index(lines: bytes) -> dict[bytes, memoryview]:
    """The escaped text of each of the `long_strings`, by its hash."""
    found, start = {}, 0
    while (end := lines.find(b"\n", start)) >= 0:
        found[lines[start : start + _DIGEST_CHARS]] = memoryview(lines)[start + _DIGEST_CHARS + 1 : end - 1]
        start = end + 1
    return found


def as_base64(text: str, charset: str) -> str | None:
    """If the text is a placeholder, one that stands for the base64 of that text."""
    return f"{text[:-1]}{charset};" if _IN_TEXT.fullmatch(text) else None


def full_length(text: str) -> int:
    """The length that the text has once its placeholders are filled."""
    return len(text) + sum(int(found[3]) - len(found[0]) for found in _IN_TEXT.finditer(text))


def equal(whole: object, folded: object) -> bool:
    """Whether two JSON values are the same, where the second may have placeholders."""
    if isinstance(whole, dict) and isinstance(folded, dict):
        return whole.keys() == folded.keys() and all(equal(whole[key], folded[key]) for key in whole)
    if isinstance(whole, list) and isinstance(folded, list):
        return len(whole) == len(folded) and all(map(equal, whole, folded))
    if isinstance(whole, str) and isinstance(folded, str) and (found := _IN_TEXT.fullmatch(folded)):
        return bool(whole == folded) or (
            not found[4] and len(whole) == int(found[3]) and _digest(whole) == found[2]
        )
    return whole == folded


def _may_have_long_string(frame: bytes) -> bool:
    """A large state has many short strings, and this rules it out in a tenth of the time of parsing it."""
    return _LONG_RUN.search(frame.replace(b'\\"', b"__")) is not None


def _places(value: object) -> list[tuple[Any, Any]]:
    """Each long string's object and key, or its array and index."""
    found, unvisited = [], [value]
    while unvisited:
        holder = unvisited.pop()
        assert isinstance(holder, dict | list)
        for key, member in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if isinstance(member, dict | list):
                unvisited.append(member)
            elif isinstance(member, str) and len(member) >= LONG_CHARS:
                found.append((holder, key))
    return found


def _is_text(block: object) -> bool:
    return isinstance(block, dict) and block.get("type") == "text"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:_DIGEST_CHARS]
