"""Plain HTTP clients. All that they have against faults is a retry with the same Idempotency-Key."""

import asyncio
import contextlib
import itertools
import time

import aiohttp

from chaos.evidence import Write
from chaos.tokens import Token


class Client:
    def __init__(self, http, session, rng, stopping):
        self._http, self._session, self._rng, self._stopping = http, session, rng, stopping
        self._token = Token("publish prompt", session.name, rng)

    async def write_turns(self, rate):
        """Append whole turns, a few frames to a request."""
        for turn in itertools.count():
            attempt, count = f"h{turn}", self._rng.randint(20, 200)
            frames = [self._prompt(attempt), *(self._chunk(f"{attempt} {n}") for n in range(1, count))]
            while frames:
                size = self._rng.randint(1, 12)
                batch, frames = frames[:size], frames[size:]
                if not frames:
                    batch.append((f"{attempt} end", {"id": attempt, "result": {"stopReason": "end_turn"}}))
                body = [{"jsonrpc": "2.0", **frame} for _, frame in batch]
                pause = asyncio.create_task(asyncio.sleep(len(batch) / rate))
                await self._post("frames", [label for label, _ in batch], body)
                await pause
            if self._stopping.is_set():
                return

    async def send_prompts(self):
        """Send each prompt as soon as the turn before it has ended."""
        for turn in itertools.count():
            if self._stopping.is_set():
                return
            await self._post("prompt", [f"p{turn} 0"], {"prompt": f"p{turn} 0"})

    async def _post(self, route, labels, body):
        write = Write("client", labels, time.monotonic())
        self._session.writes.append(write)
        path, headers = f"/v1/sessions/{self._session.name}/{route}", {"Idempotency-Key": labels[0]}
        while True:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with self._http.post(
                    path, json=body, headers=headers | self._token.headers
                ) as response:
                    text = await response.text()
                if response.ok:
                    write.acknowledged_at = time.monotonic()
                    return
                if response.status == 401 and self._token.renew():
                    continue
                if response.status not in (502, 503, 504) and "turn_running" not in text:
                    raise RuntimeError(f"{path} answered {response.status} {text}")
            if route == "prompt" and self._stopping.is_set():
                return
            await asyncio.sleep(self._rng.uniform(0.1, 0.4))

    def _prompt(self, attempt):
        params = {"sessionId": self._session.name, "prompt": [{"type": "text", "text": f"{attempt} 0"}]}
        return f"{attempt} 0", {"id": attempt, "method": "session/prompt", "params": params}

    def _chunk(self, label):
        update = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": label}}
        params = {"sessionId": self._session.name, "update": update}
        return label, {"method": "session/update", "params": params}
