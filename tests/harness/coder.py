"""A stdio agent with options and tools: `coder.py FOLDER [older]`. Its prompt's first word says what it does.

It keeps its sessions, with their options, in the folder. With `older`, it has `modes` and `models`.
With `terse`, a load does not tell of them.
"""

import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

DISK, IS_OLDER = Path(sys.argv[1]), "older" in sys.argv
CHOICES = {
    "mode": ("mode", ["ask", "plan", "bypass", "broken", "stuck"]),
    "model": ("model", ["small", "large", "plain", "retired"]),
    "effort": ("thought_level", ["low", "high"]),
}
OPTIONS = [
    {"optionId": name, "name": name, "kind": kind}
    for name, kind in (("always", "allow_always"), ("once", "allow_once"), ("no", "reject_once"))
]
own = {"session": "", "heard": [], "values": {"mode": "ask", "model": "small", "effort": "low", "web": False}}
told, cancelled = [], []


def write(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def update(name, **fields):
    write(
        method="session/update",
        params={"sessionId": own["session"], "update": {"sessionUpdate": name, **fields}},
    )


def say(text, kind="agent_message_chunk"):
    update(kind, content={"type": "text", "text": text})


def options():
    values = own["values"]
    if IS_OLDER:
        modes = [{"id": each, "name": each} for each in CHOICES["mode"][1]]
        models = [{"modelId": each, "name": each} for each in CHOICES["model"][1]]
        return {
            "modes": {"currentModeId": values["mode"], "availableModes": modes},
            "models": {"currentModelId": values["model"], "availableModels": models},
        }
    selects = [
        {"id": name, "name": name, "category": category, "type": "select", "currentValue": values[name]}
        | {"options": [{"value": each, "name": each} for each in offered]}
        for name, (category, offered) in CHOICES.items()
        if (name, values["model"]) != ("effort", "plain")
    ]
    return {
        "configOptions": [
            *selects,
            {"id": "web", "name": "Web", "type": "boolean", "currentValue": values["web"]},
        ]
    }


def serve_until(done):
    for message in map(json.loads, sys.stdin):
        if message.get("method") == "session/cancel":
            cancelled.append(True)
        elif "method" in message:
            serve(message["id"], message["method"], message["params"])
        if done(message):
            return message
    sys.exit()


def use(kind, names_it=True):
    update("tool_call", toolCallId="t", title=f"A tool to {kind}", kind=kind)
    call = {"toolCallId": "t", **({"kind": kind, "title": f"A tool to {kind}"} if names_it else {})}
    params = {"sessionId": own["session"], "toolCall": call, "options": OPTIONS}
    write(id=0, method="session/request_permission", params=params)
    outcome = serve_until(lambda message: "method" not in message)["result"]["outcome"]
    (DISK / "outcome").write_text(outcome.get("optionId", "cancelled"))
    say(outcome.get("optionId", "cancelled"))


def prompt(request, text):
    own["heard"].append(text)
    cancelled.clear()
    match text.split():
        case ["use", kind, *quietly]:
            use(kind, not quietly)
        case ["later", kind]:
            write(id=request, result={"stopReason": "end_turn"})
            return use(kind)
        case ["count", gate]:
            for number in range(20):
                while number == 10 and not (DISK / gate).exists():
                    time.sleep(0.01)
                say(f"{number} ")
        case ["run", *_]:
            done = subprocess.run(
                text.removeprefix("run "), shell=True, capture_output=True, text=True, input=""
            )
            say(done.stdout + done.stderr)
        case ["wait"]:
            say("waiting")
            serve_until(lambda message: cancelled)
        case ["switch", mode]:
            own["values"]["mode"] = mode
            update("current_mode_update", currentModeId=mode)
        case _:
            files = {path.name: path.read_text() for path in Path.cwd().iterdir() if path.is_file()}
            say(json.dumps(own | {"told": told, "pid": os.getpid(), "cwd": os.getcwd(), "files": files}))
    (DISK / own["session"]).write_text(json.dumps(own))
    usage = {"totalTokens": 115, "inputTokens": 10, "outputTokens": 5, "cachedReadTokens": 100}
    counted = {"usage": usage} if "counts" in sys.argv else {}
    return write(id=request, result={"stopReason": "cancelled" if cancelled else "end_turn", **counted})


def serve(request, method, params):
    if method == "initialize":
        offers = {
            "loadSession": True,
            "promptCapabilities": {"image": True},
            "sessionCapabilities": {"delete": {}},
        }
        write(id=request, result={"protocolVersion": 1, "agentCapabilities": offers})
    elif method == "session/new":
        own["session"] = uuid.uuid4().hex
        (DISK / own["session"]).write_text(json.dumps(own))
        write(id=request, result={"sessionId": own["session"], **options()})
        found = sorted(path.name for path in Path.cwd().iterdir())  # as with a project's own commands
        found += ["signed-in"] if os.path.exists(os.path.expanduser("~/login")) else []
        commands = [{"name": name, "description": "A command"} for name in ["review", *found]]
        update("available_commands_update", availableCommands=commands)
    elif method == "session/load":
        own.update(json.loads((DISK / params["sessionId"]).read_text()))
        for text in own["heard"]:
            say(text, "user_message_chunk")
        write(id=request, result={} if "terse" in sys.argv else options())
    elif method == "session/delete":
        (DISK / params["sessionId"]).unlink()
        write(id=request, result={})
    elif method == "session/prompt":
        prompt(request, params["prompt"][-1]["text"])
    else:
        name = params.get("configId") or method.removeprefix("session/set_")
        value = params.get("value", params.get(f"{name}Id"))
        if value in ("broken", "retired") or ("configId" in params) == IS_OLDER:
            return write(id=request, error={"code": -32602, "message": "Invalid params"})
        told.append(f"{name}={value}")
        own["values"] |= {"effort": "low", "mode": "ask"} if name == "model" else {}
        own["values"] |= {} if value == "stuck" else {name: value}
        write(id=request, result={} if IS_OLDER else options())
    return None


serve_until(lambda message: False)
