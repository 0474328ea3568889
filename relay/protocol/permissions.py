"""An agent's request for permission, and the result that answers it."""

import secrets
from collections.abc import Sequence
from typing import Any

from relay.protocol.jsontext import member

PERMISSION_METHOD = "session/request_permission"

ALLOW_OR_REJECT = (
    {"optionId": "allow", "name": "Allow", "kind": "allow_once"},
    {"optionId": "reject", "name": "Reject", "kind": "reject_once"},
)


def permission_request(
    session: str, tool_call: object, options: Sequence[object], **more: object
) -> dict[str, Any]:
    params = {"sessionId": session, "toolCall": tool_call, "options": list(options), **more}
    return {
        "jsonrpc": "2.0",
        "id": f"ask-{secrets.token_hex(6)}",
        "method": PERMISSION_METHOD,
        "params": params,
    }


def command_in(params: object) -> str | None:
    """The command that an ACP v2 request asks to run, if its subject is one."""
    command = member(params, "subject", "command")
    return command if member(params, "subject", "type") == "command" and isinstance(command, str) else None


def tool_call_in(params: object) -> dict[str, Any]:
    """What a request of either version of ACP asks about, as the fields of a tool call.

    In v2 the subject may be a command, of an unknown type, or absent. So `toolCallId` may be missing.
    """
    subject = member(params, "subject")
    call = member(params, "toolCall") or member(subject, "toolCall")
    call = call if isinstance(call, dict) else {}
    if (command := command_in(params)) is not None:
        link = {"toolCallId": subject["toolCallId"]} if isinstance(subject.get("toolCallId"), str) else {}
        raw_input = {name: subject[name] for name in ("command", "cwd") if name in subject}
        return call | link | {"title": command, "kind": "execute", "rawInput": raw_input}
    return call or ({"rawInput": subject} if subject else {})


def chosen_in(result: object) -> str | None:
    outcome = member(result, "outcome")
    return member(outcome, "optionId") if member(outcome, "outcome") == "selected" else None


def selected(option: object) -> dict[str, Any]:
    return {"outcome": {"outcome": "selected", "optionId": option}}


def none_selected() -> dict[str, Any]:
    return {"outcome": {"outcome": "cancelled"}}
