"""Runs the handler of one prompted turn within the turn's limits, and reads the turn's history for it."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, TypeVar

from relay.agents.cancelling import until
from relay.agents.publishing.sender import Sender
from relay.agents.publishing.turn_writer import TurnTimeout, TurnWriter
from relay.agents.workers.files import has_files, inline_files, inline_files_in_turns
from relay.protocol import frames, passed_claims
from relay.protocol.conversation.revisions import revision_frame
from relay.protocol.errors import RelayError
from relay.protocol.options import Config
from relay.protocol.work import Checkpoint, ConversationTurns, History, Progress, Work
from relay.retries import retry

logger = logging.getLogger("relay.worker")

HISTORY_TURNS, HISTORY_CHARS = 50, 100_000
UNWIND_SECONDS = 3.0
_SLOW_READ_SECONDS = 1.0
_RETRIED = "The agent's worker was lost, and another goes on with this answer."
_PARTIAL_HISTORY = "The agent was given only a part of the earlier conversation."

Handler = Callable[["TurnRunner"], Awaitable[None]]
T = TypeVar("T")


class TurnRunner:
    def __init__(
        self,
        sender: Sender,
        work: Work,
        session: str,
        without_slot: Callable[[], AbstractAsyncContextManager[None]],
        draining: asyncio.Event,
    ) -> None:
        self.may_retry = bool(sender.settings.retries)
        self._draining = draining
        self._without_slot, self._has_noticed = without_slot, False
        self.turn = TurnWriter(sender, session)
        self.params: dict[str, Any] = {}
        self.claims: dict[str, Any] = {}
        self.prompt: list[dict[str, Any]] = []
        self.session, self.work = session, work
        self.progress = Progress()
        self._settings = sender.settings
        self._clock = self.turn.outbox.clock
        self._started_at = self._clock.now()

    @property
    def seconds(self) -> float:
        """How long the turn has run, here and on other workers before a suspension. Outages do not count."""
        return self.progress.seconds + self._clock.now() - self._started_at

    @property
    def should_hand_over(self) -> bool:
        return self.may_retry and self._draining.is_set() and not self.turn.cancelled.is_set()

    async def load(self, *, is_resumed: bool) -> None:
        """Read the claimed turn's prompt and, if another worker has had the turn, what it has so far."""
        try:
            self.params = self.turn.outbox.ack.prompt or await self.retry(
                self.work.prompt_of, self.session, self.turn.id
            )
        except RelayError as error:
            if error.code != "turn_ended":
                raise
            raise TurnTimeout("agent_error", "The turn's prompt is no longer in the log.") from None
        self.claims = passed_claims.take_from(self.params)
        self.prompt = self.params["prompt"]
        if is_resumed:
            self.progress = await self.retry(self.work.progress, self.session, self.turn.id)
            self.turn.usage.update(self.progress.usage)
            await self._withdraw_unfinished()
            if self.progress.is_retry:
                notice = frames.notice(_RETRIED, "retried", "info")
                notice["_meta"]["relay"]["attempt"] = self.progress.attempt
                await self.turn.update(notice)

    async def _withdraw_unfinished(self) -> None:
        ranges, shortened = self.progress.unfinished, self.progress.shortened
        revisions: list[dict[str, Any]] = [{"withdrawn": True, "ranges": ranges}] if ranges else []
        revisions += [
            {"messageId": name, "content": [{"type": "text", "text": text}]}
            for name, text in shortened.items()
        ]
        for revision in revisions:
            await self.turn.send_unfiltered(revision_frame(self.session, None, **revision))
        await self.turn.outbox.flush()  # The handler's first act may be to read the turn.

    async def config(self) -> Config:
        return dict((await self.retry(self.work.document, self.session))["config"])

    async def suspend(self, requests: list[dict[str, Any]]) -> None:
        """Suspend the turn. Each request carries the running time and the usage, for the next worker."""
        carried = {
            "seconds": round(self.seconds, 3),
            **({"usage": self.turn.usage} if self.turn.usage else {}),
        }
        for request in requests:
            request["params"].setdefault("_meta", {})["relay"] = carried
        await self.turn.suspend(requests)

    async def checkpoint(self, **more: Any) -> None:
        """Store the usage and the running time for the turn's next worker, with `more` of a `Checkpoint`."""
        usage, seconds = dict(self.turn.usage), round(self.seconds, 3)
        checkpoint = Checkpoint(self.turn.outbox.writer_id, usage, seconds, **more)
        await self.retry(self.work.checkpoint, self.session, self.turn.id, checkpoint)

    async def release(self, how: Literal["hand_over", "retry"]) -> None:
        """Give the turn to another worker."""
        await self.turn.release_lease()
        try:
            await self.checkpoint(release=how)
        except RelayError as error:
            if error.code != "turn_ended":  # A repeat of the release gets that too.
                raise

    async def retry(self, call: Callable[..., Awaitable[T]], *arguments: object) -> T:
        """Retry a call through a failover, as the turn's writes are retried."""
        attempt = functools.partial(retry, lambda: call(*arguments), self._settings.publish_timeout)
        try:
            return await attempt()
        except RelayError as error:
            if error.code != "forbidden":
                raise
        # Redis may have lost the claim. An append then makes it again, or finds that the turn is gone.
        await self.turn.outbox.confirm_claim(asks_anyway=True)
        try:
            return await attempt()
        except RelayError as error:
            if error.code == "forbidden":  # A worker's right to read ends with its turn.
                raise RelayError("turn_ended", error.detail) from None
            raise

    async def read_earlier(self, read: Callable[..., Awaitable[T]], *arguments: object) -> T:
        """Like `retry`, for a read of earlier turns, which may be in a bucket that is down.

        A turn that waits for those gives its slot back meanwhile, so that new chats do not wait behind it.
        """
        reading = asyncio.ensure_future(self.retry(read, *arguments))
        try:
            if not (await asyncio.wait([reading], timeout=_SLOW_READ_SECONDS))[0]:
                async with self._without_slot():
                    await asyncio.wait([reading])
            return reading.result()
        finally:
            reading.cancel()

    async def history(self, max_turns: int, max_chars: int, *, tools: bool = False) -> History:
        read = functools.partial(self.work.history, tools=tools)
        return await self.read_earlier(read, self.session, self.turn.id, max_turns, max_chars)

    async def conversation(self, max_turns: int) -> ConversationTurns:
        await self.turn.outbox.flush()
        found = await self.read_earlier(self.work.conversation, self.session, self.turn.id, max_turns)
        await inline_files_in_turns(self, found.turns)
        return found

    async def notice_partial_history(self) -> None:
        """Tell the turn's readers, once, that the agent has not been given the whole conversation."""
        if not self._has_noticed:
            self._has_noticed = True
            await self.turn.update(frames.notice(_PARTIAL_HISTORY, "partial_history", "info"))

    async def supervise(self, handler: Handler, stop: asyncio.Event) -> None:
        """Run `handler` until it is done, or until the turn must stop.

        The turn must stop when its time is up, when the handler ignores a cancel, when `stop` is set, or when
        the turn is taken away from this worker.
        """
        seconds = self._settings.max_turn_seconds
        handling = asyncio.ensure_future(self._handle(handler))
        ignored = asyncio.create_task(self._cancel_is_ignored())
        stopped = asyncio.create_task(stop.wait())
        taken_away = self.turn.outbox.task
        try:
            ends: list[asyncio.Future[Any]] = [handling, ignored, stopped, taken_away]
            done = await self._clock.first_of(ends, seconds - self.seconds)
        finally:
            if not handling.done():
                handling.add_done_callback(self._log_late_error)
            for task in (handling, ignored, stopped):
                task.cancel()
            await asyncio.wait([handling], timeout=UNWIND_SECONDS)
        # However the function was left, a turn that is released is no longer this worker's.
        if self.turn.has_released_lease:
            if handling.done() and not handling.cancelled():
                handling.exception()
        elif handling in done:
            try:
                handling.result()
            except asyncio.CancelledError as error:
                # Without an error, readers would take this for the user's Stop.
                if not self.turn.cancelled.is_set():
                    raise RuntimeError("the function was cancelled, but not its turn") from error
        elif stopped in done and self.may_retry:
            await self.release("retry")
        elif stopped in done:
            raise TurnTimeout("worker_lost", "The worker stopped before the turn ended.")
        elif not done:
            raise TurnTimeout("turn_timeout", f"The turn took more than {seconds:g} seconds.")

    async def _handle(self, handler: Handler) -> None:
        """The prompt's files are fetched here, so that the turn's limits and a cancel end a wait for them."""
        if has_files(self.session, self.prompt):
            async with until(self.turn.cancelled):
                self.prompt = await inline_files(self, self.prompt, required=True)
            if self.turn.cancelled.is_set():
                return
        await handler(self)

    def _log_late_error(self, handling: asyncio.Future[None]) -> None:
        """Log an error of a cancelled handler, unless the handler only found that its turn was gone."""
        error = None if handling.cancelled() else handling.exception()
        if isinstance(error, BaseExceptionGroup):  # Steps in a task group each find that.
            error = error.split(RelayError)[1]
        if error and not (isinstance(error, RelayError) or self.turn.has_released_lease):
            facts = {"facts": {"session": self.turn.session, "turn": self.turn.id}}
            logger.error("A function failed as it was cancelled", exc_info=error, extra=facts)

    async def _cancel_is_ignored(self) -> None:
        await self.turn.cancelled.wait()
        await asyncio.sleep(self._settings.cancel_timeout)
