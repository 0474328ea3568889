"""An import: whole turns that have run elsewhere, checked and marked for the log. No I/O."""

import hashlib
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from relay.protocol import frames, jsontext
from relay.protocol.conversation.items import Object
from relay.protocol.errors import RelayError
from relay.protocol.offsets import LAST_MS
from relay.protocol.reads.entries import Details
from relay.protocol.sub_agents import SubAgents
from relay.protocol.turns import MarkedFrame
from relay.protocol.writes import patches


class PreparedImport(NamedTuple):
    frames: list[MarkedFrame]
    fields: dict[str, str]
    """The fields of the session's state that it sets."""
    digest: str
    """The hash of what the caller sent. The frames would not do, since they may have generated ids."""


def prepare(
    given: Sequence[Object],
    limits: frames.Limits,
    max_frames: int,
    *,
    source: object = None,
    title: str | None = None,
    created_at: str | None = None,
) -> PreparedImport:
    """`source` is what the frames were made of. This takes long for a long chat, so run it in a thread."""
    if len(given) > max_frames:
        detail = f"the chat makes {len(given)} frames, and an import may have {max_frames}"
        raise RelayError("too_large", f"{detail} (--max-batch-frames)")
    fields = patches.patched(Details(), {"title": jsontext.raw(title)}) if title else {}
    if created_at is not None:
        fields["origin"] = str(_epoch_ms(created_at))
    sub_agents = SubAgents()
    marked = [sub_agents.attribute(frames.parse(jsontext.dumps(frame), limits)) for frame in given]
    digest = hashlib.sha256(jsontext.dumps([source, fields])).hexdigest()[:32]
    return PreparedImport(marked, fields, digest)


def _epoch_ms(text: str) -> int:
    """A time with no zone is in UTC."""
    try:
        moment = datetime.fromisoformat(text)
        ms = round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)
    except (ValueError, OverflowError):
        ms = 0
    if not 0 < ms <= LAST_MS:
        raise RelayError("bad_request", '"createdAt" must be a time after 1970, like 2025-03-01T12:00:00Z')
    return ms
