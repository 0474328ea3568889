"""Running an operation on a session: one call of write.lua, and what must come before and after it."""

import asyncio
import functools
import hashlib
import time
from collections.abc import Sequence

import msgspec

from relay.protocol import turns
from relay.protocol.errors import RelayError
from relay.protocol.offsets import to_entry_id
from relay.protocol.turns import MarkedFrame
from relay.protocol.writes.appends import WIND_DOWN_BYTES
from relay.settings import Settings, milliseconds
from relay.store.events import Action
from relay.store.install.install import Install
from relay.store.lifecycle.outbox import EventOutbox, Guard
from relay.store.log.fast_append import FastAppender
from relay.store.log.migration import Migration
from relay.store.log.operations import (
    Append,
    Context,
    Create,
    Delete,
    Import,
    Load,
    Operation,
    Rate,
    Result,
    Update,
    decode_result,
    encode,
    encode_frames,
)
from relay.store.log.staging import Stager
from relay.store.notices import Notices
from relay.store.redis import scripts
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys
from relay.store.redis.link import Command
from relay.store.sizes import MOST_ARGUMENTS, STAGED_BYTES, STAGED_FRAMES

_WRITE = scripts.load("log.write")
# A full Redis refuses the script above before it runs. This one is for what must work even then.
_WRITE_WHEN_FULL = scripts.load("log.write", "allow-oom")

_CANCEL_BYTES = 4096  # A turn has one ending and a request one answer, but a cancel can be repeated.
_PAUSE_POLL_SECONDS = 0.02
FOREVER_MS = 10**12


class IdempotencyKey(msgspec.Struct):
    """An Idempotency-Key, and the hash of the HTTP request that it came with."""

    key: bytes
    digest: str

    @classmethod
    def of(cls, key: bytes, request: bytes) -> "IdempotencyKey":
        return cls(key, hashlib.sha256(request).hexdigest()[:32])


class LogWriter:
    def __init__(
        self,
        connections: Connections,
        keys: Keys,
        install: Install,
        outbox: EventOutbox,
        migration: Migration,
        notices: Notices,
        settings: Settings,
        *,
        is_relay: bool,
    ) -> None:
        self.is_draining = False
        """Writers may no longer reach a draining replica, so it does not take their silence for death."""
        self._notices, self._is_relay = notices, is_relay
        self._connections, self._keys, self._install = connections, keys, install
        self._outbox, self._migration = outbox, migration
        self._lease_ms, self._timeout_ms = milliseconds(settings.lease), milliseconds(settings.turn_timeout)
        self._cancel_ms = milliseconds(settings.cancel_timeout)
        self._stager = Stager(connections, settings)
        self._fast_appender = FastAppender(connections, keys, install, outbox, settings)

    async def run(
        self,
        session: str,
        operation: Operation,
        frames: Sequence[MarkedFrame] = (),
        idempotency: IdempotencyKey | None = None,
        actions: Sequence[Action] = (),
    ) -> Result:
        """Run the operation. A refusal is returned as the result. This raises only if there is no result."""
        await self._install.refresh()
        guard = self._outbox.guard_of(session)
        try:
            if guard.is_streaming and isinstance(operation, Append) and not (idempotency or actions):
                fast = await self._fast_appender.append(guard, operation, frames)
                if fast:
                    return fast
            result = await self._run_script(guard, operation, frames, idempotency, actions)
        finally:
            self._outbox.finish(guard)
        if frames or not result.turn:
            guard.is_streaming = (
                bool(result.turn) and not result.cancelled and frames[-1].mark == turns.CONTENT
            )
        if result.notify and not result.replayed:
            is_deleted = isinstance(operation, Delete)
            await self._notices.send(result.pool, result.notify, "deleted" if is_deleted else "turn", session)
        if not result.replayed and _changes_list_at_once(operation, result):
            await self.update_list()  # The caller may list the sessions next.
        if result.large_reply:
            result.replies += await self._read_reply(session, *result.large_reply)
        if result.refused == "not_found" and self._install.archives:
            await self._install.require_whole(session)
        return result

    async def update_list(self) -> None:
        await self._outbox.flush()

    async def _run_script(
        self,
        guard: Guard,
        operation: Operation,
        frames: Sequence[MarkedFrame],
        idempotency: IdempotencyKey | None,
        actions: Sequence[Action],
    ) -> Result:
        """Call write.lua, and again after each refusal that only asks for something to be done first."""
        session = guard.job.session
        may_create = isinstance(operation, Create | Import) or (
            isinstance(operation, Load) and operation.step == "begin"
        )
        is_redis_full = is_in_doubt = was_late = False
        paused_seconds = 0.0
        try:
            while True:
                if may_create:  # A new session must not hide an archived one, nor get an old policy.
                    await self._install.require_whole(session)
                if time.monotonic() > guard.expires_at:
                    await self._outbox.arm(guard)
                context = self._context(session, operation, frames, guard)
                context.may_create, context.is_redis_full, context.actions = (
                    may_create,
                    is_redis_full,
                    actions,
                )
                context.ignores_pause = paused_seconds >= self._stager.seconds
                if was_late:  # The clocks of a Cluster's shards may differ by more than a guard lasts.
                    context.guarded_until_ms = None
                try:
                    is_in_doubt = True
                    result = await self._call(session, operation, context, frames, idempotency, guard)
                    is_in_doubt = False
                except RelayError as error:
                    is_in_doubt = error.code == "unavailable"
                    if error.code != "redis_full" or is_redis_full or not _may_wind_down(operation, frames):
                        raise
                    is_redis_full = True
                    continue
                match result.refused:
                    case "older_format":
                        await self._migration.migrate(session)
                    case "unchecked":
                        may_create = True
                    case "unguarded":
                        guard.expires_at, was_late = 0, True
                    case "paused":
                        await asyncio.sleep(_PAUSE_POLL_SECONDS)
                        paused_seconds += _PAUSE_POLL_SECONDS
                    case _:
                        return result
        finally:
            guard.must_run |= is_in_doubt

    def _context(
        self, session: str, operation: Operation, frames: Sequence[MarkedFrame], guard: Guard
    ) -> Context:
        keys, install, policy = self._keys.session(session), self._install, self._install.policy.current
        connected_ms = 0 if self.is_draining else int(self._connections.connected_seconds(keys.slot) * 1000)
        return Context(
            channel=keys.live.decode(),
            lease_ms=self._lease_ms,
            timeout_ms=self._timeout_ms,
            cancel_ms=self._cancel_ms,
            connected_ms=FOREVER_MS if _starts_own_turn(operation, frames) else connected_ms,
            guard=str(guard.job.number),
            guarded_until_ms=guard.until_ms,
            policy=policy.version,
            retention_ms=policy.retention_ms,
            max_frames=policy.max_frames,
            archives=install.archives,
            restored_ms=install.restored_ms,
            doubted_ms=install.doubted_ms(keys.slot),
            is_replicated=self._connections.has_replicas(keys.slot),
            is_relay=self._is_relay,
        )

    async def _call(
        self,
        session: str,
        operation: Operation,
        context: Context,
        frames: Sequence[MarkedFrame],
        idempotency: IdempotencyKey | None,
        guard: Guard,
    ) -> Result:
        keys = self._keys.session(session)
        names = [keys.log, keys.state]
        if idempotency:
            names.append(self._keys.of(session, "once:" + hashlib.sha256(idempotency.key).hexdigest()[:32]))
            context.digest = idempotency.digest
        size, reply = sum([len(frame.data) for frame in frames]), None
        # A full Redis queues nothing in a transaction.
        if (size > STAGED_BYTES or len(frames) > STAGED_FRAMES) and not context.is_redis_full:
            script_call = functools.partial(_script_call, names)
            reply = await self._stager.write(keys.slot, names, script_call, operation, context, frames)
        if reply is None:
            command = _script_call(names, operation, context, frames)
            # Even a renewal waits for Redis's replicas, since its result can bring an approval to act on.
            [reply] = await self._connections.call("write", keys.slot, command, durable=True, size=size)
        packed, *record = reply
        result = decode_result(packed)
        if result.updated_ms and not result.replayed:
            self._outbox.add_activity(
                session, result.updated_ms, result.retention_ms, is_crowded=result.is_crowded
            )
            self._outbox.count_frames(result.pool, result.added)
        if record:
            self._outbox.add_change(guard, *record)
        return result

    async def _read_reply(self, session: str, offset: int, size: int) -> list[str]:
        """The answer at that offset, or none if it has been trimmed."""
        keys, at = self._keys.session(session), to_entry_id(offset)
        [found] = await self._connections.call("read", keys.slot, ("XRANGE", keys.log, at, at), size=size)
        return [fields[1].decode() for _, fields in found]


def _changes_list_at_once(operation: Operation, result: Result) -> bool:
    if result.created:
        return not (isinstance(operation, Create) and operation.lists_later)
    return isinstance(operation, Delete) and not result.refused


def _script_call(
    keys: Sequence[bytes],
    operation: Operation,
    context: Context,
    frames: Sequence[MarkedFrame],
    left_out: int = 0,
) -> Command:
    marks, details, texts = encode_frames(frames)
    del texts[:left_out]
    texts = texts if len(texts) <= MOST_ARGUMENTS else [b"\n".join(texts)]
    script = _WRITE_WHEN_FULL if context.is_redis_full else _WRITE
    return ("EVALSHA", script, len(keys), *keys, encode(operation), encode(context), marks, details, *texts)


def _starts_own_turn(operation: Operation, frames: Sequence[MarkedFrame]) -> bool:
    """Whether the caller is a writer that starts a turn of its own.

    Such a writer may end an overdue turn however briefly it has been connected. Otherwise it would have to
    wait for a replica to do that. A worker that names its turn has come to answer it, and must not end the
    turn because an outage delayed it.
    """
    if not (isinstance(operation, Append) and operation.writer) or operation.turn:
        return False
    return bool(operation.writer.lease) or any(frame.mark in turns.STARTS for frame in frames)


def _may_wind_down(operation: Operation, frames: Sequence[MarkedFrame]) -> bool:
    """Whether these frames could answer, cancel or end a turn. The script checks whether they do."""
    if isinstance(operation, Update | Import):
        return False
    if isinstance(operation, Load):
        return operation.step in ("renew", "abandon")
    if isinstance(operation, Rate):
        return operation.rating is None
    marks = {frame.mark for frame in frames}
    fits = sum(len(frame.data) for frame in frames if frame.mark != turns.CANCEL) <= WIND_DOWN_BYTES
    cancels = sum(len(frame.data) for frame in frames if frame.mark == turns.CANCEL)
    return fits and cancels <= _CANCEL_BYTES and (turns.END in marks or marks <= {turns.ANSWER, turns.CANCEL})
