"""One replica in one process, from its listening socket to its drain."""

import asyncio
import contextlib
import ctypes
import errno
import gc
import logging
import math
import platform
import resource
import signal
import socket
from types import FrameType

import uvicorn

from relay.metrics_port import serve_metrics
from relay.server.access.check import is_loopback
from relay.server.app import LeanApp, build_app
from relay.server.connection import Connection
from relay.server.deferring import Arrivals, GatheredAppends
from relay.server.replica import Replica
from relay.server.routes.calls import PathApp
from relay.server.routes.table import APPEND, FRAMES_PATH
from relay.server.shortcut import ShortcutConnection
from relay.settings import MIB, Settings

logger = logging.getLogger("relay")

_LAST_REQUESTS_SECONDS = 4
_RESERVED_FILES, _FILES_FOR_REQUESTS = 128, 1000
_ACCEPTS_AT_ONCE = 24
_UNSENT_IN_KERNEL = 64 * 1024
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# This is longer than a load balancer's timeout, so that the balancer never reuses a closing connection.
_KEEP_ALIVE_SECONDS = 75


class Server(uvicorn.Server):
    """uvicorn gives an app no notice of a shutdown, and then waits for its streams for ever."""

    def __init__(self, settings: Settings) -> None:
        """Binds the port. Raises ValueError for settings that cannot work."""
        self.replica = Replica(settings)
        if self.replica.access.anonymous and not settings.allow_anonymous and not is_loopback(settings.host):
            raise ValueError(
                f"anyone who can reach {settings.host} could read every session. Set --jwt-secret, "
                "--jwks-url or --access-keys, or pass --allow-anonymous"
            )
        self._listener = _listen(settings)
        self._hurried = False
        self._signalled = asyncio.Event()
        host, port = self._listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        shared: dict[str, object] = {"settings": settings, "metrics": self.replica.metrics}
        shared["max_connections"] = self._share_out_files()
        shared["path_app"] = PathApp(self.replica, FRAMES_PATH, {"POST": APPEND})
        shared |= {"gathered_appends": GatheredAppends(self.replica), "arrivals": Arrivals()}
        config = uvicorn.Config(
            build_app(self.replica, LeanApp),
            http=type("Connection", (ShortcutConnection,), shared),
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,  # A URL may hold a token.
            proxy_headers=False,
            server_header=False,
            backlog=8192,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)

    def _share_out_files(self) -> int:
        """Fit the number of streams to the limit on open files, and return the most connections."""
        files, streams = _allow_many_files(), self.replica.streams
        connections, most = files_for(files)
        if most < streams.max_streams:
            logger.warning(
                "The limit of %d open files allows %d streams, not the %d of --max-streams. "
                "Raise it with ulimit -n",
                *(files, most, streams.max_streams),
            )
            streams.max_streams, streams.limit_name = most, "its limit on open files"
        return connections

    async def run_until_stopped(self) -> None:
        """Raises ValueError if Redis turns out not to suit the settings."""
        async with serve_metrics(self.replica.settings, self.replica.metrics.registry):
            _give_large_buffers_back()
            gc.freeze()  # What exists by now stays, so no collection needs to look at it.
            logger.info("Listening on %s", self.url)
            await self.serve(self._listeners())
        if self.replica.health.refusal:
            raise ValueError(self.replica.health.refusal)

    def _listeners(self) -> list[socket.socket]:
        """The listening socket, and copies of it.

        uvloop accepts one connection for each listener in an iteration of its loop. With one listener,
        readers who return together would come in one by one, and share no write to Redis.
        """
        files = _allow_many_files()
        copies = min(_ACCEPTS_AT_ONCE - 1, files // 512)  # They come out of the files that Redis is left.
        return [self._listener, *(self._listener.dup() for _ in range(copies))]

    async def main_loop(self) -> None:
        """uvicorn's loop wakes ten times a second to look for a signal, much of an idle replica's CPU."""
        while not await self.on_tick(0):
            if self.replica.health.refusal:
                self._hurried = True
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._signalled.wait()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again, so a drain exits with 0."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self._hurried |= sig == signal.SIGINT
        self.should_exit = True
        asyncio.get_running_loop().call_soon_threadsafe(self._signalled.set)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        settings = self.replica.settings
        delay, seconds = (0.0, 0.0) if self._hurried else (settings.drain_delay, settings.drain_seconds)
        logger.info("Draining")
        draining = asyncio.create_task(self.replica.drain(delay, seconds))
        # As a lame duck, uvicorn serves on but closes each connection after its answer.
        self.config.timeout_lame_duck = delay  # type: ignore[assignment]
        last_call = seconds + _LAST_REQUESTS_SECONDS
        # A request that is cut off may still be waiting for a silent Redis.
        self.config.timeout_graceful_shutdown = math.ceil(last_call + settings.redis_timeout) + 2
        cutting = asyncio.get_running_loop().call_later(delay + last_call, self._cut)
        await super().shutdown(sockets)
        draining.cancel()
        cutting.cancel()
        if self.force_exit:
            await self._quit()

    async def _quit(self) -> None:
        """After Ctrl-C in a drain, uvicorn would leave the streams and the app to be torn down."""
        await self.replica.drain(0, 0)
        if requests := self.server_state.tasks:
            await asyncio.wait(requests, timeout=1)
        self._cut()
        await self.lifespan.shutdown()

    def _cut(self) -> None:
        for connection in list(self.server_state.connections):
            if isinstance(connection, Connection):
                connection.transport.abort()


def files_for(limit: int) -> tuple[int, int]:
    """The most connections and streams that a limit on open files allows.

    Streams leave some files to other requests, and connections leave some to Redis.
    """
    connections = limit - min(_RESERVED_FILES, limit // 2)
    return connections, connections - min(connections // 8, _FILES_FOR_REQUESTS)


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server(
            (settings.host, settings.port), family=family, backlog=8192, dualstack_ipv6=settings.host == "::"
        )
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        advice = "; stop what uses that port, or pass --port" if error.errno == errno.EADDRINUSE else ""
        raise ValueError(f"cannot listen on {settings.host}:{settings.port}: {cause}{advice}") from None
    # Ends a connection whose peer has vanished, or takes nothing, even after its last bytes left us.
    if option := getattr(socket, "TCP_USER_TIMEOUT", None):
        listener.setsockopt(
            socket.IPPROTO_TCP, option, min(math.ceil(settings.stall_timeout * 1000), 2**31 - 1)
        )
    # Otherwise the kernel would take megabytes at a time, and a slow reader would look stalled in between.
    if option := getattr(socket, "TCP_NOTSENT_LOWAT", None):
        with contextlib.suppress(OSError):
            listener.setsockopt(socket.IPPROTO_TCP, option, _UNSENT_IN_KERNEL)
    return listener


def _give_large_buffers_back() -> None:
    """Have glibc map each large buffer by itself, so that freeing one returns its memory to the system.

    By default it takes them from its heap once it has seen one freed. Forty uploads of 27 MB then leave holes
    of 120 MiB there.
    """
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(_M_MMAP_THRESHOLD, 2 * MIB)
        set_option(_M_TRIM_THRESHOLD, 16 * MIB)  # With the first set, this would stay at 128 KiB.


def _allow_many_files() -> int:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 2**31 if allowed == resource.RLIM_INFINITY else allowed
