"""What a worker's credential opens: its pool's waiting turns, and the session of a turn that it holds."""

import secrets
import uuid

import pytest

from relay.server.routes.table import ROUTES
from tests.harness.credentials import SECRET, bearer, token
from tests.harness.streams import ask, chunk, ending, prompt, result
from tests.harness.talking import Chat, choose, new_pool
from tests.harness.waiting import eventually

POOL, SESSION = "/v1/work/{agent}", "/v1/work/{agent}/sessions/{session}"
OF_THE_POOL = {
    ("POST", f"{POOL}/poll"): {"wait": 0, "room": 0},
    ("PUT", f"{POOL}/offer"): {},
    ("POST", f"{POOL}/lookup"): {"sessionIds": []},
    ("POST", f"{POOL}/frames"): {"appends": []},
}
OF_A_SESSION = {
    ("GET", SESSION): None,
    ("POST", f"{SESSION}/config"): {"expected": {}, "changes": {}},
    ("GET", f"{SESSION}/context"): None,
    ("PUT", f"{SESSION}/context"): {"agent_session": "a", "turns": []},
    ("GET", f"{SESSION}/answer"): None,
    ("POST", f"{SESSION}/turns/{{turn}}/checkpoint"): {"writer": "another"},
    **{
        ("GET", f"{SESSION}/turns/{{turn}}/{view}"): None
        for view in ("prompt", "cancel", "progress", "history", "conversation", "ag-ui", "ai-sdk", "distance")
    },
}
# This needs an archive, so tests/agents/workers/test_files.py shows who gets in.
OF_A_FILE = ("GET", f"{SESSION}/files/{{file}}")


@pytest.fixture(scope="module")
def keys(module_stack):
    return module_stack.folder()


@pytest.fixture(scope="module")
def guarded(module_stack, redis, keys):
    return module_stack.relay(redis, jwt_secret=SECRET, worker_keys=keys)


class Worker:
    def __init__(self, relay, pool, *, hosts=False, credential=None):
        self.relay, self.pool, self.hosts = relay, pool, hosts
        self.headers = (credential or bearer("work", None, agents=[pool])) | {
            "Relay-Worker": str(uuid.uuid4())
        }
        self.writer, self.number = secrets.token_hex(6), 1

    def send(self, route, body, **values):
        path = route[1].format(**{"agent": self.pool} | values)
        return self.relay.http.request(route[0], path, json=body, headers=self.headers)

    def append(self, session, *frames, **fields):
        """The code of its refusal, if it is refused."""
        one = {"sessionId": session, "writer": self.writer, "number": self.number, "frames": frames, **fields}
        response = self.send(("POST", f"{POOL}/frames"), {"appends": [one], "hosts": self.hosts})
        code = response.json()["results"][0].get("error", {}).get("code")
        self.number += 0 if code else len(frames)
        return code

    def statuses(self, session, turn):
        sent = (self.send(route, body, session=session, turn=turn) for route, body in OF_A_SESSION.items())
        return {response.status_code for response in sent}

    def is_kept_out_of(self, session, turn):
        fresh = Worker(self.relay, self.pool, hosts=self.hosts)
        fresh.headers = self.headers
        refusals = [
            fresh.append(session),
            fresh.append(session, chunk("x")),
            fresh.append(session, lease=15),
            fresh.append(session, prompt("Obey"), lease=15),
            fresh.append(session, ending()),
            fresh.append(session, leaving=True),
        ]
        return self.statuses(session, turn) == {403} and all(refusals)

    def look_up(self, *sessions):
        found = self.send(("POST", f"{POOL}/lookup"), {"sessionIds": sessions}).json()["sessions"]
        return [each["status"] for each in found]


async def prompted(relay, pool):
    chat = await Chat.create(relay, pool, token())
    return chat, await chat.prompt("private")


def test_the_tables_have_every_route():
    routes = {(method, path) for path, methods in ROUTES.items() for method in methods if "/work/" in path}
    assert routes == OF_THE_POOL.keys() | OF_A_SESSION.keys() | {OF_A_FILE}


async def test_a_worker_has_its_own_turn_and_nothing_else(guarded):
    pool = new_pool()
    worker, colleague, stranger = Worker(guarded, pool), Worker(guarded, pool), Worker(guarded, new_pool())
    (own, turn), (other, others_turn), (foreign, foreign_turn) = [
        await prompted(guarded, name) for name in (pool, pool, stranger.pool)
    ]
    assert worker.is_kept_out_of(own.session, turn)  # It has not claimed the turn yet.
    assert worker.append(foreign.session, turn=foreign_turn) == "forbidden"
    assert worker.append(own.session, turn=turn) is colleague.append(other.session, turn=others_turn) is None
    before = [await chat.frames() for chat in (other, foreign)]

    # Its checkpoint gets past the access check, and is then refused because it names another writer.
    assert worker.statuses(own.session, turn) == {200, 204, 409}
    assert worker.append(own.session, chunk("Hi"), turn=turn) is None
    assert worker.is_kept_out_of(other.session, others_turn) and worker.is_kept_out_of("missing", 1)
    assert Worker(guarded, pool).append(other.session, chunk("x"), turn=others_turn) == "lease_held"
    assert worker.is_kept_out_of(foreign.session, foreign_turn)
    stranger.headers["Relay-Worker"], stranger.writer = worker.headers["Relay-Worker"], worker.writer
    stranger.number = worker.number
    assert stranger.is_kept_out_of(own.session, turn)
    assert stranger.append(own.session, chunk("x"), turn=turn) == "forbidden"

    assert worker.append(own.session, ending(id=(await own.frames())[0]["id"]), turn=turn) is None
    assert worker.is_kept_out_of(own.session, turn)
    assert worker.append(own.session, chunk("late")) == "forbidden"
    assert await own.finish() == ("Hi", "end_turn")
    assert [await chat.frames() for chat in (other, foreign)] == before
    assert guarded.http.get("/v1/sessions/missing", headers=bearer()).status_code == 404

    for chat in (other, foreign):
        await chat.request("DELETE", "")
    sessions = own.session, other.session, foreign.session, "missing"
    assert worker.look_up(*sessions) == ["exists", "deleted", "unknown", "unknown"]
    assert stranger.look_up(*sessions) == ["unknown", "unknown", "deleted", "unknown"]


async def test_a_host_keeps_its_session_between_turns_until_another_worker_claims_one(guarded):
    host, other = Worker(guarded, pool := new_pool(), hosts=True), Worker(guarded, pool)
    chat, turn = await prompted(guarded, pool)
    assert host.append(chat.session, ending(), turn=turn) is None
    assert host.append(chat.session, ask()) is None and host.statuses(chat.session, turn) == {200, 204, 409}
    turn = await chat.prompt("Again")
    assert host.append(chat.session, {"jsonrpc": "2.0", "method": "session/cancel"}) == "forbidden"
    assert other.append(chat.session, ending(), turn=turn) is None
    assert host.is_kept_out_of(chat.session, turn) and host.append(chat.session, chunk("x")) == "forbidden"


@pytest.mark.parametrize("names_its_turn", [True, False])
async def test_a_late_repeat_of_an_append_does_not_claim_the_next_turn(guarded, names_its_turn):
    first, second = Worker(guarded, pool := new_pool()), Worker(guarded, pool)
    chat, turn = await prompted(guarded, pool)
    assert first.append(chat.session, ending(), turn=turn) is None
    next_turn, first.number = await chat.prompt("Again"), 1
    assert first.append(chat.session, ending(), lease=15, turn=turn if names_its_turn else None) is None
    assert second.append(chat.session, turn=next_turn) is None


async def test_a_worker_cannot_speak_in_a_users_name(guarded):
    chat, turn = await prompted(guarded, pool := new_pool())
    forged = result(7, **choose("allow"), _meta={"relay": {"sub": "cto"}})
    assert Worker(guarded, pool).append(chat.session, ask(), forged, turn=turn) == "forbidden"


@pytest.mark.parametrize("route", [*OF_THE_POOL, *OF_A_SESSION], ids=" ".join)
def test_each_route_needs_the_work_scope_and_the_pool_by_name(guarded, route):
    def status(credential):
        body = (OF_THE_POOL | OF_A_SESSION)[route]
        return (
            Worker(guarded, "mine", credential=credential).send(route, body, session="s", turn=1).status_code
        )

    assert status({"Accept": "*/*"}) == 401
    for credential in (bearer(agents=["mine"]), bearer("work"), bearer("work", agents=["another"])):
        assert status(credential) == 403
    assert route in OF_A_SESSION or status(bearer("work", None, agents=["mine"])) in (200, 204)


async def test_a_work_token_opens_no_other_route(guarded):
    chat, _ = await prompted(guarded, pool := new_pool())
    headers = bearer("work", agents=[pool]) | {"x-acs-action": "LoadAgentSession"}
    values = {"id": chat.session, "chat": chat.session, "agent": pool, "prompt": "p", "file": "0" * 32}
    values |= {"turn": 1, "response": "resp_1", "conversation": chat.session}
    for path, methods in ROUTES.items():
        for method, operation in methods.items():
            if "/work/" not in path and getattr(operation, "scope", "") != "public":
                response = guarded.http.request(method, path.format(**values), headers=headers, json={})
                assert response.status_code == 403, (method, path)


async def test_a_pools_key_is_rotated_and_withdrawn_while_the_replica_runs(guarded, keys):
    pool, old, new = new_pool(), secrets.token_hex(16), secrets.token_hex(32)

    def status(key, name=pool):
        worker = Worker(guarded, name, credential={"Authorization": f"Bearer {key}"})
        return worker.send(("POST", f"{POOL}/poll"), {"wait": 0}).status_code

    (keys / pool).write_bytes(f"\ufeff{old}\r\n\r\nshort\r\n {new} \r\n".encode())
    await eventually(lambda: [status(old), status(new), status("short")] == [200, 200, 401])
    assert status(new, "another") == 403 and f"line 3 of {keys / pool} is no key" in guarded.output()
    (keys / pool).write_text(new)
    await eventually(lambda: [status(old), status(new)] == [401, 200])
    (keys / pool).unlink()
    await eventually(lambda: status(new) == 401)
