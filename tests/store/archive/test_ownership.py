"""One Redis at a time changes a bucket, and no restore undoes a delete or hides a session."""

import asyncio
import contextlib
import json
import re
import time
from datetime import datetime

import pytest

from relay import Publisher, RelayError
from tests.harness.archiving import hasten, turn, wait_until_moved
from tests.harness.backups import back_up, copy_of, put_back
from tests.harness.processes import run_relay
from tests.harness.streams import append, chunk, names_of, prompt, read, texts_of
from tests.harness.topologies import Sentinel, Single
from tests.harness.waiting import eventually, wait_until

DAY = 86400


@pytest.fixture
def serve(stack, folder):
    def start(redis, **settings):
        brisk = {"archive_after": 0.1, "lease": 1.5, "drain_delay": 0, "drain_seconds": 0}
        return stack.relay(redis, archive=folder.url, **brisk | settings)

    return start


@pytest.fixture
def command(folder):
    return lambda redis, *words: run_relay("archive", *words, "--redis", redis.url, "--archive", folder.url)


def archived(relay, redis, **sessions):
    for name, text in sessions.items():
        append(relay, name, *turn(text))
    wait_until_moved(redis, *sessions)


def history(folder):
    return folder.objects(), folder.tombstones()


def delete(relay, redis, name):
    relay.http.delete(f"/v1/sessions/{name}").raise_for_status()
    wait_until(lambda: redis.client.ttl(f"relay:{{{name}}}:state") > 0, "the erasure")


def is_owner(relay):
    return relay.metric("relay_archive_owner") == 1


@pytest.mark.slow
def test_a_staging_copy_reads_productions_bucket_and_changes_nothing_in_it(
    stack, redis, folder, serve, command
):
    archived(production := serve(redis), redis, kept="a", extended="b")
    copy, before = copy_of(stack, back_up(stack, redis)), history(folder)
    staging = serve(copy)
    assert texts_of(read(staging, "kept")) == ["a"]
    staging.http.delete("/v1/sessions/kept").raise_for_status()
    append(staging, "extended", *turn("staging"))
    append(staging, "new", *turn("staging"))
    wait_until(lambda: not is_owner(staging) and staging.metric("relay_archive_backlog_seconds") > 1)

    for verb in ("restore", "adopt"):
        refused = command(copy, verb)
        assert (refused.returncode, b"its replicas are running" in refused.stderr) == (1, True)
    restored = copy.client.hget("relay:{*}:install", "restored")
    assert b"unowned: " in command(copy, "check").stdout
    assert (history(folder), copy.client.hget("relay:{*}:install", "restored")) == (before, restored)
    assert [texts_of(read(production, name)) for name in ("kept", "extended")] == [["a"], ["b"]]
    assert (is_owner(production), command(redis, "check").returncode) == (True, 0)

    assert command(copy, "adopt", "--force").returncode == 0
    wait_until(lambda: is_owner(staging) and not is_owner(production))
    wait_until_moved(copy, "new")


@pytest.mark.slow
def test_a_fresh_copy_that_has_the_same_address_in_another_network_does_not_become_the_owner(
    stack, redis, folder, serve
):
    archived(production := serve(redis), redis, kept="a")
    copy = copy_of(stack, back_up(stack, redis))
    claim = json.loads(copy.client.hget("relay:{*}:archive", "claim"))
    claim |= {"addresses": [f"127.0.0.1:{copy.port}//0"], "renewed_at": int(time.time() * 1000)}
    copy.client.hset("relay:{*}:archive", "claim", json.dumps(claim))
    staging = serve(copy)
    staging.http.delete("/v1/sessions/kept").raise_for_status()
    wait_until(lambda: not is_owner(staging))
    archived(production, redis, later="b")
    assert texts_of(read(serve(redis), "kept")) == ["a"]


def test_a_failover_and_another_name_for_the_same_redis_need_no_command(stack, serve):
    redis = Sentinel(stack)
    archived(relay := serve(redis), redis, before="a")
    redis.fail_over(kill=True)
    wait_until(lambda: relay.http.post("/v1/sessions/after/frames", content=b"").status_code != 503)
    archived(relay, redis, later="b")
    relay.stop()
    archived(serve(f"redis://localhost:{redis.primary().port}"), redis, renamed="c")


@pytest.mark.slow
async def test_a_renewal_that_a_failover_could_lose_never_reaches_the_bucket(stack, folder, open_site):
    """The bucket would then be ahead of the new primary, which would look like an old backup."""
    redis = Single(stack, replicas=1)
    sites = [open_site(redis, folder, lease=3, min_replicas=1) for _ in range(2)]
    first, second = (site.store.archive.ownership for site in sites)
    await first.renew()
    await second.renew()
    confirmed = folder.owner()
    await asyncio.to_thread(redis.cut_replication)
    await asyncio.sleep(first.period)

    async def renew_when_it_is_no_longer_due():
        def renewed_at():
            return json.loads(redis.primary().client.hget("relay:{*}:archive", "claim"))["renewed_at"]

        await eventually(lambda: renewed_at() > confirmed["renewedAt"], "the first one's renewal")
        await second.renew()

    errors = await asyncio.gather(first.renew(), renew_when_it_is_no_longer_due(), return_exceptions=True)
    assert folder.owner() == confirmed
    assert ["0 of 1 Redis replicas" in str(error) for error in errors] == [True, True]


@pytest.mark.slow
async def test_an_empty_redis_under_a_live_replica_answers_503_until_it_is_restored(redis, serve, command):
    archived(relay := serve(redis), redis, chat="a")
    async with Publisher(redis.url, publish_timeout=1) as publisher:
        await publisher.send("other", chunk("x"))
        await publisher.flush()
        redis.client.flushall()
        for answer in (
            relay.http.post("/v1/sessions/chat/frames", json=prompt("Hi")),
            relay.http.post("/v1/sessions", json={"sessionId": "chat"}),
            relay.http.get("/v1/sessions/chat/turns"),
            relay.http.delete("/v1/sessions/chat"),
            relay.http.get("/v1/sessions"),
        ):
            assert (answer.status_code, answer.json()["code"]) == (503, "restore_needed")
        with pytest.raises(RelayError, match="relay archive restore"):
            await publisher.send("chat", chunk("x"))
            await publisher.flush()
    wait_until(lambda: relay.metric("relay_restore_needed") == 1)
    assert command(redis, "restore").returncode == 0
    archived(relay, redis, chat="b")
    assert texts_of(read(relay, "chat")) == ["a", "b"]


@pytest.mark.slow
def test_an_empty_redis_can_adopt_the_bucket_and_needs_no_command_if_that_has_no_sessions(
    stack, redis, folder, serve, command
):
    first = serve(redis)
    wait_until(lambda: folder.owner())
    first.stop()
    archived(second := serve(other := stack.redis()), other, chat="a")
    second.stop()
    relay = serve(third := stack.redis())
    assert relay.http.post("/v1/sessions/new/frames", json=chunk("x")).status_code == 503
    assert command(third, "adopt").returncode == 0
    archived(relay, third, new="b")
    assert b"unrestored" in command(third, "check").stdout


@pytest.mark.parametrize("source", ["a backup", "the archive"])
@pytest.mark.slow
def test_a_restore_brings_back_no_deleted_session_and_says_until_when_it_is_whole(
    stack, redis, folder, serve, command, source
):
    archived(relay := serve(redis), redis, kept="a", deleted="secret")
    append(relay, "never-archived", prompt("secret"))
    backup = back_up(stack, redis)
    for name in ("deleted", "never-archived"):
        delete(relay, redis, name)
    relay.http.patch("/v1/sessions/kept", json={"title": "Renamed"}).raise_for_status()
    wait_until(lambda: b"Renamed" in b"".join(folder.objects().values()))
    archived(relay, redis, later="b")
    whole_ms = int(time.time() * 1000)
    append(relay, "running", prompt("This is only in Redis"))
    unarchived_ms = int(time.time() * 1000)
    wait_until(lambda: folder.owner()["renewedAt"] > unarchived_ms + 4000)
    relay.stop()
    put_back(redis, backup) if source == "a backup" else redis.client.flushall()

    done = command(redis, "restore")
    assert done.returncode == 0, done
    said = (
        datetime.fromisoformat(re.search(r"whole up to (\S+)\.", done.stderr.decode())[1]).timestamp() * 1000
    )
    assert whole_ms - 4000 < said < unarchived_ms
    relay = serve(redis)
    assert sorted(each["sessionId"] for each in relay.http.get("/v1/sessions").json()["sessions"]) == [
        "kept",
        "later",
    ]
    assert not relay.http.get("/v1/sessions/deleted").is_success
    assert relay.http.get("/v1/sessions/kept").json()["title"] == "Renamed"
    assert command(redis, "check").returncode == 0
    archived(relay, redis, kept="b")
    assert re.search(rb"whole up to \S+", done.stderr)[0] in command(redis, "restore").stderr


@pytest.mark.slow
def test_an_old_backup_changes_nothing_in_the_bucket_and_loses_its_deleted_sessions_unasked(
    stack, redis, folder, serve
):
    archived(relay := serve(redis), redis, kept="a", deleted="secret")
    backup, taken_ms = back_up(stack, redis), time.time() * 1000
    delete(relay, redis, "deleted")
    archived(relay, redis, kept="b", later="c")
    wait_until(lambda: folder.owner()["renewedAt"] > taken_ms + 3000)
    before = history(folder)
    put_back(redis, backup)
    wait_until(lambda: relay.http.get("/v1/sessions/deleted").status_code == 410)
    wait_until(lambda: not is_owner(relay))
    assert relay.http.post("/v1/sessions/later/frames", json=chunk("x")).json()["code"] == "restore_needed"
    relay.http.delete("/v1/sessions/kept").raise_for_status()
    wait_until(lambda: relay.metric("relay_archive_backlog") > 0)
    assert history(folder) == before


def test_of_a_deleted_session_only_two_tombstones_stay_and_redis_keeps_its_one_for_7_days(
    redis, folder, serve
):
    archived(relay := serve(redis, retention=365 * DAY), redis, private="secret")
    delete(relay, redis, "private")
    hasten(redis, "stray")
    redis.client.zadd("relay:{*}:jobs:index", {"prune private": 1}, xx=True)

    def mentions():
        sets = [key for key in redis.client.scan_iter() if redis.client.type(key) == b"zset"]
        return [each for key in sets for each in redis.client.zrange(key, 0, -1) if b"private" in each]

    wait_until(lambda: not mentions(), "Redis to forget the id")
    assert redis.client.keys("*private*") == [b"relay:{private}:state"]
    assert round(redis.client.ttl("relay:{private}:state") / DAY) == 7
    [tombstone] = folder.tombstones()
    assert re.fullmatch(r"deleted/[0-9a-f]{32}-[0-9]{13}", tombstone) and list(folder.objects()) == [
        "install.json"
    ]


def test_the_check_finds_a_session_whose_objects_have_all_gone(redis, folder, serve, command):
    archived(relay := serve(redis), redis, chat="a")
    folder.store.delete([path for path in folder.objects() if path.startswith("v1/")])
    assert re.match(rb"missing: .* of session chat", command(redis, "check").stdout.splitlines()[-1])
    assert "gap" in names_of(read(relay, "chat"))


@pytest.mark.slow
def test_a_longer_retention_covers_archived_sessions_and_no_manifest_is_written_again(
    stack, redis, folder, serve, command
):
    archived(old := serve(redis, retention=6), redis, chat="a")
    before, expires = history(folder), time.time() + 6
    relay = serve(redis, retention=365 * DAY)
    old.stop()
    wait_until(lambda: redis.client.ttl("relay:{chat}:state") > 364 * DAY)
    hasten(redis, "expire")
    jobs = lambda: dict(redis.client.zrange("relay:{*}:jobs:archive", 0, -1, withscores=True))  # noqa: E731
    wait_until(lambda: max(jobs().values()) > (time.time() + 364 * DAY) * 1000 and time.time() > expires)
    relay.stop()
    assert history(folder) == before

    empty = stack.redis()
    assert command(empty, "restore").returncode == 0
    assert empty.client.ttl("relay:{chat}:state") > 364 * DAY
    relay = serve(empty)
    assert texts_of(read(relay, "chat")) == ["a"]
    append(relay, "new", chunk("b"))
    assert round(empty.client.ttl("relay:{new}:state") / DAY) == 365


@pytest.mark.slow
async def test_a_restore_that_is_cut_off_leaves_the_503_and_the_buckets_retention_stands(
    stack, redis, folder, serve, command, open_site
):
    archived(first := serve(redis, retention=30 * DAY), redis, one="a", two="b")
    first.stop()
    site = open_site(empty := stack.redis(), folder)
    async with contextlib.aclosing(site.store.archive.restore(lambda *_: None)) as outcomes:
        await anext(outcomes)
    await site.store._outbox.flush(with_activity=True)
    relay = serve(empty, max_frames=1000)
    assert relay.http.post("/v1/sessions/new/frames", json=chunk("x")).json()["code"] == "restore_needed"
    assert command(empty, "restore").returncode == 0
    append(relay, "new", chunk("x"))
    assert run_relay("retention", "show", "--redis", empty.url).stdout.split()[1::5] == [b"2592000", b"1000"]


@pytest.mark.slow
def test_a_redis_that_has_moved_whole_is_adopted_with_its_waiting_work(stack, redis, serve, command):
    archived(relay := serve(redis), redis, chat="a")
    relay.stop()
    moved = copy_of(stack, back_up(stack, redis))
    assert command(moved, "adopt").returncode == 0
    archived(serve(moved), moved, chat="b")
    assert moved.client.hget("relay:{*}:install", "restored") == b"0"
