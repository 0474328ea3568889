"""What a frame means for its session's turn and its open requests.

Python gives each frame a mark; store/log/turns.lua folds the marks and never parses JSON. `TurnTracker` has
the same rules, for bare sessions and for clients, whose turn state is read off their frames.

A session has one turn at a time, whose id is the offset of its first entry. `Phase` says where that turn
stands, and `TRANSITIONS` how that may change. An entry stores the turn as one number: the id while the turn
is open, minus the id once it has ended, and 0 before the first. So every entry leads to the last turn's start
without a scan.

Each side numbers its own requests, and a response does not say whose it answers. One that either side could
have sent answers the client's open call, or else the agent's pending request. An error ends the turn if it
has the id of the turn's prompt, or matches neither.
"""

from enum import StrEnum
from typing import Final

import msgspec

from relay.protocol.offsets import Position


class Phase(StrEnum):
    IDLE = "idle"
    """No turn is open."""
    WAITING = "waiting"
    """The turn waits for a worker: for its first, or for one to resume it or to try it again."""
    RUNNING = "running"
    SUSPENDED = "suspended"
    """The turn has no worker, and waits for a person to answer its requests."""


# The scripts are given this table, and make no other move.
TRANSITIONS: Final = {
    Phase.IDLE: {"prompt": Phase.WAITING, "start": Phase.RUNNING},
    Phase.WAITING: {"claim": Phase.RUNNING, "end": Phase.IDLE},
    Phase.RUNNING: {"suspend": Phase.SUSPENDED, "retry": Phase.WAITING, "end": Phase.IDLE},
    Phase.SUSPENDED: {"answer": Phase.WAITING, "end": Phase.IDLE},
}

Mark = bytes

PROMPT: Final = b"p"  # starts a turn
RUNNING: Final = b"s"  # starts a turn
CONTENT: Final = b"u"  # starts a turn, if its writer does not announce them
END: Final = b"e"  # on an entry, only if it did end a turn
ASK: Final = b"a"
ANSWER: Final = b"r"
CANCEL: Final = b"c"
CLIENT: Final = b"k"  # any other frame from the client
OTHER: Final = b"o"
HOLE: Final = b"h"  # an entry that stands for frames its writer lost
INVALID: Final = b"x"  # a bare entry that is no frame; never stored

STARTS: Final = (PROMPT, RUNNING)
FROM_CLIENT: Final = (PROMPT, ANSWER, CANCEL, CLIENT)

MAX_PENDING = 1000
"""Of the agent's requests. One more is refused."""
MAX_QUEUED = 16
MAX_FORKS = 10_000
MAX_FRAMES = 1_000_000
"""Of one session in Redis. With that many, and nowhere for them to go, it takes no new turn."""
MAX_STEPS, MAX_STEP_BYTES, MAX_STEPS_BYTES = 5000, 2**20, 16 * 2**20
"""Of one turn: its steps, the JSON of one result, and all that is stored of its steps."""
MAX_CALLS = 64
"""Of the client's unanswered requests. Past it, the oldest is forgotten."""


class Note(msgspec.Struct, gc=False, omit_defaults=True):
    """What a frame means for its session besides its mark. Few frames have one."""

    is_info: bool = False
    """Whether it is about the session and not a turn, so that anyone may append it at any time."""
    title: str | None = None
    """The agent's title; empty to take it back. Of a prompt or its revision, the first words."""
    revises_prompt: int | None = None
    """The turn whose prompt it revises. 0 stands for the running turn."""
    parent: int | None = None
    """The turn that a prompt follows, if it names one."""
    usage: list[int] | None = None
    """The turn's tokens at its ending or suspension, in the order of `notes.TOKENS`."""
    subject: str | None = None
    """Who has sent a prompt."""
    is_echo: bool = False
    """Whether it is the user's words, which an agent says back."""
    suspend_ms: int = 0
    """With this request, its writer suspends the turn for up to so long."""
    is_child: bool = False
    """Whether it is a sub-agent's update or notification, which starts no turn."""
    announces: str | None = None
    """The session of the sub-agent that it announces."""


class MarkedFrame(msgspec.Struct, gc=False):
    data: bytes
    mark: Mark
    key: str = ""
    """The JSON id of a request or a response. For an ending, its reason, one of `frames.OUTCOMES`."""
    id: str = ""
    """The JSON id of a response that either side could have sent. The open requests decide its mark."""
    note: Note | None = None


class TurnTracker:
    __slots__ = ("_calls", "ending", "pending", "prompt", "turn")

    def __init__(self, turn: int = 0) -> None:
        self.turn = turn
        self.pending: dict[str, Position] = {}
        """The agent's unanswered requests, by id."""
        self.ending: Position | None = None
        self.prompt = ""
        self._calls: dict[str, Mark] = {}

    def fold(self, frame: MarkedFrame, position: Position) -> Mark:
        """Move past a frame of a writer that does not announce its turns. Returns the mark of its entry."""
        mark, key = self.resolve(frame)
        if self.turn <= 0 and (
            mark in STARTS or (mark == CONTENT and not (frame.note and frame.note.is_child))
        ):
            self.turn, self.prompt = int(position), key
            self._calls.pop(key, None)
        elif mark == END:
            return self._finish(position)
        elif mark == ASK:
            self.pending.pop(key, None)
            self.pending[key] = position
        elif mark == ANSWER:
            self.pending.pop(key, None)
        elif key and (mark == CLIENT or (mark == PROMPT and self.prompt)):
            self._calls.pop(key, None)
            self._calls[key] = mark
            if len(self._calls) > MAX_CALLS:
                del self._calls[next(iter(self._calls))]
        elif mark == OTHER:
            self._calls.pop(key, None)
        return mark

    def resolve(self, frame: MarkedFrame) -> tuple[Mark, str]:
        """The frame's mark and key, given the open requests."""
        if frame.id and not (frame.mark == END and frame.id == self.prompt):
            if frame.id in self._calls:
                return OTHER, frame.id
            if frame.id in self.pending:
                return ANSWER, frame.id
        return frame.mark, frame.key

    def _finish(self, position: Position) -> Mark:
        self.pending.clear()
        if self.turn <= 0:
            return OTHER
        # A prompt that came during this turn may be the next one's.
        self._calls = {key: mark for key, mark in self._calls.items() if mark != PROMPT}
        self.turn, self.prompt, self.ending = -self.turn, "", position
        return END
