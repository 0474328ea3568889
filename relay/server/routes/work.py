"""A worker's routes: polling for turns, and reading the sessions that it has. appends.py has its writes.

`WorkService` decides what the worker may do in a session. Here it is only checked that it may serve the pool.
"""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Raw, Struct
from starlette.responses import Response
from starlette.types import ASGIApp

from relay.protocol.errors import RelayError
from relay.protocol.names import check_name
from relay.protocol.offsets import MAX_OFFSET
from relay.protocol.options import Offer, Value, listed
from relay.protocol.schema import JsonObject, Name, Offset, Turn, described_as, doc, keywords
from relay.protocol.work import (
    MAX_HISTORY_TURNS,
    MAX_LOOKUPS,
    WORKER_HEADER,
    WORKER_ID_PATTERN,
    AgentContext,
    AgUiThread,
    AiSdkChat,
    Checkpoint,
    ConversationTurns,
    History,
    Poll,
    PollResult,
    Progress,
    SessionStatus,
    WorkerIdentity,
)
from relay.server.long_poll import LongPollResponse
from relay.server.long_response import LongResponse
from relay.server.responses import json_response
from relay.server.routes import schemas
from relay.server.routes.calls import Call
from relay.server.routes.parameters import turn_in_path
from relay.server.routes.router import JSON, Method, Returns, Router
from relay.services import grants
from relay.services.work import WorkService

router = Router()

_Handler = TypeVar("_Handler", bound=Callable[..., Awaitable[ASGIApp]])

WORKER = {
    WORKER_HEADER: Annotated[
        str,
        keywords(pattern=WORKER_ID_PATTERN),
        Meta(examples=["laptop:0b9c6c1e-5d55-4f0a-9a67-7d1f4c2e8a31"]),
        doc("A secret random id that a worker makes when it starts, after an optional `LABEL:`."),
    ]
}
_IN_SESSION = WORKER | {
    "session": Annotated[Name, Meta(examples=["demo"]), doc("A session that the worker holds or hosts.")]
}
_IN_TURN = _IN_SESSION | {"turn": Annotated[Turn, Meta(examples=[1]), doc("One of the session's turns.")]}
_NOT_HELD = (
    "forbidden",
    "the credential may not serve the pool, or the worker neither holds nor hosts the session",
)
_MAX_BYTES = 1024 * 1024  # Of an offer or a context, each of which Redis keeps.


def identity_of(call: Call, *, hosts: bool = False) -> WorkerIdentity:
    pool = check_name(call.scope["path_params"]["agent"], "an agent's name")
    grants.require_pool_to_serve(call.grant, pool)
    worker_id = call.headers.get(WORKER_HEADER.lower().encode(), b"").decode("latin-1")
    return WorkerIdentity.parse(pool, worker_id, hosts=hosts)


def service_of(call: Call, *, hosts: bool = False) -> WorkService:
    return WorkService(call.replica.store, call.replica.polls, identity_of(call, hosts=hosts))


def _session(call: Call) -> str:
    call.requested_session = check_name(call.scope["path_params"]["session"])
    return call.requested_session


def _require_small(call: Call, what: str) -> None:
    if call.body_bytes > _MAX_BYTES:
        raise RelayError("too_large", f"{what} is over the limit of {_MAX_BYTES} bytes")


def _route(
    method: Method, path: str, id: str, summary: str, returns: object = None, **more: Any
) -> Callable[[_Handler], _Handler]:
    """`returns` is the type of the response's body, if it has one."""
    in_session, in_turn = "{session}" in path, "{turn}" in path
    errors: list[str | tuple[str, str]] = [
        "unavailable",
        *([_NOT_HELD] if in_session else []),
        *more.pop("errors", ()),
    ]
    return router.route(
        method,
        "/v1/work/{agent}" + path,
        "work",
        id=id,
        tag="Working",
        summary=summary,
        parameters=_IN_TURN if in_turn else _IN_SESSION if in_session else WORKER,
        responses={200: Returns("It is found.", {JSON: returns})}
        if returns
        else {204: Returns("It is done.")},
        errors=errors,
        **more,
    )


# The pool


@_route(
    "POST",
    "/poll",
    "poll",
    "Wait for turns to claim, and for notices",
    PollResult,
    description="The worker counts as alive while it waits here. It should poll again at once. "
    "Blank lines may come before the JSON, as heartbeats.",
    example={"room": 1, "wait": 0},
)
async def poll(call: Call, body: Poll) -> ASGIApp:
    replica, service = call.replica, service_of(call)
    return LongPollResponse(
        lambda: service.poll(body),
        lambda: replica.access.grant(call, "work"),
        PollResult([], [], body.cursor),
        replica.settings.heartbeat,
    )


@_route(
    "PUT", "/offer", "announce", "Say what the pool offers", example={"options": []}, errors=["redis_full"]
)
async def announce(call: Call, body: Offer) -> Response:
    service = service_of(call)
    _require_small(call, "the offer")
    if len(options := listed(body.options)) < len(body.options):
        raise RelayError(
            "bad_request", 'an option needs an "id", and a string or a boolean as its "currentValue"'
        )
    await service.announce(Offer(options, body.commands, body.prompt_capabilities))
    return Response(status_code=204)


class Lookup(Struct, rename="camel", forbid_unknown_fields=True):
    session_ids: Annotated[list[Name], Meta(max_length=MAX_LOOKUPS)]


class LookupResult(Struct):
    sessions: list[SessionStatus]


@_route(
    "POST", "/lookup", "lookUp", "Ask whether sessions still exist", LookupResult, example={"sessionIds": []}
)
async def look_up(call: Call, body: Lookup) -> Response:
    return json_response(
        LookupResult(await service_of(call).look_up(list(map(check_name, body.session_ids))))
    )


# A session


@_route(
    "GET", "/sessions/{session}", "getSessionAsWorker", "Show a session, with its config", schemas.Session
)
async def document(call: Call) -> Response:
    return json_response(await service_of(call).document(_session(call)))


class ConfigAmendment(Struct, forbid_unknown_fields=True):
    expected: Annotated[dict[str, Value], doc("Nothing is stored unless the config is still this.")]
    changes: Annotated[dict[str, Value | None], doc("`null` removes a choice.")]


@_route(
    "POST",
    "/sessions/{session}/config",
    "amendConfig",
    "Store the choices that the agent has made itself",
    example={"expected": {}, "changes": {"mode": "plan"}},
    errors=["redis_full"],
)
async def amend_config(call: Call, body: ConfigAmendment) -> Response:
    await service_of(call).amend_config(_session(call), body.expected, body.changes)
    return Response(status_code=204)


class StoredContext(Struct):
    context: AgentContext | None


@_route(
    "GET",
    "/sessions/{session}/context",
    "getContext",
    "Read the note on the agent's own session",
    StoredContext,
)
async def context(call: Call) -> Response:
    return json_response(StoredContext(await service_of(call).agent_context(_session(call))))


@_route(
    "PUT",
    "/sessions/{session}/context",
    "setContext",
    "Keep a note on the agent's own session",
    example={"agent_session": "a1", "turns": []},
)
async def set_context(call: Call, body: AgentContext) -> Response:
    service = service_of(call)
    _require_small(call, "the context")
    await service.set_agent_context(_session(call), body)
    return Response(status_code=204)


class AnswerQuery(Struct):
    id: Annotated[str, doc("The request's JSON-RPC id, as JSON text.")] = "null"
    after: Annotated[Offset, Meta(le=MAX_OFFSET), doc("Look after this offset.")] = 0


class AnswerSearch(Struct):
    """Both members are null if the request can no longer be answered."""

    answer: Annotated[Raw, described_as(JsonObject | None)]
    after: Annotated[Offset | None, doc("There is no answer yet. Look on from here.")]


@_route(
    "GET",
    "/sessions/{session}/answer",
    "findAnswer",
    "Look for the answer to a request between turns",
    AnswerSearch,
)
async def answer(call: Call, query: AnswerQuery) -> Response:
    found = await service_of(call).answer_after(_session(call), query.id, query.after)
    search = AnswerSearch(Raw(found), None) if isinstance(found, bytes) else AnswerSearch(Raw(b"null"), found)
    return json_response(search)


# A turn, and the path that leads to it

_TURN = "/sessions/{session}/turns/{turn}"
_UNKNOWN = [("unknown_turn", "the session has no such turn")]
_MaxTurns = Annotated[int, Meta(ge=1, le=MAX_HISTORY_TURNS), doc("Go back at most so many turns.")]


@_route(
    "GET",
    f"{_TURN}/prompt",
    "getPrompt",
    "Read the `params` of a turn's prompt",
    JsonObject,
    errors=[("turn_ended", "the log has no prompt for that turn")],
)
async def prompt(call: Call) -> Response:
    return json_response(await service_of(call).prompt_of(_session(call), turn_in_path(call)))


class LastCancel(Struct):
    params: JsonObject | None


@_route("GET", f"{_TURN}/cancel", "getCancel", "Read a turn's last cancel", LastCancel)
async def cancel(call: Call) -> Response:
    return json_response(LastCancel(await service_of(call).cancel_of(_session(call), turn_in_path(call))))


@_route(
    "GET",
    f"{_TURN}/progress",
    "getProgress",
    "Read a resumed turn's answers and steps",
    Progress,
    errors=_UNKNOWN,
)
async def progress(call: Call) -> Response:
    return json_response(await service_of(call).progress(_session(call), turn_in_path(call)))


@_route(
    "POST",
    f"{_TURN}/checkpoint",
    "checkpoint",
    "Store a finished step, or give the turn to another worker",
    example={"writer": "9f2c41d07be3", "step": {"path": ["look up"], "result": "42"}},
    errors=[("turn_ended", "that writer does not hold the turn"), "too_large", "redis_full"],
)
async def checkpoint(call: Call, body: Checkpoint) -> Response:
    await service_of(call).checkpoint(_session(call), turn_in_path(call), body)
    return Response(status_code=204)


class PathQuery(Struct, rename="camel"):
    max_turns: _MaxTurns = 50


class HistoryQuery(PathQuery):
    max_chars: Annotated[int, Meta(ge=1), doc("Past this, the oldest turns are left out whole.")] = 100_000
    tools: Annotated[bool, doc("Also name the tools that the agent has called.")] = False


@_route(
    "GET",
    f"{_TURN}/history",
    "getHistory",
    "Read the turns before one, as text",
    History,
    errors=_UNKNOWN,
)
async def history(call: Call, query: HistoryQuery) -> Response:
    found = await service_of(call).history(
        _session(call), turn_in_path(call), query.max_turns, query.max_chars, tools=query.tools
    )
    return json_response(found)


@_route(
    "GET",
    f"{_TURN}/conversation",
    "getConversation",
    "Read the turns up to one",
    ConversationTurns,
    errors=_UNKNOWN,
)
async def conversation(call: Call, query: PathQuery) -> ASGIApp:
    slices = await service_of(call).conversation_json(_session(call), turn_in_path(call), query.max_turns)
    return LongResponse(call.replica.streams, slices)


class ThreadQuery(PathQuery):
    max_turns: _MaxTurns = MAX_HISTORY_TURNS


@_route(
    "GET",
    f"{_TURN}/ag-ui",
    "getAgUiThread",
    "Read the turns up to one, as an AG-UI thread",
    AgUiThread,
    errors=_UNKNOWN,
)
async def ag_ui_thread(call: Call, query: ThreadQuery) -> ASGIApp:
    slices = await service_of(call).ag_ui_thread_json(_session(call), turn_in_path(call), query.max_turns)
    return LongResponse(call.replica.streams, slices)


@_route(
    "GET",
    f"{_TURN}/ai-sdk",
    "getAiSdkChat",
    "Read the turns up to one, as the AI SDK's messages",
    AiSdkChat,
    errors=_UNKNOWN,
)
async def ai_sdk_chat(call: Call, query: ThreadQuery) -> ASGIApp:
    slices = await service_of(call).ai_sdk_chat_json(_session(call), turn_in_path(call), query.max_turns)
    return LongResponse(call.replica.streams, slices)


class DistanceQuery(PathQuery):
    since: Annotated[Turn, doc("An earlier turn.")] = 1


class Distance(Struct):
    between: Annotated[int | None, doc("Null if the earlier turn is on another branch.")]


@_route(
    "GET",
    f"{_TURN}/distance",
    "getDistance",
    "Count the turns between an earlier one and this",
    Distance,
    errors=_UNKNOWN,
)
async def distance(call: Call, query: DistanceQuery) -> Response:
    found = await service_of(call).turns_between(
        _session(call), query.since, turn_in_path(call), query.max_turns
    )
    return json_response(Distance(found))
