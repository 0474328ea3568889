"""The frames that start and end a turn which is imported from a chat protocol's messages."""

from relay.protocol.conversation.items import Object


def prompt_frame(
    session: str, number: int, blocks: list[Object], kept: Object, meta: Object | None = None
) -> Object:
    """`kept` goes in `_meta.relay`, without its null members. `meta` is for the agent."""
    relay = {name: value for name, value in kept.items() if value is not None}
    params = {"sessionId": session, "prompt": blocks, "_meta": (meta or {}) | {"relay": relay}}
    return {"jsonrpc": "2.0", "id": f"import-{number}", "method": "session/prompt", "params": params}


def ending_frame(number: int) -> Object:
    """The response to the prompt with that number."""
    return {"jsonrpc": "2.0", "id": f"import-{number}", "result": {"stopReason": "end_turn"}}
