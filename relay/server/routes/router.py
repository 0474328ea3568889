"""How a route is declared. The app's routing, the parsing and the OpenAPI document all come from that.

    @router.route(
        "POST", "/v1/sessions/{id}/cancel", "prompt",
        id="cancel", tag="Talking back", summary="Cancel a turn",
        responses={202: Returns("The cancel is stored.", {JSON: Stored})},
        errors=(*WRITE_ERRORS, "turn_ended"),
    )
    async def cancel(call: Call, body: CancelBody) -> Response: ...

A handler's arguments `query` and `body` are structs (see protocol/schema.py), which are parsed for it once
the access check has passed.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Required, TypedDict, TypeVar, Unpack, get_type_hints

from msgspec import Struct
from starlette.types import ASGIApp

from relay.protocol import jsontext, schema
from relay.protocol.errors import RelayError
from relay.server.routes import calls
from relay.server.routes.calls import AccessScope, Call, Operation, Selector
from relay.server.routes.parameters import parse_query

JSON, SSE, TEXT, PROBLEM = "application/json", "text/event-stream", "text/plain", "application/problem+json"

LOOKUP_ERRORS = ("not_found", "deleted", "newer_format")
READ_ERRORS = (*LOOKUP_ERRORS, "unavailable")
WRITE_ERRORS = (*READ_ERRORS, "bare_session")

Method = Literal["GET", "POST", "PUT", "PATCH", "DELETE"]
Tag = Literal[
    "Reading",
    "Publishing",
    "Talking back",
    "Working",
    "Front ends",
    "OpenAI",
    "DataWorks",
    "Browser",
    "Operating",
]
Content = Mapping[str, object]
"""The type of a body, for each media type that it may have."""

_Handler = TypeVar("_Handler", bound=Callable[..., Awaitable[ASGIApp]])


@dataclass(frozen=True)
class Returns:
    description: str
    content: Content = field(default_factory=dict)
    headers: Mapping[str, object] = field(default_factory=dict)


class Docs(TypedDict, total=False):
    """What the OpenAPI document cannot take from a route's scope and its handler's arguments."""

    id: Required[str]
    tag: Required[Tag]
    summary: Required[str]
    description: str
    parameters: Mapping[str, object]
    """The types of the headers that the handler reads, and of path parameters other than the usual ones."""
    content: Content
    """The request's body, for a handler that reads it itself."""
    example: object
    """A body in JSON."""
    responses: Required[Mapping[int, Returns]]
    errors: Sequence[str | tuple[str, str]]
    """Error codes, beyond those of the access check. A pair gives a code a meaning for this route alone."""
    error_content: Content
    """The body of a refusal, if that is no problem document."""
    accepts_signature: bool


@dataclass(frozen=True)
class Route:
    method: Method
    path: str
    operation: Operation[Any] | Selector
    docs: Docs
    query: type[Struct] | None = None
    body: type[Struct] | None = None


class Router:
    """The routes of one module, in the order of their declarations."""

    def __init__(self) -> None:
        self.routes: list[Route] = []

    def route(
        self,
        method: Method,
        path: str,
        scope: AccessScope,
        *,
        refuse: Callable[[Call, RelayError], ASGIApp] = calls.refuse,
        call: type[Call] = Call,
        **docs: Unpack[Docs],
    ) -> Callable[[_Handler], _Handler]:
        def declare(handler: _Handler) -> _Handler:
            hints = get_type_hints(handler)
            query, body = hints.get("query"), hints.get("body")

            async def parse_and_handle(call: Call) -> ASGIApp:
                arguments = {"query": parse_query(call, query)} if query else {}
                if body:  # In a merge patch, null removes. Elsewhere it counts as absent.
                    depth, nulls = call.replica.limits.depth, method == "PATCH"
                    members = jsontext.parse_object(await call.body(), depth, nulls=nulls)
                    arguments["body"] = schema.parse(body, members)
                return await handler(call, **arguments)

            operation = Operation(scope, parse_and_handle, refuse, call)
            self.routes.append(Route(method, path, operation, docs, query, body))
            return handler

        return declare

    def add(
        self, method: Method, path: str, operation: Operation[Any] | Selector, **docs: Unpack[Docs]
    ) -> None:
        """Declare a route for operations that exist already, as the DataWorks actions do."""
        self.routes.append(Route(method, path, operation, docs))
