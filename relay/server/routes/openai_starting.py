"""What `POST /v1/openai/responses` does to the log: it finds the chat, and starts a turn or answers one."""

import asyncio
import contextlib
import hashlib
import uuid

from relay.dialects.ag_ui import imports
from relay.dialects.chat import content, page_tools
from relay.dialects.chat.page_tools import ToolResult
from relay.dialects.openai.ids import ResponseId
from relay.dialects.openai.requests import (
    OPENAI_META,
    BadParameter,
    ResponseRequest,
    as_ag_ui_messages,
    system_texts_in,
)
from relay.protocol import jsontext
from relay.protocol.conversation import placeholders
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.items import Object
from relay.protocol.errors import RelayError
from relay.protocol.writes.appends import Ack
from relay.server.routes import agents
from relay.server.routes.calls import Call
from relay.server.routes.chats import (
    Chat,
    questions_of,
    session_of_chat,
)
from relay.server.routes.openai_reading import FoundResponse
from relay.services import grants
from relay.store import IdempotencyKey

_QUEUE_SECONDS = 50.0
"""How long a request waits for the turn before it. Many proxies give a silent response a minute."""


async def chat_of(
    call: Call, given: ResponseRequest, previous: FoundResponse | None, idempotency: IdempotencyKey | None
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


async def earlier_system_texts(
    chat: Chat, given: ResponseRequest, previous: FoundResponse | None
) -> list[str]:
    """Each of this API's prompts has all of them so far, so only the path's newest such prompt is read."""
    if given.conversation is not None and (state := await chat.state()) and state.last_turn:
        paths = await chat.paths()
        last = await paths.turn(state.last_turn)
    elif previous:
        paths, last = previous.paths, previous.folded
    else:
        return []
    is_own = system_texts_in(last.prompt_params()) is not None
    for turn in [last] if is_own else reversed(await paths.leading_to(last)):
        if (texts := system_texts_in(turn.prompt_params())) is not None:
            if any(map(placeholders.is_in, texts)):
                return system_texts_in(await chat.pager.prompt_of(turn.id)) or []
            return texts
        await asyncio.sleep(0)
    return []


async def start_turn(chat: Chat, given: ResponseRequest, previous: FoundResponse | None) -> int:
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


async def approve(
    chat: Chat, given: ResponseRequest, previous: FoundResponse | None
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
