"""Real Redis and real relays, as child processes on loopback."""

import contextlib
import fcntl
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
import redis
from prometheus_client.parser import text_string_to_metric_families
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.harness.tools import redis_server
from tests.harness.waiting import PATIENCE, wait_until

RELAY = [sys.executable, "-m", "relay"]

_PORT_LOCKS = Path(tempfile.gettempdir()) / f"acp-relay-ports-{os.getuid()}"
_held_ports = []


def free_port():
    """A port that stays ours across restarts: below the ephemeral range, and locked against parallel runs."""
    _PORT_LOCKS.mkdir(exist_ok=True)
    while True:
        port = random.SystemRandom().randrange(12000, 32000)
        lock = os.open(_PORT_LOCKS / str(port), os.O_CREAT | os.O_RDWR)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            os.close(lock)
        else:
            _held_ports.append(lock)
            return port


def flags(**settings):
    """Keyword arguments as flags: True is a bare flag, and a list repeats it."""
    words = []
    for name, value in settings.items():
        flag = "--" + name.replace("_", "-")
        for each in value if isinstance(value, list | tuple) else [value]:
            words += [flag] if each is True else [] if each is None else [flag, str(each)]
    return words


def clean_env(**more):
    """Our environment without its RELAY_* variables. A PYTHONPATH in `more` goes in front of our own."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("RELAY_")}
    if more.get("PYTHONPATH") and env.get("PYTHONPATH"):  # ours may be what makes `relay` this checkout
        more["PYTHONPATH"] += os.pathsep + env["PYTHONPATH"]
    return env | more


def run_relay(*words, env=None, **options):
    """Run a `relay` command to its end."""
    command = [*RELAY, *map(str, words)]
    return subprocess.run(
        command, capture_output=True, env=clean_env(**env or {}), timeout=PATIENCE * 2, **options
    )


def accepts(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Process:
    """A child with its output in a file. It can be stopped and started again."""

    fork_server = None
    """pytest sets one. Benchmarks and chaos runs start every process in the usual way."""

    def __init__(self, command, folder, env=None, cwd=None):
        self.command, self.folder, self.env, self.cwd = [str(word) for word in command], folder, env, cwd
        self.popen = None

    def start(self):
        env, cwd = clean_env(**self.env or {}), self.cwd or self.folder
        with (self.folder / "output").open("ab") as output:
            if self.fork_server and self.fork_server.can_start(self.command, env):
                self.popen = self.fork_server.start(
                    self.command, {k: str(v) for k, v in env.items()}, cwd, output
                )
            else:
                self.popen = subprocess.Popen(
                    self.command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env, cwd=cwd
                )
        return self

    @property
    def pid(self):
        return self.popen.pid

    def output(self):
        return (self.folder / "output").read_text(errors="replace")

    def wait_for(self, condition, what=""):
        def met():
            result = condition()
            assert result or self.popen.poll() is None, f"{self.command[0]} exited:\n{self.output()}"
            return result

        return wait_until(met, what)

    def send_signal(self, number):
        self.popen.send_signal(number)

    def stop(self, number=signal.SIGTERM):
        """Returns the exit code."""
        self.send_signal(number)
        return self.popen.wait(PATIENCE)

    def kill(self):
        return self.stop(signal.SIGKILL)


class Redis(Process):
    def __init__(self, folder, **config):
        self.port = config.pop("port", None) or free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        program = config.pop("program", None) or redis_server()
        config = {"bind": "127.0.0.1", "port": self.port, "save": "", **config}
        super().__init__([program, *flags(**config)], folder)
        self.client = redis.Redis(
            "127.0.0.1",
            self.port,
            password=config.get("requirepass"),
            protocol=2,
            retry=Retry(NoBackoff(), 0),
        )

    def start(self):
        super().start()
        self.wait_for(self._answers, "Redis to answer")
        return self

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()


class Relay(Process):
    def __init__(self, folder, env=None, **settings):
        self.port = settings.pop("port", None) or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False, verify=False)
        super().__init__([*RELAY, "serve", *flags(port=self.port, **settings)], folder, env)

    def start(self, ready=True):
        super().start()
        self.wait_for(lambda: self.probe("/readyz" if ready else "/healthz") == 200, "the relay to start")
        return self

    def probe(self, path):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get(path, headers={"Connection": "close"}).status_code

    def metric(self, name, **labels):
        # Tests poll this, and parsing the whole page each time would keep a core busy.
        lines = [line for line in self.http.get("/metrics").text.split("\n") if line.startswith(name)]
        families = text_string_to_metric_families("\n".join(lines))
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        assert samples, f"there is no metric {name}"
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


class Stack(contextlib.ExitStack):
    """Starts processes, and kills them all at the end."""

    def folder(self):
        # Not pytest's tmp_path, which can be too long for a Unix socket.
        folder = Path(tempfile.mkdtemp(prefix="relay-"))
        self.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder

    def add(self, process, **options):
        self.callback(lambda: process.popen and process.kill())
        return process.start(**options)

    def process(self, command, **options):
        return self.add(Process(command, self.folder(), **options))

    def redis(self, **config):
        server = self.add(Redis(self.folder(), **config))
        self.callback(server.client.close)
        return server

    def relay(self, redis, *, ready=True, **settings):
        """`redis` is a Redis, a URL, or None for the embedded one."""
        relay = Relay(self.folder(), redis=getattr(redis, "url", redis), **settings)
        self.callback(self._check_log, relay)
        self.callback(relay.http.close)
        return self.add(relay, ready=ready)

    @staticmethod
    def _check_log(relay):
        assert "Traceback" not in relay.output(), relay.output()
