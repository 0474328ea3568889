"""How long relay.follow stays away from a server that answers 200. js/pauses.test.mjs is the counterpart."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from relay import End, Live, RelayError, follow
from relay.client import following
from tests.harness.canned import canned

SOON = b"retry: 10\n\n"
LIVE = b'id: 5\nevent: live\ndata: {"offset":5,"running":false,"pending":[]}\n\n'
FRAME = b'id: 6\ndata: {"jsonrpc":"2.0","method":"m"}\n\n'
EXPIRED = b'event: end\ndata: {"reason":"token_expired"}\n\n'
CLOSED = b'event: end\ndata: {"reason":"closed"}\n\n'
DRAIN = b": this replica is shutting down\nretry: 50\n\n"


@pytest.fixture
def pauses(monkeypatch):
    """The pauses that follow asks for. They take no real time, but count on its clock."""
    asked, monotonic = [], following.time.monotonic

    async def sleep(seconds):
        asked.append(seconds)
        assert len(asked) < 50, "it never gives up"

    monkeypatch.setattr(following, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
    monkeypatch.setattr(following, "time", SimpleNamespace(monotonic=lambda: monotonic() + sum(asked)))
    return asked


async def follow_through(*streams, **options):
    async with canned(*streams) as url:
        return [event async for event in follow(url, "s", token=lambda: "token", **options)]


@pytest.mark.parametrize(
    "stream",
    [[], [SOON], [SOON, LIVE], [SOON, FRAME], [SOON, LIVE, EXPIRED], [SOON, LIVE, DRAIN]],
    ids=["nothing", "retry", "live", "same frame", "expired", "endless drain"],
)
async def test_pauses_grow_and_are_jittered_while_streams_make_no_progress(pauses, stream):
    await follow_through(*[stream] * 12, [CLOSED])
    assert sum(total < 10 for total in itertools.accumulate(pauses)) < 10
    assert pauses[0] < 1 and all(2.5 <= pause <= 5.5 for pause in pauses[-4:])
    assert len(set(pauses)) == 12


@pytest.mark.parametrize(
    "stream", [[SOON, FRAME], [SOON, 3.2], [SOON, LIVE, DRAIN]], ids=["frame", "long and quiet", "drain"]
)
async def test_stream_that_made_progress_is_resumed_promptly(pauses, stream):
    await follow_through(*[[SOON, LIVE]] * 8, stream, [CLOSED])
    assert pauses[-2] > 2 and pauses[-1] < 0.2


async def test_servers_retry_is_a_lower_bound(pauses):
    await follow_through([b"retry: 9000\n\n", FRAME], [b"retry: 9000\n\n"], [CLOSED])
    assert [9 <= pause < 10 for pause in pauses] == [True, True]


async def test_empty_streams_are_no_answer_for_retry_for(pauses):
    with pytest.raises(RelayError, match="without an event") as raised:
        await follow_through([b": no relay answered\nretry: 1000\n\n"], retry_for=20)
    assert raised.value.code == "unavailable"
    assert sum(pauses[:-1]) <= 20 and len(pauses) > 3


async def test_any_event_is_an_answer_for_retry_for_however_long_the_pause_after_it(pauses):
    events = await follow_through(*[[b"retry: 90000\n\n", LIVE]] * 3, [], [CLOSED], retry_for=60)
    assert events == [*[Live(5, False, [])] * 3, End("closed")]
