"""How a stream is encoded for each kind of client, with no I/O. A dialect is a module or a folder here."""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

from relay.protocol.offsets import Position, encode_position
from relay.protocol.reads.entries import Encoder, Piece

HEARTBEAT = b": heartbeat\n\n"

_Event = TypeVar("_Event", contravariant=True)


class Dialect(Protocol[_Event]):
    """Turns a subscription's events into the bytes of one response.

    The dialect writes whole SSE events, so it chooses their names and ids. It does not decide what is read:
    the subscription does, and each event carries its position. A dialect may still have state of its own. A
    chat dialect, for example, knows its client's cursor, and drops the events that the client already has.
    """

    name: str
    """The dialect's name in the replica's log."""
    finished: bool
    """A dialect sets this to end the response after the bytes that it has just returned."""

    def opening(self) -> bytes:
        """The first bytes of the response."""

    def encode(self, events: Sequence[_Event]) -> Iterable[Piece]:
        """The bytes for these events. The caller writes all of them.

        The caller may serve other streams between two pieces, so a dialect with much to do yields often.
        """

    def shared_encoder(self) -> Encoder | None:
        """A pure function that encodes the next live batches in place of `encode`, or None.

        Readers with equal functions share the encoded bytes, and the dialect never sees those batches. The
        function is not given a turn's ending, and it returns no bytes for a batch that needs `encode`.
        """


def sse_event(data: bytes, *, name: str | None = None, id: Position | None = None) -> bytes:
    """One SSE event. `data` must have no line break."""
    id_line = b"" if id is None else b"id: %b\n" % encode_position(id)
    name_line = b"" if name is None else b"event: %b\n" % name.encode()
    return b"%b%bdata: %b\n\n" % (id_line, name_line, data)
