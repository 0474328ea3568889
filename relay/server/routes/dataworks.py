"""The DataWorks API's `LoadAgentSession`, and what its other actions share with it."""

import asyncio
import time
import uuid
from typing import Any

from starlette.responses import Response
from starlette.types import ASGIApp

from relay.dialects.dataworks import requests
from relay.dialects.dataworks import stream as wire
from relay.dialects.dataworks.stream import DataWorks
from relay.protocol import jsontext
from relay.protocol.errors import RelayError, status
from relay.protocol.names import check_name
from relay.protocol.reading import Reading
from relay.server.answers import json_response
from relay.server.routes import parameters
from relay.server.routes.calls import Call
from relay.server.streaming.reader import Reader

HEARTBEAT_SECONDS = 4.0  # the SDKs give up after 10 s of silence
_PARSE_ASIDE_BYTES = 256 * 1024

_HTTP_ERRORS = {"unauthorized": "InvalidCredential", "forbidden": "Forbidden", "foreign_origin": "Forbidden"}


def begin(call: Call) -> None:
    call.dataworks = True
    call.request_id = call.rpc_id = str(uuid.uuid4()).upper()


async def read_request(call: Call) -> requests.Request:
    body = await call.body()
    arguments = (body, call.scope["query_string"], call.replica.limits.depth)
    if len(body) > _PARSE_ASIDE_BYTES:  # so that live streams get their turns meanwhile
        request = await asyncio.to_thread(requests.parse, *arguments)
    else:
        request = requests.parse(*arguments)
    call.rpc_id = request.id or call.request_id
    return request


def enter_session(call: Call, request: requests.Request) -> None:
    try:
        session = check_name(jsontext.string(request.params.get("SessionId")))
    except RelayError:
        raise RelayError("not_found", "Params.SessionId names no session") from None
    call.enter(session)


async def load(call: Call) -> ASGIApp:
    request = await read_request(call)
    enter_session(call, request)
    resumed = parameters.last_event_id(call)
    after = request.load_after() if resumed is None else resumed
    return stream(call, Reading(after, "idle", trusted_from=wire.REAL_OFFSETS_FROM))


def stream(call: Call, reading: Reading) -> Reader:
    heartbeat = min(call.replica.settings.heartbeat, HEARTBEAT_SECONDS)
    return Reader(call, reading, _dialect(call), heartbeat=heartbeat)


def failure(error: RelayError) -> dict[str, Any]:
    if error.code in ("not_found", "deleted"):
        return wire.NOT_FOUND
    # In this dialect 409 and 410 on a stream mean a reset and a gap, and come with an offset.
    return wire.error(status(error), error.detail)


def http_error(call: Call, error: RelayError) -> Response | None:
    """Only a refused credential is an HTTP error. Every other failure is an `Error` under 200."""
    if error.code not in _HTTP_ERRORS:
        return None
    document = {"Code": _HTTP_ERRORS[error.code], "Message": error.detail, "RequestId": call.request_id}
    return json_response(document, status(error))


def refuse_stream(call: Call, error: RelayError) -> ASGIApp:
    dialect = _dialect(call)
    return http_error(call, error) or Response(
        dialect.address(dialect.failure(failure(error))),
        headers={"Cache-Control": "no-store"},
        media_type="text/event-stream",
    )


async def unknown_action(call: Call) -> Response:
    action = call.headers.get(b"x-acs-action", b"").decode("latin-1")[:80]
    message = f"the relay has no action {action!r} (x-acs-action)"
    return json_response(
        {"Code": "InvalidAction.NotFound", "Message": message, "RequestId": call.request_id}, 404
    )


def _dialect(call: Call) -> DataWorks:
    return DataWorks(call.request_id, call.rpc_id, int(time.time() * 1000))
