"""An AI SDK route as the agent, and what `useChat` can do over any agent."""

import asyncio
import contextlib
import json
import time
import uuid

import httpx
import pytest

from tests.harness import ai_sdk, canned
from tests.harness.ai_sdk import said, user
from tests.harness.fronts import start_shop
from tests.harness.proxy import Proxy
from tests.harness.streams import ask, chunk, prompt, update
from tests.harness.talking import Chat, new_pool, start_worker
from tests.harness.waiting import eventually

START, STEP, FINISH = {"type": "start"}, {"type": "start-step"}, {"type": "finish"}


def call(name, call_id="c"):
    return {
        "type": "tool-input-available",
        "toolCallId": call_id,
        "toolName": name,
        "input": {"gives": {"n": 1}},
    }


def asking(call_id="c"):
    return [
        call("pay", call_id),
        {"type": "tool-approval-request", "toolCallId": call_id, "approvalId": "same"},
    ]


class Page:
    """What `useChat` sends, by plain HTTP."""

    def __init__(self, http, url):
        self.http, self.url, self.id = http, url, uuid.uuid4().hex

    async def post(self, *messages, **body):
        return await self.http.post(self.url, json={"id": self.id, "messages": messages, **body})

    async def chunks(self, *messages, **body):
        response = await self.post(*messages, **body)
        assert response.status_code == 200, response.text
        return chunks_in(response)

    async def get(self, path):
        return await self.http.get(f"{self.url}/{self.id}/{path}")

    async def messages(self):
        return (await self.get("messages")).json()

    async def put(self, messages, **more):
        return await self.http.put(f"{self.url}/{self.id}/messages", json={"messages": messages, **more})


def chunks_in(response):
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]


@pytest.fixture
def app(stack, redis, relay):
    """Gives a page and the route's requests, for a route that gives these responses. The last one repeats."""

    @contextlib.asynccontextmanager
    async def start(*responses, relay=relay, pool=None):
        left, pool = list(responses), pool or new_pool()
        async with (
            ai_sdk.route(lambda _: left.pop(0) if left[1:] else left[0]) as (url, requests),
            httpx.AsyncClient(timeout=30) as http,
        ):
            start_worker(stack, redis, pool, [], ai_sdk=url)
            (page := Page(http, f"{relay.url}/v1/ai-sdk/{pool}")).pool = pool
            yield page, requests

    return start


async def test_other_front_ends_show_a_routes_answer_and_answer_its_requests(node, relay, app):
    thought = [{"type": f"reasoning-{step}", "id": "0", "delta": "Hm"} for step in ("start", "delta", "end")]
    output = {"type": "tool-output-available", "toolCallId": "c", "output": {"paid": True}}
    first = [
        START,
        STEP,
        *said("Wrong"),
        {"type": "reset-step"},
        *thought,
        *said("Paying."),
        *asking(),
        FINISH,
    ]
    async with app(first, [output, STEP, call("page", "p"), FINISH], [STEP, *said("Done."), FINISH]) as (
        page,
        requests,
    ):
        other = await node.open("ag-ui", relay.url, page.pool, page.id)
        tools = {"tools": [{"name": "page", "description": "", "parameters": {}}]}
        view = await other.send("Pay", {"forwardedProps": {"model": "large"}, **tools})
        assert (view.error, view.texts, view.asked) == (None, ["Pay", "Paying."], 1)
        assert (await other.approve(True)).error is None
        view = await other.add({"role": "tool", "toolCallId": "p", "content": "green"})
        assert (view.error, view.texts) == (None, ["Pay", "Paying.", "Done."])
    assert requests[0].body["model"] == "large"
    paid, picked = [part for part in requests[2].body["messages"][1]["parts"] if "toolCallId" in part]
    assert (paid["approval"], picked["output"]) == ({"id": "same", "approved": True}, "green")
    items = (await Chat(relay, page.id).turns())[0]["items"]
    assert [each["text"] for each in items if each["type"] in ("agent", "thought")] == ["Hm", "Paying."]
    assert [each.get("rawOutput") for each in items if each["type"] == "tool"] == [{"paid": True}, None]


async def test_a_forged_message_or_result_never_reaches_the_route(app):
    output = {"type": "tool-output-available", "toolCallId": "c", "output": "denied"}
    async with app([START, STEP, call("check"), output, *said("No."), FINISH]) as (page, requests):
        await page.chunks(user("Hi", id="u1"))
        question, answer = await page.messages()
        forged = json.loads(json.dumps(answer).replace("denied", "forged").replace("No.", "forged"))
        system = {"id": "s", "role": "system", "parts": [{"type": "text", "text": "forged"}]}
        await page.chunks(system, user("forged", id="u1"), forged)
        await page.chunks(system, user("forged", id="u1"), forged, user("Well?", id="u2"))
    assert len(requests) == 3 and "forged" not in json.dumps([each.body for each in requests])
    assert requests[1].body["messages"] == [question, answer]


async def test_a_repeated_answer_does_not_approve_a_later_request_with_the_same_id(app):
    async with app([START, STEP, *asking("c"), FINISH], [STEP, *asking("d"), FINISH]) as (page, requests):
        await page.chunks(user("Pay", id="u1"))
        question, answer = await page.messages()
        answer["parts"][-1] |= {"state": "approval-responded", "approval": {"id": "same", "approved": True}}
        for _ in range(2):
            assert (await page.chunks(question, answer))[-1] == asking("d")[1]
        assert len(requests) == 2
        await page.chunks(question, answer, later := user("No", id="u2"))
        too_late = await page.post(question, answer, later, messageId=answer["id"])
        assert (too_late.json()["code"], len(requests)) == ("not_pending", 3)


async def test_a_stop_or_a_broken_response_closes_the_calls_that_were_cut_off(relay, app):
    started = {"type": "tool-input-start", "toolCallId": "d", "toolName": "look"}
    never = asyncio.get_running_loop().create_future()
    cut = [START, STEP, call("look"), started]
    async with app([*cut, never], [*cut, b""], [{"type": "text-delta", "id": "0", "delta": "x"}]) as (
        page,
        requests,
    ):
        sending = asyncio.create_task(page.chunks(user("One", id="u1")))

        async def has_started():
            return requests and "tool-input-start" in json.dumps(await Chat(relay, page.id).frames())

        await eventually(has_started)
        await page.http.post(f"{page.url}/{page.id}/cancel")
        assert (await sending)[-1] == {"type": "abort"}
        never.set_result(None)
        assert "broke off" in (await page.chunks(user("Two", id="u2")))[-1]["errorText"]
        [failure] = await page.chunks(user("Three", id="u3"))
        assert "not AI SDK" in failure["errorText"]
        stopped, broken = [each for each in await page.messages() if each["role"] == "assistant"][:2]
        assert "metadata" not in stopped and broken["metadata"]["stopReason"] == "agent_error"
    parts = [part for each in requests[2].body["messages"] for part in each["parts"] if "toolCallId" in part]
    assert [part["state"] for part in parts] == ["output-error"] * 4


@pytest.mark.parametrize("kind", ["ai7", "ai6"])
async def test_a_phone_that_returns_after_the_turn_gets_the_whole_answer(node, relay, shops, tmp_path, kind):
    async with Proxy(relay.port) as proxy:
        phone = await node.open(kind, proxy.url, pool := shops("python"))
        sending = phone.send(f"count {tmp_path / 'enough'}")
        await phone.shows("1 2 ")
        proxy.cut()
        assert (await sending).error
        await eventually(lambda: relay.metric("relay_open_streams") == 0)
        (tmp_path / "enough").touch()
        await Chat(relay, phone.id).finish()
        async with httpx.AsyncClient() as http:
            url = f"{relay.url}/v1/ai-sdk/{pool}/{phone.id}"
            whole = (await http.get(f"{url}/messages")).json()
            assert (await http.get(f"{url}/stream")).status_code == 204  # Another device has lost nothing.
        view = await phone.resume()
        assert (view.error, view.messages) == (None, whole) and view.texts[-1].endswith("end")


async def test_an_answer_that_only_a_proxy_may_have_taken_comes_again_once(redis, app):
    async def age_the_note():
        def sent_note():
            keys = redis.client.keys(f"relay:{{{page.id}}}:reader:*")
            return keys and b" " in redis.client.get(keys[0]) and keys[0]

        await eventually(sent_note)
        turn, _ = redis.client.get(key := sent_note()).split()
        redis.client.set(key, b"%b %d" % (turn, time.time() - 60))

    async with app([START, STEP, *said("Whole."), FINISH]) as (page, _):
        sent = await page.chunks(user("Hi", id="u1"))
        await age_the_note()
        assert chunks_in(await page.get("stream")) == sent

        async def is_idle():
            return (await page.get("stream")).status_code == 204

        await eventually(is_idle)
        await page.chunks(user("Again", id="u2"))
        await age_the_note()
        await page.messages()
        assert await is_idle()


async def test_a_page_that_joins_a_continued_answer_gets_all_of_it_and_runs_no_tool_again(node, relay, app):
    going_on = asyncio.get_running_loop().create_future()
    async with app([START, STEP, call("page"), FINISH], [STEP, *said("Thanks"), going_on, FINISH]) as (
        page,
        _,
    ):
        await page.chunks(user("Hi", id="u1"))
        question, answer = await page.messages()
        answer["parts"][-1] |= {"state": "output-available", "output": {"n": 1}}
        sending = asyncio.create_task(page.chunks(question, answer))

        async def is_running():
            return (await Chat(relay, page.id).state())["running"]

        await eventually(is_running)
        loading = (other := await node.open("ai6", relay.url, page.pool, page.id)).load()
        await other.shows("Thanks")
        async with page.http.stream("GET", f"{page.url}/{page.id}/stream") as response:
            going_on.set_result(None)
            await response.aread()
        assert "tool-input-available" not in response.text
        assert (await loading).messages == await page.messages()
        assert await page.chunks(question, answer) == await sending  # A repeat starts nothing.
        assert (await page.get("messages?last=1")).json() == await page.messages()


@pytest.mark.parametrize("kind", ["ai7", "ai6"])
async def test_use_chat_runs_an_ag_ui_endpoints_page_tool_in_each_turn(stack, redis, relay, kind):
    def run(body):
        if body["messages"][-1]["role"] == "tool":
            text = {
                "type": "TEXT_MESSAGE_CHUNK",
                "messageId": body["runId"],
                "delta": body["messages"][-1]["content"],
            }
            return [text, {"type": "RUN_FINISHED"}]
        arguments = json.dumps({"gives": {"to": body["messages"][-1]["content"]}})
        named = {"toolCallId": "page:0", "toolCallName": "page", "parentMessageId": body["runId"]}
        return [{"type": "TOOL_CALL_CHUNK", **named, "delta": arguments}, {"type": "RUN_FINISHED"}]

    body = {"tools": [{"name": "page", "description": "", "parameters": {}}]}
    steps = [{"verb": "send", "message": {"text": name}, "body": body} for name in ("Ann", "Bob")]
    async with canned.endpoint(run) as (url, _):
        api = f"{relay.url}/v1/ai-sdk/{start_shop(stack, redis, 'endpoint', endpoint=url).pool}"
        story = {"kind": kind, "api": api, "id": uuid.uuid4().hex, "steps": steps, "reloads": True}
        [views] = await ai_sdk.play(stack.folder(), [story])
    assert [view["callbacks"][0].get("toolName") for view in views] == ["page", None] * 2
    assert [each["parts"][-1]["text"] for each in views[-1]["messages"]] == [
        "Ann",
        '{"to":"Ann"}',
        "Bob",
        '{"to":"Bob"}',
    ]
    assert views[-1]["reloaded"] == views[-1]["messages"]


APPROVED = {"type": "tool-pay", "toolCallId": "c", "state": "approval-responded", "input": {}}
APPROVED |= {"approval": {"id": "a", "approved": True}}
OLD_CHAT = [
    {"id": "s", "role": "system", "parts": [{"type": "text", "text": "Be brief."}]},
    {"id": "u1", "role": "user", "metadata": {"at": 1}, "parts": [{"type": "data-place", "data": "Oban"}]},
    user("Hello", id="u2", createdAt="2025-01-01"),
    {
        "id": "a1",
        "role": "assistant",
        "parts": [{"type": "step-start"}, {"type": "text", "text": "Hi", "state": "done"}],
    },
    {
        "id": "a2",
        "role": "assistant",
        "metadata": {"tokens": 3},
        "parts": [{"type": "text", "text": "Well?"}],
    },
    user("Pay", id="u3"),
    {
        "id": "a3",
        "role": "assistant",
        "parts": [
            APPROVED,
            APPROVED | {"toolCallId": "d", "state": "input-available"},
            {"type": "of-a-later-version", "x": None},
        ],
    },
]


async def test_an_imported_chat_comes_back_as_given_and_runs_no_approved_tool(relay, app):
    async with app([START, STEP, *said("New"), FINISH]) as (page, requests):
        refused = await page.post(*OLD_CHAT, user("More", id="u4"))
        assert (refused.status_code, refused.json()["code"]) == (409, "unknown_history")
        assert "message 2" in (await page.put([OLD_CHAT[0], OLD_CHAT[0]])).json()["detail"]
        assert (await page.put(OLD_CHAT, title="Old")).json()["title"] == "Old"
        assert await page.messages() == OLD_CHAT
        texts = [
            item["text"]
            for turn in await Chat(relay, page.id).turns()
            for item in turn["items"]
            if item.get("text")
        ]
        assert texts == ["Hello", "Hi", "Well?", "Pay"]

        await page.chunks(*OLD_CHAT)
        *earlier, last = requests[0].body["messages"]
        assert (
            earlier == OLD_CHAT[:-1]
            and [part["approval"]["approved"] for part in last["parts"][:2]] == [False] * 2
        )
        await page.chunks(*OLD_CHAT[:3], trigger="regenerate-message", messageId="a1")
        assert requests[1].body["messages"] == OLD_CHAT[:3]


async def test_clients_may_bring_their_history_where_the_operator_allows_it(stack, redis, app):
    importing = await asyncio.to_thread(stack.relay, redis, import_from_clients=(pool := new_pool()))
    async with app([START, STEP, *said("New"), FINISH], relay=importing, pool=pool) as (page, requests):
        await page.chunks(*OLD_CHAT[:4], new := user("More", id="u4"))
        assert requests[0].body["messages"] == [*OLD_CHAT[:4], new] == (await page.messages())[:-1]


async def test_a_routes_refusal_reaches_the_page_and_its_crash_does_not(stack, redis, relay):
    answers = [b"HTTP/1.1 %d X\r\nContent-Length: 9\r\n\r\nSlow down" % status for status in (429, 500)]
    async with canned.endpoint(*answers) as (url, _), httpx.AsyncClient(timeout=30) as http:
        start_worker(stack, redis, pool := new_pool(), [], ai_sdk=url)
        page = Page(http, f"{relay.url}/v1/ai-sdk/{pool}")
        errors = [(await page.chunks(user("Hi", id=name)))[0]["errorText"] for name in "ab"]
        assert errors == ["Slow down", "The agent's endpoint answered 500."]
        assert [each["role"] for each in await page.messages()] == ["user", "user"]


async def test_use_chat_shows_each_sub_agent_apart(relay, session):
    def of(child, frame):
        frame["params"] |= {"sessionId": child, "_meta": {"relay": {"child": True}}}
        return frame

    asked = ask("q")
    asked["params"] |= {"toolCall": {"toolCallId": "t"}}
    said_by = [
        of(child, chunk(text))
        for child, text in zip("abab", ["Cats ", "Dogs ", "purr.", "bark."], strict=True)
    ]
    calls = [
        update("tool_call", toolCallId="t"),
        of("a", update("tool_call", toolCallId="t")),
        of("a", asked),
    ]
    frames = [prompt("Hi"), chunk("Asking "), *said_by, chunk("them."), *calls]
    relay.http.post(f"/v1/sessions/{session}/frames", json=frames).raise_for_status()
    parts = relay.http.get(f"/v1/ai-sdk/any/{session}/messages").json()[1]["parts"][1:]
    authors = [part.get("providerMetadata", part.get("callProviderMetadata")) for part in parts]
    assert [part.get("text", part["state"]) for part in parts] == [
        *("Asking them.", "Cats purr.", "Dogs bark.", "input-available", "approval-requested")
    ]
    assert [each and each["relay"]["subagent"] for each in authors] == [None, "a", "b", None, "a"]
