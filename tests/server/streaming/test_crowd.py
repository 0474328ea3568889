"""Readers who return together share work, and each still gets exactly its own frames."""

import asyncio
import re
import signal

from tests.harness.sockets import connect, head
from tests.harness.streams import append, chunk
from tests.harness.waiting import PATIENCE, eventually

READERS = 120


async def texts_until(reader, last):
    async with asyncio.timeout(PATIENCE):
        return re.findall(rb'"text":"([^"]*)"', await reader.readuntil(b'"text":"%b"' % last))


async def test_crowd_resumes_exactly_with_one_script_for_each_reader(stack):
    redis = stack.redis()
    relay, names = stack.relay(redis), [f"s{number}" for number in range(READERS)]
    cursors = [append(relay, name, chunk("seen"))["offset"] for name in names]
    for name in names:
        append(relay, name, chunk(f"missed {name}"))
    sockets = [connect(relay) for _ in names]
    relay.http.get("/v1/sessions/s0").raise_for_status()  # Redis now has the script.
    redis.client.config_resetstat()
    relay.send_signal(signal.SIGSTOP)  # It then finds all the requests in one iteration of its loop.
    for sock, name, cursor in zip(sockets, names, cursors, strict=True):
        sock.sendall(head(f"GET /v1/sessions/{name}/events", {"last-event-id": cursor}))
    relay.send_signal(signal.SIGCONT)
    streams = [await asyncio.open_connection(sock=sock) for sock in sockets]
    try:
        for (reader, _), name in zip(streams, names, strict=True):
            assert await texts_until(reader, missed := f"missed {name}".encode()) == [missed]
        await eventually(lambda: calls(redis, "pttl") >= 2 * READERS, "each feed to check its tail")
        assert calls(redis, "xlen") < 1.5 * READERS  # Each snapshot has one.
        for name in names:
            append(relay, name, chunk("live"))
        for reader, _ in streams:
            assert await texts_until(reader, b"live") == [b"live"]
    finally:
        for _, writer in streams:
            writer.close()


def calls(redis, command):
    return redis.client.info("commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)
