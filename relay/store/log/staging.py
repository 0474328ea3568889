"""Storing a large write without passing its frames through Lua.

Redis copies and hashes every byte that enters or leaves a script, and serves nobody meanwhile. So a large
write is an optimistic transaction:

1. The writer sends WATCH for the session's keys, and runs write.lua with only the sizes of the frames. The
   script decides as it always does, but returns its commands instead of running them. That is the plan.
   For many frames it takes several calls, as parts.lua describes.
2. The writer puts the frames into those commands, and sends them after a MULTI, a piece at a time. Redis
   serves others between the pieces, and stores nothing yet. If the connection is lost, it drops them.
3. EXEC runs them all, unless the session has changed since step 1.

If it has changed, the writer starts again, and this time first asks other writers to pause. The pause only
saves attempts: WATCH alone keeps the write correct.
"""

import asyncio
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
from redis.exceptions import NoScriptError

from relay.protocol.turns import MarkedFrame
from relay.settings import Settings, milliseconds, transit_seconds
from relay.store.log.operations import Context, Enqueue, Operation, Pause, decode_result
from relay.store.redis import scripts
from relay.store.redis.connections import Connections
from relay.store.redis.failures import RedisRefused
from relay.store.redis.link import Command, Link

_ATTEMPTS = 3
_MOST_SECONDS = 2.0
_PIECE_BYTES, _PIECE_COMMANDS = 1024 * 1024, 1000

ScriptCall = Callable[[Operation, Context, Sequence[MarkedFrame], int], Command]
"""Makes the call of write.lua for these frames, leaving out the texts of that many at their start."""


class _CannotStageError(Exception):
    """Nothing was stored, and the caller can still give the whole write to the script."""


class Stager:
    def __init__(self, connections: Connections, settings: Settings) -> None:
        self._connections = connections
        self.seconds = min(_MOST_SECONDS, settings.lease / 3)
        """How long a plan and a pause last. A plan's deadlines count from when it was made."""

    async def write(
        self,
        slot: int,
        keys: Sequence[bytes],
        script_call: ScriptCall,
        operation: Operation,
        context: Context,
        frames: Sequence[MarkedFrame],
    ) -> list[Any] | None:
        """The script's reply, once its commands have run. None if the write could not be staged.

        That is so on a link too slow for a plan, in a session that keeps changing, and after any error reply,
        such as from a full Redis, a slot that has moved or a user without WATCH. The caller then runs the
        script with the frames, which follows each redirect and names each refusal.
        """
        # The script packs the cancel of a queued prompt into the queue, so it needs that frame's text.
        texts = [frame.data for frame in (frames[:1] if isinstance(operation, Enqueue) else frames)]
        # The caller's context keeps the id, so that a write that cannot be staged ignores its own pause.
        context.staging_id = staging_id = secrets.token_hex(12)
        plan_context = msgspec.structs.replace(context, staged_sizes=(sizes := list(map(len, texts))))
        stand_ins = {f"{staging_id}{number}".encode(): text for number, text in enumerate(texts, 1)}
        planning = [("WATCH", *keys), script_call(operation, plan_context, frames, len(texts))]
        size, pause = sum(sizes), Pause(milliseconds(self.seconds))
        try:
            async with self._connections.exclusive_link(slot, size) as link:
                for attempt in range(_ATTEMPTS):
                    pausing = [script_call(pause, context, (), 0)] if attempt else []
                    if reply := await self._attempt(link, [*pausing, *planning], stand_ins, size):
                        return reply
                raise _CannotStageError
        except _CannotStageError:
            return None

    async def _attempt(
        self, link: Link, planning: list[Command], stand_ins: dict[bytes, bytes], size: int
    ) -> list[Any] | None:
        """None if the session has changed since the plan."""
        if link.failure:  # The caller before this one has given it up.
            raise _CannotStageError
        try:
            async with asyncio.timeout(self.seconds):
                plan, reply = await _make_plan(link, planning)
                # On Redis 7, a channel in a transaction counts as a key that a moving slot lacks. A plan's
                # messages are empty, and only have subscribers look, so they do no harm after a conflict.
                messages = [tuple(command) for command in plan if command[0] == b"SPUBLISH"]
                writes = [command for command in plan if command[0] != b"SPUBLISH"]
                link.is_in_transaction = True
                # If MULTI were refused, commands sent together with it would run one by one.
                _require_no_error(await link.send([("MULTI",)]))
                for piece in _pieces(writes, stand_ins):
                    _require_no_error(await link.send(piece))
        except BaseException as error:
            await link.close()  # Redis then forgets the WATCH and the commands that it has queued.
            if isinstance(error, TimeoutError):
                raise _CannotStageError from None
            raise
        link.is_in_transaction = False
        outcome, *_ = await link.send([("EXEC",), *messages], transit_seconds(size))
        _require_no_error([outcome])
        for each in outcome or ():
            if isinstance(each, Exception):
                raise RedisRefused(each)
        # Another writer's pause stands for a while, whatever that writer changes.
        return reply if outcome is not None or decode_result(reply[0]).refused == "paused" else None


async def _make_plan(link: Link, planning: list[Command]) -> tuple[list[list[Any]], list[Any]]:
    """The planned commands and the script's reply. The last of `planning` is the script's call."""
    script_call, earlier = planning[-1], list[list[Any]]()
    replies = await link.send(planning)
    if isinstance(replies[-1], NoScriptError):
        replies = await link.send([("SCRIPT", "LOAD", scripts.SOURCES[script_call[1]]), *planning])
    while True:
        _require_no_error(replies)
        commands, result, *rest = replies[-1]
        if result:  # A refusal in a later part undoes the earlier ones.
            return commands if decode_result(result).refused else earlier + commands, [result, *rest]
        earlier += commands
        replies = await link.send([(*script_call, *rest)])


def _pieces(writes: list[list[Any]], stand_ins: dict[bytes, bytes]) -> Iterator[list[Command]]:
    """The planned commands, each with its frame in place of the stand-in."""
    piece: list[Command] = []
    size = 0
    for words in writes:
        if size >= _PIECE_BYTES or len(piece) >= _PIECE_COMMANDS:
            yield piece
            piece, size = [], 0
        piece.append(command := tuple(map(stand_ins.get, words, words)))
        size += sum(len(word) for word in command if isinstance(word, bytes))
    if piece:
        yield piece


def _require_no_error(replies: list[Any]) -> None:
    if any(isinstance(reply, Exception) for reply in replies):
        raise _CannotStageError
