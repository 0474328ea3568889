"""`relay worker --openai` when its server or the worker itself fails, and as a command."""

import asyncio
import logging
import signal
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from relay.agents.openai import endpoint
from relay.agents.openai.redaction import Redactor
from relay.agents.openai.refusals import Refusal
from relay.cli.worker import worker
from tests.harness.model_server import DONE, KEY, Answer, ModelServer, call, delta, error, saying, serving
from tests.harness.processes import RELAY, free_port
from tests.harness.responses import sdk
from tests.harness.talking import Chat, new_pool, start_worker
from tests.harness.waiting import eventually

NOW = "Retry-After: 0"
HALF = delta(content="Half")
TOOLS = {"tools": [{"name": "weather"}]}


async def failure_of(chat, **more):
    _, reason = await chat.say("Hi", **more)
    assert reason == "agent_error"
    return [frame for frame in await chat.frames() if "error" in frame][-1]["error"]["message"]


async def test_each_failure_ends_the_turn_with_its_cause_and_is_not_repeated(server, chat):
    causes = [
        (error(404, "model 'small' not found"), "answered 404: model 'small' not found"),
        (
            error(401, "Who are you?"),
            "answered 401, so the worker's API key is missing, wrong or lacks a right",
        ),
        (Answer(400, "<h1>Bad</h1>", ("Content-Type: text/html",)), "answered 400"),
        (error(429, "Pay up", code="insufficient_quota"), "answered 429: Pay up"),
        (error(429, "Slow down", "Retry-After: 3600"), "answered 429: Slow down. Try again in 3600 seconds"),
        (error(200, "No such thing"), "sent an error: No such thing"),
        (Answer(200, {"choices": []}), "did not answer with an event stream"),
        ([HALF, {"error": {"message": "Out of memory", "code": 500}}, DONE], "sent an error: Out of memory"),
        ([{"error": "It broke"}], "sent an error: It broke"),
        ([HALF, DONE], "stopped with no finish reason"),
        ([HALF], "stopped with no finish reason"),
        ([HALF, delta("abort"), DONE], "stopped with the finish reason 'abort'"),
        ([b"data: [1]\n\n"], "sent what is not Chat Completions: a chunk is not an object"),
        ([call("rm"), delta("tool_calls")], "called the tool 'rm', which the request does not offer"),
        ([call("weather", "{"), delta("tool_calls")], "called 'weather' with arguments that are not JSON"),
    ]
    for count, (answer, cause) in enumerate(causes, 1):
        server.script = [answer]
        assert await failure_of(chat, _meta=TOOLS) == f"The model's server {cause}."
        assert len(server.requests) == count


async def test_the_sdk_sees_a_cut_answer_as_failed(relay, server, pool):
    server.script = [[HALF]]
    async with sdk(relay) as client:
        response = await client.responses.create(model=pool, input="Hi")
    assert (response.status, response.output[0].status) == ("failed", "incomplete")


async def test_an_answer_is_whole_at_its_finish_reason(server, chat, monkeypatch):
    monkeypatch.setattr(endpoint, "_USAGE_SECONDS", 0.05)
    server.script = [[delta("stop", content="Yes"), ...]]
    assert await chat.say("Hi") == ("Yes", "end_turn")


async def test_a_busy_server_is_asked_again_when_it_says(server, chat):
    inside = [delta(role="assistant", content=""), {"error": {"message": "Overloaded", "code": 503}}]
    server.script = [inside, error(429, "Wait", "Retry-After: 0.3"), error(502, "", NOW), error(500, "", NOW)]
    assert await chat.say("Hi") == ("Hello", "end_turn")
    assert server.requests[2].at - server.requests[1].at >= 0.3

    server.respond = lambda body: error(503, "Loading model", NOW)
    assert await failure_of(chat) == "The model's server answered 503: Loading model."
    assert len(server.requests) == 5 + 6


def test_retry_after_may_be_a_date():
    def seconds(header):
        return Refusal(429, "", {"retry-after": header}, Redactor([])).retry_after

    assert seconds(formatdate(time.time() + 60, usegmt=True)) == pytest.approx(60, abs=10)
    assert [seconds(each) for each in (formatdate(0, usegmt=True), "soon", "-1", "nan")] == [
        0,
        None,
        None,
        None,
    ]


async def test_a_cancel_ends_the_wait(server, chat):
    server.script = [error(429, "Wait", "Retry-After: 100")]
    await chat.prompt("Hi")
    assert await eventually(chat.notices) == ["model_busy"]
    await chat.must("cancel")
    assert (await chat.finish(), len(server.requests)) == (("", "cancelled"), 1)


async def test_the_key_reaches_no_log_and_no_frame(redis, relay, server, caplog, tmp_path):
    caplog.set_level(logging.DEBUG, "relay")
    (file := tmp_path / "key").write_text(f"\ufeff{KEY}\r\n")
    server.routes["/v1/models"] = error(400, f"Bad header: Bearer {KEY}")
    settings = {"openai_api_key": "another", "openai_api_key_file": str(file)}
    async with serving(redis, server.url, **settings) as pool, ModelServer().listening() as elsewhere:
        server.script = [
            error(400, f"Got Bearer {KEY}, which is {KEY[:10]}... or sk-***{KEY[-4:]}"),
            [{"error": {"message": "x" * 395 + KEY}}],
            Answer(f"{KEY}"),
            [delta(KEY)],
            Answer(307, "", (f"Location: {elsewhere.url}/chat/completions",)),
        ]
        chat = await Chat.create(relay, pool)
        causes = [await failure_of(chat) for _ in range(5)]
        server.script = [[*(delta(content=each) for each in f"It is {KEY}, yes"), delta("stop")]]
        assert await chat.say("Hi") == ("It is [redacted], yes", "end_turn")
        server.script = [[call("weather", f'{{"key":"{KEY}"}}', id=KEY), delta("tool_calls")]]
        assert await chat.say("Hi", _meta=TOOLS) == ("", "end_turn")
    assert ("redirect" in causes[-1], elsewhere.requests) == (True, [])
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    shown = (
        f"{await chat.frames()} {[vars(each) for each in caplog.records if each.name.startswith('relay')]}"
    )
    assert "Cannot list the models" in shown
    assert [piece for piece in (KEY[:7], KEY[8:18], KEY[-4:]) if piece in shown] == []


async def test_another_worker_answers_anew_when_one_is_killed(stack, redis, relay, server):
    server.script = [[HALF, ...], saying("A whole answer")]
    settings = {"openai": server.url, "lease": 1, "config": "model=large", "env": {"OPENAI_API_KEY": KEY}}
    killed = await asyncio.to_thread(start_worker, stack, redis, pool := new_pool(), [], **settings)
    await (chat := await Chat.create(relay, pool)).prompt("Hi")
    await chat.hear("Half")
    killed.kill()
    async with serving(redis, server.url, pool):
        assert await chat.exchanges(1) == [("Hi", "A whole answer", "end_turn")]
    assert (server.heard, await chat.notices()) == ([("user", "Hi")], ["retried"])
    first = server.requests[0]
    assert (first.body["model"], first.headers["authorization"]) == ("large", f"Bearer {KEY}")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--openai", "localhost:11434"], "--openai must be a URL"),
        (["--openai", "http://127.0.0.1:1", "--config", "mode=plan"], "only the option model"),
        (["--openai", "http://127.0.0.1:1", "--approve", "all"], "is for a stdio agent"),
        (["--openai", "http://127.0.0.1:1", "--instructions-file", "/no/such"], "cannot read /no/such"),
        (["--openai", "http://127.0.0.1:1", "--openai-api-key", "two words"], "one word of ASCII"),
        (["--ag-ui", "http://127.0.0.1:1", "--instructions", "Hi"], "--instructions needs --openai"),
    ],
)
def test_flags_that_cannot_work_are_refused(words, complaint, monkeypatch):
    monkeypatch.setattr("relay.cli.options.configure_logs", lambda settings: None)
    words = ["--agent", "a", "--url", "http://127.0.0.1:1", *words]
    result = CliRunner().invoke(worker, words, env={"OPENAI_API_KEY": KEY})
    assert (result.exit_code > 0, complaint in result.output) == (True, True), result.output


async def test_the_demo_serves_a_model_and_takes_a_history_from_the_sdk(stack, server):
    port = free_port()
    command = [*RELAY, "demo", "--openai", server.url, "--port", port, "--data-dir", stack.folder()]
    demo = stack.process(command, env={"OPENAI_API_KEY": KEY})
    stack.callback(demo.stop, signal.SIGINT)  # so that it stops its Redis
    await asyncio.to_thread(demo.wait_for, lambda: "Ctrl-C" in demo.output())
    url = f"http://127.0.0.1:{port}"
    for part in ("answers with small", f"{url}/?agent=model", f'base_url="{url}/v1/openai"'):
        assert part in demo.output()
    history = [("user", "I am Ann"), ("assistant", "Noted"), ("user", "Who am I?")]
    async with sdk(SimpleNamespace(url=url)) as client:
        given = [{"role": role, "content": content} for role, content in history]
        assert (await client.responses.create(model="model", input=given)).output_text == "Hello"
    assert server.heard == history
    assert demo.stop(signal.SIGINT) == 0
    assert ("Traceback" in demo.output(), "WARNING" in demo.output()) == (False, False)
