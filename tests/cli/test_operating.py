"""relay sessions, relay inspect, relay delete, and the logs."""

import asyncio
import json
import logging
import re
import subprocess

import pytest

from relay import Publisher
from relay.cli.logs import configure_logs
from relay.settings import Settings
from tests.harness.processes import RELAY, clean_env, run_relay
from tests.harness.streams import append, ask, chunk, open_stream, prompt, read
from tests.harness.topologies import Cluster
from tests.harness.waiting import eventually, wait_until


def output(*words):
    done = run_relay(*words, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def documents(*words):
    return [json.loads(line) for line in output(*words, "--json").splitlines()]


def test_largest_looks_on_every_shard_and_finds_bare_sessions(stack):
    cluster = Cluster(stack, shards=2, replicas=0)
    relay = stack.relay(cluster)
    for number in range(300):
        append(relay, f"small-{number}", chunk("x"))
    append(relay, "a", chunk("x" * 300_000))
    append(relay, "b", chunk("x" * 200_000))
    assert cluster.primary("a") is not cluster.primary("b")
    cluster.primary("bare").client.xadd("relay:{bare}:log", {"frame": json.dumps(chunk("x" * 100_000))})

    found = documents("sessions", "--largest", "--limit", 3, "--redis", cluster.url)
    assert [(row["sessionId"], row["entries"], row["bare"]) for row in found] == [
        ("a", 1, False),
        ("b", 1, False),
        ("bare", 1, True),
    ]
    assert found[0]["bytes"] > 300_000


def test_a_prefix_is_plain_text_and_ids_cannot_drive_the_terminal(relay, redis, session):
    odd = f"{session}[red]\u202e" + "長" * 150
    for name in (odd, f"{session}r"):
        append(relay, name, chunk("x"))
    for way in ([], ["--largest"]):
        [_, row] = output("sessions", f"{session}[red]", *way, "--redis", redis.url).splitlines()
        assert row.split()[:2] == [odd.replace("\u202e", "\\u202e"), "running"]


@pytest.mark.slow
def test_sessions_pages_through_redis_and_a_relay(relay, redis, session):
    names = [f"{session}-{number}" for number in range(210)]
    for name in names:
        append(relay, name, chunk("x"))
    listed = documents("sessions", session, "--limit", 205, "--redis", redis.url)
    assert len({row["sessionId"] for row in listed}) == 205
    for way in (["--url", relay.url], ["--redis", redis.url], ["--largest", "--redis", redis.url]):
        assert sorted(row["sessionId"] for row in documents("sessions", f"{session}*", *way)) == sorted(names)
        table = run_relay("sessions", session, *way)
        assert (len(table.stdout.splitlines()), b"There are more" in table.stderr) == (51, True)
    assert run_relay("sessions", session, "--limit", 210, "--url", relay.url).stderr == b""


def test_sessions_misses_none_that_is_updated_while_it_pages(relay, session):
    names = [f"{session}-{number}" for number in range(201)]
    for name in names:  # with so much to print, the first page fills the pipe and the command waits
        relay.http.post("/v1/sessions", json={"sessionId": name, "metadata": {"notes": "x" * 4000}})

    def listed(limit):
        return relay.http.get("/v1/sessions", params={"prefix": session, "limit": limit}).json()["sessions"]

    [last] = set(names) - {row["sessionId"] for row in listed(200)}
    command = [*RELAY, "sessions", session, "--json", "--url", relay.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=clean_env()) as listing:
        rows = [listing.stdout.readline()]
        append(relay, last, chunk("x"))
        wait_until(lambda: listed(1)[0]["sessionId"] == last)
        rows += listing.stdout
    assert sorted(json.loads(row)["sessionId"] for row in rows) == sorted(names)


async def test_inspect_shows_turn_lease_and_size(relay, redis, session):
    async with Publisher(redis=redis.url) as publisher, publisher.turn(session) as turn:
        await turn.text("working")
        await eventually(lambda: len(read(relay, session, wait=5)) > 3)
        [seen] = await asyncio.to_thread(documents, "inspect", session, "--redis", redis.url)
    assert (seen["running"], seen["entries"], bool(seen["leaseHolder"])) == (True, 2, True)
    assert 0 < seen["deadlineSeconds"] <= Settings().lease
    assert seen["bytes"] > 0


def test_inspect_through_a_relay_shows_the_turn_and_what_it_waits_for(relay, session):
    turn = append(relay, session, prompt("go"), ask())["turn"]
    shown = dict(line.split(None, 1) for line in output("inspect", session, "--url", relay.url).splitlines())
    assert (shown["turn"], shown["pending"], "bytes" in shown) == (str(turn), "1", False)


@pytest.mark.parametrize("way", ["--redis", "--url"])
async def test_delete_ends_readers_and_may_be_repeated(relay, redis, session, way):
    append(relay, session, chunk("private"))
    words = ("delete", session, way, (redis if way == "--redis" else relay).url)
    async with open_stream(relay, session) as stream:
        await stream.until("live")
        output(*words)
        assert (await stream.until("end")).json["reason"] == "deleted"
    output(*words)
    assert not redis.client.exists(f"relay:{{{session}}}:log")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["inspect", "nobody", "--redis"], "nobody"),
        (["delete", "chat-*", "--redis"], "a session id has"),
        (["sessions", "a b", "--redis"], "a prefix has"),
        (["sessions", "--largest", "--url"], "needs --redis"),
    ],
)
def test_mistake_gets_one_line_that_names_it(relay, redis, words, cause):
    done = run_relay(*words, (redis if words[-1] == "--redis" else relay).url, text=True)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and cause in line


def test_each_ended_stream_gets_one_json_line_without_its_token(stack, redis, session):
    relay = stack.relay(redis, log_format="json", log_level="debug")
    offset = append(relay, session, chunk("x"))["offset"]
    read(relay, session, {"X-Request-Id": "trace-1"}, access_token="do-not-log")
    refused = relay.http.get("/v1/sessions/nobody/events?access_token=do-not-log")
    wait_until(lambda: "Stream ended" in relay.output() and "Refused" in relay.output())
    records = [json.loads(line) for line in relay.output().splitlines()]
    [ended] = [record for record in records if record["message"] == "Stream ended"]
    wanted = {"level": "info", "request_id": "trace-1", "session": session, "reason": "now", "offset": offset}
    assert wanted.items() <= ended.items()
    [refusal] = [record for record in records if record["message"] == "Refused"]
    assert (refusal["code"], refusal["request_id"]) == ("not_found", refused.json()["requestId"])
    assert "do-not-log" not in relay.output()


@pytest.mark.parametrize("form", ["text", "json"])
def test_a_users_text_cannot_forge_a_log_line(form, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.getLogger("relay"), "level", logging.NOTSET)
    monkeypatch.setattr(logging, "captureWarnings", lambda capture: None)
    configure_logs(Settings(log_format=form))
    evil = "x\n2030-01-01T00:00:00.000Z ERROR forged\x1b[2J\r\ud800"
    facts = {"session": evil, "level": "forged", "raw": b"bytes"}
    logging.getLogger("relay").error("Failed: %s", evil, exc_info=ValueError(evil), extra={"facts": facts})
    written = capsys.readouterr().err
    assert len(re.findall(r"^\S", written, re.MULTILINE)) == 1
    assert not re.search("[\x1b\r]", written)
    if form == "json":
        assert (json.loads(written)["level"], json.loads(written)["session"]) == ("error", evil)


def test_sessions_searches_through_redis_and_a_relay(relay, redis, session):
    append(relay, f"{session}-found", prompt("The \x1b[2J needle"))
    append(relay, f"{session}-other", prompt("Hay"))
    [row] = documents("sessions", session, "--search", "NEEDLE", "--redis", redis.url)
    assert (row["sessionId"], row["match"]["snippet"]) == (f"{session}-found", "The \x1b[2J needle")
    [_, line] = output("sessions", session, "--search", "needle", "--url", relay.url).splitlines()
    assert line.startswith(f"{session}-found") and "needle" in line and "\x1b" not in line
