"""How long sessions are kept, and how many frames. No I/O.

A policy keeps its history. Each session and each manifest notes the version that it has seen, so the later
revisions can be applied to it at any time, and no manifest has to be written again.

A longer retention reaches every session. A shorter one reaches a session at its next append, unless the
operator has applied it to idle sessions too. `log/migration.lua` follows the same rule.
"""

import math

import msgspec

from relay.settings import Settings, milliseconds

DEFAULT_VERSION = 1
"""The version of a policy that nobody has set. Any other version is the time of the change, in ms."""


class PolicyRevision(msgspec.Struct, frozen=True, rename="camel"):
    version: int
    retention_ms: int | None = None
    """None keeps sessions forever."""
    max_frames: int | None = None
    reaches_idle: bool = False


class Expiry(msgspec.Struct, frozen=True):
    retention_ms: int | None
    at_ms: int | None


class Policy(msgspec.Struct, frozen=True):
    revisions: tuple[PolicyRevision, ...] = ()
    """Oldest first. There are none before a replica has run, and a session then keeps what it has."""

    @property
    def current(self) -> PolicyRevision:
        return self.revisions[-1] if self.revisions else PolicyRevision(0)

    def with_settings(self, settings: Settings, now_ms: int) -> "Policy":
        """The policy with a replica's settings applied. A value that the replica was not given stays."""
        current = self.current
        retention, most = current.retention_ms, current.max_frames
        if settings.retention is not None:
            retention = None if math.isinf(settings.retention) else milliseconds(settings.retention)
        if settings.max_frames is not None:
            most = None if math.isinf(settings.max_frames) else int(settings.max_frames)
        if not self.revisions and settings.retention is None and settings.max_frames is None:
            return Policy((PolicyRevision(DEFAULT_VERSION),))
        if self.revisions and (retention, most) == (current.retention_ms, current.max_frames):
            return self
        return self._then(PolicyRevision(now_ms, retention, most))

    def applied_to_idle(self, now_ms: int) -> "Policy":
        return self._then(msgspec.structs.replace(self.current, version=now_ms, reaches_idle=True))

    def after(self, earlier: "Policy") -> "Policy":
        """The bucket's `earlier` history, followed by the revisions set in a restored Redis since."""
        newer = [revision for revision in self.revisions if revision.version > earlier.current.version]
        return Policy((*earlier.revisions, *newer) or (PolicyRevision(DEFAULT_VERSION),))

    def expiry(self, seen: int, updated_ms: int, noted: Expiry) -> Expiry:
        """A session's expiry now, given the expiry that it `noted` at the policy's version `seen`."""
        for revision in self.revisions:
            ends = math.inf if noted.at_ms is None else noted.at_ms
            if revision.version <= seen or ends <= revision.version:  # What has expired stays so.
                continue
            at_ms = None if revision.retention_ms is None else updated_ms + revision.retention_ms
            if revision.reaches_idle or at_ms is None or at_ms > ends:
                noted = Expiry(revision.retention_ms, at_ms)
        return noted

    def _then(self, revision: PolicyRevision) -> "Policy":
        version = max(revision.version, self.current.version + 1)  # A new primary's clock may be slower.
        return Policy((*self.revisions, msgspec.structs.replace(revision, version=version)))
