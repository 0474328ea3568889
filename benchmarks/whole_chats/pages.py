"""The pages: each sends a message to a backend, reads the answer, and checks its text."""

import asyncio
import io
import random
import re
import secrets
import statistics
import time

from benchmarks.results import percentile
from benchmarks.whole_chats.model import STAMP, TOKENS, answer_to, delays_ms

TOKENS_A_TURN = 300
START_SECONDS = 1
"""Chats that run together start one after another within this time."""
_JIT_CHATS, _JIT_TOKENS = 500, 25
_MESSAGE_ID = re.compile(rb'"messageId":"([^"]+)"')
"""`useChat` gives an answer the id that its response names."""


class Chat:
    def __init__(self, backend, turns=0):
        self.backend, self.id, self.user = backend, backend.new_chat_id(), secrets.token_hex(8)
        self.messages, self._parts, self._arrivals = [], [], []
        self.first_token_ms = self.turn_seconds = None
        self._headers = backend.headers(self) | {"Content-Type": "application/json"}
        for _ in range(turns):
            self._add("assistant", "".join(answer_to(self._ask(TOKENS_A_TURN))))

    async def send(self, http, tokens=TOKENS_A_TURN, delay=0):
        await asyncio.sleep(delay)
        expected, parts, self.first_token_ms = "".join(answer_to(self._ask(tokens))), [], None
        self._parts, self._arrivals = parts, []
        url, body = await self.backend.request(http, self)
        data, started = io.BytesIO(body) if len(body) > 2**20 else body, time.perf_counter()
        async with http.post(url, data=data, headers=self._headers) as response:
            assert response.ok, (response.status, await response.read())
            async for part in response.content.iter_any():
                parts.append(part)
                self._arrivals.append(time.monotonic_ns())
                if self.first_token_ms is None and self.backend.first_token in b"".join(parts[-2:]):
                    self.first_token_ms = (time.perf_counter() - started) * 1000
        self.turn_seconds = time.perf_counter() - started
        text = self.backend.text_in(b"".join(parts))
        assert STAMP.sub("", text) == expected, b"".join(parts)[-1000:]
        named = _MESSAGE_ID.search(b"".join(parts[:5]))
        self._add("assistant", text, named and named[1].decode())

    def delays_ms(self):
        """From the model to the page, for the stamped tokens of the last turn."""
        unfinished = b""
        for part, arrived in zip(self._parts, self._arrivals, strict=True):
            lines, _, unfinished = (unfinished + part).rpartition(b"\n")
            yield from delays_ms(self.backend.text_in(lines), arrived)

    def _ask(self, tokens):
        self._add("user", prompt := f"{tokens} {random.randrange(len(TOKENS) - tokens)}")
        return prompt

    def _add(self, role, text, name=None):
        self.messages.append(
            {"id": name or secrets.token_hex(8), "role": role, "parts": [{"type": "text", "text": text}]}
        )


async def send_together(http, chats, tokens=TOKENS_A_TURN):
    gap = START_SECONDS / len(chats)
    await asyncio.gather(*(chat.send(http, tokens, number * gap) for number, chat in enumerate(chats)))


async def warm_chats(backend, http, count, turns):
    """Chats with so many turns, of which the backend has run the last. It has then loaded all its code."""
    for _ in range(backend.jit_rounds):
        await send_together(http, [Chat(backend) for _ in range(_JIT_CHATS)], _JIT_TOKENS)
    chats = [Chat(backend, max(0, turns - 1)) for _ in range(count)]
    for chat in chats:
        await backend.prepare(http, chat)
    await send_together(http, chats, tokens=10)
    return chats if turns else [Chat(backend) for _ in chats]


async def settle(backend):
    """Wait until the backend has done what follows from the last answer."""
    for _ in range(200):
        before = sum(backend.cpu().values())
        await asyncio.sleep(0.2)
        if sum(backend.cpu().values()) - before < 0.01:
            return
    raise TimeoutError(f"{backend.name} is still busy")


async def cost_of_a_turn(backend, http, chats, tokens=TOKENS_A_TURN, turns=1):
    """Each chat runs so many turns, all chats at the same time. The times are those of the last turn."""
    await settle(backend)
    before = backend.cpu()
    for _ in range(turns):
        await send_together(http, chats, tokens)
    await settle(backend)
    count = len(chats) * turns
    used = {name: (seconds - before[name]) * 1000 / count for name, seconds in backend.cpu().items()}
    measures = {"CPU ms/turn": sum(used.values()), **used}
    measures["first token ms"] = statistics.median(chat.first_token_ms for chat in chats)
    if delays := [delay for chat in chats for delay in chat.delays_ms()]:
        measures |= {"later tokens, p50 ms": percentile(delays, 0.5), "p99 ms": percentile(delays, 0.99)}
    return measures | {"turn s": statistics.median(chat.turn_seconds for chat in chats)}
