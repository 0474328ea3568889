"""The DataWorks API's actions, each with the scope that it needs."""

from relay.server.routes import dataworks, dataworks_talk
from relay.server.routes.calls import Call, Operation

ACTIONS = {
    "LoadAgentSession": Operation("read", dataworks.load, dataworks.refuse_stream),
    "ListAgentSessions": Operation("read", dataworks_talk.index, dataworks_talk.refuse),
    "CreateAgentSession": Operation("prompt", dataworks_talk.create, dataworks_talk.refuse),
    "PromptAgentSession": Operation("prompt", dataworks_talk.prompt, dataworks.refuse_stream),
    "CancelAgentSession": Operation("prompt", dataworks_talk.cancel, dataworks_talk.refuse_cancel),
    "ReplyAgentSession": Operation("prompt", dataworks_talk.reply, dataworks_talk.refuse),
}

_UNKNOWN = Operation("public", dataworks.unknown_action, dataworks.refuse_stream)


def by_header(call: Call) -> Operation:
    dataworks.begin(call)
    return ACTIONS.get(call.headers.get(b"x-acs-action", b"").decode("latin-1"), _UNKNOWN)


def load(call: Call) -> Operation:
    dataworks.begin(call)
    return ACTIONS["LoadAgentSession"]
