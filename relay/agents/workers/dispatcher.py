"""Polls for a pool's waiting turns, and claims and runs each, until it is stopped and has drained."""

import asyncio
import contextlib
import logging
import math
import os
import secrets
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable
from urllib.parse import quote

from relay import tracing
from relay.agents.cancelling import until
from relay.agents.publishing.sender import Filter, Sender
from relay.agents.publishing.turn_writer import TurnTimeout
from relay.agents.workers.metrics import WorkerMetrics
from relay.agents.workers.runner import UNWIND_SECONDS, Handler, TurnRunner
from relay.agents.workers.spans import traced
from relay.agents.workers.transport import WorkTarget, open_transport
from relay.client.http import Token
from relay.metrics_port import serve_metrics
from relay.protocol.errors import RelayError, is_retryable
from relay.protocol.names import check_name
from relay.protocol.options import Offer
from relay.protocol.work import MAX_POLL_SECONDS, Notice, Poll, WaitingTurn, Work, WorkerIdentity
from relay.retries import Backoff
from relay.settings import Settings
from relay.supervisor import Supervisor, Task

logger = logging.getLogger("relay.worker")

_ANNOUNCE_SECONDS = 600.0
_RETRY_SECONDS = 0.1
_CLAIM_SECONDS = 0.25
"""The next poll waits so long for claims, so that it can take their tickets off the queue."""
_PROBE_EVERY, _PROBE_SECONDS = 0.25, 0.75
_MOST_AT_ONCE = 100
_MOST_WITHOUT_SLOTS = 1000
_LEAVING = Poll(room=0, wait=0, draining=True)


class Dispatcher:
    def __init__(
        self,
        agent: str,
        settings: Settings,
        offer: Offer | None,
        filter: Filter | None = None,
        *,
        token: Token = None,
        hosts: bool = False,
        is_stateless: bool = False,
    ) -> None:
        """A worker that `hosts` agents keeps the use of a session between its turns.

        One that `is_stateless` keeps nothing of a session, so any worker of its pool serves that as well.
        """
        self._is_stateless = is_stateless
        self._agent, self._settings = check_name(agent, "an agent's name"), settings
        self._transport = open_transport(settings, token, agent, hosts=hosts)
        self._target = WorkTarget(self._transport)
        self.sender = Sender(settings, self._target, filter)
        self.metrics = WorkerMetrics(agent, settings.max_turns)
        self._turns: dict[str, asyncio.Task[None]] = {}
        self._claims: dict[str, asyncio.Future[None]] = {}
        """By ticket, the claims that are on their way."""
        self._claimed: list[str] = []
        """The tickets that the next poll is to take off the queue."""
        self._deferred: dict[str, str] = {}
        """By session, the ticket of a turn that must wait until the last one has wound down here."""
        self._poll_again, self._polled_room = asyncio.Event(), 0
        self._stopping, self._out_of_time = asyncio.Event(), asyncio.Event()
        self._stopped_twice, self._cut_off = asyncio.Event(), asyncio.Event()
        self._waiting = 0
        """How many of the turns wait for a person."""
        self._without_slots, self._slot_freed = 0, asyncio.Event()
        """How many of the turns wait for old history, or for a slot after that."""
        self._wanting_slots = 0
        self._poll_error: str | None = None
        """Why the last poll failed. It is empty if that worked, and None before the first."""
        self._offer, self._announced_at = offer, -math.inf
        self.on_config: Callable[[str], None] = lambda session: None
        self.on_deleted: Callable[[str], None] = lambda session: None
        self.on_closing: Callable[[], None] = lambda: None
        """Called just before the sender closes, which is the last chance to put a frame in an outbox."""

    @property
    def work(self) -> Work:
        """It can be used once `serve` has begun."""
        return self._target.work

    def announce(self, offer: Offer) -> None:
        self._offer, self._announced_at = offer, -math.inf
        self._poll_again.set()

    async def serve(self, handler: Handler, **tasks: Task) -> None:
        if self.sender.closed:
            raise RuntimeError("this worker has stopped; make a new one")
        # The id is made here and not in `__init__`, so that each child of `fork()` has its own.
        worker_id = f"{quote(socket.gethostname())[:150]}:{os.getpid()}:{secrets.token_hex(16)}"
        self._target.work = self._transport.connect(worker_id)
        self.sender.given_name = WorkerIdentity.parse(self._agent, worker_id).name
        tracing.tracer()
        async with serve_metrics(self._settings, self.metrics.registry, self._why_unready):
            watching = asyncio.create_task(self._cut_off_when_unreachable())
            polling = asyncio.create_task(self._keep_polling(handler))
            polling.add_done_callback(lambda _: self._stopping.set())
            supervisor = Supervisor(self.metrics.task_failures)
            supervisor.start(**self._transport.background_tasks(), **tasks)
            try:
                async with until(self._cut_off):
                    await self._stopping.wait()
                    if polling.done():
                        polling.result()
                    await self._drain()
            finally:
                supervisor.cancel()
                polling.cancel()
                try:
                    async with until(self._cut_off):
                        await supervisor.wait()  # The scheduler gives its jobs back while Redis is connected.
                    await self._shut_down()
                finally:
                    if not self._cut_off.is_set():  # After a cut-off, that task is closing the connections.
                        watching.cancel()
                    await asyncio.wait([watching, polling, *supervisor.tasks])

    def stop(self) -> None:
        if self._stopping.is_set():
            self._stopped_twice.set()
            self._out_of_time.set()
        self._stopping.set()
        self.metrics.draining.set(1)
        self._poll_again.set()

    async def serve_until_signal(self, handler: Handler, **tasks: Task) -> None:
        # Under nohup, SIGHUP is ignored, and it must stay so.
        hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
        for number in (signal.SIGTERM, signal.SIGINT, *hangup):
            asyncio.get_running_loop().add_signal_handler(number, self.stop)
        await self.serve(handler, **tasks)

    def _why_unready(self) -> str:
        """The cause is only in the log, since it may name an address."""
        if self._stopping.is_set():
            return "draining"
        return "" if self._poll_error == "" else "cannot take prompts; the worker's log has the cause"

    async def _keep_polling(self, handler: Handler) -> None:
        """This goes on during a drain, for the notices of the turns that are still running."""
        backoff, cursor = Backoff(_RETRY_SECONDS, min(self._settings.lease / 12, 1)), 0
        while True:
            self._poll_again.clear()
            try:
                async with until(self._poll_again):
                    await self._announce_if_due()
                    cursor = await self._poll(handler, cursor)
            except RelayError as error:
                self._note_poll(error.detail)
                self._announced_at = -math.inf  # Redis may come back without the offer.
                await asyncio.sleep(backoff.fail(time.monotonic()))
            else:
                backoff.succeed()
            if self._claims:
                await asyncio.wait(self._claims.values(), timeout=_CLAIM_SECONDS)

    async def _poll(self, handler: Handler, cursor: int) -> int:
        self._polled_room, claimed = self._room(), self._claimed[-1000:]
        request = Poll(
            room=min(self._polled_room, _MOST_AT_ONCE),
            wait=MAX_POLL_SECONDS if self._poll_error == "" else 0,
            cursor=cursor,
            skip=[*self._claims, *self._deferred.values()][:2000],
            claimed=claimed,
            draining=self._stopping.is_set(),
            stateless=self._is_stateless,
        )
        result = await self.work.poll(request)
        self._claimed = [ticket for ticket in self._claimed if ticket not in claimed]
        self._note_poll("")
        for notice in result.notices:
            self._on_notice(notice)
        for waiting in result.turns:
            if waiting.session_id in self._turns:
                self._deferred[waiting.session_id] = waiting.ticket
            elif self._room():
                self._claims[waiting.ticket] = asyncio.get_running_loop().create_future()
                self._turns[waiting.session_id] = asyncio.create_task(self._run(handler, waiting))
        return result.cursor

    async def _announce_if_due(self) -> None:
        if (offer := self._offer) and time.monotonic() > self._announced_at + _ANNOUNCE_SECONDS:
            try:
                await self.work.announce(offer)
            except RelayError as error:  # A full Redis refuses this, but the queue still works.
                is_quiet = is_retryable(error) or self._poll_error  # The poll reports the same cause.
                logger.log(logging.DEBUG if is_quiet else logging.WARNING, "Cannot announce: %s", error)
            else:
                self._announced_at = time.monotonic() if offer is self._offer else self._announced_at

    def _on_notice(self, notice: Notice) -> None:
        if notice.kind == "config":
            return self.on_config(notice.session_id)
        self._target.notify(notice.session_id)
        if notice.kind == "deleted":
            self.on_deleted(notice.session_id)

    def _room(self) -> int:
        return 0 if self._stopping.is_set() else max(0, self._free_slots() - self._wanting_slots)

    def _free_slots(self) -> int:
        idle = min(self._waiting, self._settings.max_waiting_turns) + min(
            self._without_slots, _MOST_WITHOUT_SLOTS
        )
        return self._settings.max_turns - len(self._turns) + idle

    @contextlib.asynccontextmanager
    async def _without_slot(self) -> AsyncIterator[None]:
        """Free a turn's slot for the block. The turn then waits for a slot again, ahead of new prompts."""
        self._without_slots += 1
        self._poll_again_if_room_is_new()
        try:
            yield
            self._wanting_slots += 1
            try:
                while self._free_slots() < 1 and self._without_slots <= _MOST_WITHOUT_SLOTS:
                    self._slot_freed.clear()
                    await self._slot_freed.wait()
            finally:
                self._wanting_slots -= 1
        finally:
            self._without_slots -= 1

    def _poll_again_if_room_is_new(self) -> None:
        self._slot_freed.set()
        if self._room() and not self._polled_room:
            self._poll_again.set()

    def _count_waiting(self, change: int) -> None:
        self._waiting += change
        self.metrics.waiting.inc(change)
        self._poll_again_if_room_is_new()

    def _note_poll(self, error: str) -> None:
        if error != self._poll_error:
            if error:
                logger.warning("%s", error)
            else:
                facts = {"agent": self._agent, "worker": self.sender.name}
                logger.info("Taking prompts", extra={"facts": facts})
        self._poll_error = error
        self.metrics.redis_up.set(not error)

    async def _run(self, handler: Handler, waiting: WaitingTurn) -> None:
        session = waiting.session_id
        facts = {"facts": {"session": session, "turn": waiting.turn}}
        runner = TurnRunner(self.sender, self.work, session, self._without_slot, self._stopping)
        runner.turn.on_waiting = self._count_waiting
        try:
            with contextlib.ExitStack() as spans:  # The spans start after the claim, and see the ending.
                async with runner.turn.open(waiting.turn, waiting.resume_token):
                    self._claimed.append(waiting.ticket)
                    self._claims.pop(waiting.ticket).set_result(None)
                    await runner.load(is_resumed=bool(waiting.resume_token))
                    spans.enter_context(traced(runner, self._agent, waiting.waited))
                    self.metrics.waited.observe(waiting.waited)
                    logger.debug("Took a prompt", extra=facts)
                    with self.metrics.running.track_inprogress():
                        await runner.supervise(handler, self._out_of_time)
        except TurnTimeout as error:
            logger.warning("Ended a turn: %s", error, extra=facts)
        except RelayError as error:
            if runner.turn.id:
                logger.warning(
                    "A turn ended early: %s", error, extra={"facts": {**facts["facts"], "code": error.code}}
                )
            else:  # The ticket is kept, because only the log can say that it is no longer needed.
                await asyncio.sleep(_RETRY_SECONDS)
        except Exception:
            # A turn that had begun has already logged the error, with the id that readers got.
            if not runner.turn.id:
                logger.exception("Cannot take a prompt", extra=facts)
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            del self._turns[session]
            if claim := self._claims.pop(waiting.ticket, None):
                claim.set_result(None)
            if self._deferred.pop(session, None) or claim:
                self._poll_again.set()
            self._poll_again_if_room_is_new()

    async def _drain(self) -> None:
        logger.info("Draining", extra={"facts": {"turns": len(self._turns)}})
        with contextlib.suppress(RelayError):
            await self.work.poll(_LEAVING)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._drain_seconds()):
                if tasks := list(self._turns.values()):
                    await asyncio.wait(tasks)
                # In an outage, a turn that has failed leaves its last frames behind in its outbox.
                async with until(self._out_of_time):
                    await self.sender.drain()

    def _drain_seconds(self) -> float:
        """By default, long enough for a turn that has just begun to reach its limit and store its ending."""
        settings = self._settings
        if settings.worker_drain_seconds is not None:
            return settings.worker_drain_seconds
        return settings.max_turn_seconds + UNWIND_SECONDS + settings.redis_timeout

    async def _cut_off_when_unreachable(self) -> None:
        """After a second `stop`, wait for the turns' endings only while Redis or the relay answers."""
        await self._stopped_twice.wait()
        with contextlib.suppress(RelayError, TimeoutError):
            # The wait is limited, since the queue's shard may be the only one that answers.
            async with asyncio.timeout(UNWIND_SECONDS + 1):
                while True:
                    await asyncio.sleep(_PROBE_EVERY)
                    async with asyncio.timeout(_PROBE_SECONDS):
                        await self.work.poll(_LEAVING)
        peer = "the relay" if self._settings.url else "Redis"
        logger.warning("Stopping without %s; running turns end when their leases run out", peer)
        self._cut_off.set()
        await self._transport.disconnect()

    async def _shut_down(self) -> None:
        self._stopping.set()
        self._out_of_time.set()
        if tasks := list(self._turns.values()):
            async with until(self._cut_off):
                await asyncio.wait(tasks, timeout=2 * UNWIND_SECONDS)
        for task in tasks:
            task.cancel()
        self.on_closing()
        try:
            # Without Redis there is nothing to wait for: the leases run out, and that ends the turns.
            async with asyncio.timeout(self._settings.redis_timeout), until(self._cut_off):
                await self.sender.close()
        except (RelayError, TimeoutError) as error:
            logger.warning("Some frames may not be stored: %s", str(error) or "there is no answer")
        await asyncio.gather(*tasks, return_exceptions=True)
