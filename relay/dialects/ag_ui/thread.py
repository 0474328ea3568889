"""An AG-UI thread: the messages that a client makes of the events of its runs.

The rules are those of `@ag-ui/client`, and a differential test holds the two equal. Neither a message's id
nor a call's has to be unique. An event then acts on the first that has the id.
"""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence

from relay.dialects.ag_ui.ordering import CLIENT_ROLES, call_ids_in
from relay.dialects.ag_ui.state import State
from relay.protocol import jsontext
from relay.protocol.conversation import placeholders
from relay.protocol.conversation.items import Object, object_or_empty, objects_in, string_or
from relay.protocol.jsontext import member, non_null

MESSAGES_CHANGED = "_MESSAGES_CHANGED"
"""The type of an event that never leaves the relay. Its members are those of an `_ag_ui/messages` frame."""

# An event may lack members. A client then leaves things as they are.
_BAD_EVENT = (LookupError, TypeError, ValueError, AttributeError)
_Index = dict[str, list[Object]]


class Thread:
    """The thread changes only its own copy of a message, so callers may share what they give it."""

    def __init__(self) -> None:
        self.turn = 0
        """The turn whose events are being applied."""
        self.turn_of: dict[object, int] = {}
        """The turn in which each message came."""
        self.first_id_of: dict[str, str] = {}
        """For a message that a snapshot has renamed, the id that its ACP frames have."""
        self.calls: _Index = {}
        """The messages that have a tool call, by the call's id."""
        self._messages: list[Object] = []
        self._by_id: _Index = {}
        self._results: _Index = {}
        """The results of a tool call, by the call's id."""
        self._growing: dict[int, tuple[Object, str, list[str]]] = {}
        """Objects, each with a member and its deltas. Adding each at once would take quadratic time."""
        self._restarted: set[str] = set()
        """The calls whose next delta takes the place of their arguments."""
        self._awaited: dict[str, int] = {}
        """For a call that has had no result since its last start, the turn of that start.

        A result in a snapshot does not count, since it may be that of an earlier call with the same id.
        """

    @property
    def messages(self) -> list[Object]:
        self._join_deltas()
        return self._messages

    def get(self, message_id: object) -> Object | None:
        self._join_deltas()
        return self._first(self._by_id.get(string_or(message_id, None)))

    def has_result(self, message_id: object, call_id: str) -> bool:
        return any(each.get("toolCallId") == call_id for each in self._by_id.get(str(message_id), ()))

    def open_call(self, call_id: object) -> tuple[int, Object] | None:
        """If a call with this id waits for its result: the turn in which it was made, and the call."""
        if not isinstance(call_id, str) or not (holders := self.calls.get(call_id)):
            return None
        if call_id in self._awaited:
            return self._awaited[call_id], self._call(call_id)
        if len(self._results.get(call_id, ())) >= len(holders):
            return None
        return self.turn_of[holders[-1]["id"]], call_in(holders[-1], call_id)

    def append(self, message: Object) -> Object:
        if message["role"] == "tool":
            self._awaited.pop(str(message.get("toolCallId")), None)
        return self._insert(len(self._messages), message)

    def close_calls(self, turns: set[int]) -> None:
        """Complete the calls that were cut off with these turns, because models refuse such calls."""
        self._join_deltas()
        for name, holders in list(self.calls.items()) if turns else ():
            turn = self.turn_of[holders[-1]["id"]]
            if turn in turns and len(self._results.get(name, ())) < len(holders):
                function = call_in(holders[-1], name)["function"]
                try:
                    if not placeholders.is_in(arguments := str(function.get("arguments"))):
                        jsontext.loads(arguments)
                except (ValueError, RecursionError):
                    function["arguments"] = "{}"
                result = {"id": f"unfinished-{name}", "role": "tool", "toolCallId": name}
                self.turn_of[result["id"]] = turn
                self._add(result | {"content": "The call did not finish."})

    def apply(self, event: Object) -> None:
        with contextlib.suppress(*_BAD_EVENT):
            if (target := self._apply(event)) is not None and "metadata" in event:
                target["metadata"] = target.get("metadata", {}) | event["metadata"]

    def _apply(self, event: Object) -> Object | None:
        """Returns the message or the call that takes the event's metadata."""
        match event["type"]:
            case "TEXT_MESSAGE_START" | "REASONING_MESSAGE_START":
                if event["messageId"] not in self._by_id:
                    blank = {"id": event["messageId"], "role": event.get("role", "assistant"), "content": ""}
                    self.append(blank | non_null(event, "name", "subagentRunId"))
                return self._text(event["messageId"])
            case "TEXT_MESSAGE_CONTENT" | "REASONING_MESSAGE_CONTENT":
                self._grow(message := self._text(event["messageId"]), "content", event["delta"])
                return message
            case "TEXT_MESSAGE_END" | "REASONING_MESSAGE_END":
                return self._text(event["messageId"])
            case "TOOL_CALL_START":
                return self._start_call(event)
            case "TOOL_CALL_ARGS":
                call = self._call(event["toolCallId"])
                if call["id"] in self._restarted:
                    self._join_deltas()
                    self._restarted.remove(call["id"])
                    call["function"]["arguments"] = ""
                self._grow(call["function"], "arguments", event["delta"])
                return call
            case "TOOL_CALL_END":
                self._restarted.discard(event["toolCallId"])
                return self._call(event["toolCallId"])
            case "TOOL_CALL_RESULT":
                return self._add_result(event)
            case "REASONING_ENCRYPTED_VALUE":
                find = self._call if event["subtype"] == "tool-call" else self._text
                find(event["entityId"])["encryptedValue"] = event["encryptedValue"]
            case "ACTIVITY_SNAPSHOT":
                return self._set_activity(event)
            case "ACTIVITY_DELTA" if (known := self.get(event["messageId"])) and known["role"] == "activity":
                if (content := State(known["content"])).patch(event["patch"]):
                    known |= {"content": content.value, "activityType": event["activityType"]}
                return known
            case "RUN_ERROR":  # Without this, half an answer would look whole after a reload.
                failure = {"activityType": "error", "content": non_null(event, "message", "code")}
                self.append({"id": f"error-{self.turn}", "role": "activity", **failure})
            case "MESSAGES_SNAPSHOT":
                given = {each["id"]: each for each in event["messages"] if isinstance(each["role"], str)}
                self._change(list(given.values()), self.missing_from(given, event), {})
            case str(kind) if kind == MESSAGES_CHANGED:
                self._change(event.get("changed", []), event.get("removed", []), event.get("renamed", {}))
                for added in event.get("added", ()):
                    self.append(added)
                self._move_to_end(event.get("last", ()))
        return None

    def is_failure(self, message: Object) -> bool:
        """Whether this is the activity by which history shows that a turn has failed."""
        return bool(message["role"] == "activity" and message["id"] == f"error-{self.turn_of[message['id']]}")

    def missing_from(self, given: Mapping[str, Object], snapshot: Object) -> list[str]:
        """The ids of the messages that a snapshot removes. `given` has its messages."""
        kept_roles = set(CLIENT_ROLES) - {each["role"] for each in given.values()}
        declared = object_or_empty(snapshot.get("metadata")).get("@ag-ui/client", {})
        owned = declared.get("authoritativeActivityTypes", ...) if isinstance(declared, dict) else []

        def is_kept(message: Object) -> bool:
            """A snapshot may declare which types of activity it speaks for. Null stands for all."""
            if message["role"] != "activity" or owned is ...:
                return message["role"] in kept_roles
            return owned is not None and not (
                isinstance(owned, list) and message.get("activityType") in owned
            )

        return [each["id"] for each in self.messages if each["id"] not in given and not is_kept(each)]

    def _change(self, changed: list[Object], removed: list[str], renamed: Mapping[str, str]) -> None:
        """`renamed` maps new ids to old. A message that is otherwise the same is `changed` to just its id."""
        bodies = {new: body for new, old in renamed.items() if (body := self.get(old))}
        for new, body in bodies.items():
            self.turn_of[new] = self.turn_of[body["id"]]
            self.first_id_of[new] = self.first_id_of.get(renamed[new], renamed[new])
        self._join_deltas()
        for message_id in reversed(removed):
            self._remove(message_id)
        for message in changed:
            message = message if "role" in message else bodies.get(message["id"], {}) | message
            if not isinstance(message.get("role"), str):
                continue
            for known in (namesakes := self._by_id.get(message["id"], [])):
                self._replace(known, message)
            if not namesakes:
                self._add_with_results(message)

    def _move_to_end(self, ids: Sequence[str]) -> None:
        wanted, found, others = Counter(ids), _Index(), list[Object]()
        count = sum(min(times, len(self._by_id.get(name, ()))) for name, times in wanted.items())
        while count:
            message = self._messages.pop()
            if len(found.setdefault(message["id"], [])) < wanted[message["id"]]:
                found[message["id"]].append(message)
                count -= 1
            else:
                others.append(message)
        self._messages += [*reversed(others), *(found[name].pop() for name in ids if found.get(name))]

    def _start_call(self, event: Object) -> Object:
        call_id, name = event["toolCallId"], event["toolCallName"]
        self._awaited[call_id] = self.turn
        if call_id in self.calls:
            self._restarted.add(call_id)
            (call := self._call(call_id))["function"]["name"] = name
            return call
        parent_id = event.get("parentMessageId")
        parent = self._first(self._by_id.get(parent_id)) if parent_id else None
        if not parent or parent["role"] != "assistant":
            blank = {"id": call_id if parent else parent_id or call_id, "role": "assistant"}
            parent = self.append(blank | non_null(event, "subagentRunId"))
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
        parent["toolCalls"] = [*(parent.get("toolCalls") or ()), call]
        self.calls[call_id] = [parent]
        return call

    def _add_result(self, event: Object) -> Object:
        result = {"id": event["messageId"], "role": "tool", "toolCallId": event["toolCallId"]}
        result |= non_null(event, "content", "subagentRunId")
        self._awaited.pop(result["toolCallId"], None)
        self._join_deltas()
        for known in self._by_id.get(result["id"], ()):
            if known["role"] == "tool" and known.get("toolCallId") == result["toolCallId"]:
                known.pop("subagentRunId", None)
                known |= result
                return known
        return self._add(result)

    def _set_activity(self, event: Object) -> Object | None:
        activity = {"id": event["messageId"], "role": "activity"}
        activity |= non_null(event, "activityType", "content", "subagentRunId")
        if (known := self.get(activity["id"])) is None:
            return self.append(activity)
        if event.get("replace", True):
            kept = non_null(known, "metadata") if known["role"] == "activity" else {}
            self._replace(known, activity | kept)
        return known if known["role"] == "activity" else None

    def _text(self, message_id: str) -> Object:
        """Raises KeyError unless there is such a message, and it can have text."""
        message = self._first(self._by_id[message_id])
        if not message or message["role"] == "activity":
            raise KeyError(message_id)
        return message

    def _call(self, call_id: str) -> Object:
        return call_in(self._first(self.calls[call_id]) or {}, call_id)

    def _first(self, messages: list[Object] | None) -> Object | None:
        if not messages or len(messages) == 1:
            return messages[0] if messages else None
        wanted = set(map(id, messages))
        return next(each for each in self._messages if id(each) in wanted)

    def _add(self, message: Object) -> Object:
        """Add a message at the end, or a tool's result after its call and that call's other results."""
        is_result = message["role"] == "tool" and str(message.get("toolCallId")) in self.calls
        caller = self._place_of_caller(message["toolCallId"]) if is_result else len(self._messages) - 1
        return self._insert(self._place_of_result(caller), message)

    def _add_with_results(self, message: Object) -> None:
        """A result whose call was in a removed message follows the call to this one."""
        new_ids = [name for name in dict.fromkeys(call_ids_in(message)) if name not in self.calls]
        added = self._add(message)
        for result in (each for name in new_ids for each in self._results.get(name, ())):
            del self._messages[self._place_of(result)]
            self._messages.insert(self._place_of_result(self._place_of(added)), result)

    def _insert(self, place: int, message: Object) -> Object:
        message = _copy_of(message)
        if not (isinstance(message["id"], str) and isinstance(message["role"], str)):
            raise TypeError("a message has an id and a role")
        self._by_id.setdefault(message["id"], []).append(message)
        self.turn_of.setdefault(message["id"], self.turn)
        self._messages.insert(place, message)
        self._index(message)
        return message

    def _replace(self, known: Object, message: Object) -> None:
        self._unindex(known)
        message = _copy_of(message)
        known.clear()
        known |= message
        self._index(known)

    def _remove(self, message_id: str) -> None:
        for message in self._by_id.pop(message_id, ()):
            del self._messages[self._place_of(message)]
            self.turn_of.pop(message_id, None)
            self._unindex(message)

    def _index(self, message: Object) -> None:
        for index, name in self._keys_of(message):
            index.setdefault(name, []).append(message)

    def _unindex(self, message: Object) -> None:
        for index, name in self._keys_of(message):
            if others := [each for each in index.pop(name, ()) if each is not message]:
                index[name] = others

    def _keys_of(self, message: Object) -> list[tuple[_Index, str]]:
        if message["role"] == "tool":
            return [(self._results, str(message.get("toolCallId")))]
        return [(self.calls, name) for name in call_ids_in(message)]

    def _place_of(self, message: Object) -> int:
        """Nearly every change is at the end. A reused id leads to the start, so this looks from both."""
        messages = self._messages
        for near, far in enumerate(reversed(range(len(messages)))):
            if messages[far] is message or messages[near] is message:
                return far if messages[far] is message else near
        raise LookupError("the message is not in the thread")

    def _place_of_caller(self, call_id: str) -> int:
        """The newest message with this call that no result follows, or else the newest with the call."""
        if len(holders := self.calls[call_id]) == 1:
            return self._place_of(holders[0])
        newest, is_answered = None, False
        for place in reversed(range(len(self._messages))):
            if (message := self._messages[place])["role"] == "tool":
                is_answered |= message.get("toolCallId") == call_id
            elif call_id in call_ids_in(message):
                if not is_answered:
                    return place
                newest, is_answered = place if newest is None else newest, False
        return newest or 0

    def _place_of_result(self, caller: int) -> int:
        place = caller + 1
        while place < len(self._messages) and self._messages[place]["role"] in ("tool", "activity"):
            place += 1
        return place

    def _grow(self, holder: Object, name: str, delta: str) -> None:
        start = holder, name, [string_or(holder.get(name), "")]
        self._growing.setdefault(id(holder), start)[2].append(delta)

    def _join_deltas(self) -> None:
        while self._growing:
            holder, name, deltas = self._growing.popitem()[1]
            holder[name] = "".join(deltas)


def call_in(message: Object, call_id: str) -> Object:
    """Raises KeyError if the message has no such call."""
    for call in objects_in(message.get("toolCalls")):
        if call.get("id") == call_id:
            return call
    raise KeyError(call_id)


def _copy_of(message: Object) -> Object:
    """A copy of the parts of a message that later events change."""
    if not isinstance(calls := message.get("toolCalls"), list):
        return dict(message)
    copies = [
        call | {"function": dict(object_or_empty(member(call, "function")))} for call in objects_in(calls)
    ]
    return message | {"toolCalls": copies}
