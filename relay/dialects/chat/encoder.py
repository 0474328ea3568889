"""The base class of a chat protocol, which turns one turn's entries into that protocol's events.

The same entries always give the same events. So a response resumes by encoding its turn again and dropping
what the client already has, and the stored messages are what a client would have made of those events.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Sequence
from typing import Protocol

from relay.dialects import sse_event
from relay.dialects.chat.open_texts import OpenTexts
from relay.protocol import elicitations, frames, jsontext, notes, turns
from relay.protocol.conversation import placeholders
from relay.protocol.conversation.fold import Change, Conversation
from relay.protocol.conversation.items import (
    EndingItem,
    Item,
    MessageItem,
    Object,
    RequestItem,
    ToolItem,
    UpdateItem,
    blocks_in,
    is_text,
    object_or_empty,
    string_or,
)
from relay.protocol.conversation.revisions import Revision
from relay.protocol.jsontext import member
from relay.protocol.offsets import Position, encode_position
from relay.protocol.permissions import PERMISSION_METHOD, command_in, tool_call_in
from relay.protocol.reads.entries import Entry
from relay.protocol.sub_agents import child_of

Events = list[Object]

_SUB_AGENT_TEXTS = {
    "agent_message": "agent",
    "agent_message_chunk": "agent",
    "agent_thought": "thought",
    "agent_thought_chunk": "thought",
}
_KEPT_INPUT_BYTES = 1024
"""A finished tool call's input is remembered up to this size, for a later request that names the call."""


class GroupSerializer(Hashable, Protocol):
    """Serializes a text's further chunks. Readers whose serializers are equal can share one."""

    def serialize(self, deltas: Sequence[bytes]) -> bytes: ...


class TurnEncoder(ABC):
    """Folds each entry into the conversation, and asks the subclass for the events that show the change.

    Each reader has an encoder of its own, and a turn may have many megabytes. So an encoder forgets what it
    has sent: a message's content at once, and a tool call's output when the call is over.
    """

    name: str
    """The protocol's name in the replica's log."""
    answerable_methods: tuple[str, ...]
    """The methods of the agent's requests that this protocol's clients can answer."""
    trailer = b""
    """The bytes that follow a response's last event."""
    shares_deltas = True
    """Whether all readers get the same bytes for the further chunks of an open text, which bypass `encode`.

    A subclass that numbers its events or needs a whole text turns this off, and has `serialize_deltas`.
    """

    def __init__(self, turn: int) -> None:
        self.turn = turn
        self.delta_template: Object | None = None
        """If the last entry was a chunk of text, this is the event for the next chunk, without `delta`."""
        self.usage: Object | None = None
        self.open_requests: dict[str, RequestItem] = {}
        """The agent's requests that have no answer, by their keys."""
        self.tool_of_request: dict[str, ToolItem] = {}
        """The tool call that each permission request is about, by the request's key."""
        self.child: str | None = None
        """The session of the sub-agent that wrote the entry which is being encoded."""
        self._conversation = Conversation(keeps_items=False)
        self._texts = OpenTexts()
        self._sub_agent_messages: dict[tuple[str, str, str | None], MessageItem] = {}
        self._started_messages: set[str] = set()

    def encode(self, entry: Entry, *, is_pending: bool = False) -> Events:
        """The events for the turn's next entry. `is_pending` marks a request that has no answer yet."""
        self.delta_template, offset = None, int(entry.position)
        if entry.mark == turns.HOLE:
            return self.close_text() + self.encode_gap(int(entry.prev), offset)
        if entry.mark == turns.INVALID:
            return []
        frame, old_plan = jsontext.loads(entry.frame), self._conversation.plan
        is_permission = entry.mark == turns.ASK and frame.get("method") == PERMISSION_METHOD
        tool_events = self._encode_tool_in_request(frame, offset) if is_permission else []
        change = self._conversation.add_entry(entry)
        self.child = change.child
        ended = self._ended(self._texts.follow_endpoint(frame))
        if (events := self.embedded_events(entry, frame)) is None:
            events = self._encode_change(entry, frame, change, tool_events, is_pending=is_pending)
        if self._conversation.plan is not old_plan:
            events += self.encode_plan(self._conversation.plan)
        self._forget(change.item)
        return ended + events

    def _encode_change(
        self, entry: Entry, frame: Object, change: Change, tool_events: Events, *, is_pending: bool
    ) -> Events:
        item, blocks, replaces, revision, child = change
        update = object_or_empty(member(frame, "params", "update"))
        if revision:
            return self.close_text() + self.encode_revision(entry, revision, item)
        if entry.mark == turns.OTHER and frame.get("method") == elicitations.COMPLETION:
            return self.encode_completion(object_or_empty(frame.get("params")))
        match item:
            case MessageItem() if item.type != "user" and not (
                replaces and item.key in self._started_messages
            ):
                return self.encode_content(item, blocks, is_chunk=not replaces)
            case ToolItem():
                return self._ended(self._texts.close_of(child)) + self.encode_tool(item, update)
            case RequestItem() if entry.mark == turns.ASK:
                self.usage = notes.usage_in(frame) or self.usage
                self.open_requests[item.key] = item
                return self.close_text() + tool_events + self.encode_request(item, is_pending)
            case RequestItem():
                self.open_requests.pop(item.key, None)
                return self.encode_answer(item)
            case EndingItem() if entry.mark == turns.END:
                self.usage = notes.usage_in(frame) or self.usage
                return self.close_text() + self.encode_ending(item)
            case UpdateItem() if child is not None and update["sessionUpdate"] in _SUB_AGENT_TEXTS:
                return self._encode_sub_agent_text(child, item.key, update)
            case UpdateItem():
                return self.encode_update(update)
        return []

    def _encode_sub_agent_text(self, child: str, key: str, update: Object) -> Events:
        """The fold keeps a sub-agent's words as updates. A chat shows them as messages of their own."""
        kind, message_id = _SUB_AGENT_TEXTS[update["sessionUpdate"]], string_or(update.get("messageId"), None)
        message = self._sub_agent_messages.get(name := (child, kind, message_id))
        if message is None or (message_id is None and not self._texts.template_of(message)):
            message = self._sub_agent_messages[name] = MessageItem(kind, key, message_id, [], "")
        return self.encode_content(message, blocks_in(update.get("content")), is_chunk=True)

    def _forget(self, item: Item | None) -> None:
        if isinstance(item, MessageItem):
            item.replace([])
        elif isinstance(item, ToolItem) and item.is_over:
            item.content, item.raw_output = [], None
            if len(jsontext.dumps(item.raw_input)) > _KEPT_INPUT_BYTES:
                item.raw_input = None

    def serialize(self, events: Events, position: Position | None) -> bytes:
        """The SSE bytes for a response's next events, which complete the entry at `position` if one is given.

        Every event of the response passes here once, in order. A protocol that names or numbers its events
        overrides this. To resume by such a number, it starts at the turn's first event and returns no bytes
        for the events that the client has.
        """
        return unnamed_events(events, position)

    def serialize_deltas(self, deltas: Sequence[bytes]) -> bytes:
        """The SSE bytes for further chunks of the text of `delta_template`. Each is a JSON string."""
        raise NotImplementedError

    def group_serializer(self) -> GroupSerializer | None:
        """What does the work of `serialize_deltas` once for a group of readers, until `take_over`."""
        return None

    def take_over(self, serializer: GroupSerializer) -> None:
        """Move past what the group was sent. `serializer` equals this encoder's last `group_serializer`."""
        raise NotImplementedError

    def ends_response(self, entry: Entry) -> bool:
        """Whether the response ends after this entry's events.

        A request ends a response only while it is pending, so a later replay goes on past it. A protocol
        whose replays must be identical names no `answerable_methods`, and ends at each request here.
        """
        return entry.mark == turns.END

    def close_text(self) -> Events:
        """The events that end every open text."""
        return self._ended(self._texts.close_all())

    def _ended(self, templates: list[Object]) -> Events:
        return [event for template in templates for event in self.end_text(template)]

    def encode_content(self, message: MessageItem, blocks: Sequence[Object], *, is_chunk: bool) -> Events:
        events: Events = []
        self._started_messages.add(message.key)
        for block in blocks:
            if not is_text(block):
                events += self._ended(self._texts.close_of(self.child)) + self.encode_file(message, block)
            elif block["text"]:
                if (template := self._texts.template_of(message)) is None:
                    events += self._ended(self._texts.close_of(self.child))
                    starting, template = self.start_text(message)
                    events += starting
                    self._texts.open(message, self.child, template)
                events.append(self.encode_delta(template, block["text"]))
                self.delta_template = template if is_chunk and len(blocks) == 1 else None
        return events

    def encode_delta(self, template: Object, delta: str) -> Object:
        return template | {"delta": delta}

    def _encode_tool_in_request(self, request: Object, offset: int) -> Events:
        """A permission request may be the first frame to mention its tool call, or the call's input."""
        child = child_of(request)
        update = self._tool_update_for(object_or_empty(request.get("params")), f"permission-{offset}", child)
        known = self._conversation.tool(update["toolCallId"], child)
        self.child = known.child if known else child
        tool = self.tool_of_request[str(offset)] = self._conversation.update_tool(offset, update, self.child)
        return self.encode_tool(tool, update)

    def _tool_update_for(self, params: Object, fallback_id: str, child: str | None) -> Object:
        """The update after which a tool call shows what the request asks about.

        A chat client can approve only a tool call, so a request that names none gets one with `fallback_id`.
        """
        update = {name: value for name, value in tool_call_in(params).items() if name != "status"}
        update |= {"sessionUpdate": "tool_call_update", "_meta": params.get("_meta")}
        if update.get("toolCallId") is None:
            why = {"description": params["description"]} if params.get("description") else {}
            raw_input = update.get("rawInput", {})
            raw_input = why | raw_input if isinstance(raw_input, dict) else raw_input
            return (
                {"title": params.get("title")} | update | {"toolCallId": fallback_id, "rawInput": raw_input}
            )
        if (known := self._conversation.tool(update["toolCallId"], child)) is None:
            return update | {"title": update.get("title") or update.get("name") or params.get("title")}
        if command_in(params) is not None:
            update["rawInput"] = object_or_empty(known.raw_input) | update["rawInput"]
        if update.get("rawInput") is None or placeholders.equal(update["rawInput"], known.raw_input):
            return update
        # A client keeps the input of a call that is over or was asked about. The user would then approve
        # one command while looking at another, so the new input gets a new call.
        inherited = {"title": known.title, "kind": known.kind}
        if known.is_over:
            return inherited | update | {"sessionUpdate": "tool_call"}
        was_asked = known in self.tool_of_request.values()
        return inherited | update | {"toolCallId": fallback_id} if was_asked else update

    def encode_completion(self, params: Object) -> Events:
        """The user has finished at the URL that an input request asked them to open."""
        return []

    def encode_revision(self, entry: Entry, revision: Revision, item: Item | None) -> Events:
        """The agent has replaced or withdrawn something. `item` is what it replaced, if that is of this turn.

        Most protocols cannot take text back, so their readers get a notice, and then the new message.
        """
        meta = {"relay": {"reason": "revised", "revision": revision.params}}
        events = self.encode_update(frames.notice(revision.summary, "revised", "info") | {"_meta": meta})
        if isinstance(item, MessageItem):
            events += self.encode_content(item, item.content, is_chunk=False)
        return events

    def embedded_events(self, entry: Entry, frame: Object) -> Events | None:
        """If the frame was recorded from this same protocol, the original events. They replace the usual."""
        return None

    @abstractmethod
    def opening(self) -> Events:
        """The first events of a response. The entries up to its cursor have been encoded by then."""

    @abstractmethod
    def start_text(self, message: MessageItem) -> tuple[Events, Object]:
        """The events that start a text, and the template of the event that carries each `delta` of it."""

    @abstractmethod
    def end_text(self, template: Object) -> Events:
        """The events that end the text for which `start_text` returned this template."""

    @abstractmethod
    def encode_file(self, message: MessageItem, block: Object) -> Events:
        """A message has a content block that is not text."""

    @abstractmethod
    def encode_tool(self, tool: ToolItem, update: Object) -> Events:
        """A tool call has started or changed. `tool` is its state after the update."""

    @abstractmethod
    def encode_plan(self, steps: list[Object]) -> Events:
        """The agent has replaced its plan."""

    @abstractmethod
    def encode_update(self, update: Object) -> Events:
        """An update of an unknown kind has come, or one from a sub-agent that is no text and no tool call."""

    @abstractmethod
    def encode_gap(self, after: int, through: int) -> Events:
        """Some entries are gone. Only stored messages show this, because a response fails at a gap."""

    @abstractmethod
    def encode_request(self, request: RequestItem, is_pending: bool) -> Events:
        """The agent has asked for permission or for input."""

    @abstractmethod
    def encode_answer(self, request: RequestItem) -> Events:
        """A client has answered that request."""

    @abstractmethod
    def encode_pause(self, pending: Collection[int]) -> Events:
        """The last events of a response whose turn waits for the requests with these offsets."""

    @abstractmethod
    def encode_ending(self, ending: EndingItem) -> Events:
        """The last events of a response whose turn has ended."""

    @abstractmethod
    def encode_failure(self, code: str, message: str) -> Events:
        """The last events of a response that cannot go on."""


def unnamed_events(events: Events, position: Position | None = None) -> bytes:
    """One unnamed SSE event for each. Only the last has an id, so a client resumes between entries."""
    data = b"".join([sse_event(jsontext.dumps(event)) for event in events])
    return data if position is None or not data else b"%bid: %b\n\n" % (data[:-1], encode_position(position))


def output_of(tool: ToolItem) -> object:
    """The tool's raw output, or else its content. Content that is all text is joined into one string."""
    if tool.raw_output is not None:
        return tool.raw_output
    blocks = [object_or_empty(each.get("content")) for each in tool.content]
    return "\n".join(block["text"] for block in blocks) if all(map(is_text, blocks)) else tool.content
