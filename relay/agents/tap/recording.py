"""Which messages between an ACP client and its agent belong in a log, and in which session's.

From the agent: updates, permission requests, elicitations with their completions, and a prompt's response.
From the client: prompts, cancels and successful answers. All else is left out, so credentials (in
`initialize`, `authenticate` and `session/new`) and file and terminal calls never reach the log.
"""

import hashlib
import re

import msgspec

from relay.agents import wire
from relay.protocol import elicitations, frames, jsontext, sub_agents, turns
from relay.protocol.turns import MarkedFrame

_REPLAYS = ("session/load", "session/resume")
_MOST_CHILDREN = 100_000
_NOT_IN_NAMES = re.compile(r"[%/{}*\s\x00-\x1f\x7f-\x9f]")


class TappedFrame(msgspec.Struct):
    session: str
    """The agent's own id for the session."""
    frame: MarkedFrame
    replay: int = 0
    """If the agent is replaying history for a load or a resume, this numbers the replay. Otherwise, 0."""


class Recorder:
    """Responses name no session, and each side numbers its own requests, so both directions are tracked."""

    def __init__(self) -> None:
        self._prompts: dict[str, tuple[str, bool]] = {}
        self._running: set[str] = set()
        self._agent_requests: dict[str, TappedFrame] = {}
        self._elicitations: dict[str | None, str] = {}
        """The session of each request to open a URL, by the id that its completion will name."""
        self._loads: dict[str, tuple[str, int]] = {}
        self._replays = 0
        self._roots: dict[str, str] = {}
        """For each announced sub-agent, the session in whose log its frames belong."""
        self._last_sent: str | None = None
        """The client's last request. An error with no id is assumed to answer it."""

    def other_line_from_client(self) -> None:
        """The client sent a line that is no frame, so an error with no id may be about that line instead."""
        self._last_sent = None

    def from_client(self, frame: MarkedFrame) -> list[TappedFrame]:
        message, method, session = _split(frame)
        if method is not None:
            self._last_sent = frames.request_key(frame.data) if message.id else None
        else:
            asked = self._agent_requests.pop(frames.request_key(frame.data), None)
            return [TappedFrame(asked.session, frame)] if asked and frame.mark == turns.ANSWER else []
        if session and method in _REPLAYS and message.id:
            self._replays += 1
            self._loads[frames.request_key(frame.data)] = (session, self._replays)
        if session and frame.mark == turns.PROMPT:
            self._prompts[frame.key] = (session, session in self._running)
            self._running.add(session)
        if session in self._roots and frame.mark == turns.CANCEL:
            return [TappedFrame(self._roots[session], sub_agents.flagged(frame))]
        return [TappedFrame(session, frame)] if session and frame.mark in (turns.PROMPT, turns.CANCEL) else []

    def from_agent(self, frame: MarkedFrame) -> list[TappedFrame]:
        if (record := self._from_agent(frame)) is None:
            return []
        if not record.replay and record.frame.mark in (turns.RUNNING, turns.END):
            (self._running.add if frame.mark == turns.RUNNING else self._running.discard)(record.session)
            if _split(frame)[1] is None:
                return [record, *self._start_queued(record.session)]
        return [record]

    def _note_child(self, child: str, root: str) -> None:
        self._roots[child] = root
        if len(self._roots) > _MOST_CHILDREN:
            del self._roots[next(iter(self._roots))]

    def _start_queued(self, session: str) -> list[TappedFrame]:
        """Start the turn of a prompt that came during the last one. A v1 agent sends no frame to say so."""
        for key, (prompted, _) in self._prompts.items():
            if prompted == session:
                self._prompts[key] = (session, False)
                self._running.add(session)
                return [TappedFrame(session, frames.from_dict(frames.running(session)))]
        return []

    def _from_agent(self, frame: MarkedFrame) -> TappedFrame | None:
        message, method, session = _split(frame)
        if method is None:
            key = frames.request_key(frame.data)
            if self._last_sent and frames.is_stray_error(frame):
                key = self._last_sent
            self._loads.pop(key, None)
            session, during_turn = self._prompts.pop(key, (None, False))
            # The refusal of a second prompt would read as the end of the first one's turn.
            refused = during_turn and session in self._running and frames.is_error(message)
            return TappedFrame(session, frame) if session and not refused else None
        if session in self._roots:
            session, frame = self._roots[session], sub_agents.flagged(frame)
        if session and (child := sub_agents.announced_by(frame)) not in (None, session):
            self._note_child(str(child), session)
        if session and method in wire.CANCELLED_RESULTS:
            self._agent_requests[frame.key] = TappedFrame(session, frame)
            if (elicitation := _elicitation_id(frame)) is not None:
                self._elicitations[elicitation] = session
            return TappedFrame(session, frame)
        if method == elicitations.COMPLETION:
            session = self._elicitations.pop(_elicitation_id(frame), None)
            return TappedFrame(session, frame) if session else None
        if method == wire.WITHDRAWAL and (asked := self._agent_requests.pop(wire.withdrawn_key(frame), None)):
            return TappedFrame(asked.session, wire.cancelled_reply(asked.frame.data))
        if session and method == "session/update":
            replay = next((number for loaded, number in self._loads.values() if loaded == session), 0)
            return TappedFrame(session, frame, replay)
        return None


def _split(frame: MarkedFrame) -> tuple[frames.RawFrame, str | None, str | None]:
    message = frames.split(frame.data)
    if not message.method:
        return message, None, None
    return (
        message,
        jsontext.string(message.method),
        jsontext.string(jsontext.members(message.params).get("sessionId")),
    )


def _elicitation_id(frame: MarkedFrame) -> str | None:
    return elicitations.id_in(jsontext.loads(frame.data).get("params"))


def session_name(prefix: str, session: str) -> str:
    """An agent's id may be any string. What a session id cannot hold is percent-encoded."""
    name = prefix + _NOT_IN_NAMES.sub(lambda match: "".join(f"%{b:02X}" for b in match[0].encode()), session)
    return name if len(name) <= 200 else f"{name[:183]}~{hashlib.sha256(name.encode()).hexdigest()[:16]}"
