"""The routes for OpenAI's SDKs, whose `base_url` is `/v1/openai`."""

import asyncio
from functools import partial
from typing import Annotated

from msgspec import Meta, Struct
from starlette.responses import Response
from starlette.types import ASGIApp

from relay.dialects.openai.ids import ResponseId
from relay.dialects.openai.requests import (
    BadParameter,
    ResponseBody,
    ResponseRequest,
    check_metadata,
)
from relay.dialects.openai.stored import head_of
from relay.protocol import jsontext
from relay.protocol.errors import RelayError
from relay.protocol.reads.entries import Session
from relay.protocol.schema import JsonObject, Name, doc
from relay.server.openai_errors import OpenAiError, openai_error
from relay.server.responses import json_response
from relay.server.routes import agents
from relay.server.routes.calls import Call
from relay.server.routes.chats import (
    SEND_ERRORS,
    ChatEvent,
    parse_request,
    session_of_chat,
)
from relay.server.routes.openai_reading import (
    ItemsQuery,
    find_response,
    follow_response,
    page_of_items,
    response_document,
)
from relay.server.routes.openai_starting import approve, chat_of, earlier_system_texts, start_turn
from relay.server.routes.parameters import IDEMPOTENCY_KEY
from relay.server.routes.router import JSON, READ_ERRORS, SSE, Returns, Router
from relay.store import ALL_TURNS

_POLL_SECONDS = 0.05
_STORED_NOTHING = ("rate_limited", "overloaded", "turn_running", "queue_full", "too_slow", "redis_full")

_RESPONSE_ID = {"response": Annotated[str, Meta(examples=["resp_1_0_ZGVtbw"]), doc("The response's id.")]}
_CONVERSATION_ID = {"conversation": Annotated[Name, Meta(examples=["demo"]), doc("The session's id.")]}
_A_RESPONSE = Returns("The response, or its events.", {JSON: JsonObject, SSE: ChatEvent})
_ITEMS = Returns("A page of items.", {JSON: JsonObject})
_A_CONVERSATION = Returns("The conversation.", {JSON: JsonObject})
_FINDING_ERRORS = (
    ("not_found", "there is no such response, or the credential does not cover it"),
    "unavailable",
)

router = Router()


def _refuse(call: Call, error: RelayError) -> ASGIApp:
    return openai_error(error, call.request_id)


def _refuse_to_create(call: Call, error: RelayError) -> ASGIApp:
    """The SDKs repeat a request by themselves, with no idempotency key. That must not start a second turn."""
    is_safe = error.code in _STORED_NOTHING or b"idempotency-key" in call.headers
    return openai_error(
        error, call.request_id, may_retry=error.code == "turn_running" or (None if is_safe else False)
    )


_route = partial(router.route, refuse=_refuse, tag="OpenAI", error_content={JSON: OpenAiError})


# Responses


@_route(
    "POST",
    "/v1/openai/responses",
    "prompt",
    refuse=_refuse_to_create,
    id="openAiCreateResponse",
    summary="Create a response",
    description="Starts a turn, or goes on with one whose approvals the input answers.",
    parameters=IDEMPOTENCY_KEY,
    content={JSON: ResponseBody},
    example={"model": "demo", "input": "Hi", "background": True},
    responses={200: _A_RESPONSE},
    errors=SEND_ERRORS,
)
async def create(call: Call) -> ASGIApp:
    given, idempotency = await parse_request(call, ResponseRequest)
    call.replica.streams.require_room(call.grant.subject)
    previous = await find_response(call, given.previous_id) if given.previous_id else None
    chat = await chat_of(call, given, previous, idempotency)
    given.require_own_label(chat.agent)
    if not given.has_whole_chat:
        given.inherit(await earlier_system_texts(chat, given, previous))
    if given.approvals:
        wanted, seen = await approve(chat, given, previous)
    else:
        wanted, seen = ResponseId(chat.session, await start_turn(chat, given, previous)), None
    if given.sent.background and not given.sent.stream:
        return response_document(call, await find_response(call, str(wanted)))
    head = head_of(wanted, chat.agent, given.meta, given.kept)
    return await follow_response(call, wanted, head, seen, is_streamed=given.sent.stream)


class RetrieveQuery(Struct):
    stream: Annotated[bool, doc("Answer with its events, from the first.")] = False
    starting_after: Annotated[
        Annotated[int, Meta(ge=0)] | None, doc("Stream only the events after this `sequence_number`.")
    ] = None


@_route(
    "GET",
    "/v1/openai/responses/{response}",
    "read",
    id="openAiGetResponse",
    summary="Retrieve a response",
    description="A stream has the same events, with the same numbers, on any replica and at any later time.",
    parameters=_RESPONSE_ID,
    responses={200: _A_RESPONSE},
    errors=_FINDING_ERRORS,
)
async def retrieve(call: Call, query: RetrieveQuery) -> ASGIApp:
    found = await find_response(call, call.scope["path_params"]["response"])
    if not query.stream:
        return response_document(call, found)
    wanted, head = found.response.id, found.stored.head(found.response, found.pool)
    seen = (await found.paths.turn(wanted.turn)).until(wanted.after) if wanted.after else None
    starting_after = -1 if query.starting_after is None else query.starting_after
    return await follow_response(call, wanted, head, seen, is_streamed=True, starting_after=starting_after)


@_route(
    "POST",
    "/v1/openai/responses/{response}/cancel",
    "prompt",
    id="openAiCancelResponse",
    summary="Cancel a response",
    description="It answers once the response has ended. One that has ended already stays as it is.",
    parameters=_RESPONSE_ID,
    responses={200: Returns("The response.", {JSON: JsonObject})},
    errors=(*_FINDING_ERRORS, "bare_session", "redis_full"),
)
async def cancel(call: Call) -> ASGIApp:
    found, log = (
        await find_response(call, name := call.scope["path_params"]["response"]),
        call.replica.store.log,
    )
    if not found.response.is_over:
        try:
            await call.sessions.cancel(call.session, found.folded.id)
        except RelayError as error:
            if error.code not in ("turn_ended", "closed"):
                raise
        while (await log.summary(call.session)).open_turn == found.folded.id:  # --cancel-timeout limits this.
            await asyncio.sleep(_POLL_SECONDS)
        found = await find_response(call, name)
    if "read" not in call.grant.scopes:
        return json_response({"id": name, "object": "response", "status": found.response.outcome["status"]})
    return response_document(call, found)


@_route(
    "GET",
    "/v1/openai/responses/{response}/input_items",
    "read",
    id="openAiListInputItems",
    summary="List what led to a response",
    parameters=_RESPONSE_ID,
    responses={200: _ITEMS},
    errors=_FINDING_ERRORS,
)
async def input_items(call: Call, query: ItemsQuery) -> ASGIApp:
    found = await find_response(call, call.scope["path_params"]["response"])
    path = await found.paths.leading_to(found.folded)
    return await page_of_items(call, found.pool, path, query, until=found.response.id)


# Conversations and models


class NewConversation(Struct, forbid_unknown_fields=True):
    metadata: dict[str, str] = {}
    items: Annotated[list[JsonObject], doc("It must be empty.")] = []


@_route(
    "POST",
    "/v1/openai/conversations",
    "prompt",
    id="openAiCreateConversation",
    summary="Create a conversation",
    description="It is an empty session. Its first response gives it a pool.",
    example={"metadata": {"topic": "demo"}},
    responses={200: _A_CONVERSATION},
    errors=("unavailable", "redis_full"),
)
async def create_conversation(call: Call, body: NewConversation) -> Response:
    check_metadata(body.metadata)
    if body.items:
        raise BadParameter("items", "a conversation starts empty; send `items` as its first response's input")
    session = await call.sessions.create(None, None, {"metadata": jsontext.raw(body.metadata)})
    return _conversation(session, await call.replica.store.log.summary(session))


@_route(
    "GET",
    "/v1/openai/conversations/{conversation}",
    "read",
    id="openAiGetConversation",
    summary="Retrieve a conversation",
    parameters=_CONVERSATION_ID,
    responses={200: _A_CONVERSATION},
    errors=READ_ERRORS,
)
async def show_conversation(call: Call) -> Response:
    call.enter(session_of_chat(call, call.scope["path_params"]["conversation"]))
    return _conversation(call.session, await call.replica.store.log.summary(call.session))


@_route(
    "GET",
    "/v1/openai/conversations/{conversation}/items",
    "read",
    id="openAiListItems",
    summary="List a conversation's items",
    description="Those on the path to its latest turn.",
    parameters=_CONVERSATION_ID,
    responses={200: _ITEMS},
    errors=READ_ERRORS,
)
async def conversation_items(call: Call, query: ItemsQuery) -> ASGIApp:
    call.enter(session_of_chat(call, call.scope["path_params"]["conversation"]))
    log = call.replica.store.log
    state, paths = await asyncio.gather(log.summary(call.session), log.paths(call.session))
    return await page_of_items(call, state.agent, await paths.page(ALL_TURNS), query)


@_route(
    "GET",
    "/v1/openai/models",
    "read",
    id="openAiListModels",
    summary="List the pools as models",
    responses={200: Returns("The pools that the credential covers.", {JSON: JsonObject})},
    errors=["unavailable"],
)
async def models(call: Call) -> Response:
    pools = await agents.usable_pools(call)
    listed = [{"id": name, "object": "model", "created": 0, "owned_by": "relay"} for name in pools]
    return json_response({"object": "list", "data": listed})


def _conversation(session: str, state: Session) -> Response:
    known = {
        "created_at": state.details.shown_created // 1000,
        "metadata": jsontext.loads(state.details.metadata),
    }
    return json_response({"id": session, "object": "conversation", **known})
