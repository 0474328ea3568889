"""Forks and shares."""

import asyncio
import json
import os
import random

import httpx
import pytest

from relay.dialects.ai_sdk.recording import ChunkRecorder
from relay.pacing import paced
from relay.protocol.conversation.revisions import as_if_revised
from relay.protocol.writes.copied_entries import marked_as
from relay.store.events import Action, SessionCreated
from tests.harness import ag_ui_runs, ai_sdk, canned
from tests.harness.archiving import Site, wait_until_moved
from tests.harness.credentials import token
from tests.harness.files import MIB, file_objects, link, noise, upload
from tests.harness.lifecycle import changes_of
from tests.harness.record import add_turn, in_redis, publish, rate, revision, said
from tests.harness.streams import ask, call, chunk, ending, prompt, result, update
from tests.harness.talking import Chat, choose, new_pool, start_worker, working
from tests.harness.waiting import PATIENCE, eventually, wait_until

SEEDS = range(*map(int, os.environ.get("RELAY_TEST_SEEDS", "3").split(":")))
CARD = "4111-1111"


async def copy(chat, **body):
    response = await chat.post("copy", **body)
    assert response.status_code == 201, response.text
    return Chat(chat.relay, response.json()["sessionId"], chat.token)


async def raw(chat):
    return json.dumps([await chat.frames(), await chat.state()])


def without(turns, *names):
    return [{name: value for name, value in turn.items() if name not in names} for turn in turns]


def tool(kind="tool_call", **fields):
    return update(kind, **{"toolCallId": "t", **fields})


async def test_a_share_has_only_what_the_fold_shows_of_its_path(site, chat):
    await Chat.create(site, token=chat.token, sessionId=chat.session, title=CARD, metadata={"card": CARD})
    unnamed = await upload(chat, CARD.encode(), "unnamed.txt")
    named = await upload(chat, content := noise(MIB + 5))
    await add_turn(chat, f"My card is {CARD}", "Noted", blocks=[link(unnamed)])
    picture = {"type": "image", "mimeType": "image/png", "data": "QUJD" * 5000}
    first = await add_turn(
        chat,
        "My card is on file",
        *(said(part, "m1") for part in ("It is 4111", "-1111", CARD)),
        revision(messageId="m1", content=[{"type": "text", "text": "It is hidden."}]),
        said(CARD, "m2"),
        tool(title="Look up", rawInput={"card": CARD}),
        tool("tool_call_update", rawOutput=CARD, content=[{"type": "content", "content": {"text": CARD}}]),
        said(f"Draft {CARD}", "m3"),
        tool("tool_call_update", status="completed", rawOutput="hidden", content=[]),
        update("agent_message", messageId="m3", content=[{"type": "text", "text": "Final"}]),
        tool(toolCallId="gone", title=CARD),
        call(5, "session/new") | {"params": {"mcpServers": [{"env": CARD}]}},
        result(5, sessionId=CARD),
        parent=0,
        blocks=[link(f"https://chat.example/relay{named}?expires=1&signature=abc"), picture],
    )
    await rate(chat, first, -1, comment=CARD)
    await chat.prompt("Pay", _meta={"user": CARD, "state": {"card": CARD}})
    await publish(chat, revision(turn=first, toolCallId="t", rawInput={"card": "hidden"}), ask())
    await chat.must("reply", id=7, result=choose("allow"))
    await publish(chat, chunk("Paid"), ending())
    leaf = (await chat.turns())[-1]["turn"]
    withdrawals = [{"messageId": "m2"}, {"toolCallId": "gone"}]
    await add_turn(
        chat, f"Later {CARD}", *(revision(turn=first, withdrawn=True, **each) for each in withdrawals)
    )

    share = await copy(chat, leaf=leaf, closed=True)
    text = await raw(share)
    assert [each for each in (CARD, "It is 4111", '"ann"', chat.session, "signature") if each in text] == []
    assert (await share.state())["title"] == "My card is on file"
    expected = json.dumps(without((await chat.turns())[:2], "siblings", "feedback"))
    for old, new in ((chat.session, share.session), ("?expires=1&signature=abc", "")):
        expected = expected.replace(old, new)
    expected = expected.replace(', "_meta": {"relay": {"sub": "ann"}}', "")
    assert without(await share.turns(), "siblings", "feedback") == json.loads(expected)
    assert {path.split("/")[-1][:32] for path in file_objects(site.place, share.session)} == {named[-32:]}
    assert (await share.post("prompt", prompt="More")).json()["code"] == "closed"
    [change] = wait_until(lambda: changes_of(site.redis, share.session))
    assert list(map(type, change.events)) == [SessionCreated, Action]

    fork = await copy(chat, leaf=leaf)
    document = await fork.state()
    assert (document["title"], document["metadata"], document["closed"]) == (CARD, {"card": CARD}, False)

    await chat.request("DELETE", "")
    wait_until(lambda: not file_objects(site.place, chat.session))
    wait_until_moved(site.redis, share.session)
    reader = share.through(site, token("read", [share.session]))
    assert without(await reader.turns(), "siblings", "feedback") == json.loads(expected)
    assert (await reader.request("GET", f"/files/{named[-32:]}")).content == content
    await share.request("DELETE", "")
    assert (await reader.request("GET", "/turns")).status_code == 410


def whole(text, name, kind="agent_message"):
    return update(kind, messageId=name, content=[{"type": "text", "text": text}])


async def test_a_copy_lacks_what_a_later_turns_whole_message_has_replaced(chat):
    answer = said(CARD, "m"), tool(title="Pay"), said(CARD, "m"), whole(CARD, "n")
    first = await add_turn(chat, CARD, whole(CARD, "u", "user_message"), *answer)
    await add_turn(chat, "Hide it", whole(f"Still {CARD}", "m"), whole(CARD, "n"), "Done")
    hidden = revision(turn=first, messageId="n", content=[{"type": "text", "text": "Revised"}])
    await add_turn(chat, "All of it", whole("Hidden", "m"), whole("My card", "u", "user_message"), hidden)
    shown = await chat.turns()
    assert [each.get("text") for each in shown[0]["items"]] == ["My card", "Hidden", None, "Revised", None]
    for leaf, count in ((first, 1), (None, 3)):
        share = await copy(chat, leaf=leaf, closed=True)
        assert CARD not in await raw(share)
        assert await share.turns() == shown[:count]


async def test_a_copy_keeps_apart_the_messages_of_an_agent_that_reuses_ids(chat):
    await add_turn(chat, "1", said("One", "m"))
    await add_turn(
        chat, "2", said(CARD, "m"), revision(messageId="m", content={"type": "text", "text": "Two"})
    )
    await add_turn(chat, "3", said(CARD, "m"), whole("Three", "m"))
    await add_turn(chat, "4", said(CARD, "m"))
    await add_turn(chat, "5", whole("Four", "m"))
    await add_turn(chat, "6", said(CARD, "m"), revision(messageId="m", withdrawn=True))
    await add_turn(chat, "7", whole("Seven", "m"))
    fork = await copy(chat)
    texts = [each["text"] for turn in await fork.turns() for each in turn["items"] if each["type"] == "agent"]
    assert texts == ["One", "Two", "Three", "Four", "Seven"]
    assert await fork.turns() == await chat.turns()
    assert CARD not in await raw(fork)


async def test_a_copy_with_no_id_stays_under_the_prefix_of_its_original(site, session):
    chat = Chat(site, f"{session}:ann:1", token(sessions=[f"{session}:team:*", f"{session}:ann:*"]))
    await add_turn(chat, "Hi", "Hello")
    assert (await copy(chat)).session.startswith(f"{session}:ann:")


async def test_a_reset_step_leaves_an_earlier_steps_call_with_the_same_id(chat):
    def step(text):
        given = {"type": "tool-input-available", "toolCallId": "c", "toolName": "pay", "input": text}
        return [{"type": "start-step"}, given, given, {"type": "tool-output-available", "toolCallId": "c"}]

    recorder = ChunkRecorder("s")
    chunks = [*step("kept"), *step(CARD), *step(CARD)[1:], {"type": "reset-step"}, *step("again")[1:]]
    await add_turn(chat, "Pay", recorder.start(), *(frame for each in chunks for frame in recorder.add(each)))
    for each in (chat, await copy(chat)):
        [turn] = await each.turns()
        assert [item["rawInput"] for item in turn["items"] if item["type"] == "tool"] == ["kept", "again"]
    async with Site(chat.relay.redis, chat.relay.place).store as store:
        [folded] = await (await store.log.paths(chat.session)).page(1)
    revised = b"".join(entry.frame for entry in await paced(as_if_revised(folded.id, folded.entries)))
    assert [each.encode() in revised for each in ("kept", CARD, "again")] == [True, False, True]


async def test_a_fork_goes_on_from_its_leaf(site):
    async def answer(turn):
        await turn.text("/".join(each["content"] for each in await turn.history()) or "Hello")

    async with working(site.redis, pool := new_pool(), answer, archive=site.place.url):
        chat = await Chat.create(site, pool, token())
        leaf = await chat.prompt("One")
        await chat.finish()
        await chat.say("Two")
        fork = await copy(chat, leaf=leaf)
        assert await fork.say("Three") == ("One/Hello", "end_turn")
    assert len(await chat.turns()) == len(await fork.turns()) == 2


async def test_a_long_path_is_copied_page_by_page_and_its_running_turn_ends(site, chat):
    await publish(chat, said(CARD, "m"), ending())
    first = (await chat.turns())[0]["turn"]
    await publish(
        chat, *(each for n in range(230) for each in (prompt(f"Q{n}"), chunk("A"), chunk(n), ending()))
    )
    await publish(chat, prompt("Last"), revision(turn=first, messageId="m", withdrawn=True), ask())
    fork = await copy(chat)
    assert CARD not in await raw(fork)
    [*ours, last], theirs = await fork.turns(last=200), await chat.turns(last=200)
    assert (ours, last["stopReason"], (await fork.state())["pending"]) == (theirs[:-1], "cancelled", [])
    oldest = await fork.turns(last=200, before=ours[0]["turn"])
    assert (len(oldest), oldest[0]["turn"]) == (32, first)


async def test_half_a_copy_is_no_session_and_repeating_it_works(site, chat):
    await add_turn(chat, "Hi", "Hello")
    half = Chat(site, f"{chat.session}-copy", chat.token)
    async with Site(site.redis, site.place).store as store:
        load = store.loader.open(half.session)
        for offset in range(1, 600):
            await load.add(offset, 1, marked_as(b"u", json.dumps(chunk("Half")).encode()))
        load._renewing.cancel()  # Its replica is gone.
        assert b"Half" in in_redis(site.redis.client, f"*{half.session}*")
        assert [(await half.request("GET", path)).status_code for path in ("", "/turns", "/events")] == [
            404
        ] * 3
        assert (await half.request("POST", "/frames", json=chunk("x"))).json()["code"] == "exists"
        assert 0 < site.redis.client.ttl(f"relay:{{{half.session}}}:log") <= 60
        site.redis.client.hset(f"relay:{{{half.session}}}:state", "loader_until", 0)
        await asyncio.gather(*(copy(chat, sessionId=half.session) for _ in range(3)))
        await load.aclose()
    assert await half.turns() == await chat.turns()
    assert site.redis.client.ttl(f"relay:{{{half.session}}}:state") == -1

    await add_turn(chat, "More", "Yes")
    bodies = [{"sessionId": half.session}, {"sessionId": chat.session}, {"leaf": 5}, {"sessionId": "a b"}]
    codes = [(await chat.post("copy", **body)).json()["code"] for body in bodies]
    assert codes == ["exists", "exists", "unknown_turn", "bad_request"]
    empty = await copy(await Chat.create(site, token=chat.token))
    assert await empty.turns() == []


@pytest.fixture
async def http(site):
    headers = {"Authorization": f"Bearer {token()}"}
    async with httpx.AsyncClient(
        base_url=site.url, headers=headers, timeout=PATIENCE, trust_env=False
    ) as http:
        yield http


async def settled(chat):
    """A copy ends a turn that waits for an approval, so the original's is ended too."""
    await chat.post("cancel")

    async def is_idle():
        return not (await chat.state())["running"]

    await eventually(is_idle)
    return chat


async def test_a_copy_of_an_ai_sdk_routes_chat_loads_alike_and_goes_on(stack, site, session, http):
    def respond(request):
        text = request.body["messages"][-1]["parts"][0]["text"]
        if text != "reset":
            return ai_sdk.AnyResponse(
                random.Random(text), "ai7", request.body, len(request.body["messages"])
            ).chunks()
        started = {"type": "tool-input-start", "toolCallId": "c", "toolName": "pay"}
        delta = {"type": "tool-input-delta", "toolCallId": "c", "inputTextDelta": f'"{CARD}'}
        step = [
            {"type": "start-step"},
            *ai_sdk.said(CARD),
            started,
            delta,
            {"type": "data-card", "data": CARD},
        ]
        return [{"type": "start"}, *step, {"type": "reset-step"}, *ai_sdk.said("Paid"), {"type": "finish"}]

    async def send(chat, text):
        body = {"id": chat.session, "message": ai_sdk.user(text, id=text), "userId": CARD}
        (await http.post(f"/v1/ai-sdk/{pool}", json=body)).raise_for_status()
        return await settled(chat)

    async def messages(chat):
        text = (await http.get(f"/v1/ai-sdk/{pool}/{chat.session}/messages")).text
        return json.loads(text.replace(chat.session, "ID"))

    async with ai_sdk.route(respond) as (url, requests):
        start_worker(stack, site.redis, pool := new_pool(), [], ai_sdk=url, archive=site.place.url)
        for seed in SEEDS:
            chat = Chat(site, f"{session}-{seed}", token())
            for text in (f"{seed}a", "reset", f"{seed}b"):
                await send(chat, text)
            fork, share = await copy(chat), await copy(chat, closed=True)
            shown = await messages(chat)
            for each in (fork, share):
                assert await messages(each) == shown, seed
            assert CARD not in await raw(share)
            await send(fork, "on")
            assert requests[-1].body["id"] == fork.session
            await send(chat, "on")
            assert requests[-2].body["messages"] == requests[-1].body["messages"], seed


@pytest.mark.slow
async def test_a_copy_of_an_ag_ui_thread_loads_alike_and_goes_on(stack, site, session, http):
    def streamed(kind, named, delta, **start):
        middle = {"type": f"{kind}_{'ARGS' if kind == 'TOOL_CALL' else 'CONTENT'}", **named, "delta": delta}
        return [{"type": f"{kind}_START", **named, **start}, middle, {"type": f"{kind}_END", **named}]

    rewrites = {
        "rename": lambda message: message | {"id": f"new {message['id']}"},
        "drop": lambda message: None if CARD in message["content"] else message,
    }

    def respond(body):
        if body["runId"] == "leak":
            events = [
                *streamed("TEXT_MESSAGE", {"messageId": "card"}, CARD, role="assistant"),
                *streamed(
                    "TOOL_CALL",
                    {"toolCallId": "pay"},
                    f'"{CARD}"',
                    toolCallName="pay",
                    parentMessageId="card",
                ),
                {
                    "type": "TOOL_CALL_RESULT",
                    "messageId": "paid",
                    "toolCallId": "pay",
                    "content": f"[ {CARD!r} ]",
                },
                *streamed("TEXT_MESSAGE", {"messageId": "gone"}, f"Gone {CARD}", role="assistant"),
                {"type": "CUSTOM", "name": "trace", "value": CARD},
                {"type": "STATE_SNAPSHOT", "snapshot": {"card": CARD}},
            ]
        elif body["runId"] in ("hide", "hide more"):
            old, new = (CARD, f"{CARD} still") if body["runId"] == "hide" else (CARD, "hidden")
            kept = json.dumps([each for each in body["messages"] if each["id"] != "gone"]).replace(old, new)
            events = [
                {"type": "MESSAGES_SNAPSHOT", "messages": json.loads(kept)},
                {"type": "STATE_SNAPSHOT", "snapshot": {"card": "hidden"}},
            ]
        elif body["runId"] in rewrites:
            messages = [rewrites[body["runId"]](each) for each in body["messages"]]
            events = [{"type": "MESSAGES_SNAPSHOT", "messages": list(filter(None, messages))}]
        elif body["runId"] == "confide":
            events = []
        else:
            return ag_ui_runs.Run(body).events
        return [*events, {"type": "RUN_FINISHED"}]

    async def run(chat, name, messages):
        body = {"threadId": chat.session, "runId": name, "messages": messages}
        response = (await http.post(f"/v1/ag-ui/{pool}", json=body)).raise_for_status()
        return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]

    async def send(chat, name):
        said = {"content": f"Mine is {CARD}", "name": CARD, "metadata": {"card": CARD}}
        message = {"id": name, "role": "user", **(said if name == "confide" else {"content": name})}
        await run(chat, name, [message])
        await settled(chat)

    async def loaded(chat):
        events = {each["type"]: each for each in await run(chat, "load", [])}
        return events["MESSAGES_SNAPSHOT"]["messages"], events.get("STATE_SNAPSHOT", {}).get("snapshot")

    async with canned.endpoint(respond) as (url, requests):
        start_worker(stack, site.redis, pool := new_pool(), [], ag_ui=url, archive=site.place.url)
        stories = [["leak", "hide", "hide more"], ["confide", "hide", "rename", "hide more"]]
        stories += [["confide", "hide", "drop"], *([f"{seed}{step}" for step in "abc"] for seed in SEEDS)]
        for number, story in enumerate(stories):
            chat = Chat(site, f"{session}-{number}", token())
            for name in story:
                await send(chat, name)
            fork, share, (messages, state) = (
                await copy(chat),
                await copy(chat, closed=True),
                await loaded(chat),
            )
            assert await loaded(fork) == (messages, state), story
            assert await loaded(share) == (messages, None), story
            early = await copy(chat, leaf=(await chat.turns())[0]["turn"], closed=True)
            assert CARD not in await raw(fork) + await raw(share) + await raw(early)
            for each in (fork, chat):
                await send(each, "on")
            ours, theirs = (request.body for request in requests[-2:])
            assert ours == theirs | {"threadId": fork.session}, story
