"""Splits the tests between `make test`, which is quick, and `make test-all`.

A test needs no mark to land in the right suite. When it asks the harness for something slow, such as a
browser, MinIO, an npm package or a Redis Cluster, the harness calls `slow_suite_only`, and a quick run
leaves the test out from there. `@pytest.mark.slow` is for a test that takes over four seconds or so by
itself, or that does much work before it asks. Each part of the product keeps some quick tests.

This module is also the pytest plugin that adds `--quick`, `--after-quick` and `--no-repeats`.
"""

import re

import pytest

_LEFT_OUT = "left for make test-all"
_CACHE_KEY = "relay/passed-in-quick-run"

# A file's tests run one after another, so these start first. Otherwise one would run on alone in the end.
_LONGEST_FILES = """
    test_chaos.py test_chart_upgrades.py test_stories.py test_replicas.py test_ownership.py test_same_bytes.py
    test_acknowledging.py test_webchat.py test_worker.py test_monitoring.py test_memory.py test_viewer.py
    test_viewer_trouble.py test_viewer_chat.py test_failover.py test_fuzz.py test_release_2.py
"""

# Costly tests that repeat another with one more seed, client version, transport or installer. `.ci/run`
# leaves them out to stay within its time, and `make test-all` runs them.
_REPEATS = [
    r"test_any_mix_of_appends.*\[folder-[123]\]",
    r"test_an_upgrade_(within_a_format|from_release_2).*\[(kubectl|server-side)\]",
    r"test_an_upgrade_(within_a_format|across_formats).*\[waves\]",
    r"test_second_signal_ends_a_worker.*-python\]",
    r"test_a_failover_under_load.*\[(Sentinel-1|Cluster-2)-",
    r"test_(habits|real_agents|options|folders)\.py.*\[http",
    r"test_stories\.py.*(stdio-ai6|python-ai6|stdio-ag-ui|cut-ai6|drain-ai6)",
    r"test_transcripts\.py::test_a_real_agent\[(deepseek_plan|goose_load|goose_permission)",
    r"test_replicas\.py::test_(sessions_from_before|restore_rebuilds).*\[folder\]",
    r"test_folded_turns_equal_a_fresh_fold.*\[[23]\]",
]

_is_quick_run = False
_passed = []


def slow_suite_only(reason):
    """In a quick run, this stops the calling test and leaves it for `make test-all`."""
    if _is_quick_run:
        pytest.skip(f"{_LEFT_OUT}: {reason}", allow_module_level=True)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Leave out the slow suites.")
    parser.addoption(
        "--after-quick", action="store_true", help="Leave out the tests that the last --quick run has passed."
    )
    parser.addoption("--no-repeats", action="store_true", help="Leave out costly variants of other tests.")


def pytest_configure(config):
    global _is_quick_run
    _is_quick_run = config.getoption("--quick")
    config.addinivalue_line(
        "markers", "slow: takes too long for `make test`, so only `make test-all` runs it"
    )
    config.addinivalue_line("markers", "one_transport: a test of workers that is not repeated over HTTP")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    order = {name: place for place, name in enumerate(_LONGEST_FILES.split())}
    items.sort(key=lambda item: order.get(item.path.name, len(order)))
    left_out = set(config.cache.get(_CACHE_KEY, [])) if config.getoption("--after-quick") else set()
    if config.getoption("--no-repeats"):
        left_out |= {item.nodeid for item in items if re.search("|".join(_REPEATS), item.nodeid)}
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in left_out])
    items[:] = [item for item in items if item.nodeid not in left_out]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("slow"):
        slow_suite_only("it is marked as slow")


def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed:
        _passed.append(report.nodeid)


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report):
    """Counts these tests apart, so that they do not hide the few that are skipped for a missing program."""
    if report.skipped and _LEFT_OUT in str(report.longrepr):
        return _LEFT_OUT, "-", "SLOW"


def pytest_sessionfinish(session):
    # Each xdist worker sees only its own share of the tests, and the main process sees them all.
    if _is_quick_run and not hasattr(session.config, "workerinput"):
        session.config.cache.set(_CACHE_KEY, _passed)
