"""Under `relay serve`, a small append goes past uvicorn's and Starlette's layers.

The access check, the handler and the refusals are the route's own. Anything unusual takes the route.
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

from relay.protocol.errors import RelayError
from relay.server.connection import UNUSED_EVENT
from relay.server.deferring import DeferringConnection
from relay.server.responses import FAILED, problem
from relay.server.routes.calls import Call, PathApp
from relay.server.routes.table import APPEND

logger = logging.getLogger("relay.request")

_TARGET = re.compile(rb"/v1/sessions/((?:[^/?#%\x80-\xff]++|%(?!2[fF]))++)/frames(?:\?([^#]*))?")
_MAX_BYTES = 16 * 1024
_BODY_SECONDS = 0.05  # Many clients send the body in a packet of its own.


class _Cycle:
    """Stands where uvicorn expects a request's cycle, so that pipelining and a drain work as ever."""

    response_started = response_complete = disconnected = more_body = False
    keep_alive = True
    message_event = UNUSED_EVENT
    task: asyncio.Task[None]


class ShortcutConnection(DeferringConnection):
    path_app: PathApp
    _held: Call | None = None
    """An append whose body has yet to arrive."""
    _body = b""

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
            call = Call(self.path_app.replica, scope, empty_receive)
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
        self.parse_deferred()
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
            response = await self.path_app.handle(APPEND, call)
        except RelayError as error:
            response = self.path_app.refuse(APPEND, call, error)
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
