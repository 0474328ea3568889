"""A path's folded turns as the entries of its copy.

The copy keeps the offsets. So it has the same turn ids and times, and the same ids for the messages and tool
calls that the chat protocols name by offset.
"""

import re
from collections.abc import Sequence
from urllib.parse import unquote

from relay.dialects.ag_ui.state import STATE_PATCH_META, State
from relay.dialects.chat import page_tools
from relay.dialects.copies.edits import Parsed, TurnEditor
from relay.dialects.copies.user_messages import UserRewrites
from relay.dialects.openai.requests import OPENAI_META, SYSTEM_TEXTS
from relay.protocol import files, frames, jsontext, subjects, turns
from relay.protocol.conversation import ag_ui_frames
from relay.protocol.conversation.ag_ui_frames import AG_UI_META
from relay.protocol.conversation.ai_sdk_frames import AI_SDK_META
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.items import Object, object_or_empty
from relay.protocol.jsontext import member, picked
from relay.protocol.pausable import Pausable
from relay.protocol.reads.entries import Entry

COPY_METHOD = "_relay/copy"
"""A copy's last frame. Its offset is new, so no cache takes the copy for an earlier session with its id."""

_LINK = re.compile(
    rb'v1/sessions/([^/?#"\\\s]+)/files/(%b)(?:\?\w+=[\w=&%%.~-]*[\w=~-])?' % files.ID_PATTERN.encode(),
    re.IGNORECASE,
)
_OF_A_MESSAGE = {AI_SDK_META: ("parts", "members"), AG_UI_META: ("message",)}
"""In a prompt's `_meta.relay`, the members that belong to the user's message, and not to its request."""
_OF_AN_ANSWER = (AG_UI_META, page_tools.RESULTS_META, "reason", "relay")


class TurnCopier:
    """Is given the turns of one path, oldest first."""

    def __init__(
        self, source: str, target: str, rewrites: UserRewrites, *, is_share: bool, only_state_at: int = 0
    ) -> None:
        """A share gets nothing that only an agent needs, such as AG-UI's state.

        With `only_state_at`, a fork gets just the state that the entry at that offset leaves. Earlier states
        may quote a message that has been revised.
        """
        self._source, self._target, self._is_share = source, target, is_share
        self._only_state_at, self._state, self._editor = only_state_at, State(), TurnEditor()
        self._rewrites = rewrites

    def entries(
        self, turn: FoldedTurn, later_revisions: Sequence[Entry], replacements: Sequence[Entry]
    ) -> Pausable[list[Entry]]:
        """The turn's entries in the copy. They may have placeholders, and links to the source's files."""
        copied: list[Entry] = []
        for parsed in (
            yield from self._editor.edit(turn.id, [*turn.entries, *later_revisions], replacements)
        ):
            entry = parsed.entry
            if not parsed.frame:  # A gap has no turn of its own.
                before = copied[-1].turn if copied else turn.id
                copied.append(Entry(entry.position, entry.frame, entry.turn or before, entry.mark))
            elif self._keeps_state_change(parsed):
                self._rewrites.apply(turn.id, int(entry.position), parsed.frame)
                copied.append(Entry(entry.position, self._frame(parsed), entry.turn, entry.mark))
            yield
        if not copied or int(copied[0].position) != turn.id or copied[0].mark == turns.HOLE:
            # The frame that began the turn has been withdrawn or trimmed.
            copied.insert(
                0, Entry(turn.id, jsontext.dumps(frames.running(self._target)), turn.id, turns.RUNNING)
            )
        return copied

    def with_own_links(self, frame: bytes) -> tuple[bytes, set[str]]:
        """The frame with each link to a file of the source leading to the copy's, and those files' ids."""
        file_ids = set[str]()

        def replace(link: re.Match[bytes]) -> bytes:
            if unquote(link[1].decode()) != self._source:
                return link[0]
            file_ids.add(file_id := link[2].decode().lower())
            return files.url_of(self._target, file_id)[1:].encode()

        return _LINK.sub(replace, frame) if b"/files/" in frame else frame, file_ids

    def _frame(self, parsed: Parsed) -> bytes:
        params, mark = parsed.params, parsed.entry.mark
        if params.get("sessionId") == self._source:
            params["sessionId"] = self._target
        if mark == turns.PROMPT:
            _set_meta(params, self._of_prompt(object_or_empty(params.get("_meta"))))
        elif mark == turns.ANSWER and self._is_share:
            result = object_or_empty(parsed.frame.get("result"))
            meta = object_or_empty(result.get("_meta"))
            tools = _tool_names(meta.get(page_tools.INPUT_META))
            _set_meta(
                result, picked(meta, *_OF_AN_ANSWER) | ({page_tools.INPUT_META: tools} if tools else {})
            )
        elif mark == turns.CANCEL and self._is_share:
            _set_meta(params, {})
        data = jsontext.dumps(parsed.frame)
        return subjects.without_others(data, None) if self._is_share and subjects.may_name_any(data) else data

    def _of_prompt(self, meta: Object) -> Object:
        """The parent goes, since a copy has one branch. So do the ids of the chat and the run."""
        old = object_or_empty(meta.get("relay"))
        ours = picked(old, "messageId", "metadata", "revised", *["sub"] * (not self._is_share))
        for dialect, names in _OF_A_MESSAGE.items():
            kept = picked(object_or_empty(old.get(dialect)), *names, *["resume"] * (not self._is_share))
            ours |= {dialect: kept} if kept else {}
        if OPENAI_META in old and not self._is_share:
            ours[OPENAI_META] = picked(object_or_empty(old[OPENAI_META]), SYSTEM_TEXTS)
        others = _tool_names(meta) if self._is_share else {**meta}
        others.pop("relay", None)
        return others | ({"relay": ours} if ours else {})

    def _keeps_state_change(self, parsed: Parsed) -> bool:
        """Takes AG-UI's state out of a frame, if need be. Returns whether anything of the frame is left."""
        if not (self._is_share or self._only_state_at):
            return True
        is_last = not self._is_share and int(parsed.entry.position) == self._only_state_at
        if effect := ag_ui_frames.effect_on_state(parsed.entry):
            params, event = parsed.params, parsed.of_method(ag_ui_frames.EVENT_METHOD, "event")
            if not self._is_share and effect == "sets":
                self._state.set(event["snapshot"] if event else params["value"])
            elif not self._is_share:
                self._state.patch(event.get("delta") if event else params.get("patch"))
            if is_last:
                value = {"sessionId": self._target, "value": self._state.value}
                parsed.frame = frames.notification(ag_ui_frames.STATE_METHOD, value)
            return is_last
        if not self._is_share and self._state.take_from(meta := _sent_by_client(parsed.entry, parsed.frame)):
            meta.pop("state", None)
            meta.pop(STATE_PATCH_META, None)
            meta |= {"state": self._state.value} if is_last else {}
        return True


def last_state_change(turn: FoldedTurn) -> int:
    """The offset of the turn's last entry that changes AG-UI's state, or 0."""
    for entry in reversed(turn.entries):
        may_be_clients = entry.mark in (turns.PROMPT, turns.ANSWER) and b"tate" in entry.frame
        sent = _sent_by_client(entry, jsontext.loads(entry.frame)) if may_be_clients else {}
        if ag_ui_frames.effect_on_state(entry) or "state" in sent or STATE_PATCH_META in sent:
            return int(entry.position)
    return 0


def _sent_by_client(entry: Entry, frame: Object) -> Object:
    """The tools, context and state that came with a prompt or an answer."""
    if entry.mark == turns.PROMPT:
        return object_or_empty(member(frame, "params", "_meta"))
    is_answer = entry.mark == turns.ANSWER
    return object_or_empty(member(frame, "result", "_meta", page_tools.INPUT_META)) if is_answer else {}


def _tool_names(meta: object) -> Object:
    """A chat shows the result of a page's tool only if the page had offered that tool."""
    offered = sorted(page_tools.tool_names(meta))
    return {"tools": [{"name": name} for name in offered]} if offered else {}


def _set_meta(holder: Object, meta: Object) -> None:
    holder.pop("_meta", None)
    holder |= {"_meta": meta} if meta else {}
