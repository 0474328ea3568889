"""What lies where in the bucket, and the documents that say so. All of this is public. No I/O."""

import hashlib
import re
import secrets
from collections.abc import Iterable
from datetime import datetime
from typing import Any

import msgspec

from relay.protocol.conversation.tree import Fork
from relay.protocol.errors import RelayError
from relay.protocol.feedback import Feedback
from relay.protocol.offsets import epoch_ms
from relay.store.install.policy import Expiry, Policy

MARKER = "install.json"
MANIFEST = "manifest.json"
OWNER = "owner.json"
PROBE = "probe"
TOMBSTONES = "deleted"
SESSIONS = "v1"
_FOLDER = re.compile(SESSIONS + r"/[0-9a-f]{32}/[0-9]+(?=/)")
_TOMBSTONE = re.compile(TOMBSTONES + r"/([0-9a-f]{32})-([0-9]{1,15})")
_LAST_DELETE = re.compile(TOMBSTONES + r"/[0-9a-f]{32}\.json")
_SEGMENT = re.compile(r"([0-9]{6,15})-[0-9a-f]{8}\.(?:jsonl\.gz|folded)(#[0-9]+)?")


class Segment(msgspec.Struct, frozen=True, gc=False):
    """The entries that directly follow the offset `after`, through `last`."""

    name: str
    after: int
    last: int
    turn: int
    """The turn of the segment's last entry."""
    entries: int
    bytes: int
    """The segment's size when it is unpacked."""
    size: int
    crc32: int


class Manifest(msgspec.Struct, rename="camel"):
    """A session as it was last archived."""

    session_id: str
    first: int
    agent: str | None
    closed: bool
    updated_at: datetime
    expires_at: datetime | None
    retention_seconds: float | None
    ending: int | None
    ending_frame: str | None
    segments: list[Segment]
    created_at: datetime | None = None
    title: str | None = None
    agent_title: str | None = None
    prompt_title: str | None = None
    metadata: dict[str, Any] = {}
    config: dict[str, Any] = {}
    usage: dict[str, int] = {}
    forks: list[Fork] = []
    policy: int = 0
    """The version of the policy that its expiry is from."""
    revised: int = 0
    """When, in ms, the session was last patched, closed or rated."""
    original_created_at: datetime | None = None
    """The `createdAt` that an import gave."""
    import_digest: str | None = None
    sub_agents: str = ""
    """The hashes of the announced sub-agents' ids, as `SubAgents.known` has them."""
    feedback: list[Feedback] = []
    title_turn: int | None = None
    """The turn that `prompt_title` is from, by default the first."""

    def expiry(self, policy: Policy) -> Expiry:
        """The session's expiry, with the later changes of the policy applied."""
        retention_ms = None if self.retention_seconds is None else round(self.retention_seconds * 1000)
        noted = Expiry(retention_ms, None if self.expires_at is None else epoch_ms(self.expires_at))
        return policy.expiry(self.policy, epoch_ms(self.updated_at), noted)

    @property
    def last(self) -> int:
        return self.segments[-1].last if self.segments else 0


class LastDelete(msgspec.Struct, rename="camel"):
    """Tells a pool's workers that a session of theirs was deleted, after Redis has forgotten that."""

    agent: str
    deleted_ms: int


def hash_of(session: str) -> str:
    """An id may be `..`, or differ from another only in case, so it is never a part of a path."""
    return hashlib.sha256(session.encode()).hexdigest()[:32]


def home_of(session: str) -> str:
    return f"{SESSIONS}/{hash_of(session)}"


def tombstone_of(session: str, deleted_ms: int) -> str:
    """The path of an empty object. The name has all the facts, so that one listing gives every delete."""
    return f"{TOMBSTONES}/{hash_of(session)}-{deleted_ms}"


def last_delete_of(session: str) -> str:
    """The path of a `LastDelete`. Finding one tombstone by its name would take a listing of them all."""
    return f"{TOMBSTONES}/{hash_of(session)}.json"


def is_of_a_delete(path: str) -> bool:
    return bool(_TOMBSTONE.fullmatch(path) or _LAST_DELETE.fullmatch(path))


def parse_tombstone(path: str) -> tuple[str, int] | None:
    """The id's hash, and the time of the delete."""
    return (match[1], int(match[2])) if (match := _TOMBSTONE.fullmatch(path)) else None


def folder_of(session: str, first: int) -> str:
    """An id that has expired can be used again, and then has another first offset."""
    return f"{home_of(session)}/{first}"


def folder_in(path: str) -> str | None:
    return match[0] if (match := _FOLDER.match(path)) else None


def parse_folder(folder: str) -> tuple[str, int]:
    """The id's hash, and the session's first offset."""
    _, hashed, first = folder.split("/")
    return hashed, int(first)


def next_name(listed: list[Segment]) -> str:
    """The next segment's name: the upload's number, and a random part that differs for each attempt.

    Redis records only the number. If a failover loses that record, the next attempt makes it again.
    """
    return f"{upload_of(listed[-1].name) + 1 if listed else 1:06}-{secrets.token_hex(4)}.jsonl.gz"


def folded_name(segment: str) -> str:
    """The name of the object that has a segment's folded turns."""
    return segment.removesuffix(".jsonl.gz") + ".folded"


def with_folded(segments: Iterable[str]) -> set[str]:
    """The names of these segments, and of their folded turns."""
    return {name for segment in segments for name in (segment, folded_name(segment))}


def upload_of(path: str) -> int:
    """The upload's number, or 0 if the path is neither a segment's nor that of its folded turns."""
    return int(match[1]) if (match := _SEGMENT.fullmatch(path.rpartition("/")[2])) else 0


def is_manifest(path: str) -> bool:
    """Whether the path is the session's own manifest, or one that was set aside."""
    return path.rpartition("/")[2].startswith("manifest") and path.endswith(".json")


def parse_manifest(data: bytes, path: str) -> Manifest:
    try:
        return msgspec.json.decode(data, type=Manifest)
    except ValueError as error:
        raise RelayError("archive_damaged", f"{path} is damaged: {error}") from None


def encode_segments(segments: list[Segment]) -> bytes:
    """The segments as Redis keeps them, without the fields' names."""
    return msgspec.json.encode([msgspec.structs.astuple(segment) for segment in segments])


def parse_segments(text: str | bytes | None) -> list[Segment]:
    return [Segment(*row) for row in msgspec.json.decode(text or "[]")]
