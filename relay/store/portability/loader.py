"""Writing a whole session with given offsets, so that readers see all of it or nothing.

log/loading.lua has the rules. A session of one page with no files takes a single script.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterable, Mapping, Sequence
from itertools import islice

from relay.protocol import turns
from relay.protocol.errors import RelayError
from relay.protocol.sub_agents import SubAgents
from relay.protocol.turns import MarkedFrame
from relay.store.archive.files import FileStore
from relay.store.bucket import layout
from relay.store.bucket.client import Bucket
from relay.store.events import Action
from relay.store.install.install import Install
from relay.store.jobs import Job, JobTopic
from relay.store.log.operations import Load
from relay.store.log.refusals import refusal
from relay.store.log.session_log import SessionLog
from relay.store.log.writing import LogWriter
from relay.store.sizes import PAGE_BYTES

_PAGE_ENTRIES = _PAGE_FIELDS = 500
_RENEW_SECONDS, _POLL_SECONDS = 1.0, 0.1
_TAKE_OVER_SECONDS = 5.0  # This is longer than a silent loader's lease.
_COPIES_AT_ONCE = 8


class Loader:
    def __init__(
        self,
        writer: LogWriter,
        log: SessionLog,
        files: FileStore,
        bucket: Bucket,
        install: Install,
        archive_jobs: JobTopic,
    ) -> None:
        self.writer, self.log, self.files, self.archive_jobs = writer, log, files, archive_jobs
        self._bucket, self._install = bucket, install
        self.copy_slots = asyncio.Semaphore(_COPIES_AT_ONCE)
        """A replica makes this many copies at a time, since each holds a page of turns and a file's part."""

    @property
    def has_archive(self) -> bool:
        """Whether the install has one, even if this process has not been told where."""
        return self._install.archives

    async def read_install(self) -> None:
        """Raises unless Redis has all sessions, and this process can reach all that they have."""
        await self._install.require_whole()
        if self.has_archive and not self._bucket.url:
            detail = "this install has an archive. Say where it is, with --archive or RELAY_ARCHIVE"
            raise RelayError("no_archive", detail)

    def open(self, session: str, *, undeletes: bool = False, full_seconds: float = 0) -> "SessionLoad":
        """With `undeletes`, the id may be a deleted one. A page waits `full_seconds` for a full Redis."""
        return SessionLoad(self, session, undeletes, full_seconds)

    async def require_no_objects(self, session: str) -> None:
        """A session's folder is named by its first offset, so it could be that of an earlier session."""
        if self._bucket.url and any(map(layout.folder_in, await self._bucket.sizes(layout.home_of(session)))):
            try:
                await self.log.summary(session)
            except RelayError as error:
                if error.code != "not_found":
                    raise
                detail = (
                    f"the archive still has a session {session!r}. An expired one is erased within 15 "
                    "minutes, and `relay archive restore` brings back any other"
                )
                raise RelayError("exists", detail) from None
            raise refusal("exists", session)


class SessionLoad:
    """One session on its way. `aclose` takes it away again, unless it has been finished."""

    def __init__(self, loader: Loader, session: str, undeletes: bool, full_seconds: float) -> None:
        self._loader, self._session, self._name = loader, session, secrets.token_hex(8)
        self._undeletes, self._full_seconds = undeletes, full_seconds
        self._page: list[tuple[int, int, MarkedFrame]] = []
        self._page_bytes = self._after = self._created = 0
        self._fields: dict[str, str] = {}
        self._sub_agents = SubAgents()
        self._renewing: asyncio.Task[None] | None = None
        self._is_open = self._has_files = self._has_entries = False

    @property
    def has_entries(self) -> bool:
        return self._has_entries

    def start_after(self, offset: int) -> None:
        """Before the first entry: the log has been trimmed through this offset."""
        self._after = offset
        self._fields |= {"first": str(offset), "trims": "1"}

    async def add(self, offset: int, turn: int, frame: MarkedFrame) -> None:
        """Add the next entry. Its `turn` and its frame's mark are as the log stores them."""
        if len(self._page) >= _PAGE_ENTRIES or self._page_bytes >= PAGE_BYTES:
            await self._write()
        if not (self._after or self._page):
            self._fields["first"] = str(offset)
        self._has_entries = True
        if turn:
            self._fields["turn"] = str(abs(turn))
        if frame.mark == turns.END:
            self._fields["ending"] = str(offset)
        if frame.note and frame.note.announces:
            self._sub_agents.attribute(frame)
        self._page.append((offset, turn, MarkedFrame(frame.data, frame.mark, frame.key or frame.id)))
        self._page_bytes += len(frame.data)

    async def add_file(
        self, file_id: str, name: str, media_type: str, size: int, content: AsyncIterable[bytes]
    ) -> None:
        if not self._created:
            await self._write()
        self._has_files = True
        await self._loader.files.write(
            self._session, content, name, media_type, size=size, file_id=file_id, created=self._created
        )

    async def finish(self, fields: Mapping[str, object], actions: Sequence[Action]) -> None:
        """Give the session these fields of its state, and let readers see it. No turn may be open."""
        if self._after and not self._has_entries:  # A log needs an entry to say where its gap ends.
            through, self._after, self._fields = self._after, 0, {}
            await self.add(through, 0, MarkedFrame(b"", turns.HOLE))
        sub_agents = {"sub_agents": self._sub_agents.known, "sub_agents_version": self._sub_agents.version}
        left = {name: str(value) for name, value in {**fields, **self._fields, **sub_agents}.items() if value}
        while len(left) > _PAGE_FIELDS:
            await self._write({name: left.pop(name) for name in list(islice(left, _PAGE_FIELDS))})
        await self._write(left, actions, finishes=True)
        self._is_open = self._has_files = False

    async def aclose(self) -> None:
        """Never raises, since the keys of an unfinished session also expire, and its files then go too."""
        if self._renewing:
            self._renewing.cancel()
        with contextlib.suppress(RelayError):
            if self._is_open:
                await self._loader.writer.run(self._session, Load(self._name, "abandon"))
            if self._has_files:
                await self._loader.archive_jobs.schedule({Job("files", self._session): 0})

    async def _write(
        self, fields: dict[str, str] | None = None, actions: Sequence[Action] = (), *, finishes: bool = False
    ) -> None:
        if begins := not self._created:
            await self._loader.require_no_objects(self._session)
        operation = Load(
            self._name,
            "begin" if begins else "go_on",
            self._after,
            [offset for offset, _, _ in self._page],
            [turn for _, turn, _ in self._page],
            fields or {},
            finishes,
            self._undeletes,
        )
        self._created = await self._run(operation, [frame for _, _, frame in self._page], actions)
        self._after = self._page[-1][0] if self._page else self._after
        self._page, self._page_bytes = [], 0
        if begins and not finishes:
            self._is_open, self._renewing = True, asyncio.create_task(self._keep_renewing())

    async def _run(self, operation: Load, frames: list[MarkedFrame], actions: Sequence[Action]) -> int:
        """Returns when the session was made. It waits for another loader to finish or to fall silent."""
        started = time.monotonic()
        while True:
            try:
                result = await self._loader.writer.run(self._session, operation, frames, actions=actions)
            except RelayError as error:
                if error.code != "redis_full" or time.monotonic() >= started + self._full_seconds:
                    raise
            else:
                if not result.refused:
                    return result.created_ms
                if result.refused != "loading" or time.monotonic() > started + _TAKE_OVER_SECONDS:
                    raise refusal(result.refused, self._session, result.detail)
            await asyncio.sleep(_POLL_SECONDS)

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            with contextlib.suppress(RelayError):  # The next page finds out whether the load is lost.
                await self._loader.writer.run(self._session, Load(self._name, "renew"))
