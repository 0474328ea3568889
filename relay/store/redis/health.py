"""What Redis says of itself."""

import msgspec

from relay.store.redis.connections import Connections
from relay.store.redis.failures import RedisRefused, RedisUnavailable, too_old
from relay.store.redis.link import parse_info


class Health(msgspec.Struct):
    """Over all primaries: the fullest one's memory, and whether any evicts or fails to persist."""

    used_bytes: int
    max_bytes: int
    evicts: bool
    persists: bool
    lineage: str
    """It changes when a primary is replaced or restarts. Empty without the right to INFO."""


async def info(connections: Connections) -> list[dict[str, str]]:
    """Each primary's INFO."""
    replies = await connections.ask_all(("INFO",))
    # With --min-replicas 0, a Redis user that may not run INFO can still do all else.
    return [parse_info(reply) if isinstance(reply, bytes) else {} for reply in replies]


async def run_id(connections: Connections, slot: int) -> str:
    """The id of the slot's primary, which is new after each restart. Empty without the right to INFO."""
    try:
        [reply] = await connections.call("read", slot, ("INFO", "server"))
    except RedisRefused:
        return ""
    return parse_info(reply).get("run_id", "")


async def health(connections: Connections) -> Health:
    nodes = await info(connections)
    for node in nodes:  # A link finds out the version from HELLO, which came with Redis 6.0.
        if old := too_old(node.get("redis_version", "")):
            raise RedisUnavailable("Redis cannot be used", old)
    memory = [(int(node.get("used_memory", 0)), int(node.get("maxmemory", 0))) for node in nodes]
    statuses = ("rdb_last_bgsave_status", "aof_last_write_status", "aof_last_bgrewrite_status")
    return Health(
        *max(memory, key=lambda pair: (pair[1] and pair[0] / pair[1], pair[0])),
        evicts=any(node.get("maxmemory_policy", "noeviction") != "noeviction" for node in nodes),
        persists=all(node.get(status, "ok") == "ok" for node in nodes for status in statuses),
        lineage=" ".join(sorted(filter(None, (node.get("master_replid") for node in nodes)))),
    )
