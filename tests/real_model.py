"""`make real-model`: SmolLM2-135M-Instruct in Ollama and in llama.cpp, behind `relay demo --openai`."""

import signal
import subprocess
from types import SimpleNamespace

import httpx
import pytest
from playwright.async_api import expect

from tests.harness.browser import chromium, visit, visitor
from tests.harness.processes import RELAY, accepts, clean_env, free_port
from tests.harness.responses import events_of, outline, sdk
from tests.harness.talking import Chat
from tests.harness.tools import installed
from tests.harness.viewer import send

CONTEXT = 512
GREEDY = {"temperature": 0, "max_output_tokens": 16}
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


@pytest.fixture(scope="module")
def ollama(module_stack):
    """Ollama converts the model's weights, and llama.cpp then reads the same file."""
    program, home, port = installed("ollama/bin/ollama"), module_stack.folder(), free_port()
    env = {"HOME": str(home), "OLLAMA_MODELS": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    env |= {"OLLAMA_CONTEXT_LENGTH": str(CONTEXT), "OLLAMA_NO_CLOUD": "1"}
    server = module_stack.process([program, "serve"], env=env)
    module_stack.callback(server.stop)  # so that it stops the model's process
    server.wait_for(lambda: accepts(port))
    lines = [f"PARAMETER {each}" for each in ("temperature 0", "num_predict 32", "num_thread 1")]
    (home / "Modelfile").write_text("\n".join([f"FROM {installed('smollm2')}", *lines]))
    subprocess.run(
        [program, "create", "smollm2"], cwd=home, env=clean_env(**env), check=True, capture_output=True
    )
    [weights] = [path for path in home.glob("blobs/*") if is_gguf(path)]
    return SimpleNamespace(url=f"http://127.0.0.1:{port}/v1", weights=weights)


def is_gguf(path):
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


@pytest.fixture(scope="module")
def llama_cpp(module_stack, ollama):
    port = free_port()
    words = ["--model", ollama.weights, "--alias", "smollm2", "--host", "127.0.0.1", "--port", port]
    words += ["--ctx-size", CONTEXT, "--parallel", 1, "--temp", 0, "--predict", 32, "--threads", 1]
    server = module_stack.process([installed("llama.cpp/bin/llama-server"), *words])
    url = f"http://127.0.0.1:{port}"
    server.wait_for(lambda: accepts(port) and httpx.get(f"{url}/health", trust_env=False).is_success)
    return SimpleNamespace(url=f"{url}/v1", process=server)


def start_demo(stack, server, *words):
    port = free_port()
    command = [*RELAY, "demo", "--openai", server.url, "--port", port, "--data-dir", stack.folder(), *words]
    demo = stack.process(command, env={"OPENAI_API_KEY": "unused"})
    stack.callback(demo.stop, signal.SIGINT)
    demo.wait_for(lambda: "Ctrl-C" in demo.output())
    return SimpleNamespace(url=f"http://127.0.0.1:{port}")


@pytest.fixture(scope="module", params=["ollama", "llama_cpp"])
def demo(request, module_stack):
    return start_demo(module_stack, request.getfixturevalue(request.param))


async def test_it_answers_in_the_viewer(demo):
    async with chromium() as browser, visitor(browser) as context:
        page = await visit(context, f"{demo.url}/?agent=model")
        await send(page, "What is the capital of France?")
        await expect(page.get_by_text("tokens in")).to_be_visible()
        # What so small a model says differs from one machine to the next.
        said = await page.get_by_role("article", name="Agent").inner_text()
        assert len(said.split()) > 3
        await page.reload()
        await expect(page.get_by_role("article", name="Agent")).to_have_text(said, use_inner_text=True)


async def test_it_answers_the_sdk_and_is_given_the_history(demo):
    ask = {"model": "model", "input": "What is the capital of France?", **GREEDY}
    async with sdk(demo) as client:
        events = await events_of(client.responses.create(**ask, stream=True))
        first = events[-1]["response"]
        second = await client.responses.create(**ask, previous_response_id=first["id"])
    deltas = [each["delta"] for each in events if each["type"] == "response.output_text.delta"]
    assert (len(deltas) > 3, outline(first)) == (True, [("message", "".join(deltas))])
    assert second.usage.input_tokens > first["usage"]["total_tokens"] > 0


async def outgrow(relay):
    chat = await Chat.create(relay, "model")
    for number in range(6):
        words = f"Note {number}. " + "The quick brown fox jumps over the lazy dog. " * 8
        said, ending = await chat.say(words, _meta=GREEDY | {"max_output_tokens": 4})
        assert (bool(said), ending in ("end_turn", "max_tokens")) == (True, True)
    notices = await chat.notices()
    assert (set(notices), 1 <= len(notices) <= 4) == ({"partial_history"}, True)


async def test_a_chat_outgrows_the_context(demo):
    await outgrow(demo)


async def test_llama_cpp_refuses_a_long_chat_only_once(stack, llama_cpp):
    def refusals():
        return sum(
            "send_error" in line and "context" in line for line in llama_cpp.process.output().splitlines()
        )

    before = refusals()
    await outgrow(start_demo(stack, llama_cpp, "--context-tokens", 100 * CONTEXT))
    assert refusals() == before + 1


async def test_an_image_for_a_model_that_cannot_see_does_not_pass_in_silence(demo):
    chat = await Chat.create(demo, "model")
    _, ending = await chat.say([{"type": "image", "mimeType": "image/png", "data": PIXEL}], _meta=GREEDY)
    assert ending == "agent_error" or "files_left_out" in await chat.notices()
    assert (await chat.say("What is the capital of France?", _meta=GREEDY))[1] in ("end_turn", "max_tokens")
    assert await chat.notices()
