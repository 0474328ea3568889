"""What a frame means for its session's turn.

Python gives each frame a mark; the append script folds the marks and never parses JSON. `Ledger` has
the same rules for bare sessions, whose turn state is read off their frames.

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

MAX_PENDING = 1000
"""Of the agent's requests. One more is refused."""
MAX_CALLS = 64
"""Of the client's unanswered requests. Past it, the oldest is forgotten."""
