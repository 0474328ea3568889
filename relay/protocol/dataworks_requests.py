"""A DataWorks request: `Id` and `Params`, as a form or as JSON."""

from urllib.parse import parse_qsl

import msgspec
from msgspec import Raw

from relay.protocol import batches, jsontext
from relay.protocol.errors import RelayError
from relay.protocol.offsets import Position, parse_cursor

_MAX_ID_BYTES = 1024  # every frame of the answer repeats it


class Request(msgspec.Struct):
    id: str | None
    params: dict[str, Raw]
    """Masked JSON text."""

    def load_after(self) -> Position:
        """Where `LoadAgentSession` starts."""
        meta = _object(self.params.get("Meta"), "Params.Meta", 500)
        if "BeginLogOffset" not in meta or bytes(meta.get("IsReload", b"")).strip(b'"').lower() == b"false":
            return 0
        text = bytes(meta["BeginLogOffset"]).strip(b'"').decode("latin-1")
        return 0 if text in ("", "-1") else parse_cursor(text, "BeginLogOffset")


def parse(body: bytes, query: bytes, depth: int) -> Request:
    """The body says which spelling it is: curl calls everything a form."""
    if body.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")):
        fields = batches.parse_object(body, depth)
    else:
        try:
            pairs = parse_qsl((query + b"&" + body.strip()).decode(), errors="strict", max_num_fields=100)
        except ValueError:
            raise RelayError("bad_request", "the form is not UTF-8, or has over 100 fields") from None
        fields = {name: Raw(msgspec.json.encode(value)) for name, value in pairs}
    given = bytes(fields.get("Id", b""))
    if len(given) > _MAX_ID_BYTES:
        raise RelayError("bad_request", f"Id is longer than {_MAX_ID_BYTES} bytes")
    call_id = given.decode() if given.isdigit() else jsontext.string(given)
    return Request(call_id or None, _object(fields.get("Params"), "Params", depth))


def _object(value: Raw | None, name: str, depth: int) -> dict[str, Raw]:
    """An object, or a string that holds one."""
    text = jsontext.string(value)
    return batches.parse_object(
        jsontext.unmask(bytes(value or b"")) if text is None else text.encode(), depth, name
    )
