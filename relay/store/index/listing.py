"""A page of the list of sessions, each with its present state."""

import asyncio
import base64
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from relay.protocol.entries import Session
from relay.protocol.errors import RelayError, is_passing
from relay.protocol.names import can_match
from relay.store import Store
from relay.store.index.recency import Place

_EPOCH = datetime.fromtimestamp(0, UTC)
_LAST_MS = 253_402_300_799_999  # the year 9999; a bare entry's ID may be anything
_PLACE = re.compile(r"([0-9]{1,15}) (.+)")


async def list_sessions(
    store: Store, patterns: Sequence[str], limit: int, *, updated_after: int = 0, cursor: str = ""
) -> tuple[dict[str, Session], str | None]:
    """Sessions, last updated first, and the cursor of the next page."""
    found: dict[str, Session] = {}
    place = _place(cursor) if cursor else None
    patterns = list(filter(can_match, patterns))
    for _ in range(5):  # the index may still name sessions that have expired
        names, place = await store.index.page(
            patterns, limit - len(found), updated_after=updated_after, after=place
        )
        states = await asyncio.gather(*map(store.log.state, names), return_exceptions=True)
        gone = []
        for name, state in zip(names, states, strict=True):
            if isinstance(state, Session):
                found[name] = state
            elif not isinstance(state, RelayError) or is_passing(state):
                raise state
            elif state.code != "newer_format":
                gone.append(name)
        if gone:
            await store.index.remove(gone)
        if place is None or len(found) == limit:
            break
    return found, base64.urlsafe_b64encode(f"{place[0]} {place[1]}".encode()).decode() if place else None


def _place(cursor: str) -> Place:
    try:
        if match := _PLACE.fullmatch(base64.urlsafe_b64decode(cursor).decode()):
            return int(match[1]), match[2]
    except ValueError:
        pass
    raise RelayError("bad_request", "cursor must be the `next` of an earlier page")


def document(session: str, state: Session) -> dict[str, Any]:
    """A session as the HTTP API shows it."""
    return {
        "sessionId": session,
        "offset": int(state.tail),
        "running": state.turn > 0,
        "turn": state.turn if state.turn > 0 else None,
        "pending": [msgspec.Raw(frame) for frame in state.pending],
        "closed": state.closed,
        "updatedAt": timestamp(state.updated_ms),
        "expiresAt": None if state.expires_ms is None else timestamp(state.expires_ms),
    }


def timestamp(ms: int) -> str:
    moment = _EPOCH + timedelta(milliseconds=min(ms, _LAST_MS))
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
