"""What people write themselves: sse-starlette, with one blocking XREAD for each reader."""

import os

from redis.asyncio import Redis
from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.routing import Route

redis = Redis.from_url(
    os.environ["REDIS_URL"], protocol=2, decode_responses=True, socket_timeout=None, max_connections=20_000
)


async def events(request):
    async def follow(key, after):
        while True:
            for _, entries in await redis.xread({key: after}, count=1000, block=15_000):
                for after, fields in entries:
                    yield {"id": after, "data": fields["frame"]}

    after = request.headers.get("last-event-id", "0")
    return EventSourceResponse(follow(request.path_params["session"], after), ping=15, sep="\n")


app = Starlette(routes=[Route("/events/{session}", events)])
