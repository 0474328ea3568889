"""The smallest chat app on a relay: it serves a page, and tokens that confine each user to their sessions."""

import os
import re
import time
from pathlib import Path

import jwt
from starlette.applications import Starlette
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

HERE = Path(__file__).parent
SECRET = os.environ["RELAY_JWT_SECRET"]
RELAY_URL = os.environ.get("RELAY_URL", "http://127.0.0.1:8750")
AGENT = os.environ.get("AGENT", "chat")


def signed_in_user(request):
    """This believes whatever name it is given. Put your own login here."""
    return request.query_params.get("user", "")


async def token(request):
    user = signed_in_user(request)
    # With a colon or a star in a name, one user's prefix could cover another's.
    if not re.fullmatch(r"[a-z0-9]{1,32}", user):
        return PlainTextResponse("A name has 1 to 32 small letters or digits.", 401)
    claims = {
        "sub": user,
        "scope": "read prompt",
        "sessions": [f"{user}:*"],
        "agents": [AGENT],
        "exp": int(time.time()) + 300,
    }
    return JSONResponse({"token": jwt.encode(claims, SECRET, "HS256")})


app = Starlette(
    routes=[
        Route("/", lambda request: FileResponse(HERE / "index.html")),
        Route("/chat.js", lambda request: FileResponse(HERE / "chat.js")),
        Route("/settings", lambda request: JSONResponse({"url": RELAY_URL, "agent": AGENT})),
        Route("/token", token, methods=["POST"]),
        Mount("/client", StaticFiles(directory=HERE / "node_modules/acp-relay-client")),
    ]
)
