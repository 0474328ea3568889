"""The route for AG-UI clients."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Collection
from functools import partial
from typing import NamedTuple

from starlette.responses import Response
from starlette.types import ASGIApp

from relay.dialects.ag_ui import imports, results
from relay.dialects.ag_ui.events import (
    FAILURES,
    MESSAGES_PLACEHOLDER,
    RunEncoder,
    interrupt_of,
    messages_snapshot,
)
from relay.dialects.ag_ui.for_endpoint import ENDPOINT_ID_META
from relay.dialects.ag_ui.ordering import with_results_after_calls
from relay.dialects.ag_ui.requests import NewPrompt, RunAgentInput, RunRequest, result_of
from relay.dialects.ag_ui.stored import StoredThread
from relay.dialects.chat.dialect import DONE
from relay.dialects.chat.encoder import Events, unnamed_events
from relay.dialects.chat.page_tools import INPUT_META, RESULTS_META
from relay.pacing import paced
from relay.protocol import jsontext, turns
from relay.protocol.conversation.ag_ui_frames import AG_UI_META, RUN_META
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.items import Object
from relay.protocol.errors import RelayError
from relay.protocol.jsontext import member
from relay.protocol.offsets import decode_position
from relay.protocol.writes.appends import Ack
from relay.server.long_response import LongResponse
from relay.server.routes.calls import Call
from relay.server.routes.chats import (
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
from relay.server.routes.schemas import Session
from relay.store import IdempotencyKey, Paths, SessionLog, refusal

_MAX_BRANCHES_READ = 8

router = Router()


@router.route(
    "POST",
    "/v1/ag-ui/{agent}",
    "read",
    id="agUiRun",
    tag="Front ends",
    summary="Run from an AG-UI client",
    description=(
        "A user message or a new tool result at the end starts a turn, and `resume` answers interrupts. "
        "Those need `prompt` too. Any other run gives the thread and any running turn."
    ),
    parameters=IDEMPOTENCY_KEY | LAST_EVENT_ID,
    content={JSON: RunAgentInput},
    example={
        "threadId": "chat-2",
        "runId": "r1",
        "messages": [{"id": "m1", "role": "user", "content": "Hi"}],
    },
    responses={200: Returns("An AG-UI run.", {SSE: ChatEvent})},
    errors=SEND_ERRORS,
)
async def run(call: Call) -> ASGIApp:
    """The scope is `read`. Anything new also needs `prompt`, from a credential that may write."""
    refused = await _prompt_refusal(call)
    call.only_reads = refused is not None
    may_import = call.scope["path_params"]["agent"] in call.replica.settings.import_from_clients
    given, idempotency = await parse_request(call, partial(RunRequest, keeps_history=may_import))
    chat = Chat(call, given.chat, idempotency)
    call.replica.streams.require_room(call.grant.subject)
    state = await chat.state()
    if given.has_exchange and not (state and state.last_turn) and not chat.resumed:
        if refused and may_import:
            raise refused
        await chat.admit_history(
            partial(imports.frames_of, chat.session, given.history, call.replica.limits, given.tools)
        )
        state = await chat.state()
    given.history = []
    if chat.resumed:
        return await _stream_turn(chat, given, await chat.resumed_turn())
    if state and not refused and (ack := await chat.repeated()):
        return await _stream_turn(chat, given, await chat.turn_of(ack))
    paths = await chat.paths() if state else None
    found = await _compare(chat, given, paths)
    new_prompt, latest = found.new_prompt, found.latest
    if paths and latest and new_prompt and new_prompt.is_repeat:
        is_running = latest.is_running and new_prompt.replaces == latest.id
        if refused or is_running:
            new_prompt = None
        elif turn := await _turn_of_run(chat, given, paths, new_prompt):
            return await _stream_turn(chat, given, turn)
        elif not idempotency and "runId" in given.run_ids:  # Two copies of the run may come at once.
            key = jsontext.dumps(
                ["run", given.run_ids["runId"], new_prompt.message and new_prompt.message.id]
            )
            chat = Chat(call, given.chat, IdempotencyKey.of(key, b""))
    if refused and (given.resume or new_prompt):
        raise refused
    return await _act(chat, given, paths, found._replace(new_prompt=new_prompt))


@router.route(
    "PUT",
    "/v1/ag-ui/{agent}/{chat}/messages",
    "publish",
    id="agUiImport",
    tag="Front ends",
    summary="Import an AG-UI thread",
    description="Makes a chat that has no turns yet from its messages. They come back as they were given.",
    example={"messages": [{"id": "m1", "role": "user", "content": "Hi"}]},
    responses={201: Returns("The chat's session.", {JSON: Session})},
    errors=IMPORT_ERRORS,
)
async def import_thread(call: Call, body: ImportBody) -> Response:
    chat = Chat(call, call.scope["path_params"]["chat"])
    frames = await call.work_on_body(imports.frames_of, chat.session, body.messages, call.replica.limits)
    return await chat.import_chat(frames, body)


class _Start(NamedTuple):
    """What the encoder of a turn has to know of the turns before it."""

    call_ids: Collection[str]
    state: object

    @classmethod
    def after(cls, thread: StoredThread) -> "_Start":
        return cls(set(thread.calls), thread.state)


class _Comparison(NamedTuple):
    """What a request needs of the thread. The thread itself may be large, and is not kept."""

    new_prompt: NewPrompt | None
    meta: Object
    latest: FoldedTurn | None
    paused_at: int
    before_latest: _Start
    after_latest: _Start


async def _compare(chat: Chat, given: RunRequest, paths: Paths | None) -> _Comparison:
    path, thread = await paths.through(paths.tree.latest) if paths else [], StoredThread()
    async with chat.call.replica.store.log.conversations.room_for(path):
        await paced(thread.read(path[:-1]))
        before_latest = _Start.after(thread)
        await paced(thread.read(path[-1:]))
        own = await _own_thread(chat, given, paths, thread) if paths else thread
        new_prompt = given.new_prompt(own)
        # A patch is right only for the state that it was made from, which a running turn may still change.
        follows_latest = new_prompt is None or (
            new_prompt.follows in (None, thread.turn) and not new_prompt.replaces
        )
        is_settled = bool(path) and (not path[-1].is_running or bool(thread.paused_at))
        meta = given.meta(own, may_patch=own is thread and follows_latest and is_settled)
        latest = path[-1] if path else None
        return _Comparison(new_prompt, meta, latest, thread.paused_at, before_latest, _Start.after(thread))


async def _act(chat: Chat, given: RunRequest, paths: Paths | None, found: _Comparison) -> ASGIApp:
    """Answer interrupts, or start a turn, or else load the thread."""
    new_prompt, latest = found.new_prompt, found.latest
    entries = _entries_by_question(chat, given, latest) if latest and given.resume else {}
    has_message = bool(new_prompt and new_prompt.message)
    if has_message and any(entry.get("status") == "resolved" for entry in given.resume):
        raise RelayError("bad_request", "a run that resolves an interrupt cannot bring a user's message too")
    if latest and entries and not has_message and (latest.is_running or not new_prompt):
        await _answer(chat, given, latest, entries, found)
        encoder = RunEncoder(latest.id, *found.before_latest, given.run)
        return await _stream(chat, encoder, latest.until(max(entries)))
    if not new_prompt:
        return await _load(chat, given, found)
    # A new prompt ends the turn of any interrupt.
    goes_on = not new_prompt.replaces and new_prompt.follows in (None, latest and latest.id)
    dismissed = _dismissed(latest, entries) if latest and goes_on else []
    ack = await _prompt(chat, given, found.meta, new_prompt, paths, dismissed)
    if goes_on and ack.after == (paths.tail if paths else 0) and not ack.queued:
        # The thread then need not be read again.
        return await _stream(chat, RunEncoder(ack.turn or 0, *found.after_latest, given.run))
    return await _stream_turn(chat, given, await chat.turn_of(ack))


async def _load(chat: Chat, given: RunRequest, found: _Comparison) -> ASGIApp:
    """The thread, and then the rest of any running turn."""
    seen = found.latest and found.latest.until(found.paused_at or found.latest.last)
    snapshot: Events = [
        messages_snapshot(seen.last) if seen else {"type": "MESSAGES_SNAPSHOT", "messages": []}
    ]
    if (state := found.after_latest.state) is not None:
        snapshot.append({"type": "STATE_SNAPSHOT", "snapshot": state})
    if seen and seen.is_running:
        return await _stream(chat, RunEncoder(seen.id, *found.before_latest, given.run, snapshot), seen)
    events = [given.run.started, *snapshot, {"type": "RUN_FINISHED", **given.run.ids}]
    replica = chat.call.replica
    slices = _fill(
        replica.store.log, chat.session, seen.id if seen else 0, seen, unnamed_events(events) + DONE
    )
    return LongResponse(replica.streams, slices, "text/event-stream; charset=utf-8")


async def _prompt_refusal(call: Call) -> RelayError | None:
    """The refusal that a prompt would get, if any."""
    try:
        call.replica.access.check_origin(call, "prompt")
        await call.replica.access.grant(call, "prompt")
    except RelayError as error:
        return error
    return None


async def _own_thread(chat: Chat, given: RunRequest, paths: Paths, latest: StoredThread) -> StoredThread:
    """The client's thread, which may be on a branch that was replaced.

    Regenerated turns have the same prompt, so only the client's last answer tells them apart.
    """
    if not (paths.tree.has_forks and given.has_user_message):
        return latest
    shared, found, tries = given.last_shared_turn(latest), latest, 0
    lacks_answer = given.last_answer is not None and not latest.get(given.last_answer)
    after = await paths.parent_of(shared) if shared and lacks_answer else shared
    async for turn, prompt in chat.prompts(paths, paths.tree.latest, after):
        if turn != shared and given.has_sent(turn, prompt):
            own = StoredThread()
            await paced(own.read(await paths.through(paths.tree.latest_descendant(turn))))
            if given.last_answer is None or own.get(given.last_answer):
                return own
            found = own if found is latest and turn > shared else found
            if (tries := tries + 1) == _MAX_BRANCHES_READ:
                break
    return found


async def _turn_of_run(chat: Chat, given: RunRequest, paths: Paths, repeat: NewPrompt) -> int | None:
    """The turn that this same run has started before, if it has."""
    after = await paths.parent_of(repeat.replaces or 0)
    async for turn, prompt in chat.prompts(paths, paths.tree.latest, after):
        if given.has_started(turn, prompt):
            return turn
    return None


async def _prompt(
    chat: Chat, given: RunRequest, meta: Object, new: NewPrompt, paths: Paths | None, dismissed: list[Object]
) -> Ack:
    parent = new.follows if paths and new.follows != paths.tree.latest else None
    if paths and new.replaces:
        parent = await paths.parent_of(new.replaces)
    blocks = [results.as_block(each, chat.call.replica.limits.depth) for each in new.results]
    kept, message = given.run_ids | ({"resume": dismissed} if dismissed else {}), {}
    if new.message:
        blocks, kept, message = blocks + new.message.blocks, kept | new.message.kept, new.message.as_sent
    return await chat.prompt(blocks, message, meta, parent, {AG_UI_META: kept or None})


def _entries_by_question(chat: Chat, given: RunRequest, turn: FoldedTurn) -> dict[int, Object]:
    """The entries of `resume` by the offsets of their questions, or none unless they are all this turn's."""
    if not turn.has_start:
        raise refusal("unknown_turn", chat.session, str(turn.id))
    questions = questions_of(turn).items()
    offsets = {str(interrupt_of(question, offset).get("id")): offset for offset, question in questions}
    entries = {offsets.get(str(entry.get("interruptId")), 0): entry for entry in given.resume}
    return {} if 0 in entries else entries


def _dismissed(turn: FoldedTurn, entries: dict[int, Object]) -> list[Object]:
    """The `resume` by which an endpoint learns that its interrupts, which nobody answered, are cancelled."""
    if not entries or any(
        each.mark == turns.ANSWER and each.position > min(entries) for each in turn.entries
    ):
        return []
    questions = questions_of(turn)
    return [
        entry | {"interruptId": name}
        for offset, entry in entries.items()
        if entry.get("status") == "cancelled"
        and (name := member(questions[offset], "params", "_meta", ENDPOINT_ID_META))
    ]


async def _answer(
    chat: Chat, given: RunRequest, turn: FoldedTurn, entries: dict[int, Object], found: _Comparison
) -> None:
    """The rest of the run goes with the answer to the last question."""
    questions, depth = questions_of(turn), chat.call.replica.limits.depth
    answers = {offset: result_of(questions[offset], entry) for offset, entry in entries.items()}
    tool_results = (
        [results.as_member(each, depth) for each in found.new_prompt.results] if found.new_prompt else []
    )
    for name, value in {INPUT_META: found.meta, RUN_META: given.run_ids, RESULTS_META: tool_results}.items():
        if value:
            answers[max(answers)].setdefault("_meta", {})[name] = value
    for offset, result in answers.items():
        await chat.reply(turn.id, questions[offset], result)


async def _stream_turn(chat: Chat, given: RunRequest, turn: int) -> ASGIApp:
    path, earlier = await (await chat.paths()).before(turn), StoredThread()
    async with chat.call.replica.store.log.conversations.room_for(path):
        await paced(earlier.read(path))
    return await _stream(chat, RunEncoder(turn, *_Start.after(earlier), given.run))


async def _stream(chat: Chat, encoder: RunEncoder, seen: FoldedTurn | None = None) -> ASGIApp:
    fill = partial(_fill, chat.call.replica.store.log, chat.session, encoder.turn, seen)
    return await chat.stream(encoder, seen, fill=fill)


async def _fill(
    log: SessionLog, session: str, turn: int, seen: FoldedTurn | None, data: bytes
) -> AsyncGenerator[bytes]:
    """Events with their placeholders filled. A snapshot has the thread as it was at the snapshot's offset."""
    text, *rest = MESSAGES_PLACEHOLDER.split(data)
    parts = [log.conversations.fill(session, text)]
    for offset, without_roles, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        position, paths = decode_position(offset), await log.paths(session)
        last = seen if seen and seen.last == position else (await paths.turn(turn)).until(position)
        path = await paths.leading_to(last)
        messages = partial(_messages, path, without_roles.decode().split(","))
        parts += [log.conversations.encode(session, path, messages), log.conversations.fill(session, text)]
    for part in parts:
        async with contextlib.aclosing(part) as slices:
            async for each in slices:
                yield each


async def _messages(path: list[FoldedTurn], without_roles: list[str]) -> list[Object]:
    await paced((thread := StoredThread()).read(path, is_gated=False))
    ordered = with_results_after_calls(thread.messages)
    await asyncio.sleep(0)  # In a long chat, ordering and filtering together would hold the loop for long.
    return [
        message
        for message in ordered
        if message["role"] not in without_roles
        and not (FAILURES in without_roles and thread.is_failure(message))
    ]
