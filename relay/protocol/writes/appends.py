"""What a writer that numbers its frames sends with an append, and what it gets back."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from relay.protocol.schema import doc

WIND_DOWN_BYTES = 1024 * 1024
"""A full Redis takes an append of up to this size if it ends the running turn."""


class Retries(msgspec.Struct, rename="camel", forbid_unknown_fields=True, gc=False):
    """What is to become of a turn if its worker is lost."""

    count: Annotated[int, Meta(ge=0, le=100), doc("How many more attempts the turn gets after its first.")]
    answer_seconds: Annotated[
        float, Meta(gt=0, le=1e12), doc("How long it may first wait for answers to the worker's requests.")
    ] = 1800


class Writer(msgspec.Struct, gc=False):
    id: str
    name: str
    """Shown to other writers while this one holds the lease."""
    number: int
    """The number of the batch's first frame, counted from 1. For an empty batch, that of the next frame."""
    lease: float = 0.0
    """Seconds to hold the turn that runs after this batch; 0 for a writer that is in no turn."""
    hole: bool = False
    """Whether frames before `number` that the log lacks are lost for good."""
    received: int = 0
    """The offset of the last answer that the writer has received."""
    leaving: bool = False
    """Whether the writer will send nothing more, so that the log can forget it."""
    resume_token: int = 0
    """For a worker that takes a suspended turn on, the token on its ticket."""
    retries: Retries | None = None


class Ack(msgspec.Struct, gc=False):
    offset: int = 0
    turn: int | None = None
    """The turn that runs after the append."""
    cancelled: bool = False
    prompt_id: str = ""
    """The JSON id of that turn's prompt."""
    replies: list[str] = []
    """For the lease's holder: answers to its requests, up to offset `received`."""
    received: int = 0
    after: int = 0
    """For a prompt: the offset before it."""
    replayed: bool = False
    """Whether this repeats the answer to an earlier request with the same Idempotency-Key."""
    queued: str = ""
    """For a prompt that has to wait: the id that its frame will have."""
    retention: float = 0.0
    expected: int = 0
    """If not 0, nothing was stored: the log lacks the writer's frames from this number on."""
    prompt: dict[str, Any] | None = None
    """For a worker's claim: what `Work.prompt_of` would give, unless that is large."""
