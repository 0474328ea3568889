"""What every kind of run ends with, and how its evidence is kept."""

import json
import shutil
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from chaos.checker import Finding


@dataclass(kw_only=True)
class Outcome:
    """Each kind of run adds its own evidence, and says which of its findings are `violations`."""

    findings: list[Finding] = field(default_factory=list)
    seconds: float = 0
    unfinished: str = ""
    """Why the run itself broke down, if it did. Nothing is then judged."""
    kept: Path | None = None

    @property
    def violations(self):
        raise NotImplementedError

    @property
    def has_failed(self):
        return bool(self.violations or self.unfinished)

    def keep(self, parent, processes, *files):
        """Write the evidence, each process's output and the files to a new folder under `parent`."""
        folder = Path(tempfile.mkdtemp(prefix="chaos-", dir=parent))
        for name, process in processes.items():
            shutil.copy(process.folder / "output", folder / f"{name}.log")
        for file in files:
            shutil.copy(file, folder)
        clock = {"unix_time_at_zero": time.time() - time.monotonic()}
        (folder / "evidence.json").write_text(json.dumps(clock | asdict(self)))
        self.kept = folder
