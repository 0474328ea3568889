"""What a worker and the relay exchange, and `Work`, which is all that a worker can do.

`WorkService` does it on the store, in a replica or in a worker that has a Redis URL. `RemoteWork` asks a
replica over HTTP. docs/reference/worker-protocol.md describes the routes.
"""

import hashlib
import re
from collections.abc import Awaitable, Sequence
from typing import Annotated, Any, Literal, Protocol, Self

from msgspec import Meta, Struct

from relay.protocol.errors import RelayError
from relay.protocol.files import FileContent
from relay.protocol.offsets import MAX_OFFSET
from relay.protocol.options import Config, Offer, Value
from relay.protocol.schema import JsonObject, Name, Offset, Turn, doc
from relay.protocol.turns import MAX_STEPS, MarkedFrame
from relay.protocol.writes.appends import Ack, Writer

WORKER_HEADER = "Relay-Worker"
WORKER_ID_PATTERN = r"^(?:([!-~]{1,200}):)?[!-9;-~]{16,200}$"
MAX_POLL_SECONDS, POLL_HEARTBEAT_SECONDS = 300, 15
MAX_LOOKUPS = 200
MAX_HISTORY_TURNS = 1_000_000


class WorkerIdentity(Struct, frozen=True):
    """One running worker, as the store knows it."""

    pool: str
    digest: str
    """The hash of the worker's id. Only who knows that id has the rights of the worker's claims."""
    name: str
    """What others are shown, and what tickets and notices are addressed to."""
    hosts: bool = False
    """Whether its claims also let it use a session between turns, until another writer claims a turn."""

    @classmethod
    def parse(cls, pool: str, worker_id: str, *, hosts: bool = False) -> Self:
        """An id is a random secret, with or without a label and a colon before it."""
        if not (match := re.fullmatch(WORKER_ID_PATTERN, worker_id)):
            detail = (
                f"the header {WORKER_HEADER} must have a random id of 16 or more characters, such as a UUID"
            )
            raise RelayError("bad_request", detail)
        digest = hashlib.sha256(worker_id.encode()).hexdigest()[:32]
        return cls(pool, digest, f"{match[1] or 'worker'}:{digest[:12]}", hosts)


_TicketIds = Annotated[
    list[Annotated[str, Meta(pattern=r"^[0-9]{1,15}-[0-9]{1,15}$(?!\n)")]], Meta(max_length=2000)
]


class Poll(Struct, rename="camel", forbid_unknown_fields=True):
    room: Annotated[int, Meta(ge=0, le=1000), doc("How many more turns the worker can take now.")] = 1
    wait: Annotated[
        float, Meta(ge=0, le=MAX_POLL_SECONDS), doc("Seconds to wait while there is nothing to return.")
    ] = 25
    cursor: Annotated[
        Offset, Meta(le=MAX_OFFSET), doc("That of the last poll's result. Only later notices are returned.")
    ] = 0
    skip: Annotated[_TicketIds, doc("Tickets that the worker has, and is not to be given again.")] = []
    claimed: Annotated[
        _TicketIds, doc("Tickets whose turns the worker has claimed. They leave the queue at once.")
    ] = []
    draining: Annotated[
        bool, doc("The worker takes no more turns, so prompts of its sessions do not wait for it.")
    ] = False
    stateless: Annotated[
        bool,
        doc("The pool's workers keep nothing between turns, so a prompt waits only briefly for a full one."),
    ] = False


class WaitingTurn(Struct, rename="camel"):
    """A turn that waits for a worker. The first append that names it claims it."""

    session_id: Name
    turn: Turn
    resume_token: Annotated[
        Offset, doc("Not 0 if another worker has had the turn. The claim must repeat it.")
    ]
    ticket: Annotated[str, doc("Its entry in the pool's queue.")]
    waited: Annotated[float, doc("For how many seconds it has waited.")]


NoticeKind = Literal["turn", "config", "deleted"]


class Notice(Struct, rename="camel"):
    """A hint that something has changed in one of the worker's sessions. It may come twice, or not at all."""

    session_id: Name
    kind: Annotated[
        NoticeKind, doc("`turn`: the next append's result has a cancel or an answer, or is a refusal.")
    ]


class PollResult(Struct):
    turns: list[WaitingTurn]
    notices: list[Notice]
    cursor: Offset


class SessionStatus(Struct, rename="camel"):
    session_id: Name
    status: Annotated[
        Literal["exists", "deleted", "unknown"],
        doc("`unknown` is a session that has expired, never existed, or belongs to another pool."),
    ]
    created_ms: Annotated[int | None, doc("It differs when an id is used again. In ms since the epoch.")] = (
        None
    )
    expires_ms: int | None = None
    deleted_ms: Annotated[
        int | None,
        doc("With `unknown`: the pool had a session with this id, which was deleted then, over 7 days ago."),
    ] = None


_Texts = Annotated[list[Annotated[str, Meta(max_length=2000)]], Meta(max_length=MAX_STEPS)]


class Reached(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """How far a running step, or the function outside all steps, has come since the last record."""

    path: _Texts = []
    steps: Annotated[_Texts, doc("The names of the steps that it has begun.")] = []
    message_ids: Annotated[
        list[str | None], doc("What it was told each time it asked for its message's id.")
    ] = []
    said: Annotated[
        list[int], doc("At a suspension: checksums of what it has said since its last step.")
    ] = []


class StepRecord(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """What a turn keeps of a finished step, or of a suspension. Only the turn's workers can read it."""

    path: Annotated[_Texts, doc("The step's name, after those of the steps that it runs in.")] = []
    result: Annotated[str | None, doc("As JSON text. The record of a suspension has none.")] = None
    segments: Annotated[_Texts, doc("The segments of the turn's output that a retry keeps from now on.")] = []
    reached: list[Reached] = []


class Checkpoint(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """What a worker stores for whichever worker has the turn next."""

    writer: Annotated[str, Meta(max_length=64), doc("The id under which the worker holds the turn.")]
    usage: Annotated[dict[str, Annotated[int, Meta(ge=0, le=10**12)]], Meta(max_length=20)] = {}
    seconds: Annotated[float, Meta(ge=0), doc("How long workers have run the turn.")] = 0.0
    step: StepRecord | None = None
    number: Annotated[
        int, Meta(ge=1), doc("Higher for each of this writer's steps. A repeat is not stored.")
    ] = 1
    release: Annotated[
        Literal["hand_over", "retry"] | None,
        doc("Give the turn to another worker. `retry` uses up an attempt, and ends a turn that has none."),
    ] = None


class Progress(Struct, rename="camel"):
    """What a turn has so far, for the worker that resumes it."""

    answers: Annotated[dict[str, str | None], doc("The chosen `optionId` for each `toolCallId`.")] = {}
    answered_by: Annotated[str | None, doc("The subject of the last answer.")] = None
    usage: dict[str, int] = {}
    seconds: Annotated[float, doc("How long workers have run the turn.")] = 0.0
    attempt: Annotated[int, doc("Counted from 1. A suspension and a hand-over do not raise it.")] = 1
    is_retry: Annotated[bool, doc("Whether the worker before this one was lost.")] = False
    steps: list[StepRecord] = []
    decisions: Annotated[
        dict[str, tuple[str, str | None]],
        doc("The chosen `optionId` and the subject, for each request that had a `_meta.relay.key`."),
    ] = {}
    unfinished: Annotated[
        list[tuple[Offset, Offset]], doc("The `ranges` of a revision that withdraws the unfinished output.")
    ] = []
    shortened: Annotated[
        dict[str, str], doc("By `messageId`, the finished part of a message that went on.")
    ] = {}


class AgentContext(Struct, omit_defaults=True):
    """A worker's note of where a stdio agent keeps a session's conversation."""

    agent_session: Annotated[str, Meta(max_length=4096)]
    turns: Annotated[list[int], Meta(max_length=100), doc("The last turns that the agent was given.")]
    usual: Annotated[dict[str, str | bool], doc("The values that the agent's options began with.")] = {}


_HasEarlier = Annotated[bool, doc("Whether the path has turns before these, which `maxTurns` has left out.")]
_IsCut = Annotated[bool, doc("Whether a limit on the text, or a gap in the log, has left something out.")]


class History(Struct, rename="camel"):
    messages: Annotated[list[dict[str, str]], doc("Each has a `role`, `user` or `assistant`, and `content`.")]
    has_earlier: _HasEarlier
    is_cut: _IsCut


class ConversationTurns(Struct, rename="camel"):
    turns: Annotated[list[JsonObject], doc("As `/turns` gives them.")]
    has_earlier: _HasEarlier
    is_cut: _IsCut


class AgUiThread(Struct, rename="camel"):
    """The conversation as an AG-UI client would have it."""

    messages: list[JsonObject]
    state: Any
    has_earlier: _HasEarlier
    is_cut: _IsCut
    turn_of: Annotated[dict[str, int], doc("The turn of each message, also of those that are left out.")]
    first_id_of: Annotated[
        dict[str, str], doc("For a message that a snapshot has renamed, its ACP `messageId`.")
    ]
    prompt_turns: Annotated[
        dict[str, int], doc("The turn of each prompt, by the id that its message had at first.")
    ]
    patch_bytes: Annotated[int, doc("The size of the patches since the log last had the whole state.")]
    answers: Annotated[
        dict[str, Any],
        doc("By the endpoint's id, the result of each interrupt that the turn last waited for."),
    ]
    used_ids: Annotated[
        list[str] | None,
        doc("The ids of the session's interrupts. Null if it has turns that are not on this path."),
    ]


class AiSdkChat(Struct, rename="camel"):
    """The conversation as `useChat` would have it."""

    id: Annotated[str, doc("The chat's id as its page knows it, which lacks the session's prefix.")]
    messages: list[JsonObject]
    has_earlier: _HasEarlier
    is_cut: _IsCut
    body: Annotated[
        JsonObject | None, doc("What the page sent with its approvals, in place of the prompt's `_meta`.")
    ]


class Work(Protocol):
    """A method that names a session raises `forbidden`, unless the worker holds its turn or hosts it."""

    async def poll(self, request: Poll) -> PollResult:
        """Wait for turns and notices. While a poll waits, the worker counts as alive."""

    async def announce(self, offer: Offer) -> None:
        """Say what the pool offers."""

    def append(
        self, session: str, frames: Sequence[MarkedFrame], *, turn: int | None, writer: Writer
    ) -> Awaitable[Ack]:
        """A turn is claimed, renewed, suspended and ended by appends, each in one step with its frames."""

    async def look_up(self, sessions: Sequence[str]) -> list[SessionStatus]:
        """Whether these sessions of the pool still exist, for up to `MAX_LOOKUPS`. It needs no claim."""

    async def document(self, session: str) -> dict[str, Any]:
        """The session, as `GET /v1/sessions/{id}` gives it."""

    async def amend_config(self, session: str, as_read: Config, changes: dict[str, Value | None]) -> None:
        """Store the choices that the agent has made itself, unless the config is no longer `as_read`."""

    async def agent_context(self, session: str) -> AgentContext | None: ...

    async def set_agent_context(self, session: str, context: AgentContext) -> None: ...

    async def file(self, session: str, file_id: str) -> FileContent:
        """One of the session's files. Raises `not_found` if the session has no such file."""

    async def answer_after(self, session: str, key: str, after: int) -> bytes | int | None:
        """Look for the answer to a request that was made between turns, when no append brings answers.

        Returns its frame, or the offset to look on from, or None if the request can no longer be answered.
        """

    async def prompt_of(self, session: str, turn: int) -> dict[str, Any]:
        """The `params` of the turn's prompt, with its claims. Raises `turn_ended` if that is trimmed."""

    async def cancel_of(self, session: str, turn: int) -> dict[str, Any] | None:
        """The `params` of the running turn's last cancel."""

    async def progress(self, session: str, turn: int) -> Progress: ...

    async def checkpoint(self, session: str, turn: int, checkpoint: Checkpoint) -> None:
        """Raises `turn_ended` unless the checkpoint's writer still holds the turn."""

    async def history(
        self, session: str, turn: int, max_turns: int, max_chars: int, *, tools: bool
    ) -> History:
        """The turns before that one, as messages of text."""

    async def conversation(self, session: str, turn: int, max_turns: int) -> ConversationTurns:
        """The turns up to that one, as `/turns` gives them."""

    async def ag_ui_thread(self, session: str, turn: int, max_turns: int) -> AgUiThread:
        """The turns up to that one, as the messages and the state of an AG-UI thread."""

    async def ai_sdk_chat(self, session: str, turn: int, max_turns: int) -> AiSdkChat:
        """The turns up to that one, as the AI SDK's messages."""

    async def turns_between(self, session: str, earlier: int, turn: int, max_turns: int) -> int | None:
        """How many turns of the path lie between these two. None if the earlier one is on another branch."""
