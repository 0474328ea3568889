"""What a Redis lacks or forbids. Hosted ones leave commands out, and say so only when one is sent."""

import asyncio
import logging
from collections.abc import AsyncIterator
from typing import Literal

from relay.findings import Finding
from relay.protocol.errors import RelayError
from relay.settings import Settings
from relay.store.redis import scripts
from relay.store.redis.connections import Connections
from relay.store.redis.failures import RedisRefused
from relay.store.redis.keys import Keys, slot_of

logger = logging.getLogger("relay.redis")

Role = Literal["relay", "worker"]

_PROBE = scripts.load("redis.probe", "no-writes")
_SEE = "See docs/how-to/redis.md"

# With enough arguments to be well-formed. docs/how-to/redis.md has the same commands as ACL rules.
_BY_BOTH = """PING, TIME, MULTI, EXEC, SCRIPT LOAD x, EXISTS KEY, EXPIRE KEY 1, PEXPIRE KEY 1, PTTL KEY,
    HGET KEY x, HMGET KEY x, HSET KEY x x, HDEL KEY x, ZADD KEY 1 x, ZRANGE KEY 0 0,
    ZREM KEY x, ZREMRANGEBYSCORE KEY 0 0, ZSCORE KEY x, XADD KEY * x x, XLEN KEY, XRANGE KEY - +,
    XREVRANGE KEY + -, XTRIM KEY MAXLEN 0, XINFO STREAM KEY, XACK KEY x 0, XDEL KEY 0, SPUBLISH KEY x,
    SSUBSCRIBE KEY, SUNSUBSCRIBE KEY, PERSIST KEY, HKEYS KEY, HEXISTS KEY x, XINFO GROUPS KEY,
    XGROUP CREATE KEY x 0, XGROUP DELCONSUMER KEY x x, XPENDING KEY x, XREADGROUP GROUP x x STREAMS KEY >,
    XCLAIM KEY x x 0 0"""
_BY_REPLICAS = """UNLINK KEY, GET KEY, SET KEY x, INCR KEY, TTL KEY, ZCOUNT KEY 0 0, ZLEXCOUNT KEY - +,
    ZREVRANK KEY x, SCAN 0"""
_FOR_ARCHIVE = "PEXPIRETIME KEY, PEXPIREAT KEY 1, ZSCAN KEY 0"
_WITHOUT = {
    "WATCH KEY": "a large write holds Redis several times as long",
    "MEMORY USAGE KEY": "relay inspect shows no size, and relay sessions --largest goes by entries",
    "INFO server": "there are no metrics of its memory, eviction or persistence",
}


async def probe(
    connections: Connections, keys: Keys, settings: Settings, role: Role, *, archives: bool
) -> AsyncIterator[Finding]:
    """Raises RelayError if Redis does not answer."""
    key, lists = keys.shared("probe"), [_BY_BOTH, *([_BY_REPLICAS] if role == "relay" else [])]
    lists += [_FOR_ARCHIVE] if archives and role == "relay" else []
    needed = [each.strip() for each in ",".join(lists).split(",")]
    await connections.ask_all(("PING",))
    try:
        [replies] = await connections.call(
            "read", slot_of(key), ("EVALSHA", _PROBE, 1, key, *needed, *_WITHOUT)
        )
    except RedisRefused as error:
        advice = "Allow EVALSHA and SCRIPT LOAD, and on Tair set script_check_enable to 0"
        yield Finding("fail", f"Our scripts cannot run. {error}", f"{advice}. {_SEE}")
        return
    verdicts = dict(zip([*needed, *_WITHOUT], replies, strict=True))
    for verdict, text, advice in (
        (b"unknown", "Redis lacks", "Use a service that has it"),
        (
            b"denied",
            "The Redis user may not run",
            f"Add that to its rules, with &{settings.prefix}:* for channels",
        ),
    ):
        if names := [_name(each) for each in needed if verdicts[each] == verdict]:
            yield Finding("fail", f"{text} {', '.join(names)}", f"{advice}. {_SEE}")
    try:
        await connections.replications()
    except RelayError as error:
        if error.code != "redis_denied":
            raise
        yield Finding("fail", error.detail)
    for command, loss in _WITHOUT.items() if role == "relay" else ():
        # A proxy in front may refuse what the server has.
        words = tuple(key if word == "KEY" else word for word in command.split())
        # A WATCH is not tried, since it would stay on a connection that others use.
        if verdicts[command] != b"allowed" or not (
            words[0] == "WATCH" or await _works(connections, slot_of(key), words)
        ):
            yield Finding("note", f"Redis does not offer {_name(command)} to this user, so {loss}")


async def log_problems(
    connections: Connections, keys: Keys, settings: Settings, role: Role, *, archives: bool
) -> None:
    while True:
        try:
            found = [each async for each in probe(connections, keys, settings, role, archives=archives)]
        except RelayError:  # Another task of the process reports that error.
            await asyncio.sleep(1)
        else:
            for each in found:
                logger.log(logging.ERROR if each.level == "fail" else logging.INFO, "%s", each)
            return


async def _works(connections: Connections, slot: int, command: tuple[str | bytes, ...]) -> bool:
    try:
        await connections.call("read", slot, command)
    except RedisRefused:
        return False
    return True


def _name(command: str) -> str:
    first, second, *_ = f"{command} -".split()
    return f"{first} {second}" if first in ("SCRIPT", "XINFO", "XGROUP") else first
