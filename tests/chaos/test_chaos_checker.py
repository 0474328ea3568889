"""The chaos checker on small made-up cases: where exactly the promise ends."""

import pytest

from chaos.checker import check, check_deletes, totals
from chaos.evidence import Answer, Delete, Failover, Frame, Gap, Passed, Refused, Reset, Session, Trim, Write

START, END = Frame(10, "start", ""), Frame(50, "end", "end_turn")
A, B, C = (Frame(20 + 10 * number, "chunk", f"a {number}") for number in range(3))
LOG = [START, A, B, C, END]
ROLLED_BACK_B = B._replace(offset=25)
LOST = Frame(60, "end", "worker_lost")
FAILOVER = [Failover(start=1.5, end=4)]
ROLLBACK = [Failover(start=1.5, end=4, is_rollback=True)]


JOINED = Frame(30, "chunk", "a 1;a 2;")


def found(log=LOG, history=None, *, repairs=True, acknowledged_through=None, **facts):
    """The writer sends one frame a second from 0 on, and each is acknowledged 0.1 s later."""
    labels = ["a 0", "a 1", "a 2", "a end"]
    writes = [Write("w", [label], at, at + 0.1, repairs) for at, label in enumerate(labels)]
    writes[2].acknowledged_through = acknowledged_through
    histories = {"reader": log if history is None else history}
    session = Session("s", plain=not repairs, log=log, writes=writes, histories=histories, **facts)
    return dict(totals(check(session)))


@pytest.mark.parametrize(
    ("history", "facts", "expected"),
    [
        (LOG, {}, {}),
        ([START, A, C, END], {}, {"lost": 1}),
        ([START, A], {}, {"lost": 3}),
        ([START, A, A, B, C, END], {}, {"repeated": 1}),
        ([START, B, A, C, END], {}, {"out_of_order": 1, "lost": 1}),
        ([START, A._replace(text="a 9"), B, C, END], {}, {"foreign": 1}),
        ([*LOG, Refused("404")], {}, {"failure": 1}),
        ([START, Gap(30, at=5), C, END], {"trims": [Trim(30, at=4)]}, {"gap": 1}),
        ([START, Gap(30, at=5), C, END], {"trims": [Trim(30, at=6)]}, {"false_gap": 1}),
        ([START, Gap(30, at=5), C, END], {"trims": [Trim(20, at=4)]}, {"false_gap": 1}),
        ([START, A, Gap(20, at=5), B, C, END], {"trims": [Trim(20, at=4)]}, {"false_gap": 1}),
        ([START, A, ROLLED_BACK_B, Reset(25, at=3), *LOG], {"failovers": FAILOVER}, {"reset": 1}),
        ([START, A, Reset(20, at=3), *LOG], {"failovers": FAILOVER}, {"false_reset": 1}),
        ([START, A, Reset(25, at=3), *LOG], {"failovers": FAILOVER}, {"false_reset": 1}),
        ([START, A, Passed(25), Reset(25, at=3), *LOG], {"failovers": FAILOVER}, {"reset": 1}),
        ([START, A, Passed(25), B, C, END], {"failovers": FAILOVER}, {"stale": 1}),
        (
            [START, A, B, Passed(35), Reset(35, at=3), *LOG],
            {"failovers": FAILOVER, "acknowledged_through": 35},
            {"rewritten": 1, "false_reset": 1},
        ),
        (
            [START, A, B, C._replace(offset=35), Reset(35, at=3), *LOG],
            {"failovers": FAILOVER, "acknowledged_through": 35},
            {"rewritten": 1, "false_reset": 1},
        ),
        (
            [START, A, B, C._replace(offset=35), Reset(35, at=3), *LOG],
            {"failovers": ROLLBACK, "acknowledged_through": 35},
            {"repaired": 1, "reset": 1},
        ),
        ([START, A, ROLLED_BACK_B, B, C, END], {"failovers": ROLLBACK}, {"stale": 1, "repeated": 1}),
        ([START, A, ROLLED_BACK_B, Reset(25, at=3), *LOG], {}, {"foreign": 1, "false_reset": 1}),
        ([START, A, ROLLED_BACK_B, B, C, END], {"failovers": FAILOVER}, {"stale": 1, "repeated": 1}),
        (
            [START, A, C._replace(offset=26), Reset(26, 3), *LOG],
            {"failovers": FAILOVER},
            {"lost": 1, "reset": 1},
        ),
        (
            [START, A, C._replace(offset=26), Reset(26, 3), *LOG],
            {"failovers": FAILOVER, "repairs": False},
            {"reset": 1},
        ),
        ([START, A, C, END], {"failovers": FAILOVER, "repairs": False}, {"lost": 1}),
    ],
)
def test_a_history_is_held_against_the_log(history, facts, expected):
    assert found(history=history, **facts) == expected


@pytest.mark.parametrize(
    ("log", "facts", "expected"),
    [
        ([START, A, B, END], {}, {"lost": 1}),
        ([START, A, B, END], {"repairs": False, "failovers": FAILOVER}, {"lost": 1}),
        ([START, A, B, LOST], {"failovers": FAILOVER, "stops": [("w", 3.5)]}, {"lost": 2}),
        ([START, A, B, END], {"repairs": False, "failovers": ROLLBACK}, {"rolled_back": 1}),
        ([START, A, C, END], {"repairs": False, "failovers": ROLLBACK}, {"lost": 1}),
        ([START, A, B, LOST], {"failovers": ROLLBACK}, {"lost": 2}),
        ([START, A, B, LOST], {"failovers": ROLLBACK, "stops": [("w", 3.5)]}, {"rolled_back": 2}),
        ([START, A, B, LOST], {"failovers": ROLLBACK, "stops": [("w", 30)]}, {"lost": 2}),
        ([START, A, B, LOST], {"failovers": ROLLBACK, "stops": [("other", 3.5)]}, {"lost": 2}),
        ([START, A, B, END], {"failovers": ROLLBACK, "stops": [("w", 3.5)]}, {"lost": 1}),
        ([START, A, B, START._replace(offset=35), C, END], {"repairs": False, "failovers": ROLLBACK}, {}),
        (
            [START, A, B, START._replace(offset=35), C, END],
            {"repairs": False, "failovers": FAILOVER},
            {"unended": 1},
        ),
        ([START, A, B._replace(text="a 2"), C._replace(text="a 1"), END], {}, {"out_of_order": 1}),
        ([START, A, ROLLED_BACK_B, B, C, END], {}, {"repeated": 2}),
        ([*LOG, START._replace(offset=70)], {}, {"unended": 1}),
        ([*LOG, LOST], {}, {"ended_twice": 1}),
    ],
)
def test_the_log_is_held_against_what_was_acknowledged(log, facts, expected):
    assert found(log, **facts) == expected


@pytest.mark.parametrize(
    ("starts", "answered", "failovers", "expected"),
    [
        ([1], "p", [], {}),
        ([1], "another", [], {"ended_twice": 1}),
        ([2, 5], "p", FAILOVER, {"rerun": 1}),
        ([1, 5], "p", ROLLBACK, {"rerun": 1}),
        ([2, 5], "p", ROLLBACK, {"rerun_after_rollback": 1}),
        ([2, 5, 6], "p", ROLLBACK, {"rerun": 1}),
    ],
)
def test_a_prompt_runs_once_and_gets_its_own_ending(starts, answered, failovers, expected):
    writes = [Write("client", ["p 0"], 0, 0.1), *(Write("w", [f"p/{at} 0"], at) for at in starts)]
    log = [Frame(10, "prompt", "p 0"), LOST]
    session = Session("s", log=log, ids={10: "p", 60: answered}, writes=writes, failovers=failovers)
    assert totals(check(session)) == expected


@pytest.mark.parametrize("reason", ["restored", "no_worker"])
@pytest.mark.parametrize(("after_rollback", "kind"), [(False, "unrun"), (True, "unrun_after_rollback")])
def test_an_acknowledged_prompt_must_reach_a_worker(reason, after_rollback, kind):
    log, writes = [Frame(10, "prompt", "p 0"), Frame(20, "end", reason)], [Write("client", ["p 0"], 0, 0.1)]
    session = Session("s", log=log, ids={10: 1, 20: 1}, writes=writes, after_rollback=after_rollback)
    assert totals(check(session)) == {kind: 1}


@pytest.mark.parametrize(
    ("stored", "expected"),
    [(["r1 ask"], {}), (["r2 ask"], {"lost": 1}), (["r1 ask", "r2 ask"], {"repeated": 1})],
)
def test_the_acknowledged_reply_is_the_only_one_in_the_log(stored, expected):
    writes = [Write("r1", ["r1 ask"], 2, 2.1), Write("r2", ["r2 ask"], 2)]
    log = [Frame(offset, "client", label) for offset, label in enumerate(stored, 1)]
    assert totals(check(Session("s", log=log, writes=writes, failovers=FAILOVER))) == expected


@pytest.mark.parametrize(
    ("delete", "rollbacks", "expected"),
    [
        (Delete("s", 1, acknowledged_at=2), [], {}),
        (Delete("s", 1, acknowledged_at=2, remains=["its log"]), [], {"undeleted": 1}),
        (Delete("s", 0, acknowledged_at=1, remains=["its log"]), ROLLBACK, {"undeleted": 1}),
        (Delete("s", 1, acknowledged_at=2, remains=["its log"]), ROLLBACK, {"delete_rolled_back": 1}),
        (Delete("s", 2, missed_at=5, acknowledged_at=6), [], {"lost": 1}),
        (Delete("s", 2, missed_at=5, acknowledged_at=6), ROLLBACK, {"rolled_back": 1}),
    ],
)
def test_a_session_is_there_until_it_is_deleted_and_never_after(delete, rollbacks, expected):
    assert totals(check_deletes([delete], rollbacks)) == expected


def test_a_gap_over_what_was_archived_is_false():
    assert found(history=[Gap(30, at=5), C, END], trims=[Trim(30, at=4, first=30)]) == {"false_gap": 1}


@pytest.mark.parametrize(
    ("told", "facts", "expected"),
    [
        ("p1 0", {}, 0),
        ("", {}, 1),
        ("p1 0", {"parents": {30: 0}}, 1),
        ("", {"failovers": FAILOVER}, 1),
        ("", {"failovers": ROLLBACK}, 0),
    ],
)
def test_a_worker_must_be_told_of_its_turns_parent(told, facts, expected):
    log = [Frame(10, "prompt", "p1 0"), Frame(20, "end", "cancelled"), Frame(30, "prompt", "p2 0")]
    session = Session("s", log=log, ids={10: 1, 20: 1}, paths=[("p2 0", told, 2, 5)], **facts)
    assert totals(check(session))["wrong_path"] == expected


@pytest.mark.parametrize(("failovers", "expected"), [(FAILOVER, {"lost": 1}), (ROLLBACK, {})])
def test_a_worker_runs_only_a_prompt_that_stays_in_the_log(failovers, expected):
    assert totals(check(Session("s", paths=[("p1 0", "", 2, 5)], failovers=failovers))) == expected


ASKING = [Frame(10, "prompt", "p 0"), A, Frame(25, "ask", "p-a"), B]
GONE, UNDONE = "Some of the answer is gone.", "reset: A failover has undone some of the answer."
TRIMMED = {"trims": [Trim(20, at=2)]}


@pytest.mark.parametrize(
    ("text", "shown", "facts", "expected"),
    [
        ("a 0a 1", {}, {}, None),
        ("a 0a 1", {"prompt": None, "turn": 10}, {}, None),
        ("a 0a 1", {"prompt": "q 0", "turn": 10}, {}, "wrong_answer"),
        ("a 0", {"asks": True}, {}, None),
        ("", {"asks": True}, {}, "short_answer"),
        ("a 0", {}, {}, "short_answer"),
        ("a 0", {}, {"failovers": FAILOVER, **TRIMMED}, "short_answer"),
        ("a 0a 0a 1", {}, {}, "wrong_answer"),
        ("a 0a 0a 1", {}, {"failovers": FAILOVER}, "wrong_answer"),
        ("a 1", {}, TRIMMED, "wrong_answer"),
        ("", {"prompt": "q 0"}, {}, "wrong_answer"),
        ("a 0a 1", {"error": "The worker was lost."}, {"ending": LOST}, None),
        ("a 0a 1", {}, {"ending": LOST}, "short_answer"),
        ("a 0", {"error": "The worker was lost."}, {"ending": LOST}, "false_error"),
        ("a 0", {"error": "fetch failed"}, {"failovers": FAILOVER, **TRIMMED}, "false_error"),
        ("a 0", {"error": GONE}, TRIMMED, "answer_error"),
        ("a 1", {"error": GONE}, TRIMMED, "wrong_answer"),
        ("a 1", {"error": "gap"}, TRIMMED, "answer_error"),
        ("a 0", {"error": GONE}, {"trims": [Trim(20, at=4)]}, "false_error"),
        ("a 0", {"error": GONE}, {"trims": [Trim(5, at=2)]}, "false_error"),
        ("a 0", {"error": UNDONE}, {"failovers": FAILOVER}, "answer_error"),
        ("a 0", {"error": UNDONE}, {"failovers": [Failover(4, 5)]}, "false_error"),
        ("a 0a 1a 2", {}, {"failovers": FAILOVER, "ending": LOST}, "answer_undone"),
        ("a 0a 1a 2", {}, {"ending": LOST}, "wrong_answer"),
        ("b 0", {}, {"failovers": ROLLBACK}, "answer_undone"),
    ],
)
def test_a_chat_page_shows_the_logs_answer_or_an_error_with_a_cause(text, shown, facts, expected):
    answer, facts = Answer("page", 1, 3, text, **{"prompt": "p 0", **shown}), dict(facts)
    log = [*ASKING, facts.pop("ending", END)]
    session = Session("s", log=log, ids={10: 1, 50: 1, 60: 1}, answers=[answer], **facts)
    assert [each.kind for each in check(session) if each.where == "s page"] == [expected] * bool(expected)


@pytest.mark.parametrize(
    ("first", "second", "order", "queued_before", "expected"),
    [
        ("queue", "queue", "ab", 5, 0),
        ("queue", "queue", "ba", 5, 1),
        ("queue", "reject", "ba", None, 1),
        ("interrupt", "interrupt", "ba", 5, 1),
        ("interrupt", "queue", "ba", 5, 1),
        ("queue", "interrupt", "ba", 5, 0),
        ("queue", "interrupt", "ab", 5, 1),
        ("queue", "interrupt", "ab", 15, 0),
    ],
)
@pytest.mark.parametrize("overlap", [False, True])
def test_prompts_start_in_the_queues_order(first, second, order, queued_before, expected, overlap):
    writes = [
        Write("a", ["a 0"], 0, 3 if overlap else 1, if_running=first),
        Write("b", ["b 0"], 2, 4, if_running=second, queued_before=queued_before),
    ]
    log = [Frame(10 * place, "prompt", f"{name} 0") for place, name in enumerate(order, 1)]
    assert totals(check(Session("s", log=log, writes=writes)))["queue_order"] == (0 if overlap else expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a 1;a 2;", {}),
        ("a 2;a 1;", {"out_of_order": 1}),
        ("a 1;a 1;a 2;", {"repeated": 1}),
        ("a 1;", {"lost": 1}),
        ("a 1;a 2;a 9;", {"foreign": 1}),
    ],
)
def test_each_token_of_a_joined_frame_is_checked(text, expected):
    assert found([START, A, JOINED._replace(text=text), END]) == expected


def test_a_joined_frame_that_a_failover_took_is_no_foreign_frame():
    history = [START, A, JOINED._replace(offset=25), Reset(25, at=3), START, A, JOINED, END]
    assert found([START, A, JOINED, END], history, failovers=FAILOVER) == {"reset": 1}
