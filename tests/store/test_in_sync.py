"""The rules for which Redis replicas a write waits for."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from relay.store.redis.in_sync import MAX_LAG_SECONDS, InSyncSet, Monitors, Primary, ReplicaStatus

SINGLE_ADDRESS = Monitors()
BOTH_UP = Monitors(listed=2, up=2, following=2)


class Watched:
    """A primary that takes a write, and is looked at, ten times a second."""

    def __init__(self, replicas, monitors):
        self.now, self.offset, self.history, self.in_sync = 100.0, 1000, "", InSyncSet()
        self.acked = dict.fromkeys(replicas, self.offset)
        self.in_sync.start(self.now, self.primary(), monitors)

    def primary(self, **more):
        links = {name: ReplicaStatus(True, at, 0) for name, at in self.acked.items()}
        return Primary(self.offset, links, **{"history": self.history} | more)

    def run(self, seconds, monitors, *, stuck=""):
        for _ in range(round(seconds * 10)):
            self.now, self.offset = self.now + 0.1, self.offset + 10
            self.acked |= {name: self.offset for name in self.acked if name not in stuck}
            self.in_sync.observe(self.now, self.primary())
            self.in_sync.judge(monitors)
        return self.in_sync.size


def test_a_replica_that_falls_behind_is_waited_for_for_15_seconds_and_joins_again_when_it_has_caught_up():
    watched = Watched("ab", BOTH_UP)
    assert watched.run(MAX_LAG_SECONDS - 0.5, BOTH_UP, stuck="b") == 2
    assert watched.run(1, BOTH_UP, stuck="b") == 1
    assert watched.run(60, BOTH_UP, stuck="b") == 1
    assert watched.run(0.3, BOTH_UP) == 2


def test_a_replica_that_the_monitors_call_down_leaves_sooner_but_only_if_it_is_behind():
    watched, one_down = Watched("ab", BOTH_UP), Monitors(listed=2, up=1, following=1)
    assert watched.run(5, one_down) == 2
    del watched.acked["b"]
    assert watched.run(2, one_down) == 1


@given(
    st.lists(st.tuples(st.sampled_from(["", "a", "b", "ab"]), st.booleans(), st.integers(0, 2)), max_size=6)
)
def test_no_replica_leaves_without_a_quorum(steps):
    watched = Watched("ab", BOTH_UP)
    for stuck, is_gone, up in steps:
        for name in stuck if is_gone else "":
            watched.acked.pop(name, None)
        assert watched.run(20, Monitors(have_quorum=False, listed=2, up=up), stuck=stuck) == 2


def test_a_new_process_waits_for_a_replica_that_only_the_monitors_know():
    watched = Watched("a", BOTH_UP)
    assert watched.run(MAX_LAG_SECONDS - 0.5, BOTH_UP) == 2
    assert watched.run(1, BOTH_UP) == 1


def test_a_new_process_does_not_trust_a_primary_whose_replica_is_being_promoted():
    promoting = Monitors(have_quorum=False, listed=1, up=1, following=0)
    assert Watched("", promoting).run(60, promoting) == 1


def test_a_newcomer_is_waited_for_at_once_but_not_for_long_while_it_loads_its_data():
    watched = Watched("", SINGLE_ADDRESS)
    watched.acked["a"] = 0
    assert watched.run(0.1, SINGLE_ADDRESS, stuck="a") == 1
    assert watched.run(2, SINGLE_ADDRESS, stuck="a") == 0
    assert watched.run(0.3, SINGLE_ADDRESS) == 1


@pytest.mark.parametrize(("confirmed", "waited_for"), [(1, 1), (2, 2)])
def test_a_newcomer_that_has_confirmed_a_write_is_not_forgotten_when_it_is_promoted(confirmed, waited_for):
    watched = Watched("a", SINGLE_ADDRESS)
    watched.acked["b"] = 0
    watched.run(0.1, BOTH_UP, stuck="b")
    watched.in_sync.note_confirmed(watched.now, confirmed)
    del watched.acked["b"]
    assert watched.run(60, Monitors(have_quorum=False, listed=2, up=2, following=1)) == waited_for


def test_an_outage_of_the_primary_does_not_count_against_its_replicas():
    watched = Watched("a", SINGLE_ADDRESS)
    del watched.acked["a"]
    watched.now += 75
    watched.in_sync.start(watched.now, watched.primary(), SINGLE_ADDRESS)
    assert watched.run(5, SINGLE_ADDRESS) == 1


def test_replicas_stay_in_sync_with_a_primary_that_restarts_at_once_and_counts_from_0_again():
    watched = Watched("ab", BOTH_UP)
    watched.history, watched.offset = "before", 10**9
    assert watched.run(1, BOTH_UP) == 2
    assert watched.run(MAX_LAG_SECONDS + 1, BOTH_UP, stuck="b") == 1
    watched.history, watched.offset, watched.acked = "after", 0, {"a": 0, "b": 0}
    assert watched.run(MAX_LAG_SECONDS + 1, BOTH_UP) == 2


def test_behind_a_single_address_the_replica_that_was_promoted_is_not_waited_for():
    watched = Watched("ab", SINGLE_ADDRESS)
    watched.in_sync.observe(watched.now, watched.primary(history="old"))
    watched.acked.clear()
    watched.in_sync.observe(watched.now, watched.primary(history="new", previous_history="old"))
    assert watched.in_sync.size == 1
