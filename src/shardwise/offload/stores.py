"""Stores hand out ordinary tensors, so the code that uses them is the same wherever they are."""

from dataclasses import dataclass

import torch

from shardwise.offload.pinning import pinned_zeros


@dataclass(frozen=True)
class Store:
    """Plain memory, on a device or on the host."""

    device: torch.device
    pinned: bool = False
    """Applies only to what a GPU copies from or to."""

    def zeros(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(numel, dtype=dtype, device=self.device)

    def zeros_for_copies(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        return pinned_zeros(numel, dtype) if self.pinned else self.zeros(numel, dtype)

    def take_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor itself if it is here already, or else a copy that is."""
        return tensor.to(self.device)
