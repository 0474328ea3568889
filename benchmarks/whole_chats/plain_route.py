"""The floor: a Starlette route that streams the AI SDK's chunks, checks no token and keeps nothing."""

import json

from starlette.applications import Starlette
from starlette.responses import StreamingResponse
from starlette.routing import Route

from benchmarks.whole_chats.model import generate


def _event(**chunk):
    return f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n"


async def chat(request):
    prompt = (await request.json())["messages"][-1]["parts"][0]["text"]

    async def events():
        yield _event(type="start") + _event(type="text-start", id="0")
        async for token in generate(prompt):
            yield _event(type="text-delta", id="0", delta=token)
        yield _event(type="text-end", id="0") + _event(type="finish") + "data: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


app = Starlette(routes=[Route("/api/chat", chat, methods=["POST"])])
