"""One turn's request to the model: what fits in it, and how to change it when the server refuses it.

The worker has no tokenizer. It estimates, and corrects the estimate by what the server counts or refuses.
"""

import asyncio
import dataclasses
import math
import string
from dataclasses import dataclass

from relay.agents.ag_ui.uploads import inline_uploads
from relay.agents.openai.attachments import Attachment, parts_of
from relay.agents.openai.messages import BREAK, Exchange, Outline, as_messages
from relay.agents.openai.parameters import instructions_in, parameters_in
from relay.agents.openai.refusals import Refusal
from relay.agents.workers.runner import TurnRunner
from relay.pacing import Pacer, paced
from relay.protocol import jsontext
from relay.protocol.conversation.items import Object, object_or_empty
from relay.protocol.errors import TurnError

_FOR_THE_PROMPT = 0.8
"""The rest of the context is for the answer, and for the estimate's error."""
_AFTER_A_CUT = 0.8
"""A cut makes more room than is needed. The next messages then begin alike, and hit the server's cache."""
_MESSAGE_TOKENS, _FILE_TOKENS = 5, 1000
_LETTERS, _NOT_ASCII = (string.ascii_letters + " ").encode(), bytes(range(128, 256))
_SAMPLE_CHARS = 200_000


@dataclass
class Fit:
    """What a worker has learnt of one chat with one model, so that the next message is not refused again.

    No chat learns from another, since an error may quote what a user has written.
    """

    most_tokens: float = math.inf
    """By the estimate."""
    scale: float = 1.0
    """How many tokens the server counts for each one of the estimate."""
    first_turn: int = 0
    images_from: int = 0
    other_files_from: int = 0
    """The server is given no such files of the turns before this one."""
    asks_for_usage: bool = True
    limit_member: str = "max_tokens"


class Request:
    def __init__(
        self, runner: TurnRunner, outline: Outline, fit: Fit, instructions: str, *, with_image_urls: bool
    ) -> None:
        self._runner, self._with_image_urls = runner, with_image_urls
        self._exchanges, self.fit = outline.exchanges, fit
        meta = object_or_empty(runner.params.get("_meta"))
        texts = [instructions, *outline.instructions, *instructions_in(meta)]
        self._system = BREAK.join(dict.fromkeys(filter(None, texts)))
        self._parameters = parameters_in(meta)
        tools = self._parameters.get("tools", [])
        self.tool_names = {tool["function"]["name"] for tool in tools}
        self._fixed_tokens = _estimate(self._system) + _estimate(jsontext.as_text(tools))
        self._kept: list[Exchange] = []
        self.left_out: list[str] = []
        """The names of the files that the last body lacks."""

    @property
    def is_whole(self) -> bool:
        return len(self._kept) == len(self._exchanges)

    @property
    def tokens(self) -> float:
        """The estimate for the last body."""
        return self._fixed_tokens + sum(each.tokens or 0 for each in self._kept)

    @property
    def files(self) -> list[Attachment]:
        """Those in the last body."""
        return [part for each in self._kept for part in each.parts if isinstance(part, Attachment)]

    async def body(self, model: str | None, context: int | None, reasoning_member: str | None) -> Object:
        """`context` is the model's, in tokens, if that is known."""
        self.left_out = []
        self._kept = [self._with_files_that_pass(each) for each in await self._select(self._room(context))]
        messages = await paced(as_messages(self._system, self._kept, self.tool_names, reasoning_member))
        body: Object = {"model": model} if model else {}
        body |= {"messages": messages, "stream": True, **self._parameters}
        if "max_tokens" in body:
            body[self.fit.limit_member] = body.pop("max_tokens")
        return body | {"stream_options": {"include_usage": True}} if self.fit.asks_for_usage else body

    def adapt(self, refusal: Refusal) -> bool:
        """Whether the next body will differ in a way that may get round the refusal."""
        fit = self.fit
        if refusal.is_too_long:
            if len(self._kept) < 2:
                why = f"This message does not fit the model's context, even alone. Its server {refusal}."
                raise TurnError(why, "context_exceeded")
            fit.most_tokens = self.tokens * refusal.share_that_fits * _FOR_THE_PROMPT
            return True
        if not refusal.is_about_request:
            return False
        earlier = [part for each in self._kept if self._is_earlier(each) for part in each.parts]
        files = [part for part in earlier if isinstance(part, Attachment)]
        if fit.asks_for_usage and refusal.mentions("stream_options"):
            fit.asks_for_usage = False
        elif fit.limit_member == "max_tokens" and refusal.mentions("max_completion_tokens"):
            fit.limit_member = "max_completion_tokens"  # OpenAI's newer models know only this name.
        elif not all(file.is_image for file in files):  # Otherwise one file would end the chat for good.
            fit.other_files_from = self._runner.turn.id
        elif files:
            fit.images_from = self._runner.turn.id
        else:
            return False
        return True

    def calibrate(self, counted: int, context: int | None) -> None:
        """The estimate is never lowered, since a server that cuts a prompt in silence counts only the rest.

        A short prompt is mostly the template's own text, and a file's cost says nothing about text.
        """
        if context and counted > context / 4 and not self.files:
            self.fit.scale = max(1.0, counted / self.tokens)

    def _room(self, context: int | None) -> float:
        if context is None:
            return self.fit.most_tokens
        for_prompt = min(context * _FOR_THE_PROMPT, context - self._parameters.get("max_tokens", 0))
        return min(self.fit.most_tokens, float(max(for_prompt, context / 2)) / self.fit.scale)

    async def _select(self, room: float) -> list[Exchange]:
        """The newest exchanges that fit, and at least one. The files of older ones are not even read."""
        kept, total, pacer = list[tuple[Exchange, float]](), self._fixed_tokens, Pacer()
        for exchange in reversed(self._exchanges):
            tokens = await self._measure(exchange)
            if kept and not exchange.replies and self._fixed_tokens + tokens > room:
                continue  # This one was too long to be answered. Skip it, so that earlier ones can stay.
            if kept and total + tokens > room:
                break
            kept.append((exchange, total := total + tokens))
            if pacer.is_due:
                await pacer.pause()
        else:
            return [exchange for exchange, _ in reversed(kept)]
        if all(exchange.turn != self.fit.first_turn for exchange, _ in kept):
            roomy = [exchange.turn for exchange, total in kept if total <= room * _AFTER_A_CUT]
            self.fit.first_turn = min(roomy, default=kept[0][0].turn)
        count = 1 + max(place for place, (each, _) in enumerate(kept) if each.turn == self.fit.first_turn)
        return [exchange for exchange, _ in reversed(kept[:count])]

    async def _measure(self, exchange: Exchange) -> float:
        if exchange.tokens is None:
            content = exchange.user and exchange.user.get("content")
            if exchange.user and isinstance(content, list):
                await inline_uploads(self._runner, [exchange.user])
                urls = self._with_image_urls
                exchange.parts = await asyncio.to_thread(parts_of, content, with_image_urls=urls)
            elif isinstance(content, str) and content:
                exchange.parts = [content]
            files = sum(isinstance(part, Attachment) and part.part is not None for part in exchange.parts)
            exchange.tokens = sum(map(_estimate, exchange.texts())) + files * _FILE_TOKENS
        return exchange.tokens

    def _with_files_that_pass(self, exchange: Exchange) -> Exchange:
        """A file of this prompt is never left out, since the model would answer as if it had read it."""
        parts = list(exchange.parts)
        for place, file in enumerate(parts):
            if isinstance(file, str):
                continue
            if file.part is None and not self._is_earlier(exchange):
                raise TurnError(_why_not(file), "unsupported_file")
            given_from = self.fit.images_from if file.is_image else self.fit.other_files_from
            if file.part is None or exchange.turn < given_from:
                parts[place] = file.stand_in
                self.left_out.append(file.name)
        return dataclasses.replace(exchange, parts=parts)

    def _is_earlier(self, exchange: Exchange) -> bool:
        return exchange.turn < self._runner.turn.id


def _why_not(file: Attachment) -> str:
    advice = (
        "Attach its content, and not a link" if file.is_link else "It takes text, images, PDF, WAV and MP3"
    )
    return f"The model cannot be given {file.name}. {advice}."


def _estimate(text: str) -> float:
    """Words take a token for four or five letters, while digits and punctuation take nearly one each."""
    sample = text[:: 1 + len(text) // _SAMPLE_CHARS]
    data = sample.encode(errors="replace")
    not_letters = data.translate(None, _LETTERS)
    signs = len(not_letters.translate(None, _NOT_ASCII))
    tokens = (len(data) - len(not_letters)) / 4.5 + (len(not_letters) - signs) / 4 + signs * 0.8
    return _MESSAGE_TOKENS + tokens * len(text) / max(1, len(sample))
