"""Gives an agent the files that a prompt links to, as if they had been inline."""

import asyncio
import base64
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, TypeVar

from relay.dialects.chat.content import File
from relay.protocol import files
from relay.protocol.conversation.items import Object, object_or_empty, objects_in, string_or
from relay.protocol.errors import RelayError, TurnError
from relay.protocol.files import FileContent
from relay.protocol.jsontext import member
from relay.protocol.work import Work

logger = logging.getLogger("relay.worker")

_T = TypeVar("_T")

_LOST = ("not_found", "archive_damaged")
_SLICE_BYTES = 3 * 256 * 1024  # Base64 has no padding after a multiple of three bytes.


class Runner(Protocol):
    """What is needed of a `TurnRunner`."""

    session: str
    work: Work

    async def read_earlier(self, call: Callable[..., Awaitable[_T]], *arguments: object) -> _T: ...


def has_files(session: str, blocks: Sequence[Object]) -> bool:
    return any(_file_id(session, block) for block in blocks)


def inlined_by_url(session: str, sent: Sequence[Object], inlined: Sequence[Object]) -> dict[object, Object]:
    """For a prompt as it was `sent` and as `inline_files` gave it, the block that replaced each link."""
    pairs = zip(sent, inlined, strict=True)
    return {member(link, "uri"): block for link, block in pairs if _file_id(session, link)}


async def inline_files(runner: Runner, blocks: Sequence[Object], *, required: bool = False) -> list[Object]:
    """The ACP blocks, with each link to a file of the runner's session replaced by an inline block.

    A file that the bucket has lost stays a link. If the files are `required`, it ends the turn.
    """
    return [await _inlined(runner, block, required) for block in blocks]


async def inline_files_in_turns(runner: Runner, turns: list[Object]) -> list[Object]:
    """The same for the user's messages in turns as `/turns` gives them. It changes those in place."""
    for item in (item for turn in turns for item in objects_in(turn.get("items"))):
        if item.get("type") == "user":
            item["content"] = await inline_files(runner, item["content"])
    return turns


def _file_id(session: str, block: Object) -> str | None:
    link = files.parse_url(member(block, "uri")) if member(block, "type") == "resource_link" else None
    return link.file_id if link and link.session == session else None


async def _inlined(runner: Runner, block: Object, required: bool) -> Object:
    if (file_id := _file_id(runner.session, block)) is None:
        return block
    try:
        content = await runner.read_earlier(runner.work.file, runner.session, file_id)
    except RelayError as error:
        if error.code not in _LOST and not (required and error.code == "no_archive"):
            raise
        facts = {"session": runner.session, "file": file_id}
        logger.error("Cannot read a file: %s", error, extra={"facts": facts})
        if required:
            raise TurnError("A file of the prompt cannot be read.", "agent_error") from None
        return block
    return await asyncio.to_thread(_inline_block, block, content)


def _inline_block(link: Object, content: FileContent) -> Object:
    """What the link says of the file comes first, as it would for a file that is sent inline."""
    given, name = string_or(link.get("mimeType"), ""), string_or(link.get("name"), files.UNNAMED)
    media_type = content.media_type if files.is_vague(given) else given
    # Between the slices, the event loop's thread gets its turn.
    view, starts = memoryview(content.data), range(0, len(content.data), _SLICE_BYTES)
    data = "".join([base64.b64encode(view[start : start + _SLICE_BYTES]).decode() for start in starts])
    block = File(media_type, None if name == files.UNNAMED else name, data=data).block(content.data)
    meta = object_or_empty(link.get("_meta")) | block.get("_meta", {})
    block |= {"annotations": link["annotations"]} if "annotations" in link else {}
    return block | {"_meta": meta} if meta else block
