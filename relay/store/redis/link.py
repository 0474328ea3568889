"""One pipelined connection to one Redis node.

redis-py connects and signs in, and the link then takes the socket over. Its pools and pipelines cost two to
four times the CPU for a call, and cannot keep WAIT on the connection that wrote. A link never reconnects:
once it fails, `Connections` makes another.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import hiredis
from redis import exceptions as redis
from redis.asyncio.connection import AbstractConnection, DefaultParser

from relay.gathering import Gathering
from relay.store.redis.failures import RedisUnavailable, too_old

logger = logging.getLogger("relay.redis")

Command = tuple[Any, ...]
"""Its words are bytes, str or int."""

_TICK = 0.5
_PROBE_EVERY = 2  # In ticks.
_STALLED_AFTER = 4
# PING fails while Redis loads its data. HELLO gives the role and, unlike ROLE and INFO, is open to any user.
_PROBE: tuple[Command, ...] = (("PING",), ("HELLO", 2))


class Link(asyncio.Protocol):
    def __init__(
        self,
        connection: AbstractConnection,
        name: str,
        timeout: float,
        *,
        primary: bool = False,
        gathers: bool = False,
        password: Callable[[], str | None] | None = None,
        on_push: Callable[[Any], None] | None = None,
        on_trouble: Callable[[], None] | None = None,
    ) -> None:
        """With `on_push` this is a subscriber: every reply goes there, and only `post` may be used.

        With `primary` it fails if the node is a replica, whose lag would pass for lost frames. If it
        `gathers`, calls under load wait a moment to share a write. `on_trouble` is called when it fails, and
        again and again while it stalls.
        """
        self.failure: RedisUnavailable | None = None
        self.failed_at = 0.0
        self.connected_at: float | None = None
        self.demoted = False
        self.scripts_sent_at: dict[str, float] = {}
        """When each script's source was last sent on this link, by its SHA."""
        self.is_in_transaction = False
        """Set between a MULTI and its EXEC that are sent apart, since a probe would join the transaction."""
        self._connection, self._name, self._timeout, self._primary = connection, name, timeout, primary
        self._password, self._is_renewing = password, False
        self._on_push, self._on_trouble = on_push, on_trouble
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._parser = hiredis.Reader(replyError=DefaultParser.parse_error)
        self._unsent: list[bytes] = []
        self._waiting: deque[tuple[asyncio.Future[list[Any]], int, float]] = deque()
        self._replies: list[Any] = []
        self._replicating: asyncio.Future[list[Any]] | None = None
        self._gathering = Gathering(self._flush) if gathers else None
        self._ticks = self._quiet_ticks = 0
        self._timer = self._loop.call_later(_TICK, self._tick)
        self._task = self._loop.create_task(self._run())

    def send(self, commands: Sequence[Command], transit: float = 0.0) -> asyncio.Future[list[Any]]:
        """One reply for each command. An error reply is a value; a lost connection raises `unavailable`.

        The link may be silent for `transit` seconds more while it is their turn.
        """
        if self.failure:
            raise self.failure.again()
        # All or nothing: a command with no future would hand its reply to the next caller.
        self._queue(b"".join(map(hiredis.pack_command, commands)))
        future: asyncio.Future[list[Any]] = self._loop.create_future()
        self._waiting.append((future, len(commands), transit))
        return future

    def send_gathered(self) -> None:
        """Write the calls that are waiting for others to join them."""
        if self._gathering and self._gathering.is_waiting:
            self._flush()

    def post(self, command: Command) -> None:
        if not self.failure:
            self._queue(hiredis.pack_command(command))

    async def replicated(self, wait: Command) -> Any:
        """The reply to a WAIT that covers every command that has been answered on this link.

        Replies come in order, so a WAIT that is already on its way covers them. Sharing that WAIT matters:
        each one holds up the whole link, and does so for its full timeout while replicas are missing.
        """
        if self._replicating is None or self._replicating.done():
            self._replicating = self.send([wait])
        return (await asyncio.shield(self._replicating))[0]

    def demote(self) -> None:
        self.demoted = True
        self.fail("it is a replica, not a primary")

    def fail(self, cause: object) -> None:
        if self.failure:
            return
        self.failure = RedisUnavailable(f"Redis at {self._name} is unavailable", cause)
        self.failed_at = time.monotonic()
        self._timer.cancel()
        self._unsent.clear()
        self._task.cancel()
        while self._waiting:
            future = self._waiting.popleft()[0]
            if not future.done():
                future.set_exception(self.failure.again())
                future.exception()  # Nobody awaits a probe.
        if self._on_trouble:
            self._on_trouble()

    async def close(self) -> None:
        self._on_trouble = None
        self.fail("closed")
        await asyncio.wait([self._task], timeout=1)

    def data_received(self, data: bytes) -> None:
        parser, self._quiet_ticks = self._parser, 0
        try:
            parser.feed(data)
            while not self.failure and (reply := parser.gets()) is not False:
                if isinstance(reply, redis.ConnectionError) and not self._is_refused_renewal(reply):
                    self.fail(reply)  # For example, the reply is LOADING.
                elif self._on_push:
                    self._on_push(reply)
                elif self._waiting:
                    self._replies.append(reply)
                    if len(self._replies) == self._waiting[0][1]:
                        future, replies, self._replies = self._waiting.popleft()[0], self._replies, []
                        if not future.done():
                            future.set_result(replies)
        except Exception as error:
            self._fail_with(error)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._task.done():
            self.fail(exc or "Connection closed by server.")

    async def _run(self) -> None:
        connection = self._connection
        try:
            await connection.connect()  # type: ignore[no-untyped-call]
            await connection.send_packed_command(list(map(hiredis.pack_command, _PROBE)), False)
            self._check_server([await self._first_reply() for _ in _PROBE])
            if not self.failure:  # On Python 3.11, redis-py can swallow a cancellation.
                transport: Any = connection._writer.transport  # type: ignore[union-attr]  # noqa: SLF001
                transport.set_protocol(self)
                self._transport, self.connected_at, self._quiet_ticks = transport, time.monotonic(), 0
                if transport.is_closing():
                    self.fail("Connection closed by server.")
                self._flush()
                # A mounted app gets no shutdown: its event loop just cancels every task.
                await self._loop.create_future()
        except Exception as error:
            self._fail_with(error)
        finally:
            if self._transport:
                self._transport.abort()
            await connection.disconnect(nowait=True)

    async def _first_reply(self) -> Any:
        try:
            return await self._connection.read_response(disconnect_on_error=False)
        except redis.ResponseError as error:
            return error.with_traceback(None)

    def _fail_with(self, error: Exception) -> None:
        if not (self.failure or isinstance(error, redis.RedisError | OSError | hiredis.ProtocolError)):
            logger.error("The connection to %s failed", self._name, exc_info=error)
        self.fail(error)

    def _queue(self, data: bytes) -> None:
        self._unsent.append(data)
        is_gathered = self._gathering is not None and self._gathering.add()
        if not is_gathered and len(self._unsent) == 1 and self._transport:
            if self._waiting or self._on_push:  # More calls may follow in this iteration of the event loop.
                self._loop.call_soon(self._flush)
            else:
                self._flush()

    def _flush(self) -> None:
        if self._gathering:
            self._gathering.note_flushed()
        if self._unsent and self._transport and not self._transport.is_closing():
            data, self._unsent = b"".join(self._unsent), []
            self._transport.write(data)

    def _is_refused_renewal(self, error: Exception) -> bool:
        """A new password that Redis does not know yet leaves the old one in force."""
        return (
            self._is_renewing
            and isinstance(error, redis.AuthenticationError)
            and error.status_code != "NOAUTH"
        )

    def _tick(self) -> None:
        """Detect a half-open connection. Ticks are counted, so a pause of this process is not a timeout."""
        self._ticks += 1
        self._quiet_ticks += 1
        transit = self._waiting[0][2] if self._waiting and self.connected_at else 0.0
        quiet = self._quiet_ticks - int(transit / _TICK)
        if (quiet - _PROBE_EVERY) * _TICK >= self._timeout:
            return self.fail(f"no answer for {self._timeout:g} s")
        self._timer = self._loop.call_later(_TICK, self._tick)
        if self._ticks % _PROBE_EVERY == 0 and self.connected_at and not self.is_in_transaction:
            if self._on_push:
                self.post(("PING",))
            else:
                self.send(_PROBE).add_done_callback(self._probed)
                self._renew_password()
        if quiet >= _STALLED_AFTER and self._on_trouble:
            self._on_trouble()

    def _renew_password(self) -> None:
        """Some services cut a connection whose token expires. A subscriber cannot renew, and comes back."""
        connection = self._connection
        if (
            not self._is_renewing
            and self._password
            and (fresh := self._password())
            and fresh != connection.password
        ):
            self._is_renewing = True

            def note(sent: asyncio.Future[list[Any]]) -> None:
                self._is_renewing = False
                if not self.failure and sent.result() == [b"OK"]:
                    connection.password = fresh

            self.send([("AUTH", *filter(None, (connection.username, fresh)))]).add_done_callback(note)

    def _probed(self, probe: asyncio.Future[list[Any]]) -> None:
        if not self.failure:
            self._check_server(probe.result())

    def _check_server(self, replies: list[Any]) -> None:
        hello = replies[-1] if isinstance(replies[-1], list) else []  # A proxy may not know HELLO.
        facts = dict(zip(hello[::2], hello[1::2], strict=False))
        if self._primary and facts.get(b"role") == b"replica":
            self.demote()
        elif self._primary and (old := too_old(facts.get(b"version", b"").decode(errors="replace"))):
            self.fail(old)


def parse_info(reply: bytes) -> dict[str, str]:
    lines = reply.decode(errors="replace").splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)


def parse_time_ms(reply: Sequence[bytes]) -> int:
    """The reply to TIME, in ms."""
    return int(reply[0]) * 1000 + int(reply[1]) // 1000
