"""A response that is not streamed. It follows the same events, and sends only the last one's `response`."""

from collections.abc import Iterable, Sequence
from functools import partial

from relay.dialects.chat.dialect import Fill, TurnDialect
from relay.dialects.openai.encoder import ResponseEncoder
from relay.protocol import jsontext
from relay.protocol.conversation.items import Object
from relay.protocol.reads.entries import Deferred, Piece
from relay.protocol.reads.stream_events import Event


class WholeResponse:
    def __init__(self, streamed: TurnDialect, encoder: ResponseEncoder, head: Object, fill: Fill) -> None:
        self.name, self.finished = streamed.name, False
        self._streamed, self._encoder, self._head, self._fill = streamed, encoder, head, fill

    def opening(self) -> bytes:
        return b""

    def shared_encoder(self) -> None:
        return None

    def encode(self, events: Sequence[Event]) -> Iterable[Piece]:
        for _ in self._streamed.encode(events):
            yield b""
        if self._streamed.finished:
            self.finished, last = True, self._encoder.last_event
            yield Deferred(partial(self._fill, jsontext.dumps(last.get("response") or self._cut_off(last))))

    def _cut_off(self, event: Object) -> Object:
        """The status 200 has been sent. If the connection were cut, the SDK would ask again by itself."""
        error = {"code": "server_error", "message": event["message"], "reason": event["code"]}
        return self._head | {"status": "incomplete", "error": error, "output": [], "notices": []}
