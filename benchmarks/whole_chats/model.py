"""The stand-in for a model, which every backend calls: 50 tokens a second, and no work of its own.

`python -m benchmarks.whole_chats.model URL METRICS_PORT` is the relay's worker.
"""

import asyncio
import sys
from pathlib import Path

POOL, TOKENS_A_SECOND, MAX_TURNS = "bench", 50, 256
TOKENS = [" " + word for word in (Path(__file__).parents[2] / "LICENSE").read_text().split()]


def answer_to(prompt):
    """A prompt is two numbers: how many tokens its answer has, and at which of `TOKENS` that starts."""
    count, start = map(int, prompt.split())
    return TOKENS[start : start + count]


async def generate(prompt):
    for number, token in enumerate(answer_to(prompt)):
        if number:
            await asyncio.sleep(1 / TOKENS_A_SECOND)
        yield token


async def _answer(turn):
    await turn.history()
    async for token in generate(turn.prompt_text):
        await turn.text(token)


if __name__ == "__main__":
    from relay import Worker

    Worker(POOL, sys.argv[1], max_turns=MAX_TURNS, metrics_port=int(sys.argv[2])).run(_answer)
