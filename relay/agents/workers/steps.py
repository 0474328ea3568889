"""A turn's steps. Each runs until it has finished once, and its result is stored for later workers.

A step finishes in this order: its output is stored, and then its record, which names that output. A worker
that dies in between leaves output that no record names. The next one withdraws it, and runs the step again.
"""

import asyncio
import contextlib
import hashlib
import inspect
import itertools
import json
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

from relay.agents.workers.runner import TurnRunner
from relay.agents.workers.step_output import Path, Scope, StepOutput, Write
from relay.protocol import jsontext
from relay.protocol.errors import RelayError
from relay.protocol.turns import MAX_STEP_BYTES, MAX_STEPS
from relay.protocol.work import Reached, StepRecord

_MAX_NAME_CHARS = 200

_running_step: ContextVar["tuple[TurnSteps, Scope] | None"] = ContextVar("running_step", default=None)


class LeftFunction(BaseException):
    """Raised to leave the worker's function. Like a cancellation, it is not caught by `except Exception`."""


class TurnSteps:
    def __init__(self, runner: TurnRunner) -> None:
        self._runner, records = runner, runner.progress.steps
        self._output = StepOutput(runner.turn, marks_segments=runner.may_retry)
        self._output.has_steps = bool(records)
        self._results = {tuple(each.path): each.result for each in records if each.result is not None}
        self._reached: defaultdict[Path, Reached] = defaultdict(Reached)
        """How far earlier runs have come in each scope."""
        for later in (reached for each in records for reached in each.reached):
            known = self._reached[tuple(later.path)]
            known.steps += later.steps
            known.message_ids += later.message_ids
            known.said = later.said
        self._outside = self._open((), None)
        self._used: set[Path] = set()
        self._running: dict[Path, Scope] = {}
        self._tasks: dict[Path, asyncio.Task[Any] | None] = {}
        """The task of each running step."""
        self._suspending: Counter[Scope] = Counter()
        """The scopes that wait to suspend the turn, with those that they run in."""
        self._is_leaving, self._is_closed = False, False
        self._numbers = itertools.count(1)
        self._storing, self._changed = asyncio.Lock(), asyncio.Event()

    @property
    def scope(self) -> Scope:
        running = _running_step.get()
        return running[1] if running and running[0] is self else self._outside

    @property
    def tracks_output(self) -> bool:
        return self._output.is_tracked

    def key_for(self, *more: object) -> str:
        """A key that is the same in each attempt at this place of this turn, and differs from all others."""
        place = json.dumps([self._runner.session, self._runner.turn.id, self.scope.path, *more])
        return hashlib.sha256(place.encode()).hexdigest()[:32]

    async def write(self, write: Write, content: object) -> None:
        await self._output.write(self.scope, write, content)

    async def release_output(self) -> None:
        await self._output.release(self.scope)

    async def run(self, name: str, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        parent, path = self.scope, self._path_of(name)
        self._used.add(path)
        self._output.has_steps = True
        if not parent.reach(name):
            await self._output.release(parent)
        if (text := self._results.get(path)) is None:
            # A draining worker begins no step beside another, or the turn might never be between steps.
            may_wait = parent is self._outside
            await self._wait_until(
                lambda: not (may_wait and self._runner.should_hand_over and self._is_busy())
            )
            try:
                text = await self._run_once(
                    self._open(path, parent), lambda: _call(function, arguments, keywords)
                )
            except BaseException:
                self._used.remove(path)  # A step that has failed may be tried again under its name.
                raise
            await self._hand_over_if_due()
        return json.loads(text)

    async def suspend(self, requests: list[dict[str, Any]]) -> NoReturn:
        """The steps beside this one finish first, or they would run again."""
        own = Counter(_with_ancestors(self.scope))
        self._suspending += own
        self._changed.set()
        try:
            await self._wait_until(lambda: not self._is_busy())
        finally:
            self._suspending -= own
        self._is_leaving, scopes = True, [self._outside, *self._running.values()]
        try:
            for scope in scopes:
                await self._output.release(scope)
            if self._output.has_steps:
                await self._store(StepRecord(), scopes)
            await self._runner.suspend(requests)
        finally:
            self._stay_unless_released()
        raise LeftFunction

    def close(self) -> None:
        """The function has been left. `asyncio.gather` does not cancel its other steps, so this does."""
        self._is_closed = True
        self._changed.set()
        for task in self._tasks.values():
            if task and not task.cancelling():  # A second cancellation would cut its clean-up short.
                task.cancel()

    def _path_of(self, name: str) -> Path:
        if not (
            isinstance(name, str) and 0 < len(name) <= _MAX_NAME_CHARS and jsontext.well_formed(name) == name
        ):
            raise ValueError(f"a step's name is a str of 1 to {_MAX_NAME_CHARS} characters")
        if (path := (*self.scope.path, name)) in self._used:
            raise ValueError(f"this turn already has a step {name!r}; in a loop, put a number in the name")
        if len(self._used) >= MAX_STEPS:
            raise RelayError("too_large", f"a turn may have {MAX_STEPS} steps")
        return path

    def _open(self, path: Path, parent: Scope | None) -> Scope:
        known = self._reached.get(path) or Reached()
        return Scope(path, parent, set(known.steps), deque(known.said), deque(known.message_ids))

    async def _run_once(self, scope: Scope, call: Callable[[], Any]) -> str:
        self._running[scope.path], token = scope, _running_step.set((self, scope))
        self._tasks[scope.path] = asyncio.current_task()
        try:
            await self._runner.turn.outbox.confirm_claim()  # Another worker may have finished this step.
            text = _as_json(scope.path[-1], await call())
            await self._output.release(scope)
            await self._store(StepRecord(list(scope.path), text), _with_ancestors(scope))
        finally:
            _running_step.reset(token)
            del self._running[scope.path], self._tasks[scope.path]
            self._changed.set()
        self._results[scope.path] = text
        return text

    async def _store(self, record: StepRecord, scopes: Iterable[Scope]) -> None:
        """Records are stored one at a time, since each has only what is new since the one before."""
        async with self._storing:
            with contextlib.ExitStack() as recording:
                for scope in scopes:
                    recording.enter_context(scope.recording(record))
                await self._runner.turn.outbox.flush()
                await self._runner.checkpoint(step=record, number=next(self._numbers))

    def _is_busy(self) -> bool:
        """Whether a step is at work, and not only waiting to suspend the turn."""
        return len(self._running) > len(self._suspending.keys() - {self._outside})

    async def _wait_until(self, is_free: Callable[[], bool]) -> None:
        """This also waits while another task gives the turn up, since raising here could cancel that task."""
        while not self._is_closed and (self._is_leaving or not is_free()):
            self._changed.clear()
            await self._changed.wait()
        if self._is_closed:
            raise asyncio.CancelledError

    async def _hand_over_if_due(self) -> None:
        if self._runner.should_hand_over and not (self._running or self._suspending or self._is_leaving):
            self._is_leaving = True
            try:
                await self._runner.release("hand_over")
            finally:
                self._stay_unless_released()
            raise LeftFunction

    def _stay_unless_released(self) -> None:
        """If giving the turn up has failed or was cancelled, the function may catch that and go on."""
        self._is_leaving = self._runner.turn.has_released_lease
        self._changed.set()


def _with_ancestors(scope: Scope | None) -> Iterator[Scope]:
    while scope:
        yield scope
        scope = scope.parent


async def _call(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """A plain function runs in a thread, since a blocked event loop would lose every turn's lease."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments, **keywords)
    result = await asyncio.to_thread(function, *arguments, **keywords)
    return await result if inspect.isawaitable(result) else result


def _as_json(name: str, result: object) -> str:
    try:
        text = json.dumps(result, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"the result of step {name!r} is not JSON: {error}") from None
    if len(text) > MAX_STEP_BYTES:
        raise RelayError("too_large", f"the result of step {name!r} is over {MAX_STEP_BYTES} bytes as JSON")
    return text
