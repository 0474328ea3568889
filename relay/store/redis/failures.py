"""Why Redis cannot be used. Users see the code `unavailable` for all of these causes."""

import enum
import ssl

from redis import exceptions as redis

from relay.protocol.errors import REDIS_UNAVAILABLE, RelayError


class Cause(enum.Enum):
    """The causes for which an operator has to do something in particular."""

    TOO_OLD = enum.auto()
    CERTIFICATE = enum.auto()
    CREDENTIALS = enum.auto()
    URL_SCHEME = enum.auto()
    """The URL says Cluster and the server is none, or the other way round."""


class RedisUnavailable(RelayError):
    def __init__(self, summary: str, reason: object, cause: Cause | None = None) -> None:
        """`reason` is an exception or a text. The `cause` is taken from its type, unless it is given."""
        super().__init__("unavailable", f"{summary}: {reason}", public=REDIS_UNAVAILABLE)
        self._summary = summary
        self.cause: Cause | None = cause or _cause_of(reason)
        self.reason: str = reason.reason if isinstance(reason, RedisUnavailable) else str(reason)
        """The innermost reason, without the summaries that name Redis's address."""

    def again(self) -> "RedisUnavailable":
        """A copy to raise, since one exception would collect the tracebacks of all who raised it."""
        return RedisUnavailable(self._summary, self.reason, self.cause)

    def __reduce__(self) -> tuple[object, ...]:
        """The error may leave a process pool, and pickle would pass `args` to this class's constructor."""
        return RelayError, self.args, self.__dict__


class RedisRefused(RedisUnavailable):
    """Redis was reached, and answered a command with an error."""

    def __init__(self, reply: Exception) -> None:
        super().__init__("Redis refused", reply)


class VersionTooOld(Exception):
    """Before 7.0, Redis lacks sharded channels and flags for scripts."""

    def __init__(self, version: str) -> None:
        super().__init__(f"its version is {version}, and 7.0 or later is needed")


def too_old(version: str) -> VersionTooOld | None:
    major = version.partition(".")[0]
    return VersionTooOld(version) if major.isdigit() and int(major) < 7 else None


def _cause_of(reason: object) -> Cause | None:
    match reason:
        case RedisUnavailable():
            return reason.cause
        case VersionTooOld():
            return Cause.TOO_OLD
        case redis.AuthenticationError():
            return Cause.CREDENTIALS
        case redis.ConnectionError(__context__=ssl.SSLCertVerificationError()):
            return Cause.CERTIFICATE
    return None
