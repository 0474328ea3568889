"""`fork()` while a BlockingPublisher or a blocking `follow` is open, as gunicorn and Celery do."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.harness.processes import clean_env
from tests.harness.streams import append, chunk, frames_of, read, texts_of
from tests.harness.waiting import PATIENCE

PRELUDE = """
import asyncio, gc, os, sys, threading, relay
url, session = sys.argv[1:]

def join(child):
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.fixture(params=["redis", "relay"])
def url(request, redis, relay):
    return {"redis": redis.url, "relay": relay.url}[request.param]


def run(code, url, session):
    """Returns the lines printed. A child that hangs is killed with its parent."""
    python = [sys.executable, "-u", "-W", "ignore::DeprecationWarning"]
    command = [*python, "-c", PRELUDE + textwrap.dedent(code), url, session]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=clean_env(), start_new_session=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=PATIENCE)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert (process.returncode, errors) == (0, "")
    return output.splitlines()


def holder(redis, session):
    return redis.client.hget(f"relay:{{{session}}}:state", "name").decode()


def test_children_publish_for_themselves_and_flush_at_exit(url, redis, relay, session):
    code = """
        publisher = relay.BlockingPublisher(url)

        def write(name):
            with publisher.turn(name) as turn:
                turn.text(str(os.getpid()))

        write(session)
        if not (child := os.fork()):
            threads = [threading.Thread(target=write, args=[f"{session}-{n}"]) for n in range(4)]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
            write(session)
            publisher.send(session, {"jsonrpc": "2.0", "method": "unflushed"})
            sys.exit()
        join(child)
        write(session)
        print(os.getpid(), child, sep="\\n")
    """
    parent, child = run(code, url, session)
    events = read(relay, session)
    assert texts_of(events) == [parent, child, parent]
    assert "unflushed" in [frame.get("method") for frame in frames_of(events)]
    assert [texts_of(read(relay, f"{session}-{n}")) for n in range(4)] == [[child]] * 4
    assert holder(redis, f"{session}-0").endswith(f":{child}")


@pytest.mark.parametrize("leave", ["return", "sys.exit()", "publisher.close(); return"])
def test_nothing_that_a_child_does_harms_its_parents_turn(url, relay, session, leave):
    code = f"""
        def main():
            with relay.BlockingPublisher(url) as publisher, publisher.turn(session) as turn:
                turn.text("before")
                if not (child := os.fork()):
                    try:
                        turn.text("from the child")
                    except RuntimeError as error:
                        print(error)
                    {leave}
                join(child)
                turn.text("after")

        main()
        gc.collect()
    """
    [error] = run(code, url, session)
    assert "before fork()" in error
    events = read(relay, session)
    assert texts_of(events) == ["before", "after"]
    assert [frame["result"] for frame in frames_of(events) if "id" in frame] == [{"stopReason": "end_turn"}]


def test_a_closed_publisher_stays_closed_in_a_child(redis, session):
    code = """
        publisher = relay.BlockingPublisher(url)
        publisher.close()
        if child := os.fork():
            join(child)
        try:
            publisher.flush()
        except RuntimeError as error:
            print(error)
    """
    assert run(code, redis.url, session) == ["the publisher is closed"] * 2


def test_a_publisher_made_before_a_fork_is_named_for_the_process_that_uses_it(redis, session):
    code = """
        async def write():
            async with publisher, publisher.turn(session):
                print(os.getpid())

        publisher = relay.Publisher(url)
        join(child) if (child := os.fork()) else asyncio.run(write())
    """
    [child] = run(code, redis.url, session)
    assert holder(redis, session).endswith(f":{child}")


def test_a_child_follows_for_itself_and_leaves_its_parents_stream_alone(relay, session):
    append(relay, session, chunk("a"))
    code = """
        events = iter(relay.follow(url, session))
        next(events), next(events)
        for reads in (False, True):
            if not (child := os.fork()):
                if reads:
                    try:
                        next(events)
                    except RuntimeError as error:
                        print(error)
                    gc.collect()
                    print(len(list(relay.follow(url, session, until="now"))))
                sys.exit()
            join(child)
        with relay.BlockingPublisher(url) as publisher:
            publisher.send(session, {"jsonrpc": "2.0", "method": "later"})
        print(next(events).message["method"])
    """
    error, *rest = run(code, relay.url, session)
    assert ("before fork()" in error, rest) == (True, ["3", "later"])
