"""How a parameter is kept."""

from dataclasses import dataclass

import torch

from shardwise.offload.stores import Store


@dataclass(frozen=True)
class Storage:
    """Parameters of a unit that agree on all of this share a buffer."""

    trainable: bool
    compute: torch.dtype
    master: torch.dtype
    gradient: torch.dtype
    wire: torch.dtype
    weight_store: Store
    state_store: Store
    """For masters, reduced gradients and optimizer state."""
