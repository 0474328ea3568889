"""Passes on to a tapped agent the signals that it does not get by itself.

A terminal signals the whole process group, and the agent must stay in ours to keep its terminal. No
portable call tells whom a signal was sent to, so an idle `cat` stands in the group as a witness:
it dies of a signal to the group, and not of one to the tap alone.
"""

import asyncio
import contextlib
import os
import signal
import subprocess

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_WITNESS_SECONDS = 1.0


class Signals:
    def __init__(self, agent: subprocess.Popen[bytes]) -> None:
        self._agent, self._loop = agent, asyncio.get_running_loop()
        self._witness: subprocess.Popen[bytes] | None = None
        self._witnessed: dict[int, float] = {}
        for number in _PASSED_ON:
            self._loop.add_signal_handler(number, self._pass_on, number)
        self._start_witness()  # after the handlers, so that it inherits no ignored signal

    def _pass_on(self, number: int) -> None:
        # An older death is no evidence: somebody may have killed the witness alone.
        lately = self._loop.time() - _WITNESS_SECONDS
        if self._witnessed.get(number, lately) <= lately:
            self._hear_witness()
        to_group = self._witnessed.pop(number, lately) > lately
        with contextlib.suppress(ProcessLookupError):
            if not (to_group and os.getpgid(self._agent.pid) == os.getpgrp()):
                self._agent.send_signal(number)

    def _start_witness(self) -> None:
        """It exits when its input closes, so also when the tap does."""
        command, pipe = ["/bin/sh", "-c", "ulimit -c 0; exec cat"], subprocess.PIPE
        with contextlib.suppress(OSError):
            self._witness = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env={})
            assert self._witness.stdout
            self._loop.add_reader(self._witness.stdout, self._hear_witness)

    def _hear_witness(self) -> None:
        """End it, note whether a signal did so first, and start the next."""
        witness, self._witness = self._witness, None
        if witness and witness.stdout:
            self._loop.remove_reader(witness.stdout)
            witness.communicate()
            self._witnessed[-witness.returncode] = self._loop.time()
            if witness.returncode <= 0:  # otherwise there is no `cat`
                self._start_witness()
