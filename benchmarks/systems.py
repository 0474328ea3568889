"""The three systems. Each is one server process with a Redis of its own, on loopback."""

import os
import secrets
import signal
import sys
from pathlib import Path
from typing import ClassVar
from urllib.parse import urlencode

import httpx
import psutil

from relay.dialects.openai.ids import ResponseId
from relay.server.access.tokens import mint
from relay.settings import Settings
from tests.harness.processes import Process, Stack, accepts, free_port
from tests.harness.tools import ROOT, need


def request(method, path, port, headers):
    """A request's head, without the blank line that ends it."""
    lines = [f"{method} {path} HTTP/1.1", f"Host: 127.0.0.1:{port}", *map(": ".join, headers.items())]
    return "".join(line + "\r\n" for line in lines).encode()


def cpu_seconds(process):
    """To the nanosecond, where the usual figure counts in ticks of 10 ms."""
    threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(each.read_text().split()[0]) for each in threads) / 1e9


class System(Stack):
    name = ""

    def __init__(self, store=None):
        """`store` is the Redis of another server of this kind."""
        super().__init__()
        self.store = store

    def __enter__(self):
        super().__enter__()
        try:
            self.store = self.store or self.redis(maxclients=15_000)
            self.port, pid = self.start()
        except BaseException:
            self.close()
            raise
        self.server = psutil.Process(pid)
        return self

    def cpu(self):
        """Seconds used so far by the server and by Redis."""
        return cpu_seconds(self.server), cpu_seconds(psutil.Process(self.store.pid))

    def kill(self):
        self.server.kill()

    def memory(self):
        return self.server.memory_info().rss

    def reading(self, session):
        return request("GET", f"/events/{session}", self.port, {"Accept": "text/event-stream"}) + b"\r\n"

    def posting(self, session):
        return request("POST", f"/frames/{session}", self.port, {"Content-Type": "application/json"})


class Relay(System):
    """As shipped, with JWT access control and metrics. Every reader has a token of its own."""

    name = "relay"
    options: ClassVar = {}
    _settings = Settings(jwt_secret=(secrets.token_hex(32),))

    def start(self):
        self.replica = self.relay(self.store, jwt_secret=self._settings.jwt_secret, **self.options)
        self._writer = self.authorization("publish", "*")
        return self.replica.port, self.replica.pid

    def authorization(self, scope, session, subject=True):
        token = mint(self._settings, [scope], [session], 86400, subject=subject and secrets.token_hex(8))
        return {"Authorization": f"Bearer {token}"}

    def reading(self, session, **query):
        path = f"/v1/sessions/{session}/events" + (f"?{urlencode(query)}" if query else "")
        headers = {"Accept": "text/event-stream", **self.authorization("read", session)}
        return request("GET", path, self.port, headers) + b"\r\n"

    def loading(self, session):
        """The request of the DataWorks SDK."""
        form = urlencode({"Jsonrpc": "2.0", "Id": "1", "Params": f'{{"SessionId":"{session}"}}'})
        headers = {
            "x-acs-action": "LoadAgentSession",
            "Content-Type": "application/x-www-form-urlencoded",
            "Content-Length": str(len(form)),
            **self.authorization("read", session),
        }
        return request("POST", "/", self.port, headers) + b"\r\n" + form.encode()

    def posting(self, session):
        headers = {"Content-Type": "application/json", **self._writer}
        return request("POST", f"/v1/sessions/{session}/frames", self.port, headers)


class AiSdk(Relay):
    """Its readers are `useChat`'s, resuming the running turn."""

    def reading(self, session):
        headers = self.authorization("read", session)
        return request("GET", f"/v1/ai-sdk/any/{session}/stream", self.port, headers) + b"\r\n"


class AgUi(Relay):
    """Its readers are AG-UI clients with nothing new to say."""

    def reading(self, session):
        body = b'{"threadId":"%b"}' % session.encode()
        headers = {"Content-Length": str(len(body)), **self.authorization("read", session)}
        return request("POST", "/v1/ag-ui/any", self.port, headers) + b"\r\n" + body


class OpenAi(Relay):
    """Its readers stream the running turn's response."""

    def reading(self, session):
        headers = self.authorization("read", session)
        turn = self.replica.http.get(f"/v1/sessions/{session}", headers=headers).json()["turn"]
        path = f"/v1/openai/responses/{ResponseId(session, turn)}?stream=true"
        return request("GET", path, self.port, headers) + b"\r\n"


def _stores(url):
    try:
        return httpx.post(url, content="{}", trust_env=False, verify=False, timeout=1).is_success
    except httpx.TransportError:  # Nchan may never answer what came while it was connecting to Redis
        return False


class Nchan(System):
    name = "Nchan"

    def start(self):
        port, folder = free_port(), self.folder()
        config = Path(__file__).with_name("nchan.conf").read_text()
        config = config.replace("REDIS_URL", self.store.url).replace("PORT", str(port))
        (folder / "nginx.conf").write_text(config)
        nginx = self.add(Process([need("nginx"), "-e", "stderr", "-p", folder, "-c", "nginx.conf"], folder))
        self.callback(nginx.stop, signal.SIGTERM)  # a killed master would leave its worker behind
        nginx.wait_for(lambda: _stores(f"http://127.0.0.1:{port}/frames/ready"), "Nchan to reach Redis")
        [worker] = psutil.Process(nginx.pid).children()
        return port, worker.pid


class Baseline(System):
    name = "baseline"

    def start(self):
        port = free_port()
        options = f"--port {port} --loop uvloop --http httptools --no-access-log --backlog 8192"
        command = [sys.executable, "-m", "uvicorn", "benchmarks.baseline:app", *options.split()]
        server = self.process(command, env={"REDIS_URL": self.store.url}, cwd=os.fspath(ROOT))
        server.wait_for(lambda: accepts(port), "the baseline to start")
        return port, server.pid
