"""`WorkService`: all that one worker can do, on the store. `Work` in protocol/work.py describes each method.

A replica makes one for each request of a worker, and a worker with a Redis URL makes one in its own process.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Sequence
from typing import Any

import msgspec

from relay.dialects.ag_ui.for_endpoint import thread_for_endpoint
from relay.dialects.ai_sdk.for_endpoint import chat_for_endpoint
from relay.pacing import paced
from relay.protocol import frames, jsontext, passed_claims, turns
from relay.protocol.conversation.progress import TurnProgress
from relay.protocol.conversation.unfinished import find_unfinished
from relay.protocol.errors import RelayError
from relay.protocol.files import FileContent
from relay.protocol.offsets import Position
from relay.protocol.options import Config, Offer, Value
from relay.protocol.reads.entries import Details, Entry
from relay.protocol.turns import MarkedFrame
from relay.protocol.work import (
    AgentContext,
    AgUiThread,
    AiSdkChat,
    Checkpoint,
    ConversationTurns,
    History,
    Poll,
    PollResult,
    Progress,
    SessionStatus,
    WorkerIdentity,
)
from relay.protocol.writes import patches
from relay.protocol.writes.appends import Ack, Writer
from relay.services.ai_sdk_answers import from_message_start
from relay.services.documents import session_document, turns_document
from relay.services.history import left_out, load_json, read_history
from relay.services.polls import Polls
from relay.store import Pager, Paths, Store, StoredFile, no_such_file, refusal


class WorkService:
    def __init__(self, store: Store, polls: Polls, worker: WorkerIdentity) -> None:
        self._store, self._log, self._polls, self._worker = store, store.log, polls, worker

    async def poll(self, request: Poll) -> PollResult:
        return await self._polls.poll(self._worker, request)

    async def announce(self, offer: Offer) -> None:
        await self._store.queue.pools.note_worker(self._worker.pool, offer)

    def append(
        self, session: str, frames: Sequence[MarkedFrame], *, turn: int | None, writer: Writer
    ) -> Awaitable[Ack]:
        """The script checks the worker's rights, in the step that stores the frames."""
        return self._log.append(
            session, frames, turn=turn, writer=writer, records_only=True, worker=self._worker
        )

    async def look_up(self, sessions: Sequence[str]) -> list[SessionStatus]:
        return await asyncio.gather(*map(self._status, sessions))

    async def document(self, session: str) -> dict[str, Any]:
        await self._log.require_held(session, self._worker)
        document = session_document(session, await self._log.state(session))
        return document | {"pending": [jsontext.loads(bytes(each)) for each in document["pending"]]}

    async def amend_config(self, session: str, as_read: Config, changes: dict[str, Value | None]) -> None:
        await self._log.require_held(session, self._worker)
        details = (await self._log.summary(session)).details
        if _config_in(details) == as_read:
            patch = {"config": jsontext.raw(changes)}
            await self._log.update(
                session, patches.patched(details, patch), patches.merged_into(details, patch)
            )

    async def agent_context(self, session: str) -> AgentContext | None:
        await self._log.require_held(session, self._worker)
        text = await self._log.agent_context(session)
        return msgspec.json.decode(text, type=AgentContext) if text else None

    async def set_agent_context(self, session: str, context: AgentContext) -> None:
        await self._log.require_held(session, self._worker)
        await self._log.set_agent_context(session, msgspec.json.encode(context))

    async def file(self, session: str, file_id: str) -> FileContent:
        file = await self.find_file(session, file_id)
        return FileContent(file.media_type, b"".join([part async for part in self._store.files.read(file)]))

    async def find_file(self, session: str, file_id: str) -> StoredFile:
        """For a replica, which sends the file on a part at a time."""
        await self._log.require_held(session, self._worker)
        if (file := await self._store.files.find(session, file_id)) is None:
            raise no_such_file(session)
        return file

    async def answer_after(self, session: str, key: str, after: int) -> bytes | int | None:
        pager = await self._pager(session)
        cursor: Position = after
        while (page := await pager.read(cursor, whole=True)).entries:
            for entry in page.entries:
                if entry.mark == turns.ANSWER and frames.request_key(entry.frame) == key:
                    return entry.frame
                if _closes_question(entry, key):
                    return None
            cursor = page.entries[-1].position
        is_open = not page.session.closed and key in map(frames.request_key, page.session.pending)
        return int(cursor) if is_open else None

    async def prompt_of(self, session: str, turn: int) -> dict[str, Any]:
        params = await (await self._pager(session)).prompt_of(turn)
        return passed_claims.with_claims(params, await self._log.claims_of(session, turn))

    async def cancel_of(self, session: str, turn: int) -> dict[str, Any] | None:
        return await (await self._pager(session)).cancel_of(turn)

    async def progress(self, session: str, turn: int) -> Progress:
        folded, logged = await (await self._paths(session, turn)).turn(turn), TurnProgress()
        logged.add(folded.entries)
        found = await self._log.checkpointed(session)
        found.answers, found.answered_by, found.decisions = (
            logged.answers,
            logged.answered_by,
            logged.decisions,
        )
        # Both only grow, so the larger is the later of the last checkpoint's and the last suspension's.
        found.usage = logged.usage | {
            name: max(n, logged.usage.get(name, 0)) for name, n in found.usage.items()
        }
        found.seconds = max(found.seconds, logged.seconds)
        if found.attempt > 1 or found.steps:
            kept = {segment for step in found.steps for segment in step.segments}
            found.unfinished, found.shortened = await paced(find_unfinished(folded, kept))
        return found

    async def checkpoint(self, session: str, turn: int, checkpoint: Checkpoint) -> None:
        await self._log.checkpoint(session, turn, self._worker, checkpoint)

    async def history(
        self, session: str, turn: int, max_turns: int, max_chars: int, *, tools: bool
    ) -> History:
        paths = await self._paths(session, turn)
        return await read_history(
            self._store, paths, await paths.before(turn, max_turns), max_chars, tools=tools
        )

    async def conversation(self, session: str, turn: int, max_turns: int) -> ConversationTurns:
        return msgspec.convert(
            await load_json(await self.conversation_json(session, turn, max_turns)), ConversationTurns
        )

    async def conversation_json(self, session: str, turn: int, max_turns: int) -> AsyncGenerator[bytes]:
        """A replica sends this on as it comes, since it has every attachment."""
        paths = await self._paths(session, turn)
        path = await paths.through(turn, max_turns)

        async def make() -> ConversationTurns:
            return ConversationTurns((await turns_document(paths, path))["turns"], *left_out(paths, path))

        return self._log.conversations.encode(session, path, make)

    async def ag_ui_thread(self, session: str, turn: int, max_turns: int) -> AgUiThread:
        return msgspec.convert(
            await load_json(await self.ag_ui_thread_json(session, turn, max_turns)), AgUiThread
        )

    async def ag_ui_thread_json(self, session: str, turn: int, max_turns: int) -> AsyncGenerator[bytes]:
        paths = await self._paths(session, turn)
        path = await paths.through(turn)  # The state is the whole path's, however few turns are asked for.
        is_cut = left_out(paths, path)[1]
        thread = thread_for_endpoint(path, max_turns, is_cut=is_cut, has_forks=paths.tree.has_forks)
        return self._log.conversations.encode(session, path, lambda: paced(thread))

    async def ai_sdk_chat(self, session: str, turn: int, max_turns: int) -> AiSdkChat:
        return msgspec.convert(
            await load_json(await self.ai_sdk_chat_json(session, turn, max_turns)), AiSdkChat
        )

    async def ai_sdk_chat_json(self, session: str, turn: int, max_turns: int) -> AsyncGenerator[bytes]:
        paths = await self._paths(session, turn)
        path = await from_message_start(paths, await paths.through(turn, max_turns))
        has_earlier, is_cut = left_out(paths, path)
        chat = chat_for_endpoint(session, path, has_earlier=has_earlier, is_cut=is_cut)
        return self._log.conversations.encode(session, path, lambda: paced(chat))

    async def turns_between(self, session: str, earlier: int, turn: int, max_turns: int) -> int | None:
        paths = await self._paths(session, turn)
        if not paths.tree.descends(turn, earlier):
            return None
        if await paths.parent_of(turn) == earlier:
            return 0
        return sum(each.id > earlier for each in await paths.before(turn, max_turns))

    async def _pager(self, session: str) -> Pager:
        await self._log.require_held(session, self._worker)
        return self._log.pager(session)

    async def _paths(self, session: str, turn: int) -> Paths:
        await self._log.require_held(session, self._worker)
        paths = await self._log.paths(session)
        if turn != paths.tree.latest and not await paths.has_turn(turn):
            raise refusal("unknown_turn", session, str(turn))
        return paths

    async def _status(self, session: str) -> SessionStatus:
        if await self._log.pool_of(session) != self._worker.pool:
            deleted_ms = await self._store.archive.deleted_ms(session, self._worker.pool)
            return SessionStatus(session, "unknown", deleted_ms=deleted_ms)
        try:
            state = await self._log.summary(session)
        except RelayError as error:
            if error.code not in ("deleted", "not_found"):
                raise
            return SessionStatus(session, "deleted" if error.code == "deleted" else "unknown")
        return SessionStatus(session, "exists", state.details.created, state.expires_ms)


def _config_in(details: Details) -> Config:
    return msgspec.json.decode(details.config, type=dict[str, Value])


def _closes_question(entry: Entry, key: str) -> bool:
    """Whether an entry ends the question unanswered. The log lets any writer answer what is not pending."""
    if entry.mark == turns.ASK:
        return frames.request_key(entry.frame) == key
    if entry.mark == turns.OTHER:  # An ending between turns has this mark, and closes all questions too.
        return frames.parse_stored(entry.frame).mark == turns.END
    return entry.mark == turns.END
