"""`follow(until="turn")` ends at the same frame in JavaScript as in Python, wherever its stream is cut."""

import asyncio
import contextlib
import json
import random
import re
from dataclasses import dataclass

import pytest

from relay import End, Frame, follow
from relay.protocol import frames, turns
from tests.harness.canned import HEAD
from tests.harness.streams import ask, call, chunk, ending, error, prompt, result, update
from tests.harness.tools import ROOT
from tests.server.web.test_js_client import node

LOST = {"jsonrpc": "2.0", "id": 9, **frames.failure("worker_lost", "The worker was lost.")}
OVERSHOT = "timeout"
"""How a stream ends here that was resumed after its turn's ending. A relay would wait for the next turn."""


@dataclass
class Case:
    """Positions count the log's frames from 1. The reader starts `after` one, and is live from another."""

    log: list
    cuts: set
    after: int = 0
    live: int | None = None
    cut_before_ending: bool = False
    """Whether the connection breaks between `turn_end` and its frame."""

    def __post_init__(self):
        ledger, self.running, self.end = turns.TurnTracker(), [False], None
        for position, frame in enumerate(self.log, 1):
            mark = ledger.fold(frames.from_dict(frame), position)
            self.running.append(ledger.turn > 0)
            if mark == turns.END and position > self.after:
                self.end = position
                break

    def stream(self, cursor):
        """The events that a relay sends from that cursor, as far as the next cut."""
        if cursor == self.end:
            yield named("end", reason=OVERSHOT)
        for position in range(cursor + 1, self.end + 1):
            if position - 1 == self.live or (self.live is not None and self.live < cursor == position - 1):
                yield named("live", offset=position - 1, running=self.running[position - 1], pending=[])
            if position == self.end:
                yield named("turn_end", turn=1, offset=position)
                if self.cut_before_ending and cursor < position - 1:
                    return
            yield f"id: {position}\ndata: {json.dumps(self.log[position - 1])}\n\n"
            if position in self.cuts:
                return
        yield named("end", reason="turn")

    @property
    def whole(self):
        return [*range(self.after + 1, self.end + 1), "turn"]


def named(name, **fields):
    return f"event: {name}\ndata: {json.dumps({'type': name, **fields})}\n\n"


def random_case(rng):
    def frame():
        id = rng.choice([1, 2, "1"])
        return rng.choice(
            [
                *(prompt("Hi", id=id), chunk("a"), call(id), call(id), ask(id), error(id), error(id)),
                *(result(id), result(id, outcome={}), ending(id=id), error(None), LOST, update("plan")),
                *(update("state_update", state=state) for state in ("running", "idle")),
            ]
        )

    log = [*(frame() for _ in range(10)), chunk("z"), ending()]
    after = rng.choice([0, rng.randrange(8)])
    return Case(log, set(rng.sample(range(1, 13), 8)), after, rng.choice([None, after, after + 2]))


async def follow_in_both(cases):
    """For each case, the positions and the last word that Python was given. JavaScript's must be the same."""

    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError):
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            case = cases[int(re.search(r"/sessions/\w+-(\d+)/", head)[1])]
            cursor = re.search(r"(?i)last-event-id: (\d+)", head)
            events = case.stream(int(cursor[1]) if cursor else case.after)
            writer.write(HEAD + ("retry: 1\n\n" + "".join(events)).encode())

    async def in_python(number):
        events = [e async for e in follow(url, f"py-{number}", after=cases[number].after, until="turn")]
        return [e.reason if isinstance(e, End) else e.offset for e in events if isinstance(e, Frame | End)]

    async with await asyncio.start_server(serve, "127.0.0.1", 0, backlog=1000) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        printed, *python = await asyncio.gather(
            asyncio.to_thread(node, ROOT / "tests/server/web/js/turns.mjs", url, *(c.after for c in cases)),
            *map(in_python, range(len(cases))),
        )
    for case, ours, theirs in zip(cases, python, json.loads(printed), strict=True):
        assert ours == theirs, case
    return python


async def test_a_cut_after_a_refused_call_is_no_ending_and_one_after_a_failed_turn_is():
    cases = [
        Case([prompt("Hi"), call(2), error(2), chunk("a"), ending()], cuts={3, 5}),
        Case([prompt("Hi"), call(2), error(2), ending()], cuts={3, 4}, after=2),
        Case([prompt("Hi"), ask(2), error(2), ending()], cuts={3, 4}, live=0),
        Case([prompt("Hi"), prompt("Too soon", id=2), error(2), ending()], cuts={3, 4}),
        Case([ending(), prompt("Hi"), ending()], cuts={1, 3}, live=0),
        Case([prompt("Hi"), chunk("a"), error(1)], cuts={3}),
        Case([prompt("Hi"), ending(), prompt("Again"), error(1)], cuts={4}, after=2),
        Case([prompt("Hi"), chunk("a"), LOST], cuts={3}, after=1),
        Case([prompt("Hi"), chunk("a"), error(1)], cuts={3}, after=1),
        Case([prompt("Hi"), chunk("a"), error(1)], cuts=set(), cut_before_ending=True),
    ]
    assert await follow_in_both(cases) == [case.whole for case in cases]


@pytest.mark.slow
async def test_both_clients_agree_on_any_frames_and_cuts():
    rng = random.Random(24)
    cases = [random_case(rng) for _ in range(200)]
    assert await follow_in_both(cases) == [case.whole for case in cases]
