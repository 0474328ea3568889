"""A worker's agent processes, one for each session and at most `max_agents`.

A process runs until it has been idle for too long, or until another session needs its place.
"""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from relay.agents.stdio.agent_log import AgentLog
from relay.agents.stdio.agent_options import AgentOptions
from relay.agents.stdio.agent_requests import AgentRequests
from relay.agents.stdio.auto_approval import AutoApprover, parse_kinds
from relay.agents.stdio.client import AgentFailure, HostedAgent
from relay.agents.stdio.config_sync import ConfigSync
from relay.agents.stdio.process import AgentProcess
from relay.agents.stdio.sandbox import Sandbox, confined_command
from relay.agents.stdio.workspace import Workspace
from relay.agents.workers.dispatcher import Dispatcher
from relay.protocol.options import OptionPolicy, current
from relay.protocol.work import AgentContext
from relay.settings import Settings

START_SECONDS = 120.0
_PROBE_SECONDS = 30.0


class PooledAgent:
    """A session's agent process, with what the pool needs to reuse it and to stop it."""

    def __init__(self, process: AgentProcess, agent: HostedAgent, config_sync: ConfigSync) -> None:
        self.process, self.agent, self.config_sync = process, agent, config_sync
        self.context: AgentContext | None = None
        """The agent's session, and the last few turns that this process was given."""
        self.context_before: AgentContext | None = None
        """The context before the latest prompt, which is restored if the agent fails that prompt."""
        self.idle_since: float | None = None
        self.must_stop = asyncio.Event()
        self.idle_timer: asyncio.TimerHandle | None = None
        self.supervising: asyncio.Task[None]
        self.syncing: asyncio.Task[None] | None = None
        self.config_has_changed = False


class ProcessPool:
    def __init__(
        self,
        command: Sequence[str],
        sandbox: Sandbox | None,
        dispatcher: Dispatcher,
        settings: Settings,
        on_options_changed: Callable[[str], None],
    ) -> None:
        """Raises ValueError for flags that cannot work."""
        self.policy, self._approved = (
            OptionPolicy(settings.config, settings.allow_config),
            parse_kinds(settings.approve),
        )
        self._command, self._dispatcher, self._settings = command, dispatcher, settings
        self._sandbox = sandbox
        self._agents: dict[str, PooledAgent] = {}
        self._slots = asyncio.Semaphore(settings.max_agents)
        self._categories: dict[str, object] = {}
        self._on_options_changed = on_options_changed
        self._initial_options, self._has_new_session = AgentOptions(), asyncio.Event()

    def __len__(self) -> int:
        return len(self._agents)

    def get(self, session: str) -> PooledAgent | None:
        return self._agents.get(session)

    async def start(self, session: str, workspace: Workspace) -> PooledAgent:
        """Start a process for the session, and initialize it.

        The probe's session is "". Nothing is recorded for it, and it gives way to any other session.
        """
        await self.stop(session)
        idle = [
            pooled for pooled in self._agents.values() if pooled.idle_since and not pooled.must_stop.is_set()
        ]
        if self._slots.locked() and not session:
            raise AgentFailure("sessions have all of --max-agents")
        if self._slots.locked() and idle:
            min(
                idle, key=lambda pooled: (len(pooled.agent.requests) > 0, pooled.idle_since or 0)
            ).must_stop.set()
        await self._slots.acquire()
        process = AgentProcess(session, self._settings.max_frame_bytes, is_confined=self._sandbox is not None)
        try:
            await self._launch(process, workspace)
        except BaseException as error:
            self._slots.release()
            if isinstance(error, OSError):
                raise AgentFailure(f"it cannot be started: {error}") from None
            raise
        log = AgentLog(self._dispatcher.sender, session)
        requests = AgentRequests(process, log, self._dispatcher.work, AutoApprover(self._approved))
        agent = HostedAgent(process, log, requests, self._settings.auth_method)
        agent.on_options_changed = functools.partial(self._on_options_changed, session)
        pooled = self._agents[session] = PooledAgent(
            process, agent, ConfigSync(agent, self._dispatcher.work, self.policy, self._categories)
        )
        pooled.idle_since = None if session else time.monotonic()
        pooled.supervising = asyncio.create_task(self._supervise(session, pooled))
        await agent.initialize(self._settings.acp_version)
        return pooled

    async def new_session(self, pooled: PooledAgent, folder: Path, servers: list[dict[str, Any]]) -> None:
        """Have the agent create a new session, and remember the options that it starts with."""
        await pooled.agent.new(folder, servers)
        pooled.config_sync.initial_values = current(pooled.agent.reported.options)
        self._initial_options.guess(pooled.agent.reported)
        self._has_new_session.set()

    async def initial_options(self) -> AgentOptions:
        """The options that the last new session started with. That session may be the probe's."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_new_session.wait(), _PROBE_SECONDS)
        return self._initial_options

    def mark_busy(self, session: str) -> None:
        if pooled := self._agents.get(session):
            pooled.idle_since = None
            if pooled.idle_timer:
                pooled.idle_timer.cancel()

    def mark_idle(self, session: str) -> None:
        if pooled := self._agents.get(session):
            pooled.idle_since = time.monotonic()
            self._start_idle_timer(pooled)

    async def stop(self, session: str) -> None:
        """Stop the session's process, if it has one, and wait until it has gone."""
        if pooled := self._agents.get(session):
            pooled.agent.log.muted = True
            pooled.must_stop.set()
            await asyncio.shield(pooled.supervising)

    def give_up_requests(self) -> None:
        for pooled in self._agents.values():
            pooled.agent.requests.give_up()

    async def close(self) -> None:
        await asyncio.gather(*map(self.stop, list(self._agents)))

    async def _launch(self, process: AgentProcess, workspace: Workspace) -> None:
        environment = workspace.environment()
        if not self._sandbox:
            return await process.start(self._command, workspace.folder, environment)
        environment.pop("SSH_AUTH_SOCK", None)  # Older kernels would let the agent use the operator's keys.
        with await asyncio.to_thread(self._sandbox.ruleset, workspace) as ruleset:
            command = confined_command(ruleset, workspace.folder, self._command)
            await process.start(command, Path("/"), environment, [ruleset.fileno()])

    def _start_idle_timer(self, pooled: PooledAgent) -> None:
        def on_timeout() -> None:
            if len(pooled.agent.requests):  # A person may be about to answer.
                self._start_idle_timer(pooled)
            else:
                pooled.must_stop.set()

        pooled.idle_timer = asyncio.get_running_loop().call_later(self._settings.idle_timeout, on_timeout)

    async def _supervise(self, session: str, pooled: PooledAgent) -> None:
        """Wait until the process has to stop or has exited, and then free its place."""
        pooled.agent.reading.add_done_callback(lambda _: pooled.must_stop.set())
        try:
            await pooled.must_stop.wait()
            await pooled.process.stop()
        finally:
            pooled.agent.requests.give_up()
            if pooled.syncing:
                pooled.syncing.cancel()
            del self._agents[session]
            self._slots.release()
