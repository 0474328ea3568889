"""Making turns by hand, and searching everything that an install has stored."""

import contextlib
import gzip
import json
import zlib

import msgspec

from relay.protocol.conversation.folded import PackedTurn
from relay.store.bucket import folded_segments
from tests.harness.streams import chunk, ending, lines, prompt, update


def said(text, name):
    return update("agent_message_chunk", messageId=name, content={"type": "text", "text": text})


def revision(**params):
    return {"jsonrpc": "2.0", "method": "_relay/revision", "params": {"sessionId": "s", **params}}


async def publish(chat, *frames):
    response = await chat.request("POST", "/frames", content=lines(frames))
    assert response.status_code == 200, response.text


async def add_turn(chat, text, *answer, parent=None, blocks=()):
    """Returns the turn's id."""
    first = prompt(text)
    first["params"]["prompt"] += blocks
    first["params"] |= {} if parent is None else {"_meta": {"relay": {"parent": parent}}}
    await publish(chat, first, *(chunk(each) if isinstance(each, str) else each for each in answer), ending())
    return (await chat.turns(last=1))[0]["turn"]


async def rate(chat, turn, rating, **more):
    return await chat.request("PUT", f"/turns/{turn}/feedback", json={"rating": rating, **more})


def in_redis(client, pattern="*"):
    """Every key and value, with folded turns unpacked."""
    reads = {
        b"string": lambda key: [client.get(key) or b""],
        b"hash": lambda key: [part for pair in client.hgetall(key).items() for part in pair],
        b"zset": lambda key: client.zrange(key, 0, -1),
        b"stream": lambda key: [part for _, fields in client.xrange(key) for part in fields.values()],
        b"none": lambda key: [],
    }
    found = [part for key in client.scan_iter(pattern) for part in (key, *reads[client.type(key)](key))]
    for part in list(found):
        with contextlib.suppress(msgspec.DecodeError):
            found.append(
                zlib.decompress(msgspec.msgpack.decode(part.partition(b" ")[2], type=PackedTurn).body)
            )
    return b"\n".join(found)


def in_folder(folder):
    """Every file's path and content, with segments and folded turns unpacked."""
    found = []
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            found += [bytes(path), data := path.read_bytes() if path.is_file() else b""]
            if path.suffix == ".gz":
                found.append(gzip.decompress(data))
            elif path.suffix == ".folded":
                found += [zlib.decompress(each.body) for each in folded_segments.parse(data)]
    return b"\n".join(found)


def manifest_of(place, session):
    found = [json.loads(data) for path, data in place.objects().items() if path.endswith("manifest.json")]
    return next((each for each in found if each["sessionId"] == session), {})
