"""The check of chaos's webhooks, on small made-up cases."""

import pytest

from chaos.checker import totals
from chaos.evidence import Delete, Failover, Frame, Session, Webhook
from chaos.webhooks import check

# Offsets are microseconds, so these turns run from second 100 to 101, and from 200 to 201.
FIRST, SECOND = 100_000_000, 200_000_000
LOG = [
    Frame(FIRST, "prompt", "p 0"),
    Frame(FIRST + 1, "chunk", "a 0"),
    Frame(FIRST + 1_000_000, "end", "end_turn"),
    Frame(SECOND, "start", ""),
    Frame(SECOND + 1_000_000, "end", "worker_lost"),
]


def webhook(kind, session="s", **data):
    return Webhook(f"{kind} {data}", {"type": kind, "data": {"sessionId": session, **data}}, True, 204)


ONE = webhook("turn.ended", turn=FIRST, outcome="end_turn")
TWO = webhook("turn.ended", turn=SECOND, outcome="worker_lost")
OTHERWISE = webhook("turn.ended", turn=SECOND, outcome="end_turn")


@pytest.mark.parametrize(
    ("webhooks", "facts", "expected"),
    [
        ([TWO._replace(status=500), TWO, ONE, ONE], {}, {}),
        ([ONE], {}, {"webhook_lost": 1}),
        ([ONE, TWO._replace(status=503), TWO._replace(status=None)], {}, {"webhook_lost": 1}),
        ([ONE, TWO._replace(is_signed=False)], {}, {"webhook_lost": 1, "webhook_false": 1}),
        ([ONE, TWO, TWO._replace(id="another")], {}, {"webhook_false": 1}),
        ([ONE, TWO._replace(id=ONE.id)], {}, {"webhook_false": 1}),
        ([ONE, OTHERWISE], {}, {"webhook_lost": 1, "webhook_false": 1}),
        ([ONE, TWO, OTHERWISE], {"failovers": [Failover(199, 203)]}, {"webhook_undone": 1}),
        ([ONE], {"failovers": [Failover(199, 203)]}, {"webhook_lost": 1}),
        ([], {"rollbacks": [Failover(199, 203, True)]}, {"webhook_lost": 1, "webhook_rolled_back": 1}),
        ([], {"stranded": {"s": 1}}, {"webhook_lost": 1, "webhook_stranded": 1}),
    ],
)
def test_every_ended_turn_needs_a_true_webhook_that_was_taken(webhooks, facts, expected):
    session = Session("s", log=LOG, failovers=facts.get("failovers", []))
    found = check(webhooks, [session], [], facts.get("rollbacks", ()), facts.get("stranded"))
    assert dict(totals(found)) == expected


def test_a_deleted_session_needs_its_three_webhooks():
    deletes = [Delete("d", 1, acknowledged_at=2), Delete("not-yet", 1)]
    webhooks = [webhook(kind, "d") for kind in ("session.created", "turn.ended", "session.deleted")]
    assert not totals(check(webhooks, [], deletes))
    assert dict(totals(check(webhooks[:2], [], deletes))) == {"webhook_lost": 1}
