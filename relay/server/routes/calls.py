"""An HTTP request on its way: the access check, its handler, and its refusal if there is one."""

import asyncio
import io
import itertools
import logging
import re
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, Literal, TypeVar

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from relay import tracing
from relay.dialects import Dialect
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.errors import RelayError, status
from relay.protocol.names import check_name
from relay.protocol.reads.reading import Reading
from relay.server import openai_errors
from relay.server.long_response import LongResponse
from relay.server.replica import Replica
from relay.server.responses import problem
from relay.server.streaming.response import StreamResponse
from relay.server.streaming.session_subscription import SessionSubscription
from relay.server.streaming.sink import StreamOptions
from relay.server.streaming.subscription import Subscription
from relay.services import grants
from relay.services.audit import Facts
from relay.services.grants import Grant
from relay.services.sessions import SessionService

logger = logging.getLogger("relay.request")

_REQUEST_ID = re.compile(rb"[\w.-]{1,64}")
_PROCESS, _requests = secrets.token_hex(4), itertools.count(1)
_READ_BODY_BYTES = 64 * 1024
_PARSE_ASIDE_BYTES = 256 * 1024
_PLAIN = StreamOptions()
_parsing = ThreadPoolExecutor(1, "relay-parsing")
_Parsed = TypeVar("_Parsed")
_Event = TypeVar("_Event")

AccessScope = Literal["read", "publish", "prompt", "admin", "work", "public"]


class Call:
    """One HTTP request, with the caller's grant and the session that it is about."""

    def __init__(self, replica: Replica, scope: Scope, receive: Receive) -> None:
        self.replica = replica
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.grant = grants.NOTHING
        self.subject: str | None = None
        self.session = self.requested_session = ""
        self.route = ""
        """The path as it is declared."""
        self.only_reads = False
        self.body_bytes = 0
        self._receive = receive
        self._body: bytes | None = None

    @cached_property
    def request(self) -> Request:
        return Request(self.scope)

    @cached_property
    def request_id(self) -> str:
        given = self.headers.get(b"x-request-id", b"")
        return given.decode() if _REQUEST_ID.fullmatch(given) else f"{_PROCESS}-{next(_requests)}"

    @property
    def audit_facts(self) -> Facts:
        return {"request_id": self.request_id}

    @property
    def trace(self) -> Mapping[str, str]:
        return tracing.valid(
            {name: self.headers.get(name.encode(), b"").decode("latin-1") for name in tracing.FIELDS}
        )

    @property
    def sessions(self) -> SessionService:
        return SessionService(self.replica.store, self.replica.settings, self.replica.audit_record, self)

    def subscribe(
        self, reading: Reading, *, wait: float | None = None, last_turns: int | None = None
    ) -> SessionSubscription:
        return SessionSubscription(
            self.replica.streams, self.session, reading, wait=wait, last_turns=last_turns
        )

    def stream(
        self, subscription: Subscription[_Event], dialect: Dialect[_Event], options: StreamOptions = _PLAIN
    ) -> ASGIApp:
        return StreamResponse(
            self.replica.streams, self.grant, self.request_id, subscription, dialect, options
        )

    def document(self, path: Sequence[FoldedTurn], make: Callable[[], Awaitable[object]]) -> ASGIApp:
        """A JSON response that `make` builds from these turns of the session. It may be of any size."""
        slices = self.replica.store.log.conversations.encode(self.session, path, make)
        return LongResponse(self.replica.streams, slices)

    async def own_credential(self, scope: str) -> Grant | None:
        """A dialect whose clients have a credential of their own checks it in a subclass."""
        return None

    def query(self, name: str) -> str | None:
        return self.request.query_params.get(name) if self.scope["query_string"] else None

    def enter(self, session: object) -> None:
        """Name the session that this call is about, if its grant covers it."""
        name = self.requested_session = check_name(session)
        grants.require_session(self.grant, name)
        self.session = name

    def set_body(self, body: bytes) -> None:
        """For a small body that has arrived whole, so that nothing has to be received."""
        self._body, self.body_bytes = body, len(body)
        self.replica.body_bytes += len(body)

    @property
    def declared_bytes(self) -> int | None:
        """The body's Content-Length, if it has one."""
        declared = self.headers.get(b"content-length", b"")
        return int(declared.lstrip(b"0")[:20] or 0) if declared.isdigit() else None

    async def body(self) -> bytes:
        if self._body is None:
            seconds = self.replica.settings.body_timeout
            self._check_size(self.declared_bytes or 0)
            try:
                async with asyncio.timeout(seconds):
                    self._body = await self._read_body()
            except TimeoutError:
                raise RelayError("too_slow", f"the body took over {seconds:g} s (--body-timeout)") from None
        return self._body

    async def chunks(self, *, timed_bytes: int) -> AsyncGenerator[bytes]:
        """A body of any size, as it comes. The client has --body-timeout for each `timed_bytes` of it."""
        seconds, waited, received, more = self.replica.settings.body_timeout, 0.0, 0, True
        while more:
            started = time.monotonic()
            try:
                async with asyncio.timeout(seconds - waited):
                    message = await self._receive()
            except TimeoutError:
                detail = f"{timed_bytes} bytes of the body took over {seconds:g} s (--body-timeout)"
                raise RelayError("too_slow", detail) from None
            if message["type"] == "http.disconnect":
                raise RelayError("bad_request", "the client left before the end of the body")
            chunk, more = message.get("body", b""), message.get("more_body", False)
            waited, received = waited + time.monotonic() - started, received + len(chunk)
            if received >= timed_bytes:
                waited, received = 0.0, 0
            yield chunk

    async def parse(self, parser: Callable[..., _Parsed], *arguments: object) -> _Parsed:
        """A large body is parsed in a thread, so that live streams get their turns meanwhile.

        Parsing takes several times a body's memory, and more threads would be no faster. So there is one.
        """
        return await self.work_on_body(parser, await self.body(), *arguments)

    async def work_on_body(self, work: Callable[..., _Parsed], *arguments: object) -> _Parsed:
        """Do work whose cost grows with the body, in that thread if the body was large."""
        if self.body_bytes > _PARSE_ASIDE_BYTES:
            return await asyncio.get_running_loop().run_in_executor(_parsing, work, *arguments)
        return work(*arguments)

    def note_refusal(self, error: RelayError, session: str | None, *, is_audited: bool = True) -> None:
        replica = self.replica
        replica.metrics.refusals.labels(error.code).inc()
        facts = {
            "request_id": self.request_id,
            "session": self.session,
            "code": error.code,
            "detail": error.detail,
        }
        logger.log(logging.INFO if status(error) >= 500 else logging.DEBUG, "Refused", extra={"facts": facts})
        if is_audited and (self.subject is not None or replica.anonymous_audit_lines.take()):
            facts = {"code": error.code, "route": f"{self.scope['method']} {self.route}"}
            replica.audit_record.write("refusal", self.subject, session, {**facts, **self.audit_facts})

    def forget_body(self) -> None:
        """Free a body that has been parsed. It counts on, since the result of parsing takes memory too."""
        self._body = b""

    def release(self) -> None:
        self.replica.body_bytes -= self.body_bytes
        self.body_bytes, self._body = 0, b""

    async def _read_body(self) -> bytes:
        replica, body = self.replica, io.BytesIO()
        while True:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise RelayError("bad_request", "the client left before the end of the body")
            chunk, more = message.get("body", b""), message.get("more_body", False)
            body.write(chunk)
            self.body_bytes += len(chunk)
            replica.body_bytes += len(chunk)
            self._check_size(self.body_bytes)
            if not more:
                return body.getvalue()
            # A body that comes in one piece is never turned away for what slow senders hold.
            if replica.body_bytes > max(replica.settings.max_buffered_bytes, self.body_bytes):
                raise RelayError(
                    "overloaded", "too many large bodies are on their way (--max-buffered-bytes)"
                )

    def _check_size(self, size: int) -> None:
        if size > (limit := self.replica.settings.max_body_bytes):
            raise RelayError("too_large", f"the body is over the limit of {limit} bytes (--max-body-bytes)")
        if size > _READ_BODY_BYTES and self.only_reads:
            # A reader must not use up the memory that writers need.
            raise RelayError("too_large", f"the body of a read is over the limit of {_READ_BODY_BYTES} bytes")


_Call = TypeVar("_Call", bound=Call)


def refuse(call: Call, error: RelayError) -> ASGIApp:
    return problem(error, call.request_id)


@dataclass(frozen=True)
class Operation(Generic[_Call]):
    """A handler cannot be routed to without naming its scope."""

    scope: AccessScope
    handler: Callable[[_Call], Awaitable[ASGIApp]]
    refuse: Callable[[_Call, RelayError], ASGIApp] = refuse
    call: type[Call] = Call


Selector = Callable[[Scope], Operation[Any]]
"""Picks an operation by something other than path and method."""


class PathApp:
    """The ASGI app behind one path."""

    def __init__(self, replica: Replica, path: str, methods: Mapping[str, Operation[Any] | Selector]) -> None:
        self.replica = replica
        self._path, self._has_session = path, "{id}" in path
        self._methods = {**methods, **({"HEAD": methods["GET"]} if "GET" in methods else {})}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        replica = self.replica
        replica.start()
        if (chosen := self._methods.get(scope["method"])) is None:
            allowed = ", ".join(self._methods)
            request_id = Call(replica, scope, receive).request_id
            form = openai_errors.openai_error if self._path.startswith(openai_errors.PATH) else problem
            refusal = form(RelayError("method_not_allowed", f"this path takes {allowed}"), request_id)
            refusal.headers["Allow"] = allowed
            return await refusal(scope, receive, send)
        operation = chosen if isinstance(chosen, Operation) else chosen(scope)
        call = operation.call(replica, scope, receive)
        try:
            await (await self.handle(operation, call))(scope, receive, send)
        except RelayError as error:  # A stream may raise too, until it has started.
            await self.refuse(operation, call, error)(scope, receive, send)

    async def handle(self, operation: Operation[Any], call: Call) -> ASGIApp:
        access, call.only_reads = self.replica.access, operation.scope == "read"
        call.route = self._path
        try:
            access.check_origin(call, operation.scope)
            if operation.scope != "public":
                call.grant = await access.grant(call, operation.scope)
            if self._has_session:
                call.enter(call.scope["path_params"]["id"])
            return await operation.handler(call)
        finally:
            call.release()

    def refuse(self, operation: Operation[Any], call: Call, error: RelayError) -> ASGIApp:
        in_path = call.scope["path_params"]["id"][:200] if self._has_session else None
        call.note_refusal(error, call.requested_session or in_path, is_audited=operation.scope != "public")
        return operation.refuse(call, error)
