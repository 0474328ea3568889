"""The frames that every system carries. Each says its number in the session and when it was due."""

import re

STAMP = re.compile(rb"#(\d+)@(\d+);")

_FRAME = (
    b'{"jsonrpc":"2.0","method":"session/update","params":{"sessionId":"sess_0123456789ab","update":'
    b'{"sessionUpdate":"agent_message_chunk","content":{"type":"text","text":"#%07d@%019d;"}}}}'
)


def frame(number, due_ns=0):
    """200 bytes, like a token from a real agent."""
    return _FRAME % (number, due_ns)


def sessions(count):
    return [f"s{number}" for number in range(count)]
