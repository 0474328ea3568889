"""The outbox's state machines, with no Redis and no clock."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from relay import RelayError
from relay.agents.publishing.outbox.lease import Lease
from relay.agents.publishing.outbox.losses import Losses
from relay.agents.publishing.outbox.numbering import BATCH_BYTES, Buffer, Item, Numbering
from relay.protocol import frames, turns
from relay.protocol.appends import Ack
from relay.protocol.turns import MarkedFrame
from tests.harness.streams import chunk, ending, error, prompt


def item(data, turn=None, mark=turns.CONTENT):
    return Item(MarkedFrame(data, mark), turn, True, 0)


@given(st.lists(st.sampled_from(["add", "add", "send", "lose the answer", "fail over"])), st.integers(1, 40))
def test_the_log_gets_each_frame_once_and_in_order_or_a_hole(moves, limit):
    buffer = Buffer(limit, lambda: None)
    numbering, log = Numbering(buffer), []

    def send(*, answered=True):
        if numbering.first > len(log) + 1 and not numbering.hole:
            numbering.go_back_to(len(log) + 1)
            return
        batch = numbering.batch(2)
        log.extend([None] * (numbering.first - 1 - len(log)))
        log.extend(each.frame.data for each in batch[len(log) + 1 - numbering.first :])
        if answered:
            numbering.acknowledge(len(batch))
            numbering.forget(before=0)

    added = []
    for move in moves:
        if move == "add":
            added.append(b"%d" % len(added))
            numbering.add(item(added[-1]))
        elif move == "fail over":
            del log[-3:]
        else:
            send(answered=move == "send")
    while numbering.waiting or len(log) < len(added):
        send()
    assert all(stored in (frame, None) for stored, frame in zip(log, added, strict=True))
    assert log == added or sum(map(len, added)) > limit
    numbering.forget()
    assert (buffer.waiting, buffer.kept) == (0, 0)


@pytest.mark.parametrize(
    ("items", "count"),
    [
        ([item(b"a")] * 9, 5),
        ([item(b"a" * (BATCH_BYTES + 1)), item(b"b")], 1),
        ([item(b"a", turn=1), item(b"b", turn=2)], 1),
        ([item(b"a"), item(b"b", mark=turns.END), item(b"c")], 2),
    ],
)
def test_a_batch_stops_at_a_limit_another_turn_or_an_ending_in_doubt(items, count):
    numbering = Numbering(Buffer(100, lambda: None))
    for each in items:
        numbering.add(each)
    assert numbering.batch(5) == items[:count]


@pytest.mark.parametrize(("turn", "running"), [(7, True), (0, False)])
def test_only_the_log_can_tell_whether_a_strange_error_ended_the_turn(turn, running):
    lease = Lease(9, now=0)
    lease.note(frames.own(prompt("go", id=1)), 0)
    last = lease.note(frames.own(error(2)), 0)
    assert lease.running
    lease.hear(Ack(offset=9, turn=turn, retention=600), last)
    assert lease.running == running


def test_a_lease_is_renewed_in_time_and_is_over_once_the_last_frames_have_been_checked():
    lease = Lease(9, now=0)
    lease.claim(7)
    assert (lease.is_due(2.9), lease.is_due(3)) == (False, True)
    assert [lease.note(frames.own(each), 5).turn for each in (chunk("a"), ending(), chunk("b"))] == [
        7,
        7,
        None,
    ]
    for now, is_over in ((5, False), (6, True)):
        lease.sent_at = now + lease.keep
        assert lease.is_over == is_over


@pytest.mark.parametrize(
    ("loss", "told"),
    [("refuse", [True, True, True]), ("lose", [True, False, False]), ("omit", [False, True, False])],
)
def test_each_loss_is_told_as_often_as_it_should_be(loss, told):
    def is_told(flush):
        try:
            losses.tell(omissions=flush)
        except RelayError:
            return True
        return False

    losses = Losses()
    getattr(losses, loss)(RelayError("unavailable", "why"))
    assert [is_told(flush) for flush in (False, True, True)] == told
