"""The dialect of every chat protocol: one turn as one response, in the events of a `TurnEncoder`.

Two SSE comments are for `resumingFetch`, and other clients ignore them. `: done` follows the last event of a
response. `: again` comes before an error that only means that this connection has to stop.
"""

from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from functools import partial
from typing import cast

import msgspec

from relay.dialects import HEARTBEAT
from relay.dialects.chat.encoder import Events, GroupSerializer, TurnEncoder
from relay.dialects.chat.gate import RequestGate
from relay.protocol import jsontext, turns
from relay.protocol.conversation import placeholders
from relay.protocol.offsets import Position, encode_position
from relay.protocol.pausable import Pausable
from relay.protocol.reads.compaction import around_text
from relay.protocol.reads.entries import Batch, Borrowed, Deferred, Encoder, Entry, Piece
from relay.protocol.reads.stream_events import End, Event, Frames, Gap, Live, Reset, Retry

DONE, _AGAIN = b": done\n\n", b": again\n\n"
_SHARED_BYTES = 64 * 1024

Fill = Callable[[bytes], AsyncGenerator[bytes]]
"""Gives the bytes of events with their placeholders filled from the log."""


class _Chunks(msgspec.Struct, frozen=True):
    """Finds the text of chunks that differ from the previous chunk in nothing else, without parsing them."""

    before_text: bytes
    after_text: bytes

    def texts(self, entries: Sequence[Entry]) -> list[bytes]:
        """Each entry's text as a JSON string, or none at all unless every entry is such a chunk."""
        before, after = self.before_text, self.after_text
        start, end, texts = len(before) - 1, 1 - len(after), []
        for entry in entries:
            frame = entry.frame
            text = frame[start:end]
            if not (
                len(text) > 2
                and frame.startswith(before)
                and frame.endswith(after)
                and jsontext.is_string(text)
            ):
                return []
            texts.append(text)
        return texts


class _SharedDeltas(_Chunks, frozen=True):
    """Gives the bytes of `unnamed_events` for such chunks, or else no bytes.

    Readers of the same text have equal instances, so a batch is encoded once for all of them.
    """

    event_head: bytes

    def __call__(self, entries: Sequence[Entry], /) -> bytes:
        return self.events(self.texts(entries), entries)

    def events(self, texts: Sequence[bytes], entries: Sequence[Entry]) -> bytes:
        head, pairs = self.event_head, zip(texts, entries, strict=False)
        return b"".join(
            [b"%b%b}\nid: %b\n\n" % (head, text, encode_position(each.position)) for text, each in pairs]
        )


class _NumberedDeltas(_Chunks, frozen=True):
    """For a protocol that numbers its events. It counts them, so it must be called once for each batch."""

    serializer: GroupSerializer

    def __call__(self, entries: Sequence[Entry], /) -> bytes:
        return self.serializer.serialize(self.texts(entries))


class TurnDialect:
    """Needs its turn from the start, because the encoder's state depends on every entry."""

    def __init__(
        self, encoder: TurnEncoder, fill: Fill, cursor: Position = 0, *, resumed: bool = False
    ) -> None:
        """The client has the entries through `cursor`, so their events are dropped.

        To its client, a `resumed` response is the rest of an earlier one, so it has no opening events.
        """
        self.name, self.finished = encoder.name, False
        self._encoder, self._gate = encoder, RequestGate(encoder.answerable_methods)
        self._cursor, self._has_opened = cursor, resumed
        self._fill = fill
        self._chunks: _Chunks | None = None
        """Set while the last entry was a chunk of text that more may follow."""

    def skip(self, entries: Iterable[Entry]) -> Pausable[None]:
        """Take the folded entries through the cursor, in place of reading the turn from its start."""
        for entry in entries:
            self._pass_through_gate(entry)
            yield

    def has_pending_requests(self) -> bool:
        """While this holds, entries are held back. `End("asked")` then ends the response at the requests."""
        return bool(self._gate.pending)

    def opening(self) -> bytes:
        return HEARTBEAT

    def shared_encoder(self) -> Encoder | None:
        is_shared = isinstance(self._chunks, _SharedDeltas) and self._has_opened and not self._gate.pending
        return cast(_SharedDeltas, self._chunks) if is_shared else None

    def encode_live(self, batch: Batch) -> bytes:
        """If the encoder shares no deltas: what `encode` would give for a batch that only adds to a text."""
        is_ready = self._has_opened and not self._gate.pending and batch.prev >= self._cursor
        if is_ready and self._chunks and (texts := self._chunks.texts(batch.entries)):
            return self._encoder.serialize_deltas(texts) or HEARTBEAT  # No bytes would mean "not taken".
        return b""

    def group_encoder(self) -> Encoder | None:
        """After `encode_live` has taken a batch: what encodes the next ones for all who are at this event."""
        chunks, serializer = self._chunks, self._encoder.group_serializer()
        return (
            _NumberedDeltas(chunks.before_text, chunks.after_text, serializer)
            if chunks and serializer
            else None
        )

    def take_over(self, group_encoder: Encoder) -> None:
        self._encoder.take_over(cast(_NumberedDeltas, group_encoder).serializer)

    def encode(self, events: Sequence[Event]) -> Iterable[Piece]:
        for event in events:
            if self.finished:
                break
            if not isinstance(event, Frames):
                yield from self._pieces([self._encode_notice(event)], None)
            elif (
                (batch := event.batch)
                and len(batch.entries) == len(event.entries)
                and batch.prev >= self._cursor
                and (encode := self.shared_encoder())
                and (data := batch.encoded(encode))
            ):
                yield Borrowed(data, batch)
            else:
                for entry in event.entries:  # An entry that gives no bytes still takes time.
                    yield from self._pieces(self._pass_through_gate(entry) or [b""], event.batch)

    def _pieces(self, parts: list[bytes], batch: Batch | None) -> Iterable[Piece]:
        for data in parts:
            if placeholders.is_in(data):
                yield Deferred(partial(self._fill, data))
            elif batch and len(data) > _SHARED_BYTES:
                yield Borrowed(batch.share(data), batch)
            else:
                yield data

    def _pass_through_gate(self, entry: Entry) -> list[bytes]:
        ready = self._gate.add(entry, hold=entry.position > self._cursor)
        return [data for each in ready for data in self._encode_entry(each)]

    def _encode_entry(self, entry: Entry) -> list[bytes]:
        """The opening events are a part of their own, since they differ from reader to reader."""
        if self.finished:
            return []
        encoder = self._encoder
        is_skipped = entry.position <= self._cursor and entry.mark != turns.END
        if (chunks := self._chunks) and (self._has_opened or is_skipped) and (texts := chunks.texts([entry])):
            if is_skipped:
                return []
            if isinstance(chunks, _SharedDeltas):
                return [chunks.events(texts, [entry])]
            return [encoder.serialize_deltas(texts)]
        opening = [] if is_skipped else self._open_once()
        events = encoder.encode(entry, is_pending=self._gate.is_pending(entry))
        self._chunks = self._chunks_like(entry)
        if is_skipped:
            return []
        if encoder.ends_response(entry):
            return [self._finish(opening + events)]
        if opening and events:
            return [encoder.serialize(opening, None), encoder.serialize(events, entry.position)]
        return [encoder.serialize(opening + events, entry.position)]

    def _chunks_like(self, entry: Entry) -> _Chunks | None:
        encoder = self._encoder
        if not (encoder.delta_template and (around := around_text(entry.frame))):
            return None
        if not encoder.shares_deltas:
            return _Chunks(*around)
        return _SharedDeltas(*around, b'data: %b,"delta":' % jsontext.dumps(encoder.delta_template)[:-1])

    def _encode_notice(self, event: Event) -> bytes:
        match event:
            case Live(position) if position >= self._cursor:
                return self._encoder.serialize(self._open_once(), self._cursor) if self._cursor else b""
            case End("asked") if self._gate.pending:
                held = b"".join(data for each in self._gate.release() for data in self._encode_entry(each))
                last = self._open_once() + self._encoder.encode_pause(self._gate.pending.values())
                return held + self._finish(last)
            case Gap(_, through) if through >= self._encoder.turn:
                return self._fail("gap", "Some of the answer is gone.")
            case Reset() | Live(_):
                return self._fail("reset", "A failover has undone some of the answer. Load the chat again.")
            case Retry(detail=why) | End("token_expired" | "asked" as why):
                return _AGAIN + self._fail("stopped", f"The response stopped early: {why}.")
            case End(reason):
                return self._fail(reason, f"The response stopped before the turn's end: {reason}.")
        return b""

    def _open_once(self) -> Events:
        was_open, self._has_opened = self._has_opened, True
        return [] if was_open else [*self._encoder.opening()]

    def _fail(self, code: str, message: str) -> bytes:
        return self._finish(self._open_once() + self._encoder.encode_failure(code, message))

    def _finish(self, events: Events) -> bytes:
        self.finished = True
        return self._encoder.serialize(events, None) + self._encoder.trailer + DONE
