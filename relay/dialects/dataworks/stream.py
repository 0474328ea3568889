"""The DataWorks dialect: the same events, in the envelope of `LoadAgentSession`.

The DataWorks SDKs set the rules. Lines are ASCII, because the sync parser loses a character that straddles a
read. Every block has exactly one non-empty `data:` line, or is a comment.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw

from relay.dialects import HEARTBEAT
from relay.protocol import frames, jsontext, turns
from relay.protocol.offsets import Position, encode_position
from relay.protocol.reads.columns import marks_of
from relay.protocol.reads.entries import Borrowed, Encoder, Entry, Piece, piece
from relay.protocol.reads.stream_events import End, Event, Frames, Gap, Live, Reset, Retry

NOT_FOUND = {"code": 400, "errorCode": "0x50000000001", "message": "not exist session", "data": None}
REAL_OFFSETS_FROM = 10**15
"""A smaller cursor means "from the start". The API's own example sends 10000 for that."""
MAX_SILENCE_SECONDS = 4.0
"""The SDKs give up after 10 seconds without a byte."""

# Each event names its request, but readers share the encoded bytes. So those hold placeholders, which
# `fill_in` replaces. Control characters suit that, because they never appear unescaped in JSON.
_REQUEST_ID, _ID = b"\x01", b"\x02"
_HEAD = b'id: %b\ndata: {"RequestId":"\x01","Timestamp":%d,"Jsonrpc":"2.0",'
_CALL = _HEAD + b'"Id":\x02,"Method":%b,"Params":%b}\n\n'
_CLOSING = b'data: {"RequestId":"\x01","Timestamp":%d,"Jsonrpc":"2.0","Id":\x02,'
_COMPLETE_REASONS = ("idle", "turn", "closed")
# Nearly every frame is an update with no `_meta`. This shortcut for them doubles the replay rate.
_UPDATE = (
    b'id: %d\ndata: {"RequestId":"\x01","Timestamp":%d,"Jsonrpc":"2.0","Id":\x02,'
    b'"Method":"session/update","Params":%b,"_meta":{"offset":%d}}}\n\n'
)


def error(code: int, message: str, offset: Position | None = None) -> dict[str, Any]:
    data = None if offset is None else {"offset": int(offset)}
    return {"code": code, "errorCode": str(code), "message": message, "data": data}


class DataWorks:
    """All of its bytes must pass through `fill_in` on their way to the client."""

    name = "dataworks"

    def __init__(self, request_id: str, call_id: str, now_ms: int) -> None:
        self.finished = False
        self._request_id = request_id.encode()
        self._call_id = jsontext.to_ascii(jsontext.dumps(call_id))
        self._now_ms = now_ms
        self._truncated = False
        """Whether the next frame must say that the start of the session is gone."""
        self._ending = Frames([])
        """The last turn's ending, which the closing event repeats."""
        self._shown_through: Position = 0
        self._hidden_through: Position | None = None
        """The last run of entries that this dialect does not show lies between those two positions."""

    def opening(self) -> bytes:
        return HEARTBEAT

    def fill_in(self, part: bytes) -> bytes:
        return part.replace(_REQUEST_ID, self._request_id).replace(_ID, self._call_id)

    def shared_encoder(self) -> Encoder | None:
        return None if self._truncated else _encode_unless_hidden

    def failure(self, failure: dict[str, Any]) -> bytes:
        self.finished = True
        return _CLOSING % self._now_ms + b'"Error":%b}\n\n' % jsontext.to_ascii(jsontext.dumps(failure))

    def encode(self, events: Sequence[Event]) -> list[Piece]:
        closes = bool(events) and isinstance(events[-1], End) and events[-1].reason in _COMPLETE_REASONS
        last = max((index for index, event in enumerate(events) if isinstance(event, Frames)), default=-1)
        out: list[Piece] = []
        for index, event in enumerate(events):
            out += (
                self._encode_frames(event, closes and index == last)
                if isinstance(event, Frames)
                else self._encode_notice(event)
            )
            if self.finished:
                break
        return out

    def _encode_frames(self, event: Frames, closes: bool) -> list[Piece]:
        entries, out = event.entries, list[Piece]()
        self._note_hidden(event)
        if (place := marks_of(entries).rfind(turns.END)) >= 0:
            self._ending = Frames([entries[place]], event.batch)
            if closes and place == len(entries) - 1 and not frames.split(entries[place].frame).method:
                entries = entries[:-1]  # The closing event carries this ending.
        while self._truncated and entries:
            out.append(first := piece(_encode_truncated_entry, entries[:1], event.batch))
            self._truncated, entries = not (first.data if isinstance(first, Borrowed) else first), entries[1:]
        return [*out, piece(_encode_entries, entries, event.batch)]

    def _note_hidden(self, event: Frames) -> None:
        entries, shown = event.entries, len(event.entries)
        while shown and _is_hidden(entries[shown - 1]):
            shown -= 1
        if shown < len(entries):
            if shown or event.after != self._hidden_through:
                self._shown_through = entries[shown - 1].position if shown else event.after
            self._hidden_through = entries[-1].position

    def _encode_notice(self, event: Event) -> list[Piece]:
        match event:
            case Live(_, session):
                self._ending = Frames([Entry(0, session.ending, 0, turns.END)], session.shared)
            case Gap(0):
                self._truncated = True
            case Gap(_, through):
                return [self.failure(error(410, "frames are gone; go on from data.offset", through))]
            case Reset(cursor) if cursor == self._hidden_through and self._shown_through:
                # The failover may have taken only what the client never got. Its next request shows that.
                return [self.failure(error(503, "stopped early: a failover", self._shown_through))]
            case Reset():
                return [self.failure(error(409, "the offset is not in this session; load it again", 0))]
            case End(reason, position) if reason in _COMPLETE_REASONS:
                return self._close(position)
            case End("deleted" | "expired" | "not_found"):
                return [self.failure(NOT_FOUND)]
            case End(reason, position) | Retry(reason=_, detail=reason, position=position):
                # If the reader has not yet been told that the start is gone, it must load from the start.
                return [
                    self.failure(error(503, f"stopped early: {reason}", 0 if self._truncated else position))
                ]
        return []

    def _close(self, position: Position) -> list[Piece]:
        head = b"id: %b\n" % encode_position(position) if position else b""
        encode = _encode_truncated_outcome if self._truncated else _encode_outcome
        outcome = piece(encode, self._ending.entries, self._ending.batch)
        return [head + _CLOSING % (int(position) // 1000 or self._now_ms), outcome, b"}\n\n"]


def _is_hidden(entry: Entry) -> bool:
    if entry.mark in turns.FROM_CLIENT:
        return entry.mark != turns.PROMPT
    return entry.mark == turns.OTHER and not frames.split(entry.frame).method


def _encode_unless_hidden(entries: Sequence[Entry]) -> bytes:
    """No bytes for a batch that ends with a hidden entry, so that each reader's dialect gets to note it."""
    return b"" if _is_hidden(entries[-1]) else _encode_entries(entries)


def _encode_truncated_entry(entries: Sequence[Entry]) -> bytes:
    return jsontext.to_ascii(_encode_entry(entries[0], {"truncated": True}))


def _encode_truncated_outcome(endings: Sequence[Entry]) -> bytes:
    return jsontext.to_ascii(_outcome_member(endings[0].frame if endings else b"", {"truncated": True}))


def _encode_outcome(endings: Sequence[Entry]) -> bytes:
    return jsontext.to_ascii(_outcome_member(endings[0].frame if endings else b"", {}))


def _is_plain(text: bytes) -> bool:
    """Whether the text surely has no `_meta` member, not even one whose name is escaped."""
    return b"_meta" not in text and b"\\u" not in text


def _encode_entries(entries: Sequence[Entry]) -> bytes:
    out = []
    all_plain = _is_plain(b"".join([entry.frame for entry in entries]))  # One check is far cheaper than many.
    for entry in entries:
        frame, at = entry.frame, entry.position
        if entry.mark == turns.CONTENT and type(at) is int and (all_plain or _is_plain(frame)):
            out.append(_UPDATE % (at, at // 1000, bytes(frames.split(frame).params)[:-1], at))
        else:
            out.append(_encode_entry(entry, {}))
    return jsontext.to_ascii(b"".join(out))


def _encode_entry(entry: Entry, meta: dict[str, Any]) -> bytes:
    message, offset = frames.split(entry.frame), int(entry.position)
    head = (encode_position(entry.position), offset // 1000)
    if entry.mark == turns.PROMPT:
        return _encode_prompt(entry, message.params, meta)
    if entry.mark in turns.FROM_CLIENT:
        return b""
    if not message.method:
        return (
            _HEAD % head + _outcome_member(entry.frame, meta) + b"}\n\n" if entry.mark == turns.END else b""
        )
    meta = {"offset": offset, **meta, **({"requestId": message.id} if message.id else {})}
    params = _with_meta(jsontext.members(message.params), meta)
    return _CALL % (*head, bytes(message.method), params)


def _encode_prompt(entry: Entry, params: Raw, meta: dict[str, Any]) -> bytes:
    """Only the last block has the entry's offset, so a resume from among them repeats the whole prompt."""
    members = jsontext.members(params)
    blocks, out = jsontext.items(members.pop("prompt", b"")), []
    for number, block in enumerate(blocks, 1):
        at = entry.position if number == len(blocks) else entry.prev
        update = {"sessionUpdate": "user_message_chunk", "content": block}
        shown = _with_meta({**members, "update": update}, {"offset": int(at), **meta})
        out.append(_CALL % (encode_position(at), int(entry.position) // 1000, b'"session/update"', shown))
        meta = {}
    return b"".join(out)


def _with_meta(params: dict[str, Any], meta: dict[str, Any]) -> bytes:
    return msgspec.json.encode({**params, "_meta": {**jsontext.members(params.get("_meta", b"")), **meta}})


def _outcome_member(ending: bytes, meta: dict[str, Any]) -> bytes:
    """The `Result` or `Error` member for a frame that ended a turn."""
    message = frames.split(ending or b"{}")
    name, body = b"Result", bytes(message.result)
    if frames.is_error(message):
        name, body = b"Error", bytes(message.error)
        # The SDK's model takes only an object.
        body = body if body[:1] == b"{" else b'{"message":%b}' % body
    elif not body:
        update = jsontext.members(jsontext.members(message.params).get("update", b""))
        body = b'{"stopReason":%b}' % bytes(update.get("stopReason", b'"end_turn"'))
    return b'"%b":%b' % (name, _with_meta(jsontext.members(body), meta) if meta else body)
