"""The async publisher on a thread of its own, so that a caller who blocks does not stop the lease."""

import atexit
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from anyio.from_thread import BlockingPortal, start_blocking_portal

from relay.agents.publisher import Filter, Message, Model, Publisher
from relay.agents.turn import ALLOW_OR_REJECT, Turn
from relay.client.http import Token


class BlockingTurn:
    """`Turn`, without `await`."""

    def __init__(self, portal: BlockingPortal, turn: Turn) -> None:
        self._call, self._turn = portal.call, turn
        self.session_id, self.id = turn.session_id, turn.id
        self.stop_reason: str | None = None

    @property
    def cancelled(self) -> bool:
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

    def send(self, frame: Message) -> None:
        self._call(self._turn.send, frame)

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
    """`Publisher`, without `await`. It may be shared between threads."""

    def __init__(
        self,
        url: str | None = None,
        *,
        token: Token = None,
        filter: Filter | None = None,
        name: str | None = None,
        **settings: Any,
    ) -> None:
        self._publisher = Publisher(url, token=token, filter=filter, name=name, **settings)
        self._stack = contextlib.ExitStack()
        self._portal = self._stack.enter_context(start_blocking_portal())
        self._stack.enter_context(self._portal.wrap_async_context_manager(self._publisher))
        # Left to the garbage collector at exit, closing would wait for a thread that is gone by then.
        atexit.register(self.close)
        self._stack.callback(atexit.unregister, self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    @contextlib.contextmanager
    def turn(self, session_id: str) -> Iterator[BlockingTurn]:
        with self._portal.wrap_async_context_manager(self._publisher.turn(session_id)) as turn:
            blocking = BlockingTurn(self._portal, turn)
            yield blocking
            turn.stop_reason = blocking.stop_reason

    def send(self, session_id: str, frame: Message) -> None:
        self._portal.call(self._publisher.send, session_id, frame)

    def flush(self) -> None:
        self._portal.call(self._publisher.flush)

    def close(self) -> None:
        self._stack.close()
