"""Traces a turn, with spans for its wait in the queue, its tool calls and its waits for a person.

The spans of the turn and of its tool calls have the attributes of OpenTelemetry's conventions for GenAI,
except those that hold messages, or a tool's arguments or result.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from relay import tracing
from relay.agents.workers.runner import TurnRunner
from relay.dialects.ag_ui.usage import from_acp
from relay.protocol import jsontext, turns
from relay.protocol.conversation.items import FINAL_STATUSES, object_or_empty, string_or
from relay.protocol.frames import STOP_REASONS
from relay.protocol.jsontext import member
from relay.protocol.notes import TOKENS, named_counts
from relay.protocol.turns import MarkedFrame

if TYPE_CHECKING:
    from opentelemetry.trace import Span

# The conventions count as AG-UI does: cached tokens are a part of the input, and reasoning of the output.
_USAGE_ATTRIBUTES = {
    "inputTokens": "gen_ai.usage.input_tokens",
    "outputTokens": "gen_ai.usage.output_tokens",
    "reasoningTokens": "gen_ai.usage.reasoning.output_tokens",
    "cachedInputTokens": "gen_ai.usage.cache_read.input_tokens",
    "cacheWriteInputTokens": "gen_ai.usage.cache_creation.input_tokens",
}
_IDENTIFIER = re.compile(r"[\w.:-]{1,128}")


@contextlib.contextmanager
def traced(runner: TurnRunner, pool: str, queued_for: float) -> Iterator[None]:
    """Trace the turn, and pass its span to the agent in the prompt's `_meta`."""
    meta, writer = object_or_empty(runner.params.get("_meta")), runner.turn
    parent = tracing.valid(meta)
    facts: dict[str, Any] = {"session": writer.session, "agent": pool, "turn": writer.id}
    attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": pool,
        "gen_ai.conversation.id": writer.session,
    }
    with tracing.span("turn", parent, attributes=attributes, **facts) as span:
        if not span:
            yield
            return
        if queued := tracing.begin("queue", parent, ago=queued_for, **facts):
            queued.end()
        runner.params["_meta"] = meta | tracing.carrier()
        children, on_waiting = _ChildSpans(span), writer.on_waiting

        def wait(change: int) -> None:
            on_waiting(change)
            children.wait(change)

        writer.outbox.on_frame, writer.on_waiting = children.on_frame, wait
        try:
            yield
        finally:
            writer.outbox.on_frame = None
            children.close("suspended" if writer.has_released_lease else None)
            # The span from before a suspension or a hand-over has the tokens that were counted by then.
            usage = Counter(children.final_usage or writer.usage) - Counter(runner.progress.usage)
            span.set_attributes(_usage_attributes(usage))


def _usage_attributes(usage: Mapping[str, int]) -> dict[str, int]:
    if not usage:
        return {}
    [counts] = from_acp(dict.fromkeys(TOKENS[:3], 0) | dict(usage))
    return {attribute: counts[name] for name, attribute in _USAGE_ATTRIBUTES.items() if name in counts}


class _ChildSpans:
    """The spans within a turn. They omit a tool's title, input and output, which quote commands and files."""

    def __init__(self, turn: "Span") -> None:
        self._turn, self._parent, self._has_content = turn, tracing.carrier(), False
        self._calls: dict[str, Span | None] = {}
        self._waiting: Span | None = None
        self.final_usage: dict[str, int] = {}
        """What the turn's ending says. A stdio agent gives its usage only there."""

    def on_frame(self, frame: MarkedFrame) -> None:
        if frame.mark == turns.END:
            self.final_usage = named_counts((frame.note and frame.note.usage) or ())
            self.close(frame.key)
        elif frame.mark == turns.CONTENT and not (frame.note and frame.note.is_echo):
            if not self._has_content:
                self._has_content = True
                self._turn.add_event("first token")
            if b'"toolCallId"' in frame.data:
                self._on_tool_update(member(jsontext.loads(frame.data), "params", "update"))

    def wait(self, change: int) -> None:
        if self._waiting:
            self._waiting.end()
        self._waiting = tracing.begin("wait for a person", self._parent) if change > 0 else None

    def close(self, outcome: str | None) -> None:
        for call in filter(None, self._calls.values()):
            call.end()
        self._calls.clear()
        if outcome:
            self._turn.set_attribute("relay.outcome", outcome)
            if outcome in (*STOP_REASONS, "other"):
                self._turn.set_attribute("gen_ai.response.finish_reasons", [outcome])
            elif outcome != "suspended":
                tracing.fail(self._turn, outcome)

    def _on_tool_update(self, update: object) -> None:
        if not (call_id := _short_text(member(update, "toolCallId"))):
            return
        name = _identifier(member(update, "name"))
        if call_id not in self._calls or (
            member(update, "sessionUpdate") == "tool_call" and not self._calls[call_id]
        ):
            kind = _identifier(member(update, "kind"))
            attributes = {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.call.id": call_id,
                # The conventions require a name, and in ACP a call need not have one.
                "gen_ai.tool.name": name or kind or "other",
            }
            self._calls[call_id] = tracing.begin(
                "tool call", self._parent, attributes=attributes, tool_call=call_id, tool_kind=kind
            )
        if not (call := self._calls[call_id]):
            return
        if name:
            call.set_attribute("gen_ai.tool.name", name)
        if (status := member(update, "status")) in FINAL_STATUSES:
            if status == "failed":
                tracing.fail(call, status)
            call.end()
            self._calls[call_id] = None


def _short_text(value: object) -> str:
    return jsontext.well_formed(string_or(value, "")[:100])


def _identifier(value: object) -> str | None:
    """Anything else, such as a command or a path, is not for a span."""
    return value if isinstance(value, str) and _IDENTIFIER.fullmatch(value) else None
