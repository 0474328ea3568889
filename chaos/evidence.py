"""What a run records for the checker. Times are those of `time.monotonic`, which all its processes share.

Every frame that a writer makes has a label, `ATTEMPT NUMBER`. An attempt is one writer's go at one turn.
A reply's label is `ATTEMPT REQUEST`.
"""

import json
from dataclasses import dataclass, field
from typing import NamedTuple


class Frame(NamedTuple):
    offset: int
    kind: str
    """`prompt`, `start`, `chunk`, `ask`, `notice`, `end`, `client` (a cancel or a reply) or `hole`."""
    text: str
    """The label of a prompt, a chunk or a reply, or the reason of an ending."""

    @property
    def labels(self):
        """A Publisher's label ends with a semicolon, since a busy one joins several into one chunk."""
        return self.text.removesuffix(";").split(";")


class Gap(NamedTuple):
    through: int
    at: float


class Passed(NamedTuple):
    """The DataWorks dialect has moved the cursor over a cancel or a reply, which it does not show."""

    offset: int


class Reset(NamedTuple):
    cursor: int
    at: float


class Refused(NamedTuple):
    """An answer that makes a client give up."""

    why: str


@dataclass
class Write:
    writer: str
    labels: list[str]
    sent_at: float
    acknowledged_at: float | None = None
    repairs: bool = False
    """Whether its writer is a Publisher."""
    acknowledged_through: int | None = None
    """No frame of it had a later offset when it was acknowledged. A queued prompt has no offset yet."""
    if_running: str | None = None
    """For a prompt to a worker, whether it was to `reject`, `queue` or `interrupt`."""
    queued_before: int | None = None
    """For a prompt that had to wait: it was in the queue before Redis gave out this offset."""


@dataclass
class Answer:
    """What a chat page showed of one turn when its response was over."""

    client: str
    started_at: float
    ended_at: float
    text: str
    prompt: str | None = None
    turn: int | None = None
    """A page knows its turn by the prompt's label, by its offset, or by both."""
    error: str | None = None
    asks: bool = False
    """Whether it showed a request for an approval, and so did not claim that the turn was over."""
    resumes: int = 0


@dataclass
class Delete:
    """A session that a client writes to once and then deletes."""

    session: str
    created_at: float
    """When its turn was first sent."""
    missed_at: float | None = None
    """When the relay said that there was no such session, although it had acknowledged the turn."""
    acknowledged_at: float | None = None
    remains: list[str] = field(default_factory=list)
    """What was left of it at the end of the run."""


class Webhook(NamedTuple):
    """One request that the receiver got."""

    id: str
    event: dict
    is_signed: bool
    status: int | None
    """What the receiver answered, if it did."""


class Failover(NamedTuple):
    """All that was stored before `start` had reached the replicas. At `end` there was one primary again."""

    start: float
    end: float
    is_rollback: bool = False
    """Whether it was a fault of two nodes. Only such a fault may lose what was acknowledged."""


class Trim(NamedTuple):
    through: int
    at: float
    first: int = 0
    """The first offset that it took. What lay before that may be in the archive."""


@dataclass
class Session:
    name: str
    plain: bool = False
    """Whether a plain HTTP client writes its turns."""
    log: list[Frame] = field(default_factory=list)
    """Straight from Redis and the bucket: what was trimmed, and what was there at the end."""
    ids: dict[int, object] = field(default_factory=dict)
    """The JSON-RPC id of each prompt and ending, by offset."""
    writes: list[Write] = field(default_factory=list)
    stops: list[tuple[str, float]] = field(default_factory=list)
    """When a writer was killed, or was told that it had lost its turn."""
    failovers: list[Failover] = field(default_factory=list)
    after_rollback: bool = False
    """Whether any shard was rolled back. The queue and the heartbeats may lie on another than its own."""
    trims: list[Trim] = field(default_factory=list)
    histories: dict[str, list] = field(default_factory=dict)
    answers: list[Answer] = field(default_factory=list)
    dataworks: list[str] = field(default_factory=list)
    """The histories in the dialect that leaves the client's cancels and replies out."""
    parents: dict[int, int] = field(default_factory=dict)
    """By their offsets, what the prompts that edit have as their parent."""
    refused_parents: list[int] = field(default_factory=list)
    paths: list[tuple[str, str, float, float]] = field(default_factory=list)
    """A prompt's label, that of the prompt before it as a worker was told, and when it asked and was told."""

    @property
    def rollbacks(self):
        return [each for each in self.failovers if each.is_rollback]

    def add_entries(self, entries):
        """Take a reply of XRANGE."""
        texts = ((entry_id, fields[fields.index(b"frame") + 1]) for entry_id, fields in entries)
        self.add_frames((offset_of(entry_id), json.loads(text or "{}")) for entry_id, text in texts)

    def add_frames(self, messages):
        """Take offsets and their messages. An entry may have been archived just as it was trimmed."""
        known = set(self.log)
        for offset, message in messages:
            known.add(frame_of(offset, message))
            if "id" in message:
                self.ids[offset] = message["id"]
            if "parent" in (ours := message.get("params", {}).get("_meta", {}).get("relay", {})):
                self.parents[offset] = ours["parent"]
        self.log = sorted(known)


def offset_of(entry_id):
    ms, seq = entry_id.split(b"-")
    return int(ms) * 1000 + int(seq)


def frame_of(offset, message):
    if not message:
        return Frame(offset, "hole", "")
    if "outcome" in message.get("result", ()) or message.get("method") == "session/cancel":
        return Frame(offset, "client", message.get("result", {}).get("_meta", {}).get("label", ""))
    if message.get("method") == "session/request_permission":
        return Frame(offset, "ask", message["params"]["toolCall"]["toolCallId"])
    if "result" in message:
        return Frame(offset, "end", message["result"]["stopReason"])
    if "error" in message:
        return Frame(offset, "end", message["error"]["data"]["reason"])
    if message["method"] == "session/prompt":
        return Frame(offset, "prompt", message["params"]["prompt"][0]["text"])
    update = message["params"]["update"]
    if update["sessionUpdate"] == "state_update":
        return Frame(offset, "start", "")
    if update["sessionUpdate"] == "notice":  # A worker reads only two turns, and says so in a longer chat.
        return Frame(offset, "notice", update["title"])
    kind = "prompt" if update["sessionUpdate"] == "user_message_chunk" else "chunk"
    return Frame(offset, kind, update["content"]["text"])
