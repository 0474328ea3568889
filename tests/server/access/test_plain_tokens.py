"""The fast path for the usual token must change nothing but the cost."""

import hashlib
import hmac
import itertools
import json
import time

import pytest
from jwt.utils import base64url_encode

from relay import RelayError, Settings
from relay.server.access import tokens
from tests.harness.credentials import OTHER_SECRET, SECRET

USUAL = b'{"alg":"HS256","typ":"JWT"}'
HEADERS = [
    b'{"typ":"JWT","alg":"HS256"}',
    b'{"alg":"HS256"}',
    b'{"alg":"none"}',
    b'{"alg":"HS256","crit":["x"]}',
]
VALUES = [None, True, 0, 1.5, 2**40, 10**30, float("nan"), "", "1", "me", "\ud83d", [], ["me"], [1], {}]
CLAIMS = {"exp": 2**33, "scope": "read", "sessions": ["s*"], "sub": "ann", "iss": "me"}


def signed(payload, header=USUAL, key=SECRET, padding=b""):
    text = base64url_encode(header) + b"." + base64url_encode(payload) + padding
    return text + b"." + base64url_encode(hmac.digest(key.encode(), text, hashlib.sha256))


def samples():
    payload = json.dumps(CLAIMS).encode()
    yield (usual := signed(payload))
    yield from (signed(payload, header) for header in HEADERS)
    yield from (signed(payload, key=key) for key in (OTHER_SECRET, SECRET + "x"))
    yield from (signed(payload, padding=padding) for padding in (b"=", b"!", b".", b"A"))
    yield from map(
        signed, (b"", b"{}", b"[]", b"\xff", b"\xef\xbb\xbf" + payload, payload + b"x", b"[" * 5000)
    )
    yield from (usual[:cut] for cut in range(len(usual)))
    yield from (usual[:at] + b"A" + usual[at + 1 :] for at in range(len(usual) + 1))
    for name, value in itertools.product([*CLAIMS, "nbf", "iat", "jti", "aud", "agents", "team"], VALUES):
        yield signed(json.dumps(CLAIMS | {name: value}).encode())
    for name in CLAIMS:
        yield signed(json.dumps({each: CLAIMS[each] for each in CLAIMS.keys() - {name}}).encode())
    for seconds in (-5, 5, 600):
        yield signed(json.dumps(CLAIMS | {"nbf": int(time.time()) + seconds}).encode())


async def verdicts(settings, given):
    checker, found = tokens.Tokens(settings), []
    for token in given:
        try:
            found.append(repr((grant := await checker.verify(token), grant.claims)))
        except RelayError as error:
            found.append(str(error))
    return found


@pytest.mark.parametrize("more", [{}, {"jwt_issuer": "me"}, {"jwt_audience": "me"}])
async def test_fast_path_grants_and_refuses_as_pyjwt_does(more, monkeypatch):
    settings = Settings(jwt_secret=(OTHER_SECRET, SECRET), jwt_pass_claim=("team",), **more)
    given = list(samples())
    with_fast_path = await verdicts(settings, given)
    assert tokens.plain_claims(given[0], tokens.Tokens(settings)._signers, "me") == CLAIMS
    monkeypatch.setattr(tokens, "plain_claims", lambda *_: None)
    assert with_fast_path == await verdicts(settings, given)
