"""A session's turn and open requests, folded from its frames. store/log/turns.lua states the same rules.

Each side numbers its own requests, and a response does not say whose it answers. One that either side could
have sent answers the client's open call, or else the agent's pending request. An error ends the turn if it
has the id of the turn's prompt, or matches neither.
"""

from relay.protocol import turns
from relay.protocol.frames import Frame
from relay.protocol.offsets import Position


class Ledger:
    __slots__ = ("_calls", "ending", "pending", "prompt", "turn")

    def __init__(self, turn: int = 0) -> None:
        self.turn = turn
        """In the form that `turns` describes."""
        self.pending: dict[str, Position] = {}
        """The agent's unanswered requests, by id."""
        self.ending: Position | None = None
        self.prompt = ""
        self._calls: dict[str, turns.Mark] = {}

    def fold(self, frame: Frame, position: Position) -> turns.Mark:
        """Move past a frame of a writer that does not announce its turns. Returns the mark of its entry."""
        mark, key = self._resolve(frame)
        if self.turn <= 0 and mark in (turns.PROMPT, turns.RUNNING, turns.CONTENT):
            self.turn, self.prompt = int(position), key
            self._calls.pop(key, None)
        elif mark == turns.END:
            return self._finish(position)
        elif mark == turns.ASK:
            self.pending.pop(key, None)
            self.pending[key] = position
        elif mark == turns.ANSWER:
            self.pending.pop(key, None)
        elif key and (mark == turns.CLIENT or (mark == turns.PROMPT and self.prompt)):
            self._calls.pop(key, None)
            self._calls[key] = mark
            if len(self._calls) > turns.MAX_CALLS:
                del self._calls[next(iter(self._calls))]
        elif mark == turns.OTHER:
            self._calls.pop(key, None)
        return mark

    def _resolve(self, frame: Frame) -> tuple[turns.Mark, str]:
        if frame.id and not (frame.mark == turns.END and frame.id == self.prompt):
            if frame.id in self._calls:
                return turns.OTHER, frame.id
            if frame.id in self.pending:
                return turns.ANSWER, frame.id
        return frame.mark, frame.key

    def _finish(self, position: Position) -> turns.Mark:
        self.pending.clear()
        if self.turn <= 0:
            return turns.OTHER
        # A prompt that came during this turn may be the next one's.
        self._calls = {key: mark for key, mark in self._calls.items() if mark != turns.PROMPT}
        self.turn, self.prompt, self.ending = -self.turn, "", position
        return turns.END
