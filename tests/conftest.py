import contextlib
import gc
import json
import os
import subprocess
import sys
import uuid

import pytest
from hypothesis import HealthCheck, settings

from tests.harness.buckets import Minio
from tests.harness.forking import ForkServer
from tests.harness.processes import Process, Stack, clean_env
from tests.harness.tools import ROOT, need

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("RELAY_") and not name.startswith("RELAY_TEST_")]:
    del os.environ[name]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imported SDKs are a huge heap with no garbage in it, which every full collection would scan."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    if sys.platform != "linux":  # Elsewhere, system libraries may not survive a fork.
        yield
        return
    with contextlib.closing(ForkServer(clean_env())) as Process.fork_server:
        yield


@pytest.fixture(scope="session")
def shared_stack():
    with Stack() as stack:
        yield stack


@pytest.fixture(scope="module")
def module_stack():
    with Stack() as stack:
        yield stack


@pytest.fixture(scope="session")
def shared_servers():
    return []


@pytest.fixture(scope="module", autouse=True)
def forget_pools(shared_servers):
    """Each replica surveys every pool, and the tests make hundreds."""
    yield
    for server in shared_servers:
        server.client.delete("relay:{*}:served", "relay:{*}:prompted")


@pytest.fixture(scope="session")
def redis(shared_stack, shared_servers):
    """Shared between tests, like `relay` and `other_relay`. A test that breaks things uses `stack`."""
    shared_servers.append(server := shared_stack.redis())
    yield server
    policy = json.loads(server.client.hget("relay:{*}:install", "policy") or "{}")
    assert len(policy.get("revisions", ())) <= 1, "a test that sets a retention needs a Redis of its own"


@pytest.fixture(scope="session")
def relay(shared_stack, redis):
    return shared_stack.relay(redis)


@pytest.fixture(scope="session")
def other_relay(shared_stack, redis):
    return shared_stack.relay(redis)


@pytest.fixture(scope="session")
def minio(shared_stack):
    return shared_stack.add(Minio(shared_stack.folder()))


@pytest.fixture
def stack():
    with Stack() as stack:
        yield stack


@pytest.fixture
def session():
    return f"s-{uuid.uuid4().hex[:12]}"


@pytest.fixture(scope="session")
def release_2(shared_stack):
    """The environment in which Python imports the last release, which is taken from git's history."""
    packed = subprocess.run([need("git"), "archive", "6f4004d", "relay"], cwd=ROOT, capture_output=True)
    if packed.returncode:
        pytest.skip("this copy has no history")
    folder = shared_stack.folder()
    subprocess.run(["tar", "-x"], input=packed.stdout, cwd=folder, check=True)
    return {"PYTHONPATH": str(folder)}
