"""Puts each tool's result after its call, as a client does with a snapshot and with what it posts."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from relay.protocol.conversation.items import Object, objects_in

CLIENT_ROLES = ("activity", "reasoning")
"""A client keeps its messages of these roles through a snapshot that has none of them.

They also do not separate a call from its result.
"""


def call_ids_in(message: Object) -> list[str]:
    calls = objects_in(message.get("toolCalls")) if message["role"] == "assistant" else ()
    return [call["id"] for call in calls if isinstance(call.get("id"), str)]


def with_results_after_calls(messages: list[Object]) -> list[Object]:
    has_results = any(message["role"] == "tool" for message in messages)
    if not (has_results and (caller_of := _misplaced_results(messages))):
        return messages
    results_of = defaultdict[int, list[Object]](list)
    for place in sorted(caller_of):
        results_of[caller_of[place]].append(messages[place])
    ordered, owed = list[Object](), list[Object]()
    for place, message in enumerate(messages):
        if place not in caller_of:
            if message["role"] not in ("tool", *CLIENT_ROLES):
                _insert_results(ordered, owed)
                owed = results_of.get(place, [])
            ordered.append(message)
    _insert_results(ordered, owed)
    return ordered


def _misplaced_results(messages: Sequence[Object]) -> dict[int, int]:
    """For the place of each result that has to move, the place of the message with its call.

    Models reuse call ids, so a result belongs to the nearest call before it that has no other.
    """
    unanswered, issued, speaker = defaultdict[str, list[int]](list), Counter[str](), -1
    late, early = defaultdict[str, list[int]](list), dict[str, int]()
    for place, message in enumerate(messages):
        if message["role"] == "tool":
            if (call_id := str(message.get("toolCallId"))) not in issued:
                early.setdefault(call_id, place)
            elif unanswered[call_id][-1:] == [speaker]:
                unanswered[call_id].pop()
            elif unanswered[call_id]:
                late[call_id].append(place)
        elif message["role"] not in CLIENT_ROLES:
            speaker = place
            for call_id in call_ids_in(message):
                unanswered[call_id].append(place)
                issued[call_id] += 1
    caller_of = {}
    for call_id, places in late.items():
        callers = unanswered[call_id]
        for place in reversed(places):
            while callers and callers[-1] > place:
                callers.pop()
            if callers:
                caller_of[place] = callers.pop()
    for call_id, place in early.items():
        if issued[call_id] == 1 and unanswered[call_id]:
            caller_of[place] = unanswered[call_id][0]
    return caller_of


def _insert_results(ordered: list[Object], results: list[Object]) -> None:
    """Reasoning at the end belongs to the next message, so the results go before it."""
    place = end = len(ordered)
    while results and end and ordered[end - 1]["role"] in CLIENT_ROLES:
        end -= 1
        place = end if ordered[end]["role"] == "reasoning" else place
    ordered[place:place] = results
