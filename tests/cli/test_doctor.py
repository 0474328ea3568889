"""relay doctor"""

import asyncio
import re
import resource

import pytest

from tests.harness.balancers import Nginx, start_balancer
from tests.harness.buckets import S3, Folder
from tests.harness.credentials import EXPECTED, SECRET, Issuer, bearer, token
from tests.harness.processes import flags, free_port, run_relay
from tests.harness.proxy import Proxy
from tests.harness.streams import append, chunk
from tests.harness.tools import installed
from tests.harness.topologies import Single
from tests.harness.waiting import wait_until


def doctor(env=None, files=None, **settings):
    """The exit code, and the findings by level. Each warning and failure must say what to change."""
    limit = files and (lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (files, files)))
    done = run_relay("doctor", *flags(**{"max_streams": 500, **settings}), env=env, preexec_fn=limit)
    assert b"Traceback" not in done.stderr, done.stderr.decode()
    found = dict.fromkeys(("ok", "note", "warn", "fail"), "")
    for level, text in re.findall(r"^  (\w+) +(.*)", done.stdout.decode(), re.MULTILINE):
        assert level in ("ok", "note") or ". " in text, text
        found[level] += text + "\n"
    assert done.returncode == bool(found["fail"])
    return found


def test_a_good_deployment_passes_and_is_left_as_it_was(stack, minio):
    redis, place = stack.redis(appendonly="yes"), S3(minio)
    settings = {"archive": place.url, "jwt_secret": SECRET, "env": place.env}
    relay = stack.relay(redis, heartbeat=0.3, **settings)
    wait_until(lambda: relay.metric("relay_archive_up"))
    found = doctor(redis=redis.url, url=start_balancer(stack, "nginx", [relay]).url, idle=1, **settings)
    assert (found["note"], found["warn"], found["fail"]) == (
        "It has no replicas, so writes wait for none.\n",
        "",
        "",
    )
    assert all(text in found["ok"] for text in ("version", "belongs to this Redis", "stayed open for 1 s"))
    assert relay.http.get("/v1/sessions", headers=bearer()).json()["sessions"] == []


@pytest.mark.slow
def test_each_fault_of_redis_and_the_host_is_named(stack):
    redis = stack.redis(maxmemory_policy="volatile-lru")
    redis.client.execute_command(
        "ACL", "SETUSER", "app", "on", ">hush", "~*", "+@all", "-hdel", "resetchannels"
    )
    url = redis.url.replace("://", "://app:hush@")
    found = doctor(redis=url, min_replicas=1, files=256)
    for text in ("may not run HDEL, SPUBLISH, SSUBSCRIBE", "noeviction"):
        assert text in found["fail"]
    assert all(text in found["warn"] for text in ("appendonly", "ulimit -n"))
    assert "0 replicas" in doctor(redis=redis.url, min_replicas=1)["fail"]
    redis.client.execute_command("ACL", "SETUSER", "app", "-info")
    assert "Allow +info, or pass --min-replicas 0" in doctor(redis=url)["fail"]
    wrong = doctor(redis=url.replace("hush", "other"))["fail"]
    assert ("--redis-password-file" in wrong, "other" in wrong) == (True, False)
    assert "can reach it" in doctor(redis=f"redis://127.0.0.1:{free_port()}")["fail"]


def test_a_missing_password_an_unknown_certificate_and_a_wrong_scheme_each_get_their_advice(stack, redis):
    locked, secured = stack.redis(requirepass="secret"), Single(stack, tls=True)
    for url, advice in {
        locked.url: "--redis-password-file",
        locked.url.replace("redis://", "redis+cluster://"): "--redis-password-file",
        f"rediss://127.0.0.1:{secured.primary().port}": "ssl_ca_certs=FILE",
        redis.url.replace("redis://", "redis+cluster://"): "Check the scheme",
    }.items():
        assert advice in doctor(redis=url)["fail"]


@pytest.mark.slow
def test_with_no_archive_and_no_retention_it_says_when_redis_will_be_full(stack):
    redis = stack.redis(appendonly="yes", maxmemory="100mb")
    append(stack.relay(redis), "s", *[chunk("x" * 2**20)] * 20)
    redis.client.zincrby("relay:{*}:updated", -10 * 86_400_000, "s")
    days = re.search(r"last 10 days, Redis will be full in (\d+) days", doctor(redis=redis.url)["warn"])
    assert 20 <= int(days[1]) <= 40
    assert doctor(redis=redis.url, retention=86400)["warn"] == ""


def test_an_old_redis_is_named(stack):
    redis = stack.redis(program=installed("redis6/bin/redis-server"))
    assert "7.0 or later is needed. Upgrade" in doctor(redis=redis.url)["fail"]


def test_a_wrong_bucket_and_an_issuer_without_keys_are_named(stack, minio):
    redis, issuer, place = stack.redis(), Issuer(stack), S3(minio)
    relay = stack.relay(redis, archive=Folder(stack).url)
    wait_until(lambda: relay.metric("relay_archive_up"))
    found = doctor(redis=redis.url, archive=Folder(stack).url, jwks_url=issuer.url)
    assert all(text in found["fail"] for text in ("has no install.json", "no key that can sign"))
    issuer.status, env = 404, place.env | {"RELAY_ARCHIVE_SECRET_ACCESS_KEY": "wrong"}
    found = doctor(redis=redis.url, archive=place.url, jwks_url=issuer.url, env=env)
    assert all(text in found["fail"] for text in ("its credentials", "it answers 404"))
    issuer.status, _ = 200, issuer.publish("k")
    assert "keys for ES256" in doctor(redis=redis.url, jwks_url=issuer.url, **EXPECTED)["ok"]


def test_an_issuers_keys_without_an_audience_fail_as_a_replica_does(stack, redis):
    (issuer := Issuer(stack)).publish("k")
    settings = {"redis": redis.url, "jwks_url": issuer.url, "jwt_issuer": "us"}
    served = run_relay("serve", *flags(port=0, **settings), text=True)
    assert (served.returncode, "Add --jwt-audience" in served.stderr) == (1, True)
    assert served.stderr.removeprefix("Error: ").strip() in doctor(**settings)["fail"]


@pytest.mark.parametrize(
    ("lines", "fault"),
    [
        ("proxy_buffering on; proxy_ignore_headers X-Accel-Buffering;", "Something buffers streams"),
        ("proxy_buffering on;", ""),  # nginx heeds the relay's X-Accel-Buffering
        ('proxy_buffering off; proxy_set_header Last-Event-ID "";', "Last-Event-ID does not reach"),
    ],
)
def test_a_balancer_that_spoils_streams_is_found_out(stack, relay, lines, fault):
    class Altered(Nginx):
        def localize(self, text, folder):
            text = super().localize(text, folder).replace("proxy_http_version 1.1;", "")  # nginx's default
            return text.replace("proxy_buffering off;", lines)

    balancer = stack.add(Altered(stack.folder(), [relay.port], "", 45))
    stack.callback(balancer.http.close)
    found = doctor(url=balancer.url, idle=0)["fail"]
    assert fault in found if fault else not found


def test_a_balancer_that_cuts_idle_streams_is_found_out(stack, relay):
    found = doctor(url=start_balancer(stack, "haproxy", [relay], idle_seconds=2).url, idle=10)
    assert re.search(r"An idle stream was cut after \d s of silence.*--heartbeat", found["fail"])


@pytest.mark.slow
async def test_a_limit_on_a_whole_response_is_told_from_that(stack, redis):
    relay = stack.relay(redis, heartbeat=0.5, jwt_secret=SECRET)
    beats = []
    async with Proxy(
        relay.port, lambda data: b"heartbeat" in data and (beats.append(1) or len(beats) > 5)
    ) as proxy:
        assert "--token" in (await asyncio.to_thread(doctor, url=proxy.url))["fail"]
        given = {"token": token("read publish", ["ann:*"]), "session_prefix": "ann:"}
        found = await asyncio.to_thread(doctor, url=proxy.url, idle=20, **given)
    assert "although heartbeats came" in found["fail"]
    assert ("/metrics" in found["warn"], "was not deleted" in found["note"]) == (True, True)
