"""Debian's Chromium, driven by Playwright, and what its pages need: the packed client, and tokens."""

import contextlib
import subprocess
import time

import jwt
from playwright.async_api import async_playwright, expect

from tests.harness.tools import ROOT, need
from tests.harness.waiting import PATIENCE

SECRET = "a secret for tests in browsers, and nothing else"

_STAY_LOCAL = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=PATIENCE * 1000)


@contextlib.asynccontextmanager
async def chromium():
    program = need("chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=_STAY_LOCAL)
        try:
            yield browser
        finally:
            await browser.close()


@contextlib.asynccontextmanager
async def visitor(browser, **options):
    """A browser profile of its own. A script's uncaught error, or a breach of the page's policy, fails it."""
    # With no GPU, an animation keeps a core busy.
    defaults = {"viewport": {"width": 1280, "height": 800}, "reduced_motion": "reduce"}
    context = await browser.new_context(**defaults | options)
    context.set_default_timeout(PATIENCE * 1000)
    faults = []

    def note(message):
        if "Content Security Policy" in message.text or "Trusted" in message.text:
            faults.append(message.text)

    context.on("weberror", lambda fault: faults.append(fault.error.stack or fault.error.message))
    context.on("console", note)
    try:
        yield context
    finally:
        await context.close()
    assert faults == []


async def visit(context, url):
    page = await context.new_page()
    await page.goto(url)
    return page


def install_client(folder):
    """Pack the JavaScript client and install the package in `folder`, as its users do."""

    def npm(*words):
        command = [need("npm"), *map(str, words), "--silent", "--offline", "--no-update-notifier"]
        return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()

    packed = npm("pack", ROOT / "relay/server/web")
    npm("install", "--no-save", "--no-audit", "--prefix", folder, folder / packed)


def token_for(*sessions, scope="read prompt", seconds=600, **claims):
    claims |= {"exp": time.time() + seconds, "scope": scope, "sessions": sessions}
    return jwt.encode(claims, SECRET)
