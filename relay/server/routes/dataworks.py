"""The DataWorks API's actions."""

import time
import uuid
from typing import Annotated, Any, Literal

from msgspec import UNSET, Struct, UnsetType
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope

from relay.dialects.dataworks import params, requests, signatures
from relay.dialects.dataworks import stream as wire
from relay.protocol import jsontext, names
from relay.protocol.errors import RelayError, public_message, status
from relay.protocol.notes import decode_usage
from relay.protocol.options import Offer
from relay.protocol.reads.reading import OneTurn, Reading
from relay.protocol.schema import (
    JsonObject,
    doc,
    keywords,
)
from relay.protocol.writes.patches import title_of
from relay.server.replica import Replica
from relay.server.responses import Problem, json_response
from relay.server.routes import parameters, schemas
from relay.server.routes.calls import Call, Operation
from relay.server.routes.parameters import LAST_EVENT_ID
from relay.server.routes.router import (
    JSON,
    PROBLEM,
    SSE,
    Returns,
    Router,
)
from relay.server.routes.sessions import DEFAULT_PAGE, MAX_PAGE
from relay.server.streaming.sink import StreamOptions
from relay.services.grants import Grant

_PAGES_TO_FILTER = 10
_HTTP_ERRORS = {"unauthorized": "InvalidCredential", "forbidden": "Forbidden", "foreign_origin": "Forbidden"}

router = Router()


class DataWorksFailure(Struct, rename="pascal"):
    code: int
    error_code: str
    message: str
    data: Any


class JsonRpcResponse(Struct, rename="pascal"):
    id: str
    jsonrpc: Literal["2.0"]
    timestamp: Annotated[int, keywords(format="int64")]
    result: JsonObject | UnsetType = UNSET
    error: DataWorksFailure | UnsetType = UNSET


class DataWorksResponse(Struct, rename="pascal"):
    request_id: str
    json_rpc_response: JsonRpcResponse


class DataWorksError(Struct, rename="pascal"):
    code: str
    message: str
    request_id: str


class ActionCall(Call):
    def __init__(self, replica: Replica, scope: Scope, receive: Receive) -> None:
        super().__init__(replica, scope, receive)
        self.request_id = self.rpc_id = str(uuid.uuid4()).upper()
        """A response echoes the request's `Id` as `rpc_id`."""

    async def own_credential(self, scope: str) -> Grant | None:
        if self.headers.get(b"authorization", b"").partition(b" ")[0] != signatures.SCHEME:
            return None
        once_in = None if scope == "read" else self.replica.store
        return await self.replica.access.keys.verify(self.scope, self.body, once_in)

    async def read(self) -> requests.ActionRequest:
        request = await self.parse(requests.parse, self.scope["query_string"], self.replica.limits.depth)
        self.rpc_id = request.id or self.request_id
        return request

    def enter_named(self, request: requests.ActionRequest) -> None:
        try:
            session = names.check_name(jsontext.string(request.params.get("SessionId")))
        except RelayError:
            raise RelayError("not_found", "Params.SessionId names no session") from None
        self.enter(session)

    def dialect(self) -> wire.DataWorks:
        return wire.DataWorks(self.request_id, self.rpc_id, int(time.time() * 1000))

    def stream_session(self, reading: Reading) -> ASGIApp:
        dialect = self.dialect()
        options = StreamOptions(max_silence=wire.MAX_SILENCE_SECONDS, rewrite=dialect.fill_in)
        return self.stream(self.subscribe(reading), dialect, options)


async def load(call: ActionCall) -> ASGIApp:
    request = await call.read()
    call.enter_named(request)
    resumed = parameters.last_event_id(call)
    after = request.load_after() if resumed is None else resumed
    return call.stream_session(Reading(after, "idle", trusted_from=wire.REAL_OFFSETS_FROM))


async def create(call: ActionCall) -> Response:
    request = await call.read()
    agent = names.check_name(params.agent_name(request.params), "an agent's name")
    config = params.config(request.params, await call.replica.store.queue.pools.offer(agent) or Offer())
    session = await call.sessions.create(None, agent, {"config": config})
    return _respond(call, result={"SessionId": session})


async def prompt(call: ActionCall) -> ASGIApp:
    request = await call.read()
    call.enter_named(request)
    content, meta = params.prompt(request.params), params.prompt_meta(request.params)
    call.replica.streams.require_room(call.grant.subject)
    # A retry may have a new `Id`, so only the prompt has to match.
    idempotency = parameters.idempotency_key(call, b"prompt", bytes(content))
    ack = await call.sessions.prompt(call.session, content, idempotency, meta)
    return call.stream_session(Reading(0, "turn", only=OneTurn(ack.turn or 0, ack.after)))


async def cancel(call: ActionCall) -> Response:
    call.enter_named(await call.read())
    try:
        await call.sessions.cancel(call.session, None)
    except RelayError as error:
        if error.code != "turn_ended":
            raise
    return _respond(call, result={"SessionId": call.session})


async def reply(call: ActionCall) -> Response:
    request = await call.read()
    try:
        call.enter_named(request)
        pending = (await call.replica.store.log.state(call.session)).pending
        question_id = params.permission_request_id(request.params, pending)
        await call.sessions.reply(call.session, question_id, params.result(request.params))
    except RelayError as error:
        if error.code not in ("not_pending", "turn_ended", "not_found", "deleted"):
            raise
        return _respond(call, result={"Accepted": False})
    return _respond(call, result={"Accepted": True})


async def rename(call: ActionCall) -> Response:
    call.enter_named(request := await call.read())
    await call.sessions.patch(call.session, {"title": (title := params.title(request.params))})
    return _respond(call, result={"SessionId": call.session, "Title": title})


async def usage(call: ActionCall) -> Response:
    call.enter_named(await call.read())
    sums = decode_usage((await call.replica.store.log.state(call.session)).details.usage)
    return _respond(
        call,
        result={dataworks_name: sums.get(acp_name, 0) for dataworks_name, acp_name in params.TOKENS.items()},
    )


async def index(call: ActionCall) -> Response:
    wanted = params.listing((await call.read()).params, DEFAULT_PAGE, MAX_PAGE)
    patterns = list(call.grant.sessions)
    if wanted.session:
        patterns = [wanted.session] if names.matches(patterns, names.check_name(wanted.session)) else []
    found: list[dict[str, Any]] = []
    cursor: str | None = None
    for _ in range(0 if wanted.archived else _PAGES_TO_FILTER):
        page, cursor = await call.replica.store.index.page(
            patterns, wanted.limit - len(found), cursor=cursor or wanted.cursor
        )
        found += [
            {
                "SessionId": session,
                "SessionTitle": title_of(state.details),
                "SessionCreatedAt": state.details.shown_created,
                "SessionUpdatedAt": state.updated_ms,
                "Meta": {"Archived": False},
            }
            for session, state in page.items()
            if wanted.agent in (None, state.agent)
            and wanted.title.casefold() in (title_of(state.details) or "").casefold()
        ]
        if cursor is None or len(found) == wanted.limit:
            break
    return _respond(call, result={"AgentSessions": found, "MaxResults": wanted.limit, "NextToken": cursor})


def refuse(call: ActionCall, error: RelayError) -> Response:
    return _http_error(call, error) or _respond(call, error=_failure(error))


def refuse_outright(call: ActionCall, error: RelayError) -> Response:
    """Answer with an HTTP error. Some of the SDK's models have no `Error`, so a 200 would hide it."""
    failure = _failure(error)
    return _http_error(call, error) or _refusal(call, failure.error_code, failure.message, status(error))


def _failure(error: RelayError) -> DataWorksFailure:
    fields = _error(error)
    return DataWorksFailure(fields["code"], fields["errorCode"], fields["message"], fields["data"])


def _respond(
    call: ActionCall, *, result: JsonObject | UnsetType = UNSET, error: DataWorksFailure | UnsetType = UNSET
) -> Response:
    response = JsonRpcResponse(call.rpc_id, "2.0", int(time.time() * 1000), result, error)
    return json_response(DataWorksResponse(call.request_id, response))


def _error(error: RelayError) -> dict[str, Any]:
    if error.code in ("not_found", "deleted"):
        return wire.NOT_FOUND
    # In this dialect 409 and 410 on a stream mean a reset and a gap, and come with an offset.
    return wire.error(status(error), public_message(error))


def _http_error(call: ActionCall, error: RelayError) -> Response | None:
    """Only a refused credential is an HTTP error. Every other failure is an `Error` under 200."""
    if error.code not in _HTTP_ERRORS:
        return None
    return _refusal(call, _HTTP_ERRORS[error.code], public_message(error), status(error))


def _refusal(call: ActionCall, code: str, message: str, http_status: int) -> Response:
    response = json_response(DataWorksError(code, message, call.request_id), http_status)
    if http_status == 401:
        response.headers["WWW-Authenticate"] = f"Bearer, {signatures.SCHEME.decode()}"
    return response


def refuse_stream(call: ActionCall, error: RelayError) -> ASGIApp:
    dialect = call.dialect()
    return _http_error(call, error) or Response(
        dialect.fill_in(dialect.failure(_error(error))),
        headers={"Cache-Control": "no-store"},
        media_type="text/event-stream",
    )


async def unknown_action(call: ActionCall) -> Response:
    action = call.headers.get(b"x-acs-action", b"").decode("latin-1")[:80]
    message = f"the relay has no action {action!r} (x-acs-action)"
    return _refusal(call, "InvalidAction.NotFound", message, 404)


ACTIONS = {
    "LoadAgentSession": Operation("read", load, refuse_stream, ActionCall),
    "ListAgentSessions": Operation("read", index, refuse, ActionCall),
    "CreateAgentSession": Operation("prompt", create, refuse, ActionCall),
    "PromptAgentSession": Operation("prompt", prompt, refuse_stream, ActionCall),
    "CancelAgentSession": Operation("prompt", cancel, refuse_outright, ActionCall),
    "ReplyAgentSession": Operation("prompt", reply, refuse, ActionCall),
    "UpdateAgentSessionTitle": Operation("prompt", rename, refuse, ActionCall),
    "GetAgentSessionTokenUsage": Operation("read", usage, refuse_outright, ActionCall),
}
_UNKNOWN = Operation("public", unknown_action, refuse_stream, ActionCall)


def by_header(scope: Scope) -> Operation[ActionCall]:
    return ACTIONS.get(dict(scope["headers"]).get(b"x-acs-action", b"").decode("latin-1"), _UNKNOWN)


_CONTENT = {JSON: requests.DataWorksRequest, "application/x-www-form-urlencoded": requests.DataWorksForm}
_EXAMPLE = {"Jsonrpc": "2.0", "Id": "1", "Params": {"SessionId": "demo"}}
_REFUSED_CREDENTIAL = {
    401: Returns("The credential is missing, expired or not valid.", {JSON: DataWorksError}),
    403: Returns(
        "The credential lacks the scope or the session, or the `Host` or `Origin` is not admitted.",
        {JSON: DataWorksError},
    ),
}
_FAILED = "An action failed whose response has no place for an `Error`"

router.add(
    "POST",
    "/",
    by_header,
    id="dataWorksAction",
    tag="DataWorks",
    summary="Call a DataWorks action",
    description=(
        "What the DataWorks SDKs send. `LoadAgentSession`, `ListAgentSessions` and "
        "`GetAgentSessionTokenUsage` need the `read` scope, and the others `prompt`."
    ),
    accepts_signature=True,
    parameters={
        "x-acs-action": Annotated[str, keywords(enum=[*ACTIONS]), doc("The action.")],
        **LAST_EVENT_ID,
    },
    content=_CONTENT,
    example=_EXAMPLE,
    responses={
        200: Returns(
            "`LoadAgentSession` and `PromptAgentSession` answer with a stream of DataWorks frames, the other "
            "actions with JSON. A failure other than a refused credential is an `Error` in either, except "
            "for `CancelAgentSession` and `GetAgentSessionTokenUsage`.",
            {SSE: schemas.DataWorksStream, JSON: DataWorksResponse},
        ),
        **_REFUSED_CREDENTIAL,
        404: Returns("There is no such action, or no such session.", {JSON: DataWorksError}),
        **dict.fromkeys((409, 410, 413, 503, 507), Returns(f"{_FAILED}.", {JSON: DataWorksError})),
        **dict.fromkeys(
            (400, 408),
            Returns(
                f"{_FAILED}, or (as a problem document) the request was refused before its action was known.",
                {JSON: DataWorksError, PROBLEM: Problem},
            ),
        ),
    },
)
router.add(
    "POST",
    "/LoadAgentSession",
    ACTIONS["LoadAgentSession"],
    id="loadAgentSession",
    tag="DataWorks",
    summary="Stream a session in the DataWorks dialect",
    description=(
        "History, then a running turn to its end. The last frame has the request's `Id` and the last turn's "
        "`Result` or `Error`."
    ),
    accepts_signature=True,
    parameters=LAST_EVENT_ID,
    content=_CONTENT,
    example=_EXAMPLE,
    responses={
        200: Returns(
            "A stream of DataWorks frames. Any failure but a refused credential is an `Error` frame in it.",
            {SSE: schemas.DataWorksStream},
        ),
        **_REFUSED_CREDENTIAL,
    },
)
