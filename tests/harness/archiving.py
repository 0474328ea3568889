"""A store with an archive in this process, whose jobs run when a test says so."""

import asyncio
import json
import time

from relay.dialects.native import Native
from relay.protocol import frames
from relay.protocol.reads.reading import Reading
from relay.services.documents import turns_document
from relay.settings import Settings
from relay.store import Store
from tests.harness.streams import chunk, ending, prompt
from tests.harness.waiting import wait_until

JOBS = "relay:{*}:jobs:archive"
_LIMITS = frames.Limits(2**24, 128)


def turn(*texts):
    return [prompt("Hi"), *map(chunk, texts), ending()]


def hasten(redis, *kinds):
    """Make jobs due now."""
    for job in redis.client.zrange(JOBS, 0, -1):
        if job.split()[0].decode() in kinds:
            redis.client.zadd(JOBS, {job: 1}, xx=True)


def wait_until_moved(redis, *sessions):
    """By running replicas."""

    def moved(session):
        node = redis.primary(session) if hasattr(redis, "primary") else redis
        tail, archived, mover = node.client.hmget(f"relay:{{{session}}}:state", "tail", "archived", "mover")
        return tail == archived and not mover

    wait_until(lambda: all(map(moved, sessions)), "the move")


class Site:
    def __init__(self, redis, place, **settings):
        self.redis, self.place = redis, place
        self.settings = Settings(redis=redis.url, archive=place.url if place else "", **settings)
        self.store = Store(self.settings)

    async def append(self, session, *batch):
        if self.place:
            await self.store.set_up()
        texts = [each if isinstance(each, bytes) else json.dumps(each).encode() for each in batch]
        return await self.store.log.append(session, [frames.parse(text, _LIMITS) for text in texts])

    async def move(self, session):
        await self.store.archive.marker.agree()
        while await self.store.archive.mover.move(session):
            pass

    async def work(self, *hastened):
        """Do every job that is due."""
        await self.store._outbox.flush(with_activity=True)
        hasten(self.redis, *hastened)
        while started := await self.store.archive.archivist.start_due_jobs():
            await asyncio.gather(*started)
            # Those that found their session held by another need not wait for the next round.
            for job in self.redis.client.zrangebyscore(JOBS, 2, time.time() * 1000 + 600):
                if not job.startswith(b"erase"):
                    self.redis.client.zadd(JOBS, {job: 1}, xx=True)

    async def read(self, session, after=0, *, last=None, between_pages=None, **options):
        """The bytes of a native stream."""
        pager, dialect, data = self.store.log.pager(session), Native(), b""
        after = await pager.last_turns(last, options.get("before")) if last else after
        reading = Reading(after, "now", **options)
        while not reading.ended:
            page = await pager.read(reading.position, whole=reading.horizon is None)
            pieces = dialect.encode(reading.page(page))
            data += b"".join(getattr(piece, "data", piece) for piece in pieces)
            if between_pages:
                await between_pages()
        return data

    async def turns(self, session, count, **query):
        paths = await self.store.log.paths(session)
        path = await paths.page(count, **query)
        slices = self.store.log.conversations.encode(session, path, lambda: turns_document(paths, path))
        return json.loads(b"".join([each async for each in slices]))

    async def segments(self, session):
        return (await self.store.archive.catalog.get(session)).segments

    async def check(self, *, deep=True):
        return [each.kind async for each in self.store.archive.check(lambda *_: None, deep=deep)]

    async def restore(self):
        return sorted([each.kind async for each in self.store.archive.restore(lambda *_: None)])
