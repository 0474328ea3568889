"""Reads what `useChat` posts.

Only a last user's message, answers to approvals and the results of the page's tools can be new. The other
messages say where the client is.
"""

import secrets
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, NamedTuple

from msgspec import Struct

from relay.dialects.ai_sdk.assistant import agents_call_id, is_awaited, is_tool, with_results
from relay.dialects.ai_sdk.chunks import approval_chunk
from relay.dialects.ai_sdk.user import UserPrompt, as_prompt
from relay.dialects.chat.content import has_exchange
from relay.dialects.chat.page_tools import ToolResult
from relay.protocol import schema
from relay.protocol.conversation.items import Object, is_tool_result, objects_in, string_or
from relay.protocol.errors import RelayError
from relay.protocol.jsontext import member
from relay.protocol.schema import JsonObject, Name, described_as

_MAX_ECHOED_CHARS = 200
_OUTPUT_STATES = ("output-available", "output-error")


class AiSdkBody(Struct, rename="camel"):
    """What `useChat` posts. Any other member is passed to the agent."""

    # A page can replace any of these, so one of another type is passed over and not refused.
    id: Annotated[Any, described_as(Name)]
    messages: Annotated[Any, described_as(list[JsonObject])] = None
    message: Annotated[Any, described_as(JsonObject)] = None
    trigger: Annotated[Any, described_as(str)] = None
    message_id: Annotated[Any, described_as(str)] = None


class Approval(NamedTuple):
    offset: int
    """The offset of its permission request."""
    approved: bool | None
    """None unless the page has answered it since its last request."""
    reason: object


class ChatRequest:
    def __init__(self, body: Object) -> None:
        """A body may have `message` in place of `messages`, as the SDK's guide to storing chats advises."""
        sent = schema.convert(AiSdkBody, body)
        self.chat = sent.id
        self.meta = {name: value for name, value in body.items() if name not in schema.fields_of(AiSdkBody)}
        self.regenerates = sent.trigger == "regenerate-message"
        self.named_id: str | None = string_or(sent.message_id, None)
        *earlier, self.last = objects_in([sent.message] if sent.messages is None else sent.messages) or [{}]
        if self.last.get("role") not in ("user", "assistant") or not isinstance(self.last.get("id"), str):
            raise RelayError(
                "bad_request", '"messages" must end with a user\'s or an assistant\'s message, with an "id"'
            )
        if (
            sent.message_id not in (None, self.last["id"])
            and not self.regenerates
            and any(each.get("id") == sent.message_id and each.get("role") == "assistant" for each in earlier)
        ):
            raise RelayError(
                "not_pending", "only the last answer can go on; a later message has ended this one"
            )
        self.replaces = self.regenerates or sent.message_id == self.last["id"]
        self.history = earlier if self.last["role"] == "user" else [*earlier, self.last]
        """The messages that are not new. They may be large, so the caller clears this after use."""
        self.answer = next((each for each in reversed(self.history) if each.get("role") == "assistant"), {})
        """The last of the assistant's messages that the client has."""
        echoed = {"chatId": sent.id, "trigger": sent.trigger, "messageId": sent.message_id}
        self.form: Object = {
            name: text[:_MAX_ECHOED_CHARS] for name, text in echoed.items() if isinstance(text, str)
        }
        """What a worker needs in order to post this request to a route as the client would have."""
        self.form |= {"hasMessage": True} if sent.message is not None else {}

    @property
    def has_exchange(self) -> bool:
        return has_exchange([each.get("role") for each in self.history])

    @property
    def has_outputs(self) -> bool:
        parts = objects_in(self.answer.get("parts"))
        return any(part.get("state") in _OUTPUT_STATES and not part.get("providerExecuted") for part in parts)

    @property
    def has_approvals(self) -> bool:
        return any("approval" in part for part in objects_in(self.last.get("parts")))

    def has_blocks(self, logged: list[Object]) -> bool:
        """Whether a prompt says what the last message does. The relay may fill in a link's name and type."""
        own = [block for block in logged if not is_tool_result(block)]
        ours, theirs = ([each.get("uri") or each for each in blocks] for blocks in (self.prompt.blocks, own))
        return ours == theirs

    @cached_property
    def prompt(self) -> UserPrompt:
        if not (prompt := as_prompt(self.last)).blocks:
            raise RelayError("bad_request", "the message has no parts")
        return prompt

    def results(self, logged: Object) -> list[ToolResult]:
        """The outputs that the page has added to the message. Only calls that were left to it count."""
        awaited = {
            str(part.get("toolCallId")) for part in objects_in(logged.get("parts")) if is_awaited(part)
        }
        last_parts = {str(part.get("toolCallId")): part for part in objects_in(self.answer.get("parts"))}
        found = []
        for call_id, part in last_parts.items():
            if call_id in awaited and (state := part.get("state")) in _OUTPUT_STATES:
                error = str(part.get("errorText", "")) if state == "output-error" else None
                output = part.get("output") if error is None else error
                found.append(
                    ToolResult(f"result-{secrets.token_hex(8)}", agents_call_id(part), output, error)
                )
        return found

    def is_up_to_date_with(self, logged: Object) -> bool:
        """Whether the client has all of the message, and has added nothing but results."""
        return _outline(self.answer) == _outline(with_results(logged, self.results(logged)))

    def approvals(self, questions: Mapping[int, Object]) -> list[Approval]:
        """The approvals of the last message, answered or not, that are among a turn's `questions`."""
        offsets = defaultdict[object, list[int]](list)
        for offset, question in questions.items():
            offsets[str(approval_chunk(question, offset, "")["approvalId"])].append(offset)
        found = []
        for part in objects_in(self.last.get("parts")):
            # A route may use an id again. An answer that comes twice must not approve the later request.
            if same_id := offsets.get(str(member(part, "approval", "id"))):
                approved = member(part, "approval", "approved")
                is_new = part.get("state") == "approval-responded" and isinstance(approved, bool)
                reason = member(part, "approval", "reason")
                found.append(Approval(same_id.pop(0), approved if is_new else None, reason))
        return found


def _outline(message: Object) -> list[object]:
    parts = [part for part in objects_in(message.get("parts")) if part.get("type") != "step-start"]
    return [(part.get("type"), is_tool(part) and part.get("state")) for part in parts]
