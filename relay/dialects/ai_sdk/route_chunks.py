"""Passes a route's own chunks on. It adds only the message's id, and marks what was cut off."""

from relay.dialects.ai_sdk.assistant import is_silent
from relay.dialects.chat.encoder import Events
from relay.protocol.conversation.items import EndingItem, Object
from relay.protocol.conversation.revisions import Revision

_NOT_OF_THE_MESSAGE = ("abort", "error")


class RouteChunks:
    def __init__(self, fallback_id: str) -> None:
        """The message gets `fallback_id` if the route names none. A client's own id would stay unknown."""
        self._id = fallback_id
        self._waiting: Events | None = []
        """The response's first chunks, until one shows something. An id would show an empty message."""
        self._deltas: dict[object, Object] = {}
        """The chunk that carries each delta of a text, by the text's ACP `messageId`."""
        self._open_calls: dict[str, Object] = {}
        """For each call that has no outcome, the chunk that would give it an error."""
        self._first_offsets: dict[str, int] = {}
        self._in_step: set[str] = set()
        self._has_aborted = False

    def start_response(self, *, is_retry: bool) -> None:
        """A retry goes on with the same message, whichever id the route gives it."""
        if self._waiting is not None or not is_retry:
            self._waiting = []

    def withdraw(self, revision: Revision) -> Events:
        """Forget the open calls that are withdrawn. Returns the chunks that would give each an error."""
        withdrawn = [call for call in self._open_calls if revision.covers(self._first_offsets[call])]
        return [self._open_calls.pop(call) | {"errorText": revision.summary} for call in withdrawn]

    def template_of(self, message_id: str | None) -> Object | None:
        return self._deltas.get(message_id)

    def add(self, chunk: Object, offset: int, message_id: object) -> Events:
        if (call := str(chunk.get("toolCallId"))) not in self._open_calls:
            self._first_offsets[call] = offset
        self._track(chunk, str(message_id))
        if self._waiting is None:
            # A client shows a message twice if its id changes after it has been shown.
            return [
                chunk | {"messageId": self._id}
                if "messageId" in chunk and chunk["type"] == "start"
                else chunk
            ]
        if is_silent(chunk) and (chunk["type"].startswith("data-") or chunk["type"] in _NOT_OF_THE_MESSAGE):
            return [chunk]
        self._waiting.append(chunk)
        if is_silent(chunk):
            return []
        chunks, self._waiting = self._waiting, None
        if chunk["type"] == "start" and isinstance(chunk.get("messageId"), str):
            self._id = chunk["messageId"]
        start = chunks.pop(0) if chunks[0]["type"] == "start" else {"type": "start"}
        return [start | {"messageId": self._id}, *chunks]

    def end(self, ending: EndingItem) -> Events:
        """Unless the route has ended the turn itself, open calls get an error, since models refuse those."""
        has_message = self._waiting is None
        chunks, self._waiting = self._waiting or [], None
        was_cancelled = ending.stop_reason == "cancelled" and not self._has_aborted
        was_cut_off = ending.error and ending.stop_reason != "error"
        if was_cancelled or was_cut_off:
            why = {"errorText": f"The turn ended first: {ending.stop_reason}."}
            chunks += [chunk | why for chunk in self._open_calls.values()]
        if was_cut_off and has_message:  # Without this, half an answer would look whole after a reload.
            metadata = {"stopReason": ending.stop_reason, "error": ending.error}
            chunks.append({"type": "message-metadata", "messageMetadata": metadata})
        if ending.error:
            return [*chunks, {"type": "error", "errorText": ending.error["message"]}]
        return [*chunks, {"type": "abort"}] if was_cancelled else chunks

    def _track(self, chunk: Object, message_id: str) -> None:
        kind, call = chunk["type"], str(chunk.get("toolCallId"))
        if kind in ("text-start", "reasoning-start"):
            self._deltas[message_id] = {"type": kind.replace("start", "delta"), "id": chunk.get("id")}
        elif kind in ("text-end", "reasoning-end"):
            self._deltas.pop(message_id, None)
        elif kind == "tool-input-start":
            named = {"toolCallId": call, "toolName": chunk.get("toolName")}
            self._open_calls[call] = {"type": "tool-input-error", **named, "input": {}}
            self._in_step.add(call)
        elif kind == "tool-input-available" or chunk.get("preliminary"):
            self._open_calls[call] = {"type": "tool-output-error", "toolCallId": call}
            self._in_step.add(call)
        elif kind == "tool-input-error" or kind.startswith("tool-output-"):
            self._open_calls.pop(call, None)
        elif kind == "start-step":
            self._in_step = set()
        elif kind == "reset-step":
            self._open_calls = {
                name: each for name, each in self._open_calls.items() if name not in self._in_step
            }
        self._has_aborted |= kind == "abort"
