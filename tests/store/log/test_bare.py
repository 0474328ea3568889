"""Sessions written with plain XADD."""

import asyncio

from tests.harness.streams import (
    append,
    ask,
    chunk,
    ending,
    frames_of,
    lines,
    names_of,
    open_stream,
    prompt,
    read,
    texts_of,
    update,
)


def xadd(client, session, frame, id="*", **options):
    return client.xadd(f"relay:{{{session}}}:log", {"frame": lines([frame])}, id=id, **options)


async def test_an_awaited_bare_session_is_delivered_live_and_resumes(relay, other_relay, redis, session):
    async with open_stream(relay, session, wait=30, until="turn") as stream:
        await stream.until("retry")
        for text in "ab":
            xadd(redis.client, session, chunk(text))
            first = await stream.until("frame")
            assert first.json == chunk(text)
        xadd(redis.client, session, ending())
        assert (await stream.until("end")).json["reason"] == "turn"
    assert frames_of(read(other_relay, session, after=first.id, until="idle")) == [ending()]
    assert redis.client.keys(f"*{session}*") == [f"relay:{{{session}}}:log".encode()], (
        "the relay only reads it"
    )


async def test_turn_state_is_read_off_the_frames(relay, redis, session):
    sent = [
        chunk("a"),
        ending(),
        ending(),
        prompt("go"),
        ask(1),
        ask(2),
        {"jsonrpc": "2.0", "id": 1, "result": {}},
    ]
    for number, frame in enumerate([*sent, *map(chunk, range(300)), update("plan")], 1):
        xadd(redis.client, session, frame, f"{number}-0")
    state = relay.http.get(f"/v1/sessions/{session}").json()
    assert [state[name] for name in ("running", "turn", "pending", "expiresAt")] == [
        True,
        4000,
        [ask(2)],
        None,
    ]
    async with open_stream(relay, session, after="now", until="idle") as stream:
        await stream.until("live")
        xadd(redis.client, session, ending())
        assert frames_of(await stream.rest()) == [ending()]


def test_5000_entries_in_one_millisecond_all_arrive_and_resume(relay, redis, session):
    with redis.client.pipeline() as pipeline:
        for number in range(5000):
            xadd(pipeline, session, chunk(number), f"1769479322828-{number}")
        pipeline.execute()
    events = [event for event in read(relay, session) if event.name == "frame"]
    assert texts_of(events) == [str(number) for number in range(5000)]
    assert [event.id for event in events[999:1001]] == ["1769479322828999", "1769479322828-1000"]
    assert texts_of(read(relay, session, after=events[4997].id)) == ["4998", "4999"]
    offset = relay.http.get(f"/v1/sessions/{session}").json()["offset"]
    assert texts_of(read(relay, session, after=offset))[0] == "1000", "an offset may repeat, but never loses"


def test_an_entry_that_is_no_frame_is_reported_and_skipped(relay, redis, session):
    xadd(redis.client, session, b"\xff", "1-0")
    redis.client.xadd(f"relay:{{{session}}}:log", {"other": "x"}, id="2-0")
    xadd(redis.client, session, b'{"jsonrpc": "2.0",\n "method": "a"}', "3-0")
    events = read(relay, session)[1:]
    assert [(event.id, event.json) for event in events[:3]] == [
        ("1000", {"type": "invalid", "offset": 1000, "reason": "not UTF-8 (byte 0)"}),
        ("2000", {"type": "invalid", "offset": 2000, "reason": 'the entry has no "frame" field'}),
        ("3000", {"jsonrpc": "2.0", "method": "a"}),
    ]


def test_an_old_cursor_gives_gap_if_trimmed_and_otherwise_reset(relay, redis, session):
    for number in (5, 6, 7):
        xadd(redis.client, session, chunk(number), f"{number}-0")
    assert names_of(read(relay, session, after=4000))[0] == "reset"
    redis.client.xtrim(f"relay:{{{session}}}:log", maxlen=1, approximate=False)
    events = read(relay, session, after=5000)
    assert names_of(events) == ["gap", "frame", "live", "end"]
    assert names_of(read(relay, session, after=events[1].id)) == ["frame", "live", "end"]


def test_a_stream_gives_up_on_a_silent_bare_turn(stack, redis, session):
    relay = stack.relay(redis, turn_timeout=0.3)
    xadd(redis.client, session, chunk("a"))
    assert read(relay, session, until="idle")[-1].json == {"type": "end", "reason": "timeout"}


def test_the_relay_does_not_append_to_a_bare_session_but_deletes_it(relay, redis, session):
    xadd(redis.client, session, chunk("a"))
    assert relay.http.post(f"/v1/sessions/{session}/frames", json=chunk("b")).json()["code"] == "bare_session"
    assert relay.http.delete(f"/v1/sessions/{session}").status_code == 204
    assert not redis.client.exists(f"relay:{{{session}}}:log")


async def test_a_stray_bare_entry_keeps_its_place_in_a_scripted_session(relay, redis, session):
    append(relay, session, chunk("a"))
    async with open_stream(relay, session, until="turn") as stream:
        await stream.until("live")
        await asyncio.to_thread(xadd, redis.client, session, chunk("stray"))
        append(relay, session, chunk("b"), ending())
        events = await stream.rest()
    assert texts_of(events) == ["a", "stray", "b"]
    assert "reset" not in names_of(events)
