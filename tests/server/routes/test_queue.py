"""Prompts that come while a turn runs."""

import asyncio
import sys

import pytest

from tests.harness.streams import append, ending, prompt
from tests.harness.talking import Chat, new_pool, working
from tests.harness.topologies import Cluster
from tests.harness.waiting import eventually

STUCK = """
import asyncio, sys, relay
async def answer(turn):
    await turn.text("stuck")
    await asyncio.sleep(600)
relay.Worker(sys.argv[1], sys.argv[2], lease=1).run(answer)
"""


def echoing(go):
    async def answer(turn):
        async with turn.until_cancelled():
            await go.wait()
        await turn.text(turn.prompt_text)

    return answer


async def test_queued_prompts_run_once_and_in_order(relay, other_relay, redis):
    chat, go = await Chat.create(relay, pool := new_pool()), asyncio.Event()
    async with working(redis, pool, echoing(go)), working(redis, pool, echoing(go)):
        assert isinstance(await chat.prompt("0", ifRunning="queue"), int), "nothing ran, so it starts at once"
        ids = [
            await chat.through([relay, other_relay][n % 2]).prompt(str(n), ifRunning="queue")
            for n in range(1, 17)
        ]
        assert (await chat.state())["queued"] == [{"id": id, "text": str(n)} for n, id in enumerate(ids, 1)]
        before = await chat.state()
        for how, code in (("queue", "queue_full"), ("interrupt", "queue_full"), ("reject", "turn_running")):
            refused = await chat.post("prompt", prompt="no", ifRunning=how)
            assert (refused.status_code, refused.json()["code"]) == (409, code)
        assert (await chat.state())["offset"] == before["offset"]
        assert (await chat.request("DELETE", f"/queue/{ids.pop(4)}")).status_code == 204
        go.set()
        assert await chat.exchanges(16) == [(str(n), str(n), "end_turn") for n in range(17) if n != 5]
    assert [frame["id"] for frame in await chat.frames() if frame.get("method") == "session/prompt"][
        1:
    ] == ids
    assert (await chat.request("DELETE", f"/queue/{ids[0]}")).json()["code"] == "not_queued"
    assert not [
        name for name in redis.client.hkeys(f"relay:{{{chat.session}}}:state") if name.startswith(b"q")
    ]


async def test_an_interrupt_cancels_and_goes_first_and_a_repeat_is_one_prompt(relay, redis):
    chat, go = await Chat.create(relay, pool := new_pool()), asyncio.Event()
    async with working(redis, pool, echoing(go)):
        await chat.prompt("first")
        await eventually(lambda: redis.client.hget(f"relay:{{{chat.session}}}:state", "holder"))
        await chat.prompt("last", ifRunning="queue")
        headers = {"Idempotency-Key": "k", "Accept": "text/event-stream"}
        answers = await asyncio.gather(
            *(chat.post("prompt", headers, prompt="now", ifRunning="interrupt") for _ in range(5))
        )
        assert (
            len({(each.status_code, each.text) for each in answers}) == 1
            and answers[0].json()["turn"] is None
        )

        async def has_ended():
            return (await chat.turns())[0]["endedAt"]

        await eventually(has_ended)  # An agent that finished before it heard the cancel would say `end_turn`.
        go.set()
        assert [(asked, ended) for asked, _, ended in await chat.exchanges(3)] == [
            ("first", "cancelled"),
            ("now", "end_turn"),
            ("last", "end_turn"),
        ]


async def test_interrupts_keep_their_order_and_one_that_is_taken_back_cancels_no_other(relay):
    chat = await Chat.create(relay)
    append(relay, chat.session, prompt("Running"))
    hows = {"Later": "queue", "One": "interrupt", "Two": "interrupt", "Last": "queue"}
    ids = {text: await chat.prompt(text, ifRunning=how) for text, how in hows.items()}
    assert [each["text"] for each in (await chat.state())["queued"]] == ["One", "Two", "Later", "Last"]
    await chat.request("DELETE", f"/queue/{ids['Two']}")
    append(relay, chat.session, ending())

    async def has_started():
        return len((await chat.state())["queued"]) == 2

    await eventually(has_started)
    assert (await chat.frames())[-1]["id"] == ids["One"]


async def test_a_queued_edit_keeps_its_parent_and_a_close_empties_the_queue(relay):
    chat = await Chat.create(relay)
    append(relay, chat.session, prompt("One"), ending(), prompt("Two"))
    await chat.prompt("Edit", parent=0, ifRunning="queue")
    await chat.prompt("Never", ifRunning="queue")
    append(relay, chat.session, ending())

    async def has_started():
        return len((await chat.state())["queued"]) == 1

    await eventually(has_started)
    await chat.must("close")
    assert await chat.exchanges(1) == [("Edit", "", "cancelled")] and (await chat.state())["queued"] == []


@pytest.mark.parametrize("kind", ["single", "cluster"])
async def test_it_runs_after_a_lost_worker_with_no_replica_at_all(stack, kind):
    redis = stack.redis() if kind == "single" else Cluster(stack, shards=2, replicas=0)
    chat, heard = await Chat.create(relay := stack.relay(redis, lease=1), "pool"), []
    stuck = stack.process([sys.executable, "-c", STUCK, "pool", redis.url])
    await chat.prompt("first")
    await chat.hear("stuck")
    for text in ("second", "third"):
        await chat.prompt(text, ifRunning="queue")
    relay.kill()
    stuck.kill()

    async def answer(turn):
        heard.append([each["stopReason"] for each in await turn.conversation()])

    async with working(redis, "pool", answer, lease=1):
        await eventually(lambda: len(heard) == 2)
    assert heard == [["worker_lost", None], ["worker_lost", "end_turn", None]]
