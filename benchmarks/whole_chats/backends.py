"""The backends of a chat page. Each is a set of processes on loopback, which a `with` block starts."""

import itertools
import json
import secrets
import sys

import psutil

from benchmarks.chats import events_in
from benchmarks.whole_chats.cpu import tree_seconds
from benchmarks.whole_chats.model import POOL
from relay.server.access.tokens import mint
from relay.settings import Settings
from tests.harness.processes import Stack, accepts, free_port
from tests.harness.tools import ROOT
from tests.harness.topologies import Cluster


class Backend(Stack):
    """By default it speaks the AI SDK's protocol, and its page posts the whole chat with each message."""

    name = ""
    url = ""
    first_token = b'"text-delta"'
    """The response has these bytes once it has its first token."""
    jit_rounds = 0
    """How many rounds of load its runtime needs before it has compiled the busy code."""

    def __enter__(self):
        super().__enter__()
        try:
            self.parts = {name: psutil.Process(each.pid) for name, each in self.start().items()}
        except BaseException:
            self.close()
            raise
        return self

    def start(self):
        """Returns the processes whose CPU counts, by name. Their children count too."""
        raise NotImplementedError

    def cpu(self):
        """The seconds that each part has used so far."""
        return {name: tree_seconds(process) for name, process in self.parts.items()}

    def new_chat_id(self):
        return secrets.token_hex(8)

    def headers(self, chat):
        return {}

    async def prepare(self, http, chat):
        """Give the backend a chat's earlier messages, if it keeps any."""

    async def request(self, http, chat):
        """The URL and the body that send the chat's last message."""
        return self.url, json.dumps({"id": chat.id, "messages": chat.messages}).encode()

    def text_in(self, body):
        return "".join(each["delta"] for each in events_in(body) if each["type"] == "text-delta")


class PlainRoute(Backend):
    name = "plain route"

    def start(self):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}/api/chat"
        options = f"--port {port} --loop uvloop --http httptools --no-access-log"
        command = [
            sys.executable,
            "-m",
            "uvicorn",
            "benchmarks.whole_chats.plain_route:app",
            *options.split(),
        ]
        server = self.process(command, cwd=ROOT)
        server.wait_for(lambda: accepts(port), "the plain route to start")
        return {"server": server}


class Relay(Backend):
    """As shipped, with tokens, the audit record and metrics. Each chat is another user's."""

    name = "relay"
    worker_env = (("RELAY_JOIN_TEXT", "true"),)
    _settings = Settings(jwt_secret=(secrets.token_hex(32),))

    def start(self):
        (keys := self.folder()).joinpath(POOL).write_text(key := secrets.token_hex(32))
        self.store, port = self.start_redis(), free_port()
        self.replica = self.relay(self.store, jwt_secret=self._settings.jwt_secret, worker_keys=keys)
        self.url = f"{self.replica.url}/v1/ai-sdk/{POOL}"
        command = [sys.executable, "-m", "benchmarks.whole_chats.model", self.worker_url(), port]
        worker = self.process(command, cwd=ROOT, env={"RELAY_TOKEN": key, **dict(self.worker_env)})
        pool, headers = f"/v1/agents/{POOL}", self._authorization("read", "anybody")
        worker.wait_for(lambda: self.replica.http.get(pool, headers=headers).json().get("workers"))
        return {"server": self.replica, "worker": worker, **self.redis_parts()}

    def start_redis(self):
        return self.redis()

    def redis_parts(self):
        return {"Redis": self.store}

    def worker_url(self):
        return self.store.url

    def headers(self, chat):
        return self._authorization("read prompt", chat.user)

    async def prepare(self, http, chat):
        if chat.messages:
            body, headers = {"messages": chat.messages}, self._authorization("publish", chat.user)
            async with http.put(f"{self.url}/{chat.id}/messages", json=body, headers=headers) as response:
                assert response.status == 201, await response.read()

    def _authorization(self, scopes, user):
        token = mint(self._settings, scopes.split(), [f"{user}:*"], 3600, subject=user)
        return {"Authorization": f"Bearer {token}"}


class RelayOverHttp(Relay):
    name = "relay, worker on HTTP"

    def worker_url(self):
        return self.replica.url


class RelayUnjoined(Relay):
    name = "relay, not joining"
    worker_env = (("RELAY_JOIN_TEXT", "false"),)


class RelayOnCluster(Relay):
    """New chats go to the shards in turn, so that chance does not make one shard the busiest."""

    def __init__(self, shards):
        super().__init__()
        self.name, self._count = f"{shards} shard{'s' * (shards > 1)}", shards

    def start_redis(self):
        cluster = Cluster(self, shards=self._count, replicas=0, down_after=15)  # That is Redis's default.
        self._next_shard = itertools.cycle(cluster.nodes)
        return cluster

    def redis_parts(self):
        return {f"shard {number}": node for number, node in enumerate(self.store.nodes, 1)}

    def new_chat_id(self):
        shard = next(self._next_shard)
        return next(each for each in iter(super().new_chat_id, None) if self.store.primary(each) is shard)

    def shard_with(self, tag):
        """The number of the shard that has the keys with this hash tag."""
        return self.store.nodes.index(self.store.primary(tag)) + 1
