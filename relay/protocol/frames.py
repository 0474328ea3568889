"""One JSON-RPC message: checked, put on one line, and marked for what it does to the turn."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

from relay.protocol import jsontext, turns
from relay.protocol.errors import RelayError

MAX_ID_BYTES = 1024
STOP_REASONS = ("end_turn", "max_tokens", "max_turn_requests", "refusal", "cancelled")

# fmt: off
_CONTENT = frozenset({
    "user_message", "user_message_chunk", "agent_message", "agent_message_chunk", "agent_thought",
    "agent_thought_chunk", "tool_call", "tool_call_update", "tool_call_content_chunk",
})
_CLIENT_METHODS = frozenset({
    "initialize", "authenticate", "logout", "auth/login", "auth/logout", "session/new", "session/load",
    "session/resume", "session/fork", "session/list", "session/close", "session/delete",
    "session/set_mode", "session/set_model", "session/set_config_option", "providers/list",
    "providers/set", "providers/disable",
})
# fmt: on
_ERROR_REASONS = ("worker_lost", "no_worker", "turn_timeout", "permission_timeout")
ENDINGS = (*STOP_REASONS, "other", *_ERROR_REASONS, "error")
_INTERNAL_ERROR = -32603
_ABSENT = Raw()


class Frame(msgspec.Struct, gc=False):
    data: bytes
    mark: turns.Mark
    key: str = ""
    """The JSON id of a prompt, ask or answer. For an ending, its reason, one of ENDINGS."""


class Limits(msgspec.Struct, frozen=True):
    frame_bytes: int
    depth: int


NO_LIMITS = Limits(2**40, 500)


class Message(msgspec.Struct, gc=False):
    """A masked frame's members, as text. One that is absent is empty."""

    jsonrpc: Raw = _ABSENT
    id: Raw = _ABSENT
    method: Raw = _ABSENT
    params: Raw = _ABSENT
    result: Raw = _ABSENT
    error: Raw = _ABSENT


class _Update(msgspec.Struct, gc=False, rename="camel"):
    session_update: str
    state: Raw = _ABSENT
    stop_reason: Raw = _ABSENT


class _UpdateParams(msgspec.Struct, gc=False):
    update: _Update


split = msgspec.json.Decoder(Message).decode
_update_params = msgspec.json.Decoder(_UpdateParams).decode


def parse(text: bytes, limits: Limits) -> Frame:
    """Check and mark a frame. Its kind and fields are never validated: ACP grows by the month."""
    if len(text) > limits.frame_bytes:
        detail = f"the frame is over the limit of {limits.frame_bytes} bytes (--max-frame-bytes)"
        raise RelayError("too_large", detail)
    try:
        if not text.isascii():
            text.decode()
        line = jsontext.one_line(jsontext.mask(text))
        if jsontext.deeper_than(line, limits.depth):
            raise RecursionError
        mark, key = _classify(split(line))
    except UnicodeDecodeError as error:
        raise _invalid(f"not UTF-8 (byte {error.start})") from None
    except RecursionError:
        raise _invalid(f"nested deeper than {limits.depth} levels (--max-depth)") from None
    except msgspec.ValidationError:
        raise _invalid("not JSON-RPC: a frame is a JSON object") from None
    except msgspec.DecodeError as error:
        raise _invalid(f"not JSON: {str(error).removeprefix('JSON is malformed: ')}") from None
    return Frame(jsontext.unmask(line), mark, key)


def _invalid(cause: str) -> RelayError:
    return RelayError("invalid_frame", cause)


def _classify(message: Message) -> tuple[turns.Mark, str]:
    if bytes(message.jsonrpc) != b'"2.0"':
        raise _invalid('not JSON-RPC: "jsonrpc" must be "2.0"')
    if not message.method:
        return _classify_response(message)
    method = jsontext.string(message.method)
    if method is None:
        raise _invalid('not JSON-RPC: "method" must be a string')
    if method == "session/update":
        return _classify_update(message.params)
    if method == "session/prompt":
        return turns.PROMPT, _key(message.id)
    if method == "session/cancel":
        return turns.CANCEL, ""
    if method in _CLIENT_METHODS:
        return turns.CLIENT, ""
    return (turns.ASK, _key(message.id)) if message.id else (turns.OTHER, "")


def _classify_update(params: Raw) -> tuple[turns.Mark, str]:
    try:
        update = _update_params(params).update
    except (msgspec.DecodeError, UnicodeDecodeError):
        return turns.OTHER, ""
    if update.session_update in _CONTENT:
        return turns.CONTENT, ""
    state = jsontext.string(update.state) if update.session_update == "state_update" else None
    if state == "idle":
        return turns.END, _stop_reason(update.stop_reason or b'"end_turn"')
    return (turns.RUNNING if state == "running" else turns.OTHER), ""


def _classify_response(message: Message) -> tuple[turns.Mark, str]:
    if not message.id or not (message.result or message.error):
        raise _invalid('not JSON-RPC: a frame has a "method", or an "id" with a "result" or an "error"')
    if is_error(message):
        data = jsontext.members(message.error).get("data", b"")
        reason = jsontext.string(jsontext.members(data).get("reason"))
        return turns.END, reason if reason in _ERROR_REASONS else "error"
    if stop_reason := jsontext.members(message.result).get("stopReason"):
        return turns.END, _stop_reason(stop_reason)
    return turns.ANSWER, _key(message.id)


def is_error(message: Message) -> bool:
    return bytes(message.error) not in (b"", b"null")


def _stop_reason(text: bytes | Raw) -> str:
    reason = jsontext.string(text)
    return reason if reason in STOP_REASONS else "other"


def request_key(frame: bytes) -> str:
    return _key(split(jsontext.mask(frame)).id)


def _key(request_id: Raw) -> str:
    """One spelling for an id, however its writer escaped it."""
    if len(request_id) > MAX_ID_BYTES:
        raise _invalid(f'"id" is longer than {MAX_ID_BYTES} bytes')
    text = jsontext.string(request_id)
    spelled = bytes(request_id) if text is None else jsontext.one_line(jsontext.dumps(text))
    return jsontext.unmask(spelled).decode()


def notification(method: str, params: Mapping[str, Any]) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "method": method, "params": params}


def running(session: str) -> dict[str, Any]:
    """The frame that opens a turn that has no prompt."""
    return update(session, {"sessionUpdate": "state_update", "state": "running"})


def failure(reason: str, message: str, **data: str) -> dict[str, Any]:
    """The outcome of a response that ends a turn with an error."""
    return {"error": {"code": _INTERNAL_ERROR, "message": message, "data": {"reason": reason, **data}}}


def update(session: str, fields: object) -> dict[str, Any]:
    return notification("session/update", {"sessionId": session, "update": fields})
