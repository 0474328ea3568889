"""The lifecycle events. No I/O.

A write to a session gives one `Change`, with the events in the order in which they happened. No event has
anything that a user or an agent said. Times in `_us` are microseconds.
"""

from typing import Literal, NamedTuple

import msgspec


class _Event(msgspec.Struct, tag_field="type", omit_defaults=True, gc=False):
    pass


class SessionCreated(_Event, tag="session_created"):
    pass


class SessionUpdated(_Event, tag="session_updated"):
    """Its title, its metadata, its config or its queue of prompts has changed."""


class SessionClosed(_Event, tag="session_closed"):
    pass


class SessionDeleted(_Event, tag="session_deleted"):
    pass


class SessionExpired(_Event, tag="session_expired"):
    """Redis removes an expired session without notice, so the job `prune` reports this a moment later."""


class TurnStarted(_Event, tag="turn_started"):
    turn: int


class FirstContent(_Event, tag="first_content"):
    """The agent has said or done its first thing in a turn."""

    turn: int
    after_us: int
    """Since the turn's start, without the waits for a person."""


RetryCause = Literal["worker_lost", "drain_timeout", "hand_over"]


class TurnRetried(_Event, tag="turn_retried"):
    """The turn's worker is gone, and the turn waits for another."""

    turn: int
    attempt: int
    """The next worker's."""
    cause: RetryCause


class TurnEnded(_Event, tag="turn_ended"):
    turn: int
    outcome: str
    """One of `frames.OUTCOMES`."""
    duration_us: int
    person_wait_us: int = 0
    first_content_us: int | None = None
    usage: list[int] = []
    """Its tokens, in the order of `notes.TOKENS`."""
    subject: str | None = None
    """Who sent its prompt."""
    attempts: int = 1


class RequestOpened(_Event, tag="request_opened"):
    """The agent has asked for a permission or for input. A stdio agent can do that between turns."""

    offset: int
    turn: int | None = None


class RequestAnswered(_Event, tag="request_answered"):
    offset: int
    turn: int | None = None


class FeedbackGiven(_Event, tag="feedback_given"):
    """Somebody has rated a turn, or has taken a rating back. The comment is only in the session."""

    turn: int
    subject: str | None = None
    rating: Literal[1, -1] | None = None
    """None if the rating was taken back."""


class Action(_Event, tag="action"):
    """What a caller did with this change, for the audit record. The caller hands it to the write."""

    name: str
    subject: str | None = None
    facts: str = "{}"
    """A JSON object."""


class FramesStored(_Event, tag="frames_stored"):
    """The number of frames that one process has stored in a pool's sessions. Its change names no session."""

    count: int


class Failover(_Event, tag="failover"):
    """A Redis primary was replaced or restarted, so any session may differ. Its change names no session."""


class UnknownEvent(_Event, tag="unknown"):
    """Stands for an event of a newer release, which consumers pass over."""


Event = (
    SessionCreated
    | SessionUpdated
    | SessionClosed
    | SessionDeleted
    | SessionExpired
    | TurnStarted
    | FirstContent
    | TurnRetried
    | TurnEnded
    | RequestOpened
    | RequestAnswered
    | FeedbackGiven
    | Action
    | FramesStored
    | Failover
    | UnknownEvent
)


class Change(msgspec.Struct, omit_defaults=True, gc=False):
    time_ms: int
    events: list[Event]
    pool: str = ""
    turn: int | None = None
    """The turn that is open after the change."""
    queued: str | None = None
    """The id of a prompt that the change has queued."""
    wake_at_ms: int | None = None
    """When the scheduler must look at the session."""

    def has(self, kind: type[Event]) -> bool:
        return any(isinstance(event, kind) for event in self.events)

    @property
    def is_listed(self) -> bool:
        """Whether the list of sessions would show a difference."""
        unlisted = SessionExpired | FirstContent | FeedbackGiven | Action | FramesStored
        return any(not isinstance(event, unlisted) for event in self.events)


class LifecycleEntry(NamedTuple):
    """A change, as the stream has it."""

    offset: int
    session: str
    change: Change
    is_audited: bool
    """Whether the process that made the change has written its actions to the audit record."""


encode_change = msgspec.msgpack.Encoder().encode
_decode_known_change = msgspec.msgpack.Decoder(Change).decode


def decode_change(record: bytes) -> Change:
    """During an upgrade, a newer process may have made the record. Its other events still count."""
    try:
        return _decode_known_change(record)
    except msgspec.ValidationError:
        fields = msgspec.msgpack.decode(record)
        change = msgspec.convert(fields | {"events": []}, Change)
        change.events = [_known_or_not(event) for event in fields["events"]]
        return change


def _known_or_not(fields: object) -> Event:
    try:
        event: Event = msgspec.convert(fields, Event)
    except msgspec.ValidationError:
        return UnknownEvent()
    return event
