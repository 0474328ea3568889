"""A tapped agent gets each signal once, whether it was sent to the tap or to their process group."""

import os
import signal
import subprocess
import sys

import pytest

from tests.harness.processes import RELAY, clean_env

# The wakeup pipe has a byte for each delivery, where Python's handlers would fold two into one.
AGENT = """
import os, signal, sys
if sys.argv[1:]:
    os.setsid()
heard, tell = os.pipe()
os.set_blocking(tell, False)
signal.set_wakeup_fd(tell)
for name in ("INT", "QUIT", "HUP", "TERM", "USR2"):
    signal.signal(getattr(signal, "SIG" + name), lambda *_: None)
signal.alarm(60)
print("ready", flush=True)
while True:
    print(signal.Signals(os.read(heard, 1)[0]).name, flush=True)
"""
IN_TERMINAL = """
import fcntl, os, sys, termios
os.setsid()
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
os.execv(sys.argv[1], sys.argv[1:])
"""


class Terminal:
    def __init__(self, stack, redis, *words):
        master, slave = os.openpty()
        self.keys = stack.enter_context(os.fdopen(master, "wb", 0))
        tap = [*RELAY, "tap", "--redis", redis.url, "--", sys.executable, "-c", AGENT, *words]
        command = [sys.executable, "-c", IN_TERMINAL, *tap]
        self.tap = stack.enter_context(
            subprocess.Popen(command, stdin=slave, stdout=subprocess.PIPE, text=True, env=clean_env())
        )
        stack.callback(self.tap.send_signal, signal.SIGUSR1)  # which the agent does not catch
        os.close(slave)
        assert self.tap.stdout.readline() == "ready\n"

    def heard(self, send):
        """All that the agent gets, up to a marker that follows through the tap."""
        send()
        names = [self.tap.stdout.readline().strip()]
        self.tap.send_signal(signal.SIGUSR2)
        while (name := self.tap.stdout.readline().strip()) not in ("SIGUSR2", ""):
            names.append(name)
        return names


@pytest.mark.parametrize("words", [[], ["in a group of its own"]])
def test_each_signal_reaches_the_agent_once(stack, redis, words):
    terminal = Terminal(stack, redis, *words)
    tap = terminal.tap
    for _ in range(3):
        assert terminal.heard(lambda: terminal.keys.write(b"\x03")) == ["SIGINT"]
        assert terminal.heard(lambda: terminal.keys.write(b"\x1c")) == ["SIGQUIT"]
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM):
            assert terminal.heard(lambda n=number: os.kill(tap.pid, n)) == [number.name]
            assert terminal.heard(lambda n=number: os.killpg(tap.pid, n)) == [number.name]
    # A hangup goes to the session's leader alone.
    assert terminal.heard(terminal.keys.close) == ["SIGHUP"]
