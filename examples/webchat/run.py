"""Starts the example's four processes, and stops them all at Ctrl-C or when one of them ends."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import platformdirs

PORT = os.environ.get("PORT", "8000")
ROUTE_PORT = os.environ.get("ROUTE_PORT", "8001")
RELAY_PORT = os.environ.get("RELAY_LISTEN_PORT", "8750")
URL = f"http://127.0.0.1:{PORT}"

# Each process is given only the secrets that it needs.
JWT_SECRET = os.environ.pop("RELAY_JWT_SECRET", "") or secrets.token_hex(32)
MODEL_API_KEY = os.environ.pop("MODEL_API_KEY", "")
ROUTE_SECRET, POOL_KEY = secrets.token_hex(32), secrets.token_hex(32)

DEFAULTS = {
    "RELAY_DATA_DIR": platformdirs.user_data_dir("acp-relay-webchat"),
    "RELAY_URL": f"http://127.0.0.1:{RELAY_PORT}",
    "RELAY_CORS_ORIGIN": f"{URL} http://localhost:{PORT}",
    "RELAY_PERMISSION_TIMEOUT": str(24 * 3600),
    "RELAY_LOG_LEVEL": "warning",
    "RELAY_AUDIT": "false",
    "RELAY_MAX_STREAMS": "100",  # which fits any limit on open files
    # There is no other replica or worker to hand over to, so stop at once.
    "RELAY_DRAIN_DELAY": "0",
    "RELAY_DRAIN_SECONDS": "0",
    "RELAY_WORKER_DRAIN_SECONDS": "0",
}


def listens(port: str) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(port))) == 0


def start(command: str, **own: str) -> None:
    words = [sys.executable if word == "python" else word for word in command.split()]
    # In a session of its own, so that Ctrl-C stops the worker before the relay that it writes to.
    env = DEFAULTS | os.environ | own
    child = subprocess.Popen(words, cwd=Path(__file__).parent, env=env, start_new_session=True)
    children.append(stack.enter_context(child))
    stack.callback(child.terminate)


def watch(seconds: float) -> None:
    time.sleep(seconds)
    if any(child.poll() is not None for child in children):
        sys.exit("A part of the example has ended, so the rest was stopped.")


for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, lambda *_: sys.exit())
for port in filter(listens, (PORT, ROUTE_PORT, RELAY_PORT)):
    sys.exit(f"Port {port} is in use. PORT, ROUTE_PORT and RELAY_LISTEN_PORT choose others.")

children: list[subprocess.Popen[bytes]] = []
with contextlib.ExitStack() as stack:
    keys = stack.enter_context(tempfile.TemporaryDirectory())
    Path(keys, "webchat").write_text(POOL_KEY)

    start("python -m relay serve --pool webchat", RELAY_JWT_SECRET=JWT_SECRET, RELAY_WORKER_KEYS=keys)
    start(f"python -m uvicorn app:app --port {PORT} --log-level warning", RELAY_JWT_SECRET=JWT_SECRET)
    start(
        "node agent/route.js", ROUTE_PORT=ROUTE_PORT, ROUTE_SECRET=ROUTE_SECRET, MODEL_API_KEY=MODEL_API_KEY
    )
    while not all(map(listens, (PORT, ROUTE_PORT, RELAY_PORT))):
        watch(0.05)
    start(
        f"python -m relay worker --agent webchat --ai-sdk http://127.0.0.1:{ROUTE_PORT}/",
        RELAY_TOKEN_FILE=f"{keys}/webchat",
        RELAY_AI_SDK_HEADERS=f"Authorization: Bearer {ROUTE_SECRET}",
    )

    print(
        f"The model is {os.environ.get('MODEL_NAME') or 'a script'}. Open {URL}/ and stop with Ctrl-C.",
        flush=True,
    )
    while True:
        watch(0.5)
