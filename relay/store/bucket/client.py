"""The bucket, through obstore, which is imported only if there is one."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple
from urllib.parse import unquote, urlsplit

from relay.protocol.errors import RelayError
from relay.settings import Settings, data_folder
from relay.store.bucket.layout import MARKER
from relay.store.redis.address import embedded_url

if TYPE_CHECKING:
    from obstore.store import ObjectStore

_THREADS = 56

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


def local_folder(settings: Settings) -> Path | None:
    """The archive in the embedded Redis's data folder, if that is the Redis in use."""
    if settings.redis in ("", embedded_url(settings)):
        return data_folder(settings) / "archive"
    url = urlsplit(settings.redis)  # A worker may be given the socket, and not the folder.
    beside = Path(unquote(url.path)).parent / "archive"
    return beside if url.scheme == "unix" and (beside / MARKER).exists() else None


def archive_url(settings: Settings) -> str:
    return settings.archive or (folder.as_uri() if (folder := local_folder(settings)) else "")


class BucketError(RelayError):
    """A call to the bucket has failed. The detail quotes obstore, and so differs from try to try."""


class Bucket:
    """A call that fails raises `archive_unavailable`, or `no_archive` if there is no URL."""

    def __init__(self, settings: Settings) -> None:
        self.url = archive_url(settings)
        self._folder = Path(unquote(urlsplit(self.url).path)) if self.url.startswith("file:") else None
        self.is_beside_redis = self._folder is not None and self._folder == local_folder(settings)
        self._store: ObjectStore | None = None
        self._writers: dict[int, ObjectStore] = {}
        """A cloud has one store for each size of write. The key is the largest write for that store."""
        self._threads = ThreadPoolExecutor(_THREADS, "relay-archive")

    def open(self) -> "ObjectStore":
        """Raises ValueError for a URL or a variable that cannot work. It sends no request."""
        if not self.url:
            raise RelayError("no_archive", "older history is in the archive, and --archive is not set here")
        if self._store is None:
            from obstore.exceptions import BaseError
            from obstore.store import LocalStore

            from relay.store.bucket import cloud

            try:
                # The data folder holds every conversation, and obstore would make it for all to read.
                if self._folder and self.is_beside_redis:
                    self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                if self._folder:
                    self._store = LocalStore(self._folder, mkdir=True, automatic_cleanup=True)
                else:
                    self._store, self._writers = cloud.open_stores(self.url)
            except (BaseError, OSError, cloud.BadOption) as error:
                raise ValueError(f"--archive: cannot use {self.url}: {_cause(error)}") from None
        return self._store

    async def get(self, path: str) -> bytes | None:
        with self._trying("read") as store, contextlib.suppress(FileNotFoundError):
            return await self._run(lambda: store.get(path).bytes().to_bytes())
        return None

    async def put(self, path: str, data: bytes) -> None:
        with self._trying("write to", len(data)) as store:
            # The parts of a multipart upload would outlast a crash, and no listing would show them.
            await self._run(lambda: store.put(path, data, use_multipart=False))
            if self._folder:
                await self._run(_sync, self._folder, path)

    async def delete(self, paths: Sequence[str]) -> None:
        for path in paths:
            with self._trying("delete from", 0) as store, contextlib.suppress(FileNotFoundError):
                if self._folder and "#" in path:
                    (self._folder / path).unlink()
                else:
                    await self._run(store.delete, path)

    async def walk(self, folder: str = "") -> AsyncIterator[tuple[str, int]]:
        """The path and size of every object under a folder."""
        with self._trying("list") as store:
            pages = store.list(folder or None, chunk_size=1000)
            while found := await self._run(lambda: next(pages, None)):
                for each in found:
                    yield each["path"], each["size"]

    async def sizes(self, folder: str) -> dict[str, int]:
        """In a folder, a put that was cut off leaves `NAME#1`, which obstore does not list."""
        found = {path: size async for path, size in self.walk(folder)}
        if root := self._folder:
            with self._trying("list"), contextlib.suppress(FileNotFoundError):
                cut_off = await self._run(list, (root / folder).rglob("*#*"))
                found = dict.fromkeys((str(path.relative_to(root)) for path in cut_off), 0) | found
        return found

    async def _run(self, call: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Run a blocking obstore call in a thread that Python waits for when it exits.

        obstore's async calls answer from threads that Python does not wait for, and a late answer aborts the
        process (PyO3/pyo3-async-runtimes#40). The event loop's own few threads are left free for looking up
        Redis's name.
        """
        return await asyncio.get_running_loop().run_in_executor(self._threads, call, *arguments)

    @contextlib.contextmanager
    def _trying(self, verb: str, written: int | None = None) -> Iterator["ObjectStore"]:
        """A call that changes the bucket says how many bytes are `written`."""
        store = self.open()
        if written is not None:
            store = next((each for most, each in self._writers.items() if written <= most), store)
        from obstore.exceptions import BaseError

        try:
            yield store
        except (BaseError, OSError) as error:
            detail = f"cannot {verb} the archive {self.url}: {_cause(error)}"
            raise BucketError("archive_unavailable", detail) from None


def _cause(error: Exception) -> str:
    return " ".join(str(error).partition("\n\nDebug source")[0].split())[:500]


def _sync(folder: Path, path: str) -> None:
    """obstore does not wait for the disk, and Redis is about to let go of the only other copy."""
    for part in (Path(path), *Path(path).parents):
        with contextlib.suppress(FileNotFoundError):  # The object has been erased already.
            descriptor = os.open(folder / part, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
