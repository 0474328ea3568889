"""The fast path for the tokens of a running turn, which are nearly all of the writes.

It is tried only if this process's last write to the session was such content too. So the first token of a
turn, which the fast script would turn down, goes straight to write.lua.
"""

import time
from collections.abc import Sequence

from relay.protocol import turns
from relay.protocol.errors import RelayError
from relay.protocol.turns import MarkedFrame
from relay.settings import Settings, milliseconds
from relay.store.install.install import Install
from relay.store.lifecycle.outbox import EventOutbox, Guard
from relay.store.log.operations import Append, Result, encode
from relay.store.redis import scripts
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys
from relay.store.sizes import ENTRY_BYTES, LARGE_BYTES

_FAST_APPEND = scripts.load("log.fast_append")


class FastAppender:
    def __init__(
        self, connections: Connections, keys: Keys, install: Install, outbox: EventOutbox, settings: Settings
    ) -> None:
        self._connections, self._keys, self._install, self._outbox = connections, keys, install, outbox
        self._timeout_ms = milliseconds(settings.turn_timeout)

    async def append(self, guard: Guard, operation: Append, frames: Sequence[MarkedFrame]) -> Result | None:
        """None if nothing was stored, and write.lua must decide."""
        writer, worker, session = operation.writer, operation.worker, guard.job.session
        texts = [frame.data for frame in frames if frame.mark == turns.CONTENT]
        size = sum(map(len, texts)) + ENTRY_BYTES * len(texts)
        if (
            not 0 < len(texts) == len(frames)
            or size > LARGE_BYTES
            or operation.sub_agents
            or (writer and (writer.hole or not writer.lease))
            or time.monotonic() > guard.expires_at
        ):
            return None
        keys, policy = self._keys.session(session), self._install.policy.current
        request = (
            keys.live.decode(),
            size,
            milliseconds(writer.lease) if writer else self._timeout_ms,
            operation.turn,
            writer and writer.id,
            writer and writer.number,
            worker and worker.digest,
            worker and worker.pool,
            operation.sub_agents_seen,
            policy.version or None,
            policy.retention_ms,
            policy.max_frames,
        )
        command = ("EVALSHA", _FAST_APPEND, 2, keys.log, keys.state, encode(request), *texts)
        try:
            [reply] = await self._connections.call("write", keys.slot, command, durable=True)
        except RelayError as error:
            guard.must_run |= error.code == "unavailable"
            raise
        if reply is None:
            return None
        offset, turn, prompt, now_ms, pool = reply
        self._outbox.add_activity(session, now_ms, policy.retention_ms)
        self._outbox.count_frames(pool.decode(), len(texts))
        return Result(offset=offset, turn=turn, prompt=prompt.decode(), retention_ms=policy.retention_ms)
