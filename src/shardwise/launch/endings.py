"""How each rank ended, and which ending caused the others."""

import json
import os
import signal
import time
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Ending:
    status: int
    """Negative for a signal."""
    text: str = ""
    follows: bool = False
    """It only says that another rank has gone."""
    when: float = field(default_factory=time.time)

    def write(self, folder: Path) -> None:
        draft = folder / f"{os.getpid()}.draft"
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(draft.with_suffix(".json"))

    @staticmethod
    def read(folder: Path, pid: int) -> "Ending | None":
        """None if the process is still at work, or died without a word."""
        path = folder / f"{pid}.json"
        return Ending(**json.loads(path.read_text())) if path.exists() else None

    def describe(self, rank: int) -> str:
        if self.text:
            return f"rank {rank} failed:\n{self.text.rstrip()}"
        if self.status > 0:
            return f"rank {rank} exited with status {self.status}"
        hint = ", as happens when memory runs out" if self.status == -signal.SIGKILL else ""
        return f"rank {rank} was killed by signal {-self.status} ({signal.strsignal(-self.status)}){hint}"


def note_start(folder: Path) -> None:
    (folder / f"{os.getpid()}-{os.environ['RANK']}.started").touch()


def started(folder: Path) -> dict[int, int]:
    """The ranks of this attempt by process id, even those that died too soon to be seen."""
    return {int(pid): int(rank) for pid, rank in (path.stem.split("-") for path in folder.glob("*.started"))}


def forget_all(folder: Path) -> None:
    for path in [*folder.glob("*.started"), *folder.glob("*.json")]:
        path.unlink()


def first_cause(
    failed: Mapping[int, tuple[int, int]], folder: Path, killed_by_us: Collection[int]
) -> tuple[int, Ending]:
    """`failed` gives each rank's process id and exit status, in the order that torchrun noticed them."""
    suspects = []
    for place, (rank, (pid, status)) in enumerate(failed.items()):
        ending = Ending.read(folder, pid)
        if ending and ending.status:
            suspects.append((0 if ending.text and not ending.follows else 2, ending.when, rank, ending))
        elif status < 0 and status != -signal.SIGTERM and pid not in killed_by_us:
            suspects.append((1, place, rank, Ending(status)))
        elif place == 0:  # later ones may have been stopped by torchrun
            suspects.append((2, 0, rank, Ending(status)))
    return min(suspects, key=lambda suspect: suspect[:3])[2:]
