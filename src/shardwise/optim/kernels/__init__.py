"""The two passes of the fused step, for CPUs (`cpu`) and for any device (`foreach`)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch


@dataclass(frozen=True)
class AdamSettings:
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    bias_correction: bool


@dataclass(frozen=True)
class AdamRow:
    """One parameter's elements on this rank. All tensors are contiguous."""

    master: torch.Tensor
    rounded: torch.Tensor | None
    """The half-precision weights, where they are kept beside the masters."""
    gradient: torch.Tensor
    exp_avg: torch.Tensor
    exp_avg_sq: torch.Tensor
    step: int


class Kernels(Protocol):
    def sum_of_squares(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """A float64 scalar, which is not finite if any element is not."""

    def adam(self, rows: Sequence[AdamRow], settings: AdamSettings, gradient_factor: float) -> None:
        """Scale the gradients, update, and write the rounded weights. Edits of those are carried over first."""
