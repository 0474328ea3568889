"""The frames that a client sends: a prompt, a cancel, and the reply to an agent's question.

A question is a permission request or an input request.
Values from a client stay JSON text (see jsontext.py), so they are stored as they were sent.
"""

import secrets
from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec import Raw

from relay.protocol import frames, jsontext
from relay.protocol.elicitations import ELICITATION_METHOD
from relay.protocol.errors import RelayError
from relay.protocol.permissions import PERMISSION_METHOD
from relay.protocol.turns import MarkedFrame

# Kinds that are not here pass, since ACP adds new ones.
_NEEDS = {
    "text": ("text",),
    "image": ("data", "mimeType"),
    "audio": ("data", "mimeType"),
    "resource_link": ("uri",),
}
_ACTIONS = ("accept", "decline", "cancel")


IfRunning = Literal["reject", "queue", "interrupt"]


class ClientFrames(msgspec.Struct):
    subject: str | None
    """Who sends the frames. Only the credential says so, never the body."""
    limits: frames.Limits

    def prompt(
        self,
        session: str,
        content: Raw | None,
        meta: Mapping[str, Raw] | None,
        relay_meta: Mapping[str, object],
    ) -> MarkedFrame:
        """`relay_meta` goes in `_meta.relay`."""
        params = {"sessionId": session, "prompt": _blocks(content), **self._meta(meta, **relay_meta)}
        return self._frame(id="prompt-" + secrets.token_hex(8), method="session/prompt", params=params)

    def cancel(self, session: str) -> MarkedFrame:
        return self._frame(method="session/cancel", params={"sessionId": session, **self._meta(None)})

    def reply(self, rpc_id: Raw | None, result: Raw | None) -> MarkedFrame:
        if rpc_id is None or bytes(rpc_id)[:1] in b"[{tf" or bytes(result or b"")[:1] != b"{":
            raise RelayError(
                "bad_request", 'a reply has the request\'s "id" and a "result" that is an object'
            )
        members = jsontext.members(result or b"")
        meta = self._meta(jsontext.members(members.pop("_meta", b"")))
        return self._frame(id=rpc_id, result={**members, **meta})

    def _meta(self, given: Mapping[str, Raw] | None, **relay_meta: object) -> dict[str, Any]:
        meta: dict[str, Any] = {name: value for name, value in (given or {}).items() if name != "relay"}
        if self.subject is not None:
            relay_meta["sub"] = jsontext.raw(self.subject)
        if relay_meta:
            meta["relay"] = relay_meta
        return {"_meta": meta} if meta else {}

    def _frame(self, **fields: Any) -> MarkedFrame:
        return frames.parse(msgspec.json.encode({"jsonrpc": "2.0", **fields}), self.limits)


def _blocks(content: Raw | None) -> list[Any]:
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
            if not _has_string(members, name):
                raise RelayError("bad_request", f'block {number} of the prompt needs "{name}", a string')
        inside = jsontext.members(members.get("resource", b""))
        has_content = _has_string(inside, "text") or _has_string(inside, "blob")
        if kind == "resource" and not (has_content and _has_string(inside, "uri")):
            needs = 'a "resource" with "uri", and "text" or "blob"'
            raise RelayError("bad_request", f"block {number} of the prompt needs {needs}")
    return blocks


def _has_string(members: Mapping[str, Raw], name: str) -> bool:
    return bytes(members.get(name, b""))[:1] == b'"'


def check_reply(question: bytes, result: Mapping[str, Raw]) -> None:
    """Refuse what the agent could not take as an answer to this question."""
    frame = frames.split(question)
    method = jsontext.string(frame.method)
    if "stopReason" in result:
        raise RelayError("invalid_reply", 'a reply cannot hold a "stopReason"')
    if method == ELICITATION_METHOD and jsontext.string(result.get("action")) not in _ACTIONS:
        raise RelayError("invalid_reply", f'"result.action" must be one of {", ".join(_ACTIONS)}')
    if method == PERMISSION_METHOD:
        outcome = jsontext.members(result.get("outcome", b""))
        kind = jsontext.string(outcome.get("outcome"))
        if kind not in ("selected", "cancelled"):
            raise RelayError("invalid_reply", '"result.outcome.outcome" must be "selected" or "cancelled"')
        options = jsontext.items(jsontext.members(frame.params).get("options", b""))
        offered = [
            name for option in options if (name := jsontext.string(jsontext.members(option).get("optionId")))
        ]
        if kind == "selected" and jsontext.string(outcome.get("optionId")) not in offered:
            raise RelayError("invalid_reply", f"that optionId was not offered; the options are {offered}")
