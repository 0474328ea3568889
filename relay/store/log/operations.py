"""What Python and write.lua exchange: a small type for each operation, their context, and the result."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from relay.protocol.turns import MarkedFrame, Note
from relay.protocol.work import WorkerIdentity
from relay.protocol.writes.appends import Writer
from relay.store.events import Action


class Operation(msgspec.Struct, tag_field="type", omit_defaults=True, gc=False):
    pass


class Append(Operation, tag="append"):
    """Store a writer's frames, or renew its lease. This makes the session if need be."""

    turn: int | None = None
    writer: Writer | None = None
    records_only: bool = False
    worker: WorkerIdentity | None = None
    sub_agents_seen: str | None = None
    """The version of the session's sub-agents by which the frames were attributed. Another is refused."""
    sub_agents: tuple[str, str | None] | None = None
    """If the frames announce any, the sub-agents after them and that version."""


class Leave(Operation, tag="leave"):
    """Forget a writer that will send nothing more."""

    writer: str
    worker: WorkerIdentity | None = None


class Prompt(Operation, tag="prompt"):
    """Start a turn that waits for a worker."""

    queue_ms: int
    replay_only: bool = False
    claims: str | None = None
    """JSON for the turn's workers, which the state has until the turn ends."""


class Enqueue(Operation, tag="enqueue"):
    """Let a prompt wait for the open turn to end."""

    queue_ms: int
    claims: str | None = None


class Unqueue(Operation, tag="unqueue"):
    prompt: str


class StartQueued(Operation, tag="start_queued"):
    """Start the turn of the first queued prompt, which must be this one.

    A large prompt is refused with `needs_frame`, unless its frame comes with the operation.
    """

    prompt: str


class Cancel(Operation, tag="cancel"):
    turn: int | None = None


class Reply(Operation, tag="reply"):
    turn: int | None = None


class Checkpoint(Operation, tag="checkpoint"):
    """Store what the turn's next worker needs, and with `release` give the turn up for that cause."""

    turn: int
    worker: WorkerIdentity
    writer: str
    carried: str
    number: int
    usage: list[int] | None = None
    step: str | None = None
    release: str | None = None


class Create(Operation, tag="create"):
    agent: str | None
    fields: dict[str, str]
    lists_later: bool = False
    """Whether the caller makes sure by itself that the list has the session."""


class Import(Operation, tag="import_turns"):
    """Store whole turns that have run elsewhere, in a session that has none. This makes it if need be."""

    agent: str
    fields: dict[str, str]
    digest: str
    """The hash of what is imported, which distinguishes a repeat from another import."""


class ChangePool(Operation, tag="change_pool"):
    """Give the session to another pool, if its log still ends at `tail`."""

    agent: str
    tail: int


class Update(Operation, tag="update"):
    """Set fields of the session's document, if the `expected` fields match. An empty text means no value."""

    fields: dict[str, str]
    expected: dict[str, str]


class Rate(Operation, tag="rate"):
    """Set a subject's feedback on a turn. Without a `rating`, take it back."""

    turn: int
    whose: str
    """The start of the subject's line."""
    subject: str | None = None
    rating: int | None = None
    line: str | None = None
    """The new line, up to its time."""


class Load(Operation, tag="load"):
    """One step of writing a whole session whose offsets are given. loading.lua has the rules."""

    loader: str
    step: Literal["begin", "go_on", "renew", "abandon"]
    after: int = 0
    """The offset that the frames follow."""
    offsets: Sequence[int] = ()
    turns: Sequence[int] = ()
    fields: dict[str, str] = {}
    finishes: bool = False
    undeletes: bool = False


class Close(Operation, tag="close"):
    pass


class Delete(Operation, tag="delete"):
    deleted_ms: int | None = None
    """The time of an earlier delete, if a backup has brought the session back."""


class Settle(Operation, tag="settle"):
    """End an overdue turn, and rebuild a state that Redis has evicted."""


class Pause(Operation, tag="pause"):
    """Ask the session's other writers to wait for a staged write, for at most that long."""

    ms: int


class Context(msgspec.Struct, omit_defaults=True, kw_only=True, gc=False):
    """What any operation may need to know of its caller and of the install."""

    channel: str
    lease_ms: int
    timeout_ms: int
    cancel_ms: int
    connected_ms: int
    """How long the caller has been connected to this Redis without a break."""
    guard: str
    guarded_until_ms: int | None
    policy: int = 0
    """The version of the policy that `retention_ms` and `max_frames` are from."""
    retention_ms: int | None = None
    max_frames: int | None = None
    archives: bool = False
    restored_ms: int = 0
    doubted_ms: int = 0
    is_replicated: bool = False
    is_relay: bool = False
    """Whether the caller is a replica of the relay, and not a writer that has a Redis URL."""
    may_create: bool = False
    is_redis_full: bool = False
    digest: str | None = None
    """The hash of the HTTP request that came with an Idempotency-Key."""
    actions: Sequence[Action] = ()
    staging_id: str | None = None
    """In a plan, this followed by a frame's number stands in for that frame. It also owns a `Pause`."""
    staged_sizes: list[int] | None = None
    """Asks for a plan. These are the sizes of the first frames, whose texts are left out."""
    ignores_pause: bool = False


class Result(msgspec.Struct, gc=False):
    refused: str = ""
    detail: str = ""
    offset: int = 0
    turn: int | None = None
    prompt: str = ""
    prompt_frame: str = ""
    claims: str = ""
    """`prompt_frame` and `claims` are set only for a worker that has just claimed the turn."""
    cancelled: bool = False
    replies: list[str] = []
    large_reply: tuple[int, int] | None = None
    """The offset and the size of an answer that follows `replies`, and that the script has not read."""
    received: int = 0
    after: int = 0
    replayed: bool = False
    queued: str = ""
    created: bool = False
    created_ms: int = 0
    """When the session was made. Only the result of a `Load` has this."""
    updated_ms: int = 0
    retention_ms: int | None = None
    added: int = 0
    pool: str = ""
    is_crowded: bool = False
    notify: str = ""
    """The name of a worker that must hear of this change."""


class _FrameDetails(msgspec.Struct, omit_defaults=True, gc=False):
    key: str = ""
    id: str = ""
    note: Note | None = None


def encode_frames(frames: Sequence[MarkedFrame]) -> tuple[bytes, bytes, list[bytes]]:
    """The frames' marks, the details that only a few frames have, and the frames' texts."""
    marks, details, texts = bytearray(), {}, []
    for number, frame in enumerate(frames, 1):
        marks += frame.mark
        texts.append(frame.data)
        if frame.key or frame.id or frame.note:
            # The script has no use for a sub-agent's id, which may hold what msgpack cannot.
            note = None if frame.note and frame.note.announces else frame.note
            details[number] = _FrameDetails(frame.key, frame.id, note)
    return bytes(marks), encode(details) if details else b"", texts


encode = msgspec.msgpack.Encoder().encode
decode_result = msgspec.msgpack.Decoder(Result).decode
