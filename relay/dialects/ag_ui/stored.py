"""The thread and the state that the log has: folded turns, as a client would have seen them live."""

from collections.abc import Container, Sequence
from functools import partial
from typing import NamedTuple

from relay.dialects.ag_ui import results
from relay.dialects.ag_ui.events import RunEncoder
from relay.dialects.ag_ui.parts import content_of
from relay.dialects.ag_ui.state import STATE_PATCH_META, State
from relay.dialects.ag_ui.thread import MESSAGES_CHANGED, Thread
from relay.dialects.chat import page_tools
from relay.dialects.chat.content import message_id
from relay.dialects.chat.encoder import Events
from relay.dialects.chat.gate import encode_stored_turn
from relay.dialects.chat.page_tools import INPUT_META
from relay.protocol.conversation.ag_ui_frames import AG_UI_META
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.items import EndingItem, Object, RequestItem, object_or_empty
from relay.protocol.conversation.revisions import as_if_revised, prompt_params_in, without_own_revisions
from relay.protocol.jsontext import member
from relay.protocol.pausable import Pausable
from relay.protocol.reads.entries import Entry

_PAGE_RESULT = "_PAGE_RESULT"
"""The type of an event that never leaves the relay. Its `message` is the result of a page's tool."""


class _StateChange(NamedTuple):
    is_whole: bool
    value: object
    """The whole state, or else a patch."""
    is_endpoints: bool


class StoredPrompt(NamedTuple):
    message: Object | None
    blocks: list[Object]
    """The blocks that `message` was made of."""
    results: list[Object]
    """The results of the page's own tools that came with it."""
    dismisses: bool
    """Whether it has told the endpoint that the interrupts of the turn before are cancelled."""


class _StoredTurn(NamedTuple):
    """What one turn adds to its thread."""

    prompt: StoredPrompt
    page_tools: set[str]
    page_calls: list[str]
    """The calls that the endpoint has left to the page by their ids."""
    events: Events
    state_changes: list[_StateChange]
    paused_at: int
    is_cut_off: bool


class StoredThread(Thread):
    """Its messages and its state may have placeholders."""

    def __init__(self) -> None:
        super().__init__()
        self.state: object = None
        self.is_endpoints_state = False
        """Whether an endpoint has ever changed the state. Other agents get only what the client sends."""
        self.patches: list[object] = []
        """The patches since the log last had the whole state."""
        self.paused_at = 0
        """The offset of the pending request at which the last turn's messages stop, or 0."""
        self.prompts: dict[int, StoredPrompt] = {}
        """Each turn's prompt, by the turn's id, oldest first."""
        self.cut_off: set[int] = set()
        """The turns that a Stop or a failure has ended before their agent did."""
        self._turns: dict[int, _StoredTurn] = {}
        self._whole_state: object = None

    def is_new_result(self, message: Object) -> bool:
        """Whether this answers an open call of the page's own tool. A client may answer only those."""
        call_id = message.get("toolCallId")
        if not (found := self.open_call(call_id)) or self.has_result(message["id"], str(call_id)):
            return False
        turn, name = self._turns[found[0]], member(found[1], "function", "name")
        return call_id in turn.page_calls or (isinstance(name, str) and name in turn.page_tools)

    def read(self, path: Sequence[FoldedTurn], *, is_gated: bool = True) -> Pausable[None]:
        """Add the turns. If `is_gated`, a running turn's messages stop where its response would."""
        for turn in path:
            make = partial(_stored_turn, turn, self.calls, is_gated)
            yield from self._add_turn(turn.id, (yield from turn.view("ag-ui", make)))
        state = State(self._whole_state)
        for patch in self.patches:
            state.patch(patch)
            yield
        self.state = state.value

    def _add_turn(self, turn: int, stored: _StoredTurn) -> Pausable[None]:
        if stored.prompt.dismisses:
            self.cut_off.discard(self.turn)
        self.cut_off |= {turn} if stored.is_cut_off else set()
        self.turn, self.paused_at = turn, stored.paused_at
        self._turns[turn], self.prompts[turn] = stored, stored.prompt
        for result in filter(self.is_new_result, stored.prompt.results):
            self.append(result)
        if stored.prompt.message:
            self.append(stored.prompt.message)
        for event in stored.events:
            if event["type"] != _PAGE_RESULT:
                self.apply(event)
            elif self.is_new_result(event["message"]):
                self.append(event["message"])
            yield
        self._join_deltas()  # Joining those of all turns at once would be one long step.
        for change in stored.state_changes:
            self.is_endpoints_state |= change.is_endpoints
            if change.is_whole:
                self._whole_state, self.patches = change.value, []
            else:
                self.patches.append(change.value)


class _StoringEncoder(RunEncoder):
    """Leaves snapshots as the differences that the log has, and puts the changes of the state aside."""

    def __init__(self, turn: int, earlier_call_ids: Container[str]) -> None:
        super().__init__(turn, earlier_call_ids)
        self.state_changes: list[_StateChange] = []
        self.page_tools: set[str] = set()
        self.is_cut_off = False

    def take_state_from(self, meta: Object) -> Events:
        if "state" in meta or STATE_PATCH_META in meta:
            is_whole = "state" in meta
            self.state_changes.append(
                _StateChange(is_whole, meta["state" if is_whole else STATE_PATCH_META], False)
            )
        return []

    def set_state(self, value: object) -> None:
        self.state_changes = [_StateChange(True, value, True)]

    def patch_state(self, patch: object) -> None:
        self.state_changes.append(_StateChange(False, patch, True))

    def encode_messages(self, entry: Entry, params: Object) -> Events:
        return [params | {"type": MESSAGES_CHANGED}]

    def encode_answer(self, request: RequestItem) -> Events:
        self.page_tools |= page_tools.tool_names(member(request.result, "_meta", INPUT_META))
        given = results.messages_in_answer(request.result)
        return super().encode_answer(request) + [{"type": _PAGE_RESULT, "message": each} for each in given]

    def encode_ending(self, ending: EndingItem) -> Events:
        is_endpoints = self.final_event and member(self.final_event, "outcome", "type") != "interrupt"
        self.is_cut_off = ending.stop_reason != "end_turn" and not is_endpoints
        return super().encode_ending(ending)


def _stored_turn(turn: FoldedTurn, earlier_call_ids: Container[str], is_gated: bool) -> Pausable[_StoredTurn]:
    entries = yield from as_if_revised(turn.id, without_own_revisions(turn.entries, AG_UI_META))
    prompt, encoder = prompt_params_in(entries), _StoringEncoder(turn.id, earlier_call_ids)
    events, paused_at = yield from encode_stored_turn(encoder, entries, is_gated=is_gated)
    return _StoredTurn(
        _stored_prompt(turn.id, prompt),
        page_tools.tool_names(prompt.get("_meta")) | encoder.page_tools,
        encoder.pending_call_ids,
        [event for event in events if not event["type"].startswith("STATE_")],
        encoder.state_changes,
        paused_at,
        encoder.is_cut_off,
    )


def kept_in(prompt: Object) -> Object:
    """What the `params` of an AG-UI client's prompt keep of its request."""
    return object_or_empty(member(prompt, "_meta", "relay", AG_UI_META))


def _stored_prompt(turn: int, prompt: Object) -> StoredPrompt:
    blocks, kept = page_tools.user_blocks(prompt), kept_in(prompt)
    message: Object | None = None
    if (content := content_of(blocks)) != []:
        metadata = member(prompt, "_meta", "relay", "metadata")
        message = {"id": message_id(turn, prompt), "role": "user", "content": content}
        message = object_or_empty(kept.get("message")) | message
        message |= {"metadata": metadata} if isinstance(metadata, dict) else {}
    return StoredPrompt(message, blocks, results.messages_in_prompt(prompt), "resume" in kept)
