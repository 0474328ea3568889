"""The environment and the output of a stdio agent, which the tap and the worker treat alike."""

import os
import re
from collections.abc import Mapping
from typing import Any

from relay.protocol import frames, jsontext
from relay.protocol.elicitations import ELICITATION_METHOD
from relay.protocol.permissions import PERMISSION_METHOD, none_selected
from relay.protocol.turns import MarkedFrame
from relay.protocol.writes import batches

CANCELLED_RESULTS: Mapping[str, Mapping[str, Any]] = {
    PERMISSION_METHOD: none_selected(),
    ELICITATION_METHOD: {"action": "cancel"},
}
"""The methods by which an agent asks the user, each with its result for when nobody will answer."""

WITHDRAWAL = "$/cancel_request"

# Libraries set the terminal's title and colours on the same output. JSON never holds these bytes.
_FOR_TERMINALS = re.compile(rb"\x1b(?:[\]PX^_][^\x07\x1b]*(?:\x07|\x1b\\)|\[[0-?]*[ -/]*[@-~]|[ -/]*[0-~])")


def environment() -> dict[str, str]:
    """Our environment without RELAY_*, which may hold a token or a password that the agent could print."""
    return {name: value for name, value in os.environ.items() if not name.startswith("RELAY_")}


def frames_in(line: bytes) -> list[MarkedFrame]:
    """The frames on a line, which may hold a batch. Raises RelayError for a line of an agent's log."""
    return list(batches.parse_lines([_FOR_TERMINALS.sub(b"", line)], frames.NO_LIMITS))


def withdrawn_key(withdrawal: MarkedFrame) -> str:
    return jsontext.dumps(jsontext.member(jsontext.loads(withdrawal.data), "params", "requestId")).decode()


def cancelled_reply(request: bytes) -> MarkedFrame:
    """The response that takes a withdrawn request out of `pending`.

    The response has a result, because an error could be taken for the turn's ending.
    """
    asked = jsontext.loads(request)
    return frames.from_dict(
        {"jsonrpc": "2.0", "id": asked["id"], "result": CANCELLED_RESULTS[asked["method"]]}
    )
