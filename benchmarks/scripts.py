"""How long the heaviest requests within the default limits hold Redis, by its own slow log."""

from benchmarks.systems import Relay
from tests.harness.streams import append, ask, call, chunk, ending, error, lines, prompt, read, result

MIB = 1024 * 1024
_LONG_IDS = [f"{number:01000}" for number in range(1000)]

# Each is a list of bodies for one session.
LOADS = {
    "4,000 requests, refused": [map(ask, range(4000))],
    "1,000 pending requests with long ids": [map(ask, _LONG_IDS), [result(each) for each in _LONG_IDS]],
    "10,000 requests and answers": [[frame for n in range(5000) for frame in (ask(n), result(n))]],
    "10,000 calls and errors": [[*map(call, range(5000)), *map(error, range(5000))]],
    "5,000 turns": [[prompt("a"), ending()] * 5000],
    "10,000 tokens": [[chunk("a")] * 10_000],
    "10,000 frames of 3 KB": [[chunk("x" * 3100)] * 10_000],
    "3,900 frames of 8 KiB, twice": [[chunk("x" * 8200)] * 3900] * 2,
    "2 frames of 16 MiB, and one more": [[chunk("x" * (16 * MIB - 200))] * 2, [chunk("a")]],
    "4 pending requests of 16 MiB": [[ask(n) | {"_meta": "x" * (16 * MIB - 400)}] for n in range(4)],
}


async def scripts(results, rounds):
    """The longest script, under the heaviest appends and the reads that follow them."""
    loads = {name: [lines(body) for body in bodies] for name, bodies in LOADS.items()}
    for _ in range(rounds):
        with Relay() as system:
            relay, redis, longest = system.replica, system.store.client, 0
            headers = system.authorization("publish read admin", "*")
            redis.config_set("slowlog-max-len", 1_000_000)
            redis.config_set("slowlog-log-slower-than", 500)
            for number, (name, bodies) in enumerate(loads.items()):
                path = f"/v1/sessions/s{number}"
                append(relay, f"s{number}", prompt("go"), headers=headers)
                redis.slowlog_reset()
                for body in bodies:
                    answer = relay.http.post(f"{path}/frames", content=body, headers=headers)
                    assert answer.is_success != ("refused" in name), answer.text
                    read(relay, f"s{number}", headers, last=1)
                relay.http.delete(path, headers=headers).raise_for_status()
                took = max((entry["duration"] for entry in redis.slowlog_get(10_000)), default=0) / 1000
                results.add("Longest script", name, {"ms": took})
                longest = max(longest, took)
            results.add("Longest script", "any", {"ms": longest})
