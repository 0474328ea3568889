"""Steps that tests take in the viewer."""

import asyncio

from playwright.async_api import expect

from tests.harness.browser import visit
from tests.harness.streams import chunk, ending, prompt
from tests.harness.waiting import PATIENCE, eventually

PHONE = {"width": 360, "height": 700}
PIXEL = "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"


async def view(context, relay, session, token=""):
    page = await visit(context, f"{relay.url}/?session={session}#token={token}")
    await expect(page.locator("#connection")).to_have_text("Live")
    return page


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_label("Message")


async def send(page, words):
    """Waits until the relay has taken them."""
    await box(page).fill(words)
    await box(page).press("Enter")
    await expect(box(page)).to_have_value("")


async def enter_token(page, token):
    await page.get_by_label("Token", exact=True).fill(token)
    await button(page, "Continue").click()


class Held:
    """Requests of a page that wait until the test lets them go on."""

    def __init__(self):
        self.arrived, self.released = asyncio.Event(), asyncio.Event()

    async def arrival(self):
        await asyncio.wait_for(self.arrived.wait(), PATIENCE)

    async def caused_by(self, control):
        """Clicks until that sends a request, since a click on a request that has just moved is ignored."""

        async def has_arrived():
            if not self.arrived.is_set():
                await control.evaluate("(node) => node.ariaDisabled === 'true' || node.click()")
            return self.arrived.is_set()

        await eventually(has_arrived)

    async def release(self):
        await self.arrival()
        self.released.set()


async def hold(page, url, method=None):
    held = Held()

    async def wait(route):
        if method in (None, route.request.method):
            held.arrived.set()
            await held.released.wait()
        await route.fallback()

    await page.route(url, wait)
    return held


def exchanges(*prompts):
    """The frames of a turn for each of the prompts."""
    return [frame for words in prompts for frame in (prompt(words), chunk(f"Re: {words}"), ending())]


def request(method, id, **params):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def text(words):
    return {"type": "text", "text": words}
