"""The Responses API through OpenAI's other kits, over an AI SDK route, and while processes are replaced."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import responses
from tests.harness.fronts import start_endpoint, start_shop
from tests.harness.processes import clean_env
from tests.harness.responses import events_of, outline, sdk
from tests.harness.talking import new_pool, start_worker
from tests.harness.tools import ROOT, installed, need
from tests.harness.waiting import PATIENCE

HARNESS = Path(responses.__file__).parent


def node_script(folder, name, packages):
    (folder / "node_modules").symlink_to(installed(f"{packages}/node_modules"))
    return [need("node"), shutil.copy(HARNESS / name, folder)]


def test_the_sdks_for_node(relay, other_relay, shops, tmp_path):
    command = node_script(tmp_path, "openai_stories.mjs", "openai")
    command += [*(f"{each.url}/v1/openai" for each in (relay, other_relay)), shops("endpoint"), tmp_path]
    env = clean_env(OPENAI_AGENTS_DISABLE_TRACING="1", OPENAI_API_KEY="not-a-key", OPENAI_BASE_URL=command[2])
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=PATIENCE * 2)
    assert "All stories have passed." in done.stdout, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("chained", [False, True], ids=["whole input", "previous_response_id"])
async def test_the_agents_sdk_for_python(relay, shops, tmp_path, monkeypatch, is_streamed, chained):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents  # It takes seconds to import.

    agents.set_tracing_disabled(True)
    pool, asked = shops("endpoint"), []

    @agents.function_tool
    def weather(item: str) -> str:
        asked.append(item)
        return "sun"

    async def run(given):
        if not is_streamed:
            return await agents.Runner.run(agent, given, auto_previous_response_id=chained)
        result = agents.Runner.run_streamed(agent, given, auto_previous_response_id=chained)
        assert [event async for event in result.stream_events()]
        return result

    async with sdk(relay) as client:
        own = agents.HostedMCPTool({"type": "mcp", "server_label": pool, "require_approval": "always"})
        model = agents.OpenAIResponsesModel(pool, client)
        agent = agents.Agent("Shop", instructions="Be brief", model=model, tools=[weather, own])
        assert ((await run("use weather")).final_output, asked) == ("It gave sun.", ["tea"])
        assert (await run("use basket")).final_output == "It gave one more."

        paused = await run(f"refund {tmp_path / 'paid'} 1")
        (state := paused.to_state()).approve(paused.interruptions[0])
        assert (await run(state)).final_output == "Done."
        assert (tmp_path / "paid").read_text() == "refunded\n"
        with pytest.raises(agents.ModelBehaviorError, match="failed"):
            await run("fail")


async def test_an_ai_sdk_route_as_the_agent(stack, redis, relay, tmp_path):
    route = start_endpoint(stack, node_script(tmp_path, "paying_route.mjs", "npm"))
    start_worker(stack, redis, pool := new_pool(), [], ai_sdk=route)
    async with sdk(relay) as client:
        stream = client.responses.create(model=pool, input=f"pay {tmp_path / 'paid'} {tmp_path}", stream=True)
        response = (await events_of(stream))[-1]["response"]
    assert outline(response) == [("mcp_call", "pay"), ("message", "0 end")]
    assert (response["output"][0]["output"], (tmp_path / "paid").read_text()) == ("paid", "refunded\n")


@pytest.mark.slow
async def test_an_approval_outlasts_every_process(stack, tmp_path):
    redis = stack.redis(appendonly="yes", appendfsync="always")
    relay, worker = stack.relay(redis), start_shop(stack, redis, "python")
    async with sdk(relay) as client:
        asking = await client.responses.create(model=worker.pool, input=f"refund {tmp_path / 'paid'} 1")
    for process in (worker, relay, redis):
        process.kill()
    redis.start()
    start_shop(stack, redis, "python", worker.pool)
    answer = {"type": "mcp_approval_response", "approval_request_id": asking.output[0].id, "approve": True}
    async with sdk(stack.relay(redis)) as client:
        done = await client.responses.create(input=[answer], previous_response_id=asking.id)
    assert outline(done) == [("mcp_call", "refund"), ("message", "Done.")]
    assert (tmp_path / "paid").read_text() == "refunded\n"


@pytest.mark.slow
def test_the_guide(relay, shops):
    page = (ROOT / "docs/how-to/openai-sdk.md").read_text()
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    code = code.replace("http://127.0.0.1:8750", relay.url).replace('"demo"', repr(shops("python")))
    env = clean_env(OPENAI_AGENTS_DISABLE_TRACING="1", OPENAI_API_KEY="not-a-key", no_proxy="*")
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=env, timeout=PATIENCE * 2
    )
    assert done.stdout.splitlines() == ["Hello", "Hello > Tell me more", "completed", "Hello"], done.stderr
