"""Finds the whole messages of ACP v2 that replace a message of an earlier turn. No I/O.

Unlike a revision, such a frame names no turn, and looks like a new message. A `Conversation` that has both
turns notices it by itself. This is for those who fold each turn alone, as search and copies do.
"""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from relay.protocol import jsontext, turns
from relay.protocol.conversation.items import Object, object_or_empty
from relay.protocol.conversation.revisions import Revision
from relay.protocol.conversation.tree import Tree
from relay.protocol.jsontext import member
from relay.protocol.offsets import Position
from relay.protocol.pausable import Pausable
from relay.protocol.reads.entries import Entry
from relay.protocol.sub_agents import child_of

_OF_THE_AGENT = ("agent_message", "agent_thought")
_NAME_BYTES = 200

Name = tuple[str, str]
"""The kind of a message's whole update, and its id."""


class Mention(NamedTuple):
    """What one frame does to a message that has an id."""

    name: Name
    effect: Literal["grows", "replaces", "names", "withdraws"]
    position: Position
    target: int = 0
    """The turn from which a revision withdraws it."""


def name_in(frame: Object) -> Name | None:
    """The message that a chunk or a whole message is of. The fold replaces none of a sub-agent's."""
    update = object_or_empty(member(frame, "params", "update"))
    kind, message_id = str(update.get("sessionUpdate")).removesuffix("_chunk"), update.get("messageId")
    is_message = frame.get("method") == "session/update" and kind in ("user_message", *_OF_THE_AGENT)
    return (
        (kind, message_id) if is_message and isinstance(message_id, str) and child_of(frame) is None else None
    )


def mentions_in(entries: Iterable[Entry]) -> Pausable[list[Mention]]:
    found: list[Mention] = []
    for entry in entries:
        if entry.mark not in (turns.PROMPT, turns.HOLE, turns.INVALID) and b'"messageId"' in entry.frame:
            found += _mentions_of(entry)
            yield
    return found


def _mentions_of(entry: Entry) -> Iterator[Mention]:
    frame, at = jsontext.loads(entry.frame), entry.position
    if name := name_in(frame):
        if (update := frame["params"]["update"])["sessionUpdate"] != name[0]:
            yield Mention(name, "grows", at)
        else:
            yield Mention(name, "replaces" if "content" in update else "names", at)
    elif (revision := Revision.of(frame)) and revision.members is None and revision.child is None:
        for kind in _OF_THE_AGENT if revision.message_id else ():
            yield Mention((kind, str(revision.message_id)), "withdraws", at, revision.turn or entry.turn)


class MessageTurns:
    """Which turn each message is in. It is given the turns of any branches, oldest first."""

    def __init__(self) -> None:
        self._turns: dict[Name, list[int]] = {}
        """The turns that have begun a message of that name. One that has withdrawn it is negative."""

    @property
    def weight(self) -> int:
        return _NAME_BYTES * len(self._turns)

    def before(self, turn: int) -> "MessageTurns":
        """What was known before that turn was added."""
        earlier = MessageTurns()
        for name, found in self._turns.items():
            if kept := [each for each in found if abs(each) < turn]:
                earlier._turns[name] = kept
        return earlier

    def add(self, turn: int, mentions: Iterable[Mention], tree: Tree) -> Pausable[list[tuple[int, Mention]]]:
        """Returns each whole message that replaces one of an earlier turn, after that turn's id."""
        replacements = []
        for mention in mentions:
            known = self._turns.setdefault(mention.name, [])
            if mention.effect == "grows":  # A chunk never continues the message of an earlier turn.
                if known[-1:] != [turn]:
                    known.append(turn)
                continue
            home = next((each for each in reversed(known) if tree.descends(turn, abs(each))), 0)
            if mention.effect == "withdraws":
                if home == mention.target:
                    known.append(-turn)
            elif home <= 0:
                known.append(turn)
            elif home != turn and mention.effect == "replaces":
                replacements.append((home, mention))
            yield
        return replacements
