"""JSON handled as text, so that numbers, escapes and key order come out as they went in.

JavaScript agents write a lone surrogate escape when a chunk splits an emoji, and msgspec refuses those. So a
frame is taken apart with the functions here, and never with msgspec directly. All of them take and return
ordinary JSON text.

Nothing here makes an object for each token of a whole text, which could take fifty times its size.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from itertools import accumulate
from typing import Any, TypeVar

import msgspec

from relay.protocol.errors import RelayError

_T = TypeVar("_T")

_SURROGATES = re.compile(rb"\\u[dD](?:([89abAB]..\\u[dD][c-fC-F])|[89a-fA-F])[0-9a-fA-F]{2}")
"""A lone one, or with group 1 a pair."""
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_BRACKET = re.compile(rb"[][{}]")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'[]{},"'))
_STEP = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))
_SLICE_BYTES = 64 * 1024
_MAX_VALUES = 100_000  # A prompt's blocks and a reply's members each become an object.
# Clients that use str.splitlines() take these for line ends.
_LINE_BREAKS = [(c.encode(), b"\\u%04x" % ord(c)) for c in "\x85\u2028\u2029"]


def decoder(kind: type[_T]) -> Callable[[bytes | msgspec.Raw], _T]:
    """Like msgspec's, but the `Raw` values of `kind`, and whatever it skips, may hold lone surrogates.

    One in a string or a key that has to be decoded still raises msgspec.DecodeError.
    """
    strict = msgspec.json.Decoder(kind).decode

    def decode(text: bytes | msgspec.Raw) -> _T:
        try:
            return strict(text)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            if (masked := _mask(text)) is None:
                raise
        try:
            value = strict(masked)
        except UnicodeDecodeError:
            raise msgspec.DecodeError("a string has half of a surrogate pair") from None
        masked[:] = bytes(text)  # Each `Raw` is a view of this buffer, so this unmasks them all.
        return value

    return decode


def _mask(text: bytes | msgspec.Raw) -> bytearray | None:
    """A copy in which the backslash of each lone surrogate escape is 0xFF, or None if there is none.

    UTF-8 never holds that byte, and msgspec passes over it in any string that it need not decode.
    """
    if not _SURROGATES.search(text):
        return None
    masked = bytearray(text)
    for escape in _SURROGATES.finditer(masked.replace(b"\\\\", b"  ")):  # An escaped backslash starts none.
        if not escape[1]:
            masked[escape.start()] = 0xFF
    return masked


_members, _items = decoder(dict[str, msgspec.Raw]), decoder(list[msgspec.Raw])


def without_bom(data: bytes) -> bytes:
    """Bytes that are not UTF-8 stay, so that the parser can say where they are."""
    return data.removeprefix(b"\xef\xbb\xbf")


def parse_object(
    data: bytes, depth: int, what: str = "the body", *, nulls: bool = False
) -> dict[str, msgspec.Raw]:
    """The members of a JSON object that a client sent, still as text. No body is an empty object.

    A member that is null counts as absent, unless `nulls` is set.
    """
    try:
        text = data if data.isascii() else data.decode("utf-8-sig").encode()  # This spares two copies.
        line = one_line(b"{}" if not text or text.isspace() else text)
        if _more_values_than(line, _MAX_VALUES):
            raise RelayError("too_large", f"{what} has more than {_MAX_VALUES} JSON values")
        if deeper_than(line, depth):
            raise RecursionError
        found = _members(line)
    except UnicodeDecodeError:
        raise RelayError("bad_request", f"{what} is not UTF-8") from None
    except RecursionError:
        raise RelayError(
            "bad_request", f"{what} is nested deeper than {depth} levels (--max-depth)"
        ) from None
    except msgspec.DecodeError as error:
        raise RelayError("bad_request", f"{what} is not a JSON object: {error}") from None
    return {
        name: value for name, value in found.items() if nulls or len(value) != 4 or bytes(value) != b"null"
    }


def one_line(text: bytes) -> bytes:
    """The same JSON without whitespace between tokens or anything like a line end. It must be UTF-8."""
    try:
        line = msgspec.json.format(text, indent=-1)
    except msgspec.DecodeError:
        if (masked := _mask(text)) is None:
            raise
        line = msgspec.json.format(masked, indent=-1).replace(b"\xff", b"\\")
    if not line.isascii():
        for character, escape in _LINE_BREAKS:
            line = line.replace(character, escape)
    return line


def deeper_than(text: bytes, limit: int) -> bool:
    if text.count(b"[") + text.count(b"{") <= limit:
        return False
    steps = (_STEP[bracket] for marks in _punctuation(text) for bracket in marks.replace(b",", b""))
    return max(accumulate(steps), default=0) > limit


def _more_values_than(text: bytes, limit: int) -> bool:
    return text.count(b",") >= limit and sum(marks.count(b",") for marks in _punctuation(text)) >= limit


def unclosed_brackets(text: bytes) -> int:
    """How many more brackets it opens than it closes."""
    if not _BRACKET.search(text):
        return 0
    marks = b"".join(_punctuation(text))
    return marks.count(b"{") + marks.count(b"[") - marks.count(b"}") - marks.count(b"]")


def _punctuation(text: bytes) -> Iterator[bytes]:
    """The brackets and commas of valid JSON, without those in its strings, a slice at a time."""
    marks = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_PUNCTUATION)
    in_string = 0
    for start in range(0, len(marks), _SLICE_BYTES):
        parts = marks[start : start + _SLICE_BYTES].split(b'"')
        yield b"".join(parts[in_string::2])
        in_string = (in_string + len(parts) - 1) % 2


def is_string(text: bytes) -> bool:
    return _STRING.fullmatch(text) is not None


def members(text: bytes | msgspec.Raw) -> dict[str, msgspec.Raw]:
    """The members of a JSON object, still as text. Anything else has none."""
    try:
        return _members(text)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return {}


def at(found: Mapping[str, msgspec.Raw], first: str, *path: str) -> msgspec.Raw | None:
    """What lies at that path, below an object's `members`."""
    value = found.get(first)
    for name in path:
        value = members(value or b"").get(name)
    return value


def items(text: bytes | msgspec.Raw) -> list[msgspec.Raw]:
    """The items of a JSON array, still as text. Anything else has none."""
    try:
        return _items(text)
    except msgspec.DecodeError:
        return []


def string(text: bytes | msgspec.Raw | None) -> str | None:
    """The value of a JSON string. Anything else has none, nor has a string with a lone surrogate."""
    try:
        return None if text is None else msgspec.json.decode(text, type=str)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def well_formed(text: str) -> str:
    """Chunks may split an emoji. This joins the halves, and replaces one that has no other."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def to_ascii(text: bytes) -> bytes:
    if text.isascii():
        return text
    return _NOT_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], text.decode()).encode()


def loads(text: str | bytes | msgspec.Raw) -> Any:
    """Any stored frame as Python values. An integer too long for `int` to read becomes a Decimal."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError):  # The slower parser takes lone surrogates and any number.
        return json.loads(text if isinstance(text, str) else bytes(text), parse_int=_integer)


def _integer(digits: str) -> int | Decimal:
    try:
        return int(digits)
    except ValueError:
        return Decimal(digits)


def member(value: object, *path: str) -> Any:
    """A member of nested objects, or None. Frames are never validated, so anything may be missing."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def picked(members: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """The members with these names, including any that is null."""
    return {name: members[name] for name in names if name in members}


def without(members: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """The members that have none of these names."""
    return {name: value for name, value in members.items() if name not in names}


def non_null(members: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """The members with these names, except any that is null."""
    return {name: members[name] for name in names if members.get(name) is not None}


def plain(value: Any) -> dict[str, Any]:
    """A mapping, or a Pydantic model with the field names that it has on the wire, as a dict."""
    if isinstance(value, Mapping):
        return dict(value)
    if not hasattr(value, "model_dump"):
        raise TypeError(f"{type(value).__name__} cannot be written as JSON")
    return dict(value.model_dump(mode="json", by_alias=True, exclude_none=True))


strict_dumps = msgspec.json.Encoder(enc_hook=plain, decimal_format="number").encode
"""Unlike `dumps`, this raises UnicodeEncodeError for a lone surrogate."""


def raw(value: object) -> msgspec.Raw:
    """The value as JSON text, to be put in a frame."""
    return msgspec.Raw(dumps(value))


def as_text(value: object) -> str:
    return value if isinstance(value, str) else dumps(value).decode()


def dumps(value: Any) -> bytes:
    try:
        return strict_dumps(value)
    except UnicodeEncodeError:  # a lone surrogate
        return json.dumps(value, separators=(",", ":"), default=_to_builtins).encode()


def _to_builtins(value: object) -> Any:
    return msgspec.to_builtins(value) if isinstance(value, msgspec.Struct) else plain(value)
