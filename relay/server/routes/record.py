"""The routes for feedback and copies, and for exporting or erasing all sessions under a prefix."""

import contextlib
import logging
from collections.abc import AsyncGenerator
from typing import Annotated

from msgspec import Meta, Struct
from starlette.responses import Response
from starlette.types import ASGIApp

from relay.protocol import exports
from relay.protocol.errors import RelayError
from relay.protocol.feedback import MAX_COMMENT_CHARS, Rating
from relay.protocol.schema import Name, Turn, doc, keywords
from relay.server.long_response import LongResponse
from relay.server.responses import json_response
from relay.server.routes import schemas
from relay.server.routes.calls import Call
from relay.server.routes.parameters import turn_in_path
from relay.server.routes.router import JSON, READ_ERRORS, WRITE_ERRORS, Returns, Router
from relay.services.documents import session_document

logger = logging.getLogger("relay.request")

ERASE_SECONDS = 8.0
"""This is well under the time for which proxies and clients wait for an answer."""

_FEEDBACK = "/v1/sessions/{id}/turns/{turn}/feedback"
_TURN = {"turn": Annotated[Turn, Meta(examples=[1769479322828416])]}

router = Router()


class FeedbackBody(Struct, forbid_unknown_fields=True):
    rating: Rating
    comment: Annotated[Annotated[str, keywords(maxLength=MAX_COMMENT_CHARS)] | None, doc("Optional.")] = None


@router.route(
    "PUT",
    _FEEDBACK,
    "prompt",
    id="giveFeedback",
    tag="Talking back",
    summary="Rate a turn",
    description="A subject has one feedback for each turn, which this replaces. `/turns` shows it.",
    parameters=_TURN,
    example={"rating": -1, "comment": "The total is wrong."},
    responses={204: Returns("It is stored.")},
    errors=(
        *WRITE_ERRORS,
        ("unknown_turn", "the session has no such turn"),
        ("feedback_full", "the session has as much feedback as it may"),
        "redis_full",
    ),
)
async def give_feedback(call: Call, body: FeedbackBody) -> Response:
    await call.sessions.rate(call.session, turn_in_path(call), body.rating, body.comment)
    return Response(status_code=204)


@router.route(
    "DELETE",
    _FEEDBACK,
    "prompt",
    id="removeFeedback",
    tag="Talking back",
    summary="Take a rating back",
    parameters=_TURN,
    responses={204: Returns("The subject has no feedback on this turn.")},
    errors=WRITE_ERRORS,
)
async def remove_feedback(call: Call) -> Response:
    await call.sessions.rate(call.session, turn_in_path(call), None)
    return Response(status_code=204)


class CopyBody(Struct, rename="camel", forbid_unknown_fields=True):
    session_id: Annotated[
        Name | None,
        doc("The copy's id. Without it, one is made under the credential's prefix for the original."),
    ] = None
    leaf: Annotated[Turn | None, doc("The copy's last turn. By default, the latest.")] = None
    closed: Annotated[
        bool, doc("Make a share: it takes no prompt, and has no subjects, metadata, config or state.")
    ] = False


@router.route(
    "POST",
    "/v1/sessions/{id}/copy",
    "prompt",
    id="copySession",
    tag="Talking back",
    summary="Fork or share a conversation",
    description=(
        "Makes a session of one path, as `/turns` shows it, with its own copy of that path's files. It needs "
        "the `read` scope too, and a credential that covers both ids."
    ),
    example={"closed": True},
    responses={201: Returns("The copy, made by this request or an equal one.", {JSON: schemas.Session})},
    errors=(
        *READ_ERRORS,
        ("exists", "another session has the copy's id"),
        ("unknown_turn", "`leaf` is no turn of this session"),
        ("files_full", "the files are over --max-session-file-bytes"),
        "rate_limited",
        ("archive_unavailable", "old turns cannot be read, or files cannot be stored"),
        "redis_full",
    ),
)
async def copy(call: Call, body: CopyBody) -> Response:
    name = await call.sessions.copy(call.session, body.session_id, body.leaf, closed=body.closed)
    return json_response(session_document(name, await call.replica.store.log.state(name)), 201)


class ExportQuery(Struct, forbid_unknown_fields=True):
    prefix: Annotated[str, doc("Only sessions whose id starts with this.")] = ""


@router.route(
    "GET",
    "/v1/export",
    "admin",
    id="exportSessions",
    tag="Reading",
    summary="Export every session under a prefix",
    description=(
        "Those that the credential covers, with their branches, feedback and files. It needs the `read` "
        "scope too. An export is whole only if its last line has the type `complete`."
    ),
    responses={200: Returns("JSON Lines, as `relay import` reads them.", {exports.MEDIA_TYPE: str})},
    errors=(
        "newer_format",
        "unavailable",
        ("overloaded", "this replica is sending two exports already"),
        ("archive_unavailable", "old turns or files cannot be read"),
    ),
)
async def export(call: Call, query: ExportQuery) -> ASGIApp:
    async def pieces() -> AsyncGenerator[bytes]:
        has_begun = False
        try:
            async with contextlib.aclosing(call.sessions.export(query.prefix)) as source:
                async for piece in source:
                    has_begun = True
                    yield piece
        except RelayError as error:
            if has_begun:  # The client may only see its connection cut.
                logger.warning("An export was cut short: %s", error, extra={"facts": call.audit_facts})
            raise

    return LongResponse(call.replica.streams, pieces(), exports.MEDIA_TYPE)


class EraseQuery(Struct):
    prefix: Annotated[
        str, keywords(minLength=1), doc("Required. Every session whose id starts with this is erased.")
    ] = ""
    cursor: Annotated[str, doc("The `next` of the answer before.")] = ""


class Erasure(Struct):
    deleted: Annotated[int, doc("The sessions that this request has deleted.")]
    archived: Annotated[int, doc("Deleted sessions that the archive still has objects of.")]
    complete: Annotated[bool, doc("Whether Redis and the archive have nothing left of those sessions.")]
    next: Annotated[str | None, doc("Unless it is complete, the `cursor` for the next request.")]


@router.route(
    "DELETE",
    "/v1/sessions",
    "admin",
    id="deleteSessions",
    tag="Publishing",
    summary="Erase every session under a prefix",
    description=(
        "The credential must cover all of the prefix. It answers within about ten seconds. Repeat it with "
        "`cursor` until it is complete."
    ),
    responses={
        200: Returns("The erasure is complete.", {JSON: Erasure}),
        202: Returns("There is more to do, which needs another request.", {JSON: Erasure}),
    },
    errors=(
        "newer_format",
        "unavailable",
        ("restore_needed", "the archive has, or may have, such sessions that Redis lacks"),
    ),
)
async def erase(call: Call, query: EraseQuery) -> Response:
    # A filter that was passed over would have this erase more than its caller meant.
    given = [name for name, _ in call.request.query_params.multi_items()]
    if sorted(given) not in (["prefix"], ["cursor", "prefix"]) or not query.prefix:
        raise RelayError("bad_request", "this takes one prefix that is not empty, a cursor, and nothing else")
    step = await call.sessions.erase(query.prefix, query.cursor, ERASE_SECONDS)
    return json_response(
        Erasure(step.deleted, step.archived, not step.next, step.next), 202 if step.next else 200
    )
