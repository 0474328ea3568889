"""A session's title, metadata and config."""

import asyncio

import pytest
from alibabacloud_dataworks_public20240518 import models

from relay import Client, Publisher, RelayError
from tests.harness.dataworks import sdk
from tests.harness.streams import append, ask, chunk, ending, lines, prompt, update
from tests.harness.talking import Chat


def show(relay, session):
    return relay.http.get(f"/v1/sessions/{session}").json()


def patch(relay, session, **body):
    return relay.http.patch(f"/v1/sessions/{session}", content=lines([body]))


def test_the_title_is_the_users_or_the_agents_or_the_first_prompts(relay, session):
    relay.http.post("/v1/sessions", json={"sessionId": session, "agent": "pool"})
    assert (show(relay, session)["title"], show(relay, session)["agent"]) == (None, "pool")
    append(relay, session, prompt("\ud83d" + "é" * 100), ending(), prompt("Second"), ending())
    opening = "\ufffd" + "é" * 79
    for step, title in (
        (lambda: None, opening),
        (lambda: append(relay, session, update("session_info_update", title="Agent's")), "Agent's"),
        (lambda: append(relay, session, update("session_info_update", updatedAt="now")), "Agent's"),
        (lambda: patch(relay, session, title="<b>Mine</b>"), "<b>Mine</b>"),
        (lambda: append(relay, session, update("session_info_update", title="x" * 900)), "<b>Mine</b>"),
        (lambda: patch(relay, session, title=None), "x" * 500),
        (lambda: append(relay, session, update("session_info_update", title=None)), opening),
    ):
        step()
        assert show(relay, session)["title"] == title


async def test_anyone_may_give_a_title_while_a_writer_holds_the_turn(relay, redis, session):
    async with Publisher(redis.url) as holder, Publisher(relay.url) as other, holder.turn(session) as turn:
        append(relay, session, update("session_info_update", title="By HTTP"))
        await other.send(session, update("session_info_update", title="By a publisher"))
        await other.flush()
        assert show(relay, session)["title"] == "By a publisher"
        assert relay.http.post(f"/v1/sessions/{session}/frames", json=chunk("no")).status_code == 409
        await turn.text("Still mine")


def test_a_patch_merges_and_is_no_use_of_the_session(stack, session):
    relay = stack.relay(redis := stack.redis(), retention=86400)
    body = {"sessionId": session, "metadata": {"a": {"b": 1, "c": 2}, "d": [1]}, "config": {"model": "big"}}
    made = relay.http.post("/v1/sessions", json=body).json()
    redis.client.expire(f"relay:{{{session}}}:state", 1000)
    found = patch(
        relay, session, metadata={"a": {"b": None, "e": 2**70}, "d": [None]}, config={"fast": True}
    ).json()
    assert found["metadata"] == {"a": {"c": 2, "e": 2**70}, "d": [None]}
    assert found["config"] == {"model": "big", "fast": True}
    assert found["createdAt"] == found["updatedAt"] == made["createdAt"]
    assert 0 < redis.client.ttl(f"relay:{{{session}}}:state") <= 1000
    assert patch(relay, session, metadata=None).json()["metadata"] == {}


async def test_patches_that_race_all_take_effect(relay, other_relay):
    chat = await Chat.create(relay)
    chats = [chat.through([relay, other_relay][number % 2]) for number in range(30)]
    answers = await asyncio.gather(
        *(c.request("PATCH", "", json={"metadata": {n: n}}) for n, c in enumerate(chats))
    )
    assert {answer.status_code for answer in answers} == {200} and len((await chat.state())["metadata"]) == 30


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        ({"metadata": {"b": "x" * 2100}}, 413, "4096 bytes"),
        ({"metadata": {"b": "x" * 100_000}}, 413, "4096 bytes"),
        ({"metadata": [1]}, 400, '"metadata"'),
        ({"metadata": {"b": "\ud83d"}}, 400, '"metadata"'),
        ({"config": {"model": 1}}, 400, '"config"'),
        ({"title": "x" * 501}, 413, "500 characters"),
        ({"title": 1}, 400, '"title"'),
        ({"agent": "other"}, 400, "'agent'"),
    ],
)
def test_a_bad_patch_is_named_and_changes_nothing(relay, session, body, status, named):
    relay.http.post("/v1/sessions", json={"sessionId": session, "metadata": {"a": "x" * 2100}})
    before, refused = show(relay, session), patch(relay, session, **{"title": "New"} | body)
    assert (refused.status_code, named in refused.json()["detail"]) == (status, True), refused.text
    assert show(relay, session) | {"expiresAt": 0} == before | {"expiresAt": 0}


def test_another_origin_may_patch(stack, redis):
    relay = stack.relay(redis, cors_origin="https://app.example.com")
    asking = {"Origin": "https://app.example.com", "Access-Control-Request-Method": "PATCH"}
    assert relay.http.options("/v1/sessions/s", headers=asking).status_code == 200


def test_the_dataworks_sdk_renames_lists_and_counts(relay, session):
    used = {"stopReason": "end_turn", "usage": {"totalTokens": 5, "inputTokens": 3, "outputTokens": 2}}
    append(relay, session, *[prompt("Hi"), ending() | {"result": used}] * 2)
    client, named = sdk(relay), {"Params": {"SessionId": session, "Title": f"The {session} Report"}}
    renamed = client.update_agent_session_title(models.UpdateAgentSessionTitleRequest().from_map(named))
    assert renamed.body.json_rpc_response.result.title == show(relay, session)["title"] != "Hi"
    wanted = models.ListAgentSessionsRequest().from_map({"Params": {"SessionTitle": f"{session} report"}})
    [found] = client.list_agent_sessions(wanted).body.json_rpc_response.result.agent_sessions
    assert found.session_title == named["Params"]["Title"] and found.session_created_at > 10**12
    usage = client.get_agent_session_token_usage(models.GetAgentSessionTokenUsageRequest().from_map(named))
    sums = usage.body.json_rpc_response.result
    assert (sums.total_tokens, sums.prompt_tokens, sums.completion_tokens) == (10, 6, 4)


async def test_the_python_client_holds_a_conversation(relay, session):
    async with Client(relay.url) as client:
        assert (await client.create(session, title="One", metadata={"a": 1}))["title"] == "One"
        with pytest.raises(RelayError, match="exists"):
            await client.create(session)
        assert (await client.update(session, title=None, metadata={"b": 2}))["metadata"] == {"a": 1, "b": 2}
        first = await client.prompt(session, "Hi", meta={"page": "/"}, idempotency_key="é")
        assert await client.prompt(session, "Hi", meta={"page": "/"}, idempotency_key="é") == first
        await client.unqueue(session, (await client.prompt(session, "Later", if_running="queue"))["queued"])
        with pytest.raises(RelayError, match="no such queued prompt"):
            await client.unqueue(session, "..")
        append(relay, session, ask())
        await client.reply(session, (await client.get(session))["pending"][0]["id"], "allow")
        await client.cancel(session, first["turn"])
        append(relay, session, ending("cancelled"))
        await client.prompt(session, "Hello", parent=0)
        [turn] = (await client.turns(session))["turns"]
        assert turn["siblings"] == [first["turn"], turn["turn"]]
        assert [each["title"] for each in (await client.list(prefix=session))["sessions"]] == ["Hi"]


async def test_the_client_rates_copies_exports_and_erases(relay, session):
    turn = append(relay, session, prompt("Hi"))["turn"]
    append(relay, session, chunk("Hello"), ending())
    async with Client(relay.url) as client:

        async def feedback():
            return [
                (each["rating"], each["comment"])
                for each in (await client.turns(session))["turns"][0]["feedback"]
            ]

        await client.give_feedback(session, turn, 1, "Good")
        assert await feedback() == [(1, "Good")]
        await client.remove_feedback(session, turn)
        assert await feedback() == []
        share = await client.copy(session, f"{session}:share", leaf=turn, closed=True)
        assert (share["closed"], (await client.copy(session))["title"]) == (True, "Hi")
        exported = b"".join([piece async for piece in client.export(session)])
        assert (exported.count(b"Hello"), b'"complete"' in exported.splitlines()[-1]) == (2, True)
        await client.delete(share["sessionId"])
        assert await client.delete_prefix(session) == 1
        assert (await client.list(prefix=session))["sessions"] == []
