"""The webhooks that wait in Redis for their receiver.

They are copied from the lifecycle stream to a stream of their own, so a receiver that is down keeps nothing
else from being trimmed. An entry's ID has the time of its change, and the entry goes when it is delivered.

Replicas take new entries at a shared cursor. An entry that has been taken is also a delayed job: it falls due
when its lease ends, or when it is to be tried again. So a backlog that nobody has tried costs only its text.

Webhooks are on from the first survey of a replica that sends them. Replicas that do not send them turn them
off again, but only after an hour with no sender, so a rollout or a mistake in a deploy loses nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from relay.settings import milliseconds
from relay.store.events import LifecycleEntry
from relay.store.lifecycle.stream import LifecycleStream
from relay.store.redis import scripts
from relay.store.redis.connections import Connections
from relay.store.redis.keys import Keys, slot_of

_WEBHOOKS = scripts.load("lifecycle.webhooks", "allow-oom")  # A full Redis still ends turns and deletes.
_KEYS = ("webhooks", "webhooks:taken", "webhooks:state", "lifecycle", "consumers")
_CONSUMER = "webhooks"
_KEPT_MS, _OFF_AFTER_MS = 86_400_000, 3_600_000
_PAGE = 200

GiveUpCause = Literal["expired", "overflow", "turned_off"]


class Webhook(NamedTuple):
    """A webhook that this process has leased."""

    entry_id: str
    body: bytes
    age_seconds: float
    lease_end_ms: int
    is_retry: bool


class Survey(NamedTuple):
    backlog: int
    oldest_seconds: float
    has_turned_off: bool
    cause: GiveUpCause
    to_give_up: dict[str, bytes]
    """Bodies by their entries' IDs. They stay in the queue until the caller has logged and removed them."""


class WebhookQueue:
    def __init__(self, connections: Connections, keys: Keys, lifecycle: LifecycleStream) -> None:
        self._connections, self._lifecycle = connections, lifecycle
        self._keys = [keys.shared(name) for name in _KEYS]
        self._slot = slot_of(self._keys[0])

    async def fill(
        self, bodies_of: Callable[[LifecycleEntry], list[str]], on_added: Callable[[], None]
    ) -> None:
        """Queue the webhooks of the changes that are new. The caller has surveyed as a sender before."""

        async def add(entries: Sequence[LifecycleEntry]) -> None:
            changes: list[tuple[int, list[str]]] = []
            count = 0
            for entry in entries:
                if bodies := bodies_of(entry):
                    changes.append((entry.offset, bodies))
                    count += len(bodies)
                if changes and (count >= _PAGE or entry is entries[-1]):
                    # Otherwise a new primary could get the consumer's position, and not these.
                    await self._call(True, op="add", changes=changes)
                    on_added()
                    changes, count = [], 0

        await self._lifecycle.consume(_CONSUMER, add)

    async def exchange(
        self,
        results: Sequence[tuple[Webhook, float | None]],
        *,
        most: int = 0,
        most_retries: int = 0,
        lease_seconds: float = 0,
    ) -> list[Webhook]:
        """Finish some webhooks, and lease up to `most` others, of which `most_retries` may be retries.

        A result has the seconds after which to try again, or None if the webhook was delivered.
        """
        found = await self._call(
            op="exchange",
            ids=[each.entry_id for each, again_in in results if again_in is None],
            failed=[
                (each.entry_id, each.lease_end_ms, milliseconds(again_in))
                for each, again_in in results
                if again_in is not None
            ],
            most=most,
            most_retries=min(most, most_retries),
            lease_ms=milliseconds(lease_seconds),
        )
        return [
            Webhook(entry_id.decode(), body, age_ms / 1000, lease_end_ms, bool(is_retry))
            for entry_id, body, age_ms, lease_end_ms, is_retry in found
        ]

    async def survey(self, *, is_sender: bool, started_ago: float = 0, most: int | None = None) -> Survey:
        """If a sender finds webhooks off, they begin with the changes of the last `started_ago` seconds."""
        backlog, oldest_ms, has_turned_off, cause, doomed = await self._call(
            op="survey",
            consumer=_CONSUMER,
            is_sender=is_sender,
            started_ago_ms=milliseconds(started_ago),
            most=most,
            page=_PAGE,
            kept_ms=_KEPT_MS,
            off_after_ms=_OFF_AFTER_MS,
        )
        bodies = {entry_id.decode(): body for entry_id, (_, body) in doomed}
        return Survey(backlog, oldest_ms / 1000, bool(has_turned_off), cause.decode(), bodies)

    async def remove(self, entry_ids: Sequence[str]) -> int:
        """Returns how many of them no other process had removed."""
        return int(await self._call(op="remove", ids=entry_ids))

    async def _call(self, durable: bool = False, /, **request: object) -> Any:
        command = ("EVALSHA", _WEBHOOKS, len(self._keys), *self._keys, msgspec.msgpack.encode(request))
        return (await self._connections.call("read", self._slot, command, durable=durable))[0]
