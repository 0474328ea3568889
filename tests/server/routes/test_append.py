"""POST frames, close, delete, and one session's state."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from tests.harness.streams import (
    append,
    ask,
    chunk,
    ending,
    frames_of,
    lines,
    names_of,
    prompt,
    read,
    texts_of,
    update,
)
from tests.harness.waiting import wait_until

BOM = b"\xef\xbb\xbf"
TWO = [chunk("a"), chunk("b")]


def post(relay, session, body, path="frames", **options):
    return relay.http.post(f"/v1/sessions/{session}/{path}", content=body, **options)


def state(relay, session):
    return relay.http.get(f"/v1/sessions/{session}").json()


@pytest.mark.parametrize(
    "body",
    [
        lines(TWO),
        lines(TWO) + b"\n",
        BOM + b"\r\n" + lines(TWO).replace(b"\n", b"\r\n \r\n") + b"\r\n\r\n",
        json.dumps(TWO).encode(),
        BOM + json.dumps(TWO, indent=2).replace("\n", "\r\n").encode() + b"\r\n",
        b"\n".join(BOM + lines([frame]) for frame in TWO),  # Two files that `cat` has joined.
        "\n".join(json.dumps(frame, indent=2) for frame in TWO).encode(),  # The output of `jq`.
        b"\n".join(lines([frame])[:-1] + b"\n}" for frame in TWO),
        b"\n".join(lines([[frame]]) for frame in TWO),
    ],
)
def test_lines_and_arrays_as_people_save_them(relay, session, body):
    answer = post(relay, session, body).json()
    events = [event for event in read(relay, session) if event.name == "frame"]
    assert frames_of(events) == TWO
    assert answer == {"offset": int(events[1].id), "count": 2, "turn": int(events[0].id), "cancelled": False}


@pytest.mark.parametrize("body", [json.dumps(chunk("a"), indent=2), json.dumps(chunk("a"))[:-1] + "\n}\n"])
def test_one_frame_may_be_spread_over_lines(relay, session, body):
    as_curl_sends_it = {"Content-Type": "application/x-www-form-urlencoded"}
    assert post(relay, session, body, headers=as_curl_sends_it).json()["count"] == 1
    assert frames_of(read(relay, session)) == [chunk("a")]


def test_a_frame_comes_out_as_it_was_written(relay, session):
    sent = (
        '{ "jsonrpc" : "2.0", "method":"x\\/y", "params":{"_meta":{"big":12345678901234567890123.10e400},'
        '"z":"世界 \\u4e16 \\ud83d \\\\ud83d","a":"\\uDE00\u2028\u2029\x85","a":-0.0}}'
    )
    expected = sent.replace('{ "jsonrpc" : "2.0", "method":"x\\/y", ', '{"jsonrpc":"2.0","method":"x\\/y",')
    expected = expected.replace("\u2028\u2029\x85", "\\u2028\\u2029\\u0085")
    append(relay, session, sent.encode())
    assert read(relay, session)[1].data == expected.encode()


def test_a_split_emoji_survives(relay, session):
    append(relay, session, chunk("\ud83d"), chunk("\ude00"))
    assert "".join(texts_of(read(relay, session))).encode("utf-16", "surrogatepass").decode("utf-16") == "😀"


def test_5000_frames_in_one_batch_have_distinct_offsets(relay, redis, session):
    append(relay, session, *map(chunk, range(5000)))
    events = [event for event in read(relay, session) if event.name == "frame"]
    assert texts_of(events) == [str(number) for number in range(5000)]
    ids = [entry_id.decode().split("-") for entry_id, _ in redis.client.xrange(f"relay:{{{session}}}:log")]
    assert [int(event.id) for event in events] == sorted({int(ms) * 1000 + int(seq) for ms, seq in ids})
    assert texts_of(read(relay, session, after=events[2499].id))[0] == "2500"


@pytest.mark.slow
def test_a_16_mib_frame_survives_and_one_byte_more_is_refused(relay, other_relay, session):
    frame = json.dumps(chunk("x" * 2**24), separators=(",", ":")).encode()
    frame = frame.replace(b"x" * (len(frame) - 2**24), b"", 1)
    append(relay, session, chunk("before"), frame, chunk("after"))
    assert read(other_relay, session)[2].data == frame
    refused = post(relay, session, frame.replace(b'"xx', b'"xxx'))
    assert (refused.status_code, "--max-frame-bytes" in refused.json()["detail"]) == (413, True)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b"{not json}", "not JSON"),
        (b'{"jsonrpc":"2.0","method":"a"', "not JSON"),
        (b'{"jsonrpc":"2.0","method":"a","params":NaN}', "not JSON"),
        (b'"text"', "not JSON-RPC"),
        (b'{"method":"a"}', '"jsonrpc"'),
        (b'{"jsonrpc":"2.0","method":1}', '"method"'),
        (b'{"jsonrpc":"2.0","id":1}', '"result"'),
        (b'{"jsonrpc":"2.0","method":"a","params":"\xff"}', "not UTF-8"),
        (b'{"jsonrpc":"2.0","method":"a","params":' + b"[" * 128 + b"]" * 128 + b"}", "--max-depth"),
        (b'{"jsonrpc":"2.0","method":"a","params":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "--max-depth"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("array", [False, True])
def test_a_bad_frame_is_named_by_line_and_nothing_is_stored(relay, session, bad, cause, array):
    good = lines([chunk("a")])
    response = post(relay, session, b"[" + good + b",\n\n" + bad + b"]" if array else good + b"\n\n" + bad)
    assert (response.status_code, response.headers["content-type"]) == (400, "application/problem+json")
    assert response.json()["detail"].startswith("line 3: ")
    assert cause in response.json()["detail"]
    assert relay.http.get(f"/v1/sessions/{session}").status_code == 404


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lines(TWO).replace(b"\n", b"\r"), "not CR"),
        (lines(TWO).decode().encode("utf-16"), "not UTF-8"),
        (json.dumps(TWO).encode()[:-1] + b",]", "a comma too many"),
        (json.dumps(TWO).encode()[:-1], "not closed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_was_saved_wrongly_is_refused_by_its_cause(relay, session, body, cause):
    assert cause in post(relay, session, body).json()["detail"]


def test_an_idempotency_key_stores_once_on_any_replica(relay, other_relay, session):
    key = {"Idempotency-Key": "k"}
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda to: append(to, session, *TWO, headers=key), [relay, other_relay] * 3))
    assert answers == [answers[0]] * 6
    assert post(relay, session, lines([chunk("c")]), headers=key).status_code == 422
    assert frames_of(read(relay, session)) == TWO


def test_an_append_for_a_turn_is_refused_once_that_turn_is_over(relay, session):
    turn = append(relay, session, chunk("a"))["turn"]
    assert append(relay, session, ending(), params={"turn": turn})["turn"] is None
    for _ in ("while idle", "during the next turn"):
        late = post(relay, session, lines([chunk("late")]), params={"turn": turn})
        assert (late.status_code, late.json()["code"]) == (409, "turn_ended")
        append(relay, session, chunk("next"))
    assert "late" not in texts_of(read(relay, session))


def test_state_shows_the_turn_and_unanswered_requests(relay, session):
    assert append(relay, session, update("usage_update"))["turn"] is None
    turn = append(relay, session, prompt("go"))["offset"]
    offset = append(relay, session, ask(1), ask("1"), {"jsonrpc": "2.0", "id": 1, "result": {}})["offset"]
    found = state(relay, session)
    assert datetime.fromisoformat(found.pop("createdAt")) <= datetime.fromisoformat(found.pop("updatedAt"))
    assert found == {
        "sessionId": session,
        "agent": None,
        "expiresAt": None,
        "title": "go",
        "metadata": {},
        "config": {},
        "queued": [],
        "offset": offset,
        "running": True,
        "turn": turn,
        "pending": [ask("1")],
        "closed": False,
    }
    append(relay, session, ending())
    assert [state(relay, session)[name] for name in ("running", "turn", "pending")] == [False, None, []]


def test_an_empty_append_makes_an_empty_session(relay, session):
    assert append(relay, session) == {"offset": 0, "count": 0, "turn": None, "cancelled": False}
    assert names_of(read(relay, session)) == ["live", "end"]


def test_a_closed_session_takes_no_more_frames(relay, session):
    assert post(relay, session, b"", "close").status_code == 404
    append(relay, session, *TWO, ending())
    assert [post(relay, session, b"", "close").status_code for _ in range(2)] == [200, 200]
    assert post(relay, session, lines(TWO)).json()["code"] == "closed"
    assert frames_of(read(relay, session, until="closed")) == [*TWO, ending()]


def test_delete_leaves_only_a_tombstone(relay, redis, session):
    append(relay, session, chunk("private"), ask())
    assert [relay.http.delete(f"/v1/sessions/{session}").status_code for _ in range(2)] == [204, 204]
    assert redis.client.keys(f"*{session}*") == [f"relay:{{{session}}}:state".encode()]
    assert redis.client.hgetall(f"relay:{{{session}}}:state").keys() == {b"format", b"deleted"}
    assert post(relay, session, lines(TWO)).status_code == 410
    assert relay.http.get(f"/v1/sessions/{session}/events").status_code == 410
    assert relay.http.get("/v1/sessions", params={"prefix": session}).json()["sessions"] == []


def test_a_newer_format_is_refused_by_name_and_left_untouched(relay, redis, session):
    append(relay, session, *TWO)
    keys = [f"relay:{{{session}}}:{name}" for name in ("log", "state")]
    redis.client.hset(keys[1], "format", 3)
    before = redis.client.xrange(keys[0]), redis.client.hgetall(keys[1])
    for method, path in [
        ("POST", "/frames"),
        ("POST", "/close"),
        ("DELETE", ""),
        ("GET", ""),
        ("GET", "/events"),
    ]:
        response = relay.http.request(method, f"/v1/sessions/{session}{path}")
        assert (response.status_code, "storage format 3" in response.json()["detail"]) == (409, True)
    assert (redis.client.xrange(keys[0]), redis.client.hgetall(keys[1])) == before


def test_unknown_fields_from_another_release_are_ignored(relay, redis, session):
    offset = append(relay, session, chunk("a"))["offset"] + 1
    redis.client.hset(f"relay:{{{session}}}:state", "novelty", "x")
    fields = {
        "frame": lines([chunk("b")]),
        "prev": offset - 1,
        "turn": offset - 1,
        "mark": "z",
        "novelty": "x",
    }
    redis.client.xadd(f"relay:{{{session}}}:log", fields, id=f"{offset // 1000}-{offset % 1000}")
    append(relay, session, chunk("c"))
    assert texts_of(read(relay, session)) == ["a", "b", "c"]


@pytest.mark.slow
def test_a_silent_http_turn_ends_once_and_empty_appends_put_that_off(stack, redis, session):
    relay = stack.relay(redis, turn_timeout=3, lease=0.5)
    append(relay, session, prompt("go", id="p"))
    deadline = f"relay:{{{session}}}:state", "deadline"
    first = redis.client.hget(*deadline)
    append(relay, session, {"jsonrpc": "2.0", "id": 5, "result": {}})
    assert redis.client.hget(*deadline) == first, "a client's frame moves no deadline"
    wait_until(lambda: append(relay, session) and redis.client.hget(*deadline) > first)
    endings = frames_of(read(relay, session, until="idle"))[2:]
    assert [(frame["id"], frame["error"]["data"]) for frame in endings] == [("p", {"reason": "worker_lost"})]


def test_a_turn_that_ignores_a_cancel_is_ended(stack, redis, session):
    relay = stack.relay(redis, cancel_timeout=0.5)
    turn = append(relay, session, chunk("a"))["turn"]
    assert append(relay, session, {"jsonrpc": "2.0", "method": "session/cancel", "params": {}})["cancelled"]
    assert frames_of(read(relay, session, until="idle"))[-1] == ending("cancelled", id=turn)


def test_sessions_in_other_databases_and_prefixes_stay_apart(stack, redis, relay, session):
    others = [stack.relay(f"{redis.url}/1"), stack.relay(redis, prefix="other")]
    for number, each in enumerate([relay, *others]):
        append(each, session, chunk(number))
    assert [texts_of(read(each, session)) for each in (relay, *others)] == [["0"], ["1"], ["2"]]


def test_metrics_count_frames_in_and_out(stack, redis, session):
    relay = stack.relay(redis)
    append(relay, session, *TWO)
    read(relay, session, after=5)
    names = ("frames_in_total", "frames_out_total", "resets_total", "gaps_total")
    assert [relay.metric(f"relay_{name}") for name in names] == [2, 2, 1, 0]
