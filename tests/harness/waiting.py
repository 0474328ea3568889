"""Tests wait for conditions, not for times."""

import asyncio
import inspect
import os
import time

PATIENCE = 30 * float(os.environ.get("RELAY_TEST_SLOWNESS", "1"))
"""How long anything may take before a test calls it a hang."""


def wait_until(condition, what="", seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what or condition}"
        time.sleep(0.02)
    return result


async def eventually(condition, what="", seconds=PATIENCE):
    """`wait_until` for async tests. The condition may be async."""
    deadline = time.monotonic() + seconds
    while True:
        result = condition()
        if result := (await result if inspect.isawaitable(result) else result):
            return result
        assert time.monotonic() < deadline, f"timed out waiting for {what or condition}"
        await asyncio.sleep(0.02)
