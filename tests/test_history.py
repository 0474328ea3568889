"""A log as the messages of a conversation."""

import json

from hypothesis import given
from hypothesis import strategies as st

from relay.protocol import frames, turns
from relay.protocol.entries import Entry
from relay.protocol.history import History
from tests.harness.streams import chunk, ending, prompt, update


def messages(log, max_chars=10**6, page=1000, **options):
    history, entries, turn = History(max_chars, **options), [], 0
    for offset, message in enumerate(log, 1):
        frame = frames.parse(json.dumps(message, separators=(",", ":")).encode(), frames.NO_LIMITS)
        turn, mark = turns.fold(turn, frame.mark, offset)
        entries.append(Entry(offset, frame.data, turn, mark))
    for start in range(0, len(entries), page):
        history.add(entries[start : start + page])
    return [(message["role"], message["content"]) for message in history.messages()]


words = st.text('ab "\\é世😀', min_size=1, max_size=6)
exchanges = st.lists(st.tuples(words, st.lists(words, min_size=1, max_size=4)), max_size=5)


@given(exchanges, st.integers(1, 60), st.integers(1, 7))
def test_history_is_the_end_of_the_conversation_however_it_is_paged(talk, max_chars, page):
    log = [frame for asked, said in talk for frame in (prompt(asked), *map(chunk, said), ending())]
    whole = [pair for asked, said in talk for pair in (("user", asked), ("assistant", "".join(said)))]
    assert messages(log, page=page) == whole
    kept = "".join(text for _, text in messages(log, max_chars, page))
    assert len(kept) <= max_chars
    assert bool(kept) == bool(talk)
    assert "".join(text for _, text in whole).endswith(kept)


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
