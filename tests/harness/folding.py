"""Random turns, and the views of a conversation that folded turns must leave unchanged."""

import json
from itertools import groupby

from relay.dialects.ag_ui.stored import StoredThread
from relay.dialects.ai_sdk.messages import messages
from relay.protocol import jsontext
from relay.protocol.conversation import history, placeholders
from relay.protocol.conversation.fold import Conversation
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.turn_pages import turn_documents
from tests.harness.streams import ask, ending, prompt, result, update

LONG = ['é"\\\n' * 2500, "QUJD" * 2500]


def finish(steps):
    """The result of a computation that could pause."""
    while True:
        try:
            next(steps)
        except StopIteration as done:
            return done.value


def text(words):
    return {"type": "text", "text": words}


def notification(method, **params):
    return {"jsonrpc": "2.0", "method": method, "params": params}


def revision(**params):
    return notification("_relay/revision", **params)


def any_turn(rng, earlier=(), parent=None):
    """The frames of a whole turn, which may revise the `earlier` turns."""
    files = [
        {"type": "image", "mimeType": "image/png", "data": LONG[1]},
        {
            "type": "resource",
            "resource": {"uri": "attachment:a.csv", "mimeType": "text/csv", "text": LONG[0]},
        },
    ]
    start = prompt(f"question {rng.randrange(100)}")
    start["params"]["prompt"] += rng.sample(files, rng.choice([0, 0, 0, 1, 2]))
    if parent is not None:
        start["params"]["_meta"] = {"relay": {"parent": parent}}
    said = [frame for _ in range(rng.randrange(7)) for frame in _any_frames(rng, earlier)]
    return [start, *said, ending(), *[update("plan", entries=[])] * (rng.random() < 0.2)]


def _any_frames(rng, earlier):
    message, call, value = rng.choice("mn"), rng.choice("tu"), rng.choice([*LONG, "short", 7])
    target = rng.choice([{}, {}, *({"turn": turn} for turn in earlier[-2:])])
    kind = rng.choice(["agent_message_chunk", "agent_message_chunk", "agent_thought_chunk"])

    def event(kind, **members):
        return notification("_ag_ui/event", event={"type": kind, **members})

    def progress(status="in_progress"):
        return update(
            "tool_call_update", toolCallId=call, status=status, rawOutput=rng.choice([*LONG, "out"])
        )

    patch = [{"op": "add", "path": f"/{message}", "value": value}]
    return rng.choice(
        [
            *[[update(kind, messageId=message, content=text(f"{n} ")) for n in range(rng.randint(1, 30))]]
            * 3,
            [update(kind, content=text("plain"))] * 3,
            [update("tool_call", toolCallId=call, title="Read", rawInput={"path": value})],
            [*(progress() for _ in range(3)), *[progress("completed")] * rng.randrange(2)],
            [ask(9), result(9, outcome={"outcome": "selected", "optionId": "allow"})],
            [revision(messageId=message, content=[text("revised")], **target)],
            [revision(toolCallId=call, rawInput={"path": "revised"}, **target)],
            [
                revision(
                    withdrawn=True, **rng.choice([{"messageId": message}, {"toolCallId": call}]), **target
                )
            ],
            [revision(prompt=True, content=[text("revised")], keepFiles=rng.random() < 0.5, **target)],
            [revision(withdrawn=True, latest=True, toolCallId=call)],
            [event("STATE_DELTA", delta=patch), notification("_ag_ui/state", patch=patch)],
            [
                rng.choice(
                    [event("STATE_SNAPSHOT", snapshot={"a": value}), notification("_ag_ui/state", value={})]
                )
            ],
            [
                event("TOOL_CALL_START", toolCallId="own", toolCallName="look"),
                *[event("TOOL_CALL_ARGS", toolCallId="own", delta="[]")] * 4,
                event("TOOL_CALL_END", toolCallId="own"),
            ],
        ]
    )


def unfolded(entries):
    """Each turn with its entries just as the log has them, by the turn's id."""
    turns = {}
    for turn, group in groupby(entries, lambda entry: abs(entry.turn)):
        own = list(group)
        turns[turn] = FoldedTurn(turn, next(reversed(turns), 0), own[0].position - 1, own[-1].position, own)
    return turns


def with_revisions(path):
    later = [each for turn in path for each in turn.revisions]
    return [turn.with_revisions([entry for target, entry in later if target == turn.id]) for turn in path]


def views(path):
    """As JSON text, which may have placeholders."""
    finish((thread := StoredThread()).read(path))
    exchanges = finish(history.select(path, 10**9, tools=True)).exchanges
    found = {
        "items": finish(turn_documents(path, Conversation())),
        "history": [(each.prompt, each.answer, each.chars) for each in exchanges],
        "ai-sdk": finish(messages("s", path)),
        "ag-ui": [thread.messages, thread.state],
    }
    return jsontext.dumps(found)


def filled(data, entries):
    """The value of JSON text whose placeholders name these entries."""
    by_position = {entry.position: entry for entry in entries}

    def fill(part):
        return part.fill(placeholders.index(placeholders.long_strings([by_position[part.position]])))

    parts = (part if isinstance(part, memoryview) else fill(part) for part in placeholders.split(data))
    return json.loads(b"".join(parts))
