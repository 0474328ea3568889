"""Which of a primary's Redis replicas a write must wait for. No I/O.

A failover may promote any replica that is in sync, so a write is safe only when all of those have it. The
rules are those of Kafka's in-sync replicas:

- A replica joins the set when it has caught up, as INFO or the answer to a WAIT shows.
- It leaves when the monitors (the Sentinels, or the Cluster's primaries) call it down, or after 15 seconds
  behind.
- It leaves only while a quorum of monitors still names this primary. To a primary that has been replaced, its
  successor looks just like a replica that has died.

Each process keeps its own set, from what the primary's INFO says. WAIT takes a number and no names, so only
the size of the set is used.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

MAX_LAG_SECONDS = 15.0
STALE_SECONDS = 3.0
"""After this long without news from the primary, replicas may have come and gone unseen."""
_ACK_SECONDS = 1.5  # A replica that nobody asks reports its offset once a second.
_REMEMBERED_SECONDS = 3600.0


class ReplicaStatus(NamedTuple):
    """A replica, as its primary sees it."""

    is_online: bool
    offset: int
    silent_seconds: float


class Primary(NamedTuple):
    """What INFO says of a primary's replication."""

    offset: int
    replicas: dict[str, ReplicaStatus]
    history: str = ""
    """Its replication id, which is new after a restart or a promotion."""
    previous_history: str = ""

    @classmethod
    def parse(cls, info: dict[str, str]) -> "Primary":
        replicas = {}
        for name, line in info.items():
            if name.removeprefix("slave").isdigit():
                facts = dict(pair.partition("=")[::2] for pair in line.split(","))
                link = ReplicaStatus(
                    facts.get("state") == "online", int(facts.get("offset", 0)), int(facts.get("lag", 0))
                )
                address = f"{facts.get('ip')}:{facts.get('port')}"
                # A backup by `redis-cli --rdb` has no port. Some hosted services show no address at all.
                if facts.get("port") == "0" and facts.get("ip") != "0.0.0.0":
                    continue
                # Replicas behind one gateway can show the same address.
                replicas[f"{address} {name}" if address in replicas else address] = link
        offset = int(info.get("master_repl_offset", 0))
        return cls(offset, replicas, info.get("master_replid", ""), info.get("master_replid2", ""))


class Monitors(NamedTuple):
    """What the Sentinels or the Cluster say of a primary. The defaults stand for a single address."""

    have_quorum: bool = True
    """Whether most of them name this primary, and none knows of a successor."""
    listed: int = 0
    """The number of the primary's replicas, whether up or down."""
    up: int | None = None
    """The number of replicas that the monitors do not call down."""
    following: int = 0
    """The number of replicas that are up, and known to have replicated this primary lately."""


@dataclass
class _Replica:
    target: int
    """The primary's offset at `since`. The replica is behind until it has that."""
    since: float
    seen_at: float
    is_member: bool = False
    is_behind: bool = False


class InSyncSet:
    def __init__(self, known: int = 0) -> None:
        self.known = known
        """The most replicas that the primary has had in the last hour."""
        self.observed_at = -math.inf
        self._known_at = math.inf
        self._history = ""
        self._replicas: dict[str, _Replica] = {}
        self._unseen, self._unseen_since = 0, 0.0
        """Replicas that only the monitors know. They may have been in sync a moment ago."""

    @property
    def size(self) -> int:
        """How many replicas a write waits for. That includes a newcomer, until it has had time to report."""
        newcomers = sum(
            not each.is_member and self.observed_at < each.seen_at + _ACK_SECONDS
            for each in self._replicas.values()
        )
        return len(self._members()) + max(newcomers, self._unseen)

    @property
    def caught_up(self) -> int:
        """How many replicas are known to be in sync."""
        return len(self._members())

    @property
    def is_changing(self) -> bool:
        """Whether a replica may be about to join or leave."""
        return len(self._members()) < self.known or self.is_in_doubt

    @property
    def is_in_doubt(self) -> bool:
        """Whether `judge` has anything to decide."""
        return bool(self._unseen or self._lagging())

    def is_stale(self, now: float) -> bool:
        return now > self.observed_at + STALE_SECONDS

    def start(self, now: float, primary: Primary, monitors: Monitors) -> None:
        """Take the first report, or the first after a break. Any replica that may be in sync counts."""
        self._notice_new_history(now, primary)
        for member in self._members().values():
            member.since, member.target = now, primary.offset  # Time that was not watched does not count.
        for name, link in primary.replicas.items():
            has_reported = link.offset > 0 or primary.offset == 0
            if link.is_online and has_reported and link.silent_seconds < MAX_LAG_SECONDS:
                self._replicas[name] = _Replica(primary.offset, now, now, is_member=True)
        self.observe(now, primary)
        accounted_for = len(primary.replicas.keys() | self._members().keys())
        self._unseen, self._unseen_since = max(0, _expected(monitors) - accounted_for), now
        self._remember(now, monitors.listed)

    def observe(self, now: float, primary: Primary) -> None:
        self._notice_new_history(now, primary)
        online = {name: link for name, link in primary.replicas.items() if link.is_online}
        for name in online.keys() - self._replicas.keys():
            self._replicas[name] = _Replica(primary.offset, now, now)
        for name, replica in list(self._replicas.items()):
            replica.is_behind = name not in online or online[name].offset < replica.target
            if name not in online and not replica.is_member:
                del self._replicas[name]
            elif not replica.is_behind:
                if not replica.is_member and now < replica.since + STALE_SECONDS:
                    self._admit(replica)
                replica.since, replica.target = now, primary.offset
        self.observed_at = now
        self._remember(now, len(primary.replicas))

    def note_confirmed(self, now: float, count: int) -> None:
        """`count` replicas have a recent write. If that is all of them, the newcomers have caught up.

        Without this, a newcomer that is promoted before the next INFO would be forgotten at once.
        """
        if count >= len(self._replicas):
            for replica in self._replicas.values():
                if not replica.is_member:
                    replica.since = now
                    self._admit(replica)

    def judge(self, monitors: Monitors) -> None:
        """Let go of the replicas that are down, or too far behind."""
        if not monitors.have_quorum:
            return
        for name, replica in sorted(self._lagging().items(), key=lambda pair: pair[1].since):
            is_down = monitors.up is not None and len(self._members()) > monitors.up
            if is_down or self.observed_at >= replica.since + MAX_LAG_SECONDS:
                self._replicas[name].is_member = False
        if self.observed_at >= self._unseen_since + MAX_LAG_SECONDS:
            self._unseen = 0
        self._unseen = min(self._unseen, max(0, _expected(monitors) - len(self._members())))

    def _admit(self, replica: _Replica) -> None:
        replica.is_member, self._unseen = True, max(0, self._unseen - 1)

    def _members(self) -> dict[str, _Replica]:
        return {name: each for name, each in self._replicas.items() if each.is_member}

    def _lagging(self) -> dict[str, _Replica]:
        return {
            name: each
            for name, each in self._members().items()
            if each.is_behind and self.observed_at >= each.since + _ACK_SECONDS
        }

    def _notice_new_history(self, now: float, primary: Primary) -> None:
        if self._history and self._history != primary.history:
            # A primary that has restarted counts from 0 again, so its old offsets are no measure of lag.
            for replica in self._replicas.values():
                replica.since, replica.target = now, primary.offset
            # Behind a single address, a member may have become the primary. It is then no longer waited for.
            if self._history == primary.previous_history:
                for name in sorted(self._members().keys() - primary.replicas.keys())[:1]:
                    del self._replicas[name]
        self._history = primary.history

    def _remember(self, now: float, count: int) -> None:
        self._known_at = min(self._known_at, now)
        if count >= self.known or now > self._known_at + _REMEMBERED_SECONDS:
            self.known, self._known_at = count, now


def _expected(monitors: Monitors) -> int:
    """During a failover, the replica that has stopped following may be the new primary."""
    return monitors.following if monitors.have_quorum else monitors.up or 0
