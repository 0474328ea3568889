"""Talking back: create a session, prompt, cancel and reply. Every dialect's routes come here."""

import functools
import uuid
from collections.abc import Mapping

from msgspec import Raw

from relay.protocol import frames, jsontext
from relay.protocol.appends import Ack
from relay.protocol.entries import Session
from relay.protocol.errors import RelayError
from relay.protocol.names import check_name
from relay.protocol.requests import Speaker, check_reply
from relay.server.access import grants
from relay.server.access.grants import Grant
from relay.settings import Settings
from relay.store import Store, quotas
from relay.store.log.append.writes import ANY_TURN, IdempotencyKey, refusal
from relay.store.queue.tickets import Queue


class Talk:
    """One caller's side of its conversations. Each step checks the grant, so no route can forget to."""

    def __init__(self, store: Store, settings: Settings, grant: Grant) -> None:
        grants.require_scope(grant, "prompt")
        self._store, self._settings, self._grant = store, settings, grant
        self._speaker = Speaker(grant.subject, frames.Limits(settings.max_frame_bytes, settings.max_depth))

    async def create(self, session: str | None, agent: str | None) -> str:
        """An empty session. A generated id falls under the caller's first prefix."""
        if session is None:
            prefix = next((pattern[:-1] for pattern in self._grant.sessions if pattern.endswith("*")), None)
            if prefix is None:
                raise RelayError(
                    "forbidden", "to make an id, the credential must cover a prefix, such as user:*"
                )
            session = prefix + uuid.uuid4().hex
        grants.require_session(self._grant, check_name(session))
        if agent is not None:
            grants.require_agent(self._grant, check_name(agent, "an agent's name"))
        await self._store.writes.create(session, agent)
        return session

    async def prompt(
        self,
        session: str,
        content: Raw | None,
        idempotency: IdempotencyKey | None,
        meta: Mapping[str, Raw] | None = None,
    ) -> Ack:
        frame = self._speaker.prompt(session, content, meta)
        state = await self._state(session)
        append = functools.partial(self._store.writes.prompt, session, frame, idempotency)
        # A repeat is answered, and a prompt that would be refused is, before anything is counted or queued.
        if idempotency or state.turn > 0 or state.closed or state.bare:
            try:
                return await append(only_replay=True)
            except RelayError as error:
                if error.code != "turn_running" or state.turn > 0:
                    raise
        await self._count_prompt()
        if not state.agent:
            return await append()
        return await Queue(self._store, self._settings, state.agent).submit(session, frame.key, append)

    async def cancel(self, session: str, turn: int | None) -> Ack:
        grants.require_session(self._grant, session)
        if self._grant.agents is not None:
            await self._state(session)
        return await self._store.writes.cancel(session, self._speaker.cancel(session), turn or ANY_TURN)

    async def reply(self, session: str, request_id: Raw | None, result: Raw | None) -> Ack:
        frame = self._speaker.reply(request_id, result)
        state = await self._state(session)
        if state.bare:
            raise refusal("bare_session", session)
        key = frames.request_key(frame.data)
        if (
            request := next((text for text in state.pending if frames.request_key(text) == key), None)
        ) is None:
            raise refusal("not_pending", session)
        check_reply(request, jsontext.members(result or b""))
        return await self._store.writes.reply(session, frame, state.turn if state.turn > 0 else None)

    async def _state(self, session: str) -> Session:
        grants.require_session(self._grant, session)
        state = await self._store.log.state(session)
        if state.agent:
            grants.require_agent(self._grant, state.agent)
        return state

    async def _count_prompt(self) -> None:
        if self._grant.subject is not None:
            uses, wait = await quotas.count(self._store, "prompts", jsontext.dumps(self._grant.subject), 60)
            if uses > (most := self._settings.max_prompts_per_minute):
                detail = f"more than {most} prompts in a minute (--max-prompts-per-minute)"
                raise RelayError("rate_limited", detail, retry_after=wait)
