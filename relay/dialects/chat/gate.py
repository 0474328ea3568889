"""Decides where a chat response ends when the agent asks for permission or input.

The response has to end so that the page can show the question, while the turn keeps waiting. But an agent may
send several requests in a row, and nothing marks the last one. So the gate holds entries back from the first
pending request on. If every request gets its answer, the entries are let through. Otherwise the response ends
just after the last pending request, so that this request's offset says exactly what the client has.
"""

from collections.abc import Collection, Iterable

from relay.dialects.chat.encoder import Events, TurnEncoder
from relay.protocol import frames, jsontext, turns
from relay.protocol.pausable import Pausable
from relay.protocol.reads.entries import Entry


class RequestGate:
    def __init__(self, methods: Collection[str]) -> None:
        """Only requests with one of these methods close the gate."""
        self.pending: dict[str, int] = {}
        """The offset of each request that has no answer, by the request's id."""
        self._methods, self._held = methods, list[Entry]()

    def add(self, entry: Entry, *, hold: bool = True) -> list[Entry]:
        """Take the turn's next entry, and return the entries that may be encoded now."""
        if entry.mark == turns.ASK:
            if jsontext.string(frames.split(entry.frame).method) in self._methods:
                self.pending[frames.request_key(entry.frame)] = int(entry.position)
        elif entry.mark == turns.ANSWER:
            self.pending.pop(frames.request_key(entry.frame), None)
        elif entry.mark == turns.END:
            self.pending.clear()
        self._held.append(entry)
        if self.pending and hold:
            return []
        ready, self._held = self._held, []
        return ready

    def release(self) -> list[Entry]:
        """The held entries through the last pending request, for a response that ends there."""
        last = max(self.pending.values(), default=0)
        return [entry for entry in self._held if entry.position <= last]

    def is_pending(self, entry: Entry) -> bool:
        return entry.position in self.pending.values()


def encode_stored_turn(
    encoder: TurnEncoder, entries: Iterable[Entry], *, is_gated: bool = True
) -> Pausable[tuple[Events, int]]:
    """The events that a response would have, and the offset of the request where it would end, or 0."""
    gate, events = RequestGate(encoder.answerable_methods if is_gated else ()), Events()
    for entry in (rest := iter(entries)):
        for ready in gate.add(entry):
            events += encoder.encode(ready)
            yield
        if entry.mark == turns.END:
            break
    for held in gate.release():
        events += encoder.encode(held, is_pending=gate.is_pending(held))
        yield
    for later in rest:  # A gap after the ending may have taken whole turns, and the next one's prompt.
        events += encoder.encode_gap(int(later.prev), int(later.position)) if later.mark == turns.HOLE else []
        yield
    return events, max(gate.pending.values(), default=0)
