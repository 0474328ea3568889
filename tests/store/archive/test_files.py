"""A session's files live as long as it does, whatever happens to Redis and to replicas."""

import asyncio

import pytest

from relay import RelayError
from relay.protocol import files
from tests.harness.archiving import JOBS, turn
from tests.harness.buckets import Folder
from tests.harness.files import MIB, file_objects, noise
from tests.harness.waiting import eventually

STATE = "relay:{s}:state"


@pytest.fixture
async def site(open_site, redis, folder):
    site = open_site(redis, folder, lease=1)  # A restore waits for the owner in proportion to this.
    await site.store.set_up()
    await site.store.log.create("s", None)
    await site.work()
    return site


async def write(site, content, session="s", **options):
    async def chunks():
        yield content

    return await site.store.files.write(session, chunks(), "a.bin", files.BINARY, **options)


async def contents(site, session="s"):
    store = site.store.files
    found = [await store.find(session, file_id) for file_id in await store.ids(session)]
    return [b"".join([part async for part in store.read(file)]) for file in found]


async def refusal(call):
    with pytest.raises(RelayError) as raised:
        await call
    return raised.value


def jobs(site):
    return {job.split()[0].decode() for job in site.redis.client.zrange(JOBS, 0, -1)}


async def die_during_an_upload(site):
    has_written = asyncio.Event()

    async def chunks():
        yield noise(MIB)
        has_written.set()
        await asyncio.Future()

    writing = asyncio.create_task(site.store.files.write("s", chunks(), "a.bin", files.BINARY))
    await has_written.wait()
    writing.cancel()
    await asyncio.wait([writing])


async def test_files_can_be_listed_and_copied_to_another_session_twice(open_site, redis, place):
    site = open_site(redis, place)
    await site.store.set_up()
    for session in ("s", "copy"):
        await site.store.log.create(session, None)
    await site.work()
    original, store = await write(site, content := noise(MIB + 5)), site.store.files
    for _ in range(2):
        for file in [await store.find("s", file_id) for file_id in await store.ids("s")]:
            await store.write("copy", store.read(file), file.name, file.media_type, file_id=file.id)
    await site.store.log.delete("s")
    await site.work()
    assert file_objects(place, "s") == []
    assert await store.ids("copy") == [original.id]
    assert await contents(site, "copy") == [content]
    assert await site.check() == []


async def test_a_session_has_a_limited_number_of_files_and_they_take_no_room_in_redis(site, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILES", 20)
    await site.append("s", *turn("Hi"))
    await site.work()
    await site.move("s")
    before = site.redis.client.hgetall(STATE)
    for _ in range(20):
        await write(site, b"x")
    assert (await refusal(write(site, b"x"))).code == "files_full"
    await site.work("files", "stray")
    assert (site.redis.client.hgetall(STATE), jobs(site)) == (before, set())
    assert len(await contents(site)) == 20


async def test_what_a_dead_replica_has_left_of_an_upload_is_erased(site):
    await write(site, b"whole")
    await die_during_an_upload(site)
    assert len(file_objects(site.place, "s")) == 3
    assert (await contents(site), await site.check()) == ([b"whole"], [])
    await site.work("upload")
    assert (await contents(site), len(file_objects(site.place, "s"))) == ([b"whole"], 2)


async def test_an_upload_whose_start_has_been_erased_is_refused(site):
    async def chunks():
        yield noise(MIB)
        await site.work("upload")
        yield b"rest"

    assert (await refusal(site.store.files.write("s", chunks(), "a", files.BINARY))).code == "too_slow"
    assert file_objects(site.place, "s") == []


async def test_an_expired_id_that_is_used_again_has_none_of_the_old_files(site):
    old = await write(site, b"old")
    site.redis.client.pexpire(STATE, 5)
    await eventually(lambda: not site.redis.client.exists(STATE))
    await site.store.log.create("s", None)
    assert await site.store.files.find("s", old.id) is None
    await write(site, b"new")
    await site.work("files")
    assert (await contents(site), len(file_objects(site.place, "s"))) == ([b"new"], 2)


async def test_a_session_that_was_made_for_a_file_and_never_used_goes_with_it(site):
    await site.store.files.expire_unless_used("s")
    site.redis.client.pexpire(STATE, 60_000)
    await write(site, b"draft")
    assert 86_000 < site.redis.client.ttl(STATE) <= 86_400
    await site.work("files")
    assert await contents(site) == [b"draft"]
    site.redis.client.delete(STATE)
    await site.work("files")
    assert (file_objects(site.place, "s"), jobs(site)) == ([], set())


async def test_a_retention_that_is_set_later_reaches_the_files(site, stack):
    await write(site, b"old")
    await site.work("files")
    assert jobs(site) == set()
    stack.relay(site.redis, archive=site.place.url, retention=0.001)

    async def policy():
        return (found := await site.store.admin.policy()).retention_ms and found

    await site.store.admin.apply_retention(await eventually(policy))
    await eventually(lambda: "files" in jobs(site))
    await site.work("files")
    await eventually(lambda: not file_objects(site.place, "s"))


@pytest.mark.slow
async def test_files_survive_the_loss_of_redis(site, open_site, stack):
    await write(site, b"before the first message")
    await site.append("s", *turn("Hi"))
    await site.move("s")
    await die_during_an_upload(site)
    await site.store.log.create("unarchived", None)
    await write(site, b"lost", "unarchived")

    site.redis.client.flushall()
    await site.store.close()
    new = open_site(site.redis, site.place)
    assert await new.restore() == ["restored"]
    assert (await contents(new), await new.check()) == ([b"before the first message"], [])
    await new.work("upload", "files")
    assert (await contents(new), len(file_objects(new.place, "s"))) == ([b"before the first message"], 2)
    assert file_objects(new.place, "unarchived") == []


async def test_files_stay_while_a_manifest_has_the_session_that_redis_lacks(site):
    await write(site, b"kept")
    await site.append("s", *turn("Hi"))
    await site.move("s")
    site.redis.client.delete(STATE)
    await site.work("files")
    assert await site.check() == ["unrestored", "unrestored"]
    await site.restore()
    assert await contents(site) == [b"kept"]


async def test_check_finds_parts_that_are_missing_damaged_or_unknown(site):
    await write(site, noise(2 * MIB))
    first, second, description = (site.place.path / path for path in file_objects(site.place, "s"))
    second.write_bytes(bytes(MIB))
    assert (await site.check(deep=False), await site.check()) == ([], ["damaged"])
    first.unlink()
    assert await site.check(deep=False) == ["missing"]
    description.write_text("{")
    assert await site.check() == ["damaged"]
    description.unlink()
    assert await site.check() == ["unknown"]


async def test_a_copy_of_redis_reads_files_and_stores_none(site, open_site, stack):
    await write(site, b"shared")
    copy = stack.redis()
    for key in site.redis.client.scan_iter():
        copy.client.restore(key, 0, site.redis.client.dump(key))
    staging, before = open_site(copy, site.place), site.place.paths()
    assert await contents(staging) == [b"shared"]
    assert "relay archive adopt" in (await refusal(write(staging, b"x"))).detail
    assert site.place.paths() == before


async def test_no_file_is_stored_in_or_missed_in_the_wrong_bucket(site, open_site, stack):
    file, wrong = await write(site, b"x"), open_site(site.redis, Folder(stack))
    for call in (write(wrong, b"x"), wrong.store.files.find("s", file.id)):
        assert (await refusal(call)).code == "archive_unavailable"
    assert wrong.place.paths() == set()


async def test_an_upload_that_the_bucket_fails_can_be_sent_again(open_site, redis, s3):
    site = open_site(redis, s3)
    await site.append("s", *turn("Hi"))
    await site.work()
    s3.gate.before = lambda method, path: 403 if path.endswith(".000001") else None
    assert (await refusal(write(site, noise(MIB + 5)))).code == "archive_unavailable"
    s3.gate.before = lambda method, path: None
    await write(site, noise(MIB + 5))
    await site.work("upload")
    assert (await contents(site), len(file_objects(s3, "s"))) == ([noise(MIB + 5)], 3)
