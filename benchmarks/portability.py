"""Importing, exporting and erasing many sessions with the commands, beside a replica that has an archive."""

import contextlib
import json
import re
import subprocess
import time
from pathlib import Path

from benchmarks.targets import PORTABILITY
from tests.harness.buckets import Folder
from tests.harness.processes import RELAY, Stack, clean_env
from tests.harness.streams import chunk, ending, prompt
from tests.harness.waiting import wait_until

COUNTS = (1000, 10_000)
TOKENS = 10
BEGAN = "2026-01-01T00:00:00Z"


async def portability(results, rounds):
    """Import, export and erase 1,000 and 10,000 archived sessions. It takes minutes, and so runs once."""
    for count in COUNTS:
        with Stack() as stack:
            redis, place, folder = stack.redis(), Folder(stack), stack.folder()
            stack.relay(redis, archive=place.url, archive_after=1, no_audit=True)
            env = clean_env(RELAY_REDIS=redis.url, RELAY_ARCHIVE=place.url)
            given, exported = folder / "given.jsonl", folder / "exported.jsonl"
            with given.open("w") as file:
                file.writelines(json.dumps(line) + "\n" for line in _lines(count))

            results.add(PORTABILITY, f"import {count:,}", _run(env, "import", given))
            wait_until(lambda redis=redis: not redis.client.zcard("relay:{*}:unarchived"), seconds=1800)
            results.add(PORTABILITY, f"export {count:,}", _run(env, "export", "ann:", "-o", exported))
            assert exported.read_bytes().count(b"\n") == given.read_bytes().count(b"\n")
            results.add(PORTABILITY, f"erase {count:,}", _run(env, "delete", "--prefix", "ann:"))
            assert not any((place.path / "v1").rglob("*.*"))


def _lines(count):
    turn, entries = 1_767_225_600_000_000, [("p", prompt("Hi")), *[("u", chunk("word "))] * TOKENS]
    last = turn + len(entries)
    yield {"type": "export", "version": 1, "sessions": count}
    for number in range(count):
        yield {
            "type": "session",
            "sessionId": f"ann:{number}",
            "offset": last,
            "createdAt": BEGAN,
            "updatedAt": BEGAN,
        }
        for place, (mark, frame) in enumerate(entries):
            yield {"type": "entry", "offset": turn + place, "turn": turn, "mark": mark, "frame": frame}
        yield {"type": "entry", "offset": last, "turn": -turn, "mark": "e", "frame": ending()}
        yield {"type": "end", "lines": len(entries) + 1}
    yield {"type": "complete", "sessions": count}


def _run(env, *words):
    """The peak is the kernel's own mark. `ru_maxrss` would include this process, from before the exec."""
    started, peak_kib = time.perf_counter(), 0
    with subprocess.Popen([*RELAY, *words], env=env, stdin=subprocess.DEVNULL) as command:
        while command.poll() is None:
            with contextlib.suppress(OSError, TypeError):  # It has just ended.
                peak_kib = int(
                    re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{command.pid}/status").read_text())[1]
                )
            time.sleep(0.05)
    assert command.returncode == 0
    return {"seconds": time.perf_counter() - started, "peak MiB": peak_kib / 1024}
