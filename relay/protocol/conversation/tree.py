"""How a session's turns descend from each other.

A turn follows the one before it in the log, unless it is a fork: one whose prompt names another parent. Every
entry names its turn, so the forks are all the index that is needed, and a writer that knows nothing of them
cannot put it out of date. Between two forks lies a run of turns, each the parent of the next.
"""

import math
from bisect import bisect_left, bisect_right
from typing import NamedTuple

import msgspec

_CHARS_AT_ONCE = 64 * 1024
_decode_numbers = msgspec.json.Decoder(list[int]).decode


class Fork(NamedTuple):
    turn: int
    parent: int
    previous: int
    """The turn before it in the log."""


def parse_forks(text: str) -> list[Fork]:
    return [Fork(*map(int, line.split())) for line in text.splitlines()]


def encode_forks(forks: list[Fork]) -> str:
    return "".join(f"{turn} {parent} {previous}\n" for turn, parent, previous in forks)


class ForkIndex:
    """A session's forks, as `encode_forks` gives them.

    A question about a turn needs only the forks from that turn on, and most are about the last turns. So the
    text is parsed from its end, as far back as a question needs.
    """

    def __init__(self, text: str = "") -> None:
        self.text = text
        self.turns: list[int] = []
        self.previous: list[int] = []
        """For each of `turns`, the turn before it in the log."""
        self.parents: dict[int, int] = {}
        self.children: dict[int, list[int]] = {}
        self._unparsed_chars, self._complete_from = len(text), math.inf if text else 0

    def starting_at(self, turn: int) -> "ForkIndex":
        """This index, which now has every fork from that turn on."""
        while turn < self._complete_from:
            self._parse_more()
        return self

    def _parse_more(self) -> None:
        end = self._unparsed_chars
        start = self._unparsed_chars = self.text.rfind("\n", 0, max(0, end - _CHARS_AT_ONCE)) + 1
        # JSON's parser reads the numbers several times as fast as `int` does.
        numbers = _decode_numbers("[" + self.text[start : end - 1].replace("\n", ",").replace(" ", ",") + "]")
        turns, parents = numbers[::3], numbers[1::3]
        self.turns[:0], self.previous[:0] = turns, numbers[2::3]
        self.parents.update(zip(turns, parents, strict=True))
        for turn, parent in zip(turns, parents, strict=True):
            self.children.setdefault(parent, []).append(turn)
        self._complete_from = turns[0] if start else 0


class Tree:
    def __init__(self, forks: ForkIndex | None = None, latest: int = 0) -> None:
        self.forks, self.latest = forks or ForkIndex(), latest
        self.has_forks = bool(self.forks.text)

    def parent(self, turn: int, previous: int) -> int:
        """`previous` is the turn before it in the log."""
        return self.forks.starting_at(turn).parents.get(turn, previous) if self.has_forks else previous

    def children(self, parent: int, following: int | None) -> list[int]:
        """`following` is the turn after it in the log, if there is one."""
        forks = self.forks.starting_at(parent)
        unforked = [] if following is None or following in forks.parents else [following]
        return sorted([*unforked, *forks.children.get(parent, ())])

    def last_fork_between(self, earlier: int, turn: int) -> int:
        """The last fork that comes after `earlier` and before `turn` in the log, or 0 if there is none."""
        forks = self.forks.starting_at(earlier).turns
        place = bisect_left(forks, turn)
        return forks[place - 1] if place and forks[place - 1] > earlier else 0

    def has_forks_at(self, parent: int) -> bool:
        return parent in self.forks.starting_at(parent).children

    def latest_descendant(self, turn: int) -> int:
        """The newest turn that descends from this one, or the turn itself if none does."""
        forks = self.forks.starting_at(turn)
        own = self._run_of(turn)
        runs, last = {own}, own
        for run, fork in enumerate(forks.turns[own:], own + 1):
            if (parent := forks.parents[fork]) >= turn and self._run_of(parent) in runs:
                runs.add(last := run)
        return forks.previous[last] if last < len(forks.turns) else self.latest

    def descends(self, turn: int, ancestor: int) -> bool:
        """Whether `ancestor` is on the path to `turn`. A turn descends from itself."""
        forks = self.forks.starting_at(ancestor)
        while turn >= ancestor and (run := self._run_of(turn)) != self._run_of(ancestor):
            turn = forks.parents[forks.turns[run - 1]]
        return turn >= ancestor

    def _run_of(self, turn: int) -> int:
        """The number of the turn's run: how many of the parsed forks there are, up to and including it."""
        return bisect_right(self.forks.turns, turn)
