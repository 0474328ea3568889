"""Runs the async publisher on its own thread, so that the lease is renewed even while the caller blocks."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from relay.agents.publishing.publisher import Publisher
from relay.agents.publishing.sender import Filter, FrameLike, Model
from relay.agents.publishing.turn import Turn
from relay.client.http import Token
from relay.client.loop_thread import LoopThread
from relay.protocol.permissions import ALLOW_OR_REJECT


class BlockingTurn:
    """`Turn`, without `await`."""

    def __init__(self, loop: LoopThread, turn: Turn) -> None:
        self._call, self._check, self._turn = loop.call, loop.check, turn
        self.session_id, self.id = turn.session_id, turn.id
        self.stop_reason: str | None = None

    @property
    def cancelled(self) -> bool:
        self._check()  # In a child of fork(), the flag would never change.
        return self._turn.cancelled.is_set()

    @property
    def answered_by(self) -> str | None:
        return self._turn.answered_by

    def text(self, text: str) -> None:
        self._call(self._turn.text, text)

    def thought(self, text: str) -> None:
        self._call(self._turn.thought, text)

    def update(self, update: Mapping[str, Any] | Model) -> None:
        self._call(self._turn.update, update)

    @property
    def message_id(self) -> str | None:
        return self._turn.message_id

    def revise(self, message_id: str, text: str, *, turn: int | None = None) -> None:
        self._call(functools.partial(self._turn.revise, message_id, text, turn=turn))

    def withdraw(
        self, message_id: str | None = None, *, tool_call_id: str | None = None, turn: int | None = None
    ) -> None:
        self._call(functools.partial(self._turn.withdraw, message_id, tool_call_id=tool_call_id, turn=turn))

    def send(self, frame: FrameLike) -> None:
        self._call(self._turn.send, frame)

    def usage(self, **tokens: int) -> None:
        self._call(functools.partial(self._turn.usage, **tokens))

    def flush(self) -> None:
        self._call(self._turn.flush)

    def request_permission(
        self,
        tool_call: Mapping[str, Any] | Model,
        options: Sequence[Mapping[str, Any] | Model] = ALLOW_OR_REJECT,
    ) -> str | None:
        choice: str | None = self._call(self._turn.request_permission, tool_call, options)
        return choice


class BlockingPublisher:
    """`Publisher`, without `await`. It may be shared between threads, and used after `fork()`."""

    def __init__(
        self,
        url: str | None = None,
        *,
        token: Token = None,
        filter: Filter | None = None,
        name: str | None = None,
        **settings: Any,
    ) -> None:
        self._make = functools.partial(Publisher, url, token=token, filter=filter, name=name, **settings)
        # There is one entry for each process id. A child of fork() keeps its parent's entry, because
        # garbage collection of that entry would close the sockets that the two processes share.
        self._opened: dict[int, tuple[LoopThread, Publisher]] = {}
        self._closed = False
        self._for_this_process()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._closed = True
        if opened := self._opened.get(os.getpid()):
            opened[0].__exit__(*exception)

    @contextlib.contextmanager
    def turn(self, session_id: str) -> Iterator[BlockingTurn]:
        loop, publisher = self._for_this_process()
        with loop.within(publisher.turn(session_id)) as turn:
            blocking = BlockingTurn(loop, turn)
            yield blocking
            turn.stop_reason = blocking.stop_reason

    def send(self, session_id: str, frame: FrameLike) -> None:
        loop, publisher = self._for_this_process()
        loop.call(publisher.send, session_id, frame)

    def flush(self) -> None:
        loop, publisher = self._for_this_process()
        loop.call(publisher.flush)

    def close(self) -> None:
        self.__exit__(None, None, None)

    def _for_this_process(self) -> tuple[LoopThread, Publisher]:
        """Opens a publisher on first use. It takes no lock, since a child could inherit one that is held."""
        if self._closed:
            raise RuntimeError("the publisher is closed")
        if (pid := os.getpid()) not in self._opened:
            publisher, loop = self._make(), LoopThread(finish_calls=True)
            loop.enter_context(loop.within(publisher))
            if self._opened.setdefault(pid, (loop, publisher))[0] is not loop:
                loop.close()  # Another thread has opened one in the meantime.
        return self._opened[pid]
