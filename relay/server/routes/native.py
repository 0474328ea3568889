"""GET /v1/sessions/{id}/events: the native stream."""

import re
from typing import get_args

from starlette.responses import Response
from starlette.types import ASGIApp

from relay.dialects.native import Native, retry
from relay.protocol.errors import RelayError, is_passing
from relay.protocol.reading import Reading, Retry, Until
from relay.server.routes import calls, parameters
from relay.server.routes.calls import Call
from relay.server.streaming.reader import Reader

MAX_WAIT_SECONDS = 86_400
MAX_LAST_TURNS = 1000

NATIVE = Native()
_GZIP = re.compile(rb"(?:^|,)\s*gzip\s*(?:,|$|;\s*q=(?:1|0\.\d*[1-9]))", re.IGNORECASE)


async def events(call: Call) -> ASGIApp:
    after = None if call.query("after") == "now" else parameters.cursor(call, "after") or 0
    resumed = parameters.last_event_id(call)
    until: Until = parameters.choice(call, "until", get_args(Until), "closed")
    last = parameters.whole_number(call, "last", 1, MAX_LAST_TURNS)
    before = parameters.cursor(call, "before")
    if (last and after != 0) or (before is not None and after is None):
        raise RelayError("bad_request", "last cannot go with after, nor before with after=now")
    compact = parameters.choice(call, "compact", ("true", "false"), "false") == "true"
    history_only = until == "now" or before is not None
    return Reader(
        call,
        # The header wins, since a browser reconnects with the URL that it started with.
        Reading(after if resumed is None else resumed, until, before=before, compact=compact),
        NATIVE,
        heartbeat=call.replica.settings.heartbeat,
        wait=parameters.seconds(call, "wait", MAX_WAIT_SECONDS),
        last=last if resumed is None else None,
        resumed=resumed is not None,
        # A stream that can go live is never compressed: every reader would need its own bytes.
        gzip=history_only and bool(_GZIP.search(call.headers.get(b"accept-encoding", b""))),
    )


def refuse(call: Call, error: RelayError) -> ASGIApp:
    """EventSource takes any status but 200 as final, so a passing trouble must not get one."""
    if not is_passing(error):
        return calls.refuse(call, error)
    body = retry(Retry(error.code, error.detail))
    return Response(body, headers={"Cache-Control": "no-store"}, media_type="text/event-stream")
