"""Access keys: the credential with which DataWorks SDKs sign their requests."""

import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated

import msgspec
from starlette.types import Scope

from relay.dialects.dataworks import signatures
from relay.protocol.errors import RelayError
from relay.services import grants
from relay.services.grants import Grant
from relay.settings import Settings, read_file
from relay.store import Store


class _AccessKey(msgspec.Struct, forbid_unknown_fields=True):
    id: Annotated[str, msgspec.Meta(pattern=r"^[!-+\--~]+$")]
    secret: Annotated[str, msgspec.Meta(min_length=1)]
    scope: str
    sessions: list[str]
    agents: list[str] | None = None


class AccessKeys:
    def __init__(self, settings: Settings) -> None:
        self._by_id = _access_keys(settings)

    async def verify(
        self, request: Scope, body: Callable[[], Awaitable[bytes]], once_in: Store | None
    ) -> Grant:
        """With a store, which remembers the signature, a request cannot be sent again."""
        headers: Mapping[bytes, bytes] = dict(request["headers"])
        signature = signatures.parse(headers, time.time())
        key = self._by_id.get(signature.key_id)
        signatures.check(signature, key.secret if key else None, request["query_string"], headers)
        assert key is not None
        # The path is not signed, so a request that was made for one action must not pass for another.
        if request["path"].rpartition("/")[2] not in ("", headers[b"x-acs-action"].decode("latin-1")):
            raise RelayError("unauthorized", "the signature is refused: it is for another action")
        signatures.check_body(headers, await body())
        if once_in and not await once_in.quotas.is_first_use(signature.digest, 2 * signatures.WINDOW_SECONDS):
            raise RelayError("unauthorized", "the signature is refused: it has been used before")
        return Grant(scopes=key.scope.split(), sessions=key.sessions, subject=key.id, agents=key.agents)


def _access_keys(settings: Settings) -> dict[str, _AccessKey]:
    if not settings.access_keys:
        return {}
    try:
        keys = msgspec.json.decode(read_file(settings, "access_keys"), type=list[_AccessKey])
        for key in keys:
            for pattern in key.sessions:
                grants.check_pattern(pattern)
    except (msgspec.DecodeError, RelayError) as error:
        raise ValueError(f"--access-keys: {settings.access_keys}: {error}") from None
    by_id = {key.id: key for key in keys}
    if len(by_id) < len(keys):
        raise ValueError(f"--access-keys: {settings.access_keys}: two keys have the same id")
    if unknown := {scope for key in keys for scope in key.scope.split()} - set(grants.SCOPES):
        raise ValueError(f"--access-keys: {settings.access_keys}: there is no scope {min(unknown)!r}")
    return by_id
