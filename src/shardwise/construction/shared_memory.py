"""Find tensors that are tied to a parameter by their memory, and not by being one object."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from shardwise.errors import ConfigError
from shardwise.sharding.parameter import sharded_parameter
from shardwise.sharding.tensors.gathered import TIED_TO, GatheredTensor, Tie
from shardwise.sharding.tensors.left_behind import LeftBehindView

_OCCUPANTS = "_shardwise_occupants"


@dataclass(frozen=True)
class _Occupant:
    """Where in a storage a tensor lies, or lay until an earlier call of `fully_shard` moved it."""

    tie: Tie
    geometry: torch.Tensor

    def overlaps(self, other: "_Occupant") -> bool:
        (start, stop), (other_start, other_stop) = self._bytes(), other._bytes()
        if stop <= other_start or other_stop <= start:
            return False
        if self.geometry.itemsize != other.geometry.itemsize:
            return True
        # Columns of one matrix interleave without touching.
        marks = torch.zeros(max(stop, other_stop) // self.geometry.itemsize, dtype=torch.bool, device="cpu")
        _laid_like(self.geometry, marks).fill_(True)
        return bool(_laid_like(other.geometry, marks).any())

    def _bytes(self) -> tuple[int, int]:
        tensor, first = self.geometry, int(self.geometry.storage_offset())
        last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return first * tensor.itemsize, (last + 1) * tensor.itemsize


def _laid_like(tensor: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def refuse_shared_memory(module: nn.Module) -> None:
    """Each parameter moves to a place of its own, so an update of one would no longer reach the other."""
    names = {tensor: name for name, tensor in (*module.named_parameters(), *module.named_buffers())}
    for tensor in names:
        is_plain = not (sharded_parameter(tensor) or tensor.is_meta or hasattr(tensor, "device_mesh"))
        if is_plain and tensor.layout == torch.strided and tensor.numel():
            _note_ties(tensor)
        other = tie.tensor() if (tie := getattr(tensor, TIED_TO, None)) else None
        if (
            other is not None
            and other is not tensor
            and other in names
            and (tensor.requires_grad or other.requires_grad)
        ):
            vars(tensor).pop(TIED_TO)  # it is found again if the script has not mended it
            raise ConfigError(
                f"{names[other]} and {names[tensor]} share memory, and sharding would part them; register one "
                "parameter in both places and transpose or slice it in forward, or clone one of them"
            )


@contextlib.contextmanager
def guarding_views(module: nn.Module) -> Iterator[None]:
    """Around the move of its parameters: the same for plain attributes, which may never be used."""
    views = [
        (f"{path}.{name}".lstrip("."), vars(owner), name, parameter)
        for path, owner in module.named_modules()
        for name, value in vars(owner).items()
        if (parameter := _parameter_behind(value)) is not None
    ]
    yield
    for label, attributes, name, parameter in views:
        view = attributes[name]
        # A cast or a move parts them in plain PyTorch too.
        if sharded_parameter(parameter) and (parameter.dtype, parameter.device) == (view.dtype, view.device):
            attributes[name] = LeftBehindView.of(view, label, parameter)


def _parameter_behind(view: object) -> torch.Tensor | None:
    if isinstance(view, GatheredTensor):  # from zero.Init
        source = getattr(view.copy_of.shard, "parameter", None) if view.copy_of else None
        return source.tensor if source else None
    if type(view) is not torch.Tensor or view.layout != torch.strided or view.is_inference() or not view.numel():
        return None
    others = (other for other in getattr(view.untyped_storage(), _OCCUPANTS, ()) if _occupant(view).overlaps(other))
    return next((tensor for other in others if isinstance(tensor := other.tie.tensor(), nn.Parameter)), None)


def _occupant(tensor: torch.Tensor) -> _Occupant:
    room = torch.empty(tensor.untyped_storage().nbytes() // tensor.itemsize, dtype=tensor.dtype, device="meta")
    return _Occupant(Tie(tensor), _laid_like(tensor, room))


def _note_ties(tensor: torch.Tensor) -> None:
    storage, occupant = tensor.untyped_storage(), _occupant(tensor)
    others = [each for each in getattr(storage, _OCCUPANTS, ()) if each.tie.tensor() is not tensor]
    for other in others:
        if other.tie.tensor() is not None and occupant.overlaps(other):
            setattr(tensor, TIED_TO, other.tie)
    setattr(storage, _OCCUPANTS, [*others, occupant])
