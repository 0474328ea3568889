"""The DataWorks actions that talk back, through the official SDK."""

import asyncio
import functools

import pytest
from alibabacloud_dataworks_public20240518 import models
from darabonba.runtime import RuntimeOptions

from tests.harness import streams
from tests.harness.dataworks import sdk
from tests.harness.talking import Chat, new_pool, working
from tests.harness.waiting import eventually


def request(action, **params):
    return getattr(models, f"{action}Request")().from_map({"Id": "7", "Jsonrpc": "2.0", "Params": params})


def call(client, verb, **params):
    plural = "s" if verb == "list" else ""
    response = getattr(client, f"{verb}_agent_session{plural}")(
        request(f"{verb.title()}AgentSession{plural}", **params)
    )
    answer = response.body.to_map()["JsonRpcResponse"]
    assert (answer["Id"], answer["Jsonrpc"]) == ("7", "2.0")
    return answer.get("Result") or answer["Error"]


def stream(client, verb, **params):
    responses = getattr(client, f"{verb}_agent_session_with_sse")(
        request(f"{verb.title()}AgentSession", **params), RuntimeOptions()
    )
    return (response.body for response in responses)


def create(client, pool):
    return call(client, "create", Meta={"Agent": {"AgentName": pool}})["SessionId"]


def text(words):
    return [{"Type": "text", "Text": words}]


def said(bodies):
    return [body.params["update"]["content"]["text"] for body in bodies if body.method == "session/update"]


async def test_sdk_holds_a_whole_conversation_over_two_replicas(redis, relay, other_relay):
    async def answer(turn):
        await turn.text(f"Choice: {await turn.request_permission({'toolCallId': 't'})}")

    def converse(pool, one, other):
        session = create(one, pool)
        first = []
        for body in stream(one, "prompt", SessionId=session, Prompt=text("héllo 世界")):
            first.append(body)
            if body.method == "session/request_permission":
                asked = {"SessionId": session, "PermissionRequestId": body.params["_meta"]["requestId"]}
                reply = functools.partial(call, other, "reply", **asked)
                assert "not offered" in reply(Outcome={"Outcome": "selected", "OptionId": "x"})["Message"]
                assert reply(Outcome={"Outcome": "selected", "OptionId": "allow"}) == {"Accepted": True}
                assert reply(Outcome={"Outcome": "cancelled"}) == {"Accepted": False}
        assert said(first) == ["héllo 世界", "Choice: allow"]
        assert (first[-1].id, first[-1].result) == ("7", {"stopReason": "end_turn"})

        for body in stream(other, "prompt", SessionId=session, Prompt=text("again")):
            if body.method == "session/request_permission":
                [refusal] = stream(one, "prompt", SessionId=session, Prompt=text("too soon"))
                assert refusal.error["code"] == 409
                assert call(one, "cancel", SessionId=session) == {"SessionId": session}
        assert body.result == {"stopReason": "cancelled"}
        assert call(one, "cancel", SessionId=session) == {"SessionId": session}

        loaded = said(stream(one, "load", SessionId=session))
        assert loaded == ["héllo 世界", "Choice: allow", "again", "Choice: None"]
        [listed] = call(other, "list", AgentName=pool, NextToken="1")["AgentSessions"]
        assert listed["SessionId"] == session

    async with working(redis, pool := new_pool(), answer):
        await asyncio.to_thread(converse, pool, sdk(relay), sdk(other_relay))


async def test_prompt_reaches_the_log_as_acp(relay):
    session = create(client := sdk(relay), new_pool())
    link = {"Type": "resource_link", "Uri": "file:///a.csv", "Name": "a", "MimeType": "text/csv"}
    prompt = [{**link, "Meta": {"Hide": True}}]
    next(stream(client, "prompt", SessionId=session, Prompt=prompt, Meta={"Context": {"Table": "orders"}}))
    [frame] = await Chat(relay, session).frames()
    block = {"type": "resource_link", "uri": "file:///a.csv", "name": "a", "mimeType": "text/csv"}
    assert frame["params"]["prompt"] == [{**block, "_meta": {"hide": True}}]
    assert frame["params"]["_meta"] == {"context": {"Table": "orders"}}


def test_reply_finds_a_request_whose_id_is_a_number(relay, session):
    streams.append(relay, session, streams.prompt("go"), streams.ask(id=0))
    outcome = {"Outcome": "selected", "OptionId": "allow"}
    params = {"SessionId": session, "PermissionRequestId": "0", "Outcome": outcome, "Answers": {"0": "Blue"}}
    assert call(sdk(relay), "reply", **params) == {"Accepted": True}
    result = {"outcome": {"outcome": "selected", "optionId": "allow"}, "answers": {"0": "Blue"}}
    assert streams.frames_of(streams.read(relay, session))[-1] == {
        "jsonrpc": "2.0",
        "id": 0,
        "result": result,
    }


async def test_list_pages_through_one_agents_sessions(relay):
    client, pool = sdk(relay), new_pool()
    made = [create(client, name) for name in [pool, new_pool()] * 5][::2]

    def everything():
        found, token = [], "1"
        while token:
            page = call(client, "list", AgentName=pool, MaxResults=2, NextToken=token)
            assert len(page["AgentSessions"]) <= 2
            found += [session["SessionId"] for session in page["AgentSessions"]]
            token = page.get("NextToken")
        return found

    await eventually(lambda: sorted(everything()) == sorted(made))
    assert [each["SessionId"] for each in call(client, "list", SessionId=made[0])["AgentSessions"]] == made[
        :1
    ]
    assert call(client, "list", AgentName=pool, Archived=True)["AgentSessions"] == []


def test_failures_name_their_cause_where_the_sdk_can_see_it(relay, session):
    client = sdk(relay)
    assert "AgentName" in call(client, "create")["Message"]
    assert "cannot filter by Params.TagList" in call(client, "list", TagList=["user-1"])["Message"]
    assert "PermissionRequestId" in str(
        relay.http.post(
            "/",
            headers={"x-acs-action": "ReplyAgentSession"},
            json={"Params": {"SessionId": create(client, "a")}},
        ).json()
    )
    [missing] = stream(client, "prompt", SessionId=session, Prompt=text("hello"))
    assert missing.error["errorCode"] == "0x50000000001"
    [empty] = stream(client, "prompt", SessionId=session, Prompt=[])
    assert "Params.Prompt" in empty.error["message"]
    with pytest.raises(Exception, match="not exist session"):
        call(client, "cancel", SessionId=session)
