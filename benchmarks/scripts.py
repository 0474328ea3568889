"""How long the heaviest requests within the default limits hold Redis, in one script or one transaction."""

import json
from typing import ClassVar

from benchmarks.systems import Relay
from tests.harness.streams import ask, call, chunk, ending, error, lines, prompt, read, result
from tests.harness.waiting import wait_until

MIB = 1024 * 1024
_LONG_IDS = [f"{number:01000}" for number in range(5000)]
_LARGE = "x" * (16 * MIB - 1000)
_FORK = prompt("a")
_FORK["params"]["_meta"] = {"relay": {"parent": 0}}

# Each is a list of bodies for one session, whose turn is running.
APPENDS = {
    "4,000 requests, refused": [map(ask, range(4000))],
    "1,000 pending requests with long ids": [map(ask, _LONG_IDS[:1000]), map(result, _LONG_IDS[:1000])],
    "10,000 requests and answers": [[frame for n in range(5000) for frame in (ask(n), result(n))]],
    "10,000 requests and answers with long ids": [[f for n in _LONG_IDS for f in (ask(n), result(n))]],
    "10,000 calls and errors": [[*map(call, range(5000)), *map(error, range(5000))]],
    "5,000 turns": [[prompt("a"), ending()] * 5000],
    "2,500 turns beside an open call": [
        [call("open")],
        [frame for n in range(2, 2502) for frame in (prompt("a"), call(n), error(n), ending())],
    ],
    "10,000 forks": [[ending(), _FORK] * 5000] * 2,
    "10,000 tokens": [[chunk("a")] * 10_000],
    "10,000 frames of 3 KB": [[chunk("x" * 3100)] * 10_000],
    "3,900 frames of 8 KiB, twice": [[chunk("x" * 8200)] * 3900] * 2,
    "1,000 turns in 2 MiB, the most that is not staged": [[prompt("x" * 1800), ending()] * 1000],
    "2 frames of 16 MiB, and one more": [[chunk("x" * (16 * MIB - 200))] * 2, [chunk("a")]],
    "4 pending requests of 16 MiB": [[ask(n) | {"_meta": "x" * (16 * MIB - 400)}] for n in range(4)],
}


class RelayWithPool(Relay):
    options: ClassVar = {"pool": "pool"}


class Session:
    def __init__(self, system, name):
        self.name, self.relay = name, system.replica
        self.headers = system.authorization("publish prompt read admin", "*")

    def send(self, method, rest="", **options):
        return self.relay.http.request(
            method, f"/v1/sessions/{self.name}{rest}", headers=self.headers, **options
        )

    def must(self, method, rest="", **options):
        return self.send(method, rest, **options).raise_for_status()

    def append(self, *frames):
        return self.must("POST", "/frames", content=lines(frames)).json()

    def read(self, **query):
        return read(self.relay, self.name, self.headers, **query)


def _appending(bodies, *, is_refused):
    def load(session):
        session.append(prompt("go"))
        for body in bodies:
            answer = session.send("POST", "/frames", content=body)
            assert answer.is_success != is_refused, answer.text
            session.read(last=1)

    return load


def _queue_prompts(session):
    body = {"sessionId": session.name, "agent": "pool"}
    session.relay.http.post("/v1/sessions", json=body, headers=session.headers).raise_for_status()
    body = json.dumps({"prompt": _LARGE, "ifRunning": "queue"})
    for _ in range(5):
        session.must("POST", "/prompt", content=body)
    session.must("POST", "/cancel")
    wait_until(lambda: len(session.must("GET").json()["queued"]) == 3, "a queued prompt to start")
    session.must("POST", "/close")


def _answer_the_holder(session):
    def append(number, *frames):
        writer = {"sessionId": session.name, "writer": "w", "number": number, "lease": 60}
        body = {"appends": [writer | {"frames": frames}]}
        return session.relay.http.post("/v1/frames", json=body, headers=session.headers).json()["results"][0]

    append(1, prompt("go"), ask(7))
    session.append(result(7, text=_LARGE))
    assert append(3)["answers"]


def _import_chat(session):
    def message(number, role, text):
        return {"id": f"m{number}", "role": role, "parts": [{"type": "text", "text": text}]}

    messages = [message(n, "assistant" if n % 2 else "user", "x" * 6000) for n in range(2500)]
    path = f"/v1/ai-sdk/pool/{session.name}/messages"
    session.relay.http.put(path, json={"messages": messages}, headers=session.headers).raise_for_status()


def _read_and_copy(session):
    offsets = [session.append(prompt(_LARGE), ending())["offset"] for _ in range(3)]
    session.must("GET", "/turns")
    for after in (1, offsets[1], offsets[2] - 1):
        session.read(after=after)
    session.read(last=1)
    session.must("POST", "/copy", json={})


SEQUENCES = {
    "A prompt of 16 MiB, and 4 queued": _queue_prompts,
    "An answer of 16 MiB for the lease's holder": _answer_the_holder,
    "An import of 10,000 frames": _import_chat,
    "Reading and copying 3 prompts of 16 MiB": _read_and_copy,
}


def _longest_ms(redis):
    """The slow log leaves out EXEC. These statistics have it, with the time of all its commands."""
    return max(each["p100"] for each in redis.info("latencystats").values()) / 1000


async def scripts(results, rounds):
    """The longest script or transaction, under the heaviest writes and the reads and deletes after them."""
    loads = {
        name: _appending([lines(body) for body in bodies], is_refused="refused" in name)
        for name, bodies in APPENDS.items()
    }
    for _ in range(rounds):
        with RelayWithPool() as system:
            redis, longest = system.store.client, 0
            redis.config_set("latency-tracking-info-percentiles", 100)
            for number, (name, load) in enumerate((loads | SEQUENCES).items()):
                redis.config_resetstat()
                load(session := Session(system, f"s{number}"))
                session.must("DELETE")
                results.add("Longest script", name, {"ms": (took := _longest_ms(redis))})
                longest = max(longest, took)
            results.add("Longest script", "any", {"ms": longest})
