"""The routes that append frames: to one session, or to many for a `Publisher` or a worker."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated

from msgspec import Meta, Struct
from starlette.responses import Response

from relay.protocol import jsontext, subjects
from relay.protocol.errors import RelayError, status
from relay.protocol.schema import Offset, Turn, doc
from relay.protocol.turns import MarkedFrame
from relay.protocol.writes import batches
from relay.protocol.writes.appends import Ack, Writer
from relay.protocol.writes.batched_appends import Append, AppendResult, AppendResults, Appends, parse_appends
from relay.server.responses import FAILED, json_response
from relay.server.routes import parameters, schemas, work
from relay.server.routes.calls import Call
from relay.server.routes.parameters import IDEMPOTENCY_KEY
from relay.server.routes.router import JSON, WRITE_ERRORS, Returns, Router

logger = logging.getLogger("relay.request")
router = Router()

_Frames = list[MarkedFrame]
_Store = Callable[[Append, _Frames, Writer], Awaitable[Ack]]


class AppendQuery(Struct):
    turn: Annotated[Turn | None, doc("Append only while this turn runs.")] = None


class Appended(Struct):
    offset: Annotated[Offset, doc("The session's last offset.")]
    count: Annotated[int, Meta(ge=0), doc("Frames in the request.")]
    turn: Annotated[Offset | None, doc("The turn that runs after the append, if one does.")]
    cancelled: Annotated[bool, doc("Whether a client has cancelled that turn.")]


@router.route(
    "POST",
    "/v1/sessions/{id}/frames",
    "publish",
    id="appendFrames",
    tag="Publishing",
    summary="Append frames",
    description=(
        "Stores all of the frames or none, and makes the session if need be. An empty body stores nothing "
        "and moves a running turn's deadline. `Content-Type` is ignored. A prompt, cancel or answer that a "
        "worker or another writer would act on needs the `prompt` scope too, and a `_meta.relay.sub` that is "
        "not the token's own needs `admin`."
    ),
    parameters=IDEMPOTENCY_KEY,
    content={
        JSON: schemas.Frames,
        "application/jsonl": Annotated[
            str, doc("One frame a line."), Meta(examples=[schemas.EXAMPLE_FRAME + "\n"])
        ],
    },
    example=jsontext.loads(schemas.EXAMPLE_FRAME),
    responses={200: Returns("The frames are stored.", {JSON: Appended})},
    errors=(
        *WRITE_ERRORS,
        "invalid_frame",
        "too_large",
        "turn_ended",
        "lease_held",
        "closed",
        "key_reused",
        "redis_full",
    ),
)
async def append(call: Call, query: AppendQuery) -> Response:
    replica, body = call.replica, await call.body()
    frames = await call.work_on_body(
        batches.parse_body, body, replica.limits, replica.settings.max_batch_frames
    )
    if subjects.may_name_any(body):
        await call.parse(lambda _: _require_own_subject(call, frames))
    idempotency = parameters.idempotency_key(call, b"frames", body)
    storing = call.sessions.append(call.session, frames, query.turn, None, idempotency)
    ack = await _counted(call, storing, len(frames), len(body))
    return json_response(Appended(ack.offset, len(frames), ack.turn, ack.cancelled))


_EXAMPLE = {"appends": [{"sessionId": "demo", "writer": "5f0c7a", "number": 1, "frames": []}]}
_RESULTS = {200: Returns("The result of each append, which may be a refusal.", {JSON: AppendResults})}
_NUMBERING = (
    "Each append stores all of its frames or none. The log skips the frames of a `writer` whose numbers it "
    "has already, so an append can be repeated safely."
)


@router.route(
    "POST",
    "/v1/work/{agent}/frames",
    "work",
    id="appendAsWorker",
    tag="Working",
    summary="Claim turns, append to them and renew their leases",
    description=_NUMBERING + " The first append that names a waiting turn claims it.",
    parameters=work.WORKER,
    content={JSON: Appends},
    example=_EXAMPLE,
    responses=_RESULTS,
    errors=("too_large", "invalid_frame"),
)
async def append_as_worker(call: Call) -> Response:
    work.identity_of(call)  # A caller that may not serve the pool is refused before its body is read.
    request, batches_of_frames = await call.parse(_parse_all, call)
    service = work.service_of(call, hosts=request.hosts)

    def store(each: Append, frames: _Frames, writer: Writer) -> Awaitable[Ack]:
        return service.append(each.session_id, frames, turn=each.turn, writer=writer)

    return await _append_all(call, request, batches_of_frames, store)


@router.route(
    "POST",
    "/v1/frames",
    "publish",
    id="appendToMany",
    tag="Publishing",
    summary="Append numbered frames to many sessions",
    description=_NUMBERING
    + " `Publisher` uses this route. The rules on scopes are those of a single append.",
    content={JSON: Appends},
    example=_EXAMPLE,
    responses=_RESULTS,
    errors=("too_large", "invalid_frame"),
)
async def append_to_many(call: Call) -> Response:
    request, batches_of_frames = await call.parse(_parse_all, call)
    sessions = call.sessions

    async def store(each: Append, frames: _Frames, writer: Writer) -> Ack:
        if each.suspend or each.resume_token:
            raise RelayError("bad_request", "only a worker can suspend a turn, or resume one")
        return await sessions.append(each.session_id, frames, each.turn, writer, None)

    return await _append_all(call, request, batches_of_frames, store)


def _parse_all(body: bytes, call: Call) -> tuple[Appends, list[_Frames | RelayError]]:
    """The request, and for each append its frames or the reason to refuse it."""
    request, most = parse_appends(body), call.replica.settings.max_batch_frames
    parsed: list[_Frames | RelayError] = []
    may_name_subjects, count = subjects.may_name_any(body), 0
    for each in request.appends:
        try:
            frames = each.parse_frames(call.replica.limits, most)
            if may_name_subjects:
                _require_own_subject(call, frames)
        except Exception as error:
            parsed.append(_as_refusal(call, each, error))
            continue
        parsed.append(frames)
        if (count := count + len(frames)) > most:
            raise RelayError("too_large", f"the body has more than {most} frames (--max-batch-frames)")
    return request, parsed


async def _append_all(
    call: Call, request: Appends, parsed: list[_Frames | RelayError], store: _Store
) -> Response:
    lease = call.replica.settings.lease

    def refuse(each: Append, error: RelayError) -> AppendResult:
        call.note_refusal(error, each.session_id[:200])
        return AppendResult.refusal(error)

    async def append_one(each: Append, frames: _Frames | RelayError) -> AppendResult:
        if isinstance(frames, RelayError):
            return refuse(each, frames)
        try:
            storing = store(each, frames, each.as_writer(request.name, lease))
            return AppendResult.of(await _counted(call, storing, len(frames), len(each.frames)))
        except Exception as error:
            return refuse(each, _as_refusal(call, each, error))

    results = asyncio.gather(*map(append_one, request.appends, parsed))
    # Once each append has queued its command for Redis, they need not wait for other requests to join them.
    asyncio.get_running_loop().call_soon(call.replica.store.log.send_gathered)
    return json_response(AppendResults(await results))


def _as_refusal(call: Call, append: Append, error: Exception) -> RelayError:
    """One request carries the turns of many users, so an unexpected error must fail only its own append."""
    if isinstance(error, RelayError):
        return error
    facts = {"request_id": call.request_id, "session": append.session_id[:200]}
    logger.error("An append failed", exc_info=error, extra={"facts": facts})
    return FAILED


async def _counted(call: Call, storing: Awaitable[Ack], frames: int, size: int) -> Ack:
    metrics = call.replica.metrics
    try:
        ack = await storing
    except RelayError as error:
        if status(error) >= 500:
            metrics.append_failures.inc()
        raise
    if not (ack.replayed or ack.expected):
        metrics.appends += 1
        metrics.frames_in += frames
        metrics.bytes_in += size
    return ack


def _require_own_subject(call: Call, frames: Sequence[MarkedFrame]) -> None:
    for number, frame in enumerate(() if "admin" in call.grant.scopes else frames, 1):
        if subjects.names_another(frame.data, call.grant.subject):
            detail = f"frame {number}: a _meta.relay.sub that is not the token's own needs the admin scope"
            raise RelayError("forbidden", detail)
