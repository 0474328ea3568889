"""Gives each session a workspace under `--work-dir`, and keeps a record of whose it is.

NAME/                the session's folder
.relay/NAME.json     its record
.relay/homes/NAME/   its HOME
.relay/tmp/HASH/     its TMPDIR, with a short name, since a socket's path has a limit
.relay/scratch/      workspaces that belong to no session
.relay/trash/        what is being erased
"""

import contextlib
import dataclasses
import hashlib
import logging
import math
import os
import re
import secrets
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import msgspec

from relay import tracing
from relay.agents.stdio.setup_command import SetupCommand
from relay.agents.stdio.trash import Trash
from relay.agents.stdio.workspace import Workspace
from relay.agents.workers.runner import TurnRunner
from relay.protocol.errors import TurnError
from relay.protocol.subjects import subject_of
from relay.protocol.work import SessionStatus
from relay.settings import Settings, data_folder

logger = logging.getLogger("relay.worker")

_CLOCK_SKEW_SECONDS = 60
_SCRATCH_SECONDS = 3600
"""A scratch workspace that is so much older than a setup can be was left by a worker that was killed."""


class FolderRecord(msgspec.Struct):
    """Facts about a folder. They are kept outside it, since `git clone URL .` needs an empty folder."""

    session: str
    pool: str
    created: int | None
    is_ready: bool
    expires_ms: int | None
    is_home_ready: bool = False

    @property
    def has_expired(self) -> bool:
        return self.expires_ms is not None and self.expires_ms < time.time() * 1000


class Folders:
    def __init__(self, pool: str, settings: Settings) -> None:
        """Raises ValueError for a work folder that cannot be made."""
        self.root = Path(settings.work_dir or data_folder(settings) / "work").expanduser().absolute()
        self.next_expiry_ms = math.inf
        """The earliest expiry among the records that were written since the sweeper last set this."""
        self._pool, self._settings, self._ours = pool, settings, self.root / ".relay"
        self.trash = Trash(self._ours / "trash")
        self._setup = SetupCommand(settings) if settings.setup else None
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._ours.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            raise ValueError(f"--work-dir: cannot make {error.filename}: {error.strerror}") from None

    def of(self, session: str) -> Workspace:
        """The id cannot be the name: it may be `..`, be too long, or differ from another only in case."""
        readable = re.sub(r"[^A-Za-z0-9]+", "-", session).strip("-")[:60] or "session"
        digest = hashlib.sha256(session.encode()).hexdigest()
        name = f"{readable}-{digest[:24]}"
        home, tmp = self._ours / "homes" / name, self._ours / "tmp" / digest[:16]
        return Workspace(self.root / name, home, tmp, self._settings.sandbox)

    async def prepare(self, runner: TurnRunner) -> tuple[Workspace, bool]:
        """The session's workspace, and whether its folder is new.

        Raises TurnError if the setup fails, and OSError if the disk does.
        """
        workspace = self.of(runner.session)
        [status] = await runner.retry(runner.work.look_up, [runner.session])
        if status.status != "exists":  # Without its time of creation, its own folder would seem another's.
            raise TurnError("The session no longer exists.", "agent_error")
        old = self.record(runner.session)
        is_new = not await self._keep_or_clear(runner, workspace, old, status)
        has_home = not is_new and old is not None and old.is_home_ready and workspace.home.exists()
        record = FolderRecord(
            runner.session, self._pool, status.created_ms, not is_new, status.expires_ms, has_home
        )
        if is_new or (workspace.is_confined and not has_home):
            self.write(record)
            await self._set_up(runner, workspace, home_only=not is_new)
            record = msgspec.structs.replace(record, is_ready=True, is_home_ready=workspace.is_confined)
        workspace.make()
        self.write(record)
        return workspace, is_new

    @contextlib.asynccontextmanager
    async def for_probe(self) -> AsyncIterator[Workspace]:
        """An empty folder, and a home with whatever login the setup puts there."""
        async with self._scratch() as workspace:
            if workspace.is_confined:
                document = {"sessionId": "", "agent": self._pool, "title": None, "subject": None}
                try:
                    await self._set_up_home(workspace, document | {"metadata": {}, "config": {}})
                except TurnError:  # A setup may need a real session, and the agent may need no login.
                    logger.warning("The setup has failed for the probe, which goes on without it")
            yield workspace

    def records(self) -> list[FolderRecord]:
        """Those of this pool."""
        found = map(_read, self._ours.glob("*.json"))
        return [record for record in found if record and record.pool == self._pool]

    def record(self, session: str) -> FolderRecord | None:
        return _read(self._record_file(session))

    def write(self, record: FolderRecord) -> None:
        self._ours.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self._ours / f"{secrets.token_hex(8)}.draft"
        draft.write_bytes(msgspec.json.encode(record))
        draft.replace(self._record_file(record.session))
        self.next_expiry_ms = min(self.next_expiry_ms, record.expires_ms or math.inf)

    def remove(self, session: str, *, with_earlier: bool = False) -> None:
        """Put the session's workspace in the trash, and `with_earlier` those that were moved aside for it."""
        workspace = self.of(session)
        for path in (workspace.home, workspace.folder) if with_earlier else ():
            self.trash.put(*path.parent.glob(f"{path.name}.[0-9]*"))
        self.trash.put(*workspace.paths)
        self._record_file(session).unlink(missing_ok=True)

    def _record_file(self, session: str) -> Path:
        return self._ours / f"{self.of(session).folder.name}.json"

    async def _keep_or_clear(
        self, runner: TurnRunner, workspace: Workspace, old: FolderRecord | None, status: SessionStatus
    ) -> bool:
        """Returns True if the session has a folder here. Otherwise it clears away what is in its place."""
        if workspace.folder.exists() and (old is None or old.is_ready):
            if (
                old.created == status.created_ms
                if old
                else await _is_its_own(runner, workspace.folder, status)
            ):
                return True
            if not (old and old.has_expired and self._settings.remove_folders):
                # Redis may only have lost the earlier session, and its files are then all that is left of it.
                suffix = (old and old.created) or time.time_ns() // 1_000_000
                for path in filter(os.path.lexists, (workspace.home, workspace.folder)):
                    aside = path.rename(f"{path}.{suffix}")
                logger.warning("Moved the folder of an earlier session with the same id to %s", aside)
        await self._discard(*workspace.paths)
        return False

    async def _set_up(self, runner: TurnRunner, workspace: Workspace, *, home_only: bool) -> None:
        """`home_only` is for a folder from before agents were confined. That folder is not touched."""
        if not self._setup:
            return
        places = (workspace.home, workspace.tmp) if home_only else workspace.paths
        await self._discard(*places)
        workspace.make()
        document = await runner.retry(runner.work.document, runner.session)
        document |= {"subject": subject_of(runner.params)}
        try:
            with tracing.span("setup"):
                if home_only:
                    await self._set_up_home(workspace, document)
                else:
                    await self._setup.run(workspace, document, home_only=False)
        except TurnError:
            await self._discard(*places)
            raise

    async def _set_up_home(self, workspace: Workspace, document: dict[str, Any]) -> None:
        """Run the setup with the workspace's home, in a folder that is then thrown away."""
        if self._setup:
            async with self._scratch() as scratch:
                elsewhere = dataclasses.replace(workspace, folder=scratch.folder)
                await self._setup.run(elsewhere, document, home_only=True)

    @contextlib.asynccontextmanager
    async def _scratch(self) -> AsyncIterator[Workspace]:
        parent = self._ours / "scratch"
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path in parent.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if path.lstat().st_mtime < time.time() - self._settings.setup_timeout - _SCRATCH_SECONDS:
                    self.trash.put(path)
        top = parent / secrets.token_hex(4)
        workspace = Workspace(top / "folder", top / "home", top / "tmp", self._settings.sandbox)
        try:
            workspace.make()
            yield workspace
        finally:
            await self._discard(top)

    async def _discard(self, *paths: Path) -> None:
        if any(map(os.path.lexists, paths)):
            self.trash.put(*paths)
            await self.trash.empty()


async def _is_its_own(runner: TurnRunner, folder: Path, status: SessionStatus) -> bool:
    """Whether a folder with no record, as version 0.2 left them, is this session's and not an earlier one's.

    It is if it has changed since the session was made, and the session has had a turn before this one.
    """
    if folder.stat().st_ctime < (status.created_ms or 0) / 1000 - _CLOCK_SKEW_SECONDS:
        return False
    if await runner.retry(runner.work.agent_context, runner.session):
        return True
    found = await runner.retry(runner.work.conversation, runner.session, runner.turn.id, 1)
    return found.has_earlier or any(len(turn["siblings"]) > 1 for turn in found.turns)


def _read(file: Path) -> FolderRecord | None:
    try:
        return msgspec.json.decode(file.read_bytes(), type=FolderRecord)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
