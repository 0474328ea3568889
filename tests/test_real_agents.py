"""relay worker, with agents that others wrote."""

import json

from tests.harness.talking import Chat, choose, new_pool, start_worker
from tests.harness.tools import need, npm_package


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
