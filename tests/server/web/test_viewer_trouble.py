"""The viewer when things go wrong: reloads in mid-send, outages, and tokens that end or fall short."""

import asyncio
import shlex
import signal

import pytest
from playwright.async_api import expect

from tests.harness.browser import SECRET, token_for, visit
from tests.harness.processes import RELAY
from tests.harness.streams import append, ask, chunk, ending, prompt
from tests.harness.talking import Chat, new_pool, working
from tests.harness.viewer import box, button, enter_token, view
from tests.harness.waiting import PATIENCE

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(scope="module")
def guarded(module_stack, redis):
    return module_stack.relay(redis, jwt_secret=SECRET)


async def greet(turn):
    await turn.text("Hi")


async def lose_answers(page, status=None):
    """Prompts arrive, but the page gets that status or no answer at all. The event says that one has."""
    arrived = asyncio.Event()

    async def lose(route):
        await route.fetch()
        arrived.set()
        if status:
            await route.fulfill(status=status)

    await page.route("**/prompt", lose, times=1)
    return arrived


@pytest.mark.parametrize("is_first", [True, False])
async def test_reload_while_a_prompt_is_being_sent_sends_it_once(relay, redis, context, is_first):
    async with working(redis, pool := new_pool(), greet):
        opened = "" if is_first else (await Chat.create(relay, pool)).session
        page = await visit(context, f"{relay.url}/?agent={pool}&session={opened}")
        arrived = await lose_answers(page)
        await box(page).fill("Once")
        await button(page, "Send").dblclick()
        await asyncio.wait_for(arrived.wait(), PATIENCE)
        await page.reload()
        await expect(page.locator(".agent")).to_have_text(["Hi"])
        await expect(box(page)).to_have_value("")
    (made,) = [each for each in relay.http.get("/v1/sessions").json()["sessions"] if each["agent"] == pool]
    assert made["queued"] == []
    assert await Chat(relay, made["sessionId"]).exchanges(1) == [("Once", "Hi", "end_turn")]


async def test_reload_before_the_session_is_made_still_gives_it_a_pool(stack, context):
    relay, held = stack.relay(redis := stack.redis()), asyncio.Event()
    async with working(redis, "only", greet):
        page = await visit(context, relay.url)
        await expect(page.get_by_label("Agent")).to_have_value("only")
        await page.route("**/v1/sessions", lambda route: held.set(), times=1)
        await box(page).fill("Once")
        await box(page).press("Enter")
        await asyncio.wait_for(held.wait(), PATIENCE)
        await page.reload()
        await expect(page.locator(".agent")).to_have_text(["Hi"])


async def test_prompt_that_had_arrived_is_stored_once_whichever_button_repeats_it(relay, context, session):
    append(relay, session, prompt("Go"))
    page = await view(context, relay, session)
    await lose_answers(page, status=400)
    await box(page).fill("Now")
    await button(page, "Interrupt").click()
    await expect(page.locator("#problem")).to_contain_text("400")
    await button(page, "Queue").click()
    await expect(box(page)).to_have_value("")
    await expect(page.locator("#problem")).to_contain_text("earlier attempt had arrived")
    assert [each["text"] for each in (await Chat(relay, session).state())["queued"]] == ["Now"]


async def test_prompt_that_is_changed_after_it_had_arrived_says_so(relay, redis, context):
    async with working(redis, pool := new_pool(), greet):
        page = await view(context, relay, (await Chat.create(relay, pool)).session)
        await lose_answers(page, status=400)
        for words, problem in (("One", "400"), ("Two", "had arrived before you changed it")):
            await box(page).fill(words)
            await box(page).press("Enter")
            await expect(page.locator("#problem")).to_contain_text(problem)
        await box(page).press("Enter")
        await expect(page.locator(".user")).to_have_text(["One", "Two"])


@pytest.mark.parametrize("fault", ["Redis stops", "the relay stops", "the relay freezes"])
async def test_outage_shows_and_clears_by_itself(stack, context, session, fault):
    redis = stack.redis(appendonly="yes", appendfsync="always")
    relay = stack.relay(redis)
    append(relay, session, prompt("Go"), chunk("one "))
    page = await view(context, relay, session)
    await expect(page.locator("#sessions .state")).to_have_text("Running")
    victim = redis if "Redis" in fault else relay
    victim.send_signal(signal.SIGSTOP) if "freezes" in fault else victim.kill()
    await expect(page.locator("#outage")).to_be_in_viewport()
    await expect(page.locator("#connection")).to_have_text("Reconnecting")
    await expect(page.locator("#activity")).to_have_text("Waiting for the relay")
    await expect(page.locator("#sessions .state")).to_have_text("Just now")
    await page.route("**/cancel", lambda route: route.fulfill(status=400))
    await button(page, "Stop").click()
    await expect(page.locator("#problem")).not_to_be_empty()
    if "Redis" in fault:
        await page.reload()
        await expect(page.locator("#outage")).to_be_in_viewport()
    victim.send_signal(signal.SIGCONT) if "freezes" in fault else await asyncio.to_thread(victim.start)
    for cleared in ("#outage", "#problem", "#sessions-note"):
        await expect(page.locator(cleared)).to_be_empty()
    await expect(page.locator("#connection")).to_have_text("Live")
    await expect(page.locator("#wire-resume")).not_to_contain_text("Disconnected")
    await expect(page.locator("#sessions .state")).to_have_text("Running")
    append(relay, session, chunk("two"))
    await expect(page.locator(".agent")).to_have_text("one two")


async def test_token_that_expires_takes_no_keys_and_its_renewal_loses_nothing(
    relay, guarded, context, session
):
    for number in range(12):
        append(relay, session, prompt("Go"), chunk(number), ending())

    def token(**more):
        return token_for(f"{session}*", sub="ann", agents=["first", "second"], **more)

    brief = token(seconds=PATIENCE / 4)
    page = await view(context, guarded, session, brief)
    await button(page, "Load earlier turns").click()
    await expect(page.locator(".agent")).to_have_count(12)
    fresh = await visit(context, f"{guarded.url}/#token={brief}")
    await fresh.get_by_label("Agent").select_option("second")
    for each in (page, fresh):
        await box(each).fill("Half a ")
        await expect(each.locator("#refused")).to_contain_text("expired")
        await each.keyboard.type("thought")
        await button(each, "Enter a new token").click()
        await enter_token(each, token())
        await expect(each.locator("#refused")).to_be_hidden()
        await expect(box(each)).to_have_value("Half a thought")
    await expect(fresh.get_by_label("Agent")).to_have_value("second")
    append(relay, session, chunk("after"))
    await expect(page.locator(".agent")).to_have_count(13)


@pytest.mark.parametrize("how", ["forgotten", "another's", "another's in a link"])
async def test_drafts_go_with_their_token(relay, guarded, context, session, how):
    append(relay, session, chunk("Hi"), ending())
    page = await view(context, guarded, session, token_for(session, sub="ann"))
    await box(page).fill("Private")
    await button(page, "Change token").click()
    if how == "forgotten":
        async with page.expect_event("load"):
            await button(page, "Forget token").click()
    bens = token_for(session, sub="ben")
    await (page.goto(f"{page.url}#token={bens}") if "link" in how else enter_token(page, bens))
    await expect(page.locator("#account-name")).to_have_text("ben")
    await expect(box(page)).to_have_value("")
    assert "Private" not in await page.evaluate("JSON.stringify(sessionStorage)")


async def test_narrower_token_takes_away_what_it_does_not_cover(relay, guarded, context, session):
    append(relay, session, prompt("Classified"), chunk("Classified too"), ending())
    append(relay, f"{session}-open", prompt("Public"), ending())
    page = await view(context, guarded, session, token_for(f"{session}*"))
    await page.get_by_role("searchbox").fill("classified")
    await expect(page.locator("#sessions .snippet:visible")).to_contain_text("Classified")
    await button(page, "Change token").click()
    await enter_token(page, token_for(f"{session}-open"))
    await expect(page.locator("#connection")).to_have_text("Disconnected")
    await expect(page.locator("html")).not_to_contain_text("Classified")
    assert "Classified" not in await page.title()


async def test_dialog_can_be_cancelled_and_its_command_renews_the_token(
    stack, relay, guarded, context, session
):
    append(relay, session, chunk("Hi"), ending())
    page = await view(context, guarded, session, token_for(f"{session}*", sub="Ann O'Neil"))
    await box(page).fill("Mine")
    await button(page, "Change token").click()
    await button(page, "Cancel").click()
    await expect(page.get_by_role("dialog")).to_have_count(0)

    await button(page, "Change token").click()
    _, *words = shlex.split(await page.locator("#sign-in pre").text_content())
    command = stack.process([*RELAY, *words, "--jwt-secret", SECRET])
    assert await asyncio.to_thread(command.popen.wait, PATIENCE) == 0, command.output()
    for token, name in ((command.output().strip(), "Ann O'Neil"), (token_for("*"), "Signed in")):
        await enter_token(page, token)
        await expect(page.get_by_role("dialog")).to_have_count(0)
        await expect(page.locator("#account-name")).to_have_text(name)
        await expect(box(page)).to_have_value("Mine")
        await button(page, "Change token").click()


async def test_session_of_a_pool_outside_the_token_offers_nothing(relay, guarded, context, session):
    await Chat.create(relay, "theirs", sessionId=session)
    append(relay, session, prompt("Go"), ask())
    page = await view(context, guarded, session, token_for(session, agents=["mine"]))
    await expect(page.locator("#read-only")).to_have_text('This token does not cover the agent "theirs".')
    await expect(page.locator("main button:visible")).to_have_text(["Stream"])
    await expect(box(page)).to_be_hidden()


@pytest.mark.parametrize("dots", [".", ".."])
async def test_id_that_no_url_can_hold_is_explained(stack, context, dots):
    relay = stack.relay(stack.redis())
    await Chat.create(relay, sessionId=dots)
    page = await visit(context, relay.url)
    await page.get_by_title(dots, exact=True).click()
    await expect(page.locator("#activity")).to_contain_text('drop "." and ".." from a path')
    await expect(box(page)).to_be_hidden()
