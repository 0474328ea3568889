"""`WorkQueue`: each pool's queue of tickets, which its workers share as a consumer group.

A ticket says that a session's turn waits for a worker. A queue lies outside the session's Cluster slot, so
the ticket is added before the prompt is stored. It is therefore only a hint: a worker checks it against the
log, and the turn's lease decides who runs the turn.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any, NamedTuple

import msgspec

from relay.protocol.errors import RelayError, is_retryable
from relay.protocol.reads.entries import Session
from relay.protocol.turns import Phase
from relay.protocol.work import Notice, WorkerIdentity
from relay.protocol.writes.appends import Ack
from relay.settings import Settings, milliseconds
from relay.store.log.session_log import SessionLog
from relay.store.notices import Notices
from relay.store.queue.pools import PoolRegistry, for_each_pool
from relay.store.redis import scripts
from relay.store.redis.channels import Channels
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys, slot_of
from relay.store.redis.link import Command, parse_time_ms

_TAKE = scripts.load("queue.take", "allow-oom")
ANY_WORKER = "*"
_GROUP = "workers"
_HANDOVER_SECONDS = 2.5
"""How long another worker may need to find a ticket that has waited for a full worker, and claim its turn."""
_CHECKED_TICKETS = 100
_KEPT_MS = 90 * 86_400_000
"""How long the keys of a pool outlast its last prompt and its last worker."""


class Ticket(msgspec.Struct):
    id: str
    session: str
    age: float
    prompt_id: str = ""
    """The JSON id of a prompt that waits for its first worker."""
    resume_token: int = 0
    """The token of a turn that waits to be resumed."""
    lifetime: float = 0
    """After this many seconds, a ticket to resume a turn has been replaced by a new one."""


class Taken(NamedTuple):
    tickets: list[Ticket]
    notices: list[Notice]
    cursor: int


class PoolLoad(msgspec.Struct):
    waiting: int
    """Prompts that no worker has taken yet."""
    oldest: float
    """Seconds that the first of them has waited."""
    workers: int


class _PoolKeys(NamedTuple):
    queue: bytes
    workers: bytes
    draining: bytes


class WorkQueue:
    def __init__(
        self,
        connections: Connections,
        keys: Keys,
        channels: Channels,
        notices: Notices,
        log: SessionLog,
        settings: Settings,
    ) -> None:
        self.pools = PoolRegistry(connections, keys, settings)
        self._append_seconds = 2 * settings.redis_timeout
        """How long a ticket is kept for a prompt that the log lacks. By then the write's guard refuses it."""
        self._connections, self._keys, self._channels = connections, keys, channels
        self._notices, self._log, self._alive_ms = notices, log, milliseconds(settings.lease / 3)

    # For those who prompt

    async def submit(
        self,
        session: str,
        state: Session,
        prompt_id: str,
        seconds: float,
        store_prompt: Callable[[], Awaitable[Ack]],
    ) -> Ack:
        """Add a ticket for a prompt that may wait up to `seconds`, store the prompt, and wake a worker."""
        if not (pool := state.agent):
            return await store_prompt()
        started, last_worker = time.monotonic(), state.details.last_holder
        # Moving a session costs its agent's context, but that is better than no answer from a full worker.
        stay = min(seconds / 2, seconds - _HANDOVER_SECONDS)
        home = ("home", last_worker, "stay_ms", milliseconds(stay)) if last_worker and stay > 0 else ()
        fields = ("session", session, "prompt", prompt_id, *home)
        ticket_id, _ = await asyncio.gather(self._add(pool, fields), self.pools.note_prompt(pool, seconds))
        try:
            ack = await store_prompt()
        except RelayError as error:
            if not is_retryable(error):  # After a retryable error, the prompt may have been stored.
                await self.drop(pool, ticket_id)
            raise
        with contextlib.suppress(RelayError):  # Workers also poll.
            if ack.replayed:
                await self.drop(pool, ticket_id)
            # A worker may have given up on the ticket.
            elif time.monotonic() > started + self._append_seconds / 4:
                await self._add(pool, fields)
            await self._wake_a_worker(pool)
        return ack

    async def submit_resumption(self, session: str, state: Session, seconds: float) -> None:
        """Add a ticket for a turn whose suspension has been answered. The ticket lasts for `seconds`."""
        if pool := state.agent:
            fields = (
                "session",
                session,
                "resume",
                state.details.resume_token,
                "lifetime_ms",
                milliseconds(seconds),
            )
            await asyncio.gather(self._add(pool, fields), self.pools.note_prompt(pool, seconds))
            await self._wake_a_worker(pool)

    # For workers

    def subscribe(self, pool: str, listener: Callable[[str], None]) -> None:
        """Call the listener with the name of a worker that may have a ticket or a notice.

        `ANY_WORKER` stands for any that has room. An empty name says that messages may have been missed.
        """
        self._channels.subscribe(self._notices.channel_of(pool), lambda name: listener(name.decode()))

    def unsubscribe(self, pool: str) -> None:
        self._channels.unsubscribe(self._notices.channel_of(pool))

    async def take(
        self,
        worker: WorkerIdentity,
        room: int,
        *,
        is_draining: bool,
        is_stateless: bool,
        skip: Collection[str],
        claimed: Sequence[str],
        cursor: int,
    ) -> Taken:
        """Drop the tickets that the worker has `claimed`, and give it more, and its notices after `cursor`.

        A ticket is the worker's own until it is dropped.
        """
        now_ms, found, entries = await self._take(
            worker.pool,
            worker.name,
            alive_ms=0 if is_draining else self._alive_ms,
            room=room,
            is_stateless=is_stateless,
            skip=list(skip),
            claimed=claimed,
            cursor=str(cursor),
        )
        notices = [Notice(*reversed(text.decode().split(" "))) for text in found[::2]]
        tickets = [_parse_ticket(now_ms, entry) for entry in entries]
        return Taken(tickets, notices, int(float(found[-1])) if found else cursor)

    async def keep_alive(self, pool: str, workers: Sequence[str]) -> None:
        await self._take(pool, workers[0], alive_ms=self._alive_ms, also_alive=workers[1:])

    async def check_all(self, pool: str, tickets: Sequence[Ticket]) -> list[int | None]:
        """For each ticket its turn, if that waits for a worker. The tickets that are spent are dropped."""
        states = await self._log.summaries([each.session for each in tickets]) if tickets else {}
        found, spent = list[int | None](), []
        for ticket in tickets:
            if isinstance(state := states[ticket.session], RelayError) and is_retryable(state):
                raise state
            turn = state.open_turn if isinstance(state, Session) and _is_for(ticket, state) else None
            found.append(turn)
            if not turn and (isinstance(state, RelayError) or self._is_spent(ticket, state)):
                spent.append(ticket.id)
        if spent:
            await self.drop(pool, *spent)
        return found

    def _is_spent(self, ticket: Ticket, state: Session) -> bool:
        """For a ticket whose turn does not wait. Its prompt may still be on its way to the log."""
        return (
            not ticket.prompt_id or state.prompt_id == ticket.prompt_id or ticket.age > self._append_seconds
        )

    async def drop(self, pool: str, *ticket_ids: str) -> None:
        """Never raises, since a ticket that stays is found to be spent later."""
        queue = self._keys_of(pool).queue
        with contextlib.suppress(RelayError):
            await self._call(pool, ("XACK", queue, _GROUP, *ticket_ids), ("XDEL", queue, *ticket_ids))

    # For those who watch

    async def count_workers(self, pool: str) -> int:
        now_ms = parse_time_ms((await self._call(pool, ("TIME",)))[0])
        return int((await self._call(pool, ("ZCOUNT", self._keys_of(pool).workers, f"({now_ms}", "+inf")))[0])

    async def survey(self) -> dict[str, PoolLoad]:
        """Every pool that has had a worker lately, and under `*` the sum of those that have had only prompts.

        Any client can make up a pool's name, so only a worker can make it a label. Spent tickets are dropped.
        """
        served, prompted = await self.pools.recent()
        names = sorted(served | prompted)
        found = dict(zip(names, await for_each_pool(names, self._load_of), strict=True))
        others = [found.pop(name) for name in prompted - served]
        oldest = max((each.oldest for each in others), default=0.0)
        return found | {"*": PoolLoad(sum(each.waiting for each in others), oldest, 0)}

    async def _load_of(self, pool: str) -> PoolLoad:
        keys = self._keys_of(pool)
        clock, entries = await self._call(
            pool, ("TIME",), ("XRANGE", keys.queue, "-", "+", "COUNT", _CHECKED_TICKETS)
        )
        now_ms, oldest = parse_time_ms(clock), 0.0
        for entry in entries:
            if (await self.check_all(pool, [ticket := _parse_ticket(now_ms, entry)]))[0]:
                oldest = ticket.age
                break
        waiting, workers = await self._call(
            pool, ("XLEN", keys.queue), ("ZCOUNT", keys.workers, f"({now_ms}", "+inf")
        )
        return PoolLoad(waiting, oldest, workers)

    async def _add(self, pool: str, fields: Command) -> str:
        queue = self._keys_of(pool).queue
        commands = ("MULTI",), ("XADD", queue, "*", *fields), ("PEXPIRE", queue, _KEPT_MS), ("EXEC",)
        replies = await self._connections.call("write", slot_of(queue), *commands, durable=True)
        return str(replies[-1][0].decode())

    async def _take(self, pool: str, worker: str, **request: Any) -> Any:
        keys = (*self._keys_of(pool), self._notices.key_of(pool, worker))
        request |= {"worker": worker, "channel": self._notices.channel_of(pool).decode(), "kept_ms": _KEPT_MS}
        return (await self._call(pool, ("EVALSHA", _TAKE, 4, *keys, msgspec.msgpack.encode(request))))[0]

    async def _wake_a_worker(self, pool: str) -> None:
        await self._call(pool, ("SPUBLISH", self._notices.channel_of(pool), ANY_WORKER))

    async def _call(self, pool: str, *commands: Command) -> list[Any]:
        # This is not the lane for writes, where a call waits to be gathered with others.
        return await self._connections.call("read", slot_of(self._keys_of(pool).queue), *commands)

    def _keys_of(self, pool: str) -> _PoolKeys:
        names = ("queue", "workers", "draining")
        return _PoolKeys(*(self._keys.shared(name, f"agent:{pool}") for name in names))


def _is_for(ticket: Ticket, state: Session) -> bool:
    if state.phase is not Phase.WAITING or ticket.resume_token != state.details.resume_token:
        return False
    return ticket.age < ticket.lifetime if ticket.resume_token else ticket.prompt_id == state.prompt_id


def _parse_ticket(now_ms: int, entry: tuple[bytes, list[bytes]]) -> Ticket:
    entry_id, words = entry[0].decode(), [word.decode(errors="replace") for word in entry[1]]
    fields = dict(zip(words[::2], words[1::2], strict=True))
    age = max(0, now_ms - int(entry_id.partition("-")[0])) / 1000
    token, lifetime = int(fields.get("resume", 0)), int(fields.get("lifetime_ms", 0)) / 1000
    return Ticket(entry_id, fields.get("session", ""), age, fields.get("prompt", ""), token, lifetime)
