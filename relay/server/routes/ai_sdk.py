"""The routes for the AI SDK's `useChat`."""

from functools import partial
from typing import Annotated, Literal
from urllib.parse import quote

from msgspec import Meta, Struct
from starlette.responses import Response
from starlette.types import ASGIApp

from relay.dialects.ai_sdk import imports
from relay.dialects.ai_sdk import messages as stored
from relay.dialects.ai_sdk.assistant import chunks_of, with_results
from relay.dialects.ai_sdk.chunks import ChunkEncoder, assistant_id
from relay.dialects.ai_sdk.requests import AiSdkBody, Approval, ChatRequest
from relay.dialects.ai_sdk.user import user_message
from relay.dialects.chat import content, page_tools
from relay.dialects.chat.page_tools import ToolResult
from relay.pacing import paced
from relay.protocol.conversation.ai_sdk_frames import AI_SDK_META
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.items import Object, blocks_in, object_or_empty
from relay.protocol.errors import RelayError
from relay.protocol.jsontext import member
from relay.protocol.schema import JsonObject, Turn, doc
from relay.protocol.writes.appends import Ack
from relay.server.responses import json_response
from relay.server.routes import schemas
from relay.server.routes.ai_sdk_resuming import LastAnswer
from relay.server.routes.calls import Call
from relay.server.routes.chats import (
    CHAT_ERRORS,
    IMPORT_ERRORS,
    SEND_ERRORS,
    Chat,
    ChatEvent,
    ImportBody,
    parse_request,
    questions_of,
)
from relay.server.routes.parameters import IDEMPOTENCY_KEY, LAST_EVENT_ID
from relay.server.routes.router import JSON, SSE, Returns, Router
from relay.services.ai_sdk_answers import (
    Answer,
    answer_of,
    find_answer,
    from_message_start,
    turn_in_id,
    with_revised_steps,
)
from relay.store import ALL_TURNS, Paths, refusal

_STREAM = Returns("The turn as a UI message stream.", {SSE: ChatEvent})

router = Router()


class StreamQuery(Struct):
    version: Annotated[
        Literal["6", "7"], doc("The SDK's. With 7, text that the agent withdraws goes away while it streams.")
    ] = "6"


@router.route(
    "POST",
    "/v1/ai-sdk/{agent}",
    "prompt",
    id="aiSdkSend",
    tag="Front ends",
    summary="Send from `useChat`",
    description="Sends, edits, regenerates, answers approvals or gives the results of the page's tools.",
    parameters=IDEMPOTENCY_KEY | LAST_EVENT_ID,
    content={JSON: AiSdkBody},
    example={
        "id": "chat-1",
        "messages": [{"id": "m1", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}],
    },
    responses={200: _STREAM},
    errors=SEND_ERRORS,
)
async def send(call: Call, query: StreamQuery) -> ASGIApp:
    request, idempotency = await parse_request(call, ChatRequest)
    chat = Chat(call, request.chat, idempotency)
    call.replica.streams.require_room(call.grant.subject)
    state = await chat.state()
    has_turns = bool(state and state.last_turn)
    if not has_turns and request.has_exchange:
        await chat.admit_history(partial(imports.frames_of, chat.session, request.history))
        has_turns = True
    request.history = []
    if has_turns and (ack := await chat.repeated()):
        return await _stream(chat, await chat.turn_of(ack))
    if request.last["role"] == "assistant" and not request.regenerates:
        return await _go_on(chat, request, await chat.paths() if has_turns else None)
    if chat.resumed:
        raise RelayError("unknown_turn", "the turn to resume is gone; load the chat again")
    if has_turns and not (state and _follows(request, state.last_turn)):
        ack = await _prompt(chat, request, await chat.paths())
    else:
        ack = await _send(chat, request)
    return await _respond(chat, ChunkEncoder(await chat.turn_of(ack), chat.session))


@router.route(
    "GET",
    "/v1/ai-sdk/{agent}/{chat}/stream",
    "read",
    id="aiSdkResume",
    tag="Front ends",
    summary="Resume in `useChat`",
    description="The running turn from its start, or an ended one whose end this client may have missed.",
    parameters=LAST_EVENT_ID,
    responses={200: _STREAM, 204: Returns("No turn runs, and the client has the last answer.")},
    errors=CHAT_ERRORS,
)
async def resume(call: Call, query: StreamQuery) -> ASGIApp:
    chat = Chat(call, call.scope["path_params"]["chat"])
    state = await chat.state()
    if chat.resumed:
        return await _stream(chat, await chat.resumed_turn())
    if state and state.open_turn:
        return await _stream(chat, state.open_turn, afresh=True)
    if state and (turn := await LastAnswer(chat).unconfirmed_turn()):
        paths = await chat.paths()
        if await paths.has_turn(turn) and paths.tree.descends(paths.tree.latest, turn):
            return await _stream(chat, await _last_turn_of_message(paths, turn), afresh=True, is_replay=True)
    return Response(status_code=204)


class MessagesQuery(Struct):
    last: Annotated[Annotated[int, Meta(ge=1)] | None, doc("Only this many turns. By default, all.")] = None
    before: Annotated[Turn | None, doc("Only the turns that lead to this one.")] = None
    leaf: Annotated[Turn | None, doc("Take the path through this turn, to its latest descendant.")] = None


@router.route(
    "GET",
    "/v1/ai-sdk/{agent}/{chat}/messages",
    "read",
    id="aiSdkMessages",
    tag="Front ends",
    summary="Load `useChat`'s messages",
    description="A running answer is left out, unless it waits for an approval.",
    responses={
        200: Returns(
            "`UIMessage`s, oldest first. None for a chat that does not exist yet.", {JSON: list[JsonObject]}
        )
    },
    errors=CHAT_ERRORS,
)
async def messages(call: Call, query: MessagesQuery) -> ASGIApp:
    chat = Chat(call, call.scope["path_params"]["chat"])
    if await chat.state() is None:
        return json_response([])
    paths = await chat.paths()
    await LastAnswer(chat).confirm(paths.tree.latest)
    page = await paths.page(query.last or ALL_TURNS, leaf=query.leaf, before=query.before)
    path = await from_message_start(paths, page)
    return call.document(path, lambda: paced(stored.messages(chat.session, path)))


@router.route(
    "PUT",
    "/v1/ai-sdk/{agent}/{chat}/messages",
    "publish",
    id="aiSdkImport",
    tag="Front ends",
    summary="Import `useChat`'s messages",
    description="Makes a chat that does not exist yet from `UIMessage`s, which come back as they were given.",
    example={"messages": [{"id": "m1", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}]},
    responses={201: Returns("The chat's session.", {JSON: schemas.Session})},
    errors=IMPORT_ERRORS,
)
async def import_messages(call: Call, body: ImportBody) -> Response:
    chat = Chat(call, call.scope["path_params"]["chat"])
    frames = await call.work_on_body(lambda: imports.frames_of(chat.session, body.messages))
    return await chat.import_chat(frames, body)


# A user's message


def _follows(request: ChatRequest, turn: int) -> bool:
    """Whether the request only adds a message after that turn's answer, so that no history need be read."""
    is_plain = request.last["role"] == "user" and not (request.replaces or request.has_outputs)
    return is_plain and (not request.answer or request.answer.get("id") == assistant_id(turn))


async def _prompt(chat: Chat, request: ChatRequest, paths: Paths) -> Ack:
    if request.replaces and (turn := await _replaced_turn(chat, request, paths)):
        logged, parent = await chat.pager.prompt_of(turn), await paths.parent_of(turn)
        message, blocks = user_message(turn, logged) or {}, blocks_in(logged.get("prompt"))
        # A page retries an edit that never arrived by asking to regenerate.
        is_edit = request.last["id"] == message.get("id") and not request.has_blocks(blocks)
        if is_edit or not request.regenerates:
            return await _send(chat, request, parent, page_tools.results_in_prompt(logged))
        if message and not (await paced(stored.stored_turn(chat.session, await paths.revised(turn)))).user:
            raise RelayError("unknown_turn", "the agent has withdrawn the prompt of that answer")
        form = object_or_empty(member(logged, "_meta", "relay", AI_SDK_META))
        rest = {name: form[name] for name in ("parts", "members") if name in form}
        return await chat.prompt(blocks, message, request.meta, parent, {AI_SDK_META: rest | request.form})
    if request.last["role"] != "user":
        raise RelayError("unknown_turn", "there is no prompt to regenerate an answer to")
    if not (paths.tree.has_forks or request.has_outputs):
        return await _send(chat, request)
    if (answer := await find_answer(paths, request.answer.get("id"))) is None:
        return await _send(chat, request)
    # A client that has only missed some turns goes on from the latest. One on another branch stays there.
    turn, latest = answer.turns[-1].id, paths.tree.latest
    parent_or_latest = None if paths.tree.descends(latest, turn) else turn
    is_last = (parent_or_latest or latest) == turn and not answer.turns[-1].is_running
    return await _send(chat, request, parent_or_latest, request.results(answer.message) if is_last else [])


async def _send(
    chat: Chat, request: ChatRequest, parent: int | None = None, results: list[ToolResult] | None = None
) -> Ack:
    blocks = [*(result.as_block() for result in results or ()), *request.prompt.blocks]
    kept = {AI_SDK_META: request.prompt.rest | request.form}
    return await chat.prompt(blocks, request.last, request.meta, parent, kept)


async def _replaced_turn(chat: Chat, request: ChatRequest, paths: Paths) -> int | None:
    """The turn to edit or regenerate. None for a message that never reached the log."""
    if request.named_id not in (None, request.last["id"]):
        if (answer := await find_answer(paths, request.named_id)) and answer.turns[0].prompt_params():
            return answer.turns[0].id
        if turn := turn_in_id(request.named_id):
            if not (await paths.has_turn(turn) and (await paths.turn(turn)).prompt_params()):
                raise refusal("unknown_turn", chat.session, str(turn))
            return turn
    async for turn, prompt in chat.prompts(paths, paths.tree.latest, turn_in_id(request.answer.get("id"))):
        if content.message_id(turn, prompt) == request.last["id"]:
            return turn
    return None


# An assistant's message, which the client wants continued


async def _go_on(chat: Chat, request: ChatRequest, paths: Paths | None) -> ASGIApp:
    if not (paths and (answer := await find_answer(paths, request.last["id"]))):
        raise RelayError("unknown_turn", "the chat has no such answer to go on with; load the chat again")
    turn, results = answer.turns[-1], request.results(answer.message)
    approvals = request.approvals(questions_of(turn))
    is_new = not (turn.is_running or chat.resumed)
    # A route may stop after a tool's result, and leave it to the page to ask for the next step.
    is_from_route = await _is_from_route(chat, turn)
    if is_new and (results or (is_from_route and request.is_up_to_date_with(answer.message))):
        parent = None if turn.id == paths.tree.latest else turn.id
        blocks = [result.as_block() for result in results] or [page_tools.NO_RESULT]
        ack = await chat.prompt(blocks, {}, request.meta, parent, {AI_SDK_META: request.form})
        return await _respond(chat, ChunkEncoder(await chat.turn_of(ack), chat.session, request.last["id"]))
    if approvals:
        return await _approve(chat, request, answer, approvals)
    if (
        len(answer.turns) > 1
    ):  # Another device has given the results first, and this one gets what came of it.
        return await _stream(chat, turn.id)
    if request.has_approvals:
        raise refusal("not_pending", chat.session)
    raise RelayError("bad_request", "the last message is an assistant's, with no approval and no new result")


async def _is_from_route(chat: Chat, turn: FoldedTurn) -> bool:
    return (await paced(stored.stored_turn(chat.session, turn))).is_from_route


async def _approve(chat: Chat, request: ChatRequest, answer: Answer, approvals: list[Approval]) -> ASGIApp:
    turn, questions = answer.turns[-1], questions_of(answer.turns[-1])
    if not turn.has_start:
        raise refusal("unknown_turn", chat.session, str(turn.id))
    new = [each for each in approvals if each.approved is not None and not chat.resumed]
    for approval in new:
        question = questions[approval.offset]
        meta: Object = {} if approval.reason is None else {"reason": approval.reason}
        if approval is new[-1]:
            results = [result.as_member() for result in request.results(answer.message)]
            meta |= {page_tools.INPUT_META: request.meta} | (
                {page_tools.RESULTS_META: results} if results else {}
            )
        await chat.reply(
            turn.id, question, content.permission_result(question, bool(approval.approved)) | {"_meta": meta}
        )
    seen = turn.until(max(approval.offset for approval in approvals))
    return await _respond(chat, ChunkEncoder(turn.id, chat.session, request.last["id"]), seen)


# Responses


async def _last_turn_of_message(paths: Paths, turn: int) -> int:
    """Another device may have gone on with the message since."""
    answer = await find_answer(paths, (await answer_of(paths, await paths.turn(turn))).message.get("id"))
    return answer.turns[-1].id if answer else turn


async def _stream(chat: Chat, turn: int, *, afresh: bool = False, is_replay: bool = False) -> ASGIApp:
    """A client that starts `afresh` drops what it has of the message, so it gets the earlier turns too."""
    paths = await chat.paths()
    folded, earlier = await paths.turn(turn), Object()
    if stored.continues_message(folded) and (parent := paths.tree.parent(turn, folded.previous)):
        earlier = (await answer_of(paths, await paths.turn(parent))).message
    results = page_tools.results_in_prompt(folded.prompt_params()) if earlier and afresh else None
    preface = [] if results is None else chunks_of(with_results(earlier, results), runs_tools=False)
    if afresh and not preface and questions_of(folded) and not await _is_from_route(chat, folded):
        # The page shows the open approval already. A click before the replay starts would be undone by it.
        preface = [{"type": "start", "messageId": assistant_id(turn)}]
    return await _respond(
        chat, ChunkEncoder(turn, chat.session, earlier.get("id"), preface), is_replay=is_replay
    )


async def _respond(
    chat: Chat, encoder: ChunkEncoder, seen: FoldedTurn | None = None, *, is_replay: bool = False
) -> ASGIApp:
    headers = (
        (b"x-vercel-ai-ui-message-stream", b"v1"),
        (b"x-resumable-stream-id", quote(chat.session, safe=":").encode()),
    )
    encoder.can_reset = chat.call.query("version") == "7"
    fill = partial(with_revised_steps, chat.call.replica.store.log, chat.session, encoder.turn)
    response = await chat.stream(encoder, seen, headers, fill)
    return LastAnswer(chat).tracking(response, encoder.turn, lambda: encoder.is_complete, is_replay=is_replay)
