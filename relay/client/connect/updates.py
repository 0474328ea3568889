"""Translates a session's frames, of either version of ACP, to what a v1 editor can show."""

from collections import defaultdict
from collections.abc import Iterator

from relay.protocol import frames, jsontext
from relay.protocol.conversation.fold import Change, Conversation
from relay.protocol.conversation.history import text_of
from relay.protocol.conversation.items import (
    MessageItem,
    Object,
    ToolItem,
    UpdateItem,
    is_text,
    object_or_empty,
    objects_in,
    string_or,
)
from relay.protocol.jsontext import member
from relay.protocol.permissions import PERMISSION_METHOD, command_in, tool_call_in
from relay.protocol.sub_agents import child_of

_CHUNKS = {"user": "user_message_chunk", "agent": "agent_message_chunk", "thought": "agent_thought_chunk"}
_PASSED_THROUGH = ("usage_update", "session_info_update", "available_commands_update")
_STATUSES = ("pending", "in_progress", "completed", "failed")


class UpdateTranslator:
    def __init__(self, *, takes_notices: bool) -> None:
        self.conversation = Conversation()
        self._takes_notices = takes_notices
        self._calls: set[object] = set()
        self._sent_text: defaultdict[str, list[str]] = defaultdict(list)
        self._lone_surrogate = ""

    def translate(self, change: Change, update: Object | None) -> Iterator[Object]:
        """`change` is what the frame with that update did to `conversation`."""
        item, update = change.item, update or {}
        if change.child is not None and not (isinstance(item, ToolItem) and update):
            return  # An editor would show a sub-agent's words as the agent's.
        if revision := change.revision:
            yield self.notice(revision.summary, "revised", "info")
            kind = _CHUNKS.get(item.type if item else "", _CHUNKS["agent"])
            yield from ({"sessionUpdate": kind, "content": block} for block in change.blocks)
        elif isinstance(item, MessageItem):
            yield from self._chunks(item, change)
        elif isinstance(item, ToolItem):
            yield self._tool(item, update)
        elif isinstance(item, UpdateItem):
            if update.get("sessionUpdate") == "notice":
                yield self._notice_or_text(update)
        elif update.get("sessionUpdate") in ("plan", "plan_update", "plan_removed"):
            entries = [{"priority": "medium", **step} for step in self.conversation.plan]
            yield {"sessionUpdate": "plan", "entries": entries}
        elif update.get("sessionUpdate") in _PASSED_THROUGH:
            yield update

    def end_turn(self) -> None:
        self.conversation.forget()
        self._sent_text.clear()
        self._lone_surrogate = ""

    def notice(self, title: str, reason: str, severity: str = "warning") -> Object:
        return self._notice_or_text(frames.notice(title, reason, severity))

    def _notice_or_text(self, notice: Object) -> Object:
        if self._takes_notices:
            return notice
        text = " ".join(filter(None, (string_or(notice.get(name), "") for name in ("title", "description"))))
        content = {"type": "text", "text": f"\n\n[{text}]\n\n"}
        return {"sessionUpdate": "agent_message_chunk", "content": content, "_meta": notice.get("_meta")}

    def _chunks(self, message: MessageItem, change: Change) -> Iterator[Object]:
        sent, blocks = self._sent_text[message.key], change.blocks
        if change.replaces and message.prompt:  # In v2 the agent echoes the prompt, which is already shown.
            return
        shown = jsontext.well_formed("".join(sent)) if change.replaces else ""
        if shown and (text := text_of(blocks)).startswith(shown):
            blocks = [{"type": "text", "text": text[len(shown) :]}] if text != shown else []
        elif change.replaces:  # ACP v1 cannot replace text, so the new text follows the old.
            sent.clear()
        named = {"messageId": message.message_id} if message.message_id else {}
        for block in blocks:
            sent.append(block["text"] if is_text(block) else "")
            content = block | {"text": self._join_surrogates(block["text"])} if is_text(block) else block
            yield {"sessionUpdate": _CHUNKS[message.type], "content": content, **named}

    def _join_surrogates(self, text: str) -> str:
        """A chunk may end in half an emoji, and editors that are written in Rust drop such a frame."""
        text, self._lone_surrogate = self._lone_surrogate + text, ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self._lone_surrogate = text[:-1], text[-1]
        return jsontext.well_formed(text)

    def _tool(self, tool: ToolItem, update: Object) -> Object:
        """ACP v2 has no `tool_call`, and sends content in chunks."""
        call_id = _call_id(tool.child, tool.tool_call_id)
        is_new = update["sessionUpdate"] == "tool_call" or call_id not in self._calls
        self._calls.add(call_id)
        call = tool_call(update | ({"content": tool.content} if "content" in update else {}))
        call |= {
            "sessionUpdate": "tool_call" if is_new else "tool_call_update",
            "toolCallId": call_id,
        }
        title = ("" if tool.child is None else "Sub-agent: ") + (tool.title or tool.tool_call_id)
        return call | {"title": title} if is_new or (tool.child is not None and "title" in call) else call


def _call_id(child: str | None, call_id: object) -> object:
    """An editor sees one session, in which the calls of several agents need different ids."""
    return call_id if child is None else f"{child}/{call_id}"


def tool_call(given: Object) -> Object:
    call = {name: value for name, value in given.items() if value is not None}
    if "content" in call:
        call["content"] = [shown for each in objects_in(call["content"]) if (shown := _content(each))]
    if call.get("status", "pending") not in _STATUSES:
        call["status"] = "failed" if call["status"] == "cancelled" else "in_progress"
    return call


def request_for(session: str, request: Object, conversation: Conversation) -> Object:
    """The `params` with which to pass one of the agent's requests on to the editor."""
    params = object_or_empty(request.get("params")) | {"sessionId": session}
    if request["method"] != PERMISSION_METHOD:
        return params
    call: Object = {"toolCallId": f"permission-{request['id']}"} | tool_call(tool_call_in(params))
    known = conversation.tool(call["toolCallId"], child := child_of(request))
    call["toolCallId"] = _call_id(known.child if known else child, call["toolCallId"])
    # An editor updates its tool call from the request, so the request's title must not replace the call's.
    title = call.get("title") or (known and known.title) or params.get("title")
    call |= {"title": title, "rawInput": call.get("rawInput", known and known.raw_input)}
    # ACP v1 has no place but the call's content for the rest of what a v2 request says.
    folder = None if command_in(params) is None else string_or(call["rawInput"].get("cwd"), None)
    own_title = params.get("title") if "subject" in params and params.get("title") != title else None
    notes = (own_title, params.get("description"), folder and f"Working directory: {folder}")
    if text := "\n\n".join(each for each in notes if each and isinstance(each, str)):
        note = {"type": "content", "content": {"type": "text", "text": text}}
        call["content"] = [note, *call.get("content", known.content if known else [])]
    return {"sessionId": session, "toolCall": tool_call(call), "options": params.get("options")}


def _content(content: Object) -> Object | None:
    """Terminals are left out, since they belong to the worker that runs the agent and not to the editor."""
    if content.get("type") == "content" or (content.get("type") == "diff" and "newText" in content):
        return content
    if isinstance(patch := member(content, "patch", "text"), str):
        return {"type": "content", "content": {"type": "text", "text": f"```diff\n{patch}\n```"}}
    return None
