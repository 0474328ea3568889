"""Entry ID MS-SEQ is offset MS * 1000 + SEQ.

The append script never writes a SEQ over 999, but a bare XADD can. Such an entry lies between two
offsets, so its position is a fraction: it sorts correctly, and `int()` gives its millisecond's last offset.
"""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from fractions import Fraction

import msgspec

from relay.protocol.errors import RelayError

Position = int | Fraction

MAX_OFFSET = 2**53 - 1  # JavaScript and Lua hold it exactly
LAST_MS = 253_402_300_799_999  # the year 9999; a bare entry's ID may be anything
_EPOCH = datetime.fromtimestamp(0, UTC).replace(tzinfo=None)
_ID_RANGE = 2**64
_CURSOR = re.compile(r"([0-9]{1,20})(?:-([0-9]{1,20}))?")


def from_entry_id(entry_id: bytes) -> Position:
    ms, _, seq = entry_id.partition(b"-")
    return _position(int(ms), int(seq))


def offsets_of(entry_ids: Sequence[bytes]) -> list[int] | None:
    """The offsets of a page's entry IDs, or None if any ID is not an offset, as after a bare XADD.

    Parsing the IDs as one JSON array takes half the time of calling `int()` on each.
    """
    numbers = msgspec.json.decode(b"[%b]" % b",".join(entry_ids).replace(b"-", b","))
    sequences = numbers[1::2]
    offsets = [ms * 1000 + seq for ms, seq in zip(numbers[::2], sequences, strict=True)]
    return offsets if max(sequences) < 1000 and offsets[-1] <= MAX_OFFSET else None


def _position(ms: int, seq: int) -> Position:
    if seq < 1000:
        return ms * 1000 + seq
    return ms * 1000 + 999 + Fraction(seq - 999, _ID_RANGE)


def to_entry_id(position: Position) -> bytes:
    offset = int(position)
    ms, seq = divmod(offset, 1000)
    return b"%d-%d" % (ms, seq + int((position - offset) * _ID_RANGE))


def encode_position(position: Position) -> bytes:
    """A position as an SSE id: its offset if that is exact, otherwise its entry ID."""
    if type(position) is int and position <= MAX_OFFSET:
        return b"%d" % position
    return to_entry_id(position)


def decode_position(text: bytes) -> Position:
    return int(text) if text.isdigit() else from_entry_id(text)


def timestamp(ms: int) -> str:
    seconds, rest = divmod(min(ms, LAST_MS), 1000)
    return f"{(_EPOCH + timedelta(0, seconds)).isoformat()}.{rest:03}Z"


def moment_of(ms: int) -> datetime:
    return _EPOCH.replace(tzinfo=UTC) + timedelta(milliseconds=min(ms, LAST_MS))


def epoch_ms(moment: datetime) -> int:
    return (moment - _EPOCH.replace(tzinfo=UTC)) // timedelta(milliseconds=1)


def parse_cursor(text: str, name: str) -> Position:
    """Read an offset or an entry ID that a client gave as `name`."""
    if match := _CURSOR.fullmatch(text):
        first = int(match[1])
        if match[2] is None and first <= MAX_OFFSET:
            return first
        # Redis refuses to read after the very last ID.
        if match[2] is not None and first < _ID_RANGE - 1 and int(match[2]) < _ID_RANGE:
            return _position(first, int(match[2]))
    raise RelayError("bad_request", f"{name} must be an offset below 2^53 or an entry ID, not {text[:40]!r}")
