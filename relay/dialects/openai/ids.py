"""The ids of responses and their items. Each says where it is in the log, so nothing has to be looked up."""

import base64
import re
from typing import NamedTuple

from relay.protocol.errors import RelayError
from relay.protocol.names import check_name
from relay.protocol.offsets import MAX_OFFSET

_RESPONSE = re.compile(r"resp_([0-9a-f]{1,14})_([0-9a-f]{1,14})_([\w-]{2,1100})", re.ASCII)
_ITEM = re.compile(r"[a-z]{2,4}_([0-9a-f]{1,14})_([0-9a-f]{1,14})_[0-9a-fx]+_([\w-]{2,1100})", re.ASCII)


class ResponseId(NamedTuple):
    session: str
    turn: int
    after: int = 0
    """The offset of the request at which the turn's previous response has ended, or 0 for its first."""

    def __str__(self) -> str:
        return f"resp_{self._place}_{self._session}"

    def item(self, kind: str, offset: int | str, number: int = 0) -> str:
        """The id of the item that the entry at `offset` has begun. `number` counts further items of that."""
        key = f"{int(offset) - self.turn:x}" + (f"x{number}" if number else "")
        return f"{kind}_{self._place}_{key}_{self._session}"

    @property
    def _place(self) -> str:
        return f"{self.turn:x}_{self.after and self.after - self.turn:x}"

    @property
    def _session(self) -> str:
        return base64.urlsafe_b64encode(self.session.encode()).decode().rstrip("=")

    @classmethod
    def parse(cls, text: object) -> "ResponseId | None":
        return cls._of(_RESPONSE, text)

    @classmethod
    def of_item(cls, item_id: object) -> "ResponseId | None":
        """The response that has the item. None for an id that this relay has not made."""
        return cls._of(_ITEM, item_id)

    @classmethod
    def _of(cls, form: re.Pattern[str], text: object) -> "ResponseId | None":
        if not (found := isinstance(text, str) and form.fullmatch(text)):
            return None
        turn, distance = int(found[1], 16), int(found[2], 16)
        try:
            session = check_name(base64.urlsafe_b64decode(found[3] + "==").decode())
        except (ValueError, RelayError):
            return None
        return cls(session, turn, distance and turn + distance) if 0 < turn <= MAX_OFFSET - distance else None
