"""A checkpoint as loading and export see it, whoever wrote it: tensors by name and true shape, read in ranges."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from shardwise.checkpoint.regions import Box, Overlap, Region, span
from shardwise.errors import CheckpointError

_CONVERTED_AT_ONCE = 1 << 20


class Piece(Protocol):
    """A run of a box's elements, in row-major order."""

    start: int
    stop: int

    def absence(self) -> CheckpointError | None:
        """Why it cannot be had on this machine, if so."""

    def check(self) -> None:
        """Raises if it is absent or damaged."""

    def read_into(self, target: torch.Tensor, first: int) -> None:
        """Fill a dense CPU tensor of the stored dtype, from this piece's element `first` on."""


class Pieces(Protocol):
    """Those of one box. They may overlap, where several machines or pipeline stages each keep a copy."""

    def __iter__(self) -> Iterator[Piece]: ...

    def at(self, element: int) -> Iterator[Piece]: ...


class ListedPieces(list[Piece]):
    def at(self, element: int) -> Iterator[Piece]:
        return (piece for piece in self if piece.start <= element < piece.stop)


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    boxes: Mapping[Box | None, Pieces]
    """None stands for the whole tensor."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def locate(self, region: Region | None = None) -> Iterator[Piece]:
        """The pieces that `read_into` reads from."""
        for pieces, overlap in self._overlaps(region):
            stop = overlap.in_box + span(overlap.shape, overlap.box_strides)
            yield from (piece for piece, _, _ in self._cover(pieces, overlap.in_box, stop))

    def check(self, region: Region | None = None) -> None:
        for piece in self.locate(region):
            piece.check()

    def read_into(self, target: torch.Tensor, region: Region | None = None) -> None:
        """Fill a contiguous tensor, of any dtype and device, with a region. The default is the whole tensor."""
        flat = target.detach().view(-1)
        for pieces, overlap in self._overlaps(region):
            block = flat.as_strided(overlap.shape, overlap.region_strides, flat.storage_offset() + overlap.in_region)
            self._read_block(pieces, block, overlap.in_box, overlap.box_strides)

    def read(self) -> torch.Tensor:
        self.check()  # before the allocation, which a wrong shape could make huge
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read_into(whole)
        return whole

    def _overlaps(self, region: Region | None) -> Iterator[tuple[Pieces, Overlap]]:
        region = region or Region.whole(self.shape)
        if region.shape != self.shape:
            raise CheckpointError(f"{self.name} is {list(self.shape)} there and {list(region.shape)} here")
        if region.box not in self.boxes:
            yield from ((pieces, overlap) for box, pieces in self.boxes.items() for overlap in region.overlaps(box))
        elif count := region.stop - region.start:
            yield self.boxes[region.box], Overlap((count,), 0, (1,), region.start, (1,))

    def _read_block(self, pieces: Pieces, block: torch.Tensor, first: int, strides: tuple[int, ...]) -> None:
        """What lies between a block's rows is read too, which is much faster than a read for each row."""
        covered = span(tuple(block.shape), strides)
        if covered == block.numel() and block.is_contiguous():
            self._read_run(pieces, block.view(-1), first)
        elif covered <= _CONVERTED_AT_ONCE:
            self._read_run(pieces, run := torch.empty(covered, dtype=self.dtype, device="cpu"), first)
            block.copy_(run.as_strided(block.shape, strides))
        else:
            dim = next(dim for dim, size in enumerate(block.shape) if size > 1)
            lower, upper = block.chunk(2, dim)
            self._read_block(pieces, lower, first, strides)
            self._read_block(pieces, upper, first + lower.shape[dim] * strides[dim], strides)

    def _read_run(self, pieces: Pieces, flat: torch.Tensor, start: int) -> None:
        for piece, first, stop in self._cover(pieces, start, start + flat.numel()):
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

    def _cover(self, pieces: Pieces, start: int, stop: int) -> Iterator[tuple[Piece, int, int]]:
        while start < stop:
            holders = list(pieces.at(start))
            if not holders:
                raise CheckpointError(f"the checkpoint lacks element {start} of {self.name}")
            piece = next((piece for piece in holders if len(holders) == 1 or not piece.absence()), holders[0])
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
    joins_unlike_stages: bool
    """Its groups are put together from pipeline stages that had different ones."""

    def state_of(self, name: str) -> dict[str, Any]:
        """What has one value per element of the parameter is a `StoredTensor`. The rest is read already."""


class Checkpoint(Protocol):
    path: Path
    """Its main file."""
    writer: str
    saved_at: str | None
    ranks: int
    stage_leaders: Sequence[int]
    """The first rank of each pipeline stage."""
    stage: int | None
    step: int | None
    weights: dict[str, StoredTensor]
    """Parameters, trained ones as their masters, and the buffers of each stage's first rank."""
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


def extra_state_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """That of all pipeline stages."""
    records = (checkpoint.record("extra_state", rank) or {} for rank in checkpoint.stage_leaders)
    return {key: value for record in records for key, value in record.items()}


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
