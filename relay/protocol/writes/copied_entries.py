"""The rules for entries that come from another log, as those of a copy and of an export do. No I/O."""

from relay.protocol import frames, jsontext, turns
from relay.protocol.offsets import MAX_OFFSET
from relay.protocol.reads.entries import Entry
from relay.protocol.turns import MarkedFrame


class WholeOffsets:
    """Gives each entry a whole offset of its own.

    Only a bare XADD makes entries that have none: those past sequence 999 of a millisecond. Such an entry
    gets the next free offset, and so does each that it pushes along.
    """

    def __init__(self) -> None:
        self.last = 0
        self._turn = (0, 0)
        """The last turn's id in the source, and its id here."""

    def renumber(self, entry: Entry) -> tuple[int, int]:
        """The entry's offset and its turn."""
        given = int(entry.position)
        self.last = given if self.last < given <= MAX_OFFSET else self.last + 1
        if (turn := abs(entry.turn)) != self._turn[0]:
            self._turn = turn, self.last if turn == given else turn
        return self.last, self._turn[1] if entry.turn > 0 else -self._turn[1]


def marked_as(mark: turns.Mark, data: bytes, limits: frames.Limits = frames.NO_LIMITS) -> MarkedFrame:
    """A checked frame with the mark that its log gave it, which depends on the frames before it."""
    if mark in (turns.HOLE, turns.INVALID):
        return MarkedFrame(data, mark)
    frame = frames.parse(data, limits)
    frame.mark = mark
    return frame


def cancelled_ending(turn: int, prompt_id: str) -> MarkedFrame:
    """The ending for a turn that was running. No worker has it here, and no approval may run a tool again."""
    request_id = jsontext.loads(prompt_id) if prompt_id else turn
    return frames.from_dict({"jsonrpc": "2.0", "id": request_id, "result": {"stopReason": "cancelled"}})
