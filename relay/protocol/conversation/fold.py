"""Folds frames into a conversation's items. `reduce` in the JavaScript client must give the same items."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple, TypeVar

from relay.protocol import frames, jsontext, turns
from relay.protocol.conversation.items import (
    EndingItem,
    GapItem,
    InvalidItem,
    Item,
    MessageItem,
    Object,
    RequestItem,
    ToolItem,
    UpdateItem,
    blocks_in,
    child_of_item,
    object_or_empty,
    objects_in,
    string_or,
)
from relay.protocol.conversation.revisions import MESSAGE_UPDATES, TOOL_UPDATES, Revision
from relay.protocol.jsontext import member
from relay.protocol.reads.entries import Entry
from relay.protocol.sub_agents import SubAgents, child_of

_MESSAGE_TYPES = {"user_message": "user", "agent_message": "agent", "agent_thought": "thought"}
_INFO = re.compile("(available_commands|config_option|current_mode|session_info|usage)_update")

T = TypeVar("T", bound=Item)


class Change(NamedTuple):
    """What one frame did, for those who show a conversation as it grows."""

    item: Item | None = None
    """The item that the frame added or changed."""
    blocks: Sequence[Object] = ()
    """The content blocks that the frame brought to a message."""
    replaces: bool = False
    """Whether that content stands in place of any that the message had."""
    revision: Revision | None = None
    """Set if the frame is a revision. `item` is then what it replaced, if the conversation has that."""
    child: str | None = None
    """The session of the sub-agent whose frame this is."""


class Conversation:
    def __init__(self, *, keeps_items: bool = True) -> None:
        """Without `keeps_items`, only `Change` gives the items, so a long turn takes little memory."""
        self._keeps_items = keeps_items
        self.plan: list[Object] = []
        self.info: dict[str, Object] = {}
        """The latest of each kind of update about the session, such as `usage_update`."""
        self._items: list[Item] = []
        self._last: Item | None = None
        """The last item, not counting a sub-agent's and updates of unknown kinds. Those split no sentence."""
        self._last_of: dict[str, Item] = {}
        """Each sub-agent's last item."""
        self._sub_agent_messages: dict[tuple[str | None, str, str | None], UpdateItem] = {}
        self._sub_agents = SubAgents()
        """The log has the flag on a sub-agent's frames. This is for older logs, and for other sources."""
        self._messages: dict[tuple[str, str | None], MessageItem] = {}
        self._tools: dict[tuple[str | None, str], ToolItem] = {}
        self._prompts: list[MessageItem] = []
        """This turn's prompts to which the agent has not given a message id."""
        self._pending: list[tuple[str, RequestItem]] = []
        self._tracker = turns.TurnTracker()
        self._turn: int | None = None
        self._ending: EndingItem | None = None

    @property
    def items(self) -> list[Item]:
        for item in self._items:
            if isinstance(item, MessageItem | UpdateItem):
                item.join()
        return self._items

    @property
    def running(self) -> bool:
        return self._tracker.turn > 0

    def tool(self, call_id: object, child: str | None = None) -> ToolItem | None:
        """The latest tool call with this id that the agent, or that sub-agent, has made.

        An agent may also ask permission for a call of its sub-agent.
        """
        if (own := self._tools.get((child, wanted := jsontext.as_text(call_id)))) or child is not None:
            return own
        others = (tool for tool in reversed(self._tools.values()) if tool.tool_call_id == wanted)
        return next((tool for tool in others if not tool.is_over), None)

    def update_tool(self, offset: int, update: Object, child: str | None = None) -> ToolItem:
        """Add or change a tool call of the agent, or of that sub-agent."""
        tool = self._tools.get(name := (child, jsontext.as_text(update.get("toolCallId"))))
        # Agents reuse ids, even within a turn, but a call may also finish after its turn.
        if not tool or (update["sessionUpdate"] == "tool_call" and (tool.is_over or self._is_past(tool))):
            blank = ToolItem("tool", str(offset), name[1], "", "other", "pending", [], [], child=child)
            tool = self._tools[name] = self._put(blank)
        tool.update(update)
        return tool

    def forget(self) -> None:
        """Discard the items so far. Call this only at an ending, so that no message is cut in two."""
        del self._items[:-1]
        self._messages, self._tools, self._last_of, self._sub_agent_messages = {}, {}, {}, {}

    def interrupt(self, item: GapItem | InvalidItem) -> None:
        """Add an item for a gap or an invalid entry. A gap may have taken the turn's ending."""
        self._put(item)
        self._turn = None if isinstance(item, GapItem) else self._turn

    def add(self, offset: int, data: bytes) -> Change:
        """Fold a frame that has no stored mark, as a client gets it. The frames so far decide its meaning."""
        marked = self._sub_agents.attribute(frames.parse(data, frames.NO_LIMITS))
        (mark, request_id), was_running = self._tracker.resolve(marked), self.running
        # After an announced turn, content is a straggler or a replay, and starts none.
        if not (mark == turns.CONTENT and self._ending and self._ending.turn):
            self._tracker.fold(marked, offset)
        return self._apply(offset, marked.data, mark, request_id, was_running=was_running)

    def add_entry(self, entry: Entry) -> Change:
        """Fold a frame from the log, with the meaning that the log gave it when it was appended.

        The frames alone can give another meaning. They do not say whether content has started a turn, and a
        read may begin after the client's call that an error answers.
        """
        offset = int(entry.position)
        marked = self._sub_agents.attribute(frames.parse_stored(entry.frame))
        mark, request_id = entry.mark, marked.id or marked.key
        # An ending between turns is stored as OTHER, since it ends no turn, but a conversation shows it.
        if mark == turns.OTHER and entry.turn <= 0 and self._tracker.resolve(marked)[0] == turns.END:
            mark = turns.END
        if mark != turns.CONTENT or entry.turn > 0:
            self._tracker.fold(turns.MarkedFrame(entry.frame, mark, request_id), offset)
        self._tracker.turn = entry.turn
        if entry.mark == turns.END and self._has_only_stragglers():
            # The log's turn ends here, but `reduce` lists no second ending in a row, so neither do we.
            return Change(EndingItem("ending", str(offset), None, *_outcome(jsontext.loads(entry.frame))))
        return self._apply(offset, marked.data, mark, request_id, was_running=entry.mark == turns.END)

    def _has_only_stragglers(self) -> bool:
        """Whether the frames since an announced turn's ending have announced no turn and added no item."""
        return bool(self._ending and self._ending.turn and not self._turn and self._items[-1] is self._ending)

    def _apply(
        self, offset: int, data: bytes, mark: turns.Mark, request_id: str, *, was_running: bool
    ) -> Change:
        """Change the items for a frame whose mark is settled. `was_running` matters only for an ending."""
        frame, key = jsontext.loads(data), str(offset)
        if mark in turns.STARTS:
            self._turn = self._turn or offset
        if mark == turns.PROMPT:
            content = blocks_in(member(frame, "params", "prompt"))
            self._prompts.append(prompt := MessageItem("user", key, None, content, "", prompt=True))
            prompt.revised = member(frame, "params", "_meta", "relay", "revised") is True
            return Change(self._put(prompt), content)
        if mark == turns.ASK:
            self._pending.append((request_id, request := RequestItem("request", key, frame, True, None)))
            return Change(self._put(request), child=child_of(frame))
        if mark == turns.ANSWER:
            closed = self._close(request_id, frame.get("result"))
            return Change(closed, child=child_of(closed.request) if closed else None)
        if mark == turns.END and (was_running or self._items[-1:] != [self._ending]):
            self._close(None, None)
            self._prompts.clear()
            self._ending, self._turn = EndingItem("ending", key, self._turn, *_outcome(frame)), None
            return Change(self._put(self._ending))
        if revision := Revision.of(frame):
            return self._revise(revision)._replace(child=revision.child)
        update = object_or_empty(member(frame, "params", "update"))
        if frame.get("method") == "session/update" and isinstance(update.get("sessionUpdate"), str):
            child = child_of(frame)
            if update["sessionUpdate"] in TOOL_UPDATES:
                return Change(self.update_tool(offset, update, child), child=child)
            if child is None:
                return self._update(key, update)
            return Change(
                self._add_sub_agent_update(child, UpdateItem("update", key, update, child)), child=child
            )
        return Change(child=child_of(frame))

    def _add_sub_agent_update(self, child: str, item: UpdateItem) -> UpdateItem:
        """Add the update, or join it to its message. With no id, that is the sub-agent's last item."""
        if not self._keeps_items:
            return self._put(item)
        name = (child, *item.name)
        last = self._last_of.get(child) if name[2] is None else self._sub_agent_messages.get(name)
        if isinstance(last, UpdateItem) and not self._is_past(last) and last.absorbs(item):
            return last
        self._sub_agent_messages[name] = self._put(item)
        return item

    def _update(self, key: str, update: Object) -> Change:
        kind: str = update["sessionUpdate"]
        if message_type := _MESSAGE_TYPES.get(kind.removesuffix("_chunk")):
            blank = MessageItem(message_type, key, string_or(update.get("messageId"), None), [], "")
            return self._replace(blank, update) if kind in _MESSAGE_TYPES else self._grow(blank, update)
        if kind in ("plan", "plan_removed"):
            self.plan = _plan(update) if kind == "plan" else []
        elif kind == "plan_update" and member(update, "plan", "type") == "items":
            self.plan = _plan(update["plan"])
        elif _INFO.fullmatch(kind):
            self.info[kind] = self.info.get(kind, {}) | update
        elif kind != "state_update":
            return Change(self._put(UpdateItem("update", key, update)))
        return Change()

    def _grow(self, blank: MessageItem, update: Object) -> Change:
        message, blocks = None, []
        for block in blocks_in(update.get("content")):
            last = self._last if isinstance(self._last, MessageItem) else None
            if blank.type == "user" and last and last.is_echoed_by(block):
                continue
            message = last if blank.message_id is None else self._messages.get(blank.name)
            if not message or message.name != blank.name or message.prompt or self._is_past(message):
                message = self._messages[blank.name] = self._put(blank)
            message.grow(block)
            blocks.append(block)
        return Change(message, blocks)

    def _replace(self, blank: MessageItem, update: Object) -> Change:
        """Add or replace a whole message, as ACP v2 sends them. The user's first one echoes the prompt."""
        message = None if blank.message_id is None else self._messages.get(blank.name)
        if not message and blank.type == "user" and self._prompts:
            message = self._prompts[-1] if blank.message_id is None else self._prompts.pop()
        message = self._messages[blank.name] = message or self._put(blank)
        message.message_id = blank.message_id
        if "content" not in update:
            return Change(message)
        message.replace(blocks_in(update["content"]))
        return Change(message, message.content, replaces=True)

    def _revise(self, revision: Revision) -> Change:
        targets = [item for item in self._items_of(revision.turn) if _is_named(item, revision)]
        if revision.is_of_prompt:
            # The item stays even if it is empty, since it stands for the start of its turn.
            if targets and isinstance(prompt := targets[0], MessageItem):
                prompt.replace(revision.prompt_from(prompt.content))
                prompt.revised = True
            return Change(revision=revision)
        if revision.is_of_latest:
            self._remove(targets[-1:])
            if targets[:-1] and isinstance(earlier := targets[-2], ToolItem):
                self._tools.setdefault((earlier.child, earlier.tool_call_id), earlier)
            return Change(revision=revision)
        if revision.members is None:
            self._remove(targets)
            return Change(revision=revision)
        firsts = {item.name: item for item in reversed(targets) if isinstance(item, UpdateItem)}
        self._remove(
            [item for item in targets if isinstance(item, UpdateItem) and firsts[item.name] is not item]
        )
        for item in targets:
            if isinstance(item, ToolItem):
                item.update({"sessionUpdate": "tool_call_update", **revision.members})
            elif isinstance(item, MessageItem | UpdateItem):
                item.replace(revision.members["content"])
        blocks = revision.members["content"] if revision.message_id is not None else ()
        return Change(targets[-1] if targets else None, blocks, replaces=True, revision=revision)

    def _items_of(self, turn: int | None) -> list[Item]:
        """The items of that turn, or else of the running one, before its ending."""
        if not self._keeps_items:
            known = [*self._messages.values(), *self._tools.values()]
            return [item for item in known if turn in (None, self._tracker.turn) and not self._is_past(item)]
        if turn is None:
            return list(takewhile(_is_no_ending, reversed(self._items)))[::-1] if self.running else []
        since = self._items[bisect_left(self._items, turn, key=lambda item: int(item.key)) :]
        found = list(takewhile(_is_no_ending, since))
        ending = since[len(found)] if len(found) < len(since) else None
        # If the conversation begins after that turn, these items are another turn's.
        its_turn = ending.turn if isinstance(ending, EndingItem) else self._turn
        return found if found and turn in (its_turn, int(found[0].key)) else []

    def _remove(self, items: list[Item]) -> None:
        for item in items:
            if isinstance(item, MessageItem) and self._messages.get(item.name) is item:
                del self._messages[item.name]
            elif isinstance(item, ToolItem) and self._tools.get((item.child, item.tool_call_id)) is item:
                del self._tools[item.child, item.tool_call_id]
            elif (
                isinstance(item, UpdateItem)
                and self._sub_agent_messages.get((item.child, *item.name)) is item
            ):
                del self._sub_agent_messages[item.child, *item.name]
            if self._keeps_items:
                del self._items[bisect_left(self._items, int(item.key), key=lambda each: int(each.key))]
        if self._last in items:
            others = (each for each in reversed(self._items) if not _is_aside(each))
            self._last = next(others, None) if self._keeps_items else None
        for child in {child for item in items if (child := child_of_item(item)) is not None}:
            self._last_of.pop(child, None)
            if last := next((each for each in reversed(self._items) if child_of_item(each) == child), None):
                self._last_of[child] = last

    def _close(self, request_id: str | None, result: object) -> RequestItem | None:
        """Close the requests with that id, or all requests if the id is None."""
        closed = [request for key, request in self._pending if request_id in (key, None)]
        for request in closed:
            request.open, request.result = False, result
        self._pending = [each for each in self._pending if each[1].open]
        return closed[-1] if closed else None

    def _put(self, item: T) -> T:
        if not self._keeps_items:
            self._items.clear()
        self._items.append(item)
        self._last = self._last if _is_aside(item) else item
        if self._keeps_items and (child := child_of_item(item)) is not None:
            self._last_of[child] = item
        return item

    def _is_past(self, item: Item) -> bool:
        """Whether the item belongs to a turn that has ended."""
        return self._ending is not None and int(item.key) < int(self._ending.key)


def _is_aside(item: Item) -> bool:
    return isinstance(item, UpdateItem) or child_of_item(item) is not None


def _is_no_ending(item: Item) -> bool:
    return not isinstance(item, EndingItem)


def _is_named(item: Item, revision: Revision) -> bool:
    """An id names only what the revising agent has said itself."""
    if revision.is_of_prompt:
        return isinstance(item, MessageItem) and item.prompt
    if revision.ranges:
        is_output = isinstance(item, ToolItem | UpdateItem) or item.type in ("agent", "thought")
        return is_output and revision.covers(item.key)
    if child_of_item(item) != revision.child:
        return False
    if isinstance(item, UpdateItem):
        kind, message_id = item.name
        return kind in MESSAGE_UPDATES and message_id is not None and message_id == revision.message_id
    if isinstance(item, MessageItem):
        return item.type != "user" and item.message_id is not None and item.message_id == revision.message_id
    return isinstance(item, ToolItem) and item.tool_call_id == revision.tool_call_id


def _outcome(frame: Object) -> tuple[str, Object | None]:
    if "method" in frame:
        update = frame["params"]["update"]
        if (reason := string_or(update.get("stopReason"), "end_turn")) != "error":
            return reason, None
        error = {"message": "The agent failed."} if update.get("error") is None else update["error"]
    elif (error := frame.get("error")) is None:
        return string_or(member(frame, "result", "stopReason"), "other"), None
    message = string_or(member(error, "message"), jsontext.dumps(error).decode())
    return string_or(member(error, "data", "reason"), "error"), object_or_empty(error) | {"message": message}


def _plan(plan: Object) -> list[Object]:
    return [
        step
        | {"content": string_or(step.get("content"), ""), "status": string_or(step.get("status"), "pending")}
        for step in objects_in(plan.get("entries"))
    ]
