"""What is erased, and above all what is not."""

import asyncio
import json
import shutil
import threading

import pytest

from relay.protocol.errors import RelayError
from relay.settings import Settings
from relay.store import Store
from relay.store.archive.catalog import Locked
from relay.store.bucket import layout, segments
from relay.store.jobs import Job
from tests.harness.archiving import JOBS, turn
from tests.harness.buckets import Folder
from tests.harness.streams import chunk, ending, names_of, parse, prompt, texts_of, update
from tests.harness.waiting import PATIENCE, eventually

EVERYTHING = ("move", "erase", "expire", "stray")


def back_up(redis):
    return {key: (redis.client.pttl(key), redis.client.dump(key)) for key in redis.client.scan_iter()}


def bring_back(redis, backup):
    redis.client.flushall()
    for key, (ttl, value) in backup.items():
        redis.client.restore(key, max(ttl, 0), value)


async def texts(site, session):
    return texts_of(parse(await site.read(session)))


async def archived(site, session, *texts):
    await site.append(session, *turn(*texts))
    await site.move(session)


def hold_up(gate, suffix, when="after"):
    """Stop the next PUT of such an object. Returns the events that it has arrived, and that lets it go."""
    arrived, go = threading.Event(), threading.Event()

    def wait(method, path):
        if method == "PUT" and path.endswith(suffix) and not arrived.is_set():
            arrived.set()
            go.wait(PATIENCE)

    setattr(gate, when, wait)
    return arrived, go


async def test_a_delete_erases_the_manifest_first_and_no_other_session(redis, s3, open_site):
    site = open_site(redis, s3)
    for session in ("ann", "bob", "ann"):
        await archived(site, session, "a")
    others = {path: data for path, data in s3.objects().items() if layout.home_of("ann") not in path}
    await open_site(redis, None).store.log.delete("ann")
    left = []
    s3.gate.after = lambda method, path: method in ("POST", "DELETE") and left.append(list(s3.objects()))
    await site.work()
    assert s3.objects() == others
    seen = [[path for path in paths if layout.home_of("ann") in path] for paths in left]
    # Each of the two segments has its folded copy.
    after_the_manifest = [
        paths for paths in seen if not any(path.endswith("manifest.json") for path in paths)
    ]
    assert [len(paths) for paths in after_the_manifest] == [4, 3, 2, 1, 0]


async def test_a_delete_that_was_recorded_and_not_done_erases_nothing(redis, folder, open_site, session):
    site = open_site(redis, folder)
    await archived(site, session, "a")
    await site.store._jobs.archive.schedule({Job("erase", session): 0})
    await site.work()
    assert await texts(site, session) == ["a"]
    # The delete does arrive, and its process dies at once.
    dying = Store(Settings(redis=redis.url, redis_timeout=1))
    dying._outbox.add_change = lambda *_: None
    await dying.log.delete(session)
    await dying.disconnect()
    [guard] = [
        job async for job in site.store._jobs.sessions.each() if job == dying._outbox._guards[session].job
    ]
    await site.store._outbox.recover(guard)
    await site.work("erase")
    assert list(folder.objects()) == ["install.json"]


@pytest.mark.parametrize("late", [".jsonl.gz", "manifest.json"])
@pytest.mark.parametrize("dies", [False, True])
async def test_an_upload_that_comes_after_the_delete_goes_too(redis, s3, open_site, session, late, dies):
    site = open_site(redis, s3)
    await site.append(session, *turn("secret"))
    arrived, go = hold_up(s3.gate, late, "before")
    mover = asyncio.create_task(site.move(session))
    await eventually(arrived.is_set)
    await site.store.log.delete(session)
    await site.work()
    if dies:
        mover.cancel()
    go.set()
    await asyncio.wait([mover])
    await eventually(lambda: len(s3.objects()) > 1)
    await site.work(*["stray"] * dies)
    assert list(s3.objects()) == ["install.json"]


@pytest.mark.parametrize("step", [".jsonl.gz", "manifest.json"])
async def test_a_move_that_is_cut_off_is_finished_and_tidied(redis, s3, open_site, session, step):
    site = open_site(redis, s3)
    await archived(site, session, "a")
    await site.append(session, *turn("b"))
    arrived, go = hold_up(s3.gate, step, "after" if step == ".jsonl.gz" else "before")
    mover = asyncio.create_task(site.move(session))
    await eventually(arrived.is_set)
    with pytest.raises(Locked):
        await site.store.archive.mover.move(session)
    mover.cancel()
    await asyncio.wait([mover])
    assert await texts(site, session) == ["a", "b"] and await site.check() == []
    await site.move(session)
    await site.work("stray")
    go.set()
    assert await texts(site, session) == ["a", "b"] and await site.check() == []
    assert len(s3.segments()) == 1


async def test_a_replica_that_stalls_cannot_list_what_the_sweep_has_taken(redis, s3, open_site, session):
    site = open_site(redis, s3)
    await site.append(session, *turn("a"))
    arrived, go = hold_up(s3.gate, ".jsonl.gz")
    mover = asyncio.create_task(site.move(session))
    await eventually(arrived.is_set)
    holder = redis.client.hget(f"relay:{{{session}}}:state", "mover").split()[0]
    redis.client.hset(f"relay:{{{session}}}:state", "mover", holder + b" 1")  # its claim runs out
    await site.work("stray")
    assert s3.segments() == []
    go.set()
    await mover
    assert await texts(site, session) == ["a"] and await site.check() == []


async def test_entries_that_a_failover_took_during_the_upload_are_not_listed(redis, s3, open_site, session):
    site = open_site(redis, s3)
    await site.append(session, *turn("kept"))
    await site.store.archive.marker.agree()
    backup, state = back_up(redis), f"relay:{{{session}}}:state"
    await site.append(session, *turn("lost"))
    arrived, go = hold_up(s3.gate, ".jsonl.gz")
    mover = asyncio.create_task(site.move(session))
    await eventually(arrived.is_set)
    holder = redis.client.hget(state, "mover")
    bring_back(redis, backup)
    redis.client.hset(state, "mover", holder)
    await site.append(session, *turn("new"))
    go.set()
    await mover
    await site.work("stray")
    assert await texts(site, session) == ["kept", "new"] and len(s3.segments()) == 1


@pytest.mark.parametrize("moves_lost", [0, 2])
async def test_uploads_whose_records_a_failover_took_are_swept(redis, s3, open_site, session, moves_lost):
    site = open_site(redis, s3)
    await archived(site, session, "a")
    await site.append(session, *turn("b"))
    backup = back_up(redis)
    for _ in range(moves_lost):
        await archived(site, session, "lost")
    await site.append(session, *turn("lost"))
    arrived, go = hold_up(s3.gate, ".jsonl.gz")
    mover = asyncio.create_task(site.move(session))
    await eventually(arrived.is_set)
    mover.cancel()
    await asyncio.wait([mover])
    go.set()
    bring_back(redis, backup)
    await archived(site, session, "c")
    await site.work("stray")
    assert await texts(site, session) == [*"abc"] and await site.check() == ["aside"] * bool(moves_lost)
    assert len(s3.segments()) == 1 + bool(moves_lost)  # that of the manifest which is set aside


@pytest.mark.slow
async def test_an_expired_session_goes_and_its_id_can_be_used_again(redis, place, open_site, session):
    brief, site = open_site(redis, place, retention=4), open_site(redis, place)
    lasting = open_site(redis, place, retention=3600)
    await archived(brief, session, "old")
    await site.work("expire", "stray")
    assert len(place.segments()) == 1
    await eventually(lambda: not redis.client.exists(f"relay:{{{session}}}:state"))
    await archived(lasting, session, "new")
    assert len(place.segments()) == 2 and await site.check() == []
    await site.work("expire", "stray")
    assert len(place.segments()) == 1 and len(place.objects()) == 4
    assert await texts(site, session) == ["new"]
    assert redis.client.zcard(JOBS) == 1


async def test_unknown_objects_are_listed_and_left_alone(redis, place, open_site, session):
    site = open_site(redis, place)
    await archived(site, session, "a")
    [segment] = place.segments()
    for path in (
        "notes.txt",
        segment.replace(".jsonl", "0.jsonl"),
        f"v1/{'0' * 32}/1/000001-01234567.jsonl.gz",
    ):
        place.store.put(path, b"mine")
    before = place.objects()
    await site.work(*EVERYTHING)
    assert place.objects() == before and await site.check() == ["unknown"] * 3


@pytest.mark.parametrize("whose", ["nobody's", "another's"])
async def test_the_wrong_redis_moves_and_erases_nothing(stack, redis, place, open_site, caplog, whose):
    await archived(open_site(redis, place), "ann", "a")
    before, wrong = place.objects(), stack.redis()
    if whose == "another's":
        await archived(open_site(wrong, Folder(stack)), "ann", "b")
    await open_site(wrong, None).append("earlier", *turn("x"))
    site = open_site(wrong, place, archive_after=0.001)
    await site.append("bob", *turn("c"))
    await site.append("ann", *turn("d"))
    await site.store.log.delete("ann")
    await site.work(*EVERYTHING)
    assert place.objects() == before and wrong.client.xlen("relay:{bob}:log") == 3
    assert "is the archive of install" in caplog.text
    assert ("relay archive restore" in caplog.text) == (whose == "nobody's")
    if whose == "another's":
        with pytest.raises(RelayError, match="is the archive of install"):
            await site.restore()


async def test_the_wrong_bucket_is_no_gap_and_gets_no_marker(stack, redis, folder, open_site, session):
    await archived(open_site(redis, folder), session, "a")
    site = open_site(redis, wrong := Folder(stack))
    await site.work(*EVERYTHING)
    with pytest.raises(RelayError, match=r"has no install\.json"):
        await site.read(session)
    assert wrong.objects() == {}


@pytest.mark.slow
async def test_an_old_backup_erases_nothing_and_restore_brings_it_up(redis, place, open_site):
    site = open_site(redis, place, archive_after=0.001)
    for session in ("grown", "expired", "same", "unmoved"):
        await archived(site, session, "a")
    await site.append("unmoved", *turn("b"))
    await site.append("grown", *turn("b"))
    await site.store._outbox.flush(with_activity=True)
    backup = back_up(redis)
    del backup[b"relay:{expired}:state"]  # by its own clock, it has
    for session in ("grown", "expired", "new"):
        await archived(site, session, "c")
    await site.work()
    await site.work("stray")
    before = place.objects()

    bring_back(redis, backup)
    await site.work(*EVERYTHING)
    await site.work(*EVERYTHING)
    assert {path: data for path, data in place.objects().items() if "manifest" not in path} == {
        path: data for path, data in before.items() if "manifest" not in path
    }
    assert await texts(site, "unmoved") == ["a", "b"], "its manifest has taken the merged segment's place"
    assert await site.check() == ["unowned", *["unrestored"] * 3]
    assert await site.restore() == ["present"] * 2 + ["restored"] * 3
    assert [await texts(site, name) for name in ("grown", "expired", "new")] == [[*"abc"], [*"ac"], ["c"]]
    await site.work(*EVERYTHING)
    assert await site.check() == []


@pytest.mark.parametrize("moved_before", [False, True])
async def test_a_session_that_goes_on_from_a_backup_keeps_the_other_history(
    redis, folder, open_site, session, moved_before
):
    site = open_site(redis, folder)
    await site.store.archive.marker.agree()
    await (archived(site, session, "a") if moved_before else site.append(session, *turn("a")))
    backup = back_up(redis)
    await archived(site, session, "b")
    other = (await site.segments(session))[-1].name
    bring_back(redis, backup)
    await archived(site, session, "c")
    await site.work(*EVERYTHING)
    assert await texts(site, session) == ["a", "c"] and await site.check() == ["aside"]
    [aside] = [json.loads(data) for path, data in folder.objects().items() if "/manifest-" in path]
    assert aside["segments"][-1]["name"] == other and any(other in path for path in folder.segments())
    await site.store.log.delete(session)
    await site.work()
    assert list(folder.objects()) == ["install.json"]


@pytest.mark.parametrize("harm", ["missing", "cut", "flipped"])
async def test_a_damaged_segment_is_a_gap_and_the_rest_is_read(redis, folder, open_site, monkeypatch, harm):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 700)
    site = open_site(redis, folder)
    for text in "abc":
        await archived(site, "ann", text)
    path = folder.path / folder.segments()[1]
    data = path.read_bytes()
    path.write_bytes(data[:-9] if harm == "cut" else data[:40] + bytes([data[40] ^ 1]) + data[41:])
    if harm == "missing":
        path.unlink()
    site = open_site(redis, folder)
    events = parse(await site.read("ann"))
    assert names_of(events) == ["frame"] * 3 + ["gap"] + ["frame"] * 3 + ["live", "end"]
    assert names_of(parse(await site.read("ann", last=2)))[:2] == ["gap", "frame"]
    assert texts_of(events) == ["a", "c"] and site.store.archive.stats.damaged == 2
    assert await site.check() == ["missing" if harm == "missing" else "damaged"]
    assert len(await site.check(deep=False)) == (harm != "flipped")


async def test_a_move_goes_on_past_a_damaged_last_segment_and_manifest(redis, folder, open_site, session):
    site = open_site(redis, folder)
    await archived(site, session, "a")
    for path in folder.objects().keys() - {"install.json"}:
        folder.store.put(path, b"\xff")
    assert await site.check() == ["damaged"]
    await archived(site, session, "b")
    assert names_of(parse(await site.read(session)))[0] == "gap" and await texts(site, session) == ["b"]
    shutil.rmtree(folder.path / "v1")
    await site.work("stray")
    assert await site.check() == ["missing"] * 2


@pytest.mark.parametrize(("since", "expected"), [([ending()], "abc"), ([ending(), *turn("d")], "abd")])
@pytest.mark.slow
async def test_a_backups_running_turn_does_not_cost_its_history(redis, folder, open_site, since, expected):
    site = open_site(redis, folder)
    await archived(site, "ann", "a")
    await site.append("ann", prompt("Hi"), chunk("b"))
    backup = back_up(redis)
    await site.append("ann", ending())
    await archived(site, "ann", "c")
    await site.work("stray")
    bring_back(redis, backup)
    await site.append("ann", *since)
    site = open_site(redis, folder)
    assert await site.restore() == ["restored" if expected == "abc" else "skipped"]
    assert await texts(site, "ann") == [*expected]


async def test_an_id_that_was_used_again_before_the_restore_is_named(stack, redis, folder, open_site):
    await archived(open_site(redis, folder), "ann", "old")
    await open_site(empty := stack.redis(), None).append("ann", *turn("new"))  # before any replica is up
    site = open_site(empty, folder)
    assert await site.restore() == ["skipped"]
    await site.move("ann")
    assert await site.restore() == ["present", "skipped"]


async def test_objects_that_stay_refused_hold_up_no_others(redis, s3, open_site):
    site, refused = open_site(redis, s3, archive_after=0.001), [layout.home_of(f"s{n}") for n in range(6)]
    s3.gate.before = lambda method, path: 403 * any(home in path for home in refused)
    for number in range(20):
        await site.append(f"s{number}", *turn("a"))
    await site.work()
    assert len(s3.segments()) == 14


async def test_a_manifest_that_is_rewritten_during_a_delete_goes_too(redis, s3, open_site, session):
    site = open_site(redis, s3)
    await archived(site, session, "a")
    await site.store.log.close(session)
    arrived, go = hold_up(s3.gate, "manifest.json", "before")
    mover = asyncio.create_task(site.move(session))
    await eventually(arrived.is_set)
    await open_site(redis, None).store.log.delete(session)
    await site.work()
    go.set()
    await mover
    await site.work()
    assert list(s3.objects()) == ["install.json"] and redis.client.ttl(f"relay:{{{session}}}:state") > 1


async def test_what_a_crash_leaves_in_a_folder_is_erased(redis, folder, open_site, session):
    site = open_site(redis, folder)
    await archived(site, session, "a")
    home = (folder.path / folder.segments()[0]).parent
    for name in ("000001-01234567.jsonl.gz#1", "manifest.json#1"):
        (home / name).write_text("half")
    await site.work("stray")
    assert [path.name for path in home.glob("*#*")] == ["manifest.json#1"] and await site.check() == []
    await site.store.log.delete(session)
    await site.work()
    assert not home.exists()


async def test_a_bare_entry_after_a_move_follows_the_archive(redis, folder, open_site, session):
    site = open_site(redis, folder)
    await archived(site, session, "a")
    redis.client.xadd(f"relay:{{{session}}}:log", {"frame": json.dumps(update("plan"))})
    await site.append(session, *turn("b"))
    for _ in range(2):
        assert "gap" not in names_of(parse(await site.read(session)))
        assert len((await site.turns(session, 5))["turns"]) == 2
        await site.move(session)
