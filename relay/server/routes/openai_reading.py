"""Finding one of OpenAI's responses in the log, and sending it whole, as a stream or as a list of items."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncGenerator, Sequence
from functools import partial
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct
from starlette.types import ASGIApp

from relay.dialects.chat import page_tools
from relay.dialects.openai import encoder
from relay.dialects.openai.ids import ResponseId
from relay.dialects.openai.output import PLACEHOLDER
from relay.dialects.openai.requests import (
    BadParameter,
)
from relay.dialects.openai.stored import StoredTurn, stored_turn
from relay.dialects.openai.whole import WholeResponse
from relay.pacing import paced
from relay.protocol import names
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.items import Object
from relay.protocol.errors import RelayError
from relay.protocol.reads.entries import Session
from relay.protocol.schema import doc
from relay.protocol.turns import Phase
from relay.server.routes.calls import Call
from relay.server.routes.chats import (
    follow_turn,
)
from relay.server.routes.router import JSON
from relay.server.streaming.sink import StreamOptions
from relay.store import Paths, SessionLog


class ItemsQuery(Struct):
    after: Annotated[str, doc("The `last_id` of the page before.")] = ""
    limit: Annotated[int, Meta(ge=1, le=100), doc("Most items in the page.")] = 20
    order: Annotated[Literal["asc", "desc"], doc("`desc` has the newest first.")] = "desc"


class FoundResponse(NamedTuple):
    state: Session
    paths: Paths
    folded: FoldedTurn
    stored: StoredTurn
    response: encoder.Response

    @property
    def pool(self) -> str:
        return self.state.agent


async def find_response(call: Call, name: str) -> FoundResponse:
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
    return FoundResponse(state, paths, folded, stored, response)


def response_document(call: Call, found: FoundResponse) -> ASGIApp:
    document = found.stored.document(found.response, found.pool)
    if not found.response.is_over and found.state.phase is Phase.WAITING and not document["output"]:
        document["status"] = "queued"
    return call.document([found.folded], partial(asyncio.sleep, 0, document))


async def page_of_items(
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


async def follow_response(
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
