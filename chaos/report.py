"""A run's result, for the terminal."""

import math
from collections import Counter

from chaos import checker
from chaos.evidence import Frame
from chaos.run import acknowledged
from chaos.steps import checker as steps_checker

RECOVERY_SECONDS = 2.0
_EXAMPLES = 12


def p99(values):
    return sorted(values)[math.ceil(len(values) * 0.99) - 1]


def report(result):
    if result.unfinished:
        return _breakdown(result)
    sessions = result.sessions
    histories = [history for session in sessions for history in session.histories.values()]
    read = sum(isinstance(event, Frame) for history in histories for event in history)
    endings = Counter(frame.text for session in sessions for frame in session.log if frame.kind == "end")
    prompts, replies = (acknowledged_by_clients(sessions, letter) for letter in "pr")
    deletes = sum(bool(delete.acknowledged_at) for delete in result.deletes)
    edits = sum(len(session.parents) for session in sessions)
    resumed = {(s.name, frame.text.split("/")[0]) for s in sessions for frame in s.log if "+/" in frame.text}
    lines = [
        f"{acknowledged(sessions):,} frames acknowledged, {read:,} read by {len(histories)} readers, "
        f"in {result.seconds:.0f} s",
        f"{len(result.injected)} faults: {_counts(Counter(name for name, _, _ in result.injected))}",
        f"{prompts} prompts, {replies} replies and {deletes} deletes acknowledged; {edits} edits; "
        f"{len(resumed)} suspended turns resumed",
        f"{endings.total()} turns ended: {_counts(endings)}",
        f"{sum(result.expiries.values())} streams ended by an expired token: {_counts(result.expiries)}",
    ]
    joined = [count for each in sessions for frame in each.log if (count := len(frame.labels)) > 1]
    lines.append(f"{sum(joined):,} of the frames were tokens that their writers joined, into {len(joined):,}")
    waited = Counter(write.if_running for each in sessions for write in each.writes if write.queued_before)
    lines.append(f"{waited.total()} prompts waited in a queue: {_counts(waited)}")
    if answers := [answer for session in sessions for answer in session.answers]:
        lines.append(
            f"{len(answers)} answers on chat pages: {_counts(Counter(each.client for each in answers))}; "
            f"{sum(each.resumes for each in answers)} streams resumed"
        )
    if result.webhooks:
        taken = {each.id: each.event["type"] for each in result.webhooks if each.status == 204}
        answers = Counter(str(each.status or "unanswered") for each in result.webhooks)
        lines.append(f"{len(taken):,} webhooks taken: {_counts(Counter(taken.values()))}")
        lines.append(f"{answers.total():,} requests to their receiver: {_counts(answers)}")
    if result.archived:
        lines.append(
            f"{result.archived:,} entries archived, with {result.cut_moves} moves cut before their trim"
        )
    if times := result.recoveries:
        verdict = "" if p99(times) <= RECOVERY_SECONDS else f", OVER the aim of {RECOVERY_SECONDS:g} s"
        lines.append(
            f"Live again after a killed replica: p99 {p99(times):.2f} s of {len(times)} readers{verdict}"
        )
    tables = {"Allowed by the promise:": checker.ALLOWED}
    if any(session.after_rollback for session in sessions):
        tables["Allowed after a fault of two nodes:"] = checker.ALLOWED_AFTER_ROLLBACK
    return "\n".join(lines + _findings(result, tables | {"Violations:": checker.VIOLATIONS}))


def report_steps(result):
    if result.unfinished:
        return _breakdown(result)
    calls = [call for turn in result.turns for call in turn.calls]
    met = Counter(
        f"{fault.kind} over {fault.transport}"
        for turn in result.turns
        for fault in steps_checker.faults_met(turn, result.faults)
    )
    steps = sum(len({name for call in turn.calls for name, _, _ in call.began}) for turn in result.turns)
    suspended = sum(any(call.suspends for call in turn.calls) for turn in result.turns)
    views = Counter(view for turn in result.turns for view in turn.views)
    lines = [
        f"{len(result.turns):,} turns with {steps:,} steps, in {result.seconds:.0f} s; {suspended} suspended",
        f"{len(result.faults)} faults: {_counts(Counter(fault.kind for fault in result.faults))}",
        f"{len(result.hit)} turns lost their worker to a fault, {met.total()} times in all: {_counts(met)}",
        f"The most attempts of a turn: {max((call.attempt for call in calls), default=0)}",
        f"Answers compared with {len(result.undisturbed)} undisturbed ones: {_counts(views)}",
    ]
    tables = {"Allowed by the promise:": steps_checker.ALLOWED, "Violations:": steps_checker.VIOLATIONS}
    return "\n".join(lines + _findings(result, tables))


def _breakdown(result):
    return f"{result.unfinished}The run did not finish, so it shows nothing. Its logs are in {result.kept}"


def _findings(result, tables):
    lines, totals = [], checker.totals(result.findings)
    for title, kinds in tables.items():
        lines += [title, *(f"{totals[kind]:8}  {meaning}" for kind, meaning in kinds.items())]
    lines += [f"{each.kind} in {each.where}: {each.detail}" for each in result.violations[:_EXAMPLES]]
    if result.kept:
        lines.append(f"The evidence and the logs are in {result.kept}")
    return lines


def acknowledged_by_clients(sessions, letter):
    """The label of a prompt begins with `p`, and that of a reply with `r`."""
    writes = [write for session in sessions for write in session.writes if not write.repairs]
    return sum(bool(write.acknowledged_at) and write.labels[0].startswith(letter) for write in writes)


def _counts(counter):
    return ", ".join(f"{count} {name}" for name, count in sorted(counter.items()))
