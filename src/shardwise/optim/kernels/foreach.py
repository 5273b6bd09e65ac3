"""The fused step on torch's multi-tensor operations. Nothing here makes the host wait for the device."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from shardwise.offload.pipeline import Operands
from shardwise.optim.algorithms import AdamScalars, Scalars
from shardwise.precision.rounding import adopt_edits
from shardwise.torch_internals import foreach_copy_, foreach_mul_, foreach_norm, fused_adam_

# torch's fused Adam wants one dtype, so narrower tensors are widened. This bounds the copies, in elements.
_BATCH = 1 << 26
# The scalars already hold the bias correction, and that of a very late step is none.
_LATE_STEP = 1e30


def sum_of_squares(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    norms = []
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        wide = torch.promote_types(dtype, torch.float32)
        norms.append(torch.stack(foreach_norm(alike, 2, dtype=wide)).double())
    return torch.cat(norms).square().sum()


def update(jobs: Sequence[tuple[Scalars, Operands]], *, adopts_edits: bool) -> None:
    """Adam only. torch's own step for the other algorithms is already made of multi-tensor operations."""
    for scalars, batch in _batches(jobs):
        assert isinstance(scalars, AdamScalars)
        masters, low_precision, gradients, exp_avgs, exp_avg_sqs = zip(*batch, strict=True)
        for master, half in zip(masters, low_precision, strict=True):
            if half is not None and adopts_edits:
                adopt_edits(master, half)
        stored = (masters, gradients, exp_avgs, exp_avg_sqs)
        wide = [[tensor.float() for tensor in column] for column in stored]
        foreach_mul_(wide[1], scalars.gradient_factor)
        rate = scalars.step_size * scalars.root_correction2
        if scalars.decay != 1:
            foreach_mul_(wide[0], scalars.decay)
        fused_adam_(
            *(wide[0], wide[1], wide[2], wide[3], [], [wide[0][0].new_full((), _LATE_STEP)] * len(batch)),
            lr=rate,
            beta1=1 - scalars.gain1,
            beta2=scalars.beta2,
            weight_decay=scalars.l2,
            eps=scalars.eps * scalars.root_correction2,
            amsgrad=False,
            maximize=False,
        )
        for targets, sources in (
            (masters, wide[0]),
            (low_precision, wide[0]),
            (exp_avgs, wide[2]),
            (exp_avg_sqs, wide[3]),
        ):
            if pairs := [(t, s) for t, s in zip(targets, sources, strict=True) if t is not None and t is not s]:
                foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def _batches(jobs: Sequence[tuple[Scalars, Operands]]) -> Iterator[tuple[Scalars, list[Any]]]:
    alike: dict[Scalars, list[Any]] = {}
    for scalars, operands in jobs:
        alike.setdefault(scalars, []).append(operands)
    for scalars, members in alike.items():
        batch, size = [], 0
        for operands in members:
            batch.append(operands)
            size += operands[0].numel()
            if size >= _BATCH or operands is members[-1]:
                yield scalars, batch
                batch, size = [], 0
