"""The Python fold and the JavaScript reducer give the same conversation, and agree with the log."""

import json
import random
import re

import msgspec
import pytest

from relay.protocol import frames, turns
from relay.protocol.conversation.fold import Conversation
from relay.protocol.conversation.items import EndingItem, RequestItem
from relay.protocol.reads.entries import Entry
from tests.harness import transcripts
from tests.harness.folding import revision
from tests.harness.reducer import reduced
from tests.harness.streams import append, ask, call, chunk, ending, error, lines, prompt, result, update
from tests.harness.sub_agents import announce, of_child
from tests.harness.tools import ROOT

CLIENT = ROOT / "relay/server/web/client"


def fold(log):
    conversation = Conversation()
    for offset, frame in enumerate(log, 1):
        conversation.add(offset, lines([frame]))
    return conversation


def assert_twins_agree(logs):
    for log, twin in zip(logs, reduced(logs), strict=True):
        conversation = fold(log)
        expected = {name: twin[name] for name in ("items", "plan", "info", "running")}
        ours = {name: getattr(conversation, name) for name in expected}
        assert json.loads(json.dumps(msgspec.to_builtins(ours))) == expected, log


def any_frame(rng):
    def some(**choices):
        return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.7}

    def text(words):
        return {"type": "text", "text": words}

    number = rng.randint(1, 3)
    blocks = [
        text("go"),
        text("b"),
        text(""),
        {"type": "image", "data": "AA"},
        {"type": "text", "text": 7},
        None,
    ]
    speaker = rng.choice(["user_message", "agent_message", "agent_message", "agent_thought"])
    steps = [{"content": "a", "status": "completed"}, {"content": 7}, None]
    tool = some(
        toolCallId=["t", "u", 7],
        title=["Read", "", None],
        name=["read"],
        status=["completed", 7],
        content=[blocks, text("out"), None],
        rawInput=[{"path": "a"}, None, 0],
    )
    return rng.choice(
        [
            *[
                update(
                    f"{speaker}_chunk", content=rng.choice([*blocks, blocks]), **some(messageId=["m", "n", 7])
                )
            ]
            * 6,
            *[update(speaker, **some(messageId=["m", "n"], content=[blocks, text("go"), None]))] * 2,
            *[update(rng.choice(["tool_call", "tool_call_update", "tool_call_content_chunk"]), **tool)] * 3,
            update(rng.choice(["plan", "plan_removed"]), **some(entries=[steps, 7])),
            *[
                revision(
                    **some(
                        messageId=["m", "n", 7], turn=[1, 2, 5, 0, "1"], withdrawn=[True, 1], content=[blocks]
                    )
                )
            ]
            * 2,
            revision(
                prompt=True, **some(turn=[1, 2, 5], withdrawn=[True, 1], content=[blocks], keepFiles=[True])
            ),
            revision(**some(turn=[1, 2, 5], withdrawn=[True, False], latest=[True]), **tool),
            revision(withdrawn=True, ranges=rng.choice([[[2, 3], [6, 9]], [[4, 99]], [[5, 2]], [3], []])),
            update("plan_update", plan=some(type=["items", "file"], entries=[steps])),
            update(rng.choice(["usage_update", "novel"]), **some(used=[1, 2], size=[9])),
            update("state_update", **some(state=["running", "idle", "idle"], stopReason=["refusal"])),
            *[prompt("go", id=number), ending(id=number), ask(number), call(number), error(number)],
            {**error(number), "error": rng.choice(["bad", {"data": {"reason": "worker_lost"}}])},
            result(number, **some(outcome=[{"outcome": "cancelled"}], messageId=["m"])),
        ]
    )


def test_the_twins_agree_on_any_frames():
    rng = random.Random(1)
    assert_twins_agree([[any_frame(rng) for _ in range(rng.randint(1, 25))] for _ in range(1000)])


def test_the_twins_agree_when_sub_agents_speak_too():
    rng = random.Random(2)

    def anyones_frame():
        frame = any_frame(rng) if rng.random() < 0.9 else announce(rng.choice(["a", "b", "s", 7]))
        if "params" not in frame or rng.random() < 0.3:
            return frame
        return of_child(rng.choice("aab"), frame, flagged=rng.random() < 0.5)

    assert_twins_agree([[anyones_frame() for _ in range(rng.randint(1, 40))] for _ in range(1000)])


@transcripts.each()
def test_the_twins_agree_on_real_agents_output(transcript):
    assert_twins_agree([transcripts.frames(transcript)])


def test_the_twins_take_the_same_methods_for_the_clients():
    pattern = re.search(r"/\^(.*)\$/;", (CLIENT / "frames.js").read_text())[1]
    ours = {*frames._CLIENT_METHODS, "session/prompt", "session/cancel"}
    assert all(re.fullmatch(pattern, method) for method in ours)
    assert len(ours) == pattern.count("|") + 1


def test_a_change_says_what_its_frame_brought():
    conversation = fold([prompt("go"), chunk("a")])
    item, blocks, replaces, *_ = conversation.add(3, lines([chunk("b")]))
    assert (item.key, blocks, replaces) == ("2", [{"type": "text", "text": "b"}], False)
    assert [each.text for each in conversation.items] == ["go", "ab"]


def test_finished_turns_can_be_forgotten():
    conversation = fold([prompt("one"), chunk("a"), ending()])
    conversation.forget()
    conversation.add(4, lines([prompt("two")]))
    assert [item.key for item in conversation.items] == ["3", "4"]


def stored_entries(redis, session):
    """The log's entries with their marks and turns, and with offsets that count from 1."""
    stored = redis.client.xrange(f"relay:{{{session}}}:log")
    return [
        Entry(offset, fields[b"frame"], int(fields[b"turn"]), fields[b"mark"])
        for offset, (_, fields) in enumerate(stored, 1)
    ]


@pytest.mark.slow
def test_the_fold_gives_each_entry_the_meaning_that_the_log_gave_it(relay, redis, session):
    rng = random.Random(25)
    moves = [ask, ask, call, call, error, error, error, result, lambda id: result(id, outcome={})]
    moves += [lambda id: prompt("go", id=id), lambda id: ending(id=id), lambda id: result(id, messageId="m")]
    moves += [lambda id: chunk("a"), lambda id: update("state_update", state=rng.choice(["running", "idle"]))]
    for number in range(400):
        sent = [rng.choice(moves)(rng.randint(1, 3)) for _ in range(30)]
        append(relay, name := f"{session}-{number}", *sent)
        entries = stored_entries(redis, name)
        pending = {request["id"] for request in relay.http.get(f"/v1/sessions/{name}").json()["pending"]}
        # A page of `/turns` and a chat response begin at a turn, and not at the start of the log.
        starts = [at for at in range(1, len(entries)) if entries[at].turn > 0 >= entries[at - 1].turn]
        for start in [0, *starts]:
            conversation = Conversation()
            for entry in entries[start:]:
                item = conversation.add_entry(entry).item
                assert conversation.running == (entry.turn > 0), sent
                if entry.turn > 0 or entry.mark == turns.END:
                    assert isinstance(item, EndingItem) == (entry.mark == turns.END), sent
                if isinstance(item, RequestItem):
                    assert entry.mark == (turns.ASK if item.open else turns.ANSWER), sent
            requests = [item for item in conversation.items if isinstance(item, RequestItem)]
            if start == 0:
                assert {item.request["id"] for item in requests if item.open} == pending, sent


def test_a_turn_of_only_a_late_tool_result_ends_without_a_second_ending_item(relay, session):
    append(relay, session, prompt("one"), update("tool_call", toolCallId="t"), ending())
    append(relay, session, update("tool_call_update", toolCallId="t", status="completed"), ending())
    first, late = relay.http.get(f"/v1/sessions/{session}/turns").json()["turns"]
    assert [item["type"] for item in first["items"]] == ["user", "tool", "ending"]
    assert (late["items"], late["stopReason"]) == ([], "end_turn")


def test_an_error_for_a_call_from_an_earlier_turn_is_no_ending_on_a_later_page(relay, session):
    append(relay, session, prompt("one"), call(5), ending())
    append(relay, session, prompt("two", id=2), error(5), chunk("a"), ending(id=2))
    [turn] = relay.http.get(f"/v1/sessions/{session}/turns?last=1").json()["turns"]
    assert [item["type"] for item in turn["items"]] == ["user", "agent", "ending"]
    assert turn["stopReason"] == "end_turn"
