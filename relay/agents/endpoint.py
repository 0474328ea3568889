"""An HTTP endpoint as a pool's agent: each turn is a POST, whose answer is a stream of JSON events.

The endpoint needs to keep no state. A subclass speaks one protocol: it builds the request from the log, and
translates the events to frames.
"""

import contextlib
import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from http.cookiejar import DefaultCookiePolicy
from typing import NoReturn, Protocol
from urllib.parse import quote

import httpx2

from relay import tracing
from relay.agents.workers.dispatcher import Dispatcher
from relay.agents.workers.runner import TurnRunner
from relay.client.http import http_url
from relay.pacing import Pacer
from relay.protocol import jsontext
from relay.protocol.conversation.items import Object, object_or_empty
from relay.protocol.errors import RelayError, TurnError, is_about_frame
from relay.protocol.options import Offer
from relay.protocol.subjects import subject_of
from relay.protocol.work import MAX_HISTORY_TURNS
from relay.settings import Settings, flag, secret
from relay.supervisor import Task

logger = logging.getLogger("relay.worker")

_CONNECT_SECONDS = 10
_PRINTABLE_BUT_PERCENT = "".join(chr(code) for code in range(0x21, 0x7F) if chr(code) != "%")


class EndpointError(Exception):
    """Users may see this error's text, so it names the cause and never quotes the URL or headers."""


class Translator(Protocol):
    """Makes frames of one response's events."""

    @property
    def is_done(self) -> bool:
        """Whether the response's last event has come."""

    def add(self, data: str) -> list[Object]:
        """The frames for one event. Raises ValueError for one that the protocol's own client would refuse."""

    def end_of_stream(self) -> list[Object]:
        """The response has ended before `is_done`. Raises EndpointError if it is then incomplete."""


class Endpoint(ABC):
    protocol: str
    """The protocol's name, as error messages have it."""
    setting: str
    """The setting that has the URL. The headers are in the one that adds `_headers` to its name."""
    title = "The agent's endpoint"
    """What users' error messages call it."""

    def __init__(self, agent: str, settings: Settings) -> None:
        """Raises ValueError for a URL or headers that cannot work."""
        advice = f"{flag(self.setting)} must be a URL like http://127.0.0.1:8000/"
        self._url, self._headers = (
            http_url(getattr(settings, self.setting), advice),
            self._own_headers(settings),
        )
        self._sends_identity = True
        self.max_frame_bytes = settings.max_frame_bytes
        self.max_turns = MAX_HISTORY_TURNS if settings.history_turns is None else settings.history_turns + 1
        """How many turns the endpoint is given, with the running one."""
        self._dispatcher = Dispatcher(agent, settings, Offer(), is_stateless=True)
        self._failures = self._dispatcher.metrics.counter("agent_crashes", "Turns whose endpoint failed.")

    async def run(self, *, until_signal: bool = True) -> None:
        """Serve prompts until `stop` or a signal, and then let running turns finish."""
        serve = self._dispatcher.serve_until_signal if until_signal else self._dispatcher.serve
        timeout = httpx2.Timeout(None, connect=_CONNECT_SECONDS)  # --max-turn-seconds limits the rest.
        async with httpx2.AsyncClient(
            headers=self._headers, timeout=timeout, limits=httpx2.Limits(max_connections=None)
        ) as self._http:
            # A cookie that one user's response sets must not go with another user's request.
            self._http.cookies.jar.set_policy(DefaultCookiePolicy(allowed_domains=[]))
            await serve(self.answer, **await self.start())

    def stop(self) -> None:
        self._dispatcher.stop()

    async def start(self) -> dict[str, Task]:
        """Called before the first prompt is taken. Returns the tasks that are to run beside the turns."""
        return {}

    @abstractmethod
    async def answer(self, runner: TurnRunner) -> None:
        """Run one turn, or go on with one that was suspended."""

    async def post(self, runner: TurnRunner, body: Object, translator: Translator) -> None:
        """Post the body and store the answer. Raises TurnError if the endpoint fails."""
        with self.reporting(runner):
            await self.stream(runner, body, translator)

    @contextlib.contextmanager
    def reporting(self, runner: TurnRunner) -> Iterator[None]:
        """Count and log an EndpointError, and raise it as the turn's error."""
        try:
            yield
        except EndpointError as error:
            self._failures.inc()
            what = self.redact(str(error))
            facts = {"session": runner.session, "cause": self.redact(repr(error.__cause__))}
            logger.error("The %s endpoint %s", self.protocol, what, extra={"facts": facts})
            raise TurnError(f"{self.title} {what}.", "agent_error") from None

    @contextlib.contextmanager
    def storing(self) -> Iterator[None]:
        """A frame that the log refuses is the endpoint's fault."""
        try:
            yield
        except RelayError as error:
            if not is_about_frame(error):
                raise
            raise EndpointError(f"sent what cannot be stored: {error}") from error

    def redact(self, text: str) -> str:
        """An error's text as it may be shown."""
        return text

    async def refuse(self, response: httpx2.Response) -> NoReturn:
        """Raise the error for a response that has a status other than 2xx, or is no event stream."""
        if response.is_success:
            raise EndpointError("did not answer with an event stream")
        raise EndpointError(f"answered {response.status_code}")

    async def stream(self, runner: TurnRunner, body: Object, translator: Translator) -> None:
        """Like `post`, but raises EndpointError, so that the caller can try again."""
        with self.storing():
            await self._stream(runner, jsontext.dumps(body), translator)

    async def _stream(self, runner: TurnRunner, body: bytes, translator: Translator) -> None:
        has_answered, pacer = False, Pacer()
        trace = tracing.valid(object_or_empty(runner.params.get("_meta")))
        identity = identity_headers(runner) if self._sends_identity else {}
        headers = {"Content-Type": "application/json", **trace, **identity}
        # A snapshot gives back all that was posted, perhaps with more escapes.
        event_bytes = self.max_frame_bytes + 3 * len(body)
        try:
            async with self._http.sse(
                self._url, method="POST", content=body, headers=headers, max_event_size=event_bytes
            ) as source:
                has_answered, response = True, source.response
                if not (
                    response.is_success and "text/event-stream" in response.headers.get("content-type", "")
                ):
                    await self.refuse(response)
                async for message in source:
                    for frame in translator.add(message.data) if message.data else ():
                        await runner.turn.send_translated(frame)
                    if translator.is_done:
                        return
                    if pacer.is_due:  # One read of the socket may bring thousands of events.
                        await pacer.pause()
            for frame in translator.end_of_stream():
                await runner.turn.send(frame)
        except httpx2.SSEError as error:
            raise EndpointError("sent an event that is too large") from error
        except httpx2.RequestError as error:
            raise EndpointError("broke off" if has_answered else "cannot be reached") from error
        except (ValueError, RecursionError) as error:
            raise EndpointError(f"sent what is not {self.protocol}: {error}") from error

    def _own_headers(self, settings: Settings) -> list[tuple[str, str]]:
        """An error gives the line's number and not its text, which may be a secret."""
        headers = []
        for number, line in enumerate(secret(settings, f"{self.setting}_headers").splitlines(), 1):
            match = re.fullmatch(r"\s*([\w-]+):\s*([ -~]*?)\s*", line, re.ASCII)
            if match and match[1].lower().startswith("relay-"):
                raise ValueError(f"line {number} of the {self.protocol} headers: only the relay sets Relay-*")
            if match:
                headers.append((match[1], match[2]))
            elif line.strip():
                raise ValueError(
                    f"line {number} of the {self.protocol} headers is not like `Name: value`, in ASCII"
                )
        return headers


def identity_headers(runner: TurnRunner) -> dict[str, str]:
    """Who is asking. These come from the log and from tokens, so no client can choose them.

    A header holds only printable ASCII, so any other character and `%` are percent-encoded. The claims are
    JSON, which has escapes of its own.
    """
    known = {
        "Relay-Subject": subject_of(runner.params),
        "Relay-Session": runner.session,
        "Relay-Turn": str(runner.turn.id),
        "Relay-Answered-By": runner.progress.answered_by,
    }
    claims = {"Relay-Claims": json.dumps(runner.claims, separators=(",", ":"))} if runner.claims else {}
    return claims | {
        name: quote(text, _PRINTABLE_BUT_PERCENT, errors="surrogatepass")
        for name, text in known.items()
        if text is not None
    }
