"""A fixed set of links for each primary, and the retries that are always safe."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

from redis import exceptions as redis

from relay.protocol.errors import RelayError
from relay.settings import Settings
from relay.store import scripts, topology
from relay.store.address import Address, Node
from relay.store.link import Command, Link

# Apart, so that a replay does not hold up appends, nor a WAIT the readers.
Lane = Literal["read", "write", "live"]

_RECONNECT_AFTER = 0.1
_REDIRECTS = 20
_REPLICATION_MS = 2000


class Connections:
    def __init__(self, settings: Settings, gather: float) -> None:
        self.address = Address.of(settings)
        self.on_push: Callable[[Link, Any], None] = lambda link, reply: None
        self.on_trouble: list[Callable[[], None]] = []
        self.observe: Callable[[float | None], None] = lambda seconds: None
        """Told how long each call took, or None if it failed."""
        self._timeout = settings.redis_timeout
        self._gather = gather
        self._topology = topology.KINDS[self.address.kind](self.address, self._timeout, self._changed)
        self._links: dict[tuple[Lane, Node], Link] = {}
        self._watching: asyncio.Task[None] | None = None
        self._discovered = asyncio.Event()
        self._troubled_at: float | None = None
        self._closed = False

    async def call(self, lane: Lane, slot: int, *commands: Command, replicas: int = 0) -> list[Any]:
        """Run commands on the slot's primary, one reply each, then wait for that many replicas to have them.

        They are sent again only if Redis says that it did not run them.
        """
        started = time.monotonic()
        try:
            replies = await self._call(lane, slot, commands, replicas)
        except RelayError:
            self.observe(None)
            raise
        self.observe(time.monotonic() - started)
        return replies

    async def _call(self, lane: Lane, slot: int, commands: Sequence[Command], replicas: int) -> list[Any]:
        asked: Node | None = None
        first: list[Command] = []
        for _ in range(_REDIRECTS):
            link = self.link(lane, asked or self._topology.node(slot) or await self._first_node(slot))
            if asked:
                first.append(("ASKING",))
            replies = await link.send([*first, *commands] if first else commands)
            error, replies, first = _error(replies), replies[len(first) :], []
            if error is None:
                if replicas:
                    await self._replicate(link, replicas)
                return replies
            if isinstance(error, redis.NoScriptError):
                first = [
                    ("SCRIPT", "LOAD", scripts.SOURCES[str(c[1])]) for c in commands if c[0] == "EVALSHA"
                ]
            elif isinstance(error, redis.MovedError):
                self._topology.moved(slot, (error.host, error.port))
                asked = None
            elif isinstance(error, redis.AskError):
                asked = (error.host, error.port)
            elif isinstance(error, redis.TryAgainError):  # the slot's keys are on their way to another node
                asked = None
                await asyncio.sleep(0.05)
            else:
                raise self._refusal(link, error)
        raise RelayError("unavailable", "the session's Cluster slot is moving")

    async def _replicate(self, link: Link, replicas: int) -> None:
        """WAIT counts only for the connection that wrote, and reports a shortfall as a number."""
        [reached] = await link.send([("WAIT", replicas, _REPLICATION_MS)])
        if isinstance(reached, Exception):
            raise self._refusal(link, reached)
        if reached < replicas:
            detail = (
                f"{reached} of {replicas} Redis replicas have the append (--min-replicas); it may be stored"
            )
            raise RelayError("unavailable", detail)

    def _refusal(self, link: Link, error: Exception) -> RelayError:
        if isinstance(error, redis.OutOfMemoryError):
            return RelayError("redis_full", "Redis is full (maxmemory); nothing was stored")
        if isinstance(error, redis.ReadOnlyError | redis.MasterDownError | redis.ClusterDownError):
            link.fail(error)  # a name or a proxy may lead the next connection to the new primary
        return RelayError("unavailable", f"Redis refused: {error}")

    async def ask_all(self, command: Command) -> list[Any]:
        """Every primary's reply."""
        await self._first_node(0)
        links = [self.link("read", node) for node in self._topology.primaries]
        replies = [(await link.send([command]))[0] for link in links]
        if error := _error(replies):
            raise self._refusal(links[replies.index(error)], error)
        return replies

    def node(self, slot: int) -> Node | None:
        """The slot's primary, if it is known yet."""
        if self._watching is None and self._topology.interval:
            self._watching = asyncio.create_task(self._watch(self._topology.interval))
        return self._topology.node(slot)

    def link(self, lane: Lane, node: Node) -> Link:
        if self._closed:
            raise RelayError("unavailable", "the connections to Redis are closed")
        link = self._links.get((lane, node))
        if link is None or (link.failure and time.monotonic() > link.failed_at + _RECONNECT_AFTER):
            link = self._links[lane, node] = self._connect(lane, node)
        return link

    def steady_for(self, slot: int) -> float:
        """How long this process has had the slot's primary without a break."""
        node = self._topology.node(slot)
        link = self._links.get(("read", node)) if node else None
        return time.monotonic() - link.steady_since if link and link.steady_since else 0.0

    def troubled_within(self, seconds: float) -> bool:
        """Whether a connection was lost or a primary changed that recently."""
        return self._troubled_at is not None and time.monotonic() < self._troubled_at + seconds

    async def close(self) -> None:
        self._closed = True
        if self._watching:
            self._watching.cancel()
            await asyncio.wait([self._watching])
        await asyncio.gather(self._topology.close(), *(link.close() for link in self._links.values()))

    def _connect(self, lane: Lane, node: Node) -> Link:
        link: Link = Link(
            self.address.connection(node),
            self.address.name(node),
            self._timeout,
            gather=self._gather if lane == "write" else 0.0,
            on_push=(lambda reply: self.on_push(link, reply)) if lane == "live" else None,
            on_failure=self._note_trouble,
        )
        return link

    async def _first_node(self, slot: int) -> Node:
        if self.node(slot) is None:
            await self._discovered.wait()
        if (node := self.node(slot)) is None:
            raise RelayError("unavailable", f"no Redis primary is known: {self._topology.trouble}")
        return node

    async def _watch(self, interval: float) -> None:
        while True:
            await self._topology.discover()
            self._discovered.set()
            await asyncio.sleep(interval)

    def _changed(self) -> None:
        for lane, node in list(self._links):
            if node not in self._topology.primaries:
                self._links.pop((lane, node)).fail("it is no longer a primary")
        self._note_trouble()

    def _note_trouble(self) -> None:
        self._troubled_at = time.monotonic()
        for listener in self.on_trouble:
            listener()


def _error(replies: list[Any]) -> Exception | None:
    """The first error, looking inside the reply of an EXEC too."""
    for reply in replies:
        if isinstance(reply, Exception):
            return reply
    if len(replies) > 2 and replies[-2] == b"QUEUED":
        return _error(replies[-1])
    return None
