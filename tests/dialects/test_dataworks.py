"""LoadAgentSession"""

import asyncio
import json
import re

import httpx
import pytest
from alibabacloud_dataworks_public20240518.models import LoadAgentSessionRequest
from darabonba.runtime import RuntimeOptions

from tests.harness import transcripts
from tests.harness.dataworks import sdk
from tests.harness.streams import Stream, append, ask, chunk, ending, lines, parse, prompt, result, update
from tests.harness.waiting import PATIENCE, eventually

ACTION = {"x-acs-action": "LoadAgentSession"}
NOT_FOUND = {"code": 400, "errorCode": "0x50000000001", "message": "not exist session", "data": None}


def load(relay, session, headers=None, **meta):
    form = {"Jsonrpc": "2.0", "Id": "call-1", "Params": json.dumps({"SessionId": session, "Meta": meta})}
    response = relay.http.post("/", data=form, headers=ACTION | (headers or {}))
    assert (response.status_code, response.headers["content-type"][:17]) == (200, "text/event-stream")
    assert response.content.isascii()
    return [event for event in parse(response.content) if event.name != "comment"]


def texts(bodies):
    return [body["Params"]["update"]["content"]["text"] for body in bodies if "Params" in body]


def bodies(events):
    return [event.json for event in events]


@pytest.fixture(params=["sync", "async"])
def sdk_load(request):
    async def run(relay, session, **meta):
        call = LoadAgentSessionRequest().from_map(
            {"Id": "call-1", "Params": {"SessionId": session, "Meta": meta}}
        )
        if request.param == "sync":
            answers = await asyncio.to_thread(
                list, sdk(relay).load_agent_session_with_sse(call, RuntimeOptions())
            )
        else:
            answers = [
                each async for each in sdk(relay).load_agent_session_with_sse_async(call, RuntimeOptions())
            ]
        return [answer.body.to_map() for answer in answers]

    return run


async def test_the_official_sdk_loads_and_resumes_on_another_replica(relay, other_relay, session, sdk_load):
    sent = ["héllo", "世界" * 20_000, "😀"]
    append(relay, session, *(json.dumps(chunk(text), ensure_ascii=False).encode() for text in sent), ending())
    loaded = await sdk_load(relay, session, IsReload=True)
    assert texts(loaded) == sent
    assert (loaded[-1]["Id"], loaded[-1]["Result"]) == ("call-1", {"stopReason": "end_turn"})
    resumed = await sdk_load(other_relay, session, BeginLogOffset=loaded[0]["Params"]["_meta"]["offset"])
    assert texts(resumed) == sent[1:]


async def test_the_official_sdk_gets_the_not_found_error(relay, session, sdk_load):
    [answer] = await sdk_load(relay, session)
    assert answer["Error"] == NOT_FOUND


@transcripts.each()
async def test_a_transcript_is_exact_through_the_sdk(relay, other_relay, session, sdk_load, transcript):
    sent = [record["msg"] for record in transcripts.records(transcript) if record["from_agent"]]
    append(relay, session, *sent)
    loaded = [body for body in await sdk_load(other_relay, session) if "Method" in body]
    expected = [frame for frame in sent if "method" in frame]
    for body, frame in zip(loaded, expected, strict=True):
        meta = body["Params"].pop("_meta")
        assert (meta.pop("offset") // 1000, meta.pop("requestId", None)) == (
            body["Timestamp"],
            frame.get("id"),
        )
        assert (body["Method"], body["Params"] | ({"_meta": meta} if meta else {})) == (
            frame["method"],
            frame["params"],
        )


def test_the_envelope(relay, session):
    with_meta = update("plan") | {"params": {"_meta": {"a": "\ud83d"}, "update": {}}}
    offset = append(relay, session, chunk("a"), with_meta, ask("r"), ending("refusal"))["offset"]
    events = load(relay, session)
    request_id = events[0].json["RequestId"]
    assert re.fullmatch(r"[0-9A-F]{8}(-[0-9A-F]{4}){3}-[0-9A-F]{12}", request_id)
    assert [int(event.id) for event in events] == [offset - 3, offset - 2, offset - 1, offset]
    parts = [
        {"Method": "session/update", "Params": chunk("a")["params"] | {"_meta": {"offset": offset - 3}}},
        {
            "Method": "session/update",
            "Params": {"update": {}, "_meta": {"a": "\ud83d", "offset": offset - 2}},
        },
        {
            "Method": ask()["method"],
            "Params": ask()["params"] | {"_meta": {"offset": offset - 1, "requestId": "r"}},
        },
        {"Result": {"stopReason": "refusal"}},
    ]
    for event, part in zip(events, parts, strict=True):
        head = {"RequestId": request_id, "Timestamp": int(event.id) // 1000, "Jsonrpc": "2.0", "Id": "call-1"}
        assert event.json == head | part


@pytest.mark.parametrize("path", ["/", "/LoadAgentSession"])
@pytest.mark.parametrize("encode", [lambda params: params, json.dumps])
def test_a_json_body_works_too_and_the_id_is_optional(relay, session, path, encode):
    append(relay, session, chunk("a"), ending())
    headers = ACTION if path == "/" else {}
    response = relay.http.post(path, json={"Params": encode({"SessionId": session})}, headers=headers)
    first, last = (event.json for event in parse(response.content) if event.name == "frame")
    assert (texts([first]), last["Id"]) == (["a"], last["RequestId"])


def test_only_the_closing_frame_has_an_id_and_an_outcome(relay, session):
    failure = {"jsonrpc": "2.0", "id": 2, "error": {"code": -1, "message": "no"}}
    append(relay, session, chunk("a"), ending(), chunk("b"), failure, update("usage_update"))
    outcomes = [
        (body.get("Id"), body.get("Result") or body.get("Error")) for body in bodies(load(relay, session))
    ]
    assert [outcome for outcome in outcomes if outcome[1]] == [
        (None, {"stopReason": "end_turn"}),
        (None, failure["error"]),
        ("call-1", failure["error"]),
    ]


def test_a_session_with_no_turn_or_a_v2_turn_still_closes_with_a_result(relay, session):
    append(relay, session, update("usage_update"))
    assert load(relay, session)[-1].json["Result"] == {"stopReason": "end_turn"}
    idle = update("state_update", state="idle", stopReason="cancelled")
    offset = append(relay, session, update("state_update", state="running"), idle)["offset"]
    for after in (0, offset):
        assert load(relay, session, BeginLogOffset=after)[-1].json["Result"] == {"stopReason": "cancelled"}


def test_a_prompt_is_shown_as_user_chunks_and_other_client_frames_are_not(relay, session):
    before = append(relay, session, {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": {}})[
        "offset"
    ]
    offset = append(relay, session, prompt("one", "two"))["offset"]
    cancel = {"jsonrpc": "2.0", "method": "session/cancel", "params": {}}
    append(relay, session, cancel, {"jsonrpc": "2.0", "id": 7, "result": {}}, ending(), ending("refusal"))
    events = load(relay, session)
    assert texts(bodies(events)) == ["one", "two"]
    assert {event.json["Params"]["update"]["sessionUpdate"] for event in events[:2]} == {"user_message_chunk"}
    assert [(int(e.id), e.json["Params"]["_meta"]["offset"]) for e in events[:2]] == [
        (before,) * 2,
        (offset,) * 2,
    ]
    assert [event.json["Result"]["stopReason"] for event in events[2:]] == ["end_turn"] * 2


@pytest.mark.parametrize("count", [1, 8, 3000])
def test_an_ending_comes_once_whatever_the_size_of_its_page(relay, session, count):
    append(relay, session, *map(chunk, range(count)), ending())
    assert ["Result" in body for body in bodies(load(relay, session))] == [False] * count + [True]


def test_where_a_load_starts(relay, session):
    one, two = (append(relay, session, chunk(text))["offset"] for text in "ab")
    append(relay, session, chunk("c"), ending())
    assert texts(bodies(load(relay, session, BeginLogOffset=one))) == ["b", "c"]
    assert texts(bodies(load(relay, session, BeginLogOffset=one, IsReload=False))) == ["a", "b", "c"]
    assert texts(bodies(load(relay, session, {"Last-Event-ID": str(two)}, IsReload=False))) == ["c"]
    assert texts(bodies(load(relay, session, BeginLogOffset=10000, IsReload=True))) == ["a", "b", "c"]


def test_a_gap_is_410_a_reset_409_and_a_full_load_is_marked_truncated(stack, session):
    redis = stack.redis()
    relay = stack.relay(redis, max_frames=3)
    offsets = [append(relay, session, frame)["offset"] for frame in (*map(chunk, "abcd"), ending())]
    [gap] = bodies(load(relay, session, BeginLogOffset=offsets[0]))
    assert (gap["Error"]["code"], gap["Error"]["data"]) == (410, {"offset": offsets[1]})
    assert texts(bodies(load(relay, session, BeginLogOffset=offsets[1]))) == ["c", "d"]
    [reset] = bodies(load(relay, session, BeginLogOffset=offsets[-1] + 1))
    assert (reset["Error"]["code"], reset["Error"]["data"]) == (409, {"offset": 0})
    for start in (0, 10000):
        loaded = bodies(load(relay, session, BeginLogOffset=start))
        assert [body["Params"]["_meta"].get("truncated") for body in loaded[:-1]] == [True, None]


@pytest.mark.parametrize("lost", [[result(1)], [result(1), chunk("b")]], ids=["a reply", "and a chunk"])
async def test_a_rollback_resets_only_a_client_that_has_got_what_it_took(redis, relay, session, lost):
    kept = append(relay, session, chunk("a"), ask(1))["offset"]
    keys = [f"relay:{{{session}}}:{name}" for name in ("log", "state")]
    backup = [redis.client.dump(key) for key in keys]
    form = {"Jsonrpc": "2.0", "Id": "call-1", "Params": json.dumps({"SessionId": session})}
    async with (
        httpx.AsyncClient(trust_env=False, timeout=PATIENCE) as http,
        http.stream("POST", relay.url, data=form, headers=ACTION) as response,
    ):
        stream = Stream(response)
        for _ in range(2):
            await stream.until("frame")
        sent = relay.metric("relay_frames_out_total")
        append(relay, session, *lost)
        await eventually(lambda: relay.metric("relay_frames_out_total") >= sent + len(lost))
        for key, data in zip(keys, backup, strict=True):
            redis.client.restore(key, 0, data, replace=True)
        append(relay, session, chunk("c"))
        error = (await stream.rest())[-1].json["Error"]
    assert (error["code"], error["data"]["offset"]) == ((503, kept) if len(lost) == 1 else (409, 0))


async def test_a_running_turn_is_followed_to_its_end_or_to_a_drain(stack, redis, relay, session):
    draining = stack.relay(redis, drain_delay=0, drain_seconds=0, heartbeat=0.2)
    append(relay, session, chunk("a"))
    body = {"Params": {"SessionId": session}}
    async with (
        httpx.AsyncClient(timeout=30) as client,
        client.stream("POST", f"{relay.url}/LoadAgentSession", json=body) as staying,
        client.stream("POST", f"{draining.url}/LoadAgentSession", json=body) as leaving,
    ):
        stays, leaves = Stream(staying), Stream(leaving)
        offset = append(relay, session, chunk("b"))["offset"]
        for _ in "ab":
            await leaves.until("frame")
        await leaves.until("comment")
        draining.stop()
        error = (await leaves.until("frame")).json["Error"]
        assert (error["code"], error["data"]) == (503, {"offset": offset})
        append(relay, session, ending())
        loaded = [event.json for event in await stays.rest() if event.name == "frame"]
    assert (texts(loaded), len(loaded), loaded[-1]["Result"]) == (["a", "b"], 3, {"stopReason": "end_turn"})


def test_a_bare_session_loads(relay, redis, session):
    for frame in (prompt("go"), chunk("a"), ending("max_tokens")):
        redis.client.xadd(f"relay:{{{session}}}:log", {"frame": lines([frame])})
    loaded = bodies(load(relay, session))
    assert (texts(loaded), loaded[2]["Result"]) == (["go", "a"], {"stopReason": "max_tokens"})


@pytest.mark.parametrize("body", [b"", b"{}", b"Params=%7B%7D", b'{"Params":{"SessionId":"a/b"}}'])
def test_a_missing_session_id_is_the_not_found_error(relay, body):
    [event] = parse(relay.http.post("/", content=body, headers=ACTION).content)
    assert event.json["Error"] == NOT_FOUND


def test_a_malformed_request_is_an_error_frame_and_an_unknown_action_an_http_error(relay):
    [event] = parse(relay.http.post("/", content=b"Params=%7B", headers=ACTION).content)
    assert (event.json["Error"]["code"], "Params" in event.json["Error"]["message"]) == (400, True)
    unknown = relay.http.post("/", headers={"x-acs-action": "Nope"})
    assert (unknown.status_code, unknown.json().keys()) == (404, {"Code", "Message", "RequestId"})


def test_a_load_that_starts_at_an_ending_is_marked_truncated_there(stack, session):
    redis = stack.redis()
    relay = stack.relay(redis, max_frames=1)
    append(relay, session, chunk("a"), ending())
    marked = {"stopReason": "end_turn", "_meta": {"truncated": True}}
    assert [body["Result"] for body in bodies(load(relay, session))] == [marked]
    relay = stack.relay(redis, max_frames=3)
    append(relay, session, chunk("b"), ending(), chunk("c"), ending())
    first, second, last = bodies(load(relay, session))
    assert (first["Result"], last["Result"]) == (marked, {"stopReason": "end_turn"})
    assert "truncated" not in second["Params"]["_meta"]
