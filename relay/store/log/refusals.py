"""Why the log refuses something, in words."""

from relay.protocol import feedback, turns
from relay.protocol.errors import RelayError
from relay.store.redis.keys import FORMAT

_REFUSALS = {
    "bare_session": "session {session} is written with bare XADD, so the relay only reads it",
    "changed": "session {session} keeps being changed by others",
    "closed": "session {session} is closed",
    "deleted": "session {session} was deleted",
    "exists": "session {session} exists",
    "feedback_full": f"session {{session}} may have {feedback.MAX_RATINGS} ratings, with "
    f"{feedback.MAX_BYTES} bytes in all",
    "fenced": "the turn in session {session} was ended for this writer: {detail}",
    "in_doubt": "Redis may have been restored, so what was waiting in session {session} is held back",
    "forbidden": "a prompt, cancel or answer for another writer of session {session} needs the prompt scope",
    "key_reused": "this Idempotency-Key was used with another request",
    "lease_held": "the running turn of session {session} is held by {detail}",
    "load_lost": "session {session} was not written to its end, and nothing of it is kept. Try again",
    "loading": "session {session} is being written by another copy or import",
    "newer_format": f"session {{session}} has storage format {{detail}}; this release knows up to {FORMAT}",
    "not_found": "there is no session {session}",
    "not_held": "this worker neither holds the turn of session {session} nor hosts its agent",
    "not_pending": "session {session} has no such pending request; it may have been answered",
    "not_queued": "session {session} has no such queued prompt; it may have started",
    "queue_full": f"session {{session}} has {turns.MAX_QUEUED} queued prompts",
    "redis_full": "Redis is full (maxmemory); nothing was stored",
    "session_full": f"session {{session}} has {turns.MAX_FRAMES} frames and there is no archive for them. "
    "Start another session, or give the relay --archive or --max-frames",
    "too_many_forks": f"session {{session}} has {turns.MAX_FORKS} branches",
    "too_many_frames": "the import has more frames than session {session} would keep (--max-frames)",
    "too_many_pending": f"session {{session}} would have over {turns.MAX_PENDING} pending requests",
    "too_many_steps": f"a turn may have {turns.MAX_STEPS} steps, whose results have {turns.MAX_STEPS_BYTES} "
    "bytes in all",
    "turn_ended": "that turn is not running in session {session}",
    "turn_running": "a turn is running in session {session}",
    "unfinished_import": "the import into session {session} must consist of whole turns",
    "unknown_turn": "session {session} has no turn {detail}",
}
_CODES = {
    "changed": "unavailable",
    "fenced": "turn_ended",
    "in_doubt": "unavailable",
    "load_lost": "unavailable",
    "loading": "unavailable",
    "not_held": "forbidden",
    "too_many_forks": "too_large",
    "too_many_frames": "too_large",
    "too_many_pending": "too_large",
    "too_many_steps": "too_large",
    "unfinished_import": "bad_request",
}


def refusal(code: str, session: str, detail: str = "") -> RelayError:
    message = _REFUSALS[code].format(session=repr(session), detail=detail)
    return RelayError(_CODES.get(code, code), message)
