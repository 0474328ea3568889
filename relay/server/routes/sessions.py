"""The routes that create, show, change, list, close and erase sessions."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Raw, Struct, field
from starlette.responses import Response
from starlette.types import ASGIApp

from relay.protocol import names
from relay.protocol.conversation import search
from relay.protocol.errors import RelayError
from relay.protocol.notes import TITLE_CHARS
from relay.protocol.schema import (
    JsonObject,
    Name,
    described_as,
    doc,
    keywords,
)
from relay.protocol.writes import patches
from relay.server.responses import json_response
from relay.server.routes import agents, calls, native, parameters, schemas
from relay.server.routes.calls import Call
from relay.server.routes.parameters import LAST_EVENT_ID
from relay.server.routes.router import (
    JSON,
    READ_ERRORS,
    SSE,
    WRITE_ERRORS,
    Returns,
    Router,
)
from relay.server.streaming.list_subscription import ListSubscription
from relay.services.documents import session_document

DEFAULT_PAGE, MAX_PAGE = 50, 200

router = Router()


@router.route(
    "GET",
    "/v1/sessions/{id}",
    "read",
    id="getSession",
    tag="Reading",
    summary="Show a session",
    responses={200: Returns("The session.", {JSON: schemas.Session})},
    errors=READ_ERRORS,
)
async def show(call: Call) -> Response:
    return json_response(session_document(call.session, await call.replica.store.log.state(call.session)))


class ListQuery(Struct, rename="camel", forbid_unknown_fields=True):
    q: Annotated[
        str,
        keywords(maxLength=search.MAX_QUERY_CHARS),
        doc("Only sessions whose title, prompts or answers contain each of these words, in any letter case."),
    ] = ""
    prefix: Annotated[str, doc("Only sessions whose id starts with this.")] = ""
    updated_after: Annotated[
        Annotated[datetime, Meta(tz=True)] | None, doc("Only sessions updated after this time.")
    ] = None
    limit: Annotated[int, Meta(ge=1, le=MAX_PAGE), doc("Most sessions in the page.")] = DEFAULT_PAGE
    cursor: Annotated[str, doc("The `next` of the page before.")] = ""


class SessionPage(Struct):
    sessions: list[Annotated[JsonObject, described_as(schemas.Session)]]
    next: Annotated[str | None, doc("The `cursor` of the next page, or null on the last.")]


def _refuse_list(call: Call, error: RelayError) -> ASGIApp:
    return (native.refuse_stream if _wants_changes(call) else calls.refuse)(call, error)


@router.route(
    "GET",
    "/v1/sessions",
    "read",
    refuse=_refuse_list,
    id="listSessions",
    tag="Reading",
    summary="List or search sessions",
    description="Those that the credential covers, last updated first. The list is eventually consistent. "
    "A page of a search that runs out of time has a `next`, even if it has no sessions.",
    parameters=LAST_EVENT_ID,
    responses={
        200: Returns(
            "A page of sessions. With `Accept: text/event-stream`, each session's document as it changes; "
            "that takes only `prefix`.",
            {JSON: SessionPage, SSE: schemas.ListMessage},
        )
    },
    errors=["unavailable", ("archive_unavailable", "a search needs the archive, and cannot reach it")],
)
async def index(call: Call, query: ListQuery) -> ASGIApp:
    words = search.words_of(query.q)
    if _wants_changes(call):
        if words:
            raise RelayError("bad_request", 'the list\'s stream takes no "q"')
        return _changes(call, query.prefix)
    store, patterns = call.replica.store, names.narrow(call.grant.sessions, query.prefix)
    since = round(query.updated_after.timestamp() * 1000) if query.updated_after else 0
    if not words:
        found, cursor = await store.index.page(
            patterns, query.limit, updated_after=since, cursor=query.cursor
        )
        return json_response(SessionPage([session_document(*pair) for pair in found.items()], cursor))
    matches, cursor = await store.search.page(
        patterns, words, query.limit, updated_after=since, cursor=query.cursor
    )
    documents = [
        session_document(session, state) | {"match": schemas.Match(turn, snippet)}
        for session, (state, turn, snippet) in matches.items()
    ]
    return json_response(SessionPage(documents, cursor))


def _wants_changes(call: Call) -> bool:
    """A client that sends one `Accept` to every route wants the list."""
    return parameters.wants_stream(call) and b"application/json" not in call.headers[b"accept"]


def _changes(call: Call, prefix: str) -> ASGIApp:
    patterns = names.narrow(call.grant.sessions, prefix)
    cursor = parameters.last_event_id(call)
    return call.stream(ListSubscription(call.replica.list_feed, patterns, cursor), native.NATIVE)


_Config = Annotated[dict[str, str | bool | None] | None, doc("Choices by option id. Up to 4 KiB as JSON.")]


class SessionPatch(Struct, forbid_unknown_fields=True):
    # protocol/writes/patches.py checks these as it applies them. One that is absent is empty.
    title: Annotated[Raw, described_as(Annotated[str, Meta(max_length=TITLE_CHARS)] | None)] = field(
        default_factory=Raw
    )
    metadata: Annotated[Raw, described_as(JsonObject | None), doc("Up to 4 KiB as JSON.")] = field(
        default_factory=Raw
    )
    config: Annotated[Raw, described_as(_Config)] = field(default_factory=Raw)

    def members(self) -> dict[str, Raw]:
        return {name: text for name in patches.FIELDS if (text := getattr(self, name))}


class NewSession(SessionPatch, rename="camel"):
    session_id: Annotated[
        Name | None, doc("Without it, an id is made under the credential's first prefix.")
    ] = None
    agent: Annotated[
        Name | None, doc("The worker pool that serves its prompts. Without it, your own workers do.")
    ] = None


@router.route(
    "POST",
    "/v1/sessions",
    "prompt",
    id="createSession",
    tag="Talking back",
    summary="Create an empty session",
    example={"agent": "demo"},
    responses={201: Returns("The new session.", {JSON: schemas.Session})},
    errors=("exists", "bare_session", "newer_format", "deleted", "not_offered", "unavailable", "redis_full"),
)
async def create(call: Call, body: NewSession) -> Response:
    name = await call.sessions.create(body.session_id, body.agent, body.members())
    document = session_document(name, await call.replica.store.log.state(name))
    if body.agent and (warning := await agents.unserved(call, body.agent)):
        document["warning"] = warning
    return json_response(document, 201)


@router.route(
    "PATCH",
    "/v1/sessions/{id}",
    "prompt",
    id="updateSession",
    tag="Talking back",
    summary="Change a session's title, metadata or config",
    description="A JSON merge patch: `null` removes.",
    example={"title": "The failing build"},
    responses={
        200: Returns("The session.", {JSON: schemas.Session}),
        204: Returns("Done, for a credential without the `read` scope."),
    },
    errors=(*WRITE_ERRORS, "not_offered", "redis_full"),
)
async def update(call: Call, body: SessionPatch) -> Response:
    await call.sessions.patch(call.session, body.members())
    if "read" not in call.grant.scopes:  # The document holds some of what was said.
        return Response(status_code=204)
    return json_response(session_document(call.session, await call.replica.store.log.state(call.session)))


@router.route(
    "POST",
    "/v1/sessions/{id}/close",
    "publish",
    id="closeSession",
    tag="Publishing",
    summary="Close a session",
    description="It takes no more frames, and its streams end. It can still be read.",
    responses={200: Returns("The session is closed.", {JSON: native.Stored})},
    errors=WRITE_ERRORS,
)
async def close(call: Call) -> Response:
    ack = await call.sessions.close(call.session)
    return json_response(native.Stored(ack.offset))


@router.route(
    "DELETE",
    "/v1/sessions/{id}",
    "admin",
    id="deleteSession",
    tag="Publishing",
    summary="Erase a session",
    description="Its id is refused for 7 days, so that a live writer cannot bring it back.",
    responses={204: Returns("It is erased, by this request or an earlier one.")},
    errors=("not_found", "newer_format", "unavailable"),
)
async def delete(call: Call) -> Response:
    await call.sessions.delete(call.session)
    return Response(status_code=204)
