"""Where a session's files lie in the bucket, and the document that describes one. This is public. No I/O.

A file is a series of parts and a description, which is written last. So a replica holds one part at a time
and needs no disk, and a listing shows all that a cut upload has left, which a multipart upload would hide.
"""

import re
import zlib
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import msgspec

from relay.protocol.errors import RelayError
from relay.protocol.files import ID_PATTERN
from relay.store.bucket import layout

PART_BYTES = 1024 * 1024

# In a folder, a put that was cut off leaves `NAME#1`.
_OBJECT = re.compile(
    rf"({layout.SESSIONS}/[0-9a-f]{{32}}/files/([0-9]{{1,15}}))/({ID_PATTERN})\.(json|[0-9]{{6,}})(#[0-9]+)?"
)


class StoredFile(msgspec.Struct, frozen=True, rename="camel"):
    """A file's description."""

    session_id: str
    session_created: int
    """When the session was made, in ms."""
    id: str
    name: str
    media_type: str
    size: int
    part_bytes: Annotated[int, msgspec.Meta(ge=1)]
    """The size of each part but the last."""
    crc32: list[int]
    """The checksum of each part."""

    @property
    def folder(self) -> str:
        return folder_of(self.session_id, self.session_created)

    def parts(self) -> Iterator[tuple[str, int]]:
        """The path and the size of each part."""
        for number, start in enumerate(range(0, self.size, self.part_bytes)):
            yield part_path(self.folder, self.id, number), min(self.part_bytes, self.size - start)

    def is_part(self, number: int, data: bytes) -> bool:
        return self.crc32[number : number + 1] == [zlib.crc32(data)]


class FileObject(NamedTuple):
    """What an object's path says of it."""

    folder: str
    session_created: int
    file_id: str
    is_description: bool


def home_of(session: str) -> str:
    return f"{layout.home_of(session)}/files"


def folder_of(session: str, created_ms: int) -> str:
    """An id that has expired can be used again. A session has files before it has a first offset."""
    return f"{home_of(session)}/{created_ms}"


def parse_folder(folder: str) -> tuple[str, int]:
    """The id's hash, and when the session was made."""
    _, hashed, _, created = folder.split("/")
    return hashed, int(created)


def description_path(folder: str, file_id: str) -> str:
    return f"{folder}/{file_id}.json"


def part_path(folder: str, file_id: str, number: int) -> str:
    return f"{folder}/{file_id}.{number:06}"


def parse_path(path: str) -> FileObject | None:
    if not (match := _OBJECT.fullmatch(path)):
        return None
    return FileObject(match[1], int(match[2]), match[3], match[4] == "json" and not match[5])


def parse_description(data: bytes, path: str) -> StoredFile:
    try:
        file = msgspec.json.decode(data, type=StoredFile)
    except ValueError as error:
        raise RelayError("archive_damaged", f"{path} is damaged: {error}") from None
    if description_path(file.folder, file.id) != path:
        raise RelayError("archive_damaged", f"{path} describes another file")
    return file
