"""Appends the frames of a file or a pipe as they come. It adds no frame and holds no lease."""

import asyncio
import base64
import contextlib
import functools
import queue
import secrets
import threading
from collections.abc import Callable, Iterator
from typing import BinaryIO

from relay.agents.publishing.targets import Target
from relay.protocol import frames, jsontext, subjects
from relay.protocol.errors import RelayError, is_about_frame
from relay.protocol.frames import Limits
from relay.protocol.turns import MarkedFrame
from relay.protocol.writes import batches
from relay.retries import Halving, retry
from relay.settings import Settings, secret

_BATCH_FRAMES, _BATCH_BYTES = 1000, 1024 * 1024
_FIRST_CONTACT_SECONDS = 2.0


class Pipe:
    def __init__(self, source: BinaryIO, settings: Settings) -> None:
        self.stored = 0
        self.offset = 0
        self.in_doubt = 0
        """Frames that were sent, and neither acknowledged nor refused."""
        self.without_subject = 0
        """Stored frames whose `_meta.relay.sub` was left out, because the token may not name it."""
        self._may_name_others = True
        self._source = source
        self._settings = settings
        self._read: queue.SimpleQueue[MarkedFrame | Exception | None] = queue.SimpleQueue()
        self._room = threading.Condition()
        self._held = 0
        self._halving = Halving(_BATCH_FRAMES)

    async def run(self, target: Target, session: str, progress: Callable[[int], None]) -> None:
        """Append until the source ends. `progress` is called with the size of each stored batch.

        A bad line raises RelayError, once all the frames before it are stored.
        """
        threading.Thread(target=self._read_source, daemon=True).start()
        try:
            while True:
                batch, end = await asyncio.to_thread(self._next_batch)
                if batch:
                    if not self.stored:
                        await _check_address(target, session)
                    await self._store(target, session, batch)
                    progress(sum(len(frame.data) + 1 for frame in batch))
                if isinstance(end, Exception):
                    raise end
                if end:
                    return
        finally:
            self._read.put(None)  # This frees the thread that waits for the next batch.

    async def _store(self, target: Target, session: str, batch: list[MarkedFrame]) -> None:
        while part := batch[: self._halving.frames]:
            self.in_doubt = len(part)
            sent = part if self._may_name_others else self._without_others(part)
            append = functools.partial(target.append, session, sent, key=secrets.token_hex(16))
            try:
                ack = await retry(append, self._settings.publish_timeout, _is_unreachable)
            except RelayError as error:
                self.in_doubt *= _is_unreachable(error)
                # Only the relay knows a token's scopes, so the frames are first sent with their subjects.
                if error.code == "forbidden" and self._may_name_others and self._without_others(part) != part:
                    self._may_name_others = False
                    continue
                if not is_about_frame(error):
                    raise
                if cause := self._halving.refuse(len(part), error):
                    raise RelayError(error.code, f"frame {self.stored + 1}: {cause}") from None
            else:
                self.offset, self.stored, self.in_doubt = ack.offset, self.stored + len(part), 0
                self.without_subject += sum(ours is not given for ours, given in zip(sent, part, strict=True))
                batch = batch[len(part) :]

    def _without_others(self, part: list[MarkedFrame]) -> list[MarkedFrame]:
        own = _subject_in(secret(self._settings, "token"))
        return [
            frames.parse(subjects.without_others(frame.data, own), frames.NO_LIMITS)
            if subjects.names_another(frame.data, own)
            else frame
            for frame in part
        ]

    def _read_source(self) -> None:
        limits = Limits(self._settings.max_frame_bytes, self._settings.max_depth)
        try:
            for frame in batches.parse_lines(self._lines(), limits):
                with self._room:
                    self._room.wait_for(lambda: self._held < 2 * _BATCH_BYTES)
                    self._held += len(frame.data)
                self._read.put(frame)
        except (RelayError, OSError) as error:
            self._read.put(error)
        self._read.put(None)

    def _lines(self) -> Iterator[bytes]:
        """The source's lines, cut at just over the limit on a frame.

        A frame that is cut is refused. The pieces of a JSON array's long line are joined again by the parser.
        """
        return iter(lambda: self._source.readline(self._settings.max_frame_bytes + 1024), b"")

    def _next_batch(self) -> tuple[list[MarkedFrame], Exception | bool]:
        """The frames that are ready, and whether or why the source has ended."""
        batch: list[MarkedFrame] = []
        size = 0
        while not batch or (len(batch) < _BATCH_FRAMES and size < _BATCH_BYTES and not self._read.empty()):
            if not isinstance(item := self._read.get(), MarkedFrame):
                return batch, item or True
            batch.append(item)
            size += len(item.data)
        with self._room:
            self._held -= size
            self._room.notify()
        return batch, False


async def _check_address(target: Target, session: str) -> None:
    """Fail early for a wrong address, before any frame is in doubt.

    The append is empty and names a turn that cannot exist, so it changes nothing.
    """
    try:
        await retry(lambda: target.append(session, [], turn=1), _FIRST_CONTACT_SECONDS, _is_unreachable)
    except RelayError as error:
        if error.code != "turn_ended":
            raise


def _subject_in(token: str) -> str | None:
    """The `sub` claim of a JWT, unverified: the relay checks it."""
    with contextlib.suppress(ValueError, IndexError):
        subject = jsontext.member(jsontext.loads(base64.urlsafe_b64decode(token.split(".")[1] + "==")), "sub")
        return subject if isinstance(subject, str) else None
    return None


def _is_unreachable(error: RelayError) -> bool:
    """Whether to retry. A full Redis is reported at once, since a person is watching this command."""
    return error.code in ("unavailable", "overloaded")
