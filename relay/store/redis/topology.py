"""Which node is the primary for a slot: fixed, as the Sentinels say, or as the Cluster says."""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from relay.protocol.errors import REDIS_UNAVAILABLE, RelayError
from relay.store.redis import monitors
from relay.store.redis.address import Address, Node
from relay.store.redis.failures import Cause, RedisUnavailable
from relay.store.redis.in_sync import Monitors
from relay.store.redis.link import Command, Link
from relay.store.redis.monitors import ClusterNode, SentinelView
from relay.store.redis.replication import refusal_of
from relay.supervisor import Task, keep_running

logger = logging.getLogger("relay.redis")

SLOTS = 16384
_SENTINEL_INTERVAL, _CLUSTER_INTERVAL = 0.25, 0.5
_ASK_TIMEOUT = 1.0
_EPOCH_MEMORY = 10.0
_VIEW = ("REPLICAS", "MASTER", "GET-MASTER-ADDR-BY-NAME")


class Topology:
    """A single node, and the base of the two that change."""

    def __init__(self, address: Address, timeout: float, on_change: Callable[[], None]) -> None:
        """`on_change` is called whenever a slot has got another primary."""
        self.primaries: list[Node] = list(address.seeds) if address.kind == "single" else []
        self._trouble: RelayError | str = "it has not answered yet"
        self._address = address
        self._timeout = timeout
        self._on_change = on_change
        self._links: dict[Node, Link] = {}
        self._tasks: list[asyncio.Task[None]] | None = None
        self._looked = asyncio.Event()

    def node(self, slot: int) -> Node | None:
        return self.primaries[0] if self.primaries else None

    async def find(self, slot: int) -> Node:
        """Like `node`, but it waits for the first look, and raises if that found none."""
        self.watch()
        if self._tasks:
            await self._looked.wait()
        if (node := self.node(slot)) is None:
            raise RedisUnavailable("no Redis primary is known", self._trouble)
        return node

    def moved(self, slot: int, node: Node) -> None:
        raise RedisUnavailable("this Redis is a Cluster", "use a redis+cluster:// URL", Cause.URL_SCHEME)

    async def ask_monitors(self, primary: Node) -> Monitors:
        """Raises `redis_denied` if this user may not ask them."""
        return Monitors()

    def watch(self) -> None:
        """Start to keep asking where the primaries are. One that is replaced may go on answering."""
        if self._tasks is None:
            self._tasks = [asyncio.create_task(keep_running("topology", job)) for job in self._jobs()]

    async def close(self) -> None:
        tasks, self._tasks = self._tasks or [], []
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._looked.set()
        await asyncio.gather(*(link.close() for link in self._links.values()))

    def _jobs(self) -> list[Task]:
        return []

    async def _ask(self, node: Node, *commands: Command, needs: str = "") -> list[Any] | None:
        """The replies, or None if the node does not answer or refuses. With `needs`, a denial is raised."""
        if (link := self._links.get(node)) is None or link.failure:
            connection = self._address.connection(node, sentinel=self._address.kind == "sentinel")
            link = self._links[node] = Link(connection, self._address.name(node), self._timeout)
        try:
            async with asyncio.timeout(_ASK_TIMEOUT):
                replies = await link.send(commands)
        except (RelayError, TimeoutError) as error:
            silence = f"{self._address.name(node)} does not answer"
            self._trouble = error.with_traceback(None) if isinstance(error, RelayError) else silence
            return None
        if failed := [reply for reply in replies if isinstance(reply, Exception)]:
            cause = Cause.URL_SCHEME if self._address.kind == "cluster" else None
            self._trouble = RedisUnavailable(f"{self._address.name(node)} says", failed[0], cause)
            if needs and (refusal := refusal_of(needs, failed[0])).code == "redis_denied":
                raise refusal
        return None if failed else replies

    def _adopt(self, primaries: list[Node]) -> None:
        if self.primaries and primaries != self.primaries:
            logger.warning("Redis primaries are now %s", ", ".join(map(self._address.name, primaries)))
        self.primaries = primaries
        self._looked.set()
        self._on_change()


class Sentinels(Topology):
    _epoch = -1
    _confirmed = 0.0

    def _jobs(self) -> list[Task]:
        """One job for each Sentinel, so that a silent Sentinel does not delay the others' answers."""
        unasked = set(self._address.seeds)
        return [partial(self._follow, sentinel, unasked) for sentinel in unasked]

    async def ask_monitors(self, primary: Node) -> Monitors:
        sentinels = set(self._address.seeds)
        views = await asyncio.gather(*map(self._view_of, sentinels))
        return monitors.of_sentinels(primary, [view for view in views if view], len(sentinels))

    async def _view_of(self, sentinel: Node) -> SentinelView | None:
        # The address is asked for last, so that a replica's absence is never newer than the primary's name.
        asks = [("SENTINEL", word, self._address.service) for word in _VIEW]
        replies = await self._ask(sentinel, *asks, needs="SENTINEL REPLICAS")
        if not (replies and replies[2]):
            return None
        replicas, facts, (host, port) = replies
        return SentinelView((host.decode(), int(port)), _fields(facts), list(map(_fields, replicas)))

    async def _follow(self, sentinel: Node, unasked: set[Node]) -> None:
        while True:
            await self._consult(sentinel)
            unasked.discard(sentinel)
            if not unasked:
                self._looked.set()
            await asyncio.sleep(_SENTINEL_INTERVAL)

    async def _consult(self, sentinel: Node) -> None:
        name = self._address.service
        # The address changes as soon as a replica is promoted; MASTER shows the old one for seconds more.
        replies = await self._ask(
            sentinel, ("SENTINEL", "MASTER", name), ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", name)
        )
        if replies and all(replies):
            facts, (host, port) = replies
            epoch, primary = int(facts[facts.index(b"config-epoch") + 1]), (host.decode(), int(port))
            # The newest view wins. It is forgotten in time, since Sentinels set up anew count from 0.
            newer = epoch > self._epoch or time.monotonic() > self._confirmed + _EPOCH_MEMORY
            if newer or (epoch == self._epoch and [primary] == self.primaries):
                self._epoch, self._confirmed = epoch, time.monotonic()
                if [primary] != self.primaries:
                    self._adopt([primary])


class Cluster(Topology):
    _slots: list[Node | None] | None = None
    _ranges: object = None
    _replicas: Sequence[Node] = ()

    def node(self, slot: int) -> Node | None:
        return self._slots[slot] if self._slots else None

    def moved(self, slot: int, node: Node) -> None:
        if self._slots and self._slots[slot] != node:
            self._slots[slot], self._ranges = node, None
            self._adopt(sorted({*self.primaries, node}))

    async def ask_monitors(self, primary: Node) -> Monitors:
        asked = dict.fromkeys([primary, *self.primaries])
        own, *others = await asyncio.gather(
            *(self._ask(node, ("CLUSTER", "NODES"), needs="CLUSTER NODES") for node in asked)
        )
        if own is None:
            raise RelayError(
                "unavailable", f"a Redis primary does not answer: {self._trouble}", public=REDIS_UNAVAILABLE
            )
        views = [ClusterNode.parse_all(replies[0]) for replies in others if replies]
        return monitors.of_cluster(ClusterNode.parse_all(own[0]), views)

    def _jobs(self) -> list[Task]:
        return [self._follow]

    async def _follow(self) -> None:
        while True:
            await self._discover()
            self._looked.set()
            await asyncio.sleep(_CLUSTER_INTERVAL)

    async def _discover(self) -> None:
        # A node that is cut off keeps its old map, so no one node is always asked.
        shuffled = random.sample(self.primaries, len(self.primaries))
        known = dict.fromkeys([*shuffled, *self._replicas, *self._address.seeds])
        for stale in self._links.keys() - known.keys():
            await self._links.pop(stale).close()
        for asked in known:
            if (replies := await self._ask(asked, ("CLUSTER", "SLOTS"))) is None:
                continue
            self._trouble = f"{self._address.name(asked)} knows none for that Cluster slot"
            if shards := replies[0]:
                self._replicas = [_node(each, asked) for shard in shards for each in shard[3:]]
                return self._map(sorted((shard[0], shard[1], _node(shard[2], asked)) for shard in shards))

    def _map(self, ranges: list[tuple[int, int, Node]]) -> None:
        if ranges != self._ranges:
            slots: list[Node | None] = [None] * SLOTS
            for first, last, node in ranges:
                slots[first : last + 1] = [node] * (last + 1 - first)
            self._ranges, self._slots = ranges, slots
            self._adopt(sorted({node for _, _, node in ranges}))


def _fields(words: list[bytes]) -> dict[str, str]:
    texts = [word.decode(errors="replace") for word in words]
    return dict(zip(texts[::2], texts[1::2], strict=True))


def _node(listed: list[Any], asked: Node) -> Node:
    """In CLUSTER SLOTS, no host means that of the node that was asked."""
    return (listed[0] or b"").decode() or asked[0], listed[1]


KINDS = {"single": Topology, "sentinel": Sentinels, "cluster": Cluster}
