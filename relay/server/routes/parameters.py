"""Values from a request's path, query string and headers. A bad one is a 400 that names it."""

import re
from typing import Annotated, TypeVar

from msgspec import Meta, Raw, Struct, inspect

from relay.protocol import jsontext, schema
from relay.protocol.errors import RelayError
from relay.protocol.offsets import MAX_OFFSET, Position, parse_cursor
from relay.protocol.schema import CURSOR_PATTERN, Name, doc, keywords
from relay.server.routes.calls import Call
from relay.store import IdempotencyKey

_Query = TypeVar("_Query", bound=Struct)

_NUMBER = re.compile(r"[0-9]{1,16}(\.[0-9]{1,9})?")
_MAX_KEY_BYTES = 255

_PathName = Annotated[Name, Meta(examples=["demo"])]
PATH = {
    "id": Annotated[_PathName, doc("The session's id.")],
    "agent": Annotated[_PathName, doc("The pool of workers.")],
    "chat": Annotated[
        _PathName, doc("The session's id. One that the token does not cover goes under its first prefix.")
    ],
}
"""The parameters that several paths have. A route declares any other, and the headers that it reads."""

LAST_EVENT_ID = {
    "Last-Event-ID": Annotated[
        str | None,
        keywords(pattern=f"^({CURSOR_PATTERN})?$"),
        doc("The `id` of the last event received. It wins over any other cursor in the request."),
    ]
}
IDEMPOTENCY_KEY = {
    "Idempotency-Key": Annotated[
        str | None,
        keywords(minLength=1, maxLength=_MAX_KEY_BYTES),
        doc("For an hour, a repeat with this key and body gets the first response and stores nothing."),
    ]
}


def parse_query(call: Call, kind: type[_Query]) -> _Query:
    if not call.scope["query_string"]:
        return kind()
    known = schema.fields_of(kind)
    if kind.__struct_config__.forbid_unknown_fields and (
        unknown := call.request.query_params.keys() - {*known, "access_token"}
    ):
        raise RelayError("bad_request", f"the query takes {', '.join(known)}, not {min(unknown)[:40]!r}")
    members = {
        name: _as_json(text, field.kind)
        for name, field in known.items()
        if (text := call.query(name)) is not None
    }
    return schema.parse(kind, members)


def _as_json(text: str, kind: inspect.Type) -> Raw:
    """msgspec's own reading of text would take `null` for an absent value, and `1` for true."""
    match kind:
        case inspect.IntType() | inspect.FloatType() if _NUMBER.fullmatch(text):
            return jsontext.raw(int(text) if text.isdigit() else float(text))
        case inspect.BoolType() if text in ("true", "false"):
            return Raw(text)
        case inspect.DateTimeType():  # An unescaped + in a query arrives as a space.
            return jsontext.raw(re.sub(r" (?=\d\d:\d\d$)", "+", text))
    return jsontext.raw(text)


def turn_in_path(call: Call) -> int:
    text = call.scope["path_params"]["turn"]
    if not re.fullmatch("[1-9][0-9]{0,15}", text) or int(text) > MAX_OFFSET:
        raise RelayError("bad_request", "the turn must be a turn's id")
    return int(text)


def wants_stream(call: Call) -> bool:
    return b"text/event-stream" in call.headers.get(b"accept", b"")


def last_event_id(call: Call) -> Position | None:
    text = call.headers.get(b"last-event-id")
    return parse_cursor(text.decode("latin-1"), "Last-Event-ID") if text else None


def idempotency_key(call: Call, purpose: bytes, request: bytes) -> IdempotencyKey | None:
    """The Idempotency-Key, if there is one. It counts for one session and one route."""
    if (key := call.headers.get(b"idempotency-key")) is None:
        return None
    if not 0 < len(key) <= _MAX_KEY_BYTES:
        raise RelayError("bad_request", f"Idempotency-Key must have 1 to {_MAX_KEY_BYTES} bytes")
    return IdempotencyKey.of(purpose + b" " + key, request)
