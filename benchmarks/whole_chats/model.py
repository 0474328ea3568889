"""The stand-in for a model, which every backend calls: 50 tokens a second, and no work of its own.

`python -m benchmarks.whole_chats.model URL METRICS_PORT` is the relay's worker.
"""

import asyncio
import re
import sys
import time
from pathlib import Path

POOL, TOKENS_A_SECOND, MAX_TURNS = "bench", 50, 256
TOKENS = [" " + word for word in (Path(__file__).parents[2] / "LICENSE").read_text().split()]
STAMP_EVERY, STAMP = 11, re.compile(r"@(\d{6})")
"""Some tokens end in the time at which the model gave them, from which a page works out their delay."""
_TICK_NS, _TICKS = 100_000, 1_000_000


def answer_to(prompt):
    """A prompt is two numbers: how many tokens its answer has, and at which of `TOKENS` that starts."""
    count, start = map(int, prompt.split())
    return TOKENS[start : start + count]


async def generate(prompt):
    for number, token in enumerate(answer_to(prompt)):
        if number:
            await asyncio.sleep(1 / TOKENS_A_SECOND)
        yield token if not number or number % STAMP_EVERY else token + _stamp()


def _stamp():
    return f"@{time.monotonic_ns() // _TICK_NS % _TICKS:06}"


def delays_ms(text, arrived_ns):
    """The delay of each stamped token in a text that arrived at this `time.monotonic_ns()`."""
    return [(arrived_ns // _TICK_NS - int(each)) % _TICKS * _TICK_NS / 1e6 for each in STAMP.findall(text)]


async def _answer(turn):
    await turn.history()
    async for token in generate(turn.prompt_text):
        await turn.text(token)


if __name__ == "__main__":
    from relay import Worker

    Worker(POOL, sys.argv[1], max_turns=MAX_TURNS, metrics_port=int(sys.argv[2])).run(_answer)
