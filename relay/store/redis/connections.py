"""A fixed set of links for each primary, and the retries that are always safe."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Literal

from redis import exceptions as redis

from relay.protocol.errors import RelayError
from relay.settings import Settings, transit_seconds
from relay.store.redis import scripts, topology
from relay.store.redis.address import Address, Node
from relay.store.redis.failures import RedisRefused
from relay.store.redis.link import Command, Link
from relay.store.redis.replication import Replication

# Each lane has its own connection. So a replay does not hold up appends, a WAIT does not hold up readers, and
# a large frame holds up neither. The exclusive lane has one caller at a time, since a WATCH belongs to its
# connection.
Lane = Literal["read", "write", "live", "bulk", "exclusive"]

_RECONNECT_AFTER = 0.1
_REDIRECTS = 20
_BULK_BYTES = 512 * 1024
# Replies that keep every writer from renewing its lease.
_OUTAGES = ("MISCONF", "NOREPLICAS", "BUSY")


class Connections:
    def __init__(self, settings: Settings) -> None:
        self.address = Address.of(settings)
        self.on_push: Callable[[Link, Any], None] = lambda link, reply: None
        self.on_reroute: Callable[[], None] = lambda: None
        """Called when a link has failed or a slot has moved."""
        self.on_possible_loss: list[Callable[[], None]] = []
        """Called when Redis may have lost writes."""
        self.has_answered = False
        self.observe: Callable[[float | None], None] = lambda seconds: None
        """Called with the seconds that each call took, or None if it failed."""
        self._settings, self._timeout = settings, settings.redis_timeout
        self._waits = settings.min_replicas != 0
        self._replications: dict[Node, Replication] = {}
        self._replicas_known = 0
        """How many replicas the last primary to be replaced had. Its successor should get as many."""
        self._topology = topology.KINDS[self.address.kind](self.address, self._timeout, self._changed)
        self._links: dict[tuple[Lane, Node], Link] = {}
        self._exclusive: dict[Node, asyncio.Lock] = {}
        self._troubled_at: float | None = None
        self._interrupted_at: dict[Node, float] = {}
        self._closed = False

    async def call(
        self, lane: Lane, slot: int, *commands: Command, durable: bool = False, size: int = 0
    ) -> list[Any]:
        """Run commands on the slot's primary, and return one reply for each.

        If they are `durable`, this then waits until no failover can lose what they wrote. They must write
        something, or Redis 7.2 and later find nothing to wait for.

        They are sent again only if Redis says that it did not run them. `size` is the bytes of frames that
        they send or fetch, if that may be large.
        """
        started, durable = time.monotonic(), durable and self._waits
        if size > _BULK_BYTES:
            lane = "bulk"
        elif durable and lane == "read" and self.has_replicas(slot):  # A WAIT must not hold up the readers.
            lane = "write"
        asked: Node | None = None
        first: list[Command] = []
        try:
            for _ in range(_REDIRECTS):
                node = asked or self._topology.node(slot) or await self._topology.find(slot)
                replication = self._replication(node) if durable else None
                if replication and replication.is_stale:
                    await replication.refresh()
                link = self.link(lane, node)
                if asked:
                    first.append(("ASKING",))
                sent_at = time.monotonic()
                replies = await link.send([*first, *commands] if first else commands, transit_seconds(size))
                if (error := _error(replies)) is None:
                    if replication and replication.required:
                        await self._confirm(replication, node, link, size)
                    self.observe(time.monotonic() - started)
                    return replies[len(first) :]
                first = []
                if isinstance(error, redis.NoScriptError):
                    first = _loads(link, commands, sent_at)
                else:
                    asked = await self._redirected(slot, node, link, error)
            raise RelayError("unavailable", "the session's Cluster slot is moving")
        except RelayError:
            self.observe(None)
            raise

    @contextlib.asynccontextmanager
    async def exclusive_link(self, slot: int, size: int) -> AsyncIterator[Link]:
        """A link to the slot's primary that nobody else uses meanwhile. It follows no redirect.

        Unless the block raises, this then waits until no failover can lose what the link has written.
        """
        node = self._topology.node(slot) or await self._topology.find(slot)
        replication = self._replication(node) if self._waits else None
        link = self.link("exclusive", node)  # If it fails, all who wait for it learn that at once.
        async with self._exclusive.setdefault(node, asyncio.Lock()):
            started = time.monotonic()
            try:
                if replication and replication.is_stale:
                    await replication.refresh()
                yield link
                if replication and replication.required:
                    await self._confirm(replication, node, link, size)
            except RelayError:
                self.observe(None)
                raise
            self.observe(time.monotonic() - started)

    async def _redirected(self, slot: int, node: Node, link: Link, error: Exception) -> Node | None:
        """The node to ask once, or None for the slot's own. Any other error is raised."""
        if isinstance(error, redis.MovedError):
            self._topology.moved(slot, _named(error, node))
        elif isinstance(error, redis.AskError):
            return _named(error, node)
        elif isinstance(error, redis.TryAgainError):  # The slot's keys are on their way to another node.
            await asyncio.sleep(0.05)
        else:
            raise self._refusal(node, link, error)
        return None

    async def _confirm(self, replication: Replication, node: Node, link: Link, size: int) -> None:
        if error := await replication.confirm(link, transit_seconds(size)):
            raise self._refusal(node, link, error)

    def has_replicas(self, slot: int) -> bool:
        """Whether a durable call to that slot may have to wait."""
        replication = self._replications.get(node) if (node := self._topology.node(slot)) else None
        return self._waits and (replication is None or replication.required > 0 or replication.is_stale)

    async def replications(self) -> list[Replication]:
        """Each primary's `Replication`, refreshed. There are none if waiting is turned off."""
        if not self._topology.primaries:
            await self._topology.find(0)
        found = [self._replication(node) for node in self._topology.primaries if self._waits]
        for replication in found:
            if replication.is_stale:
                await replication.refresh()
        return found

    def _replication(self, node: Node) -> Replication:
        if (replication := self._replications.get(node)) is None:
            self._check_open()
            replication = self._replications[node] = Replication(
                self.address.name(node),
                self._settings,
                lambda: self.link("read", node),
                lambda: self._topology.ask_monitors(node),
                self._replicas_known,
            )
        return replication

    def _refusal(self, node: Node, link: Link, error: Exception) -> RelayError:
        if isinstance(error, redis.OutOfMemoryError):
            return RelayError("redis_full", "Redis is full (maxmemory); nothing was stored")
        code = error.status_code if isinstance(error, redis.RedisError) else None
        if code == "NORIGHT":  # This is from common.lua.
            return RelayError(
                "redis_denied", f"the Redis user may not run {str(error)[8:]}; nothing was stored"
            )
        if isinstance(error, redis.ReadOnlyError | redis.MasterDownError):
            link.demote()
        elif isinstance(error, redis.ClusterDownError):  # By default, one lost shard stops all shards.
            self._interrupted_at |= dict.fromkeys(self._topology.primaries, time.monotonic())
        elif code in _OUTAGES:
            self._interrupted_at[node] = time.monotonic()
        return RedisRefused(error)

    async def ask_all(self, command: Command) -> list[Any]:
        """Every primary's reply, which may be an error."""
        if not self._topology.primaries:
            await self._topology.find(0)
        links = [self.link("read", node) for node in self._topology.primaries]

        async def ask(link: Link) -> Any:
            [reply] = await link.send([command])
            self.has_answered = True
            return reply

        replies = await asyncio.gather(*map(ask, links), return_exceptions=True)
        if failures := [reply for reply in replies if isinstance(reply, RelayError)]:
            raise failures[0]
        return replies

    @property
    def primaries(self) -> list[Node]:
        return self._topology.primaries

    def node(self, slot: int) -> Node | None:
        """The slot's primary, if it is known yet."""
        self._topology.watch()
        return self._topology.node(slot)

    def link(self, lane: Lane, node: Node) -> Link:
        self._check_open()
        link = self._links.get((lane, node))
        if link is None or (link.failure and time.monotonic() > link.failed_at + _RECONNECT_AFTER):
            link = self._links[lane, node] = self._connect(lane, node)
        return link

    def send_gathered(self) -> None:
        for link in self._links.values():
            link.send_gathered()

    def connected_seconds(self, slot: int) -> float:
        """How long this process has been connected to the slot's primary without a break."""
        node = self._topology.node(slot)
        link = self._links.get(("read", node)) if node else None
        if not (node and link and link.connected_at) or link.failure:
            return 0.0
        return time.monotonic() - max(link.connected_at, self._interrupted_at.get(node, 0.0))

    def troubled_within(self, seconds: float) -> bool:
        """Whether a connection was lost or a primary changed that recently."""
        return self._troubled_at is not None and time.monotonic() < self._troubled_at + seconds

    async def close(self) -> None:
        self._closed = True
        watching = [task for replication in self._replications.values() for task in replication.stop()]
        await asyncio.gather(*watching, return_exceptions=True)
        await asyncio.gather(self._topology.close(), *(link.close() for link in self._links.values()))

    def _check_open(self) -> None:
        if self._closed:
            raise RelayError("unavailable", "the connections to Redis are closed")

    def _connect(self, lane: Lane, node: Node) -> Link:
        link: Link = Link(
            self.address.connection(node),
            self.address.name(node),
            self._timeout,
            primary=True,
            gathers=lane == "write",
            password=self.address.password,
            on_push=(lambda reply: self.on_push(link, reply)) if lane == "live" else None,
            on_trouble=lambda: self._link_in_trouble(lane, node, link),
        )
        return link

    def _link_in_trouble(self, lane: Lane, node: Node, link: Link) -> None:
        if lane != "live" and node in self._topology.primaries:
            self._interrupted_at[node] = time.monotonic()
        if not link.failure:
            return
        if link.demoted:  # The node's name, or a proxy, may lead new connections to the new primary.
            for other in [other for (_, place), other in self._links.items() if place == node]:
                other.fail("it is a replica, not a primary")
        elif lane in ("read", "write"):  # Otherwise these links would wait long for a large frame.
            for slow in filter(None, (self._links.get(("bulk", node)), self._links.get(("exclusive", node)))):
                slow.fail("another connection to it has failed")
        self._troubled_at = time.monotonic()
        self.on_reroute()
        if link.connected_at:  # A link that never connected cannot have lost writes.
            self._notify_possible_loss()

    def _changed(self) -> None:
        primaries = self._topology.primaries
        self._interrupted_at = {node: at for node, at in self._interrupted_at.items() if node in primaries}
        for lane, node in [key for key in self._links if key[1] not in primaries]:
            self._links.pop((lane, node)).fail("it is no longer a primary")
        for node in self._replications.keys() - primaries:
            replaced = self._replications.pop(node)
            self._replicas_known = replaced.in_sync.known
            replaced.stop()
        self.on_reroute()

    def _notify_possible_loss(self) -> None:
        for listener in self.on_possible_loss:
            listener()


def _loads(link: Link, commands: Sequence[Command], sent_at: float) -> list[Command]:
    """The commands that load the scripts which Redis lacks, unless another call has sent them since.

    After a failover, each of a thousand calls on their way would otherwise send the same source.
    """
    needed = {command[1] for command in commands if command[0] == "EVALSHA"}
    unsent = [sha for sha in needed if link.scripts_sent_at.get(sha, 0.0) <= sent_at]
    link.scripts_sent_at |= dict.fromkeys(unsent, time.monotonic())
    return [("SCRIPT", "LOAD", scripts.SOURCES[sha]) for sha in unsent]


def _named(redirect: redis.AskError, sender: Node) -> Node:
    """The node that a redirect names. A sender that does not know the client's route leaves out the host."""
    return redirect.host or sender[0], redirect.port


def _error(replies: list[Any]) -> Exception | None:
    """The first error, looking inside the reply of an EXEC too."""
    for reply in replies:
        if isinstance(reply, Exception):
            return reply
    if len(replies) > 2 and replies[-2] == b"QUEUED":
        return _error(replies[-1])
    return None
