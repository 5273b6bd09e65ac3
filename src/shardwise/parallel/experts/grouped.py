"""A linear layer for each expert, from weights that are stacked."""

import itertools
from typing import Any

import torch
from torch.nn import functional


def grouped_linear(
    rows: torch.Tensor, weights: torch.Tensor, loads: list[int], *, transposed: bool, may_group: bool
) -> torch.Tensor:
    """Expert `n` gets the next `loads[n]` rows. Its weight is [out, in], or if `transposed` [in, out]."""
    if torch.is_autocast_enabled(rows.device.type):
        weights = weights.to(torch.get_autocast_dtype(rows.device.type))
    rows = rows.to(weights.dtype)
    if may_group and _has_kernel(weights, loads):
        ends = torch.tensor(list(itertools.accumulate(loads)), dtype=torch.int32, device=rows.device)
        return functional.grouped_mm(rows, weights if transposed else weights.mT, offs=ends)
    result: torch.Tensor = _Loop.apply(rows, weights, loads, transposed)  # type: ignore[no-untyped-call]
    return result


def _has_kernel(weights: torch.Tensor, loads: list[int]) -> bool:
    """Elsewhere torch loops too. An expert without rows has been known to hang the kernel."""
    if not (weights.is_cuda and weights.dtype == torch.bfloat16 and hasattr(functional, "grouped_mm") and all(loads)):
        return False
    is_aligned = weights.data_ptr() % 16 == 0 and all(size % 8 == 0 for size in weights.shape[1:])
    return is_aligned and torch.cuda.get_device_capability(weights.device)[0] in (9, 10)


def _multiply(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
    if not len(right):
        out.zero_()
    elif out.is_cpu and out.itemsize == 2:  # only the form without `out` is done in fp32 where halves are slow
        out.copy_(left @ right)
    else:
        torch.mm(left, right, out=out)


def _by_expert(rows: torch.Tensor, weights: torch.Tensor, loads: list[int]) -> torch.Tensor:
    result = rows.new_empty(len(rows), weights.shape[2])
    for expert, (part, out) in enumerate(zip(rows.split(loads), result.split(loads), strict=True)):
        if len(part):
            _multiply(part, weights[expert], out)
    return result


class _Loop(torch.autograd.Function):
    """Writes each expert's gradient in its place. Autograd would make one for the whole stack from each."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, weights: torch.Tensor, loads: list[int], transposed: bool
    ) -> torch.Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights)
        ctx.loads, ctx.transposed = loads, transposed
        return _by_expert(rows, weights if transposed else weights.mT, loads)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (rows, weights), loads = ctx.saved_tensors, ctx.loads
        of_rows = of_weights = None
        with torch.autocast(gradient.device.type, enabled=False):
            if ctx.needs_input_grad[0]:
                of_rows = _by_expert(gradient, weights.mT if ctx.transposed else weights, loads)
            if ctx.needs_input_grad[1]:
                of_weights = weights.new_empty(weights.shape)
                left, right = (rows, gradient) if ctx.transposed else (gradient, rows)
                for first, second, out in zip(left.split(loads), right.split(loads), of_weights, strict=True):
                    _multiply(first.T, second, out)
        return of_rows, of_weights, None, None
