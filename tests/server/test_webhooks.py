"""Webhooks, from a change in a real Redis to a receiver that verifies them."""

import contextlib
import logging
import time

import httpx
import pytest

from relay import Settings, create_app
from relay.server.replica import Replica
from relay.server.webhooks import sender, signing, tasks
from relay.server.webhooks.throttle import Throttle
from relay.store.events import Change, FeedbackGiven, SessionCreated, TurnEnded, encode_change
from relay.store.lifecycle.stream import Publication
from tests.harness.streams import append, ask, chunk, ending, prompt, result
from tests.harness.waiting import eventually
from tests.harness.webhooks import HANG, OTHER_SECRET, SECRET, Receiver


@pytest.fixture
async def receiver():
    async with Receiver() as started:
        yield started


@pytest.fixture(scope="module")
def own_redis(module_stack):
    return module_stack.redis()


class Install:
    """Replicas in the test's own event loop, which cost no process. They poll and retry sooner."""

    def __init__(self, redis, receiver):
        self.redis, self.receiver, self.replicas, self.count = redis, receiver, [], 0

    async def replica(self, **settings):
        given = {"webhook": self.receiver.url, "webhook_secret": SECRET} | settings
        self.replicas.append(replica := Replica(Settings(redis=self.redis.url, **given)))
        await replica.webhooks.survey()
        replica.start()
        return replica

    async def stop(self, replica):
        self.replicas.remove(replica)
        await replica.close()

    async def publish(self, *events, session="s", time_ms=1):
        """One change for each event, as its writer would publish it."""
        publication = Publication()
        for event in events:
            self.count += 1
            change = Change(time_ms, [event], "support")
            publication.add_change(str(self.count), session, encode_change(change), change, is_audited=True)
        await self.replicas[0].store.lifecycle.publish(publication)

    def publish_earlier(self, event, hours):
        fields = {"session": "s", "change": encode_change(Change(1, [event])), "audited": 1}
        self.redis.client.xadd("relay:{*}:lifecycle", fields, f"{int((time.time() - 3600 * hours) * 1000)}-0")

    @property
    def backlog(self):
        return self.redis.client.xlen("relay:{*}:webhooks")


@pytest.fixture
async def install(own_redis, receiver, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    for module, name in ((sender, "_POLL_SECONDS"), (tasks, "_FILL_SECONDS"), (tasks, "_SURVEY_SECONDS")):
        monkeypatch.setattr(module, name, 0.02)
    monkeypatch.setattr(sender, "_LONGEST_RETRY_SECONDS", 0.05)
    own_redis.client.flushall()
    yield (made := Install(own_redis, receiver))
    for replica in made.replicas:
        assert not metric(replica, "relay_task_failures_total")
        await replica.close()


def ended(*turns):
    return [TurnEnded(turn, "end_turn", 1) for turn in turns]


def turns_in(events):
    return sorted(each["data"]["turn"] for each in events)


def metric(replica, name, **labels):
    samples = (sample for family in replica.metrics.registry.collect() for sample in family.samples)
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def given_up(caplog):
    return [each.facts for each in caplog.records if each.msg == "Gave up a webhook"]


async def test_a_chat_gives_signed_events_with_nothing_that_was_said(stack, own_redis, receiver):
    url = receiver.url.replace("//", "//ann:hush-1@") + "?key=hush-2"
    relay = stack.relay(own_redis, prefix="whole", log_level="debug", env=receiver.env, webhook=url)
    receiver.answer = lambda delivery: 204 if receiver.deliveries[1:] else 500
    relay.http.post("/v1/sessions", json={"sessionId": "ann:1", "agent": "support", "title": "Private"})
    asked = prompt("Private")
    asked["params"]["_meta"] = {"relay": {"sub": "ann"}}
    turn = append(relay, "ann:1", asked)["offset"]
    opened = append(relay, "ann:1", chunk("Private"), ask(7))["offset"]
    answered = append(relay, "ann:1", result(7, outcome={"outcome": "cancelled"}))["offset"]
    usage = {"totalTokens": 5, "inputTokens": 3, "outputTokens": 2}
    append(relay, "ann:1", ending() | {"result": {"stopReason": "end_turn", "usage": usage}})
    relay.http.delete("/v1/sessions/ann:1")

    events = await receiver.takes(5)
    of_session = {"sessionId": "ann:1", "agent": "support"}
    of_turn = of_session | {"turn": turn}
    usage |= {"thoughtTokens": 0, "cachedReadTokens": 0, "cachedWriteTokens": 0}
    assert {each["type"]: each["data"] for each in events} == {
        "session.created": of_session,
        "request.opened": of_turn | {"offset": opened},
        "request.answered": of_turn | {"offset": answered},
        "turn.ended": of_turn | {"outcome": "end_turn", "subject": "ann", "usage": usage},
        "session.deleted": {"sessionId": "ann:1", "expired": False},
    }
    assert all(
        list(each) == ["type", "timestamp", "data"] and each["timestamp"][-1] == "Z" for each in events
    )
    for each in receiver.deliveries:
        assert each.is_signed and each.headers["content-type"] == "application/json"
        assert (each.path, each.headers["authorization"]) == ("/hooks?key=hush-2", "Basic YW5uOmh1c2gtMQ==")
    await receiver.stop()
    append(relay, "ann:2", chunk("Private"))
    await eventually(lambda: "Connection refused" in relay.output())
    assert "it answered 500" in relay.output()
    assert relay.metric("relay_webhook_attempts_total", outcome="refused") == 1
    assert not [
        text for text in ("hush", "/hooks", f":{receiver.port}", SECRET[6:]) if text in relay.output()
    ]


async def test_an_expired_session_is_reported_as_deleted_and_a_lost_one_is_not(install, receiver):
    store = (await install.replica(retention=1)).store
    await store.set_up()
    await store.log.create("old", None, {}, ())
    await store.lifecycle.publish(Publication(updated={"lost": 1}))  # Only the list has this session.
    assert "lost" not in (await store.index.page(["*"], 10))[0]
    await eventually(lambda: not install.redis.client.zcard("relay:{*}:updated"))

    deleted = await eventually(
        lambda: [each for each in receiver.taken() if each["type"] == "session.deleted"]
    )
    assert [each["data"] for each in deleted] == [{"sessionId": "old", "expired": True}]


async def test_an_event_keeps_its_id_when_it_is_retried_or_published_twice(install, receiver):
    await install.replica()
    await install.replica()
    receiver.answer = lambda delivery: 204 if receiver.deliveries[2:] else 500
    await install.publish(FeedbackGiven(7, "ann", -1))
    await receiver.takes(1)
    await install.publish(FeedbackGiven(7, "ann", -1))
    await eventually(lambda: len(receiver.deliveries) == 4)
    assert len({(each.id, each.body) for each in receiver.deliveries}) == 1
    await install.publish(FeedbackGiven(7, "ann"), time_ms=2)
    data = {"sessionId": "s", "agent": "support", "turn": 7, "subject": "ann"}
    assert await receiver.takes(2) == [
        {"type": "feedback.given", "timestamp": "1970-01-01T00:00:00.001Z", "data": data | {"rating": -1}},
        {"type": "feedback.given", "timestamp": "1970-01-01T00:00:00.002Z", "data": data | {"rating": None}},
    ]


async def test_replicas_share_the_work_and_one_without_the_setting_loses_nothing(install, receiver):
    install.publish_earlier(*ended(9999), hours=0.1)  # from before webhooks were on
    await install.replica(webhook="")
    senders = [await install.replica(), await install.replica()]
    await install.publish(*ended(*range(1, 401)))
    await receiver.takes(400)
    await eventually(lambda: not install.backlog)
    assert turns_in(each.event for each in receiver.deliveries) == list(range(1, 401))

    for replica in senders:  # as in a rollout that is then undone
        await install.stop(replica)
    await install.publish(*ended(401))
    await install.replicas[0].webhooks.survey()
    await install.replica()
    assert turns_in(await receiver.takes(401)) == list(range(1, 402))


async def test_a_redirect_is_not_followed(install, receiver, caplog):
    await install.replica()
    receiver.answer, receiver.headers = lambda delivery: 307, "Location: /elsewhere\r\nSet-Cookie: a=b\r\n"
    await install.publish(*ended(1))
    await eventually(lambda: receiver.deliveries[1:])
    assert {(each.path, each.headers.get("cookie")) for each in receiver.deliveries} == {("/hooks", None)}
    assert install.backlog == 1 and "redirects are not followed" in caplog.text


async def test_a_receiver_that_hangs_gets_few_requests_and_holds_up_nothing(install, receiver, caplog):
    caplog.set_level(logging.INFO, "relay.audit")
    replica = await install.replica(max_webhook_requests=3, webhook_timeout=300)
    receiver.answer = lambda delivery: HANG
    await install.publish(*ended(*range(1, 301)))
    await eventually(lambda: metric(replica, "relay_webhook_backlog") == 300 and receiver.hanging == 3)

    def consumers_are_at_the_end():
        [(last, _)] = install.redis.client.xrevrange("relay:{*}:lifecycle", count=1)
        return install.redis.client.hgetall("relay:{*}:consumers") == {b"audit": last, b"webhooks": last}

    await eventually(consumers_are_at_the_end)
    assert len(receiver.deliveries) == 3 and metric(replica, "relay_webhook_backlog_seconds") > 0

    # The replica gives those three back as it stops, so they need not wait for their leases.
    receiver.answer = lambda delivery: 204
    await install.stop(replica)
    await install.replica()
    assert turns_in(await receiver.takes(300)) == list(range(1, 301))


async def test_a_request_times_out_and_a_dead_replicas_webhook_is_sent_by_another(install, receiver):
    dead = await install.replica(webhook="")
    await dead.store.webhooks.survey(is_sender=True)
    await install.publish(*ended(1))
    await dead.store.webhooks.fill(tasks.bodies_of, lambda: None)
    assert await dead.store.webhooks.exchange([], most=1, lease_seconds=0.1)
    receiver.answer = lambda delivery: 204 if receiver.deliveries[1:] else HANG
    await install.replica(webhook_timeout=0.2)
    assert turns_in(await receiver.takes(1)) == [1]


async def test_a_draining_replica_takes_no_more(install, receiver):
    replica = await install.replica()
    await replica.drain(0, 0)
    await install.publish(*ended(1))
    await eventually(lambda: metric(replica, "relay_webhook_backlog_seconds") > 0.1)
    assert not receiver.deliveries


async def test_a_receiver_that_is_down_is_only_probed(install, receiver):
    replica = await install.replica()
    receiver.answer = lambda delivery: 503
    await install.publish(*ended(*range(1, 301)))
    await eventually(
        lambda: len(receiver.deliveries) >= 6 and metric(replica, "relay_webhook_backlog") == 300
    )
    assert receiver.deliveries[5].at - receiver.deliveries[0].at > 0.1
    receiver.answer = lambda delivery: 204
    assert turns_in(await receiver.takes(300)) == list(range(1, 301))


async def test_retry_after_is_kept(install, receiver):
    await install.replica()
    receiver.answer = lambda delivery: 204 if receiver.deliveries[1:] else 429
    receiver.headers = "Retry-After: 1\r\n"
    await install.publish(*ended(1))
    await receiver.takes(1)
    assert receiver.deliveries[1].at - receiver.deliveries[0].at >= 1


async def test_webhooks_that_are_refused_hold_up_no_others(install, receiver):
    await install.replica()
    receiver.answer = lambda delivery: 500 if delivery.event["type"] == "session.created" else 204
    for number in range(100):
        await install.publish(SessionCreated(), session=f"s{number}")
    await install.publish(*ended(1))
    await receiver.takes(1)
    took = receiver.deliveries[-1].at - receiver.deliveries[0].at
    assert 101 <= len(receiver.deliveries) < 115 + 8 * took


def test_the_throttle_opens_slowly_and_pauses_longer_with_each_failed_probe():
    throttle, now, pauses = Throttle(32, most_pause=5), 0.0, []
    for _ in range(100):
        throttle.end(now, has_failed=False, is_probe=throttle.begin())
    assert throttle.room(now) == 32
    for is_probe in [throttle.begin() for _ in range(32)]:
        throttle.end(now, has_failed=True, is_probe=is_probe)
    for _ in range(10):
        assert throttle.room(now) == 1
        throttle.end(now, has_failed=True, is_probe=throttle.begin())
        assert throttle.room(now) == 0
        pauses.append(throttle.paused_until - now)
        now = throttle.paused_until
    assert pauses[0] <= 0.25 and 2.5 <= pauses[-1] <= 5
    throttle.end(now, has_failed=False, is_probe=throttle.begin())
    assert throttle.room(now) == 2
    assert 0.5 <= sender.retry_seconds(0) <= 1 and 150 <= sender.retry_seconds(86_000) <= 300


async def test_after_a_day_a_webhook_is_given_up_aloud(install, receiver, caplog):
    await receiver.stop()
    install.publish_earlier(*ended(1), hours=24.1)
    install.publish_earlier(*ended(2), hours=23.9)
    install.redis.client.hset("relay:{*}:consumers", "webhooks", "0-0")
    replica = await install.replica()
    await eventually(lambda: metric(replica, "relay_webhooks_given_up_total", cause="expired") == 1)
    [line] = given_up(caplog)
    assert line.items() >= {"cause": "expired", "type": "turn.ended", "session": "s", "turn": 1}.items()
    await receiver.start()
    assert turns_in(await receiver.takes(1)) == [2]
    await eventually(lambda: not install.backlog)
    assert not install.redis.client.exists("relay:{*}:webhooks:taken")


async def test_a_backlog_takes_only_a_share_of_redis_and_a_full_redis_still_delivers(
    install, receiver, caplog
):
    await receiver.stop()
    with contextlib.ExitStack() as undo:
        undo.callback(install.redis.client.config_set, "maxmemory", 0)
        install.redis.client.config_set("maxmemory", 400_000)  # An empty Redis uses more.
        replica = await install.replica()
        await install.publish(*ended(*range(1, 351)))
        await eventually(lambda: metric(replica, "relay_webhooks_given_up_total", cause="overflow") == 250)
        assert [each["turn"] for each in given_up(caplog)] == list(range(1, 251))
        await receiver.start()
        assert turns_in(await receiver.takes(100)) == list(range(251, 351))


async def test_an_hour_after_the_last_sender_webhooks_are_off_and_leave_nothing(install, receiver, caplog):
    client = install.redis.client
    await receiver.stop()
    last, other = await install.replica(), await install.replica(webhook="")
    await install.publish(*ended(1, 2))
    await eventually(lambda: install.backlog == 2)
    await install.stop(last)
    for minutes, backlog in ((59, 2), (61, 0)):
        client.hset("relay:{*}:webhooks:state", "unserved", int(time.time() - 60 * minutes) * 1000)
        while await other.webhooks.survey():
            pass
        assert install.backlog == backlog
    assert metric(other, "relay_webhooks_given_up_total", cause="turned_off") == 2
    assert "webhooks are off" in caplog.text and {each["turn"] for each in given_up(caplog)} == {1, 2}
    assert not client.keys("*webhooks*") and not client.hexists("relay:{*}:consumers", "webhooks")


async def test_every_secret_signs_and_the_file_is_followed(install, receiver, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(signing, "_READ_AGAIN_SECONDS", 0)
    (path := tmp_path / "secrets").write_text(SECRET)
    await install.replica(webhook_secret=(), webhook_secret_file=str(path))
    both = f"\ufeff{OTHER_SECRET}\r\n\r\n{SECRET.rstrip('=')} \r\n"
    for turn, (text, signers) in enumerate(
        [(both, [True, True]), ("half-written", [True, True]), (OTHER_SECRET, [False, True])], 1
    ):
        path.write_text(text)
        await install.publish(*ended(turn))
        await receiver.takes(turn)
        assert [receiver.deliveries[-1].is_signed_by(each) for each in (SECRET, OTHER_SECRET)] == signers
    assert "still sign" in caplog.text and "half-written" not in caplog.text


async def test_an_import_a_copy_a_rating_and_an_erasure_end_no_turn(own_redis, receiver, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    given = {"prefix": "app", "pool": "support", "webhook": receiver.url, "webhook_secret": SECRET}
    app = create_app(Settings(redis=own_redis.url, **given))
    messages = [{"id": role, "role": role, "content": "Hi"} for role in ("user", "assistant")]
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as http,
    ):
        imported = await http.put("/v1/ag-ui/support/old/messages", json={"messages": messages})
        assert imported.status_code == 201, imported.text
        [turn] = (await http.get("/v1/sessions/old/turns")).json()["turns"]
        path = f"/v1/sessions/old/turns/{turn['turn']}/feedback"
        (await http.put(path, json={"rating": 1, "comment": "Private"})).raise_for_status()
        (await http.delete(path)).raise_for_status()
        (await http.post("/v1/sessions/old/copy", json={"sessionId": "old-copy"})).raise_for_status()
        (await http.delete("/v1/sessions", params={"prefix": "old"})).raise_for_status()
        events = await receiver.takes(6)
        await eventually(lambda: not own_redis.client.xlen("app:{*}:webhooks"))
    assert sorted((each["type"], each["data"]["sessionId"]) for each in receiver.taken()) == [
        *[("feedback.given", "old")] * 2,
        *((kind, name) for kind in ("session.created", "session.deleted") for name in ("old", "old-copy")),
    ]
    assert {each["data"]["rating"] for each in events if each["type"] == "feedback.given"} == {1, None}
    assert "Private" not in str(events)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"webhook_secret": ()}, "--webhook needs --webhook-secret"),
        ({"webhook_secret": "whsec_aHVzaA=="}, "24 bytes or more"),
        ({"webhook_secret": "hush, a long phrase that is certainly no base64"}, "24 bytes or more"),
        ({"webhook_secret_file": "/dev/null"}, "is empty"),
        ({"webhook": "127.0.0.1/hush"}, "--webhook must be"),
        ({"webhook": "http://127.0.0.1:hush/"}, "--webhook must be"),
        ({"webhook": "http://127.0.0.1/hush http://127.0.0.1/hush"}, "--webhook must be"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_without_quoting_it(settings, message):
    given = {"redis": "redis://127.0.0.1:1", "webhook": "http://127.0.0.1/hush", "webhook_secret": SECRET}
    with pytest.raises(ValueError, match=message) as refused:
        create_app(chosen := Settings(**given | settings))
    assert "hush" not in f"{refused.value} {chosen}" and SECRET not in str(chosen)
