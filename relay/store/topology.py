"""Which node is the primary for a slot: fixed, as the Sentinels say, or as the Cluster says."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from typing import Any

from relay.protocol.errors import RelayError
from relay.store.address import Address, Node
from relay.store.link import Command, Link

logger = logging.getLogger("relay.redis")

SLOTS = 16384
_ASK_TIMEOUT = 1.0
_EPOCH_MEMORY = 10.0


class Topology:
    """A single node, and the base of the two that change."""

    interval: float | None = None
    """How often to `discover`. A replaced primary may go on answering, so errors are not enough."""

    def __init__(self, address: Address, timeout: float, on_change: Callable[[], None]) -> None:
        self.primaries: list[Node] = list(address.seeds) if address.kind == "single" else []
        self.trouble = "it has not answered yet"
        self._address = address
        self._timeout = timeout
        self._on_change = on_change
        self._links: dict[Node, Link] = {}

    def node(self, slot: int) -> Node | None:
        return self.primaries[0] if self.primaries else None

    def moved(self, slot: int, node: Node) -> None:
        raise RelayError("unavailable", "this Redis is a Cluster: use a redis+cluster:// URL")

    async def discover(self) -> None:
        """Ask where the primaries are now."""

    async def close(self) -> None:
        for link in self._links.values():
            await link.close()

    async def _ask(self, node: Node, *commands: Command) -> list[Any] | None:
        if (link := self._links.get(node)) is None or link.failure:
            connection = self._address.connection(node, sentinel=self._address.kind == "sentinel")
            link = self._links[node] = Link(connection, self._address.name(node), self._timeout)
        try:
            async with asyncio.timeout(_ASK_TIMEOUT):
                replies = await link.send(commands)
        except (RelayError, TimeoutError) as error:
            self.trouble = str(error) or f"{self._address.name(node)} does not answer"
            return None
        if failed := [reply for reply in replies if isinstance(reply, Exception)]:
            self.trouble = f"{self._address.name(node)} says: {failed[0]}"
        return None if failed else replies

    def _adopt(self, primaries: list[Node]) -> None:
        if primaries != self.primaries:
            changed, self.primaries = bool(self.primaries), primaries
            if changed:
                logger.warning("Redis primaries are now %s", ", ".join(map(self._address.name, primaries)))
                self._on_change()


class Sentinels(Topology):
    interval = 0.25
    _epoch = -1
    _confirmed = 0.0

    async def discover(self) -> None:
        await asyncio.gather(*map(self._consult, self._address.seeds))

    async def _consult(self, sentinel: Node) -> None:
        name = self._address.service
        # The address changes as soon as a replica is promoted; MASTER shows the old one for seconds more.
        replies = await self._ask(
            sentinel, ("SENTINEL", "MASTER", name), ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", name)
        )
        if replies:
            facts, (host, port) = replies
            epoch = int(facts[facts.index(b"config-epoch") + 1])
            # The newest view wins. It is forgotten in time, since Sentinels set up anew count from 0.
            if epoch >= self._epoch or time.monotonic() > self._confirmed + _EPOCH_MEMORY:
                self._epoch, self._confirmed = epoch, time.monotonic()
                self._adopt([(host.decode(), int(port))])


class Cluster(Topology):
    interval = 0.5
    _slots: list[Node | None] | None = None
    _ranges: object = None

    def node(self, slot: int) -> Node | None:
        return self._slots[slot] if self._slots else None

    def moved(self, slot: int, node: Node) -> None:
        if self._slots:
            self._slots[slot], self._ranges = node, None
            self._adopt(sorted({*self.primaries, node}))

    async def discover(self) -> None:
        # A node that is cut off keeps its old map, so no one node is always asked.
        known = random.sample(self.primaries, len(self.primaries))
        known += [seed for seed in self._address.seeds if seed not in known]
        for stale in self._links.keys() - set(known):
            await self._links.pop(stale).close()
        for asked in known:
            if (replies := await self._ask(asked, ("CLUSTER", "SLOTS"))) and replies[0]:
                ranges = sorted(
                    (r[0], r[1], ((r[2][0] or b"").decode() or asked[0], r[2][1])) for r in replies[0]
                )
                if ranges != self._ranges:
                    self._ranges, self._slots = ranges, [None] * SLOTS
                    for first, last, node in ranges:
                        self._slots[first : last + 1] = [node] * (last + 1 - first)
                    self._adopt(sorted({node for _, _, node in ranges}))
                return


KINDS = {"single": Topology, "sentinel": Sentinels, "cluster": Cluster}
