"""What people think of a turn. No I/O.

Feedback is no frame. It can be changed and taken back, and neither the agent nor a stream's readers get it.
So a session's state has it: a field for each rated turn, with a line for each subject.
"""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Literal

import msgspec

from relay.protocol.offsets import MAX_OFFSET, epoch_ms, moment_of

MAX_COMMENT_CHARS = 2000
MAX_RATINGS, MAX_BYTES = 5000, 2**20
"""Of one session."""

Rating = Literal[1, -1]

_decode_line = msgspec.json.Decoder(tuple[str | None, Rating, str | None, int]).decode


class Feedback(msgspec.Struct, frozen=True, rename="camel"):
    """One subject's feedback on one turn, as a manifest and an export have it."""

    turn: Annotated[int, msgspec.Meta(ge=1, le=MAX_OFFSET)]
    subject: str | None
    rating: Rating
    comment: str | None
    updated_at: Annotated[datetime, msgspec.Meta(tz=True)]

    @property
    def updated_ms(self) -> int:
        return epoch_ms(self.updated_at)


def field_of(turn: int) -> str:
    return f"v:{turn}"


def start_of_line(*values: object) -> str:
    """How a line with these first values begins. With them the script finds a line, and parses no JSON."""
    return msgspec.json.encode(values)[:-1].decode() + ","


def parse(turn: int, text: str | bytes) -> list[Feedback]:
    """The feedback in a turn's field, oldest first."""
    lines = map(_decode_line, (text.encode() if isinstance(text, str) else text).splitlines())
    return [Feedback(turn, who, rating, comment, moment_of(ms)) for who, rating, comment, ms in lines]


def as_fields(feedback: Iterable[Feedback]) -> dict[str, str]:
    """The state's fields for all of a session's feedback."""
    lines = defaultdict[str, list[str]](list)
    for each in {(each.turn, each.subject): each for each in feedback}.values():
        start = start_of_line(each.subject, each.rating, each.comment)
        lines[field_of(each.turn)].append(f"{start}{each.updated_ms}]\n")
    fields = {name: "".join(texts) for name, texts in lines.items()}
    count, size = sum(map(len, lines.values())), sum(len(text.encode()) for text in fields.values())
    return fields | {"ratings": str(count), "rating_bytes": str(size)} if fields else {}
