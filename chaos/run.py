"""One run on one topology: start the load, inject the faults, let all settle, and judge."""

import asyncio
import contextlib
import random
import signal
import time
import traceback
from dataclasses import dataclass, field

import aiohttp

from chaos import archive, checker, faults, webhooks
from chaos.checker import Finding
from chaos.clients import Client
from chaos.deletes import Deleter
from chaos.deployment import Deployment
from chaos.evidence import Delete, Session, Webhook, offset_of
from chaos.outcome import Outcome
from chaos.pages import CLIENTS, open_pages
from chaos.readers import SILENCE_SECONDS, DataWorks, Native
from chaos.tokens import BRIEF, LASTING, Token
from tests.harness.processes import Stack
from tests.harness.waiting import PATIENCE


@dataclass
class Options:
    topology: str
    seed: int
    frames: int = 100_000
    faults: int = 100
    only: tuple[str, ...] = ()
    two_nodes: bool = False
    """Whether Redis's faults are those that may lose acknowledged writes."""
    redis_replicas: int = 1
    """For each primary, under Sentinel or in a Cluster."""
    archive: bool = True
    pages: bool = True
    """Whether `useChat` and AG-UI clients read and prompt too. They need Node."""
    webhooks: bool = True
    """Whether the replicas post webhooks, to a receiver that fails at times."""
    sessions: int = 4
    """For each kind of writer."""
    rate: float = 700
    """Frames a second, while nothing is broken."""

    def plan(self):
        return faults.plan(self.seed, self.topology, self.faults, self.only, self.archive, self.two_nodes)


@dataclass
class Result(Outcome):
    sessions: list[Session] = field(default_factory=list)
    deletes: list[Delete] = field(default_factory=list)
    webhooks: list[Webhook] = field(default_factory=list)
    stranded: dict[str, int] = field(default_factory=dict)
    """On a Cluster, how many of each session's changes never reached the lifecycle stream."""
    injected: list[tuple[str, float, float]] = field(default_factory=list)
    recoveries: list[float] = field(default_factory=list)
    """For each reader of each replica that was killed alone, the seconds until it was live again."""
    expiries: dict[str, int] = field(default_factory=dict)
    """For each dialect, the streams that ended because their token had expired."""
    archived: int = 0
    cut_moves: int = 0
    """Those in which a fault came between the upload and the trim."""

    @property
    def violations(self):
        return [finding for finding in self.findings if finding.kind in checker.VIOLATIONS]


async def run(options, say=lambda line: None, keep_in=None):
    """After a violation, the evidence and every process's output are kept in a new folder."""
    started = time.monotonic()
    with Stack() as stack:
        site = Deployment(stack, options)
        await site.start()
        timeout = aiohttp.ClientTimeout(total=None, sock_read=SILENCE_SECONDS)
        connector = aiohttp.TCPConnector(limit=0)
        async with (
            site.network,
            site.receiver,
            aiohttp.ClientSession(site.network.url, timeout=timeout, connector=connector) as http,
            open_pages(site, stack.folder()) if options.pages else contextlib.nullcontext() as pages,
        ):
            result = await _Run(site, http, pages, options, say).through()
        if not result.unfinished:
            for session in result.sessions:
                result.findings += checker.check(session)
            result.findings += checker.check_deletes(result.deletes, site.rollbacks)
        if options.webhooks and not result.unfinished:
            evidence = (result.webhooks, result.sessions, result.deletes, site.rollbacks, result.stranded)
            result.findings += webhooks.check(*evidence, time.time() - time.monotonic())
        if result.has_failed:
            result.keep(keep_in, site.processes())
    result.seconds = time.monotonic() - started
    return result


class _Run:
    def __init__(self, site, http, pages, options, say):
        self._pages = pages
        self._site, self._http, self._options, self._say = site, http, options, say
        self._result = Result(list(site.sessions.values()))
        self._stopping = asyncio.Event()
        self._deleter = Deleter(http, self._result.deletes, self._rng("deleter"), self._stopping)
        self._readers, self._reading, self._writing = [], [], []
        self._timed = []
        """Readers whose tokens last, so that only a fault makes them reconnect."""

    async def through(self):
        site, options = self._site, self._options
        rounds = options.plan()
        try:
            await self._start()
            for number, planned in enumerate(rounds, 1):
                # The frames are spread over the faults, however fast the machine is.
                if not await self._reach(options.frames * number // (len(rounds) + 1)):
                    break
                await self._wait_for_redis_replicas()
                self._say(f"{self._acknowledged():7} frames: {', '.join(fault.name for fault in planned)}")
                rollbacks = len(site.rollbacks)
                await self._round(planned)
                if site.archive and len(site.rollbacks) > rollbacks:
                    # A Redis that has lost seconds of writes counts as an old backup until then.
                    await self._operate("adopt")
                if site.archive:  # far sooner than as shipped, but later than any rollback reaches
                    archive.hasten_sweep(site.redis.primary("*"), age=30)
            else:
                await self._reach(options.frames)
            await self._wait_for_redis_replicas()
            await self._settle()
        except Exception:
            self._result.unfinished = traceback.format_exc()
        finally:
            for task in self._reading + self._writing:
                task.cancel()
            outcomes = await asyncio.gather(*self._reading, *self._writing, return_exceptions=True)
        for dialect in (Native, DataWorks):
            expiries = sum(reader.expiries for reader in self._readers if isinstance(reader, dialect))
            self._result.expiries[dialect.__name__] = expiries
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                self._fail("a client", repr(outcome))
        for name, process in site.processes().items():
            if "Traceback" in process.output():
                self._fail(name, "its output has a traceback")
        return self._result

    async def _start(self):
        site = self._site
        for name in site.sessions:
            self._timed.append(self._read(name, "native-1", Native, LASTING))
            self._read(name, "native-2", Native)
            self._read(name, "dataworks", DataWorks)
            self._read(name, "napping", self._rng(name).choice([Native, DataWorks]), naps=True)
        await site.start_agents()
        for name, session in site.sessions.items():
            client = Client(self._http, session, self._rng(name), self._stopping)
            if name in site.names("plain"):
                self._writing.append(asyncio.create_task(client.write_turns(site.rate)))
            elif name in site.names("prompted"):
                visits = [
                    self._pages.keep_visiting(kind, session, self._rng(f"{name} {kind}"), self._stopping)
                    for kind in (CLIENTS if self._pages else ())
                ]
                self._writing.append(asyncio.create_task(client.talk(*visits)))
        self._writing.append(asyncio.create_task(self._deleter.run()))
        if self._options.webhooks:
            failing = site.receiver.keep_failing(self._rng("receiver"), self._stopping)
            self._writing.append(asyncio.create_task(failing))

    def _read(self, name, kind, dialect, seconds=BRIEF, **options):
        rng = self._rng(f"{name} {kind}")
        reader = dialect(self._http, name, rng, Token("read", name, rng, seconds), **options)
        self._site.sessions[name].histories[kind] = reader.history
        if dialect is DataWorks:
            self._site.sessions[name].dataworks.append(kind)
        self._readers.append(reader)
        self._reading.append(asyncio.create_task(reader.follow()))
        return reader

    async def _wait_for_redis_replicas(self):
        """One node at a time: a fault that came sooner would be the second of two."""
        await asyncio.to_thread(self._site.redis.replicate_all)
        if not await _until(self._site.waits_for_every_redis_replica, PATIENCE / 3):
            self._fail("a replica", "it does not report all of Redis's replicas as in sync")

    async def _operate(self, command):
        """What the relay's log tells an operator to do."""
        done = await asyncio.to_thread(self._site.run_archive_command, command)
        if done.returncode:
            self._fail(f"relay archive {command}", done.stdout + done.stderr)

    async def _round(self, planned):
        if [fault.name for fault in planned] != ["kill_replica"]:
            outcomes = await asyncio.gather(*map(self._inject, planned), return_exceptions=True)
            for outcome in filter(None, outcomes):
                raise outcome
            return
        timed = self._timed
        # A stream that an earlier fault has stalled still counts as live, until its reader gives up on it.
        since = time.monotonic()
        await _until(lambda: all(reader.live and reader.heard_at > since for reader in timed))
        killed_at = time.monotonic()
        await self._inject(planned[0])
        await _until(lambda: all(reader.live for reader in timed))
        now = time.monotonic()
        self._result.recoveries += [
            (reader.live_at if reader.live else now) - killed_at
            for reader in timed
            if reader.live_at > killed_at or not reader.live
        ]

    async def _inject(self, fault):
        await asyncio.sleep(fault.delay)
        start = time.monotonic()
        await asyncio.to_thread(faults.inject, fault, self._site)
        self._result.injected.append((fault.name, start, time.monotonic()))

    async def _reach(self, frames):
        while (count := self._acknowledged()) < frames:
            if not await _until(lambda: self._acknowledged() > count):
                return self._fail("the writers", f"nothing was acknowledged for {PATIENCE:g} s")
        return True

    def _acknowledged(self):
        for agent in self._site.agents:
            agent.collect(self._site.sessions)
        return acknowledged(self._result.sessions)

    async def _settle(self):
        """With nothing broken any more, every turn must end and every reader must get to the tail."""
        site = self._site
        self._stopping.set()
        if not await _until(lambda: all(task.done() for task in self._writing), 3 * PATIENCE):
            self._fail("a client", "its last write was never acknowledged, or its queue never ran")
        for agent in site.agents:
            agent.send_signal(signal.SIGTERM)
        await _until(lambda: all(agent.popen.poll() is not None for agent in site.agents))
        for number, agent in enumerate(site.agents, 1):
            if agent.popen.poll() != 0:
                self._fail(f"agent-{number}", f"it did not exit with 0, but {agent.popen.poll()}")
        for reader in self._readers:
            reader.naps = False
        for name in site.sessions:
            self._read(name, "late-native", Native)
            self._read(name, "late-dataworks", DataWorks)
        await _until(self._is_quiet)
        self._acknowledged()
        if site.archive:
            await self._settle_archive()
        for name, session in site.sessions.items():
            session.add_entries(site.entries(name))
        await self._deleter.find_remains(site)
        if self._options.webhooks:
            await self._settle_webhooks()

    async def _settle_webhooks(self):
        """Every change must reach the lifecycle stream, and from there the queue, and that must empty."""
        site, shared = self._site, self._site.redis.primary("*")
        names = [*site.sessions, *(each.session for each in self._result.deletes)]
        await _until(lambda: not any(map(site.unpublished, names)), PATIENCE / 2)
        if self._options.topology == "cluster":
            self._result.stranded = {name: count for name in names if (count := site.unpublished(name))}
        [(last, _)] = shared.call("XREVRANGE", "relay:{*}:lifecycle", "+", "-", "COUNT", 1)

        def is_done():
            position = shared.call("HGET", "relay:{*}:consumers", "webhooks").split()[0]
            return offset_of(position) >= offset_of(last) and not shared.call("XLEN", webhooks.QUEUE)

        if not await _until(is_done, 3 * PATIENCE):
            self._fail("the webhooks", "their backlog never emptied")
        self._result.webhooks = site.receiver.evidence()

    async def _settle_archive(self):
        """All must move, the sweep must find every stray, and a reader must get it all from the bucket."""
        site, shared = self._site, self._site.redis.primary("*")
        if site.rollbacks:  # Only the bucket may know of a session that was made just before one.
            await self._operate("restore")

        def is_done():
            archive.hasten_sweep(shared, age=0)
            jobs = [
                each for each in shared.call("ZRANGE", archive.JOBS, 0, -1) if not each.startswith(b"expire")
            ]
            return not jobs and not any(map(site.entries, site.sessions))

        if not await _until(is_done, 2 * PATIENCE):
            self._fail("the archive", "its jobs were never done")
        for name, session in site.sessions.items():
            frames = list(site.archive.frames(site.redis.primary(name), name))
            session.add_frames(frames)
            self._result.archived += len(frames)
            self._read(name, "archived", Native)
        await _until(self._is_quiet)
        checked = await asyncio.to_thread(site.run_archive_command, "check", "--deep")
        lines = checked.stdout.splitlines()
        asides = [line for line in lines if line.startswith("aside:")]
        others = [line for line in lines if line not in asides] or [checked.stderr]
        for line in asides:
            self._result.findings.append(
                Finding("aside" if site.rollbacks else "archive", "the bucket", line)
            )
        for line in others if checked.returncode else ():
            self._result.findings.append(Finding("archive", "the bucket", line))
        self._result.cut_moves = site.cut_moves

    def _is_quiet(self):
        tails = {}
        for name in self._site.sessions:
            state = self._site.redis.primary(name).call("HMGET", f"relay:{{{name}}}:state", "tail", "turn")
            tails[name], turn = (int(each or 0) for each in state)
            if turn > 0:
                return False
        return all(reader.cursor == tails[reader.session] for reader in self._readers)

    def _rng(self, name):
        return random.Random(f"{self._options.seed} {name}")

    def _fail(self, where, detail):
        self._result.findings.append(Finding("failure", where, detail))


def acknowledged(sessions):
    return sum(len(write.labels) for session in sessions for write in session.writes if write.acknowledged_at)


async def _until(condition, seconds=PATIENCE):
    """Whether it came true in time."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition():
                await asyncio.sleep(0.1)
            return True
    return False
