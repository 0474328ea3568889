"""`relay worker`: answers each turn with a stdio agent, with one process for each session."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import os
import shutil
from collections.abc import AsyncIterator, Sequence
from typing import Any

from relay import tracing
from relay.agents.stdio import messages
from relay.agents.stdio.client import AgentFailure, PromptRejected
from relay.agents.stdio.folders import Folders
from relay.agents.stdio.probe import probe
from relay.agents.stdio.process_pool import START_SECONDS, PooledAgent, ProcessPool
from relay.agents.stdio.sandbox import Sandbox
from relay.agents.stdio.sweeper import FolderSweeper
from relay.agents.workers.dispatcher import Dispatcher
from relay.agents.workers.exposure import warn_if_open
from relay.agents.workers.runner import HISTORY_CHARS, HISTORY_TURNS, TurnRunner
from relay.protocol import frames, options
from relay.protocol.errors import RelayError, TurnError
from relay.protocol.frames import failure
from relay.protocol.work import AgentContext, History
from relay.settings import Settings, read_file

logger = logging.getLogger("relay.worker")

_PROMPTS_TO_RECOGNISE = 3
_FILES_LOST = "This session's files are gone: the worker that has it now does not have its earlier folder."


class Host:
    def __init__(self, agent: str, command: Sequence[str], settings: Settings) -> None:
        """Raises ValueError for a command, a folder or flags that cannot work, or if it cannot confine."""
        command, self._servers = _with_absolute_paths(command), _mcp_servers(settings)
        self._folders = Folders(agent, settings)
        commands = [command, *map(_command_of, self._servers)]
        self._sandbox = Sandbox(agent, settings, self._folders.root, commands) if settings.sandbox else None
        # A turn that waits for a person keeps its process, so it counts towards `max_agents` too.
        running = min(settings.max_turns, settings.max_agents)
        waiting = min(settings.max_waiting_turns, settings.max_agents - running)
        self._settings = dataclasses.replace(settings, max_turns=running, max_waiting_turns=waiting)
        self._dispatcher = Dispatcher(agent, self._settings, None, hosts=True)
        self._processes = ProcessPool(
            command, self._sandbox, self._dispatcher, self._settings, self._on_config
        )
        self._turns: dict[str, asyncio.Event] = {}
        self._sweeper = FolderSweeper(
            self._folders, self._processes, self._turns, removes_folders=settings.remove_folders
        )
        self._dispatcher.on_deleted = self._sweeper.on_deleted
        self._dispatcher.on_config, self._dispatcher.on_closing = (
            self._on_config,
            self._processes.give_up_requests,
        )
        metrics = self._dispatcher.metrics
        metrics.gauge("agents", "Agent processes that are running.").set_function(
            lambda: len(self._processes)
        )
        self._crashes = metrics.counter("agent_crashes", "Turns whose agent exited or could not start.")

    async def run(self) -> None:
        """Serve prompts until a signal asks the worker to stop, and then let running turns finish."""
        dispatcher = self._dispatcher
        try:
            await dispatcher.serve_until_signal(
                self._answer,
                offer=self._offer,
                folders=lambda: self._sweeper.sweep(dispatcher.work),
                deletions=lambda: self._sweeper.follow_deletions(dispatcher.work),
                sandbox=self._describe_sandbox,
            )
        finally:
            await self._processes.close()

    async def _offer(self) -> None:
        self._dispatcher.announce(await probe(self._processes, self._folders))

    async def _describe_sandbox(self) -> None:
        if self._sandbox:
            self._sandbox.describe()
            await warn_if_open(self._settings)
        else:
            logger.warning(
                "Agents are not confined: they can read each other's files and the worker's secrets"
            )

    def _on_config(self, session: str) -> None:
        """A client or the agent has changed an option."""
        if pooled := self._processes.get(session):
            pooled.config_has_changed = True
            self._sync_config_soon(session, pooled)

    def _sync_config_soon(self, session: str, pooled: PooledAgent) -> None:
        if pooled.config_has_changed and pooled.context and (not pooled.syncing or pooled.syncing.done()):
            pooled.syncing = asyncio.create_task(self._sync_config(session, pooled))

    async def _sync_config(self, session: str, pooled: PooledAgent) -> None:
        """Apply a changed config to the process. What fails here is tried again before the next prompt."""
        work = self._dispatcher.work
        while pooled.config_has_changed:
            pooled.config_has_changed = False
            try:
                if pooled.context == await work.agent_context(session):
                    await pooled.config_sync.apply(for_prompt=False)
            except TurnError as error:
                await pooled.agent.log.update(frames.notice(error.message, "config_refused"))
            except (RelayError, AgentFailure) as error:
                logger.warning("Cannot apply a config: %s", error, extra={"facts": {"session": session}})

    async def _answer(self, runner: TurnRunner) -> None:
        is_over = self._turns[runner.session] = asyncio.Event()
        try:
            await self._run_turn(runner)
        finally:
            is_over.set()
            if self._turns.get(runner.session) is is_over:
                del self._turns[runner.session]

    async def _run_turn(self, runner: TurnRunner) -> None:
        session = runner.turn.session
        self._processes.mark_busy(session)
        try:
            preparing = asyncio.create_task(self._prepare(runner))
            cancelled = asyncio.create_task(runner.turn.cancelled.wait())
            try:
                await asyncio.wait([preparing, cancelled], return_when=asyncio.FIRST_COMPLETED)
            finally:
                preparing.cancel()
                cancelled.cancel()
                await asyncio.wait([preparing])
            if preparing.cancelled():
                return await self._processes.stop(session)
            pooled, preface = preparing.result()
            await pooled.agent.prompt(
                runner, preface, functools.partial(self._discard_after_error, runner, pooled)
            )
        except PromptRejected:
            self._processes.mark_idle(session)
            raise
        except BaseException as error:
            # The process is stopped, since nobody is listening to it any more.
            await self._processes.stop(session)
            if not isinstance(error, AgentFailure):
                raise
            self._crashes.inc()
            logger.error("The agent failed: %s", error, extra={"facts": {"session": session}})
            await runner.turn.finish(failure("agent_error", "The agent stopped before the turn ended."))
        else:
            self._processes.mark_idle(session)

    async def _prepare(self, runner: TurnRunner) -> tuple[PooledAgent, list[dict[str, str]]]:
        """An agent that is ready for the prompt, and the blocks of history to put before the prompt."""
        session = runner.turn.session
        context = await runner.retry(runner.work.agent_context, session)
        missed = (
            await runner.read_earlier(
                runner.work.turns_between, session, context.turns[-1], runner.turn.id, HISTORY_TURNS
            )
            if context
            else None
        )
        had_folder = context is not None
        if missed is None:  # The agent knows another branch, or none.
            context = None
        pooled, is_fresh = self._processes.get(session), False
        # If the stored context differs from the process's, another worker has had the session meanwhile.
        if pooled and context and pooled.context == context and not pooled.must_stop.is_set():
            pooled.agent.check_supported(runner.prompt, self._servers)
        else:
            # These are read first, so that a turn which waits for the bucket has no process meanwhile.
            prompts = await _prompts(runner, context.turns) if context else []
            history = await runner.history(HISTORY_TURNS, HISTORY_CHARS, tools=True)
            with tracing.span("start the agent"):
                pooled, is_fresh = await self._start(runner, context, prompts, had_folder=had_folder)
        async with _in_time("take its options"):
            await runner.retry(lambda: pooled.config_sync.apply(for_prompt=True))
        context, preface = (None, await self._history_preface(runner, history)) if is_fresh else (context, [])
        # A turn is missed if, for example, it was interrupted while it waited for a worker.
        if context and missed:
            history = await runner.history(missed, HISTORY_CHARS, tools=True)
            preface = [messages.preface(history.messages, messages.MISSED)] if history.messages else []
            if history.is_cut or (missed == HISTORY_TURNS and history.has_earlier):
                await runner.notice_partial_history()
        given = list(context.turns) if context else []
        if given[-1:] == [runner.turn.id]:  # A lost worker's agent was given this prompt, and has it again.
            given.pop()
            runner.prompt, preface = [], [{"type": "text", "text": messages.GO_ON}]
        elif runner.progress.attempt > 1:
            preface += messages.unfinished_work((await runner.conversation(1)).turns[-1]["items"])
        # A context is recognised by its last few prompts. A run of slash commands must not push the other
        # prompts out, so only the last command of a run is kept.
        if (
            given
            and messages.is_command(runner.prompt)
            and all(map(messages.is_command, await _prompts(runner, given[-1:])))
        ):
            given.pop()
        pooled.context_before = context
        pooled.context = AgentContext(
            pooled.agent.id,
            [*given, runner.turn.id][-_PROMPTS_TO_RECOGNISE:],
            pooled.config_sync.initial_values,
        )
        await runner.retry(runner.work.set_agent_context, session, pooled.context)
        self._sync_config_soon(session, pooled)
        return pooled, preface

    async def _start(
        self, runner: TurnRunner, context: AgentContext | None, prompts: list[object], *, had_folder: bool
    ) -> tuple[PooledAgent, bool]:
        """Start a process. Also returns whether it had to create a new session, and could not load one."""
        session = runner.turn.session
        await self._processes.stop(session)
        try:
            workspace, is_new = await self._folders.prepare(runner)
        except OSError as error:
            raise AgentFailure(f"its folder cannot be made: {error}") from None
        if is_new and had_folder:
            await runner.turn.update(frames.notice(_FILES_LOST, "files_lost"))
        folder = workspace.folder
        async with _in_time("start"):
            pooled = await self._processes.start(session, workspace)
            pooled.agent.check_supported(runner.prompt, self._servers)
            if (
                context
                and prompts
                and await pooled.agent.load(context.agent_session, folder, self._servers, prompts)
            ):
                if context.usual and not pooled.agent.reported.options:
                    # The response to a load may leave the options out.
                    pooled.agent.reported.guess(await self._processes.initial_options())
                pooled.config_sync.initial_values = context.usual or options.current(
                    pooled.agent.reported.options
                )
                return pooled, False
            pooled = (
                await self._processes.start(session, workspace) if pooled.agent.reading.done() else pooled
            )
            await self._processes.new_session(pooled, folder, self._servers)
            return pooled, True

    async def _discard_after_error(self, runner: TurnRunner, pooled: PooledAgent) -> None:
        """Stop the process and restore the earlier context, after the agent has failed a prompt.

        Such an agent may have lost its session, and may not have kept that prompt.
        """
        pooled.must_stop.set()
        if pooled.context_before:
            await runner.retry(runner.work.set_agent_context, runner.turn.session, pooled.context_before)

    async def _history_preface(self, runner: TurnRunner, earlier: History) -> list[dict[str, str]]:
        """The earlier conversation for an agent that starts afresh. Readers get a notice of that."""
        if earlier.has_earlier or earlier.is_cut:
            await runner.notice_partial_history()
        if not earlier.messages:
            return []
        title = "The agent was started afresh, and was given the earlier conversation from the log."
        await runner.turn.update(frames.notice(title, "context_from_log"))
        return [messages.preface(earlier.messages)]


@contextlib.asynccontextmanager
async def _in_time(action: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(START_SECONDS):
            yield
    except TimeoutError:
        raise AgentFailure(f"it took over {START_SECONDS:g} s to {action}") from None


async def _prompts(runner: TurnRunner, turns: Sequence[int]) -> list[object]:
    """The prompt of each of those turns. The list is empty if any of the turns has been trimmed."""
    with contextlib.suppress(RelayError):
        return [
            (await runner.read_earlier(runner.work.prompt_of, runner.session, each)).get("prompt")
            for each in turns
        ]
    return []


def _with_absolute_paths(command: Sequence[str]) -> list[str]:
    """The command with absolute paths, so that `node agent.js` finds its file from a session's folder."""
    if (program := shutil.which(command[0])) is None:
        raise ValueError(f"cannot run {command[0]}: there is no such program, or it is not executable")
    files = [os.path.abspath(w) if set(w) & set("./") and os.path.isfile(w) else w for w in command[1:]]
    return [os.path.abspath(program), *files]


def _command_of(server: dict[str, Any]) -> list[str]:
    """That of an MCP server which the agent starts. It is empty for one that has a URL."""
    program = shutil.which(str(server.get("command", "")))
    return [program, *map(str, server.get("args") or [])] if program else []


def _mcp_servers(settings: Settings) -> list[dict[str, Any]]:
    text = read_file(settings, "mcp_servers") if settings.mcp_servers else "[]"
    try:
        return messages.parse_mcp_servers(text)
    except ValueError as error:
        raise ValueError(f"--mcp-servers: {settings.mcp_servers}: {error}") from None
