"""What is under test, all on loopback:

readers, writers and Workers ── network ── HAProxy ── three replicas ── Redis ── Publishers, Workers
                                                    └── gate ── MinIO
"""

import asyncio
import contextlib
import random
import sys
from pathlib import Path

from chaos import webhooks
from chaos.agents import Agent
from chaos.archive import Archive
from chaos.evidence import Session
from tests.harness import credentials, topologies
from tests.harness.balancers import start_balancer
from tests.harness.processes import Relay, run_relay
from tests.harness.proxy import Proxy
from tests.harness.waiting import eventually

# Times are short, so that a run takes minutes. The rest is as shipped, and nothing here bears on safety.
SETTINGS = {
    "RELAY_JWT_SECRET": credentials.SECRET,
    "RELAY_LEASE": "4",
    "RELAY_HEARTBEAT": "1",
    "RELAY_REDIS_TIMEOUT": "2",
    "RELAY_TURN_TIMEOUT": "20",
    "RELAY_DRAIN_DELAY": "1",
    "RELAY_DRAIN_SECONDS": "1",
}
WRITERS = ("direct", "relayed", "plain", "prompted")
POOL = "chaos"

# A killed process loses nothing that it has handed to the kernel, so nine servers need not wait for the disk.
_REPLICATED = {"appendonly": "yes", "appendfsync": "no"}
TOPOLOGIES = {
    "single": lambda stack, _: topologies.Single(stack, aof=True),
    "sentinel": lambda stack, replicas: topologies.Sentinel(stack, replicas=replicas, **_REPLICATED),
    "cluster": lambda stack, replicas: topologies.Cluster(stack, replicas=replicas, **_REPLICATED),
}


class Mounted(Relay):
    def __init__(self, folder, env, redis):
        super().__init__(folder, env | {"RELAY_REDIS": redis})
        self.command = [sys.executable, "-P", str(Path(__file__).with_name("mounted.py")), str(self.port)]


class Deployment:
    def __init__(self, stack, options):
        self._stack, self._options = stack, options
        self._env = dict(SETTINGS)
        self._rng = random.Random(options.seed)
        self.sessions = {
            f"{kind}-{number}": Session(f"{kind}-{number}", plain=kind == "plain")
            for kind in WRITERS
            for number in range(options.sessions)
        }
        self.rate = options.rate / len(self.sessions)
        """Frames a second in each session."""
        self.losing_answers = False
        self.cut_moves = 0
        self.rollbacks = []
        """Those of every shard."""
        self.agents, self.archive, self.receiver = [], None, webhooks.FailingReceiver()
        self.on_loop = asyncio.get_running_loop().call_soon_threadsafe

    def names(self, kind):
        return [name for name in self.sessions if name.startswith(kind)]

    async def start(self):
        build = TOPOLOGIES[self._options.topology]
        self.redis = await asyncio.to_thread(build, self._stack, self._options.redis_replicas)
        if self._options.archive:
            self.archive = await asyncio.to_thread(Archive, self._stack)
            self._env |= self.archive.env
        env = self._env | (self.receiver.env | webhooks.SETTINGS if self._options.webhooks else {})
        self.replicas = [
            kind(self._stack.folder(), env, redis=self.redis.url) for kind in (Relay, Relay, Mounted)
        ]
        for replica in self.replicas:
            self._stack.callback(replica.http.close)
        await self._add(self.replicas)
        for replica in self.replicas if self.archive else ():
            await eventually(lambda replica=replica: replica.metric("relay_archive_up"), "the archive")
        self.balancer = await asyncio.to_thread(start_balancer, self._stack, "haproxy", self.replicas)
        self.network = Proxy(
            self.balancer.port, lambda data: self.losing_answers and self._rng.random() < 0.5
        )
        for name in self.sessions:
            body = {"sessionId": name, **({"agent": POOL} if name in self.names("prompted") else {})}
            self.balancer.http.post(
                "/v1/sessions", json=body, headers=credentials.bearer()
            ).raise_for_status()

    async def start_agents(self):
        jobs = [(self.redis.url, self.names("direct")), (self.network.url, self.names("relayed"))]
        jobs += [(self.redis.url, []), (self.network.url, []), (self.network.url, [])]
        self.agents = [
            Agent(self._stack.folder(), self._env, f"{self._options.seed}.{number}", self.rate, *job)
            for number, job in enumerate(jobs)
        ]
        await self._add(self.agents)

    def entries(self, name):
        return self.redis.primary(name).call("XRANGE", log_key(name), "-", "+")

    def unpublished(self, name):
        """How many of the session's changes have yet to reach the lifecycle stream."""
        fields = self.redis.primary(name).call("HKEYS", f"relay:{{{name}}}:state")
        return sum(each.startswith(b"e:") for each in fields)

    def waits_for_every_redis_replica(self):
        """Whether each of the relay's replicas reports what an operator looks for after a fault."""
        wanted = len(self.redis.nodes) - len(self.redis.primaries())
        with contextlib.suppress(AssertionError):  # A replica that has just started lacks the metric.
            return all(replica.metric("relay_redis_in_sync_replicas") == wanted for replica in self.replicas)

    def run_archive_command(self, *words):
        return run_relay("archive", *words, "--redis", self.redis.url, env=self._env, text=True)

    def processes(self):
        groups = {
            "replica": self.replicas,
            "agent": self.agents,
            "haproxy": [self.balancer],
            "redis": self.redis.nodes,
            "sentinel": getattr(self.redis, "sentinels", []),
        }
        return {
            f"{kind}-{n}": process for kind, group in groups.items() for n, process in enumerate(group, 1)
        }

    async def _add(self, processes):
        await asyncio.gather(*(asyncio.to_thread(self._stack.add, process) for process in processes))


def log_key(name):
    return f"relay:{{{name}}}:log"
