"""The native dialect: a frame is an unnamed event, and everything else is a named one."""

import random
from collections.abc import Sequence
from typing import Any

import msgspec

from relay.dialects import sse_event
from relay.protocol import turns
from relay.protocol.offsets import MAX_OFFSET, Position
from relay.protocol.reads.columns import Columns, marks_of
from relay.protocol.reads.entries import Borrowed, Encoder, Entry, Piece, Session, piece
from relay.protocol.reads.stream_events import (
    End,
    Event,
    Frames,
    Gap,
    Invalid,
    ListEvent,
    ListMarker,
    Live,
    Reset,
    Retry,
    SessionChange,
    SessionsChanged,
)


class Native:
    """Encodes a session's stream and the list's. It has no state, so one instance serves every reader."""

    __slots__ = ()
    name = "native"
    finished = False

    def opening(self) -> bytes:
        # The delay is random, so that the readers of a dead replica do not all come back at once.
        return b"retry: %d\n\n" % random.randint(250, 1000)

    def encode(self, events: Sequence[Event | ListEvent]) -> list[Piece]:
        return [each for event in events for each in _encode_event(event)]

    def shared_encoder(self) -> Encoder:
        return _encode_frames


def encode_retry(event: Retry) -> bytes:
    # Another replica is ready for a drained reader at once, but a limit needs time to clear.
    delay = random.randint(50, 500) if event.reason == "draining" else random.randint(2000, 6000)
    return b": %b\nretry: %d\n\n" % (event.detail.encode(), delay)


def _encode_event(event: Event | ListEvent) -> list[Piece]:
    match event:
        case Frames(entries, batch):
            return [piece(_encode_frames, entries, batch)]
        case Live(position, session):
            return _encode_live(position, session)
        case Gap(after, through):
            return [_named("gap", through, after=int(after), through=int(through))]
        case Reset():
            return [_named("reset", 0)]
        case Invalid(position, reason):
            return [_named("invalid", position, offset=int(position), reason=reason)]
        case End(reason):
            return [_named("end", None, reason=reason)]
        case Retry():
            return [encode_retry(event)]
        case SessionsChanged(changes):
            return [b"".join(map(_encode_change, changes))]
        case ListMarker(kind, cursor):
            return [_named(kind, cursor)]


def _encode_change(change: SessionChange) -> bytes:
    if change.document is None:
        return _named("removed", change.cursor, sessionId=change.session)
    return b"id: %d\nevent: session\ndata: %b\n\n" % (change.cursor, change.document)


def _encode_frames(entries: Sequence[Entry]) -> bytes:
    if isinstance(entries, Columns) and entries:
        return _encode_columns(entries)
    return b"".join(
        [
            # Nearly every entry takes this first branch, which saves the function calls of the second.
            b"id: %d\ndata: %b\n\n" % (at, entry.frame)
            if type(at := entry.position) is int and at <= MAX_OFFSET and entry.mark != turns.END
            else _turn_end_before(entry) + sse_event(entry.frame, id=at)
            for entry in entries
        ]
    )


def _encode_columns(page: Columns) -> bytes:
    """Gives the same bytes as the loop over entries, with no Python code running for each frame."""
    parts = [b"id: ", b"", b"\ndata: ", b"", b"\n\n"] * len(page)
    parts[1::5], parts[3::5] = msgspec.json.encode(page.positions)[1:-1].split(b","), page.frames
    marks, index = marks_of(page), -1
    while (index := marks.find(turns.END, index + 1)) >= 0:
        parts[5 * index] = _turn_end_before(page[index]) + b"id: "
    return b"".join(parts)


def _turn_end_before(entry: Entry) -> bytes:
    """The event which says that this entry ends its turn, or nothing for any other entry.

    The event comes before the frame and has no id. So wherever a connection is cut, a client that has the
    frame has the event too, and a client that lacks the frame gets both when it resumes.
    """
    if entry.mark != turns.END:
        return b""
    return _named("turn_end", None, turn=abs(entry.turn), offset=int(entry.position))


def _encode_live(position: Position, session: Session) -> list[Piece]:
    """The pending requests may be large, so they are separate pieces and are not copied into the event."""
    empty = _named("live", position, offset=int(position), running=bool(session.open_turn), pending=[])
    head, bracket, tail = empty.rpartition(b"]")
    pending: list[Piece] = []
    for frame in session.pending:
        pending += [b",", Borrowed(frame, session.shared) if session.shared else frame]
    return [head, *pending[1:], bracket + tail]


def _named(name: str, position: Position | None, **fields: Any) -> bytes:
    return sse_event(msgspec.json.encode({"type": name, **fields}), name=name, id=position)
