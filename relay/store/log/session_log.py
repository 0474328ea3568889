"""`SessionLog`: every way to write to a session and to read it."""

from collections.abc import Callable, Sequence

import msgspec

from relay.pacing import paced
from relay.protocol import feedback, jsontext, passed_claims, turns
from relay.protocol.errors import RelayError
from relay.protocol.notes import TOKENS
from relay.protocol.offsets import Position, decode_position
from relay.protocol.reads.entries import Batch, Entry, Session
from relay.protocol.sub_agents import SubAgentCache, SubAgents, announced_by
from relay.protocol.turns import MarkedFrame
from relay.protocol.work import Checkpoint, Progress, StepRecord, WorkerIdentity
from relay.protocol.writes.appends import Ack, Writer
from relay.settings import Settings, milliseconds
from relay.store.bucket.cache import SegmentCache
from relay.store.events import Action
from relay.store.install.install import Install
from relay.store.jobs import JobTopic
from relay.store.log import operations
from relay.store.log.conversations import Conversations
from relay.store.log.many_states import ManyStates
from relay.store.log.operations import Operation
from relay.store.log.pager import Pager
from relay.store.log.paths import Paths
from relay.store.log.reader_notes import ReaderNotes
from relay.store.log.refusals import refusal
from relay.store.log.snapshots import LogReader
from relay.store.log.stored_turns import StoredTurns
from relay.store.log.tails import read_tails
from relay.store.log.writing import FOREVER_MS, IdempotencyKey, LogWriter
from relay.store.redis import scripts
from relay.store.redis.channels import Channels
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys

_SET_CONTEXT = scripts.load("log.context", "allow-oom")
_STEPS_AT_ONCE = 100

Actions = Sequence[Action]


class LiveMessage(msgspec.Struct, gc=False):
    batch: Batch
    due_in: float | None
    """The seconds until the open turn may be ended for its writer."""


class SessionLog:
    """A write stores all or nothing, together with its `actions`. A refused write raises RelayError."""

    def __init__(
        self,
        connections: Connections,
        keys: Keys,
        channels: Channels,
        install: Install,
        writer: LogWriter,
        cache: SegmentCache,
        archive_jobs: JobTopic,
        settings: Settings,
        *,
        folds_turns: bool,
    ) -> None:
        """A process that `folds_turns` does so for each turn whose ending it stores."""
        self._folds_turns = folds_turns
        self._connections, self._keys, self._channels, self._writer = connections, keys, channels, writer
        self._reader = LogReader(connections, keys, install, cache, self.settle, settings)
        self.budget = self._reader.budget
        """The memory for what readers have yet to take."""
        self._many_states = ManyStates(connections, keys, self._reader)
        self._sub_agents = SubAgentCache()
        self.reader_notes = ReaderNotes(connections, keys)
        self.conversations = Conversations(
            self._reader, self._many_states, StoredTurns(connections, keys), archive_jobs, settings
        )

    # Writing

    async def append(
        self,
        session: str,
        frames: Sequence[MarkedFrame],
        *,
        turn: int | None = None,
        writer: Writer | None = None,
        idempotency: IdempotencyKey | None = None,
        records_only: bool = False,
        worker: WorkerIdentity | None = None,
        actions: Actions = (),
    ) -> Ack:
        """Store a writer's frames, making the session if need be. With `turn`, only while that is open.

        With `records_only`, a prompt, cancel or answer that another writer would act on gets `forbidden`.
        A `worker` has only the rights of its claims, and makes no session.
        """
        if writer and writer.leaving:
            return await self._write(session, operations.Leave(writer.id, worker))
        known = self._sub_agents.get(session)
        while True:  # Another process may have stored an announcement. The script then says what it has.
            operation, batch, now_known = operations.Append(turn, writer, records_only, worker), frames, known
            if known or any(map(announced_by, frames)):
                operation.sub_agents_seen = (sub_agents := SubAgents(known)).version
                batch = await paced(sub_agents.attribute_all(frames))
                if (now_known := sub_agents.known) != known:
                    operation.sub_agents = now_known, sub_agents.version
            result = await self._writer.run(session, operation, batch, idempotency, actions)
            if result.refused != "sub_agents":
                if frames and (now_known or self._sub_agents.get(session)):
                    self._sub_agents.put(session, known if result.refused else now_known)
                return self._ack(session, batch, result)
            if result.detail == known:
                raise refusal("changed", session)
            known = result.detail

    async def create(
        self,
        session: str,
        agent: str | None,
        fields: dict[str, str] | None = None,
        actions: Actions = (),
        *,
        lists_later: bool = False,
    ) -> None:
        """The list has the session when this returns. If it `lists_later`, that is so after `update_list`."""
        await self._write(session, operations.Create(agent, fields or {}, lists_later), actions=actions)

    async def update_list(self) -> None:
        """Bring the list of sessions up to date with this process's writes. Never raises."""
        await self._writer.update_list()

    async def import_turns(
        self,
        session: str,
        agent: str,
        frames: Sequence[MarkedFrame],
        fields: dict[str, str],
        digest: str,
        actions: Actions = (),
    ) -> None:
        """Store whole turns in a session that has none. A repeat, with the same `digest`, changes nothing."""
        operation = operations.Import(agent, fields, digest)
        result = await self._writer.run(session, operation, frames, actions=actions)
        if result.refused not in ("", "repeated"):
            raise refusal(result.refused, session, result.detail)
        if self._folds_turns and not result.refused:
            self.conversations.fold_soon(session, sum(frame.mark == turns.END for frame in frames))

    async def change_pool(self, session: str, agent: str, tail: int, actions: Actions = ()) -> None:
        """A turn that waits for the old pool is cancelled. Refused if the log no longer ends at `tail`."""
        await self._write(session, operations.ChangePool(agent, tail), actions=actions)

    async def update(
        self, session: str, fields: dict[str, str], expected: dict[str, str], actions: Actions = ()
    ) -> bool:
        """Set fields of the session's document. Returns False, and sets none, unless `expected` matches."""
        result = await self._writer.run(session, operations.Update(fields, expected), actions=actions)
        if result.refused not in ("", "changed"):
            raise refusal(result.refused, session, result.detail)
        return not result.refused

    async def prompt(
        self,
        session: str,
        frame: MarkedFrame,
        queue_seconds: float,
        idempotency: IdempotencyKey | None = None,
        actions: Actions = (),
        claims: str | None = None,
    ) -> Ack:
        """Start a turn that waits up to `queue_seconds` for a worker."""
        operation = operations.Prompt(milliseconds(queue_seconds), claims=claims)
        return await self._write(session, operation, [frame], idempotency, actions)

    async def replay_prompt(
        self, session: str, frame: MarkedFrame, idempotency: IdempotencyKey | None
    ) -> Ack:
        """The result of an earlier prompt with that key. This never stores the prompt.

        If there was no such prompt, this raises the refusal that a prompt would get, or else `turn_running`.
        """
        return await self._write(session, operations.Prompt(0, replay_only=True), [frame], idempotency)

    async def enqueue(
        self,
        session: str,
        frame: MarkedFrame,
        cancel: MarkedFrame | None,
        queue_seconds: float,
        idempotency: IdempotencyKey | None = None,
        actions: Actions = (),
        claims: str | None = None,
    ) -> Ack:
        """Queue a prompt behind the open turn. With a `cancel`, it goes before the prompts that have none."""
        frames = [frame, cancel] if cancel else [frame]
        return await self._write(
            session, operations.Enqueue(milliseconds(queue_seconds), claims), frames, idempotency, actions
        )

    async def unqueue(self, session: str, prompt: str, actions: Actions = ()) -> None:
        await self._write(session, operations.Unqueue(prompt), actions=actions)

    async def start_queued(self, session: str, prompt: str) -> Ack:
        """Start the turn of the first queued prompt, which must be this one."""
        operation, keys = operations.StartQueued(prompt), self._keys.session(session)
        result = await self._writer.run(session, operation)
        if result.refused != "needs_frame":
            return self._ack(session, (), result)
        command = ("HGET", keys.state, f"q:{prompt}")
        [data] = await self._connections.call("read", keys.slot, command, size=int(result.detail))
        if data is None:
            raise refusal("not_queued", session)
        return await self._write(session, operation, [MarkedFrame(data, turns.PROMPT)])

    async def cancel(self, session: str, frame: MarkedFrame, turn: int | None, actions: Actions = ()) -> Ack:
        """Cancel that turn, or whichever is open."""
        return await self._write(session, operations.Cancel(turn), [frame], actions=actions)

    async def reply(self, session: str, frame: MarkedFrame, turn: int | None, actions: Actions = ()) -> Ack:
        """Answer a request that is still pending."""
        answer = MarkedFrame(frame.data, turns.ANSWER, frame.key)
        return await self._write(session, operations.Reply(turn), [answer], actions=actions)

    async def checkpoint(self, session: str, turn: int, worker: WorkerIdentity, given: Checkpoint) -> None:
        operation = operations.Checkpoint(
            turn,
            worker,
            given.writer,
            msgspec.json.encode(Progress(usage=given.usage, seconds=given.seconds)).decode(),
            given.number,
            [given.usage.get(name, 0) for name in TOKENS] if given.usage else None,
            msgspec.json.encode(given.step).decode() if given.step else None,
            "drain_timeout" if given.release == "retry" else given.release,
        )
        await self._write(session, operation)

    async def rate(
        self,
        session: str,
        turn: int,
        subject: str | None,
        rating: feedback.Rating | None,
        comment: str | None = None,
        actions: Actions = (),
    ) -> None:
        """Without a `rating`, the subject's feedback is taken back. The caller has checked the turn."""
        line = feedback.start_of_line(subject, rating, comment) if rating else None
        operation = operations.Rate(turn, feedback.start_of_line(subject), subject, rating, line)
        await self._write(session, operation, actions=actions)

    async def close(self, session: str, actions: Actions = ()) -> Ack:
        return await self._write(session, operations.Close(), actions=actions)

    async def delete(self, session: str, actions: Actions = (), *, deleted_ms: int | None = None) -> None:
        """`deleted_ms` is the time of an earlier delete, for a session that a backup has brought back."""
        await self._write(session, operations.Delete(deleted_ms), actions=actions)

    async def settle(self, session: str) -> None:
        """End an overdue turn, migrate an older format, and rebuild a state that Redis has evicted."""
        await self._write(session, operations.Settle())

    async def set_agent_context(self, session: str, context: bytes) -> None:
        """Store a worker's note of where its agent keeps the conversation. It is removed with the session."""
        keys = self._keys.session(session)
        await self._connections.call("read", keys.slot, ("EVALSHA", _SET_CONTEXT, 1, keys.state, context))

    def send_gathered(self) -> None:
        """Under load, a write waits a moment for others. A caller that has made all of its own ends that."""
        self._connections.send_gathered()

    def stop_ending_overdue_turns(self) -> None:
        self._writer.is_draining = True

    # Reading

    async def state(self, session: str) -> Session:
        """The session now, with its details and pending requests, and without its last ending."""
        return await self._reader.state(session)

    async def states(self, sessions: Sequence[str]) -> dict[str, Session | RelayError]:
        """What `state` would return or raise for each session, at a fraction of the cost."""
        return await self._many_states.read(sessions)

    async def fields_of(self, sessions: Sequence[str], names: Sequence[str]) -> list[list[bytes | None]]:
        return await self._many_states.fields(sessions, names)

    async def summary(self, session: str, *, request_key: str = "") -> Session:
        """Like `state`, but without the pending requests, which can be many.

        With `request_key`, the result has that one request, if it is pending.
        """
        if request_key:
            return await self._reader.state(session, request_key)
        if isinstance(state := (await self.summaries([session]))[session], RelayError):
            raise state
        return state

    async def summaries(self, sessions: Sequence[str]) -> dict[str, Session | RelayError]:
        return await self._many_states.read(sessions, pending=False)

    async def checkpointed(self, session: str) -> Progress:
        """What the open turn's checkpoints have stored, and which attempt it is at."""
        carried, count, attempt, retried = await self._fields(
            session, "carried", "steps", "attempt", "retried"
        )
        found = msgspec.json.decode(carried or b"{}", type=Progress)
        found.attempt, found.is_retry = int(attempt or 1), retried is not None
        names = [f"s:{number + 1}" for number in range(int(count or 0))]
        for start in range(0, len(names), _STEPS_AT_ONCE):
            records = await self._fields(session, *names[start : start + _STEPS_AT_ONCE])
            found.steps += [msgspec.json.decode(each, type=StepRecord) for each in records if each]
        return found

    async def feedback_on(self, session: str, turn_ids: Sequence[int]) -> list[feedback.Feedback]:
        texts = await self._fields(session, *map(feedback.field_of, turn_ids)) if turn_ids else []
        rated = zip(turn_ids, texts, strict=True)
        return [each for turn, text in rated if text for each in feedback.parse(turn, text)]

    async def created_of(self, session: str) -> int:
        """When the session was made, even if it is still being loaded. 0 if it is gone."""
        return int((await self._fields(session, "created"))[0] or 0)

    async def copy_digest(self, session: str) -> str:
        """The hash of what a session was copied or imported from, if it was."""
        return ((await self._fields(session, "imported"))[0] or b"").decode()

    async def agent_context(self, session: str) -> bytes | None:
        return (await self._fields(session, "context"))[0]

    async def claims_of(self, session: str, turn: int) -> bytes | None:
        """The claims that came with the turn's prompt, while that turn is open."""
        last_turn, claims = await self._fields(session, "turn", "claims")
        return claims if int(last_turn or 0) == turn else None

    async def require_held(self, session: str, worker: WorkerIdentity) -> None:
        """Raises `forbidden` unless the worker holds the session's turn, or hosts its agent."""
        pool, digest, holder, hosts = await self._fields(session, "agent", "worker", "holder", "hosts")
        if (pool, digest) != (worker.pool.encode(), worker.digest.encode()) or not (holder or hosts):
            raise refusal("not_held", session)

    async def pool_of(self, session: str) -> str | None:
        """A deleted session has its pool too, for as long as it has a tombstone."""
        [pool] = await self._fields(session, "agent")
        return pool.decode() if pool else None

    def pager(self, session: str, *, recent: bool = False) -> Pager:
        return Pager(self._reader, session, recent=recent)

    async def paths(self, session: str) -> Paths:
        return await self.conversations.open(session)

    async def has_entries_after(self, cursors: Sequence[tuple[str, Position]]) -> list[bool]:
        return await self._reader.has_entries_after(cursors)

    async def tails(self, sessions: Sequence[str]) -> list[Session | None]:
        """The sessions must be of one shard. `read_tails` says what is found."""
        return await read_tails(self._connections, self._keys, sessions)

    async def has_logs(self, sessions: Sequence[str]) -> list[bool]:
        return await self._reader.has_logs(sessions)

    # Following

    def subscribe(self, session: str, listener: Callable[[LiveMessage | None], None]) -> None:
        """Call the listener with each new batch. None says that there may be news, which only the log has."""
        self._channels.subscribe(self._keys.session(session).live, lambda data: listener(_parse_live(data)))

    def unsubscribe(self, session: str) -> None:
        self._channels.unsubscribe(self._keys.session(session).live)

    def subscribe_as_holder(self, session: str, listener: Callable[[], None]) -> None:
        """Call the listener when there may be a cancel or an answer for the holder of the session's lease."""
        self._channels.subscribe(self._keys.session(session).writer, lambda _: listener())

    def unsubscribe_as_holder(self, session: str) -> None:
        self._channels.unsubscribe(self._keys.session(session).writer)

    def shard_of(self, session: str) -> object:
        """Sessions with equal results are on one Redis primary, and so are up or down together."""
        return self._connections.node(self._keys.session(session).slot)

    def may_have_lost_writes(self, seconds: float) -> bool:
        """Whether a connection was lost, or a primary was replaced, that recently."""
        return self._connections.troubled_within(seconds)

    def on_possible_loss(self, listener: Callable[[], None]) -> None:
        self._connections.on_possible_loss.append(listener)

    async def _fields(self, session: str, *names: str) -> list[bytes | None]:
        keys = self._keys.session(session)
        return list((await self._connections.call("read", keys.slot, ("HMGET", keys.state, *names)))[0])

    async def _write(
        self,
        session: str,
        operation: Operation,
        frames: Sequence[MarkedFrame] = (),
        idempotency: IdempotencyKey | None = None,
        actions: Actions = (),
    ) -> Ack:
        return self._ack(
            session, frames, await self._writer.run(session, operation, frames, idempotency, actions)
        )

    def _ack(self, session: str, frames: Sequence[MarkedFrame], result: operations.Result) -> Ack:
        if result.refused == "behind":
            return Ack(expected=int(result.detail))
        if result.refused:
            raise refusal(result.refused, session, result.detail)
        if self._folds_turns and frames and frames[-1].mark == turns.END and not result.replayed:
            self.conversations.fold_soon(session, sum(frame.mark == turns.END for frame in frames))
        ack = Ack(
            result.offset,
            result.turn,
            result.cancelled,
            result.prompt,
            result.replies,
            result.received,
            result.after,
            result.replayed,
            result.queued,
            (result.retention_ms or FOREVER_MS) / 1000,
        )
        if result.prompt_frame:
            params = jsontext.loads(result.prompt_frame).get("params")
            ack.prompt = passed_claims.with_claims(params, result.claims)
        return ack


def _parse_live(message: bytes) -> LiveMessage | None:
    """Parse a line `PREV DUE_MS` and a line `OFFSET TURN MARK FRAME` for each entry. None if empty."""
    head, *lines = message.split(b"\n")
    if not lines:
        return None
    prev_text, due_ms = head.split(b" ")
    prev, entries = decode_position(prev_text), list[Entry]()
    for line in lines:
        offset, turn, mark, frame = line.split(b" ", 3)
        entry = Entry(int(offset), frame, int(turn), mark)
        if mark == turns.PROMPT:
            entry.prev = entries[-1].position if entries else prev
        entries.append(entry)
    return LiveMessage(Batch(prev, entries), None if due_ms == b"-" else int(due_ms) / 1000)
