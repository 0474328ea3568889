"""Translates the chunks of one streamed completion to ACP frames. No I/O."""

import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from relay.agents.endpoint import EndpointError
from relay.agents.openai.redaction import Redactor
from relay.agents.openai.refusals import Refusal
from relay.dialects.ag_ui import usage as token_counts
from relay.protocol import frames, jsontext
from relay.protocol.conversation.items import Object, objects_in, string_or
from relay.protocol.jsontext import member

_TEXT, _THOUGHT = "agent_message_chunk", "agent_thought_chunk"
_REASONING_MEMBERS = ("reasoning_content", "reasoning")
_STOP_REASONS = {
    **dict.fromkeys(("stop", "tool_calls", "function_call"), "end_turn"),
    **dict.fromkeys(("eos", "eos_token", "stop_sequence", "end_turn"), "end_turn"),
    **dict.fromkeys(("length", "model_length", "max_tokens"), "max_tokens"),
    "content_filter": "refusal",
}
"""Any other reason, such as vLLM's `abort`, is an error: the answer may not be whole."""


@dataclass
class _Call:
    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class Completion:
    def __init__(self, session: str, redactor: Redactor, max_call_chars: int) -> None:
        self.on_finish: Callable[[], None] = lambda: None
        self.is_done = False
        self.has_output = False
        """Whether a token has come. Until then, the request can be repeated unseen."""
        self.preface: list[Object] = []
        """Frames that go before the answer, once the server has taken the request."""
        self.closing_frames: list[Object] = []
        """Those from the finish reason on. The caller sends them, outside its time limit for the usage."""
        self.stop_reason: str | None = None
        self.model: str | None = None
        self.is_from_ollama = False
        self.reasoning_member: str | None = None
        self._session, self._redactor = session, redactor
        self._usage: object = None
        self._kind, self._message_id, self._held = "", "", ""
        self._has_refused, self._call_room = False, max_call_chars
        self._calls: list[_Call] = []
        self._call_at: dict[str, _Call] = {}

    def add(self, data: str) -> list[Object]:
        if data.strip() == "[DONE]":
            self.is_done = True
            return self.end_of_stream()
        if not isinstance(chunk := jsontext.loads(data), dict):
            raise ValueError("a chunk is not an object")
        if chunk.get("error") or ("message" in chunk and "choices" not in chunk):
            raise Refusal(200, chunk, {}, self._redactor)
        self.model = string_or(chunk.get("model"), None) or self.model
        self.is_from_ollama = chunk.get("system_fingerprint") == "fp_ollama"
        self._usage = chunk.get("usage") or self._usage  # Some servers send a running total.
        found: list[Object] = []
        for choice in objects_in(chunk.get("choices"))[:1]:
            if choice.get("error"):
                raise Refusal(200, choice, {}, self._redactor)
            found = self._add_delta(choice.get("delta"))
            if reason := choice.get("finish_reason"):
                self._finish(str(reason))
        if not self.has_output and (found or self._held or self._calls or self.stop_reason):
            self.has_output, found = True, self.preface + found
        if self.stop_reason is None:
            return found
        self.closing_frames += found + self._release_held()
        return []

    def end_of_stream(self) -> list[Object]:
        if self.stop_reason is None:
            raise EndpointError("stopped with no finish reason")
        return []

    @property
    def usage(self) -> dict[str, int]:
        """In ACP's terms. The API counts as AG-UI does, with cached tokens as a part of the input."""
        given = self._usage
        counts = {
            "inputTokens": member(given, "prompt_tokens"),
            "outputTokens": member(given, "completion_tokens"),
            "totalTokens": member(given, "total_tokens"),
            "cachedInputTokens": member(given, "prompt_tokens_details", "cached_tokens") or None,
            "cacheWriteInputTokens": member(given, "prompt_tokens_details", "cache_write_tokens") or None,
            "reasoningTokens": member(given, "completion_tokens_details", "reasoning_tokens") or None,
        }
        return dict(token_counts.to_acp([counts])) if given else {}

    @property
    def prompt_tokens(self) -> int:
        count = member(self._usage, "prompt_tokens")
        return count if type(count) is int else 0

    def tool_calls(self, offered: Collection[str], used_ids: set[str] | None) -> list[Object]:
        """The frames that leave the calls to the page. An answer that was cut short has none.

        A call keeps the model's id only if that is known to be new in the chat, since its result names it.
        """
        found = []
        for call in self._calls if self.stop_reason == "end_turn" else ():
            if call.name not in offered:
                raise EndpointError(f"called the tool {call.name[:80]!r}, which the request does not offer")
            try:
                arguments = jsontext.loads(self._redactor.answer("".join(call.arguments)).strip() or "{}")
            except (ValueError, RecursionError):
                raise EndpointError(f"called {call.name[:80]!r} with arguments that are not JSON") from None
            call_id = self._redactor.answer(call.id)
            if used_ids is None or not call_id or call_id in used_ids:
                call_id = secrets.token_hex(5)[:9]  # Mistral's chat template takes no other length.
            else:
                used_ids.add(call_id)
            update = {"sessionUpdate": "tool_call", "toolCallId": call_id, "status": "pending"}
            update |= {"name": call.name, "title": call.name, "rawInput": arguments}
            found.append(frames.update(self._session, update))
        return found

    def _add_delta(self, delta: object) -> list[Object]:
        found = []
        for name in _REASONING_MEMBERS:
            if thought := string_or(member(delta, name), ""):
                self.reasoning_member = name
                found += self._say(_THOUGHT, thought)
                break  # Some servers send the same text under both names.
        content = member(delta, "content")
        for part in objects_in(content) if isinstance(content, list) else [{"text": content}]:
            for each in objects_in(part.get("thinking")):
                found += self._say(_THOUGHT, each.get("text"))
            found += self._say(_TEXT, part.get("text"))
        if refusal := member(delta, "refusal"):
            self._has_refused = True
            found += self._say(_TEXT, refusal)
        for piece in objects_in(member(delta, "tool_calls")):
            self._add_to_call(piece)
        return found

    def _say(self, kind: str, text: object) -> list[Object]:
        if not (text and isinstance(text, str)):
            return []
        found = []
        if kind != self._kind:
            found = self._release_held()
            self._kind, self._message_id = kind, "~" + secrets.token_urlsafe(6)
        shown, self._held = self._redactor.split(self._held + text)
        return found + self._chunk(shown)

    def _release_held(self) -> list[Object]:
        held, self._held = self._held, ""
        return self._chunk(held)

    def _chunk(self, text: str) -> list[Object]:
        content = {"type": "text", "text": text}
        update = {"sessionUpdate": self._kind, "content": content, "messageId": self._message_id}
        return [frames.update(self._session, update)] if text else []

    def _add_to_call(self, piece: Object) -> None:
        """Some servers give every call the index 0, or none. A name with a new id then begins a call."""
        index, call_id = str(piece.get("index")), string_or(piece.get("id"), "")
        name, call = string_or(member(piece, "function", "name"), ""), self._call_at.get(index)
        if call is None or (name and call.name and call_id and call_id != call.id):
            call = self._call_at[index] = _Call(call_id)
            self._calls.append(call)
        call.id, call.name = call.id or call_id, call.name or name
        call.arguments.append(text := jsontext.as_text(member(piece, "function", "arguments") or ""))
        self._call_room -= len(text) + 1
        if self._call_room < 0:
            raise EndpointError("sent tool calls that are too large")

    def _finish(self, reason: str) -> None:
        if (known := _STOP_REASONS.get(reason.lower())) is None:
            raise EndpointError(f"stopped with the finish reason {reason[:80]!r}")
        if self.stop_reason is None:
            self.on_finish()
        self.stop_reason = "refusal" if self._has_refused else known
