"""An agent for the web chat. It says the prompt back, a word at a time; call your model here."""

import asyncio
import os

from relay import Worker


async def answer(turn):
    async with turn.until_cancelled():
        for word in f"You said: {turn.prompt_text}".split():
            await turn.text(word + " ")
            await asyncio.sleep(0.1)


Worker(os.environ.get("AGENT", "chat")).run(answer)
