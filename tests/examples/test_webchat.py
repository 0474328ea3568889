"""examples/webchat, started with `make example` and used in a real browser."""

import asyncio
import base64
import contextlib
import json
import re
import signal
import sys
import time
import uuid
from pathlib import Path
from urllib.parse import urljoin

import httpx
import psutil
import pytest
import pytest_asyncio
from playwright.async_api import expect

from tests.harness.browser import chromium, visit, visitor
from tests.harness.model_server import DONE, KEY, ModelServer, call, delta, error, saying
from tests.harness.processes import Process, Stack, accepts, free_port, is_gone
from tests.harness.tools import ROOT, missing, need
from tests.harness.waiting import eventually, wait_until

pytestmark = pytest.mark.asyncio(loop_scope="module")

FOLDER = ROOT / "examples/webchat"
PROMPTS_PER_MINUTE = 8
NOT_FINISHED = "This answer was not finished."
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
HIDE = """(hidden) => {
  Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
  document.dispatchEvent(new Event("visibilitychange"));
}"""


class Example(Process):
    """The README's command, on ports and data of its own, and with the Python that runs the tests."""

    def __init__(self, folder, **model):
        [command, *_] = re.findall(r"```sh\n(.*?)```", (FOLDER / "README.md").read_text(), re.DOTALL)
        program, *words = command.split()
        self.port, self.route_port, relay_port = free_port(), free_port(), free_port()
        self.url, self.relay_url = f"http://127.0.0.1:{self.port}", f"http://127.0.0.1:{relay_port}"
        words += ["--assume-old=.venv/installed", f"BIN={Path(sys.executable).parent}"]
        env = {"PORT": str(self.port), "RELAY_LISTEN_PORT": str(relay_port), "RELAY_DATA_DIR": str(folder)}
        env |= {"ROUTE_PORT": str(self.route_port), "RELAY_MAX_PROMPTS_PER_MINUTE": str(PROMPTS_PER_MINUTE)}
        env |= {"MAKEFLAGS": "", "MODEL_URL": "", "MODEL_NAME": "", "MODEL_API_KEY": ""} | model
        super().__init__([need(program), *words], folder, env, ROOT)
        self._starts = 0

    def start(self):
        super().start()
        self._starts += 1
        self.wait_for(lambda: self.output().count(f"Open {self.url}") == self._starts, "the example to start")
        return self

    def family(self):
        make = psutil.Process(self.pid)
        return [make, *make.children(recursive=True)]

    def kill(self):
        """All at once, Redis included."""
        if self.popen.poll() is None:
            self._signal(family := self.family(), signal.SIGKILL, family)

    def press_ctrl_c(self):
        make, *_ = family = self.family()
        self._signal([make, *make.children()], signal.SIGINT, family)

    def _signal(self, targets, number, family):
        for process in targets:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        wait_until(lambda: all(is_gone(process.pid) for process in family), "every process to end")
        self.popen.wait()


@pytest.fixture(scope="module")
def example():
    need("npm")
    if not (FOLDER / "node_modules/.installed").exists():
        missing("the example's node_modules")
    with Stack() as stack:
        yield (example := stack.add(Example(stack.folder())))
        assert "Traceback" not in example.output(), example.output()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="module")
async def device(browser, example):
    """Logs in with a browser profile of its own, as the test's user unless it is given another."""
    user = new_user()
    async with contextlib.AsyncExitStack() as stack:

        async def open_device(name=user, at=None, clock=False):
            context = await stack.enter_async_context(visitor(browser))
            if clock:
                await context.clock.install()
            await log_in(page := await visit(context, at or example.url), name)
            return page

        yield open_device


def new_user():
    return f"u{uuid.uuid4().hex[:8]}"


async def log_in(page, name):
    await page.get_by_label("Name").fill(name)
    await button(page, "Log in").click()
    await expect(box(page)).to_be_visible()


async def authorization(page):
    user = await page.locator("#app").get_attribute("data-user")
    token = await page.request.post(urljoin(page.url, f"/token?user={user}"))
    return {"Authorization": f"Bearer {await token.text()}"}


@contextlib.asynccontextmanager
async def outage(page, example):
    """No new request of the page reaches the relay."""
    await page.route(f"{example.relay_url}/**", lambda route: route.abort())
    yield
    await page.unroute_all(behavior="wait")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_label("Message")


async def attach(page, *files):
    """Each file is a name, a media type and the content. They are attached in that order."""
    for name, media_type, content in files:
        async with page.expect_file_chooser() as opened:
            await button(page, "Attach").click()
        await (await opened.value).set_files({"name": name, "mimeType": media_type, "buffer": content})
        await expect(button(page, f"Remove {name}")).to_be_visible()


async def new_chat(page):
    await page.get_by_role("link", name="New chat").click()
    await expect(page.get_by_role("heading")).to_be_visible()


def titles(page):
    return page.get_by_role("navigation").get_by_role("link")


async def send(page, text):
    await box(page).fill(text)
    await button(page, "Send").click()


async def shows(page, *texts):
    """Those messages, and no turn that still runs."""
    await expect(page.locator("article p")).to_have_text(list(texts))
    await expect(page.get_by_role("button", name="Stop")).to_be_hidden()


def exchange(number, text):
    return text, f"Message {number} of this chat says: {text}"


async def counted(page, beyond=0):
    """How far the answer has counted, once that is beyond a number. None may be missing or repeated."""
    await expect(answer := page.locator(".assistant p")).to_contain_text(f" {beyond + 2} ")
    numbers = (await answer.text_content()).split()
    assert numbers == [str(number + 1) for number in range(len(numbers))]
    return len(numbers)


async def stop(page, *others):
    await button(page, "Stop").click()
    for each in (page, *others):
        await expect(each.get_by_text(NOT_FINISHED)).to_be_visible()
        await expect(button(each, "Stop")).to_be_hidden()


async def test_sidebar_has_each_chat_by_its_title_on_every_device(device):
    laptop, phone = await device(), await device()
    await send(laptop, "<b>Tea</b>")
    await shows(laptop, *exchange(1, "<b>Tea</b>"))
    await new_chat(laptop)
    await send(laptop, "Coffee")
    for page in (laptop, phone):
        await expect(titles(page)).to_have_text(["Coffee", "<b>Tea</b>"])
    await titles(phone).last.click()
    await shows(phone, *exchange(1, "<b>Tea</b>"))


async def test_double_click_on_the_first_send_makes_one_chat_and_one_turn(device):
    page = await device()
    await box(page).fill("Hello")
    await button(page, "Send").dblclick()
    await shows(page, *exchange(1, "Hello"))
    await box(page).fill("Count to 1000")
    await button(page, "Send").click()
    await expect(button(page, "Stop")).to_be_visible()
    await page.mouse.down(click_count=2)  # a slow second click does not land on Stop
    await page.mouse.up(click_count=2)
    await expect(box(page)).to_have_value("")
    await page.reload()
    await expect(titles(page)).to_have_text(["Hello"])
    await expect(page.locator(".user p")).to_have_text(["Hello", "Count to 1000"])
    await stop(page)


async def test_answer_resumes_after_a_reload_and_stops_on_every_device(device):
    laptop = await device()
    phone = await device(at=laptop.url)
    await send(laptop, "Count to 1000")
    before = await counted(laptop)
    await laptop.reload()
    await counted(phone, await counted(laptop, before))
    await stop(phone, laptop)
    assert await counted(laptop) == await counted(phone) < 1000


async def test_edit_replaces_a_message_and_what_came_after_it(device):
    tab = await device()
    other = await visit(tab.context, tab.url)
    said = []
    for number, text in enumerate(["One", "Two", "Three"], 1):
        await send(tab, text)
        await shows(tab, *(said := [*said, *exchange(number, text)]))
    await box(tab).fill("A draft")
    await button(tab, "Edit").nth(1).click()
    await expect(box(tab)).to_have_value("Two")
    await send(tab, "Four")
    await shows(other, *(edited := [*exchange(1, "One"), *exchange(2, "Four")]))
    await shows(tab, *edited)
    await tab.reload()
    await shows(tab, *edited)
    await expect(box(tab)).to_have_value("A draft")


async def test_edit_that_another_window_outdated_keeps_its_text(device):
    tab = await device()
    other = await visit(tab.context, tab.url)
    await send(tab, "One")
    await shows(tab, *exchange(1, "One"))
    await send(tab, "Two")
    for page in (tab, other):
        await shows(page, *exchange(1, "One"), *exchange(2, "Two"))
    await button(tab, "Edit").last.click()
    await box(tab).fill("Two, at length")
    await button(other, "Edit").first.click()
    await send(other, "Uno")
    await shows(tab, *exchange(1, "Uno"))
    await expect(tab.get_by_role("alert")).to_contain_text("will be sent as a new message")
    await button(tab, "Send").click()
    await shows(tab, *exchange(1, "Uno"), *exchange(2, "Two, at length"))


async def test_draft_stays_with_its_chat_through_a_reload(device):
    page = await device()
    await box(page).fill("Dear shop,\nmy kettle")
    await attach(page, ("notes.txt", "text/plain", b"leaks"))
    await page.reload()
    await expect(box(page)).to_have_value("Dear shop,\nmy kettle")
    await new_chat(page)
    await expect(box(page)).to_have_value("")
    await page.go_back()
    await button(page, "Send").click()
    await expect(page.locator(".assistant p")).to_contain_text("leaks Dear shop, my kettle")
    await page.reload()
    await expect(page.locator(".user p")).to_have_text("Dear shop, my kettle")
    await expect(box(page)).to_have_value("")


async def test_message_sent_in_an_outage_is_kept_when_the_user_switches_chats(example, device):
    page = await device()
    await send(page, "Tea")
    await shows(page, *exchange(1, "Tea"))
    async with outage(page, example):
        await send(page, "With milk")
        await page.get_by_role("link", name="New chat").click()
        await shows(page)
        await send(page, "Coffee")
        await page.get_by_role("link", name="Tea").click()
        await expect(box(page)).to_have_value("With milk")
    await page.get_by_role("link", name="Draft: Coffee").click()
    await expect(box(page)).to_have_value("Coffee")
    await button(page, "Send").click()
    await shows(page, *exchange(1, "Coffee"))
    await page.get_by_role("link", name="Tea").click()
    await shows(page, *exchange(1, "Tea"))
    await expect(box(page)).to_have_value("With milk")


async def test_stop_in_an_outage_says_why_not_or_gives_up_sending(example, device):
    page = await device()
    async with outage(page, example):
        await send(page, "Count to 1000")
        await button(page, "Stop").click()
        await shows(page)
        await expect(box(page)).to_be_editable()
        await expect(box(page)).to_have_value("Count to 1000")
    await button(page, "Send").click()
    await counted(page)
    async with outage(page, example):
        await button(page, "Stop").click()
        alert = page.get_by_role("alert")
        await expect(alert).to_have_text("The answer was not stopped. The server cannot be reached.")
    await stop(page)
    await expect(alert).to_be_hidden()


async def test_stop_does_not_overtake_its_message_on_a_slow_link(device):
    page, held = await device(clock=True), asyncio.Queue()
    await page.clock.pause_at(time.time() + 60)
    await page.route(lambda url: "/webchat?" in url, held.put)
    await send(page, "Count to 1000")
    await button(page, "Stop").click()
    await expect(button(page, "Stopping…")).to_be_visible()
    await (await held.get()).continue_()
    await expect(page.get_by_role("button", name="Stop")).to_be_hidden()
    await expect(page.locator(".user p")).to_have_text("Count to 1000")
    await expect(box(page)).to_have_value("")


async def test_stop_works_with_three_windows_open(device):
    """A browser opens six connections to the relay. Two streams for each window would take them all."""
    first = await device()
    second, third = [await visit(first.context, first.url) for _ in range(2)]
    await send(first, "Count to 1000")
    for page in (first, second, third):
        await counted(page)
    await stop(third, first, second)

    await first.close()  # It has followed the list for all three.
    await new_chat(second)
    await send(second, "Hello")
    await expect(titles(third)).to_have_text(["Hello", "Count to 1000"])


async def test_hidden_tab_leaves_the_connections_to_others_and_catches_up(device):
    hidden = await device()
    await expect(hidden.get_by_role("heading")).to_be_visible()
    await hidden.evaluate(HIDE, True)
    requests = []
    hidden.on("request", lambda request: requests.append(request.url))
    shown = await visit(hidden.context, hidden.url)
    await send(shown, "Hello")
    await shows(shown, *exchange(1, "Hello"))
    await expect(titles(shown)).to_have_text(["Hello"])
    assert not [url for url in requests if "/ai-sdk/" in url]
    await hidden.evaluate(HIDE, False)
    await shows(hidden, *exchange(1, "Hello"))
    await expect(titles(hidden)).to_have_text(["Hello"])


async def test_search_finds_the_users_own_chats(device):
    page, stranger = await device(), await device(new_user())
    await send(stranger, "My tram")
    await shows(stranger, *exchange(1, "My tram"))
    await send(page, "Lisbon")
    await shows(page, *exchange(1, "Lisbon"))
    await send(page, "<i>Trams</i>")
    await shows(page, *(trip := [*exchange(1, "Lisbon"), *exchange(2, "<i>Trams</i>")]))
    await new_chat(page)
    await send(page, "Oslo")
    await expect(titles(page)).to_have_count(2)

    await page.get_by_label("Search").fill("tram")
    await expect(titles(page)).to_have_text([re.compile("^Lisbon.*<i>Trams</i>")])
    await titles(page).click()
    await shows(page, *trip)
    await page.get_by_label("Search").fill("ferry")
    await expect(page.get_by_role("navigation")).to_have_text("No chat has these words.")
    await page.get_by_label("Search").fill("")
    await expect(titles(page)).to_have_text(["Oslo", "Lisbon"])


async def test_attachments_reach_the_route_and_open_on_another_device(device):
    laptop = await device()
    await attach(
        laptop,
        ("dot.png", "image/png", base64.b64decode(PIXEL)),
        ("wrong.txt", "text/plain", b"No"),
        ("list.txt", "text/plain", "Crème".encode()),
    )
    await button(laptop, "Remove wrong.txt").click()
    await button(laptop, "Send").click()
    phone = await device(at=laptop.url)
    await shows(phone, "Message 1 of this chat says: [Attached: dot.png] [Attached: list.txt] Crème")
    await expect(phone.locator(".user img")).to_have_js_property("naturalWidth", 1)
    async with phone.context.expect_page() as opened:
        await button(phone, "list.txt").click()
    await expect((await opened.value).locator("body")).to_have_text("Crème")


async def test_approval_survives_a_crash_of_everything(example, device):
    tab = await device()
    other = await visit(tab.context, tab.url)
    await send(tab, "I want a refund")
    for page in (tab, other):
        await expect(button(page, "Allow")).to_be_visible()
    await asyncio.to_thread(example.kill)
    await expect(tab.get_by_role("status")).to_have_text("Reconnecting…")
    await button(tab, "Stop").click()
    await expect(tab.get_by_role("alert")).to_contain_text("The answer was not stopped.")
    await asyncio.to_thread(example.start)
    await other.reload()
    await button(other, "Allow").click()
    for page in (other, tab):
        await shows(page, "I want a refund", "I have refunded 40 EUR.")
        await expect(button(page, "Allow")).to_be_hidden()


async def test_approval_can_be_denied_or_stopped(device):
    page = await device()
    await send(page, "A refund")
    await button(page, "Deny").click()
    await shows(page, "A refund", "I made no refund.")
    await send(page, "Another refund")
    await expect(button(page, "Allow")).to_be_enabled()
    await button(page, "Stop").click()
    await expect(page.get_by_text("Not done")).to_be_visible()
    await expect(button(page, "Allow")).to_be_hidden()
    await send(page, "Thanks")
    await shows(page, "A refund", "I made no refund.", "Another refund", *exchange(3, "Thanks"))


async def test_click_answers_only_an_approval_that_has_been_on_screen(device):
    """The page's clock stands still, so a loaded machine cannot make a quick click slow."""
    page = await device(clock=True)
    await page.clock.pause_at(time.time() + 60)
    await send(page, "A refund")
    allow = button(page, "Allow")

    async def looked():
        await page.clock.run_for(1000)
        return await allow.is_enabled()

    await expect(allow).to_be_disabled()
    await eventually(looked)
    await page.evaluate(HIDE, True)
    await expect(allow).to_be_disabled()
    assert not await looked()
    await page.evaluate(HIDE, False)
    await expect(allow).to_be_disabled()
    await eventually(looked)
    await allow.dispatch_event("click", {"detail": 2})  # the second half of a slow double click
    await button(page, "Deny").click()
    await shows(page, "A refund", "I made no refund.")


async def test_page_reloaded_while_the_relay_is_down_recovers_by_itself(example, device, stack):
    page = await device(clock=True)
    await send(page, "Hello")
    await shows(page, *exchange(1, "Hello"))
    await asyncio.to_thread(example.press_ctrl_c)
    try:
        app = stack.process(
            [sys.executable, "-m", "uvicorn", "app:app", "--port", example.port],
            env={"RELAY_URL": example.relay_url, "RELAY_JWT_SECRET": "a secret that no relay has, just now"},
            cwd=FOLDER,
        )
        await asyncio.to_thread(app.wait_for, lambda: accepts(example.port))
        await page.reload()
        await expect(page.get_by_role("status")).to_have_text("Reconnecting…")
        for _ in range(20):  # five minutes, which is more than any of the client's counts of attempts
            async with page.expect_event("requestfailed"):
                await page.clock.fast_forward(15_000)
        app.kill()
    finally:
        await asyncio.to_thread(example.start)
    await page.clock.fast_forward(15_000)
    await shows(page, *exchange(1, "Hello"))
    await expect(titles(page)).to_have_text(["Hello"])
    await expect(page.get_by_role("status")).to_be_empty()
    await send(page, "Again")
    await shows(page, *exchange(1, "Hello"), *exchange(2, "Again"))


async def test_rate_limit_is_a_sentence_and_the_message_stays_in_the_box(example, device):
    page = await device(user := new_user())
    sessions, headers = f"{example.relay_url}/v1/sessions", await authorization(page)
    await page.request.post(
        sessions, data={"sessionId": f"{user}:other", "agent": "webchat"}, headers=headers
    )
    prompt = {"prompt": "Hi", "ifRunning": "queue"}
    for _ in range(PROMPTS_PER_MINUTE):
        assert (await page.request.post(f"{sessions}/{user}:other/prompt", data=prompt, headers=headers)).ok
    await send(page, "Hello")
    sentence = re.compile(r"^You have sent too many messages\. Try again in [1-9]\d? s\.$")
    await expect(page.get_by_role("alert")).to_have_text(sentence)
    await expect(box(page)).to_have_value("Hello")
    await expect(button(page, "Send")).to_be_enabled()
    await shows(page)


async def test_another_user_sees_none_of_the_chats(example, device):
    first = await device("user1")
    await send(first, "Private")
    await shows(first, *exchange(1, "Private"))
    second = await device("user12", at=first.url)
    await send(second, "Mine")
    await shows(second, *exchange(1, "Mine"))
    await first.reload()
    for page, text in ((second, "Mine"), (first, "Private")):
        await shows(page, *exchange(1, text))
        await expect(titles(page)).to_have_text([text])

    theirs = f"{example.relay_url}/v1/sessions/user1:{first.url.partition('#')[2]}"
    assert (await second.request.get(theirs, headers=await authorization(second))).status == 403
    await button(second, "Log out").click()
    await expect(button(second, "Log in")).to_be_visible()
    assert (await second.request.post(f"{example.url}/token?user=user12")).status == 401


async def test_window_of_a_user_who_was_replaced_goes_to_the_log_in(example, device):
    alice, bob = new_user(), new_user()
    hers = await device(alice)
    await expect(hers.get_by_role("heading")).to_be_visible()
    his = await visit(hers.context, f"{example.url}/login")
    await log_in(his, bob)
    await send(hers, "A secret")
    await expect(button(hers, "Log in")).to_be_visible()

    listed = await his.request.get(f"{example.relay_url}/v1/sessions", headers=await authorization(his))
    assert (await listed.json())["sessions"] == []
    await log_in(hers, alice)
    await expect(box(hers)).to_have_value("A secret")


async def test_link_opened_while_logged_out_leads_to_its_chat(device):
    page = await device(user := new_user())
    await send(page, "Hello")
    await shows(page, *exchange(1, "Hello"))
    link = page.url
    await button(page, "Log out").click()
    await expect(button(page, "Log in")).to_be_visible()
    await page.goto(link)
    await log_in(page, user)
    await shows(page, *exchange(1, "Hello"))
    assert page.url == link


async def test_route_answers_only_the_worker(example):
    body = {"messages": [{"id": "m", "role": "user", "parts": [{"type": "text", "text": "Hello"}]}]}
    async with httpx.AsyncClient(trust_env=False, verify=False) as client:
        for headers in ({}, {"Authorization": "Bearer " + "0" * 64}, {"Authorization": "Bearer undefined"}):
            url = f"http://127.0.0.1:{example.route_port}/"
            response = await client.post(url, json=body, headers=headers | {"Relay-Subject": "user1"})
            assert (response.status_code, response.text) == (401, "")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def with_model(example):
    """The address of a second example, and the mock of an OpenAI-compatible server that is its model."""
    async with ModelServer().listening() as model:
        with Stack() as stack:
            second = Example(stack.folder(), MODEL_URL=model.url, MODEL_NAME="small", MODEL_API_KEY=KEY)
            yield (await asyncio.to_thread(stack.add, second)).url, model


async def test_real_model_gets_the_files_and_the_approved_tools_result(with_model, device):
    url, model = with_model
    page = await device(at=url)
    asking = [call("refund", '{"order": 7}', id="call-1"), delta("tool_calls"), DONE]
    model.script = [asking, saying("It is on its way."), error(401, f"Wrong key {KEY}")]
    await attach(
        page,
        ("dot.png", "image/png", base64.b64decode(PIXEL)),
        ("order.json", "application/json", b'{"order": 7}'),
        ("all.zip", "application/zip", b"PK\x03\x04\x00"),
    )
    await send(page, "It broke")
    await expect(page.locator(".tool code")).to_have_text('{"order":7}')
    await button(page, "Allow").click()
    await shows(page, "It broke", "It is on its way.")
    assert (model.body["model"], model.requests[-1].headers["authorization"]) == ("small", f"Bearer {KEY}")
    _, (_, prompt), _, result = model.heard
    assert prompt == [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}},
        {"type": "text", "text": '[Attached: order.json]\n{"order": 7}'},
        {"type": "text", "text": "[Attached: all.zip, which cannot be read]"},
        {"type": "text", "text": "It broke"},
    ]
    assert result == ("tool", '{"refunded":"40 EUR"}')

    await send(page, "Thanks")
    await expect(page.get_by_role("alert")).to_have_text("The assistant could not answer. Please try again.")
    await page.reload()
    await expect(page.get_by_text(NOT_FINISHED)).to_be_visible()


async def test_stop_before_the_first_word_reaches_the_model(with_model, device):
    url, model = with_model
    page = await device(at=url)
    model.script = [[...]]
    await send(page, "Think hard")
    await eventually(lambda: not model.script)
    await stop(page)
    await eventually(model.hung_up.is_set)
    await shows(page, "Think hard")


async def test_message_cannot_make_the_route_or_the_model_fetch_an_address(with_model, device):
    url, model = with_model
    page = await device(at=url)
    address = f"{model.url}/dot.png"
    options = {"openaiCompatible": {"type": "image_url", "image_url": {"url": address}}}
    parts = [
        {"type": "file", "mediaType": "image/png", "filename": "dot.png", "url": address},
        {"type": "text", "text": "Look", "providerMetadata": options},
    ]
    await page.request.post(
        f"{await page.locator('#app').get_attribute('data-relay')}/v1/ai-sdk/webchat",
        data={"id": "links", "messages": [{"id": "m", "role": "user", "parts": parts}]},
        headers=await authorization(page),
    )
    texts = ("[Attached: dot.png, which cannot be read]", "Look")
    assert model.heard[-1] == ("user", [{"type": "text", "text": text} for text in texts])


@pytest.mark.parametrize("name", ["", "*", "user1:", "a b", "日本", "a\nb", "x" * 33])
async def test_name_that_could_cover_other_users_gets_no_token(example, name):
    async with httpx.AsyncClient(base_url=example.url, trust_env=False, verify=False) as client:
        assert (await client.post("/login", data={"name": name})).status_code == 303
        assert (await client.post("/token", params={"user": name})).status_code == 401


async def test_lock_file_pins_every_package_and_names_no_other_registry():
    packages = json.loads((FOLDER / "package-lock.json").read_text())["packages"]
    for path, package in packages.items():
        if path.startswith("node_modules/") and not package.get("link"):
            assert package["integrity"]
            assert "resolved" not in package or package["resolved"].startswith("https://registry.npmjs.org/")
