"""The JSON that `Client` returns, for type checkers. docs/reference/http-api.md describes the members."""

from typing import Any, Literal, NotRequired, TypedDict


class Queued(TypedDict):
    id: str
    text: str


class Match(TypedDict):
    turn: int | None
    snippet: str


class Session(TypedDict):
    sessionId: str
    agent: str | None
    title: str | None
    metadata: dict[str, Any]
    config: dict[str, str | bool]
    offset: int
    running: bool
    turn: int | None
    pending: list[dict[str, Any]]
    queued: list[Queued]
    closed: bool
    createdAt: str
    updatedAt: str
    expiresAt: str | None
    warning: NotRequired[str]
    match: NotRequired[Match]


class Sessions(TypedDict):
    sessions: list[Session]
    next: str | None


class Prompted(TypedDict):
    turn: int | None
    offset: NotRequired[int]
    queued: NotRequired[str]


class UploadedFile(TypedDict):
    id: str
    url: str


class SignedUrl(TypedDict):
    url: str
    expiresAt: str


class Feedback(TypedDict):
    subject: str | None
    rating: Literal[1, -1]
    comment: str | None
    updatedAt: str


class Turn(TypedDict):
    turn: int
    parent: int
    siblings: list[int]
    startedAt: str
    endedAt: str | None
    stopReason: str | None
    usage: dict[str, int] | None
    items: list[dict[str, Any]]
    feedback: list[Feedback]


class Turns(TypedDict):
    turns: list[Turn]
    next: int | None
    offset: int
    plan: list[dict[str, Any]]
    info: dict[str, dict[str, Any]]


class Agent(TypedDict):
    name: str
    workers: int
    probed: bool
    options: list[dict[str, Any]]
    commands: list[dict[str, Any]]
    promptCapabilities: dict[str, bool]


class Agents(TypedDict):
    agents: list[Agent]
