"""Passwords, TLS, and the least privileges that docs/how-to/redis.md gives a relay and a worker."""

import re

import pytest

from relay import Publisher, RelayError
from relay.settings import Settings
from relay.store import Store
from relay.store.redis.probe import probe
from tests.harness.credentials import SECRET, bearer, token
from tests.harness.streams import append, chunk, open_stream, read, texts_of
from tests.harness.talking import Chat, choose, working
from tests.harness.tools import ROOT
from tests.harness.topologies import Certificates, Cluster, Sentinel, Single
from tests.harness.waiting import eventually
from tests.harness.watching import Watcher

PASSWORD = "p@ss/w:rd#?%41é"
PAGE = (ROOT / "docs/how-to/redis.md").read_text().replace("\\|", "|")
USERS = {name: rules.split() for name, rules in re.findall(r"ACL SETUSER (\w+) (.+(?:\n  .+)*)", PAGE)}
EXTRAS = {use: rules.split() for use, rules in re.findall(r"\| (.+?) \| `(\+.+)` \|", PAGE)}


def password_file(stack):
    path = stack.folder() / "password"
    path.write_bytes(f"\ufeff{PASSWORD}\r\n".encode())
    return path


async def publish(url, session, **settings):
    async with Publisher(url, publish_timeout=0.5, **settings) as publisher:
        await publisher.send(session, chunk("a"))


@pytest.mark.slow
async def test_tls_with_a_client_certificate_and_a_password_from_a_file(stack, session):
    redis = Single(stack, tls=True, password=PASSWORD)
    redis.primary().call("CONFIG", "SET", "tls-auth-clients", "yes")
    address, tls = f"rediss://127.0.0.1:{redis.primary().port}", redis.tls
    identity = f"ssl_certfile={tls.cert}&ssl_keyfile={tls.key}"
    url = f"{address}?ssl_ca_certs={tls.ca}&{identity}"
    relay = stack.relay(url, redis_password_file=password_file(stack), log_level="debug")
    append(relay, session, chunk("a"))
    assert texts_of(read(relay, session)) == ["a"]
    assert PASSWORD not in relay.output() + relay.http.get("/metrics").text

    for wrong_url, password, cause in [
        (url, "wrong-password", "password"),
        (f"{address}?{identity}", PASSWORD, "certificate verify failed"),
        (url.replace(tls.ca, Certificates(stack.folder()).ca), PASSWORD, "certificate verify failed"),
        (f"{address}?ssl_ca_certs={tls.ca}", PASSWORD, "unavailable"),
    ]:
        with pytest.raises(RelayError, match=cause) as refused:
            await publish(wrong_url, session, redis_password=password)
        assert password not in str(refused.value)
    assert texts_of(read(relay, session)) == ["a"]


async def test_a_certificate_for_another_name_is_refused(stack, session):
    redis = Single(stack, tls=True)
    with pytest.raises(RelayError, match="mismatch"):
        await publish(redis.url.replace("127.0.0.1", "127.1"), session)  # the same address


async def test_sentinels_have_a_password_of_their_own(stack, session):
    redis = Sentinel(stack, sentinels=1, tls=True, password="primary/secret", sentinel_password=PASSWORD)
    with pytest.raises(RelayError):
        await publish(redis.url, session)
    await publish(redis.url, session, sentinel_password_file=str(password_file(stack)))
    assert redis.primary().client.xlen(f"relay:{{{session}}}:log") == 1


def test_the_page_names_every_command_that_the_store_sends(redis):
    """This covers the rare branches that no run below reaches."""
    store = ROOT / "relay/store"
    lua = "".join(path.read_text() for path in store.rglob("*.lua"))
    python = "".join(path.read_text() for path in store.rglob("*.py"))
    sent = re.findall(r"'([A-Z]+)'", lua) + re.findall(r'(?<!\w)\(\s*"([A-Z]+)",', python)
    known = {name.decode().upper() for name in redis.client.command_list()}
    rules = [rule for rules in (*USERS.values(), *EXTRAS.values()) for rule in rules]
    allowed = {rule[1:].partition("|")[0].upper() for rule in rules if rule.startswith("+")}
    # HELLO and AUTH are open to every user, SELECT is sent by redis-py, and only the embedded Redis, which
    # has no users, gets BGREWRITEAOF.
    assert known.intersection(sent) - {"HELLO", "AUTH", "BGREWRITEAOF"} == allowed - {"SELECT"}


@pytest.mark.parametrize("role", USERS)
async def test_the_probe_asks_for_just_the_rights_on_the_page(stack, role):
    redis, optional = (
        stack.redis(),
        {"+info", "+wait", "+watch", "+unlink", "+evalsha", "+script|load", "+exists", "+ping"},
    )
    settings = Settings(redis=redis.url.replace("://", f"://{role}:PASSWORD@"))
    for right in (None, *(rule for rule in USERS[role] if rule.startswith("+") and rule not in optional)):
        redis.client.execute_command("ACL", "SETUSER", role, *(rule for rule in USERS[role] if rule != right))
        store = Store(settings)
        found = [
            each.text
            async for each in probe(store._connections, store._keys, settings, role, archives=False)
            if each.level == "fail"
        ]
        await store.close()
        assert found == (
            [f"The Redis user may not run {right[1:].upper().replace('|', ' ')}"] if right else []
        )


@pytest.mark.parametrize("kind", ["single", "cluster"])
async def test_a_relay_and_a_worker_need_no_more_than_their_users_allow(stack, kind):
    redis = Single(stack) if kind == "single" else Cluster(stack, shards=2, replicas=0)
    more = EXTRAS["Redis Cluster"] if kind == "cluster" else []
    for node in redis.nodes:
        for name, rules in USERS.items():
            node.call("ACL", "SETUSER", name, *rules, *more)

    class WorkerUser:
        url = redis.url.replace("://", "://worker:PASSWORD@")

    async def answer(turn):
        await turn.text(f"{len(await turn.history())} before, ")
        await turn.text(await turn.request_permission({"toolCallId": "t"}) or "cancelled")

    relay = stack.relay(
        redis.url.replace("://", "://relay:PASSWORD@"),
        jwt_secret=SECRET,
        max_frames=50,
        max_turns_per_subject=1,
    )
    chat = await Chat.create(relay, "pool", token(sub="ann"))
    async with working(WorkerUser, "pool", answer), open_stream(relay, chat.session, bearer()) as stream:
        await stream.until("live")
        (await chat.post("prompt", {"Idempotency-Key": "k"}, prompt="One")).raise_for_status()
        await chat.must("reply", id=(await chat.question())["id"], result=choose("allow"))
        assert await chat.finish() == ("0 before, allow", "end_turn")
        await chat.prompt("Two")
        await chat.question()
        await chat.must("cancel")
        assert (await chat.finish())[1] == "cancelled"
        await chat.must("close")
        assert texts_of(await stream.rest())[:3] == ["0 before, ", "allow", "2 before, "]

    await publish(WorkerUser.url, "trimmed")
    append(relay, "trimmed", *[chunk("a")] * 60, headers=bearer())
    assert len(texts_of(read(relay, "trimmed", bearer()))) == 50
    redis.primary("bare").client.xadd("relay:{bare}:log", {"frame": '{"jsonrpc":"2.0","method":"m"}'})
    assert "frame" in [event.name for event in read(relay, "bare", bearer())]
    page = relay.http.get("/v1/sessions?limit=1", headers=bearer()).json()
    assert relay.http.get("/v1/sessions", params={"cursor": page["next"]}, headers=bearer()).json()[
        "sessions"
    ]
    assert (await chat.request("DELETE", "")).status_code == 204
    await eventually(lambda: relay.metric("relay_redis_up") == 1)

    for node in redis.nodes:
        # redis-py announces its version on connecting, and does not mind a refusal.
        assert {entry["object"] for entry in node.client.acl_log(100)} <= {"client|setinfo"}
        for name in USERS:
            for words in (["FLUSHALL"], ["KEYS", "*"], ["CONFIG", "GET", "*"], ["XLEN", "other:key"]):
                assert node.call("ACL", "DRYRUN", name, *words) != b"OK"


async def test_a_relay_that_does_not_wait_for_replicas_can_do_without_info(stack, session):
    """Some hosted Redis services withhold INFO."""
    redis = Single(stack, replicas=1)
    redis.primary().call("ACL", "SETUSER", "relay", *USERS["relay"], "-info", "-wait")
    url = redis.url.replace("://", "://relay:PASSWORD@")
    relay = stack.relay(url, min_replicas=0)
    async with Watcher(relay, session) as watcher:
        append(relay, session, chunk("a"))
        await publish(url, session, min_replicas=0)
        await watcher.sees("a", "a")
    assert relay.http.get("/v1/sessions").json()["sessions"]
    assert relay.http.delete(f"/v1/sessions/{session}").status_code == 204
    assert {entry["object"] for entry in redis.primary().client.acl_log(100)} - {"client|setinfo"} == {"info"}
