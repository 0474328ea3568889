"""relay serve"""

import contextlib
from collections.abc import Iterator

import click
import uvloop

from relay.cli.options import with_settings
from relay.server.serve import Server
from relay.settings import Settings
from relay.store import embedded_redis

GROUPS = (
    *("server", "redis", "policy", "log", "archiving", "webhooks"),
    *("access", "tokens", "claims", "limits", "logging"),
)


@contextlib.contextmanager
def server_with_redis(settings: Settings) -> Iterator[Server]:
    server = Server(settings)
    is_anonymous = server.replica.access.anonymous
    with contextlib.nullcontext() if settings.redis else embedded_redis(settings, is_anonymous=is_anonymous):
        yield server


@click.command()
@with_settings(*GROUPS)
def serve(settings: Settings) -> None:
    """Run one replica.

    Without --redis, it runs redis-server or valkey-server from PATH in the data folder.
    """
    with server_with_redis(settings) as server:
        uvloop.run(server.run_until_stopped())
