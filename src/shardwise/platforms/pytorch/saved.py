"""Save weights for backward by reference, so that their memory can be freed after forward.

Backward asks for each one again. It is then here already, or is fetched: it is never read from freed memory.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from shardwise.sharding.parameter import ShardedParameter, sharded_parameter
from shardwise.sharding.tensors.parameters import LENT_BY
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


def pack(tensor: torch.Tensor) -> _SavedWeight | _SavedTensor | _SavedSplit:
    if hasattr(tensor, "device_mesh"):
        return _pack_split(tensor)
    base = base_of(tensor)
    return _pack(tensor, sharded_parameter(tensor if base is None else base))


def _pack_split(tensor: Any) -> _SavedTensor | _SavedSplit:
    local = tensor.detach().to_local()
    lender = getattr(local.untyped_storage(), LENT_BY, None)
    if isinstance(saved := _pack(local, lender and lender()), _SavedWeight):
        layout = {"device_mesh": tensor.device_mesh, "placements": tensor.placements}
        return _SavedSplit(
            saved, functools.partial(type(tensor).from_local, **layout, shape=tensor.shape, stride=tensor.stride())
        )
    return _SavedTensor(tensor.detach(), version_of(tensor))


def _pack(tensor: torch.Tensor, parameter: ShardedParameter | None) -> _SavedWeight | _SavedTensor:
    if parameter is not None and parameter.unit.reshards:
        if tensor is parameter.tensor and not parameter.is_bound:  # handed to a custom Function
            tensor = parameter.model.borrow([parameter], writable=False)[0]
        full = parameter.buffer.full
        if full is not None and tensor.dtype == full.dtype and tensor.untyped_storage() is full.untyped_storage():
            geometry = (tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
            return _SavedWeight(parameter, version_of(parameter.tensor), geometry)
    # Keeping an output itself would tie it to its own node in a cycle that is never collected.
    return _SavedTensor(tensor.detach(), version_of(tensor))


def unpack(saved: _SavedWeight | _SavedTensor | _SavedSplit) -> torch.Tensor:
    if isinstance(saved, _SavedSplit):
        return saved.rebuild(unpack(saved.local))
    if isinstance(saved, _SavedTensor):
        _check_unchanged(saved.tensor, saved.version, "a tensor")
        return saved.tensor
    parameter = saved.parameter
    _check_unchanged(parameter.tensor, saved.version, parameter.name)
    weights = parameter.buffer.full if parameter.is_bound else parameter.model.borrow([parameter], writable=False)[0]
    assert weights is not None
    return weights.data.as_strided(*saved.geometry)


def _check_unchanged(tensor: torch.Tensor, version: int, name: str) -> None:
    """Autograd leaves this check out when hooks are in use."""
    if version_of(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"{name} of shape {list(tensor.shape)} is at version {version_of(tensor)}; expected version {version}"
        )
