"""Rating turns."""

import asyncio

from relay.protocol.feedback import MAX_BYTES, MAX_COMMENT_CHARS
from relay.store.events import FeedbackGiven
from tests.harness.archiving import wait_until_moved
from tests.harness.credentials import token
from tests.harness.lifecycle import changes_of
from tests.harness.record import add_turn, in_redis, manifest_of, publish, rate
from tests.harness.streams import prompt
from tests.harness.waiting import wait_until


async def shown(chat, **query):
    turns = await chat.turns(**query)
    return [
        [(each["subject"], each["rating"], each["comment"]) for each in turn["feedback"]] for turn in turns
    ]


async def test_a_visitor_with_no_subject_gets_no_comment_of_a_backend_with_none(site, chat):
    backend, visitor = (chat.through(site, token(scope)) for scope in ("read prompt", "read"))
    await rate(backend, await add_turn(chat, "Hi", "Hello"), -1, comment="Private")
    assert await shown(backend) == [[(None, -1, "Private")]]
    assert await shown(visitor) == [[(None, -1, None)]]


async def test_each_subject_has_one_feedback_and_only_its_own_comment(site, chat):
    ann, bob, nobody = (chat.through(site, token("read prompt", sub=sub)) for sub in ("ann", 'b"\nob', None))
    old = await add_turn(chat, "Hi", "Hello")
    await add_turn(chat, "Hi again", "Hello", parent=0)
    await publish(chat, prompt("Running"))
    running = (await chat.state())["turn"]
    for who, turn, rating, comment in [
        (ann, old, 1, "First"),
        (bob, old, 1, "Bob's\u2028\n"),
        (ann, old, -1, "Too terse"),
        (ann, old, -1, "Too terse"),
        (nobody, running, 1, None),
    ]:
        assert (await rate(who, turn, rating, comment=comment)).status_code == 204
    assert await shown(ann, leaf=old) == [[('b"\nob', 1, None), ("ann", -1, "Too terse")]]
    assert await shown(chat, leaf=old) == [[('b"\nob', 1, "Bob's\u2028\n"), ("ann", -1, "Too terse")]]
    assert await shown(nobody) == [[], [(None, 1, None)]]

    await chat.must("close")
    for _ in range(2):
        assert (await bob.request("DELETE", f"/turns/{old}/feedback")).status_code == 204
    assert await shown(bob, leaf=old) == [[("ann", -1, None)]]

    def given():
        events = [event for change in changes_of(site.redis, chat.session) for event in change.events]
        return [event.rating for event in events if isinstance(event, FeedbackGiven)]

    wait_until(lambda: given() == [1, 1, -1, 1, None])
    assert '"event": "feedback", "subject": "ann"' in site.output()
    assert "Too terse" not in site.output()
    assert b"Too terse" not in in_redis(site.redis.client, "relay:{\\**")


async def test_a_vote_on_an_archived_turn_reaches_the_manifest_and_leaves_no_trace_when_taken_back(
    site, chat
):
    turn, state = await add_turn(chat, "Hi", "Hello"), f"relay:{{{chat.session}}}:state"
    wait_until_moved(site.redis, chat.session)
    fields, before = set(site.redis.client.hkeys(state)), await chat.state()
    assert (await rate(chat, turn, 1, comment="Good")).status_code == 204
    [stored] = wait_until(lambda: manifest_of(site.place, chat.session).get("feedback"))
    assert stored == {"turn": turn, "subject": "ann", "rating": 1, "comment": "Good"} | {
        "updatedAt": stored["updatedAt"]
    }
    assert await chat.state() == before
    await chat.request("DELETE", f"/turns/{turn}/feedback")
    wait_until(lambda: manifest_of(site.place, chat.session)["feedback"] == [])
    wait_until(lambda: set(site.redis.client.hkeys(state)) - fields == {b"revised"})


async def test_bad_feedback_is_refused_by_name(site, chat):
    turn = await add_turn(chat, "Hi", "Hello")
    site.redis.client.xadd(f"relay:{{{chat.session}-bare}}:log", {"frame": "{}"})
    refused = await asyncio.gather(
        *(rate(chat, turn, rating) for rating in (0, 2, "1", True)),
        *(rate(chat, name, 1) for name in ("x", "0", "1.5", "9" * 20)),
        rate(chat, turn, 1, commnet="Typo"),
        rate(chat, turn, 1, comment="x" * (MAX_COMMENT_CHARS + 1)),
        rate(chat, turn + 1, 1),
        rate(type(chat)(site, f"{chat.session}-bare", chat.token), turn, 1),
    )
    codes = [each.json()["code"] for each in refused]
    assert codes == [*["bad_request"] * 9, "too_large", "unknown_turn", "bare_session"]

    await rate(chat, turn, 1, comment="Long enough")
    site.redis.client.hset(f"relay:{{{chat.session}}}:state", "rating_bytes", MAX_BYTES)
    full = await rate(chat.through(site, token(sub="bob")), turn, 1)
    assert (full.status_code, full.json()["code"]) == (409, "feedback_full")
    assert (await rate(chat, turn, -1)).status_code == 204
