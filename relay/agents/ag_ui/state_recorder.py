"""Stores an endpoint's state as its difference from what the log already says. No I/O.

An endpoint such as LangGraph's sends the whole state in every run. Stored as it comes, that would make the
log grow with the square of the turns.
"""

from relay.dialects.ag_ui.state import State, patch_if_shorter
from relay.protocol import frames, jsontext
from relay.protocol.conversation.ag_ui_frames import EVENT_METHOD, STATE_METHOD
from relay.protocol.conversation.items import Object
from relay.protocol.work import AgUiThread

_FEW_PATCH_BYTES = 16 * 1024


class StateRecorder:
    """Follows the state, and stores its whole value again whenever the patches since have outgrown it.

    So a reader never has to apply more patches than the state is long, and the log stays in proportion.
    """

    def __init__(self, session: str, given: AgUiThread, max_frame_bytes: int) -> None:
        self._session, self._max_bytes = session, max_frame_bytes // 2
        self._state, self._patch_bytes, self._state_bytes = State(given.state), given.patch_bytes, 0

    def record(self, event: Object) -> list[Object]:
        """The frames for a STATE_SNAPSHOT or a STATE_DELTA."""
        frame = frames.notification(EVENT_METHOD, {"sessionId": self._session, "event": event})
        if event["type"] == "STATE_DELTA":
            self._state.patch(patch := event["delta"])
        else:
            patch = patch_if_shorter(self._state.value, event["snapshot"])
            self._state.set(event["snapshot"])
            if patch is None:
                self._patch_bytes = 0
                return [frame]
            frame = self._frame(patch=patch, event=jsontext.without(event, "type", "snapshot"))
        self._patch_bytes += len(jsontext.dumps(patch))
        return [frame, *self._whole_value_if_due()]

    def _whole_value_if_due(self) -> list[Object]:
        if self._patch_bytes < max(_FEW_PATCH_BYTES, 2 * self._state_bytes):
            return []
        self._state_bytes = len(jsontext.dumps(value := self._state.value))
        if self._state_bytes > min(self._patch_bytes, self._max_bytes):
            self._state_bytes = max(self._state_bytes, self._patch_bytes)  # Measuring is put off again.
            return []
        self._patch_bytes = 0
        return [self._frame(value=value)]

    def _frame(self, **params: object) -> Object:
        return frames.notification(STATE_METHOD, {"sessionId": self._session, **params})
