"""Which frames are a sub-agent's. No I/O.

ACP announces a sub-agent with a `subagent_update`, and its frames then have its own `sessionId`. A reader may
start after that announcement, so the relay does not leave this to readers: before such a frame is stored, it
gets the flag `params._meta.relay.child`. A writer may also set the flag itself. A frame with the flag starts
no turn, ends none, and is no part of the parent's answer.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence

import msgspec

from relay.protocol import frames, jsontext, turns
from relay.protocol.jsontext import member
from relay.protocol.pausable import Pausable
from relay.protocol.turns import MarkedFrame

MAX_KNOWN = 1000
"""Of a session's announced sub-agents. Past it, the oldest is forgotten."""

_HASH_CHARS = 12
_CACHED_SESSIONS = 500
_NEVER_A_CHILDS = (turns.PROMPT, turns.ANSWER, turns.CLIENT, turns.INVALID)


class SubAgents:
    """The sub-agents that a session has announced so far."""

    __slots__ = ("known",)

    def __init__(self, known: str = "") -> None:
        self.known = known
        """A hash of each one's session id and a space, oldest first. An id may have any length."""

    @property
    def version(self) -> str | None:
        return _hash(self.known) if self.known else None

    def attribute(self, frame: MarkedFrame) -> MarkedFrame:
        """Move past a frame. Returns it with the flag if it is an announced sub-agent's, or else as it is."""
        if self.known and (session := unflagged_session(frame)) and _hash(session) in self.known:
            frame = flagged(frame)
        if (child := announced_by(frame)) and _hash(child) not in self.known:
            self.known = f"{self.known}{_hash(child)} "[-MAX_KNOWN * (_HASH_CHARS + 1) :]
        return frame

    def attribute_all(self, batch: Sequence[MarkedFrame]) -> Pausable[list[MarkedFrame]]:
        attributed = []
        for frame in batch:
            attributed.append(self.attribute(frame))
            yield
        return attributed


class SubAgentCache:
    """`SubAgents.known` of the last sessions that had any, for a process that writes to many."""

    def __init__(self) -> None:
        self._known: OrderedDict[str, str] = OrderedDict()

    def get(self, session: str) -> str:
        return self._known.get(session, "")

    def put(self, session: str, known: str) -> None:
        self._known.pop(session, None)
        if known:
            self._known[session] = known
        if len(self._known) > _CACHED_SESSIONS:
            self._known.popitem(last=False)

    def attribute(self, session: str, frame: MarkedFrame) -> MarkedFrame:
        if session in self._known or announced_by(frame):
            frame = (sub_agents := SubAgents(self.get(session))).attribute(frame)
            self.put(session, sub_agents.known)
        return frame


def announced_by(frame: MarkedFrame) -> str | None:
    return frame.note.announces if frame.note else None


def is_from_sub_agent(frame: MarkedFrame) -> bool:
    return frame.note is not None and frame.note.is_child


def unflagged_session(frame: MarkedFrame) -> str | None:
    """The `sessionId` of a frame that has no flag, and is of a kind that a sub-agent could have."""
    if frame.mark in _NEVER_A_CHILDS or is_from_sub_agent(frame):
        return None
    return jsontext.string(jsontext.members(frames.split(frame.data).params).get("sessionId"))


def flagged(frame: MarkedFrame) -> MarkedFrame:
    """The frame with the flag, and with all else as it was written."""
    data = frames.with_relay_flag(frame.data, "child")
    if frame.mark == turns.ASK:  # Its note may suspend the turn.
        return msgspec.structs.replace(frame, data=data)
    return frames.parse(data, frames.NO_LIMITS)


def child_of(frame: object) -> str | None:
    """For a parsed frame that has the flag, the sub-agent's session."""
    if member(frame, "params", "_meta", "relay", "child") is not True:
        return None
    session = member(frame, "params", "sessionId")
    return session if isinstance(session, str) else ""


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:_HASH_CHARS]
