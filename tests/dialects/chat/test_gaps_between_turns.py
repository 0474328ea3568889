"""A trim can take what lies between an archived turn and a later one. Each history must then show a gap."""

import pytest

from tests.harness.archiving import wait_until_moved
from tests.harness.streams import append, chunk, ending, parse, prompt


@pytest.mark.parametrize("is_fork", [False, True], ids=["the next turn", "a fork"])
@pytest.mark.parametrize("is_moved", [False, True], ids=["in Redis", "archived"])
def test_a_gap_after_a_turns_ending_shows_in_both_chat_protocols(stack, tmp_path, is_fork, is_moved):
    relay = stack.relay(redis := stack.redis(), archive=tmp_path.as_uri(), archive_after=0.1)
    first, second = append(relay, "s", prompt("First"))["turn"], prompt("Second")
    append(relay, "s", chunk("whole"), ending())
    if is_fork:
        append(relay, "s", prompt("Abandoned"), chunk("elsewhere"), ending())
        second["params"]["_meta"] = {"relay": {"parent": first}}
    wait_until_moved(redis, "s")
    relay.stop()
    relay = stack.relay(redis, archive=tmp_path.as_uri())
    append(relay, "s", second, chunk("lost"), chunk("rest"), ending())
    redis.client.xtrim("relay:{s}:log", maxlen=2, approximate=False)
    if is_moved:
        relay.stop()
        relay = stack.relay(redis, archive=tmp_path.as_uri(), archive_after=0.1)
        wait_until_moved(redis, "s")

    events = parse(relay.http.post("/v1/ag-ui/any", json={"threadId": "s", "messages": []}).content)
    [thread] = [each.json["messages"] for each in events if b'"MESSAGES_SNAPSHOT"' in each.data]
    assert [each.get("activityType", each["content"]) for each in thread] == ["First", "whole", "gap", "rest"]
    parts = [part for each in relay.http.get("/v1/ai-sdk/any/s/messages").json() for part in each["parts"]]
    shown = [part.get("text", part["type"]) for part in parts if part["type"] != "step-start"]
    assert shown == ["First", "whole", "data-gap", "rest"]
