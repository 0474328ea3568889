"""Seeded, bounded fuzzing. Whatever comes in is taken or refused with a cause; nothing crashes."""

import json
import random
import time
from urllib.parse import quote, urlencode

import pytest
import schemathesis
from hypothesis import given, settings
from schemathesis import GenerationMode
from schemathesis.checks import CHECKS, load_all_checks

from relay.dialects.dataworks import requests, signatures
from relay.protocol import frames, jsontext, offsets
from relay.protocol.errors import RelayError, status
from relay.protocol.frames import Limits
from relay.protocol.writes import batches
from relay.protocol.writes.batched_appends import parse_appends
from relay.server.routes.dataworks import ACTIONS
from relay.server.routes.table import ROUTES
from tests.harness.credentials import SECRET, bearer, token
from tests.harness.sockets import answer, connect
from tests.harness.streams import append, ask, chunk, ending, lines, parse, prompt, read

ROUNDS = 10_000
LIMITS = Limits(frame_bytes=2000, depth=12)
# fmt: off
SPICE = [
    *(bytes([byte]) for byte in b'"\\[]{},:;=&%+-. \t\r\n\x00\x01\x02\x7f\xff\xc3'),
    b"\\ud800", b"\\udc00", b"\\u0000", b"\\u", b"\\\\", b"\xef\xbb\xbf", b"\xff\xfe", b"\xed\xa0\x80",
    "é😀\u2028\x85²٣".encode(), b"%ff", b"%00", b"null", b"true", b"1e999", b"NaN", b"0", b"9" * 16,
    b"9" * 20, b"9" * 5000, b"[" * 2000, b'"_meta":1,', b'"\\ud800":1,',
]
# fmt: on
FRAMES = [chunk("é\ud83d"), prompt("a", "b"), ask("x"), {"jsonrpc": "2.0", "id": "x", "result": {}}, ending()]
BATCHES = [lines(FRAMES), lines([FRAMES]), *(json.dumps(each, indent=1).encode() for each in FRAMES)]
CURSORS = [b"0", b"1769479322828417", b"1769479322828-1417", b"18446744073709551614-18446744073709551615"]
APPEND = {"sessionId": "w", "writer": "ab12", "number": 1, "lease": 15, "received": 1769479322828417}
APPENDS = [
    json.dumps({"appends": [APPEND | {"frames": FRAMES, **more}]}).encode() for more in ({}, {"suspend": 1})
]


def mutate(rng, *seeds):
    """One of the seeds, damaged in a few places, so that it still gets deep into a parser."""
    data = bytearray(rng.choice(seeds))
    for _ in range(rng.choice((1, 1, 1, 2, 5))):
        start, other = rng.randint(0, len(data)), rng.randint(0, len(data))
        piece = rng.choice((b"", rng.choice(SPICE), rng.choice(SPICE), rng.randbytes(1), data[other:][:20]))
        data[start : start + rng.choice((0, 0, 1, 1, 3, 30))] = piece
    return bytes(data)


def mutate_one(rng, headers):
    name = rng.choice(list(headers))
    return headers | {name: mutate(rng, headers[name])}


def dataworks_bodies(session):
    params = {
        "SessionId": session,
        "Meta": {"IsReload": True, "BeginLogOffset": 10000, "Agent": {"AgentName": "a"}},
    }
    params |= {
        "Prompt": [{"Type": "text", "Text": "Hi"}],
        "MaxResults": 5,
        "Outcome": {"Outcome": "cancelled"},
        "PermissionRequestId": "7",
    }
    fields = {"Jsonrpc": "2.0", "Id": "1", "Params": json.dumps(params)}
    return urlencode(fields).encode(), lines([fields]), lines([fields | {"Params": params}])


def fuzz(attempt):
    rng, taken = random.Random(1), 0
    for _ in range(ROUNDS):
        try:
            attempt(rng)
            taken += 1
        except RelayError as error:
            assert 400 <= status(error) < 500 and error.detail.encode()
    assert ROUNDS / 100 < taken < ROUNDS * 0.99, "the inputs must fall on both sides"


def test_a_cursor_that_is_taken_can_be_spelled_and_read_back():
    def attempt(rng):
        position = offsets.parse_cursor(mutate(rng, *CURSORS).decode("latin-1"), "after")
        assert offsets.decode_position(offsets.encode_position(position)) == position
        assert all(0 <= int(part) < 2**64 for part in offsets.to_entry_id(position).split(b"-"))

    fuzz(attempt)


def test_a_batch_that_is_taken_is_what_the_standard_parser_reads():
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)

    def attempt(rng):
        body = mutate(rng, *BATCHES)
        taken = [frame.data.decode() for frame in batches.parse_body(body, LIMITS, 20)]
        assert all(len(text.splitlines()) == 1 for text in taken)
        parts = [line.removeprefix(b"\xef\xbb\xbf").strip().decode() for line in body.split(b"\n")]
        rest, wanted = "\n".join(parts), []
        while rest := rest.lstrip():
            value, end = decoder.raw_decode(rest)
            wanted += value if isinstance(value, list) else [value]
            rest = rest[end:]
            assert rest[:1] in ("", "\n"), body
        assert [decoder.decode(text) for text in taken] == wanted, body

    fuzz(attempt)


def test_a_dataworks_request_that_is_taken_can_be_answered():
    bodies = dataworks_bodies("s")

    def attempt(rng):
        request = requests.parse(mutate(rng, *bodies), mutate(rng, b"", b"Id=2"), LIMITS.depth)
        assert request.load_after() >= 0
        assert json.loads(jsontext.dumps(request.id)) == request.id

    fuzz(attempt)


def test_no_made_up_signature_is_taken():
    now, signed = 1_800_000_000, b"host;x-acs-action;x-acs-content-sha256;x-acs-date;x-acs-signature-nonce"
    headers = dict.fromkeys(signed.split(b";"), b"x") | {
        b"authorization": b"ACS3-HMAC-SHA256 Credential=k,SignedHeaders=%b,Signature=%b"
        % (signed, b"0" * 64),
        b"x-acs-date": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now)).encode(),
    }

    def attempt(rng):
        changed = mutate_one(rng, headers)
        signature = signatures.parse(changed, now)
        with pytest.raises(RelayError, match="no configured access key"):
            signatures.check(signature, rng.choice(("secret", None)), mutate(rng, b"a=1&b=%20"), changed)

    fuzz(attempt)


def test_batched_appends_are_parsed_or_refused():
    def attempt(rng):
        for each in parse_appends(mutate(rng, *APPENDS)).appends:
            for frame in each.parse_frames(frames.NO_LIMITS, 100):
                assert frames.parse(frame.data, frames.NO_LIMITS).data == frame.data

    fuzz(attempt)


# Through a real relay, whose log must hold no traceback at the end


@pytest.fixture(scope="module")
def target(module_stack):
    # Short times, so that every stream that waits on a turn ends.
    return module_stack.relay(
        module_stack.redis(),
        jwt_secret=SECRET,
        queue_timeout=0.01,
        lease=0.01,
        pool="described=60",
        archive=module_stack.folder().as_uri(),
    )


@pytest.mark.slow
def test_damaged_requests_get_no_server_error_and_what_is_stored_can_be_read(target):
    rng, credential = random.Random(2), bearer()

    def send(method, path, body=b"", headers=None):
        headers = credential | {"content-length": len(body)} | (headers or {})
        with connect(target, f"{method} {path}", headers) as sock:
            sock.sendall(body)
            response = answer(sock)
        assert response.status < 500, (path, headers, body, response.document)

    def text(*seeds):
        return mutate(rng, *seeds).decode("latin-1").replace("\r", "").replace("\n", "")

    for number in range(80):
        session = f"fuzz-{number}"
        one, cursor = f"/v1/sessions/{session}", quote(mutate(rng, *CURSORS))
        append(target, session, prompt("Hi"), ask(), headers=credential)
        send("POST", f"{one}/reply", mutate(rng, b'{"id":7,"result":{"outcome":{"outcome":"cancelled"}}}'))
        send("POST", f"{one}/cancel", mutate(rng, b'{"turn":1769479322828417}'))
        send("POST", f"{one}/frames", mutate(rng, *BATCHES))
        send("POST", "/v1/frames", mutate(rng, *APPENDS))
        worker = bearer("work", agents=["a"]) | {"Relay-Worker": text(b"host:0123456789abcdef0123")}
        send("POST", "/v1/work/a/frames", mutate(rng, *APPENDS), worker)
        send(
            "POST", "/v1/work/a/poll", b'{"wait":0,%b}' % mutate(rng, b'"cursor":1,"claimed":["1-0"]'), worker
        )
        append(target, session, ending(), headers=credential)
        send("POST", f"{one}/prompt", mutate(rng, b'{"prompt":[{"type":"text","text":"Hi"}]}'))
        append(target, session, ending(), headers=credential)
        send("POST", "/v1/sessions", mutate(rng, b'{"sessionId":"made-%d","agent":"a"}' % number))
        send("GET", f"{one}/events?until=now&{rng.choice(('after', 'before', 'last=1&before'))}={cursor}")
        send("GET", f"{one}/events?until=now", headers={"last-event-id": text(*CURSORS)})
        send("GET", f"/v1/sessions?cursor={quote(mutate(rng, b'MTc2OTQ3OTMyMjgyOCBz'))}&prefix={cursor}")
        send("GET", one, headers={"Authorization": f"Bearer {text(token().encode())}"})
        action = {"x-acs-action": rng.choice(list(ACTIONS))}
        send("POST", "/", mutate(rng, *dataworks_bodies(session)), action)
        append(target, session, ending(), headers=credential)

        load = target.http.post("/LoadAgentSession", content=dataworks_bodies(session)[0], headers=credential)
        events = read(target, session, credential, compact="true") + parse(load.content)
        assert all(isinstance(event.json, dict) for event in events if event.name == "frame")


@pytest.fixture(scope="module")
def description(target):
    return schemathesis.openapi.from_dict(target.http.get("/openapi.json").json())


def hosted_turn(target, session, worker):
    """The path parameters of a turn in a session whose agent that worker hosts."""
    target.http.post("/v1/sessions", json={"sessionId": session, "agent": "described"}, headers=bearer())
    turn = target.http.post(f"/v1/sessions/{session}/prompt", json={"prompt": "Hi"}, headers=bearer()).json()[
        "turn"
    ]
    claim = {"sessionId": session, "writer": "w", "turn": turn, "frames": [chunk("a"), ending()]}
    claimed = target.http.post(
        "/v1/work/described/frames", json={"appends": [claim], "hosts": True}, headers=worker
    )
    assert "error" not in claimed.json()["results"][0]
    return {"agent": "described", "session": session, "turn": turn, "file": "0" * 32}


@pytest.mark.parametrize(("path", "method"), [(path, method) for path in ROUTES for method in ROUTES[path]])
@pytest.mark.slow
def test_schemathesis_finds_no_server_error_and_no_answer_that_is_not_described(
    target, description, path, method
):
    load_all_checks()
    conformance = ("status_code", "content_type", "response_headers", "response_schema")
    checks = CHECKS.get_by_names(["not_a_server_error", *(f"{name}_conformance" for name in conformance)])
    operation = description[path][method]
    session = f"described-{method}-{path.rpartition('/')[2].strip('{}')}"
    append(target, session, prompt("Hi"), ending(), headers=bearer())
    if path.endswith("events"):
        target.http.post(f"/v1/sessions/{session}/close", headers=bearer())
    statuses, headers, held = [], bearer(), None
    worker = bearer("work", agents=["described"]) | {"Relay-Worker": "0123456789abcdef"}
    target.http.put("/v1/work/described/offer", json={}, headers=worker).raise_for_status()
    if "/work/" in path:
        headers, held = worker, hosted_turn(target, session + "-hosted", worker)
    if takes_a_prefix := (method, path) in (("DELETE", "/v1/sessions"), ("GET", "/v1/export")):
        headers = bearer(sessions=[session])  # A random prefix must not erase what other tests use.

    @settings(max_examples=15 if (held and method == "GET") or "/files" in path else 40)
    @given(operation.as_strategy() | operation.as_strategy(generation_mode=GenerationMode.NEGATIVE))
    def attempt(case):
        # Half go to a session that exists, as does any that would wait for one.
        if "{id}" in path and (len(statuses) % 2 or "wait" in (case.query or {})):
            case.path_parameters |= {"id": session}
        elif path.endswith("events"):  # not one that another route's run has left open
            case.path_parameters = {"id": f"missing-{case.path_parameters['id']}"}
        if (
            path.endswith(("/messages", "/files"))
            and "{chat}" in path
            and method != "GET"
            and len(statuses) % 10
        ):
            case.path_parameters |= {"agent": "described"}  # Each unknown pool is waited for.
        if takes_a_prefix and len(statuses) % 4 == 1:
            case.query = (case.query if isinstance(case.query, dict) else {}) | {"prefix": session}
        if held and len(statuses) % 3:
            case.path_parameters = {name: held[name] for name in held if f"{{{name}}}" in path}
        if path.endswith("poll"):
            case.body, case.media_type = (
                (case.body if isinstance(case.body, dict) else {}) | {"wait": 0},
                "application/json",
            )
        response = case.call_and_validate(base_url=target.url, headers=headers, checks=checks)
        statuses.append(response.status_code)

    attempt()
    assert set(statuses) - {401, 403}
