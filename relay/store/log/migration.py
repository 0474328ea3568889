"""Bringing sessions up to the storage format, and to the install's policy. Doing it twice does no harm.

This is the only code that knows format 1, which versions 0.1 and 0.2 wrote. migration.lua has what differs.
"""

import asyncio
from collections.abc import Sequence

import msgspec

from relay.protocol import frames, turns
from relay.store.install.install import Install
from relay.store.install.policy import Policy
from relay.store.jobs import GRACE_SECONDS, Job
from relay.store.lifecycle.stream import LifecycleStream, Publication
from relay.store.log.backwards import is_scripted
from relay.store.redis import scripts
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys, slot_of

_MIGRATE = scripts.load("log.migration", "allow-oom")

_OPENING_ENTRIES = 8  # A session's first prompt is looked for among this many entries.
_AT_ONCE = 500
_CENTURY_MS = 100 * 365 * 86_400_000
_LASTING_KEYS = ("updated", "names", "lineage", "totals")
_UNUSED_KEYS = ("retentions", "changes", "due", "ended", "counted")


class Upgrade(msgspec.Struct):
    """What an upgrade makes of a session."""

    is_needed: bool
    is_older: bool = False
    """Whether the session is of an older storage format."""
    is_deleted: bool = False
    is_shortened: bool = False
    needs_waking: bool = False
    lacks_document: bool = False
    now_ms: int = 0
    updated_ms: int = 0
    expires_ms: int | None = None
    archived_first: int | None = None
    """Its first offset, if it has objects in the bucket."""
    unarchived_ms: int | None = None
    """No frame that is only in Redis is older than this."""


class Migration:
    def __init__(
        self, connections: Connections, keys: Keys, install: Install, lifecycle: LifecycleStream
    ) -> None:
        self._connections, self._keys, self._install, self._lifecycle = connections, keys, install, lifecycle

    async def migrate(self, session: str) -> None:
        """Upgrade a session that has just been found to be of an older format."""
        await self._install.require_migration()
        await self.upgrade([session], self._install.policy)

    async def preview(self, sessions: Sequence[str], policy: Policy) -> dict[str, Upgrade]:
        """What `upgrade` would do to each session that needs it."""
        found = await asyncio.gather(*(self._call(session, policy, dry_run=True) for session in sessions))
        return {session: each for session, each in zip(sessions, found, strict=True) if each.is_needed}

    async def upgrade(self, sessions: Sequence[str], policy: Policy) -> int:
        """Upgrade the sessions, and return how many needed it."""
        if not (upgrades := await self.preview(sessions, policy)):
            return 0
        # The jobs come first, since a session that has been upgraded is not looked at again.
        publication = Publication()
        for session, upgrade in upgrades.items():
            _add_jobs(publication, session, upgrade)
        await self._lifecycle.publish(publication)

        late = Publication()

        async def apply(session: str) -> None:
            title = await self._first_prompt_title(session) if upgrades[session].lacks_document else None
            done = await self._call(session, policy, dry_run=False, prompt_title=title)
            if done.needs_waking:  # A writer of format 1 may have begun a turn since the preview.
                late.schedule("sessions", Job("wake", session), done.now_ms)

        await asyncio.gather(*map(apply, upgrades))
        if late.jobs:
            await self._lifecycle.publish(late)
        return len(upgrades)

    async def migrate_shared_keys(self) -> None:
        shared, call = self._keys.shared, self._connections.call
        old, new, slot = shared("chores"), shared("jobs:archive"), slot_of(shared("chores"))
        while found := (await call("read", slot, ("ZRANGE", old, 0, _AT_ONCE - 1, "WITHSCORES")))[0]:
            # In format 1, a job to erase a session also had a time. The job means the same without it.
            jobs = [b" ".join(job.split()[:2]) if job.startswith(b"erase ") else job for job in found[::2]]
            pairs = [word for pair in zip(found[1::2], jobs, strict=True) for word in pair]
            await call("read", slot, ("ZADD", new, "LT", *pairs), ("ZREM", old, *found[::2]), durable=True)
        lasting = [("PERSIST", shared(name)) for name in _LASTING_KEYS]
        # A writer of format 1 that was left running would take sessions older than this off the list.
        fence = ("HSET", shared("totals"), "retention", _CENTURY_MS)
        await call("read", slot, *lasting, fence, ("UNLINK", *map(shared, _UNUSED_KEYS)), durable=True)

    async def has_older_writer(self) -> bool:
        """Whether a writer of format 1 is at work, which shows as an expiry on the list of sessions.

        Such a writer may also have made sessions that have an expiry.
        """
        key = self._keys.shared("updated")
        return bool((await self._connections.call("read", slot_of(key), ("PTTL", key)))[0] > 0)

    async def _first_prompt_title(self, session: str) -> str | None:
        keys = self._keys.session(session)
        [entries] = await self._connections.call(
            "bulk", keys.slot, ("XRANGE", keys.log, "-", "+", "COUNT", _OPENING_ENTRIES)
        )
        scripted = [fields for _, fields in entries if is_scripted(fields)]
        prompts = [fields[1] for fields in scripted if fields[7] == turns.PROMPT]
        if not prompts or scripted[0][3] != b"0":  # The log's start has been trimmed.
            return None
        note = frames.parse(prompts[0], frames.NO_LIMITS).note
        return note.title if note else None

    async def _call(
        self, session: str, policy: Policy, *, dry_run: bool, prompt_title: str | None = None
    ) -> Upgrade:
        keys = self._keys.session(session)
        request = {
            "version": policy.current.version,
            "revisions": policy.revisions,
            "archives": self._install.archives,
            "channel": keys.live.decode(),
            "dry_run": dry_run,
            "prompt_title": prompt_title,
        }
        command = ("EVALSHA", _MIGRATE, 2, keys.log, keys.state, msgspec.msgpack.encode(request))
        [reply] = await self._connections.call("write", keys.slot, command, durable=not dry_run)
        return msgspec.msgpack.decode(reply, type=Upgrade)


def _add_jobs(publication: Publication, session: str, upgrade: Upgrade) -> None:
    if upgrade.expires_ms:
        publication.schedule("index", Job("prune", session), upgrade.expires_ms)
    if upgrade.needs_waking:
        publication.schedule("sessions", Job("wake", session), upgrade.now_ms)
    if upgrade.is_deleted:
        publication.schedule("archive", Job("erase", session), 0)
    if upgrade.is_older and upgrade.unarchived_ms is not None:
        publication.unarchived[session] = upgrade.unarchived_ms
    if upgrade.is_shortened and upgrade.archived_first and upgrade.expires_ms:
        expire = Job("expire", session, upgrade.archived_first)
        publication.schedule(
            "archive", expire, max(upgrade.now_ms, upgrade.expires_ms) + int(GRACE_SECONDS * 1000)
        )
