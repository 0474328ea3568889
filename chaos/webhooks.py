"""A receiver of webhooks that fails at times, and the check of what it got."""

import asyncio
import itertools
import time
from collections import Counter, defaultdict

from chaos.checker import Finding
from chaos.evidence import Webhook
from tests.harness.webhooks import HANG, Receiver

SETTINGS = {"RELAY_WEBHOOK_TIMEOUT": "2"}
QUEUE = "relay:{*}:webhooks"
_PUBLISH_SECONDS = 10
"""A change is in the lifecycle stream by then, even if its writer was killed."""


class FailingReceiver(Receiver):
    async def keep_failing(self, rng, stopping):
        """Some seconds of health, then some of a fault, whatever else is broken at the time."""
        faults = ["error", "overloaded", "hang", "refuse", "flaky"]
        answers = {
            "error": lambda _: 500,
            "overloaded": lambda _: 503,
            "hang": lambda _: HANG,
            "flaky": lambda _: rng.choice([204, 204, 500, 502, HANG]),
        }
        rng.shuffle(faults)
        for fault in itertools.cycle(faults):
            if await _is_set_within(stopping, rng.uniform(2, 8)):
                return
            if fault == "refuse":
                await self.stop()
            else:
                self.answer = answers[fault]
            await _is_set_within(stopping, rng.uniform(1, 5))
            self.answer = lambda _: 204
            await self.start()

    def evidence(self):
        return [Webhook(each.id, each.event, each.is_signed, each.status) for each in self.deliveries]


async def _is_set_within(event, seconds):
    until = time.monotonic() + seconds
    while not event.is_set() and time.monotonic() < until:
        await asyncio.sleep(0.1)
    return event.is_set()


def check(webhooks, sessions, deletes, rollbacks=(), stranded=None, unix_time_at_zero=0):
    """Every ended turn and every delete has a webhook that the receiver took, and no webhook is false.

    `stranded` counts, for each session on a Cluster, the changes that are still in its state. Their writers
    died while the shard with the shared keys was down, which docs/reference/storage.md allows.
    """
    yield from _well_formed(webhooks)
    taken = defaultdict(list)
    for each in webhooks:
        if each.status == 204 and each.is_signed:
            taken[each.event["data"]["sessionId"], each.event["type"]].append(each.event["data"])
    excuses = Counter(stranded)

    def missing(session, what, first, last):
        if any(each.start <= last + _PUBLISH_SECONDS and first <= each.end for each in rollbacks):
            return Finding("webhook_rolled_back", session, what)
        excuses[session] -= 1
        return Finding("webhook_stranded" if excuses[session] >= 0 else "webhook_lost", session, what)

    for session in sessions:
        reported = {(each["turn"], each["outcome"]) for each in taken[session.name, "turn.ended"]}
        endings = {(turn, end.text): end for turn, end in _ended_turns(session.log)}
        for (turn, _), end in sorted(each for each in endings.items() if each[0] not in reported):
            first, last = (offset / 1e6 - unix_time_at_zero for offset in (turn, end.offset))
            yield missing(session.name, f"turn {turn}, which has {end}", first, last)
        for turn, outcome in sorted(reported - endings.keys()):
            kind = "webhook_undone" if session.failovers else "webhook_false"
            yield Finding(kind, session.name, f"turn {turn} did not end as {outcome}")
    for delete in deletes:
        for kind in ("session.created", "turn.ended", "session.deleted") if delete.acknowledged_at else ():
            if not taken[delete.session, kind]:
                yield missing(delete.session, kind, delete.created_at, delete.acknowledged_at)


def _well_formed(webhooks):
    events_by_id, ids_by_event = defaultdict(set), defaultdict(set)
    for each in webhooks:
        if not each.is_signed:
            yield Finding("webhook_false", "the receiver", f"{each.id} has no valid signature")
        events_by_id[each.id].add(repr(each.event))
        ids_by_event[repr(each.event)].add(each.id)
    for name, others in (events_by_id | ids_by_event).items():
        if len(others) > 1:
            yield Finding("webhook_false", "the receiver", f"{name} came with {sorted(others)}")


def _ended_turns(log):
    """Each turn's id, with its ending."""
    turn = None
    for frame in log:
        if frame.kind in ("prompt", "start", "chunk"):
            turn = turn or frame.offset
        elif frame.kind == "end" and turn:
            yield turn, frame
            turn = None
