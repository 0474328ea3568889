"""The workers' polls that wait in this process for a turn or a notice.

An idle worker must cost almost nothing, however many there are. So a pool has one subscription and one
timer here, and a new prompt wakes only one of its polls.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from relay.protocol.errors import RelayError
from relay.protocol.work import Poll, PollResult, WaitingTurn, WorkerIdentity
from relay.settings import Settings
from relay.store import ANY_WORKER, Store

_NOTE_POOL_SECONDS = 60.0
_LINGER_SECONDS = 30.0
"""A pool's subscription outlasts its polls by so long, since a worker polls again at once."""


@dataclass(eq=False, slots=True)
class _OpenPoll:
    request: Poll
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    is_over: bool = False
    has_dropped_claimed: bool = False

    @property
    def room(self) -> int:
        return 0 if self.request.draining else self.request.room


class _Pool:
    """One pool's open polls, by the worker's name, the one that has waited longest first."""

    def __init__(self) -> None:
        self.polls: dict[str, _OpenPoll] = {}
        self.watching: set[_OpenPoll] = set()
        """These may hold the ticket of a prompt that is about to be stored, so every prompt wakes them."""
        self.upkeep: asyncio.Task[None]
        self.polled_at, self.noted_at = time.monotonic(), -math.inf

    def on_message(self, worker: str) -> None:
        if worker == ANY_WORKER:
            self.wake_one_with_room()
            woken = list(self.watching)
        elif worker:
            woken = [self.polls[worker]] if worker in self.polls else []
        else:
            woken = list(self.polls.values())
        for poll in woken:
            poll.woken.set()

    def wake_one_with_room(self) -> bool:
        for poll in self.polls.values():
            if poll.room and not (poll.woken.is_set() or poll in self.watching):
                poll.woken.set()
                return True
        return False


class Polls:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._queue, self._most = store.queue, settings.max_streams
        self._upkeep_seconds = min(settings.lease / 12, 1)
        self._pools: dict[str, _Pool] = {}
        self._is_closed = False

    def __len__(self) -> int:
        return sum(len(pool.polls) for pool in self._pools.values())

    async def poll(self, worker: WorkerIdentity, request: Poll) -> PollResult:
        if self._is_closed:
            raise RelayError("unavailable", "this replica is stopping")
        deadline = asyncio.get_running_loop().time() + request.wait
        pool = self._pools.get(worker.pool) or self._open_pool(worker.pool)
        with self._opened(pool, worker, _OpenPoll(request)) as poll:
            if time.monotonic() > pool.noted_at + _NOTE_POOL_SECONDS:
                with contextlib.suppress(RelayError):  # A full Redis refuses this, but the queue still works.
                    await self._queue.pools.note_worker(worker.pool, None)
                    pool.noted_at = time.monotonic()
            while True:
                result = await self._take(pool, worker, poll)
                if result.turns or result.notices or not request.wait:
                    return result
                try:
                    async with asyncio.timeout_at(deadline):
                        await poll.woken.wait()
                except TimeoutError:
                    return result
                if poll.is_over:
                    return result

    async def close(self) -> None:
        """Answer the open polls now, so that their workers go to another replica."""
        self._is_closed = True
        pools = list(self._pools.values())
        for pool in pools:
            pool.upkeep.cancel()
            for poll in pool.polls.values():
                poll.is_over = True
                poll.woken.set()
        await asyncio.gather(*(pool.upkeep for pool in pools), return_exceptions=True)

    @contextlib.contextmanager
    def _opened(self, pool: _Pool, worker: WorkerIdentity, poll: _OpenPoll) -> Iterator[_OpenPoll]:
        pool.polled_at = time.monotonic()
        if poll.request.wait:
            if earlier := pool.polls.pop(worker.name, None):  # A proxy may have kept its connection open.
                earlier.is_over = True
                earlier.woken.set()
            elif len(self) >= self._most:
                raise RelayError("overloaded", "too many workers wait on this replica (--max-streams)")
            pool.polls[worker.name] = poll
        try:
            yield poll
        finally:
            if pool.polls.get(worker.name) is poll:
                del pool.polls[worker.name]
            if poll.room and (poll in pool.watching or poll.woken.is_set()):
                pool.wake_one_with_room()  # There may be a ticket that this poll has not taken.
            pool.watching.discard(poll)

    async def _take(self, pool: _Pool, worker: WorkerIdentity, poll: _OpenPoll) -> PollResult:
        request, turns, seen = poll.request, list[WaitingTurn](), set(poll.request.skip)
        poll.woken.clear()
        pool.watching.add(poll)
        has_unready_ticket = False
        while True:
            room = poll.room - len(turns)
            tickets, notices, cursor = await self._queue.take(
                worker,
                room,
                is_draining=request.draining,
                is_stateless=request.stateless,
                skip=seen,
                claimed=() if poll.has_dropped_claimed else request.claimed,
                cursor=request.cursor,
            )
            poll.has_dropped_claimed = True
            for ticket, turn in zip(tickets, await self._queue.check_all(worker.pool, tickets), strict=True):
                seen.add(ticket.id)
                if turn:
                    turns.append(
                        WaitingTurn(ticket.session, turn, ticket.resume_token, ticket.id, ticket.age)
                    )
                else:
                    has_unready_ticket = True
            is_queue_empty = len(tickets) < room or not room
            if is_queue_empty and not has_unready_ticket:
                pool.watching.discard(poll)
            if is_queue_empty or len(turns) == poll.room:
                break
        return PollResult(turns, notices, cursor)

    def _open_pool(self, name: str) -> _Pool:
        pool = self._pools[name] = _Pool()
        self._queue.subscribe(name, pool.on_message)
        pool.upkeep = asyncio.create_task(self._keep_up(name, pool))
        return pool

    async def _keep_up(self, name: str, pool: _Pool) -> None:
        """Keep the waiting workers alive, and have one look for tickets that no message has announced."""
        try:
            while pool.polls or pool.watching or time.monotonic() < pool.polled_at + _LINGER_SECONDS:
                await asyncio.sleep(self._upkeep_seconds)
                await self._refresh_polls(name, pool)
        finally:
            del self._pools[name]
            self._queue.unsubscribe(name)

    async def _refresh_polls(self, name: str, pool: _Pool) -> None:
        if not pool.wake_one_with_room() and pool.polls:
            next(iter(pool.polls.values())).woken.set()
        for poll in pool.watching:
            poll.woken.set()
        asleep = [
            worker
            for worker, poll in pool.polls.items()
            if not (poll.request.draining or poll.woken.is_set())
        ]
        if asleep:
            with contextlib.suppress(RelayError):
                await self._queue.keep_alive(name, asleep)
