"""The route that forks or shares a conversation."""

from typing import Annotated

from msgspec import Struct
from starlette.responses import Response

from relay.protocol.schema import Name, Turn, doc
from relay.server.responses import json_response
from relay.server.routes import schemas
from relay.server.routes.calls import Call
from relay.server.routes.router import JSON, READ_ERRORS, Returns, Router
from relay.services.documents import session_document

router = Router()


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
