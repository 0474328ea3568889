"""Chaos finds the bugs that are planted in a copy of the relay. `make planted-bugs` runs these."""

import shutil
from collections import Counter

import pytest

from chaos import checker
from chaos.report import report, report_steps
from chaos.run import Options, run
from chaos.steps import run as steps
from tests.harness.tools import ROOT


def replace_in(path, right, wrong):
    assert path.read_text().count(right) == 1, f"{path.name} has changed: break it in another way"
    path.write_text(path.read_text().replace(right, wrong))


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of the package, which the run's processes use."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return shutil.copytree(ROOT / "relay", tmp_path / "relay")


@pytest.fixture
def broken(tmp_path, package):
    """Runs chaos on a copy of the package in which some text is replaced, and counts what it finds."""

    async def run_broken(file, right, wrong, topology, *only, faults, two_nodes=False, **more):
        replace_in(package / file, right, wrong)
        small = {"frames": 1500, "sessions": 2, "rate": 1500, "archive": False, "pages": False}
        small |= {"webhooks": False} | more
        options = Options(topology, seed=1, faults=faults, only=only, two_nodes=two_nodes, **small)
        result = await run(options, keep_in=tmp_path)
        assert not result.unfinished, report(result)
        assert (result.kept / "evidence.json").exists()
        # A finding on a chat page also counts under its client, as in `found["wrong_answer", "AG-UI"]`.
        return checker.totals(result.findings) + Counter(
            (each.kind, each.where.split()[-1]) for each in result.findings
        )

    return run_broken


async def test_a_broken_cursor_check_is_reported(broken):
    right = "if extent.has_cursor or cursor == extent.removed:"
    only = ("trim", "roll_back_redis")
    found = await broken(
        "protocol/reads/cursors.py", right, "if True:", "single", *only, faults=3, two_nodes=True
    )
    assert found["lost"] and found["stale"]


async def test_acknowledging_before_the_replica_has_a_write_is_reported(broken):
    right, wrong = "while reached < self.required:", "while False:"
    found = await broken("store/redis/replication.py", right, wrong, "sentinel", "fail_over_behind", faults=1)
    assert found["lost"] and found["rewritten"] and found["false_reset"] and found["undeleted"], found


async def test_broken_deduplication_is_reported(broken):
    right = "from = expected - writer.number + 1"
    found = await broken("store/log/writers.lua", right, "from = 1", "single", "lose_answers", faults=2)
    assert found["repeated"]


async def test_a_broken_hand_over_from_history_to_live_is_reported(broken, tmp_path):
    # The bug needs a frame that is appended while a page is being read, which a fast machine makes rare.
    read = "page = await self._pager.read("
    slowly = f"import asyncio; await asyncio.sleep(0.05); {read}"
    replace_in(tmp_path / "relay/server/streaming/catch_up.py", read, slowly)
    right = "known = bisect_right(batch.entries, position, key=_position)"
    wrong = "return self._events_of(batch.entries, batch)"
    found = await broken("protocol/reads/reading.py", right, wrong, "single", "cut_clients", faults=4)
    assert found["repeated"]


async def test_a_webhook_that_is_not_tried_again_is_reported(broken):
    right = "None if is_delivered else retry_seconds(webhook.age_seconds)"
    more = {"faults": 0, "frames": 10_000, "rate": 700, "webhooks": True}
    found = await broken("server/webhooks/sender.py", right, "None", "single", **more)
    assert found["webhook_lost"], found


# Slow turns, so that a fault finds pages in the middle of an answer, and prompts in the queue.
WITH_PAGES = {"faults": 8, "frames": 4000, "sessions": 4, "rate": 700, "pages": True}


@pytest.mark.parametrize(
    ("kind", "file", "right", "wrong"),
    [
        ("short_answer", "server/web/client.js", "error = caught;", "return;"),
        (
            "wrong_answer",
            "dialects/chat/dialect.py",
            "is_skipped = entry.position <= self._cursor",
            "is_skipped = entry.position < self._cursor",
        ),
        ("false_error", "server/web/client.js", "RESUMING_ATTEMPTS = 12;", "RESUMING_ATTEMPTS = 0;"),
    ],
)
async def test_a_chat_page_that_resumes_badly_is_reported(broken, kind, file, right, wrong):
    found = await broken(file, right, wrong, "single", "cut_clients", **WITH_PAGES)
    assert found[kind, "useChat"] and found[kind, "AG-UI"], found


@pytest.mark.parametrize(
    "wrong", ["while place > 1 do", "while false do"], ids=["newest first", "no passing"]
)
async def test_a_queue_in_the_wrong_order_is_reported(broken, wrong):
    right = "while cancel and place > 1 and not queue[place - 1].cancel do"
    found = await broken(
        "store/log/operations.lua", right, wrong, "single", faults=0, frames=25000, sessions=8, rate=1200
    )
    assert found["queue_order"], found


@pytest.mark.parametrize(
    ("kind", "file", "right", "wrong"),
    [
        ("step_repeated", "steps.py", "(text := self._results.get(path)) is None", "True"),
        ("wrong_answer", "runner.py", "= self.progress.unfinished,", "= [],"),
        ("wrong_usage", "runner.py", "self.turn.usage.update(self.progress.usage)", "pass"),
    ],
    ids=["steps are forgotten", "nothing is withdrawn", "usage is forgotten"],
)
async def test_a_bad_retry_is_reported(package, tmp_path, kind, file, right, wrong):
    replace_in(package / "agents/workers" / file, right, wrong)
    result = await steps.run(steps.Options("single", seed=1, turns=100, only=("kill",)), keep_in=tmp_path)
    assert checker.totals(result.findings)[kind], report_steps(result)
