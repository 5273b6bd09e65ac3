"""Save weights for backward by reference, so that their memory can be freed after forward.

Backward asks for each one again. It is then here already, or is fetched: it is never read from freed memory.
"""

from dataclasses import dataclass

import torch

from shardwise.sharding.parameter import ShardedParameter, sharded_parameter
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


def pack(tensor: torch.Tensor) -> _SavedWeight | _SavedTensor:
    base = base_of(tensor)
    parameter = sharded_parameter(tensor if base is None else base)
    if parameter is not None and parameter.unit.reshards:
        if tensor is parameter.tensor and not parameter.is_bound:  # handed to a custom Function
            tensor = parameter.model.borrow([parameter], writable=False)[0]
        full = parameter.buffer.full
        if full is not None and tensor.dtype == full.dtype and tensor.untyped_storage() is full.untyped_storage():
            geometry = (tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
            return _SavedWeight(parameter, version_of(parameter.tensor), geometry)
    # Keeping an output itself would tie it to its own node in a cycle that is never collected.
    return _SavedTensor(tensor.detach(), version_of(tensor))


def unpack(saved: _SavedWeight | _SavedTensor) -> torch.Tensor:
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
