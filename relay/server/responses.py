"""Responses: JSON, and errors as RFC 9457 problem documents."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType
from starlette.responses import Response
from starlette.types import Receive

from relay.protocol import jsontext
from relay.protocol.errors import STATUS, RelayError, public_message, retry_after, status
from relay.protocol.schema import doc

FAILED = RelayError("internal", "the relay failed; its log has the cause")

# A cache does not know that a response to a cookie or to a dialect's own header is private.
PRIVATE_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


class Problem(Struct, rename="camel"):
    """An RFC 9457 problem document."""

    type: str
    title: str
    status: int
    code: Annotated[
        str, doc("The cause, for programs. Later releases may add codes."), Meta(examples=[*STATUS])
    ]
    detail: Annotated[str, doc("The cause, for people.")]
    request_id: Annotated[
        str | UnsetType,
        doc("The request's `X-Request-Id`, or one made for it. The relay's log has the same."),
    ] = UNSET


def encode_headers(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    """The headers as ASGI takes them."""
    return [(name.lower().encode(), value.encode()) for name, value in headers.items()]


class _JsonResponse(Response):
    """Starlette's constructor would encode the same headers anew for each append."""

    media_type, background = "application/json", None
    _PRIVATE = tuple(encode_headers(PRIVATE_HEADERS))

    def __init__(self, body: bytes, status_code: int) -> None:
        self.body, self.status_code = body, status_code
        length = (b"content-length", b"%d" % len(body))
        self.raw_headers = [*self._PRIVATE, length, (b"content-type", b"application/json")]


def json_response(document: Any, status_code: int = 200) -> Response:
    return _JsonResponse(jsontext.dumps(document), status_code)


def problem_body(error: RelayError, request_id: str = "") -> bytes:
    title, detail = HTTPStatus(status(error)).phrase, public_message(error)
    return jsontext.dumps(
        Problem("about:blank", title, status(error), error.code, detail, request_id or UNSET)
    )


def problem(error: RelayError, request_id: str = "") -> Response:
    headers = PRIVATE_HEADERS | error_headers(error)
    return Response(problem_body(error, request_id), status(error), headers, "application/problem+json")


def error_headers(error: RelayError) -> dict[str, str]:
    waiting = {"Retry-After": str(seconds)} if (seconds := retry_after(error)) else {}
    return waiting | ({"WWW-Authenticate": "Bearer"} if error.code == "unauthorized" else {})


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
