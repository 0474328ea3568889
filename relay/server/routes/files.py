"""The routes of a session's files: uploading one, loading it, and signing its URL for a browser."""

import contextlib
import email.message
import email.utils
import re
from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar
from urllib.parse import quote

from msgspec import Meta, Struct
from starlette.responses import Response
from starlette.types import ASGIApp

from relay.protocol import files
from relay.protocol.errors import RelayError
from relay.protocol.names import check_name
from relay.protocol.offsets import timestamp
from relay.protocol.schema import Name, doc, keywords
from relay.server.responses import json_response
from relay.server.routes import agents, work
from relay.server.routes.calls import Call
from relay.server.routes.chats import Chat
from relay.server.routes.router import JSON, READ_ERRORS, Returns, Router, Tag
from relay.server.transfers import FileResponse
from relay.services.files import SIGNED_SECONDS
from relay.services.grants import Grant
from relay.store import PART_BYTES, StoredFile

router = Router()

_Handler = TypeVar("_Handler", bound=Callable[..., Awaitable[ASGIApp]])

# Whoever may prompt chooses a file's content and type. If a browser opens the file all the same, the
# sandbox gives it no script, no form and an origin of its own.
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "sandbox; default-src 'none'; style-src 'unsafe-inline'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_SHOWN = re.compile(r"image/(png|jpeg|gif|webp|avif)|text/plain(;.*)?")
# A page of the relay's origin, such as the viewer, would trust a script or a style sheet from there.
_CODE = re.compile("script|css|wasm")

_Binary = Annotated[str, keywords(format="binary")]
_FILE = {
    "file": Annotated[
        str, keywords(pattern=f"^{files.ID_PATTERN}$"), Meta(examples=["0" * 32]), doc("The file's id.")
    ]
}
_RANGE = {"Range": Annotated[str | None, doc("One range of bytes. Any other value is ignored.")]}
_CONTENT = {
    200: Returns("The file.", {"*/*": _Binary}),
    206: Returns("The range of it.", {"*/*": _Binary}, {"Content-Range": str}),
}
_BUCKET_ERRORS = (
    ("no_archive", "the relay has no `--archive`"),
    ("archive_unavailable", "the bucket is down, or this Redis may not change it"),
    ("overloaded", "too many files are on their way"),
)
_FIND_ERRORS = (
    *READ_ERRORS,
    *_BUCKET_ERRORS,
    ("not_found", "there is no such session, or no such file"),
    ("archive_damaged", "the bucket has lost a part of the file"),
)


# Uploading


class UploadQuery(Struct):
    name: Annotated[str, doc("The file's name. It wins over one in `Content-Disposition`.")] = ""


class UploadedFile(Struct):
    id: str
    url: Annotated[str, doc("The file's path under the relay's URL. A prompt names the file by it.")]


def _upload_route(
    path: str, id: str, tag: Tag, description: str, *errors: str
) -> Callable[[_Handler], _Handler]:
    return router.route(
        "POST",
        path,
        "prompt",
        id=id,
        tag=tag,
        summary="Upload a file",
        description=f"The body is the file, and `Content-Type` is its media type. {description}",
        parameters={"Content-Disposition": Annotated[str | None, doc("Its `filename` is the file's name.")]},
        content={files.BINARY: _Binary},
        responses={201: Returns("The file is stored.", {JSON: UploadedFile})},
        errors=(
            *READ_ERRORS,
            *_BUCKET_ERRORS,
            *errors,
            "bare_session",
            "closed",
            ("files_full", "the session has 1,000 files, or would pass `--max-session-file-bytes`"),
            ("too_large", "the file is over `--max-file-bytes`"),
        ),
    )


@_upload_route("/v1/sessions/{id}/files", "uploadFile", "Talking back", "The file goes with its session.")
async def upload(call: Call, query: UploadQuery) -> Response:
    return await _upload(call, query, None)


_CHAT_ERRORS = ("exists", "unknown_pool", "redis_full")
_FOR_CHATS = "A chat that does not exist yet is made, and expires after a day unless it gets a message."


@_upload_route("/v1/ag-ui/{agent}/{chat}/files", "agUiUpload", "Front ends", _FOR_CHATS, *_CHAT_ERRORS)
@_upload_route("/v1/ai-sdk/{agent}/{chat}/files", "aiSdkUpload", "Front ends", _FOR_CHATS, *_CHAT_ERRORS)
async def upload_to_chat(call: Call, query: UploadQuery) -> Response:
    return await _upload(call, query, Chat(call, call.scope["path_params"]["chat"]))


async def _upload(call: Call, query: UploadQuery, chat: Chat | None) -> Response:
    replica, size = call.replica, call.declared_bytes
    replica.store.files.require_archive()
    replica.store.files.check_size(size or 0)
    name = files.clean_name(query.name or _disposition_name(call))
    media_type = files.parse_media_type(call.headers.get(b"content-type", b"").decode("latin-1"))
    with replica.transfers.upload(call.grant.subject, size):
        if chat:
            await _create_if_missing(chat)
        async with contextlib.aclosing(call.chunks(timed_bytes=PART_BYTES)) as content:
            file = await call.sessions.files.upload(call.session, content, name, media_type, size or 0)
    return json_response(UploadedFile(file.id, files.url_of(file.session_id, file.id)), 201)


async def _create_if_missing(chat: Chat) -> None:
    state = await chat.state()
    if state is None or state.agent not in ("", chat.agent):
        await agents.require_served(chat.call, chat.agent)
    if state is not None:
        return
    try:
        await chat.call.sessions.create(chat.session, chat.agent)
    except RelayError as error:
        if error.code != "exists":
            raise
        await chat.state()  # This refuses the chat if another agent has got it meanwhile.
    else:
        await chat.call.replica.store.files.expire_unless_used(chat.session)


def _disposition_name(call: Call) -> str:
    headers = email.message.Message()
    headers["Content-Disposition"] = call.headers.get(b"content-disposition", b"").decode(errors="replace")
    try:
        names = [value for name, value in headers.get_params([], "Content-Disposition") if name == "filename"]
        # The parser puts `filename*` last, and that wins over a plain `filename`.
        return email.utils.collapse_rfc2231_value(names[-1]) if names else ""
    except (TypeError, ValueError):
        raise RelayError("bad_request", "Content-Disposition has a filename that cannot be read") from None


# Loading


class _SignedCall(Call):
    """A request for a file, whose credential may be the signature in its URL."""

    async def own_credential(self, scope: str) -> Grant | None:
        if (signature := self.query("signature")) is None:
            return None
        session, file_id = check_name(self.scope["path_params"]["id"]), self.scope["path_params"]["file"]
        url, expires = files.url_of(session, file_id), self.query("expires") or ""
        if not (files.is_id(file_id) and await self.replica.store.signer.is_valid(url, expires, signature)):
            raise RelayError("unauthorized", "the URL's signature is wrong or has expired")
        return Grant(scopes=["read"], sessions=[session])


@router.route(
    "GET",
    "/v1/sessions/{id}/files/{file}",
    "read",
    call=_SignedCall,
    id="getFile",
    tag="Reading",
    summary="Load a file",
    description="A signed URL needs no other credential. The file never runs as a page of the relay.",
    parameters=_FILE | _RANGE,
    responses=_CONTENT,
    errors=_FIND_ERRORS,
)
async def download(call: Call) -> ASGIApp:
    file = await call.sessions.files.find(call.session, call.scope["path_params"]["file"])
    media_type = files.BINARY if _CODE.search(file.media_type) else file.media_type
    # A browser sends no charset with an upload, and would show such a text in a legacy encoding.
    media_type = "text/plain; charset=utf-8" if media_type == "text/plain" else media_type
    # A signed URL has no subject, so its downloads are counted by their session.
    return _file_response(call, file, media_type, call.grant.subject or file.folder)


class SignedUrl(Struct, rename="camel"):
    url: Annotated[str, doc("A path and a query under the relay's URL.")]
    expires_at: Annotated[str, keywords(format="date-time")]


@router.route(
    "GET",
    "/v1/sessions/{id}/files/{file}/signed-url",
    "read",
    id="signFileUrl",
    tag="Reading",
    summary="Get a URL that loads a file with no token",
    description=f"It is valid for {SIGNED_SECONDS // 60} minutes, or until the credential expires.",
    parameters=_FILE,
    responses={200: Returns("The URL.", {JSON: SignedUrl})},
    errors=_FIND_ERRORS,
)
async def sign(call: Call) -> Response:
    url, expires = await call.sessions.files.signed_url(call.session, call.scope["path_params"]["file"])
    return json_response(SignedUrl(url, timestamp(expires * 1000)))


@router.route(
    "GET",
    "/v1/work/{agent}/sessions/{session}/files/{file}",
    "work",
    id="getFileAsWorker",
    tag="Working",
    summary="Load a file of a session that the worker holds or hosts",
    parameters=work.WORKER
    | {"session": Annotated[Name, Meta(examples=["demo"]), doc("The session's id.")]}
    | _FILE
    | _RANGE,
    responses=_CONTENT,
    errors=_FIND_ERRORS,
)
async def download_as_worker(call: Call) -> ASGIApp:
    session = call.requested_session = check_name(call.scope["path_params"]["session"])
    file = await work.service_of(call).find_file(session, call.scope["path_params"]["file"])
    return _file_response(call, file, file.media_type, None)


def _file_response(call: Call, file: StoredFile, media_type: str, holder: str | None) -> FileResponse:
    how = "inline" if _SHOWN.fullmatch(media_type) else "attachment"
    disposition = f"{how}; filename*=UTF-8''{quote(file.name, safe='')}"
    headers = _HEADERS | {"Content-Type": media_type, "Content-Disposition": disposition}
    return FileResponse(call.replica.transfers, file, headers, holder)
