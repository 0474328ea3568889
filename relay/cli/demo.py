"""relay demo"""

import asyncio
import contextlib
import json
import logging
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

import click
import uvloop
from rich.console import Console

from relay.agents.demo import POOL, answer, introduce
from relay.agents.openai.endpoint import OpenAiEndpoint
from relay.agents.publishing.publisher import Publisher
from relay.agents.workers.worker import Worker
from relay.cli.options import refuse_model_flags, settings_in, with_settings
from relay.cli.serve import server_with_redis
from relay.cli.terminal import printable
from relay.cli.transcript import Transcript
from relay.client.events import Frame
from relay.client.following import follow
from relay.client.http import Api
from relay.retries import retry
from relay.server.serve import Server
from relay.settings import Settings

_CUT_AFTER_FRAMES = 40
_MODEL_POOL = "model"
_START_SECONDS = 30
_FOR_THE_MODEL = ("config", "allow_config")


@click.command()
@with_settings("port", "redis", "archiving", "webhooks", "model", *_FOR_THE_MODEL, "logging")
def demo(settings: Settings) -> None:
    """Run a relay on this machine with a demo agent to talk to, and show a stream cut and resumed.

    With --openai, the agent is a model of that server.
    """
    refuse_model_flags(settings, *_FOR_THE_MODEL)
    # The demo takes only these settings, since credentials in the environment would lock its own reader out.
    stores = _picked(settings, "redis", "archiving", "webhooks")
    local = Settings(
        port=settings.port,
        drain_delay=0,
        drain_seconds=0,
        max_streams=100,
        audit=False,
        # A made-up history can do no harm, since a plain model has no tools of its own.
        import_from_clients=(_MODEL_POOL,) if settings.openai else (),
        **stores,
    )
    if settings.log_level == "info":
        logging.getLogger("relay").setLevel(logging.WARNING)
    of_worker = {"metrics_port": 0, "worker_drain_seconds": 0, **stores}
    with server_with_redis(local) as server:
        if settings.openai:
            of_model = Settings(**of_worker, **_picked(settings, "model", *_FOR_THE_MODEL))
            model = OpenAiEndpoint(_MODEL_POOL, of_model)
            uvloop.run(
                _run(server, model.run(until_signal=False), model.stop, _show_model(server.url, model))
            )
        else:
            worker = Worker(POOL, stores["redis"], **of_worker)
            uvloop.run(_run(server, worker.serve(answer), worker.stop, _show(server.url)))


def _picked(settings: Settings, *wanted: str) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in settings_in(*wanted)}


async def _run(
    server: Server, work: Awaitable[None], stop: Callable[[], None], show: Awaitable[None]
) -> None:
    serving = asyncio.create_task(server.run_until_stopped())
    working, showing = asyncio.ensure_future(work), asyncio.ensure_future(show)
    try:
        await asyncio.wait([serving, showing], return_when=asyncio.FIRST_COMPLETED)
        if showing.done():
            showing.result()
        await serving
    finally:
        stop()
        await working


async def _show_model(url: str, endpoint: OpenAiEndpoint) -> None:
    await endpoint.models.has_asked.wait()
    api = Api(url)
    try:  # The addresses are shown once they work.
        await retry(lambda: api.call("GET", f"v1/agents/{_MODEL_POOL}"), _START_SECONDS, lambda error: True)
    finally:
        await api.close()
    models, console = endpoint.models, Console(highlight=False, soft_wrap=True, markup=False, emoji=False)
    console.print(f"A relay is running at {url}.", style="bold")
    if models.default:
        console.print(
            printable(f"It answers with {models.default}. To change that, pass --config model=NAME.")
        )
    if models.error or not models.default:
        why = models.error or "has no model yet"
        console.print(
            printable(f"The model's server {why}. The relay keeps asking for its models."), style="red"
        )
    console.print(f"\nTalk to it:  {url}/?agent={_MODEL_POOL}", style="bold")
    console.print(
        "\nOr from Python, after `pip install openai`:\n\n"
        "  from openai import OpenAI\n"
        f'  client = OpenAI(base_url="{url}/v1/openai", api_key="unused")\n'
        f'  print(client.responses.create(model="{_MODEL_POOL}", input="Hello").output_text)\n\n'
        "Stop with Ctrl-C."
    )


async def _show(url: str) -> None:
    console, session = Console(highlight=False, soft_wrap=True), f"demo-{secrets.token_hex(3)}"
    console.print(f"[bold]A relay is running at {url}.[/] An agent is writing to session {session}:\n")
    api = Api(url)
    try:
        await api.call(
            "POST", "/v1/sessions", content=json.dumps({"sessionId": session, "agent": POOL}).encode()
        )
    finally:
        await api.close()
    publisher = Publisher(url)
    async with publisher, asyncio.TaskGroup() as tasks, publisher.turn(session) as turn:
        tasks.create_task(_read_with_a_cut(url, session, console))
        await introduce(turn)
    console.print(f"\nRead it again:  curl -N '{url}/v1/sessions/{session}/events?until=now'")
    console.print(f"Talk to it:     [bold]{url}/?agent={POOL}[/]")
    console.print("Stop with Ctrl-C.")


async def _read_with_a_cut(url: str, session: str, console: Console) -> None:
    transcript, seen = Transcript(console), list[Frame]()
    async with contextlib.aclosing(aiter(follow(url, session))) as events:
        async for event in events:
            transcript.show(event)
            seen += [event] if isinstance(event, Frame) else []
            if len(seen) == _CUT_AFTER_FRAMES:
                break
    transcript.line(f"-- connection cut after offset {seen[-1].offset}; the agent writes on --", "red")
    await asyncio.sleep(1)
    transcript.line(f"-- resumed with Last-Event-ID: {seen[-1].offset} --", "green")
    async for event in follow(url, session, after=seen[-1].offset, until="idle"):
        transcript.show(event)
        seen += [event] if isinstance(event, Frame) else []
    stored = [event async for event in follow(url, session, until="now") if isinstance(event, Frame)]
    if seen != stored:
        raise click.ClickException(
            f"the reader saw {len(seen)} frames, which are not the log's {len(stored)}"
        )
    console.print(
        f"\n[bold green]Exact:[/] the reader saw the log's {len(stored)} frames, each once and in order."
    )
