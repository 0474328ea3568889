"""A user's message as the parts of a completion's request. No I/O."""

import base64
import contextlib
from typing import NamedTuple

from relay.dialects.ag_ui.parts import blocks_of
from relay.dialects.chat.content import File
from relay.protocol.conversation.items import Object, is_text
from relay.protocol.jsontext import member

_AUDIO_FORMATS = {
    **dict.fromkeys(("audio/wav", "audio/x-wav", "audio/wave"), "wav"),
    **dict.fromkeys(("audio/mpeg", "audio/mp3"), "mp3"),
}
_SIGNATURES = {
    b"%PDF-": "application/pdf",
    b"\x89PNG": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
}


class Attachment(NamedTuple):
    """A file that is not text."""

    name: str
    part: Object | None
    """None if the API has no form for the file."""
    is_link: bool = False

    @property
    def is_image(self) -> bool:
        return bool(member(self.part, "type") == "image_url")

    @property
    def stand_in(self) -> str:
        return f"[The user attached {self.name}, which you cannot be given.]"


def parts_of(content: object, *, with_image_urls: bool) -> list[str | Attachment]:
    """`content` is that of an AG-UI message. A text file becomes text, which every model takes."""
    found: list[str | Attachment] = []
    for block in blocks_of(content):
        name = member(block, "_meta", "filename")
        if is_text(block):
            found.append(block["text"])
        elif isinstance(text := member(block, "resource", "text"), str):
            text = text.removeprefix("\ufeff")
            found.append(f"<file name={str(name or 'file')!r}>\n{text}\n</file>")
        elif file := File.of(block):
            found.append(_attachment(file, with_image_urls))
    return [each for each in found if each]


def _attachment(file: File, with_image_urls: bool) -> Attachment:
    file = file._replace(media_type=_media_type(file))
    name = (file.name or f"a file of the type {file.media_type}")[:100]
    part: Object | None = None
    is_fetched = with_image_urls and file.url.startswith(("https://", "http://"))
    if file.media_type.startswith("image/") and (is_fetched or not file.url):
        part = {"type": "image_url", "image_url": {"url": file.as_url}}
    elif file.url:
        return Attachment(name, None, is_link=True)
    elif form := _AUDIO_FORMATS.get(file.media_type):
        part = {"type": "input_audio", "input_audio": {"data": file.data, "format": form}}
    elif file.media_type == "application/pdf":
        part = {"type": "file", "file": {"filename": file.name or "file.pdf", "file_data": file.as_url}}
    return Attachment(name, part)


def _media_type(file: File) -> str:
    """A client may give a file no type, or one as vague as `image/*`."""
    with contextlib.suppress(ValueError):
        start = base64.b64decode(file.data[:8])
        for signature, media_type in _SIGNATURES.items():
            if start.startswith(signature):
                return media_type
    return file.media_type.partition(";")[0].strip().lower()
