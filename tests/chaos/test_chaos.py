"""Short seeded runs of `make chaos`, and the parts that plan and judge a run."""

import asyncio
import math
import random
import re
import subprocess
import sys

import aiohttp
import pytest

from chaos import checker
from chaos.faults import FAULTS, REDIS_FAULTS, plan
from chaos.readers import DataWorks, Native
from chaos.report import acknowledged_by_clients, report
from chaos.run import Options, acknowledged, run
from chaos.tokens import LASTING, Token
from tests.harness.credentials import SECRET, bearer
from tests.harness.streams import append, chunk
from tests.harness.tools import ROOT
from tests.harness.waiting import PATIENCE

# Each of these would make a short run longer. `make chaos` and `make planted-bugs` have them.
LEAN = {"pages": False, "webhooks": False}
OF_TWO_NODES = {"promote_stale_replica", "roll_back_redis"}


@pytest.mark.slow
async def test_the_promise_holds_through_a_short_run(tmp_path):
    result = await run(
        Options("sentinel", seed=290, frames=2000, faults=9, sessions=2, rate=400, archive=False, **LEAN),
        keep_in=tmp_path,
    )
    assert not (result.violations or result.unfinished), report(result)
    assert {"fail_over_behind", "kill_replica", "kill_worker", "trim"} <= {
        name for name, _, _ in result.injected
    }
    assert acknowledged(result.sessions) >= 2000
    assert acknowledged_by_clients(result.sessions, "p") and any(
        each.acknowledged_at for each in result.deletes
    )
    totals = checker.totals(result.findings)
    assert totals["gap"] and totals["reset"], report(result)
    assert result.expiries["Native"] and result.expiries["DataWorks"], report(result)


@pytest.mark.slow
async def test_the_promise_holds_while_moves_are_cut_off(tmp_path):
    only = ("kill_mover", "fail_over_in_move", "stop_bucket")
    options = Options("sentinel", seed=3, frames=1500, faults=4, only=only, sessions=1, rate=300, **LEAN)
    result = await run(options, keep_in=tmp_path)
    assert not (result.violations or result.unfinished), report(result)
    assert {name for name, _, _ in result.injected} == set(only)
    assert result.archived == sum(len(session.log) for session in result.sessions)


async def test_readers_are_told_when_redis_is_rolled_back(tmp_path):
    small = {"frames": 1000, "faults": 1, "sessions": 1, "rate": 400, "archive": False, **LEAN}
    result = await run(
        Options("single", 1, two_nodes=True, only=("roll_back_redis",), **small), keep_in=tmp_path
    )
    assert not (result.violations or result.unfinished), report(result)
    totals = checker.totals(result.findings)
    assert totals["reset"] and totals["rolled_back"] and totals["repaired"], report(result)


@pytest.mark.parametrize("dialect", [Native, DataWorks])
@pytest.mark.parametrize("seconds", [-1, 1], ids=["refused", "ended"])
async def test_an_expiry_before_the_tokens_time_is_not_excused(stack, redis, session, dialect, seconds):
    relay = stack.relay(redis, jwt_secret=SECRET)
    append(relay, session, chunk("a 0"), headers=bearer())
    token = Token("read", session, random, LASTING)
    token.headers, token.expires_at = bearer(ttl=seconds), math.inf
    async with aiohttp.ClientSession(relay.url) as http, asyncio.timeout(PATIENCE):
        reader = dialect(http, session, random, token)
        await reader.follow()
    assert re.match("401|token_expired", reader.history[-1].why) and not reader.expiries


@pytest.mark.parametrize("topology", REDIS_FAULTS)
def test_a_seed_decides_a_plan_with_every_fault_that_can_happen(topology):
    rounds = plan(7, topology, 100)
    assert rounds == plan(7, topology, 100) != plan(8, topology, 100)
    names = [fault.name for faults in rounds for fault in faults]
    of_replicas = {"kill_redis_replica", "stall_redis_replica", "cut_off_redis_replica"}
    impossible = {
        "single": {"fail_over", "fail_over_behind", "fail_over_in_move", "move_slot", *of_replicas},
        "sentinel": {"move_slot"},
    }
    assert len(names) == 100
    assert set(names) == FAULTS.keys() - impossible.get(topology, set()) - OF_TWO_NODES


def test_only_the_mode_for_two_nodes_has_the_faults_that_may_lose_writes():
    assert {
        fault.name for faults in plan(7, "cluster", 100, two_nodes=True) for fault in faults
    } > OF_TWO_NODES
    with pytest.raises(ValueError, match="without --two-nodes"):
        plan(7, "cluster", 100, only=OF_TWO_NODES)


def test_what_reads_and_judges_loads_nothing_of_the_relay():
    code = "import sys, chaos.report; sys.exit('relay' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
