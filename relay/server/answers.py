"""Answers: JSON, and errors as RFC 9457 problem documents."""

from http import HTTPStatus
from typing import Any

from starlette.responses import Response

from relay.protocol import jsontext
from relay.protocol.errors import RelayError, retry_after, status

# A cache cannot tell that an answer to a cookie or to a dialect's own header is private.
_HEADERS = ((b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff"))


class _Answer(Response):
    """Starlette's constructor, which works these headers out each time, is a twentieth of an append's CPU."""

    background = None

    def __init__(self, body: bytes, status_code: int, media_type: bytes) -> None:
        self.body, self.status_code = body, status_code
        self.raw_headers = [*_HEADERS, (b"content-length", b"%d" % len(body)), (b"content-type", media_type)]


def json_response(document: Any, status_code: int = 200) -> Response:
    return _Answer(jsontext.dumps(document), status_code, b"application/json")


def problem_body(error: RelayError, request_id: str = "") -> bytes:
    code = status(error)
    document = {"title": HTTPStatus(code).phrase, "status": code, "code": error.code, "detail": error.detail}
    return jsontext.dumps(
        {"type": "about:blank", **document, **({"requestId": request_id} if request_id else {})}
    )


def problem(error: RelayError, request_id: str = "") -> Response:
    answer = _Answer(problem_body(error, request_id), status(error), b"application/problem+json")
    if seconds := retry_after(error):
        answer.headers["Retry-After"] = str(seconds)
    if error.code == "unauthorized":
        answer.headers["WWW-Authenticate"] = "Bearer"
    return answer
