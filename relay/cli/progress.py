"""Shows how far a long command has come: as a bar on a terminal, and as a line now and then in a log."""

import contextlib
import time
from collections.abc import Iterator

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn
from rich.progress import Progress as Bar

from relay.store import ReportProgress

_LINE_SECONDS = 2.0


@contextlib.contextmanager
def progress_on_stderr() -> Iterator[ReportProgress]:
    if (console := Console(stderr=True)).is_terminal:
        columns = (*Bar.get_default_columns()[:2], MofNCompleteColumn())
        with Bar(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("Starting", total=None)
            yield lambda doing, done, total: bar.update(task, description=doing, completed=done, total=total)
        return
    shown_at = time.monotonic()

    def show(doing: str, done: int, total: int | None) -> None:
        nonlocal shown_at
        if time.monotonic() > shown_at + _LINE_SECONDS:
            shown_at = time.monotonic()
            click.echo(f"{doing}: {done}" + (f" of {total}" if total else ""), err=True)

    yield show


def sessions_in_words(count: int) -> str:
    return f"{count} session{'s' * (count != 1)}"
