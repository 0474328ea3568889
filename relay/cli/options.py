"""Builds each command's flags from the declaration of the settings, and shows an error as one line."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import click
from click.core import ParameterSource

from relay.cli.logs import configure_logs
from relay.cli.terminal import printable
from relay.protocol.errors import RelayError
from relay.protocol.offsets import MAX_OFFSET
from relay.settings import FIELDS, Settings, about, flag, kind_of, parse, variable

Command = Callable[..., None]
TURN_ID = click.IntRange(1, MAX_OFFSET)


def settings_in(*wanted: str) -> list[str]:
    """The names of these settings, and of all in these groups."""
    return [name for name in FIELDS if name in wanted or about(name).group in wanted]


def with_settings(
    *wanted: str, both: bool = False, without: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Give a command the flags of these groups or settings, and a `Settings` as its first argument.

    --redis and --url exclude each other, unless `both` is set.
    """
    names = [name for name in settings_in(*wanted) if name not in without]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            given = {name: value for name in names if (value := arguments.pop(name)) not in (None, ())}
            if "redis" in given and "url" in given and not both:
                raise click.UsageError("give --redis or --url, not both")
            try:
                given |= {n: parse(n, text, flag(n)) for n, text in given.items() if about(n).no_limit}
                # The flag --redis wins over the variable RELAY_URL.
                settings = Settings.from_env(
                    **({"url": ""} if "redis" in given and "url" not in given else {}), **given
                )
                configure_logs(settings)
                command(settings, **arguments)
            except (RelayError, ValueError) as error:
                raise click.ClickException(printable(str(error))) from None

        for name in reversed(names):
            _option(name)(run)
        return run

    return decorate


def refuse_model_flags(settings: Settings, *more: str) -> None:
    """Without --openai these flags would do nothing. A variable may be meant for another program."""
    source_of = click.get_current_context().get_parameter_source
    for name in () if settings.openai else settings_in("model", *more):
        if source_of(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{flag(name)} needs --openai URL")


def _option(name: str) -> Callable[[Command], Command]:
    default, facts, kind = FIELDS[name].default, about(name), kind_of(name)
    shown = f"; default: {default:.10g}" if isinstance(default, int | float) else f"; default: {default}"
    text = f"{facts.help}  [{variable(name)}{shown if default and default is not True else ''}]"
    if isinstance(default, bool):
        declaration = f"{flag(name)}/--no-{flag(name)[2:]}" if default else flag(name)
        return click.option(declaration, name, is_flag=True, default=None, help=text)
    return click.option(
        flag(name),
        name,
        type=click.Choice(facts.choices)
        if facts.choices
        else str
        if kind is tuple or facts.no_limit
        else kind,
        multiple=isinstance(default, tuple),
        metavar=facts.unit or None,
        help=text,
    )
