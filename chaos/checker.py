"""The promise, as pure functions of the evidence.

Two comparisons make it: the log against what the writers sent, and each reader's history against the log.
answers.py makes the second for chat pages.

A failover explains one thing only: a reader saw a frame that was never acknowledged, and was reset. Every
other excuse needs a rollback, which only the faults of two nodes record.
"""

import itertools
from bisect import bisect_right
from collections import Counter, defaultdict
from typing import NamedTuple

from chaos import answers
from chaos.evidence import Frame, Gap, Passed, Refused, Reset

VIOLATIONS = {
    "lost": "frames lost without notice",
    "rewritten": "acknowledged frames that Redis lost, and their writer stored again",
    "undeleted": "acknowledged deletes that were undone",
    "repeated": "frames repeated, and requests answered twice",
    "out_of_order": "frames out of order",
    "foreign": "frames that were not sent so",
    "stale": "rolled-back frames kept without a reset",
    "false_gap": "false gaps",
    "false_reset": "false resets",
    "unended": "turns that never ended",
    "ended_twice": "turns with a second or a wrong ending",
    "unrun": "acknowledged prompts and approvals that no worker got",
    "rerun": "prompts run twice, and suspended turns resumed twice",
    "wrong_path": "turns given another history than their path",
    "queue_order": "prompts that started out of their order",
    "short_answer": "answers that a chat page showed as whole, and were not",
    "wrong_answer": "answers with text that the log does not have there",
    "false_error": "errors on a chat page with no cause",
    "webhook_lost": "ended turns, creations and deletes with no webhook",
    "webhook_false": "webhooks with a bad signature, an unstable id or no cause",
    "failure": "crashes and final refusals",
    "archive": "findings of `relay archive check`",
}
ALLOWED = {
    "gap": "true gaps",
    "reset": "true resets",
    "answer_error": "errors on a chat page for a trimmed or failed-over answer",
    "answer_undone": "answers that a chat page had read to their end when a failover undid them",
    "webhook_undone": "webhooks of endings that a failover undid",
    "webhook_stranded": "webhooks missing since a writer died while a Cluster's shared keys were down",
}
ALLOWED_AFTER_ROLLBACK = {
    "rolled_back": "acknowledged frames lost, with no Publisher to repair them",
    "repaired": "acknowledged frames lost, and stored again by their Publisher",
    "delete_rolled_back": "acknowledged deletes that were undone",
    "aside": "histories in the bucket that Redis had lost, and that were set aside",
    "unrun_after_rollback": "prompts and approvals that were waiting, and were not run",
    "rerun_after_rollback": "prompts run again since their start was lost",
    "webhook_rolled_back": "ended turns, creations and deletes with no webhook",
}
REPAIR_SECONDS = 5.0
"""A Publisher that goes on for this long after a rollback has no excuse."""


class Finding(NamedTuple):
    kind: str
    where: str
    detail: str
    count: int = 1


def check(session):
    findings = [
        *_stored(session),
        *_missing(session),
        *_rewritten(session),
        *_replies(session),
        *_turns(session),
        *_reruns(session),
        *_paths(session),
        *_queue_order(session),
    ]
    findings = [Finding(kind, f"{session.name} log", *rest) for kind, *rest in findings]
    for name, history in session.histories.items():
        findings += [
            Finding(kind, f"{session.name} {name}", *rest) for kind, *rest in _read(session, history, name)
        ]
    turns = answers.turns_of(session.log)
    for answer in session.answers:
        if kind := answers.judge(answer, turns, session):
            findings.append(Finding(kind, f"{session.name} {answer.client}", str(answer)))
    return findings


def check_deletes(deletes, rollbacks):
    """A session is there until it is deleted, and then nothing of it is."""
    for delete in deletes:
        if delete.missed_at:
            excused = _overlaps(rollbacks, delete.created_at, delete.missed_at)
            yield Finding("rolled_back" if excused else "lost", delete.session, "its only turn")
        if delete.acknowledged_at and delete.remains:
            excused = _overlaps(rollbacks, delete.created_at, delete.acknowledged_at)
            kind = "delete_rolled_back" if excused else "undeleted"
            yield Finding(kind, delete.session, ", ".join(delete.remains))


def _overlaps(rollbacks, first, last):
    return any(each.start <= last and first <= each.end for each in rollbacks)


def _attempt(label):
    return label.partition(" ")[0]


def _labels(log):
    """The log's labels and their offsets. A writer's own ending is `ATTEMPT end`, after the chunk before."""
    attempt = None
    for frame in log:
        if frame.kind in ("prompt", "chunk"):
            attempt = _attempt(frame.text)
            yield from ((label, frame.offset) for label in frame.labels)
        elif frame.kind == "client" and frame.text:
            yield frame.text, frame.offset
        elif frame.kind == "end" and frame.text == "end_turn":
            yield f"{attempt} end", frame.offset


def _stored(session):
    """All that is in the log was sent, and is there once and in its writer's order."""
    sent = [(write.writer, label) for write in session.writes for label in write.labels]
    places = {label: (writer, place) for place, (writer, label) in enumerate(sent)}
    seen, latest = set(), {}
    for label, _ in _labels(session.log):
        if label not in places:
            yield "foreign", label
        elif label in seen:
            yield "repeated", label
        else:
            writer, place = places[label]
            if place < latest.get(writer, 0):
                yield "out_of_order", label
            latest[writer] = max(place, latest.get(writer, 0))
        seen.add(label)


def _missing(session):
    """The log has what was acknowledged, and no attempt goes on past a missing frame."""
    stored, continued = dict(_labels(session.log)), set()
    for write in reversed(session.writes):
        missing, skipped = [], False
        for label in reversed(write.labels):
            if label in stored:
                continued.add(_attempt(label))
            elif write.acknowledged_at is not None or _attempt(label) in continued:
                missing.append(label)
                skipped |= _attempt(label) in continued
        if missing:
            excused = any(_excuses(session, rollback, write, skipped) for rollback in session.rollbacks)
            yield "rolled_back" if excused else "lost", f"{missing[-1]} to {missing[0]}", len(missing)


def _excuses(session, rollback, write, skipped):
    if write.acknowledged_at is None or not _overlaps([rollback], write.sent_at, write.acknowledged_at):
        return False
    if not write.repairs:
        return True
    stops = [at for writer, at in session.stops if writer == write.writer]
    return not skipped and any(write.sent_at <= at <= rollback.end + REPAIR_SECONDS for at in stops)


def _rewritten(session):
    """A Publisher's repair would hide a loss, but it leaves a frame newer than its acknowledgement."""
    stored = dict(_labels(session.log))
    for write in session.writes:
        if late := [label for label in write.labels if _is_late(write, stored.get(label, 0))]:
            excused = write.repairs and _overlaps(session.rollbacks, write.sent_at, write.acknowledged_at)
            yield "repaired" if excused else "rewritten", f"{late[0]} to {late[-1]}", len(late)


def _is_late(write, offset):
    return write.acknowledged_through is not None and offset > write.acknowledged_through


def _undone(session):
    """The labels of the frames that Redis lost after they had been acknowledged."""
    stored = dict(_labels(session.log))
    return {
        label
        for write in session.writes
        for label in write.labels
        if write.acknowledged_at is not None and (label not in stored or _is_late(write, stored[label]))
    }


def _replies(session):
    """Only the first reply to a request is stored."""
    requests = Counter(
        frame.text.split()[1] for frame in session.log if frame.kind == "client" and frame.text
    )
    for request, count in requests.items():
        if count > 1:
            yield "repeated", f"{request} has {count} replies"


def _turns(session):
    """Every turn has one ending, which answers its prompt, and holds the chunks of one attempt."""
    start, attempts = None, set()
    # Where a rollback took a plain writer's prompt or ending, its chunks start a turn or join the last.
    loose = session.plain and session.rollbacks
    for frame in session.log:
        if frame.kind in ("prompt", "start"):
            if start and not loose:
                yield "unended", f"{start} ran into {frame}"
            start, attempts = frame, set()
        elif frame.kind == "chunk":
            if not start and not session.plain:
                yield "foreign", f"{frame} is outside any turn"
            start = start or frame
            attempts.add(_attempt(frame.text))
        elif frame.kind == "end":
            if not start:
                yield "ended_twice", f"{frame} ends nothing"
            elif not session.plain:
                yield from _one_turn(session, start, attempts, frame)
            start, attempts = None, set()
    if start:
        yield "unended", str(start)


def _one_turn(session, start, attempts, end):
    prompted = start.kind == "prompt"
    if prompted and session.ids[start.offset] != session.ids[end.offset]:
        yield "ended_twice", f"{end} does not answer {start}"
    if end.text in ("restored", "no_worker"):
        yield "unrun_after_rollback" if session.after_rollback else "unrun", f"{start} ended as {end.text}"
    runs = {_prompt(each) for each in attempts}
    is_foreign = prompted and any(each.removesuffix("+") != _attempt(start.text) for each in runs)
    if len(attempts) > len(runs) or is_foreign:
        yield "foreign", f"the turn of {start} has chunks of {sorted(attempts)}"


def _prompt(attempt):
    """A worker names its attempt `PROMPT/ID`, and after a suspension `PROMPT+/ID`."""
    return attempt.rpartition("/")[0]


def _reruns(session):
    starts = defaultdict(list)
    for write in session.writes:
        if write.labels[0].endswith(" 0") and (prompt := _prompt(_attempt(write.labels[0]))):
            starts[prompt].append(write.sent_at)
    for prompt, times in starts.items():
        if len(times) > 1:
            *earlier, _ = sorted(times)
            excused = all(_overlaps(session.rollbacks, at, at) for at in earlier)
            yield "rerun_after_rollback" if excused else "rerun", prompt


def _paths(session):
    """A worker gets a prompt that is in the log, and is told of its parent unless that was trimmed."""
    prompts = [frame for frame in session.log if frame.kind == "prompt"]
    labels = {frame.offset: frame.text for frame in prompts} | {0: ""}
    parents = {
        now.text: session.parents.get(now.offset, before)
        for before, now in zip([0, *labels], prompts, strict=False)
    }

    def is_gone(turn):
        is_trimmed = any(trim.first <= turn <= trim.through for trim in session.trims)
        return is_trimmed or (session.rollbacks and turn not in labels)

    for parent in session.refused_parents:
        if not is_gone(parent):
            yield "failure", f"turn {parent} was refused as a parent"
    for label, told, asked_at, told_at in session.paths:
        if _overlaps(session.rollbacks, asked_at, told_at):
            continue  # The prompt may have been lost, or put elsewhere, since the worker took it.
        if label not in parents:
            yield "lost", f"{label}, which a worker ran"
        elif not is_gone(parents[label]) and told != (wanted := labels.get(parents[label])):
            yield "wrong_path", f"{label} was told of {told!r} and not {wanted!r}"


def _queue_order(session):
    """Prompts start in the order sent, but an interrupt goes before those that still wait with `queue`.

    Two prompts have an order only if one was acknowledged before the other was sent.
    """
    starts = {frame.text: frame.offset for frame in session.log if frame.kind == "prompt"}
    prompts = [write for write in session.writes if write.if_running and write.labels[0] in starts]
    for first, second in itertools.permutations(prompts, 2):
        if first.acknowledged_at is None or first.acknowledged_at >= second.sent_at:
            continue
        (earlier, *_), (later, *_) = first.labels, second.labels
        if (first.if_running, second.if_running) != ("queue", "interrupt"):
            if starts[later] < starts[earlier]:
                yield "queue_order", f"{later} passed {earlier}"
        elif second.queued_before and second.queued_before < starts[earlier] < starts[later]:
            yield "queue_order", f"{later} interrupted, and waited behind {earlier}"


def _read(session, history, name):
    """Since its last reset a reader holds the log exactly, but for true gaps.

    Before a reset it held a part of the log, and then only frames that a failover was to take away. None of
    those had been acknowledged, unless there was a rollback.
    """
    log, offsets = session.log, [frame.offset for frame in session.log]
    places = {offset: place for place, offset in enumerate(offsets)}
    sent = {label for write in session.writes for label in write.labels}
    undone = set() if session.rollbacks else _undone(session)
    due, held, doomed, last = 0, set(), [], None

    def owed(until=None):
        return [each for each in log[due:until] if each.kind != "client" or name not in session.dataworks]

    for event in history:
        match event:
            case Frame(offset, kind):
                place, labels = places.get(offset), event.labels if kind in ("prompt", "chunk") else []
                if offset in held or held.intersection(labels):
                    yield "repeated", str(event)
                elif last and offset < last.offset:
                    yield "out_of_order", str(event)
                held |= {offset, *labels}
                if place is None:
                    if not session.failovers or not sent.issuperset(labels):
                        yield "foreign", f"{event} is not in the log"
                    # A plain writer's frames have no numbers, so a replaced primary takes any of them.
                    elif last and not session.plain and _skips(last, event):
                        yield "lost", f"between {last} and {event}"
                    doomed.append(event)
                else:
                    if event != log[place]:
                        yield "foreign", f"{event} is {log[place]} in the log"
                    if doomed:
                        yield "stale", f"from {doomed[0]}", len(doomed)
                    if skipped := owed(place):
                        yield "lost", f"from {skipped[0]}", len(skipped)
                    due, doomed = max(due, place + 1), []
                last = event
            case Passed(offset) if offset not in places:
                if not session.failovers:
                    yield "foreign", f"{event} is not in the log"
                labels = (each.labels[-1] for each in session.writes if each.acknowledged_through == offset)
                doomed.append(Frame(offset, "client", next(labels, "")))
            case Gap(through, at):
                after = bisect_right(offsets, through)
                trims = [trim for trim in session.trims if trim.at <= at]
                trimmed = max((trim.through for trim in trims), default=0)
                gone = all(
                    frame.kind == "hole" or any(trim.first <= frame.offset <= trim.through for trim in trims)
                    for frame in owed(after)
                )
                yield "gap" if after > due and gone else "false_gap", str(event)
                # A cursor in a trimmed range cannot be checked: the contract makes that a gap, not a reset.
                due, doomed, last = (
                    max(due, after),
                    [frame for frame in doomed if frame.offset > trimmed],
                    None,
                )
            case Reset(cursor, at):
                is_true = (
                    any(frame.offset == cursor for frame in doomed)
                    and any(each.start <= at for each in session.failovers)
                    and not any(label in undone for frame in doomed for label in frame.labels)
                )
                yield "reset" if is_true else "false_reset", str(event)
                due, held, doomed, last = 0, set(), [], None
            case Refused(why):
                yield "failure", why
    if doomed:
        yield "stale", f"from {doomed[0]}", len(doomed)
    if rest := owed():
        yield "lost", f"never got {rest[0]} or what follows", len(rest)


def _skips(earlier, later):
    if earlier.kind != "chunk" or later.kind != "chunk":
        return False
    (attempt, number), (next_attempt, next_number) = earlier.labels[-1].split(), later.labels[0].split()
    return attempt == next_attempt and int(next_number) > int(number) + 1


def totals(findings):
    counts = Counter()
    for finding in findings:
        counts[finding.kind] += finding.count
    return counts
