"""relay demo"""

import asyncio
import contextlib
import json
import logging
import secrets

import click
import uvloop
from rich.console import Console

from relay.agents.demo import POOL, answer, introduce
from relay.agents.publishing.publisher import Publisher
from relay.agents.workers.worker import Worker
from relay.cli.options import with_settings
from relay.cli.serve import server_with_redis
from relay.cli.transcript import Transcript
from relay.client.events import Frame
from relay.client.following import follow
from relay.client.http import Api
from relay.server.serve import Server
from relay.settings import FIELDS, Settings, about

_CUT_AFTER_FRAMES = 40


@click.command()
@with_settings("port", "redis", "archiving", "webhooks", "logging")
def demo(settings: Settings) -> None:
    """Run a relay on this machine with a demo agent to talk to, and show a stream cut and resumed."""
    # The demo takes only these settings, since credentials in the environment would lock its own reader out.
    groups = ("redis", "archiving", "webhooks")
    stores = {name: getattr(settings, name) for name in FIELDS if about(name).group in groups}
    local = Settings(
        port=settings.port, drain_delay=0, drain_seconds=0, max_streams=100, audit=False, **stores
    )
    if settings.log_level == "info":
        logging.getLogger("relay").setLevel(logging.WARNING)
    with server_with_redis(local) as server:
        uvloop.run(
            _run(server, Worker(POOL, stores["redis"], metrics_port=0, worker_drain_seconds=0, **stores))
        )


async def _run(server: Server, worker: Worker) -> None:
    serving = asyncio.create_task(server.run_until_stopped())
    working = asyncio.create_task(worker.serve(answer))
    showing = asyncio.create_task(_show(server.url))
    try:
        await asyncio.wait([serving, showing], return_when=asyncio.FIRST_COMPLETED)
        if showing.done():
            showing.result()
        await serving
    finally:
        worker.stop()
        await working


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
