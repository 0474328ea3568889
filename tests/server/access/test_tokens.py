"""Tokens: their claims, their keys, their expiry, and the clients that carry them."""

import asyncio
import hashlib
import hmac
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import jwt
import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from jwt.utils import base64url_encode

from relay import BlockingPublisher, Client, End, Frame, Publisher, RelayError, Settings, create_app, follow
from relay.server.access import jwks
from relay.server.access.tokens import Tokens
from tests.harness.credentials import ADDRESSED, EXPECTED, OTHER_SECRET, SECRET, Issuer, bearer, token
from tests.harness.processes import run_relay
from tests.harness.streams import append, chunk, lines, open_stream, parse, prompt, read, texts_of
from tests.harness.waiting import eventually, wait_until

OLD_SECRET = "the-secret-before-a-rotation-0123456789"
NO_ISSUER = "http://127.0.0.1/never-fetched"
SHORT = 2.0  # a token's life: long enough to get in on a busy machine


@pytest.fixture(scope="module")
def guarded(module_stack, redis):
    secrets = module_stack.folder() / "secrets"
    secrets.write_bytes(f"\ufeff{SECRET}\r\n\r\n  {OLD_SECRET}\r\n".encode())
    return module_stack.relay(redis, jwt_secret_file=secrets)


def attempt(relay, **options):
    return relay.http.get("/v1/sessions?limit=1", headers=bearer(**options))


def test_every_secret_in_the_file_verifies(guarded):
    statuses = [attempt(guarded, key=key).status_code for key in (SECRET, OLD_SECRET, OTHER_SECRET)]
    assert statuses == [200, 200, 401]


@pytest.mark.parametrize(
    ("claims", "cause"),
    [
        ({"exp": None}, "no exp claim"),
        ({"exp": "tomorrow"}, "$.exp"),
        ({"exp": float("nan")}, "exp claim"),
        ({"exp": float("inf")}, "exp claim"),
        ({"exp": 0}, "expired"),
        ({"nbf": 2**40}, "not valid yet"),
        ({"scope": None}, "`scope`"),
        ({"sessions": None}, "`sessions`"),
        ({"sessions": "a*"}, "$.sessions"),
        ({"agents": "a"}, "$.agents"),
        ({"sub": 7}, "sub claim"),
        ({"aud": "another-service"}, "--jwt-audience"),
        ({"algorithm": "HS512", "key": SECRET * 2}, "no configured key"),
    ],
    ids=str,
)
def test_a_token_with_a_wrong_claim_is_told_which(guarded, claims, cause):
    response = attempt(guarded, **claims)
    assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    assert cause in response.json()["detail"]


def test_an_issuers_other_claims_scopes_and_clock_do_no_harm(guarded):
    assert attempt(guarded, scope="openid read", iat=time.time() + 60, jti="1", team=[1]).status_code == 200


def test_a_token_works_at_once_though_its_issuers_clock_is_a_little_ahead(guarded):
    now = time.time()
    assert [attempt(guarded, nbf=now + ahead, iat=now + ahead).status_code for ahead in (3, 120)] == [
        200,
        401,
    ]
    assert attempt(guarded, ttl=-1).status_code == 401


@pytest.mark.parametrize(
    ("claims", "expected"),
    [
        ({"client_id": "relay"}, "ok"),
        ({"azp": "relay", "aud": []}, "ok"),
        ({"azp": "another-app"}, "unauthorized"),
        ({"azp": "relay", "client_id": "relay", "aud": "another-api"}, "unauthorized"),
        ({"aud": {"relay": 1}}, "unauthorized"),
    ],
    ids=str,
)
async def test_the_client_counts_as_the_audience_only_where_a_token_names_none(claims, expected):
    assert (
        await verdict(Tokens(Settings(jwt_secret=SECRET, jwt_audience="relay")), token(**claims)) == expected
    )


async def test_issuer_and_audience_are_checked():
    tokens = Tokens(Settings(jwt_secret=SECRET, jwt_issuer="https://id.example", jwt_audience="relay"))
    right = {"iss": "https://id.example", "aud": ["api", "relay"]}
    assert (await tokens.verify(token("read", **right).encode())).scopes == ("read",)
    for wrong in ({"iss": None}, {"iss": "https://id"}, {"aud": None}, {"aud": "rel"}, {"aud": ["api"]}):
        with pytest.raises(RelayError, match=f"{next(iter(wrong))} claim"):
            await tokens.verify(token(**right | wrong).encode())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"jwt_secret": "short"}, "32 bytes"),
        ({"jwt_secret": "-----BEGIN PUBLIC KEY-----\nAAAA\n-----END PUBLIC KEY-----"}, "random text"),
        ({"jwt_secret_file": "/dev/null"}, "is empty"),
        ({"jwt_secret_file": "/no/such/file"}, "cannot read"),
        ({"jwks_url": "id.example/keys", **EXPECTED}, "--jwks-url must be like"),
        ({"jwks_url": NO_ISSUER}, "Add --jwt-issuer .* and --jwt-audience"),
        ({"jwks_url": NO_ISSUER, "jwt_issuer": "us"}, "Add --jwt-audience"),
        ({"jwks_url": NO_ISSUER, "jwt_audience": "it", "jwt_secret": SECRET}, "Add --jwt-issuer"),
        ({"jwt_secret": SECRET, "jwt_default_scope": "read write"}, "there is no scope 'write'"),
        ({"jwt_default_scope": "read"}, "need --jwt-secret or --jwks-url"),
        ({"jwt_issuer": "https://id.example"}, "need --jwt-secret or --jwks-url"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_relay_does_not_start_with_keys_that_cannot_work(settings, cause):
    with pytest.raises(ValueError, match=cause):
        create_app(Settings(**settings))


# Expiry


async def test_a_stream_ends_with_its_token_and_resumes_exactly_with_a_new_one(guarded, session):
    numbers = itertools.count()

    async def write():
        while True:
            append(guarded, session, chunk(next(numbers)), headers=bearer())
            await asyncio.sleep(0.02)

    writing = asyncio.create_task(write())
    short = bearer(ttl=SHORT)
    async with open_stream(guarded, session, short, wait=30) as stream:
        first = await stream.rest()
    writing.cancel()
    assert first[-1].json == {"type": "end", "reason": "token_expired"}
    append(guarded, session, chunk(next(numbers)), headers=bearer())
    cursor = {"Last-Event-ID": [event.id for event in first if event.id][-1]}
    assert guarded.http.get(f"/v1/sessions/{session}/events", headers=short | cursor).status_code == 401
    second = read(guarded, session, bearer() | cursor)
    assert texts_of(first) + texts_of(second) == [str(number) for number in range(next(numbers))]


def test_a_dataworks_stream_ends_with_its_token_and_says_where_to_go_on(guarded, session):
    offset = append(guarded, session, chunk("a"), headers=bearer())["offset"]
    load = {"Params": {"SessionId": session}}
    error = parse(guarded.http.post("/LoadAgentSession", json=load, headers=bearer(ttl=SHORT)).content)[-1]
    assert "token_expired" in error.json["Error"]["message"]
    assert error.json["Error"]["data"] == {"offset": offset}


async def test_publisher_and_follow_outlive_their_tokens_with_a_function(guarded, session):
    made = {"publish": 0, "read": 0}

    def fresh(scope):
        made[scope] += 1
        return token(scope, [session], ttl=SHORT if made[scope] == 1 else 600)

    async def fresh_for_reading():
        return fresh("read")

    async def collect():
        events = follow(guarded.url, session, wait=30, until="turn", token=fresh_for_reading)
        return [event async for event in events]

    reading, sent = asyncio.create_task(collect()), []
    async with (
        Publisher(guarded.url, token=lambda: fresh("publish")) as publisher,
        publisher.turn(session),
    ):
        while min(made.values()) < 2 and not reading.done():
            sent.append(chunk(len(sent)))
            await publisher.send(session, sent[-1])
            await asyncio.sleep(0.02)
    events = await reading
    assert [json.loads(event.data) for event in events if isinstance(event, Frame)][1:-1] == sent
    assert [event for event in events if isinstance(event, End)] == [End("turn")]
    assert made == {"publish": 2, "read": 2}


def test_follow_with_a_fixed_token_says_that_it_expired(guarded, session):
    append(guarded, session, chunk("a"), headers=bearer())
    assert list(follow(guarded.url, session, token=token(ttl=SHORT)))[-1] == End("token_expired")


@pytest.mark.parametrize(
    ("given", "code"),
    [(None, "unauthorized"), (lambda: token(ttl=-1), "unauthorized"), (lambda: token("admin"), "forbidden")],
)
def test_clients_raise_for_a_refused_token_and_do_not_retry_for_ever(guarded, session, given, code):
    with pytest.raises(RelayError) as reading:
        list(follow(guarded.url, session, token=given))
    with pytest.raises(RelayError) as writing, BlockingPublisher(guarded.url, token=given) as publisher:
        publisher.send(session, chunk("a"))
    assert (reading.value.code, writing.value.code) == (code, code)


# Commands


@pytest.mark.slow
def test_a_minted_token_works_with_every_command(guarded, session, tmp_path):
    words = ("--scope", "read,publish", "--scope", "admin", "--session", session, "--ttl", 300)
    minted = run_relay("token", *words, env={"RELAY_JWT_SECRET": SECRET}).stdout
    (file := tmp_path / "token").write_bytes(minted)

    def run(*words, **options):
        done = run_relay(*words, "--url", guarded.url, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("publish", session, "--token-file", file, input=lines([chunk("a")]))
    assert json.loads(run("tail", session, "--json", "--until", "now", "--token-file", file)) == chunk("a")
    assert json.loads(run("sessions", "--json", "--token", minted.decode()))["sessionId"] == session
    assert json.loads(run("inspect", session, "--json", env={"RELAY_TOKEN": minted.decode()}))["running"]
    refused = run_relay("delete", session, "--url", guarded.url)
    assert (refused.returncode, refused.stderr) == (1, b"Error: this needs a credential\n")
    run("delete", session, "--token-file", file)


def test_relay_token_writes_the_claims_that_it_is_given():
    words = "--scope read --session a:* --session b --ttl 60 --subject ann --agent demo"
    env = {"RELAY_JWT_SECRET": f"{SECRET} {OLD_SECRET}", "RELAY_JWT_ISSUER": "us", "RELAY_JWT_AUDIENCE": "it"}
    started = time.time()
    minted = run_relay("token", *words.split(), env=env).stdout.strip()
    claims = jwt.decode(minted, SECRET, ["HS256"], audience="it", issuer="us")
    assert started + 60 <= claims.pop("exp") <= time.time() + 61
    wanted = {"scope": "read", "sessions": ["a:*", "b"], "sub": "ann", "agents": ["demo"]}
    assert claims == wanted | {"iss": "us", "aud": "it"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--scope write --session a", b"'write' is not one of"),
        ("--scope read --session a*b", b"a session id"),
        ("--scope read --session a", b"in RELAY_JWT_SECRET or --jwt-secret-file"),
    ],
)
def test_relay_token_refuses_a_token_that_could_not_work(words, cause):
    done = run_relay("token", *words.split())
    assert done.returncode and cause in done.stderr and not done.stdout


# Public keys


@pytest.fixture
def issuer(stack):
    return Issuer(stack)


@pytest.fixture
def tokens(issuer, monkeypatch):
    monkeypatch.setattr(jwks, "_FETCH_AT_MOST_EVERY", 0.05)
    return Tokens(Settings(jwks_url=issuer.url, **EXPECTED))


async def verdict(tokens, text):
    try:
        await tokens.verify(text.encode())
    except RelayError as error:
        return error.code
    return "ok"


@pytest.mark.slow
async def test_keys_rotate_with_no_restart_and_no_dropped_stream(stack, redis, issuer, session):
    old = issuer.publish("old", "RS256")
    relay = stack.relay(redis, jwks_url=issuer.url, **EXPECTED)
    old_token = bearer(**old)
    append(relay, session, chunk("old key"), headers=old_token)
    async with open_stream(relay, session, old_token) as stream:
        await stream.until("live")
        assert len(issuer.fetches) == 1
        # Straight after a fetch, when the next one is not yet allowed.
        new = issuer.publish("new", "ES256")
        del issuer.published["old"]
        append(relay, session, chunk("new key"), headers=bearer(**new))
        assert relay.http.get(f"/v1/sessions/{session}", headers=old_token).status_code == 401
        relay.http.post(f"/v1/sessions/{session}/close", headers=bearer(**new))
        events = await stream.rest()
    assert texts_of(events) == ["old key", "new key"]
    assert events[-1].json["reason"] == "closed"


def test_made_up_key_ids_neither_flood_the_issuer_nor_hold_up_others(stack, redis, issuer):
    key = issuer.publish("known", "EdDSA")
    relay = stack.relay(redis, jwks_url=issuer.url, **EXPECTED)
    started = time.monotonic()
    assert attempt(relay, **key).status_code == 200
    issuer.answering.clear()
    with ThreadPoolExecutor(40) as pool:
        strangers = [pool.submit(attempt, relay, **key | {"kid": f"made-up-{n}"}) for n in range(40)]
        wait_until(lambda: len(issuer.fetches) > 1, "a fetch")
        assert attempt(relay, **key).status_code == 200
        assert not all(stranger.done() for stranger in strangers)
        issuer.answering.set()
        assert {stranger.result().status_code for stranger in strangers} <= {401, 503}
    assert len(issuer.fetches) <= 1 + (time.monotonic() - started) / 2


async def test_known_keys_serve_while_the_issuer_is_down(tokens, issuer):
    known = issuer.publish("known")
    assert await verdict(tokens, token(**known)) == "ok"
    issuer.status, new = 500, issuer.publish("new")
    assert await verdict(tokens, token(**new)) == "unavailable"
    assert await verdict(tokens, token(**known)) == "ok"
    issuer.status = 200
    assert await verdict(tokens, token(**new)) == "ok"


async def test_a_withdrawn_key_stops_working_even_if_it_was_the_last(tokens, issuer, monkeypatch):
    remembered = token(**issuer.publish("only"))
    assert await verdict(tokens, remembered) == "ok"
    issuer.published.clear()
    monkeypatch.setattr(jwks, "_FRESH_SECONDS", 0)

    async def refused():
        return await verdict(tokens, remembered) == "unauthorized"

    await eventually(refused)


async def test_only_public_signing_keys_count(tokens, issuer):
    signing, encrypting = issuer.publish("sig", "RS256"), issuer.publish("enc", use="enc")
    issuer.published["odd"] = {"kty": "RSA", "n": 7}
    issuer.published["oct"] = {"kty": "oct", "kid": "oct", "k": base64url_encode(SECRET.encode()).decode()}
    assert await verdict(tokens, token(**signing)) == "ok"
    assert await verdict(tokens, token(**signing | {"kid": None})) == "ok"
    assert await verdict(tokens, token(**signing | {"algorithm": "PS256"})) == "unauthorized"
    assert await verdict(tokens, token(**encrypting)) == "unauthorized"
    assert await verdict(tokens, token(kid="oct", **ADDRESSED)) == "unauthorized"

    # The public key, used as if it were a shared secret.
    public = signing["key"].public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    signed = token(kid="sig", **ADDRESSED).rpartition(".")[0]
    signature = base64url_encode(hmac.digest(public, signed.encode(), hashlib.sha256)).decode()
    assert await verdict(tokens, f"{signed}.{signature}") == "unauthorized"


async def test_a_search_finds_nothing_outside_its_token(guarded, session):
    for name in ("ann:1", "anna:1", "bob:1"):
        guarded.http.post(
            f"/v1/sessions/{session}{name}/frames", json=prompt(f"secret of {name}"), headers=bearer()
        ).raise_for_status()

    async def found(*sessions, **options):
        async with Client(guarded.url, token=token("read", sessions)) as client:
            return sorted([each["match"]["snippet"] async for each in client.search("secret", **options)])

    assert len(await found(f"{session}*")) == 3  # The replica now has everybody's text.
    assert await found(f"{session}ann:*") == await found(f"{session}ann:1") == ["secret of ann:1"]
    assert await found(f"{session}ann:*", prefix=f"{session}bob:") == []
    assert await found(f"{session}ann:*", prefix=session) == ["secret of ann:1"]
