"""Under load, a request may wait a moment before it is parsed, so that requests are handled in groups.

Python handles twenty like requests in a row much faster than one at a time or thousands at once, since their
code and their objects then stay in the CPU's caches. Two kinds of request are grouped:

- Small appends, which would wait in any case to share a write to Redis. They do that waiting here.
- The first requests of a crowd of new connections. Between their groups, the replica serves everyone else.
"""

import asyncio
import re
from collections import deque

from relay.gathering import Gathering
from relay.server.connection import Connection
from relay.server.replica import Replica

_APPEND_LINE = re.compile(rb"POST /v1/sessions/[^/ ]++/frames[ ?]")
_MAX_BYTES = 16 * 1024
_ARRIVALS_AT_ONCE = 24  # More would save little, and make each iteration of the event loop longer.


class GatheredAppends:
    """The connections whose next append waits for others to join it."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._waiting: list[DeferringConnection] = []
        self._gathering = Gathering(self._flush)

    def add(self, connection: "DeferringConnection") -> bool:
        """Returns whether the append has to wait."""
        if must_wait := self._gathering.add():
            self._waiting.append(connection)
        else:
            self._gathering.note_flushed()
        return must_wait

    def _flush(self) -> None:
        self._gathering.note_flushed()
        connections, self._waiting = self._waiting, []
        for connection in connections:
            connection.parse_deferred()
        # This runs once each append's task has queued its command, which must not wait a second time.
        asyncio.get_running_loop().call_soon(self._replica.store.log.send_gathered)


class Arrivals:
    """Lets only so many new connections begin their first request in one iteration of the event loop."""

    def __init__(self) -> None:
        self._waiting: deque[DeferringConnection] = deque()
        self._begun = 0

    def add(self, connection: "DeferringConnection") -> bool:
        """Returns whether the request has to wait."""
        if self._begun >= _ARRIVALS_AT_ONCE:
            self._waiting.append(connection)
            return True
        if not self._begun:
            asyncio.get_running_loop().call_soon(self._begin_next_group)
        self._begun += 1
        return False

    def _begin_next_group(self) -> None:
        self._begun = min(len(self._waiting), _ARRIVALS_AT_ONCE)
        if self._begun:
            asyncio.get_running_loop().call_soon(self._begin_next_group)
        for _ in range(self._begun):
            self._waiting.popleft().parse_deferred()


class DeferringConnection(Connection):
    gathered_appends: GatheredAppends
    arrivals: Arrivals
    _deferred = b""
    """What has arrived of a request that waits for its group."""

    def data_received(self, data: bytes) -> None:
        if self._deferred:
            self._deferred += data
            if len(self._deferred) > _MAX_BYTES:
                self.parse_deferred()
        elif len(data) <= _MAX_BYTES and self._joins_group(data):
            self._deferred, self.idle_until = data, 0.0
            self.stop_timer()  # The wait is not the client's fault.
        else:
            super().data_received(data)

    def parse_deferred(self) -> None:
        data, self._deferred = self._deferred, b""
        if data and not self.transport.is_closing():
            super().data_received(data)

    def eof_received(self) -> None:
        self.parse_deferred()  # A client that appends need not wait for its answer.

    def _joins_group(self, data: bytes) -> bool:
        if self.idle_until:
            return _APPEND_LINE.match(data) is not None and self.gathered_appends.add(self)
        is_first_request = self.scope is None
        return is_first_request and self.arrivals.add(self)
