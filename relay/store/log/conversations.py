"""What a worker reads of a session: its turn's prompt and cancel, the turns before, and its context."""

from collections.abc import AsyncIterator
from typing import Any

import msgspec

from relay.protocol import jsontext, turns
from relay.protocol.entries import Entry
from relay.protocol.offsets import from_entry_id, to_entry_id
from relay.store import Store
from relay.store.log.append.writes import refusal
from relay.store.log.pages.pager import Pager
from relay.store.log.pages.snapshots import is_scripted
from relay.store.redis import scripts

_KEEP_CONTEXT = scripts.load("log.context", "allow-oom")


class Context(msgspec.Struct):
    """Where a stdio agent has the session's conversation."""

    agent_session: str
    turns: list[int]
    """The last turns whose prompts it was given."""


async def prompt_of(store: Store, session: str, turn: int) -> dict[str, Any]:
    """The `params` of the prompt that started a turn."""
    if (params := await _last(store, session, turns.PROMPT, turn, to_entry_id(turn))) is None:
        raise refusal("turn_ended", session)
    return params


async def cancel_of(store: Store, session: str, turn: int) -> dict[str, Any] | None:
    """The `params` of the running turn's last cancel."""
    return await _last(store, session, turns.CANCEL, turn, b"+")


async def context_of(store: Store, session: str) -> Context | None:
    keys = store.keys.session(session)
    [text] = await store.connections.call("read", keys.slot, ("HGET", keys.state, "context"))
    return msgspec.json.decode(text, type=Context) if text else None


async def keep_context(store: Store, session: str, context: Context) -> None:
    keys = store.keys.session(session)
    command = ("EVALSHA", _KEEP_CONTEXT, 1, keys.state, msgspec.json.encode(context))
    await store.connections.call("read", keys.slot, command)


async def entries_before(store: Store, session: str, turn: int, count: int) -> AsyncIterator[list[Entry]]:
    """The pages of the last `count` turns before this one."""
    cursor, end = await store.log.last_turns(session, count, turn)
    pager = Pager(store.log, session)
    while cursor < end:
        page = await pager.read(cursor)
        if page.entries:
            yield [entry for entry in page.entries if entry.position <= end]
            cursor = page.entries[-1].position
        elif max(cursor, page.extent.removed) >= page.session.tail:
            return


async def _last(store: Store, session: str, mark: bytes, turn: int, start: bytes) -> dict[str, Any] | None:
    async for entry_id, fields in store.log.backwards(session, start, to_entry_id(turn)):
        if is_scripted(fields) and fields[7] == mark:
            for _, whole in await store.log.fetch(session, [from_entry_id(entry_id)], int(fields[1])):
                params = jsontext.loads(whole[1]).get("params")
                return params if isinstance(params, dict) else {}
    return None
