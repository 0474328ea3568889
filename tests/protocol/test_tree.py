"""The tree of a session's turns, which parses only as many of its forks as a question needs."""

import random

import pytest

from relay.protocol.conversation import tree
from relay.protocol.conversation.tree import Fork, ForkIndex, Tree, encode_forks


def ancestors(parents, turn):
    while turn:
        yield turn
        turn = parents[turn]


@pytest.mark.parametrize("seed", range(30))
def test_a_tree_that_is_parsed_in_pieces_answers_as_a_plain_table_of_parents(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(tree, "_CHARS_AT_ONCE", rng.choice([1, 25, 1000]))
    turns = sorted(rng.sample(range(1, 5000), 40))
    previous, following = (
        dict(zip(turns, [0, *turns], strict=False)),
        dict(zip([0, *turns], turns, strict=False)),
    )
    parents = {
        turn: rng.choice([previous[turn], rng.choice([0, *turns[:at]])]) for at, turn in enumerate(turns)
    }
    text = encode_forks(
        [Fork(turn, parents[turn], previous[turn]) for turn in turns if parents[turn] != previous[turn]]
    )

    shared = Tree(ForkIndex(text), turns[-1])
    for turn in sorted(rng.sample(turns, 15), reverse=bool(seed % 2)):
        other = rng.choice(turns)
        children = [each for each in turns if parents[each] == parents[turn]]
        latest = max(each for each in turns if turn in ancestors(parents, each))
        for make in (lambda: shared, lambda: Tree(ForkIndex(text), turns[-1])):
            assert make().parent(turn, previous[turn]) == parents[turn]
            assert make().latest_descendant(turn) == latest
            assert make().descends(other, turn) == (turn in ancestors(parents, other))
            assert make().children(parents[turn], following[parents[turn]]) == children
