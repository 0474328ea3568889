"""Each side numbers its own requests, and a response affects only the one that it answers."""

import asyncio
import json
import random

import pytest

from relay import Publisher, RelayError
from relay.protocol import frames
from relay.protocol.turns import TurnTracker
from tests.harness.reducer import reduced
from tests.harness.streams import (
    append,
    ask,
    call,
    chunk,
    ending,
    error,
    frames_of,
    lines,
    prompt,
    read,
    result,
    texts_of,
    update,
)
from tests.harness.talking import Chat

ALLOW = {"outcome": {"outcome": "selected", "optionId": "allow"}}

# The frames after a prompt with id 1, and then whether the turn runs and which requests are pending.
CASES = {
    "a call's error": ([call(2), error(2)], True, []),
    "a second error for one call": ([call(2), error(2), error(2)], False, []),
    "an error after the call's result": ([call(2), result(2), error(2)], False, []),
    "an error that matches nothing": ([call(2), ask(3), error(9)], False, []),
    "an error with no id": ([call(2), error(None)], False, []),
    "the prompt's error": ([ask(1), error(1)], False, []),
    "a stop reason under a call's id": ([call(2), ending(id=2)], False, []),
    "the client's error": ([ask(2), ask(3), error(2)], True, [3]),
    "a call's result under a request's id": ([ask(2), call(2), result(2)], True, [2]),
    "a call's error under a request's id": ([ask(2), call(2), error(2)], True, [2]),
    "an answer under a call's id": ([ask(2), call(2), result(2, **ALLOW), error(2)], True, []),
    "a v2 agent accepts the prompt": ([ask(1), result(1, messageId="m")], True, [1]),
    "a string is not a number": ([ask(2), result("2", **ALLOW)], True, [2]),
    "a second prompt is refused": ([prompt("more", id=2), error(2)], True, []),
    "a second prompt has the next turn": ([prompt("more", id=2), ending(), chunk("a"), error(2)], False, []),
    "a call from the turn before": ([call(5), ending(), prompt("next", id=6), error(5)], True, []),
    "a prompt takes an old call's id": ([call(5), ending(), prompt("next", id=5), error(5)], False, []),
}


def state_of(relay, session):
    state = relay.http.get(f"/v1/sessions/{session}").json()
    return state["running"], sorted(request["id"] for request in state["pending"])


def by_ledger(sent):
    ledger = TurnTracker()
    for offset, frame in enumerate(sent, 1):
        ledger.fold(frames.parse(lines([frame]), frames.NO_LIMITS), offset)
    return ledger.turn > 0, sorted(map(json.loads, ledger.pending))


def by_javascript(logs):
    return [(each["running"], sorted({ask["id"] for ask in each["pending"]})) for each in reduced(logs)]


@pytest.mark.parametrize("case", CASES)
def test_a_response_affects_only_the_request_that_it_answers(relay, redis, session, case):
    rest, *expected = CASES[case]
    sent, expected = [prompt("go"), *rest], tuple(expected)
    append(relay, session, *sent)
    for frame in sent:
        append(relay, f"{session}-singly", frame)
    assert state_of(relay, session) == state_of(relay, f"{session}-singly") == by_ledger(sent) == expected
    redis.client.delete(f"relay:{{{session}}}:state")
    assert state_of(relay, session) == expected
    if "turn before" not in case:  # a bare log is read back to its last ending only
        for frame in sent:
            redis.client.xadd(f"relay:{{{session}-bare}}:log", {"frame": lines([frame])})
        assert state_of(relay, f"{session}-bare") == expected


def test_the_script_the_ledger_and_the_javascript_client_agree(relay, session):
    rng, logs = random.Random(1), [[prompt("go"), *rest] for rest, *_ in CASES.values()]
    moves = [ask, ask, call, call, error, error, result, lambda id: result(id, **ALLOW)]
    moves += [lambda id: prompt("go", id=id), lambda id: ending(id=id), lambda id: result(id, messageId="m")]
    moves += [lambda id: update("state_update", state="running")]
    for _ in range(300):
        logs.append([prompt("go"), *(rng.choice(moves)(rng.randint(1, 3)) for _ in range(rng.randint(1, 9)))])
        if not by_ledger(logs[-1][:-1])[0]:  # what comes between turns is shown by other rules
            logs.pop()
    for number, (sent, in_javascript) in enumerate(zip(logs, by_javascript(logs), strict=True)):
        append(relay, f"{session}-{number}", *sent)
        assert state_of(relay, f"{session}-{number}") == by_ledger(sent) == in_javascript, sent


def test_a_stream_that_waits_for_the_ending_passes_a_calls_error(relay, session):
    sent = [prompt("go"), call(2), error(2), chunk("a"), ending()]
    append(relay, session, *sent)
    assert frames_of(read(relay, session, until="turn")) == sent


async def test_a_publisher_refuses_a_call_and_goes_on_with_its_turn(relay, redis, session):
    async with Publisher(redis.url) as publisher, publisher.turn(session) as turn:
        await asyncio.to_thread(append, relay, session, call(2))
        await turn.send(error(2))
        await turn.text("a")
        await turn.flush()
        assert state_of(relay, session) == (True, [])
        await turn.send(error(3))
        with pytest.raises(RelayError, match="ended"):
            await turn.text("b")
    assert texts_of(read(relay, session)) == ["a"]
    assert frames_of(read(relay, session))[-1] == error(3)


async def test_a_client_may_answer_a_leased_turns_request_with_an_error(relay, redis, session):
    async with Publisher(redis.url) as publisher, publisher.turn(session) as turn:
        asking = asyncio.create_task(turn.request_permission({"toolCallId": "t"}))
        request = await Chat(relay, session).question()
        assert (await asyncio.to_thread(append, relay, session, error(request["id"])))["turn"] == turn.id
        assert await asking is None


def test_pending_requests_have_a_limit_and_none_vanishes(relay, session):
    def post(*sent):
        return relay.http.post(f"/v1/sessions/{session}/frames", content=lines(sent))

    ids = [f"{number:0200}" for number in range(1000)]
    append(relay, session, prompt("go"))
    refused = post(*map(ask, range(4000)))
    assert (refused.status_code, "over 1000 pending requests" in refused.text) == (413, True)
    assert frames_of(read(relay, session)) == [prompt("go")]
    append(relay, session, *map(ask, ids))
    assert (post(ask()).status_code, state_of(relay, session)) == (413, (True, ids))
    append(relay, session, result(ids[0], **ALLOW), ask("new"))
    assert read(relay, session, after="now")[-2].json["pending"] == [*map(ask, ids[1:]), ask("new")]
