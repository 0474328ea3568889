"""The code of docs/chat-backend.md and docs/dataworks-actions.md, as it stands there."""

import asyncio
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from tests.harness.processes import clean_env
from tests.harness.streams import read, texts_of
from tests.harness.talking import Chat, new_pool, working
from tests.harness.tools import ROOT, need
from tests.harness.waiting import PATIENCE, eventually


def code_of(page, relay):
    text = (ROOT / "docs" / page).read_text().replace("127.0.0.1:8750", f"127.0.0.1:{relay.port}")
    return re.findall(r"^```(?:python|sh)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def test_chat_backend_works_as_the_page_says(stack):
    need("curl")
    [secret] = re.findall(r"RELAY_JWT_SECRET=(\S+)", (ROOT / "docs/chat-backend.md").read_text())
    folder = stack.folder()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {"RELAY_JWT_SECRET": secret, "RELAY_DATA_DIR": str(folder), "PATH": path, "no_proxy": "*"}
    relay = stack.relay(None, env=env, drain_delay=0, drain_seconds=0)
    stack.callback(relay.stop)  # so that it stops its Redis
    for block in code_of("chat-backend.md", relay):
        if name := re.match(r"# (\w+\.\w+)\n", block):
            with (folder / name[1]).open("a") as file:
                file.write(block)
    stack.process([sys.executable, "agent.py"], env=env, cwd=folder)

    options = {"cwd": folder, "env": clean_env(**env), "timeout": PATIENCE * 2, "text": True}
    output = subprocess.check_output(["sh", "-e", "talk.sh"], **options)
    replay = output[output.rindex("retry:") :]
    assert "So far you have said: Hello" in replay
    assert "Refunded, ada." in replay
    assert re.findall(r'"stopReason":"(\w+)"', replay) == ["end_turn", "end_turn", "cancelled"]

    token = subprocess.check_output([sys.executable, "login.py"], **options).strip()
    said, _ = asyncio.run(Chat(relay, "ada:chat-1", token).say("Bye"))
    assert said == "So far you have said: Hello / I want a refund / Another refund / Bye "


async def test_stop_does_not_wait_for_a_silent_model(redis, relay):
    [code] = [block for block in code_of("chat-backend.md", relay) if block.startswith("# agent.py")]
    agent, seen = {}, []
    exec(code[: code.index("relay.Worker(")], agent)

    async def silent(messages):
        try:
            seen.append("called")
            yield await asyncio.Future()
        finally:
            seen.append("closed")

    agent["model"] = silent
    chat = await Chat.create(relay, pool := new_pool())
    async with working(redis, pool, agent["answer"]):
        await chat.prompt("Hello")
        await eventually(lambda: seen)
        started = time.monotonic()
        await chat.must("cancel")
        assert await chat.finish() == ("", "cancelled")
        assert time.monotonic() - started < PATIENCE / 30
    assert seen == ["called", "closed"]


async def test_dataworks_conversation_works_as_the_page_says(redis, relay):
    sessions = []

    async def answer(turn):
        sessions.append(turn.session_id)
        await turn.text(await turn.request_permission({"toolCallId": "t"}))

    [code] = code_of("dataworks-actions.md", relay)
    async with working(redis, "demo", answer):
        await asyncio.to_thread(exec, code, {})
    assert texts_of(read(relay, sessions[0])) == ["allow"]
