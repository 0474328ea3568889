"""Responses and their items as the log has them, made from folded turns by the same encoder."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from relay.dialects.chat import page_tools
from relay.dialects.chat.content import File
from relay.dialects.openai.encoder import Response, ResponseEncoder
from relay.dialects.openai.ids import ResponseId
from relay.dialects.openai.requests import FOR_THE_AGENT, OPENAI_META
from relay.protocol import turns
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.items import Object, is_text, object_or_empty
from relay.protocol.conversation.revisions import as_if_revised, prompt_params_in
from relay.protocol.jsontext import as_text, member
from relay.protocol.pausable import Pausable

_UNLESS_GIVEN: Object = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}


class StoredTurn(NamedTuple):
    """All of it may have placeholders."""

    prompt: Object
    responses: list[Response]
    texts: dict[str, str]

    def find(self, wanted: ResponseId) -> Response | None:
        """A response that follows a pause exists once the pause is over, or somebody has answered."""
        found = next((each for each in self.responses if each.id == wanted), None)
        return found if found and (not wanted.after or found.answers or found.is_over) else None

    def head(self, response: Response, pool: str) -> Object:
        if not (after := response.id.after):
            meta = object_or_empty(self.prompt.get("_meta"))
            return head_of(response.id, pool, meta, member(meta, "relay", OPENAI_META))
        # Requests that are open side by side may be answered only after a later pause.
        results = (
            request.result
            for each in self.responses
            for request, _ in each.answers
            if int(request.key) == after
        )
        meta = object_or_empty(member(next(results, None), "_meta"))
        return head_of(response.id, pool, meta.get(page_tools.INPUT_META), meta.get(OPENAI_META))

    def document(self, response: Response, pool: str) -> Object:
        return self.head(response, pool) | response.outcome | {"output": response.output.shown}

    def input_items(self, response: Response, call_ids: Mapping[str, str]) -> list[Object]:
        """`call_ids` has the `call_id` that the caller was given for each of the agent's own ids."""
        if response.id.after:
            return [item for _, item in response.answers]
        items: list[Object] = [
            {"type": "function_call_output", "call_id": call_ids.get(result.call_id, result.call_id)}
            | {"output": as_text(result.output)}
            for result in page_tools.results_in_prompt(self.prompt)
        ]
        if parts := list(filter(None, map(_input_part, page_tools.user_blocks(self.prompt)))):
            items.append({"type": "message", "role": "user", "content": parts})
        name = partial(response.id.item, "in", response.id.turn)
        return [{"id": name(number), **item, "status": "completed"} for number, item in enumerate(items)]


def head_of(response: ResponseId, pool: str, meta: object, kept: object) -> Object:
    """The members of a response that its request has settled. `kept` is None for another API's request."""
    # Another client's `_meta` may have members of these names, in other forms.
    given = {name: value for name, value in object_or_empty(meta).items() if name in FOR_THE_AGENT}
    return {
        "id": str(response),
        "object": "response",
        "created_at": (response.after or response.turn) // 1_000_000,
        "model": pool,
        "conversation": {"id": response.session},
        **_UNLESS_GIVEN,
        **(given if kept is not None else {}),
        "previous_response_id": member(kept, "previous_response_id"),
        "metadata": member(kept, "metadata") or {},
        "background": member(kept, "background") is True,
        "store": True,
    }


def stored_turn(session: str, pool: str, turn: FoldedTurn) -> Pausable[StoredTurn]:
    return turn.view(("openai", pool), partial(_stored_turn, session, pool, turn))


def _stored_turn(session: str, pool: str, turn: FoldedTurn) -> Pausable[StoredTurn]:
    encoder, entries = ResponseEncoder(session, turn.id, pool), turn.entries
    if entries and entries[-1].position > turn.last:  # Later turns have revised this one.
        entries = yield from as_if_revised(turn.id, entries)
    for entry in entries:
        encoder.encode(entry)
        if entry.mark == turns.END:
            break
        yield
    encoder.close_running()
    without_content = (each for each in turn.entries if each.mark != turns.CONTENT)
    prompt = prompt_params_in((yield from as_if_revised(turn.id, without_content))) if turn.has_start else {}
    return StoredTurn(prompt, encoder.responses, encoder.texts)


def _input_part(block: Object) -> Object | None:
    if is_text(block):
        return {"type": "input_text", "text": block["text"]}
    if (file := File.of(block)) is None:
        return None
    if file.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": file.as_url, "detail": "auto"}
    content = {"file_url": file.url} if file.url else {"file_data": file.as_url}
    return {"type": "input_file", "filename": file.name, **content}
