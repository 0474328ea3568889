"""What an operator asks of Redis directly: all sessions, the largest, and one in detail."""

import asyncio
import heapq
from typing import Any

from relay.protocol.errors import RelayError, is_passing
from relay.store import Store, listing
from relay.store.health import footprint
from relay.store.index import Place


async def inspect(store: Store, session: str) -> dict[str, Any]:
    state, size = await store.log.state(session), await footprint(store, session)
    return listing.document(session, state) | {
        "agent": state.agent or None,
        "bare": state.bare,
        "waitingForWorker": state.waiting,
        "leaseHolder": size.holder or None,
        "deadlineSeconds": state.due_in,
        "entries": size.entries,
        "bytes": size.bytes,
    }


async def largest(store: Store, prefix: str, count: int) -> list[dict[str, Any]]:
    """This measures every session, a few at a time."""
    top: list[tuple[int, str]] = []
    place: Place | None = None
    while True:
        names, place = await store.index.page([prefix + "*"], 200, after=place)
        sizes = await asyncio.gather(*(footprint(store, name) for name in names))
        top = heapq.nlargest(
            count, {*top, *((size.bytes, name) for size, name in zip(sizes, names, strict=True))}
        )
        if place is None:
            break
    found = []
    for _, name in top:
        try:
            found.append(await inspect(store, name))
        except RelayError as error:
            if is_passing(error):
                raise
    return found
