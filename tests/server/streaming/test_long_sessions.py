"""Opening a long session at once: compact, last, before and gzip."""

import gzip
import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from relay import follow
from relay.client.events import End, Frame
from relay.protocol import frames
from relay.protocol.reads import compaction
from relay.protocol.reads.entries import Entry, Extent, Page, Session
from relay.protocol.reads.reading import Reading
from relay.protocol.reads.stream_events import Frames
from relay.protocol.turns import TurnTracker
from tests.harness import transcripts
from tests.harness.processes import run_relay
from tests.harness.streams import (
    append,
    ask,
    chunk,
    ending,
    frames_of,
    names_of,
    open_stream,
    parse,
    prompt,
    read,
    texts_of,
    update,
)


def conversation(messages):
    """What a client builds: text is added to the chunk before it, if they are otherwise the same."""
    built = []
    for message in messages:
        shape, text = json.loads(json.dumps(message)), None
        fields = shape.get("params", {}).get("update", {})
        if fields.get("sessionUpdate", "").endswith("_chunk") and fields["content"]["type"] == "text":
            text = fields["content"].pop("text").encode("utf-16-le", "surrogatepass")
        if text is not None and built and built[-1][0] == shape:
            built[-1][1] += text
        else:
            built.append([shape, text])
    return built


def turn(name):
    return [prompt(name), chunk(f"{name}1 "), chunk(f"{name}2 "), ending()]


def first_offset(events):
    return next(event.id for event in events if event.name == "frame")


_texts = st.lists(st.sampled_from(["a", "中", "\ud83d", "\ude00", '"', "\\", "\n", '"text":"a"']), max_size=3)
_chunks = st.builds(
    lambda kind, text, more: update(kind, content={"type": "text", "text": "".join(text)}, **more),
    st.sampled_from(["agent_message_chunk"] * 3 + ["agent_thought_chunk"]),
    _texts,
    st.sampled_from([{}] * 4 + [{"messageId": "m"}, {"_meta": {"text": "a"}}, {"_meta": {"text": ""}}]),
)
_image = update("agent_message_chunk", content={"type": "image", "data": "", "text": "a"})
_others = st.sampled_from([prompt("p"), ending(), ask(), _image, update("plan", entries=[])])


def history(entries, after, page_size, compact):
    reading, sent = Reading(after, "now", compact=compact), []
    while not reading.ended:
        page = entries[reading.position : reading.position + page_size]
        events = reading.page(Page(reading.position, Session(len(entries), 0), Extent(1, 0, True), page))
        sent += [entry for event in events if isinstance(event, Frames) for entry in event.entries]
    return sent


@given(st.lists(st.one_of(_chunks, _chunks, _others), max_size=25), st.integers(1, 8), st.booleans())
def test_compacted_and_plain_history_build_the_same_conversation_from_any_cursor(messages, page_size, tight):
    entries, ledger = [], TurnTracker()
    for offset, message in enumerate(messages, 1):
        frame = frames.parse(json.dumps(message).encode(), frames.NO_LIMITS)
        mark = ledger.fold(frame, offset)
        entries.append(Entry(offset, frame.data, ledger.turn, mark))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compaction, "MAX_TEXT_BYTES", 170 if tight else compaction.MAX_TEXT_BYTES)
        for cursor in range(len(entries) + 1):
            sent = history(entries, cursor, page_size, compact=True)
            assert conversation(json.loads(entry.frame) for entry in sent) == conversation(messages[cursor:])
            # Each frame holds just what lies between its offset and the one before, so a resume is exact.
            for entry, (after, through) in zip(
                sent, pairwise([cursor, *(e.position for e in sent)]), strict=True
            ):
                assert conversation([json.loads(entry.frame)]) == conversation(messages[after:through])


@transcripts.each()
def test_real_transcript_compacts_to_the_same_conversation(relay, session, transcript):
    append(relay, session, *transcripts.frames(transcript))
    assert conversation(frames_of(read(relay, session, compact="true"))) == conversation(
        transcripts.frames(transcript)
    )


@transcripts.each("deepseek_code-mode*")
def test_tokens_of_a_real_turn_compact_to_a_tenth(relay, session, transcript):
    append(relay, session, *transcripts.frames(transcript))
    plain, compacted = (
        relay.http.get(f"/v1/sessions/{session}/events?until=now&compact={compact}").content
        for compact in ("false", "true")
    )
    assert len(plain) >= 10 * len(compacted), (len(plain), len(compacted))


def test_resume_from_a_compacted_frame_is_exact_on_another_replica(relay, other_relay, session):
    words = [f"{number} " for number in range(3000)]
    append(relay, session, *map(chunk, words[:2500]), ask(), *map(chunk, words[2500:]))
    events = read(relay, session, compact="true")
    assert texts_of(events) == ["".join(words[:2500]), "".join(words[2500:])]
    rest = read(other_relay, session, {"Last-Event-ID": first_offset(events)})
    assert texts_of(rest) == words[2500:]


async def test_only_history_is_compacted(relay, session):
    append(relay, session, chunk("a"), chunk("b"))
    async with open_stream(relay, session, compact="true", until="idle") as stream:
        await stream.until("live")
        append(relay, session, chunk("c"), chunk("d"), ending())
        assert texts_of(await stream.rest()) == ["ab", "c", "d"]


@pytest.mark.parametrize("bare", [False, True])
def test_reader_pages_back_through_the_turns(relay, redis, session, bare):
    between = update("available_commands_update", availableCommands=[])
    sent = [between, *turn("a"), *turn("b"), between, *turn("c"), *turn("d"), *turn("e")[:-1]]
    if bare:
        for message in sent:
            redis.client.xadd(f"relay:{{{session}}}:log", {"frame": json.dumps(message)})
    else:
        append(relay, session, *sent)
    newest = read(relay, session, last=2)
    assert frames_of(newest) == [*turn("d"), *turn("e")[:-1]]
    older = read(relay, session, last=2, before=first_offset(newest), until="closed")
    assert frames_of(older) == [*turn("b"), between, *turn("c")]
    assert names_of(older)[-2:] == ["frame", "end"]
    oldest = read(relay, session, last=2, before=first_offset(older))
    assert frames_of(oldest) == [between, *turn("a")]
    assert names_of(read(relay, session, last=2, before=first_offset(oldest))) == ["end"]
    assert frames_of(read(relay, session, before=first_offset(older))) == [between, *turn("a")]
    assert frames_of(read(relay, session, last=1000)) == sent


def test_page_of_turns_resumes_and_then_has_nothing_more(relay, session):
    append(relay, session, *turn("a"), *turn("b"), *turn("c"))
    query = {"last": 1, "before": first_offset(read(relay, session, last=1))}
    offsets = [event.id for event in read(relay, session, **query) if event.name == "frame"]
    assert frames_of(read(relay, session, {"Last-Event-ID": offsets[1]}, **query)) == turn("b")[2:]
    done = relay.http.get(
        f"/v1/sessions/{session}/events", params=query, headers={"Last-Event-ID": offsets[-1]}
    )
    assert done.status_code == 204


def test_reconnect_with_last_in_its_url_misses_no_turn(relay, session):
    cursor = append(relay, session, *turn("a"))["offset"]
    append(relay, session, *turn("b"), *turn("c"))
    assert frames_of(read(relay, session, {"Last-Event-ID": str(cursor)}, last=1)) == turn("b") + turn("c")


def test_last_turn_is_found_without_a_scan_and_a_trimmed_one_gives_a_gap(stack):
    redis = stack.redis()
    relay = stack.relay(redis, max_frames=9000)
    append(relay, "s", prompt("long"), *[chunk("x")] * 9000, ending(), *turn("a"), *turn("b"))
    sent_before = redis.client.info("stats")["total_net_output_bytes"]
    assert names_of(read(relay, "s", last=2)) == ["frame"] * 8 + ["live", "end"]
    assert redis.client.info("stats")["total_net_output_bytes"] - sent_before < 500_000  # the log has 2 MB
    assert names_of(read(relay, "s", last=3, compact="true"))[:2] == ["gap", "frame"]


def test_whole_turn_at_the_start_of_a_trimmed_log_has_no_gap(stack, session):
    redis = stack.redis()
    relay = stack.relay(redis, max_frames=8)
    append(relay, session, *turn("a"), *turn("b"), *turn("c"))
    assert names_of(read(relay, session, last=2)) == ["frame"] * 8 + ["live", "end"]
    assert names_of(read(relay, session, last=3))[0] == "gap"


async def test_last_waits_for_a_session_and_goes_live(relay, session):
    async with open_stream(relay, session, last=1, wait=30, until="turn") as stream:
        append(relay, session, *turn("a"))
        assert frames_of(await stream.rest()) == turn("a")


@pytest.mark.parametrize(
    "query",
    ["last=0", "last=x", "last=1&after=5", "last=1&after=now", "before=x", "before=5&after=now", "compact=1"],
)
def test_bad_option_is_refused(relay, session, query):
    assert relay.http.get(f"/v1/sessions/{session}/events?{query}").status_code == 400


@pytest.mark.parametrize(
    ("query", "accepted", "compressed"),
    [
        ("until=now", "gzip", True),
        ("until=now", "br, GZIP;q=0.5", True),
        ("before=9007199254740991", "gzip, deflate", True),
        ("until=now", "gzip;q=0", False),
        ("until=now", "identity", False),
        ("until=idle", "gzip", False),
    ],
)
def test_history_is_compressed_but_never_a_stream_that_can_go_live(
    relay, session, query, accepted, compressed
):
    sent = [*map(chunk, range(1500)), chunk("y" * 300_000), ending()]
    append(relay, session, *sent)
    url = f"/v1/sessions/{session}/events?{query}"
    with relay.http.stream("GET", url, headers={"Accept-Encoding": accepted}) as response:
        body = b"".join(response.iter_raw())
    assert response.headers.get("content-encoding") == ("gzip" if compressed else None)
    assert frames_of(parse(gzip.decompress(body) if compressed else body)) == sent


def test_follow_and_tail_take_the_options(relay, session):
    append(relay, session, *turn("a"), *turn("b"), *turn("c"))
    newest = [event for event in follow(relay.url, session, last=1, until="now") if isinstance(event, Frame)]
    assert [json.loads(event.data) for event in newest] == turn("c")
    joined = [prompt("b"), chunk("b1 b2 "), ending()]
    *older, end = follow(relay.url, session, last=1, before=newest[0].offset, compact=True)
    assert ([json.loads(event.data) for event in older], end) == (joined, End("now"))
    options = ["--last", 1, "--before", newest[0].offset, "--compact", "--json"]
    tail = run_relay("tail", session, "--url", relay.url, *options)
    assert (tail.returncode, [json.loads(line) for line in tail.stdout.splitlines()]) == (0, joined)
