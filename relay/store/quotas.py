"""Limits across replicas: a signature is used once, and a subject's prompts and turns are capped."""

import asyncio
import contextlib
import hashlib
import json
import time
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from relay.protocol import jsontext
from relay.protocol.errors import RelayError, is_retryable
from relay.protocol.turns import Phase
from relay.settings import Settings
from relay.store.log.session_log import SessionLog
from relay.store.redis import scripts
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys, slot_of

# A full Redis must still let a signed cancel or reply in.
_USE_ONCE = scripts.load("quotas", "allow-oom", entry="use_once")
_TAKE_SLOT = scripts.load("quotas", entry="take_slot")
_RETRY_AFTER_SECONDS = 5


class Quotas:
    def __init__(self, connections: Connections, keys: Keys, log: SessionLog, settings: Settings) -> None:
        self._connections, self._keys, self._log, self._settings = connections, keys, log, settings

    async def is_first_use(self, signature: bytes, seconds: int) -> bool:
        """Whether no replica has seen the signature in that time. No failover makes Redis forget it."""
        key = self._key("signed", signature)
        return bool(await self._call(key, ("EVALSHA", _USE_ONCE, 1, key, seconds), durable=True))

    async def count_prompt(self, subject: str) -> None:
        """Raises `rate_limited` for one too many in a minute."""
        key, most = self._key("prompts", jsontext.dumps(subject)), self._settings.max_prompts_per_minute
        count = ("MULTI",), ("INCR", key), ("EXPIRE", key, 60, "NX"), ("TTL", key), ("EXEC",)
        uses, _, seconds = (await self._connections.call("read", slot_of(key), *count))[-1]
        if uses > most:
            detail = f"more than {most} prompts in a minute (--max-prompts-per-minute)"
            raise RelayError("rate_limited", detail, retry_after=max(seconds, 1))

    @contextlib.asynccontextmanager
    async def turn_slot(self, subject: str, session: str, prompt_id: str) -> AsyncIterator[None]:
        """Start or resume a prompt in the block. Raises `rate_limited` if the subject has no free slot.

        Nothing gives a slot back when a turn ends, so no crash can leak one. Instead, each new prompt checks
        its subject's earlier ones against their sessions.
        """
        key, now = self._key("turns", jsontext.dumps(subject)), time.time()
        most, member = self._settings.max_turns_per_subject, f"{session} {prompt_id}"
        # Until its score, a prompt counts without being in the log, since it may be on its way.
        members = [
            each.decode() for each in await self._call(key, ("ZRANGE", key, "-inf", int(now), "BYSCORE"))
        ]
        are_active = await asyncio.gather(*(self._is_active(*each.split(" ")) for each in members))
        request = {
            "ended": [each for each, is_active in zip(members, are_active, strict=True) if not is_active],
            "session": session,
            "member": member,
            "most": most,
            "held_until": int(now + 4 * self._settings.redis_timeout),
        }
        if not await self._call(key, ("EVALSHA", _TAKE_SLOT, 1, key, msgspec.msgpack.encode(request))):
            detail = f"this subject has turns in {most} sessions already (--max-turns-per-subject)"
            raise RelayError("rate_limited", detail, retry_after=_RETRY_AFTER_SECONDS)
        try:
            yield
        finally:
            with contextlib.suppress(RelayError):
                await self._call(key, ("ZADD", key, "XX", 0, member))

    async def _is_active(self, session: str, prompt_id: str) -> bool:
        """Whether the prompt uses a slot. A suspended turn does not, as it may wait days with no worker."""
        try:
            state = await self._log.summary(session)
        except RelayError as error:
            return is_retryable(error)
        is_queued = any(json.dumps(each.id) == prompt_id for each in state.details.queue)
        return is_queued or (state.prompt_id == prompt_id and state.phase in (Phase.WAITING, Phase.RUNNING))

    def _key(self, kind: str, subject: bytes) -> bytes:
        return self._keys.shared(kind, hashlib.sha256(subject).hexdigest()[:32])

    async def _call(self, key: bytes, command: tuple[Any, ...], *, durable: bool = False) -> Any:
        return (await self._connections.call("read", slot_of(key), command, durable=durable))[0]
