"""HTTP by hand, for what a client library would not send, or would read too eagerly."""

import contextlib
import json
import socket
from http.client import HTTPResponse

from tests.harness.waiting import PATIENCE


def head(line, headers=None):
    fields = {"host": "127.0.0.1", **(headers or {})}
    return "\r\n".join([f"{line} HTTP/1.1", *(f"{n}: {v}" for n, v in fields.items()), "", ""]).encode()


def connect(relay, line=None, headers=None, *, narrow=False):
    """A socket that has sent this request's head. A `narrow` one takes little before it must be read."""
    sock = socket.socket()
    sock.settimeout(PATIENCE)
    if narrow:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)  # as on a real network
    sock.connect(("127.0.0.1", relay.port))
    if line:
        sock.sendall(head(line, headers))
    return sock


def answer(sock):
    """The next response, with its JSON as `document`."""
    with contextlib.closing(HTTPResponse(sock)) as response:
        response.begin()
        body = response.read()
    response.document = json.loads(body) if "json" in response.getheader("content-type", "") else None
    return response


def rest(sock):
    """All that comes until the relay closes or resets the connection."""
    data = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while more := sock.recv(65536):
            data += more
    return bytes(data)
