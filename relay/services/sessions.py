"""`SessionService`: all that a client can do to a session, through any dialect's routes or a command."""

import asyncio
import contextlib
import random
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from typing import Protocol

from msgspec import Raw

from relay import tracing
from relay.protocol import frames, jsontext, turns
from relay.protocol.errors import RelayError
from relay.protocol.feedback import MAX_COMMENT_CHARS, Rating
from relay.protocol.names import check_name
from relay.protocol.reads.entries import Details, Session
from relay.protocol.turns import MAX_QUEUED, MarkedFrame, Phase
from relay.protocol.writes import patches
from relay.protocol.writes.appends import Ack, Writer
from relay.protocol.writes.client_frames import ClientFrames, IfRunning, check_reply
from relay.protocol.writes.imports import PreparedImport
from relay.services import audit, exports, grants
from relay.services.audit import AuditRecord, Facts
from relay.services.copies import Copy
from relay.services.documents import Document, feedback_document
from relay.services.files import FileService
from relay.services.grants import Grant
from relay.settings import Settings
from relay.store import ErasureStep, IdempotencyKey, Store, refusal
from relay.store.events import Action

_PATCH_ATTEMPTS = 40


class Caller(Protocol):
    """Who acts: an HTTP request, or an operator's command."""

    @property
    def grant(self) -> Grant: ...

    @property
    def audit_facts(self) -> Facts:
        """The facts for each of the caller's audit lines, such as a request's id."""

    @property
    def trace(self) -> Mapping[str, str]:
        """The caller's W3C trace context, if it has one."""


class SessionService:
    """The service for one caller. Each method checks the caller's grant, so no route can forget to."""

    def __init__(self, store: Store, settings: Settings, audit_record: AuditRecord, caller: Caller) -> None:
        self._store, self._settings, self._audit_record, self._caller = store, settings, audit_record, caller
        self._log, self._grant = store.log, caller.grant

    @property
    def files(self) -> FileService:
        return FileService(
            self._store, self._settings, self._audit_record, self._grant, self._caller.audit_facts
        )

    async def create(
        self,
        session: str | None,
        agent: str | None,
        fields: Mapping[str, Raw] | None = None,
        *,
        lists_later: bool = False,
    ) -> str:
        """Make an empty session, and return its id. A generated id falls under the caller's first prefix.

        `lists_later` is as for `SessionLog.create`.
        """
        grants.require_scope(self._grant, "prompt")
        if session is None:
            session = grants.first_prefix(self._grant) + uuid.uuid4().hex
        grants.require_session(self._grant, check_name(session))
        if agent is not None:
            grants.require_agent(self._grant, check_name(agent, "an agent's name"))
        stored = patches.patched(Details(), fields or {})
        offered = await self._check_config(agent, patches.config_in(fields or {}))
        with self._audited("create", session, agent=agent, config=offered) as actions:
            await self._log.create(session, agent, stored, actions, lists_later=lists_later)
        return session

    async def import_turns(
        self, session: str, agent: str, given: PreparedImport, *, by_client: bool = False
    ) -> None:
        """Store turns that have run elsewhere, in a session that has none. Nothing is run.

        These are the agent's words too, so a caller that may only prompt needs --import-from-clients.
        """
        is_allowed = by_client and agent in self._settings.import_from_clients
        grants.require(self._grant, "prompt" if is_allowed else "publish", session)
        grants.require_agent(self._grant, agent)
        count = sum(frame.mark == turns.END for frame in given.frames)
        with self._audited("import", session, agent=agent, turns=count, by_client=by_client) as actions:
            await self._log.import_turns(session, agent, given.frames, given.fields, given.digest, actions)

    async def change_pool(self, session: str, agent: str, state: Session) -> None:
        """Give a session to another pool. The caller has found no answer in the log, as of `state`."""
        grants.require(self._grant, "prompt", session)
        for pool in filter(None, (state.agent, agent)):
            grants.require_agent(self._grant, pool)
        with self._audited("update", session, fields=["agent"], agent=agent) as actions:
            await self._log.change_pool(session, agent, int(state.tail), actions)

    async def patch(self, session: str, patch: Mapping[str, Raw]) -> None:
        """Apply a JSON merge patch to the title, metadata and config. Patches that race all take effect."""
        event = "rename" if "title" in patch else "update"
        for attempt in range(_PATCH_ATTEMPTS):
            state = await self._state_to_prompt(session)
            fields, config = patches.patched(state.details, patch), patches.config_in(patch)
            offered = await self._check_config(state.agent, config)
            with self._audited(event, session, fields=list(patch), config=offered) as actions:
                is_stored = await self._log.update(
                    session, fields, patches.merged_into(state.details, patch), actions
                )
            if is_stored:
                if state.agent and config is not None and (worker := state.details.last_holder):
                    await self._store.notices.send(state.agent, worker, "config", session)
                return
            await asyncio.sleep(random.uniform(0, 0.005 * attempt))
        raise refusal("changed", session)

    async def prompt(
        self,
        session: str,
        content: Raw | None,
        idempotency: IdempotencyKey | None,
        meta: Mapping[str, Raw] | None = None,
        *,
        parent: int | None = None,
        if_running: IfRunning = "reject",
        message: Mapping[str, Raw] | None = None,
        state: Session | None = None,
    ) -> Ack:
        """The result has the `turn` that was started, or says that the prompt is `queued`.

        `message` has the id and the metadata by which a chat client knows the prompt. `state` is the
        session's summary, if the caller has just read it.
        """
        grants.require_scope(self._grant, "prompt")
        content = await self.files.check_links(session, content)
        relay_meta = {**(message or {}), **({} if parent is None else {"parent": parent})}
        given = {name: jsontext.string((meta or {}).get(name)) or "" for name in tracing.FIELDS}
        trace = tracing.valid(given) or self._caller.trace
        with tracing.span("prompt", trace, is_server=True, session=session):
            carried = {name: Raw(jsontext.dumps(text)) for name, text in (tracing.carrier() or trace).items()}
            frame = self._client_frames.prompt(session, content, {**(meta or {}), **carried}, relay_meta)
            state = await self._state_to_prompt(session, known=state)
            return await self._submit(session, state, frame, idempotency, parent, if_running)

    async def _submit(
        self,
        session: str,
        state: Session,
        frame: MarkedFrame,
        idempotency: IdempotencyKey | None,
        parent: int | None,
        if_running: IfRunning,
    ) -> Ack:
        is_busy = state.phase is not Phase.IDLE or bool(state.details.queue)
        seconds = self._store.queue.pools.queue_seconds(state.agent)
        facts = {"agent": state.agent or None, "parent": parent}
        claims = grants.passed_claims(self._grant) if state.agent else None

        async def start_turn() -> Ack:
            with self._audited("prompt", session, **facts) as actions:
                return await self._log.prompt(session, frame, seconds, idempotency, actions, claims)

        # A repeated prompt gets its first result, and a prompt that would be refused gets its refusal. Both
        # happen here, before the prompt counts against a quota.
        if idempotency or is_busy or state.closed or state.bare:
            try:
                return await self._log.replay_prompt(session, frame, idempotency)
            except RelayError as error:
                if error.code != "turn_running" or (is_busy and if_running == "reject"):
                    raise
        if parent and not await self._log.pager(session).has_turn(parent):
            raise refusal("unknown_turn", session, str(parent))
        if len(state.details.queue) >= MAX_QUEUED:
            raise refusal("queue_full", session)
        async with self._turn_slot(session, frame.key):
            if self._grant.subject is not None:
                await self._store.quotas.count_prompt(self._grant.subject)
            if not is_busy:
                try:
                    return await self._store.queue.submit(session, state, frame.key, seconds, start_turn)
                except RelayError as error:
                    if error.code != "turn_running" or if_running == "reject":
                        raise
            cancel = self._client_frames.cancel(session) if if_running == "interrupt" else None
            with self._audited("prompt", session, **facts, if_running=if_running) as actions:
                return await self._log.enqueue(session, frame, cancel, seconds, idempotency, actions, claims)

    async def earlier_prompt(self, session: str, idempotency: IdempotencyKey | None) -> Ack | None:
        """The result of an earlier prompt with this key, if there was one."""
        grants.require_scope(self._grant, "prompt")
        if idempotency is None:
            return None
        await self._state_to_prompt(session)
        try:
            unused = self._client_frames.prompt(session, Raw(b'"-"'), None, {})
            return await self._log.replay_prompt(session, unused, idempotency)
        except RelayError as error:
            if error.code not in ("turn_running", "closed"):
                raise
            return None

    async def unqueue(self, session: str, prompt: str) -> None:
        await self._state_to_prompt(session)
        with self._audited("cancel", session, queued=prompt) as actions:
            await self._log.unqueue(session, prompt, actions)

    async def cancel(self, session: str, turn: int | None) -> Ack:
        """Cancel that turn, or whichever is open."""
        grants.require(self._grant, "prompt", session)
        if self._grant.agents is not None:
            await self._state_to_prompt(session)
        with self._audited("cancel", session, **({"turn": turn} if turn else {})) as actions:
            return await self._log.cancel(session, self._client_frames.cancel(session), turn, actions)

    async def reply(
        self, session: str, rpc_id: Raw | None, result: Raw | None, *, turn: int | None = None
    ) -> Ack:
        """Answer the agent's question. With `turn`, a later turn's question with that id is not answered."""
        grants.require_scope(self._grant, "prompt")
        frame = self._client_frames.reply(rpc_id, result)
        state = await self._state_to_prompt(session, key := frames.request_key(frame.data))
        if state.bare:
            raise refusal("bare_session", session)
        if (question := _pending_by_id(state).get(key)) is None:
            raise refusal("not_pending", session)
        check_reply(question, jsontext.members(result or b""))
        turn, chosen = (
            turn or state.open_turn,
            audit.facts_of_answer(question, frame.data, titles=self._settings.audit_titles),
        )
        async with self._slot_to_resume(session, state):
            with self._audited("reply", session, turn=turn, **chosen) as actions:
                return await self._log.reply(session, frame, turn, actions)

    async def append(
        self,
        session: str,
        batch: Sequence[MarkedFrame],
        turn: int | None,
        writer: Writer | None,
        idempotency: IdempotencyKey | None,
    ) -> Ack:
        """Store a publisher's frames. Those that another writer would act on need the `prompt` scope too."""
        grants.require(self._grant, "publish", session)
        try:
            # Only the step that stores a batch can decide whether another writer would act on it.
            return await self._log.append(
                session, batch, turn=turn, writer=writer, idempotency=idempotency, records_only=True
            )
        except RelayError as error:
            if error.code != "forbidden" or "prompt" not in self._grant.scopes:
                raise
        await self._state_to_prompt(session)
        state = await self._log.state(session)
        in_batch = list(self._actions_in(batch, state))
        has_reply = any(each.name == "reply" for each in in_batch)
        async with self._slot_to_resume(session, state) if has_reply else contextlib.nullcontext():
            with self._audit_record.writing(session, in_batch) as actions:
                return await self._log.append(
                    session, batch, turn=turn, writer=writer, idempotency=idempotency, actions=actions
                )

    async def rate(self, session: str, turn: int, rating: Rating | None, comment: str | None = None) -> None:
        """Set the caller's feedback on a turn, or without a `rating` take it back."""
        if (await self._state_to_prompt(session)).bare:
            raise refusal("bare_session", session)
        if len(comment or "") > MAX_COMMENT_CHARS:
            raise RelayError("too_large", f'"comment" may have {MAX_COMMENT_CHARS} characters')
        if rating and not await self._log.pager(session).has_turn(turn):
            raise refusal("unknown_turn", session, str(turn))
        with self._audited("feedback", session, turn=turn, rating=rating) as actions:
            await self._log.rate(session, turn, self._subject, rating, comment or None, actions)

    async def feedback_on(self, session: str, turn_ids: Sequence[int]) -> dict[int, list[Document]]:
        """A comment is meant for the app's makers, so the session's other readers do not get it."""
        grants.require(self._grant, "read", session)
        # All credentials with no subject count as one author, but one that cannot rate has written nothing.
        may_be_author = self._subject is not None or "prompt" in self._grant.scopes
        found = defaultdict[int, list[Document]](list)
        for each in await self._log.feedback_on(session, turn_ids):
            may_read = (may_be_author and each.subject == self._subject) or "admin" in self._grant.scopes
            found[each.turn].append(feedback_document(each) | ({} if may_read else {"comment": None}))
        return found

    async def copy(self, source: str, target: str | None, leaf: int | None, *, closed: bool) -> str:
        """Make a session of the path that ends with `leaf`, and return its id."""
        grants.require(self._grant, "read", source)
        if target is None:
            target = grants.prefix_beside(self._grant, source) + uuid.uuid4().hex
        grants.require(self._grant, "prompt", check_name(target))
        state = await self._state_to_prompt(source)
        await self._store.loader.read_install()
        if self._grant.subject is not None:  # A copy can write far more than a prompt does.
            await self._store.quotas.count_prompt(self._grant.subject)
        with self._audited("copy", target, source=source, leaf=leaf, closed=closed) as actions:
            await Copy(self._store, source, state, target, closed=closed).make(leaf, actions)
        return target

    async def export(self, prefix: str) -> AsyncGenerator[bytes]:
        """The caller's sessions under the prefix. That has every comment, so it needs `admin` too."""
        for scope in ("admin", "read"):
            grants.require_scope(self._grant, scope)
        patterns = grants.patterns_under(self._grant, prefix and check_name(prefix, "a prefix"))
        if (slots := self._store.prefixes.export_slots).locked():
            raise RelayError("overloaded", "this replica is sending as many exports as it may", retry_after=5)
        async with slots:
            sessions = await exports.find_sessions(self._store, prefix, patterns)
            with self._audited("export", "", prefix=prefix) as actions:
                await asyncio.gather(*map(self._store.prefixes.report, actions))
            async with contextlib.aclosing(exports.export(self._store, prefix, sessions)) as pieces:
                async for piece in pieces:
                    yield piece

    async def erase(self, prefix: str, cursor: str, seconds: float) -> ErasureStep:
        """Go on erasing the sessions under the prefix, for about `seconds`.

        The caller must cover all of it, or an erasure would be called complete with sessions left.
        """
        grants.require_scope(self._grant, "admin")
        grants.require_prefix(self._grant, check_name(prefix, "a prefix"))

        async def delete(session: str) -> None:
            with self._audited("delete", session, prefix=prefix) as actions:
                await self._log.delete(session, actions)

        return await self._store.eraser.erase(prefix, cursor, seconds, delete)

    async def close(self, session: str) -> Ack:
        grants.require(self._grant, "publish", session)
        with self._audited("close", session) as actions:
            return await self._log.close(session, actions)

    async def delete(self, session: str) -> None:
        """Deleting a session twice is no error, since the second call may be a retry."""
        grants.require(self._grant, "admin", session)
        try:
            with self._audited("delete", session) as actions:
                await self._log.delete(session, actions)
        except RelayError as error:
            if error.code != "deleted":
                raise

    @property
    def _subject(self) -> str | None:
        return self._grant.subject and jsontext.well_formed(self._grant.subject)

    @property
    def _client_frames(self) -> ClientFrames:
        limits = frames.Limits(self._settings.max_frame_bytes, self._settings.max_depth)
        return ClientFrames(self._grant.subject, limits)

    async def _state_to_prompt(
        self, session: str, request_key: str = "", *, known: Session | None = None
    ) -> Session:
        """The session's summary, if the caller may talk to its agent."""
        grants.require(self._grant, "prompt", session)
        state = known or await self._log.summary(session, request_key=request_key)
        if state.agent:
            grants.require_agent(self._grant, state.agent)
        return state

    async def _check_config(self, agent: str | None, config: Facts | None) -> Facts | None:
        """Returns the config if its values are the pool's own words, and so fit for the audit record.

        Before a pool has made its offer, any config passes. The pool's workers check it again.
        """
        if agent and config and (offer := await self._store.queue.pools.offer(agent)):
            offer.check(config)
            return config
        return None

    def _turn_slot(self, session: str, prompt_id: str) -> contextlib.AbstractAsyncContextManager[None]:
        if self._grant.subject is None or not self._settings.max_turns_per_subject:
            return contextlib.nullcontext()
        return self._store.quotas.turn_slot(self._grant.subject, session, prompt_id)

    def _slot_to_resume(self, session: str, state: Session) -> contextlib.AbstractAsyncContextManager[None]:
        """A suspended turn does not count against its subject's limit, until an answer resumes it."""
        is_suspended = state.phase is Phase.SUSPENDED
        return self._turn_slot(session, state.prompt_id) if is_suspended else contextlib.nullcontext()

    def _audited(
        self, name: str, session: str, /, **facts: object
    ) -> contextlib.AbstractContextManager[Sequence[Action]]:
        return self._audit_record.writing(session, [self._action(name, facts)])

    def _action(self, name: str, facts: Facts) -> Action:
        return audit.action(name, self._grant.subject, {**facts, **self._caller.audit_facts})

    def _actions_in(self, batch: Sequence[MarkedFrame], state: Session) -> Iterator[Action]:
        pending, common = _pending_by_id(state), {"turn": state.open_turn, "by": "/frames"}
        for frame in batch:
            if frame.mark == turns.PROMPT:
                yield self._action("prompt", {"agent": state.agent or None, **common})
            elif frame.mark == turns.CANCEL:
                yield self._action("cancel", common)
            elif frame.mark == turns.ANSWER or frame.id in pending:  # An error can be an answer too.
                question = pending.get(frame.id or frame.key, b"{}")
                chosen = audit.facts_of_answer(question, frame.data, titles=self._settings.audit_titles)
                yield self._action("reply", {**common, **chosen})


def _pending_by_id(state: Session) -> dict[str, bytes]:
    return {frames.request_key(question): question for question in state.pending}
