"""Why something was refused. One code names the cause in Python, over HTTP and in the metrics."""

from typing import Any

STATUS = {
    "bad_request": 400,
    "invalid_frame": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "foreign_origin": 403,
    "not_found": 404,
    "unknown_pool": 404,
    "method_not_allowed": 405,
    "too_slow": 408,
    "bare_session": 409,
    "closed": 409,
    "exists": 409,
    "feedback_full": 409,
    "files_full": 409,
    "lease_held": 409,
    "newer_format": 409,
    "not_pending": 409,
    "not_queued": 409,
    "queue_full": 409,
    "session_full": 409,
    "turn_ended": 409,
    "turn_running": 409,
    "unknown_history": 409,
    "deleted": 410,
    "too_large": 413,
    "invalid_reply": 422,
    "key_reused": 422,
    "not_offered": 422,
    "unknown_file": 422,
    "unknown_turn": 422,
    "rate_limited": 429,
    "headers_too_large": 431,
    "archive_damaged": 500,
    "internal": 500,
    "no_archive": 500,
    "redis_denied": 500,
    "archive_unavailable": 503,
    "not_stored": 503,
    "overloaded": 503,
    "restore_needed": 503,
    "unavailable": 503,
    "redis_full": 507,
}


REDIS_UNAVAILABLE = "Redis is unavailable; the relay's log has the cause"

# The details of these quote the bucket, its client or Redis, so none is shown unless it gives a `public`.
_PUBLIC = {
    "archive_damaged": "a part of the archive is damaged; the relay's log has the cause",
    "archive_unavailable": "the archive is unavailable; the relay's log has the cause",
    "not_stored": "some frames may not be stored; the writer's log has the cause",
}


class RelayError(Exception):
    """Something was refused or failed. `code` names the cause, as in the HTTP API's problem documents."""

    def __init__(self, code: str, detail: str, *, retry_after: int = 1, public: str = "") -> None:
        """`detail` is for the log and the operator. If it has an address, callers are shown `public`."""
        super().__init__(code, detail)
        self.code = code
        self.detail = detail
        self._retry_after = retry_after
        self._public = public

    def __str__(self) -> str:
        return self.detail


def status(error: RelayError) -> int:
    return STATUS.get(error.code, 500)


def public_message(error: RelayError) -> str:
    """What a caller or an agent may be shown. Every response and event takes its text from here."""
    return error._public or _PUBLIC.get(error.code, error.detail)  # noqa: SLF001 (the class is public)


def is_retryable(error: RelayError) -> bool:
    """Whether the same request may succeed later."""
    return status(error) in (408, 429, 503, 507)


def retry_after(error: RelayError) -> int | None:
    return error._retry_after if is_retryable(error) else None  # noqa: SLF001 (the class is public)


def is_about_frame(error: RelayError) -> bool:
    """Whether a frame was refused for what it is. Other frames may still pass."""
    return error.code in ("too_large", "invalid_frame")


class TurnError(Exception):
    """Raise it to end a turn with an error that the user may see. Any other exception stays private.

    A number as `code` is the JSON-RPC error's code. A word becomes `data.reason`, which clients show as the
    turn's stop reason.
    """

    def __init__(self, message: str, code: int | str | None = None, data: Any = None) -> None:
        super().__init__(message)
        self.message, self.code, self.data = str(message), code, data
