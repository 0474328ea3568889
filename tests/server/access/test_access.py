"""The one check in front of every route."""

import uuid

import pytest

from relay.dialects.openai.ids import ResponseId
from relay.server.routes.dataworks import ACTIONS
from relay.server.routes.table import ROUTES
from tests.harness.credentials import ALL_SCOPES, OTHER_SECRET, SECRET, bearer, token
from tests.harness.streams import append, ask, chunk, ending, frames_of, prompt, read
from tests.harness.talking import new_pool, working
from tests.harness.waiting import eventually, wait_until

ALLOW = {"outcome": {"outcome": "selected", "optionId": "allow"}}
DISMISS = {"PermissionRequestId": "7", "Outcome": {"Outcome": "cancelled"}}
HI = {"Type": "text", "Text": "Hi"}
ONE = "/v1/sessions/{id}"

# Written out, not read from ROUTES, so that a route's scope cannot change unnoticed.
# A row has the scope, the state of a session in which the request succeeds, and its body or its `Params`.
GUARDED = {
    ("GET", f"{ONE}/events"): ("read", "idle", None),
    ("HEAD", f"{ONE}/events"): ("read", "idle", None),
    ("GET", f"{ONE}/turns"): ("read", "idle", None),
    ("HEAD", f"{ONE}/turns"): ("read", "idle", None),
    ("PATCH", ONE): ("prompt", "idle", lambda s: {"title": "New"}),
    ("DELETE", ONE + "/queue/{prompt}"): ("prompt", "queued", None),
    ("action", "UpdateAgentSessionTitle"): ("prompt", "idle", lambda s: {"SessionId": s, "Title": "New"}),
    ("action", "GetAgentSessionTokenUsage"): ("read", "idle", lambda s: {"SessionId": s}),
    ("GET", ONE): ("read", "idle", None),
    ("HEAD", ONE): ("read", "idle", None),
    ("GET", "/v1/sessions"): ("read", "listed", None),
    ("HEAD", "/v1/sessions"): ("read", "listed", None),
    ("POST", f"{ONE}/frames"): ("publish", "idle", lambda s: chunk("more")),
    ("POST", f"{ONE}/close"): ("publish", "idle", None),
    ("DELETE", ONE): ("admin", "idle", None),
    ("POST", "/v1/sessions"): ("prompt", "missing", lambda s: {"sessionId": s}),
    ("POST", f"{ONE}/prompt"): ("prompt", "idle", lambda s: {"prompt": "Hi"}),
    ("POST", f"{ONE}/cancel"): ("prompt", "asking", None),
    ("POST", f"{ONE}/reply"): ("prompt", "asking", lambda s: {"id": 7, "result": ALLOW}),
    ("POST", "/LoadAgentSession"): ("read", "idle", lambda s: {"Params": {"SessionId": s}}),
    ("action", "LoadAgentSession"): ("read", "idle", lambda s: {"SessionId": s}),
    ("action", "ListAgentSessions"): ("read", "listed", lambda s: {"SessionId": s}),
    ("action", "CreateAgentSession"): (
        "prompt",
        "unnamed",
        lambda s: {"Meta": {"Agent": {"AgentName": "a"}}},
    ),
    ("action", "PromptAgentSession"): ("prompt", "idle", lambda s: {"SessionId": s, "Prompt": [HI]}),
    ("action", "CancelAgentSession"): ("prompt", "asking", lambda s: {"SessionId": s}),
    ("action", "ReplyAgentSession"): ("prompt", "asking", lambda s: {"SessionId": s, **DISMISS}),
}
# These put an id that the token does not cover under its prefix, which tests/dialects/chat shows.
CHATS = {
    ("POST", "/v1/ai-sdk/{agent}"): "prompt",
    **{
        (method, "/v1/ai-sdk/{agent}/{chat}/" + last): "read"
        for method in ("GET", "HEAD")
        for last in ("stream", "messages")
    },
    ("PUT", "/v1/ai-sdk/{agent}/{chat}/messages"): "publish",
    ("POST", "/v1/ai-sdk/{agent}/{chat}/cancel"): "prompt",
    ("POST", "/v1/ag-ui/{agent}"): "read",
    ("PUT", "/v1/ag-ui/{agent}/{chat}/messages"): "publish",
    ("POST", "/v1/ag-ui/{agent}/{chat}/cancel"): "prompt",
}
# These need an archive, so tests/server/routes/test_files.py shows them at work.
FILES = {
    ("POST", f"{ONE}/files"): "prompt",
    ("POST", "/v1/ai-sdk/{agent}/{chat}/files"): "prompt",
    ("POST", "/v1/ag-ui/{agent}/{chat}/files"): "prompt",
    **{
        (method, ONE + "/files/{file}" + last): "read"
        for method in ("GET", "HEAD")
        for last in ("", "/signed-url")
    },
}
# These need a turn, a second scope or a prefix. A row has all the scopes that the route needs.
RECORD = {
    ("PUT", ONE + "/turns/{turn}/feedback"): "prompt",
    ("DELETE", ONE + "/turns/{turn}/feedback"): "prompt",
    ("POST", f"{ONE}/copy"): "read prompt",
    ("DELETE", "/v1/sessions"): "admin",
    ("GET", "/v1/export"): "read admin",
    ("HEAD", "/v1/export"): "read admin",
}
# tests/dialects/chat/test_openai.py shows that these keep to a token's sessions.
OPENAI = {
    ("POST", "/v1/openai/responses"): "prompt",
    ("POST", "/v1/openai/responses/{response}/cancel"): "prompt",
    ("POST", "/v1/openai/conversations"): "prompt",
    **{
        (method, f"/v1/openai/{path}"): "read"
        for method in ("GET", "HEAD")
        for path in (
            *("responses/{response}", "responses/{response}/input_items", "models"),
            *("conversations/{conversation}", "conversations/{conversation}/items"),
        )
    },
}
POOLS = {(method, path) for method in ("GET", "HEAD") for path in ("/v1/agents", "/v1/agents/{agent}")}
PUBLIC = {
    "/healthz": "/healthz",
    "/readyz": "/readyz",
    "/metrics": "/metrics",
    "/openapi.json": "/openapi.json",
    "/": "/",
    "/client.js": "/client.js",
    "/viewer/{file}": "/viewer/index.html",
    "/viewer/vendor/{file}": "/viewer/vendor/markdown-it.js",
}
FRAMES = {"idle": [prompt("private"), ending()], "asking": [prompt("private"), ask()]}
FRAMES |= {"listed": FRAMES["idle"], "queued": FRAMES["asking"]}

every_route = pytest.mark.parametrize("route", GUARDED, ids=" ".join)


@pytest.fixture(scope="module")
def guarded(module_stack, redis):
    return module_stack.relay(redis, jwt_secret=SECRET, log_level="debug", queue_timeout=0.01, lease=0.01)


def send(relay, route, session, headers=None, **query):
    (method, path), body = route, GUARDED[route][2]
    body = body and body(session)
    if method == "action":
        method, path, headers, body = "POST", "/", {"x-acs-action": path, **(headers or {})}, {"Params": body}
    if "{prompt}" in path:
        queued = relay.http.get(f"/v1/sessions/{session}", headers=bearer()).json().get("queued")
        path = path.replace("{prompt}", queued[0]["id"] if queued else "none")
    query |= {"prefix": session} if path == "/v1/sessions" else {"prefix": session, "until": "now"}
    return relay.http.request(method, path.replace("{id}", session), json=body, headers=headers, params=query)


def prepare(relay, route, session):
    if frames := FRAMES.get(GUARDED[route][1]):
        append(relay, session, *frames, headers=bearer())
    if GUARDED[route][1] == "queued":
        body = {"prompt": "private", "ifRunning": "queue"}
        relay.http.post(f"/v1/sessions/{session}/prompt", json=body, headers=bearer()).raise_for_status()


def state(relay, session):
    found = relay.http.get(f"/v1/sessions/{session}", headers=bearer())
    return found.status_code, *(found.json().get(name) for name in ("offset", "closed", "title", "queued"))


def test_the_table_has_every_route_and_action():
    routes = {(method, path) for path, methods in ROUTES.items() for method in methods} - {("POST", "/")}
    routes |= {("HEAD", path) for method, path in routes if method == "GET"}
    routes |= {("action", name) for name in ACTIONS}
    # test_work_access.py has the workers' routes, and test_batched_appends.py has /v1/frames.
    routes = {route for route in routes if "/work/" not in route[1]} - {("POST", "/v1/frames")}
    assert routes - CHATS.keys() - FILES.keys() - RECORD.keys() - OPENAI.keys() - POOLS == GUARDED.keys() | {
        (method, path) for path in PUBLIC for method in ("GET", "HEAD")
    }


@pytest.mark.parametrize("path", PUBLIC.values())
def test_a_public_route_needs_no_token(guarded, path):
    assert guarded.http.get(path).status_code == 200


@every_route
def test_a_401_says_how_to_sign_in(guarded, route, session):
    refused = send(guarded, route, session)
    assert (refused.status_code, refused.headers["WWW-Authenticate"].split(",")[0]) == (401, "Bearer")


async def test_a_token_sees_only_its_own_pools(guarded, redis):
    mine, other = new_pool(), new_pool()

    def get(path, **claims):
        return guarded.http.get(f"/v1/agents{path}", headers=bearer(**claims))

    async with working(redis, mine, None), working(redis, other, None):
        await eventually(lambda: get(f"/{mine}").is_success and get(f"/{other}").is_success)
    assert [each["name"] for each in get("", agents=[mine]).json()["agents"]] == [mine]
    assert [get(f"/{name}", agents=[mine]).status_code for name in (mine, other, "none")] == [200, 403, 403]
    for path in ("", f"/{mine}"):
        assert get(path, scope="prompt publish").status_code == 403
        assert guarded.http.get(f"/v1/agents{path}").status_code == 401


@pytest.mark.parametrize("route", CHATS, ids=" ".join)
def test_only_the_right_token_gets_into_a_chat(guarded, route, session):
    append(guarded, session, prompt("private"), ending(), headers=bearer())
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
    body, scope = {"id": session, "threadId": session, "message": message}, CHATS[route]
    if is_import := route[0] == "PUT":
        body = {"messages": [message | {"content": "Hi"}]}

    def status(headers):
        url = route[1].format(agent="a", chat=session)
        return guarded.http.request(route[0], url, json=body, headers=headers).status_code

    assert [status(each) for each in ({}, bearer(ttl=-1), bearer(key=OTHER_SECRET))] == [401] * 3
    wrong = bearer(ALL_SCOPES.replace(scope, "")), bearer(sessions=["other"]), bearer(agents=["b"])
    assert [status(each) for each in wrong] == [403] * 3
    # An import that gets in is then refused, since nobody serves the pool or the chat has a turn.
    assert status(bearer(scope, [session])) in ((404, 409) if is_import else (200, 204))
    cookie = status({"Cookie": f"relay_token={token()}"})
    assert cookie in ((200, 204) if scope == "read" else (401,))


@pytest.mark.parametrize("route", FILES, ids=" ".join)
def test_only_the_right_token_gets_to_the_files(guarded, route, session):
    scope, url = FILES[route], route[1].format(id=session, agent="a", chat=session, file="0" * 32)

    def status(headers):
        return guarded.http.request(route[0], url, headers=headers).status_code

    assert [status(each) for each in ({}, bearer(ttl=-1), bearer(key=OTHER_SECRET))] == [401] * 3
    wrong = bearer(ALL_SCOPES.replace(scope, "")), bearer(sessions=["other"])
    assert [status(each) for each in wrong] == [403] * 2
    no_archive = 500
    assert status(bearer(scope, [session])) == no_archive
    assert status({"Cookie": f"relay_token={token()}"}) == (no_archive if scope == "read" else 401)


@pytest.mark.parametrize("route", RECORD, ids=" ".join)
def test_only_the_right_token_gets_to_the_record(guarded, route, session):
    turn = append(guarded, session, prompt("private"), headers=bearer())["turn"]
    url, scopes = route[1].format(id=session, turn=turn), RECORD[route]
    body = {"rating": 1} if route[0] == "PUT" else {"sessionId": f"{session}:copy"}
    before, query = state(guarded, session), {} if "{id}" in route[1] else {"prefix": session}

    def status(headers):
        answer = guarded.http.request(route[0], url, json=body, params=query, headers=headers)
        assert answer.is_success or "private" not in answer.text
        return answer.status_code

    unsigned = {}, bearer(ttl=-1), bearer(key=OTHER_SECRET)
    assert [status(each) for each in unsigned] == [401] * 3
    assert status({"Cookie": f"relay_token={token()}"}) == 401
    wrong = [bearer(ALL_SCOPES.replace(scope, "")) for scope in scopes.split()]
    wrong += [bearer(sessions=[session[:-1]]), bearer(sessions=["other-*"]), bearer(sessions=[])]
    assert {status(each) for each in wrong} == {403}
    assert state(guarded, session) == before
    assert status(bearer(scopes, [f"{session}*"])) in (200, 201, 204)


def test_no_copy_export_or_erasure_crosses_a_tokens_sessions(guarded, session):
    mine, theirs, ann = f"{session}:ann:1", f"{session}:bob:1", bearer(sessions=[f"{session}:ann:*"])
    for name in (mine, theirs):
        append(guarded, name, prompt("private"), ending(), headers=bearer())

    def copy(source, headers=ann, **body):
        return guarded.http.post(f"/v1/sessions/{source}/copy", json=body, headers=headers)

    for source, target in ((theirs, f"{mine}x"), (mine, f"{theirs}x"), (mine, theirs), (f"{theirs}y", None)):
        assert copy(source, sessionId=target).status_code == 403
    assert [state(guarded, f"{name}x")[0] for name in (mine, theirs)] == [404, 404]
    assert copy(mine).json()["sessionId"].startswith(f"{session}:ann:")
    assert copy(theirs, bearer()).json()["sessionId"].startswith(f"{session}:bob:")
    dear = {"sessionId": f"{mine}dear", "agent": "dear"}
    guarded.http.post("/v1/sessions", json=dear, headers=ann).raise_for_status()
    assert copy(dear["sessionId"], bearer(agents=["cheap"])).status_code == 403

    exported = guarded.http.get("/v1/export", headers=ann).text
    assert mine in exported and theirs not in exported
    assert guarded.http.delete("/v1/sessions", params={"prefix": session}, headers=ann).status_code == 403
    own = {"prefix": mine.rpartition(":")[0] + ":"}
    erased = guarded.http.delete("/v1/sessions", params=own, headers=ann).json()
    assert (erased["deleted"], state(guarded, mine)[0], state(guarded, theirs)[0]) == (3, 410, 200)


@pytest.mark.parametrize("route", OPENAI, ids=" ".join)
def test_only_the_right_token_gets_into_openais_routes(guarded, route, session):
    response = ResponseId(session, append(guarded, session, prompt("Hi"), headers=bearer())["turn"])
    append(guarded, session, ending(), headers=bearer())
    scope, url = OPENAI[route], route[1].format(response=response, conversation=session)

    def status(headers):
        return guarded.http.request(route[0], url, headers=headers).status_code

    assert [status(each) for each in ({}, bearer(ttl=-1), bearer(key=OTHER_SECRET))] == [401] * 3
    assert status(bearer(ALL_SCOPES.replace(scope, ""))) == 403
    assert status(bearer(scope)) == (400 if url.endswith("responses") else 200)


def test_a_cookie_cannot_start_an_ag_ui_run(guarded, session):
    body = {"threadId": session, "messages": [{"id": "m", "role": "user", "content": "Hi"}]}
    answer = guarded.http.post("/v1/ag-ui/a", json=body, headers={"Cookie": f"relay_token={token()}"})
    assert (answer.status_code, state(guarded, session)[0]) == (401, 404)


@every_route
def test_only_the_right_token_gets_in(guarded, route, session):
    scope, needs, _ = GUARDED[route]
    prepare(guarded, route, session)
    before = state(guarded, session)
    # A list is not refused but empty, and an unnamed session is made under the token's own prefix.
    elsewhere = 200 if needs == "listed" else 403
    refused = {
        "none": ({}, 401),
        "not a token": ({"Authorization": "Bearer abc"}, 401),
        "expired": (bearer(ttl=-1), 401),
        "wrongly signed": (bearer(key=OTHER_SECRET), 401),
        "unsigned": (bearer(key=None, algorithm="none"), 401),
        "wrong scope": (bearer(ALL_SCOPES.replace(scope, "")), 403),
        "wrong session": (bearer(sessions=[session[:-1], f"{session}x"]), elsewhere),
        "wrong prefix": (bearer(sessions=["other-*"]), 200 if needs == "unnamed" else elsewhere),
        "no sessions": (bearer(sessions=[]), elsewhere),
    }
    for case, (headers, status) in refused.items():
        response = send(guarded, route, session, headers)
        assert response.status_code == status, case
        assert session not in response.text and "private" not in response.text, case
    assert state(guarded, session) == before

    response = send(
        guarded, route, session, bearer(scope, [f"{session}*" if needs == "unnamed" else session])
    )
    assert response.is_success, response.text
    assert '"Error"' not in response.text or "no_worker" in response.text
    if needs == "unnamed":
        made = response.json()["JsonRpcResponse"]["Result"]["SessionId"]
        assert made.startswith(session)
        session = made
    assert (state(guarded, session) == before) == (scope == "read")


@every_route
def test_a_token_in_a_cookie_or_the_query_can_only_read(guarded, route, session):
    prepare(guarded, route, session)
    status = 200 if GUARDED[route][0] == "read" else 401
    assert send(guarded, route, session, access_token=token()).status_code == status
    assert send(guarded, route, session, {"Cookie": f"a=b; relay_token={token()}"}).status_code == status
    assert send(guarded, route, session, {"x-acs-bearer-token": token()}).is_success


@every_route
def test_a_session_out_of_reach_answers_the_same_whether_or_not_it_exists(guarded, route, session):
    def answer():
        response = send(guarded, route, session, bearer(sessions=["mine"]) | {"X-Request-Id": "same"})
        document = response.json() if response.content else {}
        document.pop("RequestId", None)
        document = document.get("JsonRpcResponse", {}).get("Result", document)
        return response.status_code, {**response.headers, "date": ""}, document

    missing = answer()
    append(guarded, session, chunk("private"), headers=bearer())
    assert answer() == missing
    guarded.http.delete(f"/v1/sessions/{session}", headers=bearer()).raise_for_status()
    assert answer() == missing


def test_a_list_has_only_what_the_token_covers_on_every_page(guarded, session):
    mine = [f"{session}:a:1", f"{session}:a:2", f"{session}:b"]
    for name in (mine[0], f"{session}:a", mine[1], f"{session}:b2", mine[2], f"{session}:c"):
        append(guarded, name, chunk("x"), headers=bearer())
    headers = bearer("read", [f"{session}:a:*", f"{session}:b"])

    def listed(prefix):
        found, cursor = [], ""
        while cursor is not None:
            query = {"prefix": prefix, "limit": 1, "cursor": cursor}
            page = guarded.http.get("/v1/sessions", params=query, headers=headers).json()
            found, cursor = found + [each["sessionId"] for each in page["sessions"]], page["next"]
        return sorted(found)

    assert listed("") == listed(session) == mine
    assert listed(f"{session}:a") == mine[:2]
    assert listed(f"{session}:b") == mine[2:]
    assert listed(f"{session}:c") == listed("*") == listed(f"{session}:b2") == []


def test_a_token_uses_only_its_own_worker_pools(guarded, session):
    def create(agent, **claims):
        body = {"sessionId": f"{session}-{agent}", "agent": agent}
        return guarded.http.post("/v1/sessions", json=body, headers=bearer(**claims)).status_code

    assert [create("dear", agents=["cheap"]), create("dear", agents=[]), create("dear")] == [403, 403, 201]
    assert create("cheap", agents=["cheap"]) == 201
    path = f"/v1/sessions/{session}-dear/prompt"
    assert guarded.http.post(path, json={"prompt": "Hi"}, headers=bearer(agents=["cheap"])).status_code == 403


def test_only_the_token_says_who_is_speaking(guarded, session):
    claimed = {"relay": {"sub": "boss"}}
    for subject in ("ann", None):
        name, headers = f"{session}-{subject}", bearer(sub=subject)
        append(guarded, name, prompt("Hi"), ask(), headers=headers)
        reply = {"id": 7, "result": {**ALLOW, "_meta": claimed}}
        guarded.http.post(f"/v1/sessions/{name}/reply", json=reply, headers=headers).raise_for_status()
        append(guarded, name, ending(), headers=headers)
        params = {"SessionId": name, "Prompt": [HI], "Meta": {**claimed, "Relay": claimed["relay"]}}
        guarded.http.post(
            "/", json={"Params": params}, headers={"x-acs-action": "PromptAgentSession", **headers}
        )
        frames = frames_of(read(guarded, name, headers))
        speakers = [each.get("_meta", {}).get("relay") for each in (frames[2]["result"], frames[4]["params"])]
        assert speakers == [subject and {"sub": subject}] * 2


def test_no_cache_keeps_an_answer_to_a_cookie(guarded, session):
    append(guarded, session, chunk("private"), headers=bearer())
    for route in (("GET", ONE), ("GET", "/v1/sessions"), ("GET", f"{ONE}/events")):
        answer = send(guarded, route, session, {"Cookie": f"relay_token={token()}"})
        assert answer.headers["cache-control"].startswith(("no-store", "no-cache"))


def test_tokens_are_never_in_logs_metrics_or_errors(guarded, session):
    tokens = [token(), token(ttl=-1), token(key=OTHER_SECRET), token("read", ["other"]), token(exp="soon")]
    said = ""
    for route in GUARDED:
        for each in tokens:
            name = uuid.uuid4().hex
            said += send(guarded, route, name, {"Authorization": f"Bearer {each}"}).text
            said += send(guarded, route, name, {"Cookie": f"relay_token={each}"}).text
            said += send(guarded, route, name, access_token=each).text
    append(guarded, session, chunk("a"), headers=bearer())
    read(guarded, session, access_token=tokens[0])
    wait_until(lambda: session in guarded.output(), "the stream's log line")
    said += guarded.output() + guarded.http.get("/metrics").text
    assert "Refused" in said
    assert not [part for each in tokens for part in each.split(".") if part in said]
    assert SECRET not in said


def test_an_anonymous_relay_ignores_credentials(relay, session):
    assert append(relay, session, chunk("a"), headers=bearer(key=OTHER_SECRET))["count"] == 1
