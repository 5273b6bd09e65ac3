"""The gradient norm and clipping of an update."""

from collections.abc import Sequence

import torch

from shardwise.offload.pipeline import OffloadPipeline
from shardwise.optim.rules import by_kernels


def sum_of_squares(gradients: Sequence[torch.Tensor], device: torch.device, pipeline: OffloadPipeline) -> torch.Tensor:
    """The first pass: a float64 scalar on `device`, which is not finite if any element is not."""
    totals: dict[torch.device, torch.Tensor] = {}  # a copy to the GPU for each chunk would make the host wait
    for chunk in pipeline.carry([(None, [gradient.contiguous()]) for gradient in gradients], [False]):
        for (kernels, place), jobs in by_kernels(chunk).items():
            part = kernels.sum_of_squares([operands[0] for _, operands in jobs])
            totals[place] = totals[place] + part if place in totals else part
    return sum((total.to(device) for total in totals.values()), torch.zeros((), dtype=torch.float64, device=device))


def clip_coefficient(norm: float, max_norm: float) -> float:
    """What torch's `clip_grad_norm_` multiplies by. The update's second pass applies it."""
    return min(1.0, max_norm / (norm + 1e-6))
