"""Translates an AI SDK route's chunks to frames, and those frames back to the same chunks. No I/O.

Text, reasoning, files, links and tool calls become ACP updates, which any client can show. Such an update has
the rest of its chunk in `_meta.aiSdk`. Every other chunk is kept whole, in a notification.
"""

import secrets

from relay.dialects.chat.content import File
from relay.protocol import frames
from relay.protocol.conversation.ai_sdk_frames import AI_SDK_META, CHUNK_METHOD, RESPONSE_METHOD
from relay.protocol.conversation.items import FINAL_STATUSES, Object, object_or_empty
from relay.protocol.conversation.revisions import revision_frame
from relay.protocol.jsontext import member, without
from relay.protocol.permissions import ALLOW_OR_REJECT, permission_request

_TEXT_UPDATES = {"text": "agent_message_chunk", "reasoning": "agent_thought_chunk"}
_STRINGS = {
    **{f"{kind}-{step}": ("id",) for kind in _TEXT_UPDATES for step in ("start", "end")},
    **{f"{kind}-delta": ("id", "delta") for kind in _TEXT_UPDATES},
    "tool-input-start": ("toolCallId", "toolName"),
    "tool-input-delta": ("toolCallId", "inputTextDelta"),
    "tool-input-available": ("toolCallId", "toolName"),
    "tool-input-error": ("toolCallId", "toolName", "errorText"),
    "tool-approval-request": ("toolCallId", "approvalId"),
    "tool-approval-response": ("approvalId",),
    "tool-output-available": ("toolCallId",),
    "tool-output-error": ("toolCallId", "errorText"),
    "tool-output-denied": ("toolCallId",),
    "file": ("url", "mediaType"),
    "source-url": ("url", "sourceId"),
    "error": ("errorText",),
}
"""The members that must be strings, for the chunks that the relay has to understand."""
_MOVED = {"input": "rawInput", "output": "rawOutput"}


class ChunkRecorder:
    """For one response. Raises ValueError for a chunk that the SDK's own client would refuse."""

    def __init__(self, session: str) -> None:
        self._session = session
        self._texts: dict[tuple[str, str], str] = {}
        """The ACP `messageId` of each open text. A route may give every text the same id."""
        self._approvals: dict[str, Object] = {}
        """The requests for approval that the response has left open so far, by their calls."""
        self._in_step: list[Object] = []
        """What names each message and call of the current step in a revision."""
        self._open_calls: set[str] = set()
        """The current step's calls that have no outcome. Another input for such a call makes no new call."""

    def start(self) -> Object:
        return frames.notification(RESPONSE_METHOD, {"sessionId": self._session})

    def add(self, chunk: object) -> list[Object]:
        if not isinstance(chunk, dict) or not isinstance(chunk.get("type"), str):
            raise ValueError("a chunk has no type")
        for name in _STRINGS.get(chunk["type"], ()):
            if not isinstance(chunk.get(name), str):
                raise ValueError(f"{chunk['type']} has no {name}")
        return self._settled_approvals(chunk) + self._translate(chunk)

    def requests(self) -> list[Object]:
        """The permission requests for the approvals that are open at the response's end."""
        return [
            permission_request(
                self._session, {"toolCallId": call}, ALLOW_OR_REJECT, _meta={AI_SDK_META: chunk}
            )
            for call, chunk in self._approvals.items()
        ]

    def _settled_approvals(self, chunk: Object) -> list[Object]:
        """Nobody has to be asked for an approval that the route answers itself, takes back or fails after."""
        settled = []
        if chunk["type"] in ("error", "abort", "reset-step"):
            settled = list(self._approvals)
        elif chunk["type"] == "tool-approval-response":
            settled = [
                call for call, each in self._approvals.items() if each["approvalId"] == chunk["approvalId"]
            ]
        elif chunk["type"].startswith("tool-") and str(chunk.get("toolCallId")) in self._approvals:
            settled = [chunk["toolCallId"]]
        return [self._whole(self._approvals.pop(call)) for call in settled]

    def _translate(self, chunk: Object) -> list[Object]:
        kind, _, step = chunk["type"].partition("-")
        if kind in _TEXT_UPDATES and step in ("start", "delta", "end"):
            return self._text(kind, step, chunk)
        match chunk["type"]:
            case "error":  # The turn's ending has it.
                return []
            case "tool-approval-request":
                self._approvals[chunk["toolCallId"]] = chunk
                return []
            case "tool-input-available" | "tool-input-error":
                if chunk["toolCallId"] not in self._open_calls:  # An earlier step may have used the id too.
                    self._in_step.append({"toolCallId": chunk["toolCallId"], "latest": True})
                self._open_calls.add(chunk["toolCallId"])
                name, status = chunk["toolName"], "failed" if step == "input-error" else "pending"
                return [
                    self._tool("tool_call", chunk, title=chunk.get("title") or name, name=name, status=status)
                ]
            case "tool-output-available":
                status = "in_progress" if chunk.get("preliminary") else "completed"
                return [self._tool("tool_call_update", chunk, status=status)]
            case "tool-output-error" | "tool-output-denied":
                return [self._tool("tool_call_update", chunk, status="failed")]
            case "file" | "source-url":
                return [self._file(chunk)]
            case "start-step":
                self._in_step, self._open_calls = [], set()
            case "reset-step":
                return [*self._withdraw_step(), self._whole(chunk)]
        return [self._whole(chunk)]

    def _text(self, kind: str, step: str, chunk: Object) -> list[Object]:
        if step == "start":
            self._texts[kind, chunk["id"]] = self._new_message_id()
        if (message_id := self._texts.get((kind, chunk["id"]))) is None:
            raise ValueError(f"{chunk['type']} for {chunk['id'][:80]!r}, which has not been started")
        if step == "end":
            del self._texts[kind, chunk["id"]]
        if step != "delta" or not chunk["delta"]:
            return [self._whole(chunk, messageId=message_id)]
        content = {"type": "text", "text": chunk["delta"]}
        rest = None if len(chunk) == 3 else without(chunk, "delta")  # A plain token stays a plain frame.
        return [self._update(_TEXT_UPDATES[kind], rest, messageId=message_id, content=content)]

    def _tool(self, kind: str, chunk: Object, **fields: object) -> Object:
        fields |= {ours: chunk[name] for name, ours in _MOVED.items() if name in chunk}
        if fields["status"] in FINAL_STATUSES:
            self._open_calls.discard(chunk["toolCallId"])
        if fields["status"] == "failed":
            text = {"type": "text", "text": chunk.get("errorText", "The call was denied.")}
            fields["content"] = [{"type": "content", "content": text}]
        return self._update(kind, without(chunk, *_MOVED), toolCallId=chunk["toolCallId"], **fields)

    def _file(self, chunk: Object) -> Object:
        if chunk["type"] == "source-url":
            block = {"type": "resource_link", "uri": chunk["url"], "name": chunk.get("title") or chunk["url"]}
        else:
            block = File.at(chunk["url"], chunk["mediaType"], None).block()
        rest = without(chunk, "url") if _url_in(block) == chunk["url"] else chunk
        return self._update("agent_message_chunk", rest, messageId=self._new_message_id(), content=block)

    def _withdraw_step(self) -> list[Object]:
        names, self._in_step, self._open_calls, self._texts = self._in_step, [], set(), {}
        return [
            revision_frame(self._session, None, **name, withdrawn=True, _meta={AI_SDK_META: {}})
            for name in names
        ]

    def _new_message_id(self) -> str:
        self._in_step.append({"messageId": (message_id := "~" + secrets.token_urlsafe(6))})
        return message_id

    def _update(self, kind: str, rest: Object | None, **fields: object) -> Object:
        meta = {} if rest is None else {"_meta": {AI_SDK_META: rest}}
        return frames.update(self._session, {"sessionUpdate": kind, **fields, **meta})

    def _whole(self, chunk: Object, **params: object) -> Object:
        return frames.notification(CHUNK_METHOD, {"sessionId": self._session, "chunk": chunk, **params})


def chunk_in(frame: Object) -> Object | None:
    """The chunk that a frame was made of. None for a plain token, and for a frame that is from no route."""
    params = object_or_empty(frame.get("params"))
    update = object_or_empty(params.get("update"))
    chunk = (
        params.get("chunk") if frame.get("method") == CHUNK_METHOD else member(update, "_meta", AI_SDK_META)
    )
    if not isinstance(chunk, dict) or not isinstance(chunk.get("type"), str):
        return None
    moved = {name: update[ours] for name, ours in _MOVED.items() if ours in update}
    if isinstance(block := update.get("content"), dict):
        moved |= {"delta": block.get("text")} if chunk["type"].endswith("-delta") else {"url": _url_in(block)}
    return moved | chunk


def _url_in(block: Object) -> str | None:
    return file.as_url if (file := File.of(block)) else None
