"""Revisions: an agent replaces or withdraws a message, a tool call or a prompt, in this or an earlier turn.

The log only grows, so a revision is a frame of its own. `Conversation` applies it to its items. The chat
dialects make their messages from entries, so for them `as_if_revised` rewrites the entries.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from relay.protocol import frames, jsontext, turns
from relay.protocol.conversation.ai_sdk_frames import AI_SDK_META
from relay.protocol.conversation.items import (
    FINAL_STATUSES,
    Object,
    blocks_in,
    is_text,
    is_tool_result,
    object_or_empty,
)
from relay.protocol.jsontext import member
from relay.protocol.pausable import Pausable
from relay.protocol.reads.entries import Entry
from relay.protocol.sub_agents import child_of

_TOOL_MEMBERS = ("title", "kind", "content", "locations", "rawInput", "rawOutput")
_ECHOES = ("user_message", "user_message_chunk")
MESSAGE_UPDATES = ("agent_message", "agent_message_chunk", "agent_thought", "agent_thought_chunk")
TOOL_UPDATES = ("tool_call", "tool_call_update", "tool_call_content_chunk")


class Revision(NamedTuple):
    turn: int | None
    """The turn of what is revised. None stands for the running turn."""
    message_id: str | None
    tool_call_id: str | None
    members: Object | None
    """The members that take the place of the old ones. None withdraws the message or the call."""
    params: Object
    child: str | None = None
    """The sub-agent that revises. It can revise only what it has said itself."""
    ranges: Sequence[tuple[int, int]] = ()
    """In place of an id: the first and last offsets, in order, of the running turn's output to withdraw."""

    @property
    def is_of_prompt(self) -> bool:
        return self.message_id is None and self.tool_call_id is None and not self.ranges

    def prompt_from(self, blocks: Sequence[Object]) -> list[Object]:
        """What is left of a prompt. The results of a page's tools stay, as they are not the user's words."""
        keeps_files = self.members is not None and self.params.get("keepFiles") is True
        files = [each for each in blocks if keeps_files and not (is_text(each) or is_tool_result(each))]
        return [*filter(is_tool_result, blocks), *(self.members or {}).get("content", ()), *files]

    @property
    def is_of_latest(self) -> bool:
        """Whether it withdraws only the latest of the turn's tool calls with that id. Agents reuse ids."""
        return self.tool_call_id is not None and self.members is None and self.params.get("latest") is True

    def covers(self, offset: int | str) -> bool:
        place = bisect_right(self.ranges, int(offset), key=lambda each: each[0])
        return place > 0 and int(offset) <= self.ranges[place - 1][1]

    @property
    def summary(self) -> str:
        """A sentence for a reader who has seen the old words, and from whom they cannot be taken back."""
        if self.ranges:
            return "The agent has withdrawn what it had not finished."
        if self.is_of_prompt:
            return (
                f"The agent has {'removed' if self.members is None else 'changed'} a message from the user."
            )
        verb = "withdrawn" if self.members is None else "replaced"
        who = "The agent" if self.child is None else "A sub-agent"
        return f"{who} has {verb} {'a tool call' if self.message_id is None else 'a message'}."

    @classmethod
    def of(cls, frame: Object) -> "Revision | None":
        """None for any other frame, and for a revision that does not say what to do."""
        if frame.get("method") != frames.REVISION_METHOD or "id" in frame:
            return None
        params = object_or_empty(frame.get("params"))
        turn, is_withdrawn = params.get("turn"), params.get("withdrawn") is True
        if turn is not None and (type(turn) is not int or turn < 1):
            return None
        if is_withdrawn and turn is None and (ranges := _ranges_in(params.get("ranges"))):
            return cls(None, None, None, None, params, ranges=ranges)
        is_complete = is_withdrawn or params.get("content") is not None
        content = None if is_withdrawn else {"content": blocks_in(params.get("content"))}
        if params.get("prompt") is True:
            if is_complete and child_of(frame) is None:
                return cls(turn, None, None, content, params)
        elif isinstance(message_id := params.get("messageId"), str):
            if is_complete:
                return cls(turn, message_id, None, content, params, child_of(frame))
        elif isinstance(call_id := params.get("toolCallId"), str):
            members = {name: params[name] for name in _TOOL_MEMBERS if params.get(name) is not None}
            return cls(turn, None, call_id, None if is_withdrawn else members, params, child_of(frame))
        return None

    @classmethod
    def in_entry(cls, entry: Entry) -> "Revision | None":
        if entry.mark != turns.OTHER or b'revision"' not in entry.frame:
            return None
        return cls.of(jsontext.loads(entry.frame))


def revision_frame(session: str, turn: int | None, **params: object) -> Object:
    return frames.notification(
        frames.REVISION_METHOD, {"sessionId": session, **({"turn": turn} if turn else {}), **params}
    )


def without_own_revisions(entries: Iterable[Entry], meta_key: str) -> Iterator[Entry]:
    """The entries without the revisions that have this dialect's key in their `_meta`.

    Such a revision is for the readers of other dialects. This dialect has the same change in a frame of its
    own: an AG-UI snapshot, or the AI SDK's `reset-step`.
    """
    for entry in entries:
        revision = Revision.in_entry(entry)
        if revision is None or member(revision.params, "_meta", meta_key) is None:
            yield entry


def as_if_revised(turn: int, entries: Iterable[Entry]) -> Pausable[list[Entry]]:
    """A turn's entries as they would be if the agent had said the revised things in the first place.

    The revisions themselves are left out, and so are those of other turns.
    """
    revised: dict[int, Entry] = {}
    places: dict[tuple[str | None, ...], list[int]] = {}
    calls: dict[tuple[str | None, ...], list[_Call]] = {}
    prompt_at, echoes = None, list[int]()
    for place, entry in enumerate(entries):
        yield
        if (revision := Revision.in_entry(entry)) is None:
            revised[place] = entry
            if entry.mark == turns.PROMPT and prompt_at is None:
                prompt_at = place
            elif entry.mark == turns.CONTENT and entry.turn > 0:
                parsed = jsontext.loads(entry.frame)
                places.setdefault(name := (child_of(parsed), *_name_of(parsed)), []).append(place)
                if name[2] is not None:
                    _note_call(calls.setdefault(name, []), place, parsed["params"]["update"])
                elif name[0] is None and member(parsed, "params", "update", "sessionUpdate") in _ECHOES:
                    echoes.append(place)
        elif revision.ranges and entry.turn == turn:
            for at, each in list(revised.items()):
                if each.mark in (turns.CONTENT, turns.OTHER) and revision.covers(int(each.position)):
                    del revised[at]
        elif (revision.turn or entry.turn) == turn and revision.is_of_prompt:
            if prompt_at is not None:
                revised[prompt_at] = _with_revised_prompt(revised[prompt_at], revision)
            while echoes:  # They have the old words.
                revised.pop(echoes.pop(), None)
        elif (revision.turn or entry.turn) == turn and revision.is_of_latest:
            if made := calls.get((revision.child, None, revision.tool_call_id)):
                for at in made.pop().places:
                    revised.pop(at, None)
        elif (revision.turn or entry.turn) == turn:
            kinds_with_content: set[str] = set()
            for at in places.get((revision.child, revision.message_id, revision.tool_call_id), ()):
                yield
                if at in revised and (frame := _rewritten(revised[at].frame, revision, kinds_with_content)):
                    revised[at] = replace(revised[at], frame=frame)
                else:
                    revised.pop(at, None)
    return list(revised.values())


def prompt_params_in(entries: Sequence[Entry]) -> Object:
    """The `params` of the prompt that the entries begin with, or an empty object if there is none."""
    if not entries or entries[0].mark != turns.PROMPT:
        return {}
    return object_or_empty(jsontext.loads(entries[0].frame).get("params"))


def _with_revised_prompt(prompt: Entry, revision: Revision) -> Entry:
    params = object_or_empty((frame := jsontext.loads(prompt.frame)).get("params"))
    params["prompt"] = revision.prompt_from(blocks_in(params.get("prompt")))
    meta = object_or_empty(params.get("_meta"))
    ours = object_or_empty(meta.get("relay")) | {"revised": True}  # A copy has this frame, and no revision.
    params["_meta"] = meta | {"relay": ours}
    # The layout of a `useChat` message's parts fits only the old blocks.
    object_or_empty(ours.get(AI_SDK_META)).pop("parts", None)
    return replace(prompt, frame=jsontext.dumps(frame))


@dataclass(slots=True)
class _Call:
    places: list[int]
    is_over: bool = False


def _note_call(calls: list[_Call], place: int, update: Object) -> None:
    """As in the fold, an id names a new call once the one before it is over."""
    if not calls or (update["sessionUpdate"] == "tool_call" and calls[-1].is_over):
        calls.append(_Call([]))
    calls[-1].places.append(place)
    if isinstance(status := update.get("status"), str):
        calls[-1].is_over = status in FINAL_STATUSES


def _ranges_in(given: object) -> list[tuple[int, int]]:
    """The ranges, or an empty list unless each is a pair of offsets and all are in order."""
    if not isinstance(given, list) or not all(isinstance(each, list) and len(each) == 2 for each in given):
        return []
    offsets = [offset for each in given for offset in each]
    is_valid = all(type(offset) is int for offset in offsets) and offsets == sorted(offsets)
    return [(first, last) for first, last in given] if is_valid else []


def _name_of(frame: Object) -> tuple[str | None, str | None]:
    """The message id and the tool call id by which a revision would name the frame's item."""
    update = object_or_empty(member(frame, "params", "update"))
    if update.get("sessionUpdate") in TOOL_UPDATES:
        return None, jsontext.as_text(update.get("toolCallId"))
    if update.get("sessionUpdate") in MESSAGE_UPDATES:
        return (update["messageId"] if isinstance(update.get("messageId"), str) else None), None
    return None, None


def _rewritten(data: bytes, revision: Revision, kinds_with_content: set[str]) -> bytes | None:
    """A message's first frame gets all of the new content, and its other frames go."""
    if revision.members is None:
        return None
    frame = jsontext.loads(data)
    update = frame["params"]["update"]
    kind = update["sessionUpdate"].removesuffix("_chunk")
    if kind == "tool_call_content":
        return None if "content" in revision.members else data
    if revision.message_id is not None:
        if kind in kinds_with_content:
            return None
        kinds_with_content.add(kind)
        if revision.child is None:  # The fold replaces no message of a sub-agent, so that stays a chunk.
            update["sessionUpdate"] = kind
    update |= revision.members
    return jsontext.dumps(frame)
