"""The server's models, as the pool's option `model`, and what the server says of each."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from relay.agents.endpoint import EndpointError
from relay.agents.openai.refusals import Refusal
from relay.protocol import options
from relay.protocol.conversation.items import Object, objects_in
from relay.protocol.errors import TurnError
from relay.protocol.jsontext import member
from relay.protocol.options import Offer, OptionPolicy
from relay.retries import Backoff
from relay.settings import Settings

logger = logging.getLogger("relay.worker")

REFRESH_SECONDS = 30.0
_OPTION: Object = {"id": "model", "name": "Model", "category": "model"}

Ask = Callable[[str, Object | None], Awaitable[object]]
"""Gets a path beside `chat/completions`, or posts a body to it. Raises EndpointError."""


class Models:
    def __init__(self, settings: Settings, ask: Ask, announce: Callable[[Offer], None]) -> None:
        """Raises ValueError for a --config or an --allow-config that cannot work."""
        self._policy = OptionPolicy(settings.config, settings.allow_config)
        pairs = [each.partition("=") for each in (*settings.config, *settings.allow_config)]
        if others := sorted({name for name, _, _ in pairs} - {"model"}):
            raise ValueError(f"--openai has only the option model, and not {others[0]}")
        self._named = list(dict.fromkeys(value for _, _, value in pairs if value))
        """The models that the flags name. They are offered even if the server does not list them."""
        self._ask, self._announce, self._given_context = ask, announce, settings.context_tokens
        self._listed: list[str] = []
        self._contexts: dict[str | None, int] = {}
        self._lock, self._asked_at = asyncio.Lock(), 0.0
        self.default = self._policy.defaults.get("model") or next(iter(self._named), None)
        self.offer, self.has_asked = Offer(), asyncio.Event()
        self.error: EndpointError | None = None
        """Why the list could not be read last time."""

    def context_of(self, model: str | None) -> int | None:
        return self._given_context or self._contexts.get(model)

    async def choose(self, wanted: object) -> str | None:
        """The model for a session. With None, the request names none, which a server of one model takes."""
        if (wanted is None and not self.default) or (wanted is not None and self._refusal(wanted)):
            await self.refresh()
        if wanted is None:
            return self.default
        if refusal := self._refusal(wanted):
            if self._is_down:
                raise EndpointError(str(self.error))
            raise TurnError(f"The chat's model cannot be used: {refusal}.", "not_offered")
        return str(wanted)

    async def keep_current(self) -> None:
        backoff = Backoff(0.5, REFRESH_SECONDS / 6)
        while True:
            await asyncio.sleep(backoff.fail(0) if self._is_down else REFRESH_SECONDS)
            await self.refresh()

    async def refresh(self) -> None:
        """Callers that come together share one request. A failure leaves the last list in place."""
        called_at = time.monotonic()
        async with self._lock:
            if self._asked_at > called_at:
                return
            self._asked_at = time.monotonic()
            try:
                answer = await self._ask("models", None)
            except EndpointError as error:
                if str(error) != str(self.error):
                    logger.warning("Cannot list the models: the model's server %s", error)
                self.error = error
            else:
                self.error = None
                self._read(objects_in(answer if isinstance(answer, list) else member(answer, "data")))
            self._update_offer()
            self.has_asked.set()

    async def read_ollama_context(self, model: str | None) -> None:
        """Ollama cuts a long chat in silence. Only its own API has the size, while the model is loaded."""
        for each in objects_in(member(await self._ask("../api/ps", None), "models")):
            if each.get("name") in (model, f"{model}:latest") and _is_size(each.get("context_length")):
                self._contexts[model] = each["context_length"]

    async def lacks_vision_in_ollama(self, model: str | None) -> bool:
        """Ollama may also ignore an image in silence."""
        abilities = member(await self._ask("../api/show", {"model": model}), "capabilities")
        return isinstance(abilities, list) and "vision" not in abilities

    @property
    def _is_down(self) -> bool:
        """A server that has no such route is not down."""
        error = self.error
        return error is not None and (not isinstance(error, Refusal) or error.is_retryable)

    def _refusal(self, wanted: object) -> str | None:
        return self.offer.refusal("model", wanted)

    def _read(self, entries: list[Object]) -> None:
        entries = [each for each in entries if each.get("id") and isinstance(each["id"], str)]
        # The list does not say what a model can do, and an embedding model cannot chat.
        names = [each["id"] for each in entries]
        self._listed = [name for name in names if "embed" not in name.lower()] or names
        for each in entries:  # These are the names of vLLM, llama.cpp and most gateways.
            sizes = (each.get("max_model_len"), member(each, "meta", "n_ctx"), each.get("context_length"))
            if size := next(filter(_is_size, sizes), None):
                self._contexts[each["id"]] = size
        # Ollama lists the newest first, and pulling a model must not change the one that chats go on with.
        if not self._named and self._listed and self.default not in self._listed:
            self.default = self._listed[0]
            logger.info("Chose the default model", extra={"facts": {"model": self.default}})

    def _update_offer(self) -> None:
        entries = [{"value": name} for name in dict.fromkeys([*self._listed, *self._named])]
        found = options.listed([_OPTION | {"currentValue": self.default, "options": entries}])
        if (offer := Offer([self._policy.narrow(each) for each in found])) != self.offer:
            self.offer = offer
            self._announce(offer)


def _is_size(value: object) -> bool:
    return type(value) is int and 0 < value < 10**9
