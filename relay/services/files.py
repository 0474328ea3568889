"""`FileService`: what a client can do with a session's files, and the check of a prompt's links."""

import asyncio
import time
from collections.abc import AsyncIterable, Mapping
from urllib.parse import parse_qs

import msgspec
from msgspec import Raw

from relay.protocol import files, jsontext
from relay.protocol.errors import RelayError
from relay.protocol.files import FileLink
from relay.services import grants
from relay.services.audit import AuditRecord, Facts
from relay.services.grants import Grant
from relay.settings import Settings
from relay.store import Store, StoredFile, no_such_file, refusal

SIGNED_SECONDS = 600


class FileService:
    """The service for one caller. Each method checks the caller's grant, so no route can forget to."""

    def __init__(
        self, store: Store, settings: Settings, audit_record: AuditRecord, grant: Grant, audit_facts: Facts
    ) -> None:
        self._store, self._settings, self._audit_record = store, settings, audit_record
        self._grant, self._audit_facts = grant, audit_facts

    async def upload(
        self, session: str, content: AsyncIterable[bytes], name: str, media_type: str, size: int
    ) -> StoredFile:
        """`size` is 0 if it is not known beforehand."""
        await self._require_open(session)
        file = await self._store.files.write(session, content, name, media_type, size=size)
        facts = {"file": file.id, "bytes": file.size, **self._audit_facts}
        self._audit_record.write("upload", self._grant.subject, session, facts)
        return file

    async def find(self, session: str, file_id: str) -> StoredFile:
        grants.require(self._grant, "read", session)
        if (file := await self._store.files.find(session, file_id)) is None:
            raise no_such_file(session)
        return file

    async def signed_url(self, session: str, file_id: str) -> tuple[str, int]:
        """The URL, and when it expires in seconds since the epoch. It never outlasts the credential."""
        url = files.url_of(session, (await self.find(session, file_id)).id)
        seconds: float = SIGNED_SECONDS
        if self._grant.expires_at is not None:
            seconds = min(seconds, self._grant.expires_at - time.time())
        expires, signature = await self._store.signer.sign(url, seconds)
        return f"{url}?expires={expires}&signature={signature}", expires

    async def check_links(self, session: str, prompt: Raw | None) -> Raw | None:
        """Refuse a prompt that names a file which its session lacks.

        Returns the prompt with a name and a media type in each link that had none. The rest stays as it was
        sent, because a chat client's later requests are compared with it.
        """
        blocks = jsontext.items(prompt or b"")
        links = {place: link for place, block in enumerate(blocks) if (link := _link_in(block))}
        if not links:
            return prompt
        if len(links) > files.MAX_LINKS:
            raise RelayError("too_large", f"a prompt may name {files.MAX_LINKS} files")
        await self._require_open(session, even_if_closed=True)  # A repeated prompt gets its first result.
        found = await asyncio.gather(*(self._linked(session, *each) for each in links.items()))
        # A worker holds a prompt's files in memory.
        if sum(file.size for file in found) > (limit := 2 * self._settings.max_file_bytes):
            detail = f"the prompt's files are over {limit} bytes together (twice --max-file-bytes)"
            raise RelayError("too_large", detail)
        for place, file in zip(links, found, strict=True):
            blocks[place] = _described(jsontext.members(blocks[place]), file)
        return Raw(msgspec.json.encode(blocks))

    async def _linked(self, session: str, place: int, link: FileLink) -> StoredFile:
        block = f"block {place + 1} of the prompt"
        if "access_token" in parse_qs(link.query):
            raise RelayError("bad_request", f"{block} has a token in its URL, which the log would keep")
        if link.session != session:
            raise RelayError("unknown_file", f"{block} names a file of another session")
        if (file := await self._store.files.find(session, link.file_id)) is None:
            raise RelayError("unknown_file", f"{block} names a file that session {session!r} does not have")
        return file

    async def _require_open(self, session: str, *, even_if_closed: bool = False) -> None:
        """Raises unless the caller may prompt the session."""
        grants.require(self._grant, "prompt", session)
        self._store.files.require_archive()
        state = await self._store.log.summary(session)
        if state.agent:
            grants.require_agent(self._grant, state.agent)
        if state.bare or (state.closed and not even_if_closed):
            raise refusal("bare_session" if state.bare else "closed", session)


def _link_in(block: Raw) -> FileLink | None:
    members = jsontext.members(block)
    is_link = jsontext.string(members.get("type")) == "resource_link"
    return files.parse_url(jsontext.string(members.get("uri"))) if is_link else None


def _described(link: Mapping[str, Raw], file: StoredFile) -> Raw:
    added = {}
    if jsontext.string(link.get("name")) in (None, "", files.UNNAMED):
        added["name"] = file.name
    if jsontext.string(link.get("mimeType")) is None:
        added["mimeType"] = file.media_type
    return Raw(msgspec.json.encode({**link, **added}))
