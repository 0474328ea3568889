"""OpenAI's Responses API, through the official SDK for Python."""

import asyncio
import base64
import json

import openai
import pytest

from relay.dialects.openai.ids import ResponseId
from tests.harness.archiving import wait_until_moved
from tests.harness.buckets import Folder
from tests.harness.credentials import token
from tests.harness.folding import revision, text
from tests.harness.responses import events_of, outline, raw_replay, retrieved, sdk
from tests.harness.streams import append, ask, chunk, ending, prompt, result, update
from tests.harness.talking import Chat, new_pool, working
from tests.harness.waiting import eventually

every_agent = pytest.mark.parametrize("form", ["python", "stdio", "endpoint"])
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": False}


@pytest.fixture
async def client(relay):
    async with sdk(relay) as client:
        yield client


def approving(response, *, approve=True):
    asked = [item for item in response.output if item.type == "mcp_approval_request"]
    return [
        {"type": "mcp_approval_response", "approval_request_id": each.id, "approve": approve}
        for each in asked
    ]


async def polled(client, response):
    async def ended():
        return (found := await client.responses.retrieve(response.id)).status not in (
            "queued",
            "in_progress",
        ) and found

    return await eventually(ended)


@every_agent
async def test_responses_are_streamed_polled_chained_and_branched(client, shops, form):
    create, pool = client.responses.create, shops(form)
    first = await create(model=pool, input="one", metadata={"a": "b"})
    assert (first.status, first.output_text, first.metadata) == ("completed", "one", {"a": "b"})

    async with client.responses.stream(model=pool, input="two", previous_response_id=first.id) as stream:
        deltas = [event.delta async for event in stream if event.type == "response.output_text.delta"]
        second = await stream.get_final_response()
    assert "".join(deltas) == second.output_text == "one > two"

    third = await create(model=pool, input="three", previous_response_id=second.id, background=True)
    assert (await polled(client, third)).output_text == "one > two > three"
    branch = await create(model=pool, input="other", previous_response_id=first.id)
    assert (branch.output_text, branch.previous_response_id) == ("one > other", first.id)
    assert await retrieved(client, first.id) == first.to_dict()


async def test_branches_that_run_at_once_all_get_their_answers(client, shops):
    first = await client.responses.create(model=shops("python"), input="one")
    branches = (client.responses.create(input=word, previous_response_id=first.id) for word in "abc")
    assert [each.output_text for each in await asyncio.gather(*branches)] == ["one > a", "one > b", "one > c"]


async def test_a_conversation_keeps_its_items_and_lists_them_in_pages(client, shops):
    conversation = await client.conversations.create(metadata={"topic": "tea"})
    assert await client.conversations.retrieve(conversation.id) == conversation
    for word in ("one", "two", "three"):
        last = await client.responses.create(model=shops("python"), input=word, conversation=conversation.id)
    said = ["one", "one", "two", "one > two", "three", "one > two > three"]

    async def texts(pages):
        return [item.content[0].text async for item in pages]

    assert await texts(client.conversations.items.list(conversation.id, limit=4)) == said[::-1]
    assert await texts(client.conversations.items.list(conversation.id, limit=1, order="asc")) == said
    assert await texts(client.responses.input_items.list(last.id, limit=2, order="asc")) == said[:-1]
    assert shops("python") in [model.id async for model in client.models.list()]


async def test_the_whole_conversation_may_be_sent_again(client, shops):
    items = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": "one"}]
    first = await client.responses.create(model=shops("python"), input=items)
    items += [*first.output, {"role": "user", "content": "two"}]
    second = await client.responses.create(model=shops("python"), input=items)
    assert (second.output_text, second.conversation) == ("one > two", first.conversation)
    assert second.instructions == "Be brief"


async def test_items_of_another_response_than_the_previous_one_are_refused(client, shops):
    first, other = [await client.responses.create(model=shops("python"), input=word) for word in "ab"]
    with pytest.raises(openai.BadRequestError, match="another response"):
        await client.responses.create(
            input=[*other.output, {"role": "user", "content": "c"}], previous_response_id=first.id
        )


async def test_a_response_keeps_so_many_notices_and_says_that_there_are_more(client, relay, session):
    notices = [update("notice", title=f"Note {number}", severity="info") for number in range(102)]
    turn = append(relay, session, prompt("Hi"), *notices)["turn"]
    *kept, last = (await retrieved(client, str(ResponseId(session, turn))))["notices"]
    assert [each["title"] for each in kept] == [f"Note {number}" for number in range(100)]
    assert last["reason"] == "more_notices"


async def test_the_agent_gets_files_and_parameters_and_no_credential_of_a_tool(client, redis):
    given, pool, png = [], new_pool(), base64.b64encode(b"\x89PNG").decode()

    async def answer(turn):
        given.append((turn.prompt, turn.meta))

    parts = [
        {"type": "input_text", "text": "Look"},
        {"type": "input_image", "image_url": f"data:image/png;base64,{png}"},
        {"type": "input_file", "filename": "a.txt", "file_data": base64.b64encode(b"milk").decode()},
    ]
    own = {
        "type": "mcp",
        "server_label": pool,
        "server_url": "http://127.0.0.1:1/",
        "authorization": "secret",
    }
    async with working(redis, pool, answer):
        response = await client.responses.create(
            model=pool, input=[{"role": "user", "content": parts}], temperature=0.5, tools=[WEATHER, own]
        )
    [(blocks, meta)] = given
    assert (blocks[1]["data"], blocks[2]["resource"]["text"]) == (png, "milk")
    assert meta == {"tools": [WEATHER], "temperature": 0.5}
    [listed] = (await client.responses.input_items.list(response.id)).data
    assert listed.content[1].image_url == parts[1]["image_url"]


def any_answer():
    """A frame of each kind that makes events, with a text that is too long for a reader to keep."""
    call = {"toolCallId": "t", "title": "Look", "rawInput": {"page": 1}}
    usage = {"totalTokens": 12, "inputTokens": 7, "outputTokens": 3, "cachedReadTokens": 2}
    return [
        update("agent_thought_chunk", content=text("Hm")),
        *map(chunk, ("Let ", "", "me ", "\ud83d", "\ude00")),
        update("tool_call", status="in_progress", **call),
        update("tool_call_update", toolCallId="t", status="completed", rawOutput={"found": True}),
        update("tool_call", toolCallId="u", title="Break", status="failed"),
        update("agent_message_chunk", messageId="m", content=text("Wrong")),
        revision(messageId="m", content=[text("Right")]),
        update(
            "agent_message_chunk", messageId="n", content={"type": "resource_link", "uri": "x:y", "name": "n"}
        ),
        *(update("agent_message_chunk", messageId="o", content=text('é"' * 12_000)) for _ in range(2)),
        result(1, stopReason="end_turn", usage=usage),
    ]


async def test_a_stream_that_is_cut_at_any_event_resumes_anywhere_with_the_same_events(stack, session):
    place, redis = Folder(stack), stack.redis()
    relay, other = (stack.relay(redis, archive=place.url, archive_after=after) for after in (3600, 1))
    name = str(ResponseId(session, append(relay, session, prompt("Hi"))["turn"]))
    async with sdk(relay) as client:
        stream = await client.responses.retrieve(name, stream=True)
        reading = asyncio.create_task(events_of(asyncio.sleep(0, stream)))
        for frame in any_answer():
            await asyncio.to_thread(append, relay, session, frame)
        live = await reading
        assert await retrieved(client, name) == live[-1]["response"]
    assert [event["sequence_number"] for event in live] == list(range(len(live)))
    assert outline(final := live[-1]["response"]) == [
        ("reasoning", "Hm"),
        ("message", "Let me 😀"),
        ("mcp_call", "Look"),
        ("mcp_call", "Break"),
        ("message", "Right"),
        ("message", "[n](x:y)"),
        ("message", 'é"' * 24_000),
    ]
    assert [item["status"] for item in final["output"][2:4]] == ["completed", "failed"]
    assert (final["usage"]["input_tokens"], final["usage"]["total_tokens"]) == (9, 12)

    for is_archived in (False, True):
        if is_archived:
            wait_until_moved(redis, session)
        assert await raw_replay(other, name) == live
        for number in range(len(live)):
            assert await raw_replay(other, name, starting_after=number) == live[number + 1 :]
    async with sdk(other) as client, client.responses.stream(response_id=name, starting_after=5) as stream:
        assert [event.sequence_number async for event in stream] == list(range(6, len(live)))
        assert outline(await stream.get_final_response()) == outline(final)


@pytest.mark.parametrize("size", [3, 3000], ids=["kept", "longer than a reader keeps"])
async def test_readers_who_share_their_deltas_each_get_the_events_of_a_replay(relay, session, size):
    name = str(ResponseId(session, append(relay, session, prompt("Hi"))["turn"]))
    readers, words = [], [f"{number} é".ljust(size, ".") for number in range(30)]
    for number, word in enumerate(words):
        if number % 10 == 0:  # The last of each three starts after an event that is yet to come.
            for after in (-1, -1, number + 8):
                given = {"starting_after": after} if after >= 0 else {}
                readers.append((after, asyncio.create_task(raw_replay(relay, name, **given))))
        await asyncio.to_thread(append, relay, session, chunk(word))
        await asyncio.sleep(0.01)  # Frames that come together would go out in one batch.
    await asyncio.to_thread(append, relay, session, ending())
    whole = await raw_replay(relay, name)
    assert outline(whole[-1]["response"]) == [("message", "".join(words))]
    for after, reading in readers:
        assert await reading == whole[after + 1 :]


async def test_a_later_revision_counts_when_a_response_is_retrieved(client, relay, session):
    said = update("agent_message_chunk", messageId="m", content=text("Elm Street"))
    turn = append(relay, session, prompt("Hi"), said)["turn"]
    name = str(ResponseId(session, turn))
    running = await retrieved(client, name)
    assert (running["status"], outline(running)) == ("in_progress", [("message", "Elm Street")])
    append(
        relay, session, ending(), prompt("Forget"), revision(turn=turn, messageId="m", content=[text("…")])
    )
    assert outline(await retrieved(client, name)) == [("message", "…")]


async def test_the_caller_runs_its_own_function(client, shops):
    options = {"model": shops("endpoint"), "tools": [WEATHER]}
    events = await events_of(client.responses.create(input="use weather", stream=True, **options))
    first = events[-1]["response"]
    assert outline(first) == [("reasoning", "Let me see"), ("function_call", "weather")]
    call = first["output"][1]
    assert json.loads(call["arguments"]) == {"item": "tea"}

    output = {"type": "function_call_output", "call_id": call["call_id"], "output": "sun"}
    second = await client.responses.create(input=[output], previous_response_id=first["id"], **options)
    assert second.output_text == "It gave sun."
    assert (await client.responses.input_items.list(second.id)).data[0].call_id == call["call_id"]
    with pytest.raises(openai.BadRequestError, match="has no function call"):
        await client.responses.create(input=[output], previous_response_id=second.id, **options)


@every_agent
@pytest.mark.parametrize("approve", [True, False])
async def test_approved_tools_run_once_and_the_answer_goes_on(client, relay, shops, form, approve, tmp_path):
    responses = [await client.responses.create(model=shops(form), input=f"refund {tmp_path / 'paid'} 2")]
    # A stdio agent does not say how many requests will follow, so each has a response of its own.
    assert outline(responses[0]) == [("mcp_approval_request", "refund")] * (1 if form == "stdio" else 2)
    while answers := approving(responses[-1], approve=approve):
        request = {"input": answers, "previous_response_id": responses[-1].id}
        again = [await client.responses.create(**request) for _ in range(2)]
        assert again[0] == again[1]
        responses.append(again[0])
    assert responses[-1].output_text == "Done."
    paid = (tmp_path / "paid").read_text() if approve else list(tmp_path.iterdir())
    assert paid == ("refunded\n" * 2 if approve else [])
    if approve:
        asked = [item.id for each in responses for item in each.output if item.type == "mcp_approval_request"]
        assert sorted(item.approval_request_id for item in responses[-1].output[:2]) == asked
    for each in responses:
        assert (
            (await raw_replay(relay, each.id))[-1]["response"]
            == each.to_dict()
            == await retrieved(client, each.id)
        )


async def test_an_input_must_answer_every_approval(client, shops, tmp_path):
    asking = await client.responses.create(model=shops("python"), input=f"refund {tmp_path / 'paid'} 2")
    with pytest.raises(openai.BadRequestError, match="lacks an mcp_approval_response"):
        await client.responses.create(input=approving(asking)[:1], previous_response_id=asking.id)
    moved_on = await client.responses.create(input="no", previous_response_id=asking.id)
    assert moved_on.output_text.endswith("no")
    late = await client.responses.create(input=approving(asking), previous_response_id=asking.id)
    assert (late.status, list(tmp_path.iterdir())) == ("cancelled", [])


async def test_a_request_that_the_worker_has_approved_by_itself_pauses_nothing(client, relay, session):
    approved = ask(7)
    approved["params"]["_meta"] = {"relay": {"approved": True}}
    turn = append(relay, session, prompt("Hi"), approved)["turn"]
    append(
        relay, session, result(7, outcome={"outcome": "selected", "optionId": "allow"}), chunk("Ok"), ending()
    )
    assert ("message", "Ok") in outline(await retrieved(client, str(ResponseId(session, turn))))


@every_agent
async def test_a_response_that_is_cancelled_or_fails_never_looks_complete(client, shops, form, tmp_path):
    stream = await client.responses.create(model=shops(form), input=f"count {tmp_path / 'no'}", stream=True)
    async for event in stream:
        if event.type == "response.created":
            name = event.response.id
        elif event.type == "response.output_text.delta" and event.delta == "0 ":
            cancelled = await client.responses.cancel(name)
    assert (event.type, event.response.status) == ("response.incomplete", "cancelled")
    assert cancelled == event.response == await client.responses.cancel(name)
    assert cancelled.output[0].status == "incomplete"
    failed = await client.responses.create(model=shops(form), input="fail")
    assert (failed.status, failed.error.message) == ("failed", "No luck")


async def test_a_lost_worker_fails_its_response_and_a_replica_that_stops_says_so(stack, redis, session):
    relay = stack.relay(redis, turn_timeout=600, drain_delay=0, drain_seconds=0, heartbeat=0.05)
    async with sdk(relay, max_retries=0) as client:
        writer = {"sessionId": session, "writer": "w", "lease": 0.2, "frames": [prompt("Hi"), chunk("Half")]}
        [stored] = relay.http.post("/v1/frames", json={"appends": [writer]}).json()["results"]
        events = await events_of(
            client.responses.retrieve(str(ResponseId(session, stored["turn"])), stream=True)
        )
        assert (events[-1]["type"], events[-1]["response"]["error"]["reason"]) == (
            "response.failed",
            "worker_lost",
        )

        pool, started = new_pool(), asyncio.Event()

        async def answer(turn):
            await turn.text("Half")
            started.set()
            await turn.cancelled.wait()

        async with working(redis, pool, answer):
            waiting = asyncio.create_task(client.responses.create(model=pool, input="Hi"))
            await started.wait()
            stream = await client.responses.create(model=pool, input="Hi", stream=True)
            await asyncio.to_thread(relay.stop)
            with pytest.raises(openai.APIError, match="retrieve resp_"):
                [event async for event in stream]
            cut = await waiting
            assert (cut.status, cut.output, cut.id in cut.error.message) == ("incomplete", [], True)


async def test_another_users_response_is_like_one_that_does_not_exist(guarded, shops):
    async with sdk(guarded, token(sessions=["ann:*"])) as ann, sdk(guarded, token(sessions=["bob:*"])) as bob:
        own = await ann.responses.create(model=shops("python"), input="secret")
        assert own.conversation.id.startswith("ann:")
        missing = ResponseId.parse(own.id)._replace(session="bob:none")
        attempts = (
            bob.responses.retrieve,
            bob.responses.cancel,
            bob.responses.input_items.list,
            lambda name: bob.responses.retrieve(name, stream=True),
            lambda name: bob.responses.create(input="Hi", previous_response_id=name),
        )
        for attempt in attempts:
            refusals = []
            for name in (own.id, str(missing), "resp_nonsense"):
                with pytest.raises(openai.NotFoundError) as refusal:
                    await attempt(name)
                refusals.append(refusal.value.body)
            assert refusals == [refusals[0]] * 3
        with pytest.raises(openai.NotFoundError):
            await bob.responses.create(input=[*own.output, {"role": "user", "content": "Hi"}])
        with pytest.raises(openai.NotFoundError):
            await bob.conversations.items.list(own.conversation.id)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("store", False),
        ("include", ["message.output_text.logprobs"]),
        ("truncation", "disabled"),
        ("prompt", {"id": "p"}),
        ("tools", [{"type": "web_search"}]),
        ("tools", [{"type": "mcp", "server_label": "elsewhere"}]),
        ("metadata", {str(number): "" for number in range(17)}),
        ("input", []),
        ("input", [{"role": "user", "content": [{"type": "input_file", "file_id": "file-1"}]}]),
        ("model", ""),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(client, shops, name, value):
    with pytest.raises(openai.BadRequestError) as refusal:
        await client.responses.create(**{"model": shops("python"), "input": "Hi", name: value})
    assert (refusal.value.param, refusal.value.type) == (name, "invalid_request_error")


async def test_a_history_from_elsewhere_is_refused_once_or_imported(client, stack, redis, shops):
    history = [
        {"role": role, "content": text}
        for role, text in (("user", "one"), ("assistant", "1"), ("user", "two"))
    ]
    with pytest.raises(openai.ConflictError, match="--import-from-clients") as refusal:
        await client.responses.create(model=shops("python"), input=history)
    assert refusal.value.request.headers["x-stainless-retry-count"] == "0"
    async with sdk(stack.relay(redis, import_from_clients=shops("python"))) as importing:
        stray = {"type": "function_call_output", "call_id": "none", "output": "sun"}
        with pytest.raises(openai.BadRequestError, match="no function call 'none'"):
            await importing.responses.create(model=shops("python"), input=[*history[:2], stray])
        assert (
            await importing.responses.create(model=shops("python"), input=history)
        ).output_text == "one > two"


async def test_a_repeat_with_an_idempotency_key_gets_the_same_response(client, shops, session):
    options = {"model": shops("python"), "input": "one", "extra_headers": {"Idempotency-Key": session}}
    assert await client.responses.create(**options) == await client.responses.create(**options)


async def test_a_route_that_the_relay_lacks_says_so_in_the_sdks_terms(client):
    with pytest.raises(openai.NotFoundError, match="the relay has responses"):
        await client.chat.completions.create(model="any", messages=[])


async def test_a_chat_of_the_sdk_goes_on_in_use_chat_and_back(client, relay, shops, node):
    first = await client.responses.create(model=shops("python"), input="one")
    page = await node.open("ai7", relay.url, shops("python"), first.conversation.id)
    await page.load()
    await page.send("two")
    assert [answer for _, answer, _ in await Chat(relay, first.conversation.id).exchanges(2)] == [
        "one",
        "one > two",
    ]
    third = await client.responses.create(input="three", conversation=first.conversation.id)
    assert third.output_text == "one > two > three"
