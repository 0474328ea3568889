"""Frames delivered as they are written."""

import asyncio

from benchmarks import frames
from benchmarks.readers import until, watching
from benchmarks.results import percentile
from benchmarks.systems import AgUi, AiSdk, Baseline, Nchan, OpenAi, Relay
from benchmarks.writers import ByPost, ByPublisher, ByXadd, Writer

WARM_SECONDS, SECONDS = 1, 4

PATHS = {
    "relay": (Relay, ByPublisher),
    "relay, POST": (Relay, ByPost),
    "Nchan": (Nchan, ByPost),
    "baseline": (Baseline, ByXadd),
}


async def tokens(results, rounds):
    """100 and 2,000 sessions with one reader each, at 2,000 frames/s in all."""
    for _ in range(rounds):
        for sessions in (100, 2000):
            for name, (kind, way) in PATHS.items():
                with kind() as system:
                    measures = await deliver(system, way, sessions, readers_each=1, rate=2000)
                results.add(f"Tokens, {sessions:,} sessions", name, measures)


async def delay(results, rounds):
    """100 sessions at 200 frames/s in all, where nothing is gathered."""
    for _ in range(rounds):
        for name in ("relay", "relay, POST", "Nchan"):
            kind, way = PATHS[name]
            with kind() as system:
                results.add("Tokens, 200 frames/s", name, await deliver(system, way, 100, 1, rate=200))


async def fanout(results, rounds):
    """One session with 1,000 readers, at 30 frames/s."""
    for _ in range(rounds):
        for name, readers in (("relay", 1000), ("Nchan", 1000), ("baseline", 1000), ("relay", 100)):
            kind, way = PATHS[name]
            with kind() as system:
                measures = await deliver(system, way, 1, readers_each=readers, rate=30)
            results.add(f"Fan-out, {readers:,} readers", name, measures)


async def dialects(results, rounds):
    """The chat dialects beside the native one: 100 sessions at 2,000 frames/s, and 1,000 readers of one."""
    for _ in range(rounds):
        for title, sessions, readers, rate in (("tokens", 100, 1, 2000), ("fan-out", 1, 1000, 30)):
            for name, kind in (("native", Relay), ("AI SDK", AiSdk), ("AG-UI", AgUi), ("OpenAI", OpenAi)):
                with kind() as system:
                    measures = await deliver(system, ByPublisher, sessions, readers, rate)
                results.add(f"Dialects, {title}", name, measures)


async def deliver(system, way, sessions, readers_each, rate, meanwhile=None):
    """`meanwhile` is other work for the server, which runs for as long as the measurement."""
    names, delays = frames.sessions(sessions), []
    watched = names * readers_each
    async with Writer(way(system, names)) as writer, watching(system, watched, delays) as readers:
        session_of = dict(zip(readers, watched, strict=True))

        async def write(seconds):
            spent = await writer.write(rate, seconds)
            counts = writer.counts()
            await until(readers, lambda reader: reader.next == counts[session_of[reader]])
            return spent

        await write(WARM_SECONDS)
        delays.clear()
        other = meanwhile and asyncio.create_task(meanwhile())
        before = system.cpu()
        writer_cpu, waits = await write(SECONDS)
        server, redis = (now - then for now, then in zip(system.cpu(), before, strict=True))
        if other:
            assert not other.done(), other.exception()
            other.cancel()
        return {
            "CPU µs/frame": (server + redis) / len(delays) * 1e6,
            "of it Redis": redis / len(delays) * 1e6,
            "writer µs/frame": writer_cpu / (rate * SECONDS) * 1e6,
            "with the writer": (server + redis) / len(delays) * 1e6 + writer_cpu / (rate * SECONDS) * 1e6,
            "p50 ms": percentile(delays, 0.5) / 1e6,
            "p99 ms": percentile(delays, 0.99) / 1e6,
            "server MiB": system.memory() / 2**20,
            **({"POST p50 ms": percentile(waits, 0.5) / 1e6} if waits else {}),
        }
