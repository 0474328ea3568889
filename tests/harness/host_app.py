"""A web app with its own log-in, and the relay mounted in it."""

import time

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.routing import Mount

from relay import Grant, create_app


def plain_authorize(request):
    if (user := request.cookies.get("user")) is None:
        return None
    if user == "banned":
        raise HTTPException(402, "Pay first")
    if user == "mistake":
        return True
    expires_at = time.time() + float(request.cookies.get("seconds", 600))
    return Grant(scopes=["read", "prompt"], sessions=[f"{user}:*"], subject=user, expires_at=expires_at)


async def authorize(request):
    return plain_authorize(request)


app = Starlette(
    routes=[
        Mount("/relay", create_app(authorize=authorize)),
        Mount("/plain", create_app(authorize=plain_authorize)),
    ]
)
