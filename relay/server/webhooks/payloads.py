"""What a webhook says. No I/O. docs/reference/webhooks.md describes the members."""

import hashlib

import msgspec

from relay.protocol.notes import named_counts
from relay.protocol.offsets import timestamp
from relay.store import events


def bodies_of(entry: events.LifecycleEntry) -> list[str]:
    """A body depends only on the change's record, so a change that is published twice gives the same."""
    bodies = []
    for event in entry.change.events:
        if found := _describe(event, entry.change.pool or None):
            data = {"sessionId": entry.session, **found[1]}
            body = {"type": found[0], "timestamp": timestamp(entry.change.time_ms), "data": data}
            bodies.append(msgspec.json.encode(body).decode())
    return bodies


def id_of(body: bytes) -> str:
    """Every replica derives the same id from a body, on every attempt."""
    return "msg_" + hashlib.sha256(body).hexdigest()[:32]


def facts_of(body: bytes) -> dict[str, object]:
    """What the log says of a webhook, which is enough to look up what the receiver has missed."""
    found = msgspec.json.decode(body)
    facts = {"id": id_of(body), "type": found["type"], "timestamp": found["timestamp"]}
    turn = found["data"].get("turn")
    return facts | {"session": found["data"]["sessionId"]} | ({"turn": turn} if turn else {})


def _describe(event: events.Event, agent: str | None) -> tuple[str, dict[str, object]] | None:
    match event:
        case events.SessionCreated():
            return "session.created", {"agent": agent}
        case events.SessionDeleted() | events.SessionExpired():
            return "session.deleted", {"expired": isinstance(event, events.SessionExpired)}
        case events.TurnEnded():
            return "turn.ended", {
                "agent": agent,
                "turn": event.turn,
                "outcome": event.outcome,
                "subject": event.subject,
                "usage": named_counts(event.usage) or None,
            }
        case events.RequestOpened():
            return "request.opened", {"agent": agent, "turn": event.turn, "offset": event.offset}
        case events.RequestAnswered():
            return "request.answered", {"agent": agent, "turn": event.turn, "offset": event.offset}
        case events.FeedbackGiven():
            return "feedback.given", {
                "agent": agent,
                "turn": event.turn,
                "subject": event.subject,
                "rating": event.rating,
            }
    return None
