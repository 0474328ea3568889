"""Finds the output that a lost worker has left unfinished, which the turn's next worker withdraws. No I/O.

What came before the turn's last suspension always stays. Of the rest, this stays:

- If a function has marked its output as segments: the segments that its finished steps have named.
- Otherwise: the tool calls that have a result, and all that was complete before the last of those results.

A message or a tool call belongs to the segment that began it. A call that the user was asked about stays.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from relay.protocol import jsontext, turns
from relay.protocol.conversation import ag_ui_frames, ai_sdk_frames
from relay.protocol.conversation.fold import Conversation
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.items import (
    MessageItem,
    Object,
    ToolItem,
    UpdateItem,
    is_text,
    object_or_empty,
)
from relay.protocol.conversation.revisions import as_if_revised
from relay.protocol.jsontext import member
from relay.protocol.pausable import Pausable
from relay.protocol.permissions import tool_call_in
from relay.protocol.reads.entries import Entry

SEGMENT_METHOD = "_relay/segment"
"""The frames from here to the next such notification are the output of one step, or lie between two steps."""


@dataclass
class _Output:
    """One message, one tool call or one other frame."""

    segment: str | None
    places: list[int] = field(default_factory=list)
    is_open_call: bool = False
    was_asked_about: bool = False
    texts: list[tuple[int, str | None, str]] = field(default_factory=list)
    """For a message of plain text: the place, the segment and the text of each of its chunks."""


class _Outputs:
    def __init__(self) -> None:
        self.all: list[_Output] = []
        self.messages: dict[str, _Output] = {}
        self.has_segments = False
        self.suspended_at = self.last_result = -1
        """Places among the turn's entries."""
        self._segment: str | None = None
        self._named: dict[Hashable, _Output] = {}
        self._conversation = Conversation(keeps_items=False)

    def add(self, place: int, entry: Entry) -> None:
        frame = jsontext.loads(entry.frame)
        params, change = object_or_empty(frame.get("params")), self._conversation.add_entry(entry)
        item = change.item
        if frame.get("method") == SEGMENT_METHOD:
            self._segment, self.has_segments = str(params.get("id")), True
        elif entry.mark == turns.ASK:
            if member(params, "_meta", "relay", "seconds") is not None:
                self.suspended_at = place
            if asked := self._named.get(("call", str(tool_call_in(params).get("toolCallId")))):
                asked.was_asked_about = True
        elif isinstance(item, ToolItem):
            is_start = item.key == str(entry.position)
            self._add_to_call(item.tool_call_id, place, is_start=is_start, is_over=item.is_over)
        elif isinstance(item, MessageItem) and item.type != "user":
            message = self._add_to(("message", item.message_id or item.key), place)
            if item.message_id and all(map(is_text, change.blocks)):
                # A whole message here is one that an earlier retry has shortened, or that replaces the rest.
                if change.replaces:
                    message.texts = [(at, segment, "") for at, segment, _ in message.texts]
                message.texts.append((place, self._segment, "".join(each["text"] for each in change.blocks)))
                self.messages[item.message_id] = message
        elif isinstance(item, UpdateItem) and item.update["sessionUpdate"] != "notice":
            message_id = item.update.get("messageId")
            self._add_to(("message", message_id) if isinstance(message_id, str) else place, place)
        elif not ag_ui_frames.effect_on_state(entry):  # A state is kept as its current value.
            self._add_endpoints_frame(place, frame, params)

    def _add_endpoints_frame(self, place: int, frame: Object, params: Object) -> None:
        if frame.get("method") == ag_ui_frames.MESSAGES_METHOD:
            self._add_to(place, place)
        elif frame.get("method") in (ag_ui_frames.EVENT_METHOD, ai_sdk_frames.CHUNK_METHOD):
            event = object_or_empty(params.get("event", params.get("chunk")))
            message_id = params.get("messageId", event.get("messageId"))
            if "toolCallId" in event:
                is_start = event.get("type") in ("TOOL_CALL_START", "tool-input-start")
                self._add_to_call(str(event["toolCallId"]), place, is_start=is_start, is_over=None)
            elif event.get("type") != "start":  # That chunk has the id by which the page knows the message.
                self._add_to(("message", message_id) if isinstance(message_id, str) else place, place)

    def _add_to_call(self, call_id: str, place: int, *, is_start: bool, is_over: bool | None) -> None:
        if is_start and (known := self._named.get(("call", call_id))) and not known.is_open_call:
            del self._named["call", call_id]  # The id is being used again.
        call = self._add_to(("call", call_id), place)
        call.is_open_call = (call.is_open_call or is_start) if is_over is None else not is_over
        self.last_result = place if is_over else self.last_result

    def _add_to(self, name: Hashable, place: int) -> _Output:
        if name not in self._named:
            self.all.append(self._named.setdefault(name, _Output(self._segment)))
        self._named[name].places.append(place)
        return self._named[name]

    def stays(self, output: _Output, kept_segments: Collection[str]) -> bool:
        if output.places[0] <= self.suspended_at or output.was_asked_about:
            return True
        if self.has_segments:
            return output.segment is None or output.segment in kept_segments
        return not output.is_open_call and output.places[-1] <= self.last_result

    def finished_part(self, message: _Output, kept_segments: Collection[str]) -> str | None:
        """The text to keep of a message that an unfinished step has added to. None for any other message."""
        if not (
            self.has_segments
            and len(message.texts) == len(message.places)
            and self.stays(message, kept_segments)
        ):
            return None
        kept = [
            text for at, segment, text in message.texts if at <= self.suspended_at or segment in kept_segments
        ]
        return "".join(kept) if len(kept) < len(message.texts) else None


class Unfinished(NamedTuple):
    ranges: list[tuple[int, int]]
    """The first and the last offset of each stretch of output to withdraw."""
    shortened: dict[str, str]
    """By message id, the text that is left of each message that an unfinished step had added to."""


def find_unfinished(turn: FoldedTurn, kept_segments: Collection[str]) -> Pausable[Unfinished]:
    entries, outputs = (yield from as_if_revised(turn.id, turn.entries)), _Outputs()
    for place, entry in enumerate(entries):
        if entry.mark not in (turns.HOLE, turns.INVALID):
            outputs.add(place, entry)
        yield
    unfinished = {at for each in outputs.all if not outputs.stays(each, kept_segments) for at in each.places}
    parts = {name: outputs.finished_part(each, kept_segments) for name, each in outputs.messages.items()}
    shortened = {name: text for name, text in parts.items() if text is not None}
    return Unfinished(_as_ranges(entries, unfinished, int(turn.last)), shortened)


def _as_ranges(entries: Sequence[Entry], places: set[int], last: int) -> list[tuple[int, int]]:
    """A folded entry stands for all the offsets up to the next one."""
    starts = [int(entry.position) for entry in entries] + [last + 1]
    firsts = sorted(place for place in places if place - 1 not in places)
    lasts = sorted(place for place in places if place + 1 not in places)
    return [(starts[first], starts[end + 1] - 1) for first, end in zip(firsts, lasts, strict=True)]
