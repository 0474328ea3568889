"""`turn.step`, in a worker that suspends its turns or runs out of time to drain."""

import asyncio
import contextlib
import json
import threading
from functools import partial

import pytest

from relay import RelayError
from relay.agents.workers.runner import TurnRunner
from tests.harness.talking import Chat, new_pool, working
from tests.harness.waiting import eventually

pytestmark = pytest.mark.one_transport
REFUND = {"toolCallId": "refund", "title": "Refund"}


@pytest.fixture
async def chat(relay):
    chat = await Chat.create(relay, pool := new_pool())
    chat.pool = pool
    return chat


async def said(chat):
    await chat.finish()
    return [item["text"] for item in (await chat.turns())[-1]["items"] if item["type"] == "agent"]


async def allow(chat):
    async def pending():
        return (await chat.state())["pending"]

    await eventually(pending)
    [request] = await pending()
    await chat.must(
        "reply", id=request["id"], result={"outcome": {"outcome": "selected", "optionId": "allow"}}
    )


async def stop_at(redis, chat, text, answer):
    """Run the turn until it has said that, in a worker that then has no time to drain."""

    async def has_said():
        return text in json.dumps(await chat.frames())

    async with working(redis, chat.pool, answer, retries=3):
        if not (await chat.state())["running"]:
            await chat.prompt("Go")
        await eventually(has_said)


async def test_what_came_before_an_approval_is_not_done_or_said_again(redis, chat):
    calls = []

    def look_up(text):
        calls.append(threading.current_thread() is threading.main_thread())
        return (text, 40)

    async def answer(turn):
        await turn.text("Looking.")
        order = await turn.step("look up", look_up, turn.prompt_text)
        await turn.text(f"Found {order}. ")
        for name in ("refund", "mail"):
            if name not in turn.answers:
                await turn.text("May I?")
                await turn.suspend({"toolCallId": name})
            await turn.step(name, turn.text, f"Did {name}.")
        await turn.text("May I?")

    async with working(redis, chat.pool, answer):
        await chat.prompt("Go")
        await allow(chat)
        await allow(chat)
        shown = await said(chat)
    assert shown == ["Looking.", "Found ['Go', 40]. May I?", "Did refund.", "May I?", "Did mail.", "May I?"]
    assert calls == [False]


async def test_what_came_before_an_approval_stays_if_the_worker_is_lost_as_it_suspends(
    redis, chat, monkeypatch
):
    async def answer(turn):
        await turn.step("look up", turn.text, "Found.")
        await turn.text("May I?")
        if not turn.answers:
            await turn.suspend(REFUND)

    async def hang(runner, requests):
        await runner.turn.update({"sessionUpdate": "session_info_update", "title": "Suspending"})
        await asyncio.Future()

    with monkeypatch.context() as patch:
        patch.setattr(TurnRunner, "suspend", hang)
        await stop_at(redis, chat, "Suspending", answer)
    async with working(redis, chat.pool, answer, retries=3):
        await allow(chat)
        assert await said(chat) == ["Found.", "May I?"]


async def test_a_bad_name_or_result_raises_and_a_failed_step_may_be_tried_again(redis, chat):
    outcomes = []

    async def answer(turn):
        tries = [
            ("a", 1),
            ("a", 2),
            ("", 1),
            ("b", {1}),
            ("b", float("nan")),
            ("b", "x" * 2**20),
            ("b", "\ud83d"),
        ]
        for name, result in [*tries, *((f"large {number}", "x" * 1_000_000) for number in range(17))]:
            try:
                outcomes.append(await turn.step(name, asyncio.sleep, 0, result) == result)
            except (ValueError, TypeError, RelayError) as error:
                outcomes.append(getattr(error, "code", type(error).__name__))

    async with working(redis, chat.pool, answer):
        assert await chat.say("Go") == ("", "end_turn")
    assert outcomes[:7] == [True, "ValueError", "ValueError", "TypeError", "TypeError", "too_large", True]
    assert outcomes[7:] == [*[True] * 16, "too_large"]


async def test_steps_within_a_step_are_kept_when_it_runs_again(redis, chat):
    ran = []

    async def answer(turn):
        async def say(text):
            ran.append(text)
            await turn.text(text)

        async def outer():
            await turn.text("Outer.")
            for number in range(2):
                await turn.step(f"inner {number}", say, f"Inner {number}.")
            await turn.text(f"Attempt {turn.attempt}.")
            await (asyncio.Future() if turn.attempt == 1 else asyncio.sleep(0))

        await turn.step("outer", outer)

    await stop_at(redis, chat, "Attempt 1.", answer)
    async with working(redis, chat.pool, answer, retries=3):
        assert await said(chat) == ["Outer.", "Inner 0.", "Inner 1.", "Attempt 2."]
    assert ran == ["Inner 0.", "Inner 1."]


async def test_code_whose_steps_have_changed_runs_the_new_ones_and_loses_no_output(redis, chat):
    async def old(turn):
        await turn.text("Hello.")
        await turn.step("kept", turn.text, "Kept.")
        await turn.step("removed", turn.text, "Removed.")
        await turn.text("Cut off")
        await asyncio.Future()

    async def new(turn):
        await turn.text("Hello.")
        await turn.step("kept", turn.text, "Kept, in new words.")
        await turn.text("Before.")
        await turn.step("added", turn.text, "Added.")
        await turn.text("After.")

    await stop_at(redis, chat, "Cut off", old)
    async with working(redis, chat.pool, new, retries=3):
        assert await said(chat) == ["Hello.", "Kept.", "Removed.", "Before.", "Added.", "After."]


async def test_an_answer_survives_a_retry_and_holds_only_for_its_own_request(redis, chat):
    async def answer(turn):
        await turn.text(f"{await turn.request_permission(REFUND)} in attempt {turn.attempt}.")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if turn.attempt == 2 else 0):
                await asyncio.Future()
        await turn.text(f"Again: {await turn.request_permission(REFUND)}.")

    await stop_at(redis, chat, "request_permission", answer)
    await allow(chat)  # No worker has the turn now.
    await stop_at(redis, chat, "in attempt 2", answer)
    async with working(redis, chat.pool, answer, retries=3):
        await allow(chat)
        assert await said(chat) == ["allow in attempt 3.", "Again: allow."]
    assert [frame.get("method") for frame in await chat.frames()].count("session/request_permission") == 2


async def test_a_step_that_suspends_lets_its_neighbours_finish_and_repeats_nothing(redis, chat):
    ran = []

    async def answer(turn):
        async def mail():
            await eventually(lambda: "asked" in ran)
            ran.append("mail")

        async def ask(name):
            if name not in turn.answers:
                ran.append("asked")
                await turn.suspend({"toolCallId": name})

        async def fail():
            raise LookupError

        await turn.text("Looking")
        first = turn.message_id
        with contextlib.suppress(LookupError):
            await turn.step("failing", fail)
        await turn.text("Asking.")
        await asyncio.gather(turn.step("mail", mail), turn.step("a", ask, "a"), turn.step("b", ask, "b"))
        await turn.revise(first, "Found.")

    async with working(redis, chat.pool, answer):
        await chat.prompt("Go")
        await allow(chat)
        await allow(chat)
        assert (await said(chat), ran.count("mail")) == (["Found.", "Asking."], 1)


async def test_a_step_that_waits_beside_one_that_suspends_ends_with_the_function(redis, chat):
    steps = []

    async def answer(turn):
        steps.extend(
            asyncio.create_task(turn.step(name, turn.suspend, {"toolCallId": name})) for name in "ab"
        )
        await asyncio.gather(*steps)

    async with working(redis, chat.pool, answer):
        await chat.prompt("Go")
        await eventually(lambda: steps and all(each.done() for each in steps))
    assert sorted(each.cancelled() for each in steps) == [False, True]


@pytest.mark.parametrize("waits_for", ["a person", "an event"])
async def test_a_running_step_ends_with_a_function_that_fails(redis, chat, waits_for):
    steps = []

    async def answer(turn):
        wait = partial(turn.request_permission, REFUND) if waits_for == "a person" else asyncio.Event().wait
        steps.append(asyncio.create_task(turn.step("wait", wait)))
        await asyncio.gather(*steps, turn.step("fail", int, "no number"))

    async with working(redis, chat.pool, answer):
        assert await chat.say("Go") == ("", "agent_error")
        await eventually(steps[0].cancelled)


async def test_a_step_may_follow_a_suspension_that_was_cancelled(redis, chat):
    async def answer(turn):
        await turn.step("first", asyncio.sleep, 0)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0):
                await turn.suspend(REFUND)
        await turn.step("second", turn.text, "Done.")

    async with working(redis, chat.pool, answer):
        assert await chat.say("Go") == ("Done.", "end_turn")


async def test_a_step_goes_on_when_its_neighbour_fails_to_suspend(redis, chat):
    async def answer(turn):
        async def ask(name, title):
            if name not in turn.answers:
                with contextlib.suppress(RelayError):
                    await asked.wait()
                    await turn.suspend({"toolCallId": name, "title": title})

        async def both():
            await asyncio.gather(
                turn.step("large", ask, "large", "x" * 2000), turn.step("small", ask, "small", "")
            )

        asked = asyncio.Barrier(1 if turn.answers else 2)
        await turn.step("both", both)
        await turn.text(f"Answered: {turn.answers}")

    async with working(redis, chat.pool, answer, max_frame_bytes=1024):
        await chat.prompt("Go")
        await allow(chat)
        assert await said(chat) == ["Answered: {'small': 'allow'}"]


async def test_a_message_that_spans_steps_is_cut_back_to_its_finished_part(redis, chat):
    async def answer(turn):
        async def say(text):
            content = {"type": "text", "text": f"{text}{turn.attempt}. "}
            await turn.update({"sessionUpdate": "agent_message_chunk", "messageId": "m", "content": content})
            await (asyncio.Future() if text == "B" and turn.attempt < 3 else asyncio.sleep(0))

        await asyncio.gather(*(turn.step(f"step {number}", asyncio.sleep, 0) for number in range(100)))
        for text in "AB":
            await turn.step(text, say, text)

    for text in ("B1.", "B2."):
        await stop_at(redis, chat, text, answer)
    async with working(redis, chat.pool, answer, retries=3):
        assert await said(chat) == ["A1. B3. "]


async def test_words_that_came_before_one_approval_are_said_again_before_the_next(redis, chat):
    async def answer(turn):
        await turn.step("look up", asyncio.sleep, 0)
        for name in ("refund", "mail"):
            if name not in turn.answers:
                await turn.text("May I?")
                await turn.suspend({"toolCallId": name})
            await turn.step(name, turn.text, f"Did {name}.")
            if turn.attempt == 1:
                await turn.text("Stuck")
                await asyncio.Future()

    async with working(redis, chat.pool, answer, retries=3):
        await chat.prompt("Go")
        await allow(chat)
        await chat.hear("Stuck")
    async with working(redis, chat.pool, answer, retries=3):
        await allow(chat)
        assert await said(chat) == ["May I?", "Did refund.", "May I?", "Did mail."]
