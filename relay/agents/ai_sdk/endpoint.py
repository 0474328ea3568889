"""Answers each prompt by posting the chat to an AI SDK route, as `DefaultChatTransport` would."""

from typing import NoReturn

import httpx2

from relay import tracing
from relay.agents.cancelling import until
from relay.agents.endpoint import Endpoint, EndpointError
from relay.agents.workers.files import has_files, inline_files, inlined_by_url
from relay.agents.workers.runner import TurnRunner
from relay.dialects.ai_sdk.recording import ChunkRecorder
from relay.dialects.chat.content import File
from relay.protocol import jsontext
from relay.protocol.conversation.ai_sdk_frames import AI_SDK_META
from relay.protocol.conversation.items import Object, object_or_empty, objects_in
from relay.protocol.errors import TurnError
from relay.protocol.jsontext import member
from relay.protocol.work import AiSdkChat

_MAX_REFUSAL_CHARS = 4096
_STOP_REASONS = {"length": "max_tokens", "content-filter": "refusal"}
_NOT_FROM_THE_BODY = ("relay", "id", "messages", "message", "trigger", "messageId", *tracing.FIELDS)


class AiSdkEndpoint(Endpoint):
    protocol, setting = "AI SDK", "ai_sdk"

    async def answer(self, runner: TurnRunner) -> None:
        turn = runner.turn
        response = _Response(recorder := ChunkRecorder(turn.session))
        await turn.send(recorder.start())
        async with until(turn.cancelled):
            chat = await runner.read_earlier(runner.work.ai_sdk_chat, turn.session, turn.id, self.max_turns)
            await _inline_files(runner, chat.messages)
            if chat.has_earlier or chat.is_cut:
                await runner.notice_partial_history()
            await self.post(runner, _body(chat, runner.params), response)
        if turn.cancelled.is_set():
            return
        if response.error is not None:
            raise TurnError(response.error)
        if requests := recorder.requests():
            await runner.suspend(requests)
        turn.stop_reason = response.stop_reason

    async def refuse(self, response: httpx2.Response) -> NoReturn:
        """`useChat` shows a refusal's body as its error, and routes rely on that, as for a rate limit."""
        if response.is_client_error and "html" not in response.headers.get("content-type", ""):
            text = ""
            async for part in response.aiter_text():
                if len(text := text + part) > _MAX_REFUSAL_CHARS:
                    await super().refuse(response)
            if text:
                raise TurnError(text)
        await super().refuse(response)


class _Response:
    """Translates the route's response, and notes how it has ended."""

    def __init__(self, recorder: ChunkRecorder) -> None:
        self.is_done = False
        self.error: str | None = None
        self.stop_reason: str | None = None
        self._recorder = recorder

    def add(self, data: str) -> list[Object]:
        if data == "[DONE]":
            self.is_done = True
            return []
        found = self._recorder.add(chunk := jsontext.loads(data))
        if chunk["type"] == "error":  # A client reads no further.
            self.is_done, self.error = True, chunk["errorText"]
        elif chunk["type"] == "abort":
            self.stop_reason = "cancelled"
        elif chunk["type"] == "finish" and self.stop_reason != "cancelled":
            self.stop_reason = _STOP_REASONS.get(str(chunk.get("finishReason")), "end_turn")
        return found

    def end_of_stream(self) -> list[Object]:
        if self.stop_reason is None:
            raise EndpointError("broke off before `finish` or `[DONE]`")
        return []


def _body(chat: AiSdkChat, prompt: Object) -> Object:
    """`prompt` is the `params` of the turn's prompt, whose `_meta` has the members of the page's `body`."""
    meta = object_or_empty(prompt.get("_meta"))
    form, given = (
        object_or_empty(member(meta, "relay", AI_SDK_META)),
        meta if chat.body is None else chat.body,
    )
    if not form:  # An AG-UI client's own members are in `forwardedProps`.
        given = given | object_or_empty(given.get("forwardedProps"))
    body = {name: value for name, value in given.items() if name not in _NOT_FROM_THE_BODY}
    body |= {"id": chat.id, "messages": chat.messages, "trigger": form.get("trigger", "submit-message")}
    last = chat.messages[-1] if chat.messages else {}
    if last.get("role") == "assistant":
        body |= {"trigger": "submit-message", "messageId": last.get("id")}
    elif "messageId" in form:
        body["messageId"] = form["messageId"]
    return body | {"message": last} if form.get("hasMessage") else body


async def _inline_files(runner: TurnRunner, messages: list[Object]) -> None:
    """Give the route the content of each uploaded file in place of its URL, which it cannot read."""
    fetched = inlined_by_url(runner.session, runner.params["prompt"], runner.prompt)
    for part in (
        part for each in messages if each["role"] == "user" for part in objects_in(each.get("parts"))
    ):
        if (
            part.get("type") != "file"
            or not isinstance(url := part.get("url"), str)
            or url.startswith("data:")
        ):
            continue
        if has_files(
            runner.session, link := [File.at(url, part.get("mediaType"), part.get("filename")).block()]
        ):
            [block] = [known] if (known := fetched.get(url)) else await inline_files(runner, link)
            if file := File.of(block):
                part |= {"url": file.as_url, "mediaType": file.media_type}
