"""A private Redis in the data folder, for a relay that was given none."""

import contextlib
import fcntl
import json
import logging
import math
import os
import secrets
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from relay.protocol.errors import RelayError
from relay.settings import Settings
from relay.store.redis.address import PASSWORD_FILE, embedded_password, embedded_socket
from relay.store.redis.keys import Keys

logger = logging.getLogger("relay.redis")

_MAX_SOCKET_PATH = 100  # sun_path has 104 bytes on macOS and 108 on Linux.
_REWRITE_SECONDS = 1800
"""Until the append-only file is written anew, it still has the text of deleted sessions."""
_LAST_REWRITE_SECONDS = 20
_ANONYMOUS_LOCK = "anonymous.lock"
"""Each relay that has no credentials holds a shared lock on this file."""
_NOT_INSTALLED = (
    "neither redis-server nor valkey-server is on PATH. Install one (apt install redis-server, "
    "dnf install valkey or brew install valkey), or name a running Redis with --redis URL"
)


@contextlib.contextmanager
def embedded_redis(settings: Settings, *, is_anonymous: bool) -> Iterator[None]:
    """Start Redis, or take over one that answers on the folder's socket. The last relay to leave stops it."""
    server = _Server(embedded_socket(settings))
    with server.open("relays.lock") as relays, server.open(_ANONYMOUS_LOCK) as anonymous:
        fcntl.flock(relays, fcntl.LOCK_SH)
        if is_anonymous:
            fcntl.flock(anonymous, fcntl.LOCK_SH)
        server.ensure()
        done = threading.Event()
        watcher = threading.Thread(target=server.watch, args=[done], daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(relays, fcntl.LOCK_EX | fcntl.LOCK_NB)
                server.stop(Keys(settings.prefix, 0).shared("install"))


def has_anonymous_relay(folder: Path) -> bool:
    """Whether a relay with no credentials serves the embedded Redis in that data folder."""
    try:
        with (folder / _ANONYMOUS_LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class _Server:
    def __init__(self, socket: Path) -> None:
        if len(bytes(socket)) > _MAX_SOCKET_PATH:
            raise ValueError(f"--data-dir: {socket} is too long a path for a socket; choose a shorter one")
        self._socket = socket
        self._folder = socket.parent
        self._child: subprocess.Popen[bytes] | None = None
        self._password = self._find_or_make_password()
        # With a user's name, any password also opens a Redis that has none yet.
        self._client = redis.Redis(
            unix_socket_path=str(socket),
            username="default",
            password=self._password,
            retry=Retry(NoBackoff(), 0),
            socket_timeout=30,
        )

    def open(self, name: str) -> TextIO:
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            return (self._folder / name).open("a")
        except OSError as error:
            raise ValueError(f"--data-dir: cannot write to {self._folder}: {error.strerror}") from None

    def ensure(self) -> None:
        with self.open("start.lock") as starting:
            fcntl.flock(starting, fcntl.LOCK_EX)
            if self._state() == "absent":
                self._start()
            while self._state() != "ready":
                if self._child is None or self._child.poll() is not None:
                    log = self._folder / "redis.log"
                    raise RelayError("unavailable", f"the embedded Redis did not start; see {log}")
                time.sleep(0.02)
            try:  # A Redis that a relay of version 0.2 has left running has no password.
                self._client.config_set("requirepass", self._password)
            except redis.RedisError as error:
                raise RelayError(
                    "unavailable",
                    f"the Redis on {self._socket} does not take the password in {PASSWORD_FILE} ({error}). "
                    "Stop that Redis, and the relay starts another",
                ) from None

    def watch(self, done: threading.Event) -> None:
        rewritten_at = -math.inf  # The last relay may have been killed, with no last rewrite.
        while not done.wait(1):
            if self._state() == "absent":
                logger.warning("The embedded Redis has stopped; starting it again")
                try:
                    self.ensure()
                except RelayError as error:
                    logger.error("%s", error)
            elif time.monotonic() > rewritten_at + _REWRITE_SECONDS:
                with contextlib.suppress(redis.RedisError):
                    self._client.bgrewriteaof()
                    rewritten_at = time.monotonic()

    def stop(self, install_key: bytes) -> None:
        with contextlib.suppress(redis.RedisError):
            self._wait_for_rewrite()
            self._client.bgrewriteaof()
            self._wait_for_rewrite()
        with contextlib.suppress(redis.RedisError):
            # Workers that outlive Redis cannot sign off, and the next start must not take it for a backup.
            self._client.hset(install_key, "outlived", str(int(time.time() * 1000) + 1000))
        with contextlib.suppress(redis.RedisError):
            self._client.shutdown()
        self._client.close()
        if self._child:
            self._child.wait(30)

    def _find_or_make_password(self) -> str:
        """On older kernels a confined agent can connect to the socket, but it cannot read this file."""
        with self.open("start.lock") as starting:
            fcntl.flock(starting, fcntl.LOCK_EX)
            if not (password := embedded_password(self._folder)):
                password, draft = secrets.token_hex(32), self._folder / f"{PASSWORD_FILE}.draft"
                with open(draft, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                    file.write(password + "\n")
                draft.replace(self._folder / PASSWORD_FILE)
            return password

    def _wait_for_rewrite(self) -> None:
        deadline = time.monotonic() + _LAST_REWRITE_SECONDS / 2
        while time.monotonic() < deadline:
            facts: Any = self._client.info("persistence")
            if not (facts["aof_rewrite_in_progress"] or facts["aof_rewrite_scheduled"]):
                return
            time.sleep(0.02)

    def _state(self) -> str:
        while True:
            try:
                self._client.ping()
            except (redis.BusyLoadingError, redis.TimeoutError):
                time.sleep(0.05)  # Redis is running, so a second one must not open its files.
            except (redis.AuthenticationError, redis.ResponseError):
                return "ready"
            except redis.ConnectionError:
                return "absent"
            else:
                return "ready"

    def _start(self) -> None:
        if not (program := shutil.which("redis-server") or shutil.which("valkey-server")):
            raise RelayError("unavailable", _NOT_INSTALLED)
        # A Redis that was killed during a rewrite has left its draft, with the text of sessions in it.
        for draft in self._folder.glob("temp-*.aof"):
            draft.unlink(missing_ok=True)
        options = {
            "port": "0",
            "unixsocket": self._socket.name,
            "unixsocketperm": "600",
            "appendonly": "yes",
            "appendfsync": "always",
            "save": "",
            "hash-max-listpack-value": "512",  # This keeps an archived session's state compact.
            "maxmemory-policy": "noeviction",
        }
        with self.open("redis.log") as log:
            # Redis gets a process session of its own, so that Ctrl-C stops the relay first and Redis after
            # it.
            self._child = subprocess.Popen(
                [program, "-", *(word for name, value in options.items() for word in (f"--{name}", value))],
                cwd=self._folder,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        assert self._child.stdin
        # The password goes by standard input, since any process can read a flag.
        with contextlib.suppress(BrokenPipeError), self._child.stdin as config:
            config.write(f"requirepass {json.dumps(self._password)}\n".encode())
