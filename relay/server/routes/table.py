"""Every route: those that the other modules here declare, and the one that describes them all.

A new module of routes needs its router added here. router.py shows how to declare a route.
"""

from functools import cache
from typing import Any, cast

import msgspec
from starlette.responses import Response

from relay.protocol.schema import JsonObject
from relay.server.routes import (
    ag_ui,
    agents,
    ai_sdk,
    appends,
    assets,
    chats,
    copies,
    dataworks,
    feedback,
    files,
    native,
    openai,
    openapi,
    prefixes,
    probes,
    sessions,
    work,
)
from relay.server.routes.calls import Call, Operation, Selector
from relay.server.routes.router import JSON, Returns, Route, Router

router = Router()


@router.route(
    "GET",
    "/openapi.json",
    "public",
    id="describe",
    tag="Operating",
    summary="This description",
    responses={200: Returns("An OpenAPI 3.1 document.", {JSON: JsonObject})},
)
async def describe_api(call: Call) -> Response:
    return Response(openapi_document(), media_type=JSON)


@cache
def openapi_document() -> bytes:
    return msgspec.json.encode(openapi.generate(_declared()))


def _declared() -> list[Route]:
    """The busiest come first, since Starlette tries the paths in order."""
    modules = (
        appends,
        sessions,
        native,
        work,
        agents,
        ai_sdk,
        ag_ui,
        chats,
        openai,
        files,
        feedback,
        copies,
        prefixes,
        dataworks,
        probes,
        assets,
    )
    return [*(route for module in modules for route in module.router.routes), *router.routes]


def _by_path() -> dict[str, dict[str, Operation[Any] | Selector]]:
    # This path goes first, since readers come back in crowds.
    paths: dict[str, dict[str, Operation[Any] | Selector]] = {"/v1/sessions/{id}/events": {}}
    for route in _declared():
        paths.setdefault(route.path, {})[route.method] = route.operation
    return paths


ROUTES = _by_path()

# server/shortcut.py calls this operation without Starlette's routing.
FRAMES_PATH = "/v1/sessions/{id}/frames"
APPEND = cast(Operation[Call], ROUTES[FRAMES_PATH]["POST"])
