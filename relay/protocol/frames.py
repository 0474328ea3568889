"""One JSON-RPC message: checked, put on one line, and marked for what it does to the turn."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

from relay.protocol import jsontext, notes, turns
from relay.protocol.errors import RelayError
from relay.protocol.turns import MarkedFrame

MAX_ID_BYTES = 1024
STOP_REASONS = ("end_turn", "max_tokens", "max_turn_requests", "refusal", "cancelled")

# fmt: off
_CONTENT = frozenset({
    "user_message", "user_message_chunk", "agent_message", "agent_message_chunk", "agent_thought",
    "agent_thought_chunk", "tool_call", "tool_call_update", "tool_call_content_chunk",
})
REVISION_METHOD = "_relay/revision"
_CLIENT_METHODS = frozenset({
    "initialize", "authenticate", "logout", "auth/login", "auth/logout", "session/new", "session/load",
    "session/resume", "session/fork", "session/list", "session/close", "session/delete",
    "session/set_mode", "session/set_model", "session/set_config_option", "providers/list",
    "providers/set", "providers/disable",
})
# fmt: on
# Members that only a result from the client has.
_CLIENT_RESULT_MEMBERS = frozenset(
    {"outcome", "action", "content", "terminalId", "output", "exitCode", "signal"}
)
_ERROR_REASONS = ("worker_lost", "no_worker", "turn_timeout", "permission_timeout", "restored", "agent_error")
OUTCOMES = (*STOP_REASONS, "other", *_ERROR_REASONS, "error")
"""How a turn can end. `other` is a stop reason that we do not know, and `error` any other error."""
INTERNAL_ERROR = -32603
_ABSENT = Raw()
_ECHO = turns.Note(is_echo=True)
_CHILD = turns.Note(is_child=True)


class Limits(msgspec.Struct, frozen=True):
    frame_bytes: int
    depth: int


NO_LIMITS = Limits(2**40, 500)


class RawFrame(msgspec.Struct, gc=False):
    """A frame's top-level members, as unparsed JSON text. A member that is absent is empty."""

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
    session_id: Raw = _ABSENT


class _UpdateParams(msgspec.Struct, gc=False):
    update: _Update
    session_id: Raw = msgspec.field(default=_ABSENT, name="sessionId")
    meta: Raw = msgspec.field(default=_ABSENT, name="_meta")


split = jsontext.decoder(RawFrame)
_update_params = jsontext.decoder(_UpdateParams)


def parse(text: bytes, limits: Limits) -> MarkedFrame:
    """Check and mark a frame. Its kind and fields are never validated: ACP grows by the month."""
    if len(text) > limits.frame_bytes:
        detail = f"the frame is over the limit of {limits.frame_bytes} bytes (--max-frame-bytes)"
        raise RelayError("too_large", detail)
    try:
        if not text.isascii():
            text.decode()
        line = jsontext.one_line(text)
        if jsontext.deeper_than(line, limits.depth):
            raise RecursionError
        frame = _classify(split(line))
    except UnicodeDecodeError as error:
        raise _invalid(f"not UTF-8 (byte {error.start})") from None
    except RecursionError:
        raise _invalid(f"nested deeper than {limits.depth} levels (--max-depth)") from None
    except msgspec.ValidationError:
        raise _invalid("not JSON-RPC: a frame is a JSON object") from None
    except msgspec.DecodeError as error:
        raise _invalid(f"not JSON: {str(error).removeprefix('JSON is malformed: ')}") from None
    frame.data = line
    return frame


def parse_stored(line: bytes) -> MarkedFrame:
    """Mark a frame from the log. `parse` has checked that and put it on one line, so this does neither."""
    frame = _classify(split(line))
    frame.data = line
    return frame


def _invalid(cause: str) -> RelayError:
    return RelayError("invalid_frame", cause)


def _classify(message: RawFrame) -> MarkedFrame:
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
        return MarkedFrame(b"", turns.PROMPT, _key(message.id), note=notes.of_prompt(message.params))
    if method == "session/cancel":
        is_child = _has_child_flag(jsontext.members(message.params).get("_meta", _ABSENT))
        return MarkedFrame(b"", turns.OTHER, note=_CHILD) if is_child else MarkedFrame(b"", turns.CANCEL)
    if method == REVISION_METHOD and not message.id:
        is_child = _has_child_flag(jsontext.members(message.params).get("_meta", _ABSENT))
        return MarkedFrame(b"", turns.OTHER, note=None if is_child else notes.of_revision(message.params))
    if method in _CLIENT_METHODS:
        return MarkedFrame(b"", turns.CLIENT, _key_to_match(message.id))
    return MarkedFrame(b"", turns.ASK, _key(message.id)) if message.id else MarkedFrame(b"", turns.OTHER)


def _classify_update(params: Raw) -> MarkedFrame:
    try:
        update = (found := _update_params(params)).update
    except (msgspec.DecodeError, UnicodeDecodeError):
        return MarkedFrame(b"", turns.OTHER)
    is_child = bool(found.meta) and _has_child_flag(found.meta)
    if update.session_update == "subagent_update":
        child = jsontext.string(update.session_id)
        child = None if child == jsontext.string(found.session_id) else child
        return MarkedFrame(b"", turns.OTHER, note=turns.Note(is_child=is_child, announces=child))
    if is_child:
        return MarkedFrame(
            b"", turns.CONTENT if update.session_update in _CONTENT else turns.OTHER, note=_CHILD
        )
    if update.session_update in _CONTENT:
        return MarkedFrame(
            b"", turns.CONTENT, note=_ECHO if update.session_update.startswith("user_") else None
        )
    if update.session_update == "session_info_update":
        return MarkedFrame(b"", turns.OTHER, note=notes.of_info(params))
    state = jsontext.string(update.state) if update.session_update == "state_update" else None
    if state == "idle":
        has_failed = bytes(update.stop_reason) == b'"error"'
        reason = "error" if has_failed else _stop_reason(update.stop_reason or b'"end_turn"')
        return MarkedFrame(b"", turns.END, reason, note=notes.of_ending(params, "update"))
    return MarkedFrame(b"", turns.RUNNING if state == "running" else turns.OTHER)


def _has_child_flag(meta: Raw) -> bool:
    """sub_agents.py explains the flag."""
    return bytes(jsontext.at(jsontext.members(meta), "relay", "child") or b"") == b"true"


def _classify_response(message: RawFrame) -> MarkedFrame:
    if not message.id or not (message.result or message.error):
        raise _invalid('not JSON-RPC: a frame has a "method", or an "id" with a "result" or an "error"')
    if is_error(message):
        data = jsontext.members(message.error).get("data", b"")
        reason = jsontext.string(jsontext.members(data).get("reason"))
        note = notes.of_ending(message.error, "data")
        reason = reason if reason in _ERROR_REASONS else "error"
        return MarkedFrame(b"", turns.END, reason, _key_to_match(message.id), note)
    result = jsontext.members(message.result)
    if stop_reason := result.get("stopReason"):
        return MarkedFrame(b"", turns.END, _stop_reason(stop_reason), note=notes.of_ending(message.result))
    key = _key(message.id)
    if not _CLIENT_RESULT_MEMBERS.isdisjoint(result):
        return MarkedFrame(b"", turns.ANSWER, key)
    if "messageId" in result:  # a v2 agent has accepted a prompt
        return MarkedFrame(b"", turns.OTHER, key)
    return MarkedFrame(b"", turns.ANSWER, key, key)


def _key_to_match(request_id: Raw) -> str:
    """The id's key, or "" for an id that no response could be matched by."""
    return "" if len(request_id) > MAX_ID_BYTES or bytes(request_id) == b"null" else _key(request_id)


def is_error(message: RawFrame) -> bool:
    return bytes(message.error) not in (b"", b"null")


def is_stray_error(response: MarkedFrame) -> bool:
    """Whether this is an error with the id null, which JSON-RPC uses if a request's id cannot be read."""
    message = split(response.data)
    return bytes(message.id) == b"null" and is_error(message)


def _stop_reason(text: bytes | Raw) -> str:
    reason = jsontext.string(text)
    return reason if reason in STOP_REASONS else "other"


def request_key(frame: bytes) -> str:
    return _key(split(frame).id)


def _key(request_id: Raw) -> str:
    """The canonical text of a JSON id, however its writer escaped it."""
    if len(request_id) > MAX_ID_BYTES:
        raise _invalid(f'"id" is longer than {MAX_ID_BYTES} bytes')
    text = jsontext.string(request_id)
    canonical = bytes(request_id) if text is None else jsontext.one_line(jsontext.dumps(text))
    return canonical.decode()


def with_relay_flag(frame: bytes, name: str) -> bytes:
    """The frame with that member of `params._meta.relay` set to true, and with all else as it was written."""
    fields: dict[str, Any] = jsontext.members(frame)
    params = jsontext.members(fields.get("params", b""))
    meta = jsontext.members(params.get("_meta", b""))
    ours = {**jsontext.members(meta.get("relay", b"")), name: True}
    return msgspec.json.encode(fields | {"params": {**params, "_meta": {**meta, "relay": ours}}})


def notification(method: str, params: Mapping[str, Any]) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "method": method, "params": params}


def running(session: str) -> dict[str, Any]:
    """The frame that opens a turn that has no prompt."""
    return update(session, {"sessionUpdate": "state_update", "state": "running"})


def failure(reason: str, message: str, **data: str) -> dict[str, Any]:
    """The outcome of a response that ends a turn with an error."""
    return {"error": {"code": INTERNAL_ERROR, "message": message, "data": {"reason": reason, **data}}}


def notice(title: str, reason: str, severity: str = "warning") -> dict[str, Any]:
    """The fields of an update by which the relay tells a session's readers something."""
    return {
        "sessionUpdate": "notice",
        "severity": severity,
        "title": title,
        "_meta": {"relay": {"reason": reason}},
    }


def update(session: str, fields: object) -> dict[str, Any]:
    return notification("session/update", {"sessionId": session, "update": fields})


def from_dict(message: Mapping[str, Any]) -> MarkedFrame:
    """Encode and mark a frame that the relay writes itself. No size limit applies to it."""
    return parse(jsontext.dumps(message), NO_LIMITS)
