"""The agents of the long chats: a `Worker` and an AG-UI endpoint. A prompt's last words say what they do.

python -m benchmarks.agents worker REDIS_URL METRICS_PORT
python -m benchmarks.agents endpoint PORT
"""

import asyncio
import json
import random
import re
import secrets
import sys
from collections import Counter
from pathlib import Path

from aiohttp import web

from relay import Worker

POOL, MAX_TURNS = "bench", 64
WORDS = (Path(__file__).parents[1] / "LICENSE").read_text().split()
_TOKENS_A_SECOND = 50


def prose(rng, words):
    return " " + " ".join(rng.choices(WORDS, k=words))


def question(**orders):
    """A prompt that no other is like. Each order is a number.

    tokens, words: the answer's frames, and the words in each
    paced: send 50 frames a second
    history: the worker reads the whole history first
    recent: it calls `history()` first, which gives the last 50 turns
    approvals, at_once: the worker asks for so many approvals, so many at a time
    snapshots: the endpoint ends with a snapshot of the messages (1), and of a state that has them too (2)
    deltas: the endpoint adds so many notes to its state, each in a STATE_DELTA
    """
    return prose(random, 12).strip() + "?" + "".join(f" {name}={int(n)}" for name, n in orders.items())


def _orders(prompt):
    return Counter({name: int(number) for name, number in re.findall(r" (\w+)=(\d+)", prompt)})


def tokens_for(prompt):
    rng, orders = random.Random(prompt), _orders(prompt)
    return [prose(rng, orders["words"] or 1) for _ in range(orders["tokens"])]


def given(answer):
    """An answer starts by saying what its agent was given: how many messages, and how many notes."""
    return tuple(map(int, re.match(r"\[(\d+) (\d+)\]", answer).groups()))


async def _answer(turn):
    orders = _orders(turn.prompt_text)
    if orders["approvals"]:
        await _use_tools(turn, orders["approvals"], orders["at_once"])
    history = await turn.history(max_turns=10**6, max_chars=10**9) if orders["history"] else []
    history = await turn.history() if orders["recent"] else history
    await turn.text(f"[{len(history)} 0]")
    for token in tokens_for(turn.prompt_text):
        if orders["paced"]:
            await asyncio.sleep(1 / _TOKENS_A_SECOND)
        await turn.text(token)


async def _use_tools(turn, count, at_once):
    done = len(turn.answers)
    assert set(turn.answers.values()) <= {"allow"}
    for number in range(max(0, done - at_once), done):
        result = {"toolCallId": f"call-{number}", "status": "completed", "rawOutput": prose(random, 40)}
        await turn.update({"sessionUpdate": "tool_call_update", **result})
    calls = [
        {"toolCallId": f"call-{number}", "title": "Send a mail", "rawInput": {"body": prose(random, 40)}}
        for number in range(done, min(count, done + at_once))
    ]
    for call in calls:
        await turn.update({"sessionUpdate": "tool_call", "status": "pending", **call})
    if calls:
        await turn.suspend(*calls)


def _run(body):
    messages, name = body["messages"], secrets.token_hex(8)
    content = messages[-1]["content"]
    prompt = content if isinstance(content, str) else content[0]["text"]
    orders, ids = _orders(prompt), {"threadId": body["threadId"], "runId": body["runId"]}
    tokens = [f"[{len(messages) - 1} {len(body['state'].get('notes', []))}]", *tokens_for(prompt)]
    yield {"type": "RUN_STARTED", **ids}
    yield {"type": "TEXT_MESSAGE_START", "messageId": name, "role": "assistant"}
    for token in tokens:
        yield {"type": "TEXT_MESSAGE_CONTENT", "messageId": name, "delta": token}
    yield {"type": "TEXT_MESSAGE_END", "messageId": name}
    if orders["deltas"]:
        yield {"type": "STATE_SNAPSHOT", "snapshot": {"notes": []}}
    for number in range(orders["deltas"]):
        note = {"id": number, "text": prose(random, 8), "done": False}
        yield {"type": "STATE_DELTA", "delta": [{"op": "add", "path": "/notes/-", "value": note}]}
    messages = [*messages, {"id": name, "role": "assistant", "content": "".join(tokens)}]
    if orders["snapshots"] > 1:
        yield {"type": "STATE_SNAPSHOT", "snapshot": {"messages": messages}}
    if orders["snapshots"]:
        yield {"type": "MESSAGES_SNAPSHOT", "messages": messages}
    yield {"type": "RUN_FINISHED", **ids}


async def _endpoint(request):
    events = "".join(f"data: {json.dumps(event)}\n\n" for event in _run(await request.json()))
    return web.Response(text=events, content_type="text/event-stream")


if __name__ == "__main__":
    if sys.argv[1] == "worker":
        Worker(POOL, sys.argv[2], max_turns=MAX_TURNS, metrics_port=int(sys.argv[3])).run(_answer)
    else:
        app = web.Application(client_max_size=2**28)
        app.router.add_post("/", _endpoint)
        web.run_app(app, host="127.0.0.1", port=int(sys.argv[2]), access_log=None)
