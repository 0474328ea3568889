"""A change is never left where no job will look at it."""

import asyncio
import secrets

import msgspec
import pytest

from relay import RelayError
from relay.settings import Settings
from relay.store import Store
from relay.store.events import Change, SessionUpdated, UnknownEvent, decode_change, encode_change
from relay.store.jobs import Job
from relay.store.lifecycle.stream import Publication
from tests.harness.processes import free_port
from tests.harness.proxy import Proxy
from tests.harness.waiting import eventually


async def test_a_job_that_is_scheduled_again_while_it_runs_stays_due(stack):
    async with Store(Settings(redis=stack.redis().url)) as store:
        jobs, job = store._jobs.sessions, Job("wake", "s")
        await jobs.schedule({job: 0})
        lease_end_ms, taken = await jobs.take(1)
        store._outbox.run_soon("sessions", job)
        await store._outbox.flush()
        await jobs.finish(job, lease_end_ms, None)
        assert taken == (await jobs.take(1))[1] == [job]


async def test_a_change_that_reaches_redis_after_its_guard_fell_due_is_not_made(stack):
    redis, released = stack.redis(), asyncio.Event()
    async with Proxy(redis.port) as proxy:
        store = Store(Settings(redis=f"redis://127.0.0.1:{proxy.port}", redis_timeout=0.5))
        await store.log.create("s", None)
        proxy.hold_request = lambda data: b"close" in data and released
        with pytest.raises(RelayError):
            await store.log.close("s")
        calls = redis.client.info("commandstats")["cmdstat_evalsha"]["calls"]
        released.set()
        await eventually(lambda: redis.client.info("commandstats")["cmdstat_evalsha"]["calls"] > calls)
        assert not redis.client.hget("relay:{s}:state", "closed")
        await store.close()


async def test_a_stalled_redis_makes_no_write_go_without_its_guard(stack):
    redis = stack.redis()
    async with Store(Settings(redis=redis.url)) as store:
        await store.log.create("warm", None)
        redis.client.client_pause(1300)
        await store.log.create("s", None)
        assert any(
            job.startswith(b"recover s ") for job in redis.client.zrange("relay:{*}:jobs:sessions", 0, -1)
        )


async def test_guards_do_not_pile_up_while_redis_is_away():
    async with Store(Settings(redis=f"redis://127.0.0.1:{free_port()}")) as store:
        await asyncio.gather(*(store.log.close(f"s{number}") for number in range(50)), return_exceptions=True)
        assert not store._outbox._guards


async def test_a_job_that_hangs_holds_up_no_other(stack):
    async with Store(Settings(redis=stack.redis().url)) as store:
        jobs, ran = store._jobs.sessions, []

        async def wake(job):
            ran.append(job.session)
            await asyncio.sleep(3600 if job.session == "hangs" else 0)

        await jobs.schedule({Job("wake", "hangs"): 0, Job("wake", "later"): 0.2})
        running = asyncio.create_task(jobs.run({"wake": wake}))
        await eventually(lambda: ran == ["hangs", "later"])
        running.cancel()


@pytest.mark.slow
async def test_a_consumer_that_is_behind_misses_nothing_and_never_goes_back(stack):
    redis, handled = stack.redis(), []
    async with Store(Settings(redis=redis.url, redis_timeout=1)) as store:

        async def publish(count):
            for _ in range(count // 500):
                keys = [secrets.token_hex(8) for _ in range(500)]
                record = encode_change(Change(1, [SessionUpdated()]))
                await store.lifecycle.publish(Publication([(key, "s", True) for key in keys], [record] * 500))

        async def handle(entries):
            handled.extend(entries)

        async def overrun(entries):
            await asyncio.sleep(1.1)
            await store.lifecycle.consume("test", handle)

        await publish(2000)
        await store.lifecycle.consume("test", overrun)
        await publish(102_000)
        await store.lifecycle.last()
        await store.lifecycle.consume("test", handle)
        assert len(handled) == len({entry.offset for entry in handled}) == 104_000
        await store.lifecycle.last()
        assert 100_000 <= redis.client.xlen("relay:{*}:lifecycle") < 101_000


async def test_a_process_that_stops_gives_its_jobs_back(stack):
    async with Store(Settings(redis=stack.redis().url)) as store:
        jobs, job, began = store._jobs.sessions, Job("wake", "s"), asyncio.Event()

        async def wake(_):
            began.set()
            await asyncio.Future()

        await jobs.schedule({job: 0})
        running = asyncio.create_task(jobs.run({"wake": wake}))
        await began.wait()
        running.cancel()
        await asyncio.wait([running])
        assert (await jobs.take(1))[1] == [job]


async def test_a_job_of_a_newer_release_is_left_for_that(redis, session):
    async with Store(Settings(redis=redis.url, prefix=session)) as store:
        jobs, ran, newer = store._jobs.sessions, [], ["polish s", "wake s in another form", "wake s 1 2 3"]

        async def wake(job):
            ran.append(job.session)

        def put_off():
            due = redis.client.zrange(jobs.key, 0, -1, withscores=True)
            return {job.decode() for job, at in due if at > now_ms + jobs.lease_ms + 15_000} == set(newer)

        redis.client.zadd(jobs.key, dict.fromkeys(newer, 0))
        now_ms = await jobs.schedule({Job("wake", "known"): 0})
        running = asyncio.create_task(jobs.run({"wake": wake}))
        await eventually(put_off)
        assert ran == ["known"] and not running.done()
        running.cancel()
        await asyncio.wait([running])


def test_an_event_of_a_newer_release_leaves_the_others_of_its_change():
    events = [{"type": "session_polished"}, {"type": "turn_retried", "turn": 1, "attempt": 2, "cause": "new"}]
    record = msgspec.msgpack.encode({"time_ms": 1, "pool": "a", "events": [*events, SessionUpdated()]})
    assert decode_change(record) == Change(1, [UnknownEvent(), UnknownEvent(), SessionUpdated()], "a")
