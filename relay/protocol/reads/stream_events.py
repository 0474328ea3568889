"""The events that a subscription yields and a dialect encodes. They say nothing of SSE."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from relay.protocol.offsets import Position
from relay.protocol.reads.entries import Batch, Entry, Session


class Frames(msgspec.Struct):
    """Consecutive entries of the log."""

    entries: Sequence[Entry]
    batch: Batch | None = None
    """The batch that holds the entries, if other readers share it. A batch keeps what was encoded from it."""
    after: Position = 0
    """The position before them. Joined text does not have it."""


class Live(msgspec.Struct):
    """History has been sent, and `session` is the state at its end."""

    position: Position
    session: Session


class Gap(msgspec.Struct):
    """The entries in this range are gone."""

    after: Position
    through: Position


class Reset(msgspec.Struct):
    """The reader's cursor is not in the log, so the log follows from its start."""

    cursor: Position = 0


class Invalid(msgspec.Struct):
    """An entry that was written with plain XADD is not a frame."""

    position: Position
    reason: str


class End(msgspec.Struct):
    """The last event of a stream that is complete."""

    reason: str
    position: Position = 0
    """The reader's position after the events before this one."""


class Retry(msgspec.Struct):
    """The last event of a stream that stops early. The client should connect again."""

    reason: str
    detail: str
    position: Position = 0


Event = Frames | Live | Gap | Reset | Invalid | End | Retry
"""An event of one session's stream."""


class SessionChange(msgspec.Struct, gc=False):
    """The present state of a session in the list."""

    cursor: int
    """Where a client can resume after this event and miss nothing."""
    session: str
    document: bytes | None
    """The session's document as JSON, or None if the session is gone."""


class SessionsChanged(msgspec.Struct):
    changes: list[SessionChange]


class ListMarker(msgspec.Struct):
    """`live` follows the backlog, `reset` asks the client to list again, and `cursor` only moves it on."""

    kind: Literal["live", "reset", "cursor"]
    cursor: int


ListEvent = SessionsChanged | ListMarker | End | Retry
"""An event of the stream of the list of sessions."""
