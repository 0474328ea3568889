"""What belongs to a session, a branch or a draft stays with it in the viewer, whatever comes between."""

import asyncio

import pytest
from playwright.async_api import expect

from tests.harness.browser import visit, visitor
from tests.harness.proxy import Proxy
from tests.harness.streams import append, ask, chunk, ending, prompt, update
from tests.harness.talking import Chat, choose, new_pool, working
from tests.harness.viewer import box, button, exchanges, hold, request, send, view
from tests.harness.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

# After `freeze()`, the session's present stream gets nothing more, while every other request works.
FREEZABLE = """
  let generation = 0;
  window.freeze = () => generation++;
  const send = fetch;
  window.fetch = async (url, init) => {
    const [mine, response] = [generation, await send(url, init)];
    if (!String(url).includes("/events")) return response;
    const transform = (bytes, stream) => mine === generation && stream.enqueue(bytes);
    return new Response(response.body.pipeThrough(new TransformStream({ transform })), response);
  };
"""
# The first stream has its headers, and then hands over `window.step` bytes every 100 ms.
TRICKLING = """
  window.streams = 0;
  const send = fetch;
  window.fetch = async (url, init) => {
    const response = await send(url, init);
    if (!String(url).includes("/events") || window.streams++) return response;
    async function transform(bytes, stream) {
      for (let at = 0; at < bytes.length; ) {
        await new Promise((resolve) => setTimeout(resolve, 100));
        if (window.step) stream.enqueue(bytes.slice(at, (at += window.step)));
      }
    }
    const body = response.body.pipeThrough(new TransformStream({ transform }), { signal: init.signal });
    init.signal.addEventListener("abort", () => (window.step = 1e9));
    return new Response(body, response);
  };
"""
IS_UNCOVERED = """(node) => {
  const { left, top, bottom } = node.getBoundingClientRect();
  return [top + 2, bottom - 2].every((y) => node.contains(document.elementFromPoint(left + 5, y)));
}"""


async def forked(relay, session, *, after_fork=0):
    """A chat whose turn `start` has the children `old`, with so many turns after it, and `new`."""
    append(relay, session, *exchanges(*(f"early {number}" for number in range(8)), "start", "old"))
    chat = Chat(relay, session)
    start = (await chat.turns())[-2]["turn"]
    if after_fork:
        append(relay, session, *exchanges(*(f"later {number}" for number in range(after_fork))))
    await chat.prompt("new", parent=start)
    append(relay, session, chunk("Re: new"), ending())
    return chat


def last_answer(page):
    return page.locator(".agent").last


async def test_draft_stays_on_its_branch(relay, context, session):
    chat = await forked(relay, session)
    page = await view(context, relay, session)
    await button(page, "Previous branch").click()
    await expect(last_answer(page)).to_have_text("Re: old")
    address = page.url
    assert "branch=" in address
    await page.reload()
    await expect(last_answer(page)).to_have_text("Re: old")
    await box(page).fill("more")

    await page.get_by_role("link", name="New session").click()
    await page.get_by_title(session, exact=True).click()
    await expect(page).to_have_url(address)

    await chat.prompt("from another device")
    await expect(page.locator("#older-branch")).to_contain_text("working on another branch")
    append(relay, session, chunk("Not of this branch"), ending())
    await expect(page.locator("#older-branch")).to_contain_text("This is an older branch")
    await expect(last_answer(page)).to_have_text("Re: old")

    # The user sends before the branch has loaded.
    loading = await hold(page, "**/turns?*leaf=*")
    await page.reload()
    await expect(box(page)).to_have_value("more")
    await box(page).press("Enter")
    await loading.release()
    await expect(page.locator(".user").last).to_have_text("more")
    assert [turn["items"][0]["text"] for turn in await chat.turns(last=3)] == ["start", "old", "more"]
    await expect(page).to_have_url(f"{relay.url}/?session={session}")


async def test_branch_shows_only_its_own_turns_while_a_regenerated_one_runs(relay, context, session):
    chat = await forked(relay, session)
    page = await view(context, relay, session)
    holds = [await hold(page, each) for each in ("**/prompt", "**/turns?*leaf=*", "**/events?*")]
    sending, loading, streaming = holds
    await button(page, "Regenerate").last.click()
    await button(page, "Previous branch").click()
    await sending.release()

    async def runs():
        return (await chat.state())["running"]

    await eventually(runs)
    await loading.release()
    await streaming.arrival()
    append(relay, session, chunk("Regenerated"), ending())
    await streaming.release()
    await expect(page.locator("#wire-rows")).to_contain_text("stopReason")
    await expect(page.locator("#older-branch")).to_contain_text("This is an older branch")
    await expect(last_answer(page)).to_have_text("Re: old")
    await button(page, "Show the latest branch").click()
    await expect(last_answer(page)).to_have_text("Regenerated")


async def test_switch_to_a_long_branch_stays_at_the_fork(relay, context, session):
    await forked(relay, session, after_fork=120)
    page = await view(context, relay, session)
    arrows = page.locator(".branches:visible")
    await expect(arrows).to_be_in_viewport()
    before = await arrows.bounding_box()
    await button(page, "Previous branch").press("Enter")
    await expect(arrows).to_contain_text("1 of 2")
    assert (await arrows.bounding_box())["y"] == pytest.approx(before["y"], abs=2)
    await expect(page.locator(".branches:visible button").last).to_be_focused()
    await button(page, "Jump to the latest").click()
    await expect(page.get_by_text("Re: later 119")).to_be_in_viewport()


async def test_each_button_does_what_it_says_and_what_comes_too_late_is_kept(relay, context, session):
    form = {"properties": {"reason": {"type": "string"}}}
    append(relay, session, prompt("Go"), ask(1), request("elicitation/create", 2, requestedSchema=form))
    chat, page = Chat(relay, session), await view(context, relay, session)
    problem = page.locator("#problem")

    for _ in range(2):
        await button(page, "Edit").click()
        await expect(box(page)).to_have_value("Go")
        await box(page).fill("Abandoned")
        await button(page, "Cancel").click()

    await page.route("**/prompt", lambda route: route.fulfill(status=400), times=1)
    await box(page).fill("Later")
    await button(page, "Interrupt").click()
    await expect(problem).to_contain_text("400")
    await button(page, "Queue").click()
    await expect(page.locator("#queued .preview")).to_have_text("Later")
    assert "session/cancel" not in [frame.get("method") for frame in await chat.frames()]

    removal = await hold(page, "**/queue/*")
    await button(page, "Remove").click()
    await chat.request("DELETE", f"/queue/{(await chat.state())['queued'][0]['id']}")
    await removal.release()
    await expect(problem).to_contain_text("no longer in the queue")

    await page.get_by_label("reason").fill("A long story")
    for name, id, first in (("Allow", 1, choose("allow")), ("Answer", 2, {"action": "decline"})):
        reply = await hold(page, "**/reply")
        await reply.caused_by(button(page, name))
        await chat.must("reply", id=id, result=first)
        await reply.release()
        await expect(problem).to_contain_text("Your answer came too late")
    await expect(page.locator(".request .unsent dd")).to_have_text("A long story")

    await box(page).fill("Half a thought")
    await chat.must("close")
    await expect(page.locator("#unsent")).to_contain_text("Your draft was not sent")
    await context.grant_permissions(["clipboard-read", "clipboard-write"])
    await button(page, "Copy").click()
    await eventually(
        lambda: page.evaluate("navigator.clipboard.readText().then((t) => t === 'Half a thought')")
    )
    await page.reload()
    await expect(page.get_by_label("Unsent text")).to_have_value("Half a thought")


def models(*names):
    entries = [{"value": name, "name": name} for name in names]
    return [
        {"id": "model", "name": "Model", "category": "model", "currentValue": names[0], "options": entries}
    ]


async def name_the_model(turn):
    await turn.text(turn.config.get("model", "no model"))


async def test_chosen_model_holds_or_the_page_says_why_not(relay, redis, context):
    pool = new_pool()

    async def offered(count):
        def is_offered():
            options = relay.http.get(f"/v1/agents/{pool}").json().get("options")
            return options is not None and sum(len(each["options"]) for each in options) == count

        await eventually(is_offered)

    async def visit_other_and_come_back(link):
        await page.get_by_title(other.session, exact=True).click()
        await expect(model).to_have_value("small")
        await link.click()

    async def send_until_the_page_has_said_why(words):
        """The page may have learned of the change by itself, and then the first Enter sends."""
        await box(page).fill(words)
        await box(page).press("Enter")
        stopped = page.locator("#problem", has_text="options have changed")
        await expect(stopped.or_(page.locator(".user", has_text=words))).to_be_visible()
        if await stopped.count():
            await expect(page.locator("#options-note")).to_contain_text("no longer offers")
            await send(page, words)

    async with working(redis, pool, name_the_model, options=models("small", "medium", "large")):
        await offered(3)
        other = await Chat.create(relay, pool)
        page = await visit(context, f"{relay.url}/?agent={pool}")
        model, new = page.get_by_label("Model"), page.get_by_role("link", name="New session")
        await model.select_option("large")
        await visit_other_and_come_back(new)
        await send(page, "one")
        await expect(page.locator(".agent")).to_have_text(["large"])

        mine = page.get_by_title(page.url.partition("session=")[2], exact=True)
        patch = await hold(page, lambda url: url.endswith(page.url.partition("session=")[2]), method="PATCH")
        await model.select_option("medium")
        await patch.arrival()
        await visit_other_and_come_back(mine)
        await expect(model).to_have_value("medium")
        await box(page).fill("two")
        await box(page).press("Enter")
        await expect(button(page, "Send")).to_be_disabled()
        await patch.release()
        await expect(page.locator(".agent")).to_have_text(["large", "medium"])
        await expect(page.locator(".ending")).to_have_count(2)

    async with working(redis, pool, name_the_model, options=models("small", "large")):
        await offered(2)
        await send_until_the_page_has_said_why("three")
        await expect(page.locator(".agent")).to_have_text(["large", "medium", "small"])
        await expect(page.locator(".ending")).to_have_count(3)
        assert (await Chat(relay, page.url.partition("session=")[2]).state())["config"] == {}

    async with working(redis, pool, name_the_model):
        await offered(0)
        await new.click()
        await send_until_the_page_has_said_why("four")
        await expect(page.locator(".agent")).to_have_text(["no model"])


async def test_dead_stream_is_replaced_at_once_and_the_status_is_true(relay, context, session):
    async def is_live_with(text):
        await expect(page.locator(".agent")).to_have_text(text)
        await expect(page.locator("#connection")).to_have_text("Live")
        await expect(page.locator("#wire-resume")).to_contain_text("Resumed")
        # The client's own watchdog would have waited for 40 seconds.
        await expect(page.locator("#wire-rows")).not_to_contain_text("went silent")

    append(relay, session, prompt("Go"), chunk("one"))
    await context.add_init_script(FREEZABLE)
    async with Proxy(relay.port) as proxy:
        page = await view(context, proxy, session)
        await page.evaluate("freeze()")
        append(relay, session, chunk(" two"))
        await is_live_with("one two")

        is_back = asyncio.Event()
        proxy.hold_request = lambda data: is_back
        await page.evaluate("freeze()")
        try:
            append(relay, session, chunk(" three"))
            await expect(page.locator("#connection")).to_have_text("Reconnecting")
            await expect(page.locator("#wire-resume")).to_contain_text("Disconnected")
        finally:
            is_back.set()
        await is_live_with("one two three")
        await page.close()


async def test_stream_that_dies_before_it_is_live_is_replaced(relay, context, session):
    append(relay, session, prompt("Go"), chunk("one"))
    await context.add_init_script(TRICKLING)
    page = await view(context, relay, session)
    assert await page.evaluate("streams") == 2
    await expect(page.locator("#wire-rows")).not_to_contain_text("went silent")


async def test_slow_stream_is_left_to_finish_a_large_frame(relay, context, session):
    append(relay, session, prompt("Go"))
    await context.add_init_script(TRICKLING + "window.step = 200;")
    page = await view(context, relay, session)
    append(relay, session, chunk("x" * 15_000 + " the end"))  # It takes longer than three health checks.
    await expect(page.locator(".agent")).to_contain_text("the end", timeout=30_000)
    assert await page.evaluate("streams") == 1


async def test_requests_can_be_read_on_a_phone_held_sideways(relay, browser, session):
    diff = {"type": "diff", "path": "a.txt", "oldText": "", "newText": "line\n" * 30 + "the last\n"}
    plan = update("plan", entries=[{"content": "Edit", "status": "in_progress"}])
    append(relay, session, prompt("Go"), plan, update("tool_call", toolCallId="t", content=[diff]), ask(1))
    fields = {f"field {number}": {"type": "string"} for number in range(12)}

    async def can_be_scrolled_to(last, action):
        await expect(page.locator("#asking.has-more")).to_be_visible()
        assert (await page.locator("#asking").bounding_box())["height"] > 180
        await page.locator("#asking").evaluate("(node) => (node.scrollTop = node.scrollHeight)")
        await expect(page.locator("#asking.has-more")).to_have_count(0)
        for each in (last, button(page, action), box(page), button(page, "Stop")):
            await expect(each).to_be_in_viewport(ratio=1)
            assert await each.evaluate(IS_UNCOVERED)

    async with visitor(browser, viewport={"width": 740, "height": 360}) as context:
        page = await view(context, relay, session)
        await can_be_scrolled_to(page.locator(".request ins").last, "Allow")
        await Chat(relay, session).must("reply", id=1, result=choose("allow"))
        await expect(page.locator("#asking .request")).to_have_count(0)
        append(relay, session, request("elicitation/create", 2, requestedSchema={"properties": fields}))
        await can_be_scrolled_to(page.get_by_label("field 11"), "Answer")
