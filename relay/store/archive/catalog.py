"""Reads and changes Redis's record of a session's segments. That record counts, and not the manifest."""

import asyncio
import contextlib
import hashlib
import secrets
from collections.abc import AsyncIterator
from typing import Any, Literal

import msgspec

from relay.protocol.conversation.tree import encode_forks, parse_forks
from relay.protocol.errors import RelayError
from relay.protocol.feedback import Feedback, as_fields
from relay.protocol.feedback import parse as parse_feedback
from relay.protocol.notes import decode_usage, encode_usage
from relay.protocol.offsets import epoch_ms, moment_of
from relay.protocol.reads.entries import Details
from relay.protocol.sub_agents import SubAgents
from relay.store.bucket import layout
from relay.store.bucket.layout import Manifest, Segment
from relay.store.install.policy import Policy
from relay.store.redis import scripts
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys

_CATALOG = scripts.load("archive.catalog", "allow-oom")


class Locked(Exception):
    """Another replica has the session's lock."""


class ArchiveState(Details, kw_only=True):
    """What catalog.lua found."""

    kind: Literal["scripted", "bare", "missing", "deleted", "newer"]
    done: bool
    now: int
    first: int = 0
    tail: int = 0
    has_open_turn: bool = False
    limit: int = 0
    """Entries before this offset may be moved."""
    updated: int = 0
    expires: int | None = None
    retention: int | None = None
    policy: int = 0
    revised: int = 0
    deleted: int = 0
    """The time at which the session was deleted."""
    is_being_moved: bool = False
    """Whether a replica that had locked the session before its delete may still upload something."""
    is_older: bool = False
    """Whether it has yet to be migrated to this storage format."""
    agent: str | None = None
    closed: bool = False
    ending: int | None = None
    """The offset of the frame that ended the last finished turn."""
    ended: str = ""
    """`OFFSET FRAME` of the last archived ending. It is empty if that frame is too large to keep."""
    forks: str = ""
    imported: str | None = None
    sub_agents: str = ""
    title_turn: int | None = None
    rated: tuple[tuple[int, str], ...] = ()
    """Each rated turn, and its field."""
    listed: str = ""
    """The session's segments, as `layout.encode_segments` gives them."""
    session: str = ""
    mover: str = ""

    @property
    def segments(self) -> list[Segment]:
        return layout.parse_segments(self.listed)

    @property
    def archived(self) -> int:
        return self.segments[-1].last if self.listed else 0

    @property
    def folder(self) -> str:
        return layout.folder_of(self.session, self.first)

    @property
    def feedback(self) -> list[Feedback]:
        return [each for turn, text in sorted(self.rated) for each in parse_feedback(turn, text)]

    @property
    def expires_in(self) -> float | None:
        return None if self.expires is None else (self.expires - self.now) / 1000

    def is_of(self, first: int) -> bool:
        """Whether the session that began at that offset still lives."""
        return self.kind == "scripted" and self.first == first

    def manifest(self) -> Manifest:
        """The manifest that the bucket should have. It has nothing of a turn that is not yet archived."""
        ending = self.ending if self.ending and self.ending <= self.archived else None
        offset, _, frame = self.ended.partition(" ")
        return Manifest(
            self.session,
            self.first,
            self.agent,
            self.closed,
            moment_of(self.updated),
            None if self.expires is None else moment_of(self.expires),
            None if self.retention is None else self.retention / 1000,
            ending,
            frame if offset == str(ending) else None,
            self.segments,
            moment_of(self.created) if self.created else None,
            self.title,
            self.agent_title,
            self.prompt_title,
            msgspec.json.decode(self.metadata),
            msgspec.json.decode(self.config),
            decode_usage(self.usage),
            [fork for fork in parse_forks(self.forks) if fork.turn <= self.archived],
            self.policy,
            self.revised,
            moment_of(self.origin) if self.origin else None,
            self.imported,
            self.sub_agents,
            [each for each in self.feedback if each.turn <= self.archived],
            self.title_turn,
        )


class Catalog:
    def __init__(self, connections: Connections, keys: Keys, lock_ms: int) -> None:
        self._connections, self._keys = connections, keys
        self.lock_ms = lock_ms
        """How long a replica that has gone silent keeps a session's lock."""

    async def get(self, session: str) -> ArchiveState:
        return await self._call(session, "", op="get")

    @contextlib.asynccontextmanager
    async def lock(self, session: str) -> AsyncIterator[ArchiveState]:
        """Lock a living session against other replicas. The lock's last holder can commit nothing more."""
        state = await self._call(session, secrets.token_hex(6), op="lock", lock_ms=self.lock_ms)
        if state.kind == "scripted" and not state.done:
            raise Locked
        renewing = asyncio.create_task(self._keep_renewing(state))
        try:
            yield state
        finally:
            renewing.cancel()
            if state.done:
                with contextlib.suppress(RelayError):  # The lock then runs out.
                    await self._call(session, state.mover, op="unlock")

    async def _keep_renewing(self, state: ArchiveState) -> None:
        """Renew the lock. A slow upload that lost its lock on every attempt would never be listed."""
        while await asyncio.sleep(self.lock_ms / 3000, state.done):
            with contextlib.suppress(RelayError):
                await self._call(state.session, state.mover, op="renew", lock_ms=self.lock_ms)

    async def commit(self, state: ArchiveState, segments: list[Segment]) -> ArchiveState:
        """Make these the session's segments, and trim. The result is not `done` if the log has changed."""
        return await self._call(
            state.session,
            state.mover,
            op="commit",
            first=state.first,
            replaces=hashlib.sha1(state.listed.encode(), usedforsecurity=False).hexdigest(),
            segments=layout.encode_segments(segments).decode(),
            through=segments[-1].last,
        )

    async def release_tombstone(self, session: str) -> None:
        """Let a deleted session's last key expire, now that the bucket has a tombstone too."""
        await self._call(session, "", op="release")

    async def restore(self, manifest: Manifest, policy: Policy, spare: int) -> ArchiveState:
        """Give the session its manifest's state.

        The result is not `done` if Redis has another session with that id, or has at least as much of this
        one and its tail is not `spare`.
        """
        expiry = manifest.expiry(policy)
        fields = {
            "first": manifest.first,
            "tail": manifest.last,
            "archived": manifest.last,
            "segments": layout.encode_segments(manifest.segments).decode(),
            "turn": abs(manifest.segments[-1].turn),
            "updated": epoch_ms(manifest.updated_at),
            "retention": expiry.retention_ms,
            "policy": policy.current.version,
            "revised": manifest.revised,
            "agent": manifest.agent,
            "closed": manifest.closed and 1,
            "ending": manifest.ending,
            "ended": manifest.ending_frame and f"{manifest.ending} {manifest.ending_frame}",
            "created": manifest.created_at and epoch_ms(manifest.created_at),
            "origin": manifest.original_created_at and epoch_ms(manifest.original_created_at),
            "imported": manifest.import_digest,
            "sub_agents": manifest.sub_agents,
            "sub_agents_version": SubAgents(manifest.sub_agents).version,
            "title": manifest.title,
            "agent_title": manifest.agent_title,
            "prompt_title": manifest.prompt_title,
            "title_turn": manifest.title_turn,
            "metadata": manifest.metadata and msgspec.json.encode(manifest.metadata).decode(),
            "config": manifest.config and msgspec.json.encode(manifest.config).decode(),
            "usage": encode_usage(manifest.usage),
            "forks": encode_forks(manifest.forks),
            **as_fields(manifest.feedback),
        }
        return await self._call(
            manifest.session_id,
            "",
            op="restore",
            spare=spare,
            fields={name: value for name, value in fields.items() if value},
            expires=expiry.at_ms,
            channel=self._keys.session(manifest.session_id).live.decode(),
        )

    async def _call(self, session: str, mover: str, **request: Any) -> ArchiveState:
        keys, packed = self._keys.session(session), msgspec.msgpack.encode(request | {"mover": mover})
        command = ("EVALSHA", _CATALOG, 2, keys.log, keys.state, packed)
        # Changes to the bucket depend on these results, so a failover must not undo them.
        durable = request["op"] in ("lock", "commit", "restore")
        [reply] = await self._connections.call(
            "write" if durable else "read", keys.slot, command, durable=durable
        )
        state = msgspec.msgpack.decode(reply, type=ArchiveState)
        state.session, state.mover = session, mover
        return state
