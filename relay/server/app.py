"""The relay as a Starlette app."""

import contextlib
from collections.abc import AsyncIterator
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route, request_response
from starlette.types import ASGIApp

from relay.protocol.errors import RelayError
from relay.protocol.names import BAD_NAME
from relay.server import openai_errors
from relay.server.access.check import Authorize
from relay.server.replica import Replica
from relay.server.responses import FAILED, problem
from relay.server.routes.calls import PathApp
from relay.server.routes.table import ROUTES
from relay.settings import Settings


def create_app(settings: Settings | None = None, *, authorize: Authorize | None = None) -> Starlette:
    """The relay, for any asyncio ASGI server or to mount in another app.

    `settings` defaults to the RELAY_* variables. `authorize` is asked first about each request; if it
    returns None, the credentials in the settings are tried, and without any the request gets 401.
    """
    return build_app(Replica(settings or Settings.from_env(), authorize))


class LeanApp(Starlette):
    """The app without Starlette's exception layer, which is a tenth of an idle reader's memory.

    Under `relay serve`, nothing raises an HTTPException for that layer to answer.
    """

    def build_middleware_stack(self) -> ASGIApp:
        app: ASGIApp = self.router
        for layer, arguments, options in reversed(self.user_middleware):
            app = layer(app, *arguments, **options)
        return ServerErrorMiddleware(app, handler=_failed)


def build_app(replica: Replica, kind: type[Starlette] = Starlette) -> Starlette:
    @contextlib.asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        replica.start()
        try:
            yield
        finally:
            await replica.close()

    app = kind(
        routes=[Route(path, PathApp(replica, path, methods)) for path, methods in ROUTES.items()],
        middleware=_cors(replica.settings.cors_origin),
        exception_handlers={500: _failed},
        lifespan=lifespan,
    )
    app.router.redirect_slashes = False
    app.router.default = request_response(_no_route)
    return app


def _cors(origins: tuple[str, ...]) -> list[Middleware]:
    if not origins:
        return []
    cors = Middleware(
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=("GET", "POST", "PUT", "PATCH", "DELETE"),
        allow_headers=("*",),
        # With credentials and *, any site could use a visitor's cookie to read.
        allow_credentials="*" not in origins,
        expose_headers=(
            "Retry-After",
            "X-Request-Id",
            "X-Resumable-Stream-Id",
            "X-Session-Id",
            "X-Should-Retry",
        ),
        max_age=7200,
    )
    return [cors]


async def _no_route(request: Request) -> Response:
    root, query = request.scope.get("root_path", ""), request.url.query
    if root and request.scope["path"] in (root, ""):  # The viewer's links are relative.
        return RedirectResponse(f"./{quote(root.rpartition('/')[2])}/{query and '?' + query}")
    path = request.scope.get("raw_path", b"").lower()
    if b"/v1/sessions/" in path and (b"%2f" in path or b"/v1/sessions//" in path):
        return problem(RelayError("bad_request", f"a session id {BAD_NAME}"))
    if openai_errors.PATH.encode() in path:
        detail = "there is no such route. Of OpenAI's API, the relay has responses, conversations and models"
        return openai_errors.openai_error(RelayError("not_found", detail))
    return problem(RelayError("not_found", "there is no such route"))


async def _failed(request: Request, error: Exception) -> Response:
    return (openai_errors.openai_error if openai_errors.PATH in request.scope["path"] else problem)(FAILED)
