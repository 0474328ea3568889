"""Answers each prompt by posting the chat to a server of OpenAI's Chat Completions API."""

import asyncio
import contextlib
import dataclasses
import logging
import posixpath
import re
from collections import OrderedDict
from pathlib import Path
from typing import NoReturn

import httpx2

from relay import tracing
from relay.agents.cancelling import until
from relay.agents.endpoint import Endpoint, EndpointError
from relay.agents.openai.completion import Completion
from relay.agents.openai.messages import Outline, outline_of
from relay.agents.openai.models import Models
from relay.agents.openai.redaction import Redactor
from relay.agents.openai.refusals import Refusal
from relay.agents.openai.request import Fit, Request
from relay.agents.workers.runner import TurnRunner
from relay.dialects.chat import text_files
from relay.pacing import paced
from relay.protocol import frames, jsontext
from relay.protocol.conversation.items import Object
from relay.protocol.work import MAX_HISTORY_TURNS
from relay.retries import Backoff
from relay.settings import Settings, read_file
from relay.supervisor import Task

logger = logging.getLogger("relay.worker")

_RETRIES = 2
_MOST_REPEATS, _MOST_WAIT_SECONDS, _NOTICED_WAIT_SECONDS = 5, 120.0, 5.0
_ASK_SECONDS = 5.0
_USAGE_SECONDS = 5.0
"""How long a response may stay open after its finish reason, before the turn ends without its usage."""
_MAX_ERROR_BYTES, _MAX_LIST_BYTES = 64 * 1024, 16 * 1024 * 1024
_MOST_FITS = 10_000
_SECRET_NAME = re.compile("auth|key|token|secret|sig|cookie", re.IGNORECASE)


class OpenAiEndpoint(Endpoint):
    protocol, setting, title = "Chat Completions", "openai", "The model's server"

    def __init__(self, agent: str, settings: Settings) -> None:
        if settings.retries is None:  # A completion has no side effects.
            settings = dataclasses.replace(settings, retries=_RETRIES)
        super().__init__(agent, settings)
        self._settings, self._instructions = settings, _instructions(settings)
        self._sends_identity = settings.openai_identity
        path = self._url.path.rstrip("/")
        self._base = path.removesuffix("/chat/completions") if path else "/v1"
        self._url = self._url_of("chat/completions")
        if (key := _api_key(settings)) and all(name.lower() != "authorization" for name, _ in self._headers):
            self._headers.append(("Authorization", f"Bearer {key}"))
        given = [*self._headers, *self._url.params.multi_items()]
        hidden = [value.rpartition(" ")[2] for name, value in given if _SECRET_NAME.search(name)]
        self._redactor = Redactor([key, self._url.password, *hidden])
        self.models = Models(settings, self._ask, self._dispatcher.announce)
        self._fits = OrderedDict[tuple[str, str | None], Fit]()
        self._reasoning_members: dict[str | None, str] = {}

    async def start(self) -> dict[str, Task]:
        await self.models.refresh()
        return {"models": self.models.keep_current}

    async def answer(self, runner: TurnRunner) -> None:
        async with until(runner.turn.cancelled):
            with self.reporting(runner):
                await self._answer(runner)

    async def refuse(self, response: httpx2.Response) -> NoReturn:
        body = await _read_body(response, _MAX_ERROR_BYTES)
        if response.is_success and not jsontext.member(body, "error"):
            await super().refuse(response)
        raise Refusal(response.status_code, body, response.headers, self._redactor)

    def redact(self, text: str) -> str:
        return self._redactor.error(text)

    async def _answer(self, runner: TurnRunner) -> None:
        model = await self.models.choose((await runner.config()).get("model"))
        tracing.annotate({"gen_ai.request.model": model})
        outline, is_whole = await self._read_history(runner)
        fit = dataclasses.replace(self._fits.get((runner.session, model)) or Fit())
        urls = self._settings.openai_image_urls
        request = Request(runner, outline, fit, self._instructions, with_image_urls=urls)
        completion = await self._complete(runner, request, model)
        tracing.annotate({"gen_ai.response.model": self.redact((completion.model or "")[:200])})
        if completion.is_from_ollama:
            await self._notice_what_ollama_left_out(runner, request, model)
        request.calibrate(completion.prompt_tokens, self.models.context_of(model))
        self._remember(runner.session, model, fit, completion)
        with self.storing():
            for frame in completion.tool_calls(request.tool_names, outline.call_ids if is_whole else None):
                await runner.turn.send(frame)
        runner.turn.stop_reason = completion.stop_reason

    async def _read_history(self, runner: TurnRunner) -> tuple[Outline, bool]:
        """Also returns whether that is the whole chat."""
        read, turn = runner.work.ag_ui_thread, runner.turn
        thread = await runner.read_earlier(read, turn.session, turn.id, self.max_turns)
        outline, is_whole = await paced(outline_of(thread)), not (thread.has_earlier or thread.is_cut)
        if thread.has_earlier and not any(each.user for each in outline.exchanges):
            # Each tool's result is a turn, and --history-turns must not separate it from its question.
            thread = await runner.read_earlier(read, turn.session, turn.id, MAX_HISTORY_TURNS)
            outline = await paced(outline_of(thread))
            is_whole = len(outline.exchanges) < 2 and not thread.is_cut
            del outline.exchanges[:-1]
        if not is_whole:
            await runner.notice_partial_history()
        return outline, is_whole

    async def _complete(self, runner: TurnRunner, request: Request, model: str | None) -> Completion:
        """Post the request until the server takes it, and store the answer."""
        timer = _RepeatTimer(runner)
        while True:
            body = await request.body(
                model, self.models.context_of(model), self._reasoning_members.get(model)
            )
            if not request.is_whole:
                await runner.notice_partial_history()
            completion = Completion(runner.session, self._redactor, self.max_frame_bytes)
            if request.left_out:
                completion.preface = [frames.update(runner.session, _files_notice(request.left_out))]
            try:
                await self._post(runner, body, completion)
            except Refusal as refusal:
                if completion.has_output:
                    raise
                if not request.adapt(refusal):
                    await timer.wait(refusal)
            else:
                return completion

    async def _post(self, runner: TurnRunner, body: Object, completion: Completion) -> None:
        try:
            async with asyncio.timeout(None) as limit:
                now = asyncio.get_running_loop().time
                completion.on_finish = lambda: limit.reschedule(now() + _USAGE_SECONDS)
                await self.stream(runner, body, completion)
        except (TimeoutError, EndpointError) as error:
            is_cut_off = isinstance(error, TimeoutError) or isinstance(error.__cause__, httpx2.RequestError)
            if not (is_cut_off and completion.stop_reason):  # After that, only the usage is still to come.
                raise
        finally:
            runner.turn.usage.update(completion.usage)
        with self.storing():
            for frame in completion.closing_frames:
                await runner.turn.send(frame)

    async def _notice_what_ollama_left_out(
        self, runner: TurnRunner, request: Request, model: str | None
    ) -> None:
        with contextlib.suppress(EndpointError):  # A proxy may pass on only OpenAI's routes.
            await self.models.read_ollama_context(model)
            images = [file.name for file in request.files if file.is_image]
            if images and await self.models.lacks_vision_in_ollama(model):
                await runner.turn.update(_files_notice(images))
        if (context := self.models.context_of(model)) and request.tokens * request.fit.scale > context:
            await runner.notice_partial_history()

    def _remember(self, session: str, model: str | None, fit: Fit, completion: Completion) -> None:
        if completion.reasoning_member:
            self._reasoning_members[model] = completion.reasoning_member
        self._fits.pop((session, model), None)
        if fit != Fit():
            self._fits[session, model] = fit
        if len(self._fits) > _MOST_FITS:
            self._fits.popitem(last=False)

    async def _ask(self, path: str, body: Object | None) -> object:
        # A connection that is kept might be closed by the server just as a completion is posted on it.
        method, url, headers = "POST" if body else "GET", self._url_of(path), {"Connection": "close"}
        try:
            async with (
                asyncio.timeout(_ASK_SECONDS),
                self._http.stream(method, url, json=body, headers=headers) as response,
            ):
                if not response.is_success:
                    await self.refuse(response)
                return await _read_body(response, _MAX_LIST_BYTES)
        except (httpx2.RequestError, TimeoutError) as error:
            raise EndpointError("cannot be reached") from error

    def _url_of(self, path: str) -> httpx2.URL:
        return self._url.copy_with(path=posixpath.normpath(f"{self._base}/{path}"))


class _RepeatTimer:
    """Waits before each repeat of a request, and raises when there is to be none."""

    def __init__(self, runner: TurnRunner) -> None:
        self._runner, self._backoff, self._repeats, self._seconds = runner, Backoff(0.5, 8), 0, 0.0

    async def wait(self, refusal: Refusal) -> None:
        if not refusal.is_retryable or self._repeats == _MOST_REPEATS:
            raise refusal
        seconds = self._backoff.fail(0) if (asked := refusal.retry_after) is None else asked
        if self._seconds + seconds > _MOST_WAIT_SECONDS:
            raise EndpointError(f"{refusal}. Try again in {seconds:.0f} seconds")
        facts = {"session": self._runner.session, "status": refusal.status, "seconds": round(seconds, 1)}
        logger.warning("The model's server is busy or failing, and is asked again", extra={"facts": facts})
        if self._seconds < _NOTICED_WAIT_SECONDS <= self._seconds + seconds:
            notice = frames.notice(
                "The model's server is busy, and will be asked again.", "model_busy", "info"
            )
            await self._runner.turn.update(notice)
        self._repeats, self._seconds = self._repeats + 1, self._seconds + seconds
        await asyncio.sleep(seconds)


def _files_notice(names: list[str]) -> Object:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return frames.notice(f"The model was not given {', '.join(names[-5:])}{more}.", "files_left_out")


async def _read_body(response: httpx2.Response, most_bytes: int) -> object:
    """Its JSON, or else its text. A proxy's page of HTML says no more than its status."""
    data = bytearray()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_ASK_SECONDS):
            async for part in response.aiter_bytes():
                data += part
                if len(data) > most_bytes:
                    break
    try:
        return jsontext.loads(bytes(data))
    except (ValueError, RecursionError):
        return "" if "html" in response.headers.get("content-type", "") else data.decode(errors="replace")


def _api_key(settings: Settings) -> str:
    """The file wins, since a shell may have OPENAI_API_KEY for other programs."""
    has_file = settings.openai_api_key_file
    key = read_file(settings, "openai_api_key_file") if has_file else settings.openai_api_key.strip()
    if not re.fullmatch("[!-~]*", key):  # httpx's own error would quote it.
        raise ValueError("the API key must be one word of ASCII")
    return key


def _instructions(settings: Settings) -> str:
    if not (path := settings.instructions_file):
        return settings.instructions.strip()
    if settings.instructions:
        raise ValueError("give --instructions or --instructions-file, not both")
    try:
        decoded = text_files.decode(Path(path).read_bytes())
    except OSError as error:
        raise ValueError(f"--instructions-file: cannot read {path}: {error.strerror}") from None
    if decoded is None:
        raise ValueError(f"--instructions-file: {path} is not plain text")
    return re.sub("\r\n?", "\n", decoded[0].removeprefix("\ufeff")).strip()
