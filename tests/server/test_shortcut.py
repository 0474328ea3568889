"""A small append skips the app's layers under `relay serve`, and a client cannot tell."""

import json
import re
import select
import signal
import socket

import pytest

from tests.harness.credentials import SECRET, bearer
from tests.harness.sockets import answer, connect, head, rest
from tests.harness.streams import chunk, ending, frames_of, lines, prompt, read, texts_of
from tests.harness.waiting import wait_until

# Says in the replica's output when a request goes through the app.
SPY = """
from relay.server.routes.calls import PathApp
route = PathApp.__call__
async def spy(self, scope, receive, send):
    if scope["method"] == "POST":
        print("routed", flush=True)
    await route(self, scope, receive, send)
PathApp.__call__ = spy
"""
# Every append on a connection that has had a request is gathered, and an idle connection is soon closed.
BUSY = """
from relay import gathering
from relay.server import serve
gathering._BUSY_LOAD, gathering._GATHER_SECONDS, gathering._LULL_SECONDS = -1, 0.05, 0.05
serve._KEEP_ALIVE_SECONDS = 1.5
"""
WRITER = bearer("publish", ["s*", "é*"], sub="ann")
FRAME = lines([chunk("Hi")])


def spied(stack, redis, patch="", **settings):
    (folder := stack.folder()).joinpath("sitecustomize.py").write_text(SPY + patch)
    return stack.relay(redis, env={"PYTHONPATH": str(folder)}, **settings)


def routed(relay):
    return relay.output().count("routed")


def post(target, body, headers=None):
    return head(f"POST /v1/sessions/{target}", {"content-length": len(body), **(headers or {})}) + body


@pytest.fixture(scope="module")
def quick(module_stack, redis):
    return spied(module_stack, redis, body_timeout=1)


REQUESTS = [
    ("s/frames", lines([prompt("Go")]), WRITER),
    ("s/frames", FRAME, WRITER),
    ("s/frames", json.dumps([chunk(1), chunk(2)]).encode(), WRITER),
    ("s/frames", b"\xef\xbb\xbf" + FRAME + b"\r\n\r\n", WRITER),
    ("s/frames", b"", WRITER),
    ("s/frames", FRAME, WRITER | {"idempotency-key": "k"}),
    ("s/frames", FRAME, WRITER | {"idempotency-key": "k"}),
    ("s/frames", lines([ending()]), WRITER | {"idempotency-key": "k"}),
    ("s/frames?turn=1", FRAME, WRITER),
    ("s/frames?turn=soon", FRAME, WRITER),
    ("s/frames", lines([ending()]), WRITER),
    ("%C3%A9/frames", FRAME, WRITER),
    ("s%FF/frames", FRAME, WRITER),
    ("s%20s/frames", FRAME, WRITER),
    ("s" * 201 + "/frames", FRAME, WRITER),
    ("s/frames", b"{", WRITER),
    ("s/frames", b"\xff", WRITER),
    ("s/frames", lines([chunk("x" * 2000)]), WRITER),
    ("s/frames", FRAME, {}),
    ("s/frames", FRAME, {"authorization": "Bearer nonsense"}),
    ("s/frames", FRAME, bearer(ttl=-600)),
    ("s/frames", FRAME, bearer("read")),
    ("other/frames", FRAME, WRITER),
    (f"s/frames?access_token={WRITER['Authorization'].split()[1]}", FRAME, {}),
    ("s-closed/frames", FRAME, WRITER),
    ("s-deleted/frames", FRAME, WRITER),
]


def story(relay, way):
    """All that a client, an operator or a reader can see of the requests, with the times taken out."""
    relay.http.headers.update(bearer())
    for session in ("s-closed", "s-deleted"):
        relay.http.post(f"/v1/sessions/{session}/frames", content=FRAME).raise_for_status()
    relay.http.post("/v1/sessions/s-closed/close").raise_for_status()
    relay.http.delete("/v1/sessions/s-deleted").raise_for_status()
    before, seen = routed(relay), []
    for number, (target, body, headers) in enumerate(REQUESTS):
        with connect(relay) as sock:
            sock.sendall(post(target, body, headers | way | {"x-request-id": f"r{number}"}))
            got = answer(sock)
        fields = [field for field in got.getheaders() if field[0] not in ("date", "connection")]
        seen.append((got.status, fields, got.document))
    counters = re.findall(r"(?m)^relay_(?:frames_in|refusals)\w*_total.*", relay.http.get("/metrics").text)
    audited = re.findall(r'"event": ?"refusal".*', relay.output())
    assert len(counters) > 8 and len(audited) > 8
    seen += [counters, audited, frames_of(read(relay, "s"))]
    return routed(relay) - before, [re.sub(r"\d{16}", "OFFSET", str(part)) for part in seen]


def test_shortcut_gives_the_routes_answers_refusals_metrics_and_log(stack):
    settings = {"jwt_secret": SECRET, "max_frame_bytes": 1024, "log_format": "json"}
    through_app, by_shortcut = story(spied(stack, stack.redis(), **settings), {})
    assert through_app == 0
    through_app, by_route = story(spied(stack, stack.redis(), **settings), {"connection": "close"})
    assert through_app == len(REQUESTS)
    assert by_shortcut == by_route


def test_body_over_a_low_limit_is_refused_as_ever(stack, redis, session):
    with connect(stack.relay(redis, max_body_bytes=1024, max_frame_bytes=1024)) as sock:
        sock.sendall(post(f"{session}/frames", lines([chunk("x" * 300)] * 5)))
        assert answer(sock).document["code"] == "too_large"


@pytest.mark.parametrize(
    "headers, code",
    [({"origin": "http://elsewhere.test"}, "foreign_origin"), ({"expect": "100-continue"}, None)],
)
def test_unusual_append_takes_the_route(quick, session, headers, code):
    before = routed(quick)
    with connect(quick) as sock:
        sock.sendall(post(f"{session}/frames", FRAME, headers))
        assert answer(sock).document.get("code") == code
    assert routed(quick) == before + 1


def test_slow_body_is_handed_to_the_route_whole_and_has_its_time_limit(quick, session):
    request, before = post(f"{session}/frames", FRAME), routed(quick)
    with connect(quick) as sock, connect(quick) as stalled:
        for each in (sock, stalled):
            each.sendall(request[:-20])
        wait_until(lambda: routed(quick) == before + 2)
        sock.sendall(request[-20:])
        assert answer(sock).status == 200
        assert answer(stalled).document["code"] == "too_slow"
    assert texts_of(read(quick, session)) == ["Hi"]


def test_pipelined_appends_are_stored_and_answered_in_order(quick, session):
    requests = [post(f"{session}/frames", lines([chunk(number)] * number)) for number in range(1, 9)]
    with connect(quick) as sock:
        sock.sendall(b"".join(requests) + head("GET /healthz", {"connection": "close"}))
        answers = rest(sock)
    assert re.findall(rb'"count":(\d)', answers) == [b"%d" % number for number in range(1, 9)]
    assert answers.count(b"HTTP/1.1 200") == 9
    assert texts_of(read(quick, session)) == [str(number) for number in range(1, 9) for _ in range(number)]


@pytest.fixture(scope="module")
def busy(module_stack, redis):
    return spied(module_stack, redis, BUSY)


def test_gathered_appends_are_stored_and_answered_however_they_arrive(busy, session):
    def request(text):
        return post(f"{session}/frames", lines([chunk(text)]))

    long = "x" * 40_000
    with connect(busy) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for text, cut in (
            ("first", 0),
            ("whole", 0),
            ("in the body", -20),
            ("in the head", -200),
            (long, 300),
        ):
            sock.sendall(request(text)[:cut])
            sock.sendall(request(text)[cut:])
            assert answer(sock).document["count"] == 1
        sock.sendall(request("unanswered"))
    expected = ["first", "whole", "in the body", "in the head", long, "unanswered"]
    wait_until(lambda: texts_of(read(busy, session)) == expected)


def test_connection_stays_open_while_it_is_used_and_closes_once_it_is_idle(busy, session):
    with connect(busy) as used, connect(busy) as idle:
        for sock in (used, idle):
            sock.sendall(post(f"{session}/frames", FRAME))
            assert answer(sock).status == 200
        is_idle_closed = False
        while not is_idle_closed:
            is_idle_closed = bool(select.select([idle], [], [], 0)[0])
            used.sendall(post(f"{session}/frames", FRAME))
            assert answer(used).status == 200
        assert rest(idle) == rest(used) == b""


def test_append_under_way_is_answered_by_a_draining_replica(stack, session):
    redis = stack.redis()
    relay = stack.relay(redis, drain_delay=0, drain_seconds=0)
    with connect(relay) as sock:
        sock.sendall(post(f"{session}/frames", FRAME))
        assert answer(sock).status == 200
        redis.client.client_pause(20_000, all=False)
        sock.sendall(post(f"{session}/frames", FRAME))
        assert relay.probe("/healthz") == 200
        relay.send_signal(signal.SIGTERM)
        wait_until(lambda: relay.probe("/healthz") is None)
        redis.client.client_unpause()
        last = answer(sock)
    assert (last.status, last.getheader("connection")) == (200, "close")
    assert relay.popen.wait(30) == 0
