"""Gives a copy each user's message as the last AG-UI snapshot has left it.

An endpoint can redact or remove a user's message with a MESSAGES_SNAPSHOT. A revision covers only a change
of the prompt's text. AG-UI clients no longer show the rest either, so a copy must not have it.
"""

from typing import NamedTuple

from relay.dialects.ag_ui import parts
from relay.dialects.chat.content import message_id
from relay.dialects.chat.page_tools import user_blocks
from relay.protocol import jsontext, turns
from relay.protocol.conversation import placeholders
from relay.protocol.conversation.ag_ui_frames import AG_UI_META, MESSAGES_METHOD
from relay.protocol.conversation.ai_sdk_frames import AI_SDK_META
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.items import (
    Object,
    blocks_in,
    is_text,
    is_tool_result,
    object_or_empty,
    objects_in,
)
from relay.protocol.errors import RelayError
from relay.protocol.jsontext import member
from relay.protocol.pausable import Pausable


class _Difference(NamedTuple):
    """The part of an `_ag_ui/messages` frame that can concern a user's message."""

    offset: int
    renamed: dict[str, str]
    """The old id of each new one."""
    removed: list[str]
    changed: list[Object]


class _Rewrite(NamedTuple):
    offset: int
    message: Object | None
    """None if the snapshot has removed the message."""


class UserRewrites:
    """Call `read` for each turn of a path, newest first, and then `resolve`. After that, call `apply`."""

    def __init__(self) -> None:
        self._differences: list[_Difference] = []
        self._user_ids: set[str] = set()
        self._first_ids: dict[str, str] = {}
        """For a message that a snapshot has renamed, the id that it had at first."""
        self._last: dict[str, _Rewrite] = {}
        """The last rewrite of each message, by its first id."""

    @property
    def offsets(self) -> list[int]:
        """The offsets of the snapshots whose rewrites the copy gets."""
        return [rewrite.offset for rewrite in self._last.values()]

    def read(self, turn: FoldedTurn) -> Pausable[None]:
        for entry in reversed(turn.entries):
            if entry.mark == turns.OTHER and b'/messages"' in entry.frame:
                if (frame := jsontext.loads(entry.frame)).get("method") == MESSAGES_METHOD:
                    self._read_difference(int(entry.position), object_or_empty(frame.get("params")))
            elif entry.mark == turns.PROMPT and self._differences:
                self._user_ids.add(message_id(turn.id, member(jsontext.loads(entry.frame), "params")))
            yield

    def resolve(self) -> Pausable[None]:
        renamed_away = set[str]()
        for offset, renamed, removed, changed in reversed(self._differences):
            for new, old in renamed.items():
                self._first_ids[new] = self._first_ids.get(old, old)
                renamed_away.add(old)
            for name in removed:  # A snapshot also lists the old id of a renamed message as removed.
                if name not in renamed_away:
                    self._note(name, _Rewrite(offset, None))
                renamed_away.discard(name)
            for message in changed:
                self._note(message["id"], _Rewrite(offset, message))
            yield
        self._differences = []

    def apply(self, turn: int, offset: int, frame: Object) -> None:
        """Change a prompt, or a snapshot's difference, in place."""
        params = object_or_empty(frame.get("params"))
        if frame.get("method") == "session/prompt":
            if rewrite := self._after(offset, message_id(turn, params)):
                _rewrite_prompt(params, rewrite.message)
        elif frame.get("method") == MESSAGES_METHOD:
            for name in params.keys() & {"changed", "added"}:
                messages = (self._rewritten(offset, each) for each in objects_in(params[name]))
                params[name] = [each for each in messages if each is not None]

    def _read_difference(self, offset: int, params: Object) -> None:
        renamed = {
            new: old for new, old in object_or_empty(params.get("renamed")).items() if type(old) is str
        }
        removed = params["removed"] if isinstance(params.get("removed"), list) else []
        changed = list(filter(_is_users, objects_in(params.get("changed"))))
        self._user_ids.update(
            each["id"] for each in [*changed, *objects_in(params.get("added"))] if _is_users(each)
        )
        if renamed or removed or changed:
            removed = [name for name in removed if isinstance(name, str)]
            self._differences.append(_Difference(offset, renamed, removed, changed))

    def _note(self, name: str, rewrite: _Rewrite) -> None:
        if (first_id := self._first_ids.get(name, name)) in self._user_ids:
            self._last[first_id] = rewrite

    def _after(self, offset: int, name: str) -> _Rewrite | None:
        rewrite = self._last.get(self._first_ids.get(name, name))
        return rewrite if rewrite and rewrite.offset > offset else None

    def _rewritten(self, offset: int, message: Object) -> Object | None:
        if not (_is_users(message) and (rewrite := self._after(offset, message["id"]))):
            return message
        return rewrite.message and rewrite.message | {"id": message["id"]}


def _is_users(message: Object) -> bool:
    return message.get("role") == "user" and isinstance(message.get("id"), str)


def _rewrite_prompt(params: Object, message: Object | None) -> None:
    """The results of the page's tools stay. They came with the prompt, but are messages of their own."""
    ours = object_or_empty(member(params, "_meta", "relay"))
    content = message.get("content") if message else []
    if not placeholders.equal(content, parts.content_of(user_blocks(params))):
        params["prompt"] = [
            *filter(is_tool_result, blocks_in(params.get("prompt"))),
            *_blocks_of(content),
        ]
        object_or_empty(ours.get(AI_SDK_META)).pop("parts", None)
    # The prompt keeps the message's other members beside its blocks, and they may have been redacted too.
    object_or_empty(ours.get(AG_UI_META)).pop("message", None)
    if ours.pop("metadata", None) is not None and message and "metadata" in message:
        ours["metadata"] = message["metadata"]


def _blocks_of(content: object) -> list[Object]:
    try:
        return parts.blocks_of(content)
    except RelayError:  # A framework may give a file back in a form of its own.
        return parts.blocks_of(list(filter(is_text, objects_in(content))))
