"""Stores hand out ordinary tensors, so the code that uses them is the same wherever they are."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Store:
    """Plain memory, on a device or on the host."""

    device: torch.device
    pinned: bool = False

    def zeros(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(numel, dtype=dtype, device=self.device, pin_memory=self.pinned)

    def take_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor itself if it is here already, or else a copy that is."""
        return tensor.to(self.device)
