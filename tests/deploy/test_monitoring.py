"""Metrics, alerts and the dashboard, through a real Prometheus and promtool."""

import asyncio
import contextlib
import json
import re
import subprocess

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.harness.buckets import Folder
from tests.harness.kubernetes import CHART, EXAMPLES, render
from tests.harness.processes import accepts, free_port
from tests.harness.streams import append, chunk, ending, open_stream, prompt, read
from tests.harness.talking import Chat, choose, start_worker
from tests.harness.tools import ROOT, need
from tests.harness.waiting import eventually, wait_until

ALERTS = CHART / "files/alerts.yaml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
RUNBOOK = (ROOT / "docs/how-to/alerts.md").read_text()
MANUAL = (ROOT / "docs/reference/metrics.md").read_text()

# For each alert: series on which it is firing after 20 minutes, and some on which it never fires.
# There is a sample every 30 s. `1+2x60` takes 60 steps of 2 from 1, and `1x60` stays at 1.
STEADY, RISING, BURST = "0x60", "0+10x60", "0x10 1+1x3 4x46"
DELAY = "relay_delivery_delay_seconds_bucket"
TURNS, FIRST = 'relay_pool_turns_total agent="a"', 'relay_pool_first_token_seconds_bucket agent="a"'
USED, LIMIT = "relay_redis_memory_used_bytes", "relay_redis_memory_max_bytes"
KNOWN, IN_SYNC = "relay_redis_replicas", "relay_redis_in_sync_replicas"
CRASHES = 'relay_task_failures_total task="waker"'
GIVEN_UP = "relay_webhooks_given_up_total"
# These alerts watch a trend, so their series run so many times slower.
SLOWER = {"RelayRedisFillingUp": 10}
CASES = {
    "RelayDown": ({"relay_open_streams": "0x5 stale"}, {"relay_open_streams": "0x5 stale _ 0x53"}),
    "RelayRedisUnreachable": (
        {"relay_redis_up": "1x5 0x55"},
        {"relay_redis_up": "1x5 0 1x54", "relay_worker_redis_up": "1x5 0x55"},
    ),
    "RelayWorkersUnready": (
        {'relay_worker_redis_up agent="coder"': "1x5 0x55"},
        {'relay_worker_redis_up agent="coder"': "0x4 1x55"},
    ),
    "RelayRedisNearlyFull": (
        {"relay_redis_memory_used_bytes": "81x60", "relay_redis_memory_max_bytes": "100x60"},
        {"relay_redis_memory_used_bytes": "79x60", "relay_redis_memory_max_bytes": "100x30 0x30"},
    ),
    "RelayRedisFillingUp": (
        {USED: "1000+10x60", LIMIT: "5000x60"},
        {USED: "1000+10x60", LIMIT: "100000x60"},
    ),
    "RelayRedisSingleCopy": (
        {f'{KNOWN} primary="a"': "1x60", f'{IN_SYNC} primary="a"': "1x10 0x50"},
        {f'{KNOWN} primary="a"': "2x60", f'{IN_SYNC} primary="a"': "2x10 0x1 1x48"},
    ),
    "RelayRestoreNeeded": ({"relay_restore_needed": "0x10 1x50"}, {"relay_restore_needed": "0x10 1 0x49"}),
    "RelayTaskCrashing": ({CRASHES: "0x30 1x30"}, {CRASHES: STEADY}),
    "RelayArchiveNotOwned": ({"relay_archive_owner": "1x5 0x55"}, {"relay_archive_owner": "0x5 1x55"}),
    "RelayRedisNotPersisting": (
        {"relay_redis_persistence_ok": "1x5 0x55"},
        {"relay_redis_persistence_ok": "1x5 0 1x54"},
    ),
    "RelayRedisMayEvict": (
        {"relay_redis_eviction_enabled": "1x60"},
        {"relay_redis_eviction_enabled": STEADY},
    ),
    "RelayAppendsFailing": (
        {"relay_append_failures_total": RISING, "relay_appends_total": STEADY},
        {"relay_append_failures_total": "0x10 500x50", "relay_appends_total": RISING},
    ),
    "RelayDeliverySlow": (
        {f'{DELAY} le="0.5"': "0+9x60", f'{DELAY} le="1.0"': RISING, f'{DELAY} le="+Inf"': RISING},
        {f'{DELAY} le="0.5"': RISING, f'{DELAY} le="1.0"': RISING, f'{DELAY} le="+Inf"': RISING},
    ),
    "RelayReadersReset": ({"relay_resets_total": "0x30 1x30"}, {"relay_resets_total": "7x10 0x50"}),
    "RelayStreamsRefused": (
        {'relay_refusals_total cause="stream_limit"': RISING},
        {'relay_refusals_total cause="stream_limit"': BURST, 'relay_refusals_total cause="closed"': RISING},
    ),
    "RelayWorkersLost": (
        {'relay_turns_total reason="worker_lost"': "0x30 1x30"},
        {'relay_turns_total reason="worker_lost"': "3x60", 'relay_turns_total reason="end_turn"': RISING},
    ),
    "RelayPromptsWaiting": (
        {'relay_oldest_prompt_seconds agent="coder"': "0 40 " * 30},
        {'relay_oldest_prompt_seconds agent="coder"': "2x10 40x3 2x46"},
    ),
    "RelayPromptsUnserved": (
        {'relay_turns_total reason="no_worker"': RISING},
        {'relay_turns_total reason="no_worker"': BURST},
    ),
    "RelayTurnsFailing": (
        {f'{TURNS},outcome="agent_error"': "0+2x60", f'{TURNS},outcome="end_turn"': RISING},
        {f'{TURNS},outcome="agent_error"': "0x4 300x56", f'{TURNS},outcome="cancelled"': RISING},
    ),
    "RelayFirstTokenSlow": (
        {f'{FIRST},le="30.0"': "0+8x60", f'{FIRST},le="60.0"': RISING, f'{FIRST},le="+Inf"': RISING},
        {f'{FIRST},le="30.0"': "0+19x60", f'{FIRST},le="60.0"': "0+20x60", f'{FIRST},le="+Inf"': "0+20x60"},
    ),
    "RelayAgentsCrashing": (
        {'relay_worker_agent_crashes_total agent="coder"': RISING},
        {'relay_worker_agent_crashes_total agent="coder"': "0x10 1x50"},
    ),
    "RelayArchiveUnusable": ({"relay_archive_up": "1x5 0x55"}, {"relay_archive_up": "1x5 0x5 1x50"}),
    "RelayArchiveFailing": (
        {'relay_archive_failures_total work="move"': RISING},
        {'relay_archive_failures_total work="move"': "0x2 9x58"},
    ),
    "RelayArchiveBehind": (
        {"relay_archive_backlog_seconds": "800+30x60"},
        {"relay_archive_backlog_seconds": "0x5 4000x10 0x45"},
    ),
    "RelayArchiveDamaged": (
        {"relay_archive_damaged_segments_total": "0x10 1x50"},
        {"relay_archive_damaged_segments_total": STEADY},
    ),
    "RelayWebhooksBehind": (
        {"relay_webhook_backlog_seconds": "0+30x60"},
        {"relay_webhook_backlog_seconds": "0+30x16 0x44"},
    ),
    "RelayWebhooksGivenUp": (
        {f'{GIVEN_UP} cause="expired"': "0x10 1x50"},
        {f'{GIVEN_UP} cause="expired"': "3x60", f'{GIVEN_UP} cause="turned_off"': BURST},
    ),
}


def promtool(*words, stdin=None):
    done = subprocess.run([need("promtool"), *map(str, words)], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def rule_test(alert, series, question, answer):
    inputs = []
    for text, values in series.items():
        name, _, labels = text.partition(" ")
        inputs.append({"series": f'{name}{{job="acp-relay",{labels}}}', "values": values.strip()})
    firing = f'ALERTS{{alertname="{alert}", alertstate="firing"}}'
    slower = SLOWER.get(alert, 1)
    check = {"expr": question % firing, "eval_time": f"{20 * slower}m", "exp_samples": answer}
    return {"name": alert, "interval": f"{30 * slower}s", "input_series": inputs, "promql_expr_test": [check]}


def fires(alert, series):
    return rule_test(alert, series, "count(%s)", [{"labels": "{}", "value": 1}])


def never_fires(alert, series):
    return rule_test(alert, series, "count_over_time(%s[1d])", [])


def run_rule_tests(folder, *tests):
    suite = {"rule_files": [str(ALERTS)], "evaluation_interval": "30s", "tests": list(tests)}
    (folder / "suite.yaml").write_text(yaml.safe_dump(suite))
    assert "SUCCESS" in promtool("test", "rules", folder / "suite.yaml")


def test_each_alert_fires_when_it_should_and_stays_quiet_otherwise(tmp_path):
    assert CASES.keys() == RULES.keys()
    tests = []
    for alert, (bad, harmless) in CASES.items():
        tests += [fires(alert, bad), never_fires(alert, harmless)]
    run_rule_tests(tmp_path, *tests)


def test_the_alert_says_when_redis_will_be_full_and_only_while_it_keeps_growing(tmp_path):
    alert = "RelayRedisFillingUp"
    # After 200 minutes, 600,000 bytes are left, and each second takes 10.
    steady = fires(alert, {USED: "0+600x200", LIMIT: "720000x200"}) | {"interval": "1m"}
    expected = {
        "exp_labels": {"job": "acp-relay", "severity": "warning"},
        "exp_annotations": {"summary": "At its present growth, Redis will be full in 16h 40m 0s."},
    }
    steady["alert_rule_test"] = [{"alertname": alert, "eval_time": "200m", "exp_alerts": [expected]}]
    replaced = {f'{USED} pod="a"': "1000+10x35 stale", f'{USED} pod="b"': "_x36 1360+10x24"}
    replaced |= {f'{LIMIT} pod="a"': "5000x35 stale", f'{LIMIT} pod="b"': "_x36 5000x24"}
    run_rule_tests(
        tmp_path,
        steady,
        fires(alert, replaced),
        never_fires(alert, {USED: "1000x10 7000x50", LIMIT: "10000x60"}),  # one import
        never_fires(alert, {USED: "7000-10x60", LIMIT: "10000x60"}),
        never_fires(alert, {USED: "1000+10x60", LIMIT: STEADY}),
    )


def test_one_copy_is_an_alarm_only_where_there_were_more(tmp_path):
    alert, old, new = "RelayRedisSingleCopy", 'primary="a"', 'primary="b"'
    failed_over = {f"{name} {old}": "1x10 stale" for name in (KNOWN, IN_SYNC)}
    failed_over |= {f"{name} {new}": "_x11 0x49" for name in (KNOWN, IN_SYNC)}
    run_rule_tests(
        tmp_path,
        fires(alert, {f"{KNOWN} {old}": "1x10 0x50", f"{IN_SYNC} {old}": "1x10 0x50"}),
        fires(alert, failed_over),
        never_fires(alert, {f"{KNOWN} {old}": STEADY, f"{IN_SYNC} {old}": STEADY}),
    )


def test_a_tasks_first_crash_is_an_alarm_that_ends(tmp_path):
    alert = "RelayTaskCrashing"
    run_rule_tests(
        tmp_path, fires(alert, {CRASHES: "_x30 1x30"}), rule_test(alert, {CRASHES: "_x5 1x55"}, "%s", [])
    )


def test_each_alert_has_a_runbook_entry():
    assert set(re.findall(r"^## (Relay\w+)$", RUNBOOK, re.MULTILINE)) == RULES.keys()


def dashboard_queries():
    panels = json.loads((CHART / "files/dashboard.json").read_text())["panels"]
    chosen = {"$namespace": ".*", "$job": "acp-relay", "$__rate_interval": "5m"}
    for target in (target for panel in panels for target in panel.get("targets", [])):
        yield re.sub(r"\$\w+", lambda match: chosen[match[0]], target["expr"])


def start_prometheus(stack, ports, **labels):
    """With the configuration of Compose."""
    folder, port = stack.folder(), free_port()
    config = yaml.safe_load((ROOT / "deploy/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["scrape_configs"][0]["static_configs"] = [
        {"targets": [f"127.0.0.1:{each}" for each in ports], "labels": labels}
    ]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    (folder / "alerts.yaml").symlink_to(ALERTS)
    options = ("--config.file=prometheus.yml", "--storage.tsdb.path=data")
    stack.process([need("prometheus"), *options, f"--web.listen-address=127.0.0.1:{port}"], cwd=folder)
    wait_until(lambda: accepts(port))
    return stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}/api/v1", trust_env=False))


async def test_prometheus_answers_every_dashboard_query_about_two_busy_replicas(stack):
    redis, worker_port = stack.redis(maxmemory="100mb"), free_port()
    archive = Folder(stack).url
    one, two = stack.relay(redis, archive=archive), stack.relay(redis, archive=archive)
    prometheus = start_prometheus(stack, [one.port, two.port, worker_port])
    start_worker(stack, redis, "coder", metrics_port=worker_port)
    chat = await Chat.create(one, "coder")
    unanswered = set(dashboard_queries())

    def has_data(query):
        answer = prometheus.get("/query", params={"query": query})
        assert answer.status_code in (200, 503), answer.text
        return answer.is_success and any(row["value"][1] != "NaN" for row in answer.json()["data"]["result"])

    async def all_answered_under_load():
        await chat.prompt("ask")
        await chat.must("reply", id=(await chat.question())["id"], result=choose("yes"))
        await chat.finish()
        for relay in (one, two):
            append(relay, "secret-name", prompt("go"), *map(chunk, range(20)), ending())
            relay.http.get("/v1/sessions/missing")
        unanswered.difference_update([query for query in unanswered if has_data(query)])
        return not unanswered or await asyncio.sleep(0.5)

    async with contextlib.AsyncExitStack() as readers:
        for relay in (one, two, one, two):
            await readers.enter_async_context(open_stream(relay, "secret-name", wait=60))
        await eventually(all_answered_under_load, unanswered, seconds=90)

    pages = [httpx.get(f"http://127.0.0.1:{port}/metrics").text for port in (one.port, worker_port)]
    for page in pages:
        assert promtool("check", "metrics", stdin=page) == ""
        assert "secret-name" not in page
    families = [family for page in pages for family in text_string_to_metric_families(page)]
    served = {each.name + "_total" * (each.type == "counter") for each in families}
    served = {name for name in served if name.startswith("relay_") and not name.endswith("_created")}
    assert served == set(re.findall(r"`(relay_\w+)", MANUAL))
    assert set(re.findall(r"(relay_\w+?)(?:_bucket)?\{", ALERTS.read_text())) <= served
    rules = prometheus.get("/rules").json()["data"]["groups"][0]["rules"]
    assert {rule["name"]: rule["health"] for rule in rules} == dict.fromkeys(RULES, "ok")


async def test_kedas_query_wakes_a_pool_that_never_had_a_worker_and_lets_it_go_again(stack):
    objects = render("--values", EXAMPLES / "keda.yaml", "--namespace", "chat")
    query = objects["ScaledObject/relay-worker-example"]["spec"]["triggers"][0]["metadata"]["query"]
    variables = objects["Deployment/relay"]["spec"]["template"]["spec"]["containers"][0]["env"]
    redis, env = (
        stack.redis(),
        {each["name"]: each["value"] for each in variables if each["name"] == "RELAY_POOL"},
    )
    one, two, port = stack.relay(redis, env=env), stack.relay(redis, env=env), free_port()
    prometheus = start_prometheus(stack, [one.port, two.port, port], job="relay-metrics", namespace="chat")

    def demand():
        answer = prometheus.get("/query", params={"query": query})
        return answer.is_success and [row["value"][1] for row in answer.json()["data"]["result"]]

    await eventually(lambda: demand() == ["0"])
    chats = [await Chat.create(one, "example") for _ in range(3)]
    for chat in chats:
        await chat.prompt("ask")
    await eventually(lambda: demand() == ["3"])
    worker = start_worker(stack, redis, "example", metrics_port=port, worker_drain_seconds=60)
    questions = [await chat.question() for chat in chats]
    await chats[0].must("reply", id=questions[0]["id"], result=choose("yes"))
    await eventually(lambda: demand() == ["2"])
    worker.popen.terminate()  # as in scaling down
    await eventually(lambda: demand() == ["0"])
    for chat, question in zip(chats[1:], questions[1:], strict=True):
        await chat.must("reply", id=question["id"], result=choose("yes"))
        assert (await chat.finish())[1] == "end_turn"


@pytest.fixture
def alone(stack):
    """A Redis, and a replica that counts only what the test does."""
    redis = stack.redis()
    relay = stack.relay(redis, max_frames=3)
    wait_until(lambda: relay.metric("relay_redis_up"))
    return redis, relay


async def test_counters_count_what_happened(alone):
    _, relay = alone
    body = json.dumps([chunk("a"), chunk("b")])
    first = relay.http.post("/v1/sessions/s/frames", content=body).json()["offset"]
    history = relay.http.get("/v1/sessions/s/events?until=now")
    counted = {"frames_in": 2, "in_bytes": len(body), "appends": 1, "frames_out": 2}
    assert {name: relay.metric(f"relay_{name}_total") for name in counted} == counted
    assert relay.metric("relay_out_bytes_total") == len(history.content)

    async with open_stream(relay, "s", after="now") as stream:
        await stream.until("live")
        assert (relay.metric("relay_open_streams"), relay.metric("relay_watched_sessions")) == (1, 1)
        append(relay, "s", chunk("c"))
        await stream.until("frame")
    await eventually(lambda: relay.metric("relay_stream_ends_total", reason="disconnected") == 1)
    assert (relay.metric("relay_open_streams"), relay.metric("relay_frames_out_total")) == (0, 3)

    append(relay, "s", *map(chunk, range(300)))
    read(relay, "s", after=first)
    read(relay, "s", after=2**52)
    counted = {"resumes": 2, "resets": 1, "gaps": 2}  # the log that follows a reset has lost its head too
    assert {name: relay.metric(f"relay_{name}_total") for name in counted} == counted


@pytest.mark.slow
def test_turns_are_not_counted_again_when_redis_rolls_back(alone):
    redis, relay = alone
    append(relay, "s", *[prompt("go"), ending()] * 3)
    wait_until(lambda: relay.metric("relay_turns_total", reason="end_turn") == 3)
    lost = redis.client.xrevrange("relay:{*}:lifecycle", count=2)
    redis.client.xdel("relay:{*}:lifecycle", *(entry_id for entry_id, _ in lost))
    append(relay, "s", prompt("go"), ending() | {"result": {"stopReason": "refusal"}})
    wait_until(lambda: relay.metric("relay_turns_total", reason="refusal") == 1)
    assert relay.metric("relay_turns_total", reason="end_turn") == 3
    append(relay, "s", prompt("go"), ending())
    wait_until(lambda: relay.metric("relay_turns_total", reason="end_turn") == 4)


async def test_prompts_for_a_made_up_pool_wait_under_a_star(alone):
    _, relay = alone
    await (await Chat.create(relay, "made-up")).prompt("anyone?")
    await eventually(lambda: 'relay_waiting_prompts{agent="*"} 1' in relay.http.get("/metrics").text)
    assert relay.metric("relay_oldest_prompt_seconds", agent="*") > 0
    assert "made-up" not in relay.http.get("/metrics").text


@pytest.mark.slow
def test_gauges_follow_a_redis_that_fills_fails_to_save_and_dies(alone):
    redis, relay = alone
    redis.client.config_set("maxmemory", 1000)
    assert relay.http.post("/v1/sessions/s/frames", json=chunk("a")).status_code == 507
    assert relay.metric("relay_append_failures_total") == 1
    assert relay.metric("relay_refusals_total", cause="redis_full") == 1
    wait_until(lambda: relay.metric("relay_redis_memory_max_bytes") == 1000)
    assert relay.metric("relay_redis_memory_used_bytes") > 1000

    assert (relay.metric("relay_redis_eviction_enabled"), relay.metric("relay_redis_persistence_ok")) == (
        0,
        1,
    )
    redis.client.config_set("maxmemory-policy", "volatile-lru")
    (redis.folder / "dump.rdb").mkdir()  # so that no snapshot can take that name
    redis.client.bgsave()
    wait_until(lambda: relay.metric("relay_redis_persistence_ok") == 0)
    assert (relay.metric("relay_redis_eviction_enabled"), relay.metric("relay_redis_up")) == (1, 1)

    redis.kill()
    wait_until(lambda: relay.metric("relay_redis_up") == 0)
