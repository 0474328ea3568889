"""Who can reach a relay at all: addresses, Host, Origin, CORS and the metrics port."""

import httpx
import pytest

from relay import Settings, create_app
from relay.server.routes.table import ROUTES
from relay.server.serve import Server
from tests.harness.credentials import SECRET, bearer
from tests.harness.processes import free_port, run_relay
from tests.harness.streams import append, chunk

APP, OTHER = "https://app.example", "https://other.example"


@pytest.fixture(scope="module")
def public(module_stack, redis):
    port = free_port()
    relay = module_stack.relay(redis, jwt_secret=SECRET, cors_origin=APP, metrics_port=port)
    relay.metrics_url = f"http://127.0.0.1:{port}"
    return relay


def preflight(relay, origin, method="POST", headers="authorization"):
    asked = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": headers}
    return relay.http.options("/v1/sessions/s/prompt", headers={"Origin": origin, **asked})


def test_without_credentials_a_relay_does_not_start_on_a_public_address(redis):
    done = run_relay("serve", "--host", "0.0.0.0", "--port", 0, "--redis", redis.url)
    assert done.returncode == 1
    assert b"anyone who can reach 0.0.0.0" in done.stderr and b"--allow-anonymous" in done.stderr


@pytest.mark.parametrize("host", ["::", "", "0"])
def test_nor_on_another_spelling_of_every_address(host):
    with pytest.raises(ValueError, match="--allow-anonymous"):
        Server(Settings(host=host, port=0))


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:8750", "app.localhost", "127.0.0.1:1", "[::1]:80"])
def test_an_anonymous_relay_answers_as_localhost(relay, host):
    assert relay.http.get("/v1/sessions", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize("host", ["other.example", "localhost.other.example", "127.0.0.1.example", "", "["])
def test_an_anonymous_relay_refuses_a_page_that_points_its_name_at_loopback(relay, host):
    response = relay.http.get("/v1/sessions", headers={"Host": host, "Origin": f"http://{host}"})
    assert (response.status_code, response.json()["code"]) == (403, "foreign_origin")


@pytest.mark.parametrize("origin", [OTHER, "null", "http://127.0.0.1:1", ""])
def test_an_anonymous_relay_refuses_another_sites_page(relay, session, origin):
    # A form's POST needs no preflight.
    headers = {"Origin": origin, "Content-Type": "text/plain"}
    for path in (f"/v1/sessions/{session}/frames", "/v1/sessions", "/LoadAgentSession"):
        assert relay.http.post(path, json=chunk("a"), headers=headers).status_code == 403
    assert relay.http.get(f"/v1/sessions/{session}", headers={"Origin": relay.url}).status_code == 404
    assert "access-control-allow-origin" not in preflight(relay, origin).headers


def test_allow_anonymous_admits_any_host_but_only_the_named_origins(stack, redis):
    relay = stack.relay(redis, allow_anonymous=True, cors_origin=APP)
    for origin, status in {APP: 200, "https://relay.example": 200, OTHER: 403}.items():
        response = relay.http.get("/v1/sessions", headers={"Host": "relay.example", "Origin": origin})
        assert response.status_code == status


@pytest.mark.parametrize("method", ["GET", "POST", "DELETE"])
def test_a_preflight_needs_no_token_and_allows_all_that_clients_send(public, method):
    sent = "authorization,content-type,last-event-id,idempotency-key,x-request-id"
    sent += ",x-acs-action,x-acs-bearer-token"
    allowed = preflight(public, APP, method, sent).raise_for_status().headers
    assert allowed["access-control-allow-origin"] == APP
    assert method in allowed["access-control-allow-methods"]
    assert set(allowed["access-control-allow-headers"].replace(" ", "").split(",")) >= set(sent.split(","))
    assert "access-control-allow-origin" not in preflight(public, OTHER, method, sent).headers


def test_only_the_named_origin_can_read_streams_and_refusals(public, session):
    append(public, session, chunk("a"), headers=bearer())
    for path, credential in ((f"/v1/sessions/{session}/events", bearer()), ("/v1/sessions", {}), ("/no", {})):
        ours, theirs = (
            public.http.get(f"{path}?until=now", headers={"Origin": origin, **credential}).headers
            for origin in (APP, OTHER)
        )
        assert ours["access-control-allow-origin"] == APP
        assert ours["access-control-allow-credentials"] == "true"
        assert "Retry-After" in ours["access-control-expose-headers"] and "Origin" in ours["vary"]
        assert "access-control-allow-origin" not in theirs


def test_a_star_admits_every_origin_but_never_with_its_visitors_cookies(stack, redis):
    relay = stack.relay(redis, jwt_secret=SECRET, cors_origin="*")
    response = relay.http.get("/v1/sessions", headers={"Origin": OTHER, "Cookie": "a=b", **bearer()})
    assert response.raise_for_status().headers["access-control-allow-origin"] in ("*", OTHER)
    assert "access-control-allow-credentials" not in response.headers


@pytest.mark.parametrize(
    "origin", ["app.example", f"{APP}/", f"{APP}:443", "https://*.example", "https://App.example", "null"]
)
def test_an_origin_that_no_browser_would_send_is_refused_at_the_start(origin):
    with pytest.raises(ValueError, match="--cors-origin must be"):
        create_app(Settings(cors_origin=origin))


def test_metrics_move_to_a_port_that_serves_nothing_else(public, session):
    append(public, session, chunk("private"), headers=bearer())
    assert public.http.get("/metrics").status_code == 404
    assert "relay_open_streams" in httpx.get(f"{public.metrics_url}/metrics").text
    assert session not in httpx.get(f"{public.metrics_url}/v1/sessions", headers=bearer()).text


def test_a_page_of_an_allowed_origin_may_use_every_method_that_a_route_has(public):
    methods = {method for each in ROUTES.values() for method in each}
    assert {preflight(public, APP, method).status_code for method in methods} == {200}
