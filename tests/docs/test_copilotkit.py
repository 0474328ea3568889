"""The guide to CopilotKit, run as it is written, with the package as its users install it."""

import subprocess

import httpx

from tests.docs.test_manual import blocks
from tests.harness.browser import install_client
from tests.harness.credentials import SECRET, bearer
from tests.harness.desk import Desk
from tests.harness.fronts import SHOP
from tests.harness.kits import NO_TELEMETRY, link_kits
from tests.harness.processes import accepts, clean_env, free_port
from tests.harness.tools import npm_package
from tests.harness.waiting import PATIENCE

PAGE = "docs/how-to/copilotkit.md"
TYPED_USE = """
import { CopilotRuntime } from "@copilotkit/runtime/v2";
import { RelayAgent, RelayRunner } from "acp-relay-client/copilotkit";

const options = { url: "http://127.0.0.1:8750", pools: { default: "support" } };
const runner = new RelayRunner({ ...options, token: async (userId) => userId.trim() });
new CopilotRuntime({ agents: { default: new RelayAgent() }, runner });
// @ts-expect-error: all users would share one token
new RelayRunner({ ...options, token: "shared" });
"""


def test_the_guide_to_copilotkit(stack):
    desk, port = Desk(stack), free_port()
    install_client(desk.folder)
    link_kits(desk.folder)
    desk.env |= {"RELAY_JWT_SECRET": SECRET, **NO_TELEMETRY}
    options = {"cwd": desk.folder, "env": clean_env(**desk.env), "timeout": PATIENCE, "text": True}
    serve, worker = blocks(PAGE, "sh")
    for name, code in zip(["login.mjs", "runtime.mjs", "page.mjs"], blocks(PAGE, "js"), strict=True):
        desk.save(name, code.replace("4000", str(port)))
    desk.save("use.mts", TYPED_USE)

    runtime = desk.start("node runtime.mjs")
    endpoint = stack.process([*SHOP, "endpoint", desk.page_port])
    desk.serve(desk.script(serve.replace("$(openssl rand -hex 32)", SECRET)))
    desk.start(desk.script(worker))
    endpoint.wait_for(lambda: accepts(desk.page_port))
    runtime.wait_for(lambda: accepts(port))
    assert [subprocess.check_output(["node", "page.mjs"], **options)] == blocks(PAGE, "text")
    turns = httpx.get(
        desk.local("http://127.0.0.1:8750/v1/sessions/ann:trip/turns"), headers=bearer(), trust_env=False
    )
    assert [turn["stopReason"] for turn in turns.json()["turns"]] == ["end_turn"]

    checks = ["--noEmit", "--strict", "--module", "nodenext", "--target", "es2022", "--skipLibCheck"]
    subprocess.run(["node", npm_package("typescript") / "bin/tsc", *checks, "use.mts"], check=True, **options)
