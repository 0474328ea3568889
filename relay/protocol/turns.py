"""What a frame means for its session's turn.

Python gives each frame a mark; the append script folds the marks and never parses JSON. `fold` states
the same rule for bare sessions, whose turn state is read off their frames.

A turn is kept as one number: its id (the offset of its first entry) while it runs, minus that id once
it has ended, and 0 before the first. So every entry leads to the last turn's start without a scan.
"""

from typing import Final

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

FROM_CLIENT: Final = (PROMPT, ANSWER, CANCEL, CLIENT)


def fold(turn: int, mark: Mark, offset: int, *, announced: bool = False) -> tuple[int, Mark]:
    """The turn after a frame, and the mark of its entry."""
    if mark == END:
        return (-turn, END) if turn > 0 else (turn, OTHER)
    if turn <= 0 and (mark in (PROMPT, RUNNING) or (mark == CONTENT and not announced)):
        return offset, mark
    return turn, mark
