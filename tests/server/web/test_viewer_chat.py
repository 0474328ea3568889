"""Working in the viewer: the sidebar, pools, branches, the queue, images and usage."""

import asyncio
import base64
import json
import re
from pathlib import Path

import pytest
from playwright.async_api import expect

from tests.harness.balancers import start_balancer
from tests.harness.browser import visit, visitor
from tests.harness.responses import sdk
from tests.harness.streams import append, ask, ending, prompt, update
from tests.harness.talking import Chat, new_pool, offer_of, start_coder, working
from tests.harness.tools import TOOLS, need, npm_package
from tests.harness.topologies import Certificates
from tests.harness.viewer import PIXEL, box, button, send, view
from tests.harness.waiting import PATIENCE

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def recite(turn):
    """Says the prompts of its path. After `wait` it runs until it is cancelled, and after `ask` it asks."""
    earlier = [message["content"] for message in await turn.history() if message["role"] == "user"]
    await turn.text(" > ".join([*earlier, turn.prompt_text]))
    if turn.prompt_text.startswith("wait"):
        await turn.cancelled.wait()
    if turn.prompt_text == "ask":
        await turn.request_permission({"toolCallId": "t", "title": "Go on"})


async def chat_in(context, relay, pool):
    chat = await Chat.create(relay, pool)
    return chat, await view(context, relay, chat.session)


async def test_sidebar_shows_each_change_from_the_stream(relay, context, session):
    page = await visit(context, relay.url)
    async with page.expect_response(re.compile(f"prefix={session}")):
        await page.get_by_role("searchbox").fill(session)
    await expect(page.locator("#sessions-note")).to_have_text("Nothing was found.")
    lists = []
    page.on("request", lambda request: "limit=50" in request.url and lists.append(request.url))
    append(relay, f"elsewhere-{session}", prompt("No match"))
    append(relay, f"{session}-1", prompt("First"))
    await expect(page.locator("#sessions li")).to_have_text(["FirstRunning"])
    append(relay, f"{session}-2", prompt("Second"), ask())
    await expect(page.locator("#sessions li")).to_have_text(["SecondNeeds an answer", "FirstRunning"])
    append(relay, f"{session}-1", update("session_info_update", title="Named"), ending())
    relay.http.delete(f"/v1/sessions/{session}-2").raise_for_status()
    await expect(page.locator("#sessions li")).to_have_text(["NamedJust now"])
    assert len(lists) <= 1  # the one at the stream's start may come late


async def test_four_windows_share_six_connections_and_all_stay_current(relay, context, session):
    append(relay, session, prompt("First"))
    pages = [await view(context, relay, session) for _ in range(4)]
    await Chat(relay, session).request("PATCH", "", json={"title": "Renamed"})
    for page in pages:
        await expect(page.locator("#title")).to_have_text("Renamed")


async def test_a_chat_that_openais_sdk_has_begun_goes_on_here_and_back_there(relay, redis, context):
    async with working(redis, pool := new_pool(), recite), sdk(relay) as client:
        await asyncio.to_thread(offer_of, relay, pool)
        conversation = (await client.responses.create(model=pool, input="one")).conversation.id
        page = await view(context, relay, conversation)
        await send(page, "two")
        await expect(page.get_by_role("article", name="Agent").last).to_contain_text("one > two")
        third = await client.responses.create(conversation=conversation, input="three")
        assert third.output_text == "one > two > three"


async def test_session_is_renamed_and_deleted_for_every_tab(relay, context, session):
    append(relay, session, prompt("First"), ask())
    other, page = [await view(context, relay, session) for _ in range(2)]
    for typed, title in (("<b>Mine</b>", "<b>Mine</b>"), ("", "First")):
        await button(page, "Rename or delete").click()
        await button(page, "Rename").click()
        await page.get_by_label("Title").fill(typed)
        await button(page, "Save").click()
        await expect(page.locator("#sessions [aria-current] .id")).to_have_text(title)
    for choice in ("Cancel", "Delete for good"):
        assert relay.http.get(f"/v1/sessions/{session}").status_code == 200
        await button(page, "Rename or delete").click()
        await button(page, "Delete").click()
        await button(page, choice).click()
    await expect(page.locator("#title")).to_have_text("New session")
    await expect(page.get_by_title(session, exact=True)).to_have_count(0)
    await expect(other.locator("#activity")).to_have_text("This session has been deleted.")
    await expect(other.locator("main button:visible")).to_have_text(["Stream"])
    await expect(box(other)).to_be_hidden()


async def test_pool_with_workers_is_chosen_with_its_options_and_commands(stack, context):
    relay = stack.relay(redis := stack.redis())
    async with working(redis, "abandoned", recite):
        await asyncio.to_thread(offer_of, relay, "abandoned")
    start_coder(stack, redis, "coder", allow_config="mode=plan")
    offer_of(relay, "coder")
    page = await visit(context, relay.url)
    await expect(page.get_by_label("Agent")).to_have_value("coder")
    await expect(page.locator("#agent option")).to_have_text(["abandoned (no workers)", "coder"])
    await expect(page.get_by_label("mode", exact=True).locator("option")).to_have_text(["ask", "plan"])
    await page.get_by_label("model").select_option("large")
    await page.reload()
    await expect(page.get_by_label("model")).to_have_value("large")
    await expect(page.get_by_label("Web")).to_be_disabled()
    await page.get_by_label("Message").press_sequentially("/r")
    await expect(page.get_by_role("option", name="/review")).to_have_text("/reviewA command")
    await page.keyboard.press("Enter")
    await expect(box(page)).to_have_value("/review ")
    await page.keyboard.type("it\n")
    await expect(page.locator(".ending")).to_have_count(1)
    await expect(page.get_by_label("model")).to_have_value("large")
    async with page.expect_response(lambda response: response.request.method == "PATCH"):
        await page.get_by_label("mode", exact=True).select_option("plan")
    await send(page, "more")
    await expect(page.locator(".ending")).to_have_count(2)
    facts = json.loads(await page.locator(".agent").last.text_content())
    assert facts["heard"] == ["/review it", "more"]
    assert (facts["values"]["model"], facts["values"]["mode"]) == ("large", "plan")
    await send(page, "switch ask")  # the agent's own choice
    await expect(page.get_by_label("mode", exact=True)).to_have_value("ask")


async def test_edit_and_regenerate_make_branches_that_can_be_gone_on_with(relay, redis, context):
    async def shows(*answers, branch=None):
        await expect(page.locator(".agent")).to_have_text(list(answers))
        await expect(page.locator(".ending")).to_have_count(len(answers))
        await expect(page.locator(".branches:visible span")).to_have_text([branch] if branch else [])

    async with working(redis, pool := new_pool(), recite):
        chat, page = await chat_in(context, relay, pool)
        for words in ("a", "b"):
            await send(page, words)
        await shows("a", "a > b")
        await box(page).fill("A draft")
        await button(page, "Edit").last.click()
        await expect(box(page)).to_have_value("b")
        await box(page).fill("c")
        await page.reload()
        await expect(box(page)).to_have_value("c")
        await box(page).fill("c")
        await box(page).press("Enter")
        await shows("a", "a > c", branch="2 of 2")
        await expect(box(page)).to_have_value("A draft")
        await button(page, "Regenerate").last.dblclick()
        await shows("a", "a > c", branch="3 of 3")
        for branch, answer in (("2 of 3", "a > c"), ("1 of 3", "a > b")):
            await button(page, "Previous branch").last.click()
            await shows("a", answer, branch=branch)
        await button(page, "Cut connection").click()  # so the page has not seen the first at the second
        for words in ("d", "e"):
            await send(page, words)
        longest = ("a", "a > b", "a > b > d", "a > b > d > e")
        await shows(*longest, branch="1 of 3")
        await page.reload()
        await shows(*longest, branch="1 of 3")
        await button(page, "Next branch").click()
        await shows("a", "a > c", branch="2 of 3")
        await chat.prompt("f")  # on another device, and on the latest branch
        await shows(*longest, "a > b > d > e > f", branch="1 of 3")


async def test_typing_during_a_turn_queues_or_interrupts(relay, redis, context):
    async with working(redis, pool := new_pool(), recite):
        chat, page = await chat_in(context, relay, pool)
        for words in ("wait", "later", "never"):
            await send(page, words)
        await expect(page.locator("#queued .preview")).to_have_text(["later", "never"])
        await button(page, "Remove").last.click()
        await expect(page.locator("#queued .preview")).to_have_text(["later"])
        await box(page).fill("now")
        await button(page, "Interrupt").click()
        await expect(page.locator(".user")).to_have_text(["wait", "now", "later"])
        await expect(page.locator("#queued li")).to_have_count(0)
        assert [each[2] for each in await chat.exchanges(3)] == ["cancelled", "end_turn", "end_turn"]


async def test_images_are_attached_or_pasted_and_outlast_a_reload(relay, redis, context):
    async def mirror(turn):
        for block in turn.prompt:
            await turn.update({"sessionUpdate": "agent_message_chunk", "content": block})

    paste = """(box, data) => {
      const clipboardData = new DataTransfer();
      const bytes = Uint8Array.from(atob(data), (each) => each.charCodeAt(0));
      clipboardData.items.add(new File([bytes], "pasted", { type: "image/gif" }));
      box.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true }));
    }"""

    async def attach(name, kind, content):
        async with page.expect_file_chooser() as choosing:
            await button(page, "Attach a file").click()
        await (await choosing.value).set_files({"name": name, "mimeType": kind, "buffer": content})

    async with working(redis, pool := new_pool(), mirror):
        _, page = await chat_in(context, relay, pool)
        await attach("notes.pdf", "application/pdf", b"%PDF")
        await expect(page.locator("#problem")).to_contain_text(
            '"notes.pdf" was not attached: this relay has no archive'
        )
        await attach("dot.gif", "image/gif", base64.b64decode(PIXEL))
        for _ in range(2):
            await box(page).evaluate(paste, PIXEL)
        await expect(page.locator("#attachments img")).to_have_count(3)
        await button(page, "Remove dot.gif").click()
        await page.reload()
        await send(page, "Look")
        for who in (".user", ".agent"):
            await expect(page.locator(f"{who} img")).to_have_count(2)
            await expect(page.locator(f"{who} img").last).to_have_js_property("naturalWidth", 1)
        await expect(page.locator("#attachments li")).to_have_count(0)


async def test_usage_is_shown_live_and_after_a_reload(relay, redis, context):
    async def spend(turn):
        cost = {"amount": 0.031, "currency": "USD"}
        await turn.update({"sessionUpdate": "usage_update", "used": 50, "size": 200, "cost": cost})
        await turn.usage(input_tokens=1200, output_tokens=34)

    async with working(redis, pool := new_pool(), spend):
        _, page = await chat_in(context, relay, pool)
        await send(page, "Go")
        for _ in range(2):
            await expect(page.locator(".ending")).to_have_text("1,200 tokens in, 34 out")
            await expect(page.locator("#context")).to_have_text("Context 25% full · 0.03 USD")
            await page.reload()


async def test_it_works_over_tls_and_http_2_with_more_than_six_streams(stack, relay, redis, browser):
    hold = """async (url) => {
      window.held = await Promise.all(Array.from({ length: 8 }, () => fetch(url, { cache: "no-store" })));
    }"""
    url = start_balancer(stack, "nginx", [relay], prefix="/chat", tls=Certificates(stack.folder())).url
    pool = new_pool()
    async with working(redis, pool, recite), visitor(browser, ignore_https_errors=True) as context:
        page = await visit(context, f"{url}/?agent={pool}")
        assert await page.evaluate("performance.getEntriesByType('navigation')[0].nextHopProtocol") == "h2"
        await send(page, "wait")
        await expect(page.locator(".agent")).to_have_text("wait")
        await page.reload()
        await page.evaluate(hold, f"v1/sessions/{page.url.partition('session=')[2]}/events")
        await expect(page.locator("#sessions [aria-current]")).to_have_text("waitRunning")
        await send(page, "next")
        await button(page, "Stop").click()
        await expect(page.locator(".agent")).to_have_text(["wait", "wait > next"])


async def test_it_works_in_firefox(stack, relay, redis):
    script = [TOOLS / "node22/bin/node", Path(__file__).parent / "js/firefox.mjs"]
    async with working(redis, pool := new_pool(), recite):
        arguments = [npm_package("puppeteer-core"), need("firefox-esr"), f"{relay.url}/?agent={pool}"]
        driver = stack.process([*script, *arguments], env={"HOME": str(stack.folder())})
        assert await asyncio.to_thread(driver.popen.wait, PATIENCE * 5) == 0, driver.output()


async def test_text_that_a_retry_withdraws_goes_away_and_leaves_a_mark(relay, redis, context):
    async def answer(turn):
        await turn.step("greet", turn.text, "Hello.")
        await turn.text(f"Attempt {turn.attempt}.")
        await (asyncio.Future() if turn.attempt == 1 else asyncio.sleep(0))

    async with working(redis, pool := new_pool(), answer, retries=1):
        _, page = await chat_in(context, relay, pool)
        await send(page, "Go")
        await expect(page.locator(".agent")).to_have_text(["Hello.", "Attempt 1."])
    async with working(redis, pool, answer, retries=1):
        await expect(page.locator(".agent")).to_have_text(["Hello.", "Attempt 2."])
        for _ in range(2):
            await expect(page.locator(".agent + .retried:has(+ .agent)")).to_contain_text(
                "Retried · attempt 2"
            )
            await page.reload()
