"""What a process has done with the archive, for its metrics."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class ArchiveStats:
    up: bool = False
    is_owner: bool = True
    backlog: int = 0
    backlog_seconds: float = 0
    moved: int = 0
    erased: int = 0
    reads: int = 0
    damaged: int = 0
    failures: Counter[str] = field(default_factory=lambda: Counter(read=0, move=0, sweep=0))
