"""A session's events as a conversation on a terminal."""

import json
from typing import Any

from rich.console import Console

from relay.cli.terminal import printable
from relay.client.events import End, Event, Frame, Gap, Invalid, Reset

_SPEAKERS = {
    "user_message": ("You", "bold"),
    "agent_message": ("Agent", ""),
    "agent_thought": ("Thought", "dim"),
}
_ASKED_FOR = ("now", "idle", "turn", "closed")


def notice(event: Event) -> str | None:
    """What a reader must be told, whatever the format."""
    match event:
        case Gap(after, through):
            return f"gap: the frames after offset {after}, through {through}, are gone"
        case Reset():
            return "reset: disregard the above; the session follows from its start"
        case Invalid(offset, reason):
            return f"entry {offset} is no frame: {reason}"
        case End(reason) if reason not in _ASKED_FOR:
            return f"the stream ended: {reason}"
    return None


class Conversation:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._speaker = ""
        self._half = ""
        self._prompt = ""
        self._tools: dict[str, str] = {}

    def show(self, event: Event) -> None:
        if isinstance(event, Frame):
            self._frame(event)
        elif text := notice(event):
            self.line(f"[{text}]", "yellow")

    def line(self, text: str, style: str = "") -> None:
        self.finish()
        self._write(" ".join(text.split()) + "\n", style)

    def finish(self) -> None:
        """End the line that a speaker is in."""
        if self._speaker:
            self._write(self._half + "\n")
        self._speaker = self._half = ""

    def _frame(self, frame: Frame) -> None:
        message = frame.message
        method, params = message.get("method"), _object(message.get("params"))
        result = _object(message.get("result"))
        if update := frame.update:
            self._update(update)
        elif method == "session/prompt":
            self.finish()
            self._prompt = _text(params.get("prompt"))
            self._say("user_message", self._prompt)
        elif method == "session/cancel":
            self.line("[cancel requested]", "dim")
        elif method == "session/request_permission":
            title = params.get("title") or self._title(_object(params.get("toolCall")))
            self.line(f"Permission? {title}", "magenta")
        elif method == "elicitation/create":
            self.line(f"Question: {params.get('message', '')}", "magenta")
        elif "stopReason" in result:
            self.line(f"[stop: {result['stopReason']}]", "green")
        elif message.get("error") is not None:
            error = _object(message["error"])
            reason = _object(error.get("data")).get("reason")
            self.line(f"[error: {error.get('message', '')}{f' ({reason})' if reason else ''}]", "red")
        elif outcome := _object(result.get("outcome")):
            self.line(f"Answer: {outcome.get('optionId') or outcome.get('outcome')}", "magenta")

    def _update(self, update: dict[str, Any]) -> None:
        kind = str(update.get("sessionUpdate"))
        if (speaker := kind.removesuffix("_chunk")) in _SPEAKERS:
            text = _text(update.get("content"))
            if not (
                speaker == self._speaker == "user_message" and text == self._prompt
            ):  # v2 echoes the prompt
                self._say(speaker, text)
        elif kind == "tool_call" or (kind == "tool_call_update" and "status" in update):
            self.line(f"Tool: {self._title(update)} ({update.get('status') or 'pending'})", "cyan")
        elif kind == "plan" and isinstance(entries := update.get("entries"), list):
            for entry in map(_object, entries):
                self.line(f"Plan: {entry.get('content')} ({entry.get('status')})", "blue")
        elif kind == "state_update" and update.get("state") == "idle":
            self.line(f"[stop: {update.get('stopReason') or 'end_turn'}]", "green")

    def _title(self, call: dict[str, Any]) -> str:
        call_id = str(call.get("toolCallId"))
        title = self._tools[call_id] = str(call.get("title") or self._tools.get(call_id, call_id))[:200]
        return title

    def _say(self, speaker: str, text: str) -> None:
        label, style = _SPEAKERS[speaker]
        if speaker != self._speaker:
            self.finish()
            self._write(f"{label}: ", f"bold {style}")
            self._speaker = speaker
        # A chunk may end in half an emoji. A round trip through JSON joins the halves.
        text = json.loads(json.dumps(self._half + text)) if self._half else text
        text, self._half = (text[:-1], text[-1]) if "\ud800" <= text[-1:] <= "\udbff" else (text, "")
        self._write(text.replace("\r\n", "\n"), style)

    def _write(self, text: str, style: str = "") -> None:
        self._console.out(printable(text), style=style or None, end="", highlight=False)


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _text(content: Any) -> str:
    blocks = map(_object, content if isinstance(content, list) else [content])
    return "".join(
        str(block["text"]) if "text" in block else f"[{block.get('type', '?')}]" for block in blocks
    )
