"""The routes that show the pools of workers."""

import asyncio
from typing import Annotated

import msgspec
from msgspec import Struct
from starlette.responses import Response

from relay.protocol.errors import RelayError
from relay.protocol.names import check_name
from relay.protocol.options import Offer
from relay.protocol.schema import (
    JsonObject,
    Name,
    doc,
)
from relay.server.responses import json_response
from relay.server.routes.calls import Call
from relay.server.routes.router import (
    JSON,
    Returns,
    Router,
)
from relay.services import grants
from relay.store import for_each_pool

_STARTING_SECONDS, _STARTING_POLLS = 2.0, 10
_MOST_NAMED = 20

router = Router()


class Pool(Struct, rename="camel"):
    name: Name
    workers: Annotated[int, doc("Those that take prompts now.")]
    probed: Annotated[bool, doc("Whether a worker has said what the pool offers.")]
    options: Annotated[list[JsonObject], doc("ACP config options, with the values that a client may choose.")]
    commands: Annotated[list[JsonObject], doc("ACP slash commands.")]
    prompt_capabilities: dict[str, bool]


class PoolList(Struct):
    agents: list[Pool]


@router.route(
    "GET",
    "/v1/agents",
    "read",
    id="listAgents",
    tag="Reading",
    summary="List the pools of workers",
    responses={
        200: Returns(
            "Those that have had a worker and that the credential covers, by name.", {JSON: PoolList}
        )
    },
    errors=["unavailable"],
)
async def index(call: Call) -> Response:
    names = await usable_pools(call)
    return json_response(PoolList(await for_each_pool(names, lambda name: _document(call, name))))


@router.route(
    "GET",
    "/v1/agents/{agent}",
    "read",
    id="getAgent",
    tag="Reading",
    summary="Show what a pool offers",
    responses={200: Returns("The pool.", {JSON: Pool})},
    errors=(("not_found", "no worker has served it"), "unavailable"),
)
async def show(call: Call) -> Response:
    name = check_name(call.scope["path_params"]["agent"], "an agent's name")
    grants.require_agent(call.grant, name)
    if warning := await unserved(call, name):
        raise RelayError("not_found", warning)
    return json_response(await _document(call, name))


async def unserved(call: Call, name: str) -> str | None:
    return (
        None
        if await call.replica.store.queue.pools.is_known(name)
        else f"no worker has served the pool {name!r}"
    )


async def require_served(call: Call, name: str) -> None:
    """Raises `unknown_pool` for what is likely a mistyped name. It waits for a worker that starts."""
    queue = call.replica.store.queue
    for _ in range(_STARTING_POLLS):
        # A worker that is alive counts even if a failover has lost the note of its pool.
        if (
            name in queue.pools.declared
            or await queue.pools.is_known(name)
            or await queue.count_workers(name)
        ):
            return
        await asyncio.sleep(_STARTING_SECONDS / _STARTING_POLLS)
    names = await usable_pools(call)
    listed = ", ".join(names[:_MOST_NAMED]) + (" and others" if len(names) > _MOST_NAMED else "")
    advice = "Start a worker for it, or declare it with `relay serve --pool` if it is scaled to zero"
    others = f"The pools are: {listed}" if names else "There is no pool yet"
    raise RelayError("unknown_pool", f"no worker has served the pool {name!r}. {others}. {advice}")


async def usable_pools(call: Call) -> list[str]:
    pools, covered = call.replica.store.queue.pools, call.grant.agents
    if covered is None:
        return sorted(await pools.known())
    return [name for name in sorted(set(covered)) if await pools.is_known(name)]


async def _document(call: Call, name: str) -> Pool:
    store = call.replica.store
    offer, workers = await asyncio.gather(store.queue.pools.offer(name), store.queue.count_workers(name))
    return Pool(name, workers, offer is not None, **msgspec.structs.asdict(offer or Offer()))
