"""The native dialect's routes: the stream of events, the turns, and prompts, cancels and replies."""

import re
from functools import cache
from typing import Annotated, Any

from msgspec import Meta, Raw, Struct, field
from starlette.responses import Response
from starlette.types import ASGIApp

from relay.dialects.native import Native, encode_retry
from relay.protocol.errors import RelayError, is_retryable, public_message
from relay.protocol.offsets import MAX_OFFSET, parse_cursor
from relay.protocol.reads.reading import OneTurn, Reading, Until
from relay.protocol.reads.stream_events import Retry
from relay.protocol.schema import (
    CURSOR_PATTERN,
    Cursor,
    JsonObject,
    Offset,
    Turn,
    described_as,
    doc,
    keywords,
    schema_of,
)
from relay.protocol.writes.client_frames import IfRunning
from relay.server.responses import json_response
from relay.server.routes import calls, parameters, schemas
from relay.server.routes.calls import Call
from relay.server.routes.parameters import IDEMPOTENCY_KEY, LAST_EVENT_ID
from relay.server.routes.router import (
    JSON,
    LOOKUP_ERRORS,
    READ_ERRORS,
    SSE,
    WRITE_ERRORS,
    Returns,
    Router,
)
from relay.server.streaming.sink import StreamOptions
from relay.services.documents import turns_document

MAX_WAIT_SECONDS = 86_400
MAX_LAST_TURNS = 1000
DEFAULT_TURNS, MAX_TURNS = 20, 200

NATIVE = Native()
_options = cache(StreamOptions)
"""Readers with the same options share one object, since an idle reader should be small."""
_GZIP = re.compile(rb"(?:^|,)\s*gzip\s*(?:,|$|;\s*q=(?:1|0\.\d*[1-9]))", re.IGNORECASE)

router = Router()


class EventsQuery(Struct):
    after: Annotated[
        str | None,
        keywords(pattern=f"^(now|{CURSOR_PATTERN})$"),
        doc("Start after this offset or entry ID, or at `now`. By default, at the start of the session."),
    ] = None
    until: Annotated[
        Until,
        doc(
            "Where to stop. `now`: at the tail as it was on connecting. `idle`: at the first entry from "
            "there on after which no turn runs. `turn`: at the first turn ending after the cursor. "
            "`closed`: when the session is closed."
        ),
    ] = "closed"
    wait: Annotated[
        Annotated[float, Meta(ge=0, le=MAX_WAIT_SECONDS)] | None,
        doc(
            "Seconds to wait for a session that does not exist yet, in plain decimal notation. Without it, "
            "such a session is a 404."
        ),
    ] = None
    last: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_LAST_TURNS)] | None,
        doc("Only the last N turns, counted back from the tail or from `before`. It cannot go with `after`."),
    ] = None
    before: Annotated[
        Cursor | None, doc("Only history that came before this offset. It cannot go with `after=now`.")
    ] = None
    compact: Annotated[bool, doc("In history, join adjacent text chunks that differ only in their text.")] = (
        False
    )


def refuse_stream(call: Call, error: RelayError) -> ASGIApp:
    """EventSource takes any status but 200 as final, so a temporary failure must not get one."""
    if not is_retryable(error):
        return calls.refuse(call, error)
    body = encode_retry(Retry(error.code, public_message(error)))
    return Response(body, headers={"Cache-Control": "no-store"}, media_type="text/event-stream")


@router.route(
    "GET",
    "/v1/sessions/{id}/events",
    "read",
    refuse=refuse_stream,
    id="streamEvents",
    tag="Reading",
    summary="Stream a session",
    description=(
        "Server-sent events: history, then live frames. A frame is an unnamed event whose `id` is its offset "
        "and whose `data` is a JSON-RPC message. Every other event is named. A temporary failure, such as a "
        "Redis outage, a drain or a stream limit, is answered with 200 and heartbeats or a `retry:`, because "
        "EventSource takes any other status as final."
    ),
    parameters=LAST_EVENT_ID,
    responses={
        200: Returns("The stream.", {SSE: schemas.NativeStream}),
        204: Returns("The request has `Last-Event-ID`, its `until` is already met and nothing is due."),
    },
    errors=LOOKUP_ERRORS,
)
async def events(call: Call, query: EventsQuery) -> ASGIApp:
    after = None if query.after == "now" else 0 if query.after is None else parse_cursor(query.after, "after")
    before = None if query.before is None else parse_cursor(query.before, "before")
    resumed = parameters.last_event_id(call)
    until, last, compact, wait = query.until, query.last, query.compact, query.wait
    if (last and after != 0) or (before is not None and after is None):
        raise RelayError("bad_request", "last cannot go with after, nor before with after=now")
    if call.scope["method"] == "HEAD" and wait is None:
        # A HEAD stream reads nothing, so only this read can find that the session is missing.
        await call.replica.store.log.state(call.session)
    history_only = until == "now" or before is not None
    # The header wins, since a browser reconnects with the URL that it started with.
    reading = Reading(after if resumed is None else resumed, until, before=before, compact=compact)
    subscription = call.subscribe(reading, wait=wait, last_turns=last if resumed is None else None)
    # A stream that can go live is never compressed: every reader would need its own bytes.
    gzip = history_only and bool(_GZIP.search(call.headers.get(b"accept-encoding", b"")))
    return call.stream(subscription, NATIVE, _options(gzip=gzip, no_content_if_over=resumed is not None))


TurnCount = Annotated[int, Meta(ge=1, le=MAX_TURNS), doc("Most turns in the page.")]


class TurnsQuery(Struct):
    last: TurnCount = DEFAULT_TURNS
    before: Annotated[
        Turn | None, doc("Only the turns that lead to this one: the `next` of the page before.")
    ] = None
    leaf: Annotated[Turn | None, doc("Take the path through this turn, to its latest descendant.")] = None


@router.route(
    "GET",
    "/v1/sessions/{id}/turns",
    "read",
    id="listTurns",
    tag="Reading",
    summary="Show the conversation",
    description="The path from the latest turn back through its parents, oldest first.",
    responses={200: Returns("A page of turns.", {JSON: schemas.TurnPage})},
    errors=(*READ_ERRORS, ("unknown_turn", "`before` or `leaf` is no turn of this session")),
)
async def turns(call: Call, query: TurnsQuery) -> ASGIApp:
    paths = await call.replica.store.log.paths(call.session)
    path = await paths.page(query.last, leaf=query.leaf, before=query.before)
    feedback = await call.sessions.feedback_on(call.session, [turn.id for turn in path])
    return call.document(path, lambda: turns_document(paths, path, feedback))


class ContentBlock(Struct):
    """An ACP content block."""

    type: Annotated[str, Meta(min_length=1)]


_Prompt = Annotated[str, Meta(min_length=1)] | Annotated[list[ContentBlock], Meta(min_length=1)]


class PromptBody(Struct, rename="camel", forbid_unknown_fields=True):
    prompt: Annotated[Raw, described_as(_Prompt)]
    parent: Annotated[
        Annotated[Offset, Meta(le=MAX_OFFSET)] | None,
        doc("The turn that this one follows; 0 for none. By default, the latest."),
    ] = None
    if_running: IfRunning | None = "reject"
    meta: Annotated[dict[str, Raw] | None, doc("Passed to the agent, apart from `relay`.")] = field(
        default=None, name="_meta"
    )


class PromptStarted(Struct):
    turn: Turn
    offset: Offset


class PromptQueued(Struct):
    turn: None
    queued: Annotated[str, doc("The `id` that its frame will have.")]


PROMPT_ERRORS = (
    *WRITE_ERRORS,
    "queue_full",
    "session_full",
    "closed",
    "key_reused",
    "unknown_file",
    "rate_limited",
    "redis_full",
)


@router.route(
    "POST",
    "/v1/sessions/{id}/prompt",
    "prompt",
    id="prompt",
    tag="Talking back",
    summary="Send a prompt",
    description="Appends `session/prompt`, which starts a turn.",
    parameters=IDEMPOTENCY_KEY | LAST_EVENT_ID,
    example={"prompt": "Why does the build fail?"},
    responses={
        200: Returns(
            "With `Accept: text/event-stream`: the stream of that turn, from its prompt to its ending.",
            {SSE: schemas.NativeStream},
        ),
        202: Returns(
            "The turn has started, or the prompt is queued. A queued one is never answered with a stream.",
            {JSON: Annotated[Any, keywords(anyOf=[schema_of(PromptStarted), schema_of(PromptQueued)])]},
        ),
    },
    errors=("turn_running", *PROMPT_ERRORS, ("unknown_turn", "`parent` is no turn of this session")),
)
async def prompt(call: Call, body: PromptBody) -> ASGIApp:
    resumed = parameters.last_event_id(call)
    if streams := parameters.wants_stream(call):
        call.replica.streams.require_room(call.grant.subject)
    idempotency = parameters.idempotency_key(call, b"prompt", await call.body())
    ack = await call.sessions.prompt(
        call.session,
        body.prompt,
        idempotency,
        body.meta,
        parent=body.parent,
        if_running=body.if_running or "reject",
    )
    if ack.queued:
        return json_response(PromptQueued(None, ack.queued), 202)
    if not streams:
        return json_response(PromptStarted(ack.turn or 0, ack.offset), 202)
    # SSE libraries resume by repeating the request.
    cursor = resumed if ack.replayed and resumed else 0
    reading = Reading(cursor, "idle" if cursor else "turn", only=OneTurn(ack.turn or 0, ack.after))
    return call.stream(call.subscribe(reading), NATIVE)


class CancelBody(Struct, forbid_unknown_fields=True):
    turn: Annotated[Turn | None, doc("Cancel only this turn. Without it, whichever is running.")] = None


class Stored(Struct):
    offset: Offset


@router.route(
    "POST",
    "/v1/sessions/{id}/cancel",
    "prompt",
    id="cancel",
    tag="Talking back",
    summary="Cancel a turn",
    description="Appends `session/cancel`. The turn ends when its agent stops, or after `--cancel-timeout`.",
    responses={202: Returns("The cancel is stored.", {JSON: Stored})},
    errors=(*WRITE_ERRORS, ("turn_ended", "that turn, or any turn, is not running"), "closed", "redis_full"),
)
async def cancel(call: Call, body: CancelBody) -> Response:
    ack = await call.sessions.cancel(call.session, body.turn)
    return json_response(Stored(ack.offset), 202)


@router.route(
    "DELETE",
    "/v1/sessions/{id}/queue/{prompt}",
    "prompt",
    id="unqueuePrompt",
    tag="Talking back",
    summary="Take a queued prompt back",
    parameters={
        "prompt": Annotated[str, Meta(min_length=1), doc("The `queued` that the prompt was answered with.")]
    },
    responses={204: Returns("It will not run.")},
    errors=(*WRITE_ERRORS, "not_queued"),
)
async def unqueue(call: Call) -> Response:
    await call.sessions.unqueue(call.session, call.scope["path_params"]["prompt"])
    return Response(status_code=204)


class ReplyBody(Struct, forbid_unknown_fields=True):
    id: Annotated[Raw, described_as(str | float), doc("The JSON-RPC id of what the agent asked.")]
    result: Annotated[Raw, described_as(JsonObject)]


@router.route(
    "POST",
    "/v1/sessions/{id}/reply",
    "prompt",
    id="reply",
    tag="Talking back",
    summary="Answer a permission request or an input request",
    description="Answers one of the session's `pending`. The first answer wins.",
    example={"id": 7, "result": {"outcome": {"outcome": "selected", "optionId": "allow"}}},
    responses={200: Returns("The answer is stored.", {JSON: Stored})},
    errors=(*WRITE_ERRORS, "not_pending", "turn_ended", "closed", "invalid_reply", "redis_full"),
)
async def reply(call: Call, body: ReplyBody) -> Response:
    ack = await call.sessions.reply(call.session, body.id, body.result)
    return json_response(Stored(ack.offset))
