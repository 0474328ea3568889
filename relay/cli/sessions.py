"""relay sessions and relay inspect"""

import asyncio
import contextlib
import sys
from collections.abc import AsyncGenerator
from datetime import datetime
from functools import partial
from typing import Any

import click
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from relay.cli.options import with_settings
from relay.cli.sources import connect
from relay.cli.terminal import printable
from relay.client.http import Api, session_path
from relay.protocol import jsontext
from relay.protocol.conversation import search
from relay.protocol.errors import RelayError, is_retryable
from relay.protocol.names import check_name
from relay.protocol.offsets import timestamp
from relay.services.documents import Document, inspection_document, operator_document
from relay.settings import Settings
from relay.store import Store

_PAGE, _TABLE_ROWS = 200, 50
_ORDER_LAG_MS = 10_000
"""Well over the time by which the order of the list can lag behind an update."""

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, one session a line.")


@click.command()
@click.argument("starting_with", default="", metavar="[PREFIX]")
@click.option(
    "--limit",
    type=click.IntRange(1),
    help=f"Most sessions to show. Without it, all with --json, and {_TABLE_ROWS} in a table.",
)
@click.option(
    "--largest", is_flag=True, help="Order by memory in Redis. This needs Redis, not a relay's URL."
)
@click.option("--search", "words", default="", metavar="WORDS", help="Only sessions that have all the words.")
@json_option
@with_settings("redis", "client")
def sessions(
    settings: Settings, starting_with: str, limit: int | None, largest: bool, words: str, as_json: bool
) -> None:
    """List sessions, last updated first. Only --largest finds those made by a bare XADD."""
    if starting_with := starting_with.removesuffix("*"):  # A token's pattern has a star after its prefix.
        check_name(starting_with, "a prefix")
    if largest and words:
        raise click.UsageError("--largest and --search cannot be used together")
    most = limit or (sys.maxsize if as_json else _TABLE_ROWS)
    rows: list[Document] = []

    async def run() -> bool:
        """Returns whether there are more sessions, which it finds out by asking for one too many."""
        find = _largest if largest else partial(_newest, words=words)
        found, count = find(settings, starting_with, most + 1), 0
        async with contextlib.aclosing(found):
            async for document in found:
                if (count := count + 1) > most:
                    return True
                (_print_json if as_json else rows.append)(document)
        return False

    has_more = asyncio.run(run())
    if rows:
        _print_table(rows, with_sizes=largest)
    elif not as_json:
        click.echo("No sessions.", err=True)
    if has_more:
        click.echo(f"There are more than these {most}. Raise --limit, or use --json without it.", err=True)


def _print_table(rows: list[Document], *, with_sizes: bool) -> None:
    columns = ("SESSION", "STATE", "UPDATED", "OFFSET", *(("ENTRIES", "SIZE") * with_sizes))
    table = Table(*columns, *(["MATCH"] if "match" in rows[0] else []), box=None, pad_edge=False)
    for row in rows:
        size = [str(row["entries"]), decimal(row["bytes"]) if row["bytes"] else "-"] if with_sizes else []
        match = [Text(printable(row["match"]["snippet"]))] if "match" in row else []
        name = Text(printable(row["sessionId"]))
        table.add_row(name, _state(row), row["updatedAt"], str(row["offset"]), *size, *match)
    Console(width=600).print(table)  # It is so wide that no id is cut short.


@click.command()
@click.argument("session")
@json_option
@with_settings("redis", "client")
def inspect(settings: Settings, session: str, as_json: bool) -> None:
    """Show a session's turn, lease and size.

    Through a relay's URL it shows the turn only: lease and size need Redis.
    """
    document = asyncio.run(_inspect(settings, check_name(session)))
    if as_json:
        return _print_json(document)
    for name, value in (document | {"pending": len(document["pending"])}).items():
        click.echo(printable(f"{name:<18}{jsontext.as_text(value)}".replace("\n", " ")))


def _state(document: dict[str, Any]) -> str:
    return next((state for state in ("closed", "overdue", "running") if document.get(state)), "idle")


def _print_json(document: dict[str, Any]) -> None:
    click.echo(printable(jsontext.dumps(document).decode()))


async def _newest(settings: Settings, prefix: str, count: int, words: str) -> AsyncGenerator[Document]:
    """Yield each session once, last updated first.

    An update moves a session to the pages that have been read already, so those pages are read again.
    """
    seen: set[str] = set()
    began = since = 0
    async with connect(settings) as source:
        while True:
            cursor: str | None = ""
            pages = missed = newest = 0
            while cursor is not None:
                page, cursor = await _page(source, prefix, words, min(count, _PAGE), since, cursor)
                newest = newest or max((_ms(document["updatedAt"]) for document in page), default=0)
                began, pages = began or newest, pages + 1
                for document in page:
                    if document["sessionId"] not in seen:
                        seen.add(document["sessionId"])
                        # New sessions do not count, or the list of a busy relay would never end.
                        missed += _ms(document["createdAt"]) <= began
                        yield document
            if pages == 1 or not missed:
                return
            since = newest - _ORDER_LAG_MS


async def _page(
    source: Store | Api, prefix: str, words: str, count: int, since: int, cursor: str
) -> tuple[list[Document], str | None]:
    if isinstance(source, Store) and (wanted := search.words_of(words)):
        matches, following = await source.search.page(
            [prefix + "*"], wanted, count, updated_after=since, cursor=cursor
        )
        return [
            operator_document(session, state) | {"match": {"turn": turn, "snippet": snippet}}
            for session, (state, turn, snippet) in matches.items()
        ], following
    if isinstance(source, Store):
        states, following = await source.index.page([prefix + "*"], count, updated_after=since, cursor=cursor)
        return [operator_document(*pair) for pair in states.items()], following
    query = {"q": words, "prefix": prefix, "limit": count, "updatedAfter": timestamp(since), "cursor": cursor}
    page = jsontext.loads(await source.call("GET", "v1/sessions", params=query))
    return page["sessions"], page["next"]


def _ms(time: str) -> int:
    return round(datetime.fromisoformat(time).timestamp() * 1000)


async def _largest(settings: Settings, prefix: str, count: int) -> AsyncGenerator[Document]:
    async with connect(settings) as source:
        if not isinstance(source, Store):
            raise ValueError(
                "--largest measures sessions in Redis, so it needs --redis or the embedded Redis"
            )
        for session in await source.admin.largest(prefix, count):
            try:
                yield await inspection_document(source, session)
            except RelayError as error:
                if is_retryable(error):  # Otherwise the session has gone since it was measured.
                    raise


async def _inspect(settings: Settings, session: str) -> dict[str, Any]:
    async with connect(settings) as source:
        if isinstance(source, Store):
            return await inspection_document(source, session)
        return dict(jsontext.loads(await source.call("GET", session_path(session))))
