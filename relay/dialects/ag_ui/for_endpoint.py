"""What a worker needs of the log in order to call an AG-UI endpoint."""

from collections.abc import Iterator, Sequence

from relay.dialects.ag_ui.ordering import call_ids_in
from relay.dialects.ag_ui.stored import StoredThread
from relay.protocol import frames, jsontext, turns
from relay.protocol.conversation.folded import FoldedTurn
from relay.protocol.conversation.items import Object
from relay.protocol.jsontext import member
from relay.protocol.pausable import Pausable
from relay.protocol.reads.entries import Entry
from relay.protocol.work import AgUiThread

ENDPOINT_ID_META = "agUiId"
"""The key in a request's `_meta` for the endpoint's own id of the interrupt. Clients may see another id."""


def thread_for_endpoint(
    path: Sequence[FoldedTurn], max_turns: int, *, is_cut: bool, has_forks: bool
) -> Pausable[AgUiThread]:
    """`path` ends with the turn that the worker runs."""
    thread, used_ids = StoredThread(), list[str]()
    yield from thread.read(path)
    thread.close_calls(thread.cut_off)
    first = path[-max_turns].id if len(path) > max_turns else 0
    for turn in path:
        used_ids += [
            name for entry in turn.entries if entry.mark == turns.ASK and (name := _endpoint_id(entry))
        ]
        yield
    return AgUiThread(
        list(_messages_since(thread, first)) if first else thread.messages,
        thread.state,
        has_earlier=bool(first),
        is_cut=is_cut,
        turn_of={str(name): turn for name, turn in thread.turn_of.items()},
        first_id_of=thread.first_id_of,
        prompt_turns={each.message["id"]: turn for turn, each in thread.prompts.items() if each.message},
        patch_bytes=len(jsontext.dumps(thread.patches)),
        answers=_last_answers(path[-1].entries) if path else {},
        used_ids=None if has_forks or is_cut else used_ids,
    )


def _messages_since(thread: StoredThread, first_turn: int) -> Iterator[Object]:
    """A tool's result goes with its call, since a model refuses it alone."""
    turn_of_call: dict[str, int] = {}
    for message in thread.messages:
        turn = thread.turn_of[message["id"]]
        turn_of_call |= dict.fromkeys(call_ids_in(message), turn)
        if message["role"] == "tool":
            turn = turn_of_call.get(str(message.get("toolCallId")), turn)
        if turn >= first_turn:
            yield message


def _last_answers(entries: Sequence[Entry]) -> dict[str, object]:
    """The result of each of the interrupts that the turn was last suspended for.

    If a lost worker's run has already acted on an answer, its call has a result, and the answer is left out.
    """
    asked: dict[str, str | None] = {}
    answers: dict[str, object] = {}
    calls: dict[str | None, object] = {}
    finished: set[object] = set()
    for entry in entries:
        if entry.mark == turns.ASK:
            answers = answers if asked else {}
            asked[frames.request_key(entry.frame)] = _endpoint_id(entry)
            call = member(jsontext.loads(entry.frame), "params", "toolCall", "toolCallId")
            calls[_endpoint_id(entry)] = call
        elif entry.mark == turns.ANSWER and (name := asked.pop(frames.request_key(entry.frame), None)):
            answers[name] = jsontext.loads(entry.frame).get("result")
            finished = set()
        elif answers and entry.mark == turns.CONTENT and b'"completed"' in entry.frame:
            finished.add(member(jsontext.loads(entry.frame), "params", "update", "toolCallId"))
    return {name: result for name, result in answers.items() if calls[name] not in finished}


def _endpoint_id(request: Entry) -> str | None:
    name = member(jsontext.loads(request.frame), "params", "_meta", ENDPOINT_ID_META)
    return name if isinstance(name, str) else None
