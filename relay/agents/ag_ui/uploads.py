"""Puts uploaded files into the messages of an AG-UI thread."""

from relay.agents.workers.files import has_files, inline_files, inlined_by_url
from relay.agents.workers.runner import TurnRunner
from relay.dialects.ag_ui import parts
from relay.dialects.chat.content import File
from relay.protocol.conversation.items import Object


async def inline_uploads(runner: TurnRunner, messages: list[Object]) -> set[str]:
    """Give the endpoint the content of each uploaded file in place of its URL, which it cannot read.

    Returns the ids of the messages that have such files.
    """
    fetched, found = inlined_by_url(runner.session, runner.params["prompt"], runner.prompt), set[str]()
    for message in messages:
        content = message.get("content") if message["role"] == "user" else None
        for place, part in enumerate(content if isinstance(content, list) else ()):
            link = [{"type": "resource_link", "uri": (url := parts.url_in(part))}]
            if url and has_files(runner.session, link):
                [block] = (
                    [fetched[url]] if url in fetched else await inline_files(runner, parts.blocks_of([part]))
                )
                if (file := File.of(block)) and not file.url:
                    message["content"][place] = parts.with_content_of(part, file)
                    found.add(message["id"])
    return found
