"""The native dialect: a frame is an unnamed event, and everything else is a named one."""

import random
from collections.abc import Sequence
from typing import Any, Protocol

import msgspec

from relay.protocol.entries import Batch, Entry
from relay.protocol.offsets import MAX_OFFSET, Position, spell
from relay.protocol.reading import End, Event, Frames, Gap, Invalid, Live, Reset, Retry

HEARTBEAT = b": heartbeat\n\n"


class Dialect(Protocol):
    """An encoder on top of the one read path."""

    name: str
    finished: bool
    """Set by a dialect that cannot go on after what it has just encoded."""

    def opening(self) -> bytes: ...

    def encode(self, events: Sequence[Event]) -> bytes: ...

    def shared(self, batch: Batch) -> bytes:
        """A plain batch, from bytes that all its readers share."""


class Native:
    __slots__ = ()
    name = "native"
    finished = False

    def opening(self) -> bytes:
        # Jittered, so that the readers of a dead replica do not all come back at once.
        return b"retry: %d\n\n" % random.randint(250, 1000)

    def encode(self, events: Sequence[Event]) -> bytes:
        return b"".join([_event(event) for event in events])

    def shared(self, batch: Batch) -> bytes:
        return batch.encoded(_frames)


def _frames(entries: Sequence[Entry]) -> bytes:
    return b"".join(
        [
            b"id: %d\ndata: %b\n\n" % (at, entry.frame)
            if type(at := entry.position) is int and at <= MAX_OFFSET
            else b"id: %b\ndata: %b\n\n" % (spell(at), entry.frame)
            for entry in entries
        ]
    )


def _event(event: Event) -> bytes:
    match event:
        case Frames(entries):
            return _frames(entries)
        case Live(position, session):
            pending = [msgspec.Raw(frame) for frame in session.pending]
            return _named("live", position, offset=int(position), running=session.turn > 0, pending=pending)
        case Gap(after, through):
            return _named("gap", through, after=int(after), through=int(through))
        case Reset():
            return _named("reset", 0)
        case Invalid(position, reason):
            return _named("invalid", position, offset=int(position), reason=reason)
        case End(reason):
            return _named("end", None, reason=reason)
        case Retry(reason, detail):
            # Another replica is ready for a drained reader at once, but a limit needs time to clear.
            delay = random.randint(50, 500) if reason == "draining" else random.randint(2000, 6000)
            return b": %b\nretry: %d\n\n" % (detail.encode(), delay)


def _named(name: str, position: Position | None, **fields: Any) -> bytes:
    head = b"" if position is None else b"id: %b\n" % spell(position)
    return b"%bevent: %b\ndata: %b\n\n" % (head, name.encode(), msgspec.json.encode({"type": name, **fields}))
