"""relay worker, with agents that others wrote."""

import json
import sys

from tests.harness.talking import Chat, choose, new_pool, start_worker
from tests.harness.tools import ROOT, need, npm_package


def example(name):
    return [need("node"), npm_package("@agentclientprotocol/sdk") / "dist/examples" / name]


async def test_npm_example_agent_is_prompted_approved_and_stopped_across_replicas(
    stack, redis, relay, other_relay
):
    laptop = await Chat.create(relay, pool := new_pool())
    phone = laptop.through(other_relay)
    start_worker(stack, redis, pool, example("agent.js"))
    await laptop.prompt("Change the configuration")
    await phone.must("reply", id=(await phone.question())["id"], result=choose("allow"))
    said, ending = await phone.finish()
    assert ("successfully updated" in said, ending) == (True, "end_turn")

    turn = await phone.prompt("Once more")
    await laptop.hear("help you")
    await laptop.must("cancel", turn=turn)
    assert (await phone.finish())[1] == "cancelled"


async def test_acp_v2_agent_ends_its_turns_and_gets_the_conversation_after_a_restart(stack, redis, relay):
    chat = await Chat.create(relay, pool := new_pool())
    for text in ("one", "two"):
        worker = start_worker(stack, redis, pool, example("dual-version-agent.js"), acp_version=2)
        assert (await chat.say(text))[1] == "end_turn"
        worker.stop()
    log = json.dumps(await chat.frames())
    assert log.count("Hello from the v2 implementation.") == 2
    assert log.count("context_from_log") == 1
    assert "began earlier" not in log  # the agent's echo of what it was told


async def test_fast_agent_is_approved_stopped_and_replaced(stack, redis, relay, other_relay):
    """Its passthrough model repeats the prompt, or calls the tool that the prompt names."""
    command = [need("fast-agent"), "--no-update-check", "serve", "--transport=acp", "--model=passthrough"]
    oracle = {
        "name": "oracle",
        "command": sys.executable,
        "args": [str(ROOT / "tests/harness/mcp_server.py")],
    }
    (servers := stack.folder() / "mcp.json").write_text(json.dumps([oracle]))
    laptop = await Chat.create(relay, pool := new_pool())
    phone = laptop.through(other_relay)
    worker = start_worker(stack, redis, pool, command, mcp_servers=servers)
    assert await laptop.say("My name is Ada") == ("My name is Ada", "end_turn")

    await laptop.prompt("***CALL_TOOL oracle__answer {}")
    await phone.must("reply", id=(await phone.question())["id"], result=choose("allow_once"))
    assert await phone.finish() == ("forty-two", "end_turn")

    turn = await phone.prompt("***CALL_TOOL oracle__answer {}")
    await laptop.question()
    await laptop.must("cancel", turn=turn)
    assert (await phone.finish())[1] == "cancelled"

    assert worker.stop() == 0
    start_worker(stack, redis, pool, command)
    said, ending = await laptop.say("Who am I?")
    assert ('"content": "My name is Ada"' in said, ending) == (True, "end_turn")
