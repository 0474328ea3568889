"""The web app: a log-in, the page, and tokens that confine each user to their own chats."""

import os
import re
import time
from pathlib import Path
from string import Template
from urllib.parse import parse_qsl

import jwt
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

HERE = Path(__file__).parent
SECRET, RELAY_URL = os.environ["RELAY_JWT_SECRET"], os.environ["RELAY_URL"]
NO_STORE = {"Cache-Control": "no-store"}


def user_of(request: Request) -> str | None:
    """This believes any name. Put your own log-in here, and in `log_in`."""
    name = request.cookies.get("user", "")
    # With a colon or a star in a name, one user's prefix could cover another's chats.
    return name if re.fullmatch(r"[a-z0-9]{1,32}", name) else None


async def log_in(request: Request) -> Response:
    if request.method != "POST":
        return FileResponse(HERE / "page/login.html", headers=NO_STORE)
    form = dict(parse_qsl((await request.body()).decode(errors="replace")))
    response = RedirectResponse("/", 303)
    response.set_cookie("user", re.sub(r"[^ -~]", "?", form.get("name", "")).lower(), httponly=True)
    return response


async def log_out(request: Request) -> Response:
    response = RedirectResponse("/login", 303)
    response.delete_cookie("user")
    return response


async def page(request: Request) -> Response:
    if not (user := user_of(request)):
        return RedirectResponse("/login", 303)  # The browser keeps the chat's id, which follows the #.
    html = Template((HERE / "page/index.html").read_text()).substitute(user=user, relay=RELAY_URL)
    return HTMLResponse(html, headers=NO_STORE)


async def token(request: Request) -> Response:
    # The page names its user, since another window may have logged in as someone else after it loaded.
    if not (user := user_of(request)) or user != request.query_params.get("user"):
        return PlainTextResponse("Log in first.", 401)
    claims = {
        "sub": user,
        "scope": "read prompt",
        "sessions": [f"{user}:*"],
        "agents": ["webchat"],
        "exp": int(time.time()) + 300,
    }
    return PlainTextResponse(jwt.encode(claims, SECRET, "HS256"))


app = Starlette(
    routes=[
        Route("/", page),
        Route("/login", log_in, methods=["GET", "POST"]),
        Route("/logout", log_out, methods=["POST"]),
        Route("/token", token, methods=["POST"]),
        Mount("/dist", StaticFiles(directory=HERE / "dist")),
    ]
)
