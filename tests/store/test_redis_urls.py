"""--redis: its forms, TLS and credentials, and what is said when they are wrong."""

import pytest

from relay import Publisher, RelayError, Settings, create_app
from relay.store.redis.address import Address
from tests.harness.streams import append, chunk, read, texts_of
from tests.harness.topologies import Certificates, Cluster, Sentinel, Single


async def publish(url, session="s", **settings):
    async with Publisher(url, **settings) as publisher:
        await publisher.send(session, chunk("a"))


async def refusal(url, *sessions, **settings):
    with pytest.raises(RelayError) as caught:
        for session in sessions or ["s"]:
            await publish(url, session, publish_timeout=0.2, **settings)
    return str(caught.value)


@pytest.mark.parametrize(
    ("url", "kind", "seeds", "database"),
    [
        ("redis://h", "single", [("h", 6379)], 0),
        (" rediss://u:p@h:1/2\r\n", "single", [("h", 1)], 2),
        ("unix:///run/redis.sock?db=3", "single", [("/run/redis.sock", 6379)], 3),
        ("redis+sentinel://a,b:2/name", "sentinel", [("a", 26379), ("b", 2)], 0),
        ("rediss+sentinel://:p%40@[::1]:1/name/4", "sentinel", [("::1", 1)], 4),
        ("rediss+cluster://u:p@a,b:2/0", "cluster", [("a", 6379), ("b", 2)], 0),
    ],
)
def test_url_is_understood(url, kind, seeds, database):
    address = Address.of(Settings(redis=url))
    assert (address.kind, address.seeds, address.database) == (kind, seeds, database)


@pytest.mark.parametrize(
    "url",
    [
        "h:6379",
        "http://:secret@h",
        "redis://:secret@h:port",
        "redis://:secret@h/name",
        "redis://:secret@a:1,b:2",
        "redis://:secret/more@h",
        "redis://:1#secret@h",
        "redis://:secret@h?no_such_option=1",
        "redis://:secret@h?ssl_ca_certs=ca.pem",
        "rediss://:secret@h?ssl_cert_reqs=maybe",
        "unix://",
        "redis+sentinel://:secret@h",
        "redis+sentinel://:secret@h,/name",
        "redis+cluster://:secret@h/1",
    ],
)
def test_bad_url_is_refused_at_the_start_without_its_password(url):
    with pytest.raises(ValueError, match=r"--redis .* redis\[s\]\+sentinel://") as caught:
        create_app(Settings(redis=url))
    assert "secret" not in str(caught.value)


def test_tls_file_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "junk.pem").write_text("junk")
    for name in ("junk.pem", "missing.pem"):
        with pytest.raises(ValueError, match=f"ssl_ca_certs=.*{name}"):
            Publisher(f"rediss://127.0.0.1:1?ssl_ca_certs={tmp_path / name}")


async def test_tls_checks_the_server_and_shows_a_client_certificate(stack):
    redis = Single(stack, tls=True)
    redis.primary().call("CONFIG", "SET", "tls-auth-clients", "yes")
    mine = f"&ssl_certfile={redis.tls.cert}&ssl_keyfile={redis.tls.key}"
    stranger = redis.url.replace(redis.tls.ca, Certificates(stack.folder()).ca)
    assert "certificate verify failed" in await refusal(stranger + mine)
    assert "unavailable" in await refusal(redis.url)
    assert redis.primary().client.dbsize() == 0
    await publish(redis.url + mine)
    assert redis.primary().client.xlen("relay:{s}:log") == 1


async def test_password_may_come_from_a_file_and_a_wrong_one_is_named(stack, tmp_path):
    redis = stack.redis(requirepass="right")
    assert "Authentication required" in await refusal(redis.url)
    assert "invalid username-password" in await refusal(redis.url, redis_password="wrong")
    (tmp_path / "password").write_bytes(b"\xef\xbb\xbfright\r\n")
    await publish(redis.url, redis_password_file=str(tmp_path / "password"))
    assert redis.client.xlen("relay:{s}:log") == 1


async def test_url_for_another_kind_of_redis_names_the_cause(stack):
    cluster = Cluster(stack, shards=2, replicas=0)
    assert "redis+cluster://" in await refusal(f"redis://127.0.0.1:{cluster.nodes[0].port}", *"abcd")
    sentinel = Sentinel(stack, sentinels=1)
    assert "No such master" in await refusal(sentinel.url + "-other")
    primary, replica = (f"127.0.0.1:{node.port}" for node in sentinel.nodes)
    assert "is a replica" in await refusal(f"redis://{replica}")
    assert "cluster support disabled" in await refusal(f"redis+cluster://{primary}")


def test_databases_and_prefixes_keep_deployments_apart(stack, redis, relay, session):
    append(relay, session, chunk("a"))
    for other in (stack.relay(f"{redis.url}/1"), stack.relay(redis, prefix="other")):
        append(other, session, chunk("b"))
        assert texts_of(read(other, session)) == ["b"]
    assert texts_of(read(relay, session)) == ["a"]
