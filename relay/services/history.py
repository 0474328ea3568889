"""A worker's history as text: the turns before its own, with their long texts and text files read back."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence
from typing import Any
from urllib.parse import unquote

from relay.dialects.chat import text_files
from relay.pacing import paced
from relay.protocol import jsontext
from relay.protocol.conversation import history
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.history import Exchange
from relay.protocol.errors import RelayError
from relay.protocol.work import History
from relay.store import Paths, Store

_MOST_BYTES_A_CHAR = 4


async def read_history(
    store: Store, paths: Paths, path: Sequence[FoldedTurn], max_chars: int, *, tools: bool
) -> History:
    selected, is_whole = await paced(history.select(path, max_chars, tools=tools))
    newest_first, room = list[Exchange](), max_chars
    for exchange in reversed(selected):
        if not exchange.is_plain:
            exchange = await _filled(store, paths.session, exchange, max_chars)
        room -= exchange.chars
        if room < 0 and newest_first:
            break
        newest_first.append(exchange)
    has_earlier, is_cut = left_out(paths, path)
    messages = history.as_messages(newest_first[::-1], max_chars)
    return History(messages, has_earlier, is_cut or not is_whole or room < 0)


def left_out(paths: Paths, path: Sequence[FoldedTurn]) -> tuple[bool, bool]:
    """Whether the log has turns before these, and whether it has lost any of the conversation."""
    if not path:  # If a trim has taken the start of the worker's own turn, nothing shows what came before.
        return False, paths.is_trimmed
    has_gap = any(not turn.has_start or turn.has_gap for turn in path)
    return bool(paths.tree.parent(path[0].id, path[0].previous)), has_gap


async def load_json(slices: AsyncGenerator[bytes]) -> Any:
    async with contextlib.aclosing(slices):
        text = b"".join([each async for each in slices])
    await asyncio.sleep(0)  # Making a long document and parsing it are two steps.
    return jsontext.loads(text)


async def _filled(store: Store, session: str, exchange: Exchange, max_chars: int) -> Exchange:
    texts = await load_json(
        store.log.conversations.fill(session, jsontext.dumps([exchange.prompt, exchange.answer]))
    )
    prompt, *rest = history.UPLOAD.split(texts[0])
    for owner, file_id, name, text in zip(rest[::4], rest[1::4], rest[2::4], rest[3::4], strict=True):
        content = (
            await _text_of_file(store, session, file_id, max_chars) if unquote(owner) == session else None
        )
        prompt += (f"[{unquote(name)}]" if content is None else content) + text
    prompt, answer = jsontext.well_formed(prompt), jsontext.well_formed(texts[1])
    return Exchange(prompt, answer, len(prompt) + len(answer))


async def _text_of_file(store: Store, session: str, file_id: str, max_chars: int) -> str | None:
    """None for a file that is no text, that the bucket has lost, or that could never fit."""
    try:
        file = await store.files.find(session, file_id)
        if file is None or file.size > _MOST_BYTES_A_CHAR * max_chars:
            return None
        decoded = text_files.decode(b"".join([part async for part in store.files.read(file)]))
    except RelayError as error:
        if error.code != "archive_damaged":
            raise
        return None
    return decoded[0] if decoded else None
