"""The three ways to write frames, and a process that writes them at a steady rate."""

import asyncio
import contextlib
import multiprocessing
import time
from collections import deque

import httptools
import uvloop
from redis.asyncio import Redis

from benchmarks.frames import frame
from relay import Publisher

_POST_CONNECTIONS = 100

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([__name__])


class Way(contextlib.AsyncExitStack):
    def __init__(self, system, sessions):
        super().__init__()
        self.sessions, self.redis_url = sessions, system.store.url
        self.waits = []
        """For each POST, from when it was due to its answer, in ns."""

    async def fill(self, count):
        """Write that many frames to each session, as fast as they are taken."""
        for number in range(count):
            await self.send([(session, number, 0) for session in self.sessions])
            if number % 1000 == 999:
                await self.flush()
        await self.flush()


class ByPublisher(Way):
    """Straight to Redis, each session in a turn with its lease."""

    async def __aenter__(self):
        self._publisher = await self.enter_async_context(Publisher(self.redis_url))
        turns = [self.enter_async_context(self._publisher.turn(session)) for session in self.sessions]
        self._turns = dict(zip(self.sessions, await asyncio.gather(*turns), strict=True))
        return self

    async def __aexit__(self, *error):
        await self._publisher.close()  # ends the turns together, not one round trip after another
        await super().__aexit__(*error)

    async def send(self, frames):
        for session, number, due in frames:
            await self._turns[session].send(frame(number, due))

    async def flush(self):
        await self._publisher.flush()


class ByXadd(Way):
    async def __aenter__(self):
        self._redis = await self.enter_async_context(Redis.from_url(self.redis_url))
        return self

    async def send(self, frames):
        pipeline = self._redis.pipeline(transaction=False)
        for session, number, due in frames:
            pipeline.xadd(session, {"frame": frame(number, due)})
        await pipeline.execute()

    async def flush(self):
        pass


class ByPost(Way):
    """One frame for each request. A session keeps to one connection, so its frames stay in order."""

    def __init__(self, system, sessions):
        super().__init__(system, sessions)
        self._port, self._heads = system.port, {session: system.posting(session) for session in sessions}

    async def __aenter__(self):
        self._posters = [_Poster(self.waits) for _ in self.sessions[:_POST_CONNECTIONS]]
        for poster in self._posters:
            await asyncio.get_running_loop().create_connection(lambda p=poster: p, "127.0.0.1", self._port)
            self.callback(poster.transport.close)
        self._poster_of = {name: self._posters[n % _POST_CONNECTIONS] for n, name in enumerate(self.sessions)}
        return self

    async def send(self, frames):
        for session, number, due in frames:
            body = frame(number, due)
            request = b"%bContent-Length: %d\r\n\r\n%b" % (self._heads[session], len(body), body)
            self._poster_of[session].post(request, due)

    async def flush(self):
        for poster in self._posters:
            while poster.unanswered and not poster.fault:
                await asyncio.sleep(0.005)
            assert not poster.fault, poster.fault


class _Poster(asyncio.Protocol):
    def __init__(self, waits):
        self.unanswered, self.fault, self._waits = deque(), None, waits
        self._parser = httptools.HttpResponseParser(self)

    def post(self, request, due):
        self.unanswered.append((request, due))
        if len(self.unanswered) == 1:
            self.transport.write(request)

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, error):
        self.fault = "a writer's connection closed"

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_message_complete(self):
        if (status := self._parser.get_status_code()) >= 300:
            self.fault = f"a POST got status {status}"
        self._waits.append(time.monotonic_ns() - self.unanswered.popleft()[1])
        if self.unanswered:
            self.transport.write(self.unanswered[0][0])


class Writer:
    """A process that gives each session a first frame, and then writes to them in rotation when told to."""

    def __init__(self, way):
        self._way, self._sent = way, len(way.sessions)

    async def __aenter__(self):
        self._pipe, theirs = _processes.Pipe()
        self._process = _processes.Process(target=_serve, args=(self._way, theirs), daemon=True)
        self._process.start()
        theirs.close()
        await asyncio.to_thread(self._pipe.recv)
        return self

    async def __aexit__(self, *_):
        self._process.kill()
        self._process.join()

    async def write(self, rate, seconds):
        """Returns the CPU seconds that it took, and how long each POST waited for its answer."""
        first, self._sent = self._sent, self._sent + round(rate * seconds)
        self._pipe.send((first, self._sent, rate))
        return await asyncio.to_thread(self._pipe.recv)

    def counts(self):
        """How many frames each session has."""
        rounds, more = divmod(self._sent, len(self._way.sessions))
        return {session: rounds + (n < more) for n, session in enumerate(self._way.sessions)}


def _serve(way, pipe):
    async def serve():
        async with way:
            await way.fill(1)
            pipe.send(None)
            while order := await asyncio.to_thread(pipe.recv):
                way.waits.clear()
                started = time.process_time()
                await _write(way, *order)
                pipe.send((time.process_time() - started, way.waits))

    uvloop.run(serve())


async def _write(way, first, end, rate):
    """A frame is stamped with when it was due, so a writer that is held up hides no delay."""
    started, sent = time.monotonic_ns(), first
    while sent < end:
        due = min(end, first + 1 + (time.monotonic_ns() - started) * rate // 10**9)
        frames = []
        for index in range(sent, due):
            number, session = divmod(index, len(way.sessions))
            frames.append((way.sessions[session], number, started + (index - first) * 10**9 // rate))
        await way.send(frames)
        sent = due
        await asyncio.sleep(max(0.001, (started - time.monotonic_ns()) / 1e9 + (sent - first) / rate))
    await way.flush()
