"""relay export and relay import"""

import asyncio
import contextlib
import dataclasses
import gzip
import io
import json
import os
import stat
import sys
import zlib
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO

import click

from relay.agents.publishing.targets import uses_redis
from relay.cli.options import with_settings
from relay.cli.progress import progress_on_stderr, sessions_in_words
from relay.cli.sources import Operator, connect_to_act
from relay.cli.terminal import printable
from relay.client.http import Api
from relay.protocol import exports
from relay.protocol.names import check_name
from relay.services import audit
from relay.services.imports import Importer, ImportOptions, ImportOutcome
from relay.settings import Settings
from relay.store import Store

_MEMORY_BYTES = 16 * 2**20
"""An export reads each segment once, so a replica's cache would only take room."""
_READ_CHARS, _MOST_LINE_CHARS = 256 * 1024, 256 * 2**20
_SESSION_END, _LAST_LINE_BYTES = b'\n{"type":"end"', 200
_GZIP = b"\x1f\x8b"


@click.command()
@click.argument("starting_with", metavar="PREFIX")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write, which appears only once it is whole. Without it, standard output.",
)
@with_settings("redis", "client", "archive")
def export(settings: Settings, starting_with: str, output: Path | None) -> None:
    """Write every session whose id starts with PREFIX, with its branches, feedback and files.

    '*' stands for all sessions. It exits with 1 if the archive has lost a part of any.
    """
    if not starting_with:  # A variable that is not set must not export everybody's sessions.
        raise click.UsageError("PREFIX is empty. To export every session, give '*'")
    if prefix := starting_with.removesuffix("*"):
        check_name(prefix, "a prefix")
    try:
        with _private_file(output) as file:
            end = asyncio.run(
                _export(dataclasses.replace(settings, max_buffered_bytes=_MEMORY_BYTES), prefix, file)
            )
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ValueError(f"cannot write {output or 'the export'}: {error.strerror}") from None
    click.echo(f"Exported {sessions_in_words(end.sessions)}.", err=True)
    if end.damaged:
        raise ValueError(
            f"the archive has lost parts of {end.damaged} of them. See the lines of the type damage"
        )


@contextlib.contextmanager
def _private_file(path: Path | None) -> Iterator[BinaryIO]:
    """An export has everything that people have said, so only its owner may read it."""
    if path is None or (path.exists() and not path.is_file()):
        with path.open("wb") if path else contextlib.nullcontext(sys.stdout.buffer) as file:
            with contextlib.suppress(OSError):
                found = os.fstat(file.fileno())
                if stat.S_ISREG(found.st_mode) and not found.st_size:  # The shell has just made it.
                    os.fchmod(file.fileno(), 0o600)
            yield file
            file.flush()
        return
    draft = path.with_name(f"{path.name}.partial")
    draft.unlink(missing_ok=True)
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


async def _export(settings: Settings, prefix: str, file: BinaryIO) -> exports.End:
    total, done, recent = None, 0, b""
    async with connect_to_act(settings, "relay export") as source:
        pieces = (
            source.stream_bytes("v1/export", {"prefix": prefix})
            if isinstance(source, Api)
            else source.export(prefix)
        )
        with progress_on_stderr() as progress:
            async with contextlib.aclosing(pieces):
                async for piece in pieces:
                    # A pipe's reader may pause for longer than Redis is given to answer.
                    await asyncio.to_thread(file.write, piece)
                    if not recent and isinstance(start := _parsed(piece.partition(b"\n")[0]), exports.Start):
                        total = start.sessions
                    done += (recent[1 - len(_SESSION_END) :] + piece).count(_SESSION_END)
                    recent = (recent + piece[-_LAST_LINE_BYTES:])[-_LAST_LINE_BYTES:]
                    progress("Exporting", done, total)
    if not isinstance(end := _parsed(recent.rstrip().rpartition(b"\n")[2]), exports.End):
        raise ValueError("the export was cut short, or is not a relay's. Run it again")
    return end


def _parsed(text: bytes) -> exports.Line | None:
    with contextlib.suppress(ValueError):
        return exports.decode(text)
    return None


@click.command("import")
@click.argument("file", type=click.File("rb"))
@click.option(
    "--undelete", is_flag=True, help="Also import sessions whose id was deleted in the last 7 days."
)
@click.option("--without-files", is_flag=True, help="Leave the uploaded files out, as with no archive.")
@with_settings("redis", "archive", "max_file_bytes", "max_session_file_bytes")
def import_(settings: Settings, file: BinaryIO, undelete: bool, without_files: bool) -> None:
    """Store the sessions of an export, with their offsets. FILE may be gzipped, or - for standard input.

    It goes straight to Redis and the archive, and replaces no session. Run it again if it was cut off. It
    exits with 1 if it had to skip any.
    """
    settings = dataclasses.replace(settings, url="")
    if not uses_redis(settings):
        raise ValueError("an import goes straight to Redis, so it needs --redis or a running embedded Redis")
    counts = Counter[str]()

    async def run() -> None:
        def report(outcome: ImportOutcome) -> None:
            counts[outcome.kind] += 1
            progress("Importing", counts.total(), job.total)
            if outcome.detail:
                print(printable(": ".join(filter(None, outcome)).replace("\n", " ")), flush=True)

        actions = [audit.action("import", None, Operator("relay import").audit_facts)]
        async with Store(settings) as store, contextlib.aclosing(_lines_of(file)) as lines:
            with progress_on_stderr() as progress:
                job = Importer(store, ImportOptions(undelete, without_files), actions, report)
                await job.run(lines)

    try:
        asyncio.run(run())
    finally:
        click.echo(", ".join(f"{count} {kind}" for kind, count in counts.items()) or "0 imported", err=True)
    if counts["skipped"]:
        sys.exit(1)


async def _lines_of(file: BinaryIO) -> AsyncGenerator[bytes]:
    """Each line in UTF-8. Windows's shells and editors save text in other forms, which JSON allows."""
    try:
        text = await asyncio.to_thread(_as_text, file)
        while lines := await asyncio.to_thread(_read_lines, text):
            for line in lines:
                yield line
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise ValueError(f"cannot read {file.name} to its end: {error}") from None


def _as_text(file: BinaryIO) -> IO[str]:
    data: io.BufferedReader[Any] = io.BufferedReader(file)
    if data.peek(2).startswith(_GZIP):
        data = io.BufferedReader(gzip.GzipFile(fileobj=data))
    return io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4]), "surrogateescape")


def _read_lines(text: IO[str]) -> list[bytes]:
    lines, room = [], _READ_CHARS
    while room > 0 and (line := text.readline(_MOST_LINE_CHARS)):
        # Bytes that are not UTF-8 stay, so that the parser can name their line.
        lines.append(line.removeprefix("\ufeff").encode(errors="surrogateescape"))
        room -= len(line)
    return lines
