"""What the routes of chat clients share: finding a chat's session, starting its turns, and answering."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

from msgspec import UNSET, Struct, UnsetType
from starlette.responses import Response
from starlette.types import ASGIApp

from relay.dialects.chat import content
from relay.dialects.chat.dialect import Fill, TurnDialect
from relay.dialects.chat.encoder import TurnEncoder
from relay.pacing import paced
from relay.protocol import jsontext, names, turns
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.items import Object
from relay.protocol.errors import RelayError
from relay.protocol.offsets import Position
from relay.protocol.reads.entries import Session
from relay.protocol.reads.reading import OneTurn, Reading
from relay.protocol.schema import JsonObject, Timestamp, doc
from relay.protocol.turns import Phase
from relay.protocol.writes import imports
from relay.protocol.writes.appends import Ack
from relay.protocol.writes.client_frames import IfRunning
from relay.server.responses import json_response
from relay.server.routes import agents, parameters
from relay.server.routes.calls import Call
from relay.server.routes.native import PROMPT_ERRORS
from relay.server.routes.router import (
    READ_ERRORS,
    WRITE_ERRORS,
    Returns,
    Router,
)
from relay.server.streaming.session_subscription import ChatSubscription
from relay.server.streaming.sink import StreamOptions
from relay.services import grants
from relay.services.documents import session_document
from relay.store import IdempotencyKey, Paths, refusal

_POLL_SECONDS = 0.05
_MAX_ID_CHARS = 200
_MOST_UNANSWERED = 100
_NO_ANSWER = (turns.PROMPT, turns.CANCEL, turns.END)

_Request = TypeVar("_Request")

CHAT_ERRORS = (
    *READ_ERRORS,
    ("exists", "the session belongs to another agent"),
    ("unknown_turn", "the turn to resume, edit or regenerate is not in the log"),
)
SEND_ERRORS = (
    *CHAT_ERRORS,
    *PROMPT_ERRORS,
    "too_large",
    "not_pending",
    "invalid_reply",
    "unknown_pool",
    ("unknown_history", "the request has earlier messages, and the chat has none"),
)
IMPORT_ERRORS = (
    *WRITE_ERRORS,
    ("exists", "the chat has turns already, or belongs to another agent"),
    "unknown_pool",
    "closed",
    "invalid_frame",
    "redis_full",
)

router = Router()


class ChatEvent(Struct):
    """One server-sent event of a chat protocol, which defines its `data`."""

    data: str | UnsetType = UNSET
    id: str | UnsetType = UNSET


class ImportBody(Struct, forbid_unknown_fields=True):
    messages: Annotated[list[JsonObject], doc("The chat's messages, oldest first.")]
    createdAt: Annotated[Timestamp | None, doc("When the chat began. By default, now.")] = None
    title: Annotated[str | None, doc("By default, the first words of the first message.")] = None


class Chat:
    def __init__(
        self, call: Call, chat: object, idempotency: IdempotencyKey | None = None, *, agent: str | None = None
    ) -> None:
        """Clients make up their chat ids. An id that the credential does not cover goes under its prefix.

        Without `agent`, the route's path names the pool.
        """
        self.call, self._store, self._idempotency = call, call.replica.store, idempotency
        agent = call.scope["path_params"]["agent"] if agent is None else agent
        self.agent = names.check_name(agent, "an agent's name")
        grants.require_agent(call.grant, self.agent)
        call.enter(session_of_chat(call, chat))
        self.session, self.pager = call.session, self._store.log.pager(call.session)
        self.resumed = parameters.last_event_id(call)
        self._last_state: Session | UnsetType | None = UNSET
        """What `state` has returned last. It is unset before the first call, and after a prompt."""
        self._started: Ack | None = None
        """The result of this request's prompt."""

    async def state(self) -> Session | None:
        """None for a chat that does not exist yet. One with no answer may be another pool's so far."""
        try:
            state = await self._store.log.summary(self.session)
        except RelayError as error:
            if error.code != "not_found":
                raise
            state = None
        if state and state.agent not in ("", self.agent) and not await self._may_change_pool(state):
            raise RelayError("exists", f"session {self.session!r} belongs to another agent")
        self._last_state = state
        return state

    async def _may_change_pool(self, state: Session) -> bool:
        """Whether the chat has only prompts that nobody has answered, as after a mistyped pool."""
        covered = self.call.grant.agents
        if state.phase not in (Phase.IDLE, Phase.WAITING) or (covered and state.agent not in covered):
            return False
        paths, turn = await self.paths(), state.last_turn
        for _ in range(_MOST_UNANSWERED):
            if not turn:
                return True
            folded = await paths.turn(turn)
            if not folded.has_start or any(entry.mark not in _NO_ANSWER for entry in folded.entries):
                return False
            turn = folded.previous
        return False

    async def _join_pool(self, state: Session | None) -> Session | None:
        """Make the chat, or move it to this pool. Neither is done for a pool that nobody knows.

        Returns the chat's state afterwards, if that is known without another read.
        """
        if state and (not state.agent or (state.agent == self.agent and state.last_turn)):
            return state
        await agents.require_served(self.call, self.agent)
        if state is None:
            with _unless("exists"):
                await self.call.sessions.create(self.session, self.agent, lists_later=True)
                return Session(0, 0, agent=self.agent)
            state = await self.state()
        if state and state.agent not in ("", self.agent):
            await self.call.sessions.change_pool(self.session, self.agent, state)
            return None
        return state

    async def import_chat(self, frames: list[Object], body: ImportBody) -> Response:
        """Make the chat from the frames of whole turns, into which a dialect has turned `body.messages`."""
        grants.require_scope(self.call.grant, "publish")
        await self._import(
            lambda: frames, False, source=body.messages, title=body.title, created_at=body.createdAt
        )
        return json_response(session_document(self.session, await self._store.log.state(self.session)), 201)

    async def admit_history(self, make_frames: Callable[[], list[Object]]) -> bool:
        """For a request that has an earlier exchange. Returns whether the chat had no turns, and now has.

        `make_frames` may be called in another thread.
        """
        state = await self.state()
        if state and state.last_turn:
            return False
        if self.agent not in self.call.replica.settings.import_from_clients:
            await agents.require_served(self.call, self.agent)
            raise RelayError(
                "unknown_history",
                f"the request has earlier messages, but the relay has none for chat {self.session!r}. Import "
                "the chat first with a PUT of its messages, start a new chat, or let clients bring their "
                f"history with `relay serve --import-from-clients {self.agent}`",
            )
        if state:
            await self._join_pool(state)
        with _unless("exists"):  # Another request was first.
            await self._import(make_frames, True)
        await self.state()
        return True

    async def _import(self, make_frames: Callable[[], list[Object]], by_client: bool, **more: Any) -> None:
        call, replica = self.call, self.call.replica
        await agents.require_served(call, self.agent)
        given = await call.work_on_body(
            lambda: imports.prepare(make_frames(), replica.limits, replica.settings.max_batch_frames, **more)
        )
        await call.sessions.import_turns(self.session, self.agent, given, by_client=by_client)

    async def repeated(self) -> Ack | None:
        """What became of this request's prompt, if it has been sent before with its Idempotency-Key."""
        return await self.call.sessions.earlier_prompt(self.session, self._idempotency)

    async def prompt(
        self,
        blocks: list[Object],
        message: Object,
        meta: Mapping[str, object],
        parent: int | None,
        kept: Mapping[str, object] | None = None,
        if_running: IfRunning = "interrupt",
    ) -> Ack:
        """Send a prompt. By default it interrupts: a user who writes again no longer wants the open turn.

        That holds whether the turn is running or waits for an approval. `meta` is for the agent. `kept` goes
        in `_meta.relay`, and has what the dialect needs to give the request back as it was sent.
        """
        call = self.call
        if len(message.get("id", "")) > _MAX_ID_CHARS:
            raise RelayError("bad_request", f"a message's id may have {_MAX_ID_CHARS} characters")
        before = await self.state() if self._last_state is UNSET else self._last_state
        self._last_state = UNSET
        state = await self._join_pool(before)
        known = {"messageId": message.get("id"), "metadata": message.get("metadata"), **(kept or {})}
        self._started = await call.sessions.prompt(
            self.session,
            jsontext.raw(blocks),
            self._idempotency,
            {jsontext.well_formed(name): jsontext.raw(value) for name, value in meta.items()},
            parent=parent,
            if_running=if_running,
            message={name: jsontext.raw(value) for name, value in known.items() if value is not None},
            state=state,
        )
        if before is None:  # The page may list its chats next. The agent has started meanwhile.
            await self._store.log.update_list()
        return self._started

    async def turn_of(self, ack: Ack) -> int:
        """A prompt that interrupts starts within --cancel-timeout."""
        if not ack.queued:
            return ack.turn or 0
        pause, state = _POLL_SECONDS, await self._store.log.summary(self.session)
        while any(each.id == ack.queued for each in state.details.queue):
            await asyncio.sleep(pause := min(pause * 1.3, 1))
            state = await self._store.log.summary(self.session)
        for turn in await (await self.paths()).every_turn(since=ack.offset):
            first = turn.entries[0]
            if (
                turn.has_start
                and first.mark == turns.PROMPT
                and jsontext.loads(first.frame).get("id") == ack.queued
            ):
                return turn.id
        raise refusal("not_queued", self.session)

    async def paths(self) -> Paths:
        return await self._store.log.paths(self.session)

    async def prompts(self, paths: Paths, turn: int, after: int) -> AsyncIterator[tuple[int, Object]]:
        """The turns of every branch from that one back, each with its folded prompt's `params`."""
        while turn > after:
            folded = await paths.turn(turn)
            if folded.has_start and folded.entries[0].mark == turns.PROMPT:
                yield turn, folded.prompt_params()
            turn = await asyncio.sleep(0, folded.previous)

    async def reply(self, turn: int, question: Object, result: Object) -> None:
        """If another device was first, or the turn has ended, the response shows what came of it."""
        with _unless("not_pending", "turn_ended"):
            await self.call.sessions.reply(
                self.session, jsontext.raw(question["id"]), jsontext.raw(result), turn=turn
            )

    async def resumed_turn(self) -> int:
        """The turn of the entry that Last-Event-ID names."""
        entry = await self.pager.entry(self.resumed or 0)
        if entry is None or not entry.turn:
            raise RelayError("unknown_turn", "Last-Event-ID is no place in this chat; load the chat again")
        return abs(entry.turn)

    async def stream(
        self,
        encoder: TurnEncoder,
        seen: FoldedTurn | None = None,
        headers: Sequence[tuple[bytes, bytes]] = (),
        fill: Fill | None = None,
    ) -> ASGIApp:
        """The encoder's turn, after Last-Event-ID, or else after the part that the client has `seen`."""
        if self.resumed and await self.resumed_turn() != encoder.turn:
            raise RelayError("unknown_turn", "Last-Event-ID is no place in this turn; load the chat again")
        fill = fill or partial(self._store.log.conversations.fill, self.session)
        is_own = self._started and self._started.turn == encoder.turn and not self._started.queued
        after = self._started.after if self._started and is_own else None
        subscription, dialect = await follow_turn(self.call, encoder, seen, fill, self.resumed, after)
        headers = [*headers, (b"x-session-id", quote(self.session, safe=":").encode())]
        return self.call.stream(subscription, dialect, StreamOptions(headers))


def session_of_chat(call: Call, chat: object) -> str:
    name = names.check_name(chat, "a chat's id")
    return name if names.matches(call.grant.sessions, name) else grants.first_prefix(call.grant) + name


async def follow_turn(
    call: Call,
    encoder: TurnEncoder,
    seen: FoldedTurn | None,
    fill: Fill,
    resumed: Position | None = None,
    after: Position | None = None,
) -> tuple[ChatSubscription, TurnDialect]:
    """What a response needs in order to send the encoder's turn, after `resumed` or else after `seen`.

    `after` is the position before the turn, if the caller knows it.
    """
    log = call.replica.store.log
    if after is None:
        after = seen.after if seen else (await log.pager(call.session).before(encoder.turn))[0]
    start = seen.last if seen and seen.last <= (resumed or seen.last) else 0
    dialect = TurnDialect(encoder, fill, resumed or start, resumed=bool(resumed))
    if seen and start:
        async with log.conversations.room_for([seen]):
            await paced(dialect.skip(seen.entries))
    reading = Reading(start, "turn", only=OneTurn(encoder.turn, after))
    return ChatSubscription(
        call.replica.streams, call.session, reading, dialect.has_pending_requests
    ), dialect


async def parse_request(
    call: Call, read: Callable[[Object], _Request]
) -> tuple[_Request, IdempotencyKey | None]:
    """A client posts its whole history, of which little is needed. So the body is not kept."""

    def parse(body: bytes) -> tuple[_Request, IdempotencyKey | None]:
        request = read(content.parse_body(body, call.replica.limits.depth))
        return request, parameters.idempotency_key(call, b"chat", body)

    parsed = await call.parse(parse)
    call.forget_body()
    return parsed


@router.route(
    "POST",
    "/v1/ag-ui/{agent}/{chat}/cancel",
    "prompt",
    id="agUiCancel",
    tag="Front ends",
    summary="Stop the answer",
    description="Cancels the running turn, for every device.",
    responses={204: Returns("It is cancelled, or nothing ran.")},
    errors=(*CHAT_ERRORS, "bare_session", "too_large", "redis_full"),
)
@router.route(
    "POST",
    "/v1/ai-sdk/{agent}/{chat}/cancel",
    "prompt",
    id="aiSdkCancel",
    tag="Front ends",
    summary="Stop the answer",
    description="Cancels the running turn, for every device.",
    responses={204: Returns("It is cancelled, or nothing ran.")},
    errors=(*CHAT_ERRORS, "bare_session", "too_large", "redis_full"),
)
async def cancel(call: Call) -> Response:
    """For a Stop button. It is no error if nothing runs."""
    chat = Chat(call, call.scope["path_params"]["chat"])
    if await chat.state():
        with _unless("turn_ended", "closed"):
            await call.sessions.cancel(chat.session, None)
    return Response(status_code=204)


def questions_of(turn: FoldedTurn) -> dict[int, Object]:
    """A turn's permission requests and input requests, by their offsets."""
    asks = (entry for entry in turn.entries if entry.mark == turns.ASK and entry.turn == turn.id)
    return {int(entry.position): jsontext.loads(entry.frame) for entry in asks}


@contextlib.contextmanager
def _unless(*codes: str) -> Iterator[None]:
    try:
        yield
    except RelayError as error:
        if error.code not in codes:
            raise
