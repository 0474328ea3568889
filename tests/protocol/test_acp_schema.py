"""Every frame that we write ourselves, against the official schemas of ACP v1 and v2."""

import asyncio
import functools
import json
import re
import sys

import pytest
from jsonschema import Draft202012Validator

from relay import Publisher, RelayError
from relay.agents import demo
from tests.agents.stdio.test_real_agents import example
from tests.dialects.test_dataworks_actions import call, create, stream, text
from tests.docs.test_manual import blocks, fresh, run  # noqa: F401
from tests.harness import streams
from tests.harness.dataworks import sdk
from tests.harness.reducer import reduced
from tests.harness.streams import append, frames_of, read
from tests.harness.talking import ACP_AGENT, Chat, choose, new_pool, start_worker, working
from tests.harness.tools import need, npm_package
from tests.protocol.test_history import messages

BOTH, V1, V2 = {1, 2}, {1}, {2}
# The list in docs/reference/python.md. All else is valid in both.
ONLY = {"state_update": V2, "stopReason": V1, "tool_call": V1, "plan": V1}
RESULTS = {"stopReason": "PromptResponse", "outcome": "RequestPermissionResponse"}


@functools.cache
def definitions(version):
    file = {1: "schema/schema.json", 2: "schema/v2/schema.unstable.json"}[version]
    found = json.loads((npm_package("@agentclientprotocol/sdk") / file).read_text())["$defs"]
    # A branch with `not` takes any kind that the schema does not know.
    for union in found.values():
        for word in {"anyOf", "oneOf"} & union.keys():
            union[word] = [branch for branch in union[word] if "not" not in branch]
    return found


def fits(version, name, value):
    return Draft202012Validator({"$ref": f"#/$defs/{name}", "$defs": definitions(version)}).is_valid(value)


def is_valid(version, frame):
    """By the definition for its method, since the schemas' own unions take any method as an extension."""
    if frame["jsonrpc"] != "2.0" or type(frame.get("id", 0)) not in (int, str):
        return False
    if "error" in frame:
        return fits(version, "Error", frame["error"])
    if "result" in frame:
        return fits(version, RESULTS[kind_of(frame)], frame["result"])
    suffix = "Request" if "id" in frame else "Notification"
    return any(
        fits(version, name, frame["params"])
        for name, definition in definitions(version).items()
        if definition.get("x-method") == frame["method"] and name.endswith(suffix)
    )


def versions(frame):
    return {version for version in BOTH if is_valid(version, frame)}


def kind_of(frame):
    if "method" in frame:
        return frame["params"].get("update", {}).get("sessionUpdate", frame["method"])
    if "error" in frame:
        return frame["error"].get("data", {}).get("reason", "error")
    [kind] = RESULTS.keys() & frame["result"].keys()
    return kind


def check(frames):
    """Returns their kinds."""
    for frame in frames:
        assert versions(frame) == ONLY.get(kind_of(frame), BOTH), frame
    return set(map(kind_of, frames))


def test_the_check_can_fail():
    assert versions(streams.chunk("no messageId")) == versions(streams.ask()) == V1
    assert versions(streams.update("unheard_of")) == versions(streams.ending(id=None)) == set()
    assert versions(streams.update("agent_message_chunk", messageId="m", content="text")) == set()


async def test_a_conversation_with_a_python_worker(redis, relay):
    async def answer(turn):
        await turn.thought("hm")
        await turn.text(str(await turn.request_permission({"toolCallId": "t"})))
        if turn.prompt_text == "fail":
            raise KeyError

    chat = await Chat.create(relay, pool := new_pool())
    async with working(redis, pool, answer, permission_timeout=1):
        for words, verb in (("go", "reply"), ("fail", "cancel"), ("wait", None)):
            await chat.prompt(words)
            reply = {"id": (await chat.question())["id"], "result": choose("allow")}
            if verb:
                await chat.must(verb, **reply if verb == "reply" else {})
            await chat.finish()
    assert check(await chat.frames()) == {
        *("session/prompt", "session/cancel", "session/request_permission", "outcome", "stopReason"),
        *("agent_thought_chunk", "agent_message_chunk", "agent_error", "permission_timeout"),
    }


async def test_endings_that_the_relay_makes(stack, redis):
    relay = stack.relay(redis, queue_timeout=0.3, turn_timeout=0.3, lease=0.3)
    chat = await Chat.create(relay, new_pool())
    await chat.say("nobody is there")
    append(relay, chat.session, streams.update("state_update", state="running"))
    await chat.finish()
    append(relay, chat.session, streams.prompt("closed"))
    await chat.request("POST", "/close")
    assert check(await chat.frames()) >= {"no_worker", "worker_lost", "stopReason"}


async def test_stand_ins_for_frames_that_are_too_large(stack, redis, session):
    relay, large = stack.relay(redis, max_frame_bytes=2000), "x" * 3000
    with pytest.raises(RelayError):
        async with Publisher(relay.url) as publisher:
            await publisher.send(session, streams.prompt(large))
            await publisher.send(session, streams.ending() | {"_meta": large})
    assert check(frames_of(read(relay, session))) == {"state_update", "agent_error"}


async def test_dataworks_actions(redis, relay):
    async def answer(turn):
        await turn.request_permission({"toolCallId": "t"})
        await turn.cancelled.wait()

    def converse(client):
        session = create(client, pool)
        for body in stream(
            client, "prompt", SessionId=session, Prompt=text("hi"), Meta={"Context": {"a": 1}}
        ):
            if body.method:
                assert 1 in versions(
                    {"jsonrpc": "2.0", "method": body.method, "params": body.params} | ids(body)
                )
            if body.method == "session/request_permission":
                asked = {"SessionId": session, "PermissionRequestId": body.params["_meta"]["requestId"]}
                outcome = {"Outcome": "selected", "OptionId": "allow"}
                call(client, "reply", **asked, Outcome=outcome, Answers={"0": "yes"})
                call(client, "cancel", SessionId=session)
        return session

    def ids(body):
        return {"id": meta["requestId"]} if "requestId" in (meta := body.params["_meta"]) else {}

    async with working(redis, pool := new_pool(), answer):
        session = await asyncio.to_thread(converse, sdk(relay))
    assert check(frames_of(read(relay, session))) >= {"session/prompt", "outcome", "session/cancel"}


async def test_the_demo_agent(redis, relay, monkeypatch):
    monkeypatch.setattr(demo, "_WORD_SECONDS", 0)
    monkeypatch.setattr(demo, "_TOOL_SECONDS", 0)
    chat = await Chat.create(relay, pool := new_pool())
    async with Publisher(redis.url) as publisher, publisher.turn(chat.session) as turn:
        await demo.introduce(turn)
    async with working(redis, pool, demo.answer):
        await chat.prompt("go")
        await chat.question()
        await chat.must("cancel")
        await chat.finish()
    frames = await chat.frames()
    assert check(frames) >= {"plan", "session_info_update"}
    assert frames[-2]["params"]["update"]["status"] == "failed"


@pytest.mark.parametrize("version", BOTH)
async def test_what_a_worker_says_to_its_agent(stack, redis, relay, version):
    folder, chat = stack.folder(), await Chat.create(relay, pool := new_pool())
    servers = [{"name": "a", "command": "/bin/true"}, {"name": "b", "url": "http://127.0.0.1:1"}]
    (folder / "mcp.json").write_text(json.dumps(servers))
    agent = [*ACP_AGENT, stack.folder()] if version == 1 else example("dual-version-agent.js")
    offer_mcp = 's/"session":{/&"mcp":{"stdio":{},"http":{}},/; s/{}},}/{}}}/'  # the example offers none
    command = ["sh", "-c", f"""tee -a "$0" | "$@" | sed -u '{offer_mcp}' """, folder / "told", *agent]
    options = {"acp_version": version, "mcp_servers": folder / "mcp.json", "max_frame_bytes": 100_000}
    options["share"] = [folder, *(agent[-1:] if version == 1 else [])]
    worker = start_worker(stack, redis, pool, command, **options)
    await chat.say("read")
    worker.stop()
    start_worker(stack, redis, pool, command, **options)
    await chat.say("mess")
    expected = {"initialize", "session/new", "session/prompt", "session/resume"}
    if version == 1:
        await chat.prompt("ask")
        await chat.question()
        await chat.must("cancel")
        await chat.finish()
        expected ^= {"session/resume", "session/load", "session/cancel", "outcome", "error"}
    told = [json.loads(line) for line in (folder / "told").read_text().splitlines()]
    assert [frame for frame in told if version not in versions(frame)] == []
    assert set(map(kind_of, told)) == expected
    assert check([frame for frame in await chat.frames() if "params" in frame and kind_of(frame) == "notice"])


@pytest.mark.slow
def test_the_examples_in_the_manual(fresh, run, tmp_path):  # noqa: F811
    page = "docs/how-to/publish.md"
    for code in blocks("README.md", "python") + blocks(page, "python"):
        run(sys.executable, "-c", code)
    run("bash", "-ec", blocks(page, "sh")[0])
    (tmp_path / "node_modules").symlink_to(npm_package("redis").parent)
    run(need("node"), "--input-type=module", "-e", *blocks(page, "js"))
    for session in ("hello-python", "from-python", "from-a-thread", "from-curl", "from-node"):
        assert "agent_message_chunk" in check(frames_of(read(fresh[1], session)))


def test_the_frames_that_the_readme_posts():
    text, end = map(json.loads, re.findall(r"-d '(.*?)'", blocks("README.md", "sh")[2], re.DOTALL))
    assert 1 in versions(text) and end["result"] == {"stopReason": "end_turn"}


def shown(frames):
    return [[item["type"], item.get("text")] for item in reduced([frames])[0]["items"]]


async def test_message_ids_change_nothing_that_readers_make_of_a_turn(redis, relay, session):
    def hide(frame):
        return None if "hidden" in json.dumps(frame) else frame

    async def ask(turn):
        asking = asyncio.create_task(turn.request_permission({"toolCallId": "t"}))
        await asyncio.sleep(0)
        asking.cancel()

    def update(kind, **fields):
        return lambda turn: turn.update({"sessionUpdate": kind, **fields})

    steps = [
        lambda turn: turn.thought("hm"),
        lambda turn: turn.thought("hidden"),
        update("tool_call", toolCallId="t", title="Read"),
        update("tool_call_update", toolCallId="t", status="completed"),
        update("tool_call_update", toolCallId="as in v2"),
        update("plan", entries=[]),
        update("unheard_of"),
        update("agent_message_chunk", content={"type": "text", "text": "by hand"}),
        ask,
    ]
    async with Publisher(redis.url, filter=hide) as publisher:
        for _ in range(2):
            async with publisher.turn(session) as turn:
                for number, step in enumerate(steps):
                    await turn.text(f"<{number}")
                    await turn.text(">")
                    await step(turn)
                await turn.text("end")
            steps = steps[:2]
    frames = frames_of(read(relay, session))
    without = json.loads(re.sub(r', "messageId": "[^"]+"', "", json.dumps(frames)))
    assert frames != without
    assert shown(frames) == shown(without)
    assert messages(frames) == messages(without)
    joined = streams.texts_of(read(relay, session, compact=True))
    assert joined[:3] == ["<0>", "<1><2>", "<3>"]


async def test_a_requests_title_is_its_tool_calls_as_the_filter_left_it(redis, relay, session):
    def redact(frame):
        call = frame["params"].get("toolCall") or frame["params"]["update"]
        if "title" in call:
            call["title"] = call["title"].replace("secret", "***")
        return frame

    async with Publisher(redis.url, filter=redact) as publisher, publisher.turn(session) as turn:
        await turn.update({"sessionUpdate": "tool_call", "toolCallId": "a", "title": "Read secret"})
        for tool in ({"toolCallId": "a"}, {"toolCallId": "b", "title": "Use secret"}, {"toolCallId": "c"}):
            asking = asyncio.create_task(turn.request_permission(tool))
            await asyncio.sleep(0)
            asking.cancel()
    asks = [
        frame for frame in frames_of(read(relay, session)) if kind_of(frame) == "session/request_permission"
    ]
    assert [ask["params"]["title"] for ask in asks] == ["Read ***", "Use ***", "c"]
