"""relay worker"""

import asyncio

import click
from click.core import ParameterSource

from relay.agents.ag_ui.endpoint import AgUiEndpoint
from relay.agents.ai_sdk.endpoint import AiSdkEndpoint
from relay.agents.endpoint import Endpoint
from relay.agents.openai.endpoint import OpenAiEndpoint
from relay.agents.stdio.host import Host
from relay.agents.workers.exposure import has_password
from relay.cli.options import refuse_model_flags, with_settings
from relay.settings import FIELDS, Settings, flag, variable

_ENDPOINTS: tuple[type[Endpoint], ...] = (AgUiEndpoint, AiSdkEndpoint, OpenAiEndpoint)
_FOR_STDIO = ("approve", "setup", "share", "share_read_only")
_FOR_OPTIONS = ("config", "allow_config")


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--agent", required=True, metavar="NAME", help="The pool to serve, as sessions name it.")
@click.argument("command", nargs=-1, metavar="[-- AGENT…]")
@with_settings(
    *("worker", "model", "client", "redis", "policy", "log", "archive", "publisher", "host", "metrics_port"),
    *("audit", "audit_titles", "logging"),
)
def worker(settings: Settings, agent: str, command: tuple[str, ...]) -> None:
    """Serve a pool's prompts with a stdio ACP agent, or with the server at --openai, --ag-ui or --ai-sdk.

    A stdio agent gets a process and a folder for each session, and is confined to that folder, a home of its
    own and each --share. --metrics-port serves /metrics, /healthz and /readyz. SIGTERM lets running turns
    finish; a second signal ends them.
    """
    endpoints = [kind for kind in _ENDPOINTS if getattr(settings, kind.setting)]
    if bool(command) + len(endpoints) != 1:
        raise click.UsageError(
            "give either an agent's command, after --, or --ag-ui URL, or --ai-sdk URL, or --openai URL"
        )
    refuse_model_flags(settings)
    unused = _FOR_STDIO if settings.openai else (*_FOR_OPTIONS, *_FOR_STDIO)
    if not command and (given := [name for name in unused if getattr(settings, name)]):
        raise click.UsageError(f"{flag(given[0])} is for a stdio agent, not for {flag(endpoints[0].setting)}")
    if command and settings.sandbox:
        _refuse_secret_flags(settings)
    asyncio.run((Host(agent, command, settings) if command else endpoints[0](agent, settings)).run())


def _refuse_secret_flags(settings: Settings) -> None:
    """No sandbox hides a process's command line."""
    for name, field in FIELDS.items():
        if click.get_current_context().get_parameter_source(name) is not ParameterSource.COMMANDLINE:
            continue
        value = getattr(settings, name)
        if has_password(value) if name in ("redis", "url") else value and not field.repr:
            file = "redis_password_file" if name == "redis" else f"{name}_file"
            ways = f"{variable(name)}, or use {flag(file)}" if file in FIELDS else variable(name)
            raise click.UsageError(f"{flag(name)} has a secret, and agents can read flags. Put it in {ways}")
