"""The DataWorks API's actions, each with the scope that it needs."""

from relay.server import dataworks
from relay.server.calls import Call, Operation

ACTIONS = {
    "LoadAgentSession": Operation("read", dataworks.load, dataworks.refuse_stream),
}

_UNKNOWN = Operation("public", dataworks.unknown_action, dataworks.refuse_stream)


def by_header(call: Call) -> Operation:
    dataworks.begin(call)
    return ACTIONS.get(call.headers.get(b"x-acs-action", b"").decode("latin-1"), _UNKNOWN)


def load(call: Call) -> Operation:
    dataworks.begin(call)
    return ACTIONS["LoadAgentSession"]
