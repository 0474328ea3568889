"""A long chat stays whole, and one more message costs only what it adds."""

import asyncio
import base64
import contextlib
import json

import httpx
import pytest

from tests.harness.buckets import Folder
from tests.harness.canned import endpoint
from tests.harness.files import link, noise, upload
from tests.harness.folding import text
from tests.harness.streams import append, chunk, ending, prompt
from tests.harness.talking import Chat, new_pool, said, start_worker, working

FINISHED = {"type": "RUN_FINISHED"}
MB = 1_000_000


def answer(message_id, words):
    named = {"messageId": message_id}
    return [
        {"type": "TEXT_MESSAGE_START", "role": "assistant", **named},
        *({"type": "TEXT_MESSAGE_CONTENT", "delta": word, **named} for word in words),
        {"type": "TEXT_MESSAGE_END", **named},
    ]


def snapshot(*messages):
    return {"type": "MESSAGES_SNAPSHOT", "messages": list(messages)}


def like_langgraph(body):
    """It gives the whole thread back, and the whole state, which has the messages too."""
    name, words = f"a{len(body['messages'])}", ["some ", "more ", "words "] * 20
    whole = [*body["messages"], {"id": name, "role": "assistant", "content": "".join(words)}]
    return [
        *answer(name, words),
        {"type": "STATE_SNAPSHOT", "snapshot": {"all": whole}},
        snapshot(*whole),
        FINISHED,
    ]


async def post(relay, path, **body):
    async with httpx.AsyncClient(base_url=relay.url, timeout=60, trust_env=False, verify=False) as http:
        response = await http.post(path, json=body)
    assert response.status_code == 200, response.text[:500]
    lines = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


class AgUiPage:
    """Keeps the messages and the state of the last snapshots, and posts them back."""

    def __init__(self, relay, pool, session):
        self.relay, self.pool, self.session, self.messages, self.state = relay, pool, session, [], {}

    async def run(self, *new):
        body = {"threadId": self.session, "messages": [*self.messages, *new], "state": self.state}
        for event in (events := await post(self.relay, f"/v1/ag-ui/{self.pool}", **body)):
            self.messages, self.state = (
                event.get("messages", self.messages),
                event.get("snapshot", self.state),
            )
        assert events[-1]["type"] == "RUN_FINISHED", events[-1]

    async def send(self, content):
        await self.run({"id": f"u{len(self.messages)}", "role": "user", "content": content})


@contextlib.asynccontextmanager
async def pool_of(stack, redis, *runs, **settings):
    async with endpoint(*runs) as (url, requests):
        await asyncio.to_thread(start_worker, stack, redis, pool := new_pool(), [], ag_ui=url, **settings)
        yield pool, requests, url


def sent_by(redis):
    return redis.client.info("stats")["total_net_output_bytes"]


async def test_large_attachments_stay_in_history_and_cost_a_later_message_nothing(stack):
    async def reply(turn):
        if turn.prompt_text == "Files?":
            blocks = [block for each in await turn.conversation() for block in each["items"][0]["content"]]
            given.extend(
                base64.b64decode(block["resource"]["blob"]) for block in blocks if "resource" in block
            )
        await turn.text(
            json.dumps([each["content"] for each in await turn.history() if each["role"] == "user"])
        )

    async def send(words, *files):
        message = {"id": words, "role": "user", "parts": [text(words), *files]}
        events = await post(relay, "/v1/ai-sdk/pool", id="s", message=message)
        sent.append(message)
        return json.loads("".join(event["delta"] for event in events if event["type"] == "text-delta"))

    def pdf(name, content):
        url = "data:application/pdf;base64," + base64.b64encode(content).decode()
        return {"type": "file", "mediaType": "application/pdf", "filename": name, "url": url}

    relay, given, sent = stack.relay(redis := stack.redis()), [], []
    first, second = b"%PDF-" + noise(10 * MB), b"%PDF-" + noise(3 * MB)
    async with working(redis, "pool", reply):
        await send("Hi")
        await send("One", pdf("big report.pdf", first))
        await send("Two", pdf("small.pdf", second))
        await send("Thanks")
        before = sent_by(redis)
        assert await send("More") == ["Hi", "One\n\n[big report.pdf]", "Two\n\n[small.pdf]", "Thanks"]
        assert sent_by(redis) - before < 100_000
        await send("Files?")
    assert given == [first, second]
    reloaded = relay.http.get("/v1/ai-sdk/pool/s/messages").json()
    assert len(reloaded) == 12 and reloaded[::2] == sent


@pytest.mark.slow
async def test_an_endpoint_that_sends_snapshots_keeps_its_history_beside_an_image(
    stack, redis, relay, session
):
    source = {"type": "data", "mimeType": "image/png", "value": base64.b64encode(noise(5 * MB)).decode()}
    async with pool_of(stack, redis, like_langgraph) as (pool, requests, _):
        page = AgUiPage(relay, pool, session)
        await page.send([text("Look"), {"type": "image", "source": source}])
        for number in range(7):
            had = page.messages
            await page.send(f"question {number}")
            assert requests[-1].body["messages"][:-1] == had and requests[-1].body["state"] == {"all": had}
    assert len(page.messages) == 16 and page.messages[0]["content"][1]["source"] == source
    # The image is in its prompt and in the first state, and in no later snapshot.
    assert redis.client.memory_usage(f"relay:{{{session}}}:log", samples=0) < 3 * len(source["value"])


@pytest.mark.slow
async def test_the_log_of_an_endpoint_that_sends_snapshots_grows_in_proportion(stack):
    relay, sizes = stack.relay(redis := stack.redis()), []
    async with pool_of(stack, redis, like_langgraph) as (pool, _, _):
        page = AgUiPage(relay, pool, "s")
        for number in range(60):
            before = sent_by(redis)
            await page.send(f"question {number}")
            sizes.append((redis.client.memory_usage("relay:{s}:log", samples=0), sent_by(redis) - before))
    assert sizes[39][0] < 2.2 * sizes[19][0]
    # A race decides whether Redis sends a turn two or three times, so this compares sums of many turns.
    assert sum(sent for _, sent in sizes[-15:]) < 1.5 * sum(sent for _, sent in sizes[5:20])
    await (fresh := AgUiPage(relay, pool, "s")).run()
    assert (fresh.messages, fresh.state) == (page.messages, page.state) and len(page.messages) == 120


@pytest.mark.parametrize(
    ("settings", "given", "notices"), [({}, 503, []), ({"history_turns": 2}, 5, ["partial_history"])]
)
@pytest.mark.slow
async def test_an_endpoint_gets_the_whole_path_and_its_state_unless_the_operator_says(
    stack, redis, relay, settings, given, notices
):
    first = [{"type": "STATE_SNAPSHOT", "snapshot": {"city": "Oban"}}, *answer("a", ["Hi"]), FINISHED]
    async with pool_of(stack, redis, first, like_langgraph, **settings) as (pool, requests, _):
        chat = await Chat.create(relay, pool)
        await chat.say("First")
        append(relay, chat.session, *[prompt("Question"), chunk("Answer"), ending()] * 250)
        await chat.prompt("Last")
        await chat.events(after=(await chat.state())["offset"], until="idle")
    assert (len(requests[-1].body["messages"]), requests[-1].body["state"]) == (given, {"city": "Oban"})
    assert await chat.notices() == notices
    await (page := AgUiPage(relay, pool, chat.session)).run()
    assert (
        len(page.messages) == len(relay.http.get(f"/v1/ai-sdk/{pool}/{chat.session}/messages").json()) == 504
    )


@pytest.mark.slow
async def test_many_changes_of_the_state_are_kept_as_its_value(stack):
    deltas = [
        {"type": "STATE_DELTA", "delta": [{"op": "add", "path": "/n", "value": n}]} for n in range(2000)
    ]
    relay = stack.relay(redis := stack.redis())
    async with pool_of(stack, redis, [*deltas, FINISHED]) as (pool, requests, _):
        chat = await Chat.create(relay, pool)
        await chat.say("One")
        await chat.say("Two")
    assert requests[-1].body["state"] == {"n": 1999}
    await (page := AgUiPage(relay, pool, chat.session)).run()
    assert page.state == {"n": 1999}
    stored = [
        value
        for name, value in redis.client.hgetall(f"relay:{{{chat.session}}}:state").items()
        if b"f:" in name
    ]
    assert stored and max(map(len, stored)) < 5000


@pytest.mark.slow
async def test_each_approval_of_one_turn_costs_the_same(stack):
    async def reply(turn):
        for number in range(30):
            call = {"toolCallId": str(number), "title": "Edit", "rawInput": {"diff": "x" * 2000}}
            await turn.request_permission(call)
            await turn.update({"sessionUpdate": "tool_call_update", **call, "status": "completed"})

    async def approve(asked):
        part = {"state": "approval-responded", "approval": {"id": asked["approvalId"], "approved": True}}
        message = {"id": events[0]["messageId"], "role": "assistant", "parts": [part]}
        return await post(relay, "/v1/ai-sdk/pool", id="s", message=message)

    relay, costs = stack.relay(redis := stack.redis()), []
    async with working(redis, "pool", reply):
        events = await post(
            relay, "/v1/ai-sdk/pool", id="s", message={"id": "u", "role": "user", "parts": [text("Go")]}
        )
        while asked := [event for event in events if event["type"] == "tool-approval-request"]:
            before, events = sent_by(redis), await approve(asked[0])
            costs.append(sent_by(redis) - before)
    assert len(costs) == 30 and min(costs[-5:-1]) < 1.5 * min(costs[1:5])


async def test_history_that_is_cut_says_so_in_the_turn(relay, redis):
    async def reply(turn):
        limits = json.loads(turn.prompt_text)
        await turn.text(str(len(await turn.history(**limits)) + len(await turn.history(**limits))))

    async with working(redis, pool := new_pool(), reply):
        chat = await Chat.create(relay, pool)
        for limits in ({}, {}, {"max_turns": 2}):
            await chat.say(json.dumps(limits))
        assert await chat.notices() == []
        assert await chat.say('{"max_turns": 2}') == ("8", "end_turn")
        assert await chat.say('{"max_chars": 30}') == ("4", "end_turn")
    assert await chat.notices() == ["partial_history"] * 2


async def test_uploaded_files_reach_an_endpoint_and_text_history_as_if_they_were_inline(stack):
    async def reply(turn):
        await turn.text("".join(each["content"] for each in (await turn.history())[:1]))

    relay = stack.relay(redis := stack.redis(), archive=(folder := Folder(stack)).url)
    async with pool_of(stack, redis, like_langgraph, archive=folder.url) as (pool, requests, _):
        chat = await Chat.create(relay, pool)
        urls = [
            await upload(chat, b"a,b", "sales.csv", "text/csv"),
            await upload(chat, noise(9), "x.png", "image/png"),
        ]
        page = AgUiPage(relay, pool, chat.session)
        await page.send(
            [text("Look"), *({"type": "document", "source": {"type": "url", "value": url}} for url in urls)]
        )
        await page.send("And?")
    for request in requests:
        sources = [part["source"] for part in request.body["messages"][0]["content"][1:]]
        assert [base64.b64decode(source["value"]) for source in sources] == [b"a,b", noise(9)]
    assert [part["source"]["value"] for part in page.messages[0]["content"][1:]] == urls
    async with working(redis, "functions", reply, archive=folder.url):
        chat = await Chat.create(relay, "functions")
        links = [
            link(await upload(chat, content, name))
            for name, content in (("a.txt", b"a,b"), ("b.zip", noise(9)))
        ]
        await chat.say([text("Look"), *links])
        assert await chat.say("Again") == ("Look\n\na,b\n\n[b.zip]", "end_turn")


# Revisions

CALL = {"toolCallId": "A", "toolCallName": "tide", "parentMessageId": "a1"}
TIDE = {"id": "A", "type": "function", "function": {"name": "tide", "arguments": '{"port":"Oban"}'}}


def renames_its_answer(body):
    final = {"id": f"y{len(body['messages'])}", "role": "assistant", "content": "The tide is high."}
    return [
        *answer(f"x{len(body['messages'])}", ["The tide ", "is high."]),
        snapshot(*body["messages"], final),
        FINISHED,
    ]


def redacts_its_answer(body):
    result = {"toolCallId": "A", "content": "high", "role": "tool"}
    return [
        {"type": "TOOL_CALL_START", **CALL},
        {"type": "TOOL_CALL_END", "toolCallId": "A"},
        {"type": "TOOL_CALL_RESULT", "messageId": "r1", **result},
        *answer("x", ["Write to pat@example.test."]),
        snapshot(
            *body["messages"],
            {"id": "a1", "role": "assistant", "toolCalls": [TIDE]},
            {"id": "r1", **result},
            {"id": "x", "role": "assistant", "content": "Write to [hidden]."},
        ),
        FINISHED,
    ]


def rewrites_earlier_turns(body):
    """It changes the first answer, and drops the tool call of the second."""
    kept = [each for each in body["messages"] if each["id"] not in ("a1", "r1")]
    return [
        snapshot(kept[0], kept[1] | {"content": "The tide was low."}, *kept[2:]),
        *answer("z", ["Done."]),
        FINISHED,
    ]


async def shown_everywhere(relay, pool, session):
    await (page := AgUiPage(relay, pool, session)).run()
    return {
        "turns": json.dumps(await Chat(relay, session).turns(), separators=(",", ":")),
        "useChat": relay.http.get(f"/v1/ai-sdk/{pool}/{session}/messages").text,
        "AG-UI": json.dumps(page.messages).replace('\\"', '"'),
    }


async def test_a_snapshot_is_a_revision_for_every_reader(stack, redis, relay, session):
    async def send(words):
        message = {"id": words, "role": "user", "parts": [text(words)]}
        return await post(relay, f"/v1/ai-sdk/{pool}", id=session, message=message)

    async with pool_of(stack, redis, renames_its_answer, redacts_its_answer, rewrites_earlier_turns) as (
        pool,
        _,
        _,
    ):
        assert "".join(event.get("delta", "") for event in await send("One")) == "The tide is high."
        assert [said(turn, "agent") for turn in await Chat(relay, session).turns()] == ["The tide is high."]
        assert "".join(event.get("delta", "") for event in await send("Two")).endswith("Write to [hidden].")
        for name, shown in (await shown_everywhere(relay, pool, session)).items():
            assert "pat@" not in shown and "Write to [hidden]." in shown and '{"port":"Oban"}' in shown, name
            assert shown.count("The tide is high.") == (2 if name == "turns" else 1), (
                name
            )  # An item has it twice.
        await send("Three")
    for name, shown in (await shown_everywhere(relay, pool, session)).items():
        assert "is high" not in shown and "Oban" not in shown and "The tide was low." in shown, name
    turns = await Chat(relay, session).turns()
    assert [said(each, "agent") for each in await Chat(relay, session).turns(before=turns[1]["turn"])] == [
        "The tide was low."
    ]


async def test_the_official_client_has_the_same_thread_with_the_relay_as_without(stack, redis, relay, node):
    async def talk(page):
        seen = []
        for number in range(4):
            view = await page.add({"id": f"u{number}", "role": "user", "content": "Hi"})
            assert (view.error, view.warnings) == (None, [])
            seen.append((view.messages, view.state))
        return seen

    runs = [renames_its_answer, redacts_its_answer, rewrites_earlier_turns, like_langgraph]
    async with pool_of(stack, redis, *runs * 2) as (pool, requests, url):
        direct = await talk(await node.open("ag-ui", relay.url, pool, direct=url))
        page = await node.open("ag-ui", relay.url, pool)
        assert await talk(page) == direct
    assert [each.body["messages"] for each in requests[:4]] == [
        each.body["messages"] for each in requests[4:]
    ]
    reloaded = await (await node.open("ag-ui", relay.url, pool, page.id)).load()
    assert (reloaded.messages, reloaded.state) == direct[-1]


@pytest.mark.parametrize(
    ("kind", "live"),
    [
        ("ag-ui", ["One", "Two", "Right"]),
        ("ai7", ["One", "Wrong", "Two", "WrongRight"]),
        ("ai6", ["One", "Wrong", "Two", "WrongRight"]),
    ],
)
async def test_a_function_revises_this_turn_and_an_earlier_one(redis, relay, node, kind, live):
    async def reply(turn):
        await turn.text("Wrong")
        if turn.prompt_text == "Two":
            await turn.revise(turn.message_id, "Right")
            first = (await turn.conversation())[0]
            await turn.withdraw(first["items"][1]["messageId"], turn=first["turn"])

    async with working(redis, pool := new_pool(), reply):
        page = await node.open(kind, relay.url, pool)
        await page.send("One")
        view = await page.send("Two")
    assert (view.texts, view.error) == (live, None)
    reloaded = await (await node.open(kind, relay.url, pool, page.id)).load()
    assert list(filter(None, reloaded.texts)) == ["One", "Two", "Right"]
