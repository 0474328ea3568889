"""With no option set, what is acknowledged survives a failover, and nothing is acted on before that holds."""

import asyncio
import itertools
import secrets
import subprocess
from asyncio import to_thread

import httpx
import pytest

from relay import Publisher, RelayError
from tests.harness.processes import Stack, run_relay
from tests.harness.streams import append, chunk, names_of, read, texts_of
from tests.harness.talking import Chat, choose, new_pool, working
from tests.harness.topologies import Cluster, Sentinel, Single
from tests.harness.waiting import PATIENCE, eventually, wait_until


def in_sync(relay):
    return relay.metric("relay_redis_in_sync_replicas")


def heal(redis, relay):
    redis.heal()
    wait_until(lambda: in_sync(relay) == len(redis.nodes) - len(redis.primaries()), "the replicas to join")


@pytest.fixture(
    scope="module",
    params=[(Sentinel, 1), (Sentinel, 2), (Cluster, 1), (Cluster, 2)],
    ids=lambda kind: f"{kind[0].__name__}-{kind[1]}",
)
def deployment(request):
    kind, replicas = request.param
    with Stack() as stack:
        redis = kind(stack, replicas=replicas)
        yield redis, stack.relay(redis)


@pytest.mark.parametrize("kill", [False, True], ids=["by command", "by a crash"])
async def test_a_failover_under_load_loses_no_acknowledged_frame(deployment, session, kill):
    redis, relay = deployment
    await to_thread(heal, redis, relay)
    acknowledged, done = [], asyncio.Event()

    async def write():
        """As the plainest of writers: it repairs nothing, and does not even send again."""
        async with httpx.AsyncClient(base_url=relay.url, timeout=PATIENCE, trust_env=False) as http:
            for number in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
                if (await http.post(f"/v1/sessions/{session}/frames", json=chunk(number))).is_success:
                    acknowledged.append(str(number))
                await asyncio.sleep(0.005)

    async def writes_go_on():
        goal = len(acknowledged) + 20
        await eventually(lambda: len(acknowledged) > goal, "writes to go on")

    writing = asyncio.create_task(write())
    await writes_go_on()
    await to_thread(redis.fail_over, session, kill=kill)
    await writes_go_on()
    await to_thread(redis.heal)
    done.set()
    await writing
    stored = texts_of(events := read(relay, session))
    assert [text for text in stored if text in set(acknowledged)] == acknowledged
    assert "gap" not in names_of(events)


@pytest.fixture(params=[Sentinel, Cluster])
def cut_off(request, stack):
    redis = request.param(stack)
    heal(redis, relay := stack.relay(redis))
    return redis, relay


async def test_a_primary_that_is_ahead_of_its_replica_acknowledges_nothing_and_a_refund_is_paid_once(cut_off):
    (redis, relay), pool, paid = cut_off, new_pool(), []

    async def answer(turn):
        if not turn.answers:
            await turn.suspend({"toolCallId": "refund"})
        paid.append(turn.answers)
        await turn.text("Paid.")

    async with working(redis, pool, answer):
        tag = secrets.token_hex(4)
        names = (f"{tag}-{number}" for number in itertools.count())
        same_shard = (name for name in names if redis.primary(name) is redis.primary(tag))
        refund, idle, doomed = [await Chat.create(relay, pool, sessionId=next(same_shard)) for _ in range(3)]
        await refund.prompt("refund")
        approval = {"id": (await refund.question())["id"], "result": choose("allow")}

        await to_thread(redis.cut_replication, tag)
        answers = await asyncio.gather(
            refund.post("reply", **approval),
            idle.request("POST", "/frames", json=chunk("x")),
            idle.post("prompt", prompt="Hello"),
            doomed.request("DELETE", ""),
        )
        answers.append(await doomed.request("DELETE", ""))  # It finds the session deleted already.
        assert [each.status_code for each in answers] == [503] * 5
        assert "0 of 1 Redis replicas" in answers[1].json()["detail"]
        assert paid == []

        await to_thread(redis.fail_over, tag, kill=True)

        async def is_approved():
            return (await refund.post("reply", **approval)).status_code != 503

        await eventually(is_approved)
        assert await refund.exchanges(1) == [("refund", "Paid.", "end_turn")]
        assert paid == [{"refund": "allow"}]


async def test_a_workers_claim_that_a_failover_can_undo_is_not_acted_on(stack):
    redis, pool, runs = Sentinel(stack), new_pool(), []

    async def answer(turn):
        runs.append(turn.prompt_text)

    async with working(redis, pool, answer):
        relay = stack.relay(redis, min_replicas=0)  # Only the worker waits.
        # The cut may leave the first turn's ending unconfirmed, which would hold up its chat's next turn.
        earlier, chat = await Chat.create(relay, pool), await Chat.create(relay, pool)
        await earlier.say("Before")
        await to_thread(redis.cut_replication)
        await chat.prompt("Undone")
        state = f"relay:{{{chat.session}}}:state"
        await eventually(lambda: redis.primary().client.hget(state, "holder"), "the claim")
        await to_thread(redis.fail_over, kill=True)
        await eventually(
            lambda: chat.relay.http.get(f"/v1/sessions/{chat.session}").json().get("running") is False
        )
    assert runs == ["Before"]


def test_writes_go_on_without_a_dead_replica_and_wait_for_it_again_when_it_is_back(cut_off, session):
    redis, relay = cut_off
    replicas = in_sync(relay)
    redis.replicas(session)[0].kill()
    wait_until(
        lambda: relay.http.post(f"/v1/sessions/{session}/frames", json=chunk("a")).is_success, seconds=14
    )
    wait_until(lambda: (in_sync(relay), relay.metric("relay_redis_replicas")) == (replicas - 1, replicas))
    heal(redis, relay)
    redis.cut_replication(session)
    assert relay.http.post(f"/v1/sessions/{session}/frames", json=chunk("b")).status_code == 503


def test_a_single_redis_is_never_asked_to_wait_and_0_turns_waiting_off(stack):
    alone, pair = stack.redis(), Single(stack, replicas=1)
    pair.cut_replication()
    append(stack.relay(alone), "s", chunk("a"))
    append(stack.relay(pair, min_replicas=0), "s", chunk("a"))
    for client in (alone.client, pair.primary().client):
        assert "cmdstat_wait" not in client.info("commandstats")


def test_a_backup_over_the_replication_protocol_is_no_replica(stack):
    relay = stack.relay(redis := stack.redis(repl_diskless_sync_delay=3))
    subprocess.run(
        ["redis-cli", "-p", str(redis.port), "--rdb", stack.folder() / "dump"],
        check=True,
        capture_output=True,
    )
    assert relay.metric("relay_redis_replicas") == 0


@pytest.mark.parametrize("right", ["wait", "info"])
async def test_with_replicas_that_it_cannot_wait_for_the_relay_does_not_start(stack, right):
    redis = Single(stack, replicas=1)
    redis.primary().call("ACL", "SETUSER", "app", "on", ">secret", "~*", "&*", "+@all", f"-{right}")
    url = redis.url.replace("://", "://app:secret@")
    done = await to_thread(run_relay, "serve", "--redis", url, "--port", 0)
    assert done.returncode == 1
    assert f"Allow +{right}, or pass --min-replicas 0".encode() in done.stderr.splitlines()[-1]
    with pytest.raises(RelayError, match="--min-replicas 0"):
        async with Publisher(url) as publisher:
            await publisher.send("s", chunk("a"))
    assert redis.primary().client.keys("relay:{s}*") == []
    append(stack.relay(url, min_replicas=0), "s", chunk("a"))
