"""Read a checkpoint in Shardwise's own format."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.encoding import decode, dtype_named, tensor_as_bytes
from shardwise.checkpoint.manifest import (
    OptimizerEntry,
    PieceEntry,
    gradient_key,
    read_manifest,
    record_key,
    state_key,
    weight_key,
)
from shardwise.checkpoint.stored import Member, StoredOptimizer, StoredTensor, inside
from shardwise.checkpoint.tensor_files import TensorFile
from shardwise.errors import CheckpointError

PER_ELEMENT = {"per_element": True}
"""Stands in the manifest for optimizer state that is cut like its parameter."""
_WORTH_NAMING = ("scheduler", "loss_scale", "data_position", "client_state")


class NativeCheckpoint:
    """Files are opened when they are first needed, so weights can be read where only their files are."""

    checks_pieces = True

    def __init__(self, path: Path, *, allow_pickle: bool) -> None:
        self.path = path
        self.manifest = manifest = read_manifest(path)
        self._allow_pickle = allow_pickle
        self._opened: dict[str, TensorFile] = {}
        self._tensors: dict[str, StoredTensor] = {}
        self.writer, self.ranks, self.stage, self.step = manifest.writer, manifest.ranks, manifest.stage, manifest.step
        self.saved_at: str | None = manifest.saved_at
        self.kinds: Mapping[str, str] = manifest.weights
        self.ties = manifest.ties
        self.excluded: Sequence[str] = manifest.excluded
        self.weights = {name: self.tensor(weight_key(name)) for name in manifest.weights}
        with_gradients = [name for name in manifest.weights if gradient_key(name) in manifest.tensors]
        self.gradients = {name: self.tensor(gradient_key(name)) for name in with_gradients}

    def optimizer(self, training: Sequence[Sequence[Member]], rank: int) -> StoredOptimizer | None:
        return _Optimizer(self, self.manifest.optimizer, rank) if self.manifest.optimizer else None

    def record(self, name: str, rank: int) -> Any:
        if name not in self.manifest.records:
            return None
        key = record_key(name, self.manifest.records[name][rank])
        return self.decode(json.loads(tensor_as_bytes(self.tensor(key).read())), key, name)

    def is_uniform(self, name: str) -> bool:
        return len(set(self.manifest.records.get(name, ()))) == 1

    def contents(self) -> list[str]:
        records, optimizer = self.manifest.records, self.manifest.optimizer
        return [
            *([f"{optimizer.classes[0]} state"] if optimizer else []),
            *(name.replace("_", " ") for name in _WORTH_NAMING if name in records),
            *(["gradients of an unfinished window"] if self.gradients else []),
        ]

    def files(self) -> list[Path]:
        return [self.path.parent / name for name in self.manifest.files]

    def check_file(self, path: Path, *, contents: bool = True) -> None:
        file = self.open(path.name)
        for key, tensor in self.manifest.tensors.items() if contents else ():
            for piece in (piece for piece in tensor.pieces if piece.file == path.name):
                file.check(key, (piece.stop - piece.start) * dtype_named(tensor.dtype).itemsize, piece.crc32)

    def tensor(self, key: str) -> StoredTensor:
        if key not in self._tensors:
            entry = self.manifest.tensors.get(key)
            if entry is None:
                raise CheckpointError(f"{self.path} is not valid: it refers to {key}, which it does not list")
            dtype = dtype_named(entry.dtype)
            pieces = [_Piece(self, key, dtype, piece) for piece in entry.pieces]
            self._tensors[key] = StoredTensor(key, tuple(entry.shape), dtype, pieces)
        return self._tensors[key]

    def decode(self, encoded: Any, key: str, what: str) -> Any:
        return decode(
            encoded, lambda place: self.tensor(f"{key}/{place}").read(), what=what, allow_pickle=self._allow_pickle
        )

    def absence(self, name: str) -> CheckpointError | None:
        if name in self._opened or (self.path.parent / name).is_file():
            return None
        hint = "; if each machine saved to its own disk, copy their folders into one" if self.ranks > 1 else ""
        return CheckpointError(f"{self.path.parent / name} is missing{hint}")

    def open(self, name: str) -> TensorFile:
        if name not in self._opened:
            path, entry = inside(self.path.parent, name), self.manifest.files[name]
            if absence := self.absence(name):
                raise absence
            self._opened[name] = TensorFile(path, entry.size, entry.header_crc32)
        return self._opened[name]


class _Piece:
    def __init__(self, checkpoint: NativeCheckpoint, key: str, dtype: torch.dtype, entry: PieceEntry) -> None:
        self.start, self.stop = entry.start, entry.stop
        self._checkpoint = checkpoint
        self._key = key
        self._nbytes = (entry.stop - entry.start) * dtype.itemsize
        self._entry = entry
        self._checked = False

    def absence(self) -> CheckpointError | None:
        return self._checkpoint.absence(self._entry.file)

    def check(self) -> None:
        if not self._checked:
            self._checkpoint.open(self._entry.file).check(self._key, self._nbytes, self._entry.crc32)
            self._checked = True

    def read_into(self, target: torch.Tensor, first: int) -> None:
        self._checkpoint.open(self._entry.file).read_into(target, self._key, first)


class _Optimizer:
    def __init__(self, checkpoint: NativeCheckpoint, entry: OptimizerEntry, rank: int) -> None:
        self.classes: Sequence[str] = entry.classes
        self.groups: Sequence[Sequence[str]] = entry.groups
        self.options: Sequence[Mapping[str, Any]] = checkpoint.record("optimizer_options", rank)
        self._checkpoint = checkpoint
        self._state = entry.state

    def state_of(self, name: str) -> dict[str, Any]:
        return {
            key: self._checkpoint.tensor(state_key(name, key))
            if encoded == PER_ELEMENT
            else self._checkpoint.decode(encoded, state_key(name, key), f"the optimizer's {key} of {name}")
            for key, encoded in self._state.get(name, {}).items()
        }
