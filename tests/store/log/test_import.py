"""Whole turns that have run elsewhere, stored in one step."""

import asyncio

import pytest

from relay import RelayError
from relay.protocol import frames
from relay.protocol.writes import imports
from relay.services.documents import session_document
from relay.store.events import SessionCreated, SessionUpdated, decode_change
from tests.harness.archiving import Site, turn
from tests.harness.buckets import Folder
from tests.harness.folding import revision, text
from tests.harness.streams import chunk, ending, prompt

ASK = {"jsonrpc": "2.0", "id": "ask", "method": "session/request_permission", "params": {}}


@pytest.fixture
async def site(redis):
    site = Site(redis, None)
    yield site
    await site.store.close()


async def bring(site, session, batch, **more):
    given = imports.prepare(batch, frames.NO_LIMITS, 100, source=batch, **more)
    await site.store.log.import_turns(session, "old", given.frames, given.fields, given.digest)


async def document(site, session):
    return session_document(session, await site.store.log.state(session))


async def test_an_import_is_stored_once_and_runs_nothing(site, redis, session):
    batch = [*turn("one"), prompt("Hi"), ASK, ending()]
    await asyncio.gather(*(bring(site, session, batch, title="Old") for _ in range(3)))
    found = await document(site, session)
    assert (found["agent"], found["title"], found["running"], found["pending"]) == ("old", "Old", False, [])
    assert [each["stopReason"] for each in (await site.turns(session, 9))["turns"]] == ["end_turn"] * 2
    with pytest.raises(RelayError, match="exists"):
        await bring(site, session, turn("another"))
    changes = [
        decode_change(fields[b"change"])
        for _, fields in redis.client.xrevrange("relay:{*}:lifecycle", count=200)
        if fields[b"session"] == session.encode()
    ]
    assert [(change.events, change.wake_at_ms) for change in changes] == [
        ([SessionCreated(), SessionUpdated()], None)
    ]
    assert not redis.client.exists("relay:{*agent:old}:queue")


async def test_a_session_with_no_turns_may_be_filled(site, session):
    await site.store.log.create(session, "old", {"title": "Mine"})
    await bring(site, session, turn("one"))
    assert (await document(site, session))["title"] == "Mine"
    assert len((await site.turns(session, 9))["turns"]) == 1


@pytest.mark.parametrize(
    ("batch", "more", "words"),
    [
        ([prompt("Hi"), chunk("one")], {}, "whole turns"),
        ([*turn("one"), ASK], {}, "whole turns"),
        (turn(*"x" * 99), {}, "--max-batch-frames"),
        (turn("one"), {"created_at": "yesterday"}, "createdAt"),
        (turn("one"), {"title": "x" * 501}, "title"),
    ],
)
async def test_a_refused_import_leaves_nothing(site, redis, session, batch, more, words):
    with pytest.raises(RelayError, match=words):
        await bring(site, session, batch, **more)
    assert not redis.client.keys(f"relay:{{{session}}}:*")


async def test_the_given_time_is_only_shown_and_survives_a_restore(stack, session):
    place, first, second = Folder(stack), stack.redis(), stack.redis()
    site, restored = Site(first, place, max_frames=2), Site(second, place)
    async with site.store, restored.store:
        await site.store.set_up()
        with pytest.raises(RelayError, match="--max-frames"):
            await bring(site, session, turn("one", "two", "three"))
        await bring(site, session, turn("one"), created_at="2020-02-03T05:05:06+01:00")
        created = (await site.store.log.state(session)).details.created
        await site.move(session)
        assert await restored.restore() == ["restored"]
        await bring(restored, session, turn("one"), created_at="2020-02-03T04:05:06Z")
        for each in (site, restored):
            assert (await document(each, session))["createdAt"] == "2020-02-03T04:05:06.000Z"
            assert (await each.store.log.state(session)).details.created == created > 1_700_000_000_000


async def test_a_restored_title_follows_a_revision_of_its_prompt(stack, session):
    place = Folder(stack)
    site, restored = Site(stack.redis(), place), Site(stack.redis(), place)
    async with site.store, restored.store:
        await site.store.set_up()
        await site.append(session, prompt(""), ending(), prompt("A secret"), ending())
        titled = (await site.store.log.state(session)).last_turn
        await site.move(session)
        assert await restored.restore() == ["restored"]
        await restored.append(
            session, prompt("On"), revision(prompt=True, turn=titled, content=[text("Hidden")])
        )
        assert (await document(restored, session))["title"] == "Hidden"


async def test_a_note_about_a_reader_is_its_own_and_expires(site, redis, session):
    notes = site.store.log.reader_notes
    await notes.set(session, b"ann", "12")
    assert (await notes.get(session, b"ann"), await notes.get(session, b"bob")) == ("12", None)
    [key] = redis.client.keys(f"relay:{{{session}}}:reader:*")
    assert 86_000 < redis.client.ttl(key) <= 86_400
    await notes.forget(session, b"ann")
    assert await notes.get(session, b"ann") is None
