"""What a caller may do."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from relay.protocol import names
from relay.protocol.errors import RelayError

SCOPES = ("read", "publish", "prompt", "admin", "work")
MAX_CLAIMS_BYTES = 4096
"""Claims travel in a header, and many servers take no more than 8 KiB of those."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Grant:
    """What one caller may do. A host app's `authorize` function returns one."""

    scopes: Collection[str]
    """Of read, publish, prompt, admin and work. None implies another."""
    sessions: Collection[str]
    """Session ids; a trailing `*` matches a prefix."""
    subject: str | None = None
    """Who the caller is. Limits for a subject apply only with it."""
    agents: Collection[str] | None = None
    """The worker pools that it may use; None for all. The `work` scope needs them named."""
    expires_at: float | None = None
    """When its streams end, in seconds since the epoch."""
    claims: Mapping[str, Any] | None = field(default=None, repr=False)
    """JSON values for the agent that answers the caller's prompts. They are kept only during the turn."""

    def __post_init__(self) -> None:
        # A string is a collection of characters, and one of them may be the star.
        if any(isinstance(value, str) for value in (self.scopes, self.sessions, self.agents)):
            raise TypeError("scopes, sessions and agents are lists of strings, not strings")


NOTHING = Grant(scopes=(), sessions=())
EVERYTHING = Grant(scopes=SCOPES, sessions=("*",))


def check_pattern(pattern: str) -> None:
    """Refuse a pattern that could match no session, since that is a mistake."""
    if pattern != "*":
        names.check_name(pattern.removesuffix("*"), "a session id, or the prefix before a last *,")


def require_scope(grant: Grant, scope: str) -> None:
    if scope not in grant.scopes:
        raise RelayError("forbidden", f"this needs the {scope} scope")


def require_session(grant: Grant, session: str) -> None:
    """Comes before any read, so the answer is the same whether or not the session exists."""
    if not names.matches(grant.sessions, session):
        raise RelayError("forbidden", "the credential does not cover this session")


def require(grant: Grant, scope: str, session: str) -> None:
    require_scope(grant, scope)
    require_session(grant, session)


def require_prefix(grant: Grant, prefix: str) -> None:
    if names.narrow(grant.sessions, prefix) != [prefix + "*"]:
        raise RelayError("forbidden", "the credential does not cover every session with this prefix")


def patterns_under(grant: Grant, prefix: str) -> list[str]:
    """For work on all of a prefix. With no session in reach, finding nothing would pass for success."""
    if not (patterns := names.narrow(grant.sessions, prefix)):
        raise RelayError("forbidden", "the credential covers no session with this prefix")
    return patterns


def require_agent(grant: Grant, agent: str) -> None:
    if grant.agents is not None and agent not in grant.agents:
        raise RelayError("forbidden", f"the credential does not cover the agent {agent!r}")


def require_pool_to_serve(grant: Grant, agent: str) -> None:
    if grant.agents is None and grant is not EVERYTHING:
        raise RelayError("forbidden", "the work scope needs an `agents` claim that names the pools to serve")
    require_agent(grant, agent)


def passed_claims(grant: Grant) -> str | None:
    """The claims for the agent, as JSON in ASCII."""
    if not grant.claims:
        return None
    text = json.dumps(dict(grant.claims), separators=(",", ":"))
    if len(text) > MAX_CLAIMS_BYTES:
        detail = f"the claims for the agent have {len(text)} bytes as JSON, and may have {MAX_CLAIMS_BYTES}"
        raise RelayError("too_large", f"{detail} (--jwt-pass-claim, or Grant.claims)")
    return text


def prefix_beside(grant: Grant, session: str) -> str:
    """A copy keeps its original's prefix. Under another, it would have other readers, and escape erasure."""
    own = [each[:-1] for each in grant.sessions if each.endswith("*") and session.startswith(each[:-1])]
    return max(*own, session[: session.rfind(":") + 1], key=len) if own else first_prefix(grant)


def first_prefix(grant: Grant) -> str:
    for pattern in grant.sessions:
        if pattern.endswith("*"):
            return pattern[:-1]
    raise RelayError("forbidden", "to make an id, the credential must cover a prefix, such as user:*")
