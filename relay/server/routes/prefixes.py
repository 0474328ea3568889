"""The routes that export or erase all sessions under a prefix."""

import contextlib
import logging
from collections.abc import AsyncGenerator
from typing import Annotated

from msgspec import Struct
from starlette.responses import Response
from starlette.types import ASGIApp

from relay.protocol import exports
from relay.protocol.errors import RelayError
from relay.protocol.schema import doc, keywords
from relay.server.long_response import LongResponse
from relay.server.responses import json_response
from relay.server.routes.calls import Call
from relay.server.routes.router import JSON, Returns, Router

logger = logging.getLogger("relay.request")

ERASE_SECONDS = 8.0
"""This is well under the time for which proxies and clients wait for an answer."""

router = Router()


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
