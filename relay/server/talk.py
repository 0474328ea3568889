"""Talking back: create a session, prompt, cancel and reply. Both dialects' routes come here.

Values from a client stay masked JSON text (see protocol/jsontext.py), so they are stored as they were sent.
"""

import functools
import secrets
import uuid
from typing import Any

import msgspec
from msgspec import Raw

from relay.protocol import frames, jsontext
from relay.protocol.appends import Ack
from relay.protocol.errors import RelayError
from relay.protocol.names import check_name
from relay.protocol.requests import check_prompt, check_reply
from relay.protocol.turns import MarkedFrame
from relay.server.access import grants
from relay.server.routes.calls import Call
from relay.store import quotas
from relay.store.log.append.writes import ANY_TURN, IdempotencyKey, refusal
from relay.store.queue.tickets import Queue


async def create(call: Call, session: object, agent: object) -> str:
    """An empty session. A generated id falls under the caller's first prefix."""
    if session is None:
        prefix = next((pattern[:-1] for pattern in call.grant.sessions if pattern.endswith("*")), None)
        if prefix is None:
            raise RelayError("forbidden", "to make an id, the credential must cover a prefix, such as user:*")
        session = prefix + uuid.uuid4().hex
    name = call.enter(session)
    pool = None if agent is None else check_name(agent, "an agent's name")
    if pool:
        grants.require_agent(call.grant, pool)
    await call.replica.store.writes.create(name, pool)
    return name


async def prompt(
    call: Call, content: Raw | None, idempotency: IdempotencyKey | None, meta: dict[str, Raw] | None = None
) -> Ack:
    store, settings = call.replica.store, call.replica.settings
    prompt_id = "prompt-" + secrets.token_hex(8)
    params = {"sessionId": call.session, "prompt": check_prompt(content), **_meta(call, meta)}
    frame = _frame(call, {"id": prompt_id, "method": "session/prompt", "params": params})
    state = await store.log.state(call.session)
    if state.agent:
        grants.require_agent(call.grant, state.agent)
    # A repeat is answered, and a prompt that would be refused is, before anything is counted or queued.
    if idempotency or state.turn > 0 or state.closed or state.bare:
        try:
            return await store.writes.prompt(call.session, frame, idempotency, only_replay=True)
        except RelayError as error:
            if error.code != "turn_running" or state.turn > 0:
                raise
    if call.grant.subject is not None:
        uses, wait = await quotas.count(store, "prompts", jsontext.dumps(call.grant.subject), 60)
        if uses > (most := settings.max_prompts_per_minute):
            detail = f"more than {most} prompts in a minute (--max-prompts-per-minute)"
            raise RelayError("rate_limited", detail, retry_after=wait)
    append = functools.partial(store.writes.prompt, call.session, frame, idempotency)
    if not state.agent:
        return await append()
    return await Queue(store, settings, state.agent).submit(call.session, frame.key, append)


def require_stream(call: Call) -> None:
    """Comes before the prompt, since a caller whose stream is refused would not know that it runs."""
    if refused := call.replica.readers.refusal(call.grant.subject):
        raise RelayError("overloaded", refused.detail)


async def cancel(call: Call, turn: int | None) -> Ack:
    if call.grant.agents is not None and (agent := (await call.replica.store.log.state(call.session)).agent):
        grants.require_agent(call.grant, agent)
    frame = _frame(call, {"method": "session/cancel", "params": {"sessionId": call.session, **_meta(call)}})
    return await call.replica.store.writes.cancel(call.session, frame, turn or ANY_TURN)


async def reply(call: Call, request_id: Raw | None, result: Raw | None) -> Ack:
    if request_id is None or bytes(request_id)[:1] in b"[{tf" or result is None or bytes(result)[:1] != b"{":
        raise RelayError("bad_request", 'a reply has the request\'s "id" and a "result" that is an object')
    members: dict[str, Any] = jsontext.members(result)
    meta = {
        name: value for name, value in jsontext.members(members.pop("_meta", b"")).items() if name != "relay"
    }
    frame = _frame(call, {"id": request_id, "result": {**members, **_meta(call, meta)}})
    state = await call.replica.store.log.state(call.session)
    if state.agent:
        grants.require_agent(call.grant, state.agent)
    if state.bare:
        raise refusal("bare_session", call.session)
    key = frames.request_key(frame.data)
    asked = (text for text in state.pending if frames.request_key(text) == key)
    if (request := next(asked, None)) is None:
        raise refusal("not_pending", call.session)
    check_reply(request, members)
    return await call.replica.store.writes.reply(call.session, frame, state.turn if state.turn > 0 else None)


def _meta(call: Call, others: dict[str, Raw] | None = None) -> dict[str, Any]:
    """Who is speaking. Only the credential says so, never the body."""
    subject = call.grant.subject
    meta = {**(others or {}), **({} if subject is None else {"relay": {"sub": Raw(jsontext.dumps(subject))}})}
    return {"_meta": meta} if meta else {}


def _frame(call: Call, fields: dict[str, Any]) -> MarkedFrame:
    return frames.parse(
        jsontext.unmask(msgspec.json.encode({"jsonrpc": "2.0", **fields})), call.replica.limits
    )
