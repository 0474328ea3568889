"""The viewer in a real browser. test_browser_resume.py has it through broken connections."""

import asyncio
import re

import pytest
from playwright.async_api import expect

from relay import Worker
from relay.agents import demo
from relay.dialects.chat.page_tools import ToolResult
from tests.harness import transcripts
from tests.harness.asking import command
from tests.harness.browser import SECRET, token_for, visit, visitor
from tests.harness.processes import Stack
from tests.harness.streams import append, ask, chunk, ending, frames_of, make_anew, prompt, read, update
from tests.harness.talking import new_pool, working
from tests.harness.viewer import PHONE, button, enter_token, request, send, text, view

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(scope="module")
def strict_relay():
    """It wants tokens, and is quick to beat, to trim and to give up on a turn."""
    with Stack() as stack:
        redis = stack.redis()  # Its own, since --max-frames holds for a whole install.
        relay = stack.relay(redis, jwt_secret=SECRET, heartbeat=0.3, turn_timeout=1, lease=1, max_frames=100)
        relay.http.headers["Authorization"] = f"Bearer {token_for('*', scope='publish admin')}"
        yield relay


async def test_newcomer_talks_to_an_agent_by_keyboard_alone(relay, redis, context, session):
    async def answer(turn):
        await turn.text(f"You said {turn.prompt_text}. ")
        await turn.text(await turn.request_permission({"toolCallId": "t", "title": "Go on"}) or "")
        await turn.cancelled.wait()

    async def tab_to(control):
        await expect(control).to_be_visible()
        for _ in range(100):
            await page.keyboard.press("Shift+Tab")
            if await control.evaluate("(node) => node === document.activeElement"):
                await expect(control).to_be_enabled()
                return await page.keyboard.press("Enter")
        pytest.fail(f"Tab never reaches {control}")

    worker = Worker(session, redis.url, metrics_port=0, worker_drain_seconds=0)
    serving = asyncio.create_task(worker.serve(answer))
    try:
        page = await visit(context, f"{relay.url}/?agent={session}")
        await expect(page.get_by_label("Message")).to_be_focused()
        await page.keyboard.type("hello\n")
        await tab_to(button(page, "Allow"))
        await expect(page.locator(".agent")).to_have_text(["You said hello.", "allow"])
        await tab_to(button(page, "Stop"))
        await expect(page.locator(".ending")).to_have_text("Stopped")
        await expect(page.get_by_label("Message")).to_be_focused()
        await expect(page.get_by_label("Message")).to_have_value("")
        await expect(page.locator("#sessions [aria-current] .id")).to_have_text("hello")
        await tab_to(button(page, "Edit"))
        await page.keyboard.type(" again\n")
        await expect(page.locator(".agent")).to_have_text(["You said hello again."])
        await tab_to(button(page, "Stop"))
        await expect(page.locator(".ending")).to_have_text("Stopped")
        await tab_to(button(page, "Previous branch"))
        await expect(page.locator(".user")).to_have_text("hello")
        await tab_to(button(page, "Rename or delete"))
        for key in ("Tab", "Enter"):
            await page.keyboard.press(key)
        await page.keyboard.type("By keys\n")
        await expect(page.locator("#title")).to_have_text("By keys")
    finally:
        worker.stop()
        await serving


async def test_turn_shows_markdown_a_folded_thought_a_diff_and_the_plan(relay, context, session):
    diff = {"type": "diff", "path": "a.txt", "oldText": "same\nold\n", "newText": "same\nnew\n"}
    append(
        relay,
        session,
        prompt("Fix *it*"),
        update("agent_thought_chunk", content=text("Let me **see**")),
        update(
            "plan",
            entries=[{"content": "Look", "status": "completed"}, {"content": "Fix", "status": "pending"}],
        ),
        update("tool_call", toolCallId="t", title="Edit a.txt", status="in_progress"),
        chunk("| a |\n|---|\n| `b` &amp; c |\n\n[docs](https://example.com/)"),
    )
    page = await view(context, relay, session)
    await expect(page.locator(".user")).to_have_text("Fix *it*")
    await expect(page.locator(".agent td")).to_have_text("b & c")
    await expect(page.get_by_role("link", name="docs")).to_have_attribute("href", "https://example.com/")
    await expect(page.locator("#plan .progress")).to_have_text("1 of 2 done")
    await expect(page.locator(".thought strong")).to_have_count(0)
    await page.get_by_text("Thinking").click()
    await expect(page.locator(".thought strong")).to_have_text("see")
    await expect(page.locator(".tool .status")).to_have_text("Running")
    append(relay, session, update("tool_call_update", toolCallId="t", status="completed", content=[diff]))
    await expect(page.locator(".tool .status")).to_have_text("Done")
    await expect(page.locator(".diff :is(del, ins)")).to_have_text(["-old", "+new"])


async def test_markdown_that_streams_ends_up_as_if_it_had_come_whole(relay, context):
    page = await visit(context, relay.url)
    differing = await page.evaluate(
        r"""async () => {
          const { Markdown, markdown } = await import("./viewer/markdown.js");
          const pieces = ["word ", "\n", "\n\n", "\n\n", "\r\n\r\n", "- a", "1. b", "2", "    c", "  d",
            "```", "> e", "# f", "---", "===", "| g | h |", "|-|-|", "**", "`", "[r]",
            "\n\n[r]: https://example.com", " 'title'", "<i>"];
          let seed = 5;
          const random = (bound) => (seed = (seed * 48271) % 2147483647) % bound;
          for (let round = 0; round < 200; round++) {
            const kinds = round ? pieces.length : 8; // the first is long, and has no open fence to swallow it
            const text = Array.from({ length: round ? 40 : 5000 }, () => pieces[random(kinds)]).join("");
            const streamed = new Markdown();
            for (let end = 0; end < text.length; end += 1 + random(6)) streamed.show(text.slice(0, end));
            if (!streamed.show(text).isEqualNode(markdown(text))) return text;
          }
        }"""
    )
    assert differing is None


def of_child(frame):
    return frame | {"params": frame["params"] | {"_meta": {"relay": {"child": True}}}}


def frames_holding(value):
    """A frame of each kind that the viewer draws, with `value(name)` in every field."""
    blocks = [
        {"type": "image", "mimeType": value("mime"), "data": value("data"), "uri": value("image-uri")},
        {"type": "resource_link", "uri": value("uri"), "name": value("link")},
        {"type": "resource", "resource": {"uri": value("resource"), "text": value("resource-text")}},
        {"type": value("block")},
    ]
    content = [
        {"type": "content", "content": text(value("result"))},
        {"type": "diff", "path": value("path"), "oldText": value("old"), "newText": value("new")},
        {"type": "diff", "changes": [{"path": value("v2-path")}], "patch": {"text": value("patch")}},
    ]
    names = ("title", "kind", "status", "rawInput", "rawOutput")
    tool = update(
        "tool_call",
        toolCallId="t",
        content=content,
        locations=[{"path": value("place"), "line": value("line")}],
    )
    tool["params"]["update"] |= {name: value(name) for name in names}
    choice = {"title": value("field"), "description": value("help"), "enum": [value("choice")]}
    return [
        prompt(value("prompt")),
        ending(value("stop")),
        prompt("again"),
        {
            "jsonrpc": "2.0",
            "id": 1,
            "error": {"message": value("error"), "data": {"reason": value("reason")}},
        },
        prompt("and again"),
        update("session_info_update", title=value("session")),
        update("agent_thought_chunk", content=text(value("thought"))),
        update("agent_message_chunk", content=text(value("message"))),
        *(update("agent_message_chunk", content=block) for block in blocks),
        tool,
        update("plan", entries=[{"content": value("step"), "status": value("step")}]),
        update("notice", severity="warning", title=value("notice"), description=value("notice-text")),
        update("novelty", detail=value("novelty")),
        of_child(update("plan", entries=value("child-plan"))),
        of_child(update("agent_message_chunk", content=text(value("child")))),
        request(
            "session/request_permission",
            1,
            toolCall={"title": value("ask")},
            options=[{"name": value("option")}],
        ),
        request(
            "session/request_permission",
            2,
            title=value("v2-ask"),
            description=value("why"),
            options=value("ask"),
        ),
        request("elicitation/create", 3, message=value("question"), url=value("url")),
        request("elicitation/create", 4, requestedSchema={"properties": {"a": choice, "b": value("field")}}),
        request("novel/request", 5, detail=value("request")),
    ]


async def unfold_all(page):
    await page.evaluate(
        """() => Promise.all([...document.querySelectorAll("details:not([open])")].map((node) =>
          new Promise((done) => { node.addEventListener("toggle", done); node.open = true; })))"""
    )


async def test_markup_in_every_field_is_shown_as_text(relay, context, session):
    planted = []

    def markup(name):
        planted.append(f"<img src=x onerror=alert(1) class=planted><script>{name}</script>")
        return planted[-1]

    session += "<img>"
    links = "[a](javascript:alert(1)) [b](data:text/html,x) [c](/v1/sessions) ![d](http://127.0.0.1:1/d.png)"
    append(relay, session, *frames_holding(markup), update(markup("update")), request(markup("method"), 6))
    append(relay, session, chunk(links))
    asked = []
    context.on("request", lambda request: asked.append(request.url))
    page = await view(context, relay, session)
    await unfold_all(page)
    shown = await page.locator("main").text_content()
    assert [each for each in planted if each not in shown] == []
    await expect(page.locator("#sessions [aria-current] .id")).to_contain_text("<script>session</script>")
    assert await page.locator(".planted, body script, #items img, #sessions img, #wire img").count() == 0
    assert await page.locator("#items a").evaluate_all("(all) => all.map((a) => a.href)") == [
        "http://127.0.0.1:1/d.png"
    ]
    assert [url for url in asked if not re.match(rf"{relay.url}/(\?|viewer/|client\.js|v1/)", url)] == []


async def test_fields_of_the_wrong_type_do_not_stop_the_page(relay, context, session):
    page = await visit(context, f"{relay.url}/?session={session}")
    await expect(page.locator("#activity")).to_contain_text("does not exist yet")
    for number, junk in enumerate([None, 7, [None, [], 1], {"toString": 1}, "constructor", True]):
        append(relay, session, *frames_holding(lambda name, junk=junk: junk), chunk(f"Round {number}"))
        await expect(page.locator(".agent").last).to_have_text(f"Round {number}")
        await unfold_all(page)
        append(relay, session, ending())


@transcripts.each()
async def test_real_agents_sessions_are_drawn(relay, context, session, transcript):
    append(relay, session, *transcripts.frames(transcript), chunk(" The very end."))
    page = await view(context, relay, session)
    await unfold_all(page)
    await expect(page.locator(".agent").last).to_contain_text("The very end.")


async def test_question_is_answered_with_a_form(relay, context, session):
    fields = {
        "colour": {
            "type": "string",
            "oneOf": [{"const": "r", "title": "Red"}, {"const": "g", "title": "Green"}],
        },
        "count": {"type": "integer"},
        "sure": {"type": "boolean", "default": True},
        "note": {"type": "string"},
    }
    question = request("elicitation/create", "q", message="Which?", requestedSchema={"properties": fields})
    append(relay, session, prompt("Go"), question)
    page = await view(context, relay, session)
    await page.get_by_label("colour").select_option("Green")
    await page.get_by_label("count").fill("3")
    await button(page, "Answer").click()
    await expect(page.locator(".outcome")).to_have_text("Answered")
    answer = {"action": "accept", "content": {"colour": "g", "count": 3, "sure": True}}
    assert frames_of(read(relay, session))[-1]["result"] == answer


async def test_v2_request_shows_its_command_and_folder(relay, context, session):
    append(relay, session, prompt("Go"), request("session/request_permission", 1, **command("rm -r build")))
    page = await view(context, relay, session)
    await expect(page.locator(".request pre")).to_have_text("rm -r build")
    await expect(page.locator(".request .places")).to_have_text("/repo")


async def test_form_checks_its_limits_and_shows_the_answer(relay, context, session):
    fields = {
        "count": {"type": "integer", "minimum": 1.5, "maximum": 5},
        "code": {"type": "string", "title": "Short code", "minLength": 2, "maxLength": 3, "pattern": "^a"},
        "mail": {"type": "string", "format": "email"},
        "tags": {
            "type": "array",
            "maxItems": 1,
            "items": {"anyOf": [{"const": t, "title": t * 2} for t in "xy"]},
        },
    }
    append(
        relay, session, prompt("Go"), request("elicitation/create", 1, requestedSchema={"properties": fields})
    )
    page = await view(context, relay, session)
    tries = {
        "count": ["1", "6", "2.5", "2"],
        "Short code": ["a", "abcd", "ba", "a😀😀"],
        "mail": ["a", "a@b.c"],
    }
    for label, (*bad, good) in tries.items():
        for value in bad:
            await page.get_by_label(label).fill(value)
            await expect(page.locator(".request form:invalid")).to_be_visible()
        await page.get_by_label(label).fill(good)
        await expect(page.locator(".request form:valid")).to_be_visible()
    await page.get_by_label("tags").select_option(["xx", "yy"])
    await button(page, "Answer").click()
    await expect(page.get_by_label("tags")).to_be_focused()  # the browser points to what is wrong
    await page.get_by_label("tags").select_option(["yy"])
    await button(page, "Answer").click()
    await expect(page.locator(".request dt")).to_have_text(["count", "Short code", "mail", "tags"])
    await expect(page.locator(".request dd")).to_have_text(["2", "a😀😀", "a@b.c", "yy"])


async def test_request_shows_the_tool_that_it_names_and_stays_in_view(relay, context, session):
    tool = update("tool_call", toolCallId="t", title="Run it", rawInput={"command": "make clean"})
    others = [update("tool_call", toolCallId=f"t{number}", status="completed") for number in range(350)]
    append(relay, session, prompt("Go"), tool, ask(), *others)
    page = await view(context, relay, session)
    await expect(page.locator(".request .title")).to_have_text("Run it")
    await expect(page.locator(".request pre")).to_contain_text("make clean")
    await page.locator("#scroller").press("Home")
    await expect(button(page, "Load earlier turns")).to_be_in_viewport()
    await expect(button(page, "Allow")).to_be_in_viewport(ratio=1)
    await button(page, "Allow").click()
    await button(page, "Load earlier turns").click()
    await expect(page.locator("#items .request header")).to_have_text("PermissionRun itAllow")


async def test_tools_of_a_page_show_their_results_and_no_message_of_the_user(relay, context, session):
    def results(*given, said=()):
        frame = prompt(*said)
        frame["params"]["prompt"][:0] = [each.as_block() for each in given]
        return frame

    calls = [update("tool_call", toolCallId=name, title=name) for name in ("locate", "photo", "ring")]
    append(relay, session, prompt("Where am I?"), *calls, ending())
    page = await view(context, relay, session)
    statuses = page.locator(".tool .status")
    await expect(statuses).to_have_text(["Waiting for the page"] * 3)
    await expect(page.locator("#no-pool")).to_be_visible()
    append(relay, session, results(ToolResult("1", "locate", "Oban")), chunk("In Oban."), ending())
    append(relay, session, results(ToolResult("2", "photo", "", "No camera"), said=["Thanks"]), ending())
    for is_reloaded in (False, True):
        await expect(statuses).to_have_text(["Done", "Failed", "Unfinished"])
        await expect(page.locator(".user")).to_have_text(["Where am I?", "Thanks"])
        await expect(page.locator(".page-results summary")).to_have_text("The page sent 1 tool result")
        await expect(button(page, "Edit")).to_have_count(2)
        await unfold_all(page)
        await expect(page.locator(".tool pre")).to_have_text(["Oban", "No camera"])
        if not is_reloaded:
            await page.reload()


async def test_rejected_edit_of_the_demo_is_neither_failed_nor_done(relay, redis, context, monkeypatch):
    monkeypatch.setattr(demo, "_WORD_SECONDS", 0)
    monkeypatch.setattr(demo, "_TOOL_SECONDS", 0)
    async with working(redis, pool := new_pool(), demo.answer):
        page = await visit(context, f"{relay.url}/?agent={pool}")
        await send(page, "Go")
        await button(page, "Reject").click()
        await expect(page.locator(".ending")).to_have_count(1)
    await expect(page.locator("#items > .tool .status")).to_have_text(["Done", "Rejected"])
    await expect(page.locator("#plan .progress")).to_have_text("2 of 3 done")
    await expect(page.locator("#no-pool")).to_be_hidden()


async def test_plan_of_a_stopped_turn_is_not_in_progress(relay, context, session):
    append(
        relay, session, prompt("Go"), update("plan", entries=[{"content": "Look", "status": "in_progress"}])
    )
    page = await view(context, relay, session)
    await expect(page.locator("#plan .preview")).to_have_text("Look")
    append(relay, session, ending("cancelled"))
    await expect(page.locator("#plan li")).to_have_attribute("data-status", "unfinished")
    append(relay, session, prompt("Something else"))
    await expect(page.locator(".user")).to_have_count(2)
    for _ in range(2):
        await expect(page.locator("#plan li")).to_have_attribute("data-status", "unfinished")
        await expect(page.locator("#plan .preview")).to_be_empty()
        await page.reload()


async def test_tool_output_loses_its_fences_and_is_otherwise_left_alone(relay, context, session):
    outputs = ["```sh\n# ls *.py\n```", "# total *2*\n~~~~\n  a", "_a_\n````\n```\n````\nb"]
    content = [{"type": "content", "content": text(each)} for each in outputs]
    append(relay, session, update("tool_call", toolCallId="t", content=content))
    page = await view(context, relay, session)
    await unfold_all(page)
    assert await page.locator(".tool pre").all_text_contents() == ["# ls *.py", outputs[1], "_a_", "```", "b"]


@pytest.mark.parametrize("prompted", [True, False])
async def test_long_session_opens_on_its_last_turns_and_loads_the_rest(relay, context, session, prompted):
    said = [f"turn {number}" for number in range(30)]  # so the oldest page is full
    for number in range(30):
        append(relay, session, *[prompt("Go")] * prompted, chunk("turn "), chunk(number), ending())
    page = await view(context, relay, session)
    await expect(page.locator(".agent")).to_have_text(said[20:])
    await expect(page.get_by_text("turn 29", exact=True)).to_be_in_viewport()
    for first, kept in ((10, 20), (0, 10)):
        await button(page, "Load earlier turns").click()
        await expect(page.locator(".agent")).to_have_text(said[first:])
        await expect(page.get_by_text(said[kept], exact=True)).to_be_in_viewport()
    await expect(button(page, "Load earlier turns")).to_be_hidden()


async def test_reader_who_scrolls_up_is_left_there(relay, context, session):
    append(relay, session, chunk("first\n\n" + "line\n\n" * 500))
    page = await view(context, relay, session)
    await page.locator("#scroller").press("Home")
    await expect(page.get_by_text("first", exact=True)).to_be_in_viewport()
    append(relay, session, chunk("line\n\n" * 50 + "last"))
    await expect(page.get_by_text("last", exact=True)).to_be_attached()
    await expect(page.get_by_text("first", exact=True)).to_be_in_viewport()
    await button(page, "Jump to the latest").click()
    await expect(page.get_by_text("last", exact=True)).to_be_in_viewport()


async def test_raw_stream_shows_fields_heartbeats_and_a_cut_that_resumes(strict_relay, context, session):
    append(strict_relay, session, chunk("history"), ending())
    page = await view(context, strict_relay, session, token_for(session))
    await expect(page.get_by_text("frames that arrive from now on")).to_be_visible()
    offset = append(strict_relay, session, chunk("before"), ending())["offset"]
    await expect(page.locator("#wire-empty")).to_be_hidden()
    rows = page.locator("#wire-rows")
    for part in (
        "GET turns: 1 turn",
        "retry: ",
        f"id: {offset}",
        '"text":"before"',
        "event: live",
        ": heartbeat",
    ):
        await expect(rows).to_contain_text(part)
    await button(page, "Cut connection").click()
    append(strict_relay, session, chunk("after"), ending())
    await expect(rows).to_contain_text("Disconnected: the connection was cut")
    await expect(rows).to_contain_text(f"Last-Event-ID: {offset}")
    await expect(page.locator(".agent")).to_have_text(["history", "before", "after"])


async def test_gap_lost_worker_and_deletion_are_plain_to_see(strict_relay, context, session):
    for _ in range(4):
        append(strict_relay, session, *map(chunk, range(100)))
    append(strict_relay, session, update("tool_call", toolCallId="t", status="in_progress"))
    page = await view(context, strict_relay, session, token_for(session))
    await expect(page.locator(".notice").first).to_contain_text("Part of this session is missing")
    await expect(page.locator(".notice").last).to_contain_text("Worker lost")
    await expect(page.locator(".tool .status")).to_have_text("Unfinished")
    strict_relay.http.delete(f"/v1/sessions/{session}").raise_for_status()
    await expect(page.locator("#connection")).to_have_text("Deleted")
    await expect(page.get_by_label("Message")).to_be_hidden()


async def test_reset_replaces_the_conversation_and_says_so(relay, redis, context, session):
    append(relay, session, chunk("old"), ending())
    page = await view(context, relay, session)
    await context.set_offline(True)
    make_anew(relay, redis, session, chunk("new"), ending())
    await context.set_offline(False)
    await expect(page.locator(".agent")).to_have_text(["new"])
    await expect(page.locator("#banner")).to_contain_text("no longer matched this page")
    append(relay, session, prompt("On we go"))
    await expect(page.locator("#banner")).to_be_empty()


async def test_hidden_tab_gives_up_its_connection_and_catches_up_later(relay, context, session):
    turn = """(hidden) => {
      Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
      document.dispatchEvent(new Event("visibilitychange"));
    }"""
    append(relay, session, chunk("one "))
    await context.clock.install()
    page = await view(context, relay, session)
    async with page.expect_event("requestfailed", lambda request: "/events" in request.url):
        await page.evaluate(turn, True)
        await context.clock.fast_forward(11_000)
    append(relay, session, chunk("two"))
    await page.evaluate(turn, False)
    await expect(page.locator(".agent")).to_have_text("one two")


async def test_viewer_asks_for_a_token_and_offers_only_what_it_allows(stack, redis, relay, context, session):
    append(relay, session, prompt("Go"), ask())
    append(relay, f"other-{session}", chunk("private"))
    strict_relay = stack.relay(redis, jwt_secret=SECRET)
    page = await visit(context, f"{strict_relay.url}/?session={session}")
    await enter_token(page, "nonsense")
    await expect(page.get_by_role("dialog")).to_contain_text("it is malformed")
    await enter_token(page, token_for(session, scope="read"))
    await expect(page.locator("#sessions .id")).to_have_text(["Go"])
    await expect(page.locator(".request")).to_contain_text("Waiting for an answer")
    for control in ("#composer", "#new", ".request button"):
        await expect(page.locator(control)).to_be_hidden()

    await button(page, "Change token").click()
    await enter_token(page, token_for(session))
    await expect(button(page, "Allow")).to_be_visible()
    await expect(button(page, "Stop")).to_be_visible()
    await expect(page.locator("#new")).to_be_hidden()

    page = await visit(context, f"{strict_relay.url}/")
    await page.goto(f"{strict_relay.url}/#token={token_for(session + ':*', agents=['mine'])}")
    await expect(page.get_by_label("Agent")).to_have_value("mine")
    assert "token" not in page.url
    await page.get_by_label("Message").fill("Hello")
    await button(page, "Send").click()
    await expect(page.locator("#subtitle")).to_have_text(re.compile(f"{session}:chat-.* · mine"))


async def test_prompt_that_is_refused_stays_in_the_box_even_over_a_reload(relay, context, session):
    append(relay, session, chunk("Hi"), ending())
    page = await view(context, relay, session)
    await page.route("**/prompt", lambda route: route.fulfill(status=413))
    await page.get_by_label("Message").fill("Precious words")
    await button(page, "Send").click()
    await expect(page.locator("#problem")).to_contain_text("413")
    await page.get_by_label("Message").fill("Precious words!")
    await expect(page.locator("#problem")).to_be_empty()
    await page.unroute("**/prompt")
    await page.reload()
    await button(page, "Send").click()
    await expect(page.locator(".user")).to_have_text("Precious words!")


async def test_phone_in_the_dark_has_a_menu_and_nothing_sticks_out(relay, browser, session):
    append(relay, session, *frames_holding(lambda name: name * 40))
    async with visitor(browser, viewport=PHONE, color_scheme="dark") as context:
        page = await visit(context, relay.url)
        await button(page, "Sessions").click()
        await page.get_by_title(session, exact=True).click()
        await expect(page.locator("#connection")).to_have_text("Live")
        await expect(page.locator("#sidebar")).to_be_hidden()
        await unfold_all(page)
        await button(page, "Stream").click()
        await page.get_by_label("Message").fill("More")
        for name in ("Interrupt", "Stop", "Queue", "Rename or delete", "Cut connection"):
            await expect(button(page, name)).to_be_in_viewport(ratio=1)
        for selector in ("body", "#scroller", "#dock"):
            assert await page.locator(selector).evaluate("(node) => node.scrollWidth") <= PHONE["width"]
        colour = await page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert max(map(int, re.findall(r"\d+", colour))) < 64


async def test_files_have_a_strict_policy_and_are_revalidated(relay):
    page = relay.http.get("/")
    policy = page.headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'self'") and "unsafe" not in policy
    assert relay.http.get("/", headers={"If-None-Match": f"W/{page.headers['ETag']}"}).status_code == 304
    assert "Permission is hereby granted" in relay.http.get("/viewer/vendor/markdown-it.LICENSE.txt").text
    for path in ("/viewer/missing.js", "/viewer/%2e%2e", "/viewer/..%2fclient.js"):
        assert relay.http.get(path).status_code == 404


async def test_no_viewer_leaves_only_the_client(stack, redis):
    relay = stack.relay(redis, no_viewer=True)
    paths = ("/", "/viewer/main.js", "/viewer/vendor/diff.js", "/client.js")
    assert [relay.http.get(path).status_code for path in paths] == [404, 404, 404, 200]
