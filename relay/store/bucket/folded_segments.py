"""The object beside each segment that holds the segment's entries as folded turns. No I/O.

It is a function of the segment alone, so it is never out of date. Its form is private, and may change: an
object that is missing, damaged or of another version is made again from its segment.
"""

import zlib
from collections.abc import Sequence

import msgspec

from relay.protocol.conversation.folded import VERSION, PackedTurn, fold_entries
from relay.protocol.pausable import Pausable
from relay.protocol.reads.entries import Entry

_decode = msgspec.msgpack.Decoder(list[PackedTurn]).decode


def fold(after: int, entries: Sequence[Entry]) -> Pausable[bytes]:
    packed = []
    for turn in (yield from fold_entries(after, entries)):
        packed.append((yield from turn.pack()))
    body = msgspec.msgpack.encode(packed)
    return _checksum(body) + body


def parse(data: bytes) -> list[PackedTurn] | None:
    """None if the object is damaged or of another version."""
    return _decode(data[4:]) if data[:4] == _checksum(data[4:]) else None


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body, VERSION).to_bytes(4)
