"""What real AG-UI endpoints send and are sent, for every kind of reader. One worker serves all the cases."""

import asyncio
import json
import threading
from types import SimpleNamespace

import httpx
import pytest

from relay.dialects.ag_ui import usage
from tests.harness import canned
from tests.harness.credentials import token
from tests.harness.folding import notification, revision, text
from tests.harness.fronts import start_shop
from tests.harness.streams import append, chunk, ending, prompt, update
from tests.harness.talking import Chat, said

FINISHED = {"type": "RUN_FINISHED"}
PICTURE = {"type": "image", "source": {"type": "data", "value": "cGljdHVyZQ==", "mimeType": "image/png"}}
LOCATE = {"name": "locate", "description": "", "parameters": {"type": "object"}}


@pytest.fixture(scope="module")
def served(module_stack, redis):
    """The endpoint gives each thread the runs that `scripts` has for it, and then empty ones."""
    scripts, bodies, loop = {}, {}, asyncio.new_event_loop()

    def answer(body):
        bodies.setdefault(thread := body["threadId"], []).append(body)
        return scripts[thread].pop(0) if scripts.get(thread) else [FINISHED]

    url, _ = loop.run_until_complete((server := canned.endpoint(answer)).__aenter__())
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield SimpleNamespace(
        pool=start_shop(module_stack, redis, "endpoint", endpoint=url).pool, scripts=scripts, bodies=bodies
    )
    asyncio.run_coroutine_threadsafe(server.__aexit__(None, None, None), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


class Thread:
    """A chat over plain HTTP, in both protocols."""

    def __init__(self, relay, served, session):
        self.relay, self.pool, self.session = relay, served.pool, session
        self.script, self.bodies = (each.setdefault(session, []) for each in (served.scripts, served.bodies))

    async def request(self, method, path, headers=None, **body):
        async with httpx.AsyncClient(
            base_url=self.relay.url, timeout=60, trust_env=False, verify=False
        ) as http:
            return await http.request(method, path, json=body, headers=headers)

    async def events(self, path, headers=None, **body):
        response = await self.request("POST", path, headers, **body)
        assert response.status_code == 200, response.text
        return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]

    def run(self, *messages, **more):
        return self.events(f"/v1/ag-ui/{self.pool}", threadId=self.session, messages=messages, **more)

    async def loaded(self):
        return (await self.run())[1]["messages"]

    def use_chat(self, words, **body):
        message = {"id": words, "role": "user", "parts": [text(words)]}
        return self.events(f"/v1/ai-sdk/{self.pool}", id=self.session, messages=[message], **body)

    def ui_messages(self):
        return self.relay.http.get(f"/v1/ai-sdk/{self.pool}/{self.session}/messages").json()

    def parts(self, kind):
        return [part for part in self.ui_messages()[-1]["parts"] if part["type"] == kind]

    def put(self, messages, headers=None, **more):
        path = f"/v1/ag-ui/{self.pool}/{self.session}/messages"
        return self.request("PUT", path, headers, messages=messages, **more)


@pytest.fixture
def thread(relay, served, session):
    return Thread(relay, served, session)


def user(name, content="question"):
    return {"id": name, "role": "user", "content": content}


def assistant(name, content):
    return {"id": name, "role": "assistant", "content": content}


def calling(name, call_id, tool, arguments):
    call = {"id": call_id, "type": "function", "function": {"name": tool, "arguments": arguments}}
    return {"id": name, "role": "assistant", "toolCalls": [call]}


def result(name, call_id, content):
    return {"id": name, "role": "tool", "toolCallId": call_id, "content": content}


def says(name, words):
    return [{"type": "TEXT_MESSAGE_CHUNK", "messageId": name, "delta": words}]


def calls(call_id, tool, arguments, parent, output=None):
    start = {
        "type": "TOOL_CALL_CHUNK",
        "toolCallId": call_id,
        "toolCallName": tool,
        "parentMessageId": parent,
    }
    done = {
        "type": "TOOL_CALL_RESULT",
        "messageId": f"{call_id}-result",
        "toolCallId": call_id,
        "content": output,
    }
    return [start | {"delta": arguments}, *[done] * (output is not None)]


def snapshot(*messages):
    return {"type": "MESSAGES_SNAPSHOT", "messages": messages}


def asking(**interrupt):
    interrupts = [{"id": "confirm", "reason": "confirmation", **interrupt}]
    return FINISHED | {"outcome": {"type": "interrupt", "interrupts": interrupts}}


def team(*events):
    starts = [{"type": "SUBAGENT_STARTED", "subagentRunId": name, "name": name} for name in ("cats", "dogs")]
    ends = [{"type": "SUBAGENT_FINISHED", "subagentRunId": name} for name in ("cats", "dogs")]
    tagged = [event | {"subagentRunId": ("cats", "dogs")[at % 2]} for at, event in enumerate(events)]
    return [*starts, *tagged, *ends]


def streamed(events, kind="text"):
    """The whole parts of a kind in `useChat`'s stream."""
    parts, open_parts = [], {}
    for event in events:
        if event["type"] == f"{kind}-start":
            parts.append(open_parts.setdefault(event["id"], []))
        elif event["type"] == f"{kind}-delta":
            open_parts[event["id"]].append(event["delta"])
        elif event["type"] == f"{kind}-end":
            del open_parts[event["id"]]
    return ["".join(part) for part in parts]


def deltas(events):
    return "".join(event["delta"] for event in events if event["type"] == "TEXT_MESSAGE_CONTENT")


async def test_a_snapshot_that_repeats_the_answer_under_a_new_id(thread):
    answer = "The tide is high."
    thread.script.append([*says("x", answer), snapshot(user("Hi", "Hi"), assistant("y", answer)), FINISHED])
    assert (
        streamed(await thread.use_chat("Hi")) == [part["text"] for part in thread.parts("text")] == [answer]
    )
    assert said((await Chat(thread.relay, thread.session).turns())[0], "agent") == answer
    assert await thread.loaded() == [user("Hi", "Hi"), assistant("y", answer)]


async def test_a_snapshot_that_redacts_the_text_and_fills_in_arguments(thread):
    final = [user("u"), calling("a", "A", "tide", '{"port":"Oban"}'), result("A-result", "A", "high")]
    final.append(assistant("x", "Write to [hidden]."))
    run = [*calls("A", "tide", "", "a", "high"), *says("x", "Write to pat@example.test.")]
    thread.script.append([*run, snapshot(*final), FINISHED])
    await thread.run(user("u"))
    assert await thread.loaded() == final
    assert [part["text"] for part in thread.parts("text")] == ["Write to [hidden]."]
    assert [part["input"] for part in thread.parts("tool-tide")] == [{"port": "Oban"}]


@pytest.mark.parametrize("is_later", [False, True], ids=["in its turn", "in a later turn"])
async def test_a_snapshot_redacts_a_users_message_for_every_reader(thread, is_later):
    def found(words):
        listed = thread.relay.http.get("/v1/sessions", params={"q": words, "prefix": thread.session}).json()
        return [each["title"] for each in listed["sessions"]]

    chat, later = Chat(thread.relay, thread.session), [user("v")] * is_later
    final = [user("u", [text("I am [hidden]."), PICTURE]), assistant("x", "Hello."), *later]
    runs = [[*says("x", "Hello."), FINISHED], [snapshot(*final), FINISHED]]
    thread.script += runs if is_later else [runs[0][:1] + runs[1]]
    await thread.run(user("u", [text("I am pat@example.test."), PICTURE]))
    if is_later:
        assert found("pat@example") == ["I am pat@example.test."]
        await thread.run(*later)

    assert await thread.loaded() == final
    [item, *_] = (await chat.turns())[0]["items"]
    assert (item["text"], item["revised"], item["content"][1]["data"]) == (
        "I am [hidden].",
        True,
        "cGljdHVyZQ==",
    )
    assert [part.get("text") for part in thread.ui_messages()[0]["parts"]] == ["I am [hidden].", None]
    items = thread.relay.http.get(f"/v1/openai/conversations/{thread.session}/items").text
    assert "pat@" not in items and "I am [hidden]." in items
    assert (found("pat@example"), found("hidden")) == ([], ["I am [hidden]."])


async def test_a_snapshot_that_trims_or_reshapes_the_users_messages_revises_no_prompt(thread):
    sent = [user("u", [text("Look"), text("here"), PICTURE]), user("v", "yes"), user("w", "no")]
    snapshots = [[user("u", "Look\nhere")], [user("summary", "So far…"), sent[1]], [user("new", "no")]]
    for message, messages in zip(sent, snapshots, strict=True):
        thread.script.append([snapshot(), snapshot(*messages), FINISHED])
        await thread.run(message)
    chat = Chat(thread.relay, thread.session)
    prompts = [turn["items"][0] for turn in await chat.turns()]
    assert [(each["text"], len(each["content"])) for each in prompts] == [
        ("Look\n\nhere", 3),
        ("yes", 1),
        ("no", 1),
    ]
    assert not any("revised" in each for each in prompts)
    assert (await chat.state())["title"] == "Look here"


async def test_a_message_that_has_left_the_thread_and_come_back_is_redacted_in_its_own_turn(thread):
    for name, before in zip("uvwx", [[], [], [user("u", "u")], [user("u", "[hidden]")]], strict=True):
        thread.script.append([snapshot(*before, user(name, name)), FINISHED])
        await thread.run(user(name, name))
    turns = await Chat(thread.relay, thread.session).turns()
    assert [said(turn, "user") for turn in turns] == ["[hidden]", "v", "w", "x"]


async def test_a_redaction_reaches_the_title_of_a_fork_and_is_marked_in_a_copy(thread, served):
    async def copy_of(original):
        copy = Thread(thread.relay, served, f"{original.session}-copy")
        path = f"/v1/sessions/{original.session}/copy"
        (await thread.request("POST", path, sessionId=copy.session)).raise_for_status()
        return copy

    await thread.put([assistant("g", "Welcome"), user("u", "secret")])
    fork = await copy_of(thread)
    fork.script.append([snapshot(assistant("g", "Welcome"), user("u", "[hidden]"), user("v")), FINISHED])
    await fork.run(user("v"))
    for each in (fork, await copy_of(fork)):
        chat = Chat(thread.relay, each.session)
        assert (await chat.state())["title"] == "[hidden]"
        assert [turn["items"][0].get("revised") for turn in await chat.turns()] == [None, True, None]


async def test_regenerating_does_not_bring_back_a_withdrawn_prompt(thread):
    await thread.use_chat("Hi")
    withdrawn = [prompt("A secret"), revision(prompt=True, withdrawn=True), chunk("No."), ending()]
    append(thread.relay, thread.session, *withdrawn)
    *before, answer = thread.ui_messages()
    body = {
        "id": thread.session,
        "messages": before,
        "trigger": "regenerate-message",
        "messageId": answer["id"],
    }
    response = await thread.request("POST", f"/v1/ai-sdk/{thread.pool}", **body)
    assert (response.json()["code"], len(thread.bodies)) == ("unknown_turn", 1)


async def test_a_snapshot_redacts_a_sub_agents_text_for_every_reader(thread):
    final = [assistant("m1", "[hidden]") | {"subagentRunId": "cats"}]
    thread.script.append([*team(*says("m1", "secret")), snapshot(user("u"), *final), FINISHED])
    await thread.run(user("u"))
    assert [part["text"] for part in thread.parts("text")] == ["[hidden]"]
    assert "secret" not in str(await Chat(thread.relay, thread.session).turns())


async def test_use_chat_runs_a_tool_in_the_page_for_an_endpoint(thread):
    thread.script.append([*calls("c", "locate", "{}", "a"), FINISHED])
    await thread.use_chat("Hi", tools=[LOCATE])
    messages = thread.ui_messages()
    [part] = [each for each in messages[-1]["parts"] if each["type"] == "tool-locate"]
    part |= {"state": "output-available", "output": {"at": "home"}}
    await thread.events(f"/v1/ai-sdk/{thread.pool}", id=thread.session, messages=messages, tools=[LOCATE])
    last = thread.bodies[1]["messages"][-1]
    assert last == result(last["id"], "c", '{"at":"home"}')


async def test_a_page_answers_each_call_of_a_reused_id(thread, node):
    for number, (who, where) in enumerate([("Ann", "home"), ("Bob", "out")]):
        thread.script.append([*calls("locate:0", "locate", f'{{"who":"{who}"}}', f"c{number}"), FINISHED])
        thread.script.append([*says(f"a{number}", f"{who} is {where}."), FINISHED])
    page = await node.open("ag-ui", thread.relay.url, thread.pool, thread.session)
    for where in ("home", "out"):
        await page.send("Where?", {"tools": [LOCATE]})
        view = await page.add(
            {"role": "tool", "toolCallId": "locate:0", "content": where}, {"tools": [LOCATE]}
        )
    assert (len(thread.bodies), view.texts[-1]) == (4, "Bob is out.")
    assert thread.bodies[-1]["messages"][-1]["content"] == "out" and await thread.loaded() == view.messages


async def test_sub_agents_that_stream_chunks_at_once_stay_apart(thread):
    words = [{"type": "TEXT_MESSAGE_CHUNK", "delta": each} for each in ("purr.", "bark.")]
    texts = team(*says("m1", "Cats "), *says("m2", "Dogs "), *words)
    ends = [{"type": "TOOL_CALL_CHUNK", "toolCallId": n, "delta": f'"{v}"}}'} for n, v in ("AO", "BL")]
    tools = team(*calls("A", "tide", '{"port":', "a"), *calls("B", "wind", '{"bay":', "b"), *ends)
    thread.script += [[*texts, *says("m3", "Both do."), FINISHED], [*tools, FINISHED]]
    assert streamed(await thread.use_chat("One")) == ["Cats purr.", "Dogs bark.", "Both do."]
    assert [part["text"] for part in thread.parts("text")] == ["Cats purr.", "Dogs bark.", "Both do."]
    await thread.use_chat("Two")
    messages = await thread.loaded()
    authors = [(each["content"], each.get("subagentRunId")) for each in messages[1:4]]
    assert authors == [("Cats purr.", "cats"), ("Dogs bark.", "dogs"), ("Both do.", None)]
    assert [each["toolCalls"][0]["function"]["arguments"] for each in messages[5:]] == [
        '{"port":"O"}',
        '{"bay":"L"}',
    ]

    chat = Chat(thread.relay, thread.session)
    states = [(each["sessionId"], each["state"]["state"]) for each in await chat.updates("subagent_update")]
    assert states[:4] == [("cats", "running"), ("dogs", "running"), ("cats", "idle"), ("dogs", "idle")]
    own = [frame["params"] for frame in await chat.frames() if frame.get("method") == "session/update"]
    own = [each["update"] for each in own if each.get("_meta") != {"relay": {"child": True}}]
    assert [
        each["content"]["text"]
        for each in own
        if each["sessionUpdate"] != "subagent_update" and "content" in each
    ] == ["Both do."]
    assert not any(each["sessionUpdate"] == "tool_call" for each in own)


@pytest.mark.parametrize("wrap", [team, lambda *events: events], ids=["sub-agents", "one agent"])
async def test_two_messages_at_once_are_two_whole_parts(thread, wrap):
    def both(kind, *members):
        return [
            {"type": f"TEXT_MESSAGE_{kind}", "messageId": name, **more}
            for name, more in zip("xy", members or [{}, {}], strict=True)
        ]

    words = [{"delta": each, "metadata": {"n": 1}} for each in ("Cats ", "Dogs ")]
    events = [
        *both("START"),
        *both("CONTENT", *words),
        *both("CONTENT", {"delta": "purr."}, {"delta": "bark."}),
    ]
    thread.script.append([*wrap(*events, *both("END")), FINISHED])
    assert streamed(await thread.use_chat("Hi")) == ["Cats purr.", "Dogs bark."]
    assert [part["text"] for part in thread.parts("text")] == ["Cats purr.", "Dogs bark."]


async def test_the_older_thinking_events_are_reasoning(thread):
    kinds = ["START", "TEXT_MESSAGE_START", "TEXT_MESSAGE_CONTENT", "TEXT_MESSAGE_END", "END"]
    thinking = [{"type": f"THINKING_{kind}"} for kind in kinds]
    thinking[2]["delta"] = thought = "Two and two."
    thread.script.append([*thinking, *says("a", "Four."), FINISHED])
    assert streamed(await thread.use_chat("Hi"), "reasoning") == [thought]
    assert [part["text"] for part in thread.parts("reasoning")] == [thought]
    assert said((await Chat(thread.relay, thread.session).turns())[0], "thought") == thought
    assert [each["content"] for each in await thread.loaded() if each["role"] == "reasoning"] == [thought]


async def test_a_result_in_json_is_a_value_for_other_readers_and_the_same_string_in_ag_ui(thread):
    deep = "[" * 300 + "]" * 300
    outputs = {
        '{"m": 1.50}': {"m": 1.5},
        '{"m":1}': {"m": 1},
        "[1]": [1],
        "42": "42",
        "{no": "{no",
        deep: deep,
    }
    run = [event for n, each in enumerate(outputs) for event in calls(f"c{n}", "tide", "{}", "a", each)]
    thread.script.append([*run, FINISHED])
    live = [event["output"] for event in await thread.use_chat("Hi") if "output" in event]
    [turn] = await Chat(thread.relay, thread.session).turns()
    assert (
        live == [item["rawOutput"] for item in turn["items"] if item["type"] == "tool"] == [*outputs.values()]
    )
    assert [each["content"] for each in await thread.loaded() if each["role"] == "tool"] == [*outputs]


async def test_use_chats_body_is_the_forwarded_props_also_with_a_denial(thread):
    thread.script.append([*calls("c", "refund", "{}", "a"), asking(toolCallId="c")])
    tools = {"locate": {"parameters": {"type": "object"}}}
    await thread.use_chat("Hi", model="small", context="the cart", tools=tools)
    messages = thread.ui_messages()
    [part] = [each for each in messages[-1]["parts"] if "approval" in each]
    part |= {
        "state": "approval-responded",
        "approval": part["approval"] | {"approved": False, "reason": "Too much"},
    }
    await thread.events(f"/v1/ai-sdk/{thread.pool}", id=thread.session, messages=messages, model="large")
    first, second = thread.bodies
    assert (first["forwardedProps"], first["tools"]) == ({"model": "small", "context": "the cart"}, [LOCATE])
    assert second["forwardedProps"] == {"model": "large"}
    assert second["resume"][0]["payload"] == {"approved": False, "reason": "Too much"}


async def test_an_interrupts_answer_and_a_tools_result_come_in_one_run(thread):
    thread.script.append([*calls("c", "locate", "{}", "a"), *calls("own", "refund", "{}", "a"), asking()])
    await thread.run(user("u"), tools=[LOCATE])
    resume = [
        {"interruptId": "confirm", "status": "resolved", "payload": {"approved": False, "reason": "No"}}
    ]
    posted = [*await thread.loaded(), result("r", "c", "home"), result("f", "own", "forged")]
    for _ in range(2):
        assert (await thread.run(*posted, resume=resume))[-1]["outcome"] == {"type": "success"}
    assert [(body["messages"], body["resume"]) for body in thread.bodies[1:]] == [(posted[:-1], resume)]
    assert await thread.loaded() == posted[:-1]
    [turn] = await Chat(thread.relay, thread.session).turns()
    assert [item["result"]["_meta"]["reason"] for item in turn["items"] if item["type"] == "request"] == [
        "No"
    ]


async def test_a_run_that_ends_in_an_answered_message_regenerates_unless_it_is_a_repeat(
    thread, served, guarded
):
    thread.script += [[*says(name, name), FINISHED] for name in ("first", "second", "third", "next")]
    assert deltas(await thread.run(user("u"), runId="r1")) == "first"
    twice = await asyncio.gather(*(thread.run(user("u"), runId="r2") for _ in range(2)))
    assert [each[-1]["type"] for each in twice] == ["RUN_FINISHED"] * 2 and len(thread.bodies) == 2
    assert [deltas(await thread.run(user("u"), runId=name)) for name in ("r1", "r2")] == ["first", "second"]
    for _ in range(2):
        assert deltas(await thread.run(user("u"), runId="r3", headers={"Idempotency-Key": "k"})) == "third"

    reader = Thread(guarded, served, thread.session)
    events = await reader.run(user("u"), runId="r4", headers={"Authorization": f"Bearer {token('read')}"})
    assert events[1]["messages"] == await thread.loaded() == [user("u"), assistant("third", "third")]
    assert [body["messages"] for body in thread.bodies] == [[user("u")]] * 3

    # A device that still shows the first answer goes on from that one.
    await thread.run(*(own := [user("u"), assistant("first", "first"), user("v")]), runId="r5")
    assert thread.bodies[-1]["messages"] == own


async def test_the_binary_parts_of_older_clients_stay_as_they_were_sent(thread):
    sources = [{"data": "iVBORw0KGgo=", "filename": "a.png"}, {"url": "https://example.test/a"}, {"id": "f1"}]
    message = user("u", [{"type": "binary", "mimeType": "image/png", **each} for each in sources])
    await thread.run(message)
    assert thread.bodies[0]["messages"] == await thread.loaded() == [message]
    blocks = (await Chat(thread.relay, thread.session).frames())[0]["params"]["prompt"]
    assert [block["type"] for block in blocks] == ["image", "resource_link", "resource_link"]


async def test_a_cancelled_run_its_usage_and_a_response_that_stays_open(thread):
    counts = {
        "model": "m",
        "inputTokens": 100,
        "cachedInputTokens": 80,
        "outputTokens": 5,
        "totalTokens": 105,
    }
    thread.script.append([FINISHED | {"outcome": {"type": "cancelled"}, "usage": [counts]}, None])
    last = (await thread.run(user("u")))[-1]
    assert (thread.bodies[0]["protocolVersion"], last["outcome"], last["usage"]) == (
        "1.0",
        {"type": "cancelled"},
        [counts],
    )
    acp = {"totalTokens": 105, "inputTokens": 20, "cachedReadTokens": 80, "outputTokens": 5}
    assert (await Chat(thread.relay, thread.session).frames())[-1]["result"] == {
        "stopReason": "cancelled",
        "usage": acp,
    }


@pytest.mark.parametrize(
    ("given", "made", "total"), [(10, 5, 107), (10, 7, 107), (100, 7, 107), (100, 5, 107), (10, 7, 17)]
)
def test_an_acp_agents_usage_counts_each_token_once(given, made, total):
    acp = {"inputTokens": given, "outputTokens": made, "totalTokens": total, "thoughtTokens": 2}
    [counts] = usage.from_acp(acp | {"cachedReadTokens": 80, "cachedWriteTokens": 10})
    assert (counts["inputTokens"], counts["outputTokens"], counts["totalTokens"]) == (100, 7, 107)


async def test_an_acp_agents_sub_agents_and_an_ai_sdk_routes_open_texts(thread, node):
    def state(name, **more):
        return update("subagent_update", sessionId="kid", title="Reader", state={"state": name, **more})

    def of_child(frame):
        return frame | {"params": frame["params"] | {"sessionId": "kid", "_meta": {"relay": {"child": True}}}}

    def edges(kind):
        return [
            notification("_ai_sdk/chunk", chunk={"type": kind, "id": name}, messageId=name) for name in "xy"
        ]

    words = zip("xyxy", ["Cats ", "Dogs ", "purr.", "bark."], strict=True)
    mixed = [update("agent_message_chunk", messageId=name, content=text(each)) for name, each in words]
    call = update("tool_call", toolCallId="t", title="Read", status="completed", rawOutput="ok")
    work = [chunk("Wait"), of_child(chunk("Read")), chunk("ing."), of_child(chunk("y.")), of_child(call)]
    again = [state("running"), of_child(chunk("More")), state("idle", stopReason="error")]
    page = await node.open("ag-ui", thread.relay.url, thread.pool, thread.session)
    await Chat.create(thread.relay, sessionId=thread.session)
    append(thread.relay, thread.session, prompt("Hi"))
    loading = page.load()
    await page.shows("Hi")
    texts = [*edges("text-start"), *mixed, *edges("text-end")]
    append(thread.relay, thread.session, state("running"), *work, state("idle"), *again, *texts, ending())
    view = await loading
    assert (view.error, view.warnings, view.messages) == (None, [], await thread.loaded())
    assert [(each.get("content"), each.get("subagentRunId")) for each in view.messages[1:]] == [
        *[("Waiting.", None), ("Ready.", "kid"), (None, "kid"), ("ok", "kid"), ("More", "kid~2")],
        *[("Cats purr.", None), ("Dogs bark.", None)],
    ]
    assert [(each["type"][9:], each["subagentRunId"], each.get("name")) for each in view.events[1:-1]] == [
        *[("STARTED", "kid", "Reader"), ("FINISHED", "kid", None)],
        *[("STARTED", "kid~2", "Reader"), ("ERROR", "kid~2", None)],
    ]


# Import

IMAGE = {"type": "image", "source": {"type": "url", "value": "https://example.test/a"}}
OLD = [
    {"id": "s", "role": "system", "content": "Be brief."},
    user("u1", [text("Tide?"), IMAGE]) | {"name": "Ann", "metadata": {"from": "phone"}},
    {"id": "t", "role": "reasoning", "content": "Hm", "encryptedValue": "x"},
    calling("a1", "c", "tide", '{"port": "Oban"}'),
    result("r1", "c", '{"m": 4}'),
    assistant("a2", "High.") | {"metadata": {"model": "m"}},
    {"id": "p", "role": "activity", "activityType": "plan", "content": {"done": True}},
    user("u2", "Refund"),
    calling("a3", "c", "refund", "{}"),
]
POSTED = [each for each in OLD if each["role"] != "activity"]


async def test_an_imported_thread_comes_back_as_given_and_goes_on(thread):
    assert (await thread.put([*OLD, {"id": "x", "role": "tool", "content": ""}])).json()[
        "code"
    ] == "bad_request"
    made = await thread.put(OLD, title="Tides", createdAt="2025-03-01T12:00:00Z")
    assert (made.status_code, made.json()["title"]) == (201, "Tides")
    assert (await thread.put(OLD[:2])).json()["code"] == "exists" and await thread.loaded() == OLD
    turns = await Chat(thread.relay, thread.session).turns()
    assert [(said(each, "user"), said(each, "agent")) for each in turns[1:]] == [
        ("Tide?", "High."),
        ("Refund", ""),
    ]
    [tool] = [part for each in thread.ui_messages() for part in each["parts"] if part["type"] == "tool-tide"]
    assert (tool["input"], tool["output"]) == ({"port": "Oban"}, {"m": 4})

    await thread.run(
        *POSTED, resume=[{"interruptId": "int-c", "status": "resolved", "payload": {"approved": True}}]
    )
    assert thread.bodies == []
    forged = [each | {"content": "forged"} if each["id"] == "a2" else each for each in POSTED]
    await thread.run(*forged, user("u3"))
    await thread.run(*POSTED[:-1], runId="regenerate")
    await thread.run(OLD[0], user("u1", "Wind?"))
    expected = [[*POSTED, user("u3")], POSTED[:-1], [OLD[0], user("u1", "Wind?")]]
    assert [body["messages"] for body in thread.bodies] == expected


async def test_history_that_the_log_lacks_is_refused_or_imported(thread, stack, redis):
    posted = [*POSTED, result("r2", "c", "paid")]
    tools, path = [LOCATE | {"name": "refund"}], f"/v1/ag-ui/{thread.pool}"
    refused = await thread.request("POST", path, threadId=thread.session, messages=posted, tools=tools)
    assert (refused.status_code, refused.json()["code"]) == (409, "unknown_history")
    thread.relay = await asyncio.to_thread(stack.relay, redis, import_from_clients=thread.pool)
    await thread.run(*posted, tools=tools)
    await thread.run(user("f1", "forged"), assistant("f2", "forged"), *posted, user("u3"))
    assert [body["messages"] for body in thread.bodies] == [posted, [*posted, user("u3")]]
