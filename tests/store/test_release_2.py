"""Data that release 2 wrote. It must open whole, and go on, in every later release."""

import contextlib
import itertools
import json
import math
import random
import shutil
from pathlib import Path

import pytest

from relay import RelayError
from relay.settings import Settings
from relay.store import Store
from relay.store.bucket import layout
from tests.harness.archiving import JOBS, hasten
from tests.harness.buckets import Folder
from tests.harness.processes import run_relay
from tests.harness.streams import chunk
from tests.harness.talking import Chat, choose, working
from tests.harness.waiting import wait_until
from tests.store.test_format import COMMANDS

TOMBSTONE = "relay:{ann:deleted}:state"
DATA = Path(__file__).parent / "data/release-2"
ANSWERS = json.loads((DATA / "answers.json").read_text())


def load_redis(redis):
    for line in (DATA / "redis.jsonl").read_text().splitlines():
        redis.client.execute_command(*(word.encode("latin-1") for word in json.loads(line)))


def load_bucket(stack):
    bucket = Folder(stack)
    shutil.copytree(DATA / "bucket", bucket.path, dirs_exist_ok=True)
    return bucket


@pytest.fixture
def upgraded(stack):
    load_redis(redis := stack.redis())
    bucket = load_bucket(stack)
    return redis, bucket, stack.relay(redis, archive=bucket.url, lease=2)


def assert_opens_whole(relay, name):
    path, then = f"/v1/sessions/{name}", ANSWERS[name]
    blocks = relay.http.get(f"{path}/events?until=now").text.split("\n\n")
    frames = [block for block in blocks if block.startswith("id: ")]
    if name == "ann:queued":  # Its worker is gone, so the relay may have ended the turn and started the next.
        assert frames[: len(then["frames"])] == then["frames"]
        return
    assert frames == then["frames"]
    turns = [turn | {"feedback": []} for turn in then["turns"]["turns"]]
    assert relay.http.get(f"{path}/turns").json() == then["turns"] | {"turns": turns}
    assert relay.http.get(path).json() | {"expiresAt": None} == then["document"] | {"expiresAt": None}


def test_every_session_is_listed_and_reads_as_it_did(upgraded):
    _, _, relay = upgraded
    listed = [each["sessionId"] for each in relay.http.get("/v1/sessions").json()["sessions"]]
    assert {*listed, "bare"} == ANSWERS.keys()
    for name in ANSWERS:
        assert_opens_whole(relay, name)
    assert relay.http.get("/v1/sessions/ann:deleted").status_code == 410
    assert relay.http.post("/v1/sessions/ann:deleted/frames", json=chunk("x")).status_code == 410

    chats = {"ann:live", "ann:archived", "ann:half-archived"}
    found = relay.http.get("/v1/sessions", params={"q": "EDITED"}).json()["sessions"]
    assert chats <= {each["sessionId"] for each in found if "two, edited" in each["match"]["snippet"]}
    for name in chats:
        fork = relay.http.post(f"/v1/sessions/{name}/copy", json={}).json()["sessionId"]
        turns = relay.http.get(f"/v1/sessions/{fork}/turns").json()["turns"]
        assert [each["items"] for each in turns] == [
            each["items"] for each in ANSWERS[name]["turns"]["turns"]
        ]


@pytest.mark.slow
async def test_branches_queues_and_suspended_turns_go_on(upgraded):
    redis, bucket, relay = upgraded

    async def answer(turn):
        asked = [message["content"] for message in await turn.history() if message["role"] == "user"]
        await turn.text(str(turn.answers or asked))

    async with working(redis, "shop", answer, archive=bucket.url, lease=2):
        for name in ("ann:live", "ann:archived"):
            assert await Chat(relay, name).say("more") == ("['one', 'two, edited']", "end_turn")
        said, _ = await Chat(relay, "ann:half-archived").say("more")
        assert said == "['one', 'two, edited', 'three']"

        refunded = ("refund", "Checking. {'pay': 'allow'}", "end_turn")
        assert await Chat(relay, "ann:answered").exchanges(1) == [refunded]
        suspended = Chat(relay, "ann:suspended")
        await suspended.must("reply", id=(await suspended.question())["id"], result=choose("allow"))
        assert await suspended.exchanges(2) == [refunded, ("after the refund", "['refund']", "end_turn")]
        assert await Chat(relay, "ann:queued").exchanges(3) == [
            ("hang", "Answer to hang", "worker_lost"),
            ("first in line", "['hang']", "end_turn"),
            ("second in line", "['hang', 'first in line']", "end_turn"),
        ]


def lives(redis):
    """The days that each session's keys have left, or -1."""
    keys = [key for name in ("state", "log") for key in redis.client.keys(f"relay:{{ann:*}}:{name}")]
    return {key.decode(): ttl if (ttl := redis.client.ttl(key)) < 0 else round(ttl / 86400) for key in keys}


def wait_until_migrated(redis):
    wait_until(
        lambda: b'"format":2' in (redis.client.hget("relay:{*}:install", "rollout") or b""), "the migration"
    )


def test_the_first_replica_takes_the_weeks_expiry_away_and_writes_no_manifest_again(upgraded):
    redis, bucket, relay = upgraded
    wait_until_migrated(redis)
    wait_until(lambda: redis.client.ttl(TOMBSTONE) > 0, "the bucket to get the tombstone")
    assert (left := lives(redis)).pop(TOMBSTONE) == 7 and set(left.values()) == {-1}
    assert [redis.client.ttl(f"relay:{{*}}:{name}") for name in ("updated", "names")] == [-1, -1]
    assert len(bucket.tombstones()) == 1 and "All sessions have storage format 2" in relay.output()
    hasten(redis, "expire")
    wait_until(lambda: not any(job.startswith(b"expire") for job in redis.client.zrange(JOBS, 0, -1)))
    manifest = f"{layout.home_of('ann:archived')}/*/manifest.json"
    assert (
        next(bucket.path.glob(manifest)).read_bytes() == next((DATA / "bucket").glob(manifest)).read_bytes()
    )


@pytest.mark.slow
def test_nothing_is_migrated_while_a_right_is_missing_and_a_migration_that_is_cut_off_goes_on(stack):
    load_redis(redis := stack.redis())
    rules = ("ACL", "SETUSER", "app", "on", ">secret", "~*", "&*", "+@all")
    redis.client.execute_command(*rules, "-scan")
    with redis.client.pipeline() as many:
        for number in range(20_000):
            many.copy("relay:{ann:empty}:state", f"relay:{{s{number}}}:state")
        many.execute()

    def migrated():
        return 20_000 - redis.client.info("keyspace")["db0"]["expires"]

    before, relay = migrated(), stack.relay(redis.url.replace("://", "://app:secret@"), lease=1)
    relay.wait_for(lambda: "Sessions are not migrated" in relay.output() and "SCAN" in relay.output())
    relay.http.get("/v1/sessions")
    assert {redis.client.hget(key, "format") for key in redis.client.keys("relay:{ann:*}:state")} == {b"1"}
    redis.client.execute_command(*rules)
    wait_until(lambda: migrated() > before + 100)
    relay.kill()
    assert migrated() < 19_000
    relay.start()
    wait_until_migrated(redis)
    assert {redis.client.ttl(f"relay:{{s{number}}}:state") for number in range(0, 20_000, 20)} == {-1}


def test_an_operator_who_keeps_a_retention_keeps_the_expiries(stack):
    load_redis(redis := stack.redis())
    before = {key: days for key, days in lives(redis).items() if "queued" not in key and key != TOMBSTONE}
    stack.relay(redis, retention=86400)
    wait_until_migrated(redis)
    assert before.items() <= lives(redis).items()


def test_the_bucket_alone_gives_back_what_had_moved(stack):
    redis, bucket = stack.redis(), load_bucket(stack)
    assert run_relay("archive", "restore", "--redis", redis.url, "--archive", bucket.url).returncode == 0
    assert_opens_whole(stack.relay(redis, archive=bucket.url), "ann:archived")
    assert set(lives(redis).values()) == {-1}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("release", [1, 2])
async def test_a_migration_that_is_cut_off_at_random_points_ends_as_one_that_is_not(stack, release, seed):
    rng, whole, cut = random.Random(seed), stack.redis(), stack.redis()
    for redis in (whole, cut):
        load_release_1(redis) if release == 1 else load_redis(redis)
    assert await migrate(whole, calls=math.inf)
    attempts = 1
    while not await migrate(cut, calls=rng.randrange(attempts * 8), is_last_call_run=rng.random() < 0.5):
        attempts += 1
    assert attempts > 3 and migrated_data(cut) == migrated_data(whole)


def load_release_1(redis):
    for command in COMMANDS:
        redis.client.execute_command(*command)


async def migrate(redis, *, calls, is_last_call_run=False):
    """Whether a replica finishes the migration, if it dies after so many calls to Redis."""
    store = Store(Settings(redis=redis.url), "relay")
    call, count = store._connections.call, itertools.count()

    async def call_or_die(*arguments, **options):
        if (number := next(count)) < calls:
            return await call(*arguments, **options)
        if number == calls and is_last_call_run:
            await call(*arguments, **options)
        raise RelayError("unavailable", "the replica has died")

    store._connections.call = call_or_die
    with contextlib.suppress(RelayError):
        await store.set_up()
        await store._rollout.roll_out()
    await store.disconnect()
    progress = json.loads(redis.client.hget("relay:{*}:install", "rollout") or "{}")
    if progress.get("until"):  # The next replica need not wait for the dead one's lease.
        redis.client.hset("relay:{*}:install", "rollout", json.dumps(progress | {"until": 0}))
    return progress.get("format") == 2


def migrated_data(redis):
    """All but the times at which the migration ran."""
    client, data = redis.client, {}
    for key in client.keys("relay:*:state"):
        state = {name: value for name, value in client.hgetall(key).items() if name != b"policy"}
        data[key] = state | {b"deleted": b"deleted" in state}, client.ttl(key) > 0
    for key in client.keys("relay:*:log"):
        data[key] = client.xrange(key), client.ttl(key) > 0
    for name in ("jobs:sessions", "jobs:archive", "chores", "due", "updated"):
        data[name] = sorted(client.zrange(f"relay:{{*}}:{name}", 0, -1))
    return data
