"""A folded turn gives every view what the turn's own entries would, and a revision reaches each of them."""

import contextlib
import json
import random

import jsonpatch
import pytest
from hypothesis import given
from hypothesis import strategies as st

from relay.dialects.ag_ui.state import State, patch_if_shorter
from relay.protocol import frames
from relay.protocol.conversation import placeholders
from relay.protocol.conversation.folded import FoldedTurn, TurnFolder, fold_entries
from relay.protocol.reads.entries import Entry
from relay.protocol.turns import TurnTracker
from tests.harness.folding import any_turn, filled, finish, revision, text, unfolded, views, with_revisions
from tests.harness.streams import chunk, ending, prompt, update


class Log:
    def __init__(self, *sent):
        self.entries, self._ledger = [], TurnTracker()
        self.append(*sent)

    def append(self, *sent):
        for message in sent:
            frame, offset = frames.from_dict(message), len(self.entries) + 1
            mark = self._ledger.fold(frame, offset)
            self.entries.append(Entry(offset, frame.data, self._ledger.turn, mark))

    def folded(self):
        return finish(fold_entries(0, self.entries))

    def views(self):
        return filled(views(with_revisions(self.folded())), self.entries)


def folded_in_stretches(rng, turn):
    """As a process folds a running turn: a little at a time, going on from a stored copy."""
    folded, rest = FoldedTurn(turn.id, turn.previous, turn.after, turn.after), list(turn.entries)
    while rest:
        count = rng.randint(1, 40)
        finish((folder := TurnFolder(finish(finish(folded.pack()).unpack()))).add(rest[:count]))
        folded, rest = folder.result(), rest[count:]
    return folded


def test_folding_changes_no_view_however_the_turn_is_cut():
    rng = random.Random(27)
    for _ in range(60):
        log = Log()
        for _ in range(3):
            log.append(*any_turn(rng, list(unfolded(log.entries))))
        del log.entries[len(log.entries) - rng.randrange(3) :]
        path = list(unfolded(log.entries).values())
        expected = json.loads(views(with_revisions(path)))
        assert log.views() == expected
        in_stretches = with_revisions([folded_in_stretches(rng, turn) for turn in path])
        assert filled(views(in_stretches), log.entries) == expected


def test_a_folded_turn_has_no_tokens_no_progress_and_no_attachment():
    asked = prompt("Look")
    asked["params"]["prompt"].append({"type": "image", "mimeType": "image/png", "data": "QUJD" * 500_000})
    progress = [
        update("tool_call_update", toolCallId="t", rawOutput="line\n" * lines) for lines in range(500)
    ]
    [turn] = Log(asked, *[chunk("word ")] * 300, *progress, ending()).folded()
    assert len(turn.entries) == 4 and turn.size < 6000


def test_text_that_looks_like_a_stored_placeholder_stays_text(monkeypatch):
    log = Log(prompt("Hi"), update("tool_call", toolCallId="t", rawInput="x" * 9000), ending())
    with monkeypatch.context() as another_process:
        another_process.setattr(placeholders, "TOKEN", "0" * 24)
        forged = json.loads(log.folded()[0].entries[1].frame)["params"]["update"]["rawInput"]
    log.append(prompt(forged), chunk(forged), ending())
    assert log.views()["history"][-1][:2] == ["\n\n" + forged, forged]


@pytest.mark.parametrize("is_later", [False, True], ids=["in its turn", "in a later turn"])
def test_a_revision_reaches_every_view(is_later):
    def say(message_id, words):
        return update("agent_message_chunk", messageId=message_id, content=text(words))

    call = update("tool_call", toolCallId="t", title="Mail", rawInput={"to": "secret"}, status="completed")
    said = [say("m", "My "), say("m", "secret"), call, call, say("n", "secret"), say("o", "Bye")]
    said.insert(2, update("tool_call", toolCallId="u", title="secret"))
    target = {"turn": 1} if is_later else {}
    revisions = [
        revision(messageId="m", content=[text("My word")], **target),
        revision(messageId="n", withdrawn=True, **target),
        revision(toolCallId="t", rawInput={"to": "hidden"}, **target),
        revision(toolCallId="u", withdrawn=True, **target),
    ]
    between = [ending(), prompt("Again"), say("m", "Kept")] if is_later else []
    for name, view in Log(prompt("Hi"), *said, *between, *revisions, ending()).views().items():
        shown = json.dumps(view)
        assert "secret" not in shown and "My word" in shown and "Bye" in shown, name
        assert ("hidden" in shown or name == "history") and ("Kept" in shown) == is_later, name


@pytest.mark.parametrize("is_later", [False, True], ids=["in its turn", "in a later turn"])
@pytest.mark.parametrize("change", [{"content": [text("My word")]}, {"withdrawn": True}], ids=str)
def test_a_revision_of_a_prompt_reaches_every_view(is_later, change):
    echo = update("user_message", messageId="m", content=[text("My secret")])
    between = [ending(), prompt("Again")] if is_later else []
    revised = revision(prompt=True, **change, **({"turn": 1} if is_later else {}))
    for name, view in (
        Log(prompt("My secret"), echo, chunk("Bye"), *between, revised, ending()).views().items()
    ):
        shown = json.dumps(view)
        assert "secret" not in shown and "Bye" in shown, name
        assert (("My word" in shown), ("Again" in shown)) == ("content" in change, is_later), name


def test_a_message_id_does_not_name_what_the_user_said():
    echo = update("user_message", messageId="m", content=[text("Hi")])
    log = Log(prompt("Hi"), echo, revision(messageId="m", withdrawn=True), ending())
    assert all("Hi" in json.dumps(view) for view in log.views().values())


values = st.recursive(
    st.none() | st.booleans() | st.integers(0, 1) | st.sampled_from(["", "x" * 400]),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["a", "b/~", "0", "-"]), inner)
    ),
    max_leaves=12,
)


@given(values, values)
def test_the_patch_between_two_states_gives_the_second_and_leaves_the_first(old, new):
    old, new = {"same": "x" * 50_000, "value": old}, {"same": "x" * 50_000, "value": new}
    before, state = json.dumps(old), State(old)
    state.patch(patch_if_shorter(old, new))
    assert json.dumps(state.value, sort_keys=True) == json.dumps(new, sort_keys=True)
    assert json.dumps(old) == before


paths = st.sampled_from(["", "/a", "/a/0", "/a/-", "/a/0/b", "/b", "/b/a", "/b/a/0", "bad"])
operations = st.fixed_dictionaries(
    {
        "op": st.sampled_from(["add", "add", "remove", "replace", "move", "copy", "test"]),
        "path": paths,
        "from": paths.filter(lambda path: path != "bad"),
        "value": st.sampled_from([1, [], {"b": [2]}]),
    }
)


@given(st.lists(st.tuples(st.lists(operations, min_size=1, max_size=3), st.booleans()), max_size=12))
def test_a_patch_applies_whole_or_not_at_all_and_changes_no_earlier_value(patches):
    expected = {"a": [{"b": 1}], "b": {"a": []}}
    state, sent, seen = State(json.loads(json.dumps(expected))), json.dumps(patches), []
    for patch, is_read in patches:
        state.patch(patch)
        with contextlib.suppress(Exception):
            expected = jsonpatch.apply_patch(expected, json.loads(json.dumps(patch)))
        if is_read:
            seen.append((state.value, json.loads(json.dumps(expected))))
    assert all(value == then for value, then in [*seen, (state.value, expected)])
    assert json.dumps(patches) == sent
