"""Under `relay serve`, a small append goes past uvicorn's and Starlette's layers.

The access check, the handler and the refusals are the route's own. Anything unusual takes the route.

Under load, an append would wait in any case to share a write to Redis. It does that waiting here, unparsed,
so that many are handled in a row.
"""

import asyncio
import logging
import re
import time
from typing import Any, cast
from urllib.parse import unquote

from starlette.requests import empty_receive
from starlette.responses import Response
from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from relay.gathering import Gathering
from relay.protocol.errors import RelayError
from relay.server.connection import UNUSED_EVENT, Connection
from relay.server.replica import Replica
from relay.server.responses import FAILED, problem
from relay.server.routes.calls import Call, Endpoint
from relay.server.routes.table import APPEND

logger = logging.getLogger("relay.request")

_TARGET = re.compile(rb"/v1/sessions/((?:[^/?#%\x80-\xff]++|%(?!2[fF]))++)/frames(?:\?([^#]*))?")
_REQUEST_LINE = re.compile(rb"POST /v1/sessions/[^/ ]++/frames[ ?]")
_MAX_BYTES = 16 * 1024
_BODY_SECONDS = 0.05  # Many clients send the body in a packet of its own.


class _Cycle:
    """Stands where uvicorn expects a request's cycle, so that pipelining and a drain work as ever."""

    response_started = response_complete = disconnected = more_body = False
    keep_alive = True
    message_event = UNUSED_EVENT
    task: asyncio.Task[None]


class GatheredAppends:
    """The connections whose next append waits for others to join it."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._connections: list[ShortcutConnection] = []
        self._gathering = Gathering(self._flush)

    def add(self, connection: "ShortcutConnection") -> bool:
        """Returns whether the append has to wait."""
        if must_wait := self._gathering.add():
            self._connections.append(connection)
        else:
            self._gathering.note_flushed()
        return must_wait

    def _flush(self) -> None:
        self._gathering.note_flushed()
        connections, self._connections = self._connections, []
        for connection in connections:
            connection.parse_gathered()
        # This runs once each append's task has queued its command, which must not wait a second time.
        asyncio.get_running_loop().call_soon(self._replica.store.log.send_gathered)


class ShortcutConnection(Connection):
    endpoint: Endpoint
    gathered_appends: GatheredAppends
    _gathered = b""
    """What has arrived of an append that waits in `gathered_appends`."""
    _held: Call | None = None
    """An append whose body has yet to arrive."""
    _body = b""

    def data_received(self, data: bytes) -> None:
        if self._gathered:
            self._gathered += data
            if len(self._gathered) > _MAX_BYTES:
                self.parse_gathered()
        elif self._starts_small_append(data) and self.gathered_appends.add(self):
            self._gathered, self.idle_until = data, 0.0
        else:
            super().data_received(data)

    def _starts_small_append(self, data: bytes) -> bool:
        return self.idle_until > 0 and len(data) <= _MAX_BYTES and _REQUEST_LINE.match(data) is not None

    def parse_gathered(self) -> None:
        data, self._gathered = self._gathered, b""
        if data and not self.transport.is_closing():
            super().data_received(data)

    def eof_received(self) -> None:
        self.parse_gathered()  # A client need not wait for its answer.

    def begin_request(self) -> None:
        parser = self.parser
        if (
            (target := _TARGET.fullmatch(self.url))
            and parser.get_method() == b"POST"
            and parser.get_http_version() == "1.1"
            and parser.should_keep_alive()
            and (self.cycle is None or self.cycle.response_complete)
            and not (self.expect_100_continue or self.flow.write_paused)
        ):
            scope: Any = self.scope
            call = Call(self.endpoint.replica, scope, empty_receive)
            size, most = (
                call.headers.get(b"content-length", b""),
                min(_MAX_BYTES, self.settings.max_body_bytes),
            )
            if 0 < len(size) < 6 and int(size) <= most and b"origin" not in call.headers:
                scope["method"], scope["query_string"] = "POST", target[2] or b""
                scope["path_params"] = {"id": unquote(target[1].decode())}
                self._held = call
                return
        super().begin_request()

    def on_body(self, body: bytes) -> None:
        if self._held is None:
            return super().on_body(body)
        self._body += body
        self.unparsed_bytes = 0

    def on_message_complete(self) -> None:
        if (call := self._held) is None:
            return super().on_message_complete()
        self.stop_timer()
        call.set_body(self._body)
        cycle = _Cycle()
        self.cycle, self._held, self._body, self.unparsed_bytes = cast(Any, cycle), None, b"", 0
        cycle.task = self.loop.create_task(self._respond(call, cycle))
        self.tasks.add(cycle.task)  # A drain waits for these tasks.

    def start_read_timeout(self) -> None:
        if self._held is None:
            return super().start_read_timeout()
        self.start_timer(_BODY_SECONDS, self._hand_over)

    def shutdown(self) -> None:
        self.parse_gathered()
        if self._held:  # uvicorn would take the connection for an idle one.
            self._hand_over()
        super().shutdown()

    def _hand_over(self) -> None:
        """Pass the held append to the route, which has the limits for a slow body."""
        self.stop_timer()
        body, self._held, self._body = self._body, None, b""
        super().begin_request()
        super().on_body(body)

    async def _respond(self, call: Call, cycle: _Cycle) -> None:
        try:
            response = await self.endpoint.handle(APPEND, call)
        except RelayError as error:
            response = self.endpoint.refuse(APPEND, call, error)
        except Exception:
            logger.exception("An append failed")
            response, cycle.keep_alive = problem(FAILED), False
        finally:
            # A done callback would cost an iteration of the event loop.
            self.tasks.discard(cycle.task)
        assert isinstance(response, Response)
        cycle.response_started = cycle.response_complete = True
        if self.transport.is_closing():
            return
        headers = self.server_state.default_headers + response.raw_headers
        if is_last := not cycle.keep_alive or time.monotonic() >= self.deadline:
            headers.append((b"connection", b"close"))
        head = b"\r\n".join(map(b": ".join, headers))
        self.transport.write(b"".join([STATUS_LINE[response.status_code], head, b"\r\n\r\n", response.body]))
        if is_last:
            self.transport.close()
        self.on_response_complete()
