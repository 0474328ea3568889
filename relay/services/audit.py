"""The audit record: who did what to which session. It never has what was said, or a credential.

A caller's action is stored in the same step as the change that it makes, as a lifecycle event. The process
that made the change logs it at once. If that process dies first, a replica finds the action in the lifecycle
stream and logs it. So a crash can repeat a line, and cannot lose one.
"""

import contextlib
import json
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from relay.protocol import jsontext
from relay.protocol.conversation.items import objects_in
from relay.protocol.errors import RelayError
from relay.protocol.jsontext import member
from relay.protocol.notes import named_counts
from relay.protocol.offsets import timestamp
from relay.protocol.permissions import tool_call_in
from relay.settings import Settings
from relay.store.events import Action, Change, LifecycleEntry, TurnEnded, TurnRetried

logger = logging.getLogger("relay.audit")

Facts = Mapping[str, object]

_OUTCOMES = ("selected", "cancelled", "accept", "decline", "cancel")


def action(name: str, subject: str | None, facts: Facts) -> Action:
    return Action(name, subject and jsontext.well_formed(subject), json.dumps(facts, default=str))


def facts_of_answer(question: bytes, answer: bytes, *, titles: bool) -> dict[str, Any]:
    """What an answer has decided, for the audit record.

    Nothing that its sender could have typed gets in, and the tool's title, which may quote a command with its
    secrets, only with `titles`.
    """
    params, result = jsontext.loads(question).get("params"), jsontext.loads(answer).get("result")
    call = tool_call_in(params)
    outcome = member(result, "outcome", "outcome") or member(result, "action")
    chosen = member(result, "outcome", "optionId")
    option = next((o for o in objects_in(member(params, "options")) if o.get("optionId") == chosen), None)
    found = {
        "tool_call": member(call, "toolCallId"),
        "tool_kind": member(call, "kind"),
        "tool": titles and (member(call, "title") or member(params, "title")),
        "outcome": "error" if result is None else outcome in _OUTCOMES and outcome,
        "option": member(option, "optionId"),
        "option_kind": member(option, "kind"),
    }
    return {name: value[:200] for name, value in found.items() if isinstance(value, str)}


class AuditRecord:
    def __init__(self, settings: Settings, *, is_collected: bool = True) -> None:
        """If nobody collects this output, as on a terminal, a replica repeats its lines."""
        self._settings, self._is_collected = settings, is_collected

    @property
    def is_on(self) -> bool:
        return self._settings.audit and logger.isEnabledFor(logging.INFO)

    def write(
        self, event: str, subject: str | None, session: str | None, facts: Facts, time_ms: int | None = None
    ) -> None:
        """Log one line of JSON, with the members that a log line has under `--log-format json`."""
        if self.is_on:
            head = {
                "time": timestamp(time_ms or int(time.time() * 1000)),
                "level": "info",
                "message": "Audit",
            }
            known = {name: value for name, value in facts.items() if value is not None}
            line = head | {"event": event, "subject": subject, "session": session} | known
            logger.info("%s", json.dumps(line, default=str))

    @contextlib.contextmanager
    def writing(self, session: str, actions: Sequence[Action]) -> Iterator[Sequence[Action]]:
        """Yield the actions to pass to a write. If the write's result is lost, log them as uncertain."""
        try:
            yield actions if self.is_on or not self._is_collected else ()
        except RelayError as error:
            for each in actions if error.code == "unavailable" else ():
                self.write(each.name, each.subject, session, json.loads(each.facts) | {"uncertain": True})
            raise

    def log_own_change(self, session: str, change: Change) -> bool:
        """Log the actions of a change that this process has made. Returns whether no replica needs to."""
        self._log_actions(session, change)
        return self._is_collected

    async def log_entries(self, entries: Sequence[LifecycleEntry]) -> None:
        for entry in entries:
            self._log_entry(entry)

    def _log_entry(self, entry: LifecycleEntry) -> None:
        """Log what only the lifecycle stream has: retried and ended turns, and actions in no record yet."""
        if not entry.is_audited:
            self._log_actions(entry.session, entry.change)
        for event in entry.change.events:
            if isinstance(event, TurnRetried):
                known = {
                    "agent": entry.change.pool,
                    "turn": event.turn,
                    "attempt": event.attempt,
                    "cause": event.cause,
                }
                self.write("turn_retried", None, entry.session, known, entry.change.time_ms)
            elif isinstance(event, TurnEnded):
                facts = _facts_of_turn(event, entry.change.pool)
                self.write("turn_ended", event.subject, entry.session, facts, entry.change.time_ms)

    def _log_actions(self, session: str, change: Change) -> None:
        for event in change.events:
            if isinstance(event, Action):
                facts = _facts_of_action(event, change)
                self.write(event.name, event.subject, session or None, facts, change.time_ms)


def _facts_of_action(event: Action, change: Change) -> Facts:
    """Only the change knows which turn a prompt has started, or which one a cancel has found open."""
    facts = json.loads(event.facts)
    if event.name not in ("prompt", "cancel") or facts.keys() & {"turn", "queued"}:
        return dict(facts)
    if change.queued:
        return {"queued": change.queued, **facts}
    ended = [each.turn for each in change.events if isinstance(each, TurnEnded)]
    return {"turn": change.turn or (ended[-1] if ended else None), **facts}


def _facts_of_turn(event: TurnEnded, pool: str) -> Facts:
    return {
        "agent": pool or None,
        "turn": event.turn,
        "outcome": event.outcome,
        "attempts": event.attempts if event.attempts > 1 else None,
        "seconds": round(event.duration_us / 1e6, 3),
        "first_token_seconds": event.first_content_us and round(event.first_content_us / 1e6, 3),
        "person_wait_seconds": round(event.person_wait_us / 1e6, 3),
        "usage": named_counts(event.usage) or None,
    }
