"""The pages: each sends a message to a backend, reads the answer, and checks its text."""

import asyncio
import io
import random
import secrets
import statistics
import time

from benchmarks.whole_chats.model import TOKENS, answer_to

TOKENS_A_TURN = 300
START_SECONDS = 1
"""Chats that run together start one after another within this time."""


class Chat:
    def __init__(self, backend, turns=0):
        self.backend, self.id, self.user, self.messages = (
            backend,
            secrets.token_hex(8),
            secrets.token_hex(8),
            [],
        )
        self.first_token_ms, self._headers = (
            None,
            backend.headers(self) | {"Content-Type": "application/json"},
        )
        for _ in range(turns):
            self._add("assistant", "".join(answer_to(self._ask(TOKENS_A_TURN))))

    async def send(self, http, tokens=TOKENS_A_TURN, delay=0):
        await asyncio.sleep(delay)
        expected, parts, self.first_token_ms = "".join(answer_to(self._ask(tokens))), [], None
        url, body = await self.backend.request(http, self)
        data, started = io.BytesIO(body) if len(body) > 2**20 else body, time.perf_counter()
        async with http.post(url, data=data, headers=self._headers) as response:
            assert response.ok, (response.status, await response.read())
            async for part in response.content.iter_any():
                parts.append(part)
                if self.first_token_ms is None and self.backend.first_token in b"".join(parts[-2:]):
                    self.first_token_ms = (time.perf_counter() - started) * 1000
        assert self.backend.text_in(b"".join(parts)) == expected, b"".join(parts)[-1000:]
        self._add("assistant", expected)

    def _ask(self, tokens):
        self._add("user", prompt := f"{tokens} {random.randrange(len(TOKENS) - tokens)}")
        return prompt

    def _add(self, role, text):
        self.messages.append(
            {"id": secrets.token_hex(8), "role": role, "parts": [{"type": "text", "text": text}]}
        )


async def send_together(http, chats, tokens=TOKENS_A_TURN):
    gap = START_SECONDS / len(chats)
    await asyncio.gather(*(chat.send(http, tokens, number * gap) for number, chat in enumerate(chats)))


async def warm_chats(backend, http, count, turns):
    """Chats with so many turns, of which the backend has run the last. It has then loaded all its code."""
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


async def cost_of_a_turn(backend, http, chats):
    """Each chat runs one turn, all at the same time."""
    await settle(backend)
    before = backend.cpu()
    await send_together(http, chats)
    await settle(backend)
    used = {name: (seconds - before[name]) * 1000 / len(chats) for name, seconds in backend.cpu().items()}
    first_token = statistics.median(chat.first_token_ms for chat in chats)
    return {"CPU ms/turn": sum(used.values()), **used, "first token ms": first_token}
