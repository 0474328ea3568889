"""Reads what an AG-UI client posts, and compares it with the thread in the log to find what is new."""

from functools import cached_property
from typing import Annotated, Any, NamedTuple

from msgspec import Struct

from relay.dialects.ag_ui import parts
from relay.dialects.ag_ui.differences import is_message
from relay.dialects.ag_ui.events import Run
from relay.dialects.ag_ui.state import STATE_PATCH_META, patch_if_shorter
from relay.dialects.ag_ui.stored import StoredThread, kept_in
from relay.dialects.chat.content import has_exchange, message_id, permission_result
from relay.dialects.chat.page_tools import user_blocks
from relay.protocol import elicitations, schema
from relay.protocol.conversation import placeholders
from relay.protocol.conversation.ag_ui_frames import AG_UI_META
from relay.protocol.conversation.items import Object, object_or_empty, objects_in, string_or
from relay.protocol.elicitations import ELICITATION_METHOD
from relay.protocol.errors import RelayError
from relay.protocol.jsontext import member
from relay.protocol.permissions import none_selected, selected
from relay.protocol.schema import JsonObject, Name, described_as

_FOR_THE_AGENT: Object = {"tools": [], "context": [], "state": {}, "forwardedProps": {}}
"""Each has the value that a client sends when it has nothing to say."""


class RunAgentInput(Struct, rename="camel"):
    """What an AG-UI client posts. `tools`, `context`, `state` and `forwardedProps` go to the agent."""

    thread_id: Annotated[Any, described_as(Name)]
    run_id: Annotated[Any, described_as(str)] = None
    parent_run_id: Annotated[Any, described_as(str)] = None
    protocol_version: Annotated[Any, described_as(str)] = None
    messages: list[Annotated[Any, described_as(JsonObject)]] = []
    resume: Annotated[Any, described_as(list[JsonObject])] = None
    tools: Annotated[Any, described_as(list[JsonObject])] = None
    context: Annotated[Any, described_as(list[JsonObject])] = None
    state: Any = None
    forwarded_props: Any = None


class NewPrompt(NamedTuple):
    results: list[Object]
    """The tool messages with the results of the page's own tools."""
    message: "UserMessage | None"
    follows: int | None
    """The turn that the prompt follows, if the client's messages show that."""
    replaces: int | None = None
    """The turn that the prompt edits or regenerates."""
    is_repeat: bool = False
    """Whether the thread has the message just so, under the same id."""


class RunRequest:
    def __init__(self, body: Object, *, keeps_history: bool = False) -> None:
        sent = schema.convert(RunAgentInput, body)
        self.chat = sent.thread_id
        ids = {"threadId": self.chat, "runId": string_or(sent.run_id, "run")}
        self.run = Run(ids, sent.protocol_version is not None)
        self.run_ids = {
            name: body[name] for name in ("runId", "parentRunId") if isinstance(body.get(name), str)
        }
        self._carried = {name: body[name] for name in _FOR_THE_AGENT if body.get(name) is not None}
        self.resume = objects_in(sent.resume)
        messages = [each for each in objects_in(sent.messages) if is_message(each)]
        self._last_from_user = [UserMessage(each) for each in messages if each["role"] == "user"][-2:]
        roles = [each["role"] for each in messages]
        self.has_exchange = has_exchange(roles)
        self.last_answer = next(
            (each["id"] for each in reversed(messages) if each["role"] == "assistant"), None
        )
        self.history = _before_what_is_new(messages) if keeps_history and self.has_exchange else []
        """The messages to import. The route drops them as soon as it can."""
        # A client posts its whole history, with every attachment. Of most messages, only the id is needed.
        self._messages = [each if each["role"] == "tool" else {"id": each["id"]} for each in messages]
        self._ends_with_user = roles[-1:] == ["user"]

    @property
    def has_user_message(self) -> bool:
        return bool(self._last_from_user)

    @property
    def tools(self) -> list[Object]:
        return objects_in(self._carried.get("tools"))

    def meta(self, thread: StoredThread, *, may_patch: bool) -> Object:
        """The tools, context, state and props for the agent, without the empty ones.

        An empty state is passed on only if the client has loaded the thread, and so means to clear it. A
        client sends an endpoint's whole state back each time, and the log keeps only what it has changed.
        `may_patch` says that the run goes on from `thread.state`.
        """
        meta = {name: value for name, value in self._carried.items() if value != _FOR_THE_AGENT[name]}
        may_have_state = thread.state is not None and not (may_patch and thread.state == {})
        if (
            may_have_state
            and self._carried.get("state") == {}
            and any(thread.get(m["id"]) for m in self._messages)
        ):
            meta["state"] = {}
        is_patchable = may_patch and thread.is_endpoints_state and "state" in meta
        if is_patchable and (patch := patch_if_shorter(thread.state, meta["state"])) is not None:
            del meta["state"]
            meta[STATE_PATCH_META] = patch
        return meta

    def last_shared_turn(self, thread: StoredThread) -> int:
        """The turn of the newest of the client's last two user messages that the thread has unchanged.

        Returns 0 if the thread has neither.
        """
        for message in reversed(self._last_from_user):
            if (known := thread.get(message.id)) and message.is_like(known, thread):
                return thread.turn_of[message.id]
        return 0

    def has_sent(self, turn: int, prompt: Object) -> bool:
        """Whether a prompt in the log is one of the client's last two user messages."""
        logged_id, blocks = message_id(turn, prompt), user_blocks(prompt)
        return any(each.id == logged_id and each.has_blocks(blocks) for each in self._last_from_user)

    def has_started(self, turn: int, prompt: Object) -> bool:
        """Whether a prompt in the log came with this same run."""
        is_same_run = placeholders.equal(self.run_ids.get("runId", ...), kept_in(prompt).get("runId"))
        return is_same_run and message_id(turn, prompt) == self._last_from_user[-1].id

    def new_prompt(self, thread: StoredThread) -> NewPrompt | None:
        """The prompt in this request, or None if the request has nothing that could be one.

        A prompt has the new results of the client's own tools, and the last message if that is the user's.
        """
        posted = [each for each in self._messages if "role" in each]
        results = list({each["toolCallId"]: each for each in posted if thread.is_new_result(each)}.values())
        follows = self._follows(thread)
        only_results = NewPrompt(results, None, follows) if results else None
        if not self._ends_with_user:
            return only_results
        new = self._last_from_user[-1]
        if known := thread.get(new.id):
            prompt, is_repeat = thread.prompts[turn := thread.turn_of[new.id]], new.is_like(known, thread)
            is_agents = member(prompt.message, "id") != thread.first_id_of.get(new.id, new.id)
            if is_agents or (is_repeat and (results or self.resume)):
                return only_results  # A client posts a result after its call, which need not be at the end.
            # The results that came with the replaced prompt belong to the new one too.
            old = {(each["id"], each["toolCallId"]) for each in prompt.results}
            kept = [each for each in posted if (each["id"], string_or(each.get("toolCallId"), None)) in old]
            return NewPrompt([*kept, *results], new, None, turn, is_repeat)
        # A message with no known message before it may be from a client that has not loaded the thread. But
        # if it repeats the thread's only prompt, it regenerates that turn.
        first = thread.messages[0] if len({*thread.turn_of.values()}) == 1 and thread.messages else None
        if follows is None and first and new.is_like(first, thread):
            return NewPrompt([], new, None, thread.turn_of[first["id"]])
        return NewPrompt(results, new, follows)

    def _follows(self, thread: StoredThread) -> int | None:
        """The last turn of which the client has a message, or a later one that has no message to have."""
        if not (last := max((thread.turn_of.get(each["id"], 0) for each in self._messages), default=0)):
            return None
        if last == thread.turn:
            return last
        own_turns = (thread.turn_of[each["id"]] for each in thread.messages if each["role"] != "activity")
        missed = min((turn for turn in own_turns if turn > last), default=thread.turn + 1)
        return max(turn for turn in thread.prompts if turn < missed)


class UserMessage:
    def __init__(self, message: Object) -> None:
        self.id: str = message["id"]
        self.as_sent = message

    @cached_property
    def blocks(self) -> list[Object]:
        return parts.blocks_of(self.as_sent.get("content"))

    @property
    def kept(self) -> Object:
        """For the prompt's `_meta.relay.agUi`: the members that ACP's prompt has no place for."""
        usual = ("id", "role", "content", "metadata")
        rest = {
            name: value for name, value in self.as_sent.items() if name not in usual and value is not None
        }
        return {"message": rest} if rest else {}

    def has_blocks(self, logged: list[Object]) -> bool:
        """The relay may fill in the name and media type of a link, so only its URL counts."""
        ours, theirs = (
            [each.get("uri") or parts.plain(each) for each in blocks] for blocks in (self.blocks, logged)
        )
        return placeholders.equal(ours, theirs)

    def is_like(self, known: Object, thread: StoredThread) -> bool:
        """Whether this says what the thread's message says, or said before a snapshot changed it."""
        return known["role"] == "user" and (
            placeholders.equal(self.as_sent.get("content"), known.get("content"))
            or self.has_blocks(thread.prompts[thread.turn_of[known["id"]]].blocks)
        )


def _before_what_is_new(messages: list[Object]) -> list[Object]:
    """A run brings the user's message at its end, or else the results there."""
    if messages[-1]["role"] == "user":
        return messages[:-1]
    end = len(messages)
    while messages[end - 1]["role"] == "tool":
        end -= 1
    return messages[:end]


def result_of(request: Object, entry: Object) -> Object:
    """The reply to a permission request or an input request, for an entry of `resume`."""
    payload, is_resolved = entry.get("payload"), entry.get("status") == "resolved"
    meta: Object = {
        AG_UI_META: {name: entry[name] for name in ("status", "payload", "metadata") if name in entry}
    }
    if isinstance(reason := member(payload, "reason"), str):
        meta["reason"] = reason
    own = {"_meta": meta}
    approved = payload if isinstance(payload, bool) else member(payload, "approved")
    if request.get("method") == ELICITATION_METHOD:
        if is_resolved and elicitations.url_in(request.get("params")):
            return {"action": "decline" if approved is False else "accept"}
        return (
            {"action": "accept", "content": object_or_empty(payload)} if is_resolved else {"action": "cancel"}
        )
    if not is_resolved:
        return none_selected() | own
    if member(request, "params", "_meta", AG_UI_META) is not None:
        # The request is from an AG-UI endpoint, which judges the payload itself.
        return permission_result(request, approved is not False) | own
    if isinstance(option := member(payload, "optionId"), str):
        return selected(option) | own
    if not isinstance(approved, bool):
        raise RelayError("invalid_reply", 'the payload needs "approved", a boolean')
    return permission_result(request, approved) | own
