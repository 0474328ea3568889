"""relay doctor"""

import asyncio
import secrets
from collections.abc import AsyncIterator

import click
from rich.console import Console
from rich.text import Text

from relay.cli.options import with_settings
from relay.cli.serve import GROUPS
from relay.cli.terminal import printable
from relay.client.http import Api, token_of
from relay.client.proxy_check import ProxyCheck
from relay.findings import Finding
from relay.protocol.names import check_name
from relay.server import checkup
from relay.server.access import tokens
from relay.settings import Settings
from relay.store import Role, Store

_COLOURS = {"ok": "green", "note": "dim", "warn": "yellow", "fail": "red"}


@click.command()
@click.option("--worker", is_flag=True, help="Check for a worker's rights, not a replica's.")
@click.option(
    "--idle",
    type=click.FloatRange(0),
    default=65,
    show_default=True,
    metavar="SECONDS",
    help="How long to leave the stream from --url idle.",
)
@click.option(
    "--session-prefix",
    default="relay-doctor-",
    metavar="TEXT",
    help="Of the test session, for the token to cover.",
)
@with_settings(*GROUPS, "client", both=True)
def doctor(settings: Settings, worker: bool, idle: float, session_prefix: str) -> None:
    """Check Redis, the bucket, the JWKS URL and the open-file limit, with a replica's settings.

    With --url it also streams a test session through that address. Exits with 1 if a check fails.
    """
    session = check_name(session_prefix + secrets.token_hex(4))
    if not asyncio.run(_run_checks(settings, "worker" if worker else "relay", session, idle)):
        raise SystemExit(1)


async def _run_checks(settings: Settings, role: Role, session: str, idle: float) -> bool:
    console, store, parts = Console(highlight=False, soft_wrap=True), Store(settings), {}
    if settings.redis or not settings.url:
        parts["Redis"] = store.doctor.check_redis(role)
        if role == "relay":
            parts["Open files"] = checkup.check_open_files(settings)
    if store.archive.url and (settings.archive or "Redis" in parts):
        parts["The archive"] = store.doctor.check_bucket(role)
    if settings.jwks_url:
        parts["The identity provider"] = checkup.check_keys(settings)
    if settings.url:
        parts["Streams"] = _check_streams(settings, session, idle)
    has_passed = True
    try:
        for title, findings in parts.items():
            console.print(title, style="bold")
            async for finding in findings:
                has_passed &= finding.level != "fail"
                console.print(
                    Text.assemble(
                        (f"  {finding.level:<6}", _COLOURS[finding.level]), printable(f"{finding}.")
                    )
                )
    finally:
        await store.close()
    return has_passed


async def _check_streams(settings: Settings, session: str, idle: float) -> AsyncIterator[Finding]:
    token = token_of(settings)
    if not token and tokens.secrets(settings):
        token = tokens.mint(settings, ("read", "publish", "admin"), [session], idle + 300, "relay-doctor")
    api = Api(settings.url, token)
    try:
        async for finding in ProxyCheck(api, session).run(idle):
            yield finding
    finally:
        await api.close()
