"""Erasing every session under a prefix, in calls of a bounded length.

An erasure has four stages, and a cursor carries its place from one call to the next:

1. `delete` goes through Redis's keys, and deletes each session.
2. `check` does the same again, until a whole pass finds no session that the bucket still has objects of.
3. `rewrite` has the embedded Redis write its append-only file anew, since the old one has every frame.
4. `rewriting` waits for that.

No stage keeps anything outside the cursor, so starting again from the first is always safe.
"""

import asyncio
import base64
import hashlib
import time
from collections.abc import Awaitable, Callable
from typing import Annotated, Literal, NamedTuple

import msgspec

from relay.protocol import names
from relay.protocol.errors import RelayError
from relay.store.archive.unrestored import Unrestored
from relay.store.install.install import Install
from relay.store.portability.prefixes import FoundKey, Prefixes
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys, slot_of
from relay.store.redis.link import parse_info

_AT_ONCE = 100
_POLL_SECONDS = 0.1
_IDLE_SHARE = 4  # While it waits for the bucket, it pauses this many times as long as it searches.
_SIDE_KEYS = ("once", "reader")

Delete = Callable[[str], Awaitable[None]]
_Count = Annotated[int, msgspec.Meta(ge=0)]


class ErasureStep(NamedTuple):
    deleted: int
    """The sessions that this call has deleted."""
    archived: int
    """The deleted sessions that the bucket still had objects of, at the last count."""
    next: str | None
    """The cursor to go on with, or None if the erasure is complete."""


class _Place(msgspec.Struct, array_like=True):
    digest: str
    stage: Literal["delete", "check", "rewrite", "rewriting", "done"] = "delete"
    shard: _Count = 0
    cursor: Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,20}$")] = "0"
    counted: _Count = 0
    """The sessions with objects in the bucket that this pass has met so far."""
    archived: _Count = 0


class Eraser:
    def __init__(
        self,
        connections: Connections,
        keys: Keys,
        prefixes: Prefixes,
        install: Install,
        unrestored: Unrestored,
        *,
        is_embedded: bool,
    ) -> None:
        self._connections, self._keys, self._prefixes = connections, keys, prefixes
        self._install, self._unrestored, self._is_embedded = install, unrestored, is_embedded

    async def erase(self, prefix: str, cursor: str, seconds: float, delete: Delete) -> ErasureStep:
        """Go on for about `seconds` with the sessions under `prefix`."""
        await self._install.require_whole()  # An empty Redis would say that nothing is left.
        deadline, deleted = time.monotonic() + seconds, 0
        slots, digest = await self._shards(prefix)
        place = _decode(cursor) if cursor else _Place(digest)
        if place.digest != digest or place.shard >= len(slots):
            place = _Place(digest)
        pass_started = time.monotonic()
        while place.stage != "done":
            if place.stage in ("rewrite", "rewriting"):
                await self._rewrite(place)
            else:
                keys, following = await self._prefixes.scan(prefix, slots[place.shard], int(place.cursor))
                deleted += await self._erase_keys(keys, place, delete)
                place.shard, place.cursor = place.shard + (following == 0), str(following)
            if place.shard == len(slots):
                slots, digest = await self._shards(prefix)
                was_check, place = place.stage == "check", self._after_pass(place, digest)
                if was_check and place.archived:
                    pause = _POLL_SECONDS + _IDLE_SHARE * (time.monotonic() - pass_started)
                    await asyncio.sleep(min(pause, deadline - time.monotonic()))
                pass_started = time.monotonic()
            if time.monotonic() >= deadline:
                break
        if place.stage == "done" and self._install.archives:
            await self._unrestored.require_none(f"{prefix}*", "erasure")
        return ErasureStep(deleted, place.archived, None if place.stage == "done" else _encode(place))

    async def _shards(self, prefix: str) -> tuple[list[int], str]:
        """A cursor of another erasure, or from before a failover, would pass over keys."""
        slots, digest = await self._prefixes.shards()
        return slots, hashlib.sha256(repr([digest, prefix]).encode()).hexdigest()[:12]

    def _after_pass(self, place: _Place, digest: str) -> _Place:
        if place.stage == "delete":  # This pass counts a session once for each key, so its count is dropped.
            return _Place(digest, "check")
        if place.counted or place.digest != digest:
            return _Place(digest, "check", archived=place.counted)
        return _Place(digest, "rewrite" if self._is_embedded else "done")

    async def _erase_keys(self, keys: list[FoundKey], place: _Place, delete: Delete) -> int:
        """Returns the number of sessions that it has deleted."""
        sessions, others = dict[str, None](), list[bytes]()
        for key in keys:
            if key.kind in ("log", "state") and names.is_name(key.session):
                sessions[key.session] = None
            elif key.kind == "log" or key.kind in _SIDE_KEYS:  # An idempotency record can hold an answer.
                others.append(key.key)
        await asyncio.gather(
            *(self._connections.call("write", slot_of(key), ("UNLINK", key)) for key in others)
        )
        deleted, waiting = 0, list(sessions)
        for start in range(0, len(waiting), _AT_ONCE):
            batch = (self._erase_session(session, delete) for session in waiting[start : start + _AT_ONCE])
            for outcome in await asyncio.gather(*batch, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome
                deleted, place.counted = deleted + outcome[0], place.counted + outcome[1]
        return deleted

    async def _erase_session(self, session: str, delete: Delete) -> tuple[bool, bool]:
        """Returns whether it has deleted the session, and whether the bucket may still have its objects."""
        keys, call = self._keys.session(session), self._connections.call
        reads = ("HEXISTS", keys.state, "deleted"), ("PTTL", keys.state), ("EXISTS", keys.log)
        is_deleted, ttl, has_log = await call("read", keys.slot, *reads)
        if is_deleted:
            if has_log:  # A plain XADD does not look at the tombstone.
                await call("write", keys.slot, ("UNLINK", keys.log), durable=True)
            # A tombstone gets its expiry once the bucket has nothing more of the session.
            return False, ttl == -1
        try:
            await delete(session)
        except RelayError as error:
            if error.code not in ("deleted", "not_found"):
                raise
            return False, error.code == "deleted" and self._install.archives
        return True, self._install.archives

    async def _rewrite(self, place: _Place) -> None:
        """A rewrite that is running already may have begun before the deletes, and so does not count."""
        [info] = await self._connections.call("read", 0, ("INFO", "persistence"))
        facts = parse_info(info)
        if "1" in (facts["aof_rewrite_in_progress"], facts["aof_rewrite_scheduled"]):
            await asyncio.sleep(_POLL_SECONDS / 4)
        elif place.stage == "rewrite":
            try:
                await self._connections.call("read", 0, ("BGREWRITEAOF",))
            except RelayError as error:
                if "already in progress" not in error.detail:  # That one has begun since the deletes.
                    raise
            place.stage = "rewriting"
        elif facts["aof_last_bgrewrite_status"] != "ok":
            detail = "the embedded Redis cannot write its file anew, and the old one has the deleted sessions"
            raise RelayError("unavailable", f"{detail}. Check the data folder's disk")
        else:
            place.stage = "done"


def _encode(place: _Place) -> str:
    return base64.urlsafe_b64encode(msgspec.msgpack.encode(place)).decode().rstrip("=")


def _decode(cursor: str) -> _Place:
    try:
        return msgspec.msgpack.decode(base64.urlsafe_b64decode(cursor + "=="), type=_Place)
    except ValueError:
        raise RelayError("bad_request", "cursor must be the `next` of an earlier answer") from None
