"""A replica's background tasks do not die unseen."""

import pytest

from tests.harness.processes import Relay
from tests.harness.waiting import wait_until


@pytest.mark.slow
def test_a_task_that_keeps_crashing_makes_the_replica_unready_until_its_cause_is_gone(stack):
    redis = stack.redis()
    relay = stack.add(
        Relay(stack.folder(), redis=redis.url, redis_timeout=0.5)
    )  # `stack.relay` allows no traceback in the log.
    stack.callback(relay.http.close)
    redis.client.zadd("relay:{*}:jobs:index", {b"prune not-utf-8-\xff": 0})
    wait_until(lambda: relay.probe("/readyz") == 503)
    assert relay.http.get("/readyz").text == "a background task keeps crashing: pruning\n"
    assert relay.metric("relay_task_failures_total", task="pruning") >= 2
    redis.client.delete("relay:{*}:jobs:index")
    wait_until(lambda: relay.probe("/readyz") == 200)
