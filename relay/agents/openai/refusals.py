"""Reads a server's error: what it says, and whether waiting or a smaller request would help. No I/O."""

import re
from collections.abc import Mapping

from relay.agents.endpoint import EndpointError
from relay.agents.openai.redaction import Redactor
from relay.protocol import jsontext
from relay.protocol.conversation.items import string_or
from relay.protocol.jsontext import member
from relay.retries import parse_retry_after

_SHOWN_CHARS, _READ_CHARS = 400, 4000
_ABOUT_THE_KEY = (401, 403, 407)
# OpenAI and vLLM speak of the context's length or window, llama.cpp of its size, and LiteLLM names a class.
_TOO_LONG = re.compile(
    r"context[ _]?(length|window|size|limit)|(prompt|input) is too long|maximum model length"
    r"|maximum number of tokens allowed",
    re.IGNORECASE,
)
_TOKEN_COUNT = re.compile(r"\b([1-9][0-9]{1,8}) (?:input )?(?:tokens|maximum)")
_ABOUT_MEDIA = re.compile(r"\b(image|audio)(:|[ _](input|url|data|file))|multimodal", re.IGNORECASE)


class Refusal(EndpointError):
    """An answer with an error's status, or an error inside a 200, whose `code` may stand for the status."""

    def __init__(self, status: int, body: object, headers: Mapping[str, str], redactor: Redactor) -> None:
        body = body[0] if isinstance(body, list) and body else body
        error = member(body, "error") or member(body, "detail") or body
        code = str(member(error, "code"))
        is_inside = 200 <= status < 300
        self.status = int(code) if is_inside and re.fullmatch("[45][0-9][0-9]", code) else status
        said = jsontext.as_text(member(error, "message") or error or "")
        said = " ".join(redactor.error(said[:_READ_CHARS]).split())
        self._text = f"{code} {string_or(member(error, 'type'), '')} {said}"
        self._headers = headers
        cause = "sent an error" if is_inside else f"answered {status}"
        if self.status in _ABOUT_THE_KEY:  # The rest is about the operator's account.
            cause += ", so the worker's API key is missing, wrong or lacks a right"
        elif 300 <= status < 400:
            cause += ", a redirect, which the worker does not follow"
        elif said:
            cause += f": {said[:_SHOWN_CHARS].rstrip('.')}"
        super().__init__(cause)

    def mentions(self, word: str) -> bool:
        return word in self._text

    @property
    def is_too_long(self) -> bool:
        is_other = self.status in (*_ABOUT_THE_KEY, 429)
        return self.status == 413 or (not is_other and _TOO_LONG.search(self._text) is not None)

    @property
    def share_that_fits(self) -> float:
        """Most servers name the context's size and the request's, in either order."""
        counts = [int(count) for count in _TOKEN_COUNT.findall(self._text)[:2]]
        return min(counts) / max(counts) if counts else 1.0

    @property
    def is_about_request(self) -> bool:
        """llama.cpp answers 500 to an image for a model that cannot see."""
        if self.status in (200, 500):
            return _ABOUT_MEDIA.search(self._text) is not None
        return self.status in (400, 415, 422)

    @property
    def is_retryable(self) -> bool:
        if self._headers.get("x-should-retry") == "false" or self.mentions("insufficient_quota"):
            return False
        return (self.status == 429 or self.status >= 500) and not (self.is_about_request or self.is_too_long)

    @property
    def retry_after(self) -> float | None:
        return parse_retry_after(self._headers.get("retry-after", ""))
