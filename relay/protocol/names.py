"""What may name a session or an agent pool, and the patterns that select sessions."""

import re
from collections.abc import Iterable

from relay.protocol.errors import RelayError

# Braces would break the Cluster hash tag, and the star belongs to patterns and to our own keys.
_NAME = re.compile(r"[^/{}*\s\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,200}")
BAD_NAME = "has 1 to 200 characters, none of them / { } *, whitespace or control"
LAST_NAME = "\U0010ffff" * 200
"""No name sorts after this one."""


def check_name(name: object, what: str = "a session id") -> str:
    if isinstance(name, str) and _NAME.fullmatch(name):
        return name
    raise RelayError("bad_request", f"{what} {BAD_NAME}")


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def matches(patterns: Iterable[str], session: str) -> bool:
    """A pattern is a session id, or a prefix followed by a star."""
    for pattern in patterns:
        if session.startswith(pattern[:-1]) if pattern.endswith("*") else session == pattern:
            return True
    return False


def can_match(pattern: str) -> bool:
    return pattern == "*" or _NAME.fullmatch(pattern.removesuffix("*")) is not None


def narrow(patterns: Iterable[str], prefix: str) -> list[str]:
    """The patterns for the sessions that match `patterns` and also start with `prefix`."""
    narrowed = set()
    for pattern in patterns:
        if matches([pattern], prefix) and pattern.endswith("*"):
            return [prefix + "*"]
        if pattern.startswith(prefix):
            narrowed.add(pattern)
    return sorted(narrowed)
