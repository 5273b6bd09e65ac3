"""Save weights for backward by reference, so that their memory can be freed after forward.

Backward asks for each one again. It is then here already, or is fetched: it is never read from freed memory.
"""

from dataclasses import dataclass

import torch

from shardwise.platforms.pytorch.parameter import TorchParameter, link_of


@dataclass(slots=True)
class _SavedWeight:
    link: TorchParameter
    version: int
    geometry: tuple[tuple[int, ...], tuple[int, ...], int]


@dataclass(slots=True)
class _SavedTensor:
    tensor: torch.Tensor
    version: int


def pack(tensor: torch.Tensor) -> _SavedWeight | _SavedTensor:
    link = link_of(tensor if tensor._base is None else tensor._base)
    if link is not None:
        slot = link.owner.slots[link]
        if slot.buffer.placement.reshards:
            if tensor is link.tensor and not link.owner.units[slot.unit].bound:  # handed to a custom Function
                tensor = link.borrow([link], writable=False)[0]
            full = slot.buffer.full
            if full is not None and tensor.dtype == full.dtype and tensor.untyped_storage() is full.untyped_storage():
                geometry = (tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
                return _SavedWeight(link, link.tensor._version, geometry)
    # Keeping an output itself would tie it to its own node in a cycle that is never collected.
    return _SavedTensor(tensor.detach(), tensor._version)


def unpack(saved: _SavedWeight | _SavedTensor) -> torch.Tensor:
    if isinstance(saved, _SavedTensor):
        _check_unchanged(saved.tensor, saved.version, "a tensor")
        return saved.tensor
    link = saved.link
    _check_unchanged(link.tensor, saved.version, link.name)
    slot = link.owner.slots[link]
    weights = slot.buffer.full if link.owner.units[slot.unit].bound else link.borrow([link], writable=False)[0]
    restored: torch.Tensor = weights.data.as_strided(*saved.geometry)
    return restored


def _check_unchanged(tensor: torch.Tensor, version: int, name: str) -> None:
    """Autograd leaves this check out when hooks are in use."""
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"{name} of shape {list(tensor.shape)} is at version {tensor._version}; expected version {version}"
        )
