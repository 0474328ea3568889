"""The viewer's search, feedback, shares, files and sub-agents, on a relay with tokens and an archive."""

import base64

import pytest
from playwright.async_api import expect

from tests.harness.browser import SECRET, token_for, visit
from tests.harness.files import MIB
from tests.harness.folding import revision, text
from tests.harness.streams import append, chunk, ending, prompt, update
from tests.harness.sub_agents import announce, of_child
from tests.harness.talking import Chat, new_pool, working
from tests.harness.viewer import PIXEL, box, button, exchanges, send, view

pytestmark = pytest.mark.asyncio(loop_scope="module")

HIGHLIGHTS = """() => [...CSS.highlights.get("match")].map((range) => {
  const { top, bottom } = range.getBoundingClientRect();
  const view = document.getElementById("scroller").getBoundingClientRect();
  return [String(range), top >= view.top && bottom <= view.bottom];
})"""
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def site(module_stack):
    redis, archive = module_stack.redis(), module_stack.folder().as_uri()
    relay = module_stack.relay(redis, jwt_secret=SECRET, archive=archive, max_file_bytes=MIB)
    relay.redis, relay.archive = redis, archive
    relay.token = token_for("*", scope="read prompt publish admin", seconds=3600)
    relay.http.headers["Authorization"] = f"Bearer {relay.token}"
    return relay


async def test_search_opens_at_the_match_far_back_and_on_another_branch(site, context, session):
    long, forked = f"{session}:long", f"{session}:forked"
    answer = "filler\n\n" * 80 + f"Take the Tram {MARKUP}\n\n" + "filler\n\n" * 80
    many = exchanges(*(f"step {number}" for number in range(150)))
    append(site, long, *exchanges("A trip"), prompt("And then?"), chunk(answer), ending(), *many)
    append(site, forked, *exchanges("Hello", "Which tram should I take?"))
    chat = Chat(site, forked, site.token)
    await chat.prompt("Which bus?", parent=(await chat.turns())[0]["turn"])
    append(site, forked, ending())
    append(site, f"other-{session}", *exchanges("Take a tram of someone else"))

    page = await visit(context, f"{site.url}/#token={token_for(f'{session}:*')}")
    await page.get_by_role("searchbox").fill("take TRAM")
    await expect(page.locator("#sessions .snippet:visible")).to_have_count(2)
    await expect(page.get_by_title(long).locator("mark")).to_have_text(["Take", "Tram"])
    await expect(page.get_by_title(long)).to_contain_text(MARKUP)

    await page.get_by_title(long).click()
    for is_reloaded in (False, True):
        await expect(page.locator(".agent p", has_text="Take the Tram")).to_be_in_viewport()
        assert await page.evaluate(HIGHLIGHTS) == [["Take", True], ["Tram", True]]
        await (button(page, "Load later turns").click() if is_reloaded else page.reload())
    await expect(page.locator(".agent").last).to_have_text("Re: step 149")

    await expect(page.locator("#sessions .snippet:visible")).to_have_count(2)
    await page.get_by_role("searchbox").press("ArrowDown")
    await expect(page.get_by_title(forked)).to_be_focused()
    await page.keyboard.press("Enter")
    await expect(page.locator(".user")).to_have_text(["Hello", "Which tram should I take?"])
    await expect(page.locator("#older-branch")).to_be_visible()

    await page.get_by_role("searchbox").fill(" ".join("abcdefghijk"))
    await expect(page.locator("#sessions-note")).to_contain_text("may have 10 words")
    await page.get_by_role("searchbox").fill("")
    await expect(page.locator("#sessions .id")).to_have_text(["Hello", "A trip"])
    await expect(page.locator("#sessions .snippet:visible")).to_have_count(0)


async def test_feedback_is_given_changed_and_taken_back(site, context, session):
    async def stored():
        (turn,) = await Chat(site, session, site.token).turns()
        return [(each["subject"], each["rating"], each["comment"]) for each in turn["feedback"]]

    async def press(name, is_pressed="true"):
        await button(page, name).press("Enter")
        await expect(button(page, name)).to_have_attribute("aria-pressed", is_pressed)

    append(site, session, prompt("Go"), chunk("Done"))
    page = await view(context, site, session, token_for(session, sub="ann"))
    append(site, session, ending())
    await press("Good answer")
    assert await stored() == [("ann", 1, None)]
    await button(page, "Add a comment").press("Enter")
    await page.keyboard.type(f"{MARKUP}\n")
    await expect(button(page, "Edit comment")).to_be_focused()
    await press("Bad answer")
    assert await stored() == [("ann", -1, MARKUP)]
    await page.reload()
    await expect(page.locator(".feedback-notes")).to_have_text(f"Your comment: {MARKUP}")

    reader = await view(context, site, session, token_for(session, scope="read", sub="ben"))
    await expect(reader.locator(".feedback-notes")).to_have_text("Bad answer, says ann")
    await expect(reader.locator("main button:visible")).to_have_text(["Stream"])
    await press("Bad answer", "false")
    assert await stored() == []


async def test_share_shows_its_visitor_one_branch_until_it_is_revoked(site, context, session):
    mine = f"{session}:chat"
    append(site, mine, *exchanges("Hello", "Shown"))
    chat = Chat(site, mine, site.token)
    await chat.prompt("Another branch", parent=(await chat.turns())[0]["turn"])
    append(site, mine, ending())
    own_token = token_for(f"{session}:*", scope="read prompt admin", sub="ann")
    page = await view(context, site, mine, own_token)
    await button(page, "Previous branch").click()
    await expect(page.locator(".user").last).to_have_text("Shown")
    await button(page, "Share").click()
    await button(page, "Create a link").click()
    link, token = page.get_by_label("Link", exact=True), page.get_by_label("Visitor's token")
    share = (await link.input_value()).partition("session=")[2].replace("%3A", ":")
    await expect(page.locator("#links pre")).to_contain_text(f"--scope read --session {share} ")
    await token.fill(own_token)
    await expect(page.locator("#links .problem")).to_contain_text("allows more than reading this copy")
    assert "token" not in await link.input_value()
    await token.fill(token_for(share, scope="read"))
    append(site, mine, *exchanges("Said later"))

    guest = await visit(context, await link.input_value())
    await expect(guest.locator("#activity")).to_contain_text("This is a shared copy")
    await expect(guest.locator(".user")).to_have_text(["Hello", "Shown"])
    await expect(guest.locator("#sessions .state")).to_contain_text(["Shared copy"])
    await expect(guest.locator("main button:visible")).to_have_text(["Stream"])

    await button(page, "Close").click()
    await button(page, "Share").click()  # This lists the links that the relay has.
    await button(page, "Revoke").click()
    await expect(link).to_have_count(0)
    await expect(guest.locator("#activity")).to_have_text("This link has been revoked.")

    # A tab that has lost the list's stream to another tab reads the list after each health check.
    asked = []
    guest.on("request", lambda request: asked.append(request.url))
    async with guest.expect_response(lambda response: response.url.endswith("?limit=50")):
        await guest.evaluate("new BroadcastChannel('acp-relay list').postMessage('mine')")
    await expect(guest.locator("html")).not_to_contain_text("Shown")
    assert [url for url in asked if "/v1/sessions/" in url] == []

    await guest.reload()
    await expect(guest.locator("#activity")).to_have_text("This link has been revoked.")
    await expect(guest.locator("html")).not_to_contain_text("Shown")


async def test_files_are_uploaded_reach_the_agent_and_can_be_downloaded(site, context, session):
    async def describe(turn):
        await turn.text(
            ", ".join(block.get("resource", {}).get("text", block["type"]) for block in turn.prompt)
        )

    async def attach(name, kind, content):
        await page.locator("#files").set_input_files({"name": name, "mimeType": kind, "buffer": content})

    async with working(site.redis, pool := new_pool(), describe, archive=site.archive):
        page = await visit(context, f"{site.url}/?agent={pool}#token={token_for(f'{session}:*')}")
        await box(page).fill("Look")
        await attach("dot.gif", "image/gif", base64.b64decode(PIXEL))
        await expect(page.locator("#attachments img")).to_be_visible()
        await page.reload()
        await send(page, "Look")
        await expect(page.locator(".agent")).to_have_text(["text, image"])
        await expect(page.locator(".user img")).to_have_js_property("naturalWidth", 1)
        assert "signature=" in await page.locator(".user img").get_attribute("src")

        await attach("film.mp4", "video/mp4", bytes(3 * MIB))
        too_large = "it is too large. It has 3 MiB, and this relay takes files of up to 1 MiB."
        await expect(page.locator("#problem")).to_have_text(f'"film.mp4" was not attached: {too_large}')
        await expect(page.locator("#attachments li")).to_have_count(0)

        await attach(name := f"{MARKUP}.md", "text/markdown", b"Buy milk")
        await send(page, "Read")  # This waits for the upload.
        await expect(page.locator(".agent").last).to_have_text("text, Buy milk")
        async with page.expect_download() as download:
            await page.locator(".user").get_by_role("button", name=f"Download {name}").click()
        assert (await (await download.value).path()).read_bytes() == b"Buy milk"

        await button(page, "Edit").last.click()
        await expect(page.locator("#attachments .file-name")).to_have_text(name)
        await send(page, "Read again")
        await expect(page.locator(".branches:visible")).to_contain_text("2 of 2")
        await expect(page.locator(".agent").last).to_have_text("text, Buy milk")


async def test_a_prompt_that_the_agent_has_revised_says_so(site, context, session):
    append(site, session, prompt("One secret"), revision(prompt=True, withdrawn=True), ending())
    append(site, session, prompt("Another secret"))
    page = await view(context, site, session, token_for(session))
    shown = ["The agent has removed this message.", "Another secret"]
    await expect(page.locator(".user p")).to_have_text(shown)
    append(site, session, revision(prompt=True, content=[text("Another [hidden]")]))
    shown[1:] = ["Another [hidden]", "The agent has changed this message."]
    await expect(page.locator(".user p")).to_have_text(shown)


async def test_each_sub_agent_has_a_card_of_its_own(site, context, session):
    def call(title):
        return update("tool_call", toolCallId="same", title=title, status="completed")

    running = {"state": "running"}
    append(site, session, prompt("Go"), chunk("I will "))
    page = await view(context, site, session, token_for(session))
    append(
        site,
        session,
        announce("a", title=MARKUP, state=running),
        announce("b", title="Critic", state=running),
        of_child("a", chunk("Found ")),
        of_child("b", chunk("Too long")),
        chunk("delegate."),
        of_child("a", chunk("**it**")),
        of_child("a", call("Scout's call")),
        call("Own call"),
    )
    cards = page.locator(".sub-agent")
    await expect(cards.locator("> summary .status")).to_have_text(["Running", "Running"])
    append(site, session, announce("a", state={"state": "idle", "stopReason": "end_turn"}), ending())
    for is_reloaded in (False, True):
        await expect(cards.locator("> summary .status")).to_have_text(["Done", "Unfinished"])
        await expect(cards.locator("> summary .title")).to_have_text([MARKUP, "Critic"])
        await expect(cards.locator(".said")).to_have_text(["Found it", "Too long"])
        await expect(cards.first.locator(".tool .title")).to_have_text("Scout's call")
        await expect(page.locator("#items > .tool .title")).to_have_text("Own call")
        await expect(page.locator(".agent")).to_have_text(["I will delegate."])
        if not is_reloaded:
            await page.reload()
