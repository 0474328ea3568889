"""Converts files and permission answers between ACP and the chat protocols."""

import base64
import re
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

from relay.dialects.chat import text_files
from relay.protocol import jsontext
from relay.protocol.conversation import placeholders
from relay.protocol.conversation.history import ATTACHMENT_SCHEME
from relay.protocol.conversation.items import Object, RequestItem, object_or_empty, objects_in, string_or
from relay.protocol.jsontext import member
from relay.protocol.permissions import none_selected, selected

_DATA_URL = re.compile(r"data:[^,]*,")
_TEXT_TYPE = re.compile(r"text/|[^;]*[/+-](json|xml|yaml|toml|javascript|sql|sh)(;|$)")
_BINARY = "application/octet-stream"
_NO_NAME = "file"  # ACP requires a name of every link.


class File(NamedTuple):
    media_type: str
    name: str | None
    url: str = ""
    data: str = ""
    """The content in base64. A file has either this or a `url`."""

    @classmethod
    def at(cls, url: str, media_type: object, name: object) -> "File":
        media_type, name = string_or(media_type, _BINARY), string_or(name, None)
        if not (match := _DATA_URL.match(url)):
            return cls(media_type, name, url)
        data = url[match.end() :]
        if not match[0].endswith(";base64,"):
            data = base64.b64encode(unquote_to_bytes(jsontext.well_formed(data))).decode()
        return cls(media_type, name, data=data)

    @classmethod
    def of(cls, block: Object) -> "File | None":
        """The file in an ACP content block, or None if the block holds no file."""
        fields = object_or_empty(block.get("resource")) or block
        media_type, name = (
            string_or(fields.get("mimeType"), _BINARY),
            string_or(member(block, "_meta", "filename"), None),
        )
        if isinstance(data := fields.get("data", fields.get("blob")), str):
            return cls(media_type, name, data=data)
        if isinstance(text := fields.get("text"), str):
            meta, uri = object_or_empty(block.get("_meta")), string_or(fields.get("uri"), "")
            charset = text_files.known_charset(meta.get("charset"))
            return cls(
                string_or(meta.get("mediaType"), string_or(fields.get("mimeType"), "text/plain")),
                name or (None if uri == f"{ATTACHMENT_SCHEME}file" else uri or None),
                data=placeholders.as_base64(text, charset)
                or base64.b64encode(jsontext.well_formed(text).encode(charset, "replace")).decode(),
            )
        if name is None and block.get("name") != _NO_NAME:
            name = string_or(block.get("name"), None)
        return cls(media_type, name, fields["uri"]) if isinstance(fields.get("uri"), str) else None

    @property
    def as_url(self) -> str:
        return self.url or f"data:{self.media_type or _BINARY};base64,{self.data}"

    def block(self, content: bytes | None = None) -> Object:
        """The file as an ACP content block, from which `of` gives the same file back.

        A caller who has the file's `content` spares decoding it from `data`.
        """
        kind, meta = self.media_type.partition("/")[0], {"filename": self.name} if self.name else {}
        uri = ATTACHMENT_SCHEME + quote(jsontext.well_formed(self.name or "file"))
        block: Object
        if self.url:
            block = {"type": "resource_link", "uri": self.url, "name": self.name or _NO_NAME}
            block["mimeType"] = self.media_type
        elif decoded := self._decoded(content):
            text, charset = decoded
            # An agent is not told that a source file is a video, but the front end gets its own type back.
            media_type = self.media_type if _TEXT_TYPE.match(self.media_type) else "text/plain"
            meta |= {} if media_type == self.media_type else {"mediaType": self.media_type}
            meta |= {} if charset == text_files.UTF_8 else {"charset": charset}
            block = {"type": "resource", "resource": {"uri": uri, "mimeType": media_type, "text": text}}
        elif kind in ("image", "audio"):
            block = {"type": kind, "data": self.data, "mimeType": self.media_type}
        else:
            resource = {"uri": uri, "mimeType": self.media_type, "blob": self.data}
            block = {"type": "resource", "resource": resource}
        return block | {"_meta": meta} if meta else block

    def _decoded(self, content: bytes | None) -> tuple[str, str] | None:
        if self.media_type.startswith("image/") and not _TEXT_TYPE.match(self.media_type):
            return None
        try:
            return text_files.decode(content or base64.b64decode(self.data, validate=True))
        except ValueError:
            return None


def parse_body(body: bytes, depth: int) -> Object:
    members = jsontext.parse_object(body, depth, nulls=True)
    return {name: jsontext.loads(value) for name, value in members.items()}


def permission_result(request: Object, approved: bool) -> Object:
    """The result that answers a permission request with yes or no. It prefers the option for this once."""
    verb, options = "allow" if approved else "reject", objects_in(member(request, "params", "options"))
    for kind in (f"{verb}_once", f"{verb}_always"):
        for option in options:
            if option.get("kind") == kind:
                return selected(option.get("optionId"))
    return none_selected()


def is_allowed(request: RequestItem) -> bool:
    chosen = member(request.result, "outcome", "optionId")
    options = objects_in(member(request.request, "params", "options"))
    return any(
        each.get("optionId") == chosen and str(each.get("kind")).startswith("allow") for each in options
    )


def has_exchange(roles: Sequence[object]) -> bool:
    """Whether messages with these roles include a user's message and, later, an answer."""
    return "user" in roles and "assistant" in roles[roles.index("user") :]


def message_id(turn: int, prompt: Object) -> str:
    """The id that the client gave the prompt with these `params`, or else one made from the turn."""
    found: str = string_or(member(prompt, "_meta", "relay", "messageId"), f"user-{turn}")
    return found
