"""Starts `relay` commands by forking a process that has imported the libraries already.

The tests start a thousand such commands, and those imports are most of what each start costs. The relay's own
modules are still imported afresh, so no two processes share anything that the relay makes up as it starts.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading

_LIBRARIES = """
    aiohttp anyio asyncio click hiredis httptools httpx2 jsonpatch jwt msgspec platformdirs prometheus_client
    redis.asyncio starlette.applications starlette.middleware.cors uvicorn uvloop
    uvicorn.protocols.http.httptools_impl
"""
_MOST_BYTES = 2**20


def _read_at_import(env):
    """The variables that Python or the libraries have read by the time of the fork."""
    return {name: value for name, value in env.items() if name.startswith(("PYTHON", "OTEL_", "LANG", "LC_"))}


class ForkServer:
    def __init__(self, env):
        self._env, self._lock = env, threading.Lock()
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        with theirs:
            command = [sys.executable, "-P", __file__, str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], env=env
            )

    def can_start(self, command, env):
        is_relay = command[:3] == [sys.executable, "-m", "relay"]
        return is_relay and _read_at_import(env) == _read_at_import(self._env)

    def start(self, command, env, cwd, output):
        """The command's input is empty, and all that it prints goes to the open file `output`."""
        ours, theirs = os.pipe()
        request = json.dumps([command, env, str(cwd)]).encode()
        with self._lock:
            socket.send_fds(self._socket, [request], [theirs, output.fileno()])
        os.close(theirs)
        return Forked(command, ours)

    def close(self):
        self._process.communicate()
        self._socket.close()


class Forked:
    """What the tests use of `subprocess.Popen`."""

    def __init__(self, command, reports):
        self.args, self.returncode, self._reports = command, None, reports
        self.pid, self._lock = self._report(), threading.Lock()

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self._lock.acquire(timeout=-1 if timeout is None else timeout):
            try:
                if self.returncode is None and _is_readable(self._reports, timeout):
                    self.returncode = self._report()
                    os.close(self._reports)
            finally:
                self._lock.release()
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def _report(self):
        return int.from_bytes(os.read(self._reports, 4), signed=True)


def _is_readable(descriptor, timeout):
    (poll := select.poll()).register(descriptor, select.POLLIN)
    return bool(poll.poll(None if timeout is None else timeout * 1000))


def _serve(requests):
    """Returns a request in the process that is to run it. The server itself exits when its input ends."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while requests in select.select([requests, sys.stdin], [], [])[0]:
        request, (reports, output), *_ = socket.recv_fds(requests, _MOST_BYTES, 2)
        if os.fork() == 0:  # This process only waits for the command, and reports its id and its exit code.
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if (pid := os.fork()) == 0:
                os.close(reports)
                return *json.loads(request), output
            os.write(reports, pid.to_bytes(4))
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            with contextlib.suppress(BrokenPipeError):
                os.write(reports, code.to_bytes(4, signed=True))
            os._exit(0)
        os.close(reports)
        os.close(output)
    sys.exit()


def _become(command, env, cwd, output):
    with open(os.devnull) as nothing:
        for source, target in ((nothing.fileno(), 0), (output, 1), (output, 2)):
            os.dup2(source, target)
    os.close(output)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path.insert(0, cwd)
    sys.orig_argv, sys.argv = command, command[2:]
    runpy.run_module("relay", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    sys.modules["opentelemetry"] = None  # As `relay` does when no OTEL_ variable is set.
    for library in _LIBRARIES.split():
        importlib.import_module(library)
    gc.freeze()
    _become(*_serve(socket.socket(fileno=int(sys.argv[1]))))
