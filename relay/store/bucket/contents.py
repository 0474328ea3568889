"""What the bucket has: a session's manifests, and all its sessions' folders."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from relay.store.bucket import file_layout, layout
from relay.store.bucket.client import Bucket

_AT_ONCE = 32

T = TypeVar("T")
ReportProgress = Callable[[str, int, int | None], None]
"""Called with the current activity, the amount that is done, and the total."""


async def read_manifest(bucket: Bucket, folder: str, name: str = layout.MANIFEST) -> layout.Manifest | None:
    """Raises `archive_damaged` for one that cannot be understood."""
    data = await bucket.get(path := f"{folder}/{name}")
    return None if data is None else layout.parse_manifest(data, path)


async def named_segments(bucket: Bucket, folder: str, paths: list[str]) -> set[str]:
    """The segments that the manifests among these paths name, and their folded turns."""
    names = [path.removeprefix(folder + "/") for path in paths if layout.is_manifest(path)]
    manifests = [await read_manifest(bucket, folder, name) for name in names]
    return layout.with_folded(each.name for manifest in manifests if manifest for each in manifest.segments)


async def folders_in(bucket: Bucket, progress: ReportProgress) -> tuple[list[str], list[str], list[str]]:
    """The sessions' folders, their folders of files, and the objects that have no place in the layout."""
    folders, of_files, others = dict[str, None](), set[str](), list[str]()
    async for path, _ in bucket.walk():
        if folder := layout.folder_in(path):
            folders[folder] = None
            progress("Listing the bucket", len(folders), None)
        elif found := file_layout.parse_path(path):
            of_files.add(found.folder)
        elif path not in (layout.MARKER, layout.OWNER, layout.PROBE) and not layout.is_of_a_delete(path):
            others.append(path)
    return sorted(folders), sorted(of_files), others


async def has_sessions(bucket: Bucket) -> bool:
    return await anext(bucket.walk(layout.SESSIONS), None) is not None


async def map_in_batches(
    work: Callable[[str], Awaitable[T]], folders: list[str], progress: ReportProgress, doing: str
) -> AsyncIterator[T]:
    """The result of `work` for each folder, in order. The folders of one batch are worked on at once."""
    for start in range(0, len(folders), _AT_ONCE):
        progress(doing, start, len(folders))
        for result in await asyncio.gather(
            *map(work, folders[start : start + _AT_ONCE]), return_exceptions=True
        ):
            if isinstance(result, BaseException):
                raise result
            yield result
    progress(doing, len(folders), len(folders))
