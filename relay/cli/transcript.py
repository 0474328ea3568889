"""Prints a session's events as a conversation on a terminal."""

import json
from collections.abc import Iterable

from rich.console import Console

from relay.cli.terminal import printable
from relay.client.events import End, Event, Frame, Gap, Invalid, Reset
from relay.protocol import elicitations
from relay.protocol.conversation.fold import Conversation
from relay.protocol.conversation.items import (
    EndingItem,
    MessageItem,
    Object,
    RequestItem,
    ToolItem,
    UpdateItem,
    blocks_in,
    object_or_empty,
)
from relay.protocol.elicitations import ELICITATION_METHOD
from relay.protocol.jsontext import member
from relay.protocol.permissions import PERMISSION_METHOD, command_in, tool_call_in

_SPEAKERS = {
    "user": ("You", "bold"),
    "agent": ("Agent", ""),
    "thought": ("Thought", "dim"),
}
_ANSWERS = ("agent_message_chunk", "agent_message")
_REQUESTED_ENDS = ("now", "idle", "turn", "closed")


def notice(event: Event) -> str | None:
    """The warning for an event that the user must know about in every output format, or None."""
    match event:
        case Gap(after, through):
            return f"gap: the frames after offset {after}, through {through}, are gone"
        case Reset():
            return "reset: disregard the above; the session follows from its start"
        case Invalid(offset, reason):
            return f"entry {offset} is no frame: {reason}"
        case End(reason) if reason not in _REQUESTED_ENDS:
            return f"the stream ended: {reason}"
    return None


class Transcript:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._speaker = ""
        self._lone_surrogate = self._message = ""
        self._sub_agent_texts: dict[str, list[str]] = {}
        self._sub_agent_titles: dict[str, str] = {}
        self._conversation = Conversation()
        self._prompt = ""
        self._titles: dict[tuple[str | None, str], str] = {}

    def show(self, event: Event) -> None:
        if isinstance(event, Frame):
            self._show_frame(event)
        elif text := notice(event):
            self.line(f"[{text}]", "yellow")
        if isinstance(event, Reset):
            self._conversation = Conversation()

    def line(self, text: str, style: str = "") -> None:
        self.finish()
        self._write(" ".join(text.split()) + "\n", style)

    def finish(self) -> None:
        """End the line of text that is being written, if there is one."""
        if self._speaker:
            self._write(self._lone_surrogate + "\n")
        self._speaker = self._lone_surrogate = ""
        # A sub-agent's text was held back until now, so that it does not split the agent's sentence.
        for child, chunks in self._sub_agent_texts.items():
            if text := " ".join("".join(chunks).split()):
                self._write(f"{self._name(child)}: {text}\n", "dim")
        self._sub_agent_texts.clear()

    def _name(self, child: str) -> str:
        title = " ".join(self._sub_agent_titles.get(child, "").split())
        return f"Sub-agent {title}".rstrip()

    def _show_frame(self, frame: Frame) -> None:
        plan, message, update = self._conversation.plan, frame.message, frame.update or {}
        item, blocks, _, revision, child = self._conversation.add(frame.offset, frame.data.encode())
        if isinstance(item, EndingItem):
            self._conversation.forget()
        match item:
            case _ if revision:
                self.line(f"[{revision.summary}]", "yellow")
                if blocks and child is not None:
                    self._sub_agent_texts[child] = [_text(blocks)]
                elif blocks:
                    self._write_text(item.type if item else "agent", _text(blocks))
            case MessageItem() if not update:
                self.finish()
                self._prompt = _text(blocks)
                self._write_text("user", self._prompt)
            case MessageItem():
                if not (item.prompt and _text(blocks) == self._prompt):  # ACP v2 echoes the prompt.
                    if item.key != self._message:
                        self.finish()
                    self._message = item.key
                    self._write_text(item.type, _text(blocks))
            case UpdateItem() if update["sessionUpdate"] == "subagent_update":
                name = str(update.get("sessionId"))
                title = update.get("title") or self._sub_agent_titles.get(name, name)
                self._sub_agent_titles[name] = str(title)[:200]
            case UpdateItem() if child is not None and update["sessionUpdate"] in _ANSWERS:
                self._sub_agent_texts.setdefault(child, []).append(_text(blocks_in(update.get("content"))))
            case ToolItem() if update["sessionUpdate"] == "tool_call" or "status" in update:
                label = "Tool" if child is None else f"{self._name(child)}, tool"
                self.line(
                    f"{label}: {self._title(child, item.tool_call_id, item.title)} ({item.status})", "cyan"
                )
            case RequestItem(open=True):
                self._show_request(message["method"], object_or_empty(message.get("params")), child)
            case EndingItem(error=None):
                self.line(f"[stop: {item.stop_reason}]", "green")
            case _ if stop_reason := member(message, "result", "stopReason"):  # The turn had no content.
                self.line(f"[stop: {stop_reason}]", "green")
            case _ if (
                error := item.error if isinstance(item, EndingItem) else message.get("error")
            ) is not None:
                reason = member(error, "data", "reason")
                self.line(
                    f"[error: {member(error, 'message') or ''}{f' ({reason})' if reason else ''}]", "red"
                )
            case _ if outcome := member(message, "result", "outcome"):
                self.line(f"Answer: {member(outcome, 'optionId') or member(outcome, 'outcome')}", "magenta")
            case _ if message.get("method") == "session/cancel" and child is None:
                self.line("[cancel requested]", "dim")
            case _ if self._conversation.plan is not plan:
                for step in self._conversation.plan:
                    self.line(f"Plan: {step['content']} ({step['status']})", "blue")

    def _show_request(self, method: str, params: Object, child: str | None) -> None:
        if method == PERMISSION_METHOD:
            call, subject = tool_call_in(params), command_in(params)
            if subject is None and "toolCallId" in call:
                known = self._conversation.tool(call["toolCallId"], child)
                subject = self._title(
                    child, str(call["toolCallId"]), call.get("title") or (known and known.title)
                )
            title = str(params.get("title") or subject or "")
            # A v2 request's own title need not say what the request is about.
            detail = f" ({subject})" if subject and subject not in (title, call.get("toolCallId")) else ""
            self.line(f"Permission? {title}{detail}", "magenta")
        elif method == ELICITATION_METHOD:
            self.line(f"Question: {params.get('message', '')} {elicitations.url_in(params) or ''}", "magenta")

    def _title(self, child: str | None, call_id: str, title: object) -> str:
        """Titles are kept here, since a call may be named only in a request, or finish after its turn."""
        self._titles[child, call_id] = str(title or self._titles.get((child, call_id), call_id))[:200]
        return self._titles[child, call_id]

    def _write_text(self, speaker: str, text: str) -> None:
        label, style = _SPEAKERS[speaker]
        if speaker != self._speaker:
            self.finish()
            self._write(f"{label}: ", f"bold {style}")
            self._speaker = speaker
        # A chunk may end in half an emoji. A round trip through JSON joins the halves.
        text = json.loads(json.dumps(self._lone_surrogate + text)) if self._lone_surrogate else text
        text, self._lone_surrogate = (
            (text[:-1], text[-1]) if "\ud800" <= text[-1:] <= "\udbff" else (text, "")
        )
        self._write(text.replace("\r\n", "\n"), style)

    def _write(self, text: str, style: str = "") -> None:
        self._console.out(printable(text), style=style or None, end="", highlight=False)


def _text(blocks: Iterable[Object]) -> str:
    return "".join(str(each["text"]) if "text" in each else f"[{each.get('type', '?')}]" for each in blocks)
