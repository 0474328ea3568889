"""`Worker`: takes a pool's prompts, and runs a function for each."""

import asyncio
import contextlib
import logging
import os
import secrets
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any

from relay.agents.publishing.publisher import Filter, Publisher
from relay.agents.publishing.targets import RedisTarget
from relay.agents.publishing.turn import Overdue
from relay.agents.publishing.waiting import until
from relay.agents.workers.metrics import WorkerMetrics
from relay.agents.workers.prompted import PromptedTurn
from relay.protocol.errors import RelayError
from relay.protocol.names import check_name
from relay.settings import Settings
from relay.store.log import conversations
from relay.store.queue import pools
from relay.store.queue.tickets import Queue, Ticket
from relay.store.redis.address import embedded_url

logger = logging.getLogger("relay.worker")

Answer = Callable[[PromptedTurn], Awaitable[None]]

_ANNOUNCE_SECONDS = 60.0
_RETRY_SECONDS = 0.1
_UNWIND_SECONDS = 3.0
_PROBE_EVERY, _PROBE_SECONDS = 0.25, 0.75


class Worker:
    """Serves the sessions that were made for `agent`, together with any other workers of that name.

    `url` is a Redis URL; without it, RELAY_REDIS or the embedded Redis. `filter` and `settings` are as
    for `Publisher`. A worker serves once.
    """

    def __init__(
        self, agent: str, url: str | None = None, *, filter: Filter | None = None, **settings: Any
    ) -> None:
        self._agent = check_name(agent, "an agent's name")
        self._settings = Settings.from_env(**settings | ({} if url is None else {"redis": url}))
        if self._settings.redis.startswith(("http://", "https://")):
            raise ValueError("a worker takes its prompts from Redis, so it needs a Redis URL, not a relay's")
        redis = self._settings.redis or embedded_url(self._settings)
        self._publisher = Publisher(redis, filter=filter, **settings)
        assert isinstance(self._publisher._target, RedisTarget)
        self._store = self._publisher._target.store
        self._queue = Queue(self._store, self._settings, agent)
        self._metrics = WorkerMetrics(agent, self._settings.max_turns)
        self._turns: dict[str, tuple[Ticket, asyncio.Task[None]]] = {}
        self._due, self._stopping, self._out_of_time = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._told_twice, self._cut_off = asyncio.Event(), asyncio.Event()
        self._trouble: str | None = None
        self._announced_at = -_ANNOUNCE_SECONDS

    def run(self, answer: Answer) -> None:
        """`serve` in an event loop of its own, with SIGTERM, SIGHUP and Ctrl-C calling `stop`."""
        asyncio.run(self._serve_until_signal(answer))

    async def serve(self, answer: Answer) -> None:
        """Call `await answer(turn)` for each prompt, up to `max_turns` at once, until `stop`.

        The turn ends when `answer` returns or raises. It is cancelled if it runs past a limit.
        """
        if self._publisher._closed:
            raise RuntimeError("this worker has stopped; make a new one")
        # Only now, so that children of `fork()` do not pass for one worker.
        self._name = f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(2)}"
        self._publisher._given_name = self._name
        async with self._metrics.served(self._settings):
            watching = asyncio.create_task(self._cut_off_without_redis())
            try:
                async with until(self._cut_off):
                    await self._take_until_stopped(answer)
                    await self._drain()
            finally:
                try:
                    await self._shut()
                finally:
                    if not self._cut_off.is_set():  # otherwise it is closing the connections
                        watching.cancel()
                    await asyncio.wait([watching])

    def stop(self) -> None:
        """Take no more prompts, and give running turns `worker_drain_seconds`. A second call ends them."""
        if self._stopping.is_set():
            self._told_twice.set()
            self._out_of_time.set()
        self._stopping.set()
        self._metrics.draining.set(1)
        self._due.set()

    async def _serve_until_signal(self, answer: Answer) -> None:
        hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup
        for number in (signal.SIGTERM, signal.SIGINT, *hangup):
            asyncio.get_running_loop().add_signal_handler(number, self.stop)
        await self.serve(answer)

    async def _take_until_stopped(self, answer: Answer) -> None:
        self._queue.listen(self._name, self._due.set)
        while not self._stopping.is_set():
            self._due.clear()
            try:
                await self._take_all(answer)
                self._note_redis("")
            except RelayError as error:
                self._note_redis(error.detail)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(self._settings.lease / 12, 1)):
                    await self._due.wait()

    async def _take_all(self, answer: Answer) -> None:
        seen = {ticket.id for ticket, _ in self._turns.values()}
        while ticket := await self._queue.take(self._name, has_room=self._has_room(), skip=seen):
            seen.add(ticket.id)
            # A session whose last turn is still winding down here gets its go when that is done.
            if ticket.session not in self._turns and (turn_id := await self._queue.waiting_turn(ticket)):
                self._turns[ticket.session] = (
                    ticket,
                    asyncio.create_task(self._run(answer, ticket, turn_id)),
                )
        if time.monotonic() > self._announced_at + _ANNOUNCE_SECONDS:
            with contextlib.suppress(RelayError):  # a full Redis refuses this, and the queue still works
                await pools.note_worker(self._store, self._agent)
                self._announced_at = time.monotonic()

    def _has_room(self) -> bool:
        return len(self._turns) < self._settings.max_turns and not self._stopping.is_set()

    def _note_redis(self, trouble: str) -> None:
        if trouble != self._trouble:
            if trouble:
                logger.warning("%s", trouble)
            else:
                logger.info("Taking prompts", extra={"facts": {"agent": self._agent, "worker": self._name}})
        self._trouble = trouble
        self._metrics.redis_up.set(not trouble)

    async def _run(self, answer: Answer, ticket: Ticket, turn_id: int) -> None:
        facts = {"facts": {"session": ticket.session, "turn": turn_id}}
        turn = None
        try:
            params = await conversations.prompt_of(self._store, ticket.session, turn_id)
            turn = PromptedTurn(self._publisher, self._store, ticket.session, params)
            async with self._publisher._open(turn, turn_id):
                self._metrics.waited.observe(ticket.age)
                logger.debug("Took a prompt", extra=facts)
                with self._metrics.running.track_inprogress():
                    await self._supervise(answer, turn, ticket)
        except Overdue as error:
            logger.warning("Ended a turn: %s", error, extra=facts)
        except RelayError as error:
            if turn and turn.id:
                logger.warning(
                    "A turn ended early: %s", error, extra={"facts": {**facts["facts"], "code": error.code}}
                )
            else:  # the ticket stays: only the log can say that it is spent
                await asyncio.sleep(_RETRY_SECONDS)
        except Exception:
            if not (turn and turn.id):  # a turn that had begun has logged it, with the id that readers got
                logger.exception("Cannot take a prompt", extra=facts)
                await self._queue.drop(ticket.id)
        finally:
            del self._turns[ticket.session]
            self._due.set()

    async def _supervise(self, answer: Answer, turn: PromptedTurn, ticket: Ticket) -> None:
        """Run `answer` until it is done, or until something says that it must not go on."""
        seconds = self._settings.max_turn_seconds
        answering = asyncio.ensure_future(answer(turn))
        ignored = asyncio.create_task(self._cancel_is_ignored(turn))
        stopped = asyncio.create_task(self._out_of_time.wait())
        taken_away = turn._outbox.task
        try:
            await self._queue.drop(ticket.id)
            ends: list[asyncio.Future[Any]] = [answering, ignored, stopped, taken_away]
            done, _ = await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (answering, ignored, stopped):
                task.cancel()
            await asyncio.wait([answering], timeout=_UNWIND_SECONDS)
        if answering in done:
            try:
                answering.result()
            except asyncio.CancelledError as error:
                if not turn.cancelled.is_set():  # readers would take it for the user's Stop
                    raise RuntimeError("the function was cancelled, but not its turn") from error
        elif stopped in done:
            raise Overdue("worker_lost", "The worker stopped before the turn ended.")
        elif not done:
            raise Overdue("turn_timeout", f"The turn took more than {seconds:g} seconds.")

    async def _cancel_is_ignored(self, turn: PromptedTurn) -> None:
        await turn.cancelled.wait()
        await asyncio.sleep(self._settings.cancel_timeout)

    async def _drain(self) -> None:
        logger.info("Draining", extra={"facts": {"turns": len(self._turns)}})
        with contextlib.suppress(RelayError):
            await self._queue.leave(self._name)
        if tasks := [task for _, task in self._turns.values()]:
            await asyncio.wait(tasks, timeout=self._settings.worker_drain_seconds)

    async def _cut_off_without_redis(self) -> None:
        """After a second `stop`, endings are worth waiting for only while Redis answers."""
        await self._told_twice.wait()
        with contextlib.suppress(RelayError, TimeoutError):
            async with asyncio.timeout(
                _UNWIND_SECONDS + 1
            ):  # the queue's shard may be the only one that does
                while True:
                    await asyncio.sleep(_PROBE_EVERY)
                    async with asyncio.timeout(_PROBE_SECONDS):
                        await self._queue.leave(self._name)
        logger.warning("Stopping without Redis; running turns end when their leases run out")
        self._cut_off.set()
        await self._store.channels.close()
        await self._store.connections.close()  # so that every call fails at once

    async def _shut(self) -> None:
        self._stopping.set()
        self._out_of_time.set()
        if tasks := [task for _, task in self._turns.values()]:
            async with until(self._cut_off):
                await asyncio.wait(tasks, timeout=2 * _UNWIND_SECONDS)
        for task in tasks:
            task.cancel()
        try:
            # Without Redis there is nothing to wait for: the leases run out, and that ends the turns.
            async with asyncio.timeout(self._settings.redis_timeout), until(self._cut_off):
                await self._publisher.close()
        except (RelayError, TimeoutError) as error:
            logger.warning("Some frames may not be stored: %s", str(error) or "Redis does not answer")
        await asyncio.gather(*tasks, return_exceptions=True)
