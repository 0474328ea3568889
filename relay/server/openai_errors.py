"""Refusals in the shape that OpenAI's SDKs read."""

from typing import Annotated

from msgspec import Struct
from starlette.responses import Response

from relay.protocol.errors import RelayError, is_retryable, public_message, status
from relay.protocol.schema import doc
from relay.server.responses import error_headers, json_response

PATH = "/v1/openai/"

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class OpenAiErrorDetails(Struct):
    message: str
    type: str
    param: Annotated[str | None, doc("The parameter that is wrong.")]
    code: Annotated[str, doc("The relay's own code, as a problem document has it.")]


class OpenAiError(Struct):
    error: OpenAiErrorDetails


def openai_error(error: RelayError, request_id: str = "", *, may_retry: bool | None = None) -> Response:
    """Unless they are told not to, the SDKs also repeat a request that gets 409 or 500."""
    kind = _TYPES.get(status(error), "server_error" if status(error) >= 500 else "invalid_request_error")
    details = OpenAiErrorDetails(public_message(error), kind, getattr(error, "parameter", None), error.code)
    response = json_response(OpenAiError(details), status(error))
    response.headers.update(error_headers(error) | ({"X-Request-Id": request_id} if request_id else {}))
    response.headers["X-Should-Retry"] = str(is_retryable(error) if may_retry is None else may_retry).lower()
    return response
