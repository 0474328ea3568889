"""`relay worker --openai`: what the model is given, and what becomes of its answer."""

import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from relay.agents.openai import models
from relay.agents.openai.messages import as_messages, outline_of
from relay.protocol.options import values
from relay.protocol.work import AgUiThread
from tests.harness.files import link, upload
from tests.harness.fronts import clients
from tests.harness.model_server import (
    DONE,
    KEY,
    Answer,
    ModelServer,
    call,
    check_roles,
    delta,
    error,
    numbered,
    saying,
    serving,
)
from tests.harness.processes import free_port
from tests.harness.responses import events_of, outline, raw_replay, retrieved, sdk
from tests.harness.talking import Chat, new_pool, said, working
from tests.harness.waiting import eventually

PNG, PDF = (base64.b64encode(each).decode() for each in (b"\x89PNG\r\n\x1a\n\0", b"%PDF-1.4"))
WEATHER = {"name": "weather", "description": "Looks outside", "parameters": {"type": "object"}}
IMAGE = {"type": "image", "mimeType": "image/png", "data": PNG}


def text(words):
    return {"type": "text", "text": words}


def blob(name, media_type, data):
    resource = {"uri": f"attachment:{name}", "mimeType": media_type, "blob": data}
    return {"type": "resource", "resource": resource, "_meta": {"filename": name}}


async def ending_of(chat):
    return [frame for frame in await chat.frames() if "result" in frame or "error" in frame][-1]


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
async def test_an_answer_has_its_reasoning_its_text_and_its_usage(server, chat, name):
    details = {
        "prompt_tokens_details": {"cached_tokens": 70},
        "completion_tokens_details": {"reasoning_tokens": 4},
    }
    usage = {
        "choices": [],
        "usage": {"prompt_tokens": 100, "completion_tokens": 9, "total_tokens": 109, **details},
    }
    server.script = [
        [delta(**{name: "Hm."}), delta(content="Yes"), delta("stop", content=", is"), usage, DONE]
    ]
    await chat.say("Is it?")
    [turn] = await chat.turns()
    assert (said(turn, "thought"), said(turn, "agent")) == ("Hm.", "Yes, is")
    counts = {
        "inputTokens": 30,
        "cachedReadTokens": 70,
        "outputTokens": 9,
        "thoughtTokens": 4,
        "totalTokens": 109,
    }
    assert (await ending_of(chat))["result"] == {"stopReason": "end_turn", "usage": counts}

    await chat.say("Sure?")
    messages = [("user", "Is it?"), ("assistant", "Yes, is"), ("user", "Sure?")]
    assert server.body == {
        "model": "small",
        "messages": [{"role": role, "content": content} for role, content in messages],
        "stream": True,
        "stream_options": {"include_usage": True},
    }


async def test_finish_reasons(server, chat):
    server.script = [saying("Cut", "length"), saying("", "content_filter"), [delta("stop", refusal="No")]]
    server.script += [[call("weather", '{"ci'), delta("length"), DONE]]
    endings = [await chat.say("Go", _meta={"tools": [WEATHER]}) for _ in range(4)]
    assert endings == [("Cut", "max_tokens"), ("", "refusal"), ("No", "refusal"), ("", "max_tokens")]
    assert await chat.updates("tool_call") == []


async def test_the_server_is_told_who_asks_only_if_the_operator_says_so(redis, relay, server, chat):
    await chat.say("Hi")
    headers = server.requests[-1].headers
    assert (headers["authorization"], [name for name in headers if "relay" in name]) == (f"Bearer {KEY}", [])

    url = server.url.removesuffix("/v1") + "?api-version=1"
    async with serving(redis, url, openai_identity=True, openai_api_key="", openai_headers="X-A: b") as pool:
        await (chat := await Chat.create(relay, pool)).say("Hi")
    headers = server.requests[-1].headers
    assert (headers["relay-session"], headers["x-a"], "authorization" in headers) == (
        chat.session,
        "b",
        False,
    )
    assert server.requests[-1].query == "api-version=1"


@pytest.mark.parametrize("charset", ["utf-8", "utf-8-sig", "utf-16", "windows-1252"])
async def test_instructions_as_people_save_them(redis, relay, server, tmp_path, charset):
    (file := tmp_path / "my prompt.txt").write_bytes("You serve a café.\r\nBe brief.\r\n".encode(charset))
    async with serving(redis, server.url, instructions_file=str(file)) as pool:
        await (await Chat.create(relay, pool)).say("Hi", _meta={"instructions": "In French."})
    assert server.heard[0] == ("system", "You serve a café.\nBe brief.\n\nIn French.")


async def test_the_history_is_the_logs_whoever_wrote_it(redis, relay, server):
    async def coder(turn):
        if turn.prompt_text == "Fix it":
            tool = {"sessionUpdate": "tool_call", "title": "Read", "kind": "read", "rawInput": "a.py"}
            await turn.thought("Let me see.")
            await turn.text("Looking.")
            await turn.update(tool | {"toolCallId": "x" * 80, "status": "completed", "rawOutput": "pass"})
            await turn.update(tool | {"toolCallId": "left open"})

    async with working(redis, pool := new_pool(), coder):
        chat = await Chat.create(relay, pool)
        await chat.say("Hello?")
        await chat.say("Fix it")
    server.script = [[delta(content="Half an answer"), ...]]
    async with serving(redis, server.url, pool):
        await chat.prompt("Well?")
        await chat.hear("Half an answer")
        await chat.must("cancel")
        assert await chat.finish() == ("Half an answer", "cancelled")
        await eventually(server.hung_up.is_set)
        await chat.say("Go on")
    assert server.heard == [
        *[("user", "Hello?\n\nFix it"), ("assistant", "Looking."), ("tool", "pass")],
        *[("assistant", ""), ("tool", "The call has no result."), ("assistant", "(No answer.)")],
        *[("user", "Well?"), ("assistant", "Half an answer"), ("user", "Go on")],
    ]


CALL_IDS = st.sampled_from(["a", "b", "a~1", "x" * 50])
CALLS = st.builds(
    lambda id, arguments: {"id": id, "function": {"name": "a b", "arguments": arguments}},
    CALL_IDS,
    st.sampled_from(["", "{}", "[1]", '{"cut']),
)
MESSAGES = st.fixed_dictionaries(
    {
        "id": st.just("m"),
        "role": st.sampled_from(
            ["user", "assistant", "assistant", "tool", "system", "reasoning", "activity"]
        ),
        "content": st.sampled_from(["", "Words"]),
        "toolCalls": st.lists(CALLS, max_size=2),
        "toolCallId": CALL_IDS,
    }
)


def finish(steps):
    while True:
        try:
            next(steps)
        except StopIteration as done:
            return done.value


@given(st.lists(MESSAGES, max_size=12))
def test_any_thread_suits_a_strict_template(messages):
    found = finish(outline_of(AgUiThread(messages, None, False, False, {}, {}, {}, 0, {}, [])))
    for exchange in found.exchanges:
        exchange.parts = [exchange.user["content"]] if exchange.user and exchange.user["content"] else []
    for start in range(len(found.exchanges) + 1):
        check_roles(finish(as_messages("Be brief", found.exchanges[start:], (), "reasoning")))


# Files


async def test_files_reach_the_model_in_the_apis_forms(stack, server):
    redis, archive = stack.redis(), f"file://{stack.folder()}"
    relay = stack.relay(redis, archive=archive)
    async with serving(redis, server.url, archive=archive) as pool:
        chat = await Chat.create(relay, pool)
        uploads = [
            link(await upload(chat, content, name), _meta={"filename": name})
            for name, content in (("t.csv", b"a,b\n"), ("r.pdf", b"%PDF-1.4"))
        ]
        await chat.say(
            [text("Look"), IMAGE, {"type": "audio", "mimeType": "audio/wav", "data": "AAAA"}, *uploads]
        )
        await chat.say("Again")
    assert [each.body["messages"][0]["content"] for each in server.requests] == 2 * [
        [
            text("Look"),
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}},
            {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
            text("<file name='t.csv'>\na,b\n\n</file>"),
            {
                "type": "file",
                "file": {"filename": "r.pdf", "file_data": f"data:application/pdf;base64,{PDF}"},
            },
        ]
    ]


async def test_a_file_that_the_api_cannot_carry_is_refused_by_name_and_the_chat_goes_on(server, chat):
    picture = link("http://127.0.0.1:1/cat.png", name="cat", mimeType="image/png", _meta={"filename": "cat"})
    for file, name in ((blob("a.zip", "application/zip", "UEsDBAAA"), "a.zip"), (picture, "cat")):
        assert await chat.say([text("See"), file]) == ("", "unsupported_file")
        assert f"cannot be given {name}." in (await ending_of(chat))["error"]["message"]
    assert server.requests == []
    assert await chat.say("Never mind") == ("Hello", "end_turn")
    assert "The user attached a.zip, which you cannot be given" in server.heard[0][1]
    assert [each["title"] for each in await chat.updates("notice")] == ["The model was not given a.zip, cat."]


async def test_an_images_url_is_passed_on_if_the_operator_allows_it(redis, relay, server):
    async with serving(redis, server.url, openai_image_urls=True) as pool, sdk(relay) as client:
        part = {"type": "input_image", "image_url": "http://127.0.0.1:1/cat.png"}
        await client.responses.create(model=pool, input=[{"role": "user", "content": [part]}])
    assert server.heard == [("user", [{"type": "image_url", "image_url": {"url": part["image_url"]}}])]


async def test_a_file_that_the_server_refuses_does_not_end_the_chat(server, chat):
    def respond(body):  # As llama.cpp does.
        if '"file"' in (sent := json.dumps(body)):
            return error(400, "unsupported content[].type")
        return error(500, "image input is not supported") if "image_url" in sent else saying("Hello")

    server.respond = respond
    assert await chat.say([text("See"), IMAGE]) == ("", "agent_error")
    assert "image input is not supported" in (await ending_of(chat))["error"]["message"]
    assert len(server.requests) == 1
    assert await chat.say([blob("r.pdf", "application/pdf", PDF)]) == ("", "agent_error")
    assert await chat.say("Never mind") == ("Hello", "end_turn")
    server.requests.clear()
    assert await chat.say("Thanks") == ("Hello", "end_turn")
    assert (len(server.requests), await chat.notices()) == (1, ["files_left_out"] * 2)


# Tools and parameters


async def test_the_responses_api_has_its_parameters_honoured_and_its_tools_called(relay, server, pool):
    tools = [{"type": "function", **WEATHER, "strict": True}]
    schema = {"name": "sky", "schema": {"type": "object"}, "strict": True}
    lisbon = [call("weather", '{"city":', id="call_0"), call(arguments='"Lisbon"}')]
    # The second call has the index of the first, as from Ollama, and the reason is not `tool_calls`.
    server.script = [
        [delta(reasoning_content="Two."), *lisbon, call("weather", id="call_1"), delta("stop"), DONE]
    ]
    server.script += [[call("weather", {"city": "Porto"}, id="call_0"), delta("tool_calls"), DONE]]
    async with sdk(relay) as client:
        first = await client.responses.create(
            model=pool,
            input="Rain?",
            instructions="Be brief.",
            tools=tools,
            tool_choice={"type": "function", "name": "weather"},
            parallel_tool_calls=True,
            temperature=0,
            top_p=0.5,
            max_output_tokens=50,
            text={"format": {"type": "json_schema", **schema}, "verbosity": "low"},
            reasoning={"effort": "low"},
        )
        assert server.body | {"messages": server.heard} == {
            "model": "small",
            "stream": True,
            "stream_options": {"include_usage": True},
            "temperature": 0,
            "top_p": 0.5,
            "max_tokens": 50,
            "verbosity": "low",
            "reasoning_effort": "low",
            "messages": [("system", "Be brief."), ("user", "Rain?")],
            "tools": [{"type": "function", "function": WEATHER | {"strict": True}}],
            "tool_choice": {"type": "function", "function": {"name": "weather"}},
            "parallel_tool_calls": True,
            "response_format": {"type": "json_schema", "json_schema": schema},
        }
        assert [each.arguments for each in first.output[1:]] == ['{"city":"Lisbon"}', "{}"]

        def results(response, *outputs):
            calls = [each for each in response.output if each.type == "function_call"]
            given = [
                {"type": "function_call_output", "call_id": each.call_id, "output": output}
                for each, output in zip(calls, outputs, strict=True)
            ]
            return {"input": given, "previous_response_id": response.id, "tools": tools}

        second = await client.responses.create(**results(first, "Sun", "Where?"))
        events = await events_of(client.responses.create(**results(second, "Fog"), stream=True))
    assert outline(events[-1]["response"]) == [("message", "Hello")]
    assert server.heard == [
        *[("user", "Rain?"), ("assistant", ""), ("tool", "Sun"), ("tool", "Where?")],
        *[("assistant", ""), ("tool", "Fog")],
    ]
    assert server.body["messages"][1]["reasoning_content"] == "Two."


async def test_parameters_that_a_server_knows_by_another_name_or_not_at_all(server, chat):
    server.script = [error(400, "Use 'max_completion_tokens' instead."), error(422, "No stream_options")]
    for count in (3, 4):
        assert await chat.say("Hi", _meta={"max_output_tokens": 9, "text": "own"}) == ("Hello", "end_turn")
        assert server.body.keys() == {"model", "messages", "stream", "max_completion_tokens"}
        assert len(server.requests) == count


async def test_history_turns_does_not_part_a_result_from_its_question(redis, relay, server):
    server.script = [saying("Hello"), [call("weather", id="c"), delta("tool_calls")]]
    async with serving(redis, server.url, history_turns=0) as pool:
        await (chat := await Chat.create(relay, pool)).say("Hi")
        await chat.say("Rain?", _meta={"tools": [WEATHER]})
        [made] = await chat.updates("tool_call")
        await chat.say(
            [text("Sun") | {"_meta": {"toolResult": {"id": "r", "toolCallId": made["toolCallId"]}}}]
        )
    assert server.heard == [("user", "Rain?"), ("assistant", ""), ("tool", "Sun")]
    assert await chat.notices() == ["partial_history"] * 2


async def test_a_pages_tools_in_use_chat_and_in_ag_ui(relay, server, pool, tmp_path):
    def respond(body):  # Many models number their calls from 0 in each answer.
        if body["messages"][-1]["role"] == "tool":
            return saying(f"It is {body['messages'][-1]['content']}")
        return [call("weather", '{"city":"Lisbon"}', id="call_0"), delta("tool_calls"), DONE]

    server.respond = respond
    async with clients(tmp_path) as node:
        page = await node.open("ai7", relay.url, pool)
        for sky in ("sunny", "foggy"):
            view = await page.useTools("Rain?", {"tools": {"weather": WEATHER}, "system": "Be brief."}, sky)
            assert (view.error, view.texts[-1]) == (None, f"It is {sky}")
            assert [part["input"] for part in view.messages[-1]["parts"] if "input" in part] == [
                {"city": "Lisbon"}
            ]
        server.script = [[call("weather"), delta("tool_calls")]]  # It has no id and no arguments.
        view = await page.useTools("Here?", {"tools": [WEATHER], "system": "Be brief."}, "cold")
        assert (view.texts[-1], server.heard[0]) == ("It is cold", ("system", "Be brief."))

        page = await node.open("ag-ui", relay.url, pool, page.id)
        await page.load()
        run = {"tools": [WEATHER], "context": [{"description": "The user's city", "value": "Lisbon"}]}
        [made] = (await page.send("And now?", run)).messages[-1]["toolCalls"]
        view = await page.add({"role": "tool", "toolCallId": made["id"], "content": "wet"}, run)
        assert (view.error, view.texts[-1]) == (None, "It is wet")
    assert server.body["tools"] == [{"type": "function", "function": WEATHER}]
    assert server.heard[0] == ("system", "The user's city:\nLisbon")
    assert [content for role, content in server.heard if role == "tool"] == ["sunny", "foggy", "cold", "wet"]


# Models


def models_of(relay, pool):
    found = relay.http.get(f"/v1/agents/{pool}").json()["options"]
    return found and (found[0]["currentValue"], values(found[0]))


async def test_a_session_chooses_among_the_servers_models(redis, relay, server):
    async with serving(redis, server.url, config=["model=large"]) as pool:
        assert models_of(relay, pool) == ("large", ["small", "large"])
        await (chat := await Chat.create(relay, pool)).say("Hi")
        assert (await chat.choose(model="huge")).json()["code"] == "not_offered"
        await chat.choose(model="small")
        await chat.say("Hi")
    assert [each.body["model"] for each in server.requests] == ["large", "small"]
    async with serving(redis, server.url, pool, allow_config=["model=large"]):
        assert models_of(relay, pool) == ("large", ["large"])
        assert await chat.say("Hi") == ("", "not_offered")


async def test_a_chat_does_not_wait_for_its_full_worker_while_another_is_free(stack, redis, server):
    relay = stack.relay(redis, queue_timeout=3600)
    async with serving(redis, server.url, max_turns=1) as pool:
        chat, blocker = await Chat.create(relay, pool), await Chat.create(relay, pool)
        await chat.say("Hi")
        server.script.append([delta(content="Thinking"), ...])
        await blocker.prompt("Hold")
        await blocker.hear("Thinking")
        async with serving(redis, server.url, pool):
            assert await chat.say("Again") == ("Hello", "end_turn")
        await blocker.must("cancel")


async def test_a_server_that_starts_late_and_a_model_that_is_pulled_later(redis, relay, monkeypatch):
    monkeypatch.setattr(models, "REFRESH_SECONDS", 0.1)
    port = free_port()
    async with serving(redis, f"http://127.0.0.1:{port}/v1") as pool:
        assert await (chat := await Chat.create(relay, pool)).say("Hi") == ("", "agent_error")
        assert (await ending_of(chat))["error"]["message"] == "The model's server cannot be reached."
        async with ModelServer().listening(port) as server:
            assert await chat.say("Hi") == ("Hello", "end_turn")
            server.routes["/v1/models"] = Answer(
                200, {"data": [{"id": name} for name in ("new", "nomic-embed-text", "small")]}
            )
            await eventually(lambda: models_of(relay, pool) == ("small", ["new", "small"]))


@pytest.mark.parametrize("config", [[], ["model=mine"]])
async def test_a_server_that_lists_no_models(redis, relay, server, config):
    server.routes.clear()
    async with serving(redis, server.url, config=config) as pool:
        assert await (await Chat.create(relay, pool)).say("Hi") == ("Hello", "end_turn")
    assert server.body.get("model") == ("mine" if config else None)


# Long chats

TOO_LONG = {
    "OpenAI": lambda size: error(400, "Your input exceeds the limit.", code="context_length_exceeded"),
    "vLLM": lambda size: Answer(
        400,
        {"message": f"This model's maximum context length is 500 tokens, and you asked {size} tokens"},
    ),
    "llama.cpp": lambda size: error(
        400, f"request ({size} tokens) exceeds the available context size (500 tokens)"
    ),
    "LiteLLM": lambda size: [
        {"error": {"message": "litellm.ContextWindowExceededError: no room", "code": "400"}}
    ],
}


def tokens_in(body):
    return sum(len(each["content"]) for each in body["messages"]) // 4


@pytest.mark.parametrize("kind", TOO_LONG)
async def test_a_chat_that_outgrows_the_context_drops_its_oldest_turns(server, chat, kind):
    server.respond = lambda body: TOO_LONG[kind](size) if (size := tokens_in(body)) > 500 else saying("Hello")
    for count, words in zip(range(8), numbered(400), strict=False):
        assert await chat.say(words, _meta={"instructions": "Be brief."}) == ("Hello", "end_turn")
        assert (server.heard[0], server.heard[-1]) == (("system", "Be brief."), ("user", words))
        assert await chat.notices() == ["partial_history"] * max(0, count - 3)
    assert len(server.heard) >= 4
    assert len(server.requests) == 8 + 1


async def test_a_message_that_is_too_long_alone_fails_and_spares_the_earlier_ones(server, chat):
    server.respond = lambda body: (
        TOO_LONG["vLLM"](size) if (size := tokens_in(body)) > 500 else saying("Hello")
    )
    await chat.say("I am Ann")
    assert await chat.say("word " * 2000) == ("", "context_exceeded")
    assert await chat.say("Who am I?") == ("Hello", "end_turn")
    assert server.heard == [("user", "I am Ann"), ("assistant", "Hello"), ("user", "Who am I?")]


@pytest.mark.parametrize("source", ["flag", "list", "ollama"])
async def test_a_context_of_a_known_size_is_never_overfilled(redis, relay, server, source):
    server.routes["/api/ps"] = Answer(200, {"models": [{"name": "small:latest", "context_length": 500}]})
    if source == "list":
        server.routes["/v1/models"] = Answer(200, {"data": [{"id": "small", "max_model_len": 500}]})
    if source == "ollama":
        server.respond = lambda body: [delta("stop", content="Hello") | {"system_fingerprint": "fp_ollama"}]
    async with serving(redis, server.url, context_tokens=500 if source == "flag" else None) as pool:
        chat = await Chat.create(relay, pool)
        for _, words in zip(range(6), numbered(400), strict=False):
            await chat.say(words)
    assert 300 < max(tokens_in(each.body) for each in server.requests) < 450
    assert await chat.notices() == ["partial_history"] * 3


async def test_what_ollama_leaves_out_in_silence_gets_a_notice(server, chat):
    server.routes["/api/ps"] = Answer(200, {"models": [{"name": "small", "context_length": 2000}]})
    server.routes["/api/show"] = Answer(200, {"capabilities": ["completion"]})
    server.respond = lambda body: [delta("stop", content="Hello") | {"system_fingerprint": "fp_ollama"}]
    await chat.say([text("word " * 3000), IMAGE])
    assert await chat.notices() == ["files_left_out", "partial_history"]


# The SDK and the model together


def user(words, role="user"):
    return {"role": role, "content": words}


async def test_the_sdk_is_told_of_notices_on_every_replay(relay, server, pool):
    server.respond = lambda body: (
        TOO_LONG["vLLM"](size) if (size := tokens_in(body)) > 500 else saying("Hello")
    )
    archive = {"type": "input_file", "filename": "a.zip", "file_data": "data:application/zip;base64,UEsDBAAA"}
    async with sdk(relay) as client:
        first = await client.responses.create(model=pool, input=[user([archive])])
        assert (first.status, first.notices) == ("failed", [])
        second = await client.responses.create(input="word " * 300, previous_response_id=first.id)
        told = {"reason": "files_left_out", "severity": "warning", "title": "The model was not given a.zip."}
        assert second.notices == [told | {"description": None}]
        async with client.responses.stream(
            model=pool, input="more " * 300, previous_response_id=second.id
        ) as stream:
            third = await stream.get_final_response()
        assert [each["reason"] for each in third.notices] == ["partial_history"]
        for each in (second, third):
            assert (await retrieved(client, each.id))["notices"] == each.notices
            assert (await raw_replay(relay, each.id))[-1]["response"]["notices"] == each.notices


async def test_each_output_may_follow_its_own_call_in_a_history_that_is_sent_again(relay, server, pool):
    server.script = [[call("weather", id="a"), call("weather", index=1, id="b"), delta("tool_calls")]]
    items, options = [user("Rain?")], {"model": pool, "tools": [{"type": "function", **WEATHER}]}
    async with sdk(relay) as client:
        first = await client.responses.create(input=items, **options)
        for made, sky in zip(first.output, ("Sun", "Fog"), strict=True):
            items += [made, {"type": "function_call_output", "call_id": made.call_id, "output": sky}]
        second = await client.responses.create(input=items, **options)
        heard = [("user", "Rain?"), ("assistant", ""), ("tool", "Sun"), ("tool", "Fog")]
        assert server.heard == heard
        await client.responses.create(input=[*items, *second.output, user("Thanks")], **options)
    assert server.heard == [*heard, ("assistant", "Hello"), ("user", "Thanks")]


@pytest.mark.parametrize("rule", ["In French.", "Be brief." * 10_000], ids=["short", "long"])
async def test_a_developers_message_lasts_and_instructions_do_not(relay, server, pool, rule):
    async def told(**request):
        response = await client.responses.create(model=pool, **request)
        assert (await retrieved(client, response.id)).get("instructions") == response.instructions
        return response, dict(server.heard).get("system")

    async with sdk(relay) as client:
        first, system = await told(input=[user(rule, "developer"), user("Hi")], instructions="Only now.")
        assert system == f"Only now.\n\n{rule}"
        more = [user(rule, "system"), user("Rhyme.", "developer"), user("Go")]
        assert (await told(input=more, previous_response_id=first.id))[1] == f"{rule}\n\nRhyme."
        assert (await told(input="A branch", previous_response_id=first.id))[1] == rule

        await (chat := Chat(relay, first.conversation.id)).say("From another client")
        fork, share = [(await chat.must("copy", closed=closed))["sessionId"] for closed in (False, True)]
        for session in (chat.session, fork):
            assert (await told(input="Back", conversation=session))[1] == rule
        assert rule not in str(await Chat(relay, share).frames())
        # A whole history has all the messages that are to count.
        assert (await told(input=[user("Hi"), *first.output, user("Go")]))[1] is None
