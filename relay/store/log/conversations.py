"""Opens sessions for reading their folded turns, and folds each turn soon after it has ended."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from functools import partial

from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.errors import RelayError
from relay.protocol.jsontext import dumps
from relay.settings import Settings
from relay.store.jobs import Job, JobTopic
from relay.store.log.filling import fill
from relay.store.log.many_states import ManyStates
from relay.store.log.memory import Budget
from relay.store.log.pager import Pager
from relay.store.log.paths import Paths
from relay.store.log.snapshots import LogReader
from relay.store.log.stored_turns import StoredTurns
from relay.store.log.turn_cache import CachedSession, CachedTurns, TurnCache
from relay.store.log.turn_reader import TurnReader

_FOLDS_AT_ONCE, _MOST_WAITING = 4, 10_000
_COPIES = 3
"""A document's text is in memory as parsed frames, as joined messages and as JSON."""
_UNCOUNTED_BYTES = 256 * 1024


class Conversations:
    def __init__(
        self,
        reader: LogReader,
        states: ManyStates,
        stored: StoredTurns,
        archive_jobs: JobTopic,
        settings: Settings,
    ) -> None:
        self._reader, self._stored, self._archive_jobs = reader, stored, archive_jobs
        self._states = states
        self._cache = TurnCache(settings.max_buffered_bytes // 2)
        self.budget = Budget(settings.max_buffered_bytes // 2)
        """The memory for the long documents that are being made of folded turns.

        This is apart from the readers' budget. A response that has reserved memory here may then wait for the
        readers' budget, and with a single budget it could wait for itself.
        """
        self._ended: dict[str, int] = {}
        """For each session, how many turns have ended and are not yet folded."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._folding = 0

    async def open(self, session: str, *, keeps_turns: bool = True, has_just_ended: bool = False) -> Paths:
        """Unless it `keeps_turns`, the read neither uses this process's cache nor adds to it.

        If the last turn `has_just_ended`, it is not looked for among the stored ones.
        """
        cached = self._cache.get(session) if keeps_turns else CachedSession()
        async with cached.checking:
            turns = cached.turns
            try:
                found, state = await self._states.turns(session, turns.through, turns.forks_bytes)
            except RelayError as error:
                if error.code in ("deleted", "not_found"):
                    self._cache.drop(session)
                raise
            if not found.has_known:
                turns = cached.turns = CachedTurns()
            elif found.trims != turns.trims:
                turns = cached.turns = turns.without_turns()
            turns.advance(found, int(state.tail), state.last_turn)
        unsaved = state.last_turn if has_just_ended or state.open_turn else 0
        reader = TurnReader(self._reader, self._stored, turns, session, found, state.tail, unsaved)
        on_read = partial(self._after_read, session, cached, reader, keeps_turns)
        return Paths(reader, Pager(self._reader, session), session, turns.tree, state.tail, on_read)

    async def archived_turns(self, session: str, tail: int) -> list[FoldedTurn] | None:
        """What `Paths.every_turn` gives, for less CPU, if the bucket has all of a log that ends at `tail`.

        The turns do not say which turn comes before them.
        """
        return await (await self._reader.archived(session)).all_folded(tail)

    def fold_soon(self, session: str, ended: int) -> None:
        """Fold the session's last turns now, so that its next message does not have to wait for that."""
        if len(self._ended) < _MOST_WAITING:
            self._ended[session] = self._ended.get(session, 0) + ended
        if self._folding < _FOLDS_AT_ONCE:
            self._folding += 1
            self._start(self._fold_ended())

    def fill(self, session: str, data: bytes) -> AsyncGenerator[bytes]:
        """The JSON text with its placeholders filled from the log, in slices."""
        return fill(Pager(self._reader, session), data)

    @contextlib.asynccontextmanager
    async def room_for(self, path: Sequence[FoldedTurn]) -> AsyncIterator[None]:
        """Wait until there is memory to make a document of these turns, and keep it for the block."""
        if (size := _COPIES * sum(turn.size for turn in path)) < _UNCOUNTED_BYTES:
            yield
            return
        async with self.budget.reserve(size) as reservation:
            try:
                yield
            finally:
                reservation.resize(0)

    async def encode(
        self, session: str, path: Sequence[FoldedTurn], make: Callable[[], Awaitable[object]]
    ) -> AsyncGenerator[bytes]:
        """The JSON text, in slices, of a document that `make` builds from these turns."""
        async with (
            self.room_for(path),
            contextlib.aclosing(self.fill(session, dumps(await make()))) as slices,
        ):
            async for each in slices:
                yield each

    async def flush(self) -> None:
        """Wait until the turns that have ended are folded and saved."""
        while self._tasks:
            await asyncio.wait(self._tasks)
        await self._stored.flush()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._stored.close()

    async def _fold_ended(self) -> None:
        try:
            while self._ended:
                ended = self._ended.pop(session := next(iter(self._ended)))
                with contextlib.suppress(RelayError):  # The turn is then folded when it is first read.
                    paths = await self.open(session, has_just_ended=True)
                    turn = paths.tree.latest
                    while turn and ended:
                        folded = await paths.turn(turn)
                        await self._complete_parent(paths, folded)
                        turn, ended = folded.previous, ended - (not folded.is_running)
        finally:
            self._folding -= 1

    async def _complete_parent(self, paths: Paths, turn: FoldedTurn) -> None:
        """A stored turn does not say where it ends. Its next turn shows that, unless that is a fork."""
        if (parent_id := paths.tree.parent(turn.id, turn.previous)) not in (0, turn.previous):
            parent = await paths.turn(parent_id)
            if parent.has_start and not parent.has_gap:
                self._stored.save_soon(paths.session, await paths.parent_of(parent_id), parent)

    def _after_read(self, session: str, cached: CachedSession, reader: TurnReader, is_kept: bool) -> None:
        if is_kept:
            self._cache.count(session, cached)
        if reader.lacks_folded_segments and not cached.turns.has_asked_for_folding:
            cached.turns.has_asked_for_folding = True
            self._start(self._ask_for_folding(session))

    async def _ask_for_folding(self, session: str) -> None:
        """Only a replica that owns the bucket may write to it, so this leaves a job."""
        with contextlib.suppress(RelayError):
            await self._archive_jobs.schedule({Job("fold", session): 0}, durable=False)

    def _start(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
