"""How a command reaches sessions: straight in Redis, or through a relay's URL."""

import contextlib
import getpass
import os
import socket
from collections.abc import AsyncIterator, Mapping

from relay.agents.publishing.targets import uses_redis
from relay.client.http import Api, token_of
from relay.services import grants
from relay.services.audit import AuditRecord, Facts
from relay.services.sessions import SessionService
from relay.settings import Settings
from relay.store import Store

_TIMEOUT_SECONDS = 60.0


class Operator:
    """The caller of a command that goes straight to Redis. Whoever can do that can do anything."""

    def __init__(self, command: str) -> None:
        try:
            user = getpass.getuser()
        except (KeyError, OSError):  # A container's user may have no name.
            user = str(os.getuid())
        self.grant = grants.EVERYTHING
        self.audit_facts: Facts = {"by": command, "user": f"{user}@{socket.gethostname()}"}
        self.trace: Mapping[str, str] = {}


@contextlib.asynccontextmanager
async def connect(settings: Settings) -> AsyncIterator[Store | Api]:
    source = Store(settings) if uses_redis(settings) else Api(settings.url, token_of(settings))
    try:
        yield source
    finally:
        await source.close()


@contextlib.asynccontextmanager
async def connect_to_act(
    settings: Settings, command: str, *, shows_audit: bool = True
) -> AsyncIterator[SessionService | Api]:
    """Straight against Redis, a replica puts the audit lines in its record, whether or not they are shown."""
    if not uses_redis(settings):
        api = Api(settings.url, token_of(settings), timeout=_TIMEOUT_SECONDS)
        try:
            yield api
        finally:
            await api.close()
        return
    audit_record = AuditRecord(settings, is_collected=False)
    async with Store(settings, audit=audit_record.log_own_change if shows_audit else None) as store:
        yield SessionService(store, settings, audit_record, Operator(command))
