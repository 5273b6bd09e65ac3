"""A checkpoint as loading and export see it, whoever wrote it: tensors by name and true shape, read in ranges."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from shardwise.errors import CheckpointError

_CONVERTED_AT_ONCE = 1 << 20


class Piece(Protocol):
    """A run of a tensor's elements, in row-major order."""

    start: int
    stop: int

    def absence(self) -> CheckpointError | None:
        """Why it cannot be had on this machine, if so."""

    def check(self) -> None: ...

    def read_into(self, target: torch.Tensor, first: int) -> None:
        """Fill a dense CPU tensor of the stored dtype, from this piece's element `first` on."""


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: Sequence[Piece]
    """They may overlap, where several machines each keep a copy."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def check(self, start: int = 0, count: int | None = None) -> None:
        for piece, _, _ in self._cover(start, self.numel if count is None else start + count):
            piece.check()

    def read_into(self, target: torch.Tensor, start: int = 0) -> None:
        """Fill a contiguous tensor, of any dtype and device, with the elements from `start` on."""
        flat = target.detach().view(-1)
        for piece, first, stop in self._cover(start, start + flat.numel()):
            piece.check()
            part, offset = flat[first - start : stop - start], first - piece.start
            if part.dtype == self.dtype and part.device.type == "cpu":
                piece.read_into(part, offset)
                continue
            for chunk in part.split(_CONVERTED_AT_ONCE):
                stored = torch.empty(chunk.shape, dtype=self.dtype, device="cpu")
                piece.read_into(stored, offset)
                chunk.copy_(stored)
                offset += chunk.numel()

    def read(self) -> torch.Tensor:
        self.check()  # before the allocation, which a wrong shape could make huge
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read_into(whole)
        return whole

    def _cover(self, start: int, stop: int) -> Iterator[tuple[Piece, int, int]]:
        while start < stop:
            holders = [piece for piece in self.pieces if piece.start <= start < piece.stop]
            if not holders:
                raise CheckpointError(f"the checkpoint lacks element {start} of {self.name}")
            piece = next((piece for piece in holders if not piece.absence()), holders[0])
            if absence := piece.absence():
                raise absence
            yield piece, start, min(piece.stop, stop)
            start = piece.stop


@dataclass(frozen=True)
class Member:
    """One entry of a live optimizer's groups. A checkpoint that numbers its parameters is named from these."""

    name: str
    shape: tuple[int, ...]
    trained: bool


class StoredOptimizer(Protocol):
    classes: Sequence[str]
    """Its class and that one's bases, if they are known."""
    groups: Sequence[Sequence[str]]
    options: Sequence[Mapping[str, Any]]

    def state_of(self, name: str) -> dict[str, Any]:
        """What has one value per element of the parameter is a `StoredTensor`. The rest is read already."""


class Checkpoint(Protocol):
    path: Path
    """Its main file."""
    writer: str
    saved_at: str | None
    ranks: int
    stage: int | None
    step: int | None
    weights: dict[str, StoredTensor]
    """Parameters, trained ones as their masters, and rank 0's buffers."""
    kinds: Mapping[str, str]
    """Each of `weights` is "trained", "frozen" or "buffer"."""
    ties: dict[str, str]
    """From a further name of a tensor to its name in `weights`."""
    checks_pieces: bool
    """Reading a tensor verifies it. If not, `check_file` has to."""
    excluded: Sequence[str]
    """Frozen parameters that were left out on purpose."""
    gradients: dict[str, StoredTensor]
    """Those of an accumulation window that was not full."""

    def optimizer(self, training: Sequence[Sequence[Member]], rank: int) -> StoredOptimizer | None: ...

    def record(self, name: str, rank: int) -> Any:
        """A value other than weights and optimizer state, as this rank saved it. None if there is none."""

    def is_uniform(self, name: str) -> bool:
        """All ranks saved the same value of this record."""

    def contents(self) -> list[str]:
        """What it holds besides weights, in words."""

    def files(self) -> list[Path]: ...

    def check_file(self, path: Path, *, contents: bool = True) -> None:
        """Without `contents`, only what can be told without reading it through."""


def inside(folder: Path, name: str) -> Path:
    """The path of a file or folder that the checkpoint itself names."""
    path = folder / name
    if not path.resolve().is_relative_to(folder.resolve()):
        raise CheckpointError(f"{path} leads out of {folder}, and is not followed; copy what it links to into place")
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise CheckpointError(f"{path} is not an ordinary file")
    return path


def some_of(names: Sequence[str], shown: int = 5) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
