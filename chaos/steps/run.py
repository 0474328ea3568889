"""One run: answer each prompt with no faults, then many times with faults, and compare."""

import asyncio
import contextlib
import random
import signal
import time
import traceback
from dataclasses import dataclass, field

import aiohttp

from chaos.checker import Finding
from chaos.deployment import TOPOLOGIES
from chaos.outcome import Outcome
from chaos.steps import checker
from chaos.steps.clients import Chat, open_live_reader
from chaos.steps.evidence import Fault, Turn, calls_in
from chaos.steps.faults import KINDS, LEASE, Worker
from tests.harness import credentials
from tests.harness.processes import Relay, Stack

_CHATS_AT_ONCE, _TURNS_OF_A_CHAT, _TURNS_OF_A_PROMPT = 40, 5, 10
_LEAST_SHARE_HIT = 0.1


@dataclass
class Options:
    topology: str
    seed: int
    turns: int = 1000
    redis_replicas: int = 1
    live: bool = True
    """Whether the JavaScript client follows each session too. It needs Node."""
    only: tuple[str, ...] = KINDS


@dataclass
class Result(Outcome):
    undisturbed: list[Turn] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)

    @property
    def violations(self):
        return [finding for finding in self.findings if finding.kind in checker.VIOLATIONS]

    @property
    def hit(self):
        return [turn for turn in self.turns if checker.faults_met(turn, self.faults)]


async def run(options, say=lambda line: None, keep_in=None):
    """After a violation, the evidence and every process's output are kept in a new folder."""
    started = time.monotonic()
    with Stack() as stack:
        site = _Run(stack, options, say)
        try:
            await site.through()
        except Exception:
            site.result.unfinished = traceback.format_exc()
        else:
            site.judge()
        if site.result.has_failed:
            site.keep(keep_in)
    site.result.seconds = time.monotonic() - started
    return site.result


class _Run:
    def __init__(self, stack, options, say):
        self._stack, self._options, self._say = stack, options, say
        self._journal = stack.folder() / "journal"
        self._journal.touch()
        self._processes, self._workers, self._chats = {}, [], []
        self.result = Result()

    async def through(self):
        options, result, replica = self._options, self.result, await self._start()
        count = max(1, options.turns // _TURNS_OF_A_PROMPT)
        prompts = [f"plan {options.seed}.{number}" for number in range(count)]
        async with (
            aiohttp.ClientSession(
                replica.url, headers=credentials.bearer(ttl=86_400), connector=aiohttp.TCPConnector(limit=0)
            ) as self._http,
            open_live_reader(replica, self._stack.folder())
            if options.live
            else contextlib.nullcontext() as self._reader,
        ):
            result.undisturbed = await self._talk("undisturbed", prompts, turns_of_a_chat=1)
            done = asyncio.Event()
            async with asyncio.TaskGroup() as group:
                for number, worker in enumerate(self._workers):
                    rng = random.Random(f"{options.seed} {number}")
                    group.create_task(worker.suffer(options.only, rng, done))
                repeated = [prompts[number % count] for number in range(options.turns)]
                result.turns = await self._talk("disturbed", repeated, _TURNS_OF_A_CHAT)
                done.set()
            # The workers go first, so that the log has whatever a late one might add.
            await asyncio.gather(*(worker.end(signal.SIGTERM) for worker in self._workers))
            for chat in self._chats:
                await chat.collect()
            if self._reader:
                await self._reader.collect()

    async def _start(self):
        stack, options = self._stack, self._options
        redis = await asyncio.to_thread(TOPOLOGIES[options.topology], stack, options.redis_replicas)
        replica = Relay(stack.folder(), redis=redis.url, lease=LEASE, jwt_secret=credentials.SECRET)
        stack.callback(replica.http.close)
        self._processes["replica"] = await asyncio.to_thread(stack.add, replica)
        for number, (transport, url) in enumerate([("Redis", redis.url), ("HTTP", replica.url)] * 2, 1):
            self._workers.append(Worker(stack.folder(), self._journal, transport, url))
            self._processes[f"worker-{number}"] = self._workers[-1]
        await asyncio.gather(*(asyncio.to_thread(stack.add, worker) for worker in self._workers))
        return replica

    async def _talk(self, name, prompts, turns_of_a_chat):
        chats, slots = [], asyncio.Semaphore(_CHATS_AT_ONCE)

        async def talk(first):
            async with slots:
                if first % 100 == 0:
                    self._say(f"{first:7} of {len(prompts)} {name} turns")
                chats.append(chat := Chat(self._http, f"{name}-{first}"))
                await chat.create()
                if self._reader:
                    self._reader.follow(chat)
                for prompt in prompts[first : first + turns_of_a_chat]:
                    if not await chat.ask(prompt):
                        break

        async with asyncio.TaskGroup() as group:
            for first in range(0, len(prompts), turns_of_a_chat):
                group.create_task(talk(first))
        self._chats += chats
        return [turn for chat in chats for turn in chat.turns]

    def judge(self):
        result, calls = self.result, calls_in(self._journal.read_text())
        result.faults = [fault for worker in self._workers for fault in worker.faults]
        undisturbed = {turn.prompt: turn for turn in result.undisturbed}
        for turn in result.undisturbed + result.turns:
            turn.calls = calls.get((turn.session, turn.id), [])
            result.findings += checker.check(turn, undisturbed[turn.prompt])
        if any(call.attempt > 1 for turn in result.undisturbed for call in turn.calls):
            self._fail("the undisturbed run", "a turn lost its worker")
        if len(result.hit) < _LEAST_SHARE_HIT * len(result.turns):
            self._fail("the run", f"only {len(result.hit)} turns met a fault")
        for name, process in self._processes.items():
            if "Traceback" in process.output():
                self._fail(name, "its output has a traceback")
            if process in self._workers and any(process.exit_codes):
                self._fail(name, f"after SIGTERM it exited with {process.exit_codes}")

    def keep(self, parent):
        self.result.keep(parent, self._processes, self._journal)

    def _fail(self, where, detail):
        self.result.findings.append(Finding("failure", where, detail))
