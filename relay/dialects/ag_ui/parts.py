"""A user's message as ACP content blocks, from which the same message comes back.

Where a block cannot say all of its part, the block's `_meta` has the part too, without the text or the data.
"""

from collections.abc import Sequence

from relay.dialects.chat.content import File
from relay.protocol.conversation.ag_ui_frames import AG_UI_META
from relay.protocol.conversation.items import Object, is_text, object_or_empty, objects_in, string_or
from relay.protocol.errors import RelayError
from relay.protocol.jsontext import member, without

_TYPE_META = "partType"
"""Version 0.2 kept only the part's type, under this key."""
_MEDIA_PARTS = ("image", "audio", "video")


def blocks_of(content: object) -> list[Object]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    parts = objects_in(content)
    return [_block(part, is_alone=len(parts) == 1) for part in parts]


def content_of(blocks: Sequence[Object]) -> str | list[Object]:
    """The `content` of the user's message."""
    if len(blocks) == 1 and is_text(blocks[0]) and member(blocks[0], "_meta", AG_UI_META) is None:
        return str(blocks[0]["text"])
    return [part for block in blocks if (part := _part(block))]


def plain(block: Object) -> Object:
    """The block without what it keeps of its part."""
    meta = object_or_empty(block.get("_meta"))
    rest = without(meta, AG_UI_META, _TYPE_META)
    return without(block, "_meta") | ({"_meta": rest} if rest else {})


def url_in(part: object) -> str | None:
    is_url = member(part, "source", "type") == "url"
    url: str | None = string_or(member(part, "source", "value") if is_url else member(part, "url"), None)
    return url


def with_content_of(part: Object, file: File) -> Object:
    """A part that has a URL, with the file's content in place of that."""
    if part.get("type") == "binary":
        return without(part, "url") | {"data": file.data, "mimeType": file.media_type}
    inline = _file_part(file)
    return inline | part | {"source": inline["source"]}


def _block(part: Object, *, is_alone: bool) -> Object:
    if is_text(part):
        block, rest = {"type": "text", "text": part["text"]}, without(part, "text")
        return block | {"_meta": {AG_UI_META: {"part": rest}}} if is_alone or len(rest) > 1 else block
    is_binary = part.get("type") == "binary"  # Clients before 1.0 send these.
    holder = part if is_binary else object_or_empty(part.get("source"))
    name = next((each for each in ("data", "url", "id") if part.get(each)), "id") if is_binary else "value"
    if not isinstance(value := holder.get(name), str):
        raise RelayError("bad_request", "a part of a user's message needs a text or a source")
    is_inline = name == "data" or holder.get("type") == "data"
    filename = part.get("filename") if is_binary else member(part, "metadata", "filename")
    file = File.at("" if is_inline else value, holder.get("mimeType", f"{part.get('type')}/*"), filename)
    block = (file := file._replace(data=value) if is_inline else file).block()
    if _file_part(file) != part:
        payload = file.url or file.data
        is_cut = bool(payload) and value.endswith(payload)  # The rest is the start of a `data:` URL.
        rest = holder | {name: value.removesuffix(payload)} if is_cut else holder
        kept = {"part": rest if is_binary else part | {"source": rest}, **({"cut": name} if is_cut else {})}
        block.setdefault("_meta", {})[AG_UI_META] = kept
    return block


def _part(block: Object) -> Object | None:
    kept = object_or_empty(member(block, "_meta", AG_UI_META))
    part = object_or_empty(kept.get("part"))
    if is_text(block):
        return part | {"type": "text", "text": block["text"]}
    if (file := File.of(block)) is None:
        return None
    if not part:
        sent_as = member(block, "_meta", _TYPE_META)
        return _file_part(file) | ({"type": sent_as} if sent_as in (*_MEDIA_PARTS, "document") else {})
    holder = part if part.get("type") == "binary" else object_or_empty(part.get("source"))
    if isinstance(name := kept.get("cut"), str):
        holder = holder | {name: string_or(holder.get(name), "") + (file.url or file.data)}
    return holder if part.get("type") == "binary" else part | {"source": holder}


def _file_part(file: File) -> Object:
    kind = file.media_type.partition("/")[0]
    source = {"type": "url" if file.url else "data", "value": file.url or file.data}
    named = {"metadata": {"filename": file.name}} if file.name else {}
    part = {"type": kind if kind in _MEDIA_PARTS else "document"}
    return part | {"source": source | {"mimeType": file.media_type}} | named
