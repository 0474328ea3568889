"""The events of further chunks of one text, for a group of readers who have got to the same event."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from relay.dialects.openai.output import KEPT_BYTES


def delta_event(head: bytes, delta: bytes, number: int) -> bytes:
    return b'%b,"delta":%b,"sequence_number":%d}\n\n' % (head, delta, number)


@dataclass(slots=True, unsafe_hash=True)
class DeltaSerializer:
    """Two are equal if they start at the same event. A reader that leaves takes over the count and text."""

    head: bytes
    number_before: int
    count: int = field(default=0, compare=False)
    escaped: bytearray = field(default_factory=bytearray, compare=False)
    """The text as JSON has it. It stops growing once it is longer than any reader keeps."""

    def serialize(self, deltas: Sequence[bytes]) -> bytes:
        parts = []
        for delta in deltas:
            if len(self.escaped) <= KEPT_BYTES:
                self.escaped += delta[1:-1]
            self.count += 1
            parts.append(delta_event(self.head, delta, self.number_before + self.count))
        return b"".join(parts)
