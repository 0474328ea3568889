"""Takes out of a turn what its conversation no longer shows.

The log only grows, so it still has each message that was replaced or withdrawn. A copy must not. An
endpoint's own frames say the same things a second time, beside the ACP ones, and are rewritten with them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from relay.dialects.copies.reset_steps import without_reset_steps
from relay.protocol import elicitations, jsontext, turns
from relay.protocol.conversation import ag_ui_frames, ai_sdk_frames
from relay.protocol.conversation.ag_ui_frames import AG_UI_META
from relay.protocol.conversation.fold import Conversation
from relay.protocol.conversation.items import (
    Item,
    MessageItem,
    Object,
    ToolItem,
    blocks_in,
    is_text,
    object_or_empty,
    objects_in,
)
from relay.protocol.conversation.replacements import Name, name_in
from relay.protocol.conversation.revisions import Revision, as_if_revised
from relay.protocol.jsontext import member
from relay.protocol.pausable import Pausable
from relay.protocol.reads.entries import Entry

_SHOWN_METHODS = (
    "session/update",
    elicitations.COMPLETION,
    ag_ui_frames.EVENT_METHOD,
    ag_ui_frames.STATE_METHOD,
    ag_ui_frames.MESSAGES_METHOD,
    ai_sdk_frames.RESPONSE_METHOD,
    ai_sdk_frames.CHUNK_METHOD,
    ai_sdk_frames.MESSAGE_METHOD,
)
# These leave nothing in a thread, and frameworks put whole messages in them.
_TRANSIENT_EVENTS = ("RAW", "CUSTOM", "STEP_STARTED", "STEP_FINISHED")
_CALL_MEMBERS = {"title", "rawInput", "rawOutput", "content", "locations"}


@dataclass(slots=True)
class Parsed:
    """An entry, with its frame as values that may be changed. A hole and an invalid entry have none."""

    entry: Entry
    frame: Object
    is_dropped: bool = False

    @property
    def params(self) -> Object:
        return object_or_empty(self.frame.get("params"))

    @property
    def update(self) -> Object:
        return object_or_empty(self.params.get("update"))

    def of_method(self, method: str, name: str) -> Object:
        return object_or_empty(self.params.get(name)) if self.frame.get("method") == method else {}


class _Edit(NamedTuple):
    """What the revisions of one message or one tool call come to."""

    turn: int
    until: int
    """The offset of the last revision. What is said under that id from there on is new."""
    members: Object | None
    """None if it is withdrawn."""


class TurnEditor:
    """Is given the turns of one path, oldest first."""

    def __init__(self) -> None:
        self._messages: dict[object, _Edit] = {}
        self._calls: dict[object, _Edit] = {}
        self._with_arguments: set[object] = set()
        """The revised calls whose latest start has been given all of the new arguments."""
        self._earlier_names: set[Name] = set()

    def edit(
        self, turn: int, entries: Sequence[Entry], replacements: Sequence[Entry]
    ) -> Pausable[list[Parsed]]:
        """`entries` are those of a folded turn, and then the revisions that later turns have made of it.

        `replacements` are the whole messages by which later turns have replaced some of its messages.
        """
        entries = yield from without_reset_steps(entries)
        is_revised = yield from self._note_revisions(turn, entries)
        parsed = []
        for entry in (yield from as_if_revised(turn, entries)) if is_revised else entries:
            if Revision.in_entry(entry):  # It is of an earlier turn, which has been given it.
                continue
            has_frame = entry.mark not in (turns.HOLE, turns.INVALID)
            parsed.append(each := Parsed(entry, jsontext.loads(entry.frame) if has_frame else {}))
            if self._messages or self._calls:
                self._follow_revisions(turn, each)
            # An imported message that is stored whole has the old words, and its chunks have the new.
            each.is_dropped |= is_revised and each.frame.get("method") == ai_sdk_frames.MESSAGE_METHOD
            yield
        shown = [each for each in parsed if each.frame and not each.is_dropped]
        yield from self._apply_replacements(turn, shown, replacements)
        yield from _drop_unshown(shown)
        yield from self._avoid_replacing_earlier([each for each in shown if not each.is_dropped])
        return [each for each in parsed if not each.is_dropped]

    def _apply_replacements(
        self, turn: int, shown: list[Parsed], replacements: Sequence[Entry]
    ) -> Pausable[None]:
        """Put each replacement in place of its message's last frame, unless a revision came after it."""
        last_of = {name_in(each.frame): each for each in shown} if replacements else {}
        for whole in replacements:
            if (name := name_in(frame := jsontext.loads(whole.frame))) and (last := last_of.get(name)):
                edit = _before(self._messages, name[1], int(whole.position))
                if name[0] == "user_message" or not (edit and edit.turn == turn):
                    last.entry, last.frame = replace(last.entry, frame=whole.frame), frame
            yield

    def _avoid_replacing_earlier(self, shown: list[Parsed]) -> Pausable[None]:
        """Agents reuse ids. A message that is now whole would replace an earlier turn's, unlike a chunk."""
        names = set[Name]()
        for each in shown:
            if (name := name_in(each.frame)) and name not in names and "content" in (update := each.update):
                names.add(name)
                if name in self._earlier_names and update["sessionUpdate"] == name[0]:
                    blocks = blocks_in(update["content"])
                    update["sessionUpdate"] += "_chunk"
                    update["content"] = blocks[0] if len(blocks) == 1 else blocks
            yield
        self._earlier_names |= names

    def _note_revisions(self, turn: int, entries: Iterable[Entry]) -> Pausable[bool]:
        for edits in (self._messages, self._calls):
            for name in [name for name, edit in edits.items() if edit.until < turn]:
                del edits[name]
        is_revised = False
        for entry in entries:
            yield
            if (revision := Revision.in_entry(entry)) is None or (revision.turn or entry.turn) != turn:
                continue
            is_revised, members = True, revision.members
            if not (revision.ranges or revision.is_of_latest or revision.is_of_prompt):
                is_call = revision.message_id is None
                edits = self._calls if is_call else self._messages
                known = edits.get(name := revision.tool_call_id if is_call else revision.message_id)
                if members is not None and known and known.turn == turn:
                    members = (known.members or {}) | members
                edits[name] = _Edit(turn, int(entry.position), members)
        return is_revised

    def _follow_revisions(self, turn: int, parsed: Parsed) -> None:
        """Revise the frames that `as_if_revised` does not know of: an endpoint's, and a later turn's."""
        at, params, update = int(parsed.entry.position), parsed.params, parsed.update
        if parsed.frame.get("method") == ag_ui_frames.MESSAGES_METHOD:
            return self._revise_bodies(params, at)
        own = parsed.of_method(ag_ui_frames.EVENT_METHOD, "event")
        own = own or parsed.of_method(ai_sdk_frames.CHUNK_METHOD, "chunk")
        call = _before(self._calls, (own or update).get("toolCallId"), at)
        if own and call:
            self._revise_call_event(parsed, own, call)
        elif own and (message := _before(self._messages, params.get("messageId", own.get("messageId")), at)):
            parsed.is_dropped = message.members is None and own.get("type") != "start"
        elif call and update.get("sessionUpdate") == "tool_call" and turn != call.turn:
            del self._calls[update["toolCallId"]]  # The id is being used again.
        elif call and call.members is None:
            parsed.is_dropped = True
        elif call and call.members:
            update |= call.members if turn != call.turn else {}
            if "rawOutput" in call.members:
                object_or_empty(member(update, "_meta", AG_UI_META)).pop("content", None)
        return None

    def _revise_call_event(self, parsed: Parsed, event: Object, edit: _Edit) -> None:
        kind, name = event.get("type"), event["toolCallId"]
        if edit.members is None:
            parsed.is_dropped = True
        elif kind == "TOOL_CALL_START":
            self._with_arguments.discard(name)
        elif kind == "TOOL_CALL_ARGS" and "rawInput" in edit.members:
            parsed.is_dropped = name in self._with_arguments
            event["delta"] = jsontext.as_text(edit.members["rawInput"])
            self._with_arguments.add(name)
        elif kind == "tool-input-delta":  # The call's ACP frame has the whole input.
            parsed.is_dropped = "rawInput" in edit.members

    def _revise_bodies(self, params: Object, at: int) -> None:
        for new, old in object_or_empty(params.get("renamed")).items():
            if edit := _before(self._messages, old, at):
                self._messages[new] = edit
        for name in params.keys() & {"changed", "added"}:
            params[name] = [body for body in objects_in(params[name]) if self._revise_body(body, at)]

    def _revise_body(self, body: Object, at: int) -> bool:
        """Revise a whole AG-UI message. Returns whether anything of it is left."""
        if "role" not in body:
            return True
        if body["role"] == "tool" and (call := _before(self._calls, body.get("toolCallId"), at)):
            if call.members and "rawOutput" in call.members:
                body["content"] = jsontext.as_text(call.members["rawOutput"])
            return call.members is not None
        had_calls = bool(body.get("toolCalls"))
        if had_calls:
            body["toolCalls"] = list(self._revised_calls(objects_in(body["toolCalls"]), at))
        if message := _before(self._messages, body.get("id"), at):
            body["content"] = _text_of((message.members or {}).get("content"))
        return not (message or had_calls) or bool(body.get("content") or body.get("toolCalls"))

    def _revised_calls(self, calls: list[Object], at: int) -> Iterator[Object]:
        for call in calls:
            if (edit := _before(self._calls, call.get("id"), at)) and edit.members is None:
                continue
            if edit and edit.members and "rawInput" in edit.members:
                object_or_empty(call.get("function"))["arguments"] = jsontext.as_text(
                    edit.members["rawInput"]
                )
            yield call


def _before(edits: dict[object, _Edit], name: object, at: int) -> _Edit | None:
    edit = edits.get(name) if isinstance(name, str) else None
    return edit if edit and at < edit.until else None


def _text_of(content: object) -> str:
    return "".join(block["text"] for block in blocks_in(content) if is_text(block))


def _drop_unshown(parsed: list[Parsed]) -> Pausable[None]:
    """Fold the turn, and drop each frame that shows nothing or that a later one has overwritten."""
    conversation = Conversation()
    made_of = defaultdict[Item, list[Parsed]](list)
    for each in parsed:
        item, blocks, replaces, *_ = conversation.add_entry(each.entry)
        if isinstance(item, MessageItem) and replaces and made_of[item]:
            _replace_message(made_of[item], each, list(blocks))
        elif isinstance(item, ToolItem):
            _overwrite_call(made_of[item], each)
        elif item is None:
            each.is_dropped = _shows_nothing(each)
        if item is not None and not each.is_dropped:
            made_of[item].append(each)
        yield


def _shows_nothing(parsed: Parsed) -> bool:
    """A client's other calls, such as `session/new` with its servers' keys, are among these."""
    if parsed.entry.mark in (*turns.STARTS, turns.END, turns.CANCEL):
        return False
    event = parsed.of_method(ag_ui_frames.EVENT_METHOD, "event")
    if event.get("type") == "RUN_FINISHED":
        event.pop("result", None)
    if parsed.of_method(ai_sdk_frames.CHUNK_METHOD, "chunk").get("transient"):
        return True
    is_echo = parsed.update.get("sessionUpdate") == "user_message_chunk"
    return (
        is_echo or parsed.frame.get("method") not in _SHOWN_METHODS or event.get("type") in _TRANSIENT_EVENTS
    )


def _replace_message(earlier: list[Parsed], whole: Parsed, content: list[Object]) -> None:
    """In ACP v2 a whole message takes the place of the one with its id, or of the prompt."""
    first, *others = earlier
    for each in others:
        each.is_dropped = True
    del earlier[1:]
    if first.entry.mark != turns.PROMPT:
        first.params["update"], whole.is_dropped = whole.update, True
    elif content and _text_of(first.params.get("prompt")) != _text_of(content):
        first.params["prompt"] = content


def _overwrite_call(earlier: list[Parsed], later: Parsed) -> None:
    """Of each member of a tool call, the earlier frames keep only the value that the call ends up with."""
    update = later.update
    if update.get("sessionUpdate") == "tool_call" or member(update, "_meta", AG_UI_META) is not None:
        earlier.clear()  # An endpoint's clients show each of these by itself.
    elif update.get("sessionUpdate") == "tool_call_update":
        lists = [name for name in ("content", "locations") if isinstance(update.get(name), list)]
        outputs = [*lists, *["rawOutput"] * (update.get("rawOutput") is not None)]
        inputs = {name: update[name] for name in ("title", "rawInput") if update.get(name) is not None}
        for each in earlier if outputs or inputs else ():
            old = each.update
            each.is_dropped |= old["sessionUpdate"] == "tool_call_content_chunk" and "content" in outputs
            old |= {name: value for name, value in inputs.items() if name in old}
            for name in outputs:
                old.pop(name, None)
        # A frame that has no more to lose is forgotten, or a call of many updates would cost their square.
        earlier[:] = [each for each in earlier if not each.is_dropped and each.update.keys() & _CALL_MEMBERS]
