"""The native routes for talking back."""

from msgspec import Raw
from starlette.responses import Response
from starlette.types import ASGIApp

from relay.protocol import batches, jsontext
from relay.protocol.errors import RelayError
from relay.protocol.offsets import MAX_OFFSET
from relay.protocol.reading import OneTurn, Reading
from relay.server import talk
from relay.server.answers import json_response
from relay.server.routes import parameters
from relay.server.routes.calls import Call
from relay.server.routes.native import NATIVE
from relay.server.streaming.reader import Reader
from relay.store.index import listing


async def create(call: Call) -> Response:
    body = await _body(call, "sessionId", "agent")
    # Anything but a string comes out empty, which is no name either.
    session, agent = (jsontext.string(body[n]) or "" if n in body else None for n in ("sessionId", "agent"))
    name = await talk.create(call, session, agent)
    return json_response(listing.document(name, await call.replica.store.log.state(name)), 201)


async def prompt(call: Call) -> ASGIApp:
    body = await _body(call, "prompt")
    resumed = parameters.last_event_id(call)
    if streams := b"text/event-stream" in call.headers.get(b"accept", b""):
        talk.require_stream(call)
    ack = await talk.prompt(
        call, body.get("prompt"), parameters.idempotency_key(call, b"prompt", await call.body())
    )
    if not streams:
        return json_response({"turn": ack.turn, "offset": ack.offset}, 202)
    # SSE libraries resume by repeating the request.
    cursor = resumed if ack.replayed and resumed else 0
    reading = Reading(cursor, "idle" if cursor else "turn", only=OneTurn(ack.turn or 0, ack.after))
    return Reader(call, reading, NATIVE, heartbeat=call.replica.settings.heartbeat)


async def cancel(call: Call) -> Response:
    turn = bytes((await _body(call, "turn")).get("turn", b""))
    if turn and not (turn.isdigit() and len(turn) < 17 and 0 < int(turn) <= MAX_OFFSET):
        raise RelayError("bad_request", '"turn" must be the number that the prompt was answered with')
    ack = await talk.cancel(call, int(turn) if turn else None)
    return json_response({"offset": ack.offset}, 202)


async def reply(call: Call) -> Response:
    body = await _body(call, "id", "result")
    ack = await talk.reply(call, body.get("id"), body.get("result"))
    return json_response({"offset": ack.offset})


async def _body(call: Call, *known: str) -> dict[str, Raw]:
    body = batches.parse_object(await call.body(), call.replica.limits.depth)
    if unknown := body.keys() - known:
        raise RelayError("bad_request", f"the body takes {' and '.join(known)}, not {min(unknown)[:40]!r}")
    return body
