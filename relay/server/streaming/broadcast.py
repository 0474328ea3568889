"""The fast path of fan-out, for readers that are caught up and get the same bytes.

Such readers form a group with one position. A batch then costs one encoding and one write for each socket,
and no reader's task wakes. A reader leaves its group when its socket is full or anything else needs its task.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from relay.protocol.offsets import Position
from relay.protocol.reads.entries import Batch, Encoder

MAX_WRITE_BYTES = 16 * 1024
"""A reader that stalls holds about three writes of this size in its buffers, which no budget counts."""

Write = Callable[[bytes], None]


class WireFormat(NamedTuple):
    """How a batch becomes the bytes for a socket. Readers with equal formats can share a group."""

    encode: Encoder
    wrap: Callable[[bytes], bytes]
    """Adds the transport's framing, which depends on the version of HTTP."""
    has_state: bool = False
    """Whether `encode` counts what it is given, so that no equal one's bytes can stand in for its own."""


class Subscriber(Protocol):
    """What a feed calls on each of its readers. None of these methods blocks."""

    def offer(self, batch: Batch, now: float) -> int:
        """Take a new batch. Returns the number of bytes that went straight to the socket."""

    def recheck(self) -> None:
        """Read the session again, because it has changed in another way than by new entries."""

    def leave_group(self) -> None:
        """If the subscriber is in a group, take over the group's position and leave."""


def can_send_directly(batch: Batch) -> bool:
    """Whether the batch fits in one write, and holds nothing that could end a stream."""
    return batch.plain and batch.size <= MAX_WRITE_BYTES


class BroadcastGroup:
    __slots__ = ("format", "last_frame_at", "members", "position")

    def __init__(self, format: WireFormat, position: Position, now: float) -> None:
        self.format, self.position, self.last_frame_at = format, position, now
        self.members: dict[Subscriber, Write] = {}

    def send(self, batch: Batch, now: float) -> int:
        """Returns how many bytes each member got. After 0, the caller must offer each member the batch."""
        encode, wrap, has_state = self.format
        if batch.prev != self.position or not can_send_directly(batch):
            return 0
        if not (data := encode(batch.entries) if has_state else batch.encoded(encode)):
            return 0
        # The position moves first, because a member whose socket fills up leaves in the middle of the write.
        self.position, self.last_frame_at, wrapped = batch.last, now, wrap(data)
        for write in [*self.members.values()]:
            try:  # noqa: SIM105 (`suppress` would cost more than the write)
                write(wrapped)
            except RuntimeError:  # uvloop has closed the socket, and is about to report that.
                pass
        return len(data)

    def dissolve(self) -> list[Subscriber]:
        """Make every member leave, and return them."""
        members = [*self.members]
        for member in members:
            member.leave_group()
        return members
