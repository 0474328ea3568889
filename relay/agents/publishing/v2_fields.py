"""Fills in what ACP v2 requires of a writer's frames, so that an agent need not."""

import secrets
from collections.abc import Mapping
from typing import Any

from relay.protocol import jsontext, turns
from relay.protocol.sub_agents import child_of, is_from_sub_agent
from relay.protocol.turns import MarkedFrame

_CHUNKS = ("agent_message_chunk", "agent_thought_chunk", "user_message_chunk")


class V2Fields:
    """Supplies the fields that ACP v2 requires and v1 does not: a chunk's message id and a request's title.

    Without ids, readers join chunks into one message until something else is shown between them. The ids made
    here change at those same places, so a turn looks the same to readers who go by ids.
    """

    def __init__(self) -> None:
        self.message: tuple[str, str] | None = None
        """The kind and the id of the message that chunks without an id now add to."""
        self._titles: dict[str, str | None] = {}

    @property
    def message_id(self) -> str | None:
        return self.message[1] if self.message else None

    def message_of(self, update: Mapping[str, Any]) -> tuple[str, str] | None:
        """The kind and the id of the message that a chunk without an id belongs to."""
        if (kind := update.get("sessionUpdate")) not in _CHUNKS or update.get("messageId") is not None:
            return None
        if self.message and self.message[0] == kind:
            return self.message
        return kind, "~" + secrets.token_urlsafe(6)  # The id is short, since every token carries it.

    def on_frame(self, frame: MarkedFrame, message: tuple[str, str] | None) -> None:
        """Track a frame that will be stored. `message` is what `message_of` returned for it."""
        if frame.mark not in (turns.CONTENT, turns.ASK, turns.PROMPT) or is_from_sub_agent(frame):
            return
        if not message and b'"toolCallId"' in frame.data:
            params = jsontext.members(jsontext.members(frame.data).get("params", b""))
            call = jsontext.members(params.get("update", b""))
            if call_id := jsontext.string(call.get("toolCallId")):
                is_shown = call_id in self._titles
                self._titles[call_id] = jsontext.string(call.get("title")) or self._titles.get(call_id)
                if is_shown:
                    return
        self.message = message

    def with_title(self, request: bytes) -> dict[str, Any]:
        """The permission request, with the title that readers would otherwise look up from its tool call."""
        fields: dict[str, Any] = jsontext.loads(request)
        if isinstance(params := fields.get("params"), dict):
            call = call if isinstance(call := params.get("toolCall"), dict) else {}
            call_id = str(call.get("toolCallId", ""))
            known = self._titles.get(call_id) if child_of(fields) is None else None
            params.setdefault("title", call.get("title") or known or call_id)
        return fields
