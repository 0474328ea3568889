"""The only code that speaks Redis, or to a bucket. Other packages import only this module and `events`."""

from typing import Self

from relay.settings import Settings
from relay.store.archive.archive import Archive
from relay.store.archive.files import FileStore, no_such_file
from relay.store.bucket.cache import SegmentCache
from relay.store.bucket.client import Bucket, local_folder
from relay.store.bucket.contents import ReportProgress
from relay.store.bucket.file_layout import PART_BYTES, StoredFile
from relay.store.bucket.marker import Marker
from relay.store.bucket.stats import ArchiveStats
from relay.store.index.session_index import SessionIndex
from relay.store.install.install import Install
from relay.store.install.policy import PolicyRevision
from relay.store.install.rollbacks import RollbackDetector
from relay.store.jobs import DelayedJobs
from relay.store.lifecycle.outbox import ChangeObserver, EventOutbox
from relay.store.lifecycle.stream import LifecycleStream
from relay.store.lifecycle.webhooks import GiveUpCause, Webhook, WebhookQueue
from relay.store.log.memory import Budget, Reservation
from relay.store.log.migration import Migration
from relay.store.log.pager import Pager
from relay.store.log.paths import ALL_TURNS, Paths
from relay.store.log.refusals import refusal
from relay.store.log.session_log import LiveMessage, SessionLog
from relay.store.log.writing import IdempotencyKey, LogWriter
from relay.store.maintenance.admin import Admin, RetentionPreview
from relay.store.maintenance.doctor import Doctor
from relay.store.maintenance.rollout import Rollout
from relay.store.notices import Notices
from relay.store.portability.eraser import Eraser, ErasureStep
from relay.store.portability.loader import Loader, SessionLoad
from relay.store.portability.prefixes import Prefixes
from relay.store.queue.pools import for_each_pool
from relay.store.queue.scheduler import Scheduler
from relay.store.queue.work_queue import ANY_WORKER, PoolLoad, WorkQueue
from relay.store.quotas import Quotas
from relay.store.redis.address import embedded_folder, embedded_socket, embedded_url
from relay.store.redis.channels import Channels
from relay.store.redis.connections import Connections
from relay.store.redis.embedded import embedded_redis, has_anonymous_relay
from relay.store.redis.failures import Cause, RedisUnavailable
from relay.store.redis.in_sync import InSyncSet
from relay.store.redis.keys import Keys
from relay.store.redis.probe import Role, log_problems
from relay.store.search.session_search import SessionSearch
from relay.store.signing import UrlSigner
from relay.supervisor import Task

__all__ = [
    "ALL_TURNS",
    "ANY_WORKER",
    "PART_BYTES",
    "ArchiveStats",
    "Budget",
    "Cause",
    "ErasureStep",
    "FileStore",
    "GiveUpCause",
    "IdempotencyKey",
    "InSyncSet",
    "LiveMessage",
    "Pager",
    "Paths",
    "PolicyRevision",
    "PoolLoad",
    "RedisUnavailable",
    "ReportProgress",
    "Reservation",
    "RetentionPreview",
    "Role",
    "SessionLoad",
    "SessionLog",
    "Store",
    "StoredFile",
    "Webhook",
    "WebhookQueue",
    "embedded_folder",
    "embedded_redis",
    "embedded_socket",
    "embedded_url",
    "for_each_pool",
    "has_anonymous_relay",
    "no_such_file",
    "refusal",
]


class Store:
    """One process's access to Redis and the bucket. It connects when first used."""

    def __init__(
        self, settings: Settings, role: Role | None = None, audit: ChangeObserver | None = None
    ) -> None:
        """A process with a `role` runs `background_tasks`. `audit` is called with each change it makes."""
        self._settings, self._role = settings, role
        self._connections = connections = Connections(settings)
        self._keys = keys = Keys(settings.prefix, connections.address.database)
        self._channels = channels = Channels(connections)
        bucket = Bucket(settings)
        marker = Marker(connections, keys, bucket)
        self._cache = cache = SegmentCache(bucket, marker, settings.max_buffered_bytes // 2)
        self._install = install = Install(connections, keys, settings, has_url=bool(bucket.url))
        self._jobs = jobs = DelayedJobs(connections, keys, settings)

        self.lifecycle = LifecycleStream(connections, keys, settings)
        self.webhooks = WebhookQueue(connections, keys, self.lifecycle)
        self._outbox = outbox = EventOutbox(connections, keys, self.lifecycle, jobs, settings, audit)
        self._migration = migration = Migration(connections, keys, install, self.lifecycle)
        self.notices = notices = Notices(connections, keys)
        writer = LogWriter(
            connections, keys, install, outbox, migration, notices, settings, is_relay=role == "relay"
        )
        self.log = log = SessionLog(
            connections,
            keys,
            channels,
            install,
            writer,
            cache,
            jobs.archive,
            settings,
            folds_turns=bool(role),
        )
        self.index = SessionIndex(connections, keys, install, log, self.lifecycle, outbox)
        self.search = SessionSearch(self.index, log, settings)
        self.queue = WorkQueue(connections, keys, channels, notices, log, settings)
        self.archive = Archive(
            connections, keys, cache, install, jobs.archive, outbox, migration, log, settings
        )
        self.files = FileStore(connections, keys, bucket, marker, self.archive.ownership, jobs, log, settings)
        self.loader = Loader(writer, log, self.files, bucket, install, jobs.archive)
        self.prefixes = Prefixes(connections, keys, self.lifecycle)
        is_embedded = local_folder(settings) is not None
        self.eraser = Eraser(
            connections, keys, self.prefixes, install, self.archive.unrestored, is_embedded=is_embedded
        )
        self.signer = UrlSigner(connections, keys)
        self.quotas = Quotas(connections, keys, log, settings)
        self.admin = Admin(connections, keys, install, migration)

        self._rollout = Rollout(
            connections, keys, install, marker if bucket.url else None, migration, settings
        )
        self.doctor = Doctor(connections, keys, install, self.index, self.archive, self._rollout, settings)
        self._rollbacks = role and RollbackDetector(connections, keys, install, settings)
        if role == "relay":
            install.set_up = self._rollout.set_up

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def set_up(self) -> None:
        """For a replica: record the archive and the policy in Redis, unless Redis has them already."""
        await self._rollout.set_up()

    def background_tasks(self) -> dict[str, Task]:
        """The tasks, by name, that a replica or a worker runs for as long as it lives."""
        assert self._role and self._rollbacks
        role, archives = self._role, self._role == "relay" and bool(self.archive.url)
        tasks: dict[str, Task] = {
            "scheduler": Scheduler(
                self._jobs.sessions, self.log, self.queue, self._outbox, self._settings
            ).run,
            "rollbacks": self._rollbacks.run,
            "probe": lambda: log_problems(
                self._connections, self._keys, self._settings, role, archives=archives
            ),
        }
        if role == "worker":
            return tasks | {"archive": self.archive.report_if_unreadable}
        tasks |= {
            "rollout": self._rollout.run,
            "search": self.search.drop_unused_texts,
            "pruning": lambda: self._jobs.index.run({"prune": self.index.prune, "unlist": self.index.unlist}),
        }
        return tasks | self.archive.replica_tasks()

    async def disconnect(self) -> None:
        """Make every call fail at once."""
        await self._channels.close()
        await self._connections.close()

    async def close(self) -> None:
        await self.search.close()
        await self.log.conversations.close()
        await self._cache.close()
        await self._outbox.close()
        if self._rollbacks:
            await self._rollbacks.leave()
        await self._install.close()
        await self.disconnect()
