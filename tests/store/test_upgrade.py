"""During an upgrade, two releases share one Redis."""

import random
import sys

import pytest

from tests.harness.processes import Stack
from tests.harness.streams import append, ask, call, chunk, ending, frames_of, prompt, read, result, texts_of
from tests.harness.waiting import wait_until

ALLOW = {"outcome": {"outcome": "selected", "optionId": "allow"}}
AGENT = """
import sys, relay
async def answer(turn):
    await turn.text(f"{len(await turn.history())} {await turn.request_permission({'toolCallId': 't'})}")
relay.Worker(sys.argv[1], redis=sys.argv[2], metrics_port=0).run(answer)
"""


@pytest.fixture(scope="module")
def relays(redis, relay, release_1):
    with Stack() as stack:
        yield stack.relay(redis, env=release_1), relay


def test_both_read_what_both_have_written(relays, session):
    rng, sent = random.Random(1), []
    for turn in range(12):
        said = [chunk("x" * rng.choice([5, 5, 4000, 9000, 70_000])) for _ in range(rng.randint(1, 30))]
        for batch in (
            [prompt("go")],
            said,
            [ask(turn), call("c")],
            [result(turn, **ALLOW)],
            said,
            [ending()],
        ):
            append(rng.choice(relays), session, *batch)
            sent += batch
            old, new = (each.http.get(f"/v1/sessions/{session}").json() for each in relays)
            assert [old[name] == new[name] for name in ("offset", "turn", "pending")] == [True] * 3
    assert frames_of(read(relays[1], session)) == sent
    for query in ({}, {"last": 3}, {"compact": "true"}):
        old, new = (read(each, session, **query) for each in relays)
        assert old[1:] == new[1:]  # the first is a `retry` with jitter


@pytest.mark.parametrize("worker_is_old", [True, False])
def test_a_worker_of_either_serves_the_others_relay(stack, redis, relays, release_1, session, worker_is_old):
    relay, path = relays[worker_is_old], f"/v1/sessions/{session}"
    stack.process([sys.executable, "-c", AGENT, session, redis.url], env=release_1 if worker_is_old else None)
    relay.http.post("/v1/sessions", json={"sessionId": session, "agent": session}).raise_for_status()
    for _ in range(2):
        relay.http.post(f"{path}/prompt", json={"prompt": "go"}).raise_for_status()
        [request] = wait_until(lambda: relay.http.get(path).json()["pending"])
        relay.http.post(f"{path}/reply", json={"id": request["id"], "result": ALLOW}).raise_for_status()
        events = read(relay, session, until="idle")
    assert texts_of(events) == ["0 allow", "2 allow"]
