"""A trim can take whole turns, and what lies between two turns. Each history must then show a gap."""

import pytest

from relay.services.history import left_out
from tests.harness.archiving import Site, wait_until_moved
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


def trim_the_first_turn(relay, redis, session, kept=3):
    append(
        relay, session, prompt("First"), chunk("lost"), ending(), prompt("Second"), chunk("kept"), ending()
    )
    redis.client.xtrim(f"relay:{{{session}}}:log", maxlen=kept, approximate=False)


def test_a_gap_before_the_first_turn_that_is_left_shows_in_each_view_and_in_a_copy(relay, redis, session):
    trim_the_first_turn(relay, redis, session)
    relay.http.post(f"/v1/sessions/{session}/copy", json={"sessionId": f"{session}-copy"}).raise_for_status()
    for name in (session, f"{session}-copy"):
        turns = relay.http.get(f"/v1/sessions/{name}/turns").json()["turns"]
        kinds = [item["type"] for each in turns for item in each["items"] if item["type"] != "ending"]
        assert kinds == ["gap", "user", "agent"]

        events = parse(relay.http.post("/v1/ag-ui/any", json={"threadId": name, "messages": []}).content)
        [thread] = [each.json["messages"] for each in events if b'"MESSAGES_SNAPSHOT"' in each.data]
        assert [each.get("activityType", each["content"]) for each in thread] == ["gap", "Second", "kept"]

        messages = relay.http.get(f"/v1/ai-sdk/any/{name}/messages").json()
        parts = [part for each in messages for part in each["parts"] if part["type"] != "step-start"]
        assert [part.get("text", part["type"]) for part in parts] == ["data-gap", "Second", "kept"]

        items = relay.http.get(f"/v1/openai/conversations/{name}/items?order=asc").json()["data"]
        assert [each["content"][0]["text"] for each in items] == ["Second", "kept"]


@pytest.mark.parametrize("kept", [3, 2], ids=["its prompt is left", "its prompt is gone"])
async def test_a_workers_history_is_cut_if_a_trim_has_taken_all_the_turns_before_its_own(
    relay, redis, session, kept
):
    trim_the_first_turn(relay, redis, session, kept)
    store = Site(redis, None).store
    paths = await store.log.paths(session)
    assert left_out(paths, await paths.before(paths.tree.latest)) == (False, True)
    await store.close()
