"""After a restore, nothing that was waiting in the backup runs by itself."""

import asyncio
import sys
from asyncio import to_thread

import pytest

from relay import Worker
from tests.harness.backups import back_up, put_back, wait_for_heartbeats
from tests.harness.buckets import Folder
from tests.harness.processes import run_relay
from tests.harness.talking import Chat, choose
from tests.harness.topologies import Cluster
from tests.harness.waiting import eventually

AGENT = """
import logging, sys, relay

async def answer(turn):
    if turn.prompt_text == "refund" and not turn.answers:
        await turn.suspend({"toolCallId": "pay"})
    print("RAN", turn.prompt_text, flush=True)

logging.basicConfig(level="INFO")
relay.Worker("pool", sys.argv[1], metrics_port=0, lease=2).run(answer)
"""


def runs(worker):
    return sorted(line[4:] for line in worker.output().splitlines() if line.startswith("RAN "))


async def has_waiting_work(stack, **settings):
    """A prompt that waits for a worker, an approval that does, and a prompt queued behind that."""
    redis = stack.redis()
    relay = stack.relay(redis, lease=2, drain_delay=0, drain_seconds=0, **settings)
    worker = stack.process([sys.executable, "-c", AGENT, redis.url])
    waiting, approved = await Chat.create(relay, "pool"), await Chat.create(relay, "pool")
    await approved.prompt("refund")
    request = await approved.question()
    await to_thread(worker.stop)
    await approved.must("reply", id=request["id"], result=choose("allow"))
    await approved.prompt("queued", ifRunning="queue")
    await waiting.prompt("waiting")
    return redis, relay, worker, waiting, approved


async def endings(chat, count):
    async def is_served():
        return (await chat.request("GET", "/turns")).status_code == 200

    await eventually(is_served)
    return [ending for _, _, ending in await chat.exchanges(count)]


@pytest.mark.parametrize("stopped", [False, True], ids=["under running processes", "with all stopped"])
@pytest.mark.slow
async def test_what_ran_after_a_backup_does_not_run_again_when_that_is_restored(stack, stopped):
    redis, relay, worker, waiting, approved = await has_waiting_work(stack)
    backup = back_up(stack, redis)
    worker.start()
    assert await endings(waiting, 1) + await endings(approved, 2) == ["end_turn"] * 3
    await to_thread(wait_for_heartbeats, redis)

    processes = [relay, worker] if stopped else []
    await asyncio.gather(*(to_thread(each.stop) for each in processes))
    await to_thread(put_back, redis, backup)
    await asyncio.gather(*(to_thread(each.start) for each in processes))

    # A worker that still has the frames of a finished turn may put them back, in place of that ending.
    assert {*await endings(waiting, 1), *await endings(approved, 2)} <= {
        "restored",
        "restored" if stopped else "end_turn",
    }
    assert (await waiting.say("new"))[1] == "end_turn"
    assert runs(worker) == ["new", "queued", "refund", "waiting"]


@pytest.mark.slow
async def test_a_read_that_a_lost_claim_forbids_is_no_crash_of_the_agent(stack, caplog):
    redis, restored = stack.redis(), asyncio.Event()
    chat = await Chat.create(stack.relay(redis), "pool")
    await chat.prompt("Hi")
    backup, has_begun = back_up(stack, redis), asyncio.Event()

    async def answer(turn):
        has_begun.set()
        await restored.wait()
        await turn.history()

    serving = asyncio.create_task(Worker("pool", redis.url, metrics_port=0, lease=120).serve(answer))
    await has_begun.wait()
    put_back(redis, backup)  # This holds the worker's loop, so that its next call is the read.
    restored.set()
    assert await endings(chat, 1) in (["restored"], ["end_turn"])
    serving.cancel()
    await asyncio.wait([serving])
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize("stopped", [False, True], ids=["under a running replica", "with all stopped"])
@pytest.mark.slow
async def test_a_restart_of_redis_is_no_restore(stack, stopped):
    redis, relay, worker, waiting, approved = await has_waiting_work(stack)
    if stopped:
        await to_thread(relay.stop)
    redis.client.shutdown(save=True)
    await to_thread(redis.popen.wait)
    await asyncio.gather(*(to_thread(each.start) for each in [redis, worker, *[relay] * stopped]))
    assert await endings(waiting, 1) + await endings(approved, 2) == ["end_turn"] * 3


@pytest.mark.parametrize("told_by", ["the archive", "the operator"])
@pytest.mark.slow
async def test_a_backup_of_a_stopped_install_runs_nothing_again_though_a_worker_starts_first(stack, told_by):
    bucket = Folder(stack)
    settings = {"archive": bucket.url} if told_by == "the archive" else {}
    redis, relay, worker, waiting, approved = await has_waiting_work(stack, **settings)
    await to_thread(relay.stop)
    backup, renewal = back_up(stack, redis), bucket.owner()
    await asyncio.gather(to_thread(relay.start), to_thread(worker.start))
    assert await endings(waiting, 1) + await endings(approved, 2) == ["end_turn"] * 3
    await eventually(lambda: not settings or bucket.owner() != renewal)
    await asyncio.gather(to_thread(relay.stop), to_thread(worker.stop))

    await to_thread(put_back, redis, backup)
    if not settings:
        assert run_relay("mark-restored", "--redis", redis.url).returncode == 0
    worker.start()
    await eventually(lambda: worker.output().count("Taking prompts") == 3)
    await to_thread(relay.start)
    assert await endings(waiting, 1) + await endings(approved, 2) == ["restored"] * 3
    assert runs(worker) == ["queued", "refund", "waiting"]


async def test_one_shard_that_goes_back_runs_nothing_again(stack):
    cluster = Cluster(stack, shards=2, replicas=0)
    name = next(each for each in "abcdefgh" if cluster.primary(each) is not cluster.primary("*"))
    shard, chat = (
        cluster.primary(name),
        await Chat.create(stack.relay(cluster, lease=2), "pool", sessionId=name),
    )
    await chat.prompt("waiting")
    await chat.prompt("queued", ifRunning="queue")
    shard.call("SAVE")
    worker = stack.process([sys.executable, "-c", AGENT, cluster.url])
    assert await endings(chat, 2) == ["end_turn"] * 2
    await eventually(lambda: [shard.client.zcard(key) for key in shard.client.keys("*heartbeats")] == [2])
    await to_thread(shard.restart)
    await to_thread(cluster.heal)
    first, second = await endings(chat, 2)  # The worker may have put the first answer back from its buffer.
    assert first in ("restored", "no_worker", "end_turn") and second == "restored"
    assert runs(worker) == ["queued", "waiting"]
