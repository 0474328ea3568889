"""Which folded turns a process keeps when its cache is full."""

from relay.protocol import turns
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.reads.entries import Entry
from relay.store.log.turn_cache import TurnCache

TURN_BYTES = 50_000


def read(cache, session, count, wanted_from):
    cached = cache.get(session)
    cached.turns.through = count
    for turn in range(1, count + 1):
        entry = Entry(turn, b"x" * (TURN_BYTES // 2), turn, turns.CONTENT)
        cached.turns.keep(FoldedTurn(turn, turn - 1, turn - 1, turn, [entry]))
    cached.turns.wanted_from = wanted_from
    cache.count(session, cached)


def kept(cache, sessions):
    return [list(cache.get(session).turns.turns) for session in sessions]


def test_turns_that_no_agent_reads_any_more_go_before_any_session_does():
    cache = TurnCache(13 * TURN_BYTES)
    read(cache, "whole", 4, wanted_from=0)
    read(cache, "recent", 8, wanted_from=7)
    assert kept(cache, ["whole", "recent"]) == [[1, 2, 3, 4], [1, 2, 3, 4, 5, 6, 7, 8]]
    read(cache, "new", 4, wanted_from=0)
    assert kept(cache, ["whole", "recent", "new"]) == [[1, 2, 3, 4], [7, 8], [1, 2, 3, 4]]
    read(cache, "newer", 4, wanted_from=0)
    assert kept(cache, ["whole", "recent"]) == [[], [7, 8]]


def test_a_chat_that_is_larger_than_the_cache_keeps_the_turns_that_are_read():
    cache = TurnCache(5 * TURN_BYTES)
    read(cache, "long", 20, wanted_from=18)
    assert kept(cache, ["long"]) == [[18, 19, 20]]
