"""The DataWorks actions that create, prompt, cancel, answer and list sessions."""

import time
from typing import Any

from starlette.responses import Response
from starlette.types import ASGIApp

from relay.dialects.dataworks import params
from relay.protocol import names
from relay.protocol.errors import RelayError, status
from relay.protocol.reading import OneTurn, Reading
from relay.server import talk
from relay.server.answers import json_response
from relay.server.routes import dataworks, parameters
from relay.server.routes.calls import Call
from relay.server.routes.sessions import DEFAULT_PAGE, MAX_PAGE
from relay.store.index.listing import list_sessions

_PAGES_TO_FILTER = 10


async def create(call: Call) -> Response:
    request = await dataworks.read_request(call)
    session = await talk.create(call, None, params.agent_name(request.params))
    return _answer(call, Result={"SessionId": session})


async def prompt(call: Call) -> ASGIApp:
    request = await dataworks.read_request(call)
    dataworks.enter_session(call, request)
    content, meta = params.prompt(request.params), params.prompt_meta(request.params)
    talk.require_stream(call)
    # A retry may have a new `Id`, so only the prompt has to match.
    ack = await talk.prompt(call, content, parameters.idempotency_key(call, b"prompt", bytes(content)), meta)
    return dataworks.stream(call, Reading(0, "turn", only=OneTurn(ack.turn or 0, ack.after)))


async def cancel(call: Call) -> Response:
    dataworks.enter_session(call, await dataworks.read_request(call))
    try:
        await talk.cancel(call, None)
    except RelayError as error:
        if error.code != "turn_ended":
            raise
    return _answer(call, Result={"SessionId": call.session})


async def reply(call: Call) -> Response:
    request = await dataworks.read_request(call)
    try:
        dataworks.enter_session(call, request)
        pending = (await call.replica.store.log.state(call.session)).pending
        request_id = params.request_id(request.params, pending)
        await talk.reply(call, request_id, params.result(request.params))
    except RelayError as error:
        if error.code not in ("not_pending", "turn_ended", "not_found", "deleted"):
            raise
        return _answer(call, Result={"Accepted": False})
    return _answer(call, Result={"Accepted": True})


async def index(call: Call) -> Response:
    wanted = params.listing((await dataworks.read_request(call)).params, DEFAULT_PAGE, MAX_PAGE)
    patterns = list(call.grant.sessions)
    if wanted.session:
        patterns = [wanted.session] if names.matches(patterns, names.check_name(wanted.session)) else []
    found: list[dict[str, Any]] = []
    cursor: str | None = None
    for _ in range(0 if wanted.archived else _PAGES_TO_FILTER):
        page, cursor = await list_sessions(
            call.replica.store, patterns, wanted.limit - len(found), cursor=cursor or wanted.cursor
        )
        found += [
            {"SessionId": session, "SessionUpdatedAt": state.updated_ms, "Meta": {"Archived": False}}
            for session, state in page.items()
            if wanted.agent in (None, state.agent)
        ]
        if cursor is None or len(found) == wanted.limit:
            break
    return _answer(call, Result={"AgentSessions": found, "MaxResults": wanted.limit, "NextToken": cursor})


def refuse(call: Call, error: RelayError) -> Response:
    return dataworks.http_error(call, error) or _answer(call, Error=_failure(error))


def refuse_cancel(call: Call, error: RelayError) -> Response:
    """The SDK's model of this answer has no `Error`, so under 200 a failed cancel would pass unseen."""
    failure = _failure(error)
    document = {"Code": failure["ErrorCode"], "Message": failure["Message"], "RequestId": call.request_id}
    return dataworks.http_error(call, error) or json_response(document, status(error))


def _failure(error: RelayError) -> dict[str, Any]:
    return {name[0].upper() + name[1:]: value for name, value in dataworks.failure(error).items()}


def _answer(call: Call, **outcome: Any) -> Response:
    response = {"Id": call.rpc_id, "Jsonrpc": "2.0", "Timestamp": int(time.time() * 1000), **outcome}
    return json_response({"RequestId": call.request_id, "JsonRpcResponse": response})
