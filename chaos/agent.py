"""A writing process, run as a script: `agent.py JOURNAL SEED RATE URL [SESSION...]`.

With sessions it writes turns into them with a Publisher. With none it is a Worker, and answers prompts.
It notes each write in its journal before sending it, so that the record outlives a SIGKILL.
"""

import asyncio
import itertools
import json
import logging
import os
import random
import signal
import sys
import time

import jwt

import relay
from relay.agents.publishing import joining

REFUSALS = ("lease_held", "turn_ended")

journal_path, seed, rate, url, *sessions = sys.argv[1:]
journal = os.open(journal_path, os.O_WRONLY | os.O_APPEND)
rng = random.Random(seed)
# The load here would seldom make a writer busy. With these numbers, each joins its tokens at times.
joining.BUSY_SESSIONS, joining.BUSY_CHUNKS = 1, 8
attempts = (f"{os.getpid()}.{number}" for number in itertools.count())


def note(what, session, *labels):
    os.write(
        journal, json.dumps([what, session, str(os.getpid()), time.monotonic(), labels]).encode() + b"\n"
    )


def note_acknowledged(session, attempt):
    """An offset is Redis's time in microseconds, plus one for each frame before it in the same batch."""
    note("acknowledged", session, attempt, time.time_ns() // 1000 + 1000)


async def write(turn, attempt, *, ends=True):
    count, number = rng.randint(20, 200), 0
    while number < count and not turn.cancelled.is_set():
        labels = [f"{attempt} {number + n}" for n in range(rng.randint(1, 12))]
        number += len(labels)
        note("sent", turn.session_id, *labels)
        for label in labels:
            await turn.text(f"{label};")
        pause = asyncio.create_task(asyncio.sleep(len(labels) / float(rate)))
        if rng.random() < 0.5 or number >= count:  # otherwise frames pile up behind a fault
            await turn.flush()
            note_acknowledged(turn.session_id, attempt)
        await pause
    if ends:
        note("sent", turn.session_id, f"{attempt} end")


async def publish(publisher, session, stopping):
    while not stopping.is_set():
        attempt = next(attempts)
        try:
            async with publisher.turn(session) as turn:
                await write(turn, attempt)
            note_acknowledged(session, attempt)
        except relay.RelayError as error:
            refused(session, error)
            await asyncio.sleep(0.3)


def refused(session, error):
    if error.code not in REFUSALS:
        raise error
    note("stopped", session)


async def answer(turn):
    try:
        asked_at = time.monotonic()
        *earlier, _ = await turn.conversation(max_turns=2) or [None]
        told = [item["text"] for each in earlier for item in each["items"] if item["type"] == "user"]
        note("path", turn.session_id, turn.prompt_text, "".join(told), asked_at)
        prompt = turn.prompt_text.split()[0]
        suspends = not turn.answers and rng.random() < 0.3
        await write(turn, f"{prompt}{'+' * bool(turn.answers)}/{next(attempts)}", ends=not suspends)
        if suspends:
            await turn.suspend({"toolCallId": f"{prompt}-a"}, {"toolCallId": f"{prompt}-b"})
    except relay.RelayError as error:
        refused(turn.session_id, error)
    except asyncio.CancelledError:
        note("stopped", turn.session_id)
        raise


def note_late_refusal(record):
    """A Worker ends and repairs a turn after `answer` has returned. Only its log tells of a refusal."""
    if getattr(record, "facts", {}).get("code") in REFUSALS:
        note("stopped", record.facts["session"])
    return True


def token():
    """It outlasts the longest pause, since a Publisher gives up if a fresh token is refused too."""
    rights = (
        {"scope": "publish", "sessions": sessions} if sessions else {"scope": "work", "agents": ["chaos"]}
    )
    return jwt.encode({"exp": time.time() + 8, **rights}, os.environ["RELAY_JWT_SECRET"])


async def main():
    stopping, worker = asyncio.Event(), None if sessions else relay.Worker("chaos", url, token=token)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, worker.stop if worker else stopping.set)
    note("ready", None)
    if worker:
        return await worker.serve(answer)
    async with relay.Publisher(url, token=token) as publisher:
        await asyncio.gather(*(publish(publisher, session, stopping) for session in sessions))


logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
logging.getLogger("httpx2").setLevel(logging.WARNING)
for name in ("relay.worker", "relay.publisher"):
    logging.getLogger(name).addFilter(note_late_refusal)
asyncio.run(main())
