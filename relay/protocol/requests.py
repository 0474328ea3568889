"""What a client may send as a prompt or as the reply to an agent's request. All values are masked JSON."""

from collections.abc import Mapping
from typing import Any

from msgspec import Raw

from relay.protocol import frames, jsontext
from relay.protocol.errors import RelayError

# Kinds that are not here pass, since ACP adds new ones.
_NEEDS = {
    "text": ("text",),
    "image": ("data", "mimeType"),
    "audio": ("data", "mimeType"),
    "resource_link": ("uri",),
}
_ACTIONS = ("accept", "decline", "cancel")


def check_prompt(content: Raw | None) -> list[Any]:
    """A prompt, given as text or as ACP content blocks, as content blocks."""
    text = bytes(content or b"")
    if text[:1] == b'"' and text != b'""':
        return [{"type": "text", "text": content}]
    if not (blocks := jsontext.items(text)):
        raise RelayError(
            "bad_request", '"prompt" must be text or a list of ACP content blocks, and not empty'
        )
    for number, block in enumerate(blocks, 1):
        members = jsontext.members(block)
        if not (kind := jsontext.string(members.get("type"))):
            raise RelayError("bad_request", f'block {number} of the prompt must be an object with a "type"')
        for name in _NEEDS.get(kind, ()):
            if bytes(members.get(name, b""))[:1] != b'"':
                raise RelayError("bad_request", f'block {number} of the prompt needs "{name}", a string')
    return blocks


def check_reply(request: bytes, result: Mapping[str, Raw]) -> None:
    """Refuse what the agent could not take as an answer to this request."""
    message = frames.split(jsontext.mask(request))
    method = jsontext.string(message.method)
    if "stopReason" in result:
        raise RelayError("invalid_reply", 'a reply cannot hold a "stopReason"')
    if method == "elicitation/create" and jsontext.string(result.get("action")) not in _ACTIONS:
        raise RelayError("invalid_reply", f'"result.action" must be one of {", ".join(_ACTIONS)}')
    if method == "session/request_permission":
        outcome = jsontext.members(result.get("outcome", b""))
        kind = jsontext.string(outcome.get("outcome"))
        if kind not in ("selected", "cancelled"):
            raise RelayError("invalid_reply", '"result.outcome.outcome" must be "selected" or "cancelled"')
        options = jsontext.items(jsontext.members(message.params).get("options", b""))
        offered = [
            name for option in options if (name := jsontext.string(jsontext.members(option).get("optionId")))
        ]
        if kind == "selected" and jsontext.string(outcome.get("optionId")) not in offered:
            raise RelayError("invalid_reply", f"that optionId was not offered; the options are {offered}")
