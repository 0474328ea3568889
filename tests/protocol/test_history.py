"""A log as the messages of a conversation."""

import json
from itertools import groupby

from hypothesis import given
from hypothesis import strategies as st

from relay.protocol import frames
from relay.protocol.conversation import history
from relay.protocol.conversation.folded import FoldedTurn, TurnFolder
from relay.protocol.reads.entries import Entry
from relay.protocol.turns import TurnTracker
from tests.harness.folding import finish
from tests.harness.streams import chunk, ending, prompt, update


def messages(log, max_chars=10**6, page=1000, trimmed=0, tools=False):
    entries, ledger, path = [], TurnTracker(), []
    for offset, message in enumerate(log, 1):
        frame = frames.parse(json.dumps(message, separators=(",", ":")).encode(), frames.NO_LIMITS)
        mark = ledger.fold(frame, offset)
        entries.append(Entry(offset, frame.data, ledger.turn, mark))
    for turn, group in groupby(entries[trimmed:], lambda entry: abs(entry.turn)):
        folded, own = FoldedTurn(turn, 0, 0, 0), list(group)
        for start in range(0, len(own), page):
            finish((folder := TurnFolder(folded)).add(own[start : start + page]))
            folded = folder.result()
        path.append(folded)
    exchanges, _ = finish(history.select(path, max_chars, tools=tools))
    return [(message["role"], message["content"]) for message in history.as_messages(exchanges, max_chars)]


words = st.text('ab "\\é世😀', min_size=1, max_size=6)
exchanges = st.lists(st.tuples(words, st.lists(words, min_size=1, max_size=4)), max_size=5)


@given(exchanges, st.integers(1, 60), st.integers(1, 7))
def test_history_is_the_end_of_the_conversation_however_it_is_paged(talk, max_chars, page):
    log = [frame for asked, said in talk for frame in (prompt(asked), *map(chunk, said), ending())]
    whole = [pair for asked, said in talk for pair in (("user", asked), ("assistant", "".join(said)))]
    assert messages(log, page=page) == whole
    cut = messages(log, max_chars, page)
    kept = "".join(text for _, text in cut)
    assert len(kept) <= max_chars
    assert bool(kept) == bool(talk)
    assert [role for role, _ in cut[:1]] == [role for role, _ in whole[:1]]
    if len(cut) > 2 or sum(len(text) + 2 for _, text in whole[-2:]) <= max_chars:
        assert cut == whole[-len(cut) :]
    else:
        assert all(full.endswith(text) for (_, text), (_, full) in zip(cut, whole[-2:], strict=False))


def test_last_turn_over_the_limit_keeps_the_end_of_its_prompt_and_of_its_answer():
    def cut(asked, said):
        log = [prompt("old"), chunk("older"), ending(), prompt(asked), *map(chunk, said), ending()]
        return [text for _, text in messages(log, 10)]

    assert cut("?", "0123456789") == ["?", "3456789"]
    assert cut("0123456789", "!") == ["123456789", "!"]
    assert cut("abcdefghij" * 9, "0123456789" * 9) == ["fghij", "56789"]


def test_turn_without_its_start_is_left_out_but_one_without_a_prompt_is_not():
    log = [prompt("one"), chunk("a"), chunk("b"), ending(), prompt("two"), chunk("c"), ending()]
    for trimmed in range(1, 5):
        assert messages(log, trimmed=trimmed) == [("user", "two"), ("assistant", "c")]
    assert messages(log[1:]) == [("assistant", "ab"), ("user", "two"), ("assistant", "c")]


def test_v2_echo_is_left_out_and_a_whole_message_replaces_its_chunks():
    def say(kind, text, message_id):
        return update(kind, messageId=message_id, content=[{"type": "text", "text": text}])

    log = [prompt("hi"), say("user_message", "hi", "u"), say("agent_message_chunk", "Hel", "a")]
    log += [say("agent_message", "Hello", "a"), say("agent_message", "Bye", "b")]
    assert messages(log) == [("user", "hi"), ("assistant", "Hello\n\nBye")]


def test_roles_alternate_around_tool_calls_and_unanswered_prompts():
    call = update("tool_call", toolCallId="t", title="Read a.txt")
    log = [prompt("one"), ending("cancelled"), prompt("two"), chunk("Looking."), call, chunk("Found.")]
    assert messages(log) == [("user", "one\n\ntwo"), ("assistant", "Looking.\n\nFound.")]
    assert messages(log, tools=True)[1] == ("assistant", "Looking.\n\n[Tool call: Read a.txt]\n\nFound.")


def test_frames_of_any_shape_are_read_without_failing():
    odd = [{**prompt(), "params": None}, update("agent_message_chunk"), update("agent_message", content=[7])]
    assert messages([*odd, ending(), prompt("half \ud83d")])[-1] == ("user", "half \ufffd")


def test_text_is_kept_whether_it_comes_as_one_block_or_as_a_list():
    block = {"type": "text", "text": "a"}
    log = [{**prompt(), "params": {"prompt": block}}, update("agent_message_chunk", content=[block, block])]
    assert messages([*log, update("agent_message", messageId="m", content=block)]) == [
        ("user", "a"),
        ("assistant", "aa\n\na"),
    ]


@given(
    st.lists(st.text('a\n"é\ud83d', max_size=3), max_size=2),
    st.text('a\n"é\ud83d', max_size=3),
    st.sampled_from([{}, {"messageId": "m"}, {"messageId": "~abcdefgh"}, {"messageId": 7}]),
    st.sampled_from(["agent_message_chunk", "agent_thought_chunk", "user_message_chunk", "agent_message"]),
    st.sampled_from([{}, {"_meta": {"relay": {"child": True}}}]),
    st.sampled_from([[], [update("notice", title="Partial")], [update("plan", entries=[])], [chunk("b")]]),
)
def test_the_shortcut_for_a_simple_turn_gives_what_the_fold_gives(asked, said, named, kind, of_child, first):
    start, answer = prompt(""), update(kind, content={"type": "text", "text": said}, **named)
    start["params"]["prompt"] = [{"type": "text", "text": text} for text in asked]
    answer["params"] |= of_child
    ledger, entries = TurnTracker(), []
    for offset, frame in enumerate(map(frames.from_dict, (start, *first, answer, ending())), 1):
        mark = ledger.fold(frame, offset)
        entries.append(Entry(offset, frame.data, ledger.turn, mark))
    turn = FoldedTurn(1, 0, 0, len(entries), entries)
    assert list(finish(history._exchanges(turn, False))) == finish(history._exchanges_by_fold(turn, False))
