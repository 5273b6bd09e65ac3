"""The fused step on torch's multi-tensor operations. Nothing here makes the host wait for the device."""

from collections.abc import Iterator, Sequence

import torch

from shardwise.optim.kernels import AdamRow, AdamSettings
from shardwise.precision.rounding import adopt_edits

# torch's fused Adam wants one dtype, so narrower tensors are widened. This bounds the copies, in elements.
_BATCH = 1 << 26
# No bias correction is the same as that of a very late step.
_LATE_STEP = 1e30


def sum_of_squares(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    norms = []
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        wide = torch.promote_types(dtype, torch.float32)
        norms.append(torch.stack(torch._foreach_norm(alike, 2, dtype=wide)).double())
    return torch.cat(norms).square().sum()


def adam(rows: Sequence[AdamRow], settings: AdamSettings, gradient_factor: float) -> None:
    fused = torch._fused_adamw_ if settings.decoupled else torch._fused_adam_
    for batch in _batches(rows):
        for row in batch:
            if row.rounded is not None:
                adopt_edits(row.master, row.rounded)
        stored = [[row.master for row in batch], [row.exp_avg for row in batch], [row.exp_avg_sq for row in batch]]
        masters, exp_avgs, exp_avg_sqs = wide = [[tensor.float() for tensor in column] for column in stored]
        gradients = [row.gradient.float() for row in batch]
        torch._foreach_mul_(gradients, gradient_factor)
        steps = {
            step: masters[0].new_full((), step if settings.bias_correction else _LATE_STEP)
            for step in {row.step for row in batch}
        }
        fused(
            *(masters, gradients, exp_avgs, exp_avg_sqs, [], [steps[row.step] for row in batch]),
            lr=settings.lr,
            beta1=settings.beta1,
            beta2=settings.beta2,
            weight_decay=settings.weight_decay,
            eps=settings.eps,
            amsgrad=False,
            maximize=False,
        )
        pairs = [pair for kept, new in zip(stored, wide, strict=True) for pair in zip(kept, new, strict=True)]
        _copy([(kept, new) for kept, new in pairs if kept is not new])
        _copy([(row.rounded, new) for row, new in zip(batch, masters, strict=True) if row.rounded is not None])


def _copy(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    if pairs:
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def _batches(rows: Sequence[AdamRow]) -> Iterator[list[AdamRow]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += row.master.numel()
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
