"""The routes for OpenAI's SDKs, whose `base_url` is `/v1/openai`."""

import asyncio
import contextlib
import hashlib
import sys
import uuid
from collections.abc import AsyncGenerator, Sequence
from functools import partial
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct
from starlette.responses import Response
from starlette.types import ASGIApp

from relay.dialects.ag_ui import imports
from relay.dialects.chat import content, page_tools
from relay.dialects.chat.page_tools import ToolResult
from relay.dialects.openai import encoder
from relay.dialects.openai.ids import ResponseId
from relay.dialects.openai.output import PLACEHOLDER
from relay.dialects.openai.requests import (
    OPENAI_META,
    BadParameter,
    ResponseBody,
    ResponseRequest,
    as_ag_ui_messages,
    check_metadata,
    system_texts_in,
)
from relay.dialects.openai.stored import StoredTurn, head_of, prompt_in, stored_turn
from relay.dialects.openai.whole import WholeResponse
from relay.pacing import paced
from relay.protocol import jsontext, names
from relay.protocol.conversation import placeholders
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.items import Object
from relay.protocol.errors import RelayError
from relay.protocol.reads.entries import Session
from relay.protocol.schema import JsonObject, Name, doc
from relay.protocol.turns import Phase
from relay.protocol.writes.appends import Ack
from relay.server.openai_errors import OpenAiError, openai_error
from relay.server.responses import json_response
from relay.server.routes import agents
from relay.server.routes.calls import Call
from relay.server.routes.chats import (
    SEND_ERRORS,
    Chat,
    ChatEvent,
    follow_turn,
    parse_request,
    questions_of,
    session_of_chat,
)
from relay.server.routes.parameters import IDEMPOTENCY_KEY
from relay.server.routes.router import JSON, READ_ERRORS, SSE, Returns, Router
from relay.server.streaming.sink import StreamOptions
from relay.services import grants
from relay.store import ALL_TURNS, IdempotencyKey, Paths, SessionLog

_QUEUE_SECONDS = 50.0
"""How long a request waits for the turn before it. Many proxies give a silent response a minute."""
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
    previous = await _find(call, given.previous_id) if given.previous_id else None
    chat = await _chat_of(call, given, previous, idempotency)
    given.require_own_label(chat.agent)
    if not given.has_whole_chat:
        given.inherit(await _earlier_system_texts(chat, given, previous))
    if given.approvals:
        wanted, seen = await _approve(chat, given, previous)
    else:
        wanted, seen = ResponseId(chat.session, await _start_turn(chat, given, previous)), None
    if given.sent.background and not given.sent.stream:
        return _document(call, await _find(call, str(wanted)))
    head = head_of(wanted, chat.agent, given.meta, given.kept)
    return await _follow(call, wanted, head, seen, is_streamed=given.sent.stream)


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
    found = await _find(call, call.scope["path_params"]["response"])
    if not query.stream:
        return _document(call, found)
    wanted, head = found.response.id, found.stored.head(found.response, found.pool)
    seen = (await found.paths.turn(wanted.turn)).until(wanted.after) if wanted.after else None
    starting_after = -1 if query.starting_after is None else query.starting_after
    return await _follow(call, wanted, head, seen, is_streamed=True, starting_after=starting_after)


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
    found, log = await _find(call, name := call.scope["path_params"]["response"]), call.replica.store.log
    if not found.response.is_over:
        try:
            await call.sessions.cancel(call.session, found.folded.id)
        except RelayError as error:
            if error.code not in ("turn_ended", "closed"):
                raise
        while (await log.summary(call.session)).open_turn == found.folded.id:  # --cancel-timeout limits this.
            await asyncio.sleep(_POLL_SECONDS)
        found = await _find(call, name)
    if "read" not in call.grant.scopes:
        return json_response({"id": name, "object": "response", "status": found.response.outcome["status"]})
    return _document(call, found)


class ItemsQuery(Struct):
    after: Annotated[str, doc("The `last_id` of the page before.")] = ""
    limit: Annotated[int, Meta(ge=1, le=100), doc("Most items in the page.")] = 20
    order: Annotated[Literal["asc", "desc"], doc("`desc` has the newest first.")] = "desc"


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
    found = await _find(call, call.scope["path_params"]["response"])
    path = await found.paths.leading_to(found.folded)
    return await _page_of_items(call, found.pool, path, query, until=found.response.id)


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
    return await _page_of_items(call, state.agent, await paths.page(ALL_TURNS), query)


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


# Finding a response


class _Found(NamedTuple):
    state: Session
    paths: Paths
    folded: FoldedTurn
    stored: StoredTurn
    response: encoder.Response

    @property
    def pool(self) -> str:
        return self.state.agent


async def _find(call: Call, name: str) -> _Found:
    """Another user's response gets the same refusal as one that does not exist."""
    wanted, log = ResponseId.parse(name), call.replica.store.log
    unknown = RelayError("not_found", "there is no such response")
    if wanted is None or not names.matches(call.grant.sessions, wanted.session):
        raise unknown
    call.enter(wanted.session)
    try:
        state, paths = await log.summary(wanted.session), await log.paths(wanted.session)
    except RelayError as error:
        raise unknown if error.code in ("not_found", "deleted") else error from None
    if not await paths.has_turn(wanted.turn):
        raise unknown
    folded = await paths.revised(wanted.turn)
    async with log.conversations.room_for([folded]):
        stored = await paced(stored_turn(wanted.session, state.agent, folded))
    if (response := stored.find(wanted)) is None:
        raise unknown
    return _Found(state, paths, folded, stored, response)


def _document(call: Call, found: _Found) -> ASGIApp:
    document = found.stored.document(found.response, found.pool)
    if not found.response.is_over and found.state.phase is Phase.WAITING and not document["output"]:
        document["status"] = "queued"
    return call.document([found.folded], partial(asyncio.sleep, 0, document))


async def _page_of_items(
    call: Call, pool: str, path: Sequence[FoldedTurn], query: ItemsQuery, until: ResponseId | None = None
) -> ASGIApp:
    """Only the turns of the page are encoded. The list stops before the output of `until`."""
    places, is_descending = range(len(path)), query.order == "desc"
    if query.after:
        turn = (ResponseId.of_item(query.after) or ResponseId("", 0)).turn
        first = next((place for place in places if path[place].id == turn), None)
        places = range(0) if first is None else places[: first + 1] if is_descending else places[first:]
    items, read, is_past = list[Object](), list[FoldedTurn](), not query.after
    for place in reversed(places) if is_descending else places:
        read.append(path[place])
        own = await _items_of(call.session, pool, path, place, until)
        for item in reversed(own) if is_descending else own:
            items += [item] if is_past else []
            is_past = is_past or item["id"] == query.after
        if len(items) > query.limit or not is_past:
            break
    if not is_past:
        raise BadParameter("after", "`after` is no item of this list")
    data = items[: query.limit]
    ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    page = {"object": "list", "data": data, **ends, "has_more": len(items) > query.limit}
    return call.document(read, partial(asyncio.sleep, 0, page))


async def _items_of(
    session: str, pool: str, path: Sequence[FoldedTurn], place: int, until: ResponseId | None
) -> list[Object]:
    stored, call_ids, items = await paced(stored_turn(session, pool, path[place])), {}, []
    if place and page_tools.results_in_prompt(stored.prompt):
        calls = (await paced(stored_turn(session, pool, path[place - 1]))).responses[-1].function_calls
        call_ids = {own: given for given, own in calls.items()}
    for response in stored.responses:
        items += stored.input_items(response, call_ids)
        if response.id == until:
            break
        items += response.output.shown
    return items


# Going on


async def _chat_of(
    call: Call, given: ResponseRequest, previous: _Found | None, idempotency: IdempotencyKey | None
) -> Chat:
    """The request's session and pool. A new chat gets its session with its first prompt."""
    state = previous.state if previous else None
    if given.conversation is not None:
        session = session_of_chat(call, given.conversation)
        if previous and previous.paths.session != session:
            raise BadParameter("input", "the input has items of another conversation")
        state = state or await call.replica.store.log.summary(session)
    elif previous:
        session = previous.paths.session
    elif key := call.headers.get(b"idempotency-key"):  # A repeat must find the same session.
        session = grants.first_prefix(call.grant) + _hash(call.grant.subject, key)
    else:
        session = grants.first_prefix(call.grant) + uuid.uuid4().hex
    if not (pool := given.sent.model or (state and state.agent)):
        raise BadParameter("model", "`model` must name a pool of workers")
    chat = Chat(call, session, idempotency, agent=pool)
    if state and not (state.agent or state.last_turn):
        await agents.require_served(call, pool)
        await call.sessions.change_pool(session, pool, state)
    elif state and state.agent != pool:
        await chat.state()  # This refuses a chat that another pool has answered.
    return chat


def _hash(subject: str | None, key: bytes) -> str:
    return hashlib.sha256(jsontext.dumps(subject) + key).hexdigest()[:32]


async def _earlier_system_texts(chat: Chat, given: ResponseRequest, previous: _Found | None) -> list[str]:
    """Each of this API's prompts has all of them so far, so only the path's newest such prompt is read."""
    if given.conversation is not None and (state := await chat.state()) and state.last_turn:
        paths = await chat.paths()
        last = await paths.turn(state.last_turn)
    elif previous:
        paths, last = previous.paths, previous.folded
    else:
        return []
    is_own = system_texts_in(prompt_in(last.entries)) is not None
    for turn in [last] if is_own else reversed(await paths.leading_to(last)):
        if (texts := system_texts_in(prompt_in(turn.entries))) is not None:
            if any(map(placeholders.is_in, texts)):
                return system_texts_in(await chat.pager.prompt_of(turn.id)) or []
            return texts
        await asyncio.sleep(0)
    return []


async def _start_turn(chat: Chat, given: ResponseRequest, previous: _Found | None) -> int:
    call = chat.call
    call_ids = previous.response.function_calls if previous else {}
    imported = {str(item.get("call_id")) for item in given.history if item.get("type") == "function_call"}
    if unknown := given.outputs.keys() - call_ids.keys() - imported:
        raise BadParameter("input", f"the previous response has no function call {min(unknown)[:200]!r}")
    if given.history:
        await _import_history(chat, given)
    results = [
        ToolResult(f"result-{uuid.uuid4().hex[:16]}", call_ids.get(call_id, call_id), output).as_block()
        for call_id, output in given.outputs.items()
    ]
    # A caller may run several branches at once, so a running turn is waited for. One that waits for an
    # approval would never end by itself.
    state = await chat.state()
    is_asking = state and state.open_turn and (await call.replica.store.log.state(chat.session)).pending
    parent = previous.folded.id if previous and given.conversation is None else None
    blocks, kept = [*results, *given.blocks], {OPENAI_META: given.kept}
    ack = await chat.prompt(blocks, {}, given.meta, parent, kept, "interrupt" if is_asking else "queue")
    return await _turn_of(chat, ack)


async def _turn_of(chat: Chat, ack: Ack) -> int:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_QUEUE_SECONDS):
            return await chat.turn_of(ack)
    try:
        await chat.call.sessions.unqueue(chat.session, ack.queued)
    except RelayError as error:
        if error.code == "not_queued":
            return await chat.turn_of(ack)
        raise
    detail = f"another response of this conversation has run for all of {_QUEUE_SECONDS:g} s; ask again later"
    raise RelayError("turn_running", detail)


async def _import_history(chat: Chat, given: ResponseRequest) -> None:
    call, history = chat.call, given.history
    given.history = history[:1]  # The rest may be large, and is not needed again.

    def make_frames() -> list[Object]:
        return imports.frames_of(
            chat.session, as_ag_ui_messages(history), call.replica.limits, given.meta.get("tools")
        )

    advice = "Go on by `previous_response_id` or `conversation`"
    if chat.agent not in call.replica.settings.import_from_clients:
        advice += (
            f", or let clients bring their history with `relay serve --import-from-clients {chat.agent}`"
        )
    elif await chat.admit_history(make_frames) or await chat.repeated():
        return
    raise BadParameter(
        "input", f"the input has an assistant's item that is not in the log. {advice}", "unknown_history"
    )


async def _approve(
    chat: Chat, given: ResponseRequest, previous: _Found | None
) -> tuple[ResponseId, FoldedTurn]:
    """Returns the response that follows, and the turn up to its start. A repeat stores nothing."""
    offsets = previous.response.approvals if previous else {}
    if unknown := {each.request_id for each in given.approvals} - offsets.keys():
        raise BadParameter("input", f"the previous response has no approval request {min(unknown)[:200]!r}")
    assert previous is not None
    turn, answers = (
        await previous.paths.turn(previous.folded.id),
        {each.request_id: each for each in given.approvals},
    )
    answered = {item["approval_request_id"] for each in previous.stored.responses for _, item in each.answers}
    if turn.is_running and (missing := offsets.keys() - answers.keys() - answered):
        raise BadParameter("input", f"the input lacks an mcp_approval_response for {min(missing)}")
    questions, last = questions_of(turn), max(offsets.values())
    for request_id, offset in offsets.items():
        if answer := answers.get(request_id):
            meta: Object = {} if answer.reason is None else {"reason": answer.reason}
            meta |= {page_tools.INPUT_META: given.meta, OPENAI_META: given.kept} if offset == last else {}
            result = content.permission_result(questions[offset], answer.approves) | {"_meta": meta}
            await chat.reply(turn.id, questions[offset], result)
    return previous.response.id._replace(after=last), turn.until(last)


async def _follow(
    call: Call,
    wanted: ResponseId,
    head: Object,
    seen: FoldedTurn | None,
    *,
    is_streamed: bool,
    starting_after: int = -1,
) -> ASGIApp:
    """The response as it comes. If it is not streamed, spaces keep its connection open until it is whole."""
    pool, starting_after = head["model"], starting_after if is_streamed else sys.maxsize
    events = encoder.ResponseEncoder(wanted.session, wanted.turn, pool, head, starting_after)
    fill = partial(_fill, call.replica.store.log, wanted, pool)
    subscription, dialect = await follow_turn(call, events, seen, fill)
    if is_streamed:
        return call.stream(subscription, dialect, StreamOptions(numbering=dialect))
    options = StreamOptions(media_type=JSON.encode(), heartbeat=b" ")
    return call.stream(subscription, WholeResponse(dialect, events, head, fill), options)


async def _fill(log: SessionLog, wanted: ResponseId, pool: str, data: bytes) -> AsyncGenerator[bytes]:
    """Events with their placeholders filled."""
    text, *rest = PLACEHOLDER.split(data)
    parts = [log.conversations.fill(wanted.session, text)]
    for offset, name, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        turn = (await (await log.paths(wanted.session)).turn(wanted.turn)).until(int(offset))
        value = partial(_value_of, wanted, pool, turn, name.decode())
        parts += [
            log.conversations.encode(wanted.session, [turn], value),
            log.conversations.fill(wanted.session, text),
        ]
    for part in parts:
        async with contextlib.aclosing(part) as slices:
            async for each in slices:
                yield each


async def _value_of(wanted: ResponseId, pool: str, turn: FoldedTurn, name: str) -> object:
    stored = await paced(stored_turn(wanted.session, pool, turn))
    shown = next((each.output.shown for each in stored.responses if str(each.id) == name), None)
    if (value := stored.texts.get(name, shown)) is None:
        raise RelayError("unavailable", "the turn has changed while it was being read")
    return value
