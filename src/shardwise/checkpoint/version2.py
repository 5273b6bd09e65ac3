"""Read format version 2, where pieces are found by arithmetic and each file has its own checksums."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from shardwise.checkpoint.encoding import dtype_named
from shardwise.checkpoint.manifest import Manifest, Run, file_kind, file_name
from shardwise.checkpoint.native import FilePiece, NativeCheckpoint
from shardwise.checkpoint.stored import ListedPieces, Piece, StoredTensor
from shardwise.checkpoint.tensor_files import TensorFile
from shardwise.errors import CheckpointError


class Version2(NativeCheckpoint):
    manifest: Manifest

    def __init__(self, path: Path, manifest: Manifest, *, allow_pickle: bool) -> None:
        super().__init__(path, manifest, manifest.pipeline_stages, allow_pickle=allow_pickle)

    def files(self) -> list[Path]:
        return [self.path.parent / name for name in self.manifest.sizes()]

    def check_file(self, path: Path, *, contents: bool = True) -> None:
        file = self.open(path.name)
        if contents:
            file.check_all()

    def _open(self, path: Path) -> TensorFile:
        _, rank, kind = path.stem.split("-")
        entry = self.manifest.files["weights" if kind == "weights" else "training"][int(rank.removeprefix("rank"))]
        if entry is None:
            raise CheckpointError(f"{self.path} is not valid: it refers to {path.name}, which it does not list")
        return TensorFile(path, *entry)

    def _tensor(self, key: str) -> StoredTensor:
        dtype, layout = dtype_named(self.manifest.tensors[key][0]), self.manifest.layouts[self.manifest.tensors[key][1]]
        boxes = {layout.box(entry): _Runs(self, key, dtype, entry.runs) for entry in layout.boxes}
        return StoredTensor(key, layout.shape, dtype, boxes)

    def _groups_by_stage(self) -> Sequence[Sequence[Sequence[str]]]:
        return self.manifest.optimizer.groups if self.manifest.optimizer else []

    def _record_reader(self, name: str, rank: int) -> Callable[[str], torch.Tensor]:
        """On each disk, the first rank that had a value has written it."""
        table, disks = self.manifest.records[name], self.manifest.disks or [0] * self.ranks
        writers = {disks[other]: other for other in reversed(range(self.ranks)) if table[other] == table[rank]}
        nearest_first = dict.fromkeys([writers[disks[rank]], *writers.values()])
        files = [file_name(self.manifest.id, writer, "training") for writer in nearest_first]
        file = next((file for file in files if not self.absence(file)), files[0])
        described = json.loads(self.open(file).metadata.get("records", "{}"))

        def read(key: str) -> torch.Tensor:
            if key not in described:
                raise self.open(file).damaged(f"it does not hold {key}, which the manifest lists")
            dtype, shape = dtype_named(described[key][0]), tuple(described[key][1])
            piece = FilePiece(self, file, key, dtype, 0, math.prod(shape))
            return StoredTensor(key, shape, dtype, {None: ListedPieces([piece])}).read()

        return read


@dataclass(frozen=True)
class _Runs:
    checkpoint: Version2
    key: str
    dtype: torch.dtype
    runs: Sequence[Run]

    def __iter__(self) -> Iterator[Piece]:
        return (self._piece(run, number) for run in self.runs for number in range(run.pieces))

    def at(self, element: int) -> Iterator[Piece]:
        for run in self.runs:
            if run.start <= element < run.stop:
                numbers = [(element - run.start) // run.step] if run.step else range(run.pieces)
                yield from (self._piece(run, number) for number in numbers)

    def _piece(self, run: Run, number: int) -> Piece:
        file = file_name(self.checkpoint.manifest.id, run.rank + number * run.rank_step, file_kind(self.key))
        start = run.start + number * run.step
        return FilePiece(self.checkpoint, file, self.key, self.dtype, start, start + run.size)
