"""Read a checkpoint in Shardwise's own format: what its versions have in common."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.encoding import Encoder, decode, tensor_as_bytes
from shardwise.checkpoint.manifest import (
    PER_ELEMENT,
    Manifest,
    Manifest1,
    gradient_key,
    record_key,
    state_key,
    weight_key,
)
from shardwise.checkpoint.stored import Member, StoredOptimizer, StoredTensor, inside
from shardwise.checkpoint.tensor_files import TensorFile
from shardwise.errors import CheckpointError

_WORTH_NAMING = ("scheduler", "loss_scale", "data_position", "client_state")


class NativeCheckpoint(ABC):
    """Files are opened when they are first needed, so weights can be read where only their files are."""

    checks_pieces = True

    def __init__(self, path: Path, manifest: Manifest | Manifest1, stages: int, *, allow_pickle: bool) -> None:
        self.path = path
        self.manifest = manifest
        self._allow_pickle = allow_pickle
        self._opened: dict[str, TensorFile] = {}
        self._checked: set[tuple[str, str]] = set()
        self.writer, self.ranks, self.stage, self.step = manifest.writer, manifest.ranks, manifest.stage, manifest.step
        self.saved_at: str | None = manifest.saved_at
        self.stage_leaders: Sequence[int] = range(0, self.ranks, self.ranks // stages)
        self.kinds: Mapping[str, str] = manifest.weights
        self.ties = manifest.ties
        self.excluded: Sequence[str] = manifest.excluded
        self.weights = {name: self.tensor(weight_key(name)) for name in manifest.weights}
        with_gradients = [name for name in manifest.weights if gradient_key(name) in manifest.tensors]
        self.gradients = {name: self.tensor(gradient_key(name)) for name in with_gradients}

    def optimizer(self, training: Sequence[Sequence[Member]], rank: int) -> StoredOptimizer | None:
        if (entry := self.manifest.optimizer) is None:
            return None
        stages, leaders = self._groups_by_stage(), self.stage_leaders
        own, names = stages[rank * len(leaders) // self.ranks], {m.name for group in training for m in group}
        if len({self.manifest.records["optimizer_options"][leader] for leader in leaders}) == 1:
            groups = [[name for part in parts for name in part] for parts in zip(*stages, strict=True)]
            return _Optimizer(self, entry.classes, groups, self.record("optimizer_options", rank), entry.state)
        if _names(own) >= names & _names([group for stage in stages for group in stage]):
            return _Optimizer(self, entry.classes, own, self.record("optimizer_options", rank), entry.state)
        alike: dict[str, tuple[list[str], Mapping[str, Any]]] = {}
        for stage, leader in zip(stages, leaders, strict=True):
            for group, options in zip(stage, self.record("optimizer_options", leader), strict=True):
                alike.setdefault(repr(Encoder().encode(options)), ([], options))[0].extend(group)
        members, all_options = zip(*alike.values(), strict=True)
        return _Optimizer(self, entry.classes, members, all_options, entry.state, joins_unlike_stages=True)

    def record(self, name: str, rank: int) -> Any:
        if name not in self.manifest.records:
            return None
        key, read = record_key(name, self.manifest.records[name][rank]), self._record_reader(name, rank)
        return self.decode(json.loads(tensor_as_bytes(read(key))), key, name, read)

    def is_uniform(self, name: str) -> bool:
        return len(set(self.manifest.records.get(name, ()))) == 1

    def contents(self) -> list[str]:
        records, optimizer = self.manifest.records, self.manifest.optimizer
        return [
            *([f"{optimizer.classes[0]} state"] if optimizer else []),
            *(name.replace("_", " ") for name in _WORTH_NAMING if name in records),
            *(["gradients of an unfinished window"] if self.gradients else []),
        ]

    @abstractmethod
    def files(self) -> list[Path]: ...

    @abstractmethod
    def check_file(self, path: Path, *, contents: bool = True) -> None: ...

    def tensor(self, key: str) -> StoredTensor:
        if key not in self.manifest.tensors:
            raise CheckpointError(f"{self.path} is not valid: it refers to {key}, which it does not list")
        return self._tensor(key)

    def read(self, key: str) -> torch.Tensor:
        return self.tensor(key).read()

    def decode(self, encoded: Any, key: str, what: str, read: Callable[[str], torch.Tensor]) -> Any:
        return decode(encoded, lambda place: read(f"{key}/{place}"), what=what, allow_pickle=self._allow_pickle)

    def absence(self, name: str) -> CheckpointError | None:
        if name in self._opened or (self.path.parent / name).is_file():
            return None
        hint = "; if each machine saved to its own disk, copy their folders into one" if self.ranks > 1 else ""
        return CheckpointError(f"{self.path.parent / name} is missing{hint}")

    def open(self, name: str) -> TensorFile:
        if name not in self._opened:
            path = inside(self.path.parent, name)
            if absence := self.absence(name):
                raise absence
            self._opened[name] = self._open(path)
        return self._opened[name]

    def check(self, name: str, key: str, nbytes: int, crc32: int | None) -> None:
        if (name, key) not in self._checked:
            self.open(name).check(key, nbytes, crc32)
            self._checked.add((name, key))

    @abstractmethod
    def _open(self, path: Path) -> TensorFile: ...

    @abstractmethod
    def _tensor(self, key: str) -> StoredTensor: ...

    @abstractmethod
    def _groups_by_stage(self) -> Sequence[Sequence[Sequence[str]]]: ...

    @abstractmethod
    def _record_reader(self, name: str, rank: int) -> Callable[[str], torch.Tensor]:
        """What reads the tensors of this rank's record, by their keys."""


@dataclass
class FilePiece:
    checkpoint: NativeCheckpoint
    file: str
    key: str
    dtype: torch.dtype
    start: int
    stop: int
    crc32: int | None = None
    """None if the file has it."""

    def absence(self) -> CheckpointError | None:
        return self.checkpoint.absence(self.file)

    def check(self) -> None:
        self.checkpoint.check(self.file, self.key, (self.stop - self.start) * self.dtype.itemsize, self.crc32)

    def read_into(self, target: torch.Tensor, first: int) -> None:
        self.checkpoint.open(self.file).read_into(target, self.key, first)


def _names(groups: Sequence[Collection[str]]) -> set[str]:
    return {name for group in groups for name in group}


@dataclass
class _Optimizer:
    checkpoint: NativeCheckpoint
    classes: Sequence[str]
    groups: Sequence[Sequence[str]]
    options: Sequence[Mapping[str, Any]]
    state: Mapping[str, Mapping[str, Any]]
    joins_unlike_stages: bool = False

    def state_of(self, name: str) -> dict[str, Any]:
        checkpoint = self.checkpoint
        return {
            key: checkpoint.tensor(state_key(name, key))
            if encoded == PER_ELEMENT
            else checkpoint.decode(encoded, state_key(name, key), f"the optimizer's {key} of {name}", checkpoint.read)
            for key, encoded in self.state.get(name, {}).items()
        }
