"""A receiver of webhooks on loopback, which verifies them with the library that a customer would use."""

import asyncio
import base64
import contextlib
import json
import time
from dataclasses import dataclass

from standardwebhooks import Webhook, WebhookVerificationError

from tests.harness.processes import free_port
from tests.harness.waiting import eventually

SECRET, OTHER_SECRET = ("whsec_" + base64.b64encode(text * 32).decode() for text in (b"a", b"b"))
HANG = None
"""In place of a status: no answer, until the sender hangs up."""


@dataclass
class Delivery:
    path: str
    headers: dict[str, str]
    body: bytes
    at: float
    is_signed: bool = False
    status: int | None = HANG

    @property
    def id(self):
        return self.headers.get("webhook-id")

    @property
    def event(self):
        return json.loads(self.body)

    def is_signed_by(self, secret):
        with contextlib.suppress(WebhookVerificationError):
            return bool(Webhook(secret).verify(self.body, self.headers))
        return False


class Receiver:
    def __init__(self, port=None):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}/hooks"
        self.env = {"RELAY_WEBHOOK": self.url, "RELAY_WEBHOOK_SECRET": SECRET, "no_proxy": "*"}
        self.answer = lambda delivery: 204
        """Gives a status, or HANG."""
        self.headers = ""
        """More lines for the head of each answer."""
        self.deliveries = []
        self.hanging = self.most_hanging = 0
        self._server, self._connections = None, {}

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def start(self):
        self._server = self._server or await asyncio.start_server(self._serve, "127.0.0.1", self.port)

    async def stop(self):
        """From now on, connections are refused."""
        server, self._server = self._server, None
        if server:
            server.close()
        for writer in self._connections.values():
            writer.transport.abort()
        await asyncio.gather(*self._connections)

    def taken(self, session=None):
        """The events that have been answered with a success, each once."""
        events = {each.id: each.event for each in self.deliveries if each.status == 204}.values()
        return [each for each in events if session in (None, each["data"]["sessionId"])]

    async def takes(self, count, session=None):
        await eventually(lambda: len(self.taken(session)) >= count, f"{count} webhooks")
        return self.taken(session)

    async def _serve(self, reader, writer):
        self._connections[asyncio.current_task()] = writer
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while self._server:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().splitlines()[:-1]
                headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                self.deliveries.append(
                    delivery := Delivery(first.split()[1], headers, body, time.monotonic())
                )
                delivery.is_signed, delivery.status = delivery.is_signed_by(SECRET), self.answer(delivery)
                if delivery.status is HANG:
                    await self._hang(reader)
                    break
                head = f"HTTP/1.1 {delivery.status} So\r\nContent-Length: 0\r\n{self.headers}\r\n"
                writer.write(head.encode())
        del self._connections[asyncio.current_task()]

    async def _hang(self, reader):
        self.hanging += 1
        self.most_hanging = max(self.most_hanging, self.hanging)
        try:
            await reader.read()
        finally:
            self.hanging -= 1
