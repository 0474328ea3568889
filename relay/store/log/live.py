"""What the append script publishes on a session's channel."""

from relay.protocol import turns
from relay.protocol.entries import Batch, Entry
from relay.protocol.offsets import unspell


def parse_message(message: bytes) -> tuple[Batch, float | None] | None:
    """The batch in a live message and the seconds until its turn is due. None for a mere ring."""
    head, *lines = message.split(b"\n")
    if not lines:
        return None
    try:
        prev_text, due_ms = head.split(b" ")[:2]
        prev = unspell(prev_text)
        entries: list[Entry] = []
        for line in lines:
            offset, turn, mark, frame = line.split(b" ", 3)
            entry = Entry(int(offset), frame, int(turn), mark)
            if mark == turns.PROMPT:
                entry.prev = entries[-1].position if entries else prev
            entries.append(entry)
        return Batch(prev, entries), None if due_ms == b"-" else int(due_ms) / 1000
    except ValueError:  # from a release that we do not know; the log will tell
        return None
