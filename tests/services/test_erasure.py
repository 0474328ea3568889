"""Erasing every session under a prefix."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import pytest
import redis as redis_py

from relay.agents.stdio.folders import FolderRecord, Folders
from relay.agents.stdio.sweeper import FolderSweeper
from relay.protocol.errors import RelayError
from relay.protocol.work import SessionStatus, WorkerIdentity
from relay.services import exports
from relay.services.work import WorkService
from relay.settings import Settings
from relay.store.redis.address import embedded_password
from tests.harness.archiving import Site
from tests.harness.buckets import Folder
from tests.harness.credentials import bearer
from tests.harness.files import link, upload
from tests.harness.processes import run_relay
from tests.harness.record import add_turn, in_folder, in_redis, publish, rate
from tests.harness.streams import append, ask, chunk, ending, prompt
from tests.harness.talking import Chat, new_pool, start_coder
from tests.harness.waiting import wait_until

WORDS = "Zanzibar quokka"
NO_PROCESSES = SimpleNamespace(stop=lambda session: asyncio.sleep(0))


@pytest.mark.slow
async def test_nothing_that_a_person_said_is_left(stack):
    data = stack.folder()
    relay = stack.relay(None, data_dir=data, archive_after=0.3)
    stack.callback(relay.stop)
    client = redis_py.Redis(unix_socket_path=str(data / "redis.sock"), password=embedded_password(data))
    stack.callback(client.close)
    disk = stack.folder()
    start_coder(stack, None, pool := new_pool(), url=relay.url, work_dir=disk, setup="cat > session.json")

    coding = await Chat.create(relay, pool, sessionId="ann:coding", title=WORDS)
    await coding.say(WORDS)
    archived = await Chat.create(relay, sessionId="ann:archived", metadata={"note": WORDS})
    file = await upload(archived, WORDS.encode(), f"{WORDS}.txt")
    await rate(archived, await add_turn(archived, WORDS, WORDS, blocks=[link(file)]), -1, comment=WORDS)
    await archived.must("copy", sessionId="ann:share", closed=True)
    await add_turn(other := Chat(relay, "anna:kept"), "Somebody else", "Hello")
    wait_until(lambda: client.hget("relay:{ann:archived}:state", "archived"))
    await add_turn(busy := Chat(relay, "ann:busy"), WORDS, WORDS)
    await publish(busy, prompt(WORDS), ask())
    await busy.post("prompt", {"Idempotency-Key": "k"}, prompt=WORDS, ifRunning="queue")
    await publish(gone := Chat(relay, "ann:gone"), chunk(WORDS))
    await gone.request("DELETE", "")
    for name in ("ann:bare", "ann:gone", "ann:no id"):
        client.xadd(f"relay:{{{name}}}:log", {"frame": json.dumps(chunk(WORDS))})
    places = [lambda: in_redis(client), lambda: in_folder(data / "archive"), lambda: in_folder(data)]
    assert all(WORDS.encode() in each() for each in (*places, lambda: in_folder(disk)))

    answer = relay.http.delete("/v1/sessions", params={"prefix": "ann:"})
    assert answer.json() == {"deleted": 5, "archived": 0, "complete": True, "next": None}
    assert [WORDS.encode() in each() for each in places] == [False] * 3
    assert {key.rpartition(b":")[2] for key in client.scan_iter("relay:{ann:*")} == {b"state"}
    wait_until(lambda: WORDS.encode() not in in_folder(disk), "the worker to remove the folder")
    assert WORDS not in relay.output()
    assert len(await other.turns()) == 1


def test_an_erasure_takes_one_prefix_and_nothing_that_it_would_pass_over(site, session):
    append(site, session, chunk("a"), headers=bearer())
    for query in (
        "",
        "prefix=",
        "prefix=*",
        "prefix=s*",
        "prefix=s&q=a",
        "prefix=s&prefix=t",
        "prefix=s&cursor=x",
    ):
        assert site.http.delete(f"/v1/sessions?{query}", headers=bearer()).status_code == 400, query
    for prefix in ("s?", "[s]", "\\s"):
        assert (
            site.http.delete("/v1/sessions", params={"prefix": prefix}, headers=bearer()).json()["deleted"]
            == 0
        )


async def test_an_erasure_goes_on_by_its_cursor_and_is_complete_only_when_the_bucket_is_clear(stack):
    redis = stack.redis()
    site = Site(redis, Folder(stack))
    redis.client.mset({f"other:{number}": "" for number in range(3000)})
    async with site.store as store, contextlib.AsyncExitStack() as uploads:
        for number in range(30):
            await site.append(f"ann:{number}", prompt(WORDS), ending())
        await site.move("ann:0")
        moving = await uploads.enter_async_context(store.archive.catalog.lock("ann:1"))
        steps = [await store.eraser.erase("ann:", "", 0, store.log.delete)]
        assert 0 < steps[0].deleted < 30
        while not steps[-1].archived:
            steps.append(await store.eraser.erase("ann:", steps[-1].next, 0, store.log.delete))
        assert (sum(step.deleted for step in steps), steps[-1].archived) == (30, 30)
        assert steps[-1].next and site.place.segments()
        await site.work()
        assert redis.client.ttl("relay:{ann:1}:state") == -1 < redis.client.ttl("relay:{ann:2}:state")
        await store.archive.bucket.put(f"{moving.folder}/000001-0123abcd.jsonl.gz", b"A late upload")
        await uploads.aclose()
        await site.work("erase")
        assert await store.eraser.erase("ann:", steps[-1].next, 30, store.log.delete) == (
            0,
            0,
            None,
        )
        assert not site.place.segments()


async def test_an_erasure_is_not_complete_while_only_the_bucket_has_such_a_session(stack):
    site = Site(stack.redis(), Folder(stack))
    async with site.store as store:

        async def erase(prefix):
            cursor = ""
            while cursor is not None:
                cursor = (await store.eraser.erase(prefix, cursor, 0, store.log.delete)).next
                await site.work()

        for name in ("ann:1", "bob:1"):
            await site.append(name, prompt(name), ending())
            await site.move(name)
        site.redis.client.delete("relay:{ann:1}:state", "relay:{ann:1}:log")
        await store.archive.adopt(lambda *_: None)
        await erase("bob:")
        with pytest.raises(RelayError, match=r"not complete.*ann:1.*relay archive restore"):
            await erase("ann:")
        assert await exports.find_sessions(store, "", ["cy:*", "ann:"]) == []
        with pytest.raises(RelayError, match=r"export is not complete.*ann:1"):
            await exports.find_sessions(store, "", ["*"])
        assert await site.restore() == ["restored"]
        assert not site.redis.client.exists("relay:{*}:unrestored")
        await erase("ann:")
        assert not site.place.segments()

        owner = json.loads(await store.archive.bucket.get("owner.json") or '{"periodMs": 500}')
        owner |= {"generation": "another", "renewedAt": 2**50}
        await store.archive.bucket.put("owner.json", json.dumps(owner).encode())
        with pytest.raises(RelayError, match="another one owns the archive"):
            await store.eraser.erase("cy:", "", 30, store.log.delete)


async def test_a_worker_that_was_off_for_over_a_week_removes_a_deleted_sessions_folders(stack):
    site, folders = (
        Site(stack.redis(), Folder(stack)),
        Folders("pool", Settings(work_dir=str(stack.folder()))),
    )
    async with site.store as store:
        await store.set_up()
        for name in ("deleted", "lost", "made again and lost"):
            await store.log.create(name := name.replace(" ", "-"), "pool")
            created = (await store.log.state(name)).details.created + 60_000 * ("again" in name)
            folders.of(name).make()
            folders.write(FolderRecord(name, "pool", created, True, None))
            if name != "lost":
                await store.log.delete(name)
        (folders.root / f"{folders.of('deleted').folder.name}.123").mkdir()
        await site.work()
        site.redis.client.delete(*site.redis.client.keys("relay:{[dlm]*"))  # The tombstones have expired.

        ours, others = (
            WorkService(store, None, WorkerIdentity(pool, "digest", "w")) for pool in ("pool", "b")
        )
        assert await others.look_up(["deleted"]) == [SessionStatus("deleted", "unknown")]
        await FolderSweeper(folders, NO_PROCESSES, {}, removes_folders=True)._check(ours, folders.records())
    assert sorted(path.name[:4] for path in folders.root.glob("[a-z]*")) == ["lost", "made"]


def test_beside_a_session_the_prefix_is_still_that_of_the_keys(redis, session):
    for keys in ("relay", session):
        redis.client.xadd(f"{keys}:{{{session}}}:log", {"frame": "{}"})
    assert run_relay("delete", session, "--prefix", session, "--redis", redis.url).returncode == 0
    assert [redis.client.exists(f"{keys}:{{{session}}}:log") for keys in ("relay", session)] == [1, 0]


def test_a_script_that_has_lost_its_session_argument_erases_nothing(redis, session):
    redis.client.xadd(key := f"relay:{{{session}a:1}}:log", {"frame": "{}"})
    arguments = ("delete", "--prefix", f"{session}a", "--redis", redis.url)
    refused = run_relay(*arguments, input=b"")
    assert (refused.returncode, b"--yes" in refused.stderr, redis.client.exists(key)) == (2, True, 1)
    assert (run_relay(*arguments, "--yes", input=b"").returncode, redis.client.exists(key)) == (0, 0)
