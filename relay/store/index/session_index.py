"""The list of sessions, last updated first.

The outbox updates it as it publishes, about once a second, so its order is eventually consistent. Each
session that it gives is read afresh.
"""

import base64
import contextlib
import re
import time
from collections.abc import Sequence

import msgspec

from relay.protocol.errors import RelayError
from relay.protocol.names import can_match
from relay.protocol.reads.entries import Session
from relay.store.events import SessionExpired
from relay.store.install.install import Install
from relay.store.jobs import GRACE_SECONDS, Job
from relay.store.lifecycle.outbox import EventOutbox
from relay.store.lifecycle.stream import LifecycleStream, Publication
from relay.store.log.session_log import SessionLog
from relay.store.redis import scripts
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys, slot_of

_LIST = scripts.load("index.list", "no-writes")
_CURSOR = re.compile(r"([0-9]{1,15}) (.+)")
_MOST_ROUNDS = 5

Place = tuple[int, str]
"""A place in the list: a time in ms and a session."""


class SessionIndex:
    def __init__(
        self,
        connections: Connections,
        keys: Keys,
        install: Install,
        log: SessionLog,
        lifecycle: LifecycleStream,
        outbox: EventOutbox,
    ) -> None:
        self._connections, self._install, self._log = connections, install, log
        self._lifecycle, self._outbox = lifecycle, outbox
        self._by_time, self._by_name = keys.shared("updated"), keys.shared("names")
        self._slot = slot_of(self._by_time)

    async def page(
        self, patterns: Sequence[str], limit: int, *, updated_after: int = 0, cursor: str = ""
    ) -> tuple[dict[str, Session], str | None]:
        """The sessions that match, each with its present state, and the cursor of the next page."""
        found: dict[str, Session] = {}
        place = decode_cursor(cursor)
        for _ in range(_MOST_ROUNDS):  # The index may still name sessions that have expired.
            places, place = await self.places(
                patterns, limit - len(found), updated_after=updated_after, after=place
            )
            for name, state in (await self._log.states([name for _, name in places])).items():
                if isinstance(state, Session):
                    found[name] = state
                elif not is_unlisted(state):
                    raise state
                else:
                    self._outbox.run_soon("index", Job("unlist", name))
            if place is None or len(found) == limit:
                break
        return found, encode_cursor(place)

    async def places(
        self, patterns: Sequence[str], limit: int, *, updated_after: int = 0, after: Place | None = None
    ) -> tuple[list[Place], Place | None]:
        """The sessions that match, and the place to go on from if there may be more."""
        if self._install.archives:  # An empty list would say that the sessions are gone.
            await self._install.require_whole()
        found: list[Place] = []
        patterns = list(filter(can_match, patterns))
        while True:
            request = {
                "ids": [pattern for pattern in patterns if not pattern.endswith("*")],
                "prefixes": [pattern[:-1] for pattern in patterns if pattern.endswith("*")],
                "limit": limit - len(found),
                "updated_after": updated_after,
                **({"time": after[0], "name": after[1]} if after else {}),
            }
            command = ("EVALSHA", _LIST, 2, self._by_time, self._by_name, msgspec.msgpack.encode(request))
            [(names, times, *more)] = await self._connections.call("read", self._slot, command)
            found += zip(map(int, times), map(bytes.decode, names), strict=True)
            after = (int(float(more[0][1])), more[0][0].decode()) if more else None
            if after is None or len(found) == limit:
                return found, after

    async def oldest_update(self) -> int | None:
        """The time, in ms, of the last update of the session that has been idle longest."""
        [found] = await self._connections.call(
            "read", self._slot, ("ZRANGE", self._by_time, 0, 0, "WITHSCORES")
        )
        return int(float(found[1])) if found else None

    async def prune(self, job: Job) -> float | None:
        """Redis removes an expired session's keys without notice, so this job runs at their expiry."""
        return await self._remove_if_gone(job.session, has_expired=True)

    async def unlist(self, job: Job) -> None:
        """A listing has found the session missing. That is no proof of an expiry: a failover may be why."""
        await self._remove_if_gone(job.session, has_expired=False)

    async def _remove_if_gone(self, session: str, *, has_expired: bool) -> float | None:
        """For a session that still exists, returns the seconds until it expires."""
        try:
            return (await self._log.summary(session)).expires_in
        except RelayError as error:
            if error.code not in ("not_found", "deleted"):
                raise
            is_missing = error.code == "not_found"
        publication = Publication(removed=[session])
        if is_missing:  # The session may have had no expiry when it got its files.
            publication.schedule("archive", Job("files", session), int((time.time() + GRACE_SECONDS) * 1000))
        if is_missing and has_expired:
            publication.add_event(session, SessionExpired())
        await self._lifecycle.publish(publication)
        return None


def is_unlisted(error: RelayError) -> bool:
    """Whether the error of reading a session means that the list leaves it out, as it does a deleted one."""
    return error.code in ("not_found", "deleted", "newer_format")


def encode_cursor(place: Place | None) -> str | None:
    return base64.urlsafe_b64encode(f"{place[0]} {place[1]}".encode()).decode() if place else None


def decode_cursor(cursor: str) -> Place | None:
    if not cursor:
        return None
    with contextlib.suppress(ValueError):
        if match := _CURSOR.fullmatch(base64.urlsafe_b64decode(cursor).decode()):
            return int(match[1]), match[2]
    raise RelayError("bad_request", "cursor must be the `next` of an earlier page")
