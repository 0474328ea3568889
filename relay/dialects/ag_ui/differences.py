"""Stores a snapshot of the messages as its difference from what the log already says.

An endpoint such as LangGraph's sends the whole thread in every run. Stored as it comes, that would make the
log grow with the square of the turns. Each difference is also stored in ACP, for other readers.
"""

from collections.abc import Iterator, Mapping

from relay.dialects.ag_ui import results
from relay.dialects.ag_ui.ordering import CLIENT_ROLES, call_ids_in, with_results_after_calls
from relay.dialects.ag_ui.sub_agents import update_frame
from relay.dialects.ag_ui.thread import MESSAGES_CHANGED, Thread, call_in
from relay.protocol import frames, jsontext
from relay.protocol.conversation.ag_ui_frames import AG_UI_META, MESSAGES_METHOD
from relay.protocol.conversation.items import Object, is_text, objects_in
from relay.protocol.conversation.revisions import revision_frame
from relay.protocol.jsontext import member
from relay.protocol.pausable import Pausable
from relay.protocol.work import AgUiThread

_CHUNKS = {"assistant": "agent_message_chunk", "reasoning": "agent_thought_chunk"}
_HELD_ELSEWHERE: Object = {"_meta": {AG_UI_META: {}}}
_FRAME_BYTES = 1024 * 1024


class MessagesRecorder:
    """Follows the thread, as a client would, to find what a snapshot of the messages changes."""

    def __init__(self, session: str, turn: int, limits: frames.Limits) -> None:
        self.thread, self._session, self._limits = Thread(), session, limits
        self.thread.turn = turn
        self.with_uploads: set[str] = set()
        """The messages in which the endpoint was given the content of uploaded files."""
        self._prompt_turns: Mapping[str, int] = {}

    def start_from(self, given: AgUiThread) -> Pausable[None]:
        self.thread.turn_of |= given.turn_of.items()
        self.thread.first_id_of |= given.first_id_of
        self._prompt_turns = given.prompt_turns
        for message in given.messages:
            self.thread.append(message)
            yield

    def record(self, event: Object) -> list[Object]:
        """The frames for a MESSAGES_SNAPSHOT."""
        thread, listed = self.thread, _messages_in(event["messages"])
        given = {each["id"]: each for each in listed}
        removed = {name: thread.get(name) or {} for name in thread.missing_from(given, event)}
        staying = [each for each in thread.messages if each["id"] not in removed]
        # An endpoint with a memory of its own also sends the messages that `--history-turns` has left out.
        new = [each for each in listed if each["id"] not in thread.turn_of]
        firsts = {each["id"]: each for each in reversed(new)}
        replaced = {
            old["id"]: given[old["id"]]
            for old in staying
            if old["id"] in given and not self._is_same(old, given[old["id"]])
        }
        changed = [*replaced.values(), *(each for each in new if firsts[each["id"]] is each)]
        added = [each for each in new if firsts[each["id"]] is not each]
        renamed = _renamed([each for each in changed if each["id"] in firsts], removed)
        before = {
            name: thread.get(name) or removed.get(renamed.get(name, "")) for name in (*replaced, *firsts)
        }
        old_names = set(renamed.values())
        gone = [message for name, message in removed.items() if name not in old_names]
        in_acp = list(
            self._in_acp(
                [*((before[each["id"]], each) for each in changed), *((None, each) for each in added)], gone
            )
        )
        bodies = [
            {"id": each["id"]}
            if each["id"] in renamed and self._is_same(before[each["id"]] or {}, each)
            else each
            for each in changed
        ]
        wanted = with_results_after_calls([*(given.get(each["id"], each) for each in staying), *new])
        order = [each["id"] for each in wanted]
        difference = {"removed": list(removed), "renamed": renamed, "added": added}
        thread.apply({"type": MESSAGES_CHANGED, "changed": bodies, **difference})
        thread.apply({"type": MESSAGES_CHANGED, "last": (last := _out_of_order(thread.messages, order))})
        keeps = {role: True for role in CLIENT_ROLES if all(each["role"] != role for each in listed)}
        closing = {
            **difference,
            "last": last,
            "keeps": keeps,
            "event": jsontext.without(event, "type", "messages"),
        }
        return [*in_acp, *self._frames("changed", bodies, closing)]

    def record_input(self, messages: object) -> list[Object]:
        """The frames for the `input` of RUN_STARTED, of which a client adds the messages that it lacks."""
        new = {each["id"]: each for each in _messages_in(messages) if each["id"] not in self.thread.turn_of}
        return self.record_added(list(new.values())) if new else []

    def record_added(self, messages: list[Object]) -> list[Object]:
        """The frames for whole messages that come at the thread's end."""
        in_acp: list[Object] = []
        for message in messages:
            in_acp += self._in_acp([(None, message)], [], is_addition=True)
            self.thread.append(message)
        return [*in_acp, *self._frames("added", messages, {})]

    def _frames(self, name: str, messages: list[Object], closing: Object) -> Iterator[Object]:
        """A large difference takes several frames. The last has the removals, and stands for the event."""
        batch_bytes, renamed = min(_FRAME_BYTES, self._limits.frame_bytes // 2), closing.get("renamed", {})
        batch, room = list[Object](), batch_bytes
        for message in messages:
            if (size := len(jsontext.dumps(message))) > room and batch:
                yield self._frame(batch, renamed, {name: batch, "more": True})
                batch, room = [], batch_bytes
            batch.append(message)
            room -= size
        yield self._frame(batch, renamed, closing | {name: batch})

    def _frame(self, batch: list[Object], renamed: Mapping[str, str], params: Object) -> Object:
        own = {each["id"]: renamed[each["id"]] for each in batch if each["id"] in renamed}
        members = {"sessionId": self._session, **params, "renamed": own}
        return frames.notification(MESSAGES_METHOD, {name: value for name, value in members.items() if value})

    def _is_same(self, old: Object, new: Object) -> bool:
        """Frameworks give a user's files back in forms of their own.

        Those are not stored if they were uploaded to stay out of the log, or if a frame could not hold them.
        """
        if old == new or old | {"id": new["id"]} == new:
            return True
        has_parts = old.get("role") == new["role"] == "user" and isinstance(old.get("content"), list)
        if not has_parts or _text_of(old) != _text_of(new):
            return False
        return old["id"] in self.with_uploads or len(jsontext.dumps(new)) > self._limits.frame_bytes // 2

    def _in_acp(
        self, changes: list[tuple[Object | None, Object]], gone: list[Object], *, is_addition: bool = False
    ) -> Iterator[Object]:
        """Each change is a message as it was, if it was, and as it is."""
        kept_calls = {name for _, new in changes for name in call_ids_in(new)}
        for message in (*gone, *(old for old, _ in changes if old)):
            for name in call_ids_in(message):
                if name not in kept_calls:
                    yield self._revision(message, toolCallId=name, withdrawn=True)
        for message in gone:
            yield from self._text(message, None)
        for old, new in changes:
            yield from self._prompt(old, new) if old and new["role"] == "user" else self._text(old, new)
            for name in call_ids_in(new):
                yield from self._call(None if is_addition else self._holder(name, old), new, name)
            if new["role"] == "tool":
                yield from self._result(old, new)

    def _holder(self, call_id: str, old: Object | None) -> Object | None:
        """The message that has the call so far."""
        return old if old and call_id in call_ids_in(old) else self.thread.calls.get(call_id, [None])[-1]

    def _text(self, old: Object | None, new: Object | None) -> Iterator[Object]:
        old_text, new_text = _agents_text(old), _agents_text(new)
        if old and old_text and old_text != new_text:
            named = {"messageId": self.thread.first_id_of.get(old["id"], old["id"])}
            change = {"content": [{"type": "text", "text": new_text}]} if new_text else {"withdrawn": True}
            yield self._revision(old, **named, **change)
        elif new and new_text and not old_text:  # A LangGraph node that does not stream answers only here.
            message_id = self.thread.first_id_of.get((old or new)["id"], (old or new)["id"])
            content = {"type": "text", "text": new_text}
            yield self._update(new, _CHUNKS[new["role"]], messageId=message_id, content=content)

    def _prompt(self, old: Object, new: Object) -> Iterator[Object]:
        """Only other words in a user's message are a redaction, and revise the prompt.

        Frameworks also drop old messages to fit a model's context, and give files back in forms of their own
        or not at all. The record must not lose what the user has sent for such reasons.
        """
        turn = self._prompt_turns.get(self.thread.first_id_of.get(old["id"]) or old["id"])
        if turn and "".join(_text_of(old).split()) != "".join(_text_of(new).split()):
            yield revision_frame(
                self._session,
                None if turn == self.thread.turn else turn,
                prompt=True,
                content=[{"type": "text", "text": _text_of(new)}],
                keepFiles=True,
                **_HELD_ELSEWHERE,
            )

    def _call(self, holder: Object | None, new: Object, call_id: str) -> Iterator[Object]:
        name, arguments = member(call_in(new, call_id), "function", "name"), self._input_in(new, call_id)
        if holder is None:
            fields = {"title": name, "name": name, "status": "pending", "rawInput": arguments}
            yield self._update(new, "tool_call", toolCallId=call_id, **fields)
        elif self._input_in(holder, call_id) != arguments:
            yield self._revision(holder, toolCallId=call_id, rawInput=arguments)

    def _input_in(self, message: Object, call_id: str) -> object:
        arguments = member(call_in(message, call_id), "function", "arguments")
        return results.parsed(arguments or "{}", self._limits.depth)

    def _result(self, old: Object | None, new: Object) -> Iterator[Object]:
        call_id, output = (
            str(new.get("toolCallId")),
            results.output_of(new.get("content"), self._limits.depth),
        )
        holder = self._holder(call_id, None)
        if holder is None or (not old and self.thread.open_call(call_id)):
            status = "failed" if new.get("error") else "completed"
            fields = {"toolCallId": call_id, "status": status, "rawOutput": output}
            yield self._update(holder or new, "tool_call_update", **fields)
        elif not old or old.get("content") != new.get("content"):
            yield self._revision(holder, toolCallId=call_id, rawOutput=output)

    def _revision(self, message: Object, **params: object) -> Object:
        turn = self.thread.turn_of[message["id"]]
        session, meta = self._session, _HELD_ELSEWHERE["_meta"]
        if isinstance(author := message.get("subagentRunId"), str):  # Each agent revises only its own words.
            session, meta = author, meta | {"relay": {"child": True}}
        return revision_frame(session, None if turn == self.thread.turn else turn, **params, _meta=meta)

    def _update(self, message: Object, kind: str, **fields: object) -> Object:
        update = {"sessionUpdate": kind, **fields, **_HELD_ELSEWHERE}
        return update_frame(self._session, message.get("subagentRunId"), update)


def is_message(value: Object) -> bool:
    return isinstance(value.get("id"), str) and isinstance(value.get("role"), str)


def _messages_in(messages: object) -> list[Object]:
    """Some SDKs write an absent member as null, for which a client would refuse the whole thread."""
    found = [_without_nulls(each) for each in objects_in(messages) if is_message(each)]
    for message in found:
        if "toolCalls" in message:
            message["toolCalls"] = [_without_nulls(call) for call in objects_in(message["toolCalls"])]
    return found


def _without_nulls(members: Object) -> Object:
    return {name: value for name, value in members.items() if value is not None}


def _out_of_order(messages: list[Object], order: list[str]) -> list[str]:
    """The ids of `order`, from the first that the messages do not have in its place."""
    places = (at for at, (each, name) in enumerate(zip(messages, order, strict=False)) if each["id"] != name)
    return order[next(places, len(order)) :]


def _renamed(added: list[Object], removed: Mapping[str, Object]) -> dict[str, str]:
    """The old id of each new message that only takes the place of a removed one, by the new id."""
    candidates: dict[bytes, list[str]] = {}
    for name, message in removed.items():
        candidates.setdefault(_content_key(message), []).append(name)
    return {each["id"]: olds.pop(0) for each in added if (olds := candidates.get(_content_key(each)))}


def _content_key(message: Object) -> bytes:
    calls = call_ids_in(message)
    text = None if calls or message["role"] == "tool" else _text_of(message)
    return jsontext.dumps(
        [message["role"], message.get("subagentRunId"), calls, message.get("toolCallId"), text]
    )


def _text_of(message: Object) -> str:
    content = message.get("content")
    return (
        content
        if isinstance(content, str)
        else "".join(each["text"] for each in objects_in(content) if is_text(each))
    )


def _agents_text(message: Object | None) -> str:
    return _text_of(message) if message and message["role"] in _CHUNKS else ""
