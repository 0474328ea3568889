"""The lines of an export. docs/reference/export.md describes the format, which is public. No I/O."""

from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, Literal, cast

import msgspec
from msgspec import Meta, Raw

from relay.protocol import jsontext
from relay.protocol.conversation.tree import Fork
from relay.protocol.feedback import MAX_COMMENT_CHARS, Rating
from relay.protocol.files import ID_PATTERN
from relay.protocol.notes import TITLE_CHARS
from relay.protocol.offsets import MAX_OFFSET
from relay.protocol.turns import MAX_FORKS

VERSION = 1
MEDIA_TYPE = "application/x-ndjson"

MarkLetter = Literal["p", "s", "u", "e", "a", "r", "c", "k", "o", "h", "x"]
_Count = Annotated[int, Meta(ge=0, le=MAX_OFFSET)]
_Offset = Annotated[int, Meta(ge=1, lt=MAX_OFFSET)]
_Time = Annotated[datetime, Meta(tz=True)]
_Title = Annotated[str, Meta(max_length=TITLE_CHARS)] | None


class _Line(msgspec.Struct, tag_field="type", rename="camel", gc=False):
    pass


class Start(_Line, tag="export"):
    version: int
    prefix: str = ""
    exported_at: str = ""
    sessions: _Count = 0
    """At most this many follow. Some may be deleted before their turn comes."""


class SessionStart(_Line, tag="session"):
    session_id: str
    offset: _Count
    created_at: _Time
    updated_at: _Time
    agent: str | None = None
    closed: bool = False
    title: _Title = None
    agent_title: _Title = None
    prompt_title: _Title = None
    metadata: dict[str, Any] = {}
    config: dict[str, Any] = {}
    usage: dict[str, _Count] = {}
    forks: Annotated[list[Fork], Meta(max_length=MAX_FORKS)] = []


class File(_Line, tag="file"):
    id: Annotated[str, Meta(pattern=f"^{ID_PATTERN}$")]
    name: str
    media_type: str
    size: _Count


class FilePart(_Line, tag="part"):
    crc32: int
    data: bytes
    """msgspec writes it as base64."""


class LogEntry(_Line, tag="entry"):
    offset: _Offset
    turn: int
    mark: MarkLetter
    frame: Raw


class Gap(_Line, tag="gap"):
    after: _Count
    through: _Offset


class TurnFeedback(_Line, tag="feedback"):
    turn: _Offset
    subject: str | None
    rating: Rating
    comment: Annotated[str, Meta(max_length=MAX_COMMENT_CHARS)] | None
    updated_at: _Time


class Damage(_Line, tag="damage"):
    """The archive has lost a part of the session, so the export lacks it too."""

    detail: str


class SessionEnd(_Line, tag="end"):
    lines: _Count
    """Those between the session's first line and this one."""
    deleted: bool = False
    """The session was deleted while it was being exported, so its lines are not all of it."""


class End(_Line, tag="complete"):
    sessions: _Count
    damaged: _Count = 0


Line = Start | SessionStart | File | FilePart | LogEntry | Gap | TurnFeedback | Damage | SessionEnd | End

decode: Callable[[bytes], Line] = jsontext.decoder(cast(Any, Line))
_encode = msgspec.json.Encoder().encode


def encode(line: Line) -> bytes:
    # A frame is on one line already. Other text may have what some programs take for a line's end.
    return (
        _encode(line) if isinstance(line, LogEntry | FilePart) else jsontext.one_line(_encode(line))
    ) + b"\n"
