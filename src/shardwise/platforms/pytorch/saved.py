"""Save weights for backward by reference, so that their memory can be freed after forward.

Backward asks for each one again. It is then here already, or is fetched: it is never read from freed memory.
"""

import contextlib
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from shardwise import torch_internals as internals
from shardwise.sharding.parameter import ShardedParameter, sharded_parameter
from shardwise.sharding.tensors.parameters import LENT_BY
from shardwise.sharding.unit import Unit
from shardwise.torch_internals import base_of, version_of


@dataclass(slots=True)
class _SavedWeight:
    parameter: ShardedParameter
    version: int
    geometry: tuple[tuple[int, ...], tuple[int, ...], int]


@dataclass(slots=True)
class _SavedTensor:
    tensor: torch.Tensor
    version: int


@dataclass(slots=True)
class _SavedSplit:
    """A DTensor, whose local part may be a weight."""

    local: _SavedWeight
    rebuild: Callable[[torch.Tensor], torch.Tensor]


@dataclass(slots=True)
class _SavedByScript:
    packed: Any
    unpack: Callable[[Any], torch.Tensor]


_Saved = _SavedWeight | _SavedTensor | _SavedSplit | _SavedByScript


class _Packer:
    def __init__(self, unit: Unit | None, outer: Any) -> None:
        """`outer` is the pair of hooks that was in effect. The script's own still get all but the weights."""
        self._unit = unit
        self._outer = outer[0].__self__._outer if outer and outer[1] is _unpack else outer

    def pack(self, tensor: torch.Tensor) -> _Saved:
        saved: _Saved | None
        if hasattr(tensor, "device_mesh"):
            saved = _pack_split(tensor)
        else:
            base = base_of(tensor)
            owner = tensor if base is None else base
            parameter = sharded_parameter(owner) or (None if owner.requires_grad else self._parameter_at(tensor))
            saved = None if parameter is None else _pack(tensor, parameter)
        if saved is not None:
            return saved
        if self._outer:
            return _SavedByScript(self._outer[0](tensor), self._outer[1])
        # Keeping an output itself would tie it to its own node in a cycle that is never collected.
        return _SavedTensor(tensor.detach(), version_of(tensor))

    def _parameter_at(self, tensor: torch.Tensor) -> ShardedParameter | None:
        """For a detached view, as compiled code saves."""
        if self._unit and type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.numel():
            for buffer in self._unit.buffers:
                if buffer.full is not None and buffer.full.untyped_storage() is tensor.untyped_storage():
                    slots = zip(buffer.parameters, buffer.layout.slots, strict=True)
                    return next((p for p, slot in slots if tensor.storage_offset() < slot.stop), None)
        return None


def by_reference(unit: Unit | None) -> AbstractContextManager[None]:
    """Around a unit's forward. Activation checkpointing's hooks stay, since they keep nothing and count all."""
    if not (torch.is_grad_enabled() and internals.saved_tensor_hooks_allowed()):
        return contextlib.nullcontext()
    outer = internals.saved_tensor_hooks()
    if outer and getattr(outer[1], "__module__", None) == "torch.utils.checkpoint":
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_Packer(unit, outer).pack, _unpack)


def _pack_split(tensor: Any) -> _SavedSplit | None:
    local = tensor.detach().to_local()
    lender = getattr(local.untyped_storage(), LENT_BY, None)
    if saved := _pack(local, lender and lender()):
        layout = {"device_mesh": tensor.device_mesh, "placements": tensor.placements}
        return _SavedSplit(
            saved, functools.partial(type(tensor).from_local, **layout, shape=tensor.shape, stride=tensor.stride())
        )
    return None


def _pack(tensor: torch.Tensor, parameter: ShardedParameter | None) -> _SavedWeight | None:
    if parameter is not None and parameter.unit.reshards:
        if tensor is parameter.tensor and not (parameter.is_bound or parameter.spec.boxes):  # for a custom Function
            tensor = parameter.model.borrow([parameter], writable=False)[0]
        full = parameter.buffer.full
        if full is not None and tensor.dtype == full.dtype and tensor.untyped_storage() is full.untyped_storage():
            geometry = (tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
            return _SavedWeight(parameter, version_of(parameter.tensor), geometry)
    return None


def _unpack(saved: _Saved) -> torch.Tensor:
    if isinstance(saved, _SavedTensor):
        _check_unchanged(saved.tensor, saved.version, "a tensor")
        return saved.tensor
    if isinstance(saved, _SavedByScript):
        return saved.unpack(saved.packed)
    if isinstance(saved, _SavedSplit):
        return saved.rebuild(_unpack(saved.local))
    parameter = saved.parameter
    _check_unchanged(parameter.tensor, saved.version, parameter.name)
    weights = parameter.buffer.full if parameter.is_bound else parameter.model.borrow([parameter], writable=False)[0]
    assert weights is not None
    return weights.data.as_strided(*saved.geometry)


internals.leave_uncompiled(_Packer.pack, with_callees=True)
internals.leave_uncompiled(_unpack, with_callees=True)


def _check_unchanged(tensor: torch.Tensor, version: int, name: str) -> None:
    """Autograd leaves this check out when hooks are in use."""
    if version_of(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"{name} of shape {list(tensor.shape)} is at version {version_of(tensor)}; expected version {version}"
        )
