"""The items of one response, and the events that add and finish each.

The API repeats what it has streamed: a text in three events at its end, and every item in the response's last
event. So a reader would hold its whole answer in memory. Past a limit it holds a placeholder instead, which
the route fills from the log as it writes the event.
"""

import re

from relay.dialects.chat.encoder import Events
from relay.protocol import jsontext
from relay.protocol.conversation import placeholders
from relay.protocol.conversation.items import Object

KEPT_BYTES = 64 * 1024
PLACEHOLDER = re.compile(rf'"{placeholders.TOKEN} of (\d+) ([\w-]+)"'.encode())
"""Has an offset, and the id of a text that was whole by then or of a response that had ended there."""


def placeholder(offset: int, name: object) -> str:
    return f"{placeholders.TOKEN} of {offset} {name}"


class Output:
    def __init__(self, room: float) -> None:
        self.items: dict[int, Object] | None = {}
        """The finished items by their indexes. None once they have outgrown the room."""
        self._room, self._keys = room, list[str]()
        self._withdrawn: set[int] = set()

    def add(self, key: str, item: Object) -> tuple[int, Object]:
        """Returns the item's index and its event. `key` is that of the conversation's item."""
        self._keys.append(key)
        index = len(self._keys) - 1
        return index, {"type": "response.output_item.added", "output_index": index, "item": item}

    def finish(self, index: int, item: Object, *, is_whole: bool = True) -> Object:
        """Returns the event. An item that has a placeholder is not whole."""
        self._room -= len(jsontext.dumps(item)) if is_whole else self._room + 1
        if self._room < 0:
            self.items = None
        elif self.items is not None:
            self.items[index] = item
        return {"type": "response.output_item.done", "output_index": index, "item": item}

    def withdraw(self, keys: set[str]) -> None:
        """A stream cannot take back what it has sent, but the finished response leaves it out."""
        self._withdrawn |= {index for index, key in enumerate(self._keys) if key in keys}

    @property
    def shown(self) -> list[Object]:
        return [item for index, item in sorted((self.items or {}).items()) if index not in self._withdrawn]


class Text:
    """A message or a reasoning item that is open."""

    def __init__(self, output: Output, key: str, item_id: str, *, is_thought: bool, room: float) -> None:
        self._output, self._id, self._is_thought, self._room = output, item_id, is_thought, room
        self._escaped: bytearray | None = bytearray()
        """The text so far, as JSON has it between the quotes. None once it has outgrown the room."""
        index, added = output.add(key, self._item([], "in_progress"))
        self._place: Object = {"item_id": item_id, "output_index": index, f"{self._list}_index": 0}
        self.starting: Events = [added, self._part_event("added", "")]
        self.delta_template = self._text_event("delta")

    def grow(self, escaped: bytes) -> None:
        if self._escaped is not None:
            self._escaped += escaped
            if len(self._escaped) > self._room:
                self._escaped = None

    def whole(self, offset: int) -> str:
        if self._escaped is None:
            return placeholder(offset, self._id)
        return jsontext.well_formed(jsontext.loads(b'"%b"' % bytes(self._escaped)))

    def end(self, text: str, status: str) -> Events:
        item = self._item([self._part(text)], status)
        done = self._output.finish(self._place["output_index"], item, is_whole=self._escaped is not None)
        return [self._text_event("done") | {"text": text}, self._part_event("done", text), done]

    @property
    def _list(self) -> str:
        return "summary" if self._is_thought else "content"

    def _item(self, parts: list[Object], status: str) -> Object:
        kind = {"type": "reasoning"} if self._is_thought else {"type": "message", "role": "assistant"}
        return {"id": self._id, **kind, "status": status, self._list: parts}

    def _part(self, text: str) -> Object:
        if self._is_thought:
            return {"type": "summary_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _part_event(self, step: str, text: str) -> Object:
        kind = "reasoning_summary_part" if self._is_thought else "content_part"
        return {"type": f"response.{kind}.{step}", **self._place, "part": self._part(text)}

    def _text_event(self, step: str) -> Object:
        if self._is_thought:
            return {"type": f"response.reasoning_summary_text.{step}", **self._place}
        return {"type": f"response.output_text.{step}", **self._place, "logprobs": []}
