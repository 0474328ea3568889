"""The documents that are built outside the routes: sessions, turns and the streams' events.

These types describe them in the OpenAPI document. Tests hold real responses against them.
"""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from relay.protocol.schema import Cursor, JsonObject, Name, Offset, Timestamp, Turn, doc, keywords, schema_of

EXAMPLE_FRAME = (
    '{"jsonrpc":"2.0","method":"session/update","params":{"sessionId":"demo","update":'
    '{"sessionUpdate":"agent_message_chunk","content":{"type":"text","text":"Hello"}}}}'
)


def json_text_of(*kinds: object) -> Meta:
    """For a string that holds JSON, as an event's `data` does."""
    return keywords(contentMediaType="application/json", contentSchema={"anyOf": [*map(schema_of, kinds)]})


class JsonRpcMessage(Struct):
    """One JSON-RPC message. Its kind and fields are not checked against ACP, and are delivered as written."""

    jsonrpc: Literal["2.0"]
    id: Any = None
    method: str | UnsetType = UNSET
    params: Any = None
    result: Any = None
    error: Any = None


Frame = Annotated[
    JsonRpcMessage,
    keywords(anyOf=[{"required": names} for names in (["method"], ["id", "result"], ["id", "error"])]),
]
Frames = Annotated[Any, keywords(oneOf=[schema_of(Frame), schema_of(list[Frame])])]


class QueuedPrompt(Struct):
    id: str
    text: Annotated[str, doc("Its first 80 characters.")]


class Match(Struct):
    turn: Annotated[
        Turn | None, doc("The newest turn with the most of the words. Null if only the title has any.")
    ]
    snippet: Annotated[str, doc("One line of plain text around one of the words.")]


class Session(Struct, rename="camel"):
    session_id: Name
    offset: Annotated[Offset, doc("Of the last entry; 0 if there is none.")]
    running: bool
    turn: Annotated[Turn | None, doc("The running turn.")]
    pending: Annotated[
        list[Frame], doc("The permission requests and input requests that have no answer yet.")
    ]
    closed: bool
    updated_at: Timestamp
    expires_at: Annotated[Timestamp | None, doc("Null for a session without an expiry.")]
    agent: Annotated[Name | None, doc("Its worker pool.")]
    created_at: Timestamp
    title: Annotated[
        str | None, doc("The user's, or else the agent's, or else the start of the first prompt.")
    ]
    metadata: JsonObject
    config: dict[str, str | bool]
    queued: Annotated[list[QueuedPrompt], doc("The prompts that wait, in order.")]
    warning: Annotated[str | UnsetType, doc("Only on creation, if no worker has served its pool.")] = UNSET
    match: Annotated[Match | UnsetType, doc("Only in the results of a search.")] = UNSET


class Item(Struct):
    type: str
    key: str


class Feedback(Struct, rename="camel"):
    subject: Annotated[str | None, doc("Who gave it. Null for a credential that has no subject.")]
    rating: Literal[1, -1]
    comment: Annotated[str | None, doc("Null too for all but its author and a credential with `admin`.")]
    updated_at: Timestamp


class FoldedTurn(Struct, rename="camel"):
    turn: Turn
    parent: Annotated[Offset, doc("0 for none.")]
    siblings: Annotated[list[Turn], doc("The turns with that parent, itself included, oldest first.")]
    started_at: Timestamp
    ended_at: Timestamp | None
    stop_reason: str | None
    usage: Annotated[JsonObject | None, doc("ACP's `Usage`.")]
    items: Annotated[list[Item], doc("As the JavaScript client's `reduce` makes them.")]
    feedback: Annotated[
        list[Feedback] | UnsetType, doc("One for each subject, oldest first. A worker is not given any.")
    ] = UNSET


class TurnPage(Struct):
    turns: list[FoldedTurn]
    next: Turn | None
    offset: Annotated[Offset, doc("`/events?after=` goes on from here.")]
    plan: Annotated[list[JsonObject], doc("As these turns leave it.")]
    info: Annotated[JsonObject, doc("Their latest updates about the session, by kind.")]


# A session's stream


class LiveEvent(Struct, tag="live"):
    """History has been sent."""

    offset: Offset
    running: bool
    pending: list[Frame]


class GapEvent(Struct, tag="gap"):
    """The frames in this range are gone."""

    after: Offset
    through: Offset


class ResetEvent(Struct, tag="reset"):
    """Discard everything: the log follows from its start."""


class InvalidEvent(Struct, tag="invalid"):
    """A bare entry was no frame, and is skipped."""

    offset: Offset
    reason: str


class TurnEndEvent(Struct, tag="turn_end"):
    """The next frame, which has this offset, ends that turn."""

    turn: Turn
    offset: Offset


class EndEvent(Struct, tag="end"):
    """Close the stream."""

    reason: Literal[
        "now",
        "idle",
        "turn",
        "closed",
        "deleted",
        "expired",
        "not_found",
        "timeout",
        "token_expired",
        "newer_format",
    ]


NamedEvent = Annotated[
    LiveEvent | GapEvent | ResetEvent | InvalidEvent | TurnEndEvent | EndEvent,
    doc("The `data` of a named event, whose name is its `type`. Clients ignore types that they do not know."),
]


class NativeMessage(Struct):
    """One server-sent event of the native stream."""

    data: Annotated[str, json_text_of(Frame, NamedEvent)]
    id: Cursor | UnsetType = UNSET
    event: str | UnsetType = UNSET


_EXAMPLE_STREAM = (
    f"retry: 500\n\nid: 1769479322828417\ndata: {EXAMPLE_FRAME}\n\nid: 1769479322828417\nevent: live\n"
    'data: {"type":"live","offset":1769479322828417,"running":true,"pending":[]}\n\n'
)
NativeStream = Annotated[NativeMessage, Meta(examples=[_EXAMPLE_STREAM])]


# The stream of the list of sessions


class ListRemovedEvent(Struct, tag="removed", rename="camel"):
    """The session is gone."""

    session_id: Name


class ListLiveEvent(Struct, tag="live"):
    """Every change from here on follows."""


class ListResetEvent(Struct, tag="reset"):
    """Changes may have been missed: list again."""


class ListCursorEvent(Struct, tag="cursor"):
    """Only a newer id to resume from."""


class ListEndEvent(Struct, tag="end"):
    """Close the stream."""

    reason: str


class ListMessage(Struct):
    """One server-sent event of the list. Except for `session`, its name is also its `type`."""

    data: Annotated[
        str,
        json_text_of(
            Session, ListRemovedEvent | ListLiveEvent | ListResetEvent | ListCursorEvent | ListEndEvent
        ),
    ]
    id: Cursor | UnsetType = UNSET
    event: str | UnsetType = UNSET


# A DataWorks stream


class DataWorksFrame(Struct, rename="pascal"):
    request_id: str
    timestamp: Annotated[
        int, keywords(format="int64"), doc("When the frame was appended, in milliseconds since the epoch.")
    ]
    jsonrpc: Literal["2.0"]
    id: Annotated[str | UnsetType, doc("The request's. The endings of earlier turns have none.")] = UNSET
    method: str | UnsetType = UNSET
    params: JsonObject | UnsetType = UNSET
    result: JsonObject | UnsetType = UNSET
    error: JsonObject | UnsetType = UNSET


class DataWorksMessage(Struct):
    """One server-sent event of a DataWorks stream."""

    data: Annotated[str, json_text_of(DataWorksFrame)]
    id: Cursor | UnsetType = UNSET


_EXAMPLE_DATAWORKS_STREAM = (
    'id: 1769479322828417\ndata: {"RequestId":"0D41C608-0C60-5EB0-B986-1460909CF642",'
    '"Timestamp":1769479322828,"Jsonrpc":"2.0","Id":"1","Result":{"stopReason":"end_turn"}}\n\n'
)
DataWorksStream = Annotated[DataWorksMessage, Meta(examples=[_EXAMPLE_DATAWORKS_STREAM])]
